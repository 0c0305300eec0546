"""The batches that a journal's records name as kept."""

from __future__ import annotations

from dataclasses import dataclass

from collsafe._protocol.text import first_line
from collsafe.cli._units import counted, moment
from collsafe.cli.report.record import Record

_MAX_BATCHES = 10_000
_MAX_SHOWN = 10
_MAX_PATH_CHARACTERS = 1000
_MAX_CAUSE_CHARACTERS = 100


@dataclass(frozen=True)
class KeptBatch:
    """One entry, and the first failure that has named it."""

    path: str
    job: str
    time: float
    cause: str


class KeptBatches:
    """Collects the entries as the records are read."""

    def __init__(self) -> None:
        self._by_path: dict[str, KeptBatch] = {}

    def add(self, record: Record) -> None:
        paths = record.more.get("kept")
        if type(paths) is not list:
            return
        for path in paths:
            if type(path) is str and len(self._by_path) < _MAX_BATCHES:
                self._by_path.setdefault(
                    path, KeptBatch(path, record.job, record.time, record.cause)
                )

    def latest_first(self) -> list[KeptBatch]:
        return sorted(self._by_path.values(), key=lambda batch: (-batch.time, batch.path))


def lines(batches: list[KeptBatch]) -> list[str]:
    """A line for each of the first few."""
    shown = [
        f"{first_line(batch.path, _MAX_PATH_CHARACTERS)}  "
        f"({first_line(batch.cause, _MAX_CAUSE_CHARACTERS)}, {moment(batch.time)})"
        for batch in batches[:_MAX_SHOWN]
    ]
    if len(batches) > _MAX_SHOWN:
        shown.append(f"({counted(len(batches) - _MAX_SHOWN, 'more file')}: see --json)")
    return shown
