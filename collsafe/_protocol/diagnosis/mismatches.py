"""Use a roll call's answers to find ranks that issued different operations at one position.

``compare.py`` finds such a crossing in ledgers. This module chooses the channels on which the
ledgers of ranks that are still running can be trusted, and adds where those ranks are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

from collsafe._protocol import hints, timing
from collsafe._protocol.blame import blame_handlers, diagnosed
from collsafe._protocol.camps import camps_by
from collsafe._protocol.compare import find_crossing, first_difference
from collsafe._protocol.diagnosis import unused
from collsafe._protocol.diagnosis.roll import Roll, fatal, whereabouts
from collsafe._protocol.lineup import Lineup, line_up
from collsafe._protocol.messages import Cause, Fatal
from collsafe._protocol.op_table import side_by_side
from collsafe._protocol.ops import Channel
from collsafe.errors import DivergenceError


class Crossing(NamedTuple):
    """A channel whose operations do not match, and the cause that describes them."""

    lineup: Lineup
    cause: Cause


def find_crossings(roll: Roll) -> Iterator[Crossing]:
    """The first crossing of each channel on which the answers prove one."""
    abreast = roll.abreast
    blocked_channels = {channel for answer in abreast for channel, _ in answer.blocked_on}
    shared_groups = {group for answer in abreast for group in answer.shared}
    unseen_groups = {group for answer in abreast for group in answer.unseen}
    for channel, lineup in line_up(roll.team, abreast).items():
        if channel.group in shared_groups and not _threads_hang_on_crossing(roll, lineup):
            continue
        # Operations that have finished may have met ones that no ledger has. So unless a rank hangs
        # on the channel, the ledgers must be complete.
        is_complete = lineup.anchored and channel.group not in unseen_groups
        if not is_complete and channel not in blocked_channels:
            continue
        cause = find_crossing(lineup, roll.hosts)
        if cause is not None:
            yield Crossing(lineup, cause)


def _threads_hang_on_crossing(roll: Roll, lineup: Lineup) -> bool:
    """Whether a crossing is real, on a group that several threads of a rank use.

    The ledgers may miss the operations of those threads, or hold two in another order than the back
    end does. So it is real only if the ledgers are complete and the operations do hang.
    """
    position = first_difference(lineup)
    if position is None or any(lineup.channel.group in answer.unseen for answer in roll.abreast):
        return False
    is_awaited = any(
        channel == lineup.channel and answer.still >= roll.took + timing.COVERED
        for answer in roll.abreast
        for channel, _ in answer.blocked_on
    )
    return is_awaited and all(op.pending for op in lineup.ops_at(position).values())


def aborting(roll: Roll) -> Fatal | None:
    """The end of the job if Gloo has aborted a rank, although no collectives are seen to differ.

    That leaves the sizes that each rank may choose for itself, as in a receive or an all-to-all.
    """
    for answer in roll.staying.values():
        # The margin gives the peers time to come to rest, so that a crossing is found first.
        if not answer.is_aborting or answer.still < timing.COVERED:
            continue
        lineups = line_up(roll.team, roll.abreast)
        tables = [
            side_by_side(lineups[channel], position)
            for channel, position in answer.blocked_on[:1]
            if channel in lineups
        ]
        message = (
            f"Gloo has aborted rank {answer.rank}, as it does when a peer sends more than is "
            f"expected. That rank is {whereabouts(answer)}"
        )
        cause = diagnosed(DivergenceError, [answer.rank], roll.hosts, message, "".join(tables))
        return fatal(roll, [cause], "Gloo has failed")
    return None


def hanging_on_mismatch(roll: Roll) -> Fatal | None:
    """Apply ``mismatched`` to only those channels on which a rank has waited for a while."""
    channels: set[Channel] = set()
    for answer in roll.answers.values():
        if answer.source is not None:  # Only a rank whose wait has lasted gives its source.
            channels.update(channel for channel, _ in answer.blocked_on)
    if not channels:
        return None
    return mismatched(roll, channels)


def mismatched(roll: Roll, channels: Collection[Channel] | None = None) -> Fatal | None:
    """The end of the job if one of ``channels`` has a crossing. None stands for all channels."""
    for crossing in find_crossings(roll):
        if channels is None or crossing.lineup.channel in channels:
            cause = _explain(roll, crossing)
            return fatal(roll, [cause], "the ranks issued operations that do not match")
    return None


def _explain(roll: Roll, crossing: Crossing) -> Cause:
    """The crossing's cause, with any hint or handled exception that the ranks' places add."""
    sites = _sites_of_ranks_still_there(roll, crossing.lineup)
    camps = camps_by(sites)
    cause = crossing.cause
    if _is_race_of_threads(crossing.lineup):
        message = f"two threads use one process group, in an order that differs: {cause.message}"
        return dataclasses.replace(cause, message=message, hint=hints.GROUP_FOR_EACH_THREAD)
    if len(camps) == 2:
        hint = hints.for_places(roll.answers_of(camps[0]), roll.answers_of(camps[1]))
        cause = dataclasses.replace(cause, hint=hint or cause.hint)
    return blame_handlers(unused.blame(cause, roll), roll.handling(sites), roll.hosts)


def _is_race_of_threads(lineup: Lineup) -> bool:
    """Whether an operation of some ranks' own threads has met one of the others' helpers."""
    position = first_difference(lineup)
    if position is None:
        return False
    return len({bool(op.thread) for op in lineup.ops_at(position).values()}) == 2


def _sites_of_ranks_still_there(roll: Roll, lineup: Lineup) -> dict[int, str]:
    """The line at which each rank issued the differing operation, for the ranks still there."""
    position = first_difference(lineup)
    if position is None:
        return {}
    ops = lineup.ops_at(position)
    return {rank: op.site for rank, op in ops.items() if roll.answers[rank].site == op.site}
