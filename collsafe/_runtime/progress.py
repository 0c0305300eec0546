"""How far this process's training has come: the number of its updates, and when the last ones were.

An *update* is the step of an optimizer, or of several on the gradients of one pass. It is counted
whether or not a block is open, so this also works for a program that knows nothing of collsafe. Any
thread may read it.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from typing import NamedTuple

from collsafe._protocol import timing

__protected__ = True

_TIMES_KEPT = 16
_USUAL_STEPS = 3
"""A step that has lasted this many times as long as is usual no longer counts towards the pace."""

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


class Pace(NamedTuple):
    """The time that the process's steps have taken, without pauses such as for a checkpoint."""

    seconds: float = 0.0
    waiting: float = 0.0
    """For how many of those seconds the rank has waited for others."""


_pace = Pace()
_looked_at = 0.0


def note_look(is_waiting: bool) -> None:
    """Count the time since a monitor's last look, so that the pace costs a step nothing."""
    global _pace, _looked_at
    now = time.monotonic()
    seconds = min(now - _looked_at, timing.LONGEST_GAP)
    _looked_at = now
    times = read().times
    if len(times) < 2:
        return
    durations = sorted(later - earlier for earlier, later in itertools.pairwise(times))
    usual = durations[len(durations) // 2]
    if now - times[-1] <= _USUAL_STEPS * usual:
        _pace = Pace(_pace.seconds + seconds, _pace.waiting + seconds * is_waiting)


def pace() -> Pace:
    return _pace
