"""Where a DeepSpeed engine holds the reduced gradients as its update is about to begin."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from collsafe._frameworks import zero

__protected__ = True


class EngineGradients(NamedTuple):
    """One rank's part of the gradient."""

    tensors: list[torch.Tensor]
    """Together they have the norm of that part."""
    holders: int
    """How many ranks have the same part."""
    scale: float
    """DeepSpeed's own loss scale, which they still have."""
    scaler: Any
    """The ``GradScaler`` whose scale they still have, or None."""
    may_overflow: bool
    """Whether DeepSpeed expects non-finite values, and then drops the update by itself."""


def of_engine(engine: Any) -> EngineGradients:
    optimizer = engine.optimizer
    holders = engine.seq_dp_world_size
    if hasattr(optimizer, "averaged_gradients"):
        tensors = zero.reduced_shards(optimizer)
        holders = 1
    elif hasattr(optimizer, "fp32_groups_gradients_flat"):
        tensors = list(optimizer.fp32_groups_gradients_flat)
    else:
        tensors = [weight.grad for weight in engine.module.parameters() if weight.grad is not None]

    scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
    scaler = scaler or getattr(optimizer, "torch_autocast_gradscaler", None)
    return EngineGradients(
        tensors,
        holders,
        scale=float(getattr(optimizer, "loss_scale", 1.0)),
        scaler=scaler,
        may_overflow=bool(
            engine.fp16_enabled() or getattr(optimizer, "check_grad_overflow", False)
        ),
    )
