"""What a rank leaves in its locker, and what it tells its peers when a rank is replaced."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._course import handover
from collsafe._course.rereading import Trail
from collsafe._course.rewinder import Start
from collsafe._course.snapshot import Snapshot
from collsafe._course.window import Outcome, Record
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.tape import Tape

__protected__ = True


@dataclass
class Update:
    """The state just before an update. Only the weights and the optimizers are as after it."""

    snapshot: Snapshot
    number: int
    """Which of the step's updates it is, from 1."""
    try_number: int
    variables: Frozen
    """The numbers and small tensors that the step has computed, such as the loss."""
    before_block: Tape
    """What the loop's code has got from its peers before it entered the step's block."""
    has_written_files: bool
    """Whether the step has written as much as a checkpoint, which a rehearsal would overwrite."""


@dataclass
class Mark:
    """A point at which a newcomer can take over: before a turn's vote, or after an update."""

    trail: Trail
    records: list[Record]
    cursor: int
    start: Start
    position: Frozen
    """The random state and the drivers' counts at the mark itself."""
    update: Update | None = None

    @property
    def snapshot(self) -> Snapshot | None:
        return self.start.snapshot if self.update is None else self.update.snapshot

    def caveats(self, has_same_batches: bool, gap_in_tape: str) -> list[str]:
        """For a newcomer that has taken over here: what it may lack of its predecessor's."""
        assert self.snapshot is not None
        caveats = []
        if not has_same_batches:
            caveats.append(
                "its loader gives other batches than the lost rank's did. Seed the data, or give "
                "the loader a state_dict"
            )
        if gap_in_tape:
            caveats.append(f"the result of the collective at {gap_in_tape} was too large to keep")
        caveats += handover.caveats_of_large(self.snapshot.things)
        if self.start.has_idle_gradients and self.update is None:
            caveats.append("the gradients of an optimizer that had not stepped were dropped")
        return caveats


class Standing(NamedTuple):
    """What a survivor has done since the latest mark, as far as a newcomer must do it too."""

    outcome: Outcome | None
    """That of the step's block. None if that has not ended."""
    needs_rehearsal: bool
    """False if the step was given up, and the code around its block has needed no peer."""

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def in_common(cls, texts: Collection[str]) -> Standing:
        """The standing that a newcomer takes on."""
        standings = [json.loads(text) for text in texts]
        outcomes = {Outcome(outcome) for outcome, _ in standings if outcome is not None}
        if len(outcomes) > 1:
            raise RuntimeError("The step has not ended in the same way on all ranks.")
        outcome = outcomes.pop() if outcomes else Outcome.UNFINISHED
        return cls(outcome, any(needs_rehearsal for _, needs_rehearsal in standings))
