"""A loop whose ranks can be replaced. This is what each rank does once one is lost.

After a replacement all ranks come through the same votes again, from the latest mark on:

- If that mark is an update, the step stands. The newcomer rehearses it up to there, and runs the
  rest of it with the survivors.
- Otherwise the newcomer's gradients are lost. The step that follows the mark is given up, and then
  all ranks rewind the window.

Either way they compare their replicas after the next mark.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Generator, Sequence

import torch

from collsafe._course import comparison, handover
from collsafe._course.course import Giving
from collsafe._course.feed import Feed
from collsafe._course.givings import CoveredGiving
from collsafe._course.marker import Marker
from collsafe._course.marks import Mark, Standing
from collsafe._course.rehearsal import Rehearsal
from collsafe._course.tallies import Counts, Tallies
from collsafe._course.window import Entry, Outcome
from collsafe._protocol.messages import Verdict
from collsafe._protocol.sums import Key
from collsafe._recovery import rechecks, skips
from collsafe._recovery.exchange import add_up
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._respawn import joining, meeting, notices
from collsafe._respawn.link import Link
from collsafe._respawn.member import GivenUp, Member, Mode
from collsafe._step.tracking.observer import BackwardCall
from collsafe._torch import survey
from collsafe.errors import RankError

__protected__ = False

_MAX_BATCHES_BETWEEN_SAMPLES = 128
_DRIFTED = (
    "its weights have come apart from those of the other ranks. It lacks the loop's variables, "
    "so set a learning rate by step.index or by a scheduler, and not by a counter of your own"
)


class Cover(Marker):
    """The loop of a first worker. It is also the ``Trainee`` of the meetings."""

    def __init__(
        self,
        feed: Feed,
        target: object,
        options: StepOptions,
        style: RetryStyle,
        state: Sequence[object],
        member: Member,
    ) -> None:
        super().__init__(feed, target, options, style, state, member)
        self.holders, self._why_no_holders = self.belongings.holders(self.team.ranks)
        self.has_model = not member.life.is_newcomer
        self._updater: object = None
        """The optimizer that is about to step."""

        # Since the latest mark
        self._standing = Standing(None, needs_rehearsal=True)
        self._has_given = False
        self._has_rewound = False

        # Since the latest replacement
        self._loss = Verdict()
        self._must_compare = False
        self._compared_at = 0
        """The feed's index at the comparison."""
        self._sample_due_at = math.inf

    @property
    def device(self) -> torch.device | None:
        job = self._member.job
        return None if job is None else job.process.find_device(self.belongings.weights)

    # The loop's beginning and end

    def _begin(self) -> None:
        super()._begin()
        self._tallies = Tallies()
        member = self._member
        limit = self.belongings.limit or self._why_no_holders
        joining.begin(member, self.team, limit, lambda: meeting.take_part(member, self))

    def _end(self) -> None:
        try:
            giving = self._giving_now
            is_lost = giving and giving.was_given_up and giving.outcome is Outcome.UNFINISHED
            if (is_lost or self._must_compare) and not sys.is_finalizing():
                with contextlib.suppress(RankError):  # The next contact raises it again.
                    self._leave_early(bool(is_lost))
        finally:
            super()._end()

    def _leave_early(self, is_step_lost: bool) -> None:
        """The program has left the loop, as by ``break``, in the very step that lost a rank."""
        add_up(self.team, "steps(), left after a loss", dict, is_rare=True)
        if self.must_rewind:
            if self.team.rank == self.team.ranks[0]:
                notices.left_early(self.window.entries[0].record.index)
            add_up(self.team, "steps(), left after a loss", self._rewind, is_rare=True)
        self._member.is_unsettled = False
        self._compare()

    # Where this rank stands since the latest mark

    def _confirm(self, mark: Mark) -> None:
        super()._confirm(mark)
        self._standing = Standing(None, needs_rehearsal=True)
        self._has_given = mark.update is not None
        self._has_rewound = False
        if mark.update is not None and not self._must_compare:
            self._member.settle()

    def _give(self, entry: Entry) -> Generator[Giving, None, None]:
        self._has_given = True
        if self.must_rewind and not self._standing.needs_rehearsal:
            return
        event_count = len(self._member.stretch.events)
        yield from super()._give(entry)
        is_unfinished = entry.record.outcome is Outcome.UNFINISHED
        if is_unfinished and len(self._member.stretch.events) == event_count:
            self._standing = Standing(Outcome.UNFINISHED, needs_rehearsal=False)

    def _after_giving(self, giving: Giving) -> None:
        assert isinstance(giving, CoveredGiving)
        if giving.has_ended:
            self._standing = Standing(giving.ending, needs_rehearsal=True)
        if giving.was_given_up:
            giving.entry.forget_tries()
        if giving.rehearsal is not None and giving.outcome and giving.outcome.is_skip:
            self._return_to(giving.entry)  # A skip takes back the step's random draws.
        super()._after_giving(giving)

    # A rehearsal

    def _rehearsal(self) -> Rehearsal | None:
        if self.must_rewind:
            return Rehearsal(self._standing.outcome or Outcome.UNFINISHED, self._loss)
        return None

    @property
    def _running_rehearsal(self) -> Rehearsal | None:
        giving = self._giving_now
        return giving.rehearsal if giving is not None and giving.is_rehearsing else None

    def before_backward(self, call: BackwardCall) -> None:
        super().before_backward(call)
        if self._running_rehearsal is not None:
            self._running_rehearsal.before_backward()

    def before_update(self, updater: object) -> None:
        super().before_update(updater)
        self._updater = updater

    def _before_update_vote(self) -> None:
        if self._running_rehearsal is None:
            super()._before_update_vote()
        else:
            self._running_rehearsal.before_update(self._updater)

    def _after_update(self, optimizer: object) -> None:
        super()._after_update(optimizer)
        if self._running_rehearsal is not None:
            self._running_rehearsal.after_update()

    # After a replacement

    def _rewinds(self) -> bool:
        is_at_end = self.feed.is_over and self.window.current is None
        if self.must_rewind and (self._has_given or is_at_end):
            return super()._rewinds()
        if self._must_compare and not self._member.is_unsettled:
            self._compare()
        elif self.feed.index >= self._sample_due_at and not self._must_compare:
            self._compare_sample()
        return False

    def _rewind(self) -> dict[Key, float]:
        self._has_rewound = True
        if self._member.is_unsettled:
            for entry in self.window.entries:
                entry.forget_tries()  # The newcomer knows nothing of them.
        # Each rank has its own record of DDP's buckets, and so needs no broadcast.
        with self._member.in_mode(Mode.ALONE):
            return super()._rewind()

    def _compare(self) -> None:
        member = self._member
        birth = self._birth_to_compare()

        def before_copy() -> None:
            member.spoil("another rank was lost while the model was being copied")

        try:
            with member.aside():
                was_apart = comparison.compare(
                    self.team, self.belongings, self.holders, birth, self.device, before_copy
                )
        except GivenUp:
            return
        self._must_compare = False
        notices.replicas_compared()
        self._compared_at = self.feed.index
        self._sample_due_at = self.feed.index + 1
        self._after_comparison(was_apart)

    def _compare_sample(self) -> None:
        member = self._member
        # The intervals double, since a drift mostly begins with the first update.
        interval = min(self.feed.index - self._compared_at, _MAX_BATCHES_BETWEEN_SAMPLES)
        self._sample_due_at = self.feed.index + interval
        with contextlib.suppress(GivenUp), member.aside():
            if comparison.has_drifted(self.team, self.belongings, self.holders, member.birth):
                member.give_up_as_newcomer(_DRIFTED)

    def _birth_to_compare(self) -> int:
        """0 if this rank's weights can serve as the reference."""
        return 0

    def _after_comparison(self, was_apart: bool) -> None:
        """``was_apart`` says whether this rank has been given the model anew."""

    # A meeting

    def standing(self) -> str:
        giving = self._giving_now
        if giving is not None and giving.has_ended:
            return Standing(giving.ending, needs_rehearsal=True).to_text()
        return self._standing.to_text()

    def obstacle(self) -> str:
        assert self._mark is not None
        if comparison.are_meant_to_differ(self.belongings):
            return "the ranks update without averaging their gradients, and so hold other weights"
        if self._mark.update is not None:
            return ""
        return self._mark.start.obstacle or self.window_obstacle()

    def _waiting_weights(self) -> list[torch.Tensor]:
        """After an update: the weights of all optimizers, if there are several.

        Those that have yet to step need the gradients of the pass that the ranks have finished.
        """
        optimizers = self.belongings.optimizers
        if len(optimizers) == 1:
            return []
        return [weight for optimizer in optimizers for weight in survey.parameters_of(optimizer)]

    def _waiting_gradients(self) -> list[torch.Tensor | None]:
        return [weight.grad for weight in self._waiting_weights()]

    def _counts(self) -> Counts:
        return self._tallies.read()

    def send(self, link: Link) -> None:
        mark = self._mark
        assert mark is not None and mark.snapshot is not None
        handover.send_model(link, self.belongings)
        handover.send_large(link, mark.snapshot.things)
        link.send_json(self._counts())
        if mark.update is not None:
            assert self._settings_after_update is not None
            handover.send_value(link, self._settings_after_update.thaw())
            handover.send_gradients(link, self._waiting_gradients())

    def receive(self, link: Link, mark: object) -> None:
        raise NotImplementedError  # Only a newcomer lacks the model.

    def go_on(self, standings: set[str], verdict: Verdict) -> None:
        assert self._mark is not None
        self._loss = verdict
        self._must_compare = True
        # The newcomer knows nothing of earlier failures, and all ranks must decide alike.
        skips.forget()
        rechecks.forget()
        if self._mark.update is None and not self._has_rewound:
            self._standing = Standing.in_common(standings)
            self.must_rewind = True
            self._member.withdraw_offer()
