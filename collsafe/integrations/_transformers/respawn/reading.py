"""Follow a trainer's loader, keep a step's batches, and bring a newcomer's loader to that place.

A newcomer reads its epoch from the start, with the random state that its predecessor had. Trainer's
own way to skip batches is faster, but leaves workers and collators with other random draws.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from collsafe._course.batches import print_of
from collsafe._course.feed import parts_of
from collsafe._course.kept import BatchKeeper, FetchedBatch
from collsafe._course.snapshot import random_state, set_random_state
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.tape import Tape
from collsafe._step.restore import generators
from collsafe.integrations._transformers.respawn.attributes import Attributes, Foreign

_MAX_EPOCHS_KEPT = 16
"""For a loader whose workers live on, and carry their random state from one epoch to the next."""
_FETCHES_KEPT = 2
"""Accelerate's loader makes each batch during the fetch of the one before."""
_END = object()


def _random_now() -> Frozen:
    return Frozen(random_state(), is_own=True)


@dataclass
class _Greeting:
    """How the callbacks were told of an epoch. They may shuffle or swap the data there."""

    random: Frozen
    counts: dict[str, float]
    tape: Tape


@dataclass
class EpochStart:
    """How an epoch has begun."""

    greeting: _Greeting
    skipped: int
    """The batches that Trainer has left out, since it has resumed in the midst of the epoch."""
    resumed_from: str | None
    data: Frozen
    """The counts and the generators in the loader, its parts and the collator."""
    random: Frozen
    """As Trainer asks the loader for its iterator."""
    random_at_first_fetch: Frozen | None = None
    tape: Tape = field(default_factory=lambda: Tape(has_blocks=False))
    """Accelerate's loader may broadcast its generator as it begins."""
    length: int = 0
    """How many batches were read, once the epoch is over."""


class _Evaluations(NamedTuple):
    """The use of an evaluation's loader that Trainer keeps, since its workers live on."""

    random: Frozen
    """As they were started, and drew their seeds."""
    passes: int


@dataclass
class Trail:
    """Where the loader is, and how it has come there. It is part of each mark."""

    epoch: int = 0
    starts: dict[int, EpochStart] = field(default_factory=dict)
    evaluations: dict[str, _Evaluations] = field(default_factory=dict)
    """By Trainer's key for the loader."""
    count: int = 0
    """How many batches have been read in this epoch."""
    has_run_out: bool = False
    position: int = 0
    """Trainer's count of the epoch's batches, as the step began."""
    size: int = 0
    """How many batches the step has. 0 until they have been fetched."""
    randoms: tuple[Frozen, ...] = ()
    """From before the latest fetches."""
    print: int | None = None
    """Of the latest batch."""
    seconds: float = 0.0
    """How long the epochs in ``starts`` have lasted. Reading up to here cannot take longer."""


