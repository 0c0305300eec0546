"""A step's update, and the mark that it has."""

from __future__ import annotations

from collsafe._respawn.frozen import Frozen
from collsafe._respawn.member import Mode
from collsafe._step.restore.generators import SavedGenerators
from collsafe._step.tracking.observer import LoopObserver
from collsafe.integrations._transformers.respawn import limits
from collsafe.integrations._transformers.respawn.marks import Marks


class Update(LoopObserver):
    """Follows the update of the present step."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._member = marks.member
        self.gradient_norm: object = None
        self._is_due = False
        self._has_stepped = False
        self._generators = SavedGenerators(ignore=())
        self.outcome: Frozen | None = None
        """What the latest update has changed beside the weights. None while it is under way."""

    def begin_step(self) -> None:
        self._has_stepped = False
        self._is_due = False

    def begin(self) -> None:
        self._is_due = True
        self.outcome = None
        self._generators = SavedGenerators(ignore=())
        # A newcomer could not repeat what DDP has put off until its next forward pass.
        for adapter in self._marks.progress.belongings.adapters:
            adapter.settle()
        with self._marks.guard.update_switched_on():
            self._marks.offer(Frozen(self.gradient_norm, is_own=True))

    def before_update(self, updater: object) -> None:
        optimizers = self._marks.progress.belongings.optimizers
        if not self._is_due or all(updater is not known for known in optimizers):
            self._marks.stop_covering(limits.OTHER_UPDATE)
        self._has_stepped |= self._is_due

    def end(self) -> None:
        self._is_due = False
        if self._marks.is_covering:
            has_drawn = self._generators.have_changed()
            after = [self._marks.progress.after_update(), self._has_stepped, has_drawn]
            self.outcome = Frozen(after, is_own=True)
        if not self._has_stepped:
            # It was skipped, or the scaler has dropped it.
            self._marks.vote("a step without an update")
        elif self._member.mode is Mode.STEP:
            self._marks.stop_covering(limits.NO_VOTE)
