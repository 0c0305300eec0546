"""Training stacks behind one interface."""

import collections
import contextlib
import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh

from collsafe.cli.selftest.training import own_part

from .support import batch, ddp, device, fsdp, make_model

SHARDED = (torch_fsdp.FSDPModule, torch_fsdp.FullyShardedDataParallel)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def flatten(*nests):
    leaves = torch.utils._pytree.tree_leaves(nests)
    return [
        getattr(leaf, "_local_tensor", leaf).flatten().tolist()
        for leaf in leaves
        if torch.is_tensor(leaf)
    ]


def destroy_engines(model):
    """DeepSpeed keeps an engine alive until it is destroyed, which slows later steps."""
    for module in model.modules():
        if hasattr(module, "micro_steps"):
            module.destroy()


class Plain:
    """A module and an optimizer, with the accumulation written by hand."""

    also_skips = ()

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
        with (
            self.model.no_sync()
            if hasattr(self.model, "no_sync") and not self.syncs
            else contextlib.nullcontext()
        ):
            yield

    def load(self, number):
        pass

    def begin_window(self, number):
        """Before each try at it."""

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

    def close(self):
        destroy_engines(self.model)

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
        dist.all_reduce(
            torch.ones(1, device=device())
        )  # A place to fail between unscaling and the step.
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


def static(window=1):
    model = make_model()
    model.never_used = nn.Parameter(torch.ones(2, device=device()))
    return Plain(ddp(model, static_graph=True), window)


def power_sgd():
    # One bucket: with several, the order of the hook's collectives on Gloo is left to chance.
    model = nn.parallel.DistributedDataParallel(make_model())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    stack = Plain(model)
    stack.also_skips = (RuntimeError,)  # What torch makes of any error in a future's callback.
    return stack


@functools.cache
def square_mesh():
    return init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))


@functools.cache
def allow_offloading():
    """A host with no accelerator cannot pin memory, and its streams have nothing to wait for."""
    if device() == "cpu":
        torch.Tensor.pin_memory = lambda self, **_: self
        torch.cpu.Stream.synchronize = lambda self: None
    elif (
        device() != "cuda"
    ):  # FSDP1 moves a parameter by assigning to its data, which torch allows only for its own.
        allow_offloading.library = torch.library.Library("aten", "IMPL")
        allow_offloading.library.impl(
            "_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1"
        )


def fsdp_offloaded():
    allow_offloading()
    return Plain(fsdp(offload_policy=torch_fsdp.CPUOffloadPolicy()))


def fsdp1(
    strategy="FULL_SHARD", window=1, checkpointed=False, offload=False, bf16=False, **options
):
    model = make_model(buffers=bf16)
    model[0].bias.requires_grad_(not options.get("use_orig_params"))
    allow_offloading()
    model = torch_fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=torch_fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=lambda module, recurse, **_: (
            recurse or getattr(module, "out_features", 0) == 16
        ),
        device_id=torch.device(device(), 0) if device() != "cpu" else torch.device("cpu"),
        cpu_offload=torch_fsdp.CPUOffload(offload),
        mixed_precision=torch_fsdp.MixedPrecision(*[torch.bfloat16] * 3) if bf16 else None,
        device_mesh=square_mesh() if "HYBRID" in strategy else None,
        **options,
    )
    if checkpointed:
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))
    return Plain(model, window)


class Pipelined(Plain):
    def __init__(self, schedule):
        from torch.distributed import pipelining

        torch.manual_seed(dist.get_rank())
        super().__init__(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
        stage = pipelining.PipelineStage(
            self.model, dist.get_rank(), dist.get_world_size(), torch.device("cpu")
        )
        self.schedule = getattr(pipelining, schedule)(stage, 3, loss_fn=nn.functional.mse_loss)

    def whole_step(self, number):
        self.schedule.step(*[batch(number)] * (dist.get_rank() == 0), target=batch(number))
        self.update()


@functools.cache
def fsdp1_on_the_host():
    # To "offload" a state that is on the host already, it would keep views of memory that it then
    # frees.
    torch_fsdp.FullStateDictConfig.offload_to_cpu = property(lambda _: False, lambda *_: None)
    plain = torch_fsdp.FullyShardedDataParallel.__init__
    torch_fsdp.FullyShardedDataParallel.__init__ = lambda *args, **given: plain(
        *args, **given | {"device_id": "cpu"}
    )


@functools.cache
def prepare_accelerate_for(kind):
    """Accelerate takes FSDP and DeepSpeed for things of GPUs. Call it before its state is made."""
    import accelerate

    os.environ.pop("ACCELERATE_USE_CPU", None)
    accelerate.PartialState._prepare_backend = lambda *_, **__: (
        "gloo",
        accelerate.DistributedType.MULTI_CPU,
    )
    if kind == "deepspeed":
        return start_deepspeed()
    fsdp1_on_the_host()
    state, plain = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **options):
        plain(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            self._mixed_precision == "no" or fsdp_plugin.set_mixed_precision(self._mixed_precision)
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type
            fsdp_plugin.sync_module_states = False

    state.__init__ = with_fsdp


class Accelerated(Plain):
    def __init__(self, window, fsdp_version=None, stage=None):
        import accelerate

        options = {
            "kwargs_handlers": [accelerate.DistributedDataParallelKwargs(bucket_cap_mb=0.0005)]
        }
        if fsdp_version or stage:
            prepare_accelerate_for("deepspeed" if stage else "fsdp")
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        if fsdp_version:
            wrap = {
                "auto_wrap_policy": "size_based_wrap",
                "min_num_params": 100,
                "use_orig_params": True,
            }
            options = {
                "fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(
                    fsdp_version=fsdp_version, **wrap
                )
            }
        if stage:
            options = {
                "deepspeed_plugin": accelerate.DeepSpeedPlugin(
                    hf_ds_config=zero_config(stage, window)
                )
            }
        self.target = accelerate.Accelerator(gradient_accumulation_steps=window, **options)
        assert self.target.num_processes == dist.get_world_size()
        assert self.target.distributed_type.name == (
            "FSDP" if fsdp_version else "DEEPSPEED" if stage else "MULTI_CPU"
        )
        model, self.window = make_model(buffers=not (fsdp_version or stage)), window
        self.model, self.optimizer = self.target.prepare(model, adamw(model))
        assert isinstance(self.model, SHARDED) == bool(fsdp_version)

    def state(self):
        return (
            state_of_engine(self.model) if hasattr(self.model, "micro_steps") else super().state()
        )

    def micro_batch(self):
        return self.target.accumulate(self.model)

    def backward(self, loss):
        self.target.backward(loss)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def skipped(self, step):
        pass


