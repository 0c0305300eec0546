"""microseconds for an all-reduce on torch's fake backend, where it does nothing. Target: at most 5 times."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import collsafe
from collsafe.testing import launch

from .figures import compare, microseconds


def measure() -> tuple[list[float], list[float]]:
    group, tensor = dist.new_group(backend="fake"), torch.ones(8)

    def series() -> float:
        for turn in range(2):  # The ranks take turns, so that each has the machine to itself.
            if turn == dist.get_rank():
                took = microseconds(lambda: dist.all_reduce(tensor, group=group), 1000)
            dist.barrier()
        return took

    plain, tapped = [series() for _ in range(5)], []
    for _ in range(5):
        with collsafe.agree_raise():
            tapped.append(series())
    return tapped, plain


def main() -> None:
    runs = [launch(measure).values()[0] for _ in range(3)]
    compare("in a block", [x for run in runs for x in run[0]], {"no tap": [x for run in runs for x in run[1]]})
