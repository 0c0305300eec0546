"""Memory that a rank's supervisor shares with its workers, and that so outlives each of them.

The memory has no name, and only processes that were forked from the supervisor can reach it. So
unlike the store it is trusted, and may hold pickles.
"""

from __future__ import annotations

import os
import pickle
import struct
from typing import Any

__protected__ = True

_LENGTH = struct.Struct("Q")


class Slot:
    """Holds one value. A writer that is killed half-way leaves it empty, and never half-written."""

    bytes_written = 0
    """By all slots. The kernel counts them as written to files."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("collsafe")

    def put(self, value: object) -> None:
        data = memoryview(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        self.clear()
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], _LENGTH.size + written)
        os.pwrite(self._descriptor, _LENGTH.pack(written), 0)
        Slot.bytes_written += written

    def clear(self) -> None:
        os.pwrite(self._descriptor, _LENGTH.pack(0), 0)

    def get(self) -> Any:
        """The value, or None if there is none."""
        header = os.pread(self._descriptor, _LENGTH.size, 0)
        length = _LENGTH.unpack(header)[0] if header else 0
        if not length:
            return None
        return pickle.loads(os.pread(self._descriptor, length, _LENGTH.size))


class Locker:
    """All slots of one rank."""

    def __init__(self) -> None:
        self.contact = Slot()
        """Where the log of departures is. Empty until the rank can be replaced."""
        self.set_up = Slot()
        """The first worker's tape, up to its loop."""
        self.settled = Slot()
        """The generation with which the latest worker came that has finished a step."""
        self.farewell = Slot()
        """Why the worker is ending on purpose, and must not be replaced."""
        self._marks = (Slot(), Slot())

    def mark(self, serial: int) -> Slot:
        """The slot of a mark. A new one leaves the last alone, since it may never be confirmed."""
        return self._marks[serial % len(self._marks)]
