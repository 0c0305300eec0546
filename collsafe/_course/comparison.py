"""Compare the replicas once a newcomer has caught up, and copy the model anew where it differs.

A newcomer gets the weights as they are while a survivor waits. If the loop changes them by hand
around that place, as when it swaps in an average to evaluate, the newcomer does so once too often.
"""

from __future__ import annotations

import hashlib
import json
import socket
from collections import defaultdict
from collections.abc import Callable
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
from collsafe._step.inventory.fingerprints import fingerprints

__protected__ = True

_NAME = "the comparison of replicas after a replacement"
_HINT = (
    "the replicas were apart before the rank was lost, so no copy can stand for the lost one. "
    "collsafe.check_replicas names the first parameter that differs"
)


class _Copy(NamedTuple):
    """What a rank says of its weights. Ranks that say the same share one entry."""

    first_holder: int
    birth: int
    """0 once they have been compared, and until then the generation of the newcomer."""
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

    def own() -> _Copy:
        prints = repr(fingerprints(belongings.weights)).encode()
        return _Copy(holders[0], birth, hashlib.blake2b(prints, digest_size=8).hexdigest())

    own_copies: list[_Copy] = []

    def tell() -> dict[Key, float]:
        own_copies.append(own())
        return {json.dumps(own_copies[0]): 1.0}

    by_holders: dict[int, list[tuple[_Copy, int]]] = defaultdict(list)
    for key, summed in add_up(team, _NAME, tell).items():
        copy = _Copy(*json.loads(str(key)))
        by_holders[copy.first_holder].append((copy, summed.first))
    if all(len({copy.print for copy, _ in copies}) == 1 for copies in by_holders.values()):
        return False

    before_copy()
    for copies in by_holders.values():
        _raise_if_survivors_differ(team, copies)
    reference, donor = min(by_holders[holders[0]])
    is_apart = own_copies[0].print != reference.print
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
