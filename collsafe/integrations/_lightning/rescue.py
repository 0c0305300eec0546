"""``rescue=`` and ``stop_on=`` for Lightning.

What is written is an ordinary checkpoint, under a name that ``ckpt_path="last"`` finds.
"""

from __future__ import annotations

import copy
import re
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from collsafe._recovery import lone_saver
from collsafe._recovery.saving import RescueInfo, Saved
from collsafe._recovery.staging import Plan
from collsafe._settings import log
from collsafe.integrations._shared import checkpoints
from collsafe.integrations._shared.run import Run, Stopped
from collsafe.integrations._shared.wrapping import Wrapping, wrapped

Position = dict[str, Any]
"""The entries of a checkpoint that say how far the loops have come."""


def check_folder(trainer: Any) -> None:
    """At the start of a run: raise or warn if a checkpoint could not be written or found."""
    folder = folder_of(trainer)
    # A logger gives each run a new folder of this name.
    is_versioned = any(re.fullmatch(r"version_\d+", part) for part in folder.parts)
    if (is_versioned or trainer.checkpoint_callback is None) and trainer.is_global_zero:
        log.warning(
            'collsafe: after a restart, ckpt_path="last" will not find a checkpoint in %s. '
            "Give the trainer a ModelCheckpoint(dirpath=...) with a folder that stays the same.",
            folder,
        )


def position_of(trainer: Any) -> Position:
    """The loops' position. Note it after each step, since a failure comes in the midst of one."""
    loops = copy.deepcopy(trainer._checkpoint_connector._get_loops_state_dict())
    return {"epoch": trainer.current_epoch, "global_step": trainer.global_step, "loops": loops}


def update_counters(trainer: Any) -> list[Any]:
    """Lightning's counts of optimizer steps, for automatic and for manual optimization."""
    loop = trainer.fit_loop.epoch_loop
    return [
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    ]


class Checkpoints:
    """The checkpoints that collsafe writes for one run: that of a rescue, and those of a stop."""

    def __init__(
        self,
        trainer: Any,
        run: Run,
        target: Callable[[], object],
        state_at_stop: Callable[[], dict[str, Any]],
    ) -> None:
        """``target`` returns the target of the guard's blocks.

        ``state_at_stop`` returns what a stop adds to the entry of the epoch's loop.
        """
        self._state_at_stop = state_at_stop
        self._trainer = trainer
        self._run = run
        self._target = target
        self._published: dict[int, Path] = {}
        """The checkpoints that this rank has published, by step. Only these may be replaced."""
        self._position_at_mark: Position = {}
        """Where the loops stood at the last place where a checkpoint could be written."""
        self._step_at_mark = trainer.global_step
        self._counts_steps = False
        """Whether ``global_step`` has moved. It does not if the module steps a bare optimizer."""

    def wrappings(self) -> list[Wrapping]:
        """The methods to wrap while ``fit`` runs."""
        fit_loop = self._trainer.fit_loop
        return [
            (self._trainer._logger_connector, "on_batch_end", self._after_update),
            (fit_loop.epoch_loop, "on_advance_end", self._end_batch),
            (fit_loop, "on_advance_end", self._end_epoch),
        ]

    def _after_update(self, plain: Callable[[], None]) -> None:
        """Mark the position and check for signals, just after Lightning's own place to save."""
        trainer = self._trainer
        plain()
        if not trainer.training or trainer.fit_loop._should_accumulate():
            return
        if self._accumulates_by_hand():
            return
        self._counts_steps |= trainer.global_step != self._step_at_mark
        self._step_at_mark = trainer.global_step
        if self._run.rescues:
            self._position_at_mark = position_of(trainer)
        self._run.mark_checkpoint_place()
        self._run.check_signals(self._target(), trainer.global_step)
        if self._run.stop_signal is not None:
            self._position_at_mark = position_of(trainer)

    def _accumulates_by_hand(self) -> bool:
        """Whether a module that optimizes manually has left gradients for a later batch."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization or trainer.is_last_batch:
            return False
        return self._counts_steps and trainer.global_step == self._step_at_mark

    # A rescue

    def plan_rescue(self, info: RescueInfo) -> Plan:
        trainer = self._trainer
        position = self._position_at_mark
        if self._run.has_updated_since_mark:
            _finish_batch(trainer)
            position = position_of(trainer)
        if self._run.has_only_weights:
            folder = folder_of(trainer)
            write = partial(_write_weights, trainer, position["global_step"])
            return Plan(folder, write, partial(checkpoints.publish_weights, folder=folder))
        return self._plan(position, _write_with_all if info.together else _write_alone)

    # A stop
    #
    # A resumed run does not make up for the validation of its last step, nor for the end of that
    # step's epoch. So both come before the stop.

    def _end_batch(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        if self._run.stop_signal is None:
            plain(*args, **kwargs)
            return

        def save_first(validate: Callable[[], Any]) -> Any:
            # The launcher may not wait for a validation.
            self._save_for_stop(self._position_at_mark)
            return validate()

        with wrapped([(loop.val_loop, "run", save_first)]):
            plain(*args, **kwargs)
        if not loop.done:
            # At the later position, a resume would run the end of this batch once more.
            self._stop(self._position_at_mark)

    def _end_epoch(self, plain: Callable[[], None]) -> None:
        plain()
        if self._run.stop_signal is not None:
            self._stop(position_of(self._trainer), is_complete=self._trainer.fit_loop.done)

    def _save_for_stop(self, position: Position) -> None:
        position["loops"]["fit_loop"]["epoch_loop.state_dict"].update(self._state_at_stop())
        self._run.save_for_stop(self._target(), self._plan(position, _write_with_all))

    def _stop(self, position: Position, is_complete: bool = False) -> None:
        """Write the stop's checkpoint and leave the loop. A complete run ends in the usual way."""
        trainer = self._trainer
        self._save_for_stop(position)
        if not is_complete:
            with _saving_at(trainer, position):
                _requeue_if_due(trainer, self._run.stop_signal)
            raise Stopped

    # Both

    def _plan(self, position: Position, write: Callable[[Any, Position, Path], None]) -> Plan:
        trainer = self._trainer
        step = position["global_step"]
        usual = _usual_path(trainer, step)

        def write_into(folder: Path) -> Path:
            write(trainer, position, folder / usual.name)
            return folder / usual.name

        def publish(written: Path) -> Saved:
            if step in self._published:
                checkpoints.replace(written, self._published[step])
            else:
                self._published[step] = checkpoints.publish(written, usual)
            return Saved(f"saved {self._published[step]}", str(self._published[step]))

        return Plan(usual.parent, write_into, publish, is_sharded=_writes_shards(trainer.strategy))


