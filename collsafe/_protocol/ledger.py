"""One rank's bounded record of the operations that its team has not yet confirmed as matched.

The ledger has a *track* for each channel: a count of the operations, the latest of them in full,
and a digest of all. When the team finds that every rank has issued a channel's first operations,
each rank *settles* those: it drops them, and counts positions from 0 again. After a healthy vote
that leaves the ledger empty.

A healthy vote compares ledgers through ``Ledger.share`` alone. Peers see the tracks themselves, as
*pages*, only in an audit, a freeze or a roll call.

``extend`` runs for every operation, and ``share`` and ``settle`` at every exit. They call as few
functions as they can.
"""

from __future__ import annotations

import functools
import hashlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from collsafe._protocol.ops import ANY_SOURCE, Channel, Op, signature

__protected__ = True

MAX_OPS = 2048
"""Records kept for each channel. Older operations live on in its count and digest."""
MAX_CHANNELS = 8192
"""A send or receive that would need more channels than this makes the ledger overflow."""

# The modulus is a prime, so the factor has an inverse, and a step of the hash can be undone.
_MODULUS = (1 << 61) - 1
_FACTOR = 1_000_003
_INVERSE_FACTOR = pow(_FACTOR, -1, _MODULUS)


class Digest(NamedTuple):
    """Three polynomial hashes of a sequence of operations.

    A digest can be rolled back, and so be compared between ranks that are not level.
    """

    calls: int = 0
    """The hash of the operations' signatures."""
    purposes: int = 0
    """The hash of the operations' ``Purpose.key``."""
    known: int = 0
    """The hash of which operations have such a key.

    If this hash differs between ranks, as it does after a stand-in, then a difference in
    ``purposes`` proves nothing.
    """

    def after(self, ops: Sequence[Op]) -> Digest:
        """The digest of the sequence with ``ops`` appended."""
        calls, purposes, known = self
        signatures: dict[int, int] = {}  # By id: like operations share a call, which hashes slowly.
        for op in ops:
            call_signature = signatures.get(id(op.call))
            if call_signature is None:
                call_signature = signature(op.call)
                signatures[id(op.call)] = call_signature
            calls = (calls * _FACTOR + call_signature) % _MODULUS

            key = op.purpose.key
            if key or purposes or known:
                purposes = (purposes * _FACTOR + key) % _MODULUS
                known = (known * _FACTOR + bool(key)) % _MODULUS
        return Digest(calls, purposes, known)

    def before(self, op: Op) -> Digest:
        """The digest of the sequence without its last operation, which is ``op``."""
        key = op.purpose.key
        return Digest(
            calls=(self.calls - signature(op.call)) * _INVERSE_FACTOR % _MODULUS,
            purposes=(self.purposes - key) * _INVERSE_FACTOR % _MODULUS,
            known=(self.known - bool(key)) * _INVERSE_FACTOR % _MODULUS,
        )


@dataclass(frozen=True)
class Page:
    """A channel's part of a ledger, as it is shown to peers."""

    channel: Channel
    members: tuple[int, ...]
    """The team's ranks that are in the group. Empty means all of them."""
    outsiders: bool
    """Whether the group also has ranks from outside the team."""
    count: int
    digest: Digest
    """The digest of all ``count`` operations."""
    ops: tuple[Op, ...]
    """The last of the ``count`` operations. These are *on record*."""
    unfinished: bool = False
    """Whether any of the channel's operations, in ``ops`` or not, may still be running."""
    anchored: bool = True
    """Whether equal positions on different ranks are sure to have met each other.

    False until the team's first exit. Till then an operation may have met one from before the
    ledgers began.
    """
    label: str = ""
    """What torch or the user calls the group, if anything."""

    @property
    def first_on_record(self) -> int:
        """The position of the first of ``ops``."""
        return self.count - len(self.ops)

    def at(self, position: int) -> Op | None:
        """The operation at ``position``, if it has been issued and is still on record."""
        index = position - self.first_on_record
        if 0 <= index < len(self.ops):
            return self.ops[index]
        return None

    def digest_of(self, count: int) -> Digest | None:
        """The digest of the first ``count`` operations, if all later ones are on record."""
        if count < self.first_on_record:
            return None
        digest = self.digest
        for op in reversed(self.ops[count - self.first_on_record :]):
            digest = digest.before(op)
        return digest


