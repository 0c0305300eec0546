"""What a healthy block costs beside the hand-written flag, and how soon trouble reaches every rank.

python benchmarks/blocks.py
"""

import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import collsafe
from collsafe.testing import launch, site


def microseconds(action: Callable[[], object], repeats: int = 200) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - began) / repeats * 1e6


def flag() -> None:
    failed = torch.zeros(1)
    dist.all_reduce(failed)
    failed.item()


def block() -> None:
    with collsafe.agreed():
        pass


def votes() -> tuple[list[float], list[float]]:
    flags = [microseconds(flag) for _ in range(7)]  # First, while there is no tap to slow it down.
    block()
    return [microseconds(block) for _ in range(7)], flags


def train() -> None:
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)))
    for _ in range(4):
        with collsafe.agreed(model, timeout=math.inf):
            if not math.isnan(site("step", 0.0)):
                model(torch.ones(8, 64)).sum().backward()


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main() -> None:
    print("Microseconds for an empty block, and for a flag all-reduce: median (range)")
    for ranks in (2, 4, 8):
        blocks, flags = launch(votes, ranks, timeout=300).values()[0]
        ratio = statistics.median(blocks) / statistics.median(flags)
        print(f"  {ranks} ranks: {spread(blocks)} against {spread(flags)}, ratio {ratio:.2f}")
    print("Milliseconds from the fault until the last peer has raised, on 3 ranks: median (range)")
    for title, spec in (
        ("OOM in mid-backward", "oom@backward:rank=1,step=2"),
        ("a rank skips its step", "nan@step:rank=1,step=2"),
        ("a rank is killed", "kill@backward:rank=1,step=2"),
        ("rank 0 and its store are killed", "kill@backward:rank=0,step=2"),
    ):
        times = []
        for _ in range(7):
            outcomes = launch(train, 3, inject=spec)
            outcomes.assert_all_raised(collsafe.RankError)
            times.append(1000 * max(outcome.seconds_after_fault or 0 for outcome in outcomes))
        print(f"  {title}: {spread(times)}")


if __name__ == "__main__":
    main()
