"""How far this process's training has come: the number of its updates, and when the last ones were.

An *update* is one step of an optimizer or of an engine. It is counted whether or not a block is
open, so this also works for a program that knows nothing of collsafe. Any thread may read it.
"""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

__protected__ = True

_TIMES_KEPT = 16

_updates = 0
_times: deque[float] = deque(maxlen=_TIMES_KEPT)


class Progress(NamedTuple):
    """The process's updates up to one moment."""

    updates: int
    times: tuple[float, ...]
    """When the last few updates ended, by ``time.monotonic``. The oldest comes first."""


def note_update() -> None:
    """Count an update that has just ended."""
    global _updates
    _updates += 1
    _times.append(time.monotonic())


def read() -> Progress:
    return Progress(_updates, tuple(_times))
