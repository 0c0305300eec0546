"""The keys through which ranks tell each other of a slow start, before they have a process group.

They are in the store that ``init_process_group`` is going to use. Under torchrun that store is
there from the beginning, and otherwise as soon as rank 0 has come to that call.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from collsafe._protocol import timing, wire
from collsafe._protocol.messages import Answer, Event
from collsafe._runtime import launchers
from collsafe._store.client import Dropped, Patience, Store, StoreLost
from collsafe._store.sockets import SocketWaker
from collsafe._store.tcpstore import TcpConnection, speaks_protocol

__protected__ = True


class Location(NamedTuple):
    """Where the ranks of one start meet."""

    host: str
    port: int
    life: int
    """How many default process groups this process has made before."""


class UnknownProtocol(StoreLost):
    """Something listens at the store's address, but it cannot serve."""


class StartBoard:
    """A connection for one thread. Making it, and every method, may raise ``StoreLost``."""

    def __init__(self, location: Location) -> None:
        self.location = location
        address = (location.host, location.port)
        try:
            if not speaks_protocol(address):
                raise UnknownProtocol
        except Dropped as error:
            raise StoreLost(str(error)) from None

        # The store of torchrun's agent outlives a restart, and may serve several jobs.
        run_id = os.environ.get("TORCHELASTIC_RUN_ID", "")
        scope = f"collsafe/start/{run_id}/{launchers.torchrun_restart_count()}/{location.life}/"

        def connect(patience: Patience) -> TcpConnection:
            return TcpConnection(address, self._waker, patience, scope)

        self._deadline = math.inf
        self._waker = SocketWaker()
        self._store = Store(connect, self._patience, time.monotonic, lambda connection: None)
        self._posted: Answer | None = None
        self._last_news: bytes | None = None

    def _patience(self) -> None:
        if time.monotonic() > self._deadline:
            raise StoreLost("no reply")

    def _request(self) -> Store:
        """Return the store, for one request."""
        self._deadline = time.monotonic() + timing.PROBE_WAIT
        return self._store

    def close(self) -> None:
        self._store.close()
        self._waker.close()

    # Notes

    def post(self, note: Answer) -> None:
        """Replace this rank's note."""
        if note != self._posted:
            self._request().set(f"note/{note.rank}", wire.encode(note))
            self._posted = note

    def withdraw_note(self) -> None:
        if self._posted is not None:
            self._request().delete([f"note/{self._posted.rank}"])

    def notes(self, ranks: Iterable[int]) -> dict[int, Answer]:
        """Return the notes of those of the ranks that have left one."""
        records = {rank: self._request().read(f"note/{rank}") for rank in ranks}
        return {rank: wire.decode(data, Answer) for rank, data in records.items() if data}

    # News: one event for all ranks, which the next replaces

    def news(self) -> Event | None:
        """Return the event, if it has changed. The first call ignores one, as an earlier job's."""
        earlier = self._last_news
        self._last_news = self._request().read("news")
        if earlier is None or self._last_news in (earlier, b""):
            return None
        return wire.decode(self._last_news, Event)

    def announce(self, event: Event) -> bool:
        """Replace the event that ``news`` has last read. Return False if a peer was faster."""
        record = wire.encode(event)
        if self._request().swap("news", self._last_news or b"", record) != record:
            return False
        self._last_news = record
        return True
