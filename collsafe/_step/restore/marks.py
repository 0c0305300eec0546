"""Notice writes to tensors without copying or reading them.

A tensor's *mark* is its place and its version, which torch raises with each write in place. The
*place* is the address of its memory, or its id if it has no memory of its own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Container, Sequence

import torch

from collsafe._step.inventory.inventory import PLAIN_CLASSES
from collsafe._torch import survey

__protected__ = True

Mark = tuple[int, int]

version_of = operator.attrgetter("_version")
_shard_of = operator.attrgetter(survey.LOCAL_SHARD)


def mark_of(tensor: torch.Tensor) -> Mark:
    with torch._C.DisableTorchFunction():
        version = 0 if tensor.is_inference() else tensor._version
        try:
            place = tensor.data_ptr() if survey.is_plain(tensor) else id(tensor)
        except RuntimeError:  # It has no address, as when it is left over from ``functionalize``.
            place = id(tensor)
    return place, version


def places_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    with contextlib.suppress(RuntimeError):  # One of them is sparse.
        if PLAIN_CLASSES.issuperset(map(type, tensors)):
            return list(map(torch.Tensor.data_ptr, tensors))
    return [place for place, _ in map(mark_of, tensors)]


class Marks:
    """The marks of many tensors at one moment. It keeps none of the tensors alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places: list[int] = []
        self._versions: list[int] = []
        if tensors:
            self.add(tensors)

    def add(self, tensors: Sequence[torch.Tensor]) -> None:
        vars(self).pop("_marks", None)
        vars(self).pop("_next_places", None)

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
        except RuntimeError:  # One is sparse, or was made in inference mode.
            self._add_singly(tensors)
        else:
            self._places += places
            self._versions += versions

    def _add_subclassed(self, tensors: Sequence[torch.Tensor]) -> None:
        """Most often all are DTensors. Each is followed by its shard."""
        try:
            places, versions = _marks_of_dtensors(tensors)
        except (AttributeError, RuntimeError):
            self._add_singly(list(itertools.chain.from_iterable(map(_with_shard, tensors))))
        else:
            self._places += places
            self._versions += versions

    def _add_singly(self, tensors: Sequence[torch.Tensor]) -> None:
        for place, version in map(mark_of, tensors):
            self._places.append(place)
            self._versions.append(version)

    def covers(self, later: Marks) -> bool:
        """Whether none of the tensors that ``later`` has marked has changed since these marks."""
        return later._marks <= self._marks

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if type(tensor) in PLAIN_CLASSES and tensor.is_meta:
            return False
        present_marks = map(mark_of, _with_shard(tensor))
        changed_places = [mark[0] for mark in present_marks if mark not in self._marks]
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
    def _marks(self) -> set[Mark]:
        return set(zip(self._places, self._versions, strict=True))

    @functools.cached_property
    def _next_places(self) -> dict[int, int]:
        """By each place, the one that was added next. For a DTensor, that is its shard's place."""
        return dict(zip(self._places, [*self._places[1:], 0], strict=False))


def _marks_of_dtensors(tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    """The places and the versions of the tensors and of their shards, in turn.

    Raises ``AttributeError`` or ``RuntimeError`` unless all are DTensors with plain shards.
    """
    shards = list(map(_shard_of, tensors))
    if not PLAIN_CLASSES.issuperset(map(type, shards)):
        raise RuntimeError("A shard has no memory of its own.")
    with torch._C.DisableTorchFunction():
        places = zip(map(id, tensors), map(torch.Tensor.data_ptr, shards), strict=True)
        versions = zip(map(version_of, tensors), map(version_of, shards), strict=True)
        return list(itertools.chain(*places)), list(itertools.chain(*versions))


def _with_shard(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensor and its local shard, if any. A DTensor and its shard count writes separately."""
    shard = survey.local_shard(tensor)
    if shard is tensor:
        return (tensor,)
    return (tensor, shard)
