"""What SIGTERM does inside ``rescue``. torchrun sends it to the survivors when a rank is lost.

If the signal would end the process, it first ends the loop, so that the rescue can save. If the
program has a handler, that handler gets the signal as usual, or only after the rescue if the job is
ending anyway.

These are only the decisions. ``collsafe._runtime.signals`` installs the handlers.
"""

from __future__ import annotations

import functools
import signal
import threading

from collsafe import _settings
from collsafe._protocol import timing
from collsafe._protocol.causes import causes_of
from collsafe._protocol.messages import Problem, Verdict
from collsafe._runtime import journal
from collsafe._runtime.cpython.interrupt import interrupt
from collsafe._runtime.signals import sigterm
from collsafe._runtime.signals.loaders import WorkerShield
from collsafe._runtime.team import Team, present
from collsafe._store.team import StoreTeam

__protected__ = True

_EXIT_STATUS = 128 + signal.SIGTERM
"""What a shell reports for a process that the signal has ended."""


class Sigterm:
    """Watches for SIGTERM during one ``rescue``. It is made in the thread that runs the loop."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._loop_thread = threading.get_ident()
        self._must_exit = False
        """The signal has come, and the loop has yet to raise ``SystemExit`` for it."""
        self.is_ending = threading.Event()
        """Set once the loop is over, although the save may still be to come."""
        self._is_released = threading.Event()

        self._gate = sigterm.Gate(is_shut=functools.partial(_is_job_ending, team, self.is_ending))
        sigterm.defer(self._end_loop_first)
        self._shield = WorkerShield([signal.SIGTERM])

    def check(self) -> None:
        """Raise ``SystemExit`` if the signal has come. Call it where the loop can stop.

        The exception is ``SystemExit`` because that reaches all ranks, and no block skips it.
        """
        if self._must_exit:
            raise self._take_exit()

    def release(self) -> None:
        """Stop watching, and let a signal that was put off take effect."""
        self.is_ending.set()
        self._is_released.set()
        self._shield.remove()
        sigterm.forget(self._end_loop_first)
        self._gate.remove()

    def _take_exit(self) -> SystemExit:
        """The exception that ends the loop. It is raised only once."""
        self._must_exit = False
        return SystemExit(_EXIT_STATUS)

    def _end_loop_first(self) -> None:
        """Runs in the signal's own thread. When it returns, the signal may end the process."""
        team = present(self._team)
        grace = min(_settings.latest.grace, timing.GRACE)
        if isinstance(team, StoreTeam):
            team.end_if_lost()

        # If the job has ended already, the loop is on its way out with the real error.
        self._must_exit = not team.is_spoiled()
        if not self.is_ending.wait(grace):
            self._force_loop_to_end()

        if self.is_ending.wait(grace):
            self._is_released.wait()  # The rescue's save has a time limit of its own.
            # The process now exits by itself, once it has printed the error.
            threading.Event().wait(timing.LAST_WORDS)
        if journal.is_on():
            journal.terminated()

    def _force_loop_to_end(self) -> None:
        """The loop has not come to a ``check`` in time, so make it raise wherever it is."""
        causes = causes_of(SystemExit(_EXIT_STATUS), self._team.rank, "")
        verdict = Verdict(causes, problem=Problem("it was sent SIGTERM"))
        will_raise = self._team.end(verdict, self._loop_thread)
        if not will_raise:
            interrupt(self._loop_thread, lambda: self._must_exit, self._take_exit)


def _is_job_ending(team: Team, is_loop_over: threading.Event) -> bool:
    """Whether the loop is over, or soon will be because a rank is lost."""
    if is_loop_over.is_set():
        return True
    team = present(team)
    if not isinstance(team, StoreTeam):
        return False
    return bool(team.job.state.ended or team.monitor.lookout.gone())
