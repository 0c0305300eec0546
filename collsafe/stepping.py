"""``steps``: the whole training loop, with uneven data, skips, retries and replaced ranks."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, TypeVar

from collsafe._course import choice
from collsafe._course.course import Giving
from collsafe._course.feed import Feed
from collsafe._recovery.policy import DEFAULT_TRIES, Kinds
from collsafe._recovery.retrying.splitting import refuse_loop_over_iterator
from collsafe._recovery.statement import refuse_function
from collsafe._runtime import signals
from collsafe._step.restore import named
from collsafe.loops import check_data
from collsafe.retries import Attempt, checked_retry_options

_T = TypeVar("_T")


class LoopStep(Attempt, Generic[_T]):
    """One batch, as ``steps`` yields it. ``with step as batch:`` opens its block.

    It has all that an ``Attempt`` has, such as ``split``, ``skipped`` and ``error``. If ``error``
    is set after the block and ``skipped`` is not, the batch is going to be given again.

    Attributes:
        index: The number of the batch, from 0 and over all epochs.
        epoch: The number of its epoch, from 0.
    """

    def __init__(self, giving: Giving) -> None:
        super().__init__(giving.go)
        self._giving = giving
        self.index = giving.entry.record.index
        self.epoch = giving.entry.record.epoch

    @property
    def padding(self) -> bool:
        """Whether the batch is padding, as for ``together``."""
        body = self._giving.entry.turns.body
        body.has_read_padding = True
        return self._giving.entry.record.setting.turn.is_padding

    @property
    def weight(self) -> float:
        """0 for padding, and 1 for a real batch, as for ``together``."""
        return 0.0 if self.padding else self._giving.entry.turns.weight

    def __enter__(self) -> _T:  # type: ignore[override]
        caller = sys._getframe(1)
        if self._block.was_opened:
            raise RuntimeError(
                "A step can be entered only once. The loop over steps gives the next."
            )
        if self._giving.is_over:
            raise RuntimeError(
                "This step's turn is over. Enter each step before the loop takes the next, and "
                "put a prefetcher inside, as in steps(prefetch(loader), ...)."
            )
        if self._giving.is_repeatable:
            refuse_loop_over_iterator(caller)
        batch: _T = self._giving.open(caller, self)
        return batch

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool | None:
        try:
            is_swallowed = self._giving.close(error)
        finally:
            del error  # This frame joins the traceback, and must not form a cycle with it.
        self._giving.after_exit(sys._getframe(1))
        return is_swallowed


class steps(Generic[_T]):
    """The whole training loop. Yields a step for each batch of each epoch. Enter each by
    ``with step as batch:``. Every rank must loop over it.

    Each epoch is a pass of ``together``, and each step a block like that of ``attempts``. After a
    retry, or after ``collsafe run --respawn`` has replaced a rank, the batches since the last
    update are given again, from the same state. So a loop that accumulates gradients keeps its
    shape, as long as it counts with ``step.index`` or with Accelerate. With several epochs,
    ``set_epoch`` is called on the loader, its sampler and its dataset. See ``docs/steps.md``.

    Args:
        data: This rank's own batches, such as a ``DataLoader``.
        target: As for ``agreed``. Usually the model, or the ``Accelerator``.
        *state: All else that the loop changes from step to step: optimizers, schedulers, scalers,
            averages, generators, and anything with ``state_dict`` and ``load_state_dict``.
        epochs: How often to go through ``data``.
        retry, tries, exact: As for ``attempts``. By default no error is retried.
        stop_on, pad: As for ``together``.
        **options: The options of ``agreed``, such as ``skip``.

    Attributes:
        signal: The signal of ``stop_on`` that has ended the loop, or None.

    Raises:
        RankError: A failure that is neither retried nor skipped, or a rank that is not replaced.
        TypeError, ValueError: An argument is bad. The error names it.
    """

    def __init__(
        self,
        data: Iterable[_T],
        target: object = None,
        *state: object,
        epochs: int = 1,
        retry: Kinds = (),
        tries: int = DEFAULT_TRIES,
        exact: bool = True,
        stop_on: int | Iterable[int] = (),
        pad: bool | Callable[[], _T] | None = None,
        **options: Any,
    ) -> None:
        check_data("steps", data, pad)
        if isinstance(epochs, bool) or not isinstance(epochs, int) or epochs < 0:
            raise ValueError(f"epochs must be a whole number from 0, not {epochs!r}.")
        if epochs > 1 and isinstance(data, Iterator):
            raise ValueError(
                "The data is an iterator, which the first epoch would use up. "
                "Give the loader itself, or a list."
            )
        refuse_function(target)
        self._options, self._style = checked_retry_options("steps", retry, tries, exact, options)
        # None stands for something that is switched off, such as a scheduler.
        self._state = named.checked([thing for thing in state if thing is not None], (), "steps")
        self._data = data
        self._target = target
        self._epochs = epochs
        self._stop_on = signals.checked(stop_on)
        self._pad = pad
        self.signal: signal.Signals | None = None

    def __len__(self) -> int:
        """The number of this rank's batches in all epochs, for progress bars."""
        return len(self._data) * self._epochs  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        # Otherwise Python would ask ``__len__``, which raises for data that has no length.
        return True

    def __iter__(self) -> Iterator[LoopStep[_T]]:
        feed = Feed(self._data, self._target, self._epochs, self._stop_on, self._pad)
        course = choice.course_for(feed, self._target, self._options, self._style, self._state)
        givings = course.run()
        self.signal = None
        try:
            yield from map(LoopStep, givings)
        finally:
            givings.close()
            self.signal = feed.signal
