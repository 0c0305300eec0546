"""The vote of a team whose ranks are all on one host, in memory that they share.

A *ballot box* takes the place of the store's counter. It is a list in a file that has no name, so
nothing is left of it once the ranks have ended. Each ballot and each objection is appended by one
system call, which the kernel applies whole and in one order for all. The first entries decide:

* If an objection comes before the last ballot, the vote can never pass.
* Otherwise the ballots decide, as ``Tally`` reads them, and a later objection changes nothing.

So every rank can read the outcome for itself, at any time. No rank holds a lock or owes the others
a second step, and one that is stopped or killed at any instruction has either voted or not. The
*bell* only wakes the waiting ranks sooner than their next look.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import select
import struct
import time
from collections.abc import Sequence
from typing import Any

from collsafe._protocol import wire
from collsafe._protocol.tally import Standing, Tally

__protected__ = True

LISTS = 3
"""The exits take turns with this many lists: one is in use, one may still be read, one is empty."""
DESCRIPTORS = LISTS + 2
"""The lists, the numbers and the bell."""
LIST_START = 16
"""These bytes are never cut off, so that the kernel need not find a new page for each vote."""

_ENTRY = struct.Struct("qq")
"""An exit's number, and a ballot. An objection may come very late, so the number is checked."""
_OBJECTION = -1
_MAX_ENTRIES_PER_RANK = 16
"""A rank adds at most three to a list. The rest is room for those of exits that are long over."""
_NUMBERS_HEADER = struct.Struct("qq")
"""An exit's number, and the size of the record that follows."""
_NUMBERS_BYTES = wire.MAX_BYTES + mmap.ALLOCATIONGRANULARITY
"""The room for one rank's numbers. Only the pages that are written take up memory."""
_WATCH_SECONDS = 100e-6
"""A few times what it costs to fall asleep and be woken."""
_MAX_LOOKS = 100
"""This ends a watch if the program has stopped the clock, as some tests do."""
_CLOSE_ON_EXEC = 1
_ONE_RING = struct.pack("Q", 1)


def make_descriptors(size: int) -> list[int]:
    """Make a box for ``size`` ranks, as descriptors to share. Empty if the system cannot."""
    if not hasattr(os, "eventfd"):
        return []
    import fcntl  # Windows has no such module.

    descriptors: list[int] = []
    try:
        for _ in range(LISTS):
            descriptors.append(_make_file(b"collsafe-ballots"))
            fcntl.fcntl(descriptors[-1], fcntl.F_SETFL, os.O_APPEND)
            os.ftruncate(descriptors[-1], LIST_START)
        descriptors.append(_make_file(b"collsafe-numbers"))
        os.ftruncate(descriptors[-1], 2 * size * _NUMBERS_BYTES)
        descriptors.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
    except OSError:  # As under a low limit on open files, or on the size of a file.
        for descriptor in descriptors:
            os.close(descriptor)
        return []
    return descriptors


