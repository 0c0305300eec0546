"""Copy all of a batch that a step could edit: its containers, its columns and its small objects."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

from collsafe._batches import walk
from collsafe._batches.fields import fields_of, map_fields

_MAX_DEPTH_OF_OBJECTS = 2
"""An object that lies deeper in a batch is more likely to be a dataset than a part of it."""


def rebuilt(batch: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy with ``change(values)`` in place of each tensor and array.

    It is the batch itself if that cannot be copied.
    """
    try:
        return map_fields(batch, lambda _, field: _rebuilt_field(field, change, depth))
    except Exception:
        return batch  # Failing to copy must not end a run that may never need the copy.


def _rebuilt_field(field: Any, change: Callable[[Any], Any], depth: int) -> Any:
    if walk.is_tensor(field):
        is_weight = isinstance(field, sys.modules["torch"].nn.Parameter)
        return field if is_weight else change(field)
    if _is_array(field):
        return change(field)
    if isinstance(field, tuple) and hasattr(field, "_make"):  # A packed sequence.
        return field._make(_rebuilt_field(part, change, depth) for part in field)
    if isinstance(field, (list, tuple)):
        return _copied_column(field)
    if depth < _MAX_DEPTH_OF_OBJECTS and _holds_data(field):
        duplicate = copy.copy(field)
        vars(duplicate).update(rebuilt(dict(vars(duplicate)), change, depth + 1))
        return duplicate
    return field


def _copied_column(column: Any) -> Any:
    """Its entries are all single values, or all columns, such as the ids of each row's tokens."""
    if column and type(column[0]) is list:
        return type(column)(map(_copied_column, column))
    return copy.copy(column)


def with_own_memory(values: Any) -> Any:
    """A copy of a tensor or an array."""
    if not walk.is_tensor(values):
        return values.copy(order="K")
    # ``deepcopy`` would copy all of the dataset that the tensor is a view of.
    duplicate = values.detach().clone()
    vars(duplicate).update(vars(values))
    return duplicate.requires_grad_(values.requires_grad)


def _is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _holds_data(field: object) -> bool:
    """Whether an object has tensors or arrays in its attributes, as a batch of graphs has."""
    attributes = getattr(field, "__dict__", None)
    if not isinstance(attributes, dict) or callable(field):
        return False
    values = fields_of(attributes).values()
    return any(walk.is_tensor(value) or _is_array(value) for value in values)
