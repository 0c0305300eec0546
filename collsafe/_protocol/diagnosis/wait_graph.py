"""Who waits for whom, and which of those waits can never end.

A rank at a block's exit waits for the ranks that are not there yet. A rank in an operation waits
for those whose ledgers show that they have not issued it.

A proof needs all ranks at one instant, but their answers come at different ones. So a wait counts
only if it had begun before the roll call went out: all such waits were under way at that instant.

A rank whose own thread is stuck may still issue an operation from another thread. Unless the caller
has given up on such threads, a wait for an operation of that rank proves nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from collsafe._protocol import timing
from collsafe._protocol.lineup import Lineup, line_up
from collsafe._protocol.messages import Answer, State
from collsafe._protocol.ops import ANY_SOURCE, NEW_GROUP, Channel, members_named


class WaitGraph:
    """The waits in the ``answers`` to a roll call that went out ``took`` seconds ago."""

    def __init__(self, team: Sequence[int], answers: Mapping[int, Answer], took: float) -> None:
        latest_exit = max(answer.exit_number for answer in answers.values())
        # A rank at an earlier exit is about to move on, and its positions count from another point.
        self._abreast = {
            rank: answer
            for rank, answer in answers.items()
            if answer.exit_number == latest_exit or answer.state is State.LEFT
        }
        self._team = team
        self._took = took
        self._shared_groups = {group for answer in answers.values() for group in answer.shared}
        self.lineups = line_up(team, self._abreast.values())
        # Thousands of ranks may wait for the same thing, so who is absent from it is found once.
        self._absent_from_exit: dict[str, frozenset[int]] = {}
        self._absent_from_position: dict[tuple[Channel, int], frozenset[int]] = {}

    def has_lasted(self, answer: Answer) -> bool:
        """Whether the rank's wait had surely begun when the call went out."""
        return answer.still >= self._took + timing.PROOF_MARGIN

    def needs(self, answer: Answer) -> frozenset[int]:
        """The ranks that this one is known to wait for."""
        if answer.state is State.EXIT:
            return self._not_at_exit(answer)
        needed: set[int] = set()
        for channel, position in answer.blocked_on:
            needed |= self._not_issued(answer.rank, channel, position)
        return frozenset(needed)

    def stuck(self, counts_on_threads: bool) -> set[int]:
        """The largest set of ranks that have left, or wait for others of the set.

        The search starts with every rank that could be stuck. It then removes each rank that a rank
        outside the set could release, until there is none left to remove.
        """
        stuck = {rank for rank, answer in self._abreast.items() if self._may_be_stuck(answer)}
        while True:
            mute = stuck
            if counts_on_threads:
                mute = {rank for rank in stuck if not self._abreast[rank].threads}
            free = {rank for rank in stuck if not self._is_held(self._abreast[rank], stuck, mute)}
            if not free:
                return stuck
            stuck -= free

    def _may_be_stuck(self, answer: Answer) -> bool:
        if answer.state in (State.EXIT, State.BLOCKED):
            return answer.broken is not None or self.has_lasted(answer)
        return answer.state is State.LEFT

    def _is_held(self, answer: Answer, stuck: set[int], mute: set[int]) -> bool:
        """Whether the rank cannot move as long as those in ``stuck`` do not.

        ``mute`` are those of ``stuck`` that can issue no operation meanwhile.
        """
        if answer.state is State.LEFT:
            return True
        if answer.state is State.EXIT:
            return not stuck.isdisjoint(self.needs(answer))
        if answer.on_device:
            return not mute.isdisjoint(self.needs(answer))
        # The host waits for one of these positions, but it is not known which. So all must be held.
        if not answer.blocked_on:
            return False
        for channel, position in answer.blocked_on:
            absent = self._not_issued(answer.rank, channel, position)
            if mute.isdisjoint(absent):
                return False
            if channel.source == ANY_SOURCE and not absent <= mute:
                return False  # Any one sender can end a receive from any source.
        return True

    def _not_at_exit(self, answer: Answer) -> frozenset[int]:
        """The ranks that have yet to come to the exit at which this one waits."""
        if answer.team not in self._absent_from_exit:
            arrived = {
                rank
                for rank, other in self._abreast.items()
                if other.state is State.EXIT and other.team == answer.team
            }
            self._absent_from_exit[answer.team] = frozenset(answer.needs or self._team) - arrived
        return self._absent_from_exit[answer.team]

    def _not_issued(self, rank: int, channel: Channel, position: int) -> frozenset[int]:
        """The ranks that owe the counterpart of an operation of ``rank``. Empty if in doubt."""
        lineup = self.lineups.get(channel)
        if lineup is None or channel.group in self._shared_groups:
            return frozenset()
        if channel.source == ANY_SOURCE:
            return self._possible_senders(rank, lineup, position)
        if rank == channel.source and channel._replace(source=ANY_SOURCE) in self.lineups:
            return frozenset()  # A receive from any source may take this send.
        if (channel, position) not in self._absent_from_position:
            self._absent_from_position[channel, position] = frozenset(lineup.ranks_behind(position))
        absent = self._absent_from_position[channel, position]
        if channel.backend == NEW_GROUP and absent:
            # The call waits for the group's members first, and mostly for nobody else.
            op = lineup.pages[rank].at(position) if rank in lineup.pages else None
            return absent.intersection(members_named(op.call) if op else ()) or absent
        return absent

    def _possible_senders(self, receiver: int, wildcard: Lineup, position: int) -> frozenset[int]:
        """The ranks that could end a receive from any source.

        The result is empty if a message for this receive has been sent already, or could come from
        outside the team.
        """
        spare_sends = 0
        for channel, lineup in self.lineups.items():
            if channel.source == ANY_SOURCE:
                continue
            if channel._replace(source=ANY_SOURCE) == wildcard.channel:
                spare_sends += max(0, lineup.count(channel.source) - lineup.count(receiver))
        if spare_sends > position or wildcard.outsiders:
            return frozenset()
        return frozenset(wildcard.members) - {receiver}
