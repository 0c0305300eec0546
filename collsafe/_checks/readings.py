"""Numbers that are computed where the tensors are, and reach the host without any wait."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from collsafe._torch import survey
from collsafe._torch.device import devices

__protected__ = False

_Label = TypeVar("_Label")
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide operators from the program's modes, such as one that counts or replays them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_capturing() -> bool:
    """Whether this thread's work goes into a graph, which would repeat a check at each replay."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or devices.current_device(accelerator) is None:
        return False
    return devices.is_capturing(accelerator)


def parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The plain tensors with this rank's values of the tensor, or None if they cannot be read."""
    found = list(survey.parts(tensor))
    if not found or not all(map(_is_readable, found)):
        return None
    return [part.detach() for part in found if part.numel()]


def _is_readable(part: torch.Tensor) -> bool:
    if part.element_size() not in _INTEGERS_BY_SIZE or part.is_conj():
        return False
    if part.numel() and not part.untyped_storage().nbytes():
        return False  # FSDP has freed it.
    # A device without streams, such as XLA's, cannot be read without a wait.
    return part.is_cpu or hasattr(getattr(torch, part.device.type, None), "current_stream")


def checksum(part: torch.Tensor) -> torch.Tensor:
    """The sum of the values' bits, as integers that wrap around.

    It is exact in any order of addition, takes one kernel, and needs no scratch memory.
    """
    integers = part.view(_INTEGERS_BY_SIZE[part.element_size()])
    return integers.sum(dtype=integers.dtype)


def is_any_nonzero(part: torch.Tensor) -> torch.Tensor:
    """Neither operator needs scratch memory where it is used. Each would make a copy elsewhere."""
    return part.count_nonzero() if part.is_cpu else part.any()


class _Download(NamedTuple):
    labels: list[Any]
    values: torch.Tensor
    arrival: torch.Event | None


class Reading(Generic[_Label]):
    """Some integers on their way from the devices, each with a label."""

    def __init__(self) -> None:
        self._queued: dict[torch.device, list[tuple[_Label, torch.Tensor]]] = defaultdict(list)
        self._downloads: list[_Download] = []

    def add(self, label: _Label, value: torch.Tensor) -> None:
        """``value`` holds one integer or boolean."""
        self._queued[value.device].append((label, value))

    def download(self) -> None:
        """Have each device copy its values to the host, when it comes that far."""
        for device, queued in self._queued.items():
            labels = [label for label, _ in queued]
            values = torch.stack([value for _, value in queued])
            arrival = None
            if device.type != "cpu":
                values = values.to("cpu", non_blocking=True)
                arrival = devices.current_stream(device).record_event()
            self._downloads.append(_Download(labels, values, arrival))
        self._queued.clear()

    def has_arrived(self) -> bool:
        events = [download.arrival for download in self._downloads]
        return all(event is None or event.query() for event in events)

    def values(self) -> dict[_Label, list[int]]:
        """The values by their labels. Call it only once they have arrived."""
        values = defaultdict(list)
        for download in self._downloads:
            for label, value in zip(download.labels, download.values.tolist(), strict=True):
                values[label].append(int(value))
        return dict(values)
