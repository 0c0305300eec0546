"""The checks that are no tests of the checkout: the selftest, and the cost of a step."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe
from collsafe import cli
from collsafe.cli import killed_rank
from tests import simdevice
from tests.contract import wires
from tests.multiproc.support import fsdp

on_device = pytest.mark.parametrize("backend", wires.backends(*wires.QUEUED))
Record = Callable[[str, object], None]

_ROUNDS = 10
_STEPS_IN_ROUND = 5
_LAYERS = 8
_WIDTH_AND_ROWS = {"cuda": (1024, 8192), "sim": (32, 8)}


@on_device
def test_selftest(backend: str, record_property: Record) -> None:
    def run_command() -> int:
        if backend != "sim":
            return cli.main(["selftest", "--device", "cuda"])
        simdevice.install()
        with mock.patch.object(killed_rank, "obstacle", lambda: "a new process lacks the device"):
            return cli.main(["selftest", "--device", "sim"])

    # With no backend, the command makes its own group, as it does under a user's launcher.
    outcomes = wires.launch(run_command, 2, backend=None)
    table = outcomes[0].output
    assert outcomes.values() == [0, 0], table
    assert "OK: " in table, table
    record_property("finding", table)


@on_device
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fsdp], ids=["ddp", "fsdp2"])
def test_cost(backend: str, wrap: Callable[[nn.Module], Any], record_property: Record) -> None:
    """It only measures. Ranks that share a card take turns on it, so no limit would be fair."""
    plain, guarded = wires.run_on(backend, lambda _: _time_steps(wrap), ranks=2).values()[0]
    ratios = sorted(one / other for one, other in zip(guarded, plain, strict=True))
    record_property(
        "finding",
        f"A step takes {1000 * statistics.median(plain):.2f} ms outside a block, "
        f"and {1000 * statistics.median(guarded):.2f} ms in agreed: "
        f"{statistics.median(ratios):.3f} times as long "
        f"({ratios[0]:.3f} to {ratios[-1]:.3f} in {_ROUNDS} rounds).",
    )


def _time_steps(wrap: Callable[[nn.Module], Any]) -> tuple[list[float], list[float]]:
    """Return the seconds of a step in each round: outside a block, and inside one."""
    device = wires.device()
    width, rows = _WIDTH_AND_ROWS[device]
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(_LAYERS))).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = torch.randn(rows, width).to(device)

    def seconds_in(block: Callable[[], Any]) -> float:
        dist.barrier()
        torch.accelerator.synchronize()
        began = time.perf_counter()
        for _ in range(_STEPS_IN_ROUND):
            with block():
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.accelerator.synchronize()
        return (time.perf_counter() - began) / _STEPS_IN_ROUND

    agreed = functools.partial(collsafe.agreed, model, skip=torch.OutOfMemoryError)
    seconds_in(agreed)  # The first steps load kernels, and set up collsafe.
    rounds = [(seconds_in(contextlib.nullcontext), seconds_in(agreed)) for _ in range(_ROUNDS)]
    return [plain for plain, _ in rounds], [guarded for _, guarded in rounds]
