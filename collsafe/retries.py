"""``attempts``: try a failed step again, in a way that needs less memory."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

from collsafe._batches.pieces import Cut, Size
from collsafe._kept.notes import Origin
from collsafe._recovery.options import Scope, StepOptions, checked_options
from collsafe._recovery.policy import DEFAULT_TRIES, ErrorClasses, Kinds
from collsafe._recovery.retrying.series import Go, Series
from collsafe._recovery.retrying.splitting import refuse_loop_over_iterator
from collsafe._recovery.retrying.tries import RetryStyle
from collsafe._recovery.statement import refuse_function
from collsafe._recovery.step import Step
from collsafe.blocks import agreed

_MAX_TRIES = 16
_OPTIONS_OF_AGREED = [name for name in inspect.signature(agreed).parameters if name != "target"]


class Attempt(Step):
    """One run of a step, as ``attempts`` yields it.

    Enter it with ``with attempt:``, which opens a block like that of ``agreed``. It also has the
    attributes of a ``Step``, such as ``skipped``.

    Attributes:
        number: The try that this attempt belongs to, from 1. A try in pieces may take several
            attempts, which share its number. See ``attempts``.
    """

    def __init__(self, go: Go) -> None:
        super().__init__()
        self._notes = go.notes
        self.number = go.block.try_number
        self._block = go.block
        self._splitter = go.splitter

    def __enter__(self) -> Attempt:
        caller = sys._getframe(1)
        # A retry runs the body again, and would find an iterator from outside it used up.
        refuse_loop_over_iterator(caller)
        if self._block.was_opened:
            raise RuntimeError(
                "An attempt can be entered only once. The loop over attempts gives the next."
            )
        self._block.open(caller, self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool | None:
        try:
            return self._block.close(error)
        finally:
            del error  # This frame joins the traceback, and must not form a cycle with it.

    def split(
        self, batch: Any, size: Size | None = None, cut: Cut | None = None
    ) -> Iterator[tuple[Any, float]]:
        """Yields ``(piece, share)``: one piece at first, and twice as many in each retry.

        Multiply each piece's loss by its share. If the loss is a mean, the shares add up to 1.
        Every rank runs the same number of pieces, so a rank with too few rows repeats a piece with
        share 0. An empty piece is replaced by such a repeat too. Accelerate and DeepSpeed count all
        pieces of a batch as one micro-batch. ``keep`` saves the whole batch, with no ``note``.

        Args:
            batch: Tensors, arrays and lists with an entry for each row, in tuples, lists, dicts and
                dataclasses. Scalars, strings and None go to every piece.
            size: Gives what a piece's loss is a mean over, such as its count of tokens. By default
                collsafe tries the counts of labels, of rows and of a mask's ones, and then a share
                of 1, as for a summed loss. It takes the first with which the pieces give the
                gradient of the whole batch.
            cut: ``cut(batch, n)`` gives at most ``n`` pieces, in place of the cutting by rows.

        Raises:
            ValueError: collsafe cannot tell how to cut a field. The error names the field.
        """
        if not self._block.is_open:
            raise RuntimeError(
                "attempt.split belongs inside its block: "
                "with attempt: for ... in attempt.split(batch)"
            )
        if self._notes is not None:
            self._notes.add(batch, Origin.SPLIT)
        return self._splitter.split(batch, size, cut)


def attempts(
    target: object = None,
    *,
    retry: Kinds,
    tries: int = DEFAULT_TRIES,
    exact: bool = True,
    **options: Any,
) -> Iterator[Attempt]:
    """Yields attempts at one step until one passes. Enter each by ``with attempt:``.

    An *attempt* is one run of the loop's body, in a block like that of ``agreed``. A *try* is one
    way to run the step. The first try runs it as usual. Each retry frees the memory of the failed
    try, and starts from the same weights, buffers and random state. It runs the whole batch with
    its activations on the host, or in smaller pieces if the body calls ``attempt.split(batch)``.

    A try in pieces may take several attempts. First comes a *check* that the pieces give the
    gradient of the whole batch, in attempts that end before the update and are undone. If the
    pieces do not give that gradient, or do not fit, the *fallback* runs the whole batch with its
    activations on the host.

    A ``NonFiniteError`` or a ``SpikeError`` in ``retry`` is not a matter of memory. The step runs
    just once more, unchanged. If the fault is gone, the step counts. If it repeats, ``skip``
    applies, or the error says that it can be reproduced. See ``docs/hardware.md``.

    Every attempt repeats the body's other side effects, such as logging or adding to a counter.
    With gradient accumulation, put all micro-batches of an update inside one attempt, since a
    failure drops the gradients of them all. See ``docs/retries.md`` for examples.

    Args:
        target: As for ``agreed``.
        retry: Exception classes. If every failure is one of them, and came before the update, there
            is another try.
        tries: The most tries for one step. Checks and the fallback do not count. If the last try
            fails, the error is raised, unless it is of a class given as ``skip``.
        exact: False leaves out the check, and so accepts pieces whose gradient differs from that
            of the whole batch, as with BatchNorm.
        **options: The options of ``agreed``, such as ``skip``: the exception classes for which the
            step is dropped and nothing is raised.

    Raises:
        RankError: A failure that is neither retried nor skipped.
        TypeError, ValueError: An option is bad. The error names it.
    """
    # This function is no generator, so that a bad option is refused here and not in the loop.
    step_options, style = checked_retry_options("attempts", retry, tries, exact, options)
    # A function as the target means ``@attempts`` used as a decorator, which would guard nothing.
    refuse_function(target)
    return _attempts(target, step_options._replace(checks_earlier_gradients=True), style)


def checked_retry_options(
    taker: str, retry: Kinds, tries: int, exact: bool, options: Mapping[str, Any]
) -> tuple[StepOptions, RetryStyle]:
    """``options`` are those of ``agreed``. ``taker`` is the function that was given them all."""
    retried_classes = ErrorClasses.checked(retry, "retry")
    if isinstance(tries, bool) or not isinstance(tries, int) or not 1 <= tries <= _MAX_TRIES:
        raise ValueError(f"tries must be a whole number from 1 to {_MAX_TRIES}, not {tries!r}.")
    if not isinstance(exact, bool):
        raise TypeError(f"exact is True or False, not {exact!r}.")
    unknown = options.keys() - _OPTIONS_OF_AGREED
    if unknown:
        own = "retry, tries, exact" + (", epochs, stop_on, pad" if taker == "steps" else "")
        raise TypeError(
            f"{taker} has no option {min(unknown)!r}. "
            f"It takes {own}, {', '.join(_OPTIONS_OF_AGREED)}."
        )
    step_options = checked_options(Scope.STEP, **options)
    policy = dataclasses.replace(step_options.policy, retry=retried_classes, tries=tries)
    return step_options._replace(policy=policy), RetryStyle(is_exact=exact)


def _attempts(target: object, options: StepOptions, style: RetryStyle) -> Iterator[Attempt]:
    with contextlib.closing(Series(style).goes(target, options)) as goes:
        yield from map(Attempt, goes)
