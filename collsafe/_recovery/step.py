"""The object through which a block tells its user how the step went."""

from __future__ import annotations

from collsafe._kept.notes import Notes, Origin
from collsafe.errors import RankError

__protected__ = False


class Step:
    """What ``agreed`` yields.

    Attributes:
        skipped: Whether the step failed and the failure was skipped.
        error: The failure, the same on every rank, or None.
        gradients_dropped: Whether the failure cost all gradients, those of earlier micro-batches
            included.
    """

    def __init__(self) -> None:
        self.skipped = False
        self.error: RankError | None = None
        self.gradients_dropped = False
        self._notes: Notes | None = None

    def note(self, batch: object) -> None:
        """Name the batch that is about to run, so that ``keep`` can save it if the step fails.

        Call it before the batch is used, since the random state of this moment is saved with it.
        Call it for each batch of a step that has several. Without ``keep`` it does nothing.
        """
        if self._notes is not None:
            self._notes.add(batch, Origin.NOTE)

    def __repr__(self) -> str:
        return (
            f"Step(skipped={self.skipped}, gradients_dropped={self.gradients_dropped}, "
            f"error={self.error!r})"
        )
