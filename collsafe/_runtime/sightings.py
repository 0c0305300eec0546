"""Keep a monitor's recent looks, so that another thread can tell of them without looking itself."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any, NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.looks import Look
from collsafe._protocol.messages import Answer, State

__protected__ = True

_SAMPLES_KEPT = 150


class _Sighting(NamedTuple):
    look: Look
    moves: int
    """The thread's count of moves at that look."""
    taken_at: float


class Sightings:
    """The last look at one thread, and how often the thread was lately found waiting."""

    def __init__(self) -> None:
        self._last: _Sighting | None = None
        self._samples: deque[bool] = deque(maxlen=_SAMPLES_KEPT)
        self._sampled_at = -math.inf

    def add(self, look: Look, moves: int) -> None:
        self._last = _Sighting(look, moves, time.monotonic())
        # Monitors look more often during a roll call, which must not make waits seem more common.
        if look.now - self._sampled_at >= 0.75 * timing.TICK:
            self._sampled_at = look.now
            wait = look.wait
            self._samples.append(wait.state in (State.EXIT, State.BLOCKED) or wait.holds_device)

    def samples(self) -> tuple[bool, ...]:
        """For each of the recent looks, whether the thread was waiting for its peers."""
        return tuple(self._samples)

    def answer(self, rank: int, moves: int, **more: Any) -> Answer:
        """The wait of a thread that has made ``moves`` by now. ``more`` are further fields."""
        last = self._last
        if last is None or last.moves != moves:
            return Answer(0, rank, "", State.RUNNING, **more)
        wait = last.look.wait
        since_look = time.monotonic() - last.taken_at
        return Answer(
            call=0,
            rank=rank,
            host="",
            state=wait.state,
            idle=last.look.idle + since_look,
            still=last.look.still + since_look,
            operation=wait.operation,
            blocked_on=wait.blocked_on,
            on_device=wait.on_device,
            **more,
        )
