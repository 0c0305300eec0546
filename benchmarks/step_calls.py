"""calls of collsafe's Python functions in one healthy step on 2 ranks, in the step's own thread."""

import functools
import os
import sys
from collections import Counter
from types import FrameType

import collsafe
from collsafe.testing import launch

from . import steps

STACKS = ("DDP", "FSDP2", "FSDP1", "ZeRO 3")
STEP_COUNT = 14
FIRST_COUNTED = 10
"""Steps 10 to 14 lie between two checked updates, so they do only what every step does."""
PACKAGE = os.path.dirname(collsafe.__file__) + os.sep


class CallCounter:
    """Around each step. It counts the calls by the folder of the package that they go to."""

    def __init__(self) -> None:
        self.steps: list[Counter[str]] = []

    def __enter__(self) -> None:
        self.steps.append(Counter())
        if len(self.steps) >= FIRST_COUNTED:
            sys.setprofile(self._count)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(None)

    def _count(self, frame: FrameType, event: str, argument: object) -> None:
        path = frame.f_code.co_filename
        if event == "call" and path.startswith(PACKAGE):
            self.steps[-1][path.removeprefix(PACKAGE).split(os.sep)[0]] += 1


def count_calls(stack: str) -> Counter[str]:
    """Those of the step with the fewest, since a rank that waits for a peer makes more."""
    counter = CallCounter()
    steps.train(stack, True, counter, STEP_COUNT, width=8, rows=4)
    return min(counter.steps[FIRST_COUNTED - 1 :], key=Counter.total)


def main() -> None:
    for stack in STACKS:
        by_rank = launch(functools.partial(count_calls, stack), timeout=120).values()
        calls = min(by_rank, key=Counter.total)
        folders = ", ".join(f"{folder} {count}" for folder, count in calls.most_common(5))
        print(f"  {stack}: {calls.total():,}, of which {folders}", flush=True)
