"""Bring a newcomer's loader to where its predecessor's was, and get the window's batches again.

A loader with a ``state_dict`` is loaded. Any other is read from the start of the epoch, with the
random state that it had. A print of each batch shows whether the same one has come.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from collsafe._course import batches
from collsafe._course.feed import Feed, parts_of
from collsafe._course.snapshot import random_state, set_random_state
from collsafe._course.window import Entry
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.tape import Tape
from collsafe._step.restore import generators
from collsafe._uneven.turns import Memory, Turns

__protected__ = False

_LEAD_IN = 4
"""How many fetches before the window are repeated with their own random state.

A loader may read ahead, as Accelerate's does, and so draw for a batch during an earlier fetch.
"""
_MAX_EPOCHS_KEPT = 64
"""For a loader whose workers live on, and carry their random state from one epoch to the next."""


@dataclass
class _EpochStart:
    loaders_generators: Frozen
    random: Frozen | None = None
    """The default generators at the first fetch. None until then."""
    tape: Tape = field(default_factory=Tape)
    """Accelerate's loader broadcasts its generator as it begins."""


class _Fetch(NamedTuple):
    epoch: int
    number: int
    random: Frozen
    print: int | None
    """None for padding."""


class _Bookmark(NamedTuple):
    """The loader's own state, before it gave one batch."""

    epoch: int
    number: int
    state: Frozen


@dataclass
class Trail:
    """Where the feed is, and how it has come there. It is part of each mark."""

    epochs: int = 0
    """How many the loop has. A newcomer may count fewer, if it has resumed from a checkpoint."""
    epoch: int = 0
    number: int = 0
    index: int = 0
    memory: Memory | None = None
    starts: dict[int, _EpochStart] = field(default_factory=dict)
    bookmarks: tuple[_Bookmark, ...] = ()
    """Oldest first. Reading begins at the first of an epoch, if it has any."""
    fetches: list[_Fetch] = field(default_factory=list)
    """Those of the window, and of its lead-in."""
    first_exact: tuple[int, int] = (0, 0)
    """The epoch and the number of the first of those that must give the same batch again."""
    seconds: float = 0.0
    """How long the present epoch has lasted. Reading up to here cannot take longer."""


