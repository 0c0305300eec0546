"""Append to a process's own file of the journal. Whatever the disk does, training goes on.

A write can hang, as on a network file system. So lines are queued, and a thread writes them. The
caller waits only briefly for that thread, and no second one starts while it is stuck.
"""

from __future__ import annotations

import collections
import enum
import json
import os
import re
import threading
import time
from collections.abc import Mapping

from collsafe._protocol import timing
from collsafe._protocol.text import printable
from collsafe._settings import log

__protected__ = True

_MIB = 1 << 20
MAX_BYTES = 10 * _MIB
_RESERVED_BYTES = 1 * _MIB
"""Room beyond the limit, for the records of the job's end."""
_MAX_TRACEBACKS_PER_PLACE = 10
_MAX_QUEUED_LINES = 1000


class _Trouble(enum.Enum):
    """The troubles that the user is warned of, once each."""

    FULL = enum.auto()
    UNWRITABLE = enum.auto()


class JournalFile:
    """One process's file. No file is shared: appending is not atomic on a network file system."""

    def __init__(self, folder: str, host: str, rank: int) -> None:
        self.folder = folder
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{host}-rank{rank}-{os.urandom(4).hex()}"
        safe_name = re.sub(r"[^\w.-]", "_", name)
        self._path = os.path.join(os.path.abspath(os.path.expanduser(folder)), f"{safe_name}.jsonl")

        self._bytes_accepted = 0
        self._counts: collections.Counter[tuple[object, ...]] = collections.Counter()
        """How many records there have been of each kind, cause and place."""
        self._queue: collections.deque[bytes] = collections.deque(maxlen=_MAX_QUEUED_LINES)
        self._writing = threading.Lock()
        """Held for the one thread that writes, and that may be stuck in the file system."""
        self._may_end_in_mid_line = False
        self._warned_of: dict[_Trouble, object] = {}

    def append(self, record: Mapping[str, object], *, is_final: bool) -> None:
        """Add a record. One that ``is_final`` keeps its traceback, and may use the reserved room.

        Raises:
            ValueError: The record holds a number that JSON cannot.
        """
        sort = (record["kind"], record.get("cause"), record.get("place"))
        self._counts[sort] += 1
        if self._counts[sort] > _MAX_TRACEBACKS_PER_PLACE and not is_final:
            record = {**record, "traceback": ""}
        line = json.dumps(record, allow_nan=False).encode() + b"\n"

        limit = MAX_BYTES + _RESERVED_BYTES if is_final else MAX_BYTES
        if self._bytes_accepted + len(line) > limit:
            self._warn_once(
                _Trouble.FULL,
                f"has reached its limit of {MAX_BYTES // _MIB} MiB. "
                "Only what ends the job will be added",
            )
            return
        self._bytes_accepted += len(line)
        self._queue.append(line)
        self._start_writer()

    def _start_writer(self) -> None:
        """Have the queue written, and wait briefly for that."""
        if not self._writing.acquire(blocking=False):
            return  # The thread that is writing will find the new line.
        try:
            writer = threading.Thread(
                target=self._write_queue, name="collsafe-journal", daemon=True
            )
            writer.start()
        except RuntimeError:  # No thread can start once the interpreter is shutting down.
            self._write_queue()
        else:
            writer.join(timing.FLUSH_WAIT)

    def _write_queue(self) -> None:
        """Write all queued lines. The caller holds ``_writing``, and this method releases it."""
        while True:
            try:
                while self._queue:
                    self._write_line(self._queue.popleft())
            finally:
                self._writing.release()

            # A line may have come between the last look at the queue and the release.
            if not self._queue:
                return
            if not self._writing.acquire(blocking=False):
                return

    def _write_line(self, line: bytes) -> None:
        if self._may_end_in_mid_line:
            # Start a new line, so that the rest of a failed write does not spoil this record.
            line = b"\n" + line
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "ab") as file:
                file.write(line)
        except OSError as error:
            self._may_end_in_mid_line = True
            self._warn_once(
                _Trouble.UNWRITABLE,
                f"cannot be written: {error.strerror}. Training goes on without it",
            )
        else:
            self._may_end_in_mid_line = False

    def _warn_once(self, trouble: _Trouble, text: str) -> None:
        # ``setdefault`` tests and sets in one step, so of two threads only one finds its own token.
        token = object()
        if self._warned_of.setdefault(trouble, token) is token:
            log.warning(
                "collsafe: the journal in %s %s. This is reported once.",
                printable(self.folder),
                text,
            )
