"""Tell from a weight's samples whether it may be saved, even if the writes to it were hidden.

``samples.py`` defines a *hidden* write, and ``write_habits.py`` a *round* with its *early* and
*late* writes. A *change* is the sum of a round's early writes, or of its late ones. It is taken to
last in these cases, and otherwise may be a perturbation:

- It takes back a part of the weight's last update, to a few bounds, as a clamp or a mask does.
- An earlier round had one like it at the same place, and did not undo it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from collsafe._step.restore.samples import Sample

__protected__ = True

_ROUNDING = 2.0**-18
"""The part of its largest value by which a weight may be off after an addition was undone."""
_MAX_GROWTH = 10.0
"""How many times larger than an earlier change another may be, and still be like it."""
_MAX_BOUNDS = 4
_UNDONE_WITHIN = 0.02
_FEWEST_TO_CANCEL = 4
"""Changes of fewer values than this may cancel by chance."""


class SampledRound(NamedTuple):
    """The samples of one weight in one round. Each is None if it was not taken."""

    updated: Sample | None
    settled: Sample | None
    last: Sample | None
    """From just before the next update, or from now."""
    may_change_early: bool
    """Whether the early change is known to last, as when the model is made or loaded."""


class _Change(NamedTuple):
    age: int
    """How many updates have followed it."""
    is_late: bool
    amounts: list[float]
    is_known_to_last: bool

    @property
    def size(self) -> float:
        return max(map(abs, self.amounts))


def may_be_perturbed(rounds: Sequence[SampledRound]) -> bool:
    """``rounds`` ends with the present one."""
    changes = list(_changes_in(rounds))
    undone: list[_Change] = []
    for change, following in itertools.pairwise(changes):
        if change not in undone and _cancel(change, following):
            if change.age != following.age:
                return True  # The loop has its updates made on perturbed weights.
            undone += [change, following]
    present = rounds[-1]
    doubtful = [change for change in changes if not change.is_known_to_last]
    # A late change may have undone a part of its round's early one.
    late_ages = {change.age for change in changes if change.is_late}
    habits = [
        change
        for change in doubtful
        if change not in undone and (change.is_late or change.age not in late_ages)
    ]

    ages = set() if is_same(present.updated, present.last) else {0}
    if present.settled is None:
        ages.add(1)  # The loop may have yet to undo what it wrote before the update.
    for change in doubtful:
        is_open = change.age in ages and (change.age == 0 or change not in undone)
        if is_open and not any(_is_like(change, earlier) for earlier in habits):
            return True
    return False


def _changes_in(rounds: Sequence[SampledRound]) -> Iterator[_Change]:
    """The changes, oldest first, without those of a clamp."""
    before_update: Sample | None = None
    previous: Sample | None = None
    for index, (updated, settled, last, may_change_early) in enumerate(rounds):
        age = len(rounds) - 1 - index
        if previous != updated:  # Otherwise the update was another optimizer's.
            before_update = previous
        previous = last
        for is_late, old, new in [(False, updated, settled or last), (True, settled, last)]:
            if old is None or new is None or is_same(old, new):
                continue
            if not _is_clamp(old, new, before_update):
                amounts = [after - before for before, after in zip(old, new, strict=True)]
                yield _Change(age, is_late, amounts, may_change_early and not is_late)


def is_same(sample: Sample | None, other: Sample | None) -> bool:
    """Whether nothing shows that the samples differ by more than rounding."""
    if sample is None or other is None or sample == other or len(sample) != len(other):
        return True
    tolerance = _ROUNDING * max(map(abs, sample))
    return all(abs(one - two) <= tolerance for one, two in zip(sample, other, strict=True))


def _is_clamp(old: Sample, new: Sample, before_update: Sample | None) -> bool:
    if before_update is None or len(before_update) != len(new):
        return False
    bounds = set()
    for before, updated, value in zip(before_update, old, new, strict=True):
        if not min(before, updated) <= value <= max(before, updated):
            return False
        if value not in (before, updated):
            bounds.add(value)
    # A step up the gradient, as in SAM, goes against the update too, but ends at no bound.
    return len(bounds) <= _MAX_BOUNDS


def _cancel(change: _Change, other: _Change) -> bool:
    if len(change.amounts) != len(other.amounts):
        return False
    rests = map(sum, zip(change.amounts, other.amounts, strict=True))
    is_wide = sum(map(bool, change.amounts)) >= _FEWEST_TO_CANCEL
    return is_wide and max(map(abs, rests)) <= _UNDONE_WITHIN * change.size


def _is_like(change: _Change, earlier: _Change) -> bool:
    is_at_same_place = earlier.age > change.age and earlier.is_late == change.is_late
    return is_at_same_place and change.size <= _MAX_GROWTH * earlier.size
