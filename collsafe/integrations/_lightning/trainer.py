"""``guard`` for Lightning's ``Trainer``, under either of its package names.

A *stage* is one call of ``fit``, ``validate``, ``test`` or ``predict``. The whole stage is one
block, so that its error reaches ``on_exception`` on every rank. Each training batch is a block
inside it, and can be skipped or retried.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from collsafe._kept.notes import Notes, Origin
from collsafe._recovery.block import StepBlock
from collsafe._recovery.options import StepOptions
from collsafe._recovery.saving import RescueInfo
from collsafe._recovery.staging import Plan
from collsafe._recovery.step import Step
from collsafe._runtime import journal
from collsafe._step.tracked_step import SharedStart
from collsafe.integrations._lightning import epoch_sums, rescue
from collsafe.integrations._lightning.metrics import LogsSnapshot
from collsafe.integrations._lightning.retries import Retries
from collsafe.integrations._lightning.shorter_window import BatchStart, Window
from collsafe.integrations._shared.health import Counts, Health
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.replay import log_lost_window, options_for_replay
from collsafe.integrations._shared.run import Run, Stopped
from collsafe.integrations._shared.streaks import Update
from collsafe.integrations._shared.wrapping import Wrapping, attach, require, wrap, wrapped

_COUNTS_KEY = "collsafe"
_STOP_KEY = "collsafe_stop"


def guard_lightning(trainer: Any, options: Options) -> None:
    """Guard the trainer, or replace the options of the guard that it has."""
    if not hasattr(trainer, "_collsafe"):
        package = type(trainer.fit_loop).__module__.partition(".")[0]
        version = getattr(sys.modules[package], "__version__", "")
        require(trainer, ["_run_stage"], "lightning", version, "2")
        loops = ["automatic_optimization", "manual_optimization"]
        require(trainer.fit_loop.epoch_loop, loops, "lightning", version, "2")
        attach(trainer, "_collsafe", _LightningGuard(trainer, options))
        attach(trainer, "_run_stage", trainer._collsafe.run_stage)
        # This wrapper stays, since Lightning loads a checkpoint before the stage begins.
        wrap(trainer.fit_loop.epoch_loop, "on_load_checkpoint", trainer._collsafe.load_counts)
    trainer._collsafe.options = options


class _LightningGuard:
    """Stands for the trainer's ``_run_stage``.

    The other methods are wrapped only while that runs, since the strategy has no model before.
    """

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer = trainer
        self.options = options
        self._loaded: dict[str, Any] = {}
        """The loop's entry in the checkpoint that the next stage resumes."""

    def load_counts(self, plain: Callable[..., None], state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
        plain(state_dict)

    def run_stage(self) -> Any:
        loaded = self._loaded
        self._loaded = {}
        return _Stage(self._trainer, self.options, loaded).run()


class _DropSigns(NamedTuple):
    """What shows a dropped update: a scaler lowers its scale, and DeepSpeed counts it."""

    loss_scale: float
    deepspeed_drops: int


class _Stage:
    """The wrappers for one stage. Each takes the method that it replaces as ``plain``."""

    def __init__(self, trainer: Any, options: Options, loaded: dict[str, Any]) -> None:
        self._trainer = trainer
        self._options = options
        self._health = Health(options)
        self._retries = Retries(trainer, options, self._health, self._target)
        self._is_fit = trainer.state.fn.value == "fit"

        rescuer = options.rescuer(self._rescue) if self._is_fit else None
        self._notes = Notes(Origin.GUARD)
        stage = str(trainer.state.fn.value)
        block = options.run_block(self._target(), stage, rescuer=rescuer, notes=self._notes)
        self._run = Run(block, options, rescuer, trains=self._is_fit)
        self._checkpoints = rescue.Checkpoints(
            trainer, self._run, self._target, self._state_at_stop
        )

        if self._is_fit:
            self._health.spikes.resume(loaded)
        at_stop = loaded.get(_STOP_KEY) if self._is_fit else None
        self._resumed: epoch_sums.Resumed | None = None
        if at_stop is not None:
            self._health.resume(Counts(**at_stop["health"]))
            self._resumed = epoch_sums.Resumed(trainer, at_stop["sums"])
        skips, retries = loaded.get(_COUNTS_KEY, (0, 0))
        self._skip_count: int = skips
        self._retry_count: int = retries
        self._is_skipped = False
        """Whether the latest batch was skipped, and no replay has run in its place."""
        self._window: Window | None = None
        self._batches_since_update = 0
        """How many batches a skip would cost. With manual optimization, the module accumulates."""
        self._skips_rest_of_window = False
        self._is_quiet = False
        """Whether ``Health.has_news`` was false on all ranks at the end of the latest block."""
        self._window_start = SharedStart()
        """Shared by a window's blocks, so that a failure in any batch undoes the whole window."""

    def _target(self) -> list[object]:
        strategy = self._trainer.strategy
        target = [strategy.model]
        for optimizer in strategy.optimizers:
            # ZeRO's optimizer is of another class, and is reached through the engine.
            if isinstance(optimizer, torch.optim.Optimizer):
                target.append(optimizer)
        return target

    @property
    def _engine(self) -> Any:
        return getattr(self._trainer.strategy, "deepspeed_engine", None)

    # The stage

    def run(self) -> Any:
        trainer = self._trainer
        options = self._options
        loop = trainer.fit_loop.epoch_loop
        wrappings: list[Wrapping] = [
            (loop.automatic_optimization, "run", self._batch),
            (loop.manual_optimization, "run", self._batch),
            (loop, "update_lr_schedulers", self._update_schedulers),
            (loop, "on_save_checkpoint", self._add_counts),
            (trainer.strategy, "backward", self._backward),
            (trainer._logger_connector, "update_train_step_metrics", self._log_step),
            (trainer, "save_checkpoint", self._save_checkpoint),
            *self._retries.evaluation_wrappings(),
        ]
        if self._is_fit and (options.rescue or options.stop_on):
            rescue.check_folder(trainer)
            wrappings += self._checkpoints.wrappings()
        if self._resumed is not None:
            wrappings += self._resumed.wrappings()

        try:
            with options.listening(trainer._collsafe), self._run.running(), wrapped(wrappings):
                try:
                    return type(trainer)._run_stage(trainer)
                except Stopped:
                    if self._run.exits_on_stop:
                        raise
                    trainer.should_stop = True
                    trainer.fit_loop.on_run_end()
        finally:
            journal.end_step(counts=False)
            self._notes.clear()
            # These hold batches and buffers, which an error's traceback would keep alive.
            del self._retries, self._run, self._checkpoints, self._window_start, self._window

    def _save_checkpoint(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._options.compare_replicas(self._target())
        self._health.spikes.gather(self._target())
        return plain(*args, **kwargs)

    def _rescue(self, info: RescueInfo) -> Plan:
        return self._checkpoints.plan_rescue(info)

    def _add_counts(self, plain: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Add what the guard has counted and seen, if anything, to the loop's checkpoint entry."""
        entry = plain() | self._health.spikes.state()
        if not (self._skip_count or self._retry_count):
            return entry
        return entry | {_COUNTS_KEY: [self._skip_count, self._retry_count]}

    def _state_at_stop(self) -> dict[str, Any]:
        """More for the loop's entry in a stop's checkpoint. Every rank must call it."""
        health = dataclasses.asdict(self._health.counts(self._target()))
        self._health.spikes.gather(self._target())
        at_stop = {"health": health, "sums": epoch_sums.gather(self._trainer)}
        return {_STOP_KEY: at_stop, **self._health.spikes.state()}

    def _log_step(self, plain: Callable[..., Any]) -> None:
        plain()
        connector = self._trainer._logger_connector
        if not connector.should_update_logs:
            return
        counts = self._options.counts_to_log(self._skip_count, self._retry_count)
        values = {**self._health.take_share(), **counts}
        if values:
            metrics = {name: torch.tensor(float(value)) for name, value in values.items()}
            connector._callback_metrics.update(metrics)
            connector.log_metrics(metrics)

    # A batch

    def _ends_window(self) -> bool:
        """Whether the present batch leads to an update. With manual optimization, each may."""
        trainer = self._trainer
        is_automatic = trainer.lightning_module.automatic_optimization
        return not (is_automatic and trainer.fit_loop._should_accumulate())

    def _batch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        ends_window = self._ends_window()
        signs_before = None
        if ends_window and (self._health.is_on or self._health.spikes.is_on):
            signs_before = self._drop_signs()

        if self._window is not None and self._window.is_over_before(args):
            self._notes.clear()
            self._forget_window()
        step_before = trainer.global_step
        self._batches_since_update += 1
        # Lightning's loggers have a count of their own, in which a skipped step counts too.
        logged_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        journal.begin_step(step_before, trainer_step=logged_step)
        try:
            output = self._run_or_skip(plain, *args, **kwargs)
        except BaseException:
            self._forget_window()
            raise
        if ends_window or self._is_skipped:
            self._forget_window()
        if ends_window and self._is_skipped:
            log_lost_window(self._batches_since_update, self._target())
        if (ends_window and self._is_skipped) or trainer.global_step != step_before:
            self._batches_since_update = 0

        if signs_before is not None:
            update = self._update_since(signs_before)
            self._health.end_step(self._target(), update, is_quiet=self._is_quiet)
        if ends_window:
            self._notes.clear()
            journal.end_step()
        if ends_window and not self._is_skipped:
            self._options.compare_replicas(self._target(), trainer.global_step)
        return output

    def _forget_window(self) -> None:
        self._window = None
        self._window_start.clear()
        self._end_tries()

    def _end_tries(self) -> None:
        self._retry_count += self._retries.tries.retries
        self._retries.end_window()

    def _run_or_skip(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns the batch's output. That of a skipped batch is empty."""
        self._is_skipped = self._skips_rest_of_window
        if not self._is_skipped:
            window = self._window or Window(self._trainer, self._options, args)
            self._window = window
            start = window.begin_batch(args)
            logs = LogsSnapshot(self._trainer) if self._options.skip else None
            step, output = self._run_batch(plain, *args, **kwargs)
            if not step.skipped:
                if start is not None:
                    window.add(start, args, output, retried=bool(self._retries.tries.retries))
                return output

            assert logs is not None
            logs.restore()
            self._skip_count += 1
            self._is_skipped = not self._go_on_without_batch(step, plain, args, start)
        self._skips_rest_of_window = self._is_skipped and not self._ends_window()
        return {}

    def _step_options(self) -> StepOptions:
        return self._options.for_step(
            before_update=self._health.before_update,
            shared_start=self._window_start,
            has_news=self._health.has_news,
            notes=self._notes,
        )

    def _run_batch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Step, Any]:
        """Returns the last try's step, and the batch's output if that has passed."""
        if args and "batch" in args[-1]:  # A step that takes ``dataloader_iter`` has none.
            self._options.note(self._notes, args[-1]["batch"])
        self._retries.begin_batch(args)
        for block in self._retries.tries.blocks(self._target(), self._step_options()):
            output = None
            with block as step, self._retries.trying(args):
                output = plain(*args, **kwargs)
                self._read_last_checks()
            self._note_end_of(block, step)
        return step, None if step.skipped else output

    def _read_last_checks(self) -> None:
        """Checks are still queued at a window's end if a scaler has dropped the update."""
        if self._ends_window():
            self._health.read_checks()

    def _note_end_of(self, block: StepBlock, step: Step) -> None:
        self._is_quiet = block.is_quiet
        if step.error is not None:
            self._uncount_step()

    def _go_on_without_batch(
        self,
        failed: Step,
        run: Callable[..., Any],
        run_arguments: tuple[Any, ...],
        start: BatchStart | None,
    ) -> bool:
        """Replay the window's earlier batches. Returns False if the window is lost."""
        window = self._window
        assert window is not None
        if not (
            window.accumulates and window.replay.can_follow(failed, self._health, self._target())
        ):
            return False
        if self._ends_window() and not window.replay.batches:
            return False

        self._batches_since_update -= 1
        window.leave_out_batch()
        self._health.restart_window()
        self._end_tries()
        self._retries.resume_window(window.batches_so_far())
        if not window.replay.batches:
            self._window_start.clear()  # The window begins with the next batch.
            return True

        assert start is not None
        block = StepBlock(self._target(), options_for_replay(self._step_options()))
        with block as step:
            window.run_again(run, run_arguments[0], self._health, start)
            self._read_last_checks()
        self._note_end_of(block, step)
        self._skip_count += step.skipped
        return not step.skipped

    def _backward(self, plain: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        plugin = self._trainer.precision_plugin
        in_float16 = str(plugin.precision).startswith("16")
        scaler = getattr(plugin, "scaler", None)
        has_torch_scaler = scaler is not None and scaler.is_enabled()
        has_deepspeed_scaler = in_float16 and self._engine is not None
        self._health.check_loss(loss, in_float16)
        module = self._trainer.lightning_module
        with self._health.backward(module, has_torch_scaler or has_deepspeed_scaler, self._engine):
            output = plain(self._retries.weighed(loss), *args, **kwargs)
        if self._engine is None and self._health.spikes.is_on and self._ends_window():
            self._health.spikes.note_gradients(module, scaler)
        return output

    def _drop_signs(self) -> _DropSigns:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        loss_scale = 1.0 if scaler is None else scaler.get_scale()
        return _DropSigns(loss_scale, getattr(self._engine, "skipped_steps", 0))

    def _update_since(self, before: _DropSigns) -> Update:
        if self._is_skipped:
            return Update.NOT_TRIED
        now = self._drop_signs()
        if now.loss_scale < before.loss_scale or now.deepspeed_drops > before.deepspeed_drops:
            return Update.DROPPED
        return Update.APPLIED

    # After a failure

    def _uncount_step(self) -> None:
        """Undo the count of a failed step. Only ranks that reached the optimizer counted it."""
        for progress in rescue.update_counters(self._trainer):
            for tracker in (progress.total, progress.current):
                tracker.ready = tracker.completed

    def _update_schedulers(
        self, plain: Callable[..., Any], interval: str, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_skipped and interval == "step":
            return
        plain(interval, *args, **kwargs)
