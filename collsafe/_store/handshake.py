"""Form a team: agree on a key prefix that nobody has used, through the store alone.

Keys outlive a torchrun restart, and group names repeat, so anything in the store may be from an
earlier life of the job. The team's first rank, the *leader*, publishes a random prefix. Each rank
signs up under the prefix that it reads, and the leader *opens* it once all have.

A rank may read a stale prefix, before the leader has replaced it. That does no harm:

* If the prefix was opened in an earlier life, it has every signature already. The rank finds its
  own place taken, and so knows that the prefix is stale.
* If it was not opened then, it never will be.

Either way the rank keeps looking, and signs up again when the prefix changes.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from collsafe._protocol import timing, wire
from collsafe._protocol.messages import Answer
from collsafe._runtime import processes
from collsafe._store.client import Store
from collsafe._store.keys import Keys

__protected__ = True

_ROSTER_ENTRY = re.compile(rb"\[(\d{1,9})]")
"""Matches a rank, such as ``[3]``."""
_PROCESS_ENTRY = re.compile(rb"\[(\d{1,9}):(\d{1,9}):(\d+)]")
"""Matches a rank, its process id and its start time, such as ``[3:4711:123456]``."""

_RANKS_PER_SLOWDOWN = 64
"""Followers poll more slowly in a larger team: by one more ``JOIN_POLL`` for this many ranks."""
_SLOWDOWN_ONCE_SIGNED = 10


class Process(NamedTuple):
    """A process on this machine. The start time tells it from a later one with the same id."""

    pid: int
    start_time: str


class Handshake:
    """One rank's part in forming a team."""

    def __init__(
        self, store: Store, team_name: str, ranks: Sequence[int], first_answer: Answer
    ) -> None:
        """``first_answer`` is this rank's signature. Roll calls read it until the rank answers."""
        self._store = store
        self._team_name = team_name
        self._ranks = ranks
        self._first_answer = first_answer
        self._is_leader = first_answer.rank == ranks[0]
        self._last_seen: Keys | None = None
        self._opened: Keys | None = None
        self.signed: Keys | None = None
        """The latest prefix's keys. None if there is no prefix yet, or it is known to be stale."""

    def run(
        self,
        before_signing: Callable[[Keys], None],
        before_opening: Callable[[], bytes],
        while_waiting: Callable[[], None],
    ) -> Keys:
        """Wait until all ranks have signed up under one prefix, and return its keys.

        ``before_signing`` is called for each prefix that this rank reads, and by the leader before
        any other rank can read it. The leader calls ``before_opening`` once all have signed up, and
        the result becomes the value of ``keys.opened``. ``while_waiting`` is called at every turn,
        and bounds the wait by raising.
        """
        store = self._store
        lead_key = _lead_key(self._team_name)
        if self._is_leader:
            random_bytes = os.urandom(8)
            keys = self._keys_with(random_bytes)
            before_signing(keys)
            store.set(lead_key, random_bytes)
            self._sign_up(keys)
        pause = timing.SOON
        while True:
            if store.wait(lead_key, timing.TICK):
                keys = self._keys_with(store.get([lead_key])[0])
                if keys != self._last_seen:
                    before_signing(keys)
                    self._sign_up(keys)
                if self._is_leader:
                    self._open_if_complete(keys, before_opening)
                if self._await_opening(keys, pause):
                    return keys
            while_waiting()
            pause = self._next_pause(pause)

    def missing_ranks(self) -> list[int]:
        """Return the ranks that have yet to sign up, or the leader if nobody else is to blame."""
        leader = self._ranks[0]
        if self.signed is None:
            return [leader]
        roster = self._roster(self.signed)
        return [rank for rank in self._ranks if rank not in roster] or [leader]

    def _keys_with(self, random_bytes: bytes) -> Keys:
        return Keys(f"collsafe/{self._team_name}/{random_bytes[:8].hex()}")

    def _sign_up(self, keys: Keys) -> None:
        self._last_seen = keys
        self.signed = keys if self._sign(keys) else None

    def _sign(self, keys: Keys) -> bool:
        """Sign up under a prefix. Return False if an earlier life has taken this rank's place."""
        rank = self._first_answer.rank
        # The random site tells this signature from that of an earlier life.
        signature = wire.encode(dataclasses.replace(self._first_answer, site=os.urandom(8).hex()))
        if self._store.claim(keys.answer(rank), signature) != signature:
            return False
        pid = os.getpid()
        start_time = processes.start_time(pid) if processes.machine() else None
        if start_time:
            self._store.append(_processes_key(keys), f"[{rank}:{pid}:{start_time}]".encode())
        # Join the roster last, so that a complete roster means a complete list of processes too.
        self._store.append(keys.roster, f"[{rank}]".encode())
        return True

    def _open_if_complete(self, keys: Keys, before_opening: Callable[[], bytes]) -> None:
        if keys != self._opened and len(self._roster(keys)) == len(self._ranks):
            self._opened = keys
            self._store.set(keys.opened, before_opening())

    def _await_opening(self, keys: Keys, seconds: float) -> bool:
        """Return whether the prefix is open, after at most ``seconds``."""
        # A stale prefix may be open from an earlier life. So under a stale prefix, wait for a key
        # that is never set, which only pauses.
        awaited = keys.never if self.signed is None else keys.opened
        return self._store.wait(awaited, seconds)

    def _next_pause(self, pause: float) -> float:
        """Return how long to wait in the next turn, given how long it was in the last."""
        if self._is_leader:
            return min(2 * pause, timing.JOIN_POLL)
        slowdown = 1 + len(self._ranks) // _RANKS_PER_SLOWDOWN
        if self.signed is None:
            return min(2 * pause, timing.JOIN_POLL * slowdown)
        # A rank that has signed up is woken when the prefix opens. It polls only in case the leader
        # replaces the prefix.
        return timing.JOIN_POLL * (_SLOWDOWN_ONCE_SIGNED * slowdown)

    def _roster(self, keys: Keys) -> set[int]:
        return {int(rank) for rank in _read_entries(self._store, keys.roster, _ROSTER_ENTRY)}


def neighbours(store: Store, keys: Keys) -> dict[int, Process]:
    """Return the processes of the team's ranks on this machine, by rank."""
    entries = _read_entries(store, _processes_key(keys), _PROCESS_ENTRY)
    return {int(rank): Process(int(pid), start_time.decode()) for rank, pid, start_time in entries}


def keys_of(team_name: str, keys: Keys) -> list[str]:
    """Return the keys that this rank's handshake leaves in the store, but for its signature."""
    return [_lead_key(team_name), _processes_key(keys), keys.opened, keys.roster]


def _lead_key(team_name: str) -> str:
    """Where the leader publishes the random part of the prefix."""
    return f"collsafe/{team_name}/lead"


def _processes_key(keys: Keys) -> str:
    return keys.processes_on(processes.machine())


def _read_entries(store: Store, key: str, entry: re.Pattern[bytes]) -> list[Any]:
    """Return what ``findall`` finds in a key's value, which must consist of such entries."""
    data = store.read(key)
    if entry.sub(b"", data):
        raise wire.MalformedRecord(f"expected a list of ranks, found {data[:60]!r}")
    return entry.findall(data)
