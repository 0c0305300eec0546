"""The scale of each ``GradScaler``, which halves with every update that the scaler drops.

A dropped update may never reach the optimizer, so a scaler's steps have a count of their own.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from collsafe._checks import readings
from collsafe._checks.findings import LEAST_SCALE, is_checked
from collsafe._checks.readings import Reading

__protected__ = False


@dataclass
class _Watch:
    """The steps of one scaler."""

    steps: int = 0
    reading: Reading[None] | None = None
    """Whether the scale was too small at the last check, until that has reached the host."""


class Scalers:
    """Follows all scalers. It holds no reference to them."""

    def __init__(self) -> None:
        self._watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()

    def before_step(self, scaler: Any) -> int | None:
        """Returns the number of the scaler's steps, if its scale is now seen to have collapsed."""
        watch = self._watches.get(scaler) or self._watches.setdefault(scaler, _Watch())
        watch.steps += 1
        if watch.reading is None and not is_checked(watch.steps):
            return None
        if readings.is_capturing():
            return None

        with readings.unobserved():
            if watch.reading is None:
                reading: Reading[None] = Reading()
                reading.add(None, (scaler._scale < LEAST_SCALE).all())
                reading.download()
                watch.reading = reading
            if not watch.reading.has_arrived():
                return None
            [has_collapsed] = watch.reading.values()[None]
        watch.reading = None
        return watch.steps if has_collapsed else None
