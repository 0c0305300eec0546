"""How many updates the blocks around a loop have seen, such as that of a ``rescue``.

A newcomer takes these numbers over. Otherwise a later failure would find that the ranks have not
taken the same updates, and save nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from collsafe._step.tracking.tracker import tracker

__protected__ = True

Counts = list[list[int]]
"""For each block, the outermost first: its own count, and that of its rescue."""


class Tallies:
    """Make it as the loop begins, when only the blocks around that are open."""

    def __init__(self) -> None:
        self._steps = list(tracker.thread.open_steps)

    def read(self) -> Counts:
        return [
            [step.update_counts[step.team.ranks], step.keeper.updates if step.keeper else 0]
            for step in self._steps
        ]

    def take_over(self, counts: Counts, optimizers: Sequence[object], to_rehearse: int) -> None:
        """``to_rehearse`` is how many of those updates this process is about to count by itself."""
        for step, (in_block, in_rescue) in zip(self._steps, counts, strict=False):
            step.update_counts[step.team.ranks] = max(0, in_block - to_rehearse)
            if step.keeper is not None:
                step.keeper.updates = max(0, in_rescue - to_rehearse)
        if any(map(any, counts)):
            for optimizer in optimizers:
                tracker.history.note_update(optimizer)  # The new weights are no change by hand.
