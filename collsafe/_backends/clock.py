"""Time as a watching thread has seen it pass."""

from __future__ import annotations

import time

_LONGEST_STEP = 2.0


class AwakeClock:
    """Leaves out long gaps between readings, so that a job that was suspended is not taken for stalled."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._awake = 0.0

    def now(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._awake += min(self._last - last, _LONGEST_STEP)
        return self._awake
