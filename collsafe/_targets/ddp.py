"""``DistributedDataParallel``: put its reducer back between steps, with the buckets that it would have had."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .step import BACKWARD, values_of


def wrappers_of(module: nn.Module) -> list[Any]:
    """The DDP wrappers around a module, which has no reference to them. Accelerate keeps only the module."""

    def kinds(kind: type) -> set[type]:
        return {kind}.union(*map(kinds, kind.__subclasses__()))

    def search() -> list[Any]:
        wanted = kinds(DistributedDataParallel)
        found = [each for each in gc.get_objects() if type(each) in wanted]
        return [each for each in found if hasattr(each, "reducer") and module in each.modules()]

    if len(found := search()) > 1:
        del found
        gc.collect()  # An earlier wrapper may linger on some ranks and not on others.
        return search()
    return found


def facts(ddp: Any, key: str) -> Iterator[str]:
    yield f"{key}.rebuilt={ddp._has_rebuilt_buckets}"


def obstacle(ddp: Any, facts: Collection[str]) -> str:
    backward = BACKWARD in facts
    stateful = any(not isinstance(state, dist.ProcessGroup | None) for _, state in getattr(ddp, "_comm_hooks", ()))
    features = {
        "a reducer that this version of collsafe does not know": not hasattr(ddp.reducer, "_reset_state"),
        "static_graph": ddp.static_graph,
        "Join": ddp._join_config.enable,
        "mixed_precision": ddp.mixed_precision is not None,
        "the Python reducer": getattr(ddp, "_use_python_reducer", False),
        "delay_all_reduce_named_params": bool(ddp._delay_all_reduce_params),
        "a communication hook that keeps state": backward and stateful,
        "an optimizer in backward": backward and any(hasattr(p, "_in_backward_optimizers") for p in ddp.parameters()),
    }
    return next((f"DDP with {name} cannot be put back exactly" for name, used in features.items() if used), "")


def discard(ddp: Any, key: str, facts: Collection[str]) -> None:
    """DDP lays its buckets out anew once, in the forward pass after its first backward. The layout decides the order
    of the sums, and resetting the reducer forgets the one that it was going to choose. So that is settled first."""
    reducer, rebuilt = ddp.reducer, values_of(facts, f"{key}.rebuilt=")
    if len(rebuilt) > 1:
        if ddp._has_rebuilt_buckets:
            reducer._reset_state()
            reducer._push_all_rebuilt_params()  # So that it takes part again. The root's layout is the one used.
        reducer._rebuild_buckets()
    elif rebuilt == {"False"} and BACKWARD not in facts:
        reducer._rebuild_buckets()
    reducer._reset_state()
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = True  # It decides a broadcast, and only some ranks got far enough to set it.
    if ddp.find_unused_parameters and BACKWARD not in facts:
        # The reset also forgot which parameters the window's earlier micro-batches used.
        build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
        for index, parameter in enumerate(build()[0]):
            if parameter.grad is not None:
                reducer._autograd_hook(index)
