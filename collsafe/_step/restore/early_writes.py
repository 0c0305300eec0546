"""Writes to weights and to optimizers' state that come before the step's update.

``Marks`` show most such writes. But ``tensor.data`` is an *alias* with a version of its own, so the
step keeps the version counter of each alias that it takes.

To copy all weights in each step would cost too much. So a small tensor is copied when the step
takes an alias of it. A tensor of any size is copied when the step begins, if an earlier step has
written to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from collsafe._step.inventory.inventory import PLAIN_CLASSES
from collsafe._step.restore.marks import Marks, form_of, memory_of, version_of
from collsafe._step.restore.tensors import SMALL_BYTES, TensorCopy, unobserved
from collsafe._torch import survey
from collsafe._torch.device import devices

__protected__ = True

MAX_COPIED_BYTES = 256 << 20
"""The most that one step copies. More could make a sound run fail for want of memory."""
_MAX_ALIASES_PER_TENSOR = 16


class EarlyWrites:
    """One step's early writes. ``tensor in self`` says whether it wrote through an alias."""

    def __init__(self, marks: Marks, known_ids: set[int], may_copy: bool) -> None:
        """``known_ids`` has the ids of the tensors that the loop writes to. ``learn`` adds more."""
        self._marks = marks
        self._known_ids = known_ids
        self._spare_bytes = MAX_COPIED_BYTES if may_copy else 0
        self._copies: dict[int, TensorCopy] = {}
        self._counters: dict[int, list[torch.Tensor]] = defaultdict(list)
        """By a tensor's id: tensors that share the version counters of its aliases."""
        self._counters_by_memory: dict[int, dict[range, list[torch.Tensor]]] = defaultdict(dict)
        """The same for aliases of aliases: by the id of a mark's ``memory``, then by addresses."""
        self._forms: dict[int, object] = {}
        """By a tensor's id: its form before the first assignment to its ``data``."""

    def __contains__(self, tensor: Any) -> bool:
        key = id(tensor)
        if key in self._forms and self._forms[key] != form_of(tensor):
            return True
        if self._counters_by_memory and self._is_written_by_address(tensor):
            return True
        return _show_a_write(self._counters.get(key, ()))

    def _is_written_by_address(self, tensor: torch.Tensor) -> bool:
        """The addresses matter, since many tensors may lie in one memory, such as a mapped file."""
        shard = survey.local_shard(tensor)
        counters_by_addresses = self._counters_by_memory.get(id(memory_of(shard)))
        if not counters_by_addresses:
            return False
        own = _addresses_of(shard)
        return any(
            _show_a_write(counters)
            for other, counters in counters_by_addresses.items()
            if other.start < own.stop and own.start < other.stop
        )

    def has_changed(self, tensor: torch.Tensor) -> bool:
        return tensor in self or self._marks.has_changed(tensor)

    def resume(self, earlier: EarlyWrites) -> None:
        """Take over the older copies of an earlier block, in which the step began."""
        for key, copy in earlier._copies.items():
            if earlier.has_changed(copy.tensor):
                self._copies[key] = copy
                self._counters[key].append(_raised_counter())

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
        if survey.is_emptied(tensor) or _show_a_write(self._counters.get(id(tensor), ())):
            return
        with unobserved():
            is_worth_a_copy = may_copy and _size_of(tensor) <= SMALL_BYTES
            if is_worth_a_copy and not (self.has_changed(tensor) or devices.is_captured(tensor)):
                self._copy(tensor)
            if alias is not None:
                counters = self._counters[id(tensor)]
                # Keep only the first counter and the latest ones.
                del counters[1:-_MAX_ALIASES_PER_TENSOR]
                counters.append(version_counter_of(alias))

    def note_alias_of_alias(self, alias: torch.Tensor) -> None:
        """Note the ``data`` of a tensor in marked memory, such as a value of ``state_dict()``."""
        shard = survey.local_shard(alias)
        counters_by_addresses = self._counters_by_memory[id(memory_of(shard))]
        counters = counters_by_addresses.setdefault(_addresses_of(shard), [])
        if not _show_a_write(counters):
            del counters[1:-_MAX_ALIASES_PER_TENSOR]
            with unobserved():
                counters.append(version_counter_of(alias))

    def note_hidden_write(self, tensor_id: int) -> None:
        self._counters[tensor_id].append(_raised_counter())

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        """The weights are about to move to other memory. Call the result when they have."""
        unchanged = [weight for weight in weights if not self.has_changed(weight)]
        return lambda: self._marks.add(unchanged)

    def has_taken_aliases(self) -> bool:
        return bool(self._counters or self._counters_by_memory or self._forms)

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


def _show_a_write(counters: Iterable[torch.Tensor]) -> bool:
    """An alias starts at version 0, so any other version means a write."""
    return any(map(version_of, counters))


def _addresses_of(tensor: torch.Tensor) -> range:
    """From that of the tensor's first element to that of its last."""
    with torch._C.DisableTorchFunction():
        sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
        last_index = sum((size - 1) * stride for size, stride in sizes_and_strides)
        start = tensor.data_ptr()
        return range(start, start + (last_index + 1) * tensor.element_size())


def _size_of(tensor: torch.Tensor) -> int:
    return sum(part.nbytes for part in survey.parts(tensor))


def version_counter_of(alias: torch.Tensor) -> torch.Tensor:
    """A tensor with the alias's version, and without its memory, which the program may free."""
    if alias.is_inference():
        # An inference tensor has no version, so assume a write, unless torch would refuse one
        # because inference mode is off.
        return _raised_counter() if torch.is_inference_mode_enabled() else torch.empty(0)
    if type(alias) not in PLAIN_CLASSES or not survey.is_plain(alias):
        return alias
    with torch.inference_mode(False):
        counter = alias.detach()
        torch._C.TensorBase.data.__set__(counter, alias.new_empty(0))  # type: ignore[attr-defined]
    return counter


def _raised_counter() -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu").zero_()
