"""The thread that reads letters, holds roll calls, and has the job aborted when it cannot go on."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ... import _settings
from ..._protocol import ballots, diagnosis
from ..._protocol.ballots import Bye, Call, Nudge, Presence, Stop
from ..._protocol.messages import Answer, Fatal, Verdict
from ..._protocol.text import printable
from .. import frames
from ..clock import AwakeClock
from .line import Line
from .sight import GIVEN, Sight
from .strand import Wait

if TYPE_CHECKING:
    from .session import Session

_TICK = 0.05
_BUSY_TICK = 0.002
_FIRST_CALL = 0.75
_LONGEST_PAUSE = 10.0
_ANSWER_WAIT = 2.0
_CANDIDATES = 3
"""How many ranks are asked in turn to hold a roll call, before a rank holds its own."""
_JOIN_WAIT = 10.0


@dataclass
class _RollCall:
    number: int
    line: Line
    began: float
    conclude: Callable[[diagnosis.Roll, dict[int, Presence]], object]
    present: dict[int, Presence] = field(default_factory=dict)


class Monitor:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._clock, self._sight = AwakeClock(), Sight()
        self._now = self._moved_at = self._waits_since = self._heard_at = 0.0
        self._moves, self._unanswered, self._called = -1, 0, 0
        self._wait: Wait | None = None
        self._warn_after = self._next_notice = _settings.warn_after()
        self._patience = 0.9 * _settings.default_timeout()
        self._calls: list[_RollCall] = []
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._retiring: dict[Line, Iterator[None]] = {}
        self._done: set[int] = set()
        """Ranks that are ready for the abort."""
        self._bye_at: float | None = None
        self._reading = threading.Lock()
        self._bell, self._stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="collsafe-monitor", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._bell.set()

    def stop(self) -> bool:
        """False if it had been stopped before. From now on the caller has to call ``step``."""
        was_running, self._stopped = not self._stopped, True
        self.wake()
        self._thread.join(_JOIN_WAIT)
        return was_running

    def _run(self) -> None:
        while not self._stopped:
            self._bell.wait(_BUSY_TICK if self._calls else _TICK)
            self._bell.clear()
            self.step()

    def step(self) -> None:
        session = self._session
        try:
            self._look()
            self.read_letters()
            while not self._requests.empty():
                self._requests.get()()
            self._conclude_calls()
            if session.fatal is None:
                self._retire_lines()
                self._ask_for_a_call()
        except Exception as error:
            session.end(Verdict(problem=f"collsafe's monitor failed on rank {session.rank}: {error!r}"))
        if session.fatal is not None:
            self._prepare_abort()

    # This rank

    def _look(self) -> None:
        strand, now = self._session.strand, self._clock.now()
        self._now, wait = now, strand.wait
        session = self._session
        has_failed = session.fatal or any(line.stop.number > line.count - bool(line.refusal) for line in session.lines)
        self._sight.look(strand.ident, now, bool(has_failed) or now - self._sight.since >= self._patience)
        if strand.moves != self._moves or frames.in_debugger(frames.of_thread(strand.ident)):
            self._moves, self._moved_at, self._wait, self._waits_since = strand.moves, now, wait, now
        elif wait is not self._wait:
            self._wait, self._waits_since = wait, now

    def _presence(self, line: Line, call: int) -> Presence:
        session, strand, now = self._session, self._session.strand, self._now
        wait, stack, frame = strand.wait, list(strand.stack), frames.of_thread(strand.ident)
        is_current = wait is self._wait and strand.moves == self._moves
        state, awaits, operation, since = "running", "", "", now
        if session.farewell is not None:
            state = "left"
        elif wait is not None:
            state, awaits, operation = "blocked" if wait.operation else "exit", wait.awaits, wait.operation
            since = self._waits_since if is_current else now
        elif self._sight.call:
            state, operation, since = "blocked", self._sight.call, self._sight.since
            awaits = ballots.LIBRARY if operation.startswith(GIVEN) else ballots.UNGUARDED
        answer = Answer(
            call,
            line.rank,
            session.host,
            state,
            path=tuple(each.block.name for each in stack),
            needs=() if wait is None else wait.needs or (() if wait.line.span == line.span else wait.line.ranks),
            idle=now - max(self._moved_at, self._sight.active_at) if is_current else 0.0,
            still=now - since,
            operation=operation,
            site=frames.site(frame),
            stack=frames.stack(frame) if awaits != ballots.VOTE else "",
            handling="" if strand.causes else frames.handling(strand.ident),
            causes=session.farewell or strand.causes,
        )
        threads = (each for each in threading.enumerate() if not each.name.startswith("collsafe"))
        sending = any(request for each in stack if each.mail for _, _, request in list(each.mail.sends))
        cast = {each.id: each.count for each in [*session.lines, *([wait.line] if wait else [])]}
        may_send = state != "left" and (sending or any(each.ident != strand.ident for each in threads))
        return Presence(answer, awaits, wait.line.id if wait else 0, tuple(cast.items()), may_send, strand.broke_off)

    # Letters

    def read_letters(self) -> None:
        """Any thread may call it, so that one which waits need not depend on the monitor's pace."""
        if self._reading.acquire(blocking=False):
            try:
                for line in self._session.lines:
                    for sender, body in line.letters():
                        self._read(line, sender, body)
                    line.has_letters_out()
            finally:
                self._reading.release()

    def _read(self, line: Line, sender: int, body: Any) -> None:
        if isinstance(body, Stop):
            self.spread(line, body)
        elif isinstance(body, Fatal):
            self._session.end(body.verdict)
        elif isinstance(body, Bye):
            self._done.add(line.members[sender])
        elif isinstance(body, Call):
            self._heard_at, self._unanswered = self._now, 0
            # For the monitor's own thread, in whose stack a peer has no interest.
            self._request(lambda: line.post(sender, self._presence(line, body.number)))
        elif isinstance(body, Nudge):
            self._request(lambda: self._on_nudge(line, body))
        else:
            for call in self._calls:
                if call.line is line and call.number == body.answer.call:
                    call.present[line.members[sender]] = body

    def _request(self, work: Callable[[], None]) -> None:
        self._requests.put(work)
        self.wake()

    @staticmethod
    def spread(line: Line, stop: Stop) -> None:
        if (stop.number, stop.height) > (line.stop.number, line.stop.height):
            line.stop = stop
            line.spread(stop)

    # Roll calls

    def _widest(self, *others: Line) -> Line | None:
        lines = [each.line for each in list(self._session.strand.stack)] + list(others)
        return max((line for line in lines if line.is_joined), key=lambda line: len(line.ranks), default=None)

    def _ask_for_a_call(self) -> None:
        session, wait, stack = self._session, self._wait, list(self._session.strand.stack)
        has_left, lines, since = session.farewell is not None, session.lines, self._waits_since
        timeout = stack[-1].block.timeout if stack else session.ambient_timeout
        if has_left:
            timeout, since = timeout or _settings.default_timeout(), self._moved_at
        elif wait is not None:
            timeout = wait.timeout or timeout
            lines = [wait.line] if stack else lines
        elif self._sight.call and timeout:
            lines, since = [] if stack else lines, self._sight.since
        else:
            return
        waited, line = self._now - since, self._widest(*lines)
        if timeout is None:
            return  # The block has ended since the last look.
        if wait is not None and not wait.line.is_joined and waited > timeout + _ANSWER_WAIT * (line is not None):
            cause = diagnosis.unmet(session.rank, session.host, wait.operation, waited)
            session.end(Verdict((cause,), problem="not every rank came"))
        pause = max(_FIRST_CALL, min(waited / 4, _LONGEST_PAUSE, timeout - waited)) + _ANSWER_WAIT * bool(
            self._unanswered
        )
        if line is not None and self._now - max(since, self._heard_at) >= pause:
            is_asked = self._unanswered < min(_CANDIDATES, len(line.ranks))
            line.post(self._unanswered if is_asked else line.index, Nudge(timeout, has_left))
            self._heard_at, self._unanswered = self._now, self._unanswered + 1

    def _on_nudge(self, line: Line, nudge: Nudge) -> None:
        def conclude(roll: diagnosis.Roll, present: dict[int, Presence]) -> None:
            if (fatal := ballots.diagnose(roll, present, nudge)) is not None:
                self._session.end(fatal.verdict)
            elif not nudge.has_left and any(answer.state != "left" for answer in roll.answers.values()):
                if roll.idle < self._warn_after:
                    self._next_notice = self._warn_after
                elif roll.idle >= self._next_notice:
                    self._next_notice = 2 * roll.idle
                    _settings.log.warning("collsafe: %s", printable(diagnosis.notice(roll)))

        if not any(call.line is line for call in self._calls):
            self._call(line, conclude)

    def _call(self, line: Line, conclude: Callable[[diagnosis.Roll, dict[int, Presence]], object]) -> None:
        self._called += 1
        self._calls = [*self._calls, _RollCall(self._called, line, time.monotonic(), conclude)]
        line.post_to_all(Call(self._called))

    def _conclude_calls(self) -> None:
        for call in self._calls:
            took, line, present = time.monotonic() - call.began, call.line, dict(call.present)
            if len(present) == len(line.ranks) or took >= _ANSWER_WAIT:
                self._calls = [each for each in self._calls if each is not call]
                answers = {rank: each.answer for rank, each in sorted(present.items())}
                hosts = {rank: answer.host for rank, answer in answers.items()}
                if line.rank in answers:
                    call.conclude(diagnosis.Roll(line.ranks, line.rank, answers, hosts, took), present)

    def explain_stall(self, line: Line, reason: str) -> Verdict | None:
        found: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._request(lambda: self._call(line, lambda roll, _: found.put(diagnosis.missed_beat(roll, reason).verdict)))
        try:
            return found.get(timeout=2 * _ANSWER_WAIT)
        except queue.Empty:
            return None

    # The end

    def _retire_lines(self) -> None:
        session = self._session
        for line in session.lines:
            if line.is_leaving and next(self._retiring.setdefault(line, line.retire()), line) is line:
                with self._reading, session.changing:
                    session.lines = [each for each in session.lines if each is not line]
                del self._retiring[line]
                line.free()

    def _prepare_abort(self) -> None:
        """The first abort ends all ranks, so it waits until each has run its handlers, or never will."""
        session, line = self._session, self._widest(*self._session.lines)
        is_blocked = self._sight.call or (self._wait is not None and self._wait.awaits == ballots.COLLECTIVE)
        is_beyond_reach = is_blocked and not session.told.is_set() and self._now - self._sight.since >= ballots.SETTLED
        if self._bye_at is None and (session.farewell is not None or is_beyond_reach):
            self._bye_at = self._now
            if line is not None:
                line.post(0, Bye())
        waited = -math.inf if self._bye_at is None else self._now - self._bye_at
        if waited >= _settings.grace() or (waited >= 0 and (line is None or self._done >= set(line.ranks))):
            session.abort()
