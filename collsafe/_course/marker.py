"""A loop that leaves a mark before each turn and each update, for a newcomer to take over at.

This is all that ``--respawn`` adds to a run in which no rank is lost.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence

from collsafe._course import variables
from collsafe._course.course import Giving
from collsafe._course.feed import Feed
from collsafe._course.givings import CoveredGiving
from collsafe._course.marks import Mark, Update
from collsafe._course.rehearsal import Rehearsal
from collsafe._course.rereading import Reader
from collsafe._course.rewinder import Rewinder, Start
from collsafe._course.window import Entry
from collsafe._course.writes import WriteWatch
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._respawn import notices
from collsafe._respawn.frozen import Frozen, size_of
from collsafe._respawn.member import GivenUp, Member, Mode
from collsafe._respawn.tape import Tape
from collsafe._torch.device import transfers

__protected__ = False

_UPDATE_OUTSIDE = "an optimizer steps outside the step's block"
_TALKING_LOADER = (
    "the loader gets each batch from another rank. With Accelerate, pass "
    "DataLoaderConfiguration(dispatch_batches=False)"
)


class Marker(Rewinder):
    """Keeps the locker up to date, and stops covering the loop where no newcomer could follow."""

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
        self._mark: Mark | None = None
        """The latest that was confirmed."""
        self._settings_after_update: Frozen | None = None
        self._giving_now: CoveredGiving | None = None
        self._before_block = Tape()
        self._writes = WriteWatch(size_of(self.belongings.weights))
        self._variables = variables.Collector()

    @property
    def _is_covering(self) -> bool:
        return self._member.mode is not Mode.PLAIN

    def _stop_covering(self, reason: str) -> None:
        if self._is_covering and self._member.close(reason):
            notices.cannot_help(reason)

    def _end(self) -> None:
        super()._end()
        self._member.close("the loop over steps is over")
        self._mark = None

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
        if self._giving_now is not None and self._is_covering:
            self._offer_update(self._giving_now)

    def _offer_update(self, giving: CoveredGiving) -> None:
        self._settle_wrappers(has_raised=False)
        self._member.await_pending_works()
        try:
            assert giving.caller is not None
            values = Frozen(self._variables.collect(giving.caller), is_own=True)
            try_number = giving.go.block.try_number
            update = Update(
                self.snapshots.take(),
                giving.update_count + 1,
                try_number,
                values,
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

    def _options_for(self, entry: Entry) -> StepOptions:
        options = super()._options_for(entry)
        return options._replace(
            before_update=self._before_update_vote, before_exit=self._settle_wrappers
        )

    def _give(self, entry: Entry) -> Generator[Giving, None, None]:
        self._begin_code_before_block()
        try:
            yield from super()._give(entry)
        finally:
            self._member.tape = None
        self._giving_now = None

    def _begin_code_before_block(self) -> None:
        """The survivors do not repeat it for a newcomer that takes over at the step's update."""
        self._before_block = self._tape_before_block()
        if self._is_covering:
            self._member.tape = self._before_block
            self._writes.begin()

    def _tape_before_block(self) -> Tape:
        return Tape()

    def _make_giving(self, entry: Entry) -> Giving:
        assert entry.go is not None
        batch = self._batch_of(entry)
        self._giving_now = CoveredGiving(entry, entry.go, batch, self._member, self._rehearsal)
        return self._giving_now

    def _rehearsal(self) -> Rehearsal | None:
        """The rehearsal that takes the place of the step which is about to begin, if any."""
        return None

    def before_update(self, updater: object) -> None:
        super().before_update(updater)
        if self._giving_now is None or not self._giving_now.is_open:
            self._stop_covering(_UPDATE_OUTSIDE)

    def _note_unknown_update(self, updater: object) -> None:
        super()._note_unknown_update(updater)
        self._stop_covering(self.start.obstacle)

    def _after_update(self, optimizer: object) -> None:
        super()._after_update(optimizer)
        if self._member.mode is Mode.STEP:
            self._stop_covering("an optimizer steps without waiting for all ranks")
        elif self._is_covering and not self._member.is_alone:
            # Some optimizers keep their count there, and a scheduler may change it next.
            self._settings_after_update = Frozen(self.snapshots.things.settings(), is_own=True)

    def _advance_tries(self, entry: Entry) -> None:
        try:
            with self._member.aside():
                super()._advance_tries(entry)
        except GivenUp:
            entry.forget_tries()
