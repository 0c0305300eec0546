"""Find the program's threads that might yet make a call which a peer is waiting for.

While a rank has such a thread, a wait for that rank proves no deadlock. But nearly every program
has threads that never talk to a peer, such as those of a progress bar, a logger or a loader, and
those must not put off every diagnosis until the timeout. So a thread is judged by the code on its
stack. A timer, an event loop or a server is also judged by the code that it has been given to run.
"""

from __future__ import annotations

import functools
import queue
import re
import sys
import threading
from collections.abc import Collection
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from collsafe._protocol.text import clip
from collsafe._runtime.cpython import frames

__protected__ = True

_PACKAGES_THAT_REACH_PEERS = ("torch", "mpi4py")
_SERVANT_PACKAGES = ("multiprocessing", "concurrent", "logging")
"""A thread that these have started does only what other threads hand to it."""
_POOL_MODULE = "concurrent.futures.thread"
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MAX_THREADS_NAMED = 3
_MAX_NAME_LENGTH = 100


class _Code(NamedTuple):
    """A module whose code a thread is running, or is going to run."""

    variables: dict[str, Any]
    filename: str

    @property
    def module(self) -> str:
        return str(self.variables.get("__name__", ""))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_pythons(self) -> bool:
        return self.package in sys.stdlib_module_names and not frames.is_users_file(self.filename)

    @property
    def has_imported_way_to_peers(self) -> bool:
        return any(map(_is_way_to_peers, list(self.variables.values())))


def that_might_call(waiting_thread: int) -> tuple[str, ...]:
    """The first few such threads beside ``waiting_thread``, each as ``'feeder' at data.py:12``."""
    program = _packages_of_program(waiting_thread)
    descriptions = []
    for thread in threading.enumerate():
        if thread.ident == waiting_thread:
            continue
        if thread.name.startswith("collsafe") or frames.is_native(thread):
            continue
        innermost = frames.of_thread(thread.ident or 0)
        if _might_call(thread, list(frames.walk(innermost)), program):
            site = frames.site(innermost)
            at_site = f" at {site}" if site else ""
            descriptions.append(f"{clip(thread.name, _MAX_NAME_LENGTH)!r}{at_site}")
    return tuple(descriptions[:_MAX_THREADS_NAMED])


def _packages_of_program(waiting_thread: int) -> set[str]:
    """The packages that the training is written in. They are the user's, even if installed."""
    stack = frames.walk(frames.of_thread(waiting_thread))
    users_code = [_code_of(frame) for frame in stack if frames.is_users(frame)]
    # That leaves out what only starts the program, such as pytest or a notebook's kernel.
    return {code.package for code in users_code if code.has_imported_way_to_peers}


def _might_call(thread: threading.Thread, stack: list[FrameType], program: set[str]) -> bool:
    """``stack`` has the innermost frame first."""
    if not stack or _waits_for_room_in_queue(stack, program):
        return False
    if _has_tasks_waiting(thread):
        return True
    running = [code for code in map(_code_of, stack) if not code.is_pythons]
    planned = _planned_code(thread)
    if running or planned is not None:
        return any(_reaches_peers(code, program) for code in running + (planned or []))
    return not _is_idle_servant(stack)


# What a thread is waiting for


def _waits_for_room_in_queue(stack: list[FrameType], program: set[str]) -> bool:
    """Whether the thread has filled a queue, as a prefetcher does, and waits without a limit.

    Only a thread that takes from the queue can release it, and that one is judged for itself.
    """
    if len(stack) < 3 or stack[1].f_code is not queue.Queue.put.__code__:
        return False
    if stack[0].f_code is not threading.Condition.wait.__code__:
        return False
    if not _reaches_peers(_code_of(stack[2]), program):
        return False  # It is a library's queue, such as a logger's, which that library will empty.
    arguments: dict[str, Any] = frames.variables(stack[1])
    waited_on = arguments.get("self")
    if waited_on is None or arguments.get("timeout") is not None:
        return False
    return bool(len(waited_on.queue) >= waited_on.maxsize)  # ``full`` would take the queue's lock.


