"""When a wait leads to a roll call, a warning or the end of the job, among ranks that share a log.

Any rank may call the roll, by posting to the log. All ranks hear each call, so one call serves all
that were waiting when it went out. Only its caller reads the answers, and acts on them.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.diagnosis import deadlock, roll_calls, stalls, unused
from collsafe._protocol.diagnosis.looks import Look, Reminder
from collsafe._protocol.diagnosis.roll import Roll, fatal
from collsafe._protocol.machine import StateMachine
from collsafe._protocol.messages import Alarm, Fatal, Notice, State
from collsafe._protocol.text import duration

__protected__ = True

_WARN_AT_SHARE_OF_GROUP_TIMEOUT = 0.75
# A larger team takes longer to answer, and its calls cost the store more.
_RANKS_PER_SECOND_OF_ANSWER_WAIT = 512
_RANKS_PER_SECOND_OF_INTERVAL = 256


class PendingNotice(NamedTuple):
    """A notice to post, and the line to log if it gets into the log."""

    event: Notice
    text: str


class _Stage(NamedTuple):
    """How far a rank is with its exits. Answers given at an earlier stage are out of date."""

    exit_number: int
    level: int
    is_released: bool
    is_decided: bool


class RollCalls:
    """Decides when one rank calls the roll, and tells its state machine what the answers prove."""

    def __init__(self, machine: StateMachine) -> None:
        self._machine = machine
        size = len(machine.ranks)
        self.answer_wait = timing.ANSWER_WAIT + size / _RANKS_PER_SECOND_OF_ANSWER_WAIT
        """Seconds after which a rank that has not answered counts as silent."""
        self.notice: PendingNotice | None = None
        """The notice that the monitor has to post, if any.

        Only the rank whose notice gets into the log writes the text, so that one line is logged.
        """
        self.needs_deep_call = False
        """Whether a finding is being kept back, until a deep call has looked for its cause."""
        self._has_asked_for_deep_call = False
        self._interval = timing.CALL_INTERVAL + size / _RANKS_PER_SECOND_OF_INTERVAL
        self._last_call_at = -math.inf
        self._next_urgent_call_at = -math.inf
        self._group_warned_at = -math.inf
        self._stage_at_own_call: _Stage | None = None
        self._known_gone: Collection[int] = ()
        self._reminder = Reminder()

    def _stage(self) -> _Stage:
        current = self._machine.exit
        return _Stage(current.number, current.level, current.is_released, current.is_decided)

    # What the log says

    def heard_call(self, now: float, is_own: bool) -> None:
        """Note a roll call in the log, by this rank or by a peer."""
        self._last_call_at = now
        if is_own:
            self._stage_at_own_call = self._stage()
            self.needs_deep_call = False

    def heard_notice(self, now: float, notice: Notice) -> str:
        """Note a notice in the log. Returns the line to log if it is this rank's, or else ""."""
        pending = self.notice
        self.notice = None
        self._reminder.given(now, notice.idle)
        self._reminder.take_topic(notice.about)
        if pending is not None and pending.event == notice:
            return pending.text
        return ""

    # When to call

    def is_due(self, look: Look, gone: Collection[int]) -> bool:
        """Whether this rank should call the roll now.

        ``gone`` are the ranks on this machine whose process has ended. They matter only for a wait
        on a device, where no error tells of a peer's death.
        """
        if look.wait.state is State.RUNNING and not look.wait.expiring:
            return False
        if look.wait.on_device and gone != self._known_gone:
            self._known_gone = gone
            return True
        if look.broken or look.has_expired or self._needs_group_timeout_warning(look):
            # This rank has to act on the answers itself, so a peer's call does not serve.
            return look.now >= self._next_urgent_call_at
        if look.still < timing.FIRST_CALL:
            return False
        wait_began = look.now - look.still
        is_covered = self._last_call_at >= wait_began + timing.COVERED
        return not is_covered or self.has_interval_passed(look.now)

    def has_interval_passed(self, now: float) -> bool:
        """Whether enough time has passed since any rank's last call to hold a routine call."""
        return now - self._last_call_at >= self._interval

    def _needs_group_timeout_warning(self, look: Look) -> bool:
        """Whether the group's own timeout is near, and this wait has had no warning of that.

        That timeout would end the wait without a word of explanation.
        """
        near = max(timing.FIRST_CALL, _WARN_AT_SHARE_OF_GROUP_TIMEOUT * look.wait.group_timeout)
        wait_began = look.now - look.still
        return look.is_watched and look.still >= near and self._group_warned_at < wait_began

    # What to do with the answers

    def conclude(self, roll: Roll, look: Look, warn_after: float, grace: float) -> str:
        """Act on the answers to this rank's call. Returns a line to log at once, or "".

        A finding goes to the state machine. A wait that is merely long may set ``notice``.
        """
        if self._stage() != self._stage_at_own_call:
            return ""
        is_waiting = look.wait.state is not State.RUNNING or bool(look.wait.expiring or look.broken)
        timeout = math.inf
        if is_waiting and look.timeout:
            timeout = look.timeout

        finding = self._diagnose(roll, look, timeout, grace)
        self._schedule_urgent_call(roll, look, timeout)
        if finding is not None and not self._has_asked_for_deep_call and unused.is_possible(roll):
            self.needs_deep_call = self._has_asked_for_deep_call = True
        elif isinstance(finding, Alarm):
            self._has_asked_for_deep_call = False
            self._machine.raise_alarm(finding)
        elif isinstance(finding, Fatal):
            self._machine.end_job(finding.verdict)
        elif self._needs_group_timeout_warning(look):
            self._group_warned_at = look.now
            limit = duration(look.wait.group_timeout)
            return f"{stalls.notice(roll)}. The process group times out at {limit}."
        elif look.is_watched or any(answer.path for answer in roll.answers.values()):
            self._prepare_notice(roll, look.now, is_waiting, warn_after)
        return ""

    def _diagnose(
        self, roll: Roll, look: Look, timeout: float, grace: float
    ) -> Alarm | Fatal | None:
        """What the answers prove, together with what only this rank knows."""
        current = self._machine.exit
        finding = roll_calls.diagnose(roll, timeout)
        if isinstance(finding, Alarm) and current.level:
            # A block has failed already, and its recovery has not released these ranks.
            problem = "not every rank could be released from its collective"
            return fatal(roll, finding.causes, problem)
        if finding is not None:
            return finding
        if look.wait.expiring:
            return stalls.expiring(roll, look.wait.expiring)
        if roll.own.released:
            diagnoses = current.diagnosis.causes if current.diagnosis else ()
            return stalls.undrained(roll, grace, diagnoses)
        return None

    def _schedule_urgent_call(self, roll: Roll, look: Look, timeout: float) -> None:
        """Set when to call again if the wait stays overdue or broken.

        The timeout counts from the last progress of any rank, and so may have longer to run.
        """
        pause = timing.CALL_RETRY
        if roll.own.broken is None:
            time_left = timeout - roll.idle
            pause = max(pause, min(time_left, self._interval))
        self._next_urgent_call_at = look.now + pause

    def _prepare_notice(self, roll: Roll, now: float, is_waiting: bool, warn_after: float) -> None:
        """Set ``notice`` if a warning is due, or there is a new suspicion or class of exception."""
        suspicion = deadlock.suspicion(roll)
        if suspicion is not None and self._reminder.take_topic(suspicion.topic):
            event = Notice(self._machine.rank, roll.idle, about=suspicion.topic)
            self.notice = PendingNotice(event, suspicion.text)
            return

        handled_class = ""
        if is_waiting and roll.idle >= timing.PROOF_MARGIN:
            handled_class = roll.handled_class
        is_new_exception = self._reminder.take_topic(handled_class)
        if is_new_exception or self._reminder.is_due(now, roll.idle, warn_after):
            event = Notice(self._machine.rank, roll.idle, about=handled_class)
            self.notice = PendingNotice(event, stalls.notice(roll))
