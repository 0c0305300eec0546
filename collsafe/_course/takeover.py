"""The loop of a newcomer: get the model, go to the predecessor's last mark, and go on from there.

Once its replicas have been compared, it acts like the loop of any other rank.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from collsafe._course import handover, stale, variables
from collsafe._course.course import Giving
from collsafe._course.cover import Cover
from collsafe._course.feed import Feed
from collsafe._course.marks import Mark
from collsafe._course.rehearsal import Rehearsal
from collsafe._course.tallies import Counts
from collsafe._course.window import Entry, Outcome
from collsafe._protocol.messages import Verdict
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._respawn import notices, team
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.link import Link
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.tape import Tape
from collsafe._step.tracking.observer import BackwardCall

__protected__ = False

_PASS_AFTER_UPDATE = "the step has a backward pass after the update at which the rank was lost"
_SAVED_BEFORE_UPDATE = (
    "it would write the files again that the step has written before its update, and with newer "
    "weights. Save checkpoints after the update"
)
_BY_HAND = (
    "the loop changes weights by hand, so that what this rank has reported or saved in the "
    "interrupted step, or has added to an average, may be of other weights. They have been copied "
    "anew"
)
_READS_GRADIENTS = "the step has read gradients after its update, and those were zero on this rank"
_READS_OUTPUT = "the step has read {} after its update, and that was too large to keep"


class Takeover(Cover):
    """``receive`` is the other side of a survivor's ``send``."""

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
        self._donor = -1
        self._donors_counts: Counts = []
        self._owes_update = False
        """Whether its mark is an update, and it has yet to rehearse the step up to there."""
        self._gradients: list[torch.Tensor | None] = []
        self._arrival: notices.Arrival | None = None
        """It is set until its replicas have been compared."""

    def _begin(self) -> None:
        self.feed.hold_signals()  # As it joins, it gets those that have come for its rank.
        super()._begin()
        if self._is_covering:
            self._take_over()

    def _end(self) -> None:
        stale.release_all()
        if self._owes_update or not self.has_model:
            self._member.give_up_as_newcomer("its loop has ended before it had caught up")
        super()._end()

    # Up to the mark

    def receive(self, link: Link, mark: object) -> None:
        assert isinstance(mark, Mark) and mark.snapshot is not None
        handover.receive_model(link, self.belongings)
        handover.receive_large(link, mark.snapshot.things)
        self._donors_counts = link.receive_json()
        to_rehearse = 0 if mark.update is None else mark.update.number
        self._tallies.take_over(self._donors_counts, self.belongings.optimizers, to_rehearse)
        if mark.update is not None:
            settings = handover.receive_value(link, self.belongings.device, ())
            self._settings_after_update = Frozen(settings, is_own=True)
            self._gradients = handover.receive_gradients(link, self._waiting_weights())
        self._mark = mark
        self._donor = link.peer
        self._owes_update = mark.update is not None
        self.has_model = True

    def _counts(self) -> Counts:
        return self._donors_counts if self._owes_update else super()._counts()

    def _waiting_gradients(self) -> list[torch.Tensor | None]:
        return self._gradients if self._owes_update else super()._waiting_gradients()

    def _take_over(self) -> None:
        """Bring the loop to the mark. The model has come already."""
        member = self._member
        mark = self._mark
        assert mark is not None and mark.snapshot is not None and member.summons is not None
        if mark.update is not None and mark.update.has_written_files:
            member.give_up_as_newcomer(_SAVED_BEFORE_UPDATE)
        fetched, are_same = self._reader.follow(mark.trail)
        for record in mark.records:
            turns, item = fetched[record.epoch, record.setting.turn.number]
            entry = Entry(record, turns, [] if record.setting.turn.is_padding else [item])
            self.keep_batch(entry)
            self.window.entries.append(entry)
        self.window.cursor = mark.cursor
        if self.feed.turns is not None and mark.trail.memory is not None:
            wrappers = self.belongings.syncing_wrappers()
            self.feed.turns.recall(mark.trail.memory, wrappers, with_news=True)

        self.start = mark.start
        with member.in_mode(Mode.ALONE):
            self.snapshots.put(mark.snapshot, with_gradients=True)
            if mark.update is not None and mark.start.snapshot is not None and not mark.cursor:
                self.snapshots.put(mark.start.snapshot, with_gradients=True)
        self.snapshots.put_position(mark.position)
        # With entries before the cursor, the window has gradients. They are made again later.
        self._passes = mark.cursor

        own_loss = Verdict((member.own_departure().cause(),))
        self._arrival = notices.Arrival(
            self.team.rank, own_loss, member.summons.died_at, self._donor
        )
        self._arrival.caveats += mark.caveats(are_same, member.set_up.tape.gap)

    # If the mark is an update: the step up to there

    def _agree_on_next(self) -> bool:
        return self._owes_update or super()._agree_on_next()

    def _tape_before_block(self) -> Tape:
        if not self._owes_update:
            return super()._tape_before_block()
        assert self._mark is not None and self._mark.update is not None
        self._member.mode = Mode.ALONE
        return self._mark.update.before_block

    def _rehearsal(self) -> Rehearsal | None:
        if not self._owes_update:
            return super()._rehearsal()
        assert self._mark is not None and self._mark.update is not None
        assert self._giving_now is not None
        update = self._mark.update
        self._giving_now.go.block.try_number = update.try_number
        return Rehearsal(Outcome.PASSED, self._loss, update.number, self._take_over_at_update)

    def _take_over_at_update(self) -> None:
        mark = self._mark
        giving = self._giving_now
        assert mark is not None and mark.update is not None
        assert giving is not None and giving.caller is not None
        assert self._settings_after_update is not None
        values = mark.update.variables.thaw()
        outputs = variables.put(values, giving.caller, giving.variables_at_entry, self.belongings)
        self.snapshots.put(mark.update.snapshot, with_gradients=False)
        self.snapshots.things.put_settings(self._settings_after_update.thaw())

        for name, output in outputs:
            stale.watch(output, functools.partial(self._add_caveat, _READS_OUTPUT.format(name)))
        for weight in self.belongings.weights:
            stale.watch(weight.grad, functools.partial(self._add_caveat, _READS_GRADIENTS))
        for weight, gradient in zip(self._waiting_weights(), self._gradients, strict=True):
            if gradient is not None:
                weight.grad = gradient
        self._gradients = []

        giving.update_count = mark.update.number
        self._owes_update = False
        self._has_given = True
        team.end_rehearsal(self._member)

    def before_backward(self, call: BackwardCall) -> None:
        super().before_backward(call)
        giving = self._giving_now
        if giving is None or giving.rehearsal is None or giving.is_rehearsing:
            return
        if giving.update_count:
            # Its graph may be of the rehearsal's forward pass.
            self._member.give_up_as_newcomer(_PASS_AFTER_UPDATE)

    def _after_giving(self, giving: Giving) -> None:
        stale.release_all()
        if self._owes_update:
            self._member.give_up_as_newcomer("it has left out a step that the lost process ran")
        super()._after_giving(giving)

    # Its account of itself

    def _add_caveat(self, caveat: str) -> None:
        if self._arrival is not None and caveat not in self._arrival.caveats:
            self._arrival.caveats.append(caveat)

    def _birth_to_compare(self) -> int:
        return 0 if self._arrival is None else self._member.birth

    def _after_comparison(self, was_apart: bool) -> None:
        if self._arrival is None:
            return
        if was_apart:
            self._add_caveat(_BY_HAND)
        entry = self.window.current
        self._arrival.tell(self.feed.index if entry is None else entry.record.index)
        self._arrival = None
