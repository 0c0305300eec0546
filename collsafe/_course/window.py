"""The batches since the last update, and what has become of each."""

from __future__ import annotations

import enum
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from collsafe._recovery.retrying.series import Go, Series
from collsafe._uneven.turns import Memory, Setting, Turns


class Outcome(str, enum.Enum):
    """How a step's block has ended. It is the same on all ranks."""

    PASSED = "passed"
    SKIPPED = "skipped"
    SKIPPED_WITH_WINDOW = "skipped, and the window's gradients dropped"
    UNFINISHED = "unfinished"
    """It is to be given again, after a retry or a loss."""

    @property
    def is_skip(self) -> bool:
        return self in (Outcome.SKIPPED, Outcome.SKIPPED_WITH_WINDOW)


@dataclass
class Record:
    """What a newcomer needs to know of an entry. It is left in the locker."""

    index: int
    epoch: int
    setting: Setting
    outcome: Outcome = Outcome.UNFINISHED
    position: Any = None
    """The random state and the counts with which it was first given, if those are kept."""
    memory: Memory | None = None
    """That of its loop, at the same moment."""


@dataclass(eq=False)
class Entry:
    """A batch, with its retries."""

    record: Record
    turns: Turns
    held: list[Any] = field(default_factory=list)
    """The batch, in whatever form it is kept. Empty for padding, and once it is let go."""
    series: Series | None = None
    goes: Generator[Go, None, None] | None = None
    """The runs that are under way, if a retry is due."""
    go: Go | None = None
    was_entered: bool = False
    """Whether the program has opened a block on it."""

    def release(self) -> None:
        """Let go of the batch, since the program may hold on to a step."""
        self.held = []
        if self.series is not None:
            self.series.release()

    def forget_tries(self) -> None:
        if self.goes is not None:
            # No retry is left undone, since the batch is given again from its first try.
            if self.go is not None:
                self.go.block.decision = None
            self.goes.close()
        if self.series is not None:
            self.series.release()
        self.series = self.goes = self.go = None


class Window:
    """The entries, and which of them is given next."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.cursor = 0

    @property
    def current(self) -> Entry | None:
        """None if the next batch has yet to be fetched."""
        return self.entries[self.cursor] if self.cursor < len(self.entries) else None

    @property
    def recent(self) -> list[Entry]:
        """The entry at the cursor, and the one before it."""
        return self.entries[max(0, self.cursor - 1) : self.cursor + 1]

    def drop_finished(self) -> None:
        """Begin a new window at the cursor."""
        for entry in self.entries[: self.cursor]:
            entry.release()
        del self.entries[: self.cursor]
        self.cursor = 0
