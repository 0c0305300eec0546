"""Notice writes to tensors without copying or reading them.

A tensor's *mark* is its place and its version, which torch raises with each write in place. The
*place* is the address of its memory, or its id if it has no memory of its own. An allocator
soon gives out an address again, so the mark also has a weak reference to that memory.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from collsafe._step.inventory.inventory import PLAIN_CLASSES
from collsafe._torch import survey

__protected__ = True

MemoryReference = weakref.ref[torch.UntypedStorage]

version_of = operator.attrgetter("_version")
_shard_of = operator.attrgetter(survey.LOCAL_SHARD)


class Mark(NamedTuple):
    place: int
    version: int
    memory: MemoryReference | None = None
    """None if the place is an id."""


def mark_of(tensor: torch.Tensor) -> Mark:
    with torch._C.DisableTorchFunction():
        version = 0 if tensor.is_inference() else tensor._version
        memory = memory_of(tensor)
        return Mark(id(tensor) if memory is None else tensor.data_ptr(), version, memory)


def memory_of(tensor: torch.Tensor) -> MemoryReference | None:
    """None if the tensor has no memory of its own."""
    with torch._C.DisableTorchFunction():
        if not survey.is_plain(tensor):
            return None
        try:
            tensor.data_ptr()
        except RuntimeError:  # It has no address, as when it is left over from ``functionalize``.
            return None
        return weakref.ref(tensor.untyped_storage())


class Form(NamedTuple):
    """How a tensor reads its memory. ``x.data = x.data.t()`` changes this, and not the mark."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, plain: torch.Tensor) -> Form:
        with torch._C.DisableTorchFunction():
            return cls(plain.shape, plain.stride(), plain.dtype)


def form_of(tensor: torch.Tensor) -> Form | None:
    """None if the tensor has no memory of its own."""
    return Form.of(tensor) if survey.is_plain(tensor) else None


def whereabouts(tensors: Sequence[torch.Tensor]) -> object:
    """A value that changes with the memory, the address, the shape or the strides of any tensor."""
    with contextlib.suppress(RuntimeError):  # One of them is sparse or nested.
        if PLAIN_CLASSES.issuperset(map(type, tensors)):
            return (
                list(map(weakref.ref, map(torch.Tensor.untyped_storage, tensors))),
                list(map(torch.Tensor.data_ptr, tensors)),
                list(map(torch.Tensor.size, tensors)),
                list(map(torch.Tensor.stride, tensors)),
            )
    marks = map(mark_of, tensors)
    return [(mark.memory, mark.place) for mark in marks], list(map(form_of, tensors))


class _PlainMarks(NamedTuple):
    """The marks of some plain tensors, with the id of each. A list is quick to fill."""

    ids: list[int]
    places: list[int]
    versions: list[int]
    memories: list[MemoryReference]


