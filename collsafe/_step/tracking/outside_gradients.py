"""The gradients of the weights outside the target, which may have to go with a failed step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from collsafe._protocol.facts import BACKWARD
from collsafe._protocol.messages import Fact
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.restore import gradients
from collsafe._step.restore.part import parameters_of
from collsafe._step.restore.written import Written
from collsafe._step.tracking.reach import Reach, weights_in

__protected__ = True


class OutsideGradients:
    """Finds out which of those gradients belong to the step's accumulation window."""

    def __init__(self, reach: Reach, loose: list[torch.Tensor]) -> None:
        self._reach = reach
        loop = reach.loop
        outside = weights_in(loop.outside_target) if loop.outside_target else loose
        self._watch = gradients.GradientWatch(outside, loop.window_gradients)
        self.own_ids: set[int] = set()
        """Set by ``facts``: the weights whose gradients go with the window."""

    def add(self, weights: Sequence[torch.Tensor]) -> None:
        self._watch.add(weights)

    def pass_on(self) -> None:
        """Tell the window's next step which gradients this one has left."""
        outside_target = self._reach.loop.outside_target
        self._watch.pass_on(weights_in(outside_target) if outside_target else inventory.loose())

    def facts(self, written: Written, left_alone: set[int]) -> Iterator[Fact]:
        half_summed = set()
        for weight, gradient in gradients.with_gradients(self._reach.weights_outside_wrappers()):
            if id(weight) not in left_alone and gradient in written:
                half_summed.add(id(weight))
        if half_summed:
            yield BACKWARD  # So that they are dropped, even if backward ran before the block.
        of_the_window = self._watch.of_the_window(self._reach.weights_outside_target())
        self.own_ids = (of_the_window.keys() - left_alone) | half_summed

    def drop(self, left_alone: set[int]) -> None:
        dropped_ids = self.own_ids | set(map(id, parameters_of(self._reach.target)))
        # Drop all of an optimizer's gradients or none, or one update would mix two windows.
        for optimizer in inventory.optimizers:
            optimized_ids = inventory.optimized_ids(optimizer)
            if not dropped_ids.isdisjoint(optimized_ids):
                dropped_ids |= optimized_ids

        dropped_ids -= left_alone
        for adapter in wrappers.outermost_adapters():
            dropped_ids.difference_update(map(id, adapter.masters()))
        for weight in self._reach.weights_outside_target():
            if id(weight) in dropped_ids:
                weight.grad = None
