"""Memory that a rank's supervisor shares with its workers, and that so outlives each of them.

The memory has no name, and only processes that were forked from the supervisor can reach it. So
unlike the store it is trusted, and may hold pickles.
"""

from __future__ import annotations

import copy
import enum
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

    def close(self) -> None:
        os.close(self._descriptor)

    def get(self) -> Any:
        """The value, or None if there is none."""
        header = os.pread(self._descriptor, _LENGTH.size, 0)
        length = _LENGTH.unpack(header)[0] if header else 0
        if not length:
            return None
        return pickle.loads(os.pread(self._descriptor, length, _LENGTH.size))


class Stage(enum.Enum):
    """How far a newcomer has come, once it is through its set-up."""

    READY = enum.auto()
    """It is at its loop, and waits for its summons or for the model."""
    JOINED = enum.auto()
    """It has the model, and is the rank from here on."""


class Locker:
    """All slots of one rank."""

    def __init__(self) -> None:
        self.contact = Slot()
        """Where the log of departures is. Empty until the rank can be replaced."""
        self.rank = Slot()
        """The rank that the program has given to ``init_process_group``. Set before ``contact``."""
        self.preload = Slot()
        """The variables with which the first worker has imported ``torch._dynamo``."""
        self.faults = Slot()
        """Which of the faults in ``COLLSAFE_INJECT`` have yet to fire."""
        self.set_up = Slot()
        """The first worker's tape, up to its loop."""
        self.settled = Slot()
        """The generation with which the latest worker came that has finished a step."""
        self._marks = (Slot(), Slot())

        # Each worker has its own, since a spare must not speak for the rank.
        self.farewell = Slot()
        """Why the worker is ending on purpose, and must not be replaced."""
        self.last_words = Slot()
        """Why the worker is ending on purpose, in order to be replaced."""
        self.stage = Slot()
        """A newcomer's ``Stage``."""

    def for_new_worker(self) -> Locker:
        locker = copy.copy(self)
        locker.farewell = Slot()
        locker.last_words = Slot()
        locker.stage = Slot()
        return locker

    def close_workers_slots(self) -> None:
        self.farewell.close()
        self.last_words.close()
        self.stage.close()

    def mark(self, serial: int) -> Slot:
        """The slot of a mark. A new one leaves the last alone, since it may never be confirmed."""
        return self._marks[serial % len(self._marks)]
