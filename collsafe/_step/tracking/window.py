"""The accumulation window of a step that may be retried, and the pieces of its micro-batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from collsafe._frameworks import registry
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.restore.gradients import with_gradients
from collsafe._step.restore.part import Part, parameters_of
from collsafe._step.tracking.observer import BackwardCall, Observer
from collsafe._step.tracking.spent import SpendingWatch
from collsafe._step.tracking.state import StepState
from collsafe._step.tracking.tracker import tracker
from collsafe._torch import survey

__protected__ = True


class Window(Part, Observer):
    """What the window held before one attempt: earlier gradients, and the drivers' counts."""

    def __init__(self, step: StepState) -> None:
        """Add the new window to the step, as a part and as an observer."""
        self._other_parts = list(step.parts)
        self._snapshots = step.snapshots
        self._pending_flags: list[torch.Tensor] | None = None
        """Whether each gradient that awaited an update was not zero, when backward first began.

        The flags stay on the device until a failure.
        """
        self._spent: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The weights that had a spent gradient then, each with such a flag."""
        self._spending = SpendingWatch()
        self._count_resets: dict[object, Callable[[], None]] = {}
        """By driver, whether or not the target names it: a function that puts its count back."""
        step.parts.append(self)
        step.observers.append(self)
        _follow_drivers()

    def before_backward(self, call: BackwardCall) -> None:
        self._look_at_gradients()
        self._spending.note_backward()

    def before_update(self, updater: object) -> None:
        self._look_at_gradients()  # Backward may have run before the attempt.
        self._spending.note_update(updater)

    def end(self, has_passed: bool) -> None:
        if has_passed:
            self._spending.end_step()

    def _look_at_gradients(self) -> None:
        if self._pending_flags is not None:
            return
        weights = parameters_of(self._other_parts) or inventory.parameters_in(inventory.modules)
        spent_ids = self._spending.begin_step()
        self._pending_flags = []
        # That a gradient exists says nothing, since ``zero_grad`` may leave zeros.
        for weight, gradient in with_gradients(weights):
            if id(weight) in spent_ids:
                self._spent.append((weight, _is_nonzero(gradient)))
            else:
                self._pending_flags.append(_is_nonzero(gradient))
        for adapter in self._snapshots.adapters():
            held = [gradient for gradient in adapter.gradients() if gradient is not None]
            self._pending_flags += map(_is_nonzero, held)

    def had_gradients(self) -> bool | None:
        """Whether any gradient awaited an update when backward first began. None before that."""
        if self._pending_flags is None:
            return None
        return any(self._pending_flags)

    def weights_with_spent_gradients(self) -> list[torch.Tensor]:
        """The weights that had a spent gradient when backward first began. Reads the device."""
        return [weight for weight, is_nonzero in self._spent if is_nonzero]

    def note_count(self, driver: object, reset: Callable[[], None]) -> None:
        self._count_resets.setdefault(driver, reset)

    def rewind(self) -> None:
        for reset in self._count_resets.values():
            reset()


def _is_nonzero(gradient: torch.Tensor) -> torch.Tensor:
    local = survey.local_shard(gradient)
    if local.is_sparse:
        local = local._values()
    return local.any()


def _follow_drivers() -> None:
    for adapter_class in registry.DRIVERS:
        adapter_class.follow(_before_count)


def _before_count(driver: object, reset: Callable[[], None]) -> None:
    for step in tracker.thread.open_steps:
        for part in step.parts:
            if isinstance(part, Window):
                part.note_count(driver, reset)


@contextlib.contextmanager
def piece(is_last: bool, is_empty: bool) -> Iterator[None]:
    """A context for a piece. Only the last counts as a micro-batch. An empty one adds nothing."""
    with contextlib.ExitStack() as stack:
        if is_empty:
            stack.enter_context(tracker.without_gradients())
        if not is_last:
            _follow_drivers()
            for adapter_class in registry.DRIVERS:
                stack.enter_context(adapter_class.amid_micro_batch())
            for adapter in wrappers.outermost_adapters():
                stack.enter_context(adapter.amid_micro_batch())
        yield
