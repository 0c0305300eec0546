"""Why the ranks of a trainer cannot be replaced. Each reason is a clause that follows "since"."""

from __future__ import annotations

import inspect
from typing import Any

import transformers

from collsafe._frameworks.interface import class_named

_DISPATCHER = "accelerate.data_loader:DataLoaderDispatcher"
_METHODS = (
    "_run_epoch",
    "_finalize_training",
    "_load_rng_state",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_track_num_input_tokens",
    "floating_point_ops",
    "get_resumed_dataloader",
)
_ARGUMENTS_OF_EPOCH = {
    "epoch",
    "train_dataloader",
    "start_time",
    "resume_from_checkpoint",
    "epochs_trained",
    "steps_trained_in_current_epoch",
}

LATER_RUN = "only a script's first training run is covered, and this is a later one"
OWN_LOOP = "the trainer's class has a training loop of its own"
TALKING_LOADER = (
    "the loader gets each batch from another rank. In TrainingArguments, pass "
    'accelerator_config={"dispatch_batches": False}'
)
OTHER_UPDATE = "an optimizer steps elsewhere than at Trainer's own update"
NO_VOTE = "an optimizer steps without waiting for all ranks"
NO_UPDATE = "a callback has ended an epoch between the micro-batches of a step"
WRITTEN = "the step has written to its batch, which earlier steps have not"
AMID_UPDATE = "the rank was lost while the optimizer was talking to it"


def before_set_up(trainer: Any, trial: object) -> str:
    """What can be told before Trainer has prepared anything, or ""."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        wrapper = "DeepSpeed" if trainer.is_deepspeed_enabled else "FSDP"
        return f"a Trainer's ranks can be replaced only under DDP, and this one uses {wrapper}"
    if not _is_known_version():
        return f"collsafe cannot enter the training loop of transformers {transformers.__version__}"
    if type(trainer)._run_epoch is not transformers.Trainer._run_epoch:
        return OWN_LOOP
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may start the training anew. Use --retry oom in its place"
    if trial is not None:
        return "a search for hyperparameters trains several models"
    return ""


def after_set_up(trainer: Any) -> str:
    if isinstance(trainer.callback_handler.train_dataloader, class_named(_DISPATCHER)):
        return TALKING_LOADER
    if trainer.accelerator.has_lomo_optimizer:
        return "LOMO updates the weights during backward, where no rank can wait for the others"
    return ""


def _is_known_version() -> bool:
    if not all(hasattr(transformers.Trainer, name) for name in _METHODS):
        return False
    arguments = inspect.signature(transformers.Trainer._run_epoch).parameters
    return arguments.keys() >= _ARGUMENTS_OF_EPOCH
