"""Find the job's store, connect to it, and keep it alive for as long as other ranks need it."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch.distributed as dist

from . import internals
from .store import TICK, Patience, PollingStore, Store, StoreLost, Waker, patient_for
from .tcpstore import TcpStore, speaks_protocol

_GUESTS = "collsafe/guests"
"""Counts the ranks that have teams without the store's host, and so may go on after it has finished."""
_SIGNS_OF_LIFE = "collsafe/guests/alive"
_BESIDE_AGENT = "collsafe/beside-agent"
"""How many ranks torchrun's first agent has, which is the one that hosts the store."""
_LEASE = 60.0
_REPLY_WAIT = 2.0
_SIGN_IN_WAIT = 10.0
"""Longer, since many ranks may be connecting at once, and the host waits only for guests that it has counted."""


class StoreAccess:
    _hosting: ClassVar[list[StoreAccess]] = []

    def __init__(self, rank: int) -> None:
        store = internals.default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._store: dist.Store | None = store
        self._rank = rank
        self._pid = os.getpid()
        self._address: tuple[str, int] | None = None
        self._is_guest, self._renewed_at = False, 0.0
        self.host: int | None = None
        """The rank in whose process the store lives."""
        self.lost_with_it: Sequence[int] = ()
        """The other ranks that are out of reach when the store is."""
        if isinstance(store, dist.TCPStore):
            self.host = None if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 0
            self.lost_with_it = () if self.host is None else (self.host,)
            self._address = (store.host, store.port)
            with contextlib.suppress(StoreLost):  # Then the monitor finds it lost too, and says so.
                if not speaks_protocol(self._address):
                    self._address = None

    def connect(self, waker: Waker, patience: Patience) -> Store:
        if self._address is not None:
            return TcpStore(self._address, waker, patience)
        if self._store is None:
            raise StoreLost("the process group has been destroyed")
        # torch's TCP client is locked while torch waits on it. A FileStore's clone would delete the file too early.
        store = self._store
        return PollingStore(store.clone() if isinstance(store, dist.TCPStore) else store, waker)  # type: ignore[attr-defined]

    def find_agents_ranks(self, store: Store) -> None:
        """From a monitor, before and after its team has formed. Rank 0 tells, and those of other hosts read."""
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return
        if self._rank == 0:
            store.set(_BESIDE_AGENT, os.environ.get("LOCAL_WORLD_SIZE", "").encode())
        elif store.has(_BESIDE_AGENT) and re.fullmatch(rb"\d{1,4}", count := store.get([_BESIDE_AGENT])[0]):
            self.lost_with_it = range(int(count)) if self._rank >= int(count) else ()

    def needed_without_host(self, needed: bool) -> None:
        if needed and self.host is not None and not self._is_guest:
            self._is_guest = True
            self._count_guests(1, seconds=_SIGN_IN_WAIT)

    def renew_lease(self, store: Store) -> None:
        """From a monitor. A guest that is killed never signs out, but it does stop doing this."""
        if self._is_guest and time.monotonic() - self._renewed_at > _LEASE / 12:
            self._renewed_at = time.monotonic()
            store.add(_SIGNS_OF_LIFE, 1)

    @contextlib.contextmanager
    def brief_connection(self, seconds: float = _REPLY_WAIT) -> Iterator[Store]:
        patience = patient_for(seconds)
        with contextlib.closing(Waker()) as waker, contextlib.closing(self.connect(waker, patience)) as store:
            yield store

    def _count_guests(self, change: int, key: str = _GUESTS, seconds: float = _REPLY_WAIT) -> int:
        with contextlib.suppress(StoreLost), self.brief_connection(seconds) as store:
            return store.add(key, change)
        return 0

    def close(self, outlast_guests: bool) -> None:
        """Without ``outlast_guests`` the job has failed, and the host need wait for nobody."""
        if self._is_guest:
            self._count_guests(-1 if outlast_guests else -(1 << 30))
        if outlast_guests and self.host == self._rank and self._count_guests(0) > 0:
            self._hosting.append(self)
        else:
            self._store = None

    @classmethod
    def outlast_guests(cls) -> None:
        """At exit: a host that has finished must not take the store from ranks that have not."""
        while cls._hosting:
            access, signs, deadline = cls._hosting.pop(), None, math.inf
            while access._pid == os.getpid() and access._count_guests(0) > 0 and time.monotonic() < deadline:
                if signs != (signs := access._count_guests(0, _SIGNS_OF_LIFE)):
                    deadline = time.monotonic() + _LEASE
                time.sleep(TICK)
