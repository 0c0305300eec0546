"""What a back end tells the status of the job that this process is a rank of."""

from __future__ import annotations

import time
import weakref

from collsafe._protocol.messages import Verdict
from collsafe._runtime.job import Job
from collsafe._runtime.status.notes import Glance

__protected__ = True


class Source:
    """A back end subclasses this. By itself it stands for a rank with no team to look at.

    The status calls it from its own threads, for as long as the process lives.
    """

    def __init__(self, name: str, rank: int, size: int, job: Job | None = None) -> None:
        self._name = name
        self.rank = rank
        self.size = size
        self.began_at = time.monotonic()
        # The reference is weak, since a job that has been closed must let go of its store.
        self._job = weakref.ref(job) if job else None
        self._state = job.state if job else None

    @property
    def name(self) -> str:
        """The job's name in the journal. It may change once the ranks have met."""
        return self._name

    @property
    def job(self) -> Job | None:
        return self._job() if self._job else None

    @property
    def verdict(self) -> Verdict | None:
        """Why the job cannot go on, if it cannot."""
        return self._state.verdict if self._state else None

    def glances(self) -> tuple[Glance, ...]:
        """What the monitors last saw. This must not use the store, a device or a file."""
        return ()
