"""A training script with a bit of everything, whose ranks kill themselves where they are told to.

Its one argument is a JSON object with the fields of ``Plan``. Each rank ends by writing a digest of
all its state to the plan's folder.
"""

import dataclasses
import hashlib
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, default_collate

import collsafe


@dataclasses.dataclass
class Plan:
    folder: str
    kills: tuple = ()
    """Each is RANK:INDEX:PLACE, or RANK:INDEX:PLACE:HOW. It fires once."""
    stack: str = "ddp"
    epochs: int = 3
    accumulate: int = 1
    workers: int = 0
    persistent: bool = False
    resumable: bool = False
    """Whether the data is a stream with a ``state_dict``, which goes on from epoch to epoch."""
    scaler: bool = False
    uneven: bool = False
    reports: bool = True
    """Whether the loop logs, evaluates and saves, inside the step's block and around it."""
    width: int = 48
    device: str = "cpu"
    """Or "sim", the simulated device."""
    average: bool = False
    """Whether it keeps a moving average of the weights that is too large for the locker."""
    two_optimizers: bool = False


PLAN = Plan(**json.loads(sys.argv[1]))
FOLDER = Path(PLAN.folder)
RANK = int(os.environ["RANK"])
index = -1


def at(place):
    for kill in PLAN.kills:
        rank, when, where, *how = kill.split(":")
        if (int(rank), int(when), where) != (RANK, index, place):
            continue
        try:
            (FOLDER / f"fired {kill}").touch(exist_ok=False)
        except FileExistsError:
            continue
        if how == ["stuck"]:
            threading.Event().wait()
        elif how == ["oom"]:
            raise torch.OutOfMemoryError("out of memory")
        elif how == ["bad"]:
            raise KeyError("a bad batch")
        elif how == ["poison"]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        elif how == ["late"]:
            time.sleep(0.5)  # The worst case: the peers are in their next operation by then.
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == ["exit"]:
            os._exit(3)
        else:
            os.kill(os.getpid(), signal.Signals[f"SIG{how[0] if how else 'KILL'}"])


def add_places_in_meetings():
    """Before the model is copied to a newcomer, and when all ranks have met."""
    from collsafe._respawn import meeting, stretch

    def after(place, function):
        return lambda *args: (at(place), function(*args))[1]

    meeting._copy = after("copy", meeting._copy)
    stretch.Stretch.repeat = after("met", stretch.Stretch.repeat)


class Noisy(Dataset):
    """Each row gets noise from all three default generators."""

    def __init__(self, count):
        self.inputs = torch.randn(count, 16)
        self.targets = torch.randn(count, 1)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        noise = torch.randn(16) * random.random() * float(numpy.random.rand())
        return self.inputs[row] + 0.1 * noise, self.targets[row]


class Stream:
    """Gives other batches in each epoch, and cannot be read again without its state."""

    def __init__(self, data):
        self.data = data
        self.count = 0

    def __iter__(self):
        while True:
            rows = [self.data[(5 * self.count + RANK + row) % len(self.data)] for row in range(4)]
            self.count += 1
            yield default_collate(rows)
            if self.count % 7 == 0:
                return

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Tally:
    """Something that only this rank has."""

    def __init__(self):
        self.indices = []

    def state_dict(self):
        return {"indices": self.indices}

    def load_state_dict(self, state):
        self.indices = state["indices"]


def make_net():
    width = PLAN.width
    net = nn.Sequential(
        nn.Linear(16, width),
        nn.BatchNorm1d(width),
        nn.Dropout(),
        nn.Linear(width, width),
        nn.Linear(width, 1),
    )
    # The buckets of the later layers are on their way by then.
    net[1].register_full_backward_hook(lambda *_: at("backward"))
    return net


def digest(values):
    hasher = hashlib.sha256()
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor):
            leaf = getattr(leaf, "_local_tensor", leaf).detach().cpu().tolist()
        hasher.update(repr(leaf).encode())
    return hasher.hexdigest()[:16]


def note(name, key, value):
    """A later note under the same key replaces an earlier one, as a checkpoint does."""
    with open(FOLDER / f"notes {RANK}", "a") as file:
        file.write(json.dumps([name, key, value]) + "\n")


