"""Append to a process's own file of the journal. Whatever the disk does, training goes on.

A write can hang, as on a network file system. So lines are queued, and a thread writes them. The
caller waits only briefly for that thread, and not at all while it is stuck. The thread lasts as
long as the file, since from Python 3.12 on an exit hook cannot start one.
"""

from __future__ import annotations

import collections
import contextlib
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
_LAST_LINES_WAIT = 3 * timing.FLUSH_WAIT
"""A job whose last lines are lost looks as if it was killed, so a slow disk gets more time."""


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
        self._changed = threading.Condition()
        """Guards the queue and the two flags."""
        self._is_busy = False
        """Whether a line is queued or is being written."""
        self._is_closed = False
        self._may_end_in_mid_line = False
        self._warned_of: dict[_Trouble, object] = {}

        self._writer = threading.Thread(target=self._serve, name="collsafe-journal", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter may be shutting down already.
            self._writer.start()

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
        self._send(line)

    def wait_for_last_lines(self) -> None:
        """Give the queued lines some time to be written, since the process may be about to end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_busy, _LAST_LINES_WAIT)

    def close(self) -> None:
        """Let the thread end, once it has written the queued lines."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _send(self, line: bytes) -> None:
        """Have the line written, and wait briefly for that unless the thread is behind."""
        if self._writer.ident is None:
            self._write_line(line)  # The thread could not start.
            return
        with self._changed:
            if self._is_closed:
                return
            was_busy = self._is_busy
            self._is_busy = True
            self._queue.append(line)
            self._changed.notify_all()
            if not was_busy:
                self._changed.wait_for(lambda: not self._is_busy, timing.FLUSH_WAIT)

    def _serve(self) -> None:
        while (line := self._next_line()) is not None:
            self._write_line(line)

    def _next_line(self) -> bytes | None:
        """Wait for a line. None if the file is closed and has none left."""
        with self._changed:
            if not self._queue:
                self._is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue or self._is_closed)
            return self._queue.popleft() if self._queue else None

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
