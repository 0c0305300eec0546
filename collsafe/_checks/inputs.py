"""The batch of a checked update, as the wrappers are given it."""

from __future__ import annotations

import dataclasses
import zlib
from collections import UserDict
from collections.abc import Iterable

import torch

from collsafe._checks import readings

__protected__ = False

_IGNORED_LABEL = -100
_MAX_VALUES = 1000
"""In the arguments of one pass."""
_MAX_PASSES = 64


class Batch:
    """What is kept of the arguments of some calls. It holds none of their tensors."""

    def __init__(self) -> None:
        self.checksums: list[torch.Tensor] = []
        self.text_checksum = 0
        self.supervised: list[torch.Tensor] = []
        """For each tensor of labels, whether any of them counts."""
        self.is_known = True
        """False if the arguments hold something that could not be read, and may differ."""
        self.pass_count = 0
        self._value_count = 0

    @property
    def is_full(self) -> bool:
        """Whether to take no further pass. The optimizer may never take another step."""
        return self.pass_count >= _MAX_PASSES

    def add_pass(self, arguments: object) -> None:
        self.pass_count += 1
        self._value_count = 0
        self._add(None, arguments)

    def _add(self, name: object, value: object) -> None:
        """Take in a value, and all that it contains. ``name`` is its key, if it has one."""
        self._value_count += 1
        if self._value_count > _MAX_VALUES:
            self.is_known = False
        elif isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
        elif isinstance(value, str):
            self.text_checksum = zlib.crc32(value.encode(errors="replace"), self.text_checksum)
        # A number is left out, since it is more likely a setting or the step's number than data.
        elif not isinstance(value, int | float | None):
            self._add_children(value)

    def _add_children(self, container: object) -> None:
        children = _children_of(container)
        if children is None:
            self.is_known = False
            return
        for name, child in children:
            self._add(name, child)
            if self._value_count > _MAX_VALUES:
                return

    def _add_tensor(self, name: object, tensor: torch.Tensor) -> None:
        # A subclass may stand for values that a collective has yet to deliver.
        parts = readings.parts(tensor) if type(tensor) is torch.Tensor else None
        if parts is None:
            self.is_known = False
            return
        for part in parts:
            self.checksums.append(readings.checksum(part))
            if isinstance(name, str) and name.endswith("labels") and part.dtype is torch.int64:
                self.supervised.append((part != _IGNORED_LABEL).any())


def _children_of(container: object) -> Iterable[tuple[object, object]] | None:
    """Only for containers that can be read without using them up, or computing their items."""
    if isinstance(container, UserDict):
        container = container.data
    if isinstance(container, dict):
        return dict.items(container)
    if isinstance(container, list | tuple):
        return enumerate(container)
    if dataclasses.is_dataclass(container) and hasattr(container, "__dict__"):
        return vars(container).items()
    return None
