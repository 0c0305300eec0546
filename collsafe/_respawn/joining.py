"""The start of the loop: first workers agree that they can be replaced, and a newcomer joins."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch.distributed as dist

from collsafe._backends import choice
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up
from collsafe._respawn import forking, hosting, notices
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.stretch import Stretch
from collsafe._respawn.tape import OffTape
from collsafe._runtime.team import Team
from collsafe._store.departures import Contact
from collsafe._torch import internals, successors

__protected__ = True

_PREFIX = "prefix "
_LIMIT = "limit "
_MAX_LIMIT_LENGTH = 500
_OWN_STORE = (
    "the program has a store of its own, or one in a file. Have init_process_group make the store, "
    "with env:// or tcp://"
)


def begin(member: Member, team: Team, limit: str, replace: Callable[[], bool]) -> bool:
    """All ranks call it. Returns whether they can be replaced, and otherwise logs why not.

    ``limit`` is why this rank could not be. ``replace`` takes it through a meeting. A newcomer
    returns only when it has been summoned, and has met the others.
    """
    limit = member.life.obstacle or _limit_of_job(team) or limit or member.set_up_obstacle

    def propose() -> dict[Key, float]:
        if limit:
            return {_LIMIT + limit[:_MAX_LIMIT_LENGTH]: 1.0}
        return {_PREFIX + os.urandom(8).hex(): 1.0} if team.rank == team.ranks[0] else {}

    proposals = sorted(map(str, add_up(team, "the start of a loop with --respawn", propose)))
    if proposals[0].startswith(_LIMIT):
        if team.rank == team.ranks[0]:
            notices.cannot_help(proposals[0].removeprefix(_LIMIT))
        member.close("")
        return False

    store = _underlying_store()
    assert isinstance(store, dist.TCPStore)
    member.life.locker.rank.put(dist.get_rank())
    member.contact = Contact(
        store.host, store.port, f"collsafe/{proposals[0].removeprefix(_PREFIX)}"
    )
    member.group_names = [group.group_name for group in successors.programs_groups()]
    member.replace = replace
    member.on_obstacle = notices.has_gap if team.rank == team.ranks[0] else lambda obstacle: None
    if member.life.is_newcomer:
        _join(member)
    else:
        member.end_set_up()
    return True


def await_summons(member: Member) -> None:
    """A spare waits here. A loop calls it before ``begin`` if its set-up must not all run ahead."""
    if member.summons is None:
        member.summons = member.life.await_summons()
        member.birth = member.summons.generation


def _underlying_store() -> dist.Store:
    store = internals.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _limit_of_job(team: Team) -> str:
    if choice.mpi_world() is not None:
        return forking.USES_MPI
    if len(team.ranks) < dist.get_world_size():
        return "the loop's target does not span all ranks"
    store = _underlying_store()
    if not (isinstance(store, dist.TCPStore) and hosting.outlives_workers(store)):
        return _OWN_STORE
    return ""


def _join(member: Member) -> None:
    try:
        member.set_up.tape.check_is_at_end()
    except OffTape as difference:
        member.give_up_as_newcomer(str(difference))
    await_summons(member)
    member.mode, member.tape = Mode.HELD, None
    member.stretch = Stretch(member.open_blocks)
    members = member.follow_departures(member.birth - 1)
    if not member.replace():
        last = members.membership.last
        member.give_up_as_newcomer("the job has ended" if last is None else last.refusal)
    member.life.become_rank()
