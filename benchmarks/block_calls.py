"""calls of collsafe's Python functions in one empty block on 2 ranks, in the block's own thread."""

import functools
from collections import Counter

from collsafe.testing import launch

from . import step_calls, votes

BLOCKS = ("agreed", "agree_raise")
BLOCK_COUNT = 30


def count_calls(name: str) -> Counter[str]:
    """Those of the block with the fewest, since a rank that waits for a peer makes more."""
    counter = step_calls.CallCounter()
    for _ in range(BLOCK_COUNT):
        with counter:
            getattr(votes, name)()
    return min(counter.steps[step_calls.FIRST_COUNTED - 1 :], key=Counter.total)


def main() -> None:
    for name in BLOCKS:
        by_rank = launch(functools.partial(count_calls, name), timeout=120).values()
        calls = min(by_rank, key=Counter.total)
        folders = ", ".join(f"{folder} {count}" for folder, count in calls.most_common(5))
        print(f"  {name}: {calls.total():,}, of which {folders}", flush=True)
