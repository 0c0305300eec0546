"""All that a step saves of some modules, apart from the values of their weights."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence

import torch
from torch import nn

from collsafe._protocol.messages import Problem
from collsafe._step.inventory import inventory
from collsafe._step.restore.attributes import SavedAttributes
from collsafe._step.restore.buffers import SavedBuffers
from collsafe._step.restore.change import Change
from collsafe._step.restore.contents import SavedContents
from collsafe._step.restore.hook_tables import SavedHooks
from collsafe._step.restore.marks import MemoryReference
from collsafe._step.restore.members import SavedMembers
from collsafe._step.restore.parameter_groups import SavedGroups
from collsafe._step.restore.tensors import SavedTensors

__protected__ = True

_requires_grad = operator.attrgetter("requires_grad")


class SavedModules:
    """The modules' buffers, attributes, members and hooks, and how their weights are trained."""

    def __init__(self, modules: Sequence[nn.Module], weights: Sequence[torch.Tensor]) -> None:
        """It keeps a module or a weight alive only for as long as the module that held it lives."""
        self.buffers = SavedBuffers(modules)
        attributes = list(map(vars, modules))
        self.attributes = SavedAttributes(modules, attributes)
        self._contents = SavedContents(self.attributes)
        self.weight_ids = list(map(id, weights))
        with torch._C.DisableTorchFunction():
            self._are_trained = list(map(_requires_grad, weights))

        layout = self.attributes.layout
        if len(layout.usual_positions) < len(modules):
            modules = list(map(modules.__getitem__, layout.usual_positions))
            attributes = list(map(attributes.__getitem__, layout.usual_positions))
        self._tables: list[SavedMembers | SavedHooks | SavedGroups] = [
            SavedMembers(layout, modules, attributes),
            SavedHooks(layout, modules, attributes, weights, self.weight_ids),
            SavedGroups(),
        ]
        self._closed_changes: list[Change] = []
        """It takes the place of the tables when the block is over."""

    def _table_changes(self) -> list[Change]:
        found = [change for table in self._tables for change in table.changes()]
        return self._closed_changes + found

    def changed_ids(self) -> set[int]:
        """The ids of the modules whose attributes have changed, and of the changed flag tensors."""
        ids = {change.owner_id for change in self._table_changes()}
        ids |= self.attributes.changed_ids() | self._contents.changed_ids()
        return ids | self.buffers.changed_flag_ids()

    def watched_ids(self) -> set[int]:
        """The ids of the tensors that were too large to copy."""
        return self.buffers.watched_ids() | self._contents.tensors.watched_ids()

    def watched_memories(self) -> list[MemoryReference]:
        return self.buffers.watched_memories() + self._contents.tensors.watched_memories()

    def learn(
        self, ignored_ids: Callable[[], Container[int]], written: Container[torch.Tensor]
    ) -> None:
        self.buffers.learn(ignored_ids, written)
        self._contents.tensors.learn(ignored_ids, written)

    def close(self, is_first: bool) -> None:
        """Take note that the block is over. A later block of its step may still go back before it.

        Unless this block ``is_first``, an earlier one has older copies of the tensors, so this
        block's copies are dropped.
        """
        if not is_first:
            self.buffers = SavedBuffers([])
            self._contents.tensors = SavedTensors([], "tensor")
            self._contents.held = []
        self.attributes.close()
        self._contents.close()
        self._closed_changes = self._table_changes()
        self._tables = []

    def check(self, left_alone: Container[int], written: Container[torch.Tensor]) -> Problem | None:
        """Why the modules cannot be put back."""
        problem = self.buffers.check(left_alone, written)
        return problem or self._contents.tensors.check(left_alone, written)

    def restore_attributes(self, left_alone: Container[int]) -> None:
        # An optimizer stays as it is if any of its weights does, as when another thread uses it.
        optimizer_ids = {
            id(optimizer)
            for optimizer in inventory.optimizers
            if any(key in left_alone for key in inventory.optimized_ids(optimizer))
        }
        for owner_id, undo in self._table_changes():
            if owner_id not in left_alone and owner_id not in optimizer_ids:
                undo()
        self.attributes.restore(left_alone)
        self._contents.restore(left_alone)

    def restore_freezing(self, weights: Sequence[torch.Tensor], left_alone: Container[int]) -> None:
        """Put back ``requires_grad`` of those weights that were saved."""
        were_trained = dict(zip(self.weight_ids, self._are_trained, strict=True))
        for weight in weights:
            was_trained = were_trained.get(id(weight), weight.requires_grad)
            if was_trained != weight.requires_grad and id(weight) not in left_alone:
                weight.requires_grad = was_trained
