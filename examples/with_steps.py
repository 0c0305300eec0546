"""A DDP loop over steps. All ranks retry a batch that does not fit, and raise any other error.

collsafe drill -n 2 examples/with_steps.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import collsafe

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
inputs = torch.randn(128, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 1))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in collsafe.steps(loader, model, optimizer, retry=torch.OutOfMemoryError):
    with step as (x, y):
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

print(f"rank {dist.get_rank()}: last loss {loss.item():.3f}")
dist.destroy_process_group()
