"""What the answers to a roll call prove, among ranks that keep ledgers.

Each finding has a module of its own. This module says which finding wins when several are true. For
example, a lost rank also makes its peers stall, and the loss is the better explanation.
"""

from __future__ import annotations

from collsafe._protocol.diagnosis import deadlock, group_calls, lost_ranks, mismatches, stalls
from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.messages import Alarm, Fatal, State

_WAITING_FOR_PEERS = (State.EXIT, State.BLOCKED, State.QUEUED)


def diagnose(roll: Roll, timeout: float) -> Alarm | Fatal | None:
    """Why the wait cannot go on, or None if it may yet end.

    An ``Alarm`` means a deadlock that failing a block will release. ``Fatal`` ends the job.
    """
    loss = lost_ranks.needed_losses(roll)
    if loss is not None:
        return loss
    finding = (
        mismatches.hanging_on_mismatch(roll)
        or mismatches.aborting(roll)
        or deadlock.deadlocked(roll, timeout)
        or lost_ranks.deserted_device(roll)
        or stalls.stalled(roll, timeout)
    )
    return group_calls.differing(roll, is_stuck=finding is not None) or finding


def missed_beat(roll: Roll, reason: str) -> Fatal:
    """The finding when the caller's watchdog has fired.

    The caller is to blame, unless it or another rank is waiting for someone.
    """
    loss = lost_ranks.needed_losses(roll)
    if loss is not None:
        return loss
    blamed = [roll.caller]
    if any(answer.state in _WAITING_FOR_PEERS for answer in roll.answers.values()):
        blamed = roll.late or blamed
    return stalls.stall(roll, blamed, reason)
