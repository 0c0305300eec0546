"""Simulated processes, whose threads can be halted for good at any point, and a slow network."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

from collsafe._protocol import timing
from collsafe._store.client import Patience

from .network import Connection, Server
from .scheduler import Actor, Halt, Scheduler, Waker


class ProcessScheduler(Scheduler):
    """Each thread belongs to a process: the one that it was started for, or that of its starter."""

    def __init__(self, seed: int, on_pause: Callable[[Any], None]) -> None:
        """``on_pause`` is called with a thread's process, wherever that thread gives way."""
        super().__init__(seed)
        self._on_pause = on_pause
        self._processes: dict[threading.Thread, object] = {}
        self._halted: list[Actor] = []

    def start_process(self, process: object, run: Callable[[], object]) -> Actor:
        actor = super().start("process", run)
        self._processes[actor] = process
        return actor

    def start(self, name: str, run: Callable[[], object]) -> Actor:
        return self.start_process(self._processes.get(threading.current_thread()), run)

    def threads_of(self, process: object) -> list[Actor]:
        return [actor for actor in self.actors if self._processes[actor] is process]

    def halt(self, actors: Iterable[Actor]) -> None:
        """These threads get no further turn, and so run no ``finally`` clause either."""
        for actor in actors:
            self.actors.remove(actor)
            self._halted.append(actor)

    def pause(self, until: Callable[[], bool] = lambda: True, seconds: float = math.inf) -> None:
        process = self._processes[threading.current_thread()]
        if process is not None and not self.is_over:
            self._on_pause(process)
        super().pause(until, seconds)

    def sleep(self, seconds: float) -> None:
        self.pause(lambda: False, seconds)

    def now(self) -> float:
        if self.is_over:
            raise Halt  # A monitor would survive the first ``Halt``, and log it as a bug.
        return super().now()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.is_over = True
            self.actors, self._halted = self._halted, []
            super().run()


class SlowConnection(Connection):
    """Its replies may be late, as on a loaded machine."""

    def __init__(
        self, server: Server, late_chance: float, waker: Waker, patience: Patience
    ) -> None:
        super().__init__(server, waker, patience)
        self._late_chance = late_chance
        self._patience = patience
        self._awaited: str | None = None

    def _request(self, key: str, apply: Callable[[], Any], has_reply: bool = True) -> Any:
        reply = super()._request(key, apply, has_reply)
        scheduler = self._server.scheduler
        if has_reply and scheduler.random.random() < self._late_chance:
            scheduler.pause(lambda: False, timing.TICK)
            self._patience()
        return reply

    def wait(self, key: str, seconds: float) -> bool:
        is_new = key != self._awaited
        self._awaited = key
        if is_new and not seconds:
            return False  # The request has only just gone out, so its reply cannot have come.
        return super().wait(key, seconds)
