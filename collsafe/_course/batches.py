"""Keep a batch so that it can be given again, although its step may empty it or write to it."""

from __future__ import annotations

import contextlib
import copy
import zlib
from typing import Any

import torch

from collsafe._batches.fields import SINGLE_VALUE_TYPES, fields_of, map_fields
from collsafe._torch import survey
from collsafe._torch.device import transfers

__protected__ = False

_VALUES_IN_PRINT = 64


class KeptBatch:
    """The batch as it was fetched."""

    def __init__(self, batch: Any, clones: bool) -> None:
        """With ``clones``, the tensors that are given out are copies, and may be written to."""
        self._batch = batch
        self._clones = clones
        self._versions: list[tuple[torch.Tensor, int]] = []
        """Of the tensors that were last given out."""
        self.device_bytes = 0

    def give(self) -> Any:
        """The batch in new containers."""
        self._versions = []
        self.device_bytes = 0
        try:
            return map_fields(self._batch, self._give_field)
        except (ValueError, TypeError):
            return self._batch  # It has a container that cannot be copied.

    def _give_field(self, name: str, field: Any) -> Any:
        if isinstance(field, list) or hasattr(field, "__array_interface__"):
            return copy.copy(field)
        if not isinstance(field, torch.Tensor) or field.is_inference():
            return field
        if self._clones:
            field = field.clone() if not field.is_pinned() else field.clone().pin_memory()
        self._versions.append((field, field._version))
        if not field.is_cpu:
            self.device_bytes += field.numel() * field.element_size()
        return field

    @property
    def was_written(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)

    @property
    def is_lost(self) -> bool:
        """Whether the step has written to the only copy."""
        return not self._clones and self.was_written

    def let_go_of_given(self) -> None:
        if self._clones:
            self._versions = []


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
