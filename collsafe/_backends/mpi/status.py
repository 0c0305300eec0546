"""What a rank on MPI tells ``collsafe status``."""

from __future__ import annotations

from collsafe._backends.mpi.job import MpiJob, MpiWait
from collsafe._runtime import status
from collsafe._runtime.sightings import Sightings
from collsafe._runtime.status.notes import Glance

__protected__ = True


class MpiSource(status.Source):
    """A rank of ``COMM_WORLD``."""

    def __init__(self, job: MpiJob, sightings: Sightings) -> None:
        super().__init__(job.name, job.rank, job.size, job)
        self._mpi_job = job
        self._sightings = sightings

    @property
    def name(self) -> str:
        return self._mpi_job.name

    def glances(self) -> tuple[Glance, ...]:
        thread = self._mpi_job.owner
        wait = thread.wait
        team = ""
        needs: tuple[int, ...] = ()
        if isinstance(wait, MpiWait):
            is_for_all = len(wait.control.ranks) == self.size
            team = "" if is_for_all else str(wait.control.id)
            needs = wait.needs or (() if is_for_all else wait.control.ranks)
        answer = self._sightings.answer(self.rank, thread.moves, team=team, needs=needs)
        samples = self._sightings.samples()
        return (Glance(answer, looks=len(samples), waits=sum(samples)),)
