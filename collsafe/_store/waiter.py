"""How the thread of the blocks waits for its team.

While the thread waits it is *parked*, which tells a roll call that it needs the team's other ranks.
Such a wait has no timeout of its own: the monitor bounds it, by ending the job.

Blocks of different teams can be nested. If an outer one fails, the ranks that this thread waits for
may never come. The thread then *abandons* the inner block, which stays undecided, and unwinds to
the outer block.
"""

from __future__ import annotations

from collections.abc import Callable

from collsafe import _trace
from collsafe._protocol import timing
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.team import Agreement, JobEnded
from collsafe._store.monitor import StoreMonitor

__protected__ = True


class Waiter:
    """A wait raises ``JobEnded`` at the job's end, and ``Unwind`` if an outer block has failed."""

    def __init__(self, team: Agreement, monitor: StoreMonitor) -> None:
        self._team = team
        self._monitor = monitor

    @property
    def is_in_vain(self) -> bool:
        """Whether the job has ended, and no other outcome of this exit is to be expected.

        A job can end outside this team's log, while the peers pass the exit on this rank's ballot.
        Only a ``Fatal`` in the log shows that none of them has.
        """
        job = self._team.job
        if not job.state.ended:
            return False
        is_known = self._team.machine.fatal is not None
        return is_known or not (job.is_settling and self._monitor.is_serving)

    def until(
        self, is_done: Callable[[], object], listen: Callable[[float], bool] | None = None
    ) -> bool:
        """Wait until ``is_done()`` is true, and return False. It is called with the job's lock.

        ``listen`` takes the place of sleeping. It waits for at most the given seconds for something
        else, such as the gate. If that comes first, the result is True.
        """
        team = self._team
        job = team.job
        thread = team.thread
        thread.parked_at = team.machine
        try:
            if _trace.listeners:
                _trace.emit(_trace.Waiting(team.ranks))
            while True:
                with job.lock:
                    if is_done():
                        return False
                    has_ended = self.is_in_vain
                    if not has_ended and self.has_outer_failed():
                        raise self.abandon()
                # Listen once more even after the job has ended. If the gate is open, the other
                # ranks have left this block as a success, and so must this rank.
                if listen is not None and listen(0 if has_ended else timing.TICK):
                    return True
                if has_ended:
                    raise JobEnded
                if listen is None:
                    thread.waker.wait(timing.TICK)
        finally:
            thread.parked_at = None

    def until_job_ends(self) -> None:
        """Wait for the monitor to end the job, when nothing else can happen. It never returns."""
        self.until(lambda: False)

    def has_outer_failed(self) -> bool:
        """Whether the thread is in a failed block of another team, which is still recovering."""
        team = self._team
        for block in team.thread.blocks:
            machine = block.machine
            if machine is not team.machine and machine is not None and machine.exit.is_frozen:
                return not team.job.state.ended
        return False

    def abandon(self) -> Unwind:
        """Leave this team's block undecided. Return the exception that carries the thread out."""
        team = self._team
        with team.job.lock:
            team.machine.abandon()
        return team.thread.unwind()
