"""``guard`` for a ``DeepSpeedEngine``.

The loop is the user's, and calls the engine three times for a step: ``forward``, ``backward`` and
``step``. Each of those becomes a block. Once one of them has been skipped, the rest of that step
does nothing. A failure in ``forward`` keeps the window's gradients, and the next batch takes the
failed one's place. A pipeline's engine runs the whole step in ``train_batch``, which is then one
block.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import deepspeed
import torch

from collsafe._frameworks.deepspeed import is_pipeline
from collsafe._kept.notes import Notes, Origin
from collsafe._recovery.block import StepBlock
from collsafe._runtime import journal
from collsafe._settings import log
from collsafe._step.tracked_step import SharedStart, TrackedStep, install_hooks
from collsafe.integrations._entrances import take_loaded_entries
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.loss_counts import METRIC
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.replay import log_lost_window
from collsafe.integrations._shared.spikes import CHECKPOINT_KEY
from collsafe.integrations._shared.streaks import Update
from collsafe.integrations._shared.wrapping import attach, require, wrap

_NEEDED_ATTRIBUTES = ("_take_model_step", "micro_steps")
_STAGE_THAT_SHARDS_WEIGHTS = 3
_CLIENT_STATE_POSITION = 2
"""Where ``client_state`` stands among the arguments of ``save_checkpoint``."""


def guard_engine(engine: Any, options: Options) -> None:
    """Guard the engine, or replace the options of the guard that it has."""
    if options.retry or options.rescue or options.stop_on:
        raise TypeError(
            "guard cannot retry, rescue or stop for an engine, since the loop is yours. "
            "Use collsafe.attempts, collsafe.rescue or collsafe.together there."
        )
    if options.keep is not None and is_pipeline(engine):
        raise TypeError("guard cannot keep a pipeline's batches, since its stages fetch their own.")
    journal.listeners.pop(engine, None)
    if options.on_incident:
        journal.listeners[engine] = options.on_incident

    if not hasattr(engine, "_collsafe"):
        require(engine, _NEEDED_ATTRIBUTES, "deepspeed", deepspeed.__version__, "0.18 to 0.20")
        install_hooks()  # Install the hooks first, since the guard keeps the methods that it finds.
        attach(engine, "_collsafe", _EngineGuard(engine, options))
    engine._collsafe.configure(options)


def _batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The arguments of ``forward`` as one value."""
    if args and kwargs:
        return {"args": args, "kwargs": kwargs}
    if len(args) == 1:
        return args[0]
    return args or kwargs


