"""milliseconds for a training step on 2 ranks. Target: at most 1.02 times, for a step of 100 ms or more."""

import contextlib
import functools
import multiprocessing
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import collsafe

from .figures import compare, free_port, spread

STEPS = 150


def train(stack: str, guarded: bool, rank: int, port: int, turns: list, times: multiprocessing.Queue) -> None:
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(8)))
    if stack == "DDP":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    else:
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(768, 512)
    block = functools.partial(collsafe.agreed, model) if guarded else contextlib.nullcontext
    for _ in range(STEPS):
        turns[guarded].wait(120)
        began = time.perf_counter()
        with block():
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        times.put(1000 * (time.perf_counter() - began))
    turns[guarded].wait(120)


def main() -> None:
    """Two jobs, one of which has never had a tap, take a step in turn. So the machine's drift hits both alike."""
    context = multiprocessing.get_context("spawn")
    for stack in ("DDP", "FSDP2"):
        turns, times, ports = [context.Barrier(3) for _ in range(2)], context.Queue(), [free_port(), free_port()]
        jobs = [(stack, guarded, rank, ports[guarded], turns, times) for guarded in (False, True) for rank in range(2)]
        processes = [context.Process(target=train, args=job, daemon=True) for job in jobs]
        for process in processes:
            process.start()
        found: list[list[float]] = [[], []]
        for _ in range(STEPS):
            for turn, series in zip(turns, found, strict=True):
                turn.wait(120)
                series.append(max(times.get(timeout=120) for _ in range(2)))
        for turn in turns:
            turn.wait(120)
        for process in processes:
            process.join(30)
        plain, guarded = (series[10:] for series in found)
        compare(stack, guarded, {"unguarded": plain})
        added = [after - before for before, after in zip(plain, guarded, strict=True)]
        print(f"    added to the step beside it, quartiles: {spread(statistics.quantiles(added))}")
