"""Copies of single tensors, and the rule for those that are too large to copy in every step."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from collsafe._protocol.messages import Problem
from collsafe._step.inventory import inventory
from collsafe._step.restore.marks import Form, Mark, MemoryReference, form_of, mark_of
from collsafe._torch import survey
from collsafe._torch.device import memory

__protected__ = True

SMALL_BYTES = 64 << 10
"""A larger tensor is often a constant, such as a mask, and is not worth a copy in each step."""

_known_to_change: weakref.WeakValueDictionary[tuple[int, str], nn.Module] = (
    weakref.WeakValueDictionary()
)
"""The large tensors that some step has changed, by their module's id and their key."""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide collsafe's own operators from the program's modes, transforms and tracer.

    Selective checkpointing, for example, expects the same operators when it runs a layer again.
    """
    core: Any = torch._C
    trace = core._get_tracing_state()
    with core.DisableTorchFunction(), core._DisableTorchDispatch(), core._DisableFuncTorch():
        if trace is None:
            yield
            return
        core._set_tracing_state(None)
        try:
            yield
        finally:
            core._set_tracing_state(trace)


def unobserved_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is made as under ``unobserved``. That context costs more than a small copy."""
    core: Any = torch._C
    may_be_observed = (
        type(tensor) is not torch.Tensor
        or core._is_torch_function_mode_enabled()
        or core._len_torch_dispatch_stack()
        or core._are_functorch_transforms_active()
        or core._is_tracing()
    )
    if may_be_observed or tensor.requires_grad:
        with unobserved():
            return tensor.detach().clone()
    return tensor.clone()


def location_of(plain: torch.Tensor) -> object:
    """Its memory, and the byte at which it begins there. Resizing that memory changes neither."""
    return weakref.ref(plain.untyped_storage()), plain.storage_offset() * plain.element_size()


class PartCopy(NamedTuple):
    """The values of a plain tensor, and where they lay."""

    part: torch.Tensor
    location: object
    form: Form
    values: torch.Tensor

    @classmethod
    def of(cls, part: torch.Tensor) -> PartCopy:
        return cls(part, location_of(part), Form.of(part), part.detach().clone())

    def is_changed_flag(self) -> bool:
        part = self.part
        if not is_flag(self.values) or is_freed(part):
            return False
        is_comparable = is_same_kind(part, self.values)
        return not (is_comparable and torch.equal(_bytes(part), _bytes(self.values)))

    def has_moved(self) -> bool:
        """Whether the part reads other memory of the same device, or reads it another way."""
        present = (location_of(self.part), form_of(self.part))
        return present != (self.location, self.form) and self.part.device == self.values.device

    def restore(self) -> None:
        if self.has_moved():
            # Its present memory and its former one may each be another tensor's by now.
            with torch.inference_mode(self.part.is_inference()):
                self.part.data = self.values.clone()
        with torch.inference_mode():  # This mode may write to normal and inference tensors alike.
            _write_back(self.part, self.values)


