"""Add up the ranks' numbers in a tree of store keys.

Whoever reaches a node last merges it and goes on upwards. So nobody waits here, nobody reads more than a few records,
and the total is in place before the last vote is cast.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..._protocol import sums, wire
from .keys import Keys
from .store import Store

_FAN_IN = 16


class _Node(NamedTuple):
    own: str
    children: list[str]
    arrivals: str


def _path(keys: Keys, meeting: int, index: int, size: int) -> Iterator[_Node]:
    level = 0
    while size > 1:
        prefix, parent = f"{keys.total(meeting)}/{level}", index // _FAN_IN
        children = range(parent * _FAN_IN, min(size, (parent + 1) * _FAN_IN))
        yield _Node(f"{prefix}/{index}", [f"{prefix}/{child}" for child in children], f"{prefix}/arrivals/{parent}")
        level, index, size = level + 1, parent, -(-size // _FAN_IN)


def contribute(store: Store, keys: Keys, meeting: int, index: int, size: int, own: sums.Sums) -> None:
    """``index`` is this rank's place among the team's ``size``."""
    for node in _path(keys, meeting, index, size):
        store.set(node.own, wire.encode(own))
        if store.add(node.arrivals, 1) < len(node.children):
            return
        own = sums.merge(wire.decode(each, sums.Sums) for each in store.get(node.children))
        store.delete([*node.children, node.arrivals])
    store.set(keys.total(meeting), wire.encode(own))


def total(store: Store, keys: Keys, meeting: int) -> sums.Sums:
    return wire.decode(store.get([keys.total(meeting)])[0], sums.Sums)


def leftovers(keys: Keys, meeting: int, index: int, size: int) -> list[str]:
    """What this rank may have left in the tree of a meeting that failed."""
    return [key for node in _path(keys, meeting, index, size) for key in (node.own, node.arrivals)]
