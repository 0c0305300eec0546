"""Training stacks behind one interface, and a loop that fails at a chosen collective."""

import contextlib
import functools
import itertools
import logging
import os
import random
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe

from ..tracing import at_collectives
from .support import batch, ddp, device, fsdp, make_model

FULL = bool(os.environ.get("COLLSAFE_TEST_FULL_SWEEP"))
BATCHES = range(7)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def flatten(*nests):
    leaves = torch.utils._pytree.tree_leaves(nests)
    return [getattr(leaf, "_local_tensor", leaf).flatten().tolist() for leaf in leaves if torch.is_tensor(leaf)]


class Plain:
    """A module and an optimizer, with the accumulation written by hand."""

    def __init__(self, model, window=1):
        self.model, self.window, self.count = model, window, 0
        self.optimizer, self.target = adamw(model), model

    @property
    def syncs(self):
        return (self.count + 1) % self.window == 0

    @contextlib.contextmanager
    def micro_batch(self):
        if hasattr(self.model, "set_requires_gradient_sync"):
            self.model.set_requires_gradient_sync(self.syncs)
        with self.model.no_sync() if hasattr(self.model, "no_sync") and not self.syncs else contextlib.nullcontext():
            yield

    def forward(self, number):
        return self.model(batch(number)).square().mean()

    def backward(self, loss):
        loss.backward()

    def update(self):
        if self.syncs:
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.count += 1

    def whole_step(self, number):
        with self.micro_batch():
            self.backward(self.forward(number))
            self.update()

    def skipped(self, step):
        self.count -= self.count % self.window * step.gradients_dropped

    def state(self):
        # The micro-batches of a dropped window that had passed keep their effect on buffers.
        buffers = list(self.model.buffers()) if self.window == 1 else []
        return flatten(list(self.model.parameters()), buffers, self.optimizer.state_dict()["state"])


class Closure(Plain):
    def whole_step(self, number):
        self.optimizer.step(lambda: self.backward(self.forward(number)))
        self.optimizer.zero_grad()


class Scaled(Plain):
    def __init__(self, model):
        super().__init__(model)
        self.scaler = torch.amp.GradScaler(device(), growth_interval=2)

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def update(self):
        self.scaler.unscale_(self.optimizer)
        dist.all_reduce(torch.ones(1, device=device()))  # A place to fail between unscaling and the step.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def state(self):
        return [*super().state(), self.scaler.state_dict()]


class Branching(nn.Module):
    """Its second layer is used in some batches, and on some ranks."""

    def __init__(self):
        super().__init__()
        self.body, self.extra = make_model(), nn.Linear(8, 8).to(device())

    def forward(self, x):
        return self.body(self.extra(x) if x[0, 0] > 0.5 else x)


def unused(window=1):
    torch.manual_seed(0)
    return Plain(ddp(Branching(), find_unused_parameters=True), window)


def hybrid():
    from torch.distributed.device_mesh import init_device_mesh

    if not hasattr(hybrid, "mesh"):
        hybrid.mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))
    return Plain(fsdp(mesh=hybrid.mesh))


class Accelerated(Plain):
    def __init__(self, window):
        from accelerate import Accelerator, DistributedDataParallelKwargs

        handlers = [DistributedDataParallelKwargs(bucket_cap_mb=0.0005)]
        self.target = Accelerator(gradient_accumulation_steps=window, kwargs_handlers=handlers)
        assert self.target.num_processes == dist.get_world_size()
        model, self.window = make_model(), window
        self.model, self.optimizer = self.target.prepare(model, adamw(model))

    def micro_batch(self):
        return self.target.accumulate(self.model)

    def backward(self, loss):
        self.target.backward(loss)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def skipped(self, step):
        pass


def make_engine(stage, window=1, model=None, zero=None, **config):
    deepspeed = pytest.importorskip("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it compiles for over a minute.
    # Small buckets and nothing kept gathered, or this small a model would have hardly any collectives.
    zero = {"stage": stage, "reduce_bucket_size": 200, "stage3_param_persistence_threshold": 0} | (zero or {})
    zero = {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0} | zero
    config |= {"train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": window, "zero_optimization": zero}
    model = model or make_model(buffers=False)
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]
    assert engine.world_size == dist.get_world_size()
    return engine


