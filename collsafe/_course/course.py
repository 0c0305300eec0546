"""The loop of ``steps``: agree on what comes next, and give that to the user's code.

Each turn begins with a vote of all ranks. That is the exchange in which they fetch a batch, or an
empty one if a batch is given again. So the ranks are level whenever a step is given.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from collsafe import _settings
from collsafe._course.feed import Feed
from collsafe._course.kept import BatchKeeper
from collsafe._course.window import Entry, Outcome, Window
from collsafe._kept.notes import Origin
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.options import StepOptions
from collsafe._recovery.policy import Retry, Skip
from collsafe._recovery.retrying.runs import RetryLoopError
from collsafe._recovery.retrying.series import Go, Series
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._recovery.step import Step
from collsafe._runtime import journal
from collsafe._runtime.cpython import frames
from collsafe._settings import log
from collsafe._step import tracked_step
from collsafe._step.restore.named import NamedPart

# Its generator lies around no code of the user's, but calls the user's loader.
__protected__ = False

WRITTEN = "a large tensor of a batch has been written to, unlike those of the first batches"
_LEFT_OUT = (
    "The loop has passed over batch {}, which was given once more, since a failure had cost its "
    "gradients. To resume, compare step.index with a number that stays the same during the loop."
)

_givers: list[Course] = []
"""The loops whose step is with the user's code, outermost first."""


def is_inside_a_loop() -> bool:
    return bool(_givers)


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
        self.is_over = False
        self.before_entry: Callable[[Giving], None] | None = None
        self.after_retried_exit: Callable[[], None] | None = None

    @property
    def is_retried(self) -> bool:
        """Whether its block has failed, and is going to be tried again."""
        return isinstance(self.go.block.decision, Retry) and not self.go.block.is_open

    @property
    def is_repeatable(self) -> bool:
        """Whether the options may have it given again."""
        return self.go.block.may_retry

    def open(self, caller: FrameType, step: Step) -> Any:
        """Enter the block, and return the batch."""
        self._step = step
        self.entry.was_entered = True
        if self.before_entry is not None:
            self.before_entry(self)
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
            self.has_dropped_gradients = self._step is not None and self._step.gradients_dropped
            del error  # This frame joins the traceback, and must not form a cycle with it.
        self._note_outcome()
        return is_swallowed

    def after_exit(self, caller: FrameType) -> None:
        """``caller`` has the ``with`` statement, and may not be what asks for the next step."""
        if self.is_retried:
            tracked_step.free_outputs_of_failed_steps(frames.variables(caller).values())
            if self.after_retried_exit is not None:
                self.after_retried_exit()

    @property
    def ending(self) -> Outcome:
        """The outcome, also of a step that the program has left out, or whose error it caught."""
        if self.outcome is not None:
            return self.outcome
        if self.go.block.decision is None:
            return Outcome.PASSED
        return Outcome.SKIPPED_WITH_WINDOW if self.has_dropped_gradients else Outcome.SKIPPED

    def let_go(self) -> None:
        """The turn is over. The program may hold on to the step, which must keep nothing alive."""
        self._batch = []
        self.is_over = True
        self._step = None
        self.before_entry = None
        self.after_retried_exit = None

    def _note_outcome(self) -> None:
        decision = self.go.block.decision
        if isinstance(decision, Retry):
            self.outcome = Outcome.UNFINISHED
        elif not isinstance(decision, Skip):
            self.outcome = Outcome.PASSED
        elif self.has_dropped_gradients:
            self.outcome = Outcome.SKIPPED_WITH_WINDOW
        else:
            self.outcome = Outcome.SKIPPED


