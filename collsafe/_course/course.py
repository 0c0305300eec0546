"""The loop of ``steps``: agree on what comes next, and give that to the user's code.

Each turn begins with a vote of all ranks. That is the exchange in which they fetch a batch, or an
empty one if a batch is given again. So the ranks are level whenever a step is given.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from collsafe._course.feed import Feed
from collsafe._course.window import Entry, Outcome, Window
from collsafe._kept.notes import Origin
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.options import StepOptions
from collsafe._recovery.policy import Retry, Skip
from collsafe._recovery.retrying.series import Go, Series
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._recovery.step import Step
from collsafe._runtime import journal
from collsafe._settings import log

# Its generator lies around no code of the user's, but calls the user's loader.
__protected__ = False


class Giving:
    """One step, as it is handed to the user's code."""

    def __init__(self, entry: Entry, go: Go, batch: Any) -> None:
        self.entry = entry
        self.go = go
        self._batch = [batch]
        self.outcome: Outcome | None = None
        """None until the ``with`` statement has ended."""
        self.has_dropped_gradients = False
        self._step: Step | None = None

    @property
    def is_repeatable(self) -> bool:
        """Whether the options may have it given again."""
        return self.go.block.may_retry

    def open(self, caller: FrameType, step: Step) -> Any:
        """Enter the block, and return the batch."""
        self._step = step
        self.go.block.open(caller, step)
        # No variable keeps the batch, so that the body can free it.
        if self.go.notes is not None:
            self.go.notes.add(self._batch[0], Origin.NOTE)
        return self._batch.pop()

    def close(self, error: BaseException | None) -> bool | None:
        """Returns what ``__exit__`` is to return, or raises."""
        try:
            is_swallowed = self.go.block.close(error)
        finally:
            del error  # This frame joins the traceback, and must not form a cycle with it.
        self._note_outcome()
        return is_swallowed

    def _note_outcome(self) -> None:
        assert self._step is not None
        decision = self.go.block.decision
        self.has_dropped_gradients = self._step.gradients_dropped
        if isinstance(decision, Retry):
            self.outcome = Outcome.UNFINISHED
        elif not isinstance(decision, Skip):
            self.outcome = Outcome.PASSED
        elif self.has_dropped_gradients:
            self.outcome = Outcome.SKIPPED_WITH_WINDOW
        else:
            self.outcome = Outcome.SKIPPED


class Course:
    """A loop that keeps nothing, and so gives again only the batch that is being retried."""

    def __init__(self, feed: Feed, target: object, options: StepOptions, style: RetryStyle) -> None:
        self.feed = feed
        self.target = target
        self.options = options
        self.style = style
        self.team = team_of(target)
        self.window = Window()
        self._steps_before = journal.run().finished_steps

    def run(self) -> Generator[Giving, None, None]:
        try:
            self._begin()
            while self._agree_on_next():
                entry = self.window.current
                if entry is None:
                    continue  # An epoch has ended.
                if entry.record.outcome.is_skip:
                    self._pass_over(entry)
                else:
                    yield from self._give(entry)
        finally:
            for entry in self.window.entries:
                self._warn_if_unfinished(entry)
                entry.forget_tries()
            try:
                self._end()
            finally:
                self.feed.close(self.team.is_spoiled())

    def _agree_on_next(self) -> bool:
        """Returns False once all batches have been given for the last time."""
        while True:
            self._before_vote()
            self._vote()
            if not self._rewinds():
                return self.window.current is not None or not self.feed.is_over

    def _vote(self) -> None:
        entry = self.window.current
        if entry is None and not self.feed.is_over:
            entry = self._fetch()
            if entry is not None:
                self.window.entries.append(entry)
        else:
            number = "the end" if entry is None else f"batch {entry.record.index}"
            add_up(self.team, f"steps(), {number} once more", dict, is_rare=True)

    def _give(self, entry: Entry) -> Generator[Giving, None, None]:
        if entry.goes is None:
            entry.series = entry.series or Series(self.style)
            entry.goes = entry.series.goes(self.target, self._options_for(entry))
            entry.go = next(entry.goes)
        if not journal.run().is_in_step:
            journal.run().finished_steps = self._steps_before + entry.record.index
        entry.record.outcome = Outcome.UNFINISHED
        with self._giving(entry), entry.turns.body_of(entry.record.setting):
            giving = self._make_giving(entry)
            yield giving
        self._after_giving(giving)

    def _make_giving(self, entry: Entry) -> Giving:
        assert entry.go is not None
        return Giving(entry, entry.go, self._batch_of(entry))

    def _batch_of(self, entry: Entry) -> Any:
        turn = entry.record.setting.turn
        if turn.is_padding:
            return entry.turns.padding(turn)
        # Without torch a retry has only this batch to give again.
        return entry.held[0] if self.options.policy.retry else entry.held.pop()

    def _after_giving(self, giving: Giving) -> None:
        entry = giving.entry
        if giving.outcome is None:
            # The program has left the step out, as by ``continue``, or has caught its error.
            entry.forget_tries()
        else:
            self._advance_tries(entry)
        entry.record.outcome = giving.outcome or Outcome.PASSED
        if entry.record.outcome is not Outcome.UNFINISHED:
            self.window.cursor += 1

    def _advance_tries(self, entry: Entry) -> None:
        if entry.goes is not None:
            entry.go = next(entry.goes, None)
        if entry.go is None:
            entry.goes = None

    def _warn_if_unfinished(self, entry: Entry) -> None:
        is_retry_due = entry.go is not None and isinstance(entry.go.block.decision, Retry)
        if is_retry_due and self.team.rank == self.team.ranks[0]:
            log.warning(
                "collsafe: the loop over steps was left when a retry was due, so batch %d was not "
                "trained on. After the step's block, write: if step.error: continue",
                entry.record.index,
            )

    # What a loop that keeps more adds

    def _begin(self) -> None:
        """Before the first vote."""

    def _before_vote(self) -> None:
        self.window.drop_finished()

    def _fetch(self) -> Entry | None:
        return self.feed.fetch()

    def _rewinds(self) -> bool:
        """After a turn's vote: go back to the window's start if that is due, and say so."""
        return False

    def _pass_over(self, entry: Entry) -> None:
        """A rewound window has come to a batch that was skipped."""
        self.window.cursor += 1

    def _options_for(self, entry: Entry) -> StepOptions:
        return self.options._replace(checks_earlier_gradients=bool(self.options.policy.retry))

    def _giving(self, entry: Entry) -> AbstractContextManager[object]:
        """The context in which the user's code has a step."""
        return contextlib.nullcontext()

    def _end(self) -> None:
        """However the loop has ended."""
