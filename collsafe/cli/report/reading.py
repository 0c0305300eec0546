"""Read a journal's files. Any line may be cut off, or may come from another program."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from collsafe._runtime.journal import VERSION

_MAX_LINE_BYTES = 1 << 20
_MAX_SECONDS = 1e11
"""The bound on times and durations. It falls in the year 5138, which can still be shown."""
_MAX_COUNT = 1 << 40


@dataclasses.dataclass(frozen=True)
class Record:
    """One line of a journal, which may lack some fields. docs/journal-format.md explains them."""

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
    memory: object = None
    """``memory`` and ``shapes`` are not validated. Each is shown only if it is a dict."""
    shapes: object = None


_FIELD_NAMES = frozenset(field.name for field in dataclasses.fields(Record))


@dataclasses.dataclass
class Journal:
    """All that could be read, and how much could not."""

    records: list[Record] = dataclasses.field(default_factory=list)
    """In the order of their times."""
    unusable_lines: int = 0
    """A file that could not be read counts as one line."""
    newer_records: int = 0
    """The number of records in a later format than this release can read."""

    def incidents(self) -> list[Record]:
        """The records of what happened to the jobs, each event once."""
        incidents = []
        # The endings seen so far, as (job, kind). Ranks that have lost touch with each other each
        # record the job's end, and only the first of those records is kept.
        endings: set[tuple[str, str]] = set()
        for record in self.records:
            if record.kind in ("start", "totals", "end", "exit"):
                continue
            if record.ended:
                if (record.job, record.kind) in endings:
                    continue
                endings.add((record.job, record.kind))
            incidents.append(record)
        return incidents


def read_journal(path: Path) -> Journal:
    """Read one file, or every ``.jsonl`` file beneath a folder.

    Raises:
        OSError: The path does not exist, or is a folder that may not be read.
    """
    journal = Journal()
    for file_path in _files_at(path.resolve(strict=True)):
        try:
            with file_path.open("rb") as file:
                for line in _lines(file):
                    _add_line(journal, line)
        except OSError:
            journal.unusable_lines += 1
    journal.records.sort(key=lambda record: record.time)
    return journal


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # This raises if the folder may not be read. ``rglob`` would silently find nothing.
    os.listdir(path)
    return [match for match in sorted(path.rglob("*.jsonl")) if match.is_file()]


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line that is not blank. A line that is too long is cut short."""
    while line := file.readline(_MAX_LINE_BYTES):
        chunk = line
        while len(chunk) == _MAX_LINE_BYTES and not chunk.endswith(b"\n"):
            chunk = file.readline(_MAX_LINE_BYTES)
        if line.strip():
            yield line


def _add_line(journal: Journal, line: bytes) -> None:
    """Add the line's record to the journal, or count it as one that cannot be used."""
    fields = _json_object(line)
    version = fields.get("collsafe")
    if type(version) is int and version > VERSION:
        journal.newer_records += 1
        return

    # Ignore unknown fields, since a later release may add some to this format.
    record = Record(**{name: value for name, value in fields.items() if name in _FIELD_NAMES})
    if version == VERSION and _is_sound(record):
        journal.records.append(record)
    else:
        journal.unusable_lines += 1


def _json_object(line: bytes) -> dict[str, Any]:
    """Parse the line. Returns an empty dict if the line is not a JSON object."""
    try:
        value = json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_sound(record: Record) -> bool:
    """Whether the fields, which came from JSON, have their declared types and sensible values."""
    if type(record.ranks) is not list or type(record.hosts) is not list:
        return False
    if record.step is not None and type(record.step) is not int:
        return False

    names = [record.kind, record.job, record.host, record.block, *record.hosts]
    texts = [record.cause, record.message, record.traceback, record.problem]
    if not all(type(text) is str for text in names + texts):
        return False

    times = [record.time, record.elapsed, record.seconds_lost, record.waiting]
    if not all(type(time) in (int, float) and 0 <= time < _MAX_SECONDS for time in times):
        return False

    counts = [record.world_size, record.rank, record.steps, *record.ranks]
    if not all(type(count) is int and 0 <= count < _MAX_COUNT for count in counts):
        return False

    return bool(record.kind and record.time)
