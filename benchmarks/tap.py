"""microseconds for an all-reduce on torch's fake backend, where it does nothing. Target: at most 5 times."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import collsafe
from collsafe._torch import tap
from collsafe.testing import launch

from .figures import compare, microseconds


def measure() -> dict[str, list[float]]:
    group, tensor = dist.new_group(backend="fake"), torch.ones(8)

    def series() -> float:
        for turn in range(2):  # The ranks take turns, so that each has the machine to itself.
            if turn == dist.get_rank():
                took = microseconds(lambda: dist.all_reduce(tensor, group=group), 1000)
            dist.barrier()
        return took

    found = {"no tap": [series() for _ in range(5)], "collsafe": [], "a tap that only passes the call on": []}
    for _ in range(5):
        with collsafe.agree_raise():
            found["collsafe"].append(series())
        observer, tap.observer = tap.observer, None
        found["a tap that only passes the call on"].append(series())
        tap.observer = observer
    return found


def main() -> None:
    runs = [launch(measure).values()[0] for _ in range(3)]
    found = {name: [value for run in runs for value in run[name]] for name in runs[0]}
    compare("in a block", found.pop("collsafe"), found)