def main():
    add_places_in_meetings()
    accelerator = None
    if PLAN.stack == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=PLAN.accumulate)
    elif PLAN.device == "sim":
        from tests import simdevice

        simdevice.init()
    else:
        dist.init_process_group("gloo")
    device = torch.device(PLAN.device)
    size = dist.get_world_size()
    # Only rank 0 knows the seed, so a newcomer depends on the result of this broadcast.
    shared_seed = torch.tensor([7 if RANK == 0 else 0], device=device)
    dist.broadcast(shared_seed, 0)
    seed = int(shared_seed)
    torch.manual_seed(seed)
    data = Noisy(28 * size)
    net = make_net().to(device)
    torch.manual_seed(seed + RANK)
    random.seed(RANK)
    numpy.random.seed(RANK)

    loading = {"num_workers": PLAN.workers, "persistent_workers": PLAN.persistent}
    if PLAN.resumable:
        loader = Stream(data)
    elif PLAN.uneven:
        loader = DataLoader(Subset(data, range(4 * RANK, 28)), 4, shuffle=True, **loading)
    elif accelerator is None:
        loader = DataLoader(data, 4, sampler=DistributedSampler(data), **loading)
    else:
        loader = DataLoader(data, 4, shuffle=True, **loading)

    if PLAN.stack == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(
            PLAN.device, (2, size // 2), mesh_dim_names=("replicas", "shards")
        )
        fully_shard(net[3], mesh=mesh)
        model = fully_shard(net, mesh=mesh)
    elif accelerator is None:
        model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.002)
    else:
        model = net
    weights = list(model.parameters())
    second = torch.optim.SGD([weights.pop()], 0.01, 0.9) if PLAN.two_optimizers else None
    optimizer = torch.optim.AdamW(weights, 0.01)
    average = nn.Linear(1024, 1100, device=device) if PLAN.average else None
    if average is not None:
        nn.init.zeros_(average.weight)
        nn.init.zeros_(average.bias)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler("cpu", 2.0**127, 2.0**20, 2.0**-30, 4, enabled=PLAN.scaler)
    if accelerator is not None:
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, loader, scheduler
        )
    optimizer_inside = getattr(optimizer, "optimizer", optimizer)
    optimizer_inside.register_step_pre_hook(lambda *_: at("update"))
    tally = Tally()
    dist.barrier()

    def update(loss):
        if accelerator is not None:
            accelerator.backward(loss)
            optimizer.step()
            return True
        scaler.scale(loss / PLAN.accumulate).backward()
        if (index + 1) % PLAN.accumulate:
            return False
        scaler.step(optimizer)
        if second is not None:
            at("between")
            second.step()
            second.zero_grad()
        scaler.update()
        return True

    def train(step, inputs, targets):
        loss = (model(inputs.to(device)) - targets.to(device)).square().mean()
        at("forward")
        has_updated = update(loss)
        if has_updated and average is not None:
            average.bias.data.mul_(0.9).add_(net[0].bias.data.sum())
        at("updated")
        if PLAN.reports:
            total = loss.detach() * step.weight
            dist.all_reduce(total)
            note("loss", index, total.item())
        if has_updated:
            scheduler.step()
            optimizer.zero_grad()
        tally.indices.append(step.index)
        at("tail")

    def evaluate():
        model.eval()
        with torch.no_grad():
            for number in range(2):
                score = model(torch.randn(4, 16, device=device)).sum()
                dist.all_reduce(score)
                at(f"evaluation{number}")
        model.train()
        note("score", index, collsafe.reduce_metrics({"score": score * (RANK + 1)})["score"])
        at("save")
        note("checkpoint", index, digest([net.state_dict(), scheduler.state_dict()]))
        dist.barrier()

    # What a late import writes would pass for a checkpoint of this tiny model.
    sys.dont_write_bytecode = True
    global index
    state = (optimizer, second, scheduler, scaler, average, tally)
    options = {"epochs": PLAN.epochs, "retry": torch.OutOfMemoryError, "skip": KeyError}
    for step in collsafe.steps(loader, accelerator or model, *state, **options):
        index = step.index
        (FOLDER / f"pid {RANK}").write_text(f"{os.getpid()} {index}")
        at("before")
        if PLAN.reports and index % 6 == 0:
            dist.barrier()
        with step as (inputs, targets):
            if accelerator is None:
                train(step, inputs, targets)
            else:
                with accelerator.accumulate(model):
                    train(step, inputs, targets)
        at("after")
        if PLAN.reports and index % 4 == 3:
            evaluate()

    result = {
        "size": size,
        "weights": digest(list(net.parameters())),
        "buffers": digest(list(net.buffers())),
        "optimizer": digest(optimizer.state_dict()),
        "scheduler": digest(scheduler.state_dict()),
        "scaler": digest(scaler.state_dict()),
        "random": digest(
            [torch.rand(4), torch.rand(4, device=device), random.random(), numpy.random.rand()]
        ),
        "average": digest(average and average.bias),
        "indices": tally.indices,
    }
    (FOLDER / f"result {RANK}").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
