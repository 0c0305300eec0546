"""Notice the writes that no version shows, from a few values of each weight.

A write is *hidden* if it goes through NumPy, through an alias that was taken earlier, or to a shard
that its framework writes to as well. A weight's *sample* is some of its values, spread evenly over
it. Samples are gathered on the weight's device, and are read only after a failure.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from collsafe._frameworks import registry
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.inventory.register import alive
from collsafe._step.restore.tensors import is_freed, unobserved
from collsafe._torch import survey
from collsafe._torch.device import devices, memory

__protected__ = True
__may_wait_for_device__ = True

_VALUES_PER_WEIGHT = 32
_VALUES_PER_FLAT_SHARD = 256


class FlatShard(NamedTuple):
    """Names a shard that holds parts of many weights. The tensor that shows it may be replaced."""

    wrapper_id: int
    position: int


Key = int | FlatShard
"""A weight's id, or the name of a flat shard."""

Sample = list[float]


class _Batch(NamedTuple):
    """Tensors of one device and dtype, which one operator can join."""

    keys: list[Key]
    sizes: list[tuple[int]]
    strides: list[tuple[int]]


class Samples:
    """The samples of some weights at one moment. It keeps none of the weights alive."""

    def __init__(self, gathered: Sequence[tuple[_Batch, torch.Tensor]] = ()) -> None:
        self._gathered = gathered

    @property
    def devices(self) -> set[torch.device]:
        """The devices on which the samples lie, other than the host."""
        return {values.device for _, values in self._gathered if not values.is_cpu}

    @functools.cached_property
    def by_key(self) -> dict[Key, Sample]:
        """Read the samples, which waits for their device. NaN and Inf read as 0."""
        samples = {}
        for batch, values in self._gathered:
            with unobserved():
                numbers = values.cpu().double().nan_to_num(0.0, 0.0, 0.0).tolist()
            start = 0
            for key, (size,) in zip(batch.keys, batch.sizes, strict=True):
                samples[key] = numbers[start : start + size]
                start += size
        return samples


class Sampler:
    """Takes samples again and again. Make it anew when the process may have a new wrapper."""

    def __init__(self) -> None:
        self.moved_ids: set[int] = set()
        """The weights that a wrapper gathers and frees, and whose versions so mean nothing."""
        self.unmarked_ids: set[int] = set()
        """Those among them for which only samples tell of a write. A DTensor's mark does too."""
        self._flattening: list[weakref.ref[nn.Module]] = []
        """The wrappers that keep their weights in flat shards."""
        self._flattened_ids: set[int] = set()
        for adapter in wrappers.outermost_adapters():
            weights = list(adapter.weights())
            self.moved_ids.update(map(id, filter(survey.is_emptied, weights)))
            if not all(isinstance(shard, nn.Parameter) for shard in adapter.shards()):
                self._flattening.append(weakref.ref(adapter.wrapper))
                self._flattened_ids.update(map(id, weights))
                self.moved_ids |= self._flattened_ids
            plain_ids = {id(weight) for weight in weights if not hasattr(weight, "device_mesh")}
            self.unmarked_ids |= self.moved_ids & plain_ids

        self._layout: object = None
        """The keys, addresses and sizes of the tensors for which ``_batches`` was made."""
        self._batches: list[_Batch] = []

    def take(self, weights: Sequence[torch.Tensor]) -> Samples:
        """Sample the weights, and all flat shards. This does not wait for a device."""
        try:
            with unobserved(), torch.no_grad(), torch._C._DisableAutocast():
                return self._gather(self._tensors_of(weights))
        except RuntimeError:  # There is no memory left, which must not end a sound run.
            return Samples()

    def flat_shards(
        self, roots: Iterable[nn.Module], left_alone: Container[int]
    ) -> Iterator[tuple[FlatShard, str]]:
        """The flat shards under the roots, each with what a message calls it.

        A wrapper is left out if any of its weights may change, since a shard mixes them.
        """
        module_ids = {id(module) for root in roots for module in root.modules()}
        for wrapper in alive(self._flattening):
            may_change = any(id(weight) in left_alone for weight in wrapper.parameters())
            if id(wrapper) in module_ids and not may_change:
                for key in _flat_shards_of(wrapper):
                    yield key, f"a shard of the {type(wrapper).__name__}"

    def _tensors_of(self, weights: Sequence[torch.Tensor]) -> dict[Key, torch.Tensor]:
        """The plain tensor that holds this rank's values of each weight."""
        if not self.moved_ids and inventory.PLAIN_CLASSES.issuperset(map(type, weights)):
            return dict(zip(map(id, weights), weights, strict=True))
        tensors: dict[Key, torch.Tensor] = {}
        for wrapper in alive(self._flattening):
            tensors.update(_flat_shards_of(wrapper).items())
        weights = [weight for weight in weights if id(weight) not in self._flattened_ids]
        for weight, local in zip(weights, _shards_of(weights), strict=True):
            if type(local) is not torch.Tensor:
                local = next(survey.parts(weight), weight)
            if type(local) in inventory.PLAIN_CLASSES:
                tensors[id(weight)] = local
        return tensors

    def _gather(self, tensors: Mapping[Key, torch.Tensor]) -> Samples:
        # This runs on every weight in every step, so the usual case stays in C.
        layout = (
            list(tensors),
            _addresses_of(tensors.values()),
            list(map(torch.Tensor.numel, tensors.values())),
        )
        if layout != self._layout:
            self._batches = _batches_of(tensors)
            self._layout = layout

        gathered = []
        for batch in self._batches:
            members = list(map(tensors.__getitem__, batch.keys))
            if not devices.is_captured(members[0]):
                views = list(map(torch.as_strided, members, batch.sizes, batch.strides))
                gathered.append((batch, torch.cat(views)))
        return Samples(gathered)


def _shards_of(weights: Sequence[torch.Tensor]) -> Sequence[object]:
    """For each weight, what its framework keeps as this rank's shard, or else the weight."""
    shards = weights
    for attribute in (survey.LOCAL_SHARD, *survey.shard_attributes):
        shards = list(map(getattr, shards, itertools.repeat(attribute), shards))
    return shards


def _flat_shards_of(wrapper: nn.Module) -> dict[FlatShard, torch.Tensor]:
    shards = enumerate(registry.adapter_of(wrapper).shards())
    return {FlatShard(id(wrapper), position): shard for position, shard in shards}


def _addresses_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    try:
        return list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:  # One of them is sparse.
        return [tensor.data_ptr() if survey.is_plain(tensor) else 0 for tensor in tensors]


def _batches_of(tensors: Mapping[Key, torch.Tensor]) -> list[_Batch]:
    batches: dict[object, _Batch] = defaultdict(lambda: _Batch([], [], []))
    for key, tensor in tensors.items():
        if not _can_sample(tensor):
            continue
        wanted = _VALUES_PER_FLAT_SHARD if isinstance(key, FlatShard) else _VALUES_PER_WEIGHT
        size = min(wanted, tensor.numel())
        batch = batches[tensor.device, tensor.dtype]
        batch.keys.append(key)
        batch.sizes.append((size,))
        batch.strides.append(((tensor.numel() - 1) // max(size - 1, 1),))
    return list(batches.values())


def _can_sample(tensor: torch.Tensor) -> bool:
    if not (survey.is_plain(tensor) and tensor.numel()) or is_freed(tensor):
        return False
    # Floats of one byte lack kernels, and gaps between the elements may hold another tensor.
    has_gaps = memory.extent_of(tensor.shape, tensor.stride()) != tensor.numel()
    return tensor.is_floating_point() and tensor.itemsize > 1 and not has_gaps
