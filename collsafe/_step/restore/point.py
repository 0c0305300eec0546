"""The last good state: what a skip, a retry or a rescue goes back to."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from collsafe._protocol.messages import Problem
from collsafe._step.inventory import inventory
from collsafe._step.restore.attributes import SavedAttributes
from collsafe._step.restore.buffers import SavedBuffers
from collsafe._step.restore.generators import SavedGenerators
from collsafe._step.restore.history import TrainingHistory
from collsafe._step.restore.marks import Marks
from collsafe._step.restore.schedules import SavedSchedules

__protected__ = True


class Writes(NamedTuple):
    """What is known of the writes since a restore point, beyond what marks show."""

    by_collectives: Container[torch.Tensor]
    left_alone: Collection[int]
    """The ids of the modules, optimizers and tensors whose changes may stay."""


@dataclass(slots=True, eq=False)
class RestorePoint:
    """The training state of the whole process at one moment between two steps.

    Weights are not copied. So they cannot be put back, and ``check`` can only say whether they are
    still the same. A step takes a point at its entry, and a rescue after each update.
    """

    history: TrainingHistory
    update_count: int
    weight_marks: Marks
    buffers: SavedBuffers
    attributes: SavedAttributes
    """Put back only for a module whose buffers were replaced or added, as for a cache.

    An attribute may describe such a buffer, and must go back with it.
    """
    schedules: SavedSchedules | None = None
    """None if they are not to be put back."""
    generators: SavedGenerators | None = None
    """Only for a rescue. A step saves them in a ``GeneratorsPart``, which needs no torch."""
    order: int = 0
    """The order of the first operation between ranks after the point. Set once all is copied."""

    @classmethod
    def capture(
        cls,
        history: TrainingHistory,
        modules: Sequence[nn.Module],
        weights: Sequence[torch.Tensor],
    ) -> RestorePoint:
        """Mark the weights, and save the buffers."""
        marks = Marks(weights)
        attributes = SavedAttributes(modules, list(map(vars, modules)))
        return cls(history, history.update_count, marks, SavedBuffers(modules), attributes)

    @property
    def is_current(self) -> bool:
        """Whether no update has finished since."""
        return self.update_count == self.history.update_count

    def check(self, roots: Sequence[nn.Module], writes: Writes) -> Problem | None:
        """Why ``restore`` would not leave the roots exactly as after the last update.

        The roots must hold whole weights, since a framework moves its shards about.
        """
        all_weights = [weight for root in roots for weight in root.parameters()]
        weights = [weight for weight in all_weights if id(weight) not in writes.left_alone]
        for weight in weights:
            if weight in writes.by_collectives:
                return changed_since_update(weight)
            if self.is_current and self.weight_marks.has_changed(weight):
                return changed_since_update(weight)

        if not self.is_current:
            # The state is that of the newer update, unless a pass has written to the buffers.
            if self.history.has_wrapper_run and have_buffers(roots):
                return Problem("a forward pass has followed the update")
            return None

        for module in (module for root in roots for module in root.modules()):
            is_known = id(module) in writes.left_alone or self.attributes.covers(module)
            if module._buffers and not is_known:
                return Problem(f"a {type(module).__name__} has been made since the last update")
        return self.buffers.check(writes.left_alone, writes.by_collectives)

    def restore(self, left_alone: Collection[int], with_buffers: bool = True) -> None:
        """Put back all that was copied, except the objects with these ids."""
        if with_buffers:
            described_ids = self.buffers.rebound_ids() | self.attributes.ids_with_new_buffers()
            other_ids = self.attributes.layout.outlines.keys() - described_ids
            self.attributes.restore(other_ids | set(left_alone))
            self.buffers.restore(left_alone)
        if self.schedules is not None:
            self.schedules.restore(left_alone)
        if self.generators is not None:
            self.generators.restore()


def have_buffers(roots: Iterable[nn.Module]) -> bool:
    return any(next(root.buffers(), None) is not None for root in roots)


def changed_since_update(weight: torch.Tensor) -> Problem:
    return Problem(f"{inventory.name_of(weight)} has changed since the last update")
