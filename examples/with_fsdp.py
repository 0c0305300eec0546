"""FSDP2. An OOM on any rank skips the batch on all.

COLLSAFE_INJECT=oom@backward:step=3 torchrun --nproc-per-node 2 examples/with_fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import collsafe

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

torch.manual_seed(1 + dist.get_rank())
skipped = 0
for x in torch.randn(16, 16, 8):
    with collsafe.agreed(model, skip=torch.OutOfMemoryError) as step:
        nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    skipped += step.skipped

if dist.get_rank() == 0:
    print(f"finished on {dist.get_world_size()} ranks, {skipped} skipped")
dist.destroy_process_group()
