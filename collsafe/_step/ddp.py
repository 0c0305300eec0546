"""``DistributedDataParallel``: put its reducer back between steps, with the buckets that it would have had."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._protocol.messages import Fact
from .._torch import tap
from .part import BACKWARD

_OLD_BUCKETS, _NEW_BUCKETS = "first buckets", "rebuilt buckets"


def facts(ddp: Any, key: str) -> Iterator[Fact]:
    yield Fact(_OLD_BUCKETS if not ddp._has_rebuilt_buckets else _NEW_BUCKETS, key)


def obstacle(ddp: Any, facts: Collection[Fact]) -> str:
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


def discard(ddp: Any, key: str, facts: Collection[Fact]) -> None:
    reducer, is_old, is_new = ddp.reducer, Fact(_OLD_BUCKETS, key) in facts, Fact(_NEW_BUCKETS, key) in facts
    # A backward pass before any rebuild means that none was due yet.
    if not ddp.find_unused_parameters and is_old and (is_new or BACKWARD not in facts):
        _settle_buckets(ddp)
    reducer._reset_state()
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = True  # It decides a broadcast, and only some ranks got far enough to set it.
    if ddp.find_unused_parameters and BACKWARD not in facts:
        # The reset also forgot which parameters the window's earlier micro-batches used.
        for index, parameter in enumerate(_parameters(ddp)):
            if parameter.grad is not None:
                reducer._autograd_hook(index)


def _parameters(ddp: Any) -> list[torch.Tensor]:
    """In the reducer's order."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    return list(build()[0])


def _settle_buckets(ddp: Any) -> None:
    """DDP lays its buckets out anew in the forward pass after its first backward, as the root broadcasts. The layout
    decides the order of the sums. A failure can leave some ranks with the new one, and a reset would forget a new one
    that is due. So all ranks take the root's now: the one that is due there, or else the one that it has."""
    reducer, is_root = ddp.reducer, ddp.process_group.rank() == 0
    if is_root and not ddp._has_rebuilt_buckets and reducer._rebuild_buckets():
        return
    reducer._reset_state()
    reducer._push_all_rebuilt_params()  # Only so that it takes part.
    tap.next_inputs[:] = _layout_messages(ddp) if is_root else []
    try:
        reducer._rebuild_buckets()
    finally:
        tap.next_inputs.clear()


def _layout_messages(ddp: Any) -> list[list[int]]:
    """The present layout as the reducer's two broadcasts spell it. None, if the rebuild itself failed half-way."""
    index_of = {id(parameter): index for index, parameter in enumerate(_parameters(ddp))}
    buckets = [[index_of[id(p)] for p in bucket.parameters()] for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    indices = [index for bucket in buckets for index in bucket]
    return [[*indices, len(buckets)], list(map(len, buckets))] if len(indices) == len(index_of) else []
