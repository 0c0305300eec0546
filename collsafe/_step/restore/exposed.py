"""The weights that a step can write to without raising their versions.

A weight is *exposed* if its framework moves it about, or if NumPy or another tensor has its memory.
Most programs have none. A step samples those that there are, and so notices the writes to them.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

import torch

from collsafe import _settings
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.restore.history import process_record
from collsafe._step.restore.samples import Key, Sampler, Samples
from collsafe._torch import survey
from collsafe._torch.device import devices

__protected__ = True


class Exposure:
    """Which of some tensors were exposed at one moment. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.sampler = Sampler()
        self.ids = self.sampler.moved_ids | _aliased_ids(tensors)

    def take(self, tensors: Sequence[torch.Tensor]) -> Samples | None:
        """Sample the exposed ones among the tensors. None if nothing is exposed."""
        if not self.ids:
            return None
        return self.sampler.take([tensor for tensor in tensors if id(tensor) in self.ids])

    def changed_since(self, samples: Samples, tensors: Sequence[torch.Tensor]) -> set[Key]:
        """The keys of the tensors that differ from their samples. This reads their devices."""
        try:
            if not all(map(_can_read, samples.devices)):
                return set()  # The job ends, so the step is not called undone.
            earlier = samples.by_key
            present = (self.take(tensors) or Samples()).by_key
        except RuntimeError:  # The device has failed, and that must not hide the error.
            return set()
        return {key for key in earlier.keys() & present.keys() if earlier[key] != present[key]}


def _can_read(device: torch.device) -> bool:
    process = process_record()
    if process is not None and process.job.state.aborted:
        return False
    return devices.comes_to_its_end(devices.current_stream(device), _settings.latest.grace)


def _aliased_ids(tensors: Sequence[torch.Tensor]) -> set[int]:
    # An engine's flat copies are aliases too, but only its update writes to them.
    engines = [adapter for adapter in wrappers.outermost_adapters() if list(adapter.masters())]
    flattened_ids = {id(weight) for engine in engines for weight in engine.weights()}

    storages = {
        id(tensor): tensor.untyped_storage()
        for tensor in tensors
        if type(tensor) in inventory.PLAIN_CLASSES and survey.is_plain(tensor)
        if id(tensor) not in flattened_ids
    }
    known_holders = Counter(storage._cdata for storage in storages.values())
    return {
        key
        for key, storage in storages.items()
        # torch forbids resizing from the moment that NumPy has had the memory.
        if not storage.resizable()
        or _holders_of(storage) - _holders_besides_tensors() > known_holders[storage._cdata]
    }


def _holders_of(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _holders_besides_tensors() -> int:
    tensor = torch.empty(1, device="cpu")
    return _holders_of(tensor.untyped_storage()) - 1
