"""microseconds for a healthy empty block on Gloo. Target: at most 1.0 times the flag on 2 ranks, and 0.5 on 8."""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.checkpoint.utils import _DistWrapper

import collsafe
from collsafe.testing import launch

from .figures import compare, microseconds


def flag() -> None:
    failed = torch.zeros(1)
    dist.all_reduce(failed)
    failed.item()


def block() -> None:
    with collsafe.agreed():
        pass


def measure() -> dict[str, list[float]]:
    wrapper = _DistWrapper(None, True, 0)
    actions = {
        "flag all_reduce": flag,
        "check_trigger": Accelerator(cpu=True).check_trigger,
        "_DistWrapper": lambda: wrapper.all_reduce("step", lambda: None, lambda _: None),
        "collsafe": block,  # Last, so that the tap does not slow the rivals down.
    }
    return {
        name: [microseconds(action, 20 if "Wrapper" in name else 300) for _ in range(3)]
        for name, action in actions.items()
    }


def main() -> None:
    for ranks in (2, 4, 8):
        runs = [launch(measure, ranks, timeout=300).values()[0] for _ in range(5)]
        found = {name: [value for run in runs for value in run[name]] for name in runs[0]}
        compare(f"{ranks} ranks", found.pop("collsafe"), found)
