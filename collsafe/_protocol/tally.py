"""The vote at a block's exit, as one counter in the store.

Each rank adds its ballot to the counter. The store's operations are atomic, so they decide the
outcome exactly once. The counter has three fields::

    high bits                                    low bits
    | sum of the shares | objection (1 bit) | number of votes |

A *share* is a rank's term of a checksum that cancels when all ranks have issued the same operations
(``Ledger.share``). An *objection* says that the vote must not pass. It is set by a compare-and-set,
and only while votes are missing.

A block passes only if the last vote arrives before any objection, and the shares cancel. So anyone
can read the outcome off the counter, and it is safe to object twice.

A team on one host keeps a list in place of the counter, and adds its ballots up when it reads them.
"""

from __future__ import annotations

import enum

from collsafe._protocol.wire import MalformedRecord

_FERMAT_BASES = (2, 3, 5, 7)


class Standing(enum.Enum):
    """How a vote stands, as far as one rank knows."""

    OPEN = enum.auto()
    """Votes are missing."""
    PASSED = enum.auto()
    """All voted, nobody objected, and the ledgers are equal."""
    UNEVEN = enum.auto()
    """All voted, but their ledgers differ."""
    SHUT = enum.auto()
    """The gate will never open, so the event log decides."""
    UNKNOWN = enum.auto()
    """The connection was reset, and the ballot may or may not have been counted."""


class Tally:
    """Writes ballots and reads the counter, for a team of ``size`` ranks."""

    def __init__(self, size: int) -> None:
        self._size = size
        vote_bits = size.bit_length()
        self.objection = 1 << vote_bits
        """What an objection adds to the counter."""
        self._share_shift = vote_bits + 1
        # The counter is a signed 64-bit integer. Of its 63 bits, the votes take ``vote_bits``, the
        # objection takes one, and adding up all shares needs ``vote_bits`` more than one share.
        share_bits = 62 - 2 * vote_bits
        # The modulus is a prime, because shares are multiplied by group sizes, and those are often
        # powers of two.
        self._modulus = _prime_below(1 << share_bits)

    def ballot(self, share: int) -> int:
        """What a rank adds to the counter: one vote, and its share."""
        return 1 + ((share % self._modulus) << self._share_shift)

    def standing(self, total: int) -> Standing:
        """How the vote stands when the counter holds ``total``."""
        votes = total % self.objection
        if total < 0 or votes > self._size:
            raise MalformedRecord(f"a count of {total} is impossible with {self._size} ranks")
        if total & self.objection:
            return Standing.SHUT
        if votes < self._size:
            return Standing.OPEN
        if (total >> self._share_shift) % self._modulus:
            return Standing.UNEVEN
        return Standing.PASSED


def _prime_below(limit: int) -> int:
    """The largest number below ``limit`` that passes Fermat's test for primes."""
    for candidate in range(limit - 1, 1, -1):
        if all(pow(base, candidate - 1, candidate) == 1 for base in _FERMAT_BASES):
            return candidate
    raise ValueError(f"there is no suitable prime below {limit}")
