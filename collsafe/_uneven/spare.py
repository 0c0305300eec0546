"""The item that a rank pads with, which must be as the loader gave it.

The body may edit an item in place, as by ``labels -= 1``, and such an edit must not be made twice.
Copying each item would slow every step. So only the first item is copied, and the last if the
loader's length tells which that is. No count shows an edit through ``.data`` or NumPy, so a later
item takes the copy's place only if it has nothing that could be edited.
"""

from __future__ import annotations

import copy
import sys
from typing import Any, Generic, TypeVar

from collsafe._batches import walk
from collsafe._batches.fields import SINGLE_VALUE_TYPES, fields_of, map_fields

_T = TypeVar("_T")

_MAX_DEPTH_OF_OBJECTS = 2
"""An object that lies deeper in an item is more likely to be a dataset than a part of the batch."""


class Spare(Generic[_T]):
    """A rank's latest item, and a copy of an early one to fall back on."""

    def __init__(self, first: _T) -> None:
        self._untouched: _T = _copied(first)
        self.renew(first)

    def renew(self, item: _T) -> None:
        """Take a later item, which the body has not seen yet."""
        self._can_latest_change = False
        self.latest = item
        try:
            self.latest = map_fields(item, self._note_field)  # The body may empty the original.
        except (ValueError, TypeError):
            self._can_latest_change = True

    def _note_field(self, name: str, field: Any) -> Any:
        if not isinstance(field, SINGLE_VALUE_TYPES):
            self._can_latest_change = True
        return field

    def copy(self) -> _T:
        """An item that the body has not edited, and that it may edit."""
        item = self._untouched if self._can_latest_change else self.latest
        return _copied(item)  # type: ignore[no-any-return]


def _copied(item: Any, depth: int = 0) -> Any:
    """A copy with memory of its own, or the item itself if it cannot be copied."""
    try:
        return map_fields(item, lambda _, field: _copied_field(field, depth))
    except Exception:
        return item  # Failing to copy must not end a run that may never pad.


def _copied_field(field: Any, depth: int) -> Any:
    if walk.is_tensor(field):
        if isinstance(field, sys.modules["torch"].nn.Parameter):
            return field
        # ``deepcopy`` would copy all of the dataset that the tensor is a view of.
        duplicate = field.detach().clone()
        vars(duplicate).update(vars(field))
        return duplicate.requires_grad_(field.requires_grad)
    if _is_array(field):
        return field.copy()
    if isinstance(field, (list, tuple)):
        return copy.deepcopy(field)  # A column, such as the ids of tokens.
    if depth < _MAX_DEPTH_OF_OBJECTS and _holds_data(field):
        duplicate = copy.copy(field)
        vars(duplicate).update(_copied(dict(vars(duplicate)), depth + 1))
        return duplicate
    return field


def _is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _holds_data(field: object) -> bool:
    """Whether an object has tensors or arrays in its attributes, as a batch of graphs has."""
    attributes = getattr(field, "__dict__", None)
    if not isinstance(attributes, dict) or callable(field):
        return False
    values = fields_of(attributes).values()
    return any(walk.is_tensor(value) or _is_array(value) for value in values)
