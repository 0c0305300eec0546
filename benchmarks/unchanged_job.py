"""A DDP script that knows nothing of collsafe. It takes a step for each line that it reads."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(8)))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=2)
    optimizer = torch.optim.AdamW(model.parameters())
    print("ready", flush=True)

    for _ in sys.stdin:
        batch = torch.randn(768, 512)
        began = time.perf_counter()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(1000 * (time.perf_counter() - began), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
