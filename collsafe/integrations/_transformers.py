"""``guard`` for ``transformers.Trainer`` and its subclasses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ._options import Options, require, wrap

_NEEDED = ("_inner_training_loop", "_save_checkpoint", "training_step", "get_batch_samples", "accelerator")


def guard(trainer: Any, options: Options) -> None:
    if not hasattr(trainer, "_collsafe"):
        require(trainer, _NEEDED, "transformers", transformers.__version__, "5")
        trainer._collsafe = _Guard(trainer)
    trainer._collsafe.options = options


class _Guard:
    """The whole run is one block, which covers the loader, the callbacks and the update. Each micro-batch is a block
    inside it, and can be skipped. Trainer then goes through the rest of that window with nothing to do."""

    options: Options

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._skipping = False
        self._window_loss: torch.Tensor | float = 0.0
        self._skipped: list[int] = []
        """The global steps that were skipped in this run."""
        self._first_step: int | None = None
        self._logged_at = 0
        self._clips: object = None
        wrap(trainer, "_inner_training_loop", self._train)
        wrap(trainer, "get_batch_samples", self._begin_window)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "log", self._log)
        for method, name in (("evaluate", "evaluation"), ("predict", "prediction"), ("_save_checkpoint", "checkpoint")):
            wrap(trainer, method, functools.partial(self._section, name))

    def _section(self, name: str, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.options.section(self._trainer.accelerator, name):
            return plain(*args, **kwargs)

    def _train(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        accelerator = self._trainer.accelerator
        if self._clips is not accelerator:
            self._clips = accelerator
            wrap(accelerator, "clip_grad_norm_", self._clip)
        self._skipped, self._first_step = [], None
        try:
            with self.options.run(accelerator, "training"):
                output = plain(*args, **kwargs)
        finally:
            self._stop_skipping()
        return output._replace(training_loss=output.metrics.get("train_loss", math.nan)) if self._skipped else output

    def _begin_window(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._first_step is None:
            self._first_step = self._logged_at = self._trainer.state.global_step
        self._stop_skipping()
        self._window_loss = 0.0
        return plain(*args, **kwargs)

    def _training_step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        taken_back = torch.zeros((), device=trainer.args.device)
        if not self._skipping:
            with self.options.step(trainer.accelerator) as step:
                loss = plain(*args, **kwargs)
            if not step.skipped:
                self._window_loss = self._window_loss + loss
                return loss
            self._skipping = True
            self._skipped.append(trainer.state.global_step)
            taken_back -= self._window_loss  # So that the window adds nothing to the logged loss.
        # As after an overflow under a loss scaler: neither the optimizer nor the scheduler steps.
        trainer.accelerator.gradient_state._set_sync_gradients(False)
        for optimizer in trainer.accelerator._optimizers:
            optimizer._is_overflow = True
        return taken_back

    def _stop_skipping(self) -> None:
        if self._skipping:
            self._skipping = False
            self._trainer.accelerator.gradient_state._set_sync_gradients(True)
            for optimizer in self._trainer.accelerator._optimizers:
                optimizer._is_overflow = False

    def _clip(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return torch.tensor(math.nan) if self._skipping else plain(*args, **kwargs)

    def _log(self, plain: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        """Trainer divides by all the steps. The mean is to be over those that were taken."""
        now = self._trainer.state.global_step
        for key, since in (("loss", self._logged_at), ("train_loss", self._first_step or 0)):
            skipped = sum(since <= step < now for step in self._skipped)
            if key in logs and skipped == now - since > 0:
                del logs[key]
            elif key in logs and skipped:
                logs[key] *= (now - since) / (now - since - skipped)
        if "learning_rate" in logs:
            self._logged_at = now
            if self._skipping:
                logs.pop("grad_norm", None)
        return plain(logs, *args, **kwargs)
