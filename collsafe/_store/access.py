"""A process's access to the job's store: making connections, and knowing where the store lives.

The store lives in the process of one rank, its *host*, or in torchrun's first agent, or in a file.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from collsafe._protocol import timing
from collsafe._runtime import launchers
from collsafe._runtime.system import System, Waker
from collsafe._settings import log
from collsafe._store.client import Connection, Patience, Store, StoreLost, patient_for
from collsafe._store.guests import GuestBook
from collsafe._store.host_relay import HostRelay

__protected__ = True

_IDENTITY_KEY = "collsafe/identity"
"""Holds a random value, since after a restart another store may listen on the same port."""

_AGENT_RANKS_KEY = "collsafe/beside-agent"
"""Holds the number of ranks under torchrun's first agent, which is the one that hosts the store."""

is_apart_from_host = False
"""Whether the host's supervisor keeps the store, which so outlives the process that trains."""

_kept_for_guests: list[StoreAccess] = []
"""The stores that this process hosts, whose job was closed while guests still used them.

A *guest* is a rank in a team that does not include the store's host. See ``guests.py``.
"""


class StoreAccess:
    """Shared by all teams and threads of a job. Each thread asks it for a connection of its own."""

    def __init__(
        self,
        rank: int,
        system: System,
        connect: Callable[[Any, Patience], Connection],
        host: int | None,
    ) -> None:
        """``connect`` is given one of the system's wakers. ``host`` is the store's host, if any."""
        self._rank = rank
        self._system = system
        self._pid = os.getpid()
        self._connect: Callable[[Any, Patience], Connection] | None = connect
        """The only reference that collsafe has to torch's store, so ``close`` can let go of it.

        A store that outlived its process group would hand its keys to the next group on that port.
        """
        self.host = host
        self.ranks_lost_with_store: Sequence[int] = () if host is None else (host,)
        """The other ranks that are out of reach when the store is."""
        self.ranks_silent_with_store: Sequence[int] = (
            () if is_apart_from_host else self.ranks_lost_with_store
        )
        """The other ranks whose death or stall would explain a store that does not reply."""
        self.make_relay: Callable[[str | None], HostRelay] = HostRelay
        """Makes a team's relay. A simulation replaces this function."""
        self._first_reset = threading.Lock()
        """The first thread to find a reset takes this lock for good, so that only one logs it."""

        token = f"{os.urandom(8).hex()}]".encode()  # The bracket ends an entry in the guest book.
        self.guests = GuestBook(token, self.brief_connection, system.now)
        self._identity = b""
        # If the store is lost already, the monitor finds that too, and says so.
        with contextlib.suppress(StoreLost), self.brief_connection(timing.PROBE_WAIT) as store:
            self._identity = store.claim(_IDENTITY_KEY, token)

    @property
    def job_name(self) -> str:
        """A name for this run of the job that is the same on all ranks."""
        store_name = self._identity[:12].decode(errors="replace")
        # The store of torchrun's agent outlives a restart.
        return f"{store_name}.{launchers.torchrun_restart_count()}"

    # Connections

    def connect(self, waker: Waker, patience: Patience) -> Store:
        """Return a connection for the caller to close. ``waker`` ends its waits early."""
        open_connection = functools.partial(self._open, waker)
        return Store(open_connection, patience, self._system.now, self._check_same_store)

    @contextlib.contextmanager
    def connection(self, patience: Patience) -> Iterator[Store]:
        """A connection that lasts for a ``with`` block, and that no other thread can wake."""
        with (
            contextlib.closing(self._system.waker()) as waker,
            contextlib.closing(self.connect(waker, patience)) as store,
        ):
            yield store

    def brief_connection(
        self, seconds: float = timing.REPLY_WAIT
    ) -> contextlib.AbstractContextManager[Store]:
        """Like ``connection``. A reply that is overdue after ``seconds`` raises ``StoreLost``."""
        return self.connection(patient_for(seconds, self._system.now))

    def _open(self, waker: Waker, patience: Patience) -> Connection:
        if self._connect is None:
            raise StoreLost("the process group has been destroyed")
        return self._connect(waker, patience)

    def _check_same_store(self, connection: Connection) -> None:
        """After a reset: raise if the new connection leads to another store, or else log once."""
        identity = connection.swap(_IDENTITY_KEY, b"", os.urandom(8))
        if self._identity and identity != self._identity:
            raise StoreLost("another store has taken its place")
        if self._first_reset.acquire(blocking=False):
            log.warning(
                "collsafe: rank %d: a connection to the job's store was reset. It has been made "
                "anew, and the run goes on. This is reported once.",
                self._rank,
            )

    # Where the store lives

    def find_agents_ranks(self, store: Store) -> None:
        """Under torchrun, learn which ranks share a machine with the agent that hosts the store.

        Rank 0 is among them, and publishes their number. The ranks of other machines can then name
        them when the store is lost.
        """
        if not launchers.is_store_in_torchrun_agent():
            return
        if self._rank == 0:
            count = launchers.torchrun_local_size()
            store.set(_AGENT_RANKS_KEY, b"" if count is None else str(count).encode())
            return
        published = store.read(_AGENT_RANKS_KEY)
        if re.fullmatch(rb"\d{1,4}", published):
            agents_ranks = range(int(published))
            self.ranks_lost_with_store = () if self._rank in agents_ranks else agents_ranks
            self.ranks_silent_with_store = self.ranks_lost_with_store

    def note_team(self, ranks: Sequence[int]) -> None:
        """Ask the store's host to wait for this rank at exit, if this team lacks the host."""
        if self.host is not None and self.host not in ranks:
            self.guests.sign_in()

    def close(self, has_failed: bool) -> None:
        """Let go of the store, unless this rank hosts it for guests whose job is still sound."""
        self.guests.sign_out(has_failed)
        if not has_failed and self.host == self._rank and self.guests.has_guests():
            _kept_for_guests.append(self)
        else:
            self._connect = None


def is_kept_for_guests() -> bool:
    """Whether this rank has left a job whose store it hosts, and that guests still use."""
    return bool(_kept_for_guests)


def outlast_guests() -> None:
    """At exit: keep each store that this process hosts alive until its guests have finished."""
    while _kept_for_guests:
        access = _kept_for_guests.pop()
        if access._pid == os.getpid():  # A forked child inherits the list, but hosts nothing.
            access.guests.await_guests()
