"""``guard`` for Lightning's ``Trainer``, under either of its package names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ._options import Options, require, wrap


def guard(trainer: Any, options: Options) -> None:
    if not hasattr(trainer, "_collsafe"):
        version = getattr(sys.modules[type(trainer.fit_loop).__module__.partition(".")[0]], "__version__", "")
        require(trainer, ["_run_stage"], "lightning", version, "2")
        require(
            trainer.fit_loop.epoch_loop, ["automatic_optimization", "manual_optimization"], "lightning", version, "2"
        )
        # An object and not a closure, since ddp_spawn pickles the trainer.
        trainer._collsafe = trainer._run_stage = _Guard(trainer)
    trainer._collsafe.options = options


class _Guard:
    """Stands for the trainer's ``_run_stage``. The whole stage is one block, so that its error reaches
    ``on_exception`` on every rank. Each batch is a block inside it, and can be skipped."""

    options: Options

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._skipped = self._rest_of_window = False

    def _target(self) -> list[object]:
        strategy = self._trainer.strategy
        return [strategy.model, *(each for each in strategy.optimizers if _is_plain_optimizer(each))]

    def __call__(self) -> Any:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        wrapped = [
            (loop.automatic_optimization, "run"),
            (loop.manual_optimization, "run"),
            (loop, "update_lr_schedulers"),
        ]
        for (owner, name), around in zip(wrapped, (self._batch, self._batch, self._schedule), strict=True):
            wrap(owner, name, around)
        self._skipped = self._rest_of_window = False
        try:
            with self.options.run(self._target(), str(trainer.state.fn.value)):
                return type(trainer)._run_stage(trainer)
        finally:
            for owner, name in wrapped:
                delattr(owner, name)

    def _batch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._skipped = False
        if not self._rest_of_window:
            with self.options.step(self._target()) as step:
                output = plain(*args, **kwargs)
            if not step.skipped:  # Outside the block: a rank that got to its end would return from a skipped one too.
                return output
            loop = trainer.fit_loop.epoch_loop
            # Only the ranks that got as far as the optimizer have counted a step as ready.
            for progress in (
                loop.automatic_optimization.optim_progress.optimizer.step,
                loop.manual_optimization.optim_step_progress,
            ):
                for tracker in (progress.total, progress.current):
                    tracker.ready = tracker.completed
        self._skipped, self._rest_of_window = True, trainer.fit_loop._should_accumulate()
        return {}

    def _schedule(self, plain: Callable[..., Any], interval: str, *args: Any, **kwargs: Any) -> None:
        if not (self._skipped and interval == "step"):
            plain(interval, *args, **kwargs)


def _is_plain_optimizer(optimizer: object) -> bool:
    """ZeRO's are none, and are reached through the engine."""
    return isinstance(optimizer, sys.modules["torch"].optim.Optimizer)
