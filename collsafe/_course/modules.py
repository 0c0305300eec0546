"""What a forward pass may change in a model: its buffers, and its modules' plain attributes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from collsafe._torch import survey

__protected__ = True

_SIMPLE_TYPES = frozenset({bool, int, float, str, type(None)})
_SMALL_BYTES = 256 * 1024

Slots = dict[tuple[int, str], Any]
"""Values by a module's number and a name."""


class _Attributes:
    """Tells quickly that a module's attributes are still those that it had when the loop began."""

    def __init__(self, module: nn.Module) -> None:
        self.table = vars(module)
        self.first = _plain_among(self.table)
        self._size = len(self.table)
        self._first_values = list(self.first.values())
        self._has_tensor = any(isinstance(value, torch.Tensor) for value in self._first_values)

    def may_have_changed(self) -> bool:
        if self._has_tensor or len(self.table) != self._size:
            return True
        return not all(map(operator.is_, map(self.table.get, self.first), self._first_values))


def _plain_among(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if type(value) is torch.Tensor:
        # One with a graph is a pass's output, and a large one a cache that the next pass renews.
        return survey.is_plain(value) and not value.requires_grad and value.nbytes <= _SMALL_BYTES
    return type(value) in _SIMPLE_TYPES


class ModuleState:
    """Reads and writes that state. The modules must be in the same order in every process."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._attributes = list(map(_Attributes, modules))

    def buffers(self, are_small: bool) -> Slots:
        return {
            (number, name): buffer
            for number, module in enumerate(self._modules)
            if module._buffers
            for name, buffer in module._buffers.items()
            if buffer is not None and _is_small(buffer) == are_small
        }

    def put_buffers(self, buffers: Slots) -> None:
        for (number, name), value in buffers.items():
            _put(self._modules[number]._buffers, name, value)

    def attributes(self) -> dict[int, dict[str, Any]]:
        return {
            number: _plain_among(attributes.table)
            for number, attributes in enumerate(self._attributes)
            if attributes.may_have_changed()
        }

    def put_attributes(self, changed: dict[int, dict[str, Any]]) -> None:
        for number, attributes in enumerate(self._attributes):
            for name, value in changed.get(number, attributes.first).items():
                _put(attributes.table, name, value)


def _is_small(buffer: torch.Tensor) -> bool:
    return buffer.numel() * buffer.element_size() <= _SMALL_BYTES


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if not overwrite(table.get(name), value):
        table[name] = value


def overwrite(present: object, value: object) -> bool:
    """Copy one tensor into another, which others may refer to. Returns False if it does not fit."""
    if not (isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor)):
        return False
    target = survey.local_shard(present)
    source = survey.local_shard(value)
    if (target.shape, target.dtype) != (source.shape, source.dtype) or 0 in target.stride():
        return False
    # Only this mode may write to every kind of tensor.
    with torch.inference_mode():
        target.copy_(source)
    return True
