"""calls of collsafe's Python functions for one healthy all-reduce on 2 ranks, with its wait."""

import functools
import os
import sys
from types import FrameType

import torch
import torch.distributed as dist

import collsafe
from collsafe.testing import launch
from tests import simdevice

PACKAGE = os.path.dirname(collsafe.__file__) + os.sep
REPEATS = 5
"""The first call has more to do, so the fewest calls of this many all-reduces count."""


def calls_for_all_reduce(tensor: torch.Tensor) -> list[str]:
    """Return the name of each function that is called."""
    names = []

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        dist.all_reduce(tensor)
    finally:
        sys.setprofile(None)
    return names


def count_calls(device: str) -> dict[str, list[str]]:
    tensor = torch.zeros(8, device=device)

    def fewest() -> list[str]:
        return min((calls_for_all_reduce(tensor) for _ in range(REPEATS)), key=len)

    with collsafe.agreed():
        inside = fewest()
    return {"inside a block": inside, "outside blocks": fewest()}


def count_on_simulated_device() -> dict[str, list[str]]:
    simdevice.init()
    return count_calls("sim")


def main() -> None:
    simdevice.build()
    results = {
        "Gloo": launch(functools.partial(count_calls, "cpu")),
        "the simulated device": launch(count_on_simulated_device, backend=None),
    }
    for backend, result in results.items():
        for place, names in result.values()[0].items():
            print(f"  on {backend}, {place}: {len(names)}", flush=True)
