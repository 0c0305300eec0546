"""Carry values from a survivor to a newcomer, as JSON and the bytes of tensors. Never a pickle."""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.distributed as dist

from collsafe._respawn.frozen import as_bytes
from collsafe._torch import survey

__protected__ = True
__may_wait_for_device__ = True


class Link:
    """One side of a transfer. The other side must make the matching calls in the same order."""

    def __init__(self, peer: int, device: torch.device | None) -> None:
        """``device`` is where the default group wants its tensors, if not on the host."""
        self.peer = peer
        self._device = device or torch.device("cpu")

    def send(self, tensor: torch.Tensor) -> None:
        row = as_bytes(tensor)
        if row.numel():
            dist.send(row.to(self._device), self.peer)

    def receive_into(self, tensor: torch.Tensor) -> None:
        """Overwrite this rank's part of the tensor."""
        local = survey.local_shard(tensor).detach()
        if not local.numel():
            return
        if local.is_contiguous() and local.device == self._device:
            dist.recv(as_bytes(local), self.peer)
            return
        room = torch.empty(local.shape, dtype=local.dtype, device=self._device)
        dist.recv(as_bytes(room), self.peer)
        local.copy_(room)

    def send_json(self, value: object) -> None:
        data = bytearray(json.dumps(value).encode())
        self.send(torch.tensor([len(data)]))
        self.send(torch.frombuffer(data, dtype=torch.uint8))

    def receive_json(self) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive_into(length)
        data = bytearray(int(length))
        self.receive_into(torch.frombuffer(data, dtype=torch.uint8))
        return json.loads(data)
