"""Writes to weights and to optimizers' state that come before the step's update.

``Marks`` show most such writes, and ``witnesses`` show those through an alias or a loan.

To copy all weights in each step would cost too much. So a small tensor is copied when the step
takes an alias of it. A tensor of any size is copied when the step begins, if an earlier step has
written to it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from collsafe._step.restore.marks import Marks, form_of, memory_of
from collsafe._step.restore.tensors import SMALL_BYTES, TensorCopy, unobserved
from collsafe._step.restore.witnesses import Witnesses
from collsafe._torch import internals, survey
from collsafe._torch.device import devices, memory

__protected__ = True

MAX_COPIED_BYTES = 256 << 20
"""The most that one step copies. More could make a sound run fail for want of memory."""


class EarlyWrites:
    """One step's early writes. ``tensor in self`` says whether it has one that no mark shows."""

    def __init__(self, marks: Marks, known_ids: set[int], may_copy: bool) -> None:
        """``known_ids`` has the ids of the tensors that the loop writes to. ``learn`` adds more."""
        self._marks = marks
        self._known_ids = known_ids
        self._spare_bytes = MAX_COPIED_BYTES if may_copy else 0
        self._copies: dict[int, TensorCopy] = {}
        self._thread_id = threading.get_ident()
        self._witnesses: dict[int, Witnesses] = defaultdict(Witnesses)
        """By a tensor's id."""
        self._witnesses_by_memory: dict[int, dict[range, Witnesses]] = defaultdict(dict)
        """For other tensors in marked memory: by the id of a mark's ``memory``, then by address."""
        self._forms: dict[int, object] = {}
        """By a tensor's id: its form before the first assignment to its ``data``."""

    def __contains__(self, tensor: Any) -> bool:
        key = id(tensor)
        if key in self._forms and self._forms[key] != form_of(tensor):
            return True
        if self._witnesses_by_memory and self._is_written_by_address(tensor):
            return True
        return key in self._witnesses and self._witnesses[key].show_a_write()

    def _is_written_by_address(self, tensor: torch.Tensor) -> bool:
        """The addresses matter, since many tensors may lie in one memory, such as a mapped file."""
        shard = survey.local_shard(tensor)
        by_addresses = self._witnesses_by_memory.get(id(memory_of(shard)))
        if not by_addresses:
            return False
        own = memory.addresses_of(shard)
        return any(
            witnesses.show_a_write()
            for other, witnesses in by_addresses.copy().items()  # Another thread may add to it.
            if other.start < own.stop and own.start < other.stop
        )

    def has_changed(self, tensor: torch.Tensor) -> bool:
        return tensor in self or self._marks.has_changed(tensor)

    def resume(self, earlier: EarlyWrites) -> None:
        """Take over the older copies of an earlier block, in which the step began."""
        for key, copy in earlier._copies.items():
            if earlier.has_changed(copy.tensor):
                self._copies[key] = copy
                self.note_hidden_write(key)

    # While the step runs

    def copy_known(self, tensors: Sequence[torch.Tensor]) -> None:
        """Copy those of the tensors that earlier steps have written to."""
        if not (self._known_ids and self._spare_bytes):
            return
        for tensor in tensors:
            if id(tensor) in self._known_ids:
                self._copy(tensor)

    def _copy(self, tensor: torch.Tensor) -> None:
        size = _size_of(tensor)
        if id(tensor) in self._copies or size > self._spare_bytes:
            return
        try:
            self._copies[id(tensor)] = TensorCopy(tensor)
        except torch.OutOfMemoryError:
            self._spare_bytes = 0
        except RuntimeError:
            pass  # torch cannot copy such a tensor, so a write to it is refused.
        else:
            self._spare_bytes -= size

    def note_alias(self, tensor: torch.Tensor, alias: torch.Tensor | None) -> None:
        """Note that the step has taken an alias of the tensor. None means assigning to ``data``."""
        if alias is None and id(tensor) not in self._forms:
            self._forms[id(tensor)] = form_of(tensor)
        may_copy = self._spare_bytes and id(tensor) not in self._copies
        if alias is None and not may_copy:
            return  # The mark or the form shows an assignment.
        if survey.is_emptied(tensor):
            return
        if may_copy:
            self._copy_if_small_and_unchanged(tensor)
        if alias is not None:
            self._witnesses[id(tensor)].note_alias(alias)

    def _copy_if_small_and_unchanged(self, tensor: torch.Tensor) -> None:
        # A thread that runs beside the step's own could copy a write that is half done. But a step
        # waits for its backward pass, which has a thread of its own on a device.
        is_in_backward = internals.backward_id() != internals.NO_BACKWARD
        if threading.get_ident() != self._thread_id and not is_in_backward:
            return
        with unobserved():
            is_small = _size_of(tensor) <= SMALL_BYTES
            if is_small and not (self.has_changed(tensor) or devices.is_captured(tensor)):
                self._copy(tensor)

    def witnesses_at(self, tensor: torch.Tensor) -> Witnesses:
        """Those of a tensor that lies in marked memory, such as a value of ``state_dict()``."""
        shard = survey.local_shard(tensor)
        by_addresses = self._witnesses_by_memory[id(memory_of(shard))]
        return by_addresses.setdefault(memory.addresses_of(shard), Witnesses())

    def note_hidden_write(self, tensor_id: int) -> None:
        self._witnesses[tensor_id].note_write()

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        """The weights are about to move to other memory. Call the result when they have."""
        unchanged = [weight for weight in weights if not self.has_changed(weight)]
        return lambda: self._marks.add(unchanged)

    def has_taken_aliases(self) -> bool:
        return bool(self._witnesses or self._witnesses_by_memory or self._forms)

    def learn(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have later steps copy those of the tensors that have changed."""
        self._known_ids.update(id(tensor) for tensor in tensors if self.has_changed(tensor))

    def forget_copies(self) -> None:
        self._copies.clear()

    # After a failure

    def copied_ids(self) -> set[int]:
        """The ids of the tensors that there is a copy of, and of their parts."""
        parts = [part for copy in self._copies.values() for part in survey.parts(copy.tensor)]
        return {*self._copies, *map(id, parts)}

    def copy_of(self, tensor: torch.Tensor) -> TensorCopy | None:
        """None if the tensor cannot be put back."""
        copy = self._copies.get(id(tensor))
        return copy if copy is not None and copy.can_restore() else None


def _size_of(tensor: torch.Tensor) -> int:
    return sum(part.nbytes for part in survey.parts(tensor))
