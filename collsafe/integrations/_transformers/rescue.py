"""``rescue=`` and ``stop_on=`` for ``transformers.Trainer``.

What is written is an ordinary checkpoint, by Trainer's own code, so that
``resume_from_checkpoint=True`` finds it. It may come from whichever rank is left.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from collsafe._protocol.sums import Key
from collsafe._recovery import checkpoint_files, lone_saver
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.saving import RescueInfo, Saved
from collsafe._recovery.staging import IncompleteCheckpoint, Plan
from collsafe.integrations._shared import checkpoints
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.run import Run, Stopped
from collsafe.integrations._shared.wrapping import Wrapping, do_nothing, wrapped
from collsafe.integrations._transformers.logs import Losses, RunLog

_STATE_FILE = "trainer_state.json"
"""Trainer writes this file last, but does not wait for the other ranks' files."""


class _Latest(NamedTuple):
    """The last checkpoint that this run has begun to write."""

    step: int
    path: Path
    is_finished: bool = False
    """Whether every rank has got through the save. The files cannot tell that."""
    history_length: int | None = None
    """The length of its log history. None if it cannot serve for a rescue or a stop."""


class Checkpoints:
    """The checkpoints of one run: Trainer's own, that of a rescue, and those of a stop."""

    def __init__(self, trainer: Any, run: Run, log: RunLog, health: Health) -> None:
        self._trainer = trainer
        self._run = run
        self._log = log
        self._health = health
        self._plain_save = trainer._save_checkpoint
        """Trainer's own method, from before the guard wraps it for the run."""
        self.latest: _Latest | None = None
        self._has_stopped = False

    # Trainer's own

    def save_as_scheduled(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands for ``_save_checkpoint``."""
        trainer = self._trainer
        options = self._health.options
        options.compare_replicas(trainer.model_wrapped)
        self._health.spikes.gather(trainer.accelerator)
        path = self.usual_path()
        self.latest = _Latest(trainer.state.global_step, path)
        with options.code_block(trainer.accelerator, "checkpoint"):
            result = plain(*args, **kwargs)
            if trainer.args.should_save and path.is_dir():
                self._log.write(path, trainer.state.global_step, self._health.spikes.state())
        self._note_finished(path, is_enough=not trainer.args.save_only_model)
        return result

    def _note_finished(self, path: Path, is_enough: bool = True) -> None:
        state = self._trainer.state
        history_length = len(state.log_history) if is_enough else None
        self.latest = _Latest(state.global_step, path, True, history_length)

    # A rescue

    def plan_rescue(self, info: RescueInfo, step_at_mark: int) -> Plan:
        """``step_at_mark`` is the global step at the latest ``Run.mark_checkpoint_place``."""
        trainer = self._trainer
        trainer.state.global_step = step_at_mark
        if self._run.has_updated_since_mark:
            _finish_step(trainer)
        if self._run.has_only_weights:
            folder = self.usual_path().parent
            publish = functools.partial(checkpoints.publish_weights, folder=folder)
            return Plan(folder, self._write_weights, publish, find=self._find)
        return self._plan(self._final_path(), is_alone=not info.together)

    def _write_weights(self, folder: Path) -> Path:
        trainer = self._trainer
        written = folder / f"rescued-weights-{trainer.state.global_step}"
        with lone_saver.as_main_process():
            trainer._save(str(written), checkpoints.weights_of(trainer.model))
        (written / "NOT_A_CHECKPOINT.txt").write_text(checkpoints.ONLY_WEIGHTS_NOTE)
        return written

    # A stop

    def stop(self, log_save_evaluate: Callable[[], Any], loss_sum: Any, ends_step: bool) -> None:
        """Stands for ``_maybe_log_save_evaluate``, once the ranks have agreed to stop.

        Trainer calls that at the end of each step, and again at the end of an epoch. A resumed run
        repeats neither call, so all that they have to do is done before the stop.
        """
        trainer = self._trainer
        if self._has_stopped:
            return  # With on_stop="return", Trainer takes the stop for the end of an epoch.

        def save(*_: object, **__: object) -> None:
            self._save_for_stop(loss_sum)

        def save_first(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            save()  # The launcher may not wait for an evaluation.
            self._note_finished(self._final_path(), is_enough=False)  # It lacks the evaluation.
            return plain(*args, **kwargs)

        # Trainer's own save would overwrite a good checkpoint in place, just when a kill is near.
        with wrapped([(trainer, "_evaluate", save_first), (trainer, "_save_checkpoint", save)]):
            log_save_evaluate()

        control = trainer.control
        is_last_of_epoch = float(trainer.state.epoch or 0).is_integer() or control.should_epoch_stop
        if ends_step and (is_last_of_epoch or control.should_training_stop):
            return
        save()
        if control.should_training_stop:
            return  # The run is complete anyway, and so it may look finished.
        if self._run.exits_on_stop:
            raise Stopped
        self._has_stopped = True
        control.should_training_stop = True

    def _save_for_stop(self, loss_sum: Any) -> None:
        trainer = self._trainer
        self._health.options.compare_replicas(trainer.model_wrapped)
        self._health.spikes.gather(trainer.accelerator)
        final = self._final_path()
        plan = self._plan(final, is_alone=False, losses=self._losses(loss_sum))
        self._run.save_for_stop(trainer.accelerator, plan)
        self._note_finished(final)

    def _losses(self, loss_sum: Any) -> Losses:
        trainer = self._trainer
        team = team_of(trainer.accelerator)
        own: dict[Key, float] = {team.rank: loss_sum.item()}
        sums = add_up(team, "the losses so far", lambda: own, self._health.options.seconds)
        return Losses(
            first_step=self._log.first_step or 0,
            last_logged_step=trainer._globalstep_last_logged,
            logged_sum=trainer._total_loss_scalar,
            unlogged_sums=[sums[rank].total for rank in team.ranks if rank in sums],
            nonfinite_shares=list(self._log.nonfinite_shares.items()),
            health=self._health.counts(trainer.accelerator),
        )

    # Where a checkpoint goes

    def usual_path(self) -> Path:
        trainer = self._trainer
        return Path(trainer._get_output_dir(None), f"checkpoint-{trainer.state.global_step}")

    def _own(self) -> _Latest | None:
        """What this run has written, or begun to write, for the present step."""
        latest = self.latest
        if latest is not None and latest.step == self._trainer.state.global_step:
            return latest
        return None

    def _final_path(self) -> Path:
        own = self._own()
        if own is not None:
            return own.path
        usual = self.usual_path()
        return checkpoints.free_name(usual) if _has_state(usual) else usual

    def _find(self) -> Saved | None:
        own = self._own()
        if own is None or own.history_length != len(self._trainer.state.log_history):
            return None
        if not _has_state(own.path) or checkpoint_files.flaw_of(own.path) is not None:
            return None
        return Saved(f"found {own.path} written already", str(own.path), is_new=False)

    # The writing

    def _plan(self, final: Path, is_alone: bool, losses: Losses | None = None) -> Plan:
        trainer = self._trainer
        args = trainer.args
        usual = self.usual_path()
        own = self._own()

        def write(folder: Path) -> Path:
            written = folder / usual.name
            if is_alone:
                with lone_saver.as_main_process():
                    _write(trainer, self._plain_save, written, final)
                _write_random_states(trainer, written)
            else:
                _write(trainer, self._plain_save, written, final)
            if is_alone or args.should_save:
                spikes = self._health.spikes.state()
                self._log.write(written, trainer.state.global_step, spikes, losses)
            return written

        def publish(written: Path) -> Saved:
            if not _has_state(written):
                raise IncompleteCheckpoint(f"Trainer wrote no {_STATE_FILE}")
            path = final
            if own is not None or not _has_state(final):
                # Replace what is there, since a resume would pick a broken checkpoint. If it was
                # finished, keep the files that callbacks may have added to it.
                is_finished = own is not None and own.is_finished
                checkpoints.replace(written, final, keeps_extras=is_finished)
            else:
                path = checkpoints.publish(written, usual)
            if path == usual:
                return Saved(f"saved {path}", str(path))
            return Saved(
                f"saved {path}. An earlier run has the usual name, so give a resume this path",
                str(path),
            )

        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        return Plan(
            final.parent,
            write,
            publish,
            is_sharded=is_sharded and not args.save_on_each_node,
            publishes=args.should_save,
            find=self._find,
        )


def _finish_step(trainer: Any) -> None:
    """Count a step whose update was done, but which the loop had not counted yet."""
    trainer.state.global_step += 1
    # The scheduler has been put back to the moment of the update. One that needs a metric, as
    # ReduceLROnPlateau does, steps after an evaluation instead.
    if not hasattr(trainer.lr_scheduler, "num_bad_epochs"):
        trainer.lr_scheduler.step()


def _has_state(checkpoint: Path) -> bool:
    state_file = checkpoint / _STATE_FILE
    return state_file.is_file() and not checkpoint_files.is_cut_short(state_file)


def _write(trainer: Any, save: Callable[..., Any], written: Path, final: Path) -> None:
    """Have Trainer write into the hidden stage folder, where it deletes no older checkpoint."""
    wrappings: list[Wrapping] = [
        (trainer, "_get_output_dir", lambda *args, **kwargs: str(written.parent)),
        (trainer, "_push_from_checkpoint", do_nothing),
    ]
    saves_only_model = trainer.args.save_only_model
    trainer.args.save_only_model = False  # The run must be able to resume from this checkpoint.
    try:
        with wrapped(wrappings):
            save(trainer.model_wrapped, None)
    finally:
        trainer.args.save_only_model = saves_only_model

    if trainer.state.best_model_checkpoint == str(written):
        trainer.state.best_model_checkpoint = str(final)
        if trainer.args.should_save:
            trainer.state.save_to_json(str(written / _STATE_FILE))


def _write_random_states(trainer: Any, checkpoint: Path) -> None:
    """Give every rank this one's random state, since the others' are lost.

    Trainer starts all ranks from one seed, so this is often just what they had.
    """
    args = trainer.args
    trainer._save_rng_state(str(checkpoint))
    own_file = checkpoint / f"rng_state_{args.process_index}.pth"
    states = torch.load(own_file, weights_only=False)  # This process has just written it.

    # Trainer saves a list with the state of each device that it sees, but a rank draws only from
    # its own device. The other entries are still as they were at the start.
    own_index = args.local_process_index if args.device.index is None else args.device.index
    for kind, state in states.items():
        if isinstance(state, list) and own_index < len(state):
            states[kind] = [state[own_index]] * len(state)

    for rank in range(args.world_size):
        torch.save(states, checkpoint / f"rng_state_{rank}.pth")
