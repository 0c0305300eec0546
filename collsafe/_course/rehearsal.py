"""Run a step's body alone, so that the code after it finds the variables that it expects.

If the step's update stands, the rehearsal becomes a real step at that update. Otherwise it ends as
the step has ended on the survivors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from collsafe._batches.unchecked import unchecked
from collsafe._course.window import Outcome
from collsafe._protocol.messages import Verdict
from collsafe._respawn.member import GivenUp
from collsafe._step.tracking.tracker import tracker

__protected__ = True


class Rehearsal:
    """It lasts from its construction until ``end``."""

    def __init__(
        self,
        outcome: Outcome,
        loss: Verdict,
        last_update: int = 0,
        take_over: Callable[[], None] = lambda: None,
    ) -> None:
        """``take_over`` is called after update number ``last_update``, if that is not 0."""
        self.outcome = outcome
        self.loss = loss
        self.last_update = last_update
        self._take_over = take_over
        self._update_count = 0
        self._emptied: tuple[Any, Any] | None = None
        """The optimizer that is stepping, and its real groups."""
        self.is_over = False
        self._cleanup = contextlib.ExitStack()
        # With made-up results of collectives, any value may be out of range.
        self._cleanup.enter_context(unchecked())
        self._cleanup.enter_context(tracker.without_gradients())

    def before_backward(self) -> None:
        """A step that has failed has its loss by now. The rest would only report made-up values."""
        if self.outcome is not Outcome.PASSED:
            raise GivenUp

    def before_update(self, optimizer: Any) -> None:
        """Nothing can call off an optimizer's step, but it can be left with nothing to update."""
        self.before_backward()
        self._update_count += 1
        self._emptied = (optimizer, optimizer.param_groups)
        optimizer.param_groups = [{**group, "params": []} for group in optimizer.param_groups]

    def after_update(self) -> None:
        if len(tracker.thread.optimizer_steps) > 1:
            return  # The step of a subclass has called that of its base, and is not over.
        self._refill()
        if self.last_update and self._update_count == self.last_update:
            self.end()
            self._take_over()

    def end(self) -> None:
        self._refill()
        self._cleanup.close()
        self.is_over = True

    def _refill(self) -> None:
        if self._emptied is not None:
            optimizer, groups = self._emptied
            optimizer.param_groups = groups
            self._emptied = None