class TensorCopy:
    """The values of a tensor, which may be sharded or quantised, and the memory they lay in."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        parts = [part for part in survey.parts(tensor) if not is_freed(part)]
        self._parts = list(map(PartCopy.of, parts))
        self._in_place = [part.detach() for part in parts]

    def can_restore(self) -> bool:
        """False if there are no values, or if the tensor has since been cast or moved."""
        parts = list(survey.parts(self.tensor))
        if not parts or len(parts) != len(self._parts):
            return False
        return all(
            part is copy.part and is_same_kind(part, copy.values)
            for part, copy in zip(parts, self._parts, strict=True)
        )

    def restore(self) -> None:
        for copy, in_place in zip(self._parts, self._in_place, strict=True):
            if copy.has_moved():
                copy.part.data = in_place  # A framework may count on a weight's being there.
            copy.restore()


class Held(NamedTuple):
    """A tensor that a module holds."""

    module: weakref.ref[nn.Module]
    key: str
    tensor: torch.Tensor


class SavedTensors:
    """Tensors of modules at one moment.

    Small ones are copied. A large one is only *watched*, by its mark, until a step has been seen to
    change it. From then on it is copied too. One that cannot be copied is always watched.
    """

    def __init__(self, tensors: Iterable[Held], role: str) -> None:
        """``role`` is what a message calls each, such as "buffer"."""
        self._role = role
        self._watched: list[Held] = []
        self._marks: list[Mark | None] = []
        """The mark of each watched tensor. None once the tensor has been written to."""
        self._clones: list[tuple[torch.Tensor, PartCopy]] = []
        """Each copied tensor, with the copy of one of its parts."""
        for held in tensors:
            if not self._try_to_copy(held):
                self._watched.append(held)
                self._marks.append(mark_of(held.tensor))

    def _try_to_copy(self, held: Held) -> bool:
        """It must not raise: the block has not begun, so the peers would not hear of it."""
        try:
            return self._copy(held)
        except RuntimeError:  # There is no memory left, or torch cannot copy such a tensor.
            return False

    def _copy(self, held: Held) -> bool:
        parts = list(survey.parts(held.tensor))
        is_small = all(part.nbytes <= SMALL_BYTES for part in parts)
        is_worth_a_copy = is_small or (id(held.module()), held.key) in _known_to_change
        if not (parts and is_worth_a_copy) or any(map(is_freed, parts)):
            return False
        self._clones += [(held.tensor, PartCopy.of(part)) for part in parts]
        return True

    def watched_ids(self) -> set[int]:
        return {id(held.tensor) for held in self._watched}

    def watched_memories(self) -> list[MemoryReference]:
        return [mark.memory for mark in self._marks if mark and mark.memory]

    def changed_flag_ids(self) -> set[int]:
        """The ids of the tensors that hold one truth value or count, and have changed."""
        return {id(copy.part) for _, copy in self._clones if copy.is_changed_flag()}

    def note_writes(self) -> None:
        """Remember which tensors have changed so far, so that ``forgive_writes`` leaves them so."""
        for index, held in enumerate(self._watched):
            if self._marks[index] != mark_of(held.tensor):
                self._marks[index] = None

    def forgive_writes(self) -> None:
        """Take the writes since ``note_writes`` to have changed nothing."""
        for index, held in enumerate(self._watched):
            if self._marks[index] is not None:
                self._marks[index] = mark_of(held.tensor)

    def _changed(self, written: Container[torch.Tensor]) -> Iterator[Held]:
        """The watched tensors that have changed. ``written`` adds writes that no version shows."""
        self.note_writes()
        for held, mark in zip(self._watched, self._marks, strict=True):
            if mark is None or held.tensor in written:
                yield held

    def learn(
        self, ignored_ids: Callable[[], Container[int]], written: Container[torch.Tensor]
    ) -> None:
        """Have later steps copy the tensors that have changed.

        ``ignored_ids`` is a function, since the ids are costly and seldom needed.
        """
        if not self._watched:
            return
        for held in self._changed(written):
            module = held.module()
            if module is not None and not _is_among(held, ignored_ids()):
                _known_to_change[id(module), held.key] = module

    def check(self, left_alone: Container[int], written: Container[torch.Tensor]) -> Problem | None:
        """Why the tensors cannot be put back."""
        for held in self._changed(written):
            if not _is_among(held, left_alone):
                path = inventory.names().get(id(held.module()), "")
                return Problem(
                    f"the step wrote to the {self._role} {path}.{held.key}, of which there is no "
                    f"copy: one over {SMALL_BYTES >> 10} KiB is copied only once an earlier step "
                    f"has changed it. Pass the {self._role} in restore=, or in ignore= if the "
                    "change may stay"
                )
        return None

    def restore(self, left_alone: Container[int]) -> None:
        for tensor, copy in self._clones:
            if id(tensor) not in left_alone and id(copy.part) not in left_alone:
                copy.restore()


def _is_among(held: Held, ids: Container[int]) -> bool:
    return id(held.tensor) in ids or id(held.module()) in ids


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage has been shrunk to nothing. Reading it would crash the process."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def is_same_kind(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return tensor.device == other.device and tensor.dtype == other.dtype


def is_flag(tensor: torch.Tensor) -> bool:
    """Whether it holds one truth value or count."""
    return tensor.numel() == 1 and not tensor.is_floating_point()


def _write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Write the values into the tensor, through ``data``, and only if they differ.

    An autograd graph from before the block may still need the tensor.
    """
    if tensor.shape != values.shape or is_freed(tensor):
        with torch.inference_mode(False):
            tensor.data = values.clone()
    elif not is_same_kind(tensor, values) or not torch.equal(_bytes(tensor), _bytes(values)):
        _without_repeats(tensor.data, tensor).copy_(_without_repeats(values, tensor))


def _without_repeats(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Narrow the dimensions in which ``like`` is expanded.

    torch refuses to write to an expanded tensor, whose elements share their memory.
    """
    for dimension, stride in enumerate(like.stride()):
        if stride == 0 and like.shape[dimension] > 1:
            tensor = tensor.narrow(dimension, 0, 1)
    return tensor


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as bytes, since some dtypes have no kernel to compare them."""
    return memory.bytes_of(tensor.resolve_conj().resolve_neg().contiguous())