def start_deepspeed():
    deepspeed = pytest.importorskip("deepspeed")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # Or it compiles for over a minute.
    )
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def zero_config(stage, window=1, zero=None, **config):
    # Small buckets and nothing kept gathered, or this small a model would have hardly any
    # collectives.
    zero = {"stage": stage, "reduce_bucket_size": 200, "stage3_param_persistence_threshold": 0} | (
        zero or {}
    )
    zero = {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0} | zero
    sizes = {"train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": window}
    return sizes | {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False} | config


def state_of_engine(engine):
    weights = list(map(own_part, engine.parameters()))
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return [*flatten(weights, list(inner.state.values())), engine.global_steps, engine.micro_steps]


def make_engine(stage, window=1, model=None, **options):
    deepspeed, config = start_deepspeed(), zero_config(stage, window, **options)
    model = model or make_model(buffers=False)
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]
    assert engine.world_size == dist.get_world_size()
    return engine


class Zero(Plain):
    def __init__(self, stage, window=1, **options):
        if not stage and "bf16" in options and start_deepspeed().__version__ == "0.18.4":
            pytest.skip("this DeepSpeed never clears the gradients there, and collsafe refuses")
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
        return state_of_engine(self.model)


class ZeroPipeline(Zero):
    def __init__(self, stage, **options):
        deepspeed, self.window, self.queue = start_deepspeed(), 1, collections.deque()
        if not stage and deepspeed.__version__ == "0.18.4":
            pytest.skip("this DeepSpeed cannot run a pipeline outside ZeRO")
        torch.manual_seed(0)
        layers = [nn.Linear(8, 8) for _ in range(4)]
        model = deepspeed.PipelineModule(
            layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform"
        )
        config = zero_config(stage, 3, **options)
        self.target = self.model = deepspeed.initialize(
            model=model, optimizer=adamw(model), config=config
        )[0]
        self.model.set_dataiterator(iter(self.queue.popleft, None))

    def load(self, number):
        rows = (
            batch(3 * number + index).to(next(self.model.parameters()).dtype) for index in range(3)
        )
        self.queue += ((each, each) for each in rows)

    def begin_window(self, number):
        self.queue.clear()
        self.load(number)
        self.model.set_dataiterator(iter(self.queue.popleft, None))

    def whole_step(self, number):
        self.model.train_batch()

    def skipped(self, step):
        dist.all_gather_object(left := [None] * dist.get_world_size(), len(self.queue))
        assert set(left) in ({0}, {3}), "all stages have passed the batch, unless none had begun it"
        self.queue.clear()


def lightning_strategy(package, kind):
    """``package`` is Lightning's ``pytorch`` or ``fabric``.

    Both take FSDP and DeepSpeed for things of GPUs.
    """
    cpu = package.accelerators.CPUAccelerator
    options = {"parallel_devices": [torch.device("cpu")] * dist.get_world_size()}
    if kind == "fsdp":
        fsdp1_on_the_host()
        return type("OnTheHost", (package.strategies.FSDPStrategy,), {})(
            auto_wrap_policy={nn.Linear}, **options
        )
    start_deepspeed()
    options["parallel_devices"] = [
        torch.device("cpu", index) for index in range(dist.get_world_size())
    ]
    module = sys.modules[package.strategies.DeepSpeedStrategy.__module__]
    module.CUDAAccelerator = cpu
    config = zero_config(int(kind[-1]))
    del config["gradient_accumulation_steps"]
    return package.strategies.DeepSpeedStrategy(config=config, **options)


