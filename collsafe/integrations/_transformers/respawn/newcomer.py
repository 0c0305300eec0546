"""A newcomer's way from its meeting to its mark, at which it takes over."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from collsafe._protocol.messages import Verdict
from collsafe._respawn import notices
from collsafe._step.tracking.tracker import tracker
from collsafe.integrations._shared.wrapping import do_nothing, wrapped
from collsafe.integrations._transformers.respawn.marks import Mark, Marks
from collsafe.integrations._transformers.respawn.update import Update

_OTHER_BATCHES = "its loader gives other batches than the lost rank's did. Seed the data"
_DRAWN = "the random numbers that its optimizer drew in the interrupted update are lost"


class Newcomer:
    """Each worker has one. In a first worker it is never behind, and does nothing."""

    def __init__(self, marks: Marks, update: Update) -> None:
        self._marks = marks
        self._member = marks.member
        self._trainer = marks.trainer
        self._update = update
        self.is_behind = False
        """Whether it has met the others, and has yet to take over at its mark."""
        self.may_call_back = False
        self.run_up = contextlib.ExitStack()
        self._donor = -1
        self._has_same_batches = True
        self.arrival: notices.Arrival | None = None
        """It is set until its replicas have been compared."""

    def follow(self, mark: Mark, donor: int) -> None:
        """It has got the model. ``mark`` is its predecessor's latest."""
        self._marks.latest = mark
        self._marks.began_at = mark.began_at
        self._marks.reading.follow(mark.trail)
        self._member.catch_up_seconds = mark.trail.seconds
        self._donor = donor
        self.is_behind = True

    def read_up(self, iterator: Iterator[Any]) -> None:
        self._has_same_batches = self._marks.reading.read_up(iterator)

    def repeat_start(self, epoch: int, loader: object) -> bool:
        """Returns whether this is the epoch of the mark."""
        trainer = self._trainer
        mark = self._marks.latest
        assert mark is not None
        if epoch == mark.trail.epoch:
            self._marks.reading.repeat_evaluations()

        def greet() -> None:
            self.may_call_back = True
            try:
                handler = trainer.callback_handler
                handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            finally:
                self.may_call_back = False

        self._marks.reading.repeat_start(epoch, loader, greet)
        return epoch == mark.trail.epoch

    def begin_run_up(self, begin_window: Callable[..., Any]) -> Any:
        assert self._marks.latest is not None
        batches: list[object] = [{}] * self._marks.latest.trail.size
        self.run_up.enter_context(wrapped([(self._trainer.optimizer, "step", do_nothing)]))
        return begin_window(lambda: (batches, None))

    def take_over_at_update(self) -> None:
        assert self._update.outcome is not None
        self.run_up.close()
        after, has_stepped, has_drawn = self._update.outcome.thaw()
        # The checkpoint's place is that of the step's start, and the update has followed it.
        keepers = [step.keeper for step in tracker.thread.open_steps if step.keeper is not None]
        for keeper in keepers:
            keeper.updates -= has_stepped
        self.take_over()
        self._marks.progress.put_after_update(after)
        for keeper in keepers:
            keeper.updates += has_stepped
        if has_drawn and self.arrival is not None:
            self.arrival.caveats.append(_DRAWN)

    def take_over(self) -> None:
        member = self._member
        mark = self._marks.latest
        assert mark is not None and member.summons is not None
        self._marks.put(mark)
        self._marks.guard.mark_checkpoint_place()
        self.is_behind = False

        loss = Verdict((member.own_departure().cause(),))
        arrival = notices.Arrival(self._marks.team.rank, loss, member.summons.died_at, self._donor)
        if not self._has_same_batches:
            arrival.caveats.append(_OTHER_BATCHES)
        if member.set_up.tape.gap:
            gap = member.set_up.tape.gap
            arrival.caveats.append(f"the result of the collective at {gap} was too large to keep")
        arrival.caveats += self._marks.progress.caveats(mark.stage)
        self.arrival = arrival
