"""One run of a trainer whose ranks can be replaced. It hands Trainer's calls to the other parts."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from collsafe._recovery import rechecks
from collsafe._respawn import joining, meeting, notices
from collsafe._respawn import member as members_home
from collsafe._respawn.member import Member, Mode
from collsafe._step.tracking.tracker import tracker
from collsafe.integrations._shared.wrapping import Wrapping
from collsafe.integrations._transformers.respawn import limits, saving
from collsafe.integrations._transformers.respawn.epochs import Epochs
from collsafe.integrations._transformers.respawn.marks import Guard, Marks
from collsafe.integrations._transformers.respawn.meetings import Meetings
from collsafe.integrations._transformers.respawn.newcomer import Newcomer
from collsafe.integrations._transformers.respawn.progress import Progress
from collsafe.integrations._transformers.respawn.update import Update


def cover_for(trainer: Any, guard: Guard, trial: object) -> Cover | None:
    """None without ``--respawn``, or where that cannot help. The log then says why."""
    member = members_home.member
    if member is None or member.pid != os.getpid():
        return None
    if member.is_setting_up:
        limit = limits.before_set_up(trainer, trial)
        if not limit:
            return Cover(trainer, guard, member)
        member.close("")
    elif member.contact is not None:
        limit = limits.LATER_RUN
    else:
        return None  # The log has given a reason already.
    if trainer.args.process_index == 0:
        notices.cannot_help(limit)
    return None


class Cover:
    """All that the guard sees. Each wrapper takes its method as ``plain``."""

    def __init__(self, trainer: Any, guard: Guard, member: Member) -> None:
        self._trainer = trainer
        self._member = member
        self._marks = Marks(trainer, guard, member)
        self._update = Update(self._marks)
        self._newcomer = Newcomer(self._marks, self._update)
        self._meetings = Meetings(self._marks, self._update, self._newcomer)
        self._epochs = Epochs(self._marks, self._update, self._newcomer, self._meetings)

    @property
    def is_running_up(self) -> bool:
        return self._newcomer.is_behind

    # The run

    def wrappings(self) -> list[Wrapping]:
        trainer = self._trainer
        return [
            (trainer.callback_handler, "call_event", self._call_event),
            (trainer, "_run_epoch", self._epochs.run),
            (trainer, "get_resumed_dataloader", self._epochs.get_resumed_dataloader),
            (trainer, "get_eval_dataloader", self._marks.reading.get_eval_dataloader),
            (trainer, "_load_rng_state", self._epochs.load_rng_state),
            (trainer, "_clip_grad_norm", self._unless_behind(None)),
            (trainer, "_get_grad_norm", self._get_grad_norm),
            (trainer, "_track_num_input_tokens", self._unless_behind(None)),
            (trainer, "floating_point_ops", self._unless_behind(0)),
            (trainer, "_evaluate", self._unless_behind({})),
            (trainer, "_finalize_training", self._finalize_training),
        ]

    def _unless_behind(self, result: object) -> Callable[..., Any]:
        def around(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return result if self._newcomer.is_behind else plain(*args, **kwargs)

        return around

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Put this around the run's block."""
        member = self._member
        try:
            yield
        except Exception as error:
            if member.birth and (self._newcomer.is_behind or not self._meetings.has_model):
                member.give_up_as_newcomer(f"it has raised {error!r} before it had caught up")
            raise
        finally:
            self._newcomer.run_up.close()
            tracker.loop_observers = tuple(
                observer for observer in tracker.loop_observers if observer is not self._update
            )
            member.close("the training is over")

    def _call_event(self, plain: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(plain, event, *args, **kwargs)
        if event == "on_train_begin":
            return self._begin(call)
        if self._newcomer.is_behind and event == "on_optimizer_step":
            self._newcomer.take_over_at_update()
            return call()
        if self._newcomer.is_behind:
            return call() if self._newcomer.may_call_back else self._trainer.control
        if not self._marks.votes:
            return call()

        if event == "on_epoch_begin":
            with self._marks.reading.greeting():
                return call()
        if event == "on_pre_optimizer_step":
            self._trainer.control = call()
            self._update.begin()
            return self._trainer.control
        if event == "on_optimizer_step":
            self._update.end()
        elif event == "on_epoch_end" and self._member.mode is Mode.STEP:
            self._marks.stop_covering(limits.NO_UPDATE)
        return call()

    def _begin(self, tell_callbacks: Callable[[], Any]) -> Any:
        member = self._member
        trainer = self._trainer
        marks = self._marks
        if not member.is_setting_up:
            return tell_callbacks()
        if member.life.is_newcomer:
            # A spare must not open a second run in a logger.
            joining.await_summons(member)
        trainer.control = tell_callbacks()

        limit = limits.after_set_up(trainer)
        try:
            marks.progress = Progress(trainer, marks.guard, tuple(marks.guard.options.restore))
        except Exception as error:
            limit = limit or f"the trainer's state cannot be copied ({error!r})"
        else:
            belongings = marks.progress.belongings
            self._meetings.holders, why_no_holders = belongings.holders(marks.team.ranks)
            limit = limit or belongings.limit or why_no_holders
        marks.votes = joining.begin(
            member, marks.team, limit, lambda: meeting.take_part(member, self._meetings)
        )
        if marks.votes:
            tracker.loop_observers = (*tracker.loop_observers, self._update)
        return trainer.control

    def _finalize_training(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._newcomer.is_behind:
            self._member.give_up_as_newcomer("its training has ended before it had caught up")
        # A survivor that has loaded the best model has no longer the one that a newcomer needs.
        self.finish()
        call = inspect.signature(plain).bind(*args, **kwargs)
        if self._marks.began_at and "start_time" in call.arguments:
            call.arguments["start_time"] = self._marks.began_at
        return plain(*call.args, **call.kwargs)

    def finish(self) -> None:
        """All ranks call it, at a place from which no rank is going to be replaced."""
        if not self._marks.votes:
            return
        self._marks.vote("the end of the training")
        self._marks.votes = False
        self._member.close("the training is over")
        self._meetings.compare(is_last=True)

    # A step

    def begin_step(self, begin_window: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands for the guard's ``begin_window``, and returns the same."""
        return self._epochs.begin_step(begin_window, *args, **kwargs)

    def note_failure(self) -> None:
        """A micro-batch has been put back, which may have changed DDP's buckets."""
        if self._marks.votes:
            for adapter in self._marks.progress.belongings.adapters:
                adapter.forget_place()

    def _get_grad_norm(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._newcomer.is_behind:
            assert self._marks.latest is not None and self._marks.latest.gradient_norm is not None
            return self._marks.latest.gradient_norm.thaw()
        self._update.gradient_norm = plain(*args, **kwargs)
        return self._update.gradient_norm

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Put this around an evaluation. A newcomer would not know that rechecks are due in it."""
        return rechecks.put_off() if self._marks.votes else contextlib.nullcontext()

    def saving(self, checkpoint: Path) -> contextlib.AbstractContextManager[None]:
        """Put this around a checkpoint of Trainer's own."""
        if self._newcomer.arrival is None:
            return contextlib.nullcontext()
        return saving.once_more(self._trainer, checkpoint)
