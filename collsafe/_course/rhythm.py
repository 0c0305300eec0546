"""Notice a loop that counts its micro-batches by itself, as with ``enumerate``.

A retry does not put such a count back, so the next update would come after the wrong batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from collsafe._course.window import Entry, Outcome
from collsafe._recovery.retrying.runs import RetryLoopError

__protected__ = True

_MIN_WINDOWS = 2
"""The first seems longer than it is if a scaler has left out updates."""
_OWN_COUNT = (
    "After a retry, the loop is about to update after batch {}, where it would not have otherwise. "
    "It seems to count the batches by itself, as by enumerate, and a retry does not put that count "
    "back. Count with step.index."
)


class Rhythm:
    """Follows how many batches lie between two updates."""

    def __init__(self) -> None:
        self._period = 0
        """The greatest number that divides the lengths of all regular windows. 0 before any."""
        self._regular_count = 0
        self._was_cut_short = False
        self._begin_window()

    def _begin_window(self) -> None:
        self._first_index: int | None = None
        self._passed_indices: set[int] = set()
        self._given_count = 0
        self._passed_count = 0
        self._has_retry = False
        self._is_regular = not self._was_cut_short

    def check_update(self, entry: Entry, may_end_epoch: Callable[[Entry], bool]) -> None:
        """Raise if the update that is about to begin has been moved by a retry."""
        if not self._has_retry:
            return
        index = entry.record.index
        is_moved = index in self._passed_indices
        period = self._period
        is_off_beat = self._regular_count >= _MIN_WINDOWS and self._length_at(index) % period
        if is_off_beat and self._is_regular and not may_end_epoch(entry):
            # The loop may count each turn, or only those that have passed. This turn is one more.
            counts = (self._given_count + 1, self._passed_count + 1)
            is_moved |= any(count % period == 0 for count in counts)
        if is_moved:
            raise RetryLoopError(_OWN_COUNT.format(index))

    def _length_at(self, index: int) -> int:
        return 1 if self._first_index is None else index - self._first_index + 1

    def note_giving(self, entry: Entry, outcome: Outcome | None, is_retried: bool) -> None:
        """For a step with no update. ``outcome`` is None if it has not come to a proper end."""
        if self._first_index is None:
            self._first_index = entry.record.index
        self._given_count += 1
        self._has_retry |= is_retried
        if outcome is Outcome.PASSED:
            self._passed_count += 1
            self._passed_indices.add(entry.record.index)
        elif not is_retried:
            self._is_regular = False

    def note_update(self, entry: Entry, may_end_epoch: bool) -> None:
        """For a step with an update. Many loops end a window early at the end of an epoch."""
        if self._is_regular and not may_end_epoch:
            self._period = math.gcd(self._period, self._length_at(entry.record.index))
            self._regular_count += 1
        self._was_cut_short = may_end_epoch
        self._begin_window()

    def forget_passed(self) -> None:
        """The batches so far are not going to be given again."""
        self._passed_indices = set()
