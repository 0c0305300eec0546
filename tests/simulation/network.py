"""The simulated store, the relay of each host, and the ballot box of a team on one host.

A connection to the store can be reset just before or just after any request takes effect.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any

from collsafe._protocol.tally import Standing
from collsafe._store.ballot_box import LIST_START, LISTS, BallotBox
from collsafe._store.client import Dropped, Patience
from collsafe._store.host_relay import HostRelay, Message

from .scheduler import Scheduler, Waker

_MAX_RESETS = 3
"""In a whole run. With more, the client could rightly take the store for lost."""


class Server:
    """The store's contents, and the choice of when a connection is reset."""

    def __init__(self, scheduler: Scheduler, reset_chance: float, reset_keys: str) -> None:
        """Only a request whose key contains ``reset_keys`` has the chance of a reset."""
        self.scheduler = scheduler
        self.data: dict[str, bytes] = {}
        self.relays: dict[tuple[str, int], list[Relay]] = {}
        """By a team's prefix and a host: the relays of the ranks there, in the order they came."""
        self._reset_chance = reset_chance
        self._reset_keys = reset_keys
        self._resets = 0

    def draw_reset(self, key: str) -> bool:
        """Decide whether the connection that makes a request for this key is reset just now."""
        if self._reset_keys not in key or self._resets >= _MAX_RESETS:
            return False
        if self.scheduler.random.random() >= self._reset_chance:
            return False
        self._resets += 1
        return True


class Connection:
    """A ``client.Connection`` to the simulated store."""

    def __init__(self, server: Server, waker: Waker, patience: Patience) -> None:
        self._server = server
        self._data = server.data
        self._waker = waker
        self._is_reset = False

    def _request(self, key: str, apply: Callable[[], Any], has_reply: bool = True) -> Any:
        """Run ``apply`` on the server, unless a reset comes first, and return its result.

        A request without a reply shows no error, even if it is lost.
        """
        if self._is_reset and has_reply:
            raise Dropped("reset")
        self._server.scheduler.pause()
        self._maybe_reset(key)
        reply = None if self._is_reset else apply()
        self._maybe_reset(key)
        self._waker.deliver_signal()
        if self._is_reset and has_reply:
            raise Dropped("reset")
        return reply

    def _maybe_reset(self, key: str) -> None:
        if not self._is_reset:
            self._is_reset = self._server.draw_reset(key)

    def add(self, key: str, amount: int, then_awaits: str | None = None) -> int:
        def apply() -> int:
            total = int(self._data.get(key, 0)) + amount
            self._data[key] = str(total).encode()
            return total

        return self._request(key, apply)

    def set(self, key: str, value: bytes, deleting: Sequence[str] = ()) -> None:
        def apply() -> None:
            self._data[key] = value
            self._delete(deleting)

        self._request(key, apply, has_reply=False)

    def append(self, key: str, value: bytes) -> None:
        def apply() -> None:
            self._data[key] = self._data.get(key, b"") + value

        self._request(key, apply, has_reply=False)

    def swap(self, key: str, expected: bytes, value: bytes) -> bytes:
        def apply() -> bytes:
            if self._data.get(key, b"") == expected:
                self._data[key] = value
            return self._data.get(key, expected)

        return self._request(key, apply)

    def has(self, key: str) -> bool:
        return self._request(key, lambda: key in self._data)

    def get(self, keys: Sequence[str]) -> list[bytes]:
        def apply() -> list[bytes]:
            assert all(key in self._data for key in keys), "a key was read that is not set"
            return [self._data[key] for key in keys]

        return self._request(keys[0], apply)

    def delete(self, keys: Sequence[str]) -> list[bool]:
        if not keys:
            return []
        return self._request(keys[0], lambda: self._delete(keys))

    def _delete(self, keys: Sequence[str]) -> list[bool]:
        return [self._data.pop(key, None) is not None for key in keys]

    def wait(self, key: str, seconds: float) -> bool:
        if not self._is_reset:
            self._waker.wait(seconds, lambda: key in self._data)
        return self.has(key)

    def close(self) -> None:
        pass


class Relay(HostRelay):
    """A relay without sockets. The first of a host's ranks to come leads.

    A peer is known by its ``id``, where the real relay has a descriptor.
    """

    def __init__(self, server: Server, host: int, prefix: str | None) -> None:
        super().__init__()
        self._scheduler = server.scheduler
        self._box: Box | None = None
        self._on_host: list[Relay] = []
        if prefix:
            self._on_host = server.relays.setdefault((prefix, host), [])
        self._on_host.append(self)
        self.follows = self._on_host[0] is not self

    def _peer_relays(self) -> list[Relay]:
        leader, *followers = self._on_host
        return [leader] if self.follows else followers

    def open(self) -> None:
        self.leads = not self.follows and len(self._on_host) > 1
        self._peers = dict.fromkeys(id(peer) for peer in self._peer_relays())

    def hand_out_box(self, size: int) -> Box | None:
        if len(self._on_host) < size:
            return None
        memory = _Memory()
        for relay in self._on_host:
            relay._box = Box(size, memory, self._scheduler)
        return self._box

    def take_box(self, size: int) -> Box | None:
        return self._box

    def send(self, message: Message) -> None:
        for peer in self._peer_relays():
            peer._latest[id(self)] = message

    def hear(self, exit_number: int, waker: Waker, seconds: float) -> bool:
        waker.wait(seconds, lambda: self._has_all(exit_number))
        return self._has_all(exit_number)

    def drain(self) -> None:
        pass

    def close(self) -> None:
        pass


class _Memory:
    """What the ranks of a box share."""

    def __init__(self) -> None:
        self.lists = [io.BytesIO(bytes(LIST_START)) for _ in range(LISTS)]
        self.numbers: dict[int, bytes] = {}
        """By offset."""
        self.rings = 0


class Box(BallotBox):
    """A ballot box without files. The threads may change over before each of its system calls."""

    def __init__(self, size: int, memory: _Memory, scheduler: Scheduler) -> None:
        self._memory = memory
        self._scheduler = scheduler
        self._rings_heard = 0
        super().__init__(size, ())

    def _open(self, descriptors: Sequence[int]) -> None:
        self._lists = self._memory.lists

    def _append(self, exit_number: int, entry: bytes) -> None:
        self._scheduler.pause()
        entries = self._lists[exit_number % LISTS]
        entries.seek(0, io.SEEK_END)
        entries.write(entry)

    def _read(self, exit_number: int) -> bytes:
        self._scheduler.pause()
        entries = self._lists[exit_number % LISTS].getvalue()[LIST_START:]
        assert len(entries) <= self._max_bytes, "a list was not emptied"
        return entries

    def _ring(self) -> None:
        self._scheduler.pause()
        self._memory.rings += 1

    def watch(self, exit_number: int) -> bool:
        return self.standing(exit_number) is Standing.PASSED

    def sleep(self, waker: Waker, seconds: float) -> None:
        waker.wait(seconds, lambda: self._memory.rings > self._rings_heard)
        self._rings_heard = self._memory.rings

    def put_numbers(self, exit_number: int, place: int, record: bytes) -> None:
        self._scheduler.pause()
        self._memory.numbers[self._offset(exit_number, place)] = record

    def numbers(self, exit_number: int) -> list[bytes]:
        self._scheduler.pause()
        offsets = [self._offset(exit_number, place) for place in range(self._size)]
        return [self._memory.numbers[offset] for offset in offsets]

    def close(self) -> None:
        pass
