"""Tell from the number of a loop's writes to a weight whether the weight may be saved.

A *round* lasts from one update of the weight to the next. Its *early* writes come before the first
pass of a step, and its *late* writes after that. The table gives the counts of four successive
rounds in some loops, as early/late:

    A clamp after each update                               0/0  1/0  1/0  1/0
    Noise after backward, undone before the update          0/2  0/2  0/2  0/2
    Noise before forward, undone before the update          1/1  1/1  1/1  1/1
    Noise before forward, undone after the update           1/0  2/0  2/0  2/0
    Noise after backward, undone after the update           0/1  1/1  1/1  1/1

In the last two loops, even the update's own result holds noise. What gives those loops away is that
a round with new writes is followed by one with more early writes, since these include the undoing.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

__protected__ = True


class Round(NamedTuple):
    """The numbers of writes to one weight in a round."""

    early: int = 0
    late: int = 0


NO_WRITES = Round()


class Sound(enum.Enum):
    """Which value of a weight is known to be free of perturbations."""

    PRESENT = enum.auto()
    UPDATED = enum.auto()
    """The value that the update left."""
    UNKNOWN = enum.auto()


@dataclass(slots=True)
class Habit:
    """What the finished rounds of one weight have shown."""

    last: Round = NO_WRITES
    before_last: Round = NO_WRITES
    is_last_setup: bool = False
    """Whether the last round was the first, in which the model may be made, loaded and moved."""
    lasting_writes: int = 0
    """How many early writes are taken to be meant to last, as a clamp's are.

    It is set when two rounds in a row have the same early writes and no late ones. A later round
    with fewer early writes lowers it.
    """
    undoes_early_writes: bool = False
    """Whether the loop has seemed to undo early writes after the update."""
    undoes_late_writes: bool = False

    def finish(self, present: Round, is_setup: bool) -> None:
        """Learn from a round that an update has ended."""
        if is_setup:
            # Count the writes of the setup as one, or they would hide the rise in early writes that
            # an undoing brings in the next round.
            present = Round(min(present.early, 1), present.late)
        if present.early > self.last.early:
            self.undoes_early_writes |= self.last.early > self.before_last.early
            self.undoes_late_writes |= self.last.late > self.before_last.late
        if not present.late:
            # The late writes have stopped, as a clamp's do once a scaler no longer drops updates.
            self.undoes_late_writes = False

        if present == self.last and not (present.late or self.is_last_setup):
            self.lasting_writes = present.early
        self.lasting_writes = min(self.lasting_writes, present.early)
        self.before_last = self.last
        self.last = present
        self.is_last_setup = is_setup

    def may_have_perturbed_update(self, present: Round, has_settled: bool) -> bool:
        """Whether a write from before the last update may have been left for undoing after it.

        ``has_settled`` says that the present round's early writes are over.
        """
        if self.last == NO_WRITES:
            return False
        if self.undoes_early_writes or self.undoes_late_writes:
            return True
        had_new_writes = (
            self.last.early > self.before_last.early or self.last.late > self.before_last.late
        )
        return had_new_writes and (present.early > self.last.early or not has_settled)

    def sound_value(self, present: Round) -> Sound:
        """The value to save, given that ``may_have_perturbed_update`` is false."""
        if not present.early:
            return Sound.UPDATED if present.late else Sound.PRESENT
        if self._are_lasting(present.early):
            return Sound.UNKNOWN if present.late else Sound.PRESENT
        # If some early write may be one that lasts, then the update's value lacks it.
        may_last = self.lasting_writes or self.last.early > self.last.late
        return Sound.UNKNOWN if may_last else Sound.UPDATED

    def _are_lasting(self, early_writes: int) -> bool:
        if self.last.late or self.is_last_setup or self.undoes_early_writes:
            return False
        return early_writes in (self.last.early, self.lasting_writes)
