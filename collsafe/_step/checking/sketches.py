"""Summarise a gradient in a few numbers, since memory is short when a step is retried.

Each element is multiplied by a fixed random sign, and added to one of 64 sums. That is known as a
count sketch. It is linear, so the sketches of pieces add up like their gradients. And it keeps
lengths to within about 10%, so two sketches are about as far apart as their gradients.
"""

from __future__ import annotations

import random
from dataclasses import dataclass

import torch

from collsafe._torch import survey
from collsafe._torch.device import transfers

__protected__ = False
__may_wait_for_device__ = True

_SKETCH_LENGTH = 64
_CHUNK_LENGTH = 2**21
"""How many elements are handled at a time. This bounds the memory that a sketch takes."""


@dataclass
class GradientSketch:
    """The sketch of one parameter's gradient in one run."""

    total: torch.Tensor
    squares: torch.Tensor
    """The sum of the squared lengths of the parts that were added up to give ``total``.

    The parts may cancel in ``total``, but their rounding errors do not. So this is the scale for
    those errors.
    """
    element_count: int

    def add(self, part: GradientSketch) -> None:
        self.total = self.total + part.total
        self.squares = self.squares + part.squares


class Sketcher:
    """Makes sketches. It holds the signs on the device, so keep it only as long as it is needed."""

    def __init__(self) -> None:
        self._signs: dict[torch.device, torch.Tensor] = {}

    @torch.no_grad()
    def sketch(self, gradient: torch.Tensor) -> GradientSketch:
        values = _flat_values(gradient)
        total = torch.zeros(_SKETCH_LENGTH, dtype=torch.float32, device=values.device)
        for chunk in values.split(_CHUNK_LENGTH):
            signed = chunk.float() * self._signs_for(chunk)
            full_rows = len(signed) // _SKETCH_LENGTH
            body = signed[: full_rows * _SKETCH_LENGTH]
            tail = signed[full_rows * _SKETCH_LENGTH :]
            total += body.view(full_rows, _SKETCH_LENGTH).sum(dim=0)
            total[: len(tail)] += tail
        return GradientSketch(total, total.square().sum(), len(values))

    def _signs_for(self, chunk: torch.Tensor) -> torch.Tensor:
        signs = self._signs.get(chunk.device)
        if signs is None or len(signs) < len(chunk):
            signs = transfers.to_device(_first_signs(len(chunk)), chunk.device)
            self._signs[chunk.device] = signs
        return signs[: len(chunk)]


def on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy small tensors of one shape to the host, in float64, with one wait for the device."""
    if not tensors:
        return []
    device = tensors[0].device
    stacked = torch.stack([transfers.to_device(tensor, device) for tensor in tensors])
    return list(transfers.to_host(stacked).double())


def _first_signs(count: int) -> torch.Tensor:
    """Return the start of a fixed sequence of signs, without using the program's generators."""
    random_bytes = bytearray(random.Random(0).randbytes(4 * count + 4))
    numbers = torch.frombuffer(random_bytes, dtype=torch.int32)
    return (numbers >= 0).to(torch.int8) * 2 - 1


def _flat_values(gradient: torch.Tensor) -> torch.Tensor:
    local = survey.local_shard(gradient).detach()
    if local.layout is not torch.strided:
        local = local.to_dense()
    if local.is_complex():
        local = torch.view_as_real(local.resolve_conj())
    return local.reshape(-1)
