"""Whom a rank waits for in a call on a plain communicator, as the ranks' counts of calls show it.

A call that may be making headway, however slowly, waits for nobody.
"""

from __future__ import annotations

from collections.abc import Mapping

from collsafe._protocol.messages.letters import Awaits, Counts, Presence

PLAIN_WAITS = (Awaits.PLAIN_COLLECTIVE, Awaits.PLAIN_RECEIVE, Awaits.PLAIN_SEND)


class PlainWaits:
    """The counts in the replies to one roll call, which all ranks must have answered."""

    def __init__(self, present: Mapping[int, Presence]) -> None:
        self._present = present
        self._counts = {
            (rank, counts.tally_id): counts
            for rank, presence in present.items()
            for counts in presence.counts
        }
        # Thousands of ranks may wait in the same collective, so who is absent is found once.
        self._absent: dict[tuple[int, int, str], frozenset[int]] = {}

    def needs(self, rank: int) -> frozenset[int]:
        """The ranks that would have to make another call first. Empty if that is not known."""
        presence = self._present[rank]
        if presence.awaits is Awaits.PLAIN_COLLECTIVE:
            key = (presence.control, self._own(rank).collectives, presence.answer.operation)
            if key not in self._absent:
                self._absent[key] = self._absent_from_collective(rank)
            return self._absent[key]

        peers = frozenset(presence.answer.needs)
        if presence.awaits is Awaits.PLAIN_RECEIVE:
            return frozenset() if self._may_get_message(rank) else peers
        is_received = any(self._may_be_receiving(peer, sender=rank) for peer in peers)
        return frozenset() if is_received else peers

    def _own(self, rank: int) -> Counts:
        return self._of(rank, self._present[rank].control)

    def _of(self, rank: int, tally_id: int) -> Counts:
        return self._counts.get((rank, tally_id), Counts(tally_id))

    def _absent_from_collective(self, rank: int) -> frozenset[int]:
        """The members that have not begun this collective, or have begun another in its place."""
        own = self._present[rank]
        number = self._own(rank).collectives
        absent = set()
        for member in own.answer.needs:
            other = self._present.get(member)
            if other is None:
                continue
            is_in_collective = (other.awaits, other.control) == (own.awaits, own.control)
            if is_in_collective and other.answer.operation == own.answer.operation:
                continue
            begun = self._of(member, own.control).collectives
            if begun < number or (begun == number and is_in_collective):
                absent.add(member)
        return frozenset(absent)

    def _may_get_message(self, rank: int) -> bool:
        """Whether more messages may have been sent to the rank than it has received."""
        own = self._own(rank)
        all_counts = [self._of(peer, own.tally_id) for peer in self._present]
        if any(counts.has_uncounted for counts in all_counts):
            return True
        sent = sum(dict(counts.sends).get(rank, 0) for counts in all_counts)
        # More received than sent means that a library sends from C.
        return sent != own.receives

    def _may_be_receiving(self, rank: int, sender: int) -> bool:
        presence = self._present.get(rank)
        counts = self._of(rank, self._present[sender].control)
        if presence is None or counts.has_other_receives or counts.has_uncounted:
            return True
        if presence.awaits is Awaits.PLAIN_RECEIVE:
            return sender in presence.answer.needs
        return False
