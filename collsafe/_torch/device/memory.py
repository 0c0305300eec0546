"""Read and write a tensor's memory while its device is held up by a collective.

Only plain copies of bytes will do. A kernel's first launch and a new allocation on the device can
both wait for the whole device, and so for that collective.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence

import torch

from collsafe._torch.device import transfers

__protected__ = True
__may_wait_for_device__ = True

_CHUNK_BYTES = 16 * 1024 * 1024


def extent_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, with those in any gaps."""
    extent = 1
    for length, stride in zip(shape, strides, strict=True):
        extent += (length - 1) * stride
    return extent


def addresses_of(tensor: torch.Tensor) -> range:
    """From that of the tensor's first byte to that of its last."""
    with torch._C.DisableTorchFunction():
        start = tensor.data_ptr()
        size = extent_of(tensor.shape, tensor.stride()) * tensor.element_size()
        return range(start, start + size)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of the bytes from the tensor's first element to its last.

    It includes the gaps between the elements, if there are any. It is empty if the tensor's memory
    has been freed, as FSDP does with the parameters that it has gathered.
    """
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        element_size = tensor.element_size()
        start = int(tensor.storage_offset())
        element_count = extent_of(tensor.shape, tensor.stride())

        if not tensor.numel() or (start + element_count) * element_size > storage.nbytes():
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        # ``data`` has a version counter of its own, so a write to the view does not count as a
        # write to the tensor. A step watches ``Tensor.data``, but not the base class's.
        alias = torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined]
        flat: torch.Tensor = alias.as_strided((element_count,), (1,), start)
        return flat.view(torch.uint8)


def copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of ``bytes_of(tensor)`` on the host."""
    view = bytes_of(tensor)
    return view.clone() if view.is_cpu else transfers.to_host(view, may_pin=False)


def write(view: torch.Tensor, content: torch.Tensor) -> None:
    """Copy the bytes ``content``, which may be on the host, into a view from ``bytes_of``."""
    if content.is_cpu:
        transfers.await_stream(view.device)
    view.copy_(content)


def zeros(shape: Sequence[int], dtype: torch.dtype, device_type: str) -> torch.Tensor:
    """Like ``torch.zeros``, but with no kernel: upload a few zeros, and keep doubling them."""
    if device_type == "cpu":
        return torch.zeros(shape, dtype=dtype, device=device_type)
    tensor = torch.empty(shape, dtype=dtype, device=device_type)
    view = bytes_of(tensor)
    filled = min(len(view), transfers.SMALL_BYTES)
    view[:filled].copy_(torch.zeros(filled, dtype=torch.uint8, device="cpu"), non_blocking=True)
    while filled < len(view):
        count = min(filled, len(view) - filled)
        view[filled : filled + count].copy_(view[:count])
        filled += count
    return tensor


def checksum(tensor: torch.Tensor, limit: int | None, progress: Callable[[], None]) -> int | None:
    """Return a CRC of the tensor's bytes, or None if it has none.

    Only the first ``limit`` bytes are read, unless that is None. ``progress`` is called after each
    chunk.
    """
    crc = None
    for chunk in _chunks_on_host(bytes_of(tensor)[:limit]):
        crc = zlib.crc32(chunk, crc or 0)
        progress()
    return crc


def _chunks_on_host(view: torch.Tensor) -> Iterator[bytearray]:
    transfers.await_stream(view.device)
    for start in range(0, len(view), _CHUNK_BYTES):
        part = view[start : start + _CHUNK_BYTES]
        chunk = bytearray(len(part))
        torch.frombuffer(chunk, dtype=torch.uint8).copy_(part)
        yield chunk
