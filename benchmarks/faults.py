"""milliseconds from a fault in a small DDP job on 3 ranks until the last peer has raised."""

import math

import torch
from torch import nn

import collsafe
from collsafe.testing import launch, site

from .figures import spread


def train() -> None:
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)))
    for _ in range(4):
        with collsafe.agreed(model, timeout=math.inf):
            if not math.isnan(site("step", 0.0)):
                model(torch.ones(8, 64)).sum().backward()


def main() -> None:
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
