"""Add up one job's replaced ranks. The dataclasses' fields are keys of ``--json``."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from collsafe.cli.report.blames import Blames
from collsafe.cli.report.causes import Cause
from collsafe.cli.report.record import Record

_MAX_CAVEATS = 20
_MAX_PAUSES = 5000
"""How many of a job's replacements are checked for overlap."""


@dataclass(frozen=True)
class ReplacedRank:
    """A rank, and how many of its processes were replaced."""

    rank: int
    host: str
    count: int


@dataclass(frozen=True)
class Caveat:
    """Why the run may differ from an undisturbed one, since these ranks were replaced."""

    reason: str
    ranks: list[int]


class _Pause(NamedTuple):
    began_at: float
    ended_at: float
    cause: Cause


class Replacements:
    """Those of one job. The seconds are right after ``remove_overlap``."""

    def __init__(self) -> None:
        self.blames = Blames()
        self.seconds_lost = 0.0
        self._ranks_by_caveat: dict[str, set[int]] = defaultdict(set)
        self._pauses: list[_Pause] = []

    def add(self, record: Record, cause: Cause) -> None:
        self.blames.add(record)
        self.seconds_lost += record.seconds_lost
        for reason in record.texts("caveats"):
            if reason in self._ranks_by_caveat or len(self._ranks_by_caveat) < _MAX_CAVEATS:
                self._ranks_by_caveat[reason].update(record.ranks or [record.rank])
        if len(self._pauses) < _MAX_PAUSES:
            self._pauses.append(_Pause(record.time - record.seconds_lost, record.time, cause))

    def remove_overlap(self) -> float:
        """Count a pause once, though each newcomer has recorded it. Returns what that takes off."""
        removed = 0.0
        counted_until = 0.0
        for pause in sorted(self._pauses, key=lambda pause: pause.began_at):
            overlap = max(0.0, min(counted_until, pause.ended_at) - max(0.0, pause.began_at))
            counted_until = max(counted_until, pause.ended_at)
            pause.cause.seconds_lost -= overlap
            removed += overlap
        self._pauses.clear()
        self.seconds_lost -= removed
        return removed

    def ranks(self, hosts: dict[int, str]) -> list[ReplacedRank]:
        """The one that was replaced most often comes first."""
        counts = sorted(self.blames.by_rank.items(), key=lambda pair: (-pair[1], pair[0]))
        return [ReplacedRank(rank, hosts.get(rank, ""), count) for rank, count in counts]

    def caveats(self) -> list[Caveat]:
        return [Caveat(reason, sorted(ranks)) for reason, ranks in self._ranks_by_caveat.items()]
