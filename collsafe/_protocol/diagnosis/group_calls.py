"""Find ranks whose calls of ``new_group`` differ.

torch names a group by the number of calls that came before, so all ranks must make the same calls.
If they do not, a rank connects to the wrong peers or to none. The ranks then hang at some later
line, which has nothing to do with the mistake.

A program may get away with calls that differ, if it never uses those groups. So the difference
counts only once the ranks concerned are waiting, and one of them waits for such a group.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from collsafe._protocol import hints, timing
from collsafe._protocol.camps import MAX_CAMPS_SHOWN, camps_by, diverged
from collsafe._protocol.diagnosis.roll import Roll, fatal
from collsafe._protocol.lineup import Lineup, line_up
from collsafe._protocol.messages import Answer, Fatal, State
from collsafe._protocol.op_table import side_by_side
from collsafe._protocol.ops import NEW_GROUP, describe, members_named
from collsafe._protocol.text import name_ranks

_Named = Mapping[int, tuple[int, ...]]
"""For each rank that made a call at one position, the members that it named."""


def differing(roll: Roll, is_stuck: bool) -> Fatal | None:
    """The end of the job if the ranks wait because their calls differ.

    ``is_stuck`` says that the wait is known to be hopeless already, and lacks only a cause.
    """
    if roll.is_recovering:
        return None
    for lineup in line_up(roll.team, roll.abreast).values():
        if lineup.channel.backend != NEW_GROUP:
            continue
        for position, named in _differences(lineup):
            if (is_stuck or _contradict(named)) and _holds_up_ranks(roll, named):
                return _explain(roll, lineup, position, named)
    return None


def _differences(lineup: Lineup) -> Iterator[tuple[int, _Named]]:
    """The positions at which one name went to different groups, or to one that lacks a member."""
    first = min(page.first_on_record for page in lineup.pages.values())
    for position in range(first, lineup.most):
        named = {rank: members_named(op.call) for rank, op in lineup.ops_at(position).items()}
        made = {members for rank, members in named.items() if rank in members}
        if len(made) > 1 or _contradict(named):
            yield position, named


def _contradict(named: _Named) -> bool:
    """Whether a rank is making a group with a peer that is making another in its place."""
    made = {members for rank, members in named.items() if rank in members}
    return any(named.get(peer, members) != members for members in made for peer in members)


def _holds_up_ranks(roll: Roll, named: _Named) -> bool:
    groups = {tuple(sorted(members)) for members in named.values()}
    concerned = {rank for members in groups for rank in members}
    if not concerned <= roll.answers.keys():
        return False
    answers = roll.answers_of(concerned)
    if not all(_has_stopped(roll, answer) for answer in answers):
        return False
    return any(_waits_for_group(answer, groups) for answer in answers)


def _has_stopped(roll: Roll, answer: Answer) -> bool:
    if answer.state is State.LEFT or answer.broken is not None:
        return True
    return answer.state is not State.RUNNING and answer.still >= roll.took + timing.PROOF_MARGIN


def _waits_for_group(answer: Answer, groups: set[tuple[int, ...]]) -> bool:
    """Whether the rank waits, or has given up waiting, in ``new_group`` or on one of ``groups``."""
    channels = {channel for channel, _ in answer.blocked_on}
    used = [page for page in answer.pages if page.ops]
    if answer.broken is not None and used:
        channels.add(max(used, key=lambda page: page.ops[-1].order).channel)
    return any(
        page.channel.backend == NEW_GROUP or page.members in groups
        for page in used
        if page.channel in channels
    )


def _explain(roll: Roll, lineup: Lineup, position: int, named: _Named) -> Fatal:
    ops = lineup.ops_at(position)
    camps = camps_by(named)
    claims = []
    for camp in camps[:MAX_CAMPS_SHOWN]:
        op = ops[camp[0]]
        at_site = f" at {op.site}" if op.site else ""
        claims.append(f"{name_ranks(camp)} called {describe(op)}{at_site}")
    message = " where ".join(reversed(claims))
    table = side_by_side(lineup, position)
    cause = diverged(camps, roll.hosts, message, table, hints.MAKE_EVERY_GROUP)
    return fatal(roll, [cause], "the ranks' calls of new_group differ")
