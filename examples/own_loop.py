"""A DDP loop that gets past bad batches, saves its work when a rank dies, and resumes from there.

COLLSAFE_INJECT=kill@backward:rank=0,step=5 torchrun --nproc-per-node 2 examples/own_loop.py
torchrun --nproc-per-node 2 examples/own_loop.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import collsafe

RECOVERIES = {"retry": torch.OutOfMemoryError, "skip": collsafe.NonFiniteError}

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
inputs = torch.randn(256, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 1))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
next_batch = 0

numbers = [int(path.name.split("-")[1]) for path in Path("checkpoints").glob("rescued-*")]
if numbers:
    saved = torch.load(f"checkpoints/rescued-{max(numbers)}/state.pt")
    model.module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    next_batch = saved["next_batch"]
    if rank == 0:
        print(f"resuming at batch {next_batch}")


def save(info):
    state = {
        "model": model.module.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "next_batch": next_batch,
    }
    torch.save(state, info.folder / "state.pt")


with collsafe.rescue(save, to="checkpoints"):
    for step in collsafe.steps(loader, model, optimizer, scheduler, **RECOVERIES):
        if step.index < next_batch:
            continue
        with step as (x, y):
            loss = nn.functional.mse_loss(model(x), y)
            collsafe.check_finite(loss=loss)
            loss.backward()
            optimizer.step()
            scheduler.step()
            next_batch = step.index + 1
            optimizer.zero_grad()

if rank == 0:
    print(f"finished {len(loader)} batches")
dist.destroy_process_group()
