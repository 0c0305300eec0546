"""The log of departures in the store, which ranks and supervisors share.

``_protocol/membership.py`` says what its entries mean. A supervisor is in no team, so these keys
lie outside the job's scope, under a prefix that is random for each life of the job.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import NamedTuple

from collsafe._protocol import wire
from collsafe._protocol.membership import Departure
from collsafe._store.client import Patience, Store
from collsafe._store.sockets import SocketWaker
from collsafe._store.tcpstore import TcpConnection

__protected__ = True


class Contact(NamedTuple):
    """Where the log is."""

    host: str
    port: int
    prefix: str

    def connect(self, waker: SocketWaker, patience: Patience) -> Store:
        open_connection = functools.partial(TcpConnection, (self.host, self.port), waker)
        # Another store on the same port has no key under the prefix, and so can do no harm.
        return Store(open_connection, patience, time.monotonic, lambda connection: None)


class DepartureLog:
    """One connection's view of the log. Every method may raise ``StoreLost``."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def _key(self, number: int) -> str:
        return f"{self._prefix}/departures/{number}"

    def read(self, number: int, seconds: float) -> Departure | None:
        """The entry with this number, from 1. None if there is none within ``seconds``."""
        key = self._key(number)
        if not self._store.wait(key, seconds):
            return None
        return wire.decode(self._store.get([key])[0], Departure)

    def peek(self, number: int) -> Departure | None:
        """Like ``read``, but it leaves no wait on the server, which warns if the client goes."""
        key = self._key(number)
        # ``Store.read`` would not do. On a key that is not set, it wakes those who wait for that.
        if not self._store.has(key):
            return None
        return wire.decode(self._store.get([key])[0], Departure)

    def post(self, departure: Departure, after: int, budget: int) -> tuple[int, Departure]:
        """Add an entry behind number ``after``, unless the log has ended.

        One that is over the ``budget`` becomes a refusal. Returns the log's last entry, with its
        number.
        """
        number = after
        while True:
            number += 1
            if number > budget and not departure.refusal:
                refusal = f"--respawn {budget} allows no more replacements"
                departure = dataclasses.replace(departure, refusal=refusal)
            data = wire.encode(departure)
            held = self._store.claim(self._key(number), data)
            if held == data:
                # On a server without libuv, only a set wakes those who wait for a key.
                self._store.set(self._key(number), data)
                self._store.has(self._key(number))  # The reply confirms the write.
                return number, departure
            earlier = wire.decode(held, Departure)
            if earlier.refusal:
                return number, earlier

    # Ranks that are stuck

    def _eviction_key(self, rank: int) -> str:
        return f"{self._prefix}/evictions/{rank}"

    def evict(self, rank: int, generation: int) -> None:
        """Ask the rank's supervisor to kill the process that was stuck in this generation."""
        key = self._eviction_key(rank)
        # The number only grows, or a slow rank could take back the eviction of a later process.
        held = self._store.claim(key, str(generation).encode())
        while held.isdigit() and int(held) < generation:
            before = held
            held = self._store.swap(key, before, str(generation).encode())
            if held == before:
                break  # The key has been deleted.

    def is_evicted(self, rank: int, birth: int) -> bool:
        """Whether the rank's process that came with generation ``birth`` is to be killed."""
        generation = self._store.read(self._eviction_key(rank))
        return generation.isdigit() and int(generation) >= birth
