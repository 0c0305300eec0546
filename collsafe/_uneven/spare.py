"""The item that a rank pads with, which must be as the loader gave it.

The body may edit an item in place, as by ``labels -= 1``, and such an edit must not be made twice.
Copying each item would slow every step. So only the first item is copied, and the last if the
loader's length tells which that is. No count shows an edit through ``.data`` or NumPy, so a later
item takes the copy's place only if it has nothing that could be edited.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from collsafe._batches import copies
from collsafe._batches.fields import SINGLE_VALUE_TYPES, map_fields

_T = TypeVar("_T")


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


def _copied(item: Any) -> Any:
    return copies.rebuilt(item, copies.with_own_memory)