class Zero(Plain):
    def __init__(self, stage, window=1, **options):
        self.target = self.model = make_engine(stage, window, **options)
        self.window = window

    def micro_batch(self):
        return contextlib.nullcontext()

    def forward(self, number):
        return self.model(batch(number).to(next(self.model.parameters()).dtype)).square().mean()

    def backward(self, loss):
        self.model.backward(loss)

    def update(self):
        self.model.step()

    def skipped(self, step):
        pass

    def state(self):
        engine = self.model
        weights = [getattr(parameter, "ds_tensor", parameter) for parameter in engine.parameters()]
        inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
        return [*flatten(weights, list(inner.state.values())), engine.global_steps, engine.micro_steps]


PREFETCHING = {"stage3_prefetch_bucket_size": 300, "stage3_param_persistence_threshold": 20}
STACKS = {
    "ddp": lambda: Plain(ddp()),
    "ddp_bucket_views": lambda: Plain(ddp(gradient_as_bucket_view=True)),
    "ddp_no_sync": lambda: Plain(ddp(), 2),
    "ddp_unused": unused,
    "ddp_unused_no_sync": lambda: unused(2),
    "ddp_closure": lambda: Closure(ddp()),
    "ddp_scaler": lambda: Scaled(ddp()),
    "fsdp": lambda: Plain(fsdp()),
    "fsdp_no_sync": lambda: Plain(fsdp(), 2),
    "fsdp_2d": hybrid,
    "accelerate": lambda: Accelerated(1),
    "accelerate_accumulate": lambda: Accelerated(2),
    **{f"zero{stage}": lambda stage=stage: Zero(stage) for stage in range(4)},
    **{f"zero{stage}_accumulate": lambda stage=stage: Zero(stage, 2) for stage in range(4)},
    "zero2_bf16": lambda: Zero(2, bf16={"enabled": True}, zero={"overlap_comm": True}),
    "zero3_prefetch": lambda: Zero(3, zero=PREFETCHING, wall_clock_breakdown=True),
}


class Injected(Exception):
    pass


@dataclass(frozen=True)
class Case:
    rank: int
    batch: int
    boundary: int
    """0 is the block's start. 2k+1 is just before its collective k, and 2k+2 just after."""


def _in_update():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_take_model_step":
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def boundaries(visit):
    """Calls ``visit`` with the number of each boundary, up to the update."""
    numbers = itertools.count()

    def at_boundary(collective):
        if not _in_update():
            visit(next(numbers))

    with at_collectives(at_boundary, at_boundary):
        visit(next(numbers))
        yield


def train(make, scope, batches, case=None):
    """Returns the final state, the batches that went into it, and the number of boundaries in each."""
    stack, used, counts, pending = make(), [], {}, 0
    for number in batches:

        def visit(boundary, number=number):
            counts[number] = boundary + 1
            if case == Case(dist.get_rank(), number, boundary):
                raise Injected

        block = collsafe.agreed(stack.target, skip=Injected)
        if scope == "step":
            with block as step, boundaries(visit):
                stack.whole_step(number)
        else:
            with stack.micro_batch():
                with block as step, boundaries(visit):
                    loss = stack.forward(number)
                if not step.skipped:
                    stack.backward(loss)
                    stack.update()
        assert step.skipped == (case is not None and case.batch == number), (case, step)
        if step.skipped:
            assert step.error.ranks == [case.rank]
            assert scope == "step" or not step.gradients_dropped
            stack.skipped(step)
            if step.gradients_dropped:
                del used[len(used) - pending :]
                pending = 0
        else:
            used.append(number)
            pending = (pending + 1) % stack.window
    return stack.state(), used, counts


def train_unguarded(make, batches):
    stack = make()
    for number in batches:
        stack.whole_step(number)
    return stack.state()


def sweep(name, scope, size):
    assert dist.get_world_size() == size
    if "zero" in name:
        pytest.importorskip("deepspeed")
    logging.disable(logging.WARNING)
    make = STACKS[name]
    reference = functools.cache(lambda used: train_unguarded(make, used))
    state, used, counts = train(make, scope, BATCHES)
    assert state == reference(tuple(used)), "a healthy run differs"
    failing = range(5) if make().window > 1 else (0, 1, 3)
    cases = [Case(rank, number, at) for rank in (0, size - 1) for number in failing for at in range(counts[number])]
    if not FULL:
        # DDP rebuilds its buckets at the start of step 1, which is where it is hardest to put back.
        rebuilding = [case for case in cases if name == "ddp" and case.batch == 1 and case.boundary < 6]
        cases = rebuilding + random.Random(name).sample(cases, min(len(cases), 3 if "zero" in name else 5))
    for case in cases:
        state, used, _ = train(make, scope, BATCHES, case)
        assert state == reference(tuple(used)), case
        assert state != reference(tuple(BATCHES)), "the batch made no difference, so this shows nothing"