class _EngineGuard:
    """The wrappers of one engine's methods. Each takes the method that it replaces as ``plain``."""

    def __init__(self, engine: Any, options: Options) -> None:
        self._engine = engine
        self.options = options
        self._health = Health(options)
        self._finished_steps = 0
        self._is_skipping = False
        """Whether an earlier block of this step has been skipped."""
        self._has_kept_window = False
        """Whether that skip has left the gradients of the window's earlier micro-batches."""
        self._has_run_backward = False
        self._batches_in_window = 0
        """How many micro-batches have left their gradients for the next update."""
        self._step_start = SharedStart()
        """Shared by a step's blocks, so that a failure in backward undoes the forward pass too."""
        self._notes = Notes(Origin.GUARD)

        wrap(engine, "save_checkpoint", self._save_checkpoint)
        wrap(engine, "load_checkpoint", self._load_checkpoint)
        if is_pipeline(engine):
            wrap(engine, "train_batch", self._train_batch)
            wrap(engine, "eval_batch", self._eval_batch)
            self._watch_pipeline_loss()
        else:
            wrap(engine, "forward", self._forward)
            wrap(engine, "backward", self._backward)
            wrap(engine, "step", self._step)

    def configure(self, options: Options) -> None:
        self.options = options
        self._health.options = options
        self._health.spikes.resume(take_loaded_entries(self._engine))

    # An ordinary engine

    def _forward(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        is_training = engine.module.training and torch.is_grad_enabled()
        if not is_training:
            return self._evaluate(plain, *args, **kwargs)

        self._step_start.clear()
        journal.begin_step(engine.global_steps, trainer_step=engine.global_steps + 1)
        self.options.note(self._notes, _batch_of(args, kwargs))
        options = self.options.for_step(
            f"{self.options.name} (forward)", shared_start=self._step_start, notes=self._notes
        )
        if self._can_keep_window():
            options = options._replace(after_entry=TrackedStep.keep_window)
        inputs = dict([*enumerate(args), *kwargs.items()])
        with StepBlock(engine, options) as step, self._health.forward(engine.module, inputs):
            output = plain(*args, **kwargs)
        self._is_skipping = step.skipped
        self._has_kept_window = step.skipped and not step.gradients_dropped
        if step.skipped:
            return self._loss_of_skipped_step()
        return output

    def _can_keep_window(self) -> bool:
        # A program that tells the engine where a window ends would run two of them into one.
        engine_counts = self._engine._is_gradient_accumulation_boundary is None
        return self._batches_in_window > 0 and engine_counts and not self._has_run_backward

    def _evaluate(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._engine.zero_optimization_stage() < _STAGE_THAT_SHARDS_WEIGHTS:
            # The pass holds no collective, so one rank may well evaluate alone.
            return plain(*args, **kwargs)
        with self.options.run_block(self._engine, "evaluation"):
            return plain(*args, **kwargs)

    def ensure_guarded_backward(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Guard a call of the class's ``backward``, unless it has come through the wrapper."""
        if self._has_run_backward or is_pipeline(self._engine):
            return plain(*args, **kwargs)
        return self._backward(plain, *args, **kwargs)

    def _backward(
        self, plain: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_skipping:
            return loss.detach()
        self._has_run_backward = True
        options = self.options.for_step(
            f"{self.options.name} (backward)", shared_start=self._step_start, notes=self._notes
        )
        with StepBlock(self._engine, options) as step:
            self._health.check_loss(loss, self._is_scaled)
            with self._health.backward(self._engine.module, self._is_scaled, self._engine):
                output = plain(loss, *args, **kwargs)
        if step.skipped:
            self._is_skipping = True
            return loss.detach()
        return output

    def _step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        engine = self._engine
        is_skipped = self._is_skipping
        self._is_skipping = False
        self._has_run_backward = False
        if is_skipped and self._has_kept_window:
            self._step_start.clear()
            return
        self._batches_in_window += 1
        steps_before = engine.global_steps
        dropped_before = engine.skipped_steps
        is_quiet = False

        if not is_skipped:
            options = self.options.for_step(
                f"{self.options.name} (update)",
                before_update=self._health.before_update,
                shared_start=self._step_start,
                has_news=self._health.has_news,
                notes=self._notes,
            )
            block = StepBlock(engine, options)
            with block as step:
                plain(*args, **kwargs)
            is_skipped = step.skipped
            is_quiet = block.is_quiet
        self._step_start.clear()

        if is_skipped:
            log_lost_window(self._batches_in_window, engine)
        # Inside an accumulation window, ``step`` only counts the micro-batch.
        if is_skipped or engine.global_steps > steps_before:
            self._batches_in_window = 0
            self._end_step(self._update_since(dropped_before, is_skipped), is_quiet)

    # A pipeline's engine

    def _train_batch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        health = self._health
        dropped_before = engine.skipped_steps
        losses = engine.micro_batches if engine.is_last_stage() else 0
        journal.begin_step(engine.global_steps, trainer_step=engine.global_steps + 1)
        options = self.options.for_step("train_batch", before_update=health.before_update)
        with (
            StepBlock(engine, options) as step,
            health.forward(engine.module, inputs=None, losses=losses),
            health.backward(engine.module, self._is_scaled, engine),
        ):
            loss = plain(*args, **kwargs)
        self._end_step(self._update_since(dropped_before, step.skipped), is_quiet=False)
        if step.skipped:
            return self._loss_of_skipped_step().detach()
        return loss

    def _eval_batch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.options.run_block(self._engine, "eval_batch"):
            return plain(*args, **kwargs)

    def _watch_pipeline_loss(self) -> None:
        """Check each loss of a pipeline.

        The schedule calls its instructions through a table, so wrapping a method would not work.
        """
        instruction = deepspeed.runtime.pipe.schedule.ForwardPass
        table = dict(self._engine._INSTRUCTION_MAP)
        plain = table[instruction]

        def forward(engine: Any, buffer_id: int) -> None:
            plain(engine, buffer_id)
            if engine.module.training and engine.is_last_stage():
                self._health.check_loss(engine.loss, self._is_scaled)

        table[instruction] = forward
        attach(self._engine, "_INSTRUCTION_MAP", table)

    # Both kinds

    def _save_checkpoint(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.options.compare_replicas(self._engine)
        spikes = self._health.spikes
        if not spikes.is_on:
            return plain(*args, **kwargs)
        spikes.gather(self._engine)
        if len(args) <= _CLIENT_STATE_POSITION:
            client_state = {**(kwargs.pop("client_state", None) or {}), **spikes.state()}
            return plain(*args, client_state=client_state, **kwargs)
        arguments = list(args)
        arguments[_CLIENT_STATE_POSITION] = {**args[_CLIENT_STATE_POSITION], **spikes.state()}
        return plain(*arguments, **kwargs)

    def _load_checkpoint(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path, client_state = plain(*args, **kwargs)
        if client_state:
            self._health.spikes.resume(client_state)
            client_state.pop(CHECKPOINT_KEY, None)
        return path, client_state

    @property
    def _is_scaled(self) -> bool:
        """Whether a loss scaler is in use, DeepSpeed's own or torch's."""
        engine = self._engine
        return bool(engine.fp16_enabled() or getattr(engine, "torch_autocast_z0_gradscaler", None))

    def _loss_of_skipped_step(self) -> torch.Tensor:
        """A NaN that the user's loop can treat as a loss, or as an output that has a ``.loss``."""
        device = self._engine.device
        loss: Any = torch.full((), math.nan, device=device, requires_grad=True)
        loss.loss = torch.full((), math.nan, device=device, requires_grad=True)
        stand_in: torch.Tensor = loss
        return stand_in

    def _update_since(self, dropped_before: int, is_skipped: bool) -> Update:
        if is_skipped:
            return Update.NOT_TRIED
        # DeepSpeed says "skipped" for an update that it has dropped for non-finite gradients.
        if self._engine.skipped_steps > dropped_before:
            return Update.DROPPED
        return Update.APPLIED

    def _end_step(self, update: Update, is_quiet: bool) -> None:
        engine = self._engine
        self._notes.clear()
        self._health.end_step(engine, update, is_quiet=is_quiet)
        journal.end_step()
        self._finished_steps += 1
        self.options.compare_replicas(engine, self._finished_steps)
        if self._finished_steps % (engine.steps_per_print() or 1) == 0:
            self._log_share_of_bad_losses()

    def _log_share_of_bad_losses(self) -> None:
        engine = self._engine
        share = self._health.take_share().get(METRIC)
        if share is None:
            return
        setattr(engine, METRIC, share)
        if engine.global_rank != 0:
            return
        log.info("collsafe: step %d: %s=%g", engine.global_steps, METRIC, share)
        if engine.monitor.enabled:
            engine.monitor.write_events([(f"Train/Samples/{METRIC}", share, engine.global_samples)])
