"""A DDP job whose last rank fails once in mid-backward, and which recovers in one of several ways."""

import contextlib
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

way, folder = sys.argv[1], Path(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def fail(gradient: torch.Tensor) -> None:
    (folder / "failed").write_text(str(time.monotonic()))
    raise torch.OutOfMemoryError("out of memory")


def train() -> None:
    is_second_life = (folder / "failed").exists()
    # A prefix, since the store keeps the addresses of the first life.
    store = dist.PrefixStore(str(is_second_life), dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def in_the_middle(module: nn.Module, args: object, output: torch.Tensor) -> None:
        if (rank, step, is_second_life) == (size - 1, 5, False):
            output.register_hook(fail)

    layers[0].register_forward_hook(in_the_middle)
    for step in range(7):
        with block(model):
            model(torch.ones(8, 64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if is_second_life or step == 6:
            (folder / f"trained{rank}").write_text(str(time.monotonic()))
            break
    dist.barrier()
    dist.destroy_process_group()


block = contextlib.nullcontext
if way == "collsafe":
    import collsafe

    block = lambda model: collsafe.agreed(model, skip=torch.OutOfMemoryError)  # noqa: E731
elif way.startswith("nvrx"):
    from nvidia_resiliency_ext import inprocess

    from collsafe._torch.connections import abort_groups

    class Abort(inprocess.abort.AbortTorchDistributed):
        """Its own releases a blocked peer only on NCCL, so it is lent collsafe's way to do that on Gloo."""

        def __call__(self, state: object) -> object:
            abort_groups(())
            return super().__call__(state)

    intervals = ("monitor_thread_interval", "monitor_process_interval", "heartbeat_interval", "last_call_wait")
    tuned = dict.fromkeys((*intervals, "progress_watchdog_interval"), timedelta(seconds=0.05)) if "tuned" in way else {}
    train = inprocess.Wrapper(abort=Abort(), store_kwargs={"port": int(sys.argv[3])}, **tuned)(train)
train()