class Reader:
    """Fetches from the feed, and keeps the trail."""

    def __init__(self, feed: Feed, member: Member) -> None:
        self._feed = feed
        self._member = member
        self.trail = Trail()
        self._epoch_began_at = time.monotonic()
        self.talks_in_each_fetch = False
        self._has_state = hasattr(feed.data, "state_dict") and hasattr(feed.data, "load_state_dict")
        self._has_lasting_workers = any(
            getattr(part, "persistent_workers", False) is True for part in parts_of(feed.data)
        )

    def _loaders_generators(self) -> list[generators.Generator]:
        values = [
            value
            for part in parts_of(self._feed.data)
            for value in getattr(part, "__dict__", {}).values()
        ]
        found = {id(value): value for value in values if generators.is_generator_class(type(value))}
        return list(map(generators.generator_of, found.values()))

    # In a sound run

    def _start_of_epoch(self) -> _EpochStart:
        """That of the present epoch. The first call must come before its first fetch."""
        starts = self.trail.starts
        if self._feed.epoch not in starts:
            states = [generator.get_state() for generator in self._loaders_generators()]
            starts[self._feed.epoch] = _EpochStart(Frozen(states, is_own=True))
            self._epoch_began_at = time.monotonic()
        return starts[self._feed.epoch]

    def trail_now(self, begins_window: bool) -> Trail:
        """The trail for a mark. With ``begins_window``, no earlier batch is needed any more."""
        feed = self._feed
        self._start_of_epoch()
        trail = self.trail
        trail = replace(
            trail,
            epochs=feed.epochs,
            epoch=feed.epoch,
            number=feed.number,
            index=feed.index,
            memory=None if feed.turns is None else feed.turns.memory(),
            fetches=trail.fetches[:],
            seconds=time.monotonic() - self._epoch_began_at,
        )
        if begins_window or not feed.number:
            trail.bookmarks += self._bookmark()
        if begins_window:
            self._shorten(trail)
        return trail

    def _shorten(self, trail: Trail) -> None:
        """Drop what only the earlier windows have needed."""
        # A rank that has run out keeps its last batches, since it needs one to pad with.
        real = [
            fetch
            for fetch in trail.fetches
            if fetch.epoch == trail.epoch and fetch.print is not None
        ]
        end = real[-1].number + 1 if real else 0
        first = max(0, end - _LEAD_IN)
        bookmarks = [
            bookmark
            for bookmark in trail.bookmarks
            if bookmark.epoch == trail.epoch and bookmark.number <= end
        ]
        early = [bookmark for bookmark in bookmarks if bookmark.number <= first]
        if early:
            first = early[-1].number
            bookmarks = bookmarks[len(early) - 1 :]
        trail.bookmarks = tuple(bookmarks)
        trail.fetches = [fetch for fetch in real if fetch.number >= first]
        trail.first_exact = (trail.epoch, trail.number - 1)
        kept_count = _MAX_EPOCHS_KEPT if self._has_lasting_workers else 0
        trail.starts = {
            epoch: start
            for epoch, start in trail.starts.items()
            if epoch < kept_count or epoch == trail.epoch
        }

    def _bookmark(self) -> tuple[_Bookmark, ...]:
        """One for the present place, unless the loader has no state."""
        feed = self._feed
        # Before its first batch, the question may start the loader, and so draw random numbers.
        if not self._has_state or not feed.index:
            return ()
        data: Any = feed.data
        try:
            return (_Bookmark(feed.epoch, feed.number, Frozen(data.state_dict(), is_own=True)),)
        except Exception:  # Accelerate's loaders all have the method, and only some a state.
            self._has_state = False
            return ()

    def fetch(self) -> Entry | None:
        feed = self._feed
        epoch, number = feed.epoch, feed.number
        start = self._start_of_epoch()
        random = Frozen(random_state(), is_own=True)
        tape = Tape(has_blocks=False)
        self._member.tape = tape
        try:
            entry = feed.fetch()
        finally:
            self._member.tape = None
        if number == 0:
            self.trail.starts[epoch] = replace(start, random=random, tape=tape)
        if entry is not None:
            self.talks_in_each_fetch |= bool(number and len(tape))
            print_ = batches.print_of(entry.held[0]) if entry.held else None
            self.trail.fetches.append(_Fetch(epoch, number, random, print_))
        return entry

    # In a newcomer

    def follow(self, trail: Trail) -> tuple[dict[tuple[int, int], tuple[Turns, Any]], bool]:
        """Returns each batch of the trail by epoch and number, and whether all are as they were."""
        self.trail = trail
        self._feed.epochs = trail.epochs
        self._epoch_began_at = time.monotonic() - trail.seconds
        found, are_same = self._read(reads_earlier_epochs=False)
        if self._has_lasting_workers and not are_same and 0 < trail.epoch <= _MAX_EPOCHS_KEPT:
            found, are_same = self._read(reads_earlier_epochs=True)
        feed = self._feed
        feed.epoch, feed.number, feed.index = trail.epoch, trail.number, trail.index
        return found, are_same

    def _read(
        self, reads_earlier_epochs: bool
    ) -> tuple[dict[tuple[int, int], tuple[Turns, Any]], bool]:
        trail = self.trail
        fetches = {(fetch.epoch, fetch.number): fetch for fetch in trail.fetches}
        first_epoch = min([trail.epoch, *(fetch.epoch for fetch in trail.fetches)])
        if self._has_lasting_workers and first_epoch and not self._first_bookmark(first_epoch):
            self._start_lasting_workers(first_epoch, reads_earlier_epochs)

        found = {}
        are_same = True
        for epoch in range(first_epoch, trail.epoch + 1):
            end = max((number + 1 for at, number in fetches if at == epoch), default=0)
            end = trail.number if epoch == trail.epoch else end
            for turns, number, item in self._read_epoch(epoch, end, fetches):
                fetch = fetches.get((epoch, number))
                if fetch is not None and (epoch, number) >= trail.first_exact:
                    found[epoch, number] = (turns, item)
                    are_same &= fetch.print is None or fetch.print == batches.print_of(item)
        return found, are_same

    def _read_epoch(
        self, epoch: int, end: int, fetches: dict[tuple[int, int], _Fetch]
    ) -> Iterator[tuple[Turns, int, Any]]:
        """Read the epoch's batches before number ``end``."""
        feed = self._feed
        if feed.turns is not None:
            feed.turns.finish()
            feed.turns = None
        start = self.trail.starts[epoch]
        states = start.loaders_generators.thaw()
        for generator, state in zip(self._loaders_generators(), states, strict=False):
            generator.set_state(state)

        first = 0
        bookmark = self._first_bookmark(epoch)
        data: Any = feed.data
        if end:
            turns = feed.begin_epoch(epoch)
        if bookmark is not None:
            first = bookmark.number
            data.load_state_dict(bookmark.state.thaw())
        if not end or start.random is None:
            return  # The epoch begins in the usual way.

        set_random_state(start.random.thaw())
        with self._playing(start.tape):
            for number in range(first, end):
                fetch = fetches.get((epoch, number))
                if fetch is not None and number:
                    set_random_state(fetch.random.thaw())
                yield turns, number, turns.read_alone()

    def _first_bookmark(self, epoch: int) -> _Bookmark | None:
        """The place from which the epoch is read. None if that is its start, with no state."""
        trail = self.trail
        first = min((fetch.number for fetch in trail.fetches if fetch.epoch == epoch), default=0)
        found = (mark for mark in trail.bookmarks if mark.epoch == epoch and mark.number <= first)
        return next(found, None)

    @contextlib.contextmanager
    def _playing(self, tape: Tape) -> Iterator[None]:
        tape.rewind()
        with self._member.in_mode(Mode.ALONE, tape):
            yield

    def _start_lasting_workers(self, first_epoch: int, reads_all: bool) -> None:
        """They get their seeds in the first epoch, and draw on from there."""
        for part in parts_of(self._feed.data):
            if getattr(part, "__dict__", {}).get("_iterator") is not None:
                part._iterator = None
        deadline = time.monotonic() + self._member.patience / 2
        for epoch in range(first_epoch if reads_all else 1):
            for turns, _, _ in self._read_epoch(epoch, 2**62 if reads_all else 1, {}):
                if turns.has_run_out or time.monotonic() > deadline:
                    break
