"""Whether a job with no end on record is running, or was killed outright."""

from __future__ import annotations

import functools
import sys
import time
from pathlib import Path

from collsafe._protocol import timing
from collsafe._runtime import processes
from collsafe.cli import status
from collsafe.cli.report.outcomes import Outcome, ranks_that_went_on, ranks_without_exit
from collsafe.cli.report.tally import Process, Tally
from collsafe.cli.status.jobs import JobState

_LONGEST_SILENCE = 4 * timing.TOTALS_INTERVAL
"""Each rank of a running job of several ranks writes its totals at an interval."""
_OUTCOMES = {
    JobState.RUNNING: Outcome.RUNNING,
    JobState.STUCK: Outcome.STUCK,
    JobState.KILLED: Outcome.KILLED,
}


class Liveness:
    """Looks for jobs among this host's processes, and asks them as ``collsafe status`` does."""

    def __init__(self) -> None:
        self._states = functools.cache(status.states)
        """Asks once for each folder."""

    def outcome(self, job: Tally, folder: Path) -> Outcome:
        """``folder`` has the job's files."""
        gone = [_is_gone(job.processes[rank]) for rank in ranks_without_exit(job)]
        went_on = [job.processes[rank] for rank in ranks_that_went_on(job) if rank in job.processes]
        if not gone:
            # Without a group a rank writes no totals, and ``os._exit`` is a common way to end.
            is_running = False in map(_is_gone, went_on)
            return Outcome.RUNNING if is_running else Outcome.UNKNOWN
        if all(gone):
            return Outcome.KILLED
        if sys.platform != "win32":
            state = self._states(folder).get(job.name)
            if state is not None and state in _OUTCOMES:
                return _OUTCOMES[state]
        if False in gone:
            return Outcome.RUNNING

        writes_totals = job.start is not None and job.world_size > 1
        if writes_totals and time.time() - job.last_time > _LONGEST_SILENCE:
            return Outcome.KILLED
        return Outcome.UNKNOWN


def _is_gone(process: Process) -> bool | None:
    """None if the process cannot be seen from here."""
    is_here = process.machine and process.machine == processes.machine()
    if not is_here or process.pid is None or not process.pid_started:
        return None
    started = processes.start_time(process.pid)
    if started == "":
        return None
    return started != process.pid_started
