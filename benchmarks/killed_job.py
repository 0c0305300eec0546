"""A job with a model of about 100 M parameters, which logs each step and trains until it is ended.

Its arguments are the way in which it survives a kill, a folder, and the port of a store.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WIDTH = int(os.environ.get("WIDTH", "2048"))
LAYERS = 24
ROWS = 16
WAY, FOLDER, PORT = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
RANK = int(os.environ["RANK"])


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def train_on(number: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    batch = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(2 * number + RANK))
    (model(batch) - batch).square().mean().backward()
    optimizer.step()


def log_step(number: int) -> None:
    with open(FOLDER / f"steps {RANK}", "a") as file:
        file.write(f"{number} {time.monotonic()} {os.getpid()}\n")


def take_turns() -> Callable[[int], None]:
    """Returns a function that logs a step, and waits until the benchmark allows the next."""
    store = dist.TCPStore("127.0.0.1", PORT, timeout=timedelta(minutes=5))

    def end_step(number: int) -> None:
        store.set(f"{WAY} done {number} {RANK}", "")
        store.wait([f"{WAY} go {number + 1}"])

    return end_step


def time_the_copy(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """What it takes to send the weights and the optimizer's state, with nothing around it."""
    tensors = [weight.detach() for weight in model.parameters()]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    dist.barrier()
    began = time.monotonic()
    for tensor in tensors:
        if RANK == 0:
            dist.send(tensor, 1)
        else:
            dist.recv(torch.empty_like(tensor), 0)
    (FOLDER / f"copy {RANK}").write_text(str(time.monotonic() - began))


def with_collsafe() -> None:
    import collsafe

    # torchrun's store outlives a restart, and Gloo would find the addresses of the last life in it.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    if WAY == "restart":
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=2)
    else:
        dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(make_model())
    optimizer = make_optimizer(model)
    end_step = take_turns() if WAY.startswith("healthy") else log_step

    if WAY == "healthy-agreed":
        for number in itertools.count():
            with collsafe.agreed(model):
                train_on(number, model, optimizer)
            if number == 0:
                time_the_copy(model, optimizer)
            end_step(number)
    elif WAY == "restart":
        train_with_rescue(model, optimizer)
    else:
        for step in collsafe.steps(range(10**9), model, optimizer):
            with step as number:
                train_on(number, model, optimizer)
            if not step.error:
                end_step(number)


def train_with_rescue(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    import collsafe

    first = 0
    saves = sorted(FOLDER.glob("rescued-*/state.pt"), key=os.path.getmtime)
    if saves:
        state = torch.load(saves[-1], mmap=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["next"]

    def save(info: collsafe.rescues.RescueInfo) -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"next": first + info.updates}, info.folder / "state.pt")

    with collsafe.rescue(save, to=FOLDER):
        for number in itertools.count(first):
            train_on(number, model, optimizer)
            log_step(number)


def with_torchft() -> None:
    """Each rank is a replica group of its own. Training waits for both, to keep the batches."""
    import torchft

    model = make_model()
    optimizer = make_optimizer(model)

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=10)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{PORT}",
        replica_id=f"rank{RANK}",
        hostname="127.0.0.1",
    )

    class Replica(torchft.DistributedDataParallel):
        @staticmethod
        def _comm_hook(
            state: torchft.Manager, bucket: dist.GradBucket
        ) -> torch.futures.Future[torch.Tensor]:
            """On Gloo, torchft's own hook fails an assertion in the survivor of a kill."""
            state.allreduce(bucket.buffer()).wait()
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

    wrapped_model = Replica(manager, model)
    wrapped_optimizer = torchft.Optimizer(manager, optimizer)
    while True:
        number = manager.current_step()
        train_on(number, wrapped_model, wrapped_optimizer)
        if manager.current_step() > number:
            log_step(manager.current_step() - 1)


if __name__ == "__main__":
    with_torchft() if WAY == "torchft" else with_collsafe()
