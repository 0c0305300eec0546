"""A trainer's part in a meeting, and the comparison of the replicas that follows it."""

from __future__ import annotations

import contextlib

import torch

from collsafe._course import comparison, handover
from collsafe._course.tallies import Tallies
from collsafe._protocol.messages import Verdict
from collsafe._recovery import rechecks, skips
from collsafe._respawn import notices
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.link import Link
from collsafe._respawn.member import GivenUp
from collsafe.integrations._transformers.respawn import limits
from collsafe.integrations._transformers.respawn.marks import Mark, Marks
from collsafe.integrations._transformers.respawn.newcomer import Newcomer
from collsafe.integrations._transformers.respawn.update import Update

_MAX_STEPS_BETWEEN_SAMPLES = 128
_DRIFTED = (
    "its weights have come apart from those of the other ranks. It lacks the script's global "
    "variables, so keep what changes during the run in a callback or in the trainer"
)
_BY_HAND = (
    "the run changes weights by hand, so that what this rank has reported or saved in the "
    "interrupted step may be of other weights. They have been copied anew"
)


class Meetings:
    """The ``Trainee`` of ``_respawn.meeting``."""

    def __init__(self, marks: Marks, update: Update, newcomer: Newcomer) -> None:
        self._marks = marks
        self._member = marks.member
        self._trainer = marks.trainer
        self._update = update
        self._newcomer = newcomer
        self.holders: tuple[int, ...] = ()
        self.has_model = not marks.member.life.is_newcomer
        self._compared_at: int | None = None
        """The global step at the comparison after the latest replacement."""
        self._sample_due_at = 0

    @property
    def device(self) -> torch.device | None:
        job = self._member.job
        weights = self._marks.progress.belongings.weights
        return None if job is None else job.process.find_device(weights)

    # A meeting

    def standing(self) -> str:
        return ""  # The mark says it all.

    def obstacle(self) -> str:
        assert self._marks.latest is not None
        if self._marks.latest.is_update:
            return limits.AMID_UPDATE if self._update.outcome is None else ""
        return limits.WRITTEN if self._marks.reading.is_batch_lost else ""

    def send(self, link: Link) -> None:
        mark = self._marks.latest
        assert mark is not None
        handover.send_model(link, self._marks.progress.belongings)
        handover.send_large(link, mark.stage.snapshot.things)
        link.send_json(Tallies().read())
        if mark.is_update:
            assert self._update.outcome is not None
            handover.send_value(link, self._update.outcome.thaw())

    def receive(self, link: Link, mark: object) -> None:
        assert isinstance(mark, Mark)
        belongings = self._marks.progress.belongings
        handover.receive_model(link, belongings)
        handover.receive_large(link, mark.stage.snapshot.things)
        Tallies().take_over(link.receive_json(), belongings.optimizers, to_rehearse=0)
        if mark.is_update:
            after = handover.receive_value(link, belongings.device, ())
            self._update.outcome = Frozen(after, is_own=True)
        self._newcomer.follow(mark, donor=link.peer)
        self.has_model = True

    def go_on(self, standings: set[str], verdict: Verdict) -> None:
        self._marks.must_compare = True
        # The newcomer knows nothing of earlier failures, and all ranks must decide alike.
        skips.forget()
        rechecks.forget()

    # After it

    def compare(self, is_last: bool = False) -> None:
        """All ranks call it at the start of each step, and at the end of the training."""
        if self._marks.must_compare:
            self._compare_all()
        elif self._compared_at is not None:
            self._compare_sample(self._compared_at, is_last)

    def _compare_sample(self, compared_at: int, is_last: bool) -> None:
        member = self._member
        marks = self._marks
        step = self._trainer.state.global_step
        if step < self._sample_due_at and not is_last:
            return
        # The intervals double, since a drift mostly begins with the first update.
        self._sample_due_at = step + min(step - compared_at, _MAX_STEPS_BETWEEN_SAMPLES)
        belongings = marks.progress.belongings
        with contextlib.suppress(GivenUp), member.aside():
            if comparison.has_drifted(marks.team, belongings, self.holders, member.birth):
                member.give_up_as_newcomer(_DRIFTED)

    def _compare_all(self) -> None:
        member = self._member
        birth = 0 if self._newcomer.arrival is None else member.birth

        def before_copy() -> None:
            member.spoil("another rank was lost while the model was being copied")

        belongings = self._marks.progress.belongings
        try:
            with member.aside():
                was_apart = comparison.compare(
                    self._marks.team, belongings, self.holders, birth, self.device, before_copy
                )
        except GivenUp:
            return
        self._marks.must_compare = False
        notices.replicas_compared()
        self._compared_at = self._trainer.state.global_step
        self._sample_due_at = self._compared_at + 1
        if self._newcomer.arrival is None:
            return
        if was_apart:
            self._newcomer.arrival.caveats.append(_BY_HAND)
        self._newcomer.arrival.tell(self._trainer.state.global_step)
        self._newcomer.arrival = None
