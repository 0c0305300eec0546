"""Warnings about a run's health. Each is logged once, by the lowest rank that has it."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from collsafe import _checks
from collsafe._protocol.sums import Key, Sum
from collsafe._protocol.text import clip, printable
from collsafe._settings import log

_MAX_TEXT_LENGTH = 2000


class Notice(enum.Enum):
    """What a warning is about. The value is its key when the ranks compare what they have."""

    DROPPED_UPDATES = "notice:dropped"
    NO_LABELS = "notice:labels"
    NONFINITE = "notice:value"
    NONFINITE_AVERAGE = "notice:average"
    """A non-finite value in averaged gradients, where it may have come from any rank.

    It must be listed after ``NONFINITE``. If some rank has that notice, which names the source,
    this one is left out.
    """
    ZERO_LOSS = "notice:zero"

    @property
    def topic(self) -> Notice:
        """Of the notices with one topic, only the first is logged."""
        if self is Notice.NONFINITE_AVERAGE:
            return Notice.NONFINITE
        return self


class Notices:
    """The warnings of one loop on one rank."""

    def __init__(self) -> None:
        self.pending: dict[Notice, str] = {}
        """The text of each notice that this rank has, and that the others have not heard of."""
        self.reported: set[Notice] = set()
        """The notices that have been dealt with. The set is the same on all ranks."""

    def add(self, notice: Notice, text: str) -> None:
        if notice not in self.reported:
            self.pending.setdefault(notice, text)

    def has(self, notice: Notice) -> bool:
        """Whether the notice has been logged, or is about to be."""
        return notice in self.reported or notice in self.pending

    def take_pending(self) -> dict[Notice, str]:
        pending = self.pending
        self.pending = {}
        return pending

    def report(self, own_texts: Mapping[Notice, str], sums: Mapping[Key, Sum], rank: int) -> None:
        """Log each notice for which this is the lowest rank. ``sums`` says which ranks have it."""
        for notice in Notice:
            found = sums.get(notice.value)
            if found is None:
                continue
            if found.first == rank and notice.topic not in self.reported:
                who = f"rank {rank}"
                if found.ranks > 1:
                    who += f" and {found.ranks - 1} more"
                text = printable(clip(own_texts[notice], _MAX_TEXT_LENGTH))
                log.warning("collsafe: on %s, %s. This is reported once.", who, text)
            self.reported |= {notice, notice.topic}
            _checks.leave_learning_to_guard()
