"""The batches whose gradients wait for the next update, and what keeps a failure from costing them.

Once any rank has begun backward, the gradients hold a part of the failed batch, and all of them
must go. So while a window is open, each rank waits before backward until the others have got
through their forward pass.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import torch

from collsafe._runtime.team import Team
from collsafe._step.restore.gradients import GradientMark
from collsafe._step.restore.history import TrainingHistory
from collsafe._step.restore.loop import Loop, OpenWindow
from collsafe._store import soft_barrier
from collsafe._torch import survey

__protected__ = True

_LEAST_PATIENCE_SECONDS = 2.0
_PATIENCE_PER_FORWARD_PASS = 4
_GREATEST_SHARE_OF_TIMEOUT = 0.25


class Accumulation:
    """One step's view of its loop's accumulation window."""

    def __init__(self, loop: Loop, history: TrainingHistory, team: Team, timeout: float) -> None:
        self._loop = loop
        self._history = history
        self._team = team
        self._timeout = timeout
        self._update_count = history.update_count
        self._began_at = time.monotonic()
        self._earlier_batches: int | None = None

    def earlier_batches(self, weights: Callable[[], Iterable[torch.Tensor]]) -> int:
        """How many batches the gradients held before this step added to them."""
        if self._earlier_batches is None:
            self._earlier_batches = self._count_earlier(weights)
        return self._earlier_batches

    def _count_earlier(self, weights: Callable[[], Iterable[torch.Tensor]]) -> int:
        window = self._loop.open_window
        if window is None or window.update_count != self._history.update_count:
            return 0
        if window.sample is None:
            return window.batch_count

        # The program may have used the gradients without an optimizer, and cleared them. A gradient
        # that was only replaced by another tensor does not count as cleared, since it may have
        # moved into DDP's new buckets.
        gradient = _first_gradient(weights())
        is_cleared = gradient is None or window.sample.is_overwritten(gradient)
        return 0 if is_cleared else window.batch_count

    def await_peers(self) -> None:
        """Wait a limited time for the peers, before backward. Raises ``Unwind`` if a peer fails."""
        barrier = soft_barrier.of(self._team)
        if barrier is not None:
            forward_seconds = time.monotonic() - self._began_at
            patience = _LEAST_PATIENCE_SECONDS + _PATIENCE_PER_FORWARD_PASS * forward_seconds
            patience = min(patience, _GREATEST_SHARE_OF_TIMEOUT * self._timeout)
            barrier.arrive(patience, "stopped before backward")

    def release_peers(self) -> None:
        """Let the waiting peers go on, at the end of a body that has run no backward pass."""
        barrier = soft_barrier.of(self._team)
        if barrier is not None:
            barrier.arrive(patience=0)

    def note_batch(self, weights: Callable[[], Iterable[torch.Tensor]], is_hidden: bool) -> None:
        """Count a step that has run backward, and passed.

        ``is_hidden`` says that a wrapper holds the gradients.
        """
        self._loop.open_window = None
        if self._update_count != self._history.update_count:
            return
        sample = None
        if not is_hidden:
            gradient = _first_gradient(weights())
            if gradient is None:
                return
            sample = GradientMark(gradient)
        count = (self._earlier_batches or 0) + 1
        self._loop.open_window = OpenWindow(count, self._update_count, sample)

    def note_loss(self) -> None:
        self._loop.open_window = None


def _first_gradient(weights: Iterable[torch.Tensor]) -> torch.Tensor | None:
    for weight in weights:
        if weight.requires_grad and survey.is_leaf(weight) and weight.grad is not None:
            return weight.grad
    return None