class Marks:
    """The marks of many tensors at one moment. It keeps none of the tensors alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places: list[int] = []
        self._versions: list[int] = []
        self._plain: list[_PlainMarks] = []
        self._shards_memories: list[MemoryReference] = []
        if tensors:
            self.add(tensors)

    def add(self, tensors: Sequence[torch.Tensor]) -> None:
        vars(self).pop("_marks", None)
        vars(self).pop("_next_places", None)
        vars(self).pop("_own_marks", None)
        vars(self).pop("_plain_ids", None)

        # This runs on every parameter in every step, so the usual cases stay in C.
        classes = list(map(type, tensors))
        if PLAIN_CLASSES.issuperset(classes):
            self._add_plain(tensors)
            return
        are_plain = list(map(PLAIN_CLASSES.__contains__, classes))
        self._add_plain(list(itertools.compress(tensors, are_plain)))
        self._add_subclassed(list(itertools.compress(tensors, map(operator.not_, are_plain))))

    def _add_plain(self, tensors: Sequence[torch.Tensor]) -> None:
        try:
            places = list(map(torch.Tensor.data_ptr, tensors))
            versions = list(map(version_of, tensors))
            memories = list(map(weakref.ref, map(torch.Tensor.untyped_storage, tensors)))
        except RuntimeError:  # One is sparse, or was made in inference mode.
            self._add_singly(tensors)
        else:
            self._plain.append(_PlainMarks(list(map(id, tensors)), places, versions, memories))
            self._places += places
            self._versions += versions

    def _add_subclassed(self, tensors: Sequence[torch.Tensor]) -> None:
        """Most often all are DTensors. Each is followed by its shard."""
        try:
            places, versions, memories = _marks_of_dtensors(tensors)
        except (AttributeError, RuntimeError):
            self._add_singly(list(itertools.chain.from_iterable(map(_with_shard, tensors))))
        else:
            self._shards_memories += memories
            self._places += places
            self._versions += versions

    def _add_singly(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            place, version, memory = mark_of(tensor)
            self._places.append(place)
            self._versions.append(version)
            if memory is not None:
                self._plain.append(_PlainMarks([id(tensor)], [place], [version], [memory]))

    def memories(self, but_ids: Container[int]) -> list[MemoryReference]:
        """The memory of each plain tensor that has none of these ids, and of each DTensor."""
        return self._shards_memories + [
            memory
            for plain in self._plain
            for tensor_id, memory in zip(plain.ids, plain.memories, strict=True)
            if tensor_id not in but_ids
        ]

    def covers(self, later: Marks) -> bool:
        """Whether none of the tensors that ``later`` has marked has changed since these marks."""
        return later._marks <= self._marks and later._own_marks <= self._own_marks

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if type(tensor) in PLAIN_CLASSES and tensor.is_meta:
            return False
        if id(tensor) in self._plain_ids:
            # Only its own mark counts, since it may have taken over another tensor's memory.
            place, version, memory = mark_of(tensor)
            if memory is not None:  # A quantised tensor has none.
                return (id(tensor), place, version, id(memory)) not in self._own_marks

        changed_places = [
            mark.place
            for mark in map(mark_of, _with_shard(tensor))
            if (mark.place, mark.version) not in self._marks
        ]
        if survey.is_plain(tensor):
            return bool(changed_places)

        # FSDP replaces a shard without changing its values, so only a write at a known place
        # counts. A new shard may lie where another tensor's replaced shard used to lie. So if this
        # tensor's own places are known, only those count. Place 0 never counts, since all empty
        # shards lie there.
        known_places: Container[int] = self._next_places
        if id(tensor) in self._next_places:
            known_places = (id(tensor), self._next_places[id(tensor)])
        return any(place != 0 and place in known_places for place in changed_places)

    @functools.cached_property
    def _marks(self) -> set[tuple[int, int]]:
        return set(zip(self._places, self._versions, strict=True))

    @functools.cached_property
    def _own_marks(self) -> set[tuple[int, int, int, int]]:
        """For each plain tensor: its id, its place, its version, and the id of its ``memory``.

        A dead weak reference has no hash. Its id serves, since Python gives out the same reference
        to an object for as long as that reference is held.
        """
        marks: set[tuple[int, int, int, int]] = set()
        for ids, places, versions, memories in self._plain:
            marks.update(zip(ids, places, versions, map(id, memories), strict=True))
        return marks

    @functools.cached_property
    def _plain_ids(self) -> set[int]:
        return {tensor_id for plain in self._plain for tensor_id in plain.ids}

    @functools.cached_property
    def _next_places(self) -> dict[int, int]:
        """By each place, the one that was added next. For a DTensor, that is its shard's place."""
        return dict(zip(self._places, [*self._places[1:], 0], strict=False))


def _marks_of_dtensors(
    tensors: Sequence[torch.Tensor],
) -> tuple[list[int], list[int], list[MemoryReference]]:
    """The places and the versions of the tensors and of their shards in turn, and their memory.

    Raises ``AttributeError`` or ``RuntimeError`` unless all are DTensors with plain shards.
    """
    shards = list(map(_shard_of, tensors))
    if not PLAIN_CLASSES.issuperset(map(type, shards)):
        raise RuntimeError("A shard has no memory of its own.")
    with torch._C.DisableTorchFunction():
        places = zip(map(id, tensors), map(torch.Tensor.data_ptr, shards), strict=True)
        versions = zip(map(version_of, tensors), map(version_of, shards), strict=True)
        memories = list(map(weakref.ref, map(torch.Tensor.untyped_storage, shards)))
        return list(itertools.chain(*places)), list(itertools.chain(*versions)), memories


def _with_shard(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensor and its local shard, if any. A DTensor and its shard count writes separately."""
    shard = survey.local_shard(tensor)
    if shard is tensor:
        return (tensor,)
    return (tensor, shard)
