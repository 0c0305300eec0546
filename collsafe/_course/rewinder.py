"""A loop that can go back to the start of its window, and so can retry any of its micro-batches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from collsafe._course.belongings import Belongings
from collsafe._course.course import WRITTEN, Course, Giving
from collsafe._course.feed import Feed
from collsafe._course.leftovers import Leftovers
from collsafe._course.rhythm import Rhythm
from collsafe._course.snapshot import Snapshot, Snapshots
from collsafe._course.window import Entry, Outcome
from collsafe._protocol.causes import message_of
from collsafe._protocol.sums import Key
from collsafe._protocol.text import first_line
from collsafe._recovery.exchange import add_up
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.runs import RetryLoopError
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._step.tracking.observer import BackwardCall, LoopObserver
from collsafe._step.tracking.tracker import tracker
from collsafe._torch import survey
from collsafe._torch.internals import is_traced, never_compiled

__protected__ = False

_MAX_ENTRIES = 4096
_MAX_DEVICE_BYTES = 2**30
"""How much device memory the batches of one window may hold. A sound run must still fit."""
_WINDOWS_WITH_SNAPSHOTS = 4
"""The first windows may be short, as after a resume or a skip, in a loop that does accumulate."""

_TOO_LONG = "the batches since the last update are too many to keep"
_PENDING = "gradients from before the last update are waiting for the next"
_IDLE = "an optimizer has gradients from before them"
_NOT_ACCUMULATED = "the loop had not accumulated gradients so far"
_CANNOT_REWIND = "the batches since the last update cannot be given again, since {}"
_UPDATE_BEFORE_RETRY = (
    "An optimizer steps after a block that has failed and is going to be retried. "
    "After the step's block, write: if step.error: continue"
)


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
        self._passed_count = 0
        self._why_batches_lost = ""
        """It may differ between the ranks, and so must decide nothing outside a vote."""
        self._leftovers = Leftovers(self.belongings)
        self._rhythm = Rhythm()
        self._present: Giving | None = None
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
        if not self._passes and self.start.snapshot is not None:
            self._leftovers.before_first_pass()
        self._passes += 1

    def before_update(self, updater: object) -> None:
        giving = self._present
        if giving is not None and giving.is_retried:
            self._empty_update(updater, giving)
            return
        if giving is not None and not self.stepped:
            self._rhythm.check_update(giving.entry, self.feed.may_end_epoch)
        if all(updater is not optimizer for optimizer in self.belongings.optimizers):
            self._note_unknown_update(updater)

    def _empty_update(self, updater: object, giving: Giving) -> None:
        """The loop updates after the block, and has not asked whether that has failed."""
        # Those of torch pass over each weight that has no gradient.
        is_torchs = type(updater).__module__.startswith("torch.optim.")
        is_known = any(updater is optimizer for optimizer in self.belongings.optimizers)
        obstacle = self._why_no_rewind()
        if obstacle == _NOT_ACCUMULATED and (giving.has_dropped_gradients or not self._passes):
            obstacle = ""  # There is nothing to lose.
        if obstacle or not (is_torchs and is_known):
            raise RetryLoopError(_UPDATE_BEFORE_RETRY)
        self.snapshots.drop_gradients()
        self._passes = 0
        self._lacks_gradients = self.window.cursor > 0

    def _note_unknown_update(self, updater: object) -> None:
        self.start.obstacle = f"a {type(updater).__name__} has stepped that steps was not given"
        self._passes = 0
        self.stepped.append(updater)

    def _after_update(self, optimizer: object) -> None:
        if self._present is not None and self._present.is_retried:
            return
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
        if self.belongings.limit:
            return Start(None, self.belongings.limit)
        is_pending = bool(self._passes) and any(
            gradient is not None for gradient in self.belongings.gradients()
        )
        if is_pending and not self.stepped:
            self._has_accumulated = True
            return None
        if is_pending:
            return Start(None, _PENDING)
        if not self._needs_snapshot():
            return Start(None, _NOT_ACCUMULATED)
        try:
            return Start(self.snapshots.take(), "", self._has_idle_gradients())
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(message_of(error))}"
            self.belongings.limit = f"the loop's state cannot be copied ({reason})"
            return Start(None, self.belongings.limit)

    def _needs_snapshot(self) -> bool:
        """A loop whose windows have one batch needs none, since a step's block puts that back."""
        return self._has_accumulated or self._passed_count < _WINDOWS_WITH_SNAPSHOTS

    def _has_idle_gradients(self) -> bool:
        optimizers = self.belongings.optimizers
        if len(optimizers) == 1:
            return False  # ``Leftovers`` can tell whether its gradients are wanted.
        if not self.stepped and self._passed_count:
            return self.start.has_idle_gradients
        idle = [found for found in optimizers if found not in self.stepped]
        weights = (weight for optimizer in idle for weight in survey.parameters_of(optimizer))
        return any(weight.grad is not None for weight in weights)

    def _adopt(self, start: Start | None) -> None:
        if start is not None:
            self.start = start
            self.window.drop_finished()
            self.stepped = []
            self._passes = int(start.obstacle == _PENDING)
            self._lacks_gradients = False
            self._why_batches_lost = ""
            self._leftovers.begin_window()
            self._rhythm.forget_passed()
        if self.start.obstacle and self.window.current is None:
            self.window.drop_finished()  # They could not be given again.

    # Giving

    @property
    def _keeps_batches(self) -> bool:
        return True

    def _note_fetched(self, entry: Entry) -> None:
        self.keep_batch(entry)
        entry.record.position = self.snapshots.position()
        entry.record.memory = entry.turns.memory()
        self._fresh = entry

    def _why_no_rewind(self) -> str:
        """What all ranks know against it, or ""."""
        return self.start.obstacle or (_IDLE if self.start.has_idle_gradients else "")

    def _style_now(self) -> RetryStyle:
        reason = self._why_no_rewind() or "the loop has made gradients that no optimizer has used"
        return _style_with(self.style, reason)

    def _options_for(self, entry: Entry) -> StepOptions:
        if self.window.cursor and not self._why_no_rewind():
            return self.options
        return super()._options_for(entry)

    def _save_state(self) -> Callable[[], None]:
        return functools.partial(self.snapshots.put_things, self.snapshots.take_things())

    def _before_entry(self, giving: Giving) -> None:
        super()._before_entry(giving)
        self._present = giving

    @contextlib.contextmanager
    def _giving(self, entry: Entry) -> Iterator[None]:
        if entry is not self._fresh:
            self._return_to(entry)
        self._fresh = None
        if self.start.snapshot is not None:
            self._leftovers.before_giving()
        tracker.loop_observers = (*tracker.loop_observers, self)
        try:
            yield
        finally:
            self._present = None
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
        self._note_giving(giving)
        self._limit_window()
        if giving.outcome is not Outcome.PASSED:
            for adapter in self.belongings.adapters:
                adapter.forget_place()
        if giving.has_dropped_gradients:
            self._passes = 0
            self._lacks_gradients = giving.outcome is Outcome.UNFINISHED and self.window.cursor > 0
        super()._after_giving(giving)
        if giving.outcome is Outcome.UNFINISHED and entry.go is not None:
            self._prepare_retry(entry)

    def _note_giving(self, giving: Giving) -> None:
        if self.stepped:
            self._rhythm.note_update(giving.entry, self.feed.may_end_epoch(giving.entry))
        else:
            self._rhythm.note_giving(giving.entry, giving.outcome, giving.is_retried)
        if giving.outcome is Outcome.PASSED:
            self._passed_count += 1
            if self.start.snapshot is not None and not self.stepped:
                self._leftovers.after_passed_giving()

    def _limit_window(self) -> None:
        if len(self.window.entries) > _MAX_ENTRIES:
            self.start.obstacle = self.start.obstacle or _TOO_LONG
        self._why_batches_lost = self.window_obstacle()
        if self._why_batches_lost:
            for entry in self.window.entries[: self.window.cursor][-2:]:
                entry.held = []

    def window_obstacle(self) -> str:
        """Why this rank could not give the window's batches again, or ""."""
        if self._why_batches_lost:
            return self._why_batches_lost
        batches = [batch for entry in self.window.recent for batch in entry.held]
        if any(batch.is_lost(reads_values=False) for batch in batches):
            return WRITTEN
        count = len(self.window.entries)
        size = max((batch.device_bytes for batch in batches), default=0)
        return _TOO_LONG if count > 1 and count * size > _MAX_DEVICE_BYTES else ""

    def _prepare_retry(self, entry: Entry) -> None:
        assert entry.go is not None
        if self.window.cursor and entry.go.is_check and not self._why_no_rewind():
            # A check compares the gradients of this batch alone.
            self.snapshots.drop_gradients()
            self._lacks_gradients = True
        elif self._lacks_gradients:
            self.must_rewind = True

    # Rewinding

    def _rewinds(self) -> bool:
        if not self.must_rewind:
            return False
        add_up(self.team, "steps(), back to the last update", self._rewind, is_rare=True)
        return True

    def _rewind(self) -> dict[Key, float]:
        obstacle = self.start.obstacle or self.window_obstacle() or self._leftovers.obstacle()
        if obstacle or self.start.snapshot is None:
            raise RuntimeError(f"The step is not retried: {_CANNOT_REWIND.format(obstacle)}.")
        self._put_state_back = None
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


@functools.lru_cache(maxsize=16)  # It is asked in every step.
def _style_with(style: RetryStyle, why_no_rewind: str) -> RetryStyle:
    reason = _CANNOT_REWIND.format(why_no_rewind)
    text = f"the failure has also cost the gradients of earlier batches, and {reason}"
    return dataclasses.replace(style, earlier_gradients_lost=text)
