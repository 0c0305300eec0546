"""``guard`` for a ``DeepSpeedEngine``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import deepspeed
import torch

from .._targets.deepspeed import is_pipeline
from ._options import Options, require, wrap


def guard(engine: Any, options: Options) -> None:
    if not hasattr(engine, "_collsafe"):
        require(engine, ["_take_model_step", "micro_steps"], "deepspeed", deepspeed.__version__, "0.20")
        engine._collsafe = _Guard(engine)
    engine._collsafe.options = options


class _Guard:
    """``forward``, ``backward`` and ``step`` are a block each. After a skip, the rest of the step does nothing."""

    options: Options

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._skipping = False
        if is_pipeline(engine):
            wrap(engine, "train_batch", self._batch)
            wrap(engine, "eval_batch", self._batch)
        else:
            wrap(engine, "forward", self._forward)
            wrap(engine, "backward", self._backward)
            wrap(engine, "step", self._step)

    def _batch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.options.run(self._engine, plain.__name__):
            return plain(*args, **kwargs)

    def _forward(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if not (engine.module.training and torch.is_grad_enabled()):
            if engine.zero_optimization_stage() < 3:
                return plain(*args, **kwargs)  # It holds no collective, and so one rank may well evaluate alone.
            with self.options.run(engine, "evaluation"):
                return plain(*args, **kwargs)
        with self.options.step(engine, f"{self.options.name} (forward)") as step:
            output = plain(*args, **kwargs)
        self._skipping = step.skipped
        return self._no_loss() if step.skipped else output

    def _no_loss(self) -> torch.Tensor:
        loss, inner = (torch.full((), math.nan, device=self._engine.device, requires_grad=True) for _ in range(2))
        loss.loss = inner  # type: ignore[attr-defined]
        return loss

    def _backward(self, plain: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._skipping:
            with self.options.step(self._engine, f"{self.options.name} (backward)") as step:
                output = plain(loss, *args, **kwargs)
            if not step.skipped:
                return output
            self._skipping = True
        return loss.detach()

    def _step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        skipping, self._skipping = self._skipping, False
        if not skipping:
            with self.options.step(self._engine, f"{self.options.name} (update)"):
                plain(*args, **kwargs)
