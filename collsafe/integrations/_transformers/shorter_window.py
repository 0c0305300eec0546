"""Make Trainer run a window as if the loader had never given one of its micro-batches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.replay import ReplayableBatch, require_same_loss
from collsafe.integrations._shared.wrapping import wrapped
from collsafe.integrations._transformers.retries import TrainingStep, only_accumulating


class Call(NamedTuple):
    """A call of ``training_step`` that has passed."""

    backward_losses: Sequence[torch.Tensor]
    """What it has passed to ``accelerator.backward``."""
    loss: torch.Tensor
    items_in_window: Any
    window_size: int


def count_items(trainer: Any, batches: Sequence[Any]) -> Any:
    """The count of supervised tokens by which Trainer divides. Every rank must call it."""
    return trainer._get_num_items_in_batch(list(batches), trainer.args.device)


def is_trainers_count(items: Any, trainer: Any, batches: Sequence[Any]) -> bool:
    """Whether ``count_items`` gives ``items``. A subclass may count in a way of its own."""
    recount = count_items(trainer, batches)
    if recount is None:
        return False
    return bool((torch.as_tensor(recount).cpu() == torch.as_tensor(items).cpu()).all())


def replay(
    trainer: Any,
    training_step: TrainingStep,
    health: Health,
    batches: Sequence[ReplayableBatch],
    calls: Sequence[Call],
    items_in_window: Any,
) -> list[Any]:
    """Run the micro-batches again, the last in the present one's place. Returns their losses."""
    losses = []
    for kept, call in zip(batches, calls, strict=True):
        batch = kept.fresh()
        check = _LossCheck(call, items_in_window, trainer.current_gradient_accumulation_steps)
        with contextlib.ExitStack() as stack:
            if trainer.accelerator.sync_gradients and kept is not batches[-1]:
                stack.enter_context(only_accumulating(trainer))
            stack.enter_context(health.forward(trainer.model, batch))
            stack.enter_context(wrapped([(trainer.accelerator, "backward", check.backward)]))
            loss = training_step(batch, items_in_window)
        check.end(loss)
        losses.append(loss)
    return losses


class _LossCheck:
    """Compares a replay's losses with the first ones.

    The window has become shorter, so a loss that is divided by its micro-batches or by its tokens
    has grown by that much.
    """

    def __init__(self, call: Call, items_in_window: Any, window_size: int) -> None:
        self._first_loss = call.loss
        self._backward_losses = iter(call.backward_losses)
        self._factors = [1.0, call.window_size / window_size]
        if items_in_window is not None:
            items = _as_number(items_in_window)
            by_items = _as_number(call.items_in_window) / items if items else math.inf
            self._factors += [factor * by_items for factor in self._factors]

    def backward(self, plain: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        # Check before the pass, since DeepSpeed updates in the same call.
        require_same_loss(loss, next(self._backward_losses, None), self._factors)
        return plain(loss, *args, **kwargs)

    def end(self, loss: torch.Tensor) -> None:
        require_same_loss(loss, self._first_loss, self._factors)


def _as_number(count: Any) -> float:
    """Under ``DataParallel`` a count is repeated for each device."""
    return float(torch.as_tensor(count).flatten()[0])
