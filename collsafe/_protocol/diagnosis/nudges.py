"""When a wait leads to a roll call, a warning or the end of the job, on MPI.

Without a log, a rank cannot see that a peer is about to call the roll. To keep every waiting rank
from holding a call of its own, they all *nudge* the communicator's first rank, which means that
they ask it to hold one. If no call comes, they try the next few ranks in turn, and at last each
holds its own.
"""

from __future__ import annotations

from collections.abc import Mapping

from collsafe._protocol import timing
from collsafe._protocol.diagnosis import mpi_roll_calls, stalls
from collsafe._protocol.diagnosis.looks import Look, Reminder
from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.messages import Verdict
from collsafe._protocol.messages.letters import Nudge, Presence

__protected__ = True

_MAX_RANKS_NUDGED = 3
_PAUSE_AS_SHARE_OF_WAIT = 0.25


class Nudges:
    """Decides when and whom one rank nudges, and judges the calls that it holds itself."""

    def __init__(self) -> None:
        self._last_call_or_nudge_at = 0.0
        self._unanswered_nudges = 0
        self._reminder = Reminder()

    def heard_call(self, now: float) -> None:
        """Note a roll call, by this rank or by a peer."""
        self._last_call_or_nudge_at = now
        self._unanswered_nudges = 0

    @staticmethod
    def has_waited_in_vain(look: Look, timeout: float, can_ask: bool) -> bool:
        """Whether to give up on ranks that have yet to meet, and so cannot be asked.

        If a roll call can be held on another communicator (``can_ask``), that call is given time to
        finish first, since it can name who is late.
        """
        if can_ask:
            return look.still > timeout + timing.MPI_ANSWER_WAIT
        return look.still > timeout

    def whom(self, now: float, waited: float, timeout: float, size: int, own: int) -> int | None:
        """The index of the rank to nudge now, or None if it is too soon.

        ``size`` is the number of ranks in the communicator, and ``own`` is this rank's index in it.
        """
        # Calls grow rarer as the wait goes on, but one comes when the timeout runs out.
        pause = min(waited * _PAUSE_AS_SHARE_OF_WAIT, timing.MPI_LONGEST_PAUSE, timeout - waited)
        pause = max(timing.MPI_FIRST_CALL, pause)
        if self._unanswered_nudges:
            pause += timing.MPI_ANSWER_WAIT
        if min(waited, now - self._last_call_or_nudge_at) < pause:
            return None

        next_in_turn = self._unanswered_nudges
        self._last_call_or_nudge_at = now
        self._unanswered_nudges += 1
        if next_in_turn < min(_MAX_RANKS_NUDGED, size):
            return next_in_turn
        return own

    def conclude(
        self, now: float, roll: Roll, present: Mapping[int, Presence], by: Nudge, first: float
    ) -> Verdict | str:
        """Judge the roll call that the nudge ``by`` asked for.

        The first warning is due after ``first`` seconds.

        Returns the verdict that ends the job, a line to log, or "".
        """
        finding = mpi_roll_calls.diagnose(roll, present, by)
        if finding is not None:
            return finding.verdict
        if by.has_left or not roll.staying:
            return ""  # A rank that waits only to exit is worth no warning.
        suspicion = mpi_roll_calls.suspicion(roll, present)
        if suspicion is not None and self._reminder.take_topic(suspicion.topic):
            return suspicion.text
        is_new_exception = self._reminder.take_topic(roll.handled_class)
        if is_new_exception or self._reminder.take(now, roll.idle, first):
            return stalls.notice(roll)
        return ""
