"""A watchdog for code outside blocks.

A thread of its own waits for the program's beats. When one is overdue, it asks the other ranks who
is late, and then takes ever stronger measures:

1. It makes the watched thread raise ``StallError``, and with a team, every other rank too.
2. If that thread has not raised within the grace period, it ends the process.
3. If its own thread cannot run, because another holds the GIL, a helper process kills this one.
"""

from __future__ import annotations

import dataclasses
import math
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType

from collsafe import _settings
from collsafe._protocol import exceptions, report, timing
from collsafe._protocol.causes import asks_to_exit
from collsafe._protocol.diagnosis import stalls
from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.messages import Answer, State, Verdict
from collsafe._protocol.text import duration
from collsafe._respawn import lull
from collsafe._runtime import contacts, ending, journal
from collsafe._runtime.backstop import Backstop
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.interrupt import interrupt, withdraw
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.system import AwakeClock, System, require_support
from collsafe._runtime.team import Team
from collsafe._settings import log
from collsafe._step import targets
from collsafe.errors import RankError

_MIN_LOOKS_PER_TIMEOUT = 10


class Watchdog:
    """A context manager that acts when ``beat()`` has not been called for ``timeout``.

    It watches from a thread, so it works while the watched thread is inside a C call. It logs who
    is stuck and where, and makes every rank of ``target`` raise ``StallError``. A process that
    cannot be made to raise is ended. It stands down while a debugger has the thread.

    Args:
        timeout: Seconds or a ``timedelta``.
        target: As for ``agree_raise``. With no process group, it watches this process alone.
        on_stall: Called with the error, in the watchdog's thread, *in place of* raising and ending
            anything. It is called once for each stall.

    Raises:
        StallError: No beat came in time.
    """

    def __init__(
        self,
        timeout: float | timedelta,
        target: object = None,
        *,
        on_stall: Callable[[RankError], object] | None = None,
    ) -> None:
        if on_stall is not None and not callable(on_stall):
            raise TypeError(f"on_stall must be a function that takes the error, not {on_stall!r}.")
        self._timeout = _settings.seconds(timeout)
        self._target = target
        self._on_stall = on_stall
        self._beats = 0
        self._watch: _Watch | None = None

    def beat(self) -> None:
        """Say that there is progress. Any thread may call it, and it costs next to nothing."""
        self._beats += 1

    def __enter__(self) -> Watchdog:
        if self._watch is not None:
            raise RuntimeError(
                "This Watchdog is already running. Make a new one for a nested with statement."
            )
        if _settings.read().disable:
            return self
        require_support("run a Watchdog")
        team = targets.team_if_any(self._target)
        team.connect(self._timeout)
        self._watch = _Watch(team, self._timeout, self._on_stall, self._count_beats)
        self._watch.start()
        return self

    def _count_beats(self) -> int:
        # A rank that waits in ``together`` does not come to the beat in the loop's body.
        return self._beats + contacts.items_sat_out

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        watch = self._watch
        self._watch = None
        if watch is None:
            return
        if os.getpid() != watch.pid:
            return  # In a forked child. The thread and the helper process are the parent's.

        unraised = watch.stop()
        if unraised is None:
            return
        if error is not None and (isinstance(error, RankError) or asks_to_exit(error)):
            return  # A stall must hide neither an error of the ranks nor an exit.
        raise exceptions.build(unraised) from error


