"""The state before the accumulation window, to which a rank goes back if it is left alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import nn

from collsafe._frameworks.interface import Holding
from collsafe._protocol.messages import Verdict
from collsafe._step.inventory import activity, ignored
from collsafe._step.restore import intact
from collsafe._step.restore.history import mark_settled
from collsafe._step.restore.part import roots_of
from collsafe._step.restore.point import Writes
from collsafe._step.tracking.baseline import Baseline
from collsafe._step.tracking.reach import Reach

__protected__ = True


class WindowStart:
    """The restore point of one step's window. It says whether the rank is intact."""

    def __init__(self, reach: Reach, baseline: Baseline) -> None:
        self._reach = reach
        self._baseline = baseline
        earlier = reach.loop.window_start
        if earlier is not None and earlier.is_current:
            self._point = earlier
        else:
            self._point = baseline.entry
            baseline.entry.order = mark_settled()
        self._continues_window = self._point is not baseline.entry

    def pass_on(self, has_run_backward: bool, are_gradients_kept: bool) -> None:
        """Leave the point to the loop's next step, if the window stays open."""
        loop = self._reach.loop
        start = self._point
        has_gradients = has_run_backward or self._continues_window
        if not (start.is_current and has_gradients and are_gradients_kept):
            loop.window_start = None
        elif self._continues_window:
            loop.window_start = start
        else:
            # Keep only scalars, since other attributes, a scheduler's too, may refer to the model,
            # which must not be kept alive.
            scalars = start.attributes.only_scalars()
            loop.window_start = dataclasses.replace(start, attributes=scalars, schedules=None)

    def is_intact(self, verdict: Verdict, is_updating: bool) -> bool | Callable[[], bool]:
        """Whether this rank is intact after a failed step.

        If the ranks could not discard the step, this rank tries to go back alone, and the answer
        says whether it could. Otherwise the answer is a function, to be called if the program asks.
        """
        roots = roots_of(self._reach.target)
        team_size = len(self._reach.terms.team.ranks)
        if verdict.problem is None:
            return intact.test_for_later(
                roots, verdict, self._reach.history, team_size, self._are_buffers_as_after_update()
            )

        roots = roots or intact.presumed_roots()
        try:
            return self._go_back_alone(roots, verdict, is_updating)
        except RuntimeError:  # The device may have failed, and that must not hide the error.
            return False

    def _are_buffers_as_after_update(self) -> bool:
        if self._point.is_current:
            return self._baseline.entry.buffers is self._point.buffers
        return not self._reach.history.has_wrapper_run

    def _go_back_alone(self, roots: list[nn.Module], verdict: Verdict, is_updating: bool) -> bool:
        start = self._point
        if intact.find_doubt(roots, verdict, self._reach.history, start, is_updating) is not None:
            return False
        if (
            intact.holding(roots, len(self._reach.terms.team.ranks), trusts_plain=False)
            is not Holding.ALL
        ):
            return False
        # After an update in this block, the schedules at its entry are out of date.
        schedules = self._baseline.entry.schedules if start.is_current else None
        point = dataclasses.replace(start, schedules=schedules)
        left_alone = self._reach.left_alone() | ignored.ids_of(activity.dormant())
        writes = Writes(self._baseline.unseen_writes(), left_alone)
        return intact.go_back(point, roots, roots, writes) is None
