"""A training script at module level, which has the habits that its second argument names.

The arguments are a folder, the habits and the kills, each RANK:INDEX:PLACE. The ranks write their
notes and results as ``trainee.py`` does.
"""

import contextlib
import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import collsafe

FOLDER = Path(sys.argv[1])
HABITS = sys.argv[2].split()
KILLS = sys.argv[3].split()
RANK = int(os.environ["RANK"])
index = -1
sys.dont_write_bytecode = True  # What a late import writes would pass for a checkpoint.


def at(place):
    kill = f"{RANK}:{index}:{place}"
    if kill in KILLS and not (FOLDER / f"fired {kill}").exists():
        (FOLDER / f"fired {kill}").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def digest(values):
    hasher = hashlib.sha256()
    for leaf in tree_leaves(values):
        is_tensor = isinstance(leaf, torch.Tensor)
        hasher.update(leaf.detach().numpy().tobytes() if is_tensor else repr(leaf).encode())
    return hasher.hexdigest()[:16]


def note(name, value):
    with open(FOLDER / f"notes {RANK}", "a") as file:
        file.write(json.dumps([name, index, value]) + "\n")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 4, 2)
        self.norm = nn.BatchNorm2d(4)
        self.first = nn.Linear(16, 16)
        self.second = nn.Linear(16, 16)
        self.head = nn.Linear(16, 3)
        if "tied" in HABITS:
            self.second.weight = self.first.weight
            self.first.bias.requires_grad_(False)
        if "unused" in HABITS:
            self.seldom = nn.Linear(16, 16)
        if "large" in HABITS:
            self.table = nn.Parameter(torch.randn(1100, 1024), requires_grad=False)
        if "queue" in HABITS:
            self.register_buffer("queue", torch.zeros(1100, 1024))

    def middle(self, hidden):
        return self.second(nn.functional.dropout(self.first(hidden), 0.1, self.training))

    def forward(self, inputs):
        hidden = self.norm(self.convolution(inputs)).flatten(1)
        if "checkpointing" in HABITS:
            hidden = checkpoint(self.middle, hidden, use_reentrant=False)
        else:
            hidden = self.middle(hidden)
        if "unused" in HABITS and (index + RANK) % 3 == 0:
            hidden = self.seldom(hidden)
        if "queue" in HABITS:
            self.queue[index, :16] = hidden.detach()[0]
        return self.head(hidden)


class Meter:
    def __init__(self):
        self.values = []

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


@contextlib.contextmanager
def caught():
    try:
        yield
    except collsafe.RankError as error:
        if "a bad batch" not in str(error):
            raise
        at("caught")


def swap(one, other):
    for weight, average in zip(one.parameters(), other.parameters(), strict=True):
        kept = weight.detach().clone()
        weight.data.copy_(average)
        average.data.copy_(kept)


def evaluate():
    if "swap" in HABITS:
        swap(net, average)
    model.eval()
    batches = loader[: 2 + RANK % 2]
    with torch.inference_mode() if "inference" in HABITS else torch.no_grad():
        score = torch.zeros(())
        for inputs, _ in collsafe.together(batches) if "together" in HABITS else batches:
            score += net(inputs).sum()
            at("evaluation")
        dist.all_reduce(score)
    model.train()
    if "swap" in HABITS:
        swap(net, average)
    note("score", score.item())
    if "objects" in HABITS:
        gathered = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, {"rank": "x" * RANK, "values": meter.values})
        at("gathered")
        dist.broadcast_object_list(gathered, 1)
        note("gathered", digest(gathered))
    if "subgroup" in HABITS and RANK < 2:
        with collsafe.agreed(pair):
            dist.all_reduce(score := score.clone(), group=pair)
            at("subgroup")
        note("pair", score.item())
    if "dcp" in HABITS:
        dcp.save({"net": net.state_dict()}, checkpoint_id=FOLDER / f"checkpoint {index}")
        at("saved")
        dist.barrier()
    return score.item()


dist.init_process_group("gloo")
pair = dist.new_group([0, 1])
torch.manual_seed(RANK)
loader = [(torch.randn(4, 2, 3, 3), torch.randint(3, (4,))) for _ in range(6)]
net = Net()
if "channels_last" in HABITS:
    net.to(memory_format=torch.channels_last)
model = nn.parallel.DistributedDataParallel(
    net,
    find_unused_parameters="unused" in HABITS,
    gradient_as_bucket_view="views" in HABITS,
    **({"broadcast_buffers": False} if "queue" in HABITS else {}),
)
if "fp16" in HABITS:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
if "dcp" in HABITS:
    import torch.distributed.checkpoint as dcp
