"""Find the program's threads that might yet make a call which a peer is waiting for.

While a rank has such a thread, a wait for that rank proves no deadlock. But nearly every program
has threads that never talk to a peer, such as those of a progress bar, a logger or a loader, and
those must not put off every diagnosis until the timeout. So a thread is judged by the code on its
stack.
"""

from __future__ import annotations

import re
import sys
import threading
from types import FrameType, FunctionType, ModuleType

from collsafe._protocol.text import clip
from collsafe._runtime.cpython import frames

__protected__ = True

_PACKAGES_THAT_REACH_PEERS = ("torch", "mpi4py")
_SERVANT_PACKAGES = ("multiprocessing", "concurrent", "logging")
"""A thread that these have started does only what other threads hand to it."""
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MAX_THREADS_NAMED = 3
_MAX_NAME_LENGTH = 100


def that_might_call(waiting_thread: int) -> tuple[str, ...]:
    """The first few such threads beside ``waiting_thread``, each as ``'feeder' at data.py:12``."""
    descriptions = []
    for thread in threading.enumerate():
        if thread.ident == waiting_thread:
            continue
        if thread.name.startswith("collsafe") or frames.is_native(thread):
            continue
        innermost = frames.of_thread(thread.ident or 0)
        if _might_call(list(frames.walk(innermost))):
            site = frames.site(innermost)
            at_site = f" at {site}" if site else ""
            descriptions.append(f"{clip(thread.name, _MAX_NAME_LENGTH)!r}{at_site}")
    return tuple(descriptions[:_MAX_THREADS_NAMED])


def _might_call(stack: list[FrameType]) -> bool:
    """``stack`` has the innermost frame first."""
    beyond_python = [frame for frame in stack if not _is_pythons(frame)]
    if beyond_python:
        return any(map(_reaches_peers, beyond_python))
    # A timer or an event loop shows nothing of what it is going to run.
    return bool(stack) and not any(_package_of(frame) in _SERVANT_PACKAGES for frame in stack)


def _is_pythons(frame: FrameType) -> bool:
    return _package_of(frame) in sys.stdlib_module_names and not frames.is_users(frame)


def _reaches_peers(frame: FrameType) -> bool:
    """Whether the frame runs code that may go on to talk to a peer."""
    package = _package_of(frame)
    if package == "torch":
        return frames.module_of(frame).startswith("torch.distributed")
    if frames.is_users(frame) and not _INSTALLED.search(frame.f_code.co_filename):
        return True
    return package == "mpi4py" or any(map(_is_way_to_peers, list(frame.f_globals.values())))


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


def _package_of(frame: FrameType) -> str:
    return frames.module_of(frame).partition(".")[0]
