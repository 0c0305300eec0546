"""What a rescue tells the user's ``save``, and the outcome that it gets back."""

from __future__ import annotations

import enum
import json
from dataclasses import dataclass
from pathlib import Path

from collsafe._protocol.text import first_line, printable

__protected__ = True


@dataclass(frozen=True)
class RescueInfo:
    """What ``rescue`` tells ``save``.

    Attributes:
        updates: How many steps of an optimizer this rank has finished since the rescue began.
        together: All ranks are calling ``save``, and the process groups work.
        alone: No other rank is calling it.
        folder: A new, empty folder to write into, which is the same for ranks that save together.
            None if ``rescue`` was given no ``to``.
    """

    updates: int
    together: bool
    alone: bool
    folder: Path | None = None


@dataclass(frozen=True)
class Saved:
    """Says that a checkpoint is in place, and has been checked."""

    description: str
    """The words that follow the rank in a sentence, as in "saved out/checkpoint-7"."""
    path: str
    is_new: bool = True
    """False if it was there already."""


class SaveStatus(enum.Enum):
    SAVED = "saved"
    """Every saver has finished, and the files have been checked and given their name."""
    RETURNED = "returned"
    """``save`` has returned. It was given no folder, so what it has written is not known."""
    FAILED = "failed"
    """A saver has raised or was lost, or the files are incomplete."""
    NOTHING_NEW = "nothing new"
    """A trainer had taken no update since it began."""
    NOTHING_SAVED = "nothing saved"
    """No rank was intact, so ``save`` was not called."""
    LEFT_TO_ANOTHER = "left to another"
    """Another rank was elected to save, and that rank reports on it."""


@dataclass(frozen=True)
class SaveOutcome:
    """How a rescue went."""

    status: SaveStatus
    text: str
    """A sentence for the error, the log and the journal. No code looks into it."""
    path: str = ""
    """Where the checkpoint is, if there is one."""

    @classmethod
    def nothing_saved(cls, rank: int, flaw: str) -> SaveOutcome:
        text = f"Nothing was saved, since no rank is intact. For rank {rank}, {flaw}."
        return cls(SaveStatus.NOTHING_SAVED, printable(text))

    @classmethod
    def failed(cls, rank: int, type_name: str, message: str, remains: Path | None) -> SaveOutcome:
        """``remains`` is the folder with what the save has written, if it wrote anything."""
        text = f"The rescue's save failed on rank {rank} with {type_name}: {first_line(message)}"
        if remains is not None:
            text = f"{text.removesuffix('.')}. What it wrote is kept in {remains}."
        return cls(SaveStatus.FAILED, printable(text))

    def to_key(self) -> str:
        """The outcome as one string, which ranks can exchange with ``add_up``."""
        return json.dumps([self.status.value, self.text, self.path])

    @classmethod
    def from_key(cls, key: object) -> SaveOutcome:
        status, text, path = json.loads(str(key))
        return cls(SaveStatus(status), printable(str(text)), str(path))


@dataclass(frozen=True)
class Condition:
    """What one rank has to offer to a rescue."""

    flaw: str | None
    """Why its state is not as after an update, in words. None if it is."""
    is_whole: bool
    """Whether it holds all of the model and the optimizer, and not only shards."""
    has_whole_weights: bool
    updates: int

    def to_key(self) -> str:
        """The condition as one string, which ranks can exchange with ``add_up``."""
        return json.dumps([self.flaw, self.is_whole, self.has_whole_weights, self.updates])

    @classmethod
    def from_key(cls, key: object) -> Condition:
        flaw, is_whole, has_whole_weights, updates = json.loads(str(key))
        return cls(flaw and str(flaw), bool(is_whole), bool(has_whole_weights), int(updates))
