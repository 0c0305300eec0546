"""Run Trainer's loop over an epoch, mark each step's start, and enter the loop again at a mark."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from collsafe._respawn.member import Mode
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._step.tracking.tracker import tracker
from collsafe.integrations._transformers.respawn import limits
from collsafe.integrations._transformers.respawn.marks import Marks
from collsafe.integrations._transformers.respawn.meetings import Meetings
from collsafe.integrations._transformers.respawn.newcomer import Newcomer
from collsafe.integrations._transformers.respawn.update import Update

_IN_MEMORY = "a mark"
"""Stands for a checkpoint, without which Trainer does not begin in the midst of an epoch."""


class Epochs:
    """Each wrapper takes its method as ``plain``."""

    def __init__(
        self, marks: Marks, update: Update, newcomer: Newcomer, meetings: Meetings
    ) -> None:
        self._marks = marks
        self._member = marks.member
        self._trainer = marks.trainer
        self._update = update
        self._newcomer = newcomer
        self._meetings = meetings
        self._is_in_epoch = False
        self._must_go_back = False
        """Whether Trainer's loop is being entered again, at the latest mark."""
        self._resumes_at: int | None = None
        """The position at which it was last entered again, in this epoch."""
        self._until_first_step = contextlib.ExitStack()

    # An epoch

    def run(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._marks.votes:
            return plain(*args, **kwargs)
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        if self._newcomer.is_behind:
            if not self._newcomer.repeat_start(given["epoch"], given["train_dataloader"]):
                return None
        else:
            self._begin_epoch(given)
        self._marks.began_at = self._marks.began_at or given["start_time"]
        given["start_time"] = self._marks.began_at

        self._is_in_epoch = True
        try:
            while not self._runs_through(plain, given):
                self._go_back()
                given["train_dataloader"] = ()  # The iterator of the first entry has been kept.
        finally:
            self._is_in_epoch = False
            self._resumes_at = None
            self._marks.reading.end_epoch()
        return None

    def _begin_epoch(self, given: dict[str, Any]) -> None:
        checkpoint = given["resume_from_checkpoint"]
        skipped = 0
        if checkpoint is not None and given["epoch"] == given["epochs_trained"]:
            skipped = given["steps_trained_in_current_epoch"]
        self._marks.reading.begin_epoch(
            given["epoch"], given["train_dataloader"], skipped, checkpoint
        )

    def _runs_through(self, run_epoch: Callable[..., Any], given: dict[str, Any]) -> bool:
        """Returns False if a step was given up, since a rank is lost."""
        member = self._member
        if self._must_go_back or self._newcomer.is_behind:
            given = given | self._resume_at_mark(given["epoch"])
        try:
            run_epoch(**given)
        except (Exception, Unwind) as error:
            if member.mode is Mode.STEP and member.is_loss(error):
                return False
            raise
        finally:
            self._until_first_step.close()
            if member.mode is Mode.STEP:
                member.end_step()
        return True

    def _go_back(self) -> None:
        """Meet the newcomer, and return to the start of the step that was given up."""
        member = self._member
        assert self._marks.latest is not None
        member.withdraw_offer()
        tracker.thread.optimizer_steps.clear()  # One that its vote has left has no end.
        if not member.replace():
            raise member.stop()
        self._marks.put(self._marks.latest)
        self._marks.guard.mark_checkpoint_place()
        self._must_go_back = True

    def _resume_at_mark(self, epoch: int) -> dict[str, Any]:
        """The arguments that make Trainer begin with the step of the latest mark."""
        assert self._marks.latest is not None
        self._resumes_at = self._marks.latest.trail.position
        args = self._trainer.args
        self._until_first_step.callback(setattr, args, "ignore_data_skip", args.ignore_data_skip)
        args.ignore_data_skip = False
        return {
            "resume_from_checkpoint": _IN_MEMORY if self._resumes_at else None,
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": self._resumes_at,
        }

    def get_resumed_dataloader(self, plain: Callable[..., Any], loader: Any, count: int) -> Any:
        if self._resumes_at is None:
            return plain(loader, count)
        skipped = self._marks.reading.start.skipped
        return plain(loader, skipped) if self._newcomer.is_behind and skipped else loader

    def load_rng_state(self, plain: Callable[..., Any], checkpoint: str | None) -> None:
        if self._resumes_at is None:
            plain(checkpoint)
            if self._is_in_epoch:
                self._marks.reading.note_loaded_random_state()
        elif self._resumes_at == self._marks.reading.start.skipped and not self._newcomer.is_behind:
            # It is the first step after a real resume.
            plain(self._marks.reading.start.resumed_from)

    # The start of a step

    def begin_step(
        self,
        begin_window: Callable[..., Any],
        fetch: Callable[..., Any],
        iterator: Iterator[Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Stands for the guard's ``begin_window(fetch, iterator, ...)``, and returns the same."""
        member = self._member
        reading = self._marks.reading
        self._until_first_step.close()
        if self._marks.votes and not self._is_in_epoch:
            self._marks.stop_covering(limits.OWN_LOOP)
        if not (self._marks.votes and self._is_in_epoch):
            return begin_window(fetch, iterator, *args, **kwargs)

        if self._newcomer.is_behind:
            assert self._marks.latest is not None
            self._newcomer.read_up(iterator)
            if self._marks.latest.is_update:
                return self._newcomer.begin_run_up(begin_window)
            self._newcomer.take_over()
        elif self._must_go_back:
            self._must_go_back = False
        else:
            reading.begin_step(iterator)
            if reading.trail.has_run_out:
                # Trainer goes on asking for the steps that a loader with no length did not have.
                return begin_window(fetch, iterator, *args, **kwargs)
            self._mark_step()

        self._update.begin_step()
        member.begin_step(is_rehearsal=False)
        batches, items_in_window = begin_window(fetch, reading.batches(), *args, **kwargs)
        reading.note_size(len(batches))
        if reading.talks_in_each_fetch:
            self._marks.stop_covering(limits.TALKING_LOADER)
        if not batches:
            member.end_step()
        return batches, items_in_window

    def _mark_step(self) -> None:
        member = self._member
        if member.is_closed and self._marks.is_covering and not member.is_unsettled:
            member.close("")
        if self._marks.reading.trail.position % self._trainer.args.gradient_accumulation_steps:
            self._marks.stop_covering(limits.OWN_LOOP)
        self._marks.offer(gradient_norm=None)
        self._marks.vote("the start of a step")
        self._meetings.compare()
