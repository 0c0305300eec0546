"""Lay each job's incidents out on a grid: a *lane* for each range of ranks, and columns of time.

A cell that has incidents is a *mark*. It keeps only a few of them, so the size of a timeline does
not grow with the number of ranks or of incidents.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from collsafe.cli.report import kinds, saves
from collsafe.cli.report.causes import place_of
from collsafe.cli.report.kinds import Role, Tone
from collsafe.cli.report.record import Record
from collsafe.cli.report.saves import Saved
from collsafe.cli.report.tally import Tally

COLUMNS = 24
"""So few that a finger can hit one on a phone."""
_MAX_LANES = 16
_MAX_LANES_WITH_MANY_JOBS = 8
_MANY_JOBS = 10
_MAX_KEPT_IN_MARK = 8
_KEPT_IN_ALL = 4000
"""Beyond about that many incidents, a mark keeps only one of each sort."""
_MIN_SPAN_SECONDS = 0.001


@dataclass
class Mark:
    """A cell of the timeline that has incidents."""

    counts: Counter[str] = field(default_factory=Counter)
    """By kind."""
    tone: Tone = Tone.OTHER
    kept: list[Record] = field(default_factory=list)

    def add(self, incident: Record, keeps_repeats: bool) -> None:
        self.counts[incident.kind] += 1
        self.tone = max(self.tone, tone_of(incident))
        is_repeat = any(_sort_of(kept) == _sort_of(incident) for kept in self.kept)
        has_room = len(self.kept) < _MAX_KEPT_IN_MARK
        if is_repeat and not (keeps_repeats and has_room):
            return
        if not has_room:
            # Make room by a repeat, or else by the mildest.
            sorts = Counter(map(_sort_of, self.kept))
            spare = min(self.kept[::-1], key=lambda kept: (-sorts[_sort_of(kept)], tone_of(kept)))
            if sorts[_sort_of(spare)] == 1 and tone_of(spare) >= tone_of(incident):
                return
            self.kept.remove(spare)
        self.kept.append(incident)

    def shown(self) -> list[Record]:
        """The kept incidents: the gravest first, and of those the earliest."""
        return sorted(self.kept, key=lambda incident: (-tone_of(incident), incident.time))


class Timeline:
    """The grid of one job."""

    def __init__(self, job: Tally, max_lanes: int, keeps_repeats: bool) -> None:
        self.began = job.began
        self.ended = job.last_time
        self._world_size = max(job.world_size, max(job.hosts, default=0) + 1)
        self._ranks_per_lane = math.ceil(self._world_size / max_lanes)
        self._hosts = job.hosts
        self._keeps_repeats = keeps_repeats
        self.lanes: list[dict[int, Mark]] = [
            {} for _ in range(0, self._world_size, self._ranks_per_lane)
        ]
        """The marks of each lane, by their column."""

    def add(self, incident: Record) -> None:
        span = max(self.ended - self.began, _MIN_SPAN_SECONDS)
        # A running job may have written more since its extent was measured.
        column = max(0, min(COLUMNS - 1, int((incident.time - self.began) / span * COLUMNS)))
        ranks = incident.ranks or [incident.rank]
        for lane in {min(rank // self._ranks_per_lane, len(self.lanes) - 1) for rank in ranks}:
            self.lanes[lane].setdefault(column, Mark()).add(incident, self._keeps_repeats)

    def ranks_of(self, lane: int) -> range:
        first = lane * self._ranks_per_lane
        return range(first, min(first + self._ranks_per_lane, self._world_size))

    def host_of(self, lane: int) -> str:
        """The host of the lane's ranks. Empty if there are several, or if none is known."""
        ranks = self.ranks_of(lane)
        hosts = {host for rank, host in self._hosts.items() if rank in ranks}
        return hosts.pop() if len(hosts) == 1 else ""


def lay_out(jobs: list[Tally], records: Iterable[Record]) -> dict[str, Timeline]:
    """The timelines of these jobs, by name."""
    max_lanes = _MAX_LANES if len(jobs) < _MANY_JOBS else _MAX_LANES_WITH_MANY_JOBS
    keeps_repeats = sum(job.kinds.total() for job in jobs) <= _KEPT_IN_ALL
    timelines = {job.name: Timeline(job, max_lanes, keeps_repeats) for job in jobs}

    def add(record: Record) -> None:
        if record.job in timelines and kinds.kind_of(record).role is not Role.LIFE:
            timelines[record.job].add(record)

    for record in records:
        if not record.ended:  # Several ranks may have recorded the end. The tally has it once.
            add(record)
    for job in jobs:
        for ending in job.endings.values():
            add(ending)
    return timelines


def tone_of(incident: Record) -> Tone:
    kind = kinds.kind_of(incident)
    if kind.role is not Role.SAVE:
        return Tone.ERROR if incident.ended else kind.tone
    saved = saves.outcome_of(incident)
    if saved.is_loss:
        return Tone.NOT_SAVED
    return Tone.SAVED if saved is Saved.SAVED else Tone.OTHER


def _sort_of(incident: Record) -> tuple[str, str, str]:
    return incident.kind, incident.cause, place_of(incident)
