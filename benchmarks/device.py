"""a DDP step on the simulated device, whose kernels take a set time: its milliseconds, and the
host's part in them. Also the host's microseconds for a small all-reduce.
"""

import contextlib
import functools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import collsafe
from tests import simdevice

from . import turns
from .figures import compare

STEPS, ROUNDS, KERNEL = 5, 26, 0.1
CALLS = 50


def train(buckets: int, host_only: bool, guarded: bool, turn: turns.Turn) -> None:
    """A turn is several steps, so that the host can run ahead from one into the next."""
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16))).to("sim")
    model = nn.parallel.DistributedDataParallel(
        layers, bucket_cap_mb=16 * 64 * 64 * 4 / buckets / 2**20
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, 64, device="sim")
    block = functools.partial(collsafe.agreed, model) if guarded else contextlib.nullcontext
    lead = []
    for _ in range(ROUNDS):
        with turn:
            for _ in range(1 if host_only else STEPS):
                with block():
                    simdevice.busy(KERNEL)
                    model(batch).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            began = time.perf_counter()
            host_only or torch.accelerator.synchronize()
            lead.append(1000 * (time.perf_counter() - began))
        torch.accelerator.synchronize()
        dist.barrier()
    if not host_only and dist.get_rank() == 0:
        print(
            f"    {'with' if guarded else 'without'} collsafe "
            f"the host ended {statistics.median(lead):.0f} ms ahead"
        )


def reduce_in_turns(guarded: bool, turn: turns.Turn) -> None:
    """The all-reduces are queued behind a kernel, so the host never waits for them."""
    tensor = torch.zeros(8, device="sim")
    block = collsafe.agreed if guarded else contextlib.nullcontext
    for _ in range(ROUNDS):
        with block():
            simdevice.busy(KERNEL / 2)
            with turn:
                for _ in range(CALLS):
                    dist.all_reduce(tensor)
        torch.accelerator.synchronize()


def main() -> None:
    simdevice.build()
    plain, guarded = turns.measure(
        functools.partial(train, 16, False), ROUNDS, start=simdevice.init
    )
    compare(
        "a step",
        [each / STEPS for each in guarded],
        {"unguarded": [each / STEPS for each in plain]},
    )
    added = {}
    for buckets in (1, 16):
        plain, guarded = turns.measure(
            functools.partial(train, buckets, True), ROUNDS, start=simdevice.init
        )
        added[buckets] = 1000 * statistics.median(
            one - other for one, other in zip(guarded, plain, strict=True)
        )
    each = (added[16] - added[1]) / 15
    print(
        f"  added on the host, in microseconds: {added[1] - each:.0f} a step, "
        f"and {each:.0f} a collective"
    )
    plain, guarded = (
        [1000 * milliseconds / CALLS for milliseconds in series]
        for series in turns.measure(
            reduce_in_turns, ROUNDS, start=simdevice.init, clock=time.thread_time
        )
    )
    compare("an all-reduce in a block, microseconds of CPU time", guarded, {"unguarded": plain})