forward = torch.compile(model, backend="aot_eager") if "compile" in HABITS else model
kind = {name: True for name in ("fused", "foreach") if name in HABITS}
optimizer = torch.optim.AdamW(model.parameters(), 0.01, **kind)
if "plateau" in HABITS:
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
else:
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda count: numpy.sqrt(count + 1) / 3)
    scheduler = lr_scheduler.SequentialLR(
        optimizer, [warm_up, lr_scheduler.CosineAnnealingLR(optimizer, 20)], [5]
    )
average = swa_utils.AveragedModel(net) if "average" in HABITS else None
meter = Meter()
accumulate = 2 if "no_sync" in HABITS else 1
options = {"skip": collsafe.NonFiniteError, "stop_on": signal.SIGUSR1} if "checks" in HABITS else {}

with contextlib.ExitStack() as around:
    if "agree_raise" in HABITS:
        around.enter_context(collsafe.agree_raise())
    if "rescue" in HABITS:
        around.enter_context(collsafe.rescue(lambda *_: note("rescued", True)))
    loop = collsafe.steps(loader, forward, optimizer, average, meter, epochs=2, **options)
    if "tqdm" in HABITS:
        from tqdm import tqdm

        loop = tqdm(loop, mininterval=100)
    for count, step in enumerate(loop):
        index = step.index
        if "continue" in HABITS and index == 4:
            continue
        is_update = (index + 1) % accumulate == 0
        with caught(), step as (x, y):
            if "zero_first" in HABITS:
                optimizer.zero_grad(set_to_none=False)
            with contextlib.nullcontext() if is_update else model.no_sync():
                with torch.autocast("cpu", enabled="autocast" in HABITS):
                    logits = forward(x)
                    loss = nn.functional.cross_entropy(logits, y)
                    wide = logits.repeat(1, 30_000)
                at("forward")
                if "catch" in HABITS and (index, RANK) == (9, 0):
                    raise ValueError("a bad batch")
                if "checks" in HABITS:
                    collsafe.check_finite(loss * (numpy.nan if (index, RANK) == (2, 0) else 1))
                    collsafe.check_spike(loss=loss)
                loss.backward()
            if not is_update:
                continue
            if "clip" in HABITS:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if "norm_by_hand" in HABITS:
                norm = sum(weight.grad.norm() for weight in net.head.parameters())
            if "numbers" in HABITS:
                total = loss.detach().clone()
                dist.all_reduce(total)
                mean_loss = total.item() / dist.get_world_size()
                parts = {"loss": loss.detach() * 2}
            if "async" in HABITS:
                early = loss.detach().clone()
                work = dist.all_reduce(early, async_op=True)
            if "own_counter" in HABITS:
                optimizer.param_groups[0]["lr"] = 0.01 / (count + 1)
            optimizer.step()
            at("updated")
            if "async" in HABITS:
                work.wait()
                late = early * RANK
                dist.all_reduce(late, async_op=True).wait()
                meter.values += [early.item(), late.item()]
            if "clip" in HABITS or "norm_by_hand" in HABITS:
                meter.values.append(norm.item())
            if "numbers" in HABITS:
                meter.values += [mean_loss, parts["loss"].item(), logits.max().item()]
            if "late_output" in HABITS:
                meter.values.append(wide.max().item())
            if "late_gradients" in HABITS:
                meter.values.append(net.head.bias.grad.norm().item())
            if "second_pass" in HABITS:
                forward(x).sum().backward()
            scheduler.step(mean_loss) if "plateau" in HABITS else scheduler.step()
            if "zero_first" not in HABITS:
                optimizer.zero_grad()
            if average is not None:
                average.update_parameters(net)
        if step.error:
            continue
        if "evaluate" in HABITS and index % 4 == 3:
            evaluate()
        if "break" in HABITS and index == 9:
            break
        if "census" in HABITS and RANK == 0:
            counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
            (FOLDER / f"census {index}").write_text(json.dumps(counts))

index = -1
late_group = dist.new_group()
ranks_sum = torch.tensor(RANK)
dist.all_reduce(ranks_sum, group=late_group)
dist.monitored_barrier()
result = {
    "size": dist.get_world_size(),
    "weights": digest(list(net.parameters())),
    "buffers": digest(list(net.buffers())),
    "optimizer": digest(optimizer.state_dict()),
    "scheduler": digest(scheduler.state_dict()),
    "average": digest(average and average.state_dict()),
    "meter": meter.values,
    "random": digest(torch.rand(4)),
    "sum": ranks_sum.item(),
}
(FOLDER / f"result {RANK}").write_text(json.dumps(result))
dist.barrier()
dist.destroy_process_group()
