"""Ask the workers of this process's loaders where they are.

No process can read another's stack without a debugger's rights. So each worker gets a thread that
sleeps on a socket, and tells the stack of the worker's main thread to whoever connects. A signal
would need no thread, but could cut short a system call in a worker that is merely slow.

The sockets are in Linux's abstract namespace, so they leave no file. Only processes of the same
user get an answer.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._runtime import patches
from collsafe._runtime.cpython import frames
from collsafe._runtime.processes import is_same_user
from collsafe._runtime.signals import loaders

__protected__ = True

_MAX_REPLY_BYTES = 1 << 17
_WAITING_QUESTIONS = 4


class Worker(NamedTuple):
    """A loader's worker."""

    number: int
    """Its ``id`` in ``torch.utils.data.get_worker_info()``."""
    pid: int


class WorkerStack(NamedTuple):
    """Where a worker's main thread is."""

    worker: Worker
    site: str = ""
    """The innermost line of the user's code, as ``data.py:12``. Empty if there is none."""
    stack: str = ""
    """As a traceback prints it. Empty if the worker gave no answer.

    Then it is stopped or dead, is in a call into C that holds the GIL, or began before ``install``.
    """


_namespace = os.urandom(8).hex()
"""Part of each socket's name, since containers may share those names and repeat process ids."""
_workers_by_loader: dict[tuple[int, int], list[Worker]] = {}
"""By the ids of a process and of a loader's iterator. A fork inherits its parent's entries."""


# In the rank


def install() -> None:
    """Make the workers that start from now on answer. It does nothing until torch is imported."""
    torch_module = sys.modules.get(loaders.TORCH_MODULE)
    if torch_module is None or sys.platform != "linux":
        return
    if patches.is_new(patches.Patch.WORKERS, __name__):
        step = functools.partial(_start_answering, _namespace)
        patches.on_removal(patches.Patch.WORKERS, __name__, loaders.at_start_of_workers(step))
    patches.replace(patches.Patch.WORKERS, torch_module, "_set_worker_pids", _noting_workers)
    patches.replace(patches.Patch.WORKERS, torch_module, "_remove_worker_pids", _forgetting_workers)


def _noting_workers(set_pids: Callable[..., None]) -> Callable[..., None]:
    def set_worker_pids(loader_id: int, pids: Sequence[int]) -> None:
        set_pids(loader_id, pids)
        workers = [Worker(number, pid) for number, pid in enumerate(pids)]
        _workers_by_loader[os.getpid(), loader_id] = workers

    return set_worker_pids


def _forgetting_workers(remove_pids: Callable[..., None]) -> Callable[..., None]:
    def remove_worker_pids(loader_id: int) -> None:
        _workers_by_loader.pop((os.getpid(), loader_id), None)
        remove_pids(loader_id)

    return remove_worker_pids


def collect(seconds: float = timing.WORKER_WAIT) -> list[WorkerStack]:
    """The stacks of all this process's workers, within ``seconds``. Any thread may call it."""
    workers = [
        worker
        for (owner, _), of_loader in _workers_by_loader.copy().items()
        for worker in of_loader
        if owner == os.getpid()
    ]
    return ask(workers, seconds)


def ask(workers: Sequence[Worker], seconds: float = timing.WORKER_WAIT) -> list[WorkerStack]:
    """The stack of each of ``workers``, within ``seconds``. Any thread may call it."""
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as open_sockets:
        # Ask all before reading any, so that one which is silent takes no time from the others.
        connections = [_connect(worker, open_sockets) for worker in workers]
        return [
            _read_reply(worker, connection, deadline) if connection else WorkerStack(worker)
            for worker, connection in zip(workers, connections, strict=True)
        ]


def _connect(worker: Worker, open_sockets: contextlib.ExitStack) -> socket.socket | None:
    try:
        connection = open_sockets.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(_address(_namespace, worker.pid))
        return connection if is_same_user(connection) else None
    except OSError:
        return None


def _read_reply(worker: Worker, connection: socket.socket, deadline: float) -> WorkerStack:
    reply = b""
    try:
        while not reply.endswith(b"\n") and len(reply) < _MAX_REPLY_BYTES:
            connection.settimeout(max(0.0, deadline - time.monotonic()))
            part = connection.recv(_MAX_REPLY_BYTES)
            if not part:
                break
            reply += part
        site, stack = json.loads(reply)
    except (OSError, ValueError):
        return WorkerStack(worker)
    return WorkerStack(worker, site, stack)


# In a worker


def _start_answering(namespace: str) -> None:
    # A worker that can have no socket or no thread must still do its work.
    with contextlib.suppress(OSError, RuntimeError):
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)  # The program may have set a default.
        listener.bind(_address(namespace, os.getpid()))
        listener.listen(_WAITING_QUESTIONS)
        threading.Thread(
            target=_answer_questions,
            args=[listener, threading.get_ident()],
            name="collsafe-stacks",
            daemon=True,
        ).start()


def _answer_questions(listener: socket.socket, main_thread: int) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, contextlib.suppress(OSError):  # The rank may have given up waiting.
            if is_same_user(connection):
                connection.settimeout(timing.REPLY_WAIT)
                connection.sendall(_describe(main_thread), socket.MSG_NOSIGNAL)


def _describe(thread: int) -> bytes:
    """One line of JSON with the thread's site and stack."""
    innermost = frames.of_thread(thread)
    # A forked worker still has the frames of its rank, below the one that started it.
    entry = next((frame for frame in frames.walk(innermost) if loaders.is_worker_loop(frame)), None)
    site = frames.site(innermost)
    if entry is not None and site == frames.site(entry):
        site = ""
    return json.dumps([site, frames.stack(innermost, outermost=entry)]).encode() + b"\n"


# In both


def _address(namespace: str, pid: int) -> str:
    return f"\0collsafe-{namespace}-{pid}"
