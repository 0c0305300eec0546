"""Read a journal's files, one record at a time.

Any line may be cut off, or may come from another program. A folder may also hold links, compressed
files, and copies of its own files.
"""

from __future__ import annotations

import array
import importlib
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from collsafe._runtime.journal import VERSION
from collsafe.cli.report.record import Record, checked

_SUFFIX = ".jsonl"
_DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
"""The module for each suffix. It is imported when needed, since a Python may be built without."""
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MARK = b'"collsafe"'
"""Every record begins with this key."""
_LINES_TO_RECOGNISE = 100
"""A file with no mark in that many lines is no journal. It may be a data set of any size."""
_MAX_LINE_BYTES = 1 << 20

_Writer = tuple[str, int]
"""A job's name, and a rank."""


@dataclass(frozen=True)
class Unread:
    """A file or folder that may hold records, and that could not be read, or not to its end."""

    path: str
    reason: str


@dataclass
class Gaps:
    """What the report could not take into account."""

    unread: list[Unread] = field(default_factory=list)
    unusable_lines: int = 0
    newer_records: int = 0
    """The number of records in a later format than this release can read."""


class _NoJournal(Exception):
    """The file belongs to another program."""


class _Copies:
    """Recognises the lines that an earlier file has had. It keeps 8 bytes for each line.

    A process writes one file, so a line can only repeat those of its own writer. Lines that are
    equal within one file are no copies.
    """

    def __init__(self) -> None:
        self._hashes: dict[_Writer, array.array[int]] = defaultdict(lambda: array.array("q"))
        self._of_earlier_files: dict[_Writer, Counter[int]] = {}

    def begin_file(self) -> None:
        self._of_earlier_files = {}

    def is_copy(self, writer: _Writer, line: bytes) -> bool:
        earlier = self._of_earlier_files.get(writer)
        if earlier is None:
            earlier = self._of_earlier_files[writer] = Counter(self._hashes[writer])
        line_hash = hash(line)
        if earlier.get(line_hash):
            earlier[line_hash] -= 1
            return True
        self._hashes[writer].append(line_hash)
        return False


class Journal:
    """One file, or all files of a journal beneath a folder."""

    def __init__(self, path: Path) -> None:
        """Raises ``OSError`` if the path does not exist, or is a folder that may not be read."""
        self._unlisted: list[Unread] = []
        self.files = [path]
        path.stat()
        if path.is_dir():
            os.listdir(path)
            self.files = list(self._files_beneath(path))

        self.gaps = Gaps()
        """Complete once ``records`` has been read to its end."""
        self.folders: dict[str, Path] = {}
        """For each job that has been read, the folder with its files."""

    def records(self) -> Iterator[Record]:
        """Read the files anew, and yield each record once. They are not in the order of time."""
        self.gaps = Gaps(self._unlisted.copy())
        copies = _Copies()
        for path in self.files:
            copies.begin_file()
            try:
                with _open(path) as file:
                    for line in _lines_of_journal(file):
                        record = self._parse(line)
                        if record is None or copies.is_copy((record.job, record.rank), line):
                            continue
                        if record.job not in self.folders:
                            self.folders[record.job] = path.parent
                        yield record
            except _NoJournal:
                self.gaps.unread.append(Unread(str(path), "it holds no records of collsafe's"))
            except Exception as error:  # Each decompressor has errors of its own.
                self.gaps.unread.append(Unread(str(path), _reason(error)))

    def _files_beneath(self, top: Path) -> Iterator[Path]:
        """Follow links too, but enter no folder twice."""

        def note_error(error: OSError) -> None:
            # Hidden folders are those of tools, such as other users' ``collsafe status``.
            if not os.path.basename(error.filename).startswith("."):
                self._unlisted.append(Unread(error.filename, _reason(error)))

        entered = set()
        for folder, subfolders, names in os.walk(top, onerror=note_error, followlinks=True):
            real_folder = os.path.realpath(folder)
            if real_folder in entered:
                subfolders.clear()
                continue
            entered.add(real_folder)
            subfolders.sort()
            for name in sorted(names):
                path = Path(folder, name)
                if os.path.islink(path) and not os.path.exists(path):
                    self._unlisted.append(Unread(str(path), "it is a link that leads nowhere"))
                elif name.endswith(_ARCHIVE_SUFFIXES):
                    self._unlisted.append(Unread(str(path), "it is an archive, to be unpacked"))
                elif _SUFFIX in path.suffixes and os.path.isfile(path):
                    yield path

    def _parse(self, line: bytes) -> Record | None:
        """The line's record. If it has none, that is counted."""
        fields = _json_object(line)
        version = fields.pop("collsafe", None)
        if type(version) is int and version > VERSION:
            self.gaps.newer_records += 1
            return None
        record = checked(fields) if version == VERSION else None
        if record is None:
            self.gaps.unusable_lines += 1
        return record


def is_part_of_a_journal(path: Path) -> bool:
    """Whether a file of this name is one of a journal's, or would be read as one."""
    if _SUFFIX in path.resolve().suffixes:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return "collsafe" in _json_object(file.readline(_MAX_LINE_BYTES))


def _open(path: Path) -> io.BufferedIOBase:
    module = _DECOMPRESSORS.get(path.suffix)
    if module is None:
        return path.open("rb")
    file: io.BufferedIOBase = importlib.import_module(module).open(path, "rb")
    return file


def _lines_of_journal(file: io.BufferedIOBase) -> Iterator[bytes]:
    """Raises ``_NoJournal`` before it has yielded a line, or never."""
    lines = _lines(file)
    first_lines = []
    for line in lines:
        first_lines.append(line)
        if _MARK in line:
            yield from first_lines
            yield from lines
            return
        if len(first_lines) == _LINES_TO_RECOGNISE:
            break
    if first_lines:
        raise _NoJournal


def _lines(file: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield each line that is not blank, stripped. A line that is too long is cut short."""
    while line := file.readline(_MAX_LINE_BYTES):
        chunk = line
        while len(chunk) == _MAX_LINE_BYTES and not chunk.endswith(b"\n"):
            chunk = file.readline(_MAX_LINE_BYTES)
        if line := line.strip():
            yield line


def _json_object(line: bytes) -> dict[str, Any]:
    """Parse the line. Returns an empty dict if the line is not a JSON object."""
    try:
        value = json.loads(line.decode(errors="replace").removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
