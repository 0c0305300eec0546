"""Find a thread's current stream, without making a new object for it at each operation."""

from __future__ import annotations

import torch

from collsafe._torch import internals
from collsafe._torch.device import devices

__protected__ = True
__may_wait_for_device__ = True

_MAX_STREAMS = 1024
"""torch has small pools of streams, but a program may bring any number of its own."""

_streams: dict[torch.device, dict[int, torch.Stream]] = {}
"""By device and id. Such an object only names a stream, and does not keep it alive."""


def current(device: torch.device) -> torch.Stream:
    """Return what ``devices.current_stream`` would, which takes several times as long."""
    by_id = _streams.get(device)
    if by_id is not None:
        stream = by_id.get(internals.accelerator_stream(device.index).stream_id)
        if stream is not None:
            return stream

    stream = devices.current_stream(device)
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == device.type and device.index is not None:
        by_id = _streams.setdefault(device, {})
        if len(by_id) >= _MAX_STREAMS:
            by_id.clear()
        by_id[stream.stream_id] = stream
    return stream