@dataclass(slots=True)
class _Track:
    """A channel's part of a ledger, as it grows. The fields mean the same as in ``Page``."""

    members: tuple[int, ...]
    outsiders: bool
    label: str
    count: int = 0
    ops: deque[Op] = field(default_factory=lambda: deque(maxlen=MAX_OPS))
    _digest: Digest = field(default_factory=Digest)
    _undigested: list[Op] = field(default_factory=list)
    """The latest operations, which ``_digest`` does not cover yet.

    Kernels empty the processor's caches between two operations. So one loop over all of a step's
    operations costs less than hashing them one by one.
    """

    def append(self, op: Op) -> None:
        self.count += 1
        self.ops.append(op)
        self._undigested.append(op)
        if len(self._undigested) > MAX_OPS:
            self.digest()

    def digest(self) -> Digest:
        """Bring the digest up to date, and return it."""
        if self._undigested:
            self._digest = self._digest.after(self._undigested)
            self._undigested = []
        return self._digest

    def pop(self) -> Op:
        """Remove the last operation, and return it."""
        self.count -= 1
        digest = self.digest()
        last = self.ops.pop()
        self._digest = digest.before(last)
        return last


class Ledger:
    """The operations of ``rank`` that its ``team`` has not settled.

    A position counts from the channel's last settled operation, unless a method says otherwise.
    """

    def __init__(self, rank: int, team: tuple[int, ...]) -> None:
        self._rank = rank
        self._team = team
        self._tracks: dict[Channel, _Track] = {}
        self._settled: dict[Channel, int] = {}
        """How many collectives have been settled on each channel since the team's first block."""
        self._reached: dict[Channel, int] = {}
        """How many collectives all ranks are known to have issued since the team's first block.

        Roll calls find these counts, by channel.
        """
        self._anchored = False
        self.overflowed = False
        """Whether sends and receives used too many tags, and so are no longer recorded."""

    # Writing

    def record(
        self,
        channel: Channel,
        op: Op,
        members: tuple[int, ...] = (),
        outsiders: bool = False,
        label: str = "",
    ) -> None:
        """Append ``op`` to its channel. The other arguments describe the group, as in ``Page``."""
        track = self._tracks.get(channel)
        if track is None:
            if channel.point_to_point and (self.overflowed or len(self._tracks) >= MAX_CHANNELS):
                self._overflow()
                return
            track = _Track(members, outsiders, label)
            self._tracks[channel] = track
        track.append(op)

    def extend(self, channel: Channel, op: Op) -> bool:
        """Append ``op`` if its channel has unsettled operations already. Returns whether it has."""
        track = self._tracks.get(channel)
        if track is None:
            return False
        track.append(op)
        return True

    def _overflow(self) -> None:
        """Give up on sends and receives for good, and keep only the collectives."""
        if self.overflowed:
            return
        self.overflowed = True
        self._tracks = {
            channel: track for channel, track in self._tracks.items() if not channel.point_to_point
        }

    def retract(self, channel: Channel, op: Op) -> bool:
        """Take back an operation that was refused before it ran. Returns whether it was here."""
        track = self._tracks.get(channel)
        if track is None or op not in track.ops:
            return False
        # The digest can only be undone from the end, so later operations come off and go back on.
        later_ops = []
        last = track.pop()
        while last is not op:
            later_ops.append(last)
            last = track.pop()
        for later_op in reversed(later_ops):
            track.append(later_op)
        if not track.count:
            del self._tracks[channel]
        return True

    def resolve_source(self, channel: Channel, op: Op, source: int) -> None:
        """Move a finished receive from any source to the channel of the rank that sent."""
        track = self._tracks.get(channel)
        if track is None:
            return
        was_recorded = self.retract(channel, op)
        if was_recorded and source in self._team:
            senders_channel = channel._replace(source=source)
            self.record(senders_channel, op, track.members, track.outsiders, track.label)

    def settle(self, counts: Mapping[Channel, int]) -> None:
        """Drop the first ``counts[channel]`` operations of each channel, which all ranks issued."""
        self._anchored = True
        for channel, count in counts.items():
            if not channel.point_to_point:
                self._settled[channel] = self._settled.get(channel, 0) + count
            track = self._tracks.pop(channel, None)
            if track is None or track.count <= count:
                continue
            remainder = _Track(track.members, track.outsiders, track.label)
            self._tracks[channel] = remainder
            unsettled_count = track.count - count
            for op in tuple(track.ops)[-unsettled_count:]:
                remainder.append(op)

    def note_reached(self, counts: Mapping[Channel, int]) -> None:
        """Note that every rank has issued ``counts[channel]`` operations on each channel.

        Unlike ``settle``, this leaves the positions as they are, so ranks may hear of it at
        different moments.
        """
        self._reached |= {
            channel: self._settled.get(channel, 0) + count for channel, count in counts.items()
        }

    # Reading

    def position(self, channel: Channel, op: Op) -> int | None:
        """The position of ``op``, or None if it is not on record."""
        track = self._tracks.get(channel)
        if track is None or op not in track.ops:
            return None
        return track.count - len(track.ops) + track.ops.index(op)

    def next_position(self, channel: Channel) -> int:
        """The position of the next collective, counted from the team's first block."""
        track = self._tracks.get(channel)
        unsettled_count = track.count if track else 0
        return self._settled.get(channel, 0) + unsettled_count

    def is_behind_all(self, channel: Channel, position: int) -> bool:
        """Whether every rank is known to have issued the collective at ``position``.

        ``position`` counts from the team's first block, as in ``next_position``.
        """
        return position < max(self._settled.get(channel, 0), self._reached.get(channel, 0))

    def recent(self, channel: Channel) -> tuple[Op, ...]:
        """The channel's operations that are on record, oldest first."""
        track = self._tracks.get(channel)
        if track is None:
            return ()
        return tuple(track.ops)

    def counts(self) -> dict[Channel, int]:
        """How many unsettled operations each channel has."""
        return {channel: track.count for channel, track in self._tracks.items()}

    def pages(self, keep: int = MAX_OPS) -> tuple[Page, ...]:
        """The ledger for peers to read, with the last ``keep`` operations of each channel."""
        return tuple(
            Page(
                channel,
                members=track.members,
                outsiders=track.outsiders,
                count=track.count,
                digest=track.digest(),
                ops=tuple(track.ops)[-keep:],
                unfinished=any(op.pending or op.queued for op in track.ops),
                anchored=self._anchored,
                label=track.label,
            )
            for channel, track in self._tracks.items()
        )

    def share(self, path: Iterable[str]) -> int:
        """This rank's term of a checksum, which the vote adds up over the team.

        The sum is zero when all ranks leave the same block (``path`` names the open ones) after the
        same operations. On each channel one rank subtracts what the others add, so the vote
        compares the ledgers at no extra cost.
        """
        total = self._weight(self._team) * _stable_hash(tuple(path))
        for channel, track in self._tracks.items():
            if channel.source == ANY_SOURCE:
                # The sender of this receive is not known yet. Nothing cancels this term, so an
                # audit follows.
                weight = 1
            elif channel.point_to_point:
                weight = 1 if self._rank == channel.source else -1
            else:
                weight = self._weight(track.members or self._team)
            total += weight * _stable_hash((channel, track.digest()))
        return total

    def _weight(self, members: tuple[int, ...]) -> int:
        """This rank's factor in a share. The factors of all ``members`` add up to zero."""
        if self._rank == members[0]:
            return 1 - len(members)
        return 1


@functools.lru_cache(maxsize=256)
def _stable_hash(value: tuple[object, ...]) -> int:
    """64 bits that are the same in every process, which ``hash`` of a string is not."""
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
