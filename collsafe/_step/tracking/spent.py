"""Tell the gradients that are *spent* from those that still await an update.

A failure drops all gradients. A retry is exact all the same if those that were there before it
were only waiting to be cleared. That is so in a loop which calls ``zero_grad`` before backward and
not after the update, and which has several optimizers, as a GAN has. A gradient is spent if

- its optimizer has stepped, and nothing has been added to it since, or
- another optimizer's step has added to it in passing, and its own optimizer has been seen to
  begin by clearing.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch

from collsafe._step.restore.gradients import with_gradients
from collsafe._torch import survey

__protected__ = True


class _Mark(NamedTuple):
    """Recognises one gradient for as long as it is unchanged."""

    reference: weakref.ref[torch.Tensor]
    version: int

    @classmethod
    def of(cls, gradient: torch.Tensor) -> _Mark:
        # The shard, since torch cannot move a DTensor that has a weak reference.
        return cls(weakref.ref(survey.local_shard(gradient)), gradient._version)

    def matches(self, gradient: torch.Tensor) -> bool:
        is_same_tensor = self.reference() is survey.local_shard(gradient)
        return is_same_tensor and self.version == gradient._version


@dataclass
class _Leftovers:
    """The spent gradients of one optimizer."""

    marks: dict[int, _Mark]
    """By the weight's id."""
    are_cleared_first: bool
    """Whether the optimizer's latest step began by clearing the previous step's gradients."""


_leftovers: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Leftovers]
_leftovers = weakref.WeakKeyDictionary()
"""The spent gradients by optimizer, only for those that leave gradients behind after a step."""


class SpendingWatch:
    """Follows the backward passes and the updates of one step."""

    def __init__(self) -> None:
        self._cleared_first: list[torch.optim.Optimizer] = []
        self._stepped_last: list[torch.optim.Optimizer] = []
        """The optimizers that have stepped since the latest backward pass."""

    def begin_step(self) -> set[int]:
        """Call it when backward first begins. Returns the ids of weights with a spent gradient."""
        spent_ids = set()
        for optimizer, leftovers in list(_leftovers.items()):
            pairs = with_gradients(survey.parameters_of(optimizer))
            if not pairs:
                self._cleared_first.append(optimizer)
            for weight, gradient in pairs:
                mark = leftovers.marks.get(id(weight))
                if mark is not None and mark.matches(gradient):
                    spent_ids.add(id(weight))
        return spent_ids

    def note_backward(self) -> None:
        self._stepped_last.clear()

    def note_update(self, updater: object) -> None:
        if isinstance(updater, torch.optim.Optimizer):
            self._stepped_last.append(updater)

    def end_step(self) -> None:
        """Call it if the step has passed."""
        if not self._stepped_last:
            return  # The step is in the midst of an accumulation window.
        for optimizer, leftovers in list(_leftovers.items()):
            if leftovers.are_cleared_first and optimizer not in self._stepped_last:
                leftovers.marks = _marks_of(optimizer)
        for optimizer in self._stepped_last:
            marks = _marks_of(optimizer)
            if marks:
                _leftovers[optimizer] = _Leftovers(marks, optimizer in self._cleared_first)
            else:
                _leftovers.pop(optimizer, None)


def _marks_of(optimizer: torch.optim.Optimizer) -> dict[int, _Mark]:
    pairs = with_gradients(survey.parameters_of(optimizer))
    return {id(weight): _Mark.of(gradient) for weight, gradient in pairs}
