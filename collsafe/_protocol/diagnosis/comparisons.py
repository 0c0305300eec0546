"""Compare the ledgers by roll calls, in a program that may have no votes to compare them.

Under ``collsafe run`` a program may have no blocks, and so no votes. Roll calls then compare the
ledgers: at intervals, and before a rank leaves. A caller that finds no difference posts
``Compared``, by which every rank learns that the operations in its answer were sound.

One difference does not end the job. The caller first holds a *deep* call, for whole ledgers. The
deep call looks further back. It also shows that the difference was not merely an operation which
torch was about to refuse.

``moves`` is the thread's count of progress, which rises with each operation.
"""

from __future__ import annotations

from typing import NamedTuple

from collsafe._protocol.diagnosis.mismatches import mismatched
from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.lineup import line_up
from collsafe._protocol.machine import StateMachine
from collsafe._protocol.messages import Compared, RollCall
from collsafe._protocol.ops import Channel

__protected__ = True


class _Answered(NamedTuple):
    """A roll call, by its index in the log, and the moves that this rank's answer covered."""

    call: int
    moves: int


class _Result(NamedTuple):
    """A comparison that is yet to be posted, and the exit that its counts belong to."""

    compared: Compared
    exit_number: int


class Comparisons:
    """One rank's part in the comparisons."""

    def __init__(self, machine: StateMachine) -> None:
        self._machine = machine
        self.confirmed = 0
        """The thread's count of moves up to which a finished comparison has checked."""
        self._last_answered = _Answered(call=-1, moves=0)
        self._is_own_call_deep = False
        self._needs_deep_call = False
        self._result: _Result | None = None

    def heard_call(self, call: RollCall, index: int, moves: int, is_leaving: bool) -> None:
        """Note the call at ``index`` in the log, which this rank is about to answer."""
        covered_moves = moves
        if is_leaving and not call.is_last:
            # Leaving counts as one move, which only a call by a leaving rank covers. With any other
            # call, a peer may have answered before it issued the counterpart of this rank's last
            # operation.
            covered_moves -= 1
        self._last_answered = _Answered(index, covered_moves)
        if call.caller == self._machine.rank:
            self._is_own_call_deep = call.is_deep
            self._needs_deep_call = False

    def heard(self, compared: Compared) -> None:
        """Note the result of a comparison in the log, from this rank or from a peer."""
        if compared.call == self._last_answered.call:
            self.confirmed = self._last_answered.moves
        if self._result is not None and compared.call == self._result.compared.call:
            self._result = None

    def to_post(self, exit_number: int) -> Compared | None:
        """The result of this rank's last comparison, until it has been heard in the log."""
        result = self._result
        if result is None:
            return None
        if result.exit_number != exit_number:
            return Compared(result.compared.call)  # Positions now count from another point.
        return result.compared

    def due(self, moves: int, is_time: bool, is_leaving: bool) -> RollCall | None:
        """The roll call to post now, if any.

        ``is_time`` says whether the interval between two calls has passed.
        """
        if is_time:
            is_due = moves != self.confirmed
        else:
            # Ranks that leave together share one call, since each finds that its answer to the
            # first such call covers all its moves.
            is_due = is_leaving and moves != self._last_answered.moves
        if is_due or self._needs_deep_call:
            return RollCall(self._machine.rank, is_deep=self._needs_deep_call, is_last=is_leaving)
        return None

    def conclude(self, roll: Roll, index: int) -> None:
        """Compare the ledgers in the answers to this rank's call, which is at ``index``."""
        finding = None if roll.is_recovering else mismatched(roll)
        if finding is None:
            self._result = _Result(Compared(index, _reached(roll)), roll.own.exit_number)
        elif self._is_own_call_deep:
            self._machine.end_job(finding.verdict)
        else:
            self._needs_deep_call = True


def _reached(roll: Roll) -> tuple[tuple[Channel, int], ...]:
    """How many collectives all ranks have issued on each channel.

    Only strict mode needs these counts, to delete the keys that no rank will look at again.
    """
    if not roll.own.is_strict:
        return ()
    lineups = line_up(roll.team, roll.abreast)
    return tuple(
        (channel, lineup.least) for channel, lineup in lineups.items() if not channel.point_to_point
    )
