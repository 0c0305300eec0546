"""Tell whether a batch that has been read once more is the same."""

from __future__ import annotations

import contextlib
import zlib
from typing import Any

import torch

from collsafe._batches.fields import SINGLE_VALUE_TYPES, fields_of
from collsafe._torch import survey
from collsafe._torch.device import transfers

__protected__ = False

_VALUES_IN_PRINT = 64


def print_of(batch: Any) -> int:
    """A number that most likely differs for another batch. It looks at few of the values."""
    samples: list[object] = []
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        for field in fields_of(batch).values():
            samples.append(_sample_of(field))
    return zlib.crc32(repr(samples).encode())


def _sample_of(field: Any) -> object:
    if isinstance(field, list | tuple):
        return [_sample_of(row) for row in field[:2]]
    if survey.is_plain(field) or (
        hasattr(field, "__array_interface__") and hasattr(field, "reshape")
    ):
        flat = field.reshape(-1)
        spread = flat[:: max(1, len(flat) // _VALUES_IN_PRINT)]
        if isinstance(spread, torch.Tensor):
            spread = transfers.to_host(spread.detach())
        return tuple(field.shape), spread.tolist()
    return field if isinstance(field, SINGLE_VALUE_TYPES) else None