class Reading:
    """Stands between Trainer and the iterator of each epoch."""

    def __init__(self, trainer: Any, member: Member) -> None:
        self._trainer = trainer
        self._member = member
        self._trail = Trail()
        self._began_at = time.monotonic()
        self._greeting: _Greeting | None = None
        self._iterator: Iterator[Any] | None = None
        self._kept: list[tuple[FetchedBatch, Frozen]] = []
        """The step's batches, each with the random state after its fetch."""
        self._latest: Any = _END
        """The latest batch, until its print has been taken."""
        self._keeper = BatchKeeper()
        self.talks_in_each_fetch = False

    @property
    def trail(self) -> Trail:
        return replace(self._trail, seconds=time.monotonic() - self._began_at)

    @property
    def start(self) -> EpochStart:
        return self._trail.starts[self._trail.epoch]

    @property
    def is_batch_lost(self) -> bool:
        return any(batch.is_lost(reads_values=True) for batch, _ in self._kept)

    def _data(self, loader: object) -> list[Attributes]:
        parts = [*parts_of(loader), self._trainer.data_collator]
        return [
            Attributes(part, Foreign(), _is_count_or_generator)
            for part in parts
            if hasattr(part, "__dict__")
        ]

    def _talking(self, tape: Tape) -> contextlib.AbstractContextManager[None]:
        """The survivors do it again for a newcomer that has yet to, and others play the tape."""
        if self._member.mode is Mode.PLAIN:
            return contextlib.nullcontext()
        return self._member.in_mode(Mode.HELD, tape)

    # An epoch

    def greeting(self) -> contextlib.AbstractContextManager[None]:
        """Put this around ``on_epoch_begin``."""
        state = self._trainer.state
        counts = {"epoch": state.epoch, "global_step": state.global_step}
        self._greeting = _Greeting(_random_now(), counts, Tape(has_blocks=False))
        return self._talking(self._greeting.tape)

    def begin_epoch(self, epoch: int, loader: object, skipped: int, resumed: str | None) -> None:
        assert self._greeting is not None
        has_lasting_workers = getattr(loader, "persistent_workers", False) is True
        starts = self._trail.starts
        if not has_lasting_workers or len(starts) >= _MAX_EPOCHS_KEPT:
            starts = {}
            self._began_at = time.monotonic()
        data = Frozen([part.state_dict() for part in self._data(loader)], is_own=True)
        start = EpochStart(self._greeting, skipped, resumed, data, _random_now())
        self._trail = Trail(
            epoch, starts | {epoch: start}, self._trail.evaluations, position=skipped
        )

    def note_loaded_random_state(self) -> None:
        if self._iterator is None:
            self.start.random = _random_now()

    def end_epoch(self) -> None:
        if self._trail.epoch in self._trail.starts:
            self.start.length = self._trail.count + self._trail.has_run_out
        self._iterator = None  # Its workers end with it.
        self._let_go()

    def _let_go(self) -> None:
        if self._kept:
            self._keeper.learn_from([batch for batch, _ in self._kept])
        self._kept = []

    # A step

    def begin_step(self, iterator: Iterator[Any]) -> None:
        if self._iterator is None:
            self._iterator = iterator
        self._let_go()
        self._trail.position += self._trail.size
        self._trail.size = 0

    def batches(self) -> Iterator[Any]:
        """The step's batches. Those that an earlier run of the step has fetched come first."""
        for number in itertools.count():
            if number < len(self._kept):
                set_random_state(self._kept[number][1].thaw())
            elif not self._fetch():
                return
            yield self._kept[number][0].give()

    def _fetch(self) -> bool:
        assert self._iterator is not None
        trail = self._trail
        random = _random_now()
        tape = Tape(has_blocks=False)
        with self._talking(tape):
            batch = next(self._iterator, _END)
        if batch is _END:
            trail.has_run_out = True
            return False
        if trail.count == 0:
            self.start.random_at_first_fetch = random
            self.start.tape = tape
        self.talks_in_each_fetch |= bool(trail.count and len(tape))
        trail.count += 1
        trail.randoms = (*trail.randoms, random)[-_FETCHES_KEPT:]
        self._latest = batch
        self._kept.append((self._keeper.keep(batch), _random_now()))
        return True

    def note_size(self, size: int) -> None:
        self._trail.size = size
        if self._latest is not _END:
            self._trail.print = print_of(self._latest)
            self._latest = _END

    # An evaluation

    def get_eval_dataloader(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = plain(*args, **kwargs)
        for key, kept in getattr(self._trainer, "_eval_dataloaders", {}).items():
            if kept is loader:
                trail = self._trail
                random, passes = trail.evaluations.get(key) or (_random_now(), 0)
                trail.evaluations = trail.evaluations | {key: _Evaluations(random, passes + 1)}
        return loader

    # In a newcomer

    def follow(self, trail: Trail) -> None:
        self._trail = replace(trail)
        self._began_at = time.monotonic() - trail.seconds

    def _playing(self, tape: Tape) -> contextlib.AbstractContextManager[None]:
        tape.rewind()
        return self._member.in_mode(Mode.ALONE, tape)

    def repeat_start(self, epoch: int, loader: Any, greet: Callable[[], object]) -> None:
        """Bring the data to where they were as Trainer began the epoch, if that is on the trail."""
        start = self._trail.starts.get(epoch)
        if start is None:
            return
        vars(self._trainer.state).update(start.greeting.counts)
        set_random_state(start.greeting.random.thaw())
        with self._playing(start.greeting.tape):
            greet()
        for part, saved in zip(self._data(loader), start.data.thaw(), strict=False):
            part.load_state_dict(saved)
        set_random_state(start.random.thaw())

        # After a resume in its midst, the epoch was read by a copy of the loader.
        if epoch < self._trail.epoch and not start.skipped:
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            with self._playing(start.tape):
                for _ in itertools.islice(loader, start.length):
                    pass

    def repeat_evaluations(self) -> None:
        """Start the lasting workers of the evaluations, and have them draw as they had."""
        evaluations = self._trail.evaluations
        for key, (random, passes) in evaluations.items():
            loader = self._trainer.get_eval_dataloader(None if key == "eval" else key)
            set_random_state(random.thaw())
            earlier_prints = None
            with self._member.in_mode(Mode.ALONE):
                for _ in range(passes):
                    prints = list(map(print_of, loader))
                    if prints == earlier_prints:
                        break  # They draw nothing.
                    earlier_prints = prints
        self._trail.evaluations = evaluations

    def read_up(self, iterator: Iterator[Any]) -> bool:
        """Read as far as the trail goes. Returns whether the last batch is as it was."""
        trail = self._trail
        self._iterator = iterator
        first_kept = trail.count - len(trail.randoms)
        randoms = {0: self.start.random_at_first_fetch}
        randoms.update(enumerate(trail.randoms, first_kept))
        batch = _END
        with self._playing(self.start.tape):
            for number in range(trail.count):
                random = randoms.get(number)
                if random is not None:
                    set_random_state(random.thaw())
                batch = next(iterator, _END)
            if trail.has_run_out:
                next(iterator, _END)
        return not trail.count or (batch is not _END and print_of(batch) == trail.print)


def _is_count_or_generator(name: str, value: object) -> bool:
    return type(value) in (bool, int, float, str) or generators.is_generator_class(type(value))
