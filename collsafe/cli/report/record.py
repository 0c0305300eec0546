"""One line of a journal, checked. docs/journal-format.md explains the fields."""

from __future__ import annotations

import dataclasses
from typing import Any

_MAX_SECONDS = 1e11
"""The bound on times and durations. It falls in the year 5138, which can still be shown."""
_MAX_COUNT = 1 << 40


@dataclasses.dataclass(slots=True)
class Record:
    """A line may lack any field but ``kind`` and ``time``."""

    kind: str = ""
    time: float = 0
    elapsed: float = 0
    job: str = ""
    world_size: int = 0
    rank: int = 0
    """The rank that wrote the record. ``ranks`` are the ranks that the record is about."""
    host: str = ""
    steps: int = 0
    step: int | None = None
    block: str = ""
    ranks: list[int] = dataclasses.field(default_factory=list)
    hosts: list[str] = dataclasses.field(default_factory=list)
    cause: str = ""
    message: str = ""
    traceback: str = ""
    seconds_lost: float = 0
    ended: bool = False
    problem: str = ""
    waiting: float = 0
    more: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields that only some kinds or releases have. They are checked where they are read."""

    def text(self, name: str) -> str:
        """One of the fields in ``more``. Empty if it is missing, or is no text."""
        value = self.more.get(name)
        return value if type(value) is str else ""

    def number(self, name: str) -> int | None:
        """One of the fields in ``more``. None if it is missing, or is no sensible integer."""
        value = self.more.get(name)
        return value if type(value) is int and abs(value) < _MAX_COUNT else None

    def texts(self, name: str) -> list[str]:
        """One of the fields in ``more``, without any item that is no text. Empty if no list."""
        value = self.more.get(name)
        return [item for item in value if type(item) is str] if type(value) is list else []

    def table(self, name: str) -> dict[str, Any] | None:
        """One of the fields in ``more``. None if it is missing, or is no object."""
        value = self.more.get(name)
        return value if type(value) is dict else None


_COMMON_FIELDS = frozenset(field.name for field in dataclasses.fields(Record)) - {"more"}


def checked(fields: dict[str, Any]) -> Record | None:
    """The record that has these fields, which it takes over. None if they make no sense."""
    more = {name: fields.pop(name) for name in fields.keys() - _COMMON_FIELDS}
    record = Record(**fields, more=more)
    return record if _is_sound(record) else None


def _is_sound(record: Record) -> bool:
    """Whether the fields, which came from JSON, have their declared types and sensible values."""
    if type(record.ranks) is not list or type(record.hosts) is not list:
        return False
    if record.step is not None and type(record.step) is not int:
        return False

    names = (record.kind, record.job, record.host, record.block, *record.hosts)
    for text in (*names, record.cause, record.message, record.traceback, record.problem):
        if type(text) is not str:
            return False
    for time in (record.time, record.elapsed, record.seconds_lost, record.waiting):
        if type(time) not in (int, float) or not 0 <= time < _MAX_SECONDS:
            return False
    for count in (record.world_size, record.rank, record.steps, *record.ranks):
        if type(count) is not int or not 0 <= count < _MAX_COUNT:
            return False
    return bool(record.kind and record.time)
