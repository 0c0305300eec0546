"""A copy of a value that holds tensors, which can also be left in the locker."""

from __future__ import annotations

import copy
import ctypes
import io
import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from collsafe._torch import survey
from collsafe._torch.device import transfers

__protected__ = True
__may_wait_for_device__ = True

MAX_OWN_BYTES = 4 * 2**20
"""Larger values are not left in the locker in each step. A newcomer takes them from a peer."""
MAX_RESULT_BYTES = 256 * 1024
"""How much of the tensors that a step has computed goes there before an update."""
_MAX_OWN_BYTES_OF_LARGE = 2**20
"""The smallest tensors of a larger value go there all the same. An average's buffers are among
them, which differ from rank to rank."""
_WORD_BYTES = 4


class Form(NamedTuple):
    """What is needed to make room for a tensor, or for this rank's shard of it."""

    shape: tuple[int, ...]
    dtype: str
    device: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Form:
        local = survey.local_shard(tensor)
        return cls(tuple(local.shape), str(local.dtype).removeprefix("torch."), str(local.device))

    def empty(self, device: torch.device | str) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        assert isinstance(dtype, torch.dtype)
        return torch.empty(self.shape, dtype=dtype, device=device)


class Frozen:
    """The value as it was. Its tensors are cloned where they are, and all else is pickled."""

    def __init__(self, value: object, is_own: bool = False) -> None:
        """With ``is_own``, its tensors go into the locker however large they are."""
        self.tensors: list[torch.Tensor] = []
        file = io.BytesIO()
        _Pickler(file, self.tensors).dump(value)
        self._data = file.getvalue()
        self._forms: list[Form] | None = None
        self._values: bytes | None = None
        """The bytes of the tensors, once they have been read for the locker.

        Of a large value it has the smallest tensors, and a checksum in place of each other one.
        """
        self.is_large = not is_own and size_of(self.tensors) > MAX_OWN_BYTES
        self.has_other_tensors = False
        """Whether those that were supplied differ from the ones that it had."""

    @property
    def forms(self) -> list[Form]:
        if self._forms is None:
            self._forms = list(map(Form.of, self.tensors))
        return self._forms

    @property
    def lacks_tensors(self) -> bool:
        """Whether it has come out of the locker without them, and nobody has supplied them yet."""
        return self.is_large and not self.tensors

    def supply(self, tensors: list[torch.Tensor]) -> None:
        """Complete a large value that has come out of the locker, with a peer's tensors."""
        assert self._values is not None
        stand_ins = _stand_ins(tensors)
        kept = _from_bytes(self._values, list(map(Form.of, stand_ins)))
        self.tensors = []
        self.has_other_tensors = False
        for tensor, stand_in, own in zip(tensors, stand_ins, kept, strict=True):
            if stand_in is tensor:
                self.tensors.append(own)
            else:
                self.tensors.append(tensor)
                self.has_other_tensors |= not torch.equal(stand_in, own)

    def thaw(self, like: Sequence[torch.Tensor] = ()) -> Any:
        """A new copy of the value. A shard becomes a DTensor again if ``like`` has one there."""
        if self._values is not None and not (self.tensors or self.is_large):
            self.tensors = _from_bytes(self._values, self.forms)
        copies = [tensor.clone() for tensor in self.tensors]
        for index, (shard, model) in enumerate(zip(copies, like, strict=False)):
            if type(shard) is not type(model) and Form.of(shard) == Form.of(model):
                copies[index] = torch.empty_like(model)
                survey.local_shard(copies[index]).copy_(shard)
        return _Unpickler(io.BytesIO(self._data), copies).load()

    def off_device(self) -> Frozen:
        """A copy that holds its values as bytes on the host, as one from the locker does."""
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        if self._values is None:
            self._values = _to_bytes(_stand_ins(self.tensors) if self.is_large else self.tensors)
        return {**vars(self), "_forms": self.forms, "tensors": []}


def size_of(tensors: Sequence[torch.Tensor]) -> int:
    """The bytes that this rank holds of the tensors."""
    return sum(survey.local_shard(tensor).nbytes for tensor in tensors)


def _stand_ins(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each tensor of a large value: itself if it is among the smallest, or else a checksum."""
    sizes = [size_of([tensor]) for tensor in tensors]
    stand_ins = list(tensors)
    total = 0
    for index in sorted(range(len(tensors)), key=sizes.__getitem__):
        total += sizes[index]
        if total > _MAX_OWN_BYTES_OF_LARGE:
            row = as_bytes(tensors[index])
            words = row if sizes[index] % _WORD_BYTES else row.view(torch.int32)
            stand_ins[index] = words.sum(dtype=torch.int32)
    return stand_ins


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._tensors = tensors

    # Unlike ``persistent_id``, this is not called for each number and string.
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        self._tensors.append(value.detach().clone())
        return _tensor_number, (len(self._tensors) - 1,)


def _tensor_number(number: int) -> torch.Tensor:
    """Stands for a tensor in the pickle. ``_Unpickler`` looks the tensor up in place of a call."""
    raise NotImplementedError


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def find_class(self, module_name: str, name: str) -> Any:
        if (module_name, name) == (__name__, _tensor_number.__name__):
            return self._tensors.__getitem__
        return super().find_class(module_name, name)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of the tensor as one row of bytes. It is a view if that can be."""
    return survey.local_shard(tensor).detach().contiguous().view(-1).view(torch.uint8)


def _by_device(devices: Sequence[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, device in enumerate(devices):
        indices[device].append(index)
    return indices


def _to_bytes(tensors: Sequence[torch.Tensor]) -> bytes:
    """The values of the tensors, with one read of each device."""
    rows = list(map(as_bytes, tensors))
    chunks = []
    for indices in _by_device([str(row.device) for row in rows]).values():
        joined = transfers.to_host(torch.cat([rows[index] for index in indices]))
        chunks.append(ctypes.string_at(joined.data_ptr(), joined.numel()))
    return b"".join(chunks)


def _from_bytes(data: bytes, forms: Sequence[Form]) -> list[torch.Tensor]:
    tensors = [form.empty("cpu") for form in forms]
    start = 0
    for device, indices in _by_device([form.device for form in forms]).items():
        for index in indices:
            tensor = tensors[index]
            ctypes.memmove(tensor.data_ptr(), data[start : start + tensor.nbytes], tensor.nbytes)
            start += tensor.nbytes
            tensors[index] = tensor.to(device)
    return tensors
