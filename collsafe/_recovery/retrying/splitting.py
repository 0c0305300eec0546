"""``attempt.split``: handing out a batch in pieces, and checking that a retry gets the same data.

A retry runs the user's code again. If that code takes its data from an iterator, the retry would
train on other batches, or on none, and nobody would notice. The checks here refuse such a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from collsafe._batches.fields import fields_of
from collsafe._batches.pieces import Cut, Piece, Size
from collsafe._batches.shapes import note_shapes
from collsafe._batches.walk import is_tensor
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.retrying.runs import RetryLoopError
from collsafe._runtime.cpython import frames, source
from collsafe._step import tracked_step

# This code runs inside the user's step, and can be interrupted wherever the step can.
__protected__ = False

_TAKE_DATA_FIRST = "Take the data from it before the loop over attempts, as in window = list(...)"
_checked_statements: set[tuple[str, int]] = set()


class _Field(NamedTuple):
    value: Any
    version: int | None
    """For a tensor: torch's count of the writes to it."""


class Splitter:
    """The batches that are split in the runs of one step."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._running_piece = contextlib.ExitStack()
        self._pieces_left = 0
        self._batches: list[Any] = []
        """The batches that the present run has split."""
        self._batches_expected = 0
        """The most batches that an earlier run has split."""
        self._first_batch: dict[str, _Field] = {}
        """The fields of the first batch of the latest run that had one."""

    def begin_run(self, runner: Runner) -> None:
        self._runner = runner
        self._batches_expected = max(self._batches_expected, len(self._batches))
        self._batches = []
        self._pieces_left = 0

    def release(self) -> None:
        self._batches = []
        self._first_batch = {}

    def split(self, batch: Any, size: Size | None, cut: Cut | None) -> Iterator[tuple[Any, float]]:
        """Cut and check the batch now, and not only when the first piece is asked for."""
        runner = self._runner
        assert runner is not None
        pieces = runner.pieces_of(batch, self._number_of(batch, runner), size, cut)
        if not self._batches:
            self._check_same_as_before(batch)
        self._batches.append(batch)
        return self._hand_out(runner, pieces)

    def _number_of(self, batch: Any, runner: Runner) -> int:
        """The batch's place in the window."""
        if not runner.is_check and tracked_step.is_in_optimizer_step():
            # L-BFGS calls its closure again and again, and a check has seen only the first call.
            for number, earlier in enumerate(self._batches):
                if earlier is batch:
                    return number
        return len(self._batches)

    def _hand_out(self, runner: Runner, pieces: list[Piece]) -> Iterator[tuple[Any, float]]:
        self._pieces_left += len(pieces)
        for piece in pieces:
            self._pieces_left -= 1
            with contextlib.ExitStack() as stack:
                # ``end_run`` closes the stack too, in case the program holds on to this generator.
                self._running_piece.push(stack)
                stack.enter_context(runner.piece(pieces, piece))
                note_shapes(piece.batch)
                yield piece.batch, piece.share
        runner.end_batch()

    def _check_same_as_before(self, batch: Any) -> None:
        fields = {
            name: _Field(value, _version_of(value)) for name, value in fields_of(batch).items()
        }
        for name, earlier in self._first_batch.items():
            if name not in fields or _has_other_rows(earlier, fields[name].value):
                raise RetryLoopError(
                    f"The retry was given another {name}, as by an iterator that has moved on. "
                    f"{_TAKE_DATA_FIRST}."
                )
        self._first_batch = fields

    def check_all_pieces_ran(self) -> None:
        if self._pieces_left:
            raise RetryLoopError(
                "The step was updated or ended before the last piece of its batch. Let the loop "
                "over attempt.split run to its end, and call optimizer.step() after it."
            )

    def check_complete(self) -> None:
        """Raises unless the run has covered all of the step's data."""
        self.check_all_pieces_ran()
        if len(self._batches) < self._batches_expected:
            raise RetryLoopError(
                "The retry had fewer batches, as from an iterator that is used up. "
                f"{_TAKE_DATA_FIRST}."
            )

    def end_run(self, has_raised: bool) -> None:
        self._running_piece.close()
        if not has_raised:
            self.check_complete()


def refuse_loop_over_iterator(caller: FrameType) -> None:
    """Raises if the body of the caller's ``with`` statement loops over an iterator from outside.

    This way the mistake shows in the first step, and not at the first retry, hours into the run.
    """
    statement = (caller.f_code.co_filename, caller.f_lineno)
    if statement in _checked_statements:
        return
    for name in source.looped_over(*statement):
        variables = caller.f_globals | frames.variables(caller)
        if isinstance(variables.get(name), Iterator):
            raise TypeError(
                f"`{name}` is an iterator, which a retry would find used up. {_TAKE_DATA_FIRST}."
            )
    _checked_statements.add(statement)


def _version_of(value: Any) -> int | None:
    if is_tensor(value) and not value.is_inference():  # An inference tensor keeps no count.
        return int(value._version)
    return None


def _has_other_rows(earlier: _Field, value: Any) -> bool:
    """Whether ``value`` is shown to be other data than the earlier try had."""
    before = earlier.value
    if before is value:
        return False
    if earlier.version != _version_of(before):
        return False  # The earlier tensor has been written to since, so what it held is not known.
    if hasattr(before, "ndim"):
        if before.shape != getattr(value, "shape", None):
            return True
        is_nan = before != before
        return not ((before == value) | is_nan).all()
    if isinstance(before, list | tuple):
        # Other objects, such as images, may compare by identity although they were loaded anew.
        is_comparable = all(isinstance(row, str | int | list) for row in before)
        return is_comparable and bool(before != value)
    return False  # The value has no rows, and may well differ between tries.