def _has_tasks_waiting(thread: threading.Thread) -> bool:
    """Whether the thread is a pool's worker with tasks ahead of it, which cannot be seen."""
    if getattr(getattr(thread, "_target", None), "__module__", None) != _POOL_MODULE:
        return False
    arguments = getattr(thread, "_args", ())
    return any(type(tasks) is queue.SimpleQueue and not tasks.empty() for tasks in arguments)


def _is_idle_servant(stack: list[FrameType]) -> bool:
    """Whether a thread with only Python's own code on its stack has been handed no task."""
    modules = [frames.module_of(frame) for frame in stack]
    if _POOL_MODULE in modules:
        return stack[0].f_code.co_name == "_worker"
    return any(module.partition(".")[0] in _SERVANT_PACKAGES for module in modules)


# What a thread is going to run


def _planned_code(thread: threading.Thread) -> list[_Code] | None:
    """What a timer, an event loop or a server has been given to run. None if that is unknown."""
    owner: Any = getattr(getattr(thread, "_target", None), "__self__", None)
    try:
        if isinstance(thread, threading.Timer):
            return _code_of_callbacks([thread.function])
        if _is_instance(owner, "asyncio", "BaseEventLoop"):
            return _code_of_event_loop(owner)
        if _is_instance(owner, "socketserver", "BaseServer"):
            return _code_of_server(owner)
    except (AttributeError, KeyError, RuntimeError, TypeError):
        pass  # It is changing just now, or is built in some other way.
    return None


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Like ``isinstance``, without importing the class."""
    return getattr(sys.modules.get(module), class_name, None) in type(value).__mro__


def _code_of_event_loop(loop: Any) -> list[_Code] | None:
    handles = [*loop._scheduled, *loop._ready]
    planned = _code_of_callbacks([handle._callback for handle in handles if handle._callback])
    if planned is None:
        return None
    for task in sys.modules["asyncio"].all_tasks(loop):
        coroutine = task.get_coro()
        while getattr(coroutine, "cr_frame", None) is not None:
            planned.append(_code_of(coroutine.cr_frame))
            coroutine = coroutine.cr_await
    return planned


def _code_of_server(server: Any) -> list[_Code] | None:
    handler = vars(sys.modules[server.RequestHandlerClass.__module__])
    application = getattr(server, "application", None)  # A WSGI server has one.
    planned = _code_of_callbacks([application] if application else [])
    if planned is None:
        return None
    return [*planned, _Code(handler, handler.get("__file__", ""))]


def _code_of_callbacks(callbacks: Collection[object]) -> list[_Code] | None:
    """None if one of them is not written in Python."""
    planned = []
    for callback in callbacks:
        while isinstance(callback, functools.partial | MethodType):
            callback = callback.__func__ if isinstance(callback, MethodType) else callback.func
        if not isinstance(callback, FunctionType):
            return None
        planned.append(_Code(callback.__globals__, callback.__code__.co_filename))
    return planned


# Which code may talk to a peer


def _code_of(frame: FrameType) -> _Code:
    return _Code(frame.f_globals, frame.f_code.co_filename)


def _reaches_peers(code: _Code, program: set[str]) -> bool:
    """Whether the code may go on to talk to a peer. ``program`` are the user's packages."""
    if code.is_pythons:
        return False
    if code.package == "torch":
        return code.module.startswith("torch.distributed")
    if code.package == "mpi4py" or code.package in program:
        return True
    is_installed = _INSTALLED.search(code.filename) or code.package == "collsafe"
    return not is_installed or code.has_imported_way_to_peers


def _is_way_to_peers(value: object) -> bool:
    """Whether a module's global variable is something that it has imported from torch or mpi4py."""
    # Only exact types are read, since any other object may run code when it is looked at.
    if type(value) is ModuleType:
        origin = vars(value).get("__name__")
    elif type(value) is FunctionType:
        origin = value.__module__
    else:
        return False
    return str(origin).partition(".")[0] in _PACKAGES_THAT_REACH_PEERS
