"""Add up similar incidents as they are read. The dataclasses' fields are keys of ``--json``."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from collsafe._runtime.journal import tracebacks
from collsafe.cli.report.record import Record

_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(?:[.,]\d+)*")
_MESSAGE_CHARACTERS_COMPARED = 80
_MAX_CAUSES = 1000
"""Beyond that many, messages no longer tell causes apart. Each may name another file."""
_MAX_PLACES = 100


@dataclass
class Place:
    """The incidents of one cause that are known to have the same frames in their tracebacks."""

    traceback: str = ""
    count: int = 0
    ranks: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Cause:
    """A group of similar incidents. The fields down to ``shapes`` come from one example."""

    cause: str
    message: str
    traceback: str = ""
    memory: dict[str, Any] | None = None
    shapes: dict[str, Any] | None = None
    count: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    seconds_lost: float = 0.0
    ranks: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    first: float = 0.0
    """The time of the earliest incident."""
    last: float = 0.0
    places: dict[str, Place] = field(default_factory=dict)
    """By the name that ``place_of`` gives."""

    def add(self, incident: Record) -> None:
        # A journal keeps only the first few tracebacks of a place.
        if not self.count or (incident.traceback and not self.traceback):
            self.message = incident.message
            self.traceback = incident.traceback
            self.memory = incident.table("memory")
            self.shapes = incident.table("shapes")
        self.first = min(self.first, incident.time) if self.count else incident.time
        self.last = max(self.last, incident.time)
        self.count += 1
        self.kinds[incident.kind] += 1
        self.seconds_lost += incident.seconds_lost
        self.ranks.update(incident.ranks)
        self.hosts.update(filter(None, incident.hosts))

        name = place_of(incident)
        if name and (name in self.places or len(self.places) < _MAX_PLACES):
            place = self.places.setdefault(name, Place())
            place.traceback = place.traceback or incident.traceback
            place.count += 1
            place.ranks.update(incident.ranks)


class Causes:
    """All causes of a journal."""

    def __init__(self) -> None:
        self._causes: dict[tuple[object, ...], Cause] = {}

    def add(self, incident: Record) -> Cause:
        cause = self.find(incident)
        if cause is None:
            is_full = len(self._causes) >= _MAX_CAUSES
            key = _rough_key(incident) if is_full else _key(incident)
            cause = self._causes[key] = Cause(incident.cause or incident.kind, incident.message)
        cause.add(incident)
        return cause

    def find(self, incident: Record) -> Cause | None:
        return self._causes.get(_key(incident)) or self._causes.get(_rough_key(incident))

    def add_slow_ranks(self, hosts: dict[int, str], seconds: float, ended_at: float) -> None:
        """Add the cost of waits that have no records, since each was short."""
        cause = self._causes.setdefault(
            (*sorted(hosts.items()), "slow"), Cause("a slow rank", "", first=ended_at)
        )
        cause.seconds_lost += seconds
        cause.ranks.update(hosts)
        cause.hosts.update(filter(None, hosts.values()))
        cause.last = max(cause.last, ended_at)

    def costliest_first(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda cause: (-cause.seconds_lost, -cause.count))


def place_of(incident: Record) -> str:
    """A name for the incident's place of failure. Empty if the record does not tell it."""
    named = incident.text("place")
    if named or not incident.traceback:
        return named
    return tracebacks.place_of(incident.traceback) or "no frames"


def _key(incident: Record) -> tuple[object, ...]:
    """Messages that differ only in their numbers share a key. So do waits for the same ranks."""
    if incident.kind == "wait":
        return (incident.cause, *incident.ranks, *incident.hosts, None)
    pattern = _NUMBER.sub("#", incident.message[:_MESSAGE_CHARACTERS_COMPARED])
    return (incident.cause or incident.kind, pattern)


def _rough_key(incident: Record) -> tuple[object, ...]:
    return (incident.cause or incident.kind,)
