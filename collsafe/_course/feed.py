"""The batches of all epochs, fetched in step with the other ranks."""

from __future__ import annotations

import functools
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from collsafe._course.window import Entry, Record
from collsafe._runtime import signals
from collsafe._uneven.turns import Turns

_NAMES_OF_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "iterable")
"""The attributes in which a loader, or something around it, holds what decides the order."""


class Feed:
    """Each epoch is one pass of ``together``."""

    def __init__(
        self,
        data: Iterable[Any],
        target: object,
        epochs: int,
        stop_on: tuple[signal.Signals, ...],
        pad: bool | Callable[[], Any] | None,
    ) -> None:
        self.data = data
        self.epochs = epochs
        self._held = signals.HeldSignals()
        """One for all epochs, or a signal between two of them would end the process."""
        self._stop_on = stop_on
        self._make_turns = functools.partial(Turns, data, target, stop_on, pad, self._held)
        self.turns: Turns | None = None
        """The loop of the present epoch. None until that has begun."""
        self.epoch = 0
        self.number = 0
        """How many batches the present epoch has had."""
        self.index = 0
        """How many batches all epochs have had."""
        self.signal: signal.Signals | None = None

    @property
    def is_over(self) -> bool:
        return self.epoch >= self.epochs or self.signal is not None

    def hold_signals(self) -> None:
        """Begin to note the signals of ``stop_on`` now, and not only at the first batch."""
        self._held.hold(self._stop_on)

    def begin_epoch(self, epoch: int) -> Turns:
        # A program with a loop over epochs of its own has set the epoch, and that must stay.
        for part in parts_of(self.data) if self.epochs > 1 else ():
            set_epoch = getattr(part, "set_epoch", None)
            if callable(set_epoch):
                set_epoch(epoch)
        self.turns = self._make_turns()
        return self.turns

    def fetch(self) -> Entry | None:
        """Meet the other ranks, and return the next batch. None at the end of an epoch."""
        turns = self.turns or self.begin_epoch(self.epoch)
        fetched = turns.fetch(self.number)
        if fetched is None:
            self.signal = turns.signal
            self.turns = None
            self.epoch += 1
            self.number = 0
            return None
        setting, item = fetched
        entry = Entry(Record(self.index, self.epoch, setting), turns)
        if not setting.turn.is_padding:
            entry.held.append(item)
        self.index += 1
        self.number += 1
        return entry

    def may_end_epoch(self, entry: Entry) -> bool:
        """Whether this rank may have no batch after the entry's in that epoch."""
        setting = entry.record.setting
        try:
            length = len(self.data)  # type: ignore[arg-type]
        except Exception:  # A loader passes the question on to a dataset, which may raise anything.
            return setting.is_last
        return setting.is_last or setting.turn.number + 1 >= length

    def close(self, is_spoiled: bool) -> None:
        if self.turns is not None:
            self.turns.close()
            self.turns = None
        if is_spoiled:
            self._held.drop_warnings()
        self._held.release()


def parts_of(data: object) -> Iterator[Any]:
    """The loader, its samplers and its data set, each once, and in the same order every time."""
    pending = [data]
    seen_ids = set()
    while pending:
        part = pending.pop(0)
        if part is None or id(part) in seen_ids:
            continue
        seen_ids.add(id(part))
        yield part
        attributes = getattr(part, "__dict__", {})
        pending += [attributes.get(name) for name in _NAMES_OF_PARTS]
