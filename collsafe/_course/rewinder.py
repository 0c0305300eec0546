"""A loop that can go back to the start of its window, and so can retry any of its micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from collsafe._course.batches import KeptBatch
from collsafe._course.belongings import Belongings
from collsafe._course.course import Course, Giving
from collsafe._course.feed import Feed
from collsafe._course.snapshot import Snapshot, Snapshots
from collsafe._course.window import Entry, Outcome
from collsafe._protocol.causes import message_of
from collsafe._protocol.sums import Key
from collsafe._protocol.text import first_line
from collsafe._recovery.exchange import add_up
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._step.tracking.observer import BackwardCall, LoopObserver
from collsafe._step.tracking.tracker import tracker
from collsafe._torch import survey
from collsafe._torch.internals import is_traced, never_compiled

__protected__ = False

_MAX_ENTRIES = 4096
_MAX_DEVICE_BYTES = 2**30
"""How much device memory the batches of one window may hold. A sound run must still fit."""
_STEPS_WITH_CLONES = 2
"""The first steps get copies of their tensors, to learn whether the loop writes to its batches."""

_TOO_LONG = "the batches since the last update are too many to keep"
_WRITTEN = "the step has written to its batch, which earlier steps have not"
_PENDING = "gradients from before the last update are waiting for the next"


@dataclass
class Start:
    """The start of a window."""

    snapshot: Snapshot | None
    obstacle: str = ""
    """Why the window cannot be rewound, or ""."""
    has_idle_gradients: bool = False
    """Whether an optimizer had gradients and had not stepped. They may or may not be wanted."""


class Rewinder(Course, LoopObserver):
    """Follows the passes and updates, to know where a window ends."""

    def __init__(
        self,
        feed: Feed,
        target: object,
        options: StepOptions,
        style: RetryStyle,
        state: Sequence[object],
    ) -> None:
        super().__init__(feed, target, options, style)
        self.belongings = Belongings(target, state)
        self.snapshots = Snapshots(self.belongings)
        self.start = Start(None, "the loop has not begun")
        self.must_rewind = False
        self._lacks_gradients = False
        """Whether a failure has cost the gradients of the entries before the cursor."""
        self._passes = 0
        """The backward passes since the last update."""
        self.stepped: list[object] = []
        """The optimizers that have stepped in this window, once for each time."""
        self._has_accumulated = False
        self._writes_to_batches = False
        self._given_count = 0
        self._fresh: Entry | None = None
        """The entry that has just been fetched, if nothing has happened since."""
        self._hooks = contextlib.ExitStack()

    def _begin(self) -> None:
        tracker.install()
        for optimizer in self.belongings.optimizers:
            handle = optimizer.register_step_post_hook(self._make_hook(self._after_update))
            self._hooks.callback(handle.remove)

    @staticmethod
    def _make_hook(act: Any) -> Any:
        @never_compiled
        def hook(optimizer: object, args: object, kwargs: object) -> None:
            if not is_traced():
                act(optimizer)

        return hook

    def _end(self) -> None:
        self._hooks.close()
        self.start = Start(None, "the loop is over")

    # What the step does

    def before_backward(self, call: BackwardCall) -> None:
        self._passes += 1

    def before_update(self, updater: object) -> None:
        if all(updater is not optimizer for optimizer in self.belongings.optimizers):
            self._note_unknown_update(updater)

    def _note_unknown_update(self, updater: object) -> None:
        self.start.obstacle = f"a {type(updater).__name__} has stepped that steps was not given"
        self._passes = 0
        self.stepped.append(updater)

    def _after_update(self, optimizer: object) -> None:
        self._passes = 0
        self.stepped.append(optimizer)

    # The start of a window

    def _before_vote(self) -> None:
        if not self.must_rewind:
            self._adopt(self._next_start())

    def _next_start(self) -> Start | None:
        """The start of a new window, if one begins here."""
        if not self.stepped and self.window.current is not None:
            return None
        is_pending = bool(self._passes) and any(
            gradient is not None for gradient in self.belongings.gradients()
        )
        if is_pending and not self.stepped:
            self._has_accumulated = True
            return None
        if is_pending:
            return Start(None, _PENDING)
        if self.belongings.limit or not self._needs_snapshot():
            return Start(None, self.belongings.limit or "the loop has not accumulated so far")
        try:
            return Start(self.snapshots.take(), "", self._has_idle_gradients())
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(message_of(error))}"
            self.belongings.limit = f"the loop's state cannot be copied ({reason})"
            return Start(None, self.belongings.limit)

    def _needs_snapshot(self) -> bool:
        """A loop whose windows have one batch needs none, since a step's block puts that back."""
        return self._has_accumulated or self._given_count == 0

    def _has_idle_gradients(self) -> bool:
        if not self.stepped:
            return self.start.has_idle_gradients
        idle = [found for found in self.belongings.optimizers if found not in self.stepped]
        weights = (weight for optimizer in idle for weight in survey.parameters_of(optimizer))
        return any(weight.grad is not None for weight in weights)

    def _adopt(self, start: Start | None) -> None:
        if start is not None:
            self.start = start
            self.window.drop_finished()
            self.stepped = []
            self._passes = int(start.obstacle == _PENDING)
            self._lacks_gradients = False
        if self.start.obstacle and self.window.current is None:
            self.window.drop_finished()  # They could not be given again.

    # Giving

    def _fetch(self) -> Entry | None:
        entry = self.feed.fetch()
        if entry is not None:
            self._note_fetched(entry)
        return entry

    def _note_fetched(self, entry: Entry) -> None:
        self.keep_batch(entry)
        entry.record.position = self.snapshots.position()
        entry.record.memory = entry.turns.memory()
        self._fresh = entry

    def keep_batch(self, entry: Entry) -> None:
        clones = self._writes_to_batches or self._given_count < _STEPS_WITH_CLONES
        entry.held = [KeptBatch(batch, clones) for batch in entry.held]

    def _batch_of(self, entry: Entry) -> Any:
        if entry.record.setting.turn.is_padding:
            return super()._batch_of(entry)
        return entry.held[0].give()

    def _options_for(self, entry: Entry) -> StepOptions:
        can_rewind = not (self.start.obstacle or self.start.has_idle_gradients)
        if can_rewind and self.window.cursor:
            return self.options
        return super()._options_for(entry)

    @contextlib.contextmanager
    def _giving(self, entry: Entry) -> Iterator[None]:
        if entry is not self._fresh:
            self._return_to(entry)
        self._fresh = None
        self._given_count += 1
        tracker.loop_observers = (*tracker.loop_observers, self)
        try:
            yield
        finally:
            tracker.loop_observers = tuple(
                observer for observer in tracker.loop_observers if observer is not self
            )

    def _return_to(self, entry: Entry) -> None:
        record = entry.record
        if record.position is not None and record.memory is not None:
            self.snapshots.put_position(record.position)
            entry.turns.recall(record.memory, self.belongings.syncing_wrappers(), with_news=False)

    def _after_giving(self, giving: Giving) -> None:
        entry = giving.entry
        for batch in entry.held:
            self._writes_to_batches |= batch.was_written
            batch.let_go_of_given()
        self.start.obstacle = self.start.obstacle or self.window_obstacle()
        if giving.outcome is not Outcome.PASSED:
            for adapter in self.belongings.adapters:
                adapter.forget_place()
        if giving.has_dropped_gradients:
            self._passes = 0
            self._lacks_gradients = giving.outcome is Outcome.UNFINISHED and self.window.cursor > 0
        super()._after_giving(giving)
        if giving.outcome is Outcome.UNFINISHED and entry.go is not None:
            self._prepare_retry(entry)

    def window_obstacle(self) -> str:
        """Why the window's batches could not be given again, or ""."""
        entries = self.window.entries
        recent = entries[max(0, self.window.cursor - 1) : self.window.cursor + 1]
        if any(batch.is_lost for entry in recent for batch in entry.held):
            return _WRITTEN
        sizes = [batch.device_bytes for entry in recent for batch in entry.held]
        is_too_large = len(entries) > 1 and len(entries) * max(sizes, default=0) > _MAX_DEVICE_BYTES
        return _TOO_LONG if len(entries) > _MAX_ENTRIES or is_too_large else ""

    def _prepare_retry(self, entry: Entry) -> None:
        assert entry.go is not None
        is_lost = any(batch.is_lost for batch in entry.held)
        if self.window.cursor and entry.go.is_check and not self.start.obstacle:
            # A check compares the gradients of this batch alone.
            self.snapshots.drop_gradients()
            self._lacks_gradients = True
        elif self._lacks_gradients or is_lost:
            self.must_rewind = True

    # Rewinding

    def _rewinds(self) -> bool:
        if not self.must_rewind:
            return False
        add_up(self.team, "steps(), back to the last update", self._rewind, is_rare=True)
        return True

    def _rewind(self) -> dict[Key, float]:
        if self.start.obstacle or self.start.snapshot is None:
            raise RuntimeError(
                "The batches since the last update cannot be given again, since "
                f"{self.window_obstacle() or self.start.obstacle}."
            )
        self.snapshots.put(self.start.snapshot, with_gradients=True)
        self.window.cursor = 0
        self._passes = 0
        self._fresh = None
        self.stepped = []
        self.must_rewind = False
        self._lacks_gradients = False
        return {}

    def _pass_over(self, entry: Entry) -> None:
        self._return_to(entry)
        if entry.record.outcome is Outcome.SKIPPED_WITH_WINDOW:
            self.snapshots.drop_gradients()
            self._passes = 0
        super()._pass_over(entry)