def _make_file(label: bytes) -> int:
    """Make a file in memory. A Python that was built for an old libc lacks ``os.memfd_create``."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = -1 if create is None else int(create(label, _CLOSE_ON_EXEC))
    if descriptor < 0:
        raise OSError("memfd_create has failed")
    return descriptor


class BallotBox:
    """One rank's hold on its team's box. The monitor may call ``object`` and ``standing``."""

    def __init__(self, size: int, descriptors: Sequence[int]) -> None:
        """The box takes over the descriptors, which are those of ``make_descriptors``."""
        self._size = size
        self._tally = Tally(size)
        self._bytes_of_all_ballots = size * _ENTRY.size
        self._max_bytes = _MAX_ENTRIES_PER_RANK * self._bytes_of_all_ballots
        self._own_numbers: mmap.mmap | None = None
        self._open(descriptors)

    # The vote

    def cast(self, exit_number: int, share: int) -> Standing:
        """Add this rank's ballot, and return how the vote then stands."""
        self._append(exit_number, _ENTRY.pack(exit_number, self._tally.ballot(share)))
        standing = self.standing(exit_number)
        if standing is not Standing.OPEN:
            self._ring()
            if standing is not Standing.SHUT:
                self.empty_after(exit_number)
        return standing

    def object(self, exit_number: int) -> Standing:
        """Keep the vote from passing. Return ``SHUT``, or ``PASSED`` if it is too late for that."""
        self._append(exit_number, _ENTRY.pack(exit_number, _OBJECTION))
        if self.standing(exit_number) is not Standing.PASSED:
            return Standing.SHUT
        self._ring()  # The last voter may have been stopped before it could.
        return Standing.PASSED

    def standing(self, exit_number: int) -> Standing:
        """How the vote stands. While entries are too few for it to pass, that is ``OPEN``."""
        entries = self._read(exit_number)
        if len(entries) < self._bytes_of_all_ballots:
            return Standing.OPEN
        total = 0
        missing = self._size
        for number, ballot in _ENTRY.iter_unpack(entries):
            if number != exit_number:
                continue
            if ballot == _OBJECTION:
                return Standing.SHUT
            total += ballot
            missing -= 1
            if not missing:
                return self._tally.standing(total)
        return Standing.OPEN

    def empty_after(self, exit_number: int) -> None:
        """Empty the previous exit's list, for the exit after the next.

        All ranks must have come to this exit, so that none still reads that list. The caller must
        not have left it, so that none can have begun to fill the list anew.
        """
        self._lists[(exit_number - 1) % LISTS].truncate(LIST_START)

    # The numbers that a block adds up

    def put_numbers(self, exit_number: int, place: int, record: bytes) -> None:
        """Leave the numbers of the rank at ``place`` in the team. Do so before its ballot."""
        data = _NUMBERS_HEADER.pack(exit_number, len(record)) + record
        own_start = self._offset(0, place)
        if self._own_numbers is None:
            # Unlike a write, a mapping is not subject to this rank's limit on the size of a file.
            descriptor = self._numbers.fileno()
            self._own_numbers = mmap.mmap(descriptor, 2 * _NUMBERS_BYTES, offset=own_start)
        start = self._offset(exit_number, place) - own_start
        self._own_numbers[start : start + len(data)] = data

    def numbers(self, exit_number: int) -> list[bytes]:
        """Once all have voted: the records that they have left, in the order of the ranks."""
        descriptor = self._numbers.fileno()
        records = []
        for place in range(self._size):
            offset = self._offset(exit_number, place)
            header = os.pread(descriptor, _NUMBERS_HEADER.size, offset)
            number, size = _NUMBERS_HEADER.unpack(header)
            if number == exit_number and size:
                records.append(os.pread(descriptor, size, offset + _NUMBERS_HEADER.size))
        return records

    def _offset(self, exit_number: int, place: int) -> int:
        # A rank has two places, since it may be one exit ahead of a rank that is still reading.
        return (2 * place + exit_number % 2) * _NUMBERS_BYTES

    # The system's part

    def _open(self, descriptors: Sequence[int]) -> None:
        # Unlike a bare descriptor, a file that has been closed cannot be taken for a newer one.
        files = [io.FileIO(descriptor, "r+") for descriptor in descriptors]
        *self._lists, self._numbers, self._bell = files
        self._poll = select.epoll()
        self._polled_waker: Any = None

    def _append(self, exit_number: int, entry: bytes) -> None:
        self._lists[exit_number % LISTS].write(entry)

    def _read(self, exit_number: int) -> bytes:
        return os.pread(self._lists[exit_number % LISTS].fileno(), self._max_bytes, LIST_START)

    def _ring(self) -> None:
        self._bell.write(_ONE_RING)

    def watch(self, exit_number: int) -> bool:
        """Return whether the vote passes within a moment, during which the thread stays awake."""
        deadline = time.monotonic() + _WATCH_SECONDS
        for _ in range(_MAX_LOOKS):
            os.sched_yield()  # A rank that has yet to vote may be waiting for this core.
            standing = self.standing(exit_number)
            if standing is not Standing.OPEN or time.monotonic() > deadline:
                break
        return standing is Standing.PASSED

    def sleep(self, waker: Any, seconds: float) -> None:
        """Wait for the bell, for at most ``seconds``. It may have been rung for an earlier exit.

        ``waker`` is the calling thread's ``SocketWaker``, and ends the wait early.
        """
        if waker is not self._polled_waker:  # The first call, or another thread runs the blocks.
            self._poll.close()
            self._poll = select.epoll()
            # Nobody reads the bell. Each write is an edge, which wakes every rank once.
            self._poll.register(self._bell, select.EPOLLIN | select.EPOLLET)
            self._poll.register(waker.socket, select.EPOLLIN)
            self._polled_waker = waker
        for descriptor, _ in self._poll.poll(seconds, 2):
            if descriptor != self._bell.fileno():
                waker.clear()

    def close(self) -> None:
        self._poll.close()
        if self._own_numbers is not None:
            self._own_numbers.close()
        for file in (*self._lists, self._numbers, self._bell):
            file.close()
