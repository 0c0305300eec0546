"""Make Trainer run a window as if the loader had never given one of its micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.replay import KeptBatch
from collsafe.integrations._transformers.retries import TrainingStep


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
    batches: Sequence[KeptBatch],
    items_in_window: Any,
) -> list[Any]:
    """Run the micro-batches again, the last in the present one's place. Returns their losses."""
    losses = []
    for kept in batches:
        batch = kept.fresh()
        with contextlib.ExitStack() as stack:
            if trainer.accelerator.sync_gradients and kept is not batches[-1]:
                stack.enter_context(_only_accumulating(trainer))
            stack.enter_context(health.forward(trainer.model, batch))
            losses.append(training_step(batch, items_in_window))
    return losses


@contextlib.contextmanager
def _only_accumulating(trainer: Any) -> Iterator[None]:
    """What Trainer's loop puts around each micro-batch of a window but the last."""
    accelerator = trainer.accelerator
    gradient_state = accelerator.gradient_state
    with contextlib.ExitStack() as stack:
        gradient_state._set_sync_gradients(False)
        stack.callback(gradient_state._set_sync_gradients, True)
        syncs_each_batch = gradient_state.plugin_kwargs.get("sync_each_batch", False)
        if not (syncs_each_batch or trainer.is_deepspeed_enabled):
            stack.enter_context(accelerator.no_sync(trainer.model_wrapped))
        yield
