"""The passes of each ``DistributedSampler``, and which of them the program trains on.

A sampler for validation may well keep its order. So a pass counts only once it is seen to move on
from one update to the next.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from collsafe._checks.reports import Share

__protected__ = False

_MAX_UPDATES_WATCHED = 16
_MAX_PASSES_WATCHED = 8


@dataclass
class _Pass:
    """A pass that has begun, and is not yet known to be for training."""

    sampler: weakref.ref[Any]
    indices: Iterator[int]
    share: Share
    epoch: int
    indices_left: int | None = None
    """At the last update."""
    updates_seen: int = 0


class Samplers:
    """Follows the passes of all samplers."""

    def __init__(self) -> None:
        self.open_passes: list[_Pass] = []
        self.share: Share | None = None
        """What this rank takes in the latest pass for training."""
        self._last_passes: weakref.WeakKeyDictionary[Any, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        """By sampler: the seed of its last pass for training, and which optimizer that served."""

    def begin_pass(self, sampler: Any, indices: Iterator[int]) -> None:
        seed = int(sampler.seed + sampler.epoch) if sampler.shuffle else None
        share = Share(sampler.total_size, int(sampler.num_replicas), int(sampler.rank), seed)
        # A pass that the program has abandoned holds all of its indices.
        living = [other for other in self.open_passes if other.sampler() is not None]
        others = [other for other in living if other.sampler() is not sampler]
        new_pass = _Pass(weakref.ref(sampler), indices, share, int(sampler.epoch))
        self.open_passes = [*others, new_pass][-_MAX_PASSES_WATCHED:]

    def after_update(self, optimizer_number: int) -> int | None:
        """Returns the epoch of a pass for training that repeats the one before it, if any does."""
        repeated_epoch = None
        for open_pass in list(self.open_passes):
            left = operator.length_hint(open_pass.indices)
            has_moved = open_pass.indices_left not in (None, left)
            open_pass.indices_left = left
            open_pass.updates_seen += 1
            if has_moved or not left or open_pass.updates_seen > _MAX_UPDATES_WATCHED:
                self.open_passes = [other for other in self.open_passes if other is not open_pass]
            if has_moved:
                self.share = open_pass.share
                if self._repeats(open_pass, optimizer_number):
                    repeated_epoch = open_pass.epoch
        return repeated_epoch

    def _repeats(self, training_pass: _Pass, optimizer_number: int) -> bool:
        """With another optimizer it is another run, as in a search over learning rates."""
        sampler = training_pass.sampler()
        seed = training_pass.share.seed
        if sampler is None or seed is None:
            return False
        previous = self._last_passes.get(sampler)
        self._last_passes[sampler] = (seed, optimizer_number)
        return previous == (seed, optimizer_number)
