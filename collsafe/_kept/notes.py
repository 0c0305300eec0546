"""The batches of the running step, held so that they can be kept if it fails."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from collsafe._batches import walk
from collsafe._batches.fields import ROOT_NAME
from collsafe._kept.outline import Outline
from collsafe._protocol.causes import namespace_of, raised_from
from collsafe._step.restore.generators import SavedGenerators

# A note is taken inside the user's step, and can be interrupted wherever the step can.
__protected__ = False

_MAX_NOTES = 256
_MAX_BYTES_OF_EARLIER = 256 * 2**20
"""How much memory a step's earlier batches may hold. A sound run must still fit."""
_SOURCE = "_collsafe_source"
"""The attribute in which an error has the ids of the tensors of the batch that it is about."""
_REDUCED = "_collsafe_reduced"


class Note:
    """One batch as its step found it, and the random state of that moment."""

    def __init__(self, batch: object) -> None:
        self.generators = SavedGenerators(ignore=())
        self.outline = Outline(batch, ROOT_NAME)
        self.path = ""
        """Its entry, once that is whole."""
        self.digest = b""
        """That of the batch in its entry."""


class Origin(enum.Enum):
    """How collsafe learns of a loop's batches."""

    NOTE = enum.auto()
    SPLIT = enum.auto()
    GUARD = enum.auto()


class Notes:
    """The notes of one step, which has several if it accumulates gradients."""

    is_in_use = False
    """Whether this process has ever taken a note."""

    def __init__(self, origin: Origin | None = None) -> None:
        """Without an ``origin``, the first batch that is named decides it."""
        self.origin = origin
        self.window: list[Note] = []
        """The notes of the present run of the step, in order."""
        self.present: Note | None = None
        """The note of the batch that is running."""
        self.earlier_paths: dict[bytes, str] = {}
        """The entries of the step's earlier runs, by the digests of their batches."""

    def add(self, batch: object, origin: Origin) -> None:
        """Take note of a batch that is about to run."""
        if self.origin not in (None, origin):
            return  # A loop that calls both ``note`` and ``split`` would name each batch twice.
        Notes.is_in_use = True
        self.origin = origin
        self.present = Note(batch)

        earlier = self.window
        held_bytes = sum(note.outline.nbytes for note in earlier)
        while held_bytes > _MAX_BYTES_OF_EARLIER or len(earlier) >= _MAX_NOTES:
            held_bytes -= earlier.pop(0).outline.nbytes
        self.window.append(self.present)

    def begin_run(self) -> None:
        """The step is run again, and names its batches anew. They need not be the same ones."""
        self.earlier_paths |= {note.digest: note.path for note in self.window if note.path}
        self.window = []
        self.present = None

    def drop_present(self) -> None:
        """The batch has been skipped, and so has no part in the rest of its window."""
        if self.present is not None:
            self.window.remove(self.present)
            self.present = None

    def clear(self) -> None:
        """The step is over."""
        self.window = []
        self.present = None
        self.earlier_paths = {}

    def sources_of(self, error: BaseException | None) -> list[Note]:
        """The notes that a bad value may have come from: all, unless the error names its batch."""
        ids = _source_ids(error)
        named = [note for note in self.window if ids and ids <= note.outline.tensor_ids]
        return named or list(self.window)


def blame(error: BaseException, batch: object = None) -> None:
    """Mark the error as being about a value of this rank's own, and not one that was reduced.

    ``batch`` holds the tensors of the batch that the value has come from, if that is known.
    """
    leaves = walk.leaves([("", walk.tensors_only(batch))])
    setattr(error, _SOURCE, frozenset(id(tensor) for _, tensor in leaves))


def blame_if_losses(error: BaseException, values: Iterable[object]) -> None:
    """``blame`` the error if it is about values with a graph. A reduced gradient has none."""
    if all(getattr(value, "grad_fn", None) is not None for value in values):
        blame(error)


def blame_all_ranks(error: BaseException) -> None:
    """Mark the error as being about reduced gradients."""
    setattr(error, _REDUCED, None)


def may_be_about_reduced(error: BaseException, if_unmarked: bool) -> bool:
    return _REDUCED in namespace_of(error) or (if_unmarked and _source_ids(error) is None)


def _source_ids(error: BaseException | None) -> frozenset[int] | None:
    if error is None:
        return None
    for link in (error, *raised_from(error)):
        ids = namespace_of(link).get(_SOURCE)
        if isinstance(ids, frozenset):
            return ids
    return None
