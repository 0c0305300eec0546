"""The vote at a block's exit: one counter, so that the store's atomic add decides the outcome exactly once.

From the lowest bit up the counter holds the votes, the objections, and the sum of the ledgers' shares.
A block passes only if the last vote arrives before any objection and the shares cancel.
"""

from __future__ import annotations

import enum

from .wire import MalformedRecord


class Standing(enum.Enum):
    OPEN = enum.auto()
    """Not this rank's to announce: wait."""
    PASSED = enum.auto()
    """Open the gate."""
    UNEVEN = enum.auto()
    """All voted, but their ledgers differ: ask for an audit."""
    SHUT = enum.auto()
    """The gate will never open, so the event log decides."""


class Tally:
    def __init__(self, size: int) -> None:
        self._size = size
        self._bits = size.bit_length()
        self._mask = (1 << self._bits) - 1
        # The shares of all ranks must add up inside the store's signed 64 bits.
        self._modulus = _prime_below(1 << (63 - 3 * self._bits))

    @property
    def objection(self) -> int:
        return 1 << self._bits

    def ballot(self, share: int) -> int:
        return 1 + (share % self._modulus << 2 * self._bits)

    def after_ballot(self, total: int) -> Standing:
        votes, objections, level = self._read(total)
        if votes < self._size or objections:
            return Standing.OPEN
        return Standing.PASSED if level else Standing.UNEVEN

    def after_objection(self, total: int) -> Standing:
        votes, objections, level = self._read(total)
        if votes < self._size or not level:
            return Standing.SHUT
        # With an earlier objection there is no telling whether it beat the last vote. Its author knows.
        return Standing.PASSED if objections == 1 else Standing.OPEN

    def _read(self, total: int) -> tuple[int, int, bool]:
        votes, objections = total & self._mask, total >> self._bits & self._mask
        if total <= 0 or votes > self._size or objections > self._size:
            raise MalformedRecord(f"a vote counter of {total} is impossible with {self._size} ranks")
        return votes, objections, (total >> 2 * self._bits) % self._modulus == 0


def _prime_below(limit: int) -> int:
    # A prime, because shares are multiplied by group sizes, and those are often powers of two.
    return next(n for n in range(limit - 1, 1, -1) if all(pow(base, n - 1, n) == 1 for base in (2, 3, 5, 7)))
