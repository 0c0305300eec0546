"""What a rank on ``torch.distributed`` tells ``collsafe status``."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import time
from collections.abc import Iterator

from collsafe._protocol.ledger import Digest, Page
from collsafe._protocol.messages import Answer, State
from collsafe._runtime import launchers, status
from collsafe._runtime.status.notes import Glance
from collsafe._store.team import StoreTeam

__protected__ = True

_MAX_TEAMS = 8
_MAX_PAGES = 256
_VARIABLES_OF_A_LAUNCH = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
)


class TorchSource(status.Source):
    """A rank that has a process group."""

    def glances(self) -> tuple[Glance, ...]:
        job = self.job
        if job is None or job.closed:
            return ()
        teams = [team for team in job.teams if isinstance(team, StoreTeam) and not team.is_retired]
        widest_first = sorted(teams, key=lambda team: -len(team.ranks))
        return tuple(_glance(team) for team in widest_first[:_MAX_TEAMS])


def _glance(team: StoreTeam) -> Glance:
    job = team.job
    sightings = team.monitor.lookout.sightings
    with job.lock:
        other_team = team.thread.parked_at
        if other_team is team.machine:
            other_team = None
        answer = sightings.answer(
            team.rank,
            team.thread.moves,
            exit_number=team.machine.exit.number,
            team=other_team.name if other_team else "",
            needs=other_team.ranks if other_team else (),
            pages=team.operations.ledger.pages(keep=1),
            shared=team.operations.shared_groups(),
        )
    samples = sightings.samples()
    return Glance(
        dataclasses.replace(answer, pages=_counts_only(answer.pages)),
        members=() if len(team.ranks) == job.size else team.ranks,
        looks=len(samples),
        waits=sum(samples),
    )


def _counts_only(pages: tuple[Page, ...]) -> tuple[Page, ...]:
    """The pages with only what tells who is behind."""
    if len(pages) > _MAX_PAGES:
        pages = tuple(page for page in pages if not page.channel.point_to_point)
    return tuple(dataclasses.replace(page, ops=(), digest=Digest()) for page in pages)


class _JoiningSource(status.Source):
    """A rank in ``init_process_group``. The job has no store yet, and so no name of its own."""

    def __init__(self, place: launchers.Place) -> None:
        launch = repr([os.environ.get(variable) for variable in _VARIABLES_OF_A_LAUNCH])
        name = hashlib.blake2b(launch.encode(), digest_size=6).hexdigest()
        super().__init__(f"{name}.starting", place.rank, place.size)
        self.is_waiting = True

    def glances(self) -> tuple[Glance, ...]:
        if not self.is_waiting:
            return ()
        waited = time.monotonic() - self.began_at
        answer = Answer(
            call=0,
            rank=self.rank,
            host="",
            state=State.BLOCKED,
            idle=waited,
            still=waited,
            operation="init_process_group",
        )
        return (Glance(answer),)


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """Answer while the process group is being made, where ranks wait for one that never comes."""
    place = launchers.launched_as()
    if place is None or place.size == 1:
        yield
        return
    source = _JoiningSource(place)
    status.join(source)
    try:
        yield
    finally:
        source.is_waiting = False
    status.leave(source)  # This process is on its own, if no job has taken its place by now.
