"""Compare the replicas once a newcomer has caught up, and copy the model anew where it differs.

A newcomer gets the weights as they are while a survivor waits. If the loop changes them by hand
around that place, as when it swaps in an average to evaluate, the newcomer does so once too often.

It may also come apart from its peers later, if the loop sets the learning rate by a variable that
it lacks. So a sample of the weights is compared now and then for the rest of the run.
"""

from __future__ import annotations

import hashlib
import json
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from collsafe._course import handover
from collsafe._course.belongings import Belongings
from collsafe._protocol import exceptions
from collsafe._protocol.camps import camps_by, diverged
from collsafe._protocol.messages import Problem, Verdict
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up
from collsafe._respawn.link import Link
from collsafe._runtime.team import Team
from collsafe._step.inventory import replicas
from collsafe._step.inventory.fingerprints import fingerprints
from collsafe._torch import survey

__protected__ = True

_NAME = "the comparison of replicas after a replacement"
_SAMPLE_LENGTH = 64
_HINT = (
    "the replicas were apart before the rank was lost, so no copy can stand for the lost one. "
    "collsafe.check_replicas names the first parameter that differs"
)


class _Copy(NamedTuple):
    """What a rank says of its weights. Ranks that say the same share one entry."""

    first_holder: int
    birth: int
    """The generation with which the process has come. ``compare`` takes 0 for one that is sound."""
    print: str


def compare(
    team: Team,
    belongings: Belongings,
    holders: tuple[int, ...],
    birth: int,
    device: torch.device | None,
    before_copy: Callable[[], None],
) -> bool:
    """All ranks call it. Returns whether this rank has been given the model anew."""

    own, by_holders = _exchange(team, lambda: _Copy(holders[0], birth, _print(belongings.weights)))
    if all(len({copy.print for copy, _ in copies}) == 1 for copies in by_holders.values()):
        return False

    before_copy()
    for copies in by_holders.values():
        _raise_if_survivors_differ(team, copies)
    reference, donor = min(by_holders[holders[0]])
    is_apart = own.print != reference.print
    requests = add_up(team, _NAME, lambda: {team.rank: float(donor)} if is_apart else {})

    def copy_anew() -> dict[Key, float]:
        for rank, request in sorted(requests.items()):
            if team.rank == int(request.total):
                handover.send_model(Link(int(rank), device), belongings)
            elif team.rank == rank:
                handover.receive_model(Link(donor, device), belongings)
        return {}

    add_up(team, _NAME, copy_anew)
    return is_apart


def has_drifted(team: Team, belongings: Belongings, holders: tuple[int, ...], birth: int) -> bool:
    """All ranks call it. Returns whether this one's weights differ from an older process's."""

    def describe() -> _Copy:
        if are_meant_to_differ(belongings):
            return _Copy(holders[0], birth, "")
        shards = (survey.local_shard(weight).detach() for weight in belongings.weights)
        return _Copy(holders[0], birth, _print([row.flatten()[:_SAMPLE_LENGTH] for row in shards]))

    own, by_holders = _exchange(team, describe)
    older_prints = {copy.print for copy, _ in by_holders[holders[0]] if copy.birth < birth}
    return bool(older_prints) and own.print not in older_prints


def are_meant_to_differ(belongings: Belongings) -> bool:
    """Whether the ranks update without averaging their gradients."""
    return any(adapter.wrapper in replicas.meant_to_differ for adapter in belongings.adapters)


def _print(tensors: Sequence[torch.Tensor]) -> str:
    return hashlib.blake2b(repr(fingerprints(tensors)).encode(), digest_size=8).hexdigest()


def _exchange(
    team: Team, describe: Callable[[], _Copy]
) -> tuple[_Copy, dict[int, list[tuple[_Copy, int]]]]:
    """Returns this rank's copy, and by first holder all copies, each with a rank that has it."""
    own_copies: list[_Copy] = []

    def tell() -> dict[Key, float]:
        own_copies.append(describe())  # Inside the block, so that an error reaches all ranks.
        return {json.dumps(own_copies[0]): 1.0}

    by_holders: dict[int, list[tuple[_Copy, int]]] = defaultdict(list)
    for key, summed in add_up(team, _NAME, tell).items():
        copy = _Copy(*json.loads(str(key)))
        by_holders[copy.first_holder].append((copy, summed.first))
    return own_copies[0], by_holders


def _raise_if_survivors_differ(team: Team, copies: list[tuple[_Copy, int]]) -> None:
    prints = {rank: copy.print for copy, rank in copies if not copy.birth}
    if len(prints) <= 1:
        return
    message = "the weights differ between the ranks that have survived"
    cause = diverged(camps_by(prints), {team.rank: socket.gethostname()}, message, hint=_HINT)
    verdict = Verdict((cause,), problem=Problem("the replicas have come apart"))

    def raise_it() -> dict[Key, float]:
        raise exceptions.build(verdict)

    # Raise inside a block, so that the job ends as on any other error that leaves no way on.
    add_up(team, _NAME, raise_it)
