"""The few things that collsafe asks of the job's store, and a client for any kind of store."""

from __future__ import annotations

import contextlib
import select
import selectors
import socket
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import torch.distributed as dist

from .. import frames

TICK = 0.2
"""The longest that any thread waits before it looks around."""

# poll() has no limit on descriptor numbers and, unlike epoll, needs no descriptor of its own.
Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)
Patience = Callable[[], None]
"""Called at every tick while a reply is overdue. It ends the wait by raising."""


def readable(*sockets: socket.socket) -> Callable[[float], Collection[int]]:
    """A function that waits for some seconds at most, and gives the descriptors that can be read."""
    if not hasattr(select, "poll"):
        return lambda seconds: [each.fileno() for each in select.select(sockets, [], [], seconds)[0]]
    poll = select.poll()  # Without the selectors module, since every vote waits here.
    for each in sockets:
        poll.register(each, select.POLLIN)
    return lambda seconds: dict(poll.poll(1000 * seconds))


class StoreLost(Exception):
    """The store can no longer be reached."""


def patient_for(seconds: float) -> Patience:
    """For a connection that no monitor watches over. The time counts from now."""
    deadline = time.monotonic() + seconds

    def patience() -> None:
        if time.monotonic() > deadline:
            raise StoreLost("no reply")

    return patience


def pass_on_if_foreign(error: BaseException) -> None:
    """A signal handler can raise anything in the midst of a request, even a ``TimeoutError``."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frames.module_of(frame).partition(".")[0] not in ("collsafe", "socket"):
        raise error


class Waker:
    """Ends one thread's wait from another. A wake-up that comes first is not lost."""

    def __init__(self) -> None:
        self.socket, self._sender = socket.socketpair()
        self.socket.setblocking(False)
        self._sender.setblocking(False)
        self._readable = readable(self.socket)

    def wake(self) -> None:
        try:
            self._sender.send(b"\0")
        except OSError as error:  # Full, so already awake; or closed.
            pass_on_if_foreign(error)

    def clear(self) -> None:
        try:
            self.socket.recv(4096)
        except OSError as error:
            pass_on_if_foreign(error)

    def wait(self, seconds: float) -> bool:
        woken = bool(self._readable(seconds))
        if woken:
            self.clear()
        return woken

    def close(self) -> None:
        self.socket.close()
        self._sender.close()


class Store(Protocol):
    """One thread's connection. Every method may raise ``StoreLost``."""

    def add(self, key: str, amount: int) -> int: ...

    def set(self, key: str, value: bytes, deleting: Sequence[str] = ()) -> None:
        """Not confirmed until the reply to a later request. A few keys can be deleted in the same breath."""

    def append(self, key: str, value: bytes) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set. Returns what it now holds."""

    def has(self, key: str) -> bool: ...

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that are known to be set."""

    def delete(self, keys: Sequence[str]) -> list[bool]: ...

    def wait(self, key: str, seconds: float) -> bool:
        """Whether the key is set, after at most ``seconds``. The connection's waker ends the wait early."""

    def close(self) -> None: ...


class PollingStore:
    """Works through torch's own client, and never calls a method of it that waits."""

    _SLOWEST = 0.01

    def __init__(self, store: dist.Store, waker: Waker) -> None:
        self._store: dist.Store | None = store
        self._waker = waker

    @contextlib.contextmanager
    def _use(self) -> Iterator[dist.Store]:
        if self._store is None:
            raise StoreLost("the connection is closed")
        try:
            yield self._store
        except (RuntimeError, ValueError) as error:
            pass_on_if_foreign(error)
            raise StoreLost(str(error)) from None

    def add(self, key: str, amount: int) -> int:
        with self._use() as store:
            return store.add(key, amount)

    def set(self, key: str, value: bytes, deleting: Sequence[str] = ()) -> None:
        with self._use() as store:
            store.set(key, value)  # type: ignore[arg-type]
        self.delete(deleting)

    def append(self, key: str, value: bytes) -> None:
        with self._use() as store:
            store.append(key, value)  # type: ignore[attr-defined]

    def claim(self, key: str, value: bytes) -> bytes:
        with self._use() as store:
            return store.compare_set(key, "", value)  # type: ignore[arg-type]

    def has(self, key: str) -> bool:
        with self._use() as store:
            return store.check([key])

    def get(self, keys: Sequence[str]) -> list[bytes]:
        with self._use() as store:
            return [store.get(key) if store.check([key]) else b"" for key in keys]

    def delete(self, keys: Sequence[str]) -> list[bool]:
        with self._use() as store:
            return [store.check([key]) and store.delete_key(key) for key in keys]

    def wait(self, key: str, seconds: float) -> bool:
        start = time.monotonic()
        while not self.has(key):
            waited = time.monotonic() - start
            if waited >= seconds or self._waker.wait(min(self._SLOWEST, waited + 0.0005)):
                return False
        return True

    def close(self) -> None:
        self._store = None