class Fabricated(Plain):
    def __init__(self, kind):
        fabric = pytest.importorskip("lightning.fabric")
        self.fabric = fabric.Fabric(
            strategy=lightning_strategy(fabric, kind), devices=dist.get_world_size()
        )
        self.fabric.launch()
        assert self.fabric.world_size == dist.get_world_size()
        model, self.window, self.count = make_model(buffers=False), 1, 0
        self.model, self.optimizer = self.fabric.setup(model, adamw(model))
        self.target, self.inner = self.model, self.model._forward_module

    def micro_batch(self):
        return contextlib.nullcontext()

    def backward(self, loss):
        self.fabric.backward(loss)

    def state(self):
        return (
            state_of_engine(self.inner) if hasattr(self.inner, "micro_steps") else super().state()
        )


def offloaded(stage, window, *what, **options):
    return Zero(
        stage, window, zero={f"offload_{each}": {"device": "cpu"} for each in what}, **options
    )


def prefetching_zero():
    if start_deepspeed().__version__.startswith(("0.18.", "0.19.")):
        pytest.skip("on Gloo, this DeepSpeed does not wait for all of its persistent parameters")
    sizes = {"stage3_prefetch_bucket_size": 300, "stage3_param_persistence_threshold": 20}
    return Zero(3, zero=sizes, wall_clock_breakdown=True)


BF16 = {"bf16": {"enabled": True}}
STACKS = {
    "ddp": lambda: Plain(ddp()),
    "ddp_bucket_views": lambda: Plain(ddp(gradient_as_bucket_view=True)),
    "ddp_no_sync": lambda: Plain(ddp(), 2),
    "ddp_unused": unused,
    "ddp_unused_no_sync": lambda: unused(2),
    "ddp_static": static,
    "ddp_power_sgd": power_sgd,
    "ddp_closure": lambda: Closure(ddp()),
    "ddp_scaler": lambda: Scaled(ddp()),
    "fsdp": lambda: Plain(fsdp()),
    "fsdp_no_sync": lambda: Plain(fsdp(), 2),
    "fsdp_2d": lambda: Plain(fsdp(mesh=square_mesh())),
    "fsdp_offload": fsdp_offloaded,
    "fsdp1": fsdp1,
    "fsdp1_orig": lambda: fsdp1(use_orig_params=True, forward_prefetch=True),
    "fsdp1_no_sync": lambda: fsdp1(window=2),
    "fsdp1_orig_no_sync": lambda: fsdp1(window=2, use_orig_params=True),
    "fsdp1_gradients": lambda: fsdp1("SHARD_GRAD_OP"),
    "fsdp1_gradients_orig_no_sync": lambda: fsdp1("SHARD_GRAD_OP", 2, use_orig_params=True),
    "fsdp1_2d": lambda: fsdp1("HYBRID_SHARD"),
    "fsdp1_bf16": lambda: fsdp1(bf16=True),
    "fsdp1_checkpointed": lambda: fsdp1(checkpointed=True, use_orig_params=True),
    "fsdp1_offload": lambda: fsdp1(offload=True),
    "fsdp1_offload_orig_bf16": lambda: fsdp1(offload=True, use_orig_params=True, bf16=True),
    "gpipe": lambda: Pipelined("ScheduleGPipe"),
    "1f1b": lambda: Pipelined("Schedule1F1B"),
    "accelerate_fsdp1": lambda: Accelerated(2, fsdp_version=1),
    "accelerate_fsdp2": lambda: Accelerated(2, fsdp_version=2),
    "accelerate_zero2": lambda: Accelerated(2, stage=2),
    "accelerate_zero3": lambda: Accelerated(2, stage=3),
    **{f"fabric_{kind}": lambda kind=kind: Fabricated(kind) for kind in ("fsdp", "zero2", "zero3")},
    "accelerate": lambda: Accelerated(1),
    "accelerate_accumulate": lambda: Accelerated(2),
    **{f"zero{stage}": lambda stage=stage: Zero(stage) for stage in range(4)},
    **{f"zero{stage}_accumulate": lambda stage=stage: Zero(stage, 2) for stage in range(4)},
    "zero2_bf16": lambda: Zero(2, bf16={"enabled": True}, zero={"overlap_comm": True}),
    **{
        f"zero{stage}_bf16_accumulate": lambda stage=stage: Zero(stage, 2, **BF16)
        for stage in (0, 1, 3)
    },
    **{
        f"zero{stage}_offload": lambda stage=stage: offloaded(stage, 2, "optimizer")
        for stage in (1, 2)
    },
    "zero2_offload_bf16": lambda: offloaded(2, 1, "optimizer", **BF16),
    "zero3_offload": lambda: offloaded(3, 2, "optimizer", "param"),
    "zero0_pipeline": lambda: ZeroPipeline(0),
    "zero1_pipeline_2d": lambda: ZeroPipeline(1, **BF16),
    "zero3_prefetch": prefetching_zero,
}