class _Watch:
    """One ``with`` statement of a ``Watchdog``. It is made in the thread that it watches."""

    def __init__(
        self,
        team: Team,
        timeout: float,
        on_stall: Callable[[RankError], object] | None,
        count_beats: Callable[[], int],
    ) -> None:
        self._team = team
        self._timeout = timeout
        self._on_stall = on_stall
        self._count_beats = count_beats
        self._reason = f"missed the watchdog's timeout of {duration(timeout)}"
        self._rank = targets.own_rank()
        self._grace = _settings.latest.grace
        self.pid = os.getpid()
        self._watched_thread = threading.get_ident()

        self.verdict: Verdict | None = None
        """The verdict of a stall that the watched thread is to raise, or is still handling."""
        self._told = threading.Event()
        """Set once the watched thread has been handed that error."""
        self._stopped = threading.Event()
        self._backstop = self._start_backstop()
        self._thread = threading.Thread(target=self._run, name="collsafe-watchdog", daemon=True)

    # In the watched thread

    def _start_backstop(self) -> Backstop | None:
        if self._timeout == math.inf:
            return None
        message = (
            f"collsafe: rank {self._rank} {self._reason}, and one of its threads holds the GIL."
        )
        kills = self._on_stall is None
        if kills:
            message += " Killing the process."
        backstop = Backstop(message, kills=kills)
        backstop.postpone(self._timeout + self._grace)
        return backstop

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> Verdict | None:
        """Stop watching. Returns the verdict of a stall that the thread has not raised yet."""
        was_told = self._told.is_set()
        self._stopped.set()
        self._told.set()  # This calls off both the interrupt and the end of the process.
        withdraw(threading.get_ident())
        self._thread.join(timing.THREAD_JOIN_WAIT)
        if self._backstop is not None:
            self._backstop.close()
        return None if was_told else self.verdict

    # In the watchdog's thread

    def _run(self) -> None:
        try:
            self._watch_until_stopped()
        except Exception:
            if self._backstop is not None:
                # The helper process would mistake this thread's silence for a held GIL.
                self._backstop.postpone(math.inf)
            log.exception(
                "collsafe: the Watchdog failed, which is a bug in collsafe. It watches no longer."
            )

    def _watch_until_stopped(self) -> None:
        clock = AwakeClock(System())
        pause = min(timing.TICK, self._timeout / _MIN_LOOKS_PER_TIMEOUT)
        beats = self._count_beats()
        last_beat_at = 0.0
        is_reported = False

        while not self._stopped.wait(pause):
            now = clock.now()
            is_excused = self._is_excused()
            has_gone_on = self._forget_stall_if_caught()
            if has_gone_on or is_excused or beats != self._count_beats():
                beats = self._count_beats()
                last_beat_at = now
                is_reported = False

            seconds_left = self._timeout - (now - last_beat_at)
            is_overdue = seconds_left <= 0
            if self._backstop is not None:
                is_left_to_callback = self._on_stall is not None and (is_reported or is_overdue)
                if is_excused or is_left_to_callback:
                    self._backstop.postpone(math.inf)
                elif is_overdue:
                    # This thread is about to be busy with asking the peers.
                    self._backstop.postpone(timing.THREAD_JOIN_WAIT + self._grace)
                else:
                    self._backstop.postpone(seconds_left + self._grace)

            if is_overdue and not is_reported and self.verdict is None:
                is_reported = True
                self._act_on_stall(beats)

    def _is_excused(self) -> bool:
        """Whether no beat is expected, as while a rescue saves or a lost rank is being replaced."""
        if ending.is_saving or lull.is_on():
            return True
        return frames.in_debugger(frames.of_thread(self._watched_thread))

    def _forget_stall_if_caught(self) -> bool:
        """Get ready for another stall, and return True, if the program has caught the last one."""
        if not self._told.is_set():
            return False
        if isinstance(frames.handled_by(self._watched_thread), RankError):
            return False
        # Clear the verdict first, or ``stop`` could take it for one that has yet to be raised.
        self.verdict = None
        self._told = threading.Event()
        return True

    def _act_on_stall(self, beats: int) -> None:
        """Find out who is late, and report it. ``beats`` is the count at which the beats ceased."""
        # Take this rank's stack first, while the thread is still where it was stuck.
        local_verdict = self._blame_this_rank()
        verdict = self._team.explain_stall(self._reason) or local_verdict
        if self._on_stall is not None:
            _call_back(self._on_stall, verdict)
            return

        # Asking the peers takes time, in which the thread may have got going again.
        if beats != self._count_beats() or self._stopped.is_set():
            return
        will_raise = self._team.end(verdict, self._watched_thread)
        if not will_raise:
            self._make_raise(verdict)

    def _blame_this_rank(self) -> Verdict:
        """The verdict of a roll call that only this rank has answered."""
        frame = frames.of_thread(self._watched_thread)
        rank = self._rank
        host = socket.gethostname()
        answer = Answer(
            call=0,
            rank=rank,
            host=host,
            state=State.RUNNING,
            site=frames.site(frame),
            stack=frames.stack(frame),
            handling=frames.handling(frames.in_flight(self._watched_thread)),
        )
        roll = Roll(team=[rank], caller=rank, answers={rank: answer}, hosts={rank: host}, took=0)
        return stalls.stall(roll, [rank], self._reason).verdict

    def _make_raise(self, verdict: Verdict) -> None:
        """Interrupt the watched thread, and end the process if that has no effect in time."""
        self.verdict = verdict
        log.error("collsafe: %s", report.headline(verdict))
        if journal.is_on():
            # Do not record it as the job's end, since the program may catch the error and go on.
            journal.failure(dataclasses.replace(verdict, problem=None))

        def is_needed() -> bool:
            if self._told.is_set():
                return False
            return not isinstance(frames.handled_by(self._watched_thread), RankError | Unwind)

        def hand_over() -> BaseException:
            self._told.set()
            return exceptions.build(verdict)

        ending.end_unless(
            self._told,
            self._watched_thread,
            self._grace,
            reason="the thread could not be made to raise this",
            text=f"collsafe: StallError: {report.render(verdict)}",
        )
        interrupt(self._watched_thread, is_needed, hand_over)


def _call_back(on_stall: Callable[[RankError], object], verdict: Verdict) -> None:
    error = exceptions.build(verdict, exits=False)
    assert isinstance(error, RankError)
    try:
        on_stall(error)
    except Exception:
        log.exception("collsafe: on_stall failed while it was told of this: %s", error)
