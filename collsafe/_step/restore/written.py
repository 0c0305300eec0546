"""The memory that a step's collectives have written to, and the weights whose gradients lie there.

A collective raises no tensor's version, so the marks of ``marks.py`` do not show its writes. And
where a program sums gradients by hand, this record is how collsafe learns which ranks share a
weight.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from collsafe._step.restore.early_writes import MAX_COPIED_BYTES
from collsafe._step.restore.gradients import with_gradients
from collsafe._step.restore.marks import Mark, mark_of
from collsafe._step.restore.tensors import SMALL_BYTES, unobserved_copy
from collsafe._torch import internals, survey
from collsafe._torch.device.memory import extent_of

__protected__ = True

_FIRST_PRUNING_AT = 256
_NO_MEMORY = 0


class Share(NamedTuple):
    """The ranks that have all got the same result of a collective."""

    ranks: tuple[int, ...]
    key: str
    """Names the result, and is the same on those ranks."""


class Summed(NamedTuple):
    """A weight whose gradient a collective has summed."""

    weight: torch.Tensor
    share: Share
    mark: Mark
    """The weight's mark at that time."""


@dataclass(slots=True)
class _Output:
    """Where in a storage the result of a collective lands."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    before: torch.Tensor | None
    """The output's values before the step's first collective into it, if they were copied."""

    def tensor_on(self, storage: torch.UntypedStorage) -> torch.Tensor | None:
        """Rebuild the output, or return None if its storage was freed, as FSDP does with some."""
        end = self.offset + extent_of(self.shape, self.strides)
        if end * self.dtype.itemsize > storage.nbytes():
            return None
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


@dataclass(slots=True)
class _Memory:
    """A storage that has been written to."""

    reference: StorageWeakRef | weakref.ref[torch.Tensor]
    """A weak reference to the storage or sparse tensor. It keeps the key from being reused."""
    shares: dict[tuple[int, ...], int]
    """By each set of ranks that got the same result here: the number of the first such result."""
    outputs: dict[int, _Output]
    """The outputs in the storage, by their addresses."""

    def is_gone(self) -> bool:
        if isinstance(self.reference, StorageWeakRef):
            return bool(self.reference.expired())
        return self.reference() is None


class Written:
    """A container of the tensors that the collectives of one step have written to."""

    def __init__(
        self, leaves: weakref.WeakMethod[Callable[[], Sequence[torch.Tensor]]], copies_large: bool
    ) -> None:
        """``leaves`` returns the weights to check. It is weak, so that a step is freed at once.

        ``copies_large`` has large outputs on the host copied too, unless they are gradients.
        """
        self._spare_bytes = MAX_COPIED_BYTES if copies_large else 0
        self._leaves = leaves
        self._memories: dict[int, _Memory] = {}
        self._pruning_at = _FIRST_PRUNING_AT
        self._result_counts: dict[tuple[int, ...], int] = defaultdict(int)
        """By a set of ranks: how many collectives have given them all the same result."""
        self._leaves_by_memory: dict[int, list[torch.Tensor]] | None = None
        """The weights, by the key of their gradients' memory. None if this is out of date."""
        self._summed: dict[int, Summed] = {}

    def __contains__(self, tensor: Any) -> bool:
        if not self._memories:
            return False
        return any(self._memory_of(part) for part in (tensor, *survey.parts(tensor)))

    def _memory_of(self, tensor: torch.Tensor | None) -> _Memory | None:
        memory = self._memories.get(_key_of(tensor))
        if memory is None or memory.is_gone():
            return None
        return memory

    def add(self, tensors: Sequence[torch.Tensor], alike_on: tuple[int, ...]) -> None:
        """Note a collective's outputs. ``alike_on`` are its ranks, if all get the same result."""
        # This runs for each collective, so whatever is known already is passed over without a call.
        in_backward = internals.backward_id() != internals.NO_BACKWARD
        for tensor in tensors:
            key = _key_of(tensor)
            if key == _NO_MEMORY:
                continue
            memory = self._memories.get(key)
            # Only a sparse tensor's key can have come to stand for other memory.
            if memory is None or (type(memory.reference) is weakref.ref and memory.is_gone()):
                memory = _Memory(_watch(tensor), {}, {})
                self._memories[key] = memory
            if not (tensor.is_sparse or tensor.data_ptr() in memory.outputs):
                self._note_output(memory, tensor, in_backward)
            if not alike_on:
                continue

            self._result_counts[alike_on] += 1
            memory.shares.setdefault(alike_on, self._result_counts[alike_on])
            # Look for the weights now, since an update by hand may drop the gradient before
            # collsafe hears of the step again.
            leaves = self._leaves_by_memory
            if not in_backward and (leaves is None or key in leaves):
                self._find_summed(key)

        if len(self._memories) > self._pruning_at:
            self._prune()

    def _note_output(self, memory: _Memory, tensor: torch.Tensor, in_backward: bool) -> None:
        """Prepare for a stand-in to write to the tensor.

        A baseline copies the tensor just before the stand-in is issued. But Gloo may by then have
        added other ranks' values to it, and a device may not let itself be read. So it is copied
        now, if that is cheap.
        """
        if tensor.nbytes <= SMALL_BYTES:
            is_copied = not (in_backward and tensor.is_cpu)
        elif in_backward:
            return  # The tensor holds gradients, which a failure drops anyway.
        else:
            # On the host, a copy takes far less time than the collective itself.
            is_copied = tensor.nbytes <= self._spare_bytes and tensor.is_cpu
            is_copied = is_copied and _key_of(tensor) not in self._leaves_by_gradient()
            if is_copied:
                self._spare_bytes -= tensor.nbytes

        before = unobserved_copy(tensor) if is_copied else None
        offset = int(tensor.storage_offset())
        output = _Output(tensor.shape, tensor.stride(), offset, tensor.dtype, before)
        memory.outputs[tensor.data_ptr()] = output

    def stop_copying_large(self) -> None:
        self._spare_bytes = 0

    def outputs_at(
        self, addresses: Container[int]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each living output at one of the addresses, with its earlier values if they are known."""
        for memory in list(self._memories.values()):
            outputs = [output for at, output in list(memory.outputs.items()) if at in addresses]
            if not (outputs and isinstance(memory.reference, StorageWeakRef)):
                continue
            storage = torch.UntypedStorage._new_with_weak_ptr(memory.reference.cdata)
            for output in outputs if storage is not None else ():
                tensor = output.tensor_on(storage)
                if tensor is not None:
                    yield tensor, output.before

    def _prune(self) -> None:
        memories = list(self._memories.items())
        self._memories = {key: memory for key, memory in memories if not memory.is_gone()}
        self._pruning_at = max(_FIRST_PRUNING_AT, 2 * len(self._memories))

    def note_new_gradients(self) -> None:
        self._leaves_by_memory = None

    def _leaves_by_gradient(self) -> dict[int, list[torch.Tensor]]:
        if self._leaves_by_memory is None:
            self._leaves_by_memory = defaultdict(list)
            get_leaves = self._leaves()
            for leaf, gradient in with_gradients(get_leaves() if get_leaves else ()):
                self._leaves_by_memory[_key_of(gradient)].append(leaf)
        return self._leaves_by_memory

    def _find_summed(self, key: int) -> None:
        """Note the weights whose gradients lie in this memory."""
        for index, leaf in enumerate(self._leaves_by_gradient().pop(key, ())):
            memory = self._memory_of(leaf.grad)
            if memory is None or _key_of(leaf.grad) != key:
                continue
            ranks, number = next(iter(memory.shares.items()))
            share = Share(ranks, f"{number} {index}")
            self._summed.setdefault(id(leaf), Summed(leaf, share, mark_of(leaf)))

    def ids_summed_so_far(self) -> set[int]:
        """A cheap form of ``summed``, which misses the weights that were summed during backward."""
        return set(self._summed)

    def summed(self) -> dict[int, Summed]:
        """All weights whose gradient was summed at some time in the step, by their ids."""
        self.note_new_gradients()
        for key, memory in list(self._memories.items()):
            if memory.shares:
                self._find_summed(key)
        return self._summed

    def sharers_of(self, weights: Sequence[torch.Tensor]) -> set[tuple[int, ...]]:
        """The sets of ranks that share the gradients which the weights have now.

        The gradients that the weights had earlier may differ from rank to rank, as when a rank that
        had no gradient sums zeros in its place. Going by those, some ranks would vote on the
        update, and others not.
        """
        sharers: set[tuple[int, ...]] = set()
        for _, gradient in with_gradients(weights):
            memory = self._memory_of(gradient)
            if memory is not None:
                sharers.update(memory.shares)
        return sharers


def _key_of(tensor: torch.Tensor | None) -> int:
    """The identity of a tensor's storage. A sparse tensor has none, and stands for itself."""
    if tensor is not None and survey.is_plain(tensor):
        return int(tensor.untyped_storage()._cdata)
    if type(tensor) is torch.Tensor and tensor.is_sparse:
        return id(tensor)
    return _NO_MEMORY


def _watch(tensor: torch.Tensor) -> StorageWeakRef | weakref.ref[torch.Tensor]:
    return weakref.ref(tensor) if tensor.is_sparse else StorageWeakRef(tensor.untyped_storage())
