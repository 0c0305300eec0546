"""What a back end tells the status of the job that this process is a rank of."""

from __future__ import annotations

import time
import weakref

from collsafe._protocol import timing
from collsafe._protocol.membership import blamed_by
from collsafe._protocol.messages import Verdict
from collsafe._runtime import succession
from collsafe._runtime.job import Job
from collsafe._runtime.status.notes import Glance
from collsafe._runtime.succession import Replacement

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
        if succession.replacement is not None and succession.legacy is not None:
            self.began_at = succession.legacy.began_at  # It is still the same job.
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
        state = self._state
        return state.verdict if state and not state.is_paused else None

    @property
    def replacement(self) -> Replacement | None:
        """The one that is under way. It begins with the pause, before the ranks meet."""
        state = self._state
        replacement = succession.replacement
        if state is None or state.verdict is None:
            return replacement
        if not state.is_paused:
            return None
        replacement = replacement or Replacement(frozenset(), timing.NEWCOMER_WAIT)
        return replacement._replace(ranks=replacement.ranks | blamed_by(state.verdict))

    def glances(self) -> tuple[Glance, ...]:
        """What the monitors last saw. This must not use the store, a device or a file."""
        return ()
