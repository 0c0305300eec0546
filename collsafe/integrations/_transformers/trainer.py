"""``guard`` for ``transformers.Trainer`` and its subclasses.

The whole run is one block, which covers the loader, the callbacks and the update. Each micro-batch
is a block inside it, and can be skipped or retried.

For each accumulation window, Trainer calls these, and the guard wraps them:

1. ``get_batch_samples``, which fetches the window's micro-batches.
2. ``training_step`` for each of them, which calls ``accelerator.backward``.
3. ``accelerator.clip_grad_norm_``, and then ``step`` of the optimizer and of the scheduler.
4. ``_maybe_log_save_evaluate``.

After a failure in forward the window goes on without that micro-batch, if it can be replayed. Any
other skip costs the window. Trainer's loop has no way to leave one, so it goes through the rest of
these calls, and the wrappers make them do nothing.

With ``collsafe run --respawn``, the run also has a cover (see ``respawn``).
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from collsafe._kept.notes import Notes, Origin
from collsafe._recovery.block import StepBlock
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.saving import RescueInfo
from collsafe._recovery.staging import Plan
from collsafe._recovery.step import Step
from collsafe._runtime import journal
from collsafe._step.tracked_step import SharedStart
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.replay import (
    Replay,
    ReplayableBatch,
    log_lost_window,
    options_for_replay,
)
from collsafe.integrations._shared.run import Run
from collsafe.integrations._shared.spikes import Divisors
from collsafe.integrations._shared.streaks import Update
from collsafe.integrations._shared.wrapping import (
    Wrapping,
    attach,
    do_nothing,
    require,
    wrap,
    wrapped,
)
from collsafe.integrations._transformers import shorter_window
from collsafe.integrations._transformers.logs import RunLog
from collsafe.integrations._transformers.rescue import Checkpoints
from collsafe.integrations._transformers.respawn.cover import Cover, cover_for
from collsafe.integrations._transformers.retries import ADVICE, Retries, TrainingStep
from collsafe.integrations._transformers.trl import GenerationPosition, MetricsSnapshot
from collsafe.integrations._transformers.window import Window

_NEEDED_ATTRIBUTES = (
    "_inner_training_loop",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "_evaluate",
    "training_step",
    "get_batch_samples",
    "evaluation_loop",
    "prediction_step",
    "accelerator",
)
_PREFIX_POSITION = 4
"""Where ``metric_key_prefix`` stands among the arguments of ``evaluation_loop``."""


def guard_trainer(trainer: Any, options: Options) -> None:
    """Guard the trainer, or replace the options of the guard that it has."""
    if not hasattr(trainer, "_collsafe"):
        require(trainer, _NEEDED_ATTRIBUTES, "transformers", transformers.__version__, "4.57 or 5")
        attach(trainer, "_collsafe", _TrainerGuard(trainer, options))
    trainer._collsafe.configure(options)


class _TrainerGuard:
    """The wrappers of one trainer's methods. Each takes the method it replaces as ``plain``."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer = trainer
        self._users_nan_filter: bool = trainer.args.logging_nan_inf_filter
        self._health = Health(options)
        self._evaluation_health: Health | None = None
        """Separate from ``_health``, so that nothing leaks from an evaluation into a window."""

        self._run: Run | None = None
        self._cover: Cover | None = None
        self._checkpoints: Checkpoints | None = None
        self._resumes_from: str | None = None
        self._log = RunLog()
        self._step_at_mark = 0
        """The global step at the last place where a checkpoint could be written."""

        self._window = Window()
        self._window_start = SharedStart()
        """Shared by a window's blocks, so that a failure in any of them undoes the whole window."""
        self._notes = Notes(Origin.GUARD)
        self._update_switched_off = contextlib.ExitStack()

        wrap(trainer, "_inner_training_loop", self._train)
        wrap(trainer, "get_batch_samples", self._get_batch_samples)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
        wrap(trainer, "log", self._correct_logs)
        wrap(trainer, "evaluation_loop", self._evaluation_loop)
        wrap(trainer, "prediction_step", self._prediction_step)
        wrap(trainer, "evaluate", functools.partial(self._in_block, "evaluation"))
        wrap(trainer, "predict", functools.partial(self._in_block, "prediction"))

    def configure(self, options: Options) -> None:
        self._retries = Retries(self._trainer, options)
        self.options = options
        self._health.options = options
        # Trainer's filter hides a non-finite loss: it logs an average of earlier ones, or 0.0.
        filters = self._users_nan_filter and not self._health.is_on
        self._trainer.args.logging_nan_inf_filter = filters

    def _in_block(self, name: str, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = self.options
        with options.listening(self), options.code_block(self._trainer.accelerator, name):
            return plain(*args, **kwargs)

    @property
    def _in_float16(self) -> bool:
        return bool(self._trainer.accelerator.mixed_precision == "fp16")

    @property
    def _filters_losses(self) -> bool:
        """Whether the logged mean leaves out non-finite losses, as the user has asked of Trainer.

        This hides nothing, since those losses are counted, and end the run if they do harm.
        """
        return self._users_nan_filter and self._health.lets_harmless_losses_pass

    # The run

    def _train(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = self.options
        accelerator = self._trainer.accelerator
        self._log = RunLog()
        self._window = Window()
        self._health = Health(options)
        rescuer = options.rescuer(self._rescue)
        block = options.run_block(
            accelerator, "training", self._health.before_update, rescuer, self._notes
        )
        run = Run(block, options, rescuer)
        self._run = run
        self._checkpoints = Checkpoints(self._trainer, run, self._log, self._health)
        self._resumes_from = kwargs.get("resume_from_checkpoint") or None

        wrappings: list[Wrapping] = [
            (accelerator, "clip_grad_norm_", self._clip),
            (accelerator, "backward", self._backward),
            # Wrap the save only during the run. After an error has ended the run, no block can be
            # entered, and the program may still want a checkpoint.
            (self._trainer, "_save_checkpoint", self._save_checkpoint),
        ]
        cover = cover_for(self._trainer, self, kwargs.get("trial"))
        self._cover = cover
        if cover is not None:
            wrappings += cover.wrappings()
        covering = contextlib.nullcontext() if cover is None else cover.running()
        try:
            with options.listening(self), covering, run.running(), wrapped(wrappings):
                output = plain(*args, **kwargs)
        finally:
            journal.end_step(counts=False)
            self._run = None
            self._cover = None
            self._checkpoints = None
            self._notes.clear()
            self._stop_skipping()
            self._window = Window()

        if self._log.has_corrections:
            # ``_correct_logs`` has corrected the loss in the metrics.
            return output._replace(training_loss=output.metrics.get("train_loss", math.nan))
        return output

    def _save_checkpoint(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._checkpoints is not None
        path = self._checkpoints.usual_path()
        with contextlib.nullcontext() if self._cover is None else self._cover.saving(path):
            return self._checkpoints.save_as_scheduled(plain, *args, **kwargs)

    def _rescue(self, info: RescueInfo) -> Plan:
        assert self._checkpoints is not None
        self._stop_skipping()
        return self._checkpoints.plan_rescue(info, self._step_at_mark)

    def mark_checkpoint_place(self) -> None:
        self._step_at_mark = self._trainer.state.global_step
        if self._run is not None:
            self._run.mark_checkpoint_place()

    def _correct_logs(
        self, plain: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        step = self._trainer.state.global_step
        self._log.correct_losses(logs, self._trainer)
        is_about_training_steps = "learning_rate" in logs
        if is_about_training_steps:
            self._log.last_logged_step = step
            logs.update(self._health.take_share())
            logs.update(self.options.counts_to_log(self._log.skips, self._log.retries))
            if self._window.is_skipped:
                logs.pop("grad_norm", None)
        return plain(logs, *args, **kwargs)

    # What a lost rank's newcomer takes over, and what a survivor goes back to

    def memory(self) -> object:
        assert self._checkpoints is not None
        window = self._window
        retries = window.tries.retries if window.is_open and window.tries is not None else 0
        return (
            vars(self._log) | {"retries": self._log.retries + retries},
            self._health.memory(),
            self._checkpoints.latest,
            Window(is_open=window.is_open, is_skipped=window.is_skipped, is_quiet=window.is_quiet),
        )

    def recall(self, memory: Any) -> None:
        assert self._checkpoints is not None
        counts, health, self._checkpoints.latest, window = memory
        self._stop_skipping()
        self._window_start.clear()
        self._notes.clear()
        vars(self._log).update(counts)
        self._health.recall(health)
        self._window = window
        if not window.is_open:
            journal.end_step(counts=False)
        elif window.is_skipped:
            self._switch_update_off()

    @contextlib.contextmanager
    def update_switched_on(self) -> Iterator[None]:
        self._update_switched_off.close()
        yield
        if self._window.is_skipped:
            self._switch_update_off()

    # An accumulation window

    def _get_batch_samples(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._log.first_step is None:  # Only now has Trainer loaded the state to resume from.
            self._log.begin(trainer, self._resumes_from)
            self._health.spikes.resume(self._log.loaded)
            if self._log.earlier is not None:
                self._health.resume(self._log.earlier.health)
            self.mark_checkpoint_place()
        if self._cover is None:
            return self._begin_window(plain, *args, **kwargs)
        return self._cover.begin_step(self._begin_window, plain, *args, **kwargs)

    def _begin_window(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        step = trainer.state.global_step
        journal.begin_step(step, trainer_step=step + 1)  # It counts a step before it logs it.
        self._stop_skipping()
        self._window_start.clear()
        self._notes.clear()

        # A loader that runs out early leaves a window open, and the end of the epoch closes it.
        self._window = Window(self._retries.tries(), is_open=self._window.is_open)
        window = self._window
        if GenerationPosition.is_kept_by(trainer):
            window.position = GenerationPosition(trainer)
            # Its loss is a sum of advantages, which cancel in some steps and not in others.
            self._health.spikes.judges_losses = False
        batches, items_in_window = plain(*args, **kwargs)
        window.size = len(batches)
        if self.options.skip and window.size > 1:
            # Generated data belong to one run of a micro-batch, and LOMO updates in each backward.
            is_possible = window.position is None and not trainer.accelerator.has_lomo_optimizer
            window.replay = Replay(self.options, is_possible)
            window.batches_to_come = list(batches)
        if self.options.retry or self.options.skip:
            window.metrics = MetricsSnapshot(trainer)
        return batches, items_in_window

    def _log_save_evaluate(
        self, plain: Callable[..., Any], tr_loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """``tr_loss`` is Trainer's sum of the losses since it last logged."""
        self._update_switched_off.close()
        self._window_start.clear()
        self._log.add_earlier_losses(tr_loss)
        ends_step = self._window.is_open  # Trainer also calls this at the end of an epoch.
        if ends_step:
            self._end_window()
        if self._run is None or self._run.stop_signal is None:
            return plain(tr_loss, *args, **kwargs)
        assert self._checkpoints is not None
        if self._cover is not None:
            self._cover.finish()
        self._checkpoints.stop(lambda: plain(tr_loss, *args, **kwargs), tr_loss, ends_step)
        return None

    def _end_window(self) -> None:
        trainer = self._trainer
        step = trainer.state.global_step
        window = self._window
        window.is_open = False
        window.micro_batches = []
        window.batches_to_come = []
        window.replay = None
        self.mark_checkpoint_place()

        if window.is_skipped:
            update = Update.NOT_TRIED
        elif trainer.accelerator.optimizer_step_was_skipped:
            update = Update.DROPPED
        else:
            update = Update.APPLIED
        share = self._health.end_step(trainer.accelerator, update, is_quiet=window.is_quiet)
        if share and self._filters_losses and not window.is_skipped:
            self._log.nonfinite_shares[step - 1] = share
        self._notes.clear()
        journal.end_step()
        self.options.compare_replicas(trainer.model_wrapped, step)

        if window.tries is not None:
            self._log.retries += window.tries.retries
            window.tries.log_advice(ADVICE)
        if self._run is not None:
            self._run.check_signals(trainer.accelerator, step)

    # A micro-batch

    def _training_step(
        self, plain: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns what Trainer is to add to its logged loss."""
        trainer = self._trainer
        window = self._window
        window.is_open = True
        if window.is_skipped or (self._cover is not None and self._cover.is_running_up):
            return torch.zeros((), device=trainer.args.device)

        def training_step(batch: Any, items_in_window: Any) -> Any:
            if self._health.spikes.is_on:
                self._health.spikes.divisors = self._divisors(items_in_window)
            if not args:  # The caller has given no count of tokens, so pass none on.
                return plain(model, batch, **kwargs)
            return plain(model, batch, items_in_window, *args[1:], **kwargs)

        items_in_window = args[0] if args else None
        if window.recounted_items is not None:
            items_in_window = window.recounted_items
        kept = None if window.replay is None else window.replay.keep(inputs)
        del window.batches_to_come[:1]
        window.backward_losses = []
        tries = window.tries or self._retries.tries()
        may_retry = window.tries is not None
        if may_retry and self.options.retry:
            window.micro_batches.append(inputs)
        self.options.note(self._notes, inputs)
        options = self.options.for_step(
            shared_start=self._window_start,
            has_news=self._health.has_news,
            may_retry=may_retry,
            notes=self._notes,
        )

        for run_number, block in enumerate(tries.blocks(trainer.accelerator, options)):
            with block as step:
                if not tries.retries:
                    with self._health.forward(trainer.model, inputs):
                        loss = training_step(self._retries.whole(inputs), items_in_window)
                elif run_number == 0:  # An earlier micro-batch has failed, and this one has not.
                    batches = {len(window.micro_batches) - 1: inputs}
                    loss = self._retries.train(
                        training_step, tries.runner, self._health, batches, items_in_window
                    )
                else:
                    loss = self._run_window_again(training_step, tries.runner, items_in_window)
                if trainer.accelerator.sync_gradients:
                    self._health.end_window()
        window.is_quiet = block.is_quiet
        if self._cover is not None and (step.skipped or tries.retries):
            self._cover.note_failure()
        if self._run is None:
            self._notes.clear()  # Outside ``train``, nothing else ends the step.

        if not step.skipped:
            if window.replay is not None:
                window.replay.add(kept, was_retried=bool(tries.retries))
                window.calls.append(
                    shorter_window.Call(
                        window.backward_losses, loss.detach(), items_in_window, window.size
                    )
                )
            loss = self._as_logged(loss)
            window.loss = window.loss + loss
            return loss

        losses = None
        if self._leave_out(step, kept, items_in_window):
            losses = self._replay(training_step)
        if losses is None:
            self._skip_rest_of_window()
        # The failure has undone the earlier micro-batches, so take their losses back too.
        earlier_loss = window.loss
        zero = torch.zeros((), device=trainer.args.device)
        window.loss = sum(map(self._as_logged, losses or ()), zero)
        return window.loss - earlier_loss

    def _divisors(self, items_in_window: Any) -> Divisors:
        args = self._trainer.args
        if items_in_window is not None and args.average_tokens_across_devices:
            # The count is that of all ranks, and Trainer multiplies the loss by their number.
            items_in_window = items_in_window / args.world_size
        return Divisors(self._window.size, items_in_window)

    def _as_logged(self, loss: Any) -> Any:
        if self._filters_losses:
            return loss.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
        return loss

    def _run_window_again(
        self, training_step: TrainingStep, runner: Runner, items_in_window: Any
    ) -> Any:
        """Run all micro-batches so far, since a failure has dropped their gradients."""
        window = self._window
        assert window.metrics is not None
        window.metrics.restore()
        self._health.restart_window()
        batches = dict(enumerate(window.micro_batches))
        loss = self._retries.train(training_step, runner, self._health, batches, items_in_window)
        return loss - window.loss  # Trainer has counted the earlier ones already.

    def _backward(self, plain: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        has_torch_scaler = scaler is not None and scaler.is_enabled()
        has_deepspeed_scaler = trainer.is_deepspeed_enabled and self._in_float16
        self._health.check_loss(loss, self._in_float16)
        if self._window.replay is not None:
            self._window.backward_losses.append(loss.detach())
        spikes = self._health.spikes
        if spikes.is_on and trainer.accelerator.has_lomo_optimizer:
            self._health.read_checks()  # It updates during backward.
        engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        with self._health.backward(trainer.model, has_torch_scaler or has_deepspeed_scaler, engine):
            output = plain(self._retries.weighed(loss), *args, **kwargs)
        if engine is None and trainer.accelerator.sync_gradients:
            spikes.note_gradients(trainer.model, scaler)
        return output

    # A window that goes on without a micro-batch

    def _leave_out(self, step: Step, failed: ReplayableBatch | None, items_in_window: Any) -> bool:
        """Take the failed micro-batch out of the window. Returns False if that cannot be exact."""
        trainer = self._trainer
        window = self._window
        replay = window.replay
        if replay is None or window.size == 1:
            return False
        if failed is None or not failed.is_readable:
            replay.give_up()
        if not replay.can_follow(step, self._health, trainer.accelerator):
            return False
        assert failed is not None

        passed = [kept.fresh() for kept in replay.batches]
        if items_in_window is not None:
            others = passed + window.batches_to_come
            is_known = shorter_window.is_trainers_count(
                items_in_window, trainer, [*others, failed.fresh()]
            )
            if not replay.holds_on_all(is_known, trainer.accelerator):
                return False
            window.recounted_items = shorter_window.count_items(trainer, others)
        window.size -= 1
        trainer.current_gradient_accumulation_steps = window.size

        assert window.tries is not None
        self._log.retries += window.tries.retries
        self._log.left_out_batches += 1
        window.tries = self._retries.tries()
        window.micro_batches = passed if self.options.retry else []
        return True

    def _replay(self, training_step: TrainingStep) -> list[Any] | None:
        """Run the micro-batches that had passed again. Returns their losses, or None on a skip."""
        trainer = self._trainer
        window = self._window
        health = self._health
        assert window.replay is not None and window.metrics is not None
        window.metrics.restore()
        health.restart_window()
        if not window.replay.batches:
            return []

        options = self.options.for_step(
            shared_start=self._window_start, has_news=health.has_news, notes=self._notes
        )
        block = StepBlock(trainer.accelerator, options_for_replay(options))
        with block as step:
            losses = shorter_window.replay(
                trainer,
                training_step,
                health,
                window.replay.batches,
                window.calls,
                window.recounted_items,
            )
            if trainer.accelerator.sync_gradients:
                health.end_window()
        window.is_quiet = block.is_quiet
        return None if step.skipped else losses

    # The rest of a skipped window

    def _skip_rest_of_window(self) -> None:
        trainer = self._trainer
        window = self._window
        window.is_skipped = True
        self._log.skipped_steps.append(trainer.state.global_step)
        log_lost_window(window.size, trainer.accelerator)
        if window.metrics is not None:
            # A metric may be left with no entry, and TRL would then divide by zero when it logs.
            window.metrics.restore()
        if window.position is not None:
            window.position.pass_window(trainer.current_gradient_accumulation_steps)
        self._switch_update_off()

    def _switch_update_off(self) -> None:
        trainer = self._trainer

        def skip_and_switch_on(plain: object, *args: object, **kwargs: object) -> None:
            # The scheduler comes last. From then on a callback may save its state, which must
            # hold no wrapper.
            self._update_switched_off.close()

        wrappings: list[Wrapping] = [
            (trainer.optimizer, "step", do_nothing),
            (trainer.lr_scheduler, "step", skip_and_switch_on),
        ]
        self._update_switched_off.enter_context(wrapped(wrappings))

    def _clip(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._window.is_skipped:
            return torch.tensor(math.nan)
        return plain(*args, **kwargs)

    def _stop_skipping(self) -> None:
        self._window.is_skipped = False
        self._update_switched_off.close()

    # Evaluation

    def _evaluation_loop(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        health = Health(self.options)
        self._evaluation_health = health
        try:
            with contextlib.nullcontext() if self._cover is None else self._cover.evaluating():
                output = plain(*args, **kwargs)
        finally:
            self._evaluation_health = None
        health.end_step(self._trainer.accelerator, Update.NOT_TRIED, trains=False)

        prefix = kwargs.get("metric_key_prefix", "eval")
        if len(args) > _PREFIX_POSITION:
            prefix = args[_PREFIX_POSITION]
        if f"{prefix}_loss" in (output.metrics or ()):
            output.metrics.update(health.take_share(f"{prefix}_"))
        return output

    def _prediction_step(
        self, plain: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        health = self._evaluation_health
        if health is None:  # The program calls it by itself, perhaps on one rank alone.
            return plain(model, inputs, *args, **kwargs)

        def prediction_step(batch: Any) -> Any:
            return plain(model, batch, *args, **kwargs)

        with health.forward(self._trainer.model, inputs):
            output = self._retries.predict(prediction_step, inputs)
        health.check_loss(output[0], self._in_float16, trains=False)
        return output