class Course:
    """A loop that keeps no window, and so gives again only the batch that is being retried."""

    def __init__(self, feed: Feed, target: object, options: StepOptions, style: RetryStyle) -> None:
        self.feed = feed
        self.target = target
        self.options = options
        self.style = style
        self.team = team_of(target)
        self.window = Window()
        self._keeper = BatchKeeper()
        self._put_state_back: Callable[[], None] | None = None
        """While a retry is due: undoes what the loop does to its state outside the block."""
        self._steps_before = journal.run().finished_steps
        if is_inside_a_loop():  # This is an evaluation, whose batches are no steps of the run.
            self.options = options._replace(counts_in_journal=False)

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
                entry.release()
                entry.turns.close()
            self._put_state_back = None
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
            add_up(self.team, f"steps(), {number} once more", self._prepare_repeat, is_rare=True)

    def _prepare_repeat(self) -> dict[Key, float]:
        """It runs inside the vote, so that what only one rank finds is raised on all."""
        entry = self.window.current
        if entry is None:
            return {}
        if any(batch.is_lost(reads_values=True) for batch in entry.held):
            raise RuntimeError(f"Batch {entry.record.index} cannot be given again: {WRITTEN}.")
        if self._put_state_back is not None:
            self._put_state_back()
        return {}

    def _give(self, entry: Entry) -> Generator[Giving, None, None]:
        if entry.goes is None:
            entry.series = entry.series or Series(self._style_now())
            entry.goes = entry.series.goes(self.target, self._options_for(entry))
            entry.go = next(entry.goes)
        if self.options.counts_in_journal and not journal.run().is_in_step:
            journal.run().finished_steps = self._steps_before + entry.record.index
        entry.record.outcome = Outcome.UNFINISHED
        was_entered = entry.was_entered
        with self._giving(entry), entry.turns.body_of(entry.record.setting):
            giving = self._make_giving(entry)
            giving.before_entry = self._before_entry
            giving.after_retried_exit = self._after_retried_exit
            _givers.append(self)
            try:
                yield giving
            finally:
                _givers.remove(self)
                giving.let_go()
            if giving.is_retried or not giving.go.block.was_opened:
                entry.turns.body.void_turn()
        if was_entered and not giving.go.block.was_opened:
            raise RetryLoopError(_LEFT_OUT.format(entry.record.index))
        self._after_giving(giving)

    def _after_retried_exit(self) -> None:
        # The block has just put the state back to what it was at the entry.
        self._put_state_back = self._save_state()

    def _before_entry(self, giving: Giving) -> None:
        # The code before the block has run a second time, and may have stepped a scheduler.
        put_state_back = self._put_state_back
        self._put_state_back = None
        if put_state_back is not None:
            put_state_back()

    def _make_giving(self, entry: Entry) -> Giving:
        assert entry.go is not None
        return Giving(entry, entry.go, self._batch_of(entry))

    def _batch_of(self, entry: Entry) -> Any:
        turn = entry.record.setting.turn
        if turn.is_padding:
            return entry.turns.padding(turn)
        return entry.held[0].give() if self._keeps_batches else entry.held.pop()

    def _after_giving(self, giving: Giving) -> None:
        entry = giving.entry
        entry.record.outcome = giving.ending
        if giving.outcome is None:
            # The program has left the step out, as by ``continue``, or has caught its error.
            entry.forget_tries()
        else:
            self._advance_tries(entry)
        if self._keeps_batches and giving.outcome is Outcome.PASSED:
            self._keeper.learn_from([batch for near in self.window.recent for batch in near.held])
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
        entry = self.feed.fetch()
        if entry is not None:
            self._note_fetched(entry)
        return entry

    def _note_fetched(self, entry: Entry) -> None:
        if self._keeps_batches:
            self.keep_batch(entry)

    @property
    def _keeps_batches(self) -> bool:
        return bool(self.options.policy.retry) and not _settings.latest.disable

    def keep_batch(self, entry: Entry) -> None:
        entry.held = list(map(self._keeper.keep, entry.held))

    def _save_state(self) -> Callable[[], None]:
        """Returns a function that goes back to the present state."""
        return functools.partial(NamedPart(self.options.restore).discard, ())

    def _style_now(self) -> RetryStyle:
        return self.style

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