def _writes_shards(strategy: Any) -> bool:
    return bool(
        getattr(strategy, "deepspeed_engine", None) is not None
        or getattr(strategy, "_state_dict_type", None) == "sharded"
        or getattr(strategy, "_save_distributed_checkpoint", False)
    )


def _write_weights(trainer: Any, step: int, folder: Path) -> Path:
    written = folder / f"rescued-weights-{step}.pt"
    with lone_saver.as_main_process():
        weights = checkpoints.weights_of(trainer.lightning_module)
    torch.save({"state_dict": weights, "note": checkpoints.ONLY_WEIGHTS_NOTE}, written)
    return written


def _write_alone(trainer: Any, position: Position, path: Path) -> None:
    with lone_saver.as_main_process():
        content = trainer._checkpoint_connector.dump_checkpoint(weights_only=False) | position
        _blocking_writer(trainer).save_checkpoint(content, path)


def _write_with_all(trainer: Any, position: Position, path: Path) -> None:
    """Write a checkpoint as usual. Every rank must call it, and the process groups must work."""
    with _saving_at(trainer, position):
        trainer.save_checkpoint(path)


def _saving_at(trainer: Any, position: Position) -> AbstractContextManager[None]:
    """Inside, ``save_checkpoint`` writes that position, and returns only when it has finished."""
    writer = _blocking_writer(trainer)

    def dump_at_position(plain: Callable[..., Position], *args: Any, **kwargs: Any) -> Position:
        return plain(*args, **kwargs) | position

    def write_now(plain: object, *args: Any, **kwargs: Any) -> None:
        writer.save_checkpoint(*args, **kwargs)

    wrappings: list[Wrapping] = [
        (trainer._checkpoint_connector, "dump_checkpoint", dump_at_position)
    ]
    if writer is not trainer.strategy.checkpoint_io:
        wrappings.append((trainer.strategy.checkpoint_io, "save_checkpoint", write_now))
    return wrapped(wrappings)


def _requeue_if_due(trainer: Any, number: signal.Signals | None) -> None:
    """Call Lightning's handler that requeues a Slurm job, which ``stop_on`` has replaced.

    The handler writes the checkpoint from which the requeued job resumes, so all ranks call it.
    """
    environment = trainer._accelerator_connector.cluster_environment
    if not getattr(environment, "auto_requeue", False) or number != environment.requeue_signal:
        return
    connector = trainer._signal_connector
    has_programs_handler = connector._original_handlers.get(number) not in (None, signal.SIG_DFL)
    if not has_programs_handler:  # Lightning installs its handler only if the program has none.
        connector._slurm_sigusr_handler_fn(number, None)


def folder_of(trainer: Any) -> Path:
    """Where checkpoints go. Raises ``ValueError`` if that is not on a file system."""
    folder = str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir)
    if "://" in folder:
        raise ValueError(
            f"rescue= and stop_on= write to a file system that can rename, and {folder} is none."
        )
    return Path(folder)


def _usual_path(trainer: Any, step: int) -> Path:
    callback = trainer.checkpoint_callback
    stem = getattr(callback, "CHECKPOINT_NAME_LAST", "") or "last"
    extension = getattr(callback, "FILE_EXTENSION", "") or ".ckpt"
    return folder_of(trainer) / f"{stem}-step={step}{extension}"


def _blocking_writer(trainer: Any) -> Any:
    """The strategy's writer, without the wrapper that returns before the file is written."""
    writer = trainer.strategy.checkpoint_io
    if type(writer).__name__ == "AsyncCheckpointIO":
        return writer.checkpoint_io
    return writer


def _finish_batch(trainer: Any) -> None:
    """Count a batch whose update was done, but which the loop had not counted yet."""
    for counter in update_counters(trainer):
        if counter.total.completed < counter.total.ready:
            counter.increment_completed()

    loop = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress
    if batches.total.processed < batches.total.started:
        batches.increment_processed()

    # The schedulers have been put back to the moment of the update.
    loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    if loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
