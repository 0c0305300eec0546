"""microseconds of the calling thread's CPU time for an all-reduce of 8 floats on 2 ranks.

The floor is a Python kernel that only passes the call on.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import collsafe
from collsafe._torch import internals

from . import turns
from .figures import compare

CALLS, TURNS = 200, 20
WARM_UP = 2
"""``turns.measure`` leaves out this many turns at the start."""


@contextlib.contextmanager
def passing_on() -> Iterator[None]:
    """Put the least possible Python kernel in the place that the tap takes."""
    (operator,) = [found for found in internals.c10d_operators() if found.name == "allreduce_"]
    redispatch = internals.redispatcher_of(operator)
    later_keys = internals.KEYS_AFTER_TAP

    def kernel(keyset: Any, *args: Any) -> Any:
        return redispatch(keyset & later_keys, *args)

    library = torch.library.Library("c10d", "IMPL")
    library.impl(operator.name, kernel, "BackendSelect", with_keyset=True)
    yield
    library._destroy()


def reduce_in_turns(guarded: bool, turn: turns.Turn) -> None:
    tensor = torch.zeros(8)

    def take_turns(count: int, block: Any = contextlib.nullcontext) -> None:
        for _ in range(count):
            with turn, block():
                for _ in range(CALLS):
                    dist.all_reduce(tensor)

    with passing_on() if guarded else contextlib.nullcontext():
        take_turns(WARM_UP + TURNS)
    take_turns(TURNS, collsafe.agreed if guarded else contextlib.nullcontext)
    take_turns(TURNS)


def main() -> None:
    titles = ("the floor", "inside a block", "outside blocks")
    turn_count = WARM_UP + len(titles) * TURNS
    plain, guarded = (
        [1000 * milliseconds / CALLS for milliseconds in series]
        for series in turns.measure(reduce_in_turns, turn_count, clock=time.thread_time)
    )
    for index, title in enumerate(titles):
        part = slice(index * TURNS, (index + 1) * TURNS)
        compare(title, guarded[part], {"unguarded": plain[part]})
