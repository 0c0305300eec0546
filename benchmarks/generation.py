"""milliseconds for a small transformer to generate 8 tokens on 2 ranks, with and without collsafe.

Its collectives are many and small, so the host is the limit.
"""

import contextlib
import functools
import os
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn import functional

import collsafe

from . import turns
from .figures import compare

STACKS = ("ZeRO 3", "FSDP2", "tensor parallelism")
VOCABULARY, WIDTH, HEAD_WIDTH, LAYERS = 1024, 256, 32, 4
ROWS, TOKENS, TURNS = 4, 8, 22


class Layer(nn.Module):
    """A decoder's layer, which takes one token and adds its keys and values to a cache."""

    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.before_up = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden: torch.Tensor, cache: list[torch.Tensor]) -> torch.Tensor:
        normed = self.before_attention(hidden)
        heads = (ROWS, -1, 1, HEAD_WIDTH)
        cache.append(torch.stack((self.key(normed).view(heads), self.value(normed).view(heads))))
        keys, values = torch.cat(cache, dim=3)
        query = self.query(normed).view(heads)
        attended = functional.scaled_dot_product_attention(query, keys, values)
        hidden = hidden + self.out(attended.reshape(ROWS, -1))
        return hidden + self.down(functional.gelu(self.up(self.before_up(hidden))))


class Decoder(nn.Module):
    """Returns each row's most likely next token."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, caches: tuple[list[torch.Tensor], ...]) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = layer(hidden, cache)
        return self.head(hidden).argmax(dim=-1)


def distribute(model: Decoder, stack: str) -> nn.Module:
    if stack == "FSDP2":
        for module in (*model.layers, model):
            fsdp.fully_shard(module)
        return model
    if stack == "tensor parallelism":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        plan = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
        for layer in model.layers:
            parallel.parallelize_module(layer, mesh, plan)
        return model

    import deepspeed

    warnings.simplefilter("ignore", FutureWarning)  # Of the names of its collectives, at each one.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # By default DeepSpeed would gather so small a model all at once, and keep much of it.
    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": WIDTH,
        "stage3_prefetch_bucket_size": 4 * WIDTH * WIDTH,
        "stage3_max_reuse_distance": 0,
    }
    config = {"train_micro_batch_size_per_gpu": ROWS, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def generate(stack: str, guarded: bool, turn: turns.Turn, turn_count: int = TURNS) -> None:
    """Each turn generates in a block of its own, as a step of online RL does."""
    torch.manual_seed(0)
    model = distribute(Decoder(), stack)
    model.eval()
    block = functools.partial(collsafe.agreed, model) if guarded else contextlib.nullcontext
    for _ in range(turn_count):
        tokens = torch.arange(ROWS)
        caches = tuple([] for _ in range(LAYERS))
        with turn, block(), torch.no_grad():
            for _ in range(TOKENS):
                tokens = model(tokens, caches)


def main() -> None:
    for stack in os.environ.get("STACKS", ",".join(STACKS)).split(","):
        plain, guarded = turns.measure(functools.partial(generate, stack), TURNS)
        compare(stack, guarded, {"unguarded": plain})
