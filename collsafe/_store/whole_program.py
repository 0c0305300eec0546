"""Under ``collsafe run``: have a team watch the whole program, and not only its blocks.

Such a program may have no block, and so no vote that compares the ledgers. The monitors compare
them by roll calls instead: at intervals, and before a rank leaves.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.comparisons import Comparisons
from collsafe._runtime.team import JobEnded
from collsafe._store.team import StoreTeam

__protected__ = True


def start_watching(team: StoreTeam) -> None:
    """Start the comparisons, and give the team a moment to form.

    All ranks must call it at one point of the program, with no operation open, so that their
    ledgers are level.
    """
    team.operations.ledger.settle({})
    team.monitor.program.comparisons = Comparisons(team.machine)
    team.thread.must_hear = True
    if team.job.is_strict:
        with contextlib.suppress(JobEnded):
            team.voter.await_keys()  # Strict mode checks nothing without the keys.
    # Wait briefly for the team to form, or a mismatch in the very first operation would find nobody
    # to ask.
    _pause_while(team, lambda: team.monitor.keys is None, timing.LATE_JOIN)


def compare_before_leaving(team: StoreTeam) -> None:
    """Wait until this rank's operations have been compared with what its peers have issued."""
    monitor = team.monitor
    monitor.program.is_leaving = True
    # Count the move after setting the flag, so that a monitor which sees the move knows that it is
    # for leaving.
    team.thread.moves += 1
    team.wake()
    _pause_while(team, lambda: monitor.is_comparing, timing.COMPARISON_WAIT)
    monitor.program.is_leaving = False


def _pause_while(team: StoreTeam, is_needed: Callable[[], bool], seconds: float) -> None:
    """Wait while ``is_needed``, for at most ``seconds``, and not beyond the job's end.

    The thread is not marked as parked (see ``waiter.py``). It needs no peer to arrive anywhere, so
    this wait must not be mistaken for part of a deadlock.
    """
    job = team.job
    deadline = job.system.now() + seconds
    # A job whose group the program has just destroyed is closed meanwhile, and its monitor stops.
    while is_needed() and not (job.state.ended or job.closed) and job.system.now() < deadline:
        team.thread.waker.wait(timing.POLL)
