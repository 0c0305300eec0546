"""A loop whose ranks can be replaced. It leaves the marks, and takes over at one in a newcomer.

After a replacement all ranks come through the same votes again, from the latest mark on:

- If that mark is an update, the step stands. The newcomer rehearses it up to there, and runs the
  rest of it with the survivors.
- Otherwise the newcomer's gradients are lost. The step that follows the mark is given up, and then
  all ranks rewind the window.

Either way they compare their replicas after the next mark.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator, Sequence

import torch

from collsafe._course import comparison, handover
from collsafe._course.course import Giving
from collsafe._course.feed import Feed
from collsafe._course.givings import CoveredGiving
from collsafe._course.marks import Mark, Standing, Update
from collsafe._course.modules import overwrite
from collsafe._course.rehearsal import Rehearsal
from collsafe._course.rereading import Reader
from collsafe._course.rewinder import Rewinder, Start
from collsafe._course.tallies import Counts, Tallies
from collsafe._course.window import Entry, Outcome
from collsafe._course.writes import WriteWatch
from collsafe._protocol.messages import Verdict
from collsafe._protocol.sums import Key
from collsafe._recovery import rechecks, skips
from collsafe._recovery.exchange import add_up
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._respawn import joining, meeting, notices, team
from collsafe._respawn.frozen import Frozen, size_of
from collsafe._respawn.link import Link
from collsafe._respawn.member import GivenUp, Member, Mode
from collsafe._respawn.tape import Tape
from collsafe._step.inventory import replicas
from collsafe._step.tracking.observer import BackwardCall
from collsafe._torch import survey
from collsafe._torch.device import transfers
from collsafe.errors import RankError

__protected__ = False

_UPDATE_OUTSIDE = "an optimizer steps outside the step's block"
_PASS_AFTER_UPDATE = "the step has a backward pass after the update at which the rank was lost"
_SAVED_BEFORE_UPDATE = (
    "it would write the files again that the step has written before its update, and with newer "
    "weights. Save checkpoints after the update"
)
_TALKING_LOADER = (
    "the loader gets each batch from another rank. With Accelerate, pass "
    "DataLoaderConfiguration(dispatch_batches=False)"
)


class Cover(Rewinder):
    """It is also the ``Trainee`` of the meetings."""

    def __init__(
        self,
        feed: Feed,
        target: object,
        options: StepOptions,
        style: RetryStyle,
        state: Sequence[object],
        member: Member,
    ) -> None:
        super().__init__(feed, target, options, style, state)
        self._member = member
        self._reader = Reader(feed, member)
        self.holders, self._why_no_holders = self.belongings.holders(self.team.ranks)
        self.has_model = not member.life.is_newcomer
        self._mark: Mark | None = None
        """The latest that was confirmed."""
        self._settings_after_update: Frozen | None = None
        self._giving_now: CoveredGiving | None = None
        self._before_block = Tape()
        self._writes = WriteWatch(size_of(self.belongings.weights))
        self._updater: object = None
        """The optimizer that is about to step."""

        # Since the latest mark
        self._standing = Standing(None, needs_rehearsal=True)
        self._has_given = False
        self._has_rewound = False

        # Since the latest replacement
        self._loss = Verdict()
        self._must_compare = False

        # In a newcomer
        self._donor = -1
        self._donors_counts: Counts = []
        self._owes_update = False
        """Whether its mark is an update, and it has yet to rehearse the step up to there."""
        self._gradients: list[torch.Tensor | None] = []
        self._arrival: notices.Arrival | None = None
        """It is set until its replicas have been compared."""

    @property
    def device(self) -> torch.device | None:
        job = self._member.job
        return None if job is None else job.process.find_device(self.belongings.weights)

    @property
    def _is_covering(self) -> bool:
        return self._member.mode is not Mode.PLAIN

    # The loop's beginning and end

    def _begin(self) -> None:
        super()._begin()
        self._tallies = Tallies()
        member = self._member
        limit = self.belongings.limit or self._why_no_holders
        if member.life.is_newcomer:
            self.feed.hold_signals()  # As it joins, it gets those that have come for its rank.
        is_covered = joining.begin(
            member, self.team, limit, lambda: meeting.take_part(member, self)
        )
        if is_covered and member.life.is_newcomer:
            self._take_over()

    def _end(self) -> None:
        member = self._member
        try:
            if (self._owes_update or not self.has_model) and member.life.is_newcomer:
                member.give_up_as_newcomer("its loop has ended before it had caught up")
            giving = self._giving_now
            is_lost = giving and giving.was_given_up and giving.outcome is Outcome.UNFINISHED
            if (is_lost or self._must_compare) and not sys.is_finalizing():
                with contextlib.suppress(RankError):  # The next contact raises it again.
                    self._leave_early(bool(is_lost))
        finally:
            super()._end()
            member.close("the loop over steps is over")
            self._mark = None

    def _leave_early(self, is_step_lost: bool) -> None:
        """The program has left the loop, as by ``break``, in the very step that lost a rank."""
        add_up(self.team, "steps(), left after a loss", dict, is_rare=True)
        if self.must_rewind:
            if self.team.rank == self.team.ranks[0]:
                notices.left_early(self.window.entries[0].record.index)
            add_up(self.team, "steps(), left after a loss", self._rewind, is_rare=True)
        self._member.is_unsettled = False
        self._compare()

    def _stop_covering(self, reason: str) -> None:
        if self._is_covering and self._member.close(reason):
            notices.cannot_help(reason)

    # Marks

    def _needs_snapshot(self) -> bool:
        return self._is_covering or super()._needs_snapshot()

    def _before_vote(self) -> None:
        member = self._member
        if member.is_closed and self._is_covering and not member.is_unsettled:
            member.close("")
        if not self._is_covering:
            super()._before_vote()
        elif not self.must_rewind:
            self._offer_turn()

    def _offer_turn(self) -> None:
        start = self._next_start()
        if self.belongings.limit:
            self._stop_covering(self.belongings.limit)
            self._adopt(start)
            return
        window = self.window
        trail = self._reader.trail_now(start is not None and window.current is None)
        first = 0 if start is None else window.cursor
        records = [entry.record for entry in window.entries[first:]]
        cursor = window.cursor - first
        mark = Mark(trail, records, cursor, start or self.start, self.snapshots.position())
        self._member.catch_up_seconds = trail.seconds

        def confirm() -> None:
            self._reader.trail = trail
            self._adopt(start)
            self._confirm(mark)

        self._offer(mark, confirm)

    def _before_update_vote(self) -> None:
        giving = self._giving_now
        if giving is not None and giving.rehearsal is not None and giving.is_rehearsing:
            giving.rehearsal.before_update(self._updater)
        elif giving is not None and self._is_covering:
            self._offer_update(giving)

    def _offer_update(self, giving: CoveredGiving) -> None:
        self._settle_wrappers(has_raised=False)
        try:
            scalars = Frozen(giving.scalars(), is_own=True)
            try_number = giving.go.block.try_number
            update = Update(
                self.snapshots.take(),
                giving.update_count + 1,
                try_number,
                scalars,
                self._before_block,
                self._writes.has_written_files(),
            )
        except Exception as error:
            self._stop_covering(f"the loop's state cannot be copied ({error!r})")
            return
        records = [entry.record for entry in self.window.entries]
        trail = self._reader.trail_now(begins_window=False)
        # Of the window's start, only what is in the locker is of use: to rehearse from.
        start = Start(self.start.snapshot and self.start.snapshot.without_large())
        mark = Mark(trail, records, self.window.cursor, start, update.snapshot.position, update)

        def confirm() -> None:
            giving.update_count = update.number
            self._confirm(mark)

        self._offer(mark, confirm)

    def _offer(self, mark: Mark, confirm: Callable[[], None]) -> None:
        # A vote proves only that the host has come this far. The device may yet wait for the peer
        # that is about to be lost, and would then compute on garbage.
        if self.belongings.device is not None:
            transfers.await_stream(self.belongings.device)
        self._member.offer(mark, confirm, skips_vote=mark.update is not None)

    def _confirm(self, mark: Mark) -> None:
        self._mark = mark
        self._standing = Standing(None, needs_rehearsal=True)
        self._has_given = mark.update is not None
        self._has_rewound = False
        if mark.update is not None and not self._must_compare:
            self._member.settle()

    def _settle_wrappers(self, has_raised: bool) -> None:
        """A newcomer could not repeat what a wrapper has put off until its next forward pass."""
        if not has_raised and self._member.mode is Mode.STEP:
            for adapter in self.belongings.adapters:
                adapter.settle()

    def _fetch(self) -> Entry | None:
        if not self._is_covering:
            return super()._fetch()
        entry = self._reader.fetch()
        if self._reader.talks_in_each_fetch:
            self._stop_covering(_TALKING_LOADER)
        if entry is not None:
            self._note_fetched(entry)
        return entry

    # A step

    def _agree_on_next(self) -> bool:
        return self._owes_update or super()._agree_on_next()

    def _options_for(self, entry: Entry) -> StepOptions:
        options = super()._options_for(entry)
        return options._replace(
            before_update=self._before_update_vote, before_exit=self._settle_wrappers
        )

    def _give(self, entry: Entry) -> Generator[Giving, None, None]:
        self._has_given = True
        if self.must_rewind and not self._standing.needs_rehearsal:
            return
        event_count = len(self._member.stretch.events)
        self._begin_code_before_block()
        try:
            yield from super()._give(entry)
        finally:
            self._member.tape = None
        self._giving_now = None
        is_unfinished = entry.record.outcome is Outcome.UNFINISHED
        if is_unfinished and len(self._member.stretch.events) == event_count:
            self._standing = Standing(Outcome.UNFINISHED, needs_rehearsal=False)

    def _begin_code_before_block(self) -> None:
        """The survivors do not repeat it for a newcomer that takes over at the step's update."""
        member = self._member
        if self._owes_update:
            assert self._mark is not None and self._mark.update is not None
            self._before_block = self._mark.update.before_block
            member.mode = Mode.ALONE
        else:
            self._before_block = Tape()
        if self._is_covering:
            member.tape = self._before_block
            self._writes.begin()

    def _make_giving(self, entry: Entry) -> Giving:
        assert entry.go is not None
        batch = self._batch_of(entry)
        self._giving_now = CoveredGiving(entry, entry.go, batch, self._member, self._rehearsal)
        return self._giving_now

    def before_backward(self, call: BackwardCall) -> None:
        super().before_backward(call)
        giving = self._giving_now
        if giving is None or giving.rehearsal is None:
            return
        if giving.is_rehearsing:
            giving.rehearsal.before_backward()
        elif giving.update_count:
            # Its graph may be of the rehearsal's forward pass.
            self._member.give_up_as_newcomer(_PASS_AFTER_UPDATE)

    def before_update(self, updater: object) -> None:
        super().before_update(updater)
        self._updater = updater
        if self._giving_now is None or not self._giving_now.is_open:
            self._stop_covering(_UPDATE_OUTSIDE)

    def _note_unknown_update(self, updater: object) -> None:
        super()._note_unknown_update(updater)
        self._stop_covering(self.start.obstacle)

    def _after_update(self, optimizer: object) -> None:
        super()._after_update(optimizer)
        giving = self._giving_now
        if giving is not None and giving.rehearsal is not None and giving.is_rehearsing:
            giving.rehearsal.after_update()
        elif self._member.mode is Mode.STEP:
            self._stop_covering("an optimizer steps without the vote of all ranks")
        elif self._is_covering:
            # Some optimizers keep their count there, and a scheduler may change it next.
            self._settings_after_update = Frozen(self.snapshots.settings(), is_own=True)

    def _after_giving(self, giving: Giving) -> None:
        assert isinstance(giving, CoveredGiving)
        if self._owes_update:
            self._member.give_up_as_newcomer("it has left out a step that the lost process ran")
        if giving.outcome is not None:
            self._standing = Standing(giving.outcome, needs_rehearsal=True)
        if giving.was_given_up:
            giving.entry.forget_tries()
        if giving.rehearsal is not None and giving.outcome and giving.outcome.is_skip:
            self._return_to(giving.entry)  # A skip takes back the step's random draws.
        super()._after_giving(giving)

    def _advance_tries(self, entry: Entry) -> None:
        try:
            with self._member.aside():
                super()._advance_tries(entry)
        except GivenUp:
            entry.forget_tries()

    # After a replacement

    def _rewinds(self) -> bool:
        is_at_end = self.feed.is_over and self.window.current is None
        if self.must_rewind and (self._has_given or is_at_end):
            return super()._rewinds()
        if self._must_compare and not self._member.is_unsettled:
            self._compare()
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
        birth = 0 if self._arrival is None else member.birth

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
        if self._arrival is None:
            return
        if was_apart:
            self._arrival.caveats.append(
                "the loop changes weights by hand, so that what this rank has reported or saved "
                "in the interrupted step may be of other weights. They have been copied anew"
            )
        entry = self.window.current
        self._arrival.tell(self.feed.index if entry is None else entry.record.index)
        self._arrival = None

    def _rehearsal(self) -> Rehearsal | None:
        """The rehearsal that takes the place of the step which is about to begin, if any."""
        if self._owes_update:
            assert self._mark is not None and self._mark.update is not None
            assert self._giving_now is not None
            update = self._mark.update
            self._giving_now.go.block.try_number = update.try_number
            return Rehearsal(Outcome.PASSED, self._loss, update.number, self._take_over_at_update)
        if self.must_rewind:
            return Rehearsal(self._standing.outcome or Outcome.UNFINISHED, self._loss)
        return None

    # A meeting

    def standing(self) -> str:
        giving = self._giving_now
        if giving is not None and giving.outcome is not None:
            return Standing(giving.outcome, needs_rehearsal=True).to_text()
        return self._standing.to_text()

    def obstacle(self) -> str:
        assert self._mark is not None
        if any(adapter.wrapper in replicas.meant_to_differ for adapter in self.belongings.adapters):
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

    def send(self, link: Link) -> None:
        mark = self._mark
        assert mark is not None and mark.snapshot is not None
        handover.send_model(link, self.belongings)
        handover.send_large(link, mark.snapshot.things)
        link.send_json(self._donors_counts if self._owes_update else self._tallies.read())
        if mark.update is not None:
            assert self._settings_after_update is not None
            handover.send_value(link, self._settings_after_update.thaw())
            gradients = [weight.grad for weight in self._waiting_weights()]
            handover.send_gradients(link, self._gradients if self._owes_update else gradients)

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

    # A newcomer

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

    def _take_over_at_update(self) -> None:
        mark = self._mark
        giving = self._giving_now
        assert mark is not None and mark.update is not None and giving is not None
        assert self._settings_after_update is not None
        self.snapshots.put(mark.update.snapshot, with_gradients=False)
        self.snapshots.put_settings(self._settings_after_update.thaw())
        for weight, gradient in zip(self._waiting_weights(), self._gradients, strict=True):
            weight.grad = weight.grad if gradient is None else gradient
        self._gradients = []
        present = giving.scalars()
        for name, value in mark.update.scalars.thaw().items():
            overwrite(present.get(name), value)

        giving.update_count = mark.update.number
        self._owes_update = False
        self._has_given = True
        team.end_rehearsal(self._member)
