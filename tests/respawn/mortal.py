"""A small training script whose processes do to themselves, and to each other, what they are told.

Its one argument is a JSON object with the fields of ``Plan``. The processes of a rank are numbered
from 0 as they start, and each writes what has happened to it into the plan's folder.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import importlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import collsafe
from collsafe._protocol.membership import Membership
from collsafe._runtime import processes

BATCH_COUNT = 12
POLL_SECONDS = 0.01
WAIT_SECONDS = 100


@dataclasses.dataclass
class Plan:
    folder: str
    events: tuple = ()
    """Each is RANK:PLACE:ACTION. A place is INDEX or updatedINDEX for a batch, or startNUMBER."""
    meeting: str = "env"
    workers: int = 0
    has_child: bool = False
    has_handlers: bool = False
    rescues: bool = False
    stops: bool = False
    uses_steps: bool = True
    watchdog: float = 0


PLAN = Plan(**json.loads(sys.argv[-1]))
FOLDER = Path(PLAN.folder)
rank = -1
life = -1


def note(text):
    with open(FOLDER / "notes", "a") as file:
        file.write(f"{rank}.{life} {text}\n")


def is_first_to_claim(name, text=""):
    try:
        with open(FOLDER / name, "x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def until(condition):
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        with contextlib.suppress(OSError, ValueError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(POLL_SECONDS)


def pid_of(number):
    path = FOLDER / f"life {rank}.{number}"
    until(path.read_text)
    return int(path.read_text().split()[0])


def is_idle(pid):
    """A spare ignores signals while it waits."""
    ignored = Path(f"/proc/{pid}/status").read_text().partition("SigIgn:")[2].split()[0]
    return int(ignored, 16) >> (signal.SIGTERM - 1) & 1


def find_loss_first(lost_rank):
    """Have this rank find that loss with no exit status, and before the supervisor reports it."""
    life_file = FOLDER / f"life {lost_rank}.0"
    until(life_file.read_text)
    supervisor = processes.parent(int(life_file.read_text().split()[0]))
    os.kill(supervisor, signal.SIGSTOP)
    processes.status = lambda pid, started: 0
    pauses_on = Membership.pauses_on

    def pause_and_wake_supervisor(membership, verdict):
        os.kill(supervisor, signal.SIGCONT)
        return pauses_on(membership, verdict)

    Membership.pauses_on = pause_and_wake_supervisor


def act(action, argument="", next_action=""):
    number = getattr(signal, f"SIG{argument}", None)
    if action == "self":
        os.kill(os.getpid(), number)
        threading.Event().wait()
    elif action == "supervisor":
        os.kill(os.getppid(), number)
    elif action == "group":
        os.killpg(os.getpgid(os.getppid()), number)
    elif action == "launcher":
        until((FOLDER / "launcher").read_text)
        os.kill(int((FOLDER / "launcher").read_text()), number)
    elif action == "spare":
        os.kill(pid_of(life + 1), number)
    elif action == "await spare":
        until(lambda: is_idle(pid_of(int(argument))))
    elif action == "await end":
        until(lambda: not os.path.exists(f"/proc/{pid_of(int(argument))}"))
    elif action == "await note":
        until(lambda: argument in (FOLDER / "notes").read_text())
    elif action == "find loss first":
        find_loss_first(int(argument))
    elif action == "sleep":
        time.sleep(float(argument))
    elif action == "stuck":
        note("stuck")
        threading.Event().wait()
    elif action == "die":
        act("self", "KILL")
    elif action == "segfault":
        ctypes.string_at(0)
    elif action == "abort":
        os.abort()
    elif action == "exit":
        os._exit(3)
    elif action == "sys.exit":
        sys.exit(5)
    elif action == "poison":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    elif action == "raise":
        raise KeyError("a bug")
    elif action == "stray":
        dist.all_reduce(torch.ones(3))
    elif action == "read":
        note(f"read {sys.stdin.read()!r}")
    else:
        raise AssertionError(action)
    if next_action:
        act(next_action)


def at(place):
    for event in PLAN.events:
        who, where, *action = event.split(":")
        if (int(who), where) == (rank, str(place)) and is_first_to_claim(f"fired {event}"):
            act(*action)


def join(size):
    address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
    if PLAN.meeting == "own store":
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, rank == 0)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    elif PLAN.meeting == "env":
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", address, rank=rank, world_size=size)


def is_store_gone():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) != 0


def train(model, optimizer, loader, beat):
    def learn(index, batch):
        loss = model(batch).square().mean()
        at(index)
        loss.backward()
        optimizer.step()
        at(f"updated{index}")
        optimizer.zero_grad()
        beat()

    if not PLAN.uses_steps:
        for index, batch in enumerate(loader):
            learn(index, batch)
        return
    stop_on = [signal.SIGTERM] if PLAN.stops else []
    for step in collsafe.steps(loader, model, optimizer, stop_on=stop_on):
        with step as batch:
            learn(step.index, batch)
    note(f"last batch {step.index}")


def main(own_rank, size):
    global rank, life
    rank = own_rank
    ids = f"{os.getpid()} {os.getsid(0)}"
    life = next(n for n in itertools.count() if is_first_to_claim(f"life {rank}.{n}", ids))
    atexit.register(note, "exit hook")
    if PLAN.has_handlers:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: note(signal.Signals(number).name))
    if PLAN.has_child:
        subprocess.Popen(["sleep", "300"])
    if PLAN.meeting == "twice":
        # If imported later, this would keep the first group alive, as its default argument.
        importlib.import_module("torch.distributed.nn")
    join(size)
    at(f"start{life}")

    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = DataLoader(torch.randn(2 * BATCH_COUNT, 4), 2, num_workers=PLAN.workers)
    with contextlib.ExitStack() as stack:
        if PLAN.rescues:
            stack.enter_context(collsafe.rescue(lambda info: note(f"saved {info.updates}"), model))
        watchdog = collsafe.Watchdog(PLAN.watchdog or 1)
        if PLAN.watchdog:
            stack.enter_context(watchdog)
        train(model, optimizer, loader, watchdog.beat)

    note(f"weights {dist.get_world_size()} {model.module.weight.tolist()}")
    print(f"rank {rank} is done", end=". ")
    if PLAN.meeting == "twice":
        del model, optimizer, stack
        dist.destroy_process_group()
        # With or without collsafe, a rank that is too quick finds the old store, and its keys.
        if rank == 0:
            until(is_store_gone)
            note("store gone")
        else:
            act("await note", "store gone")
        join(size)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if PLAN.meeting == "spawn":
        torch.multiprocessing.spawn(main, (2,), nprocs=2)
    elif PLAN.meeting == "slurm":
        main(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
    else:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
