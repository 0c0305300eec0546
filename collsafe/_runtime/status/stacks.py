"""The stacks of all threads and of the loaders' workers, for ``collsafe status --stacks``."""

from __future__ import annotations

import sys
import threading

from collsafe._runtime import worker_stacks
from collsafe._runtime.cpython import frames
from collsafe._runtime.status.notes import Stack

__protected__ = True

_MAX_THREADS = 128


def of_threads() -> list[Stack]:
    """The program's threads, the main one first. This reads source files, and so may hang."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    innermost_frames = sys._current_frames()
    # This frame would otherwise refer to itself, and keep the others' tensors until a collection.
    del innermost_frames[threading.get_ident()]

    stacks = []
    for ident in sorted(innermost_frames, key=lambda ident: ident != main)[:_MAX_THREADS]:
        name = names.get(ident, "that Python did not start")
        if not name.startswith("collsafe-"):
            stacks.append(Stack(f"thread {name}", frames.stack(innermost_frames[ident])))
    return stacks


def of_workers() -> list[Stack]:
    return [
        Stack(f"loader worker {found.worker.number}", found.stack)
        for found in worker_stacks.collect()
    ]


class StackReader:
    """Reads the stacks in a thread of its own, so that a rank answers even if that hangs."""

    def __init__(self) -> None:
        self.result: tuple[Stack, ...] | None = None
        self.thread = threading.Thread(target=self._read, name="collsafe-status", daemon=True)

    def _read(self) -> None:
        self.result = (*of_threads(), *of_workers())
