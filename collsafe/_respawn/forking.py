"""Whether a program could go on in a fork of its process, as if nothing had happened.

Each function returns a clause that says why not, or "".
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import subprocess
import threading
import time
from collections.abc import Collection
from pathlib import Path

from collsafe._protocol import timing

__protected__ = True

ONE_RANK = "the job has only one rank, and so no copy of its model would survive"
USES_MPI = "the ranks use MPI, which takes in no new process"
NOT_KNOWN_IN_TIME = (
    "the process was not known to be a rank when it imported torch. Start the ranks with torchrun, "
    "srun or torch.multiprocessing.spawn, or set RANK and WORLD_SIZE for each"
)
_ADVICE = "Start it after the import of torch, and within the function that mp.spawn runs, if any"
_THREADS_THAT_RETURN = ("jemalloc_bg_thd",)
"""Their libraries start them again in a fork. pyarrow has this one from its import on."""


def obstacle_in_python(children: Collection[int]) -> str:
    """``children`` are this process's. A shell may have left it some, such as ``tee``."""
    if threading.current_thread() is not threading.main_thread():
        return "another thread than the main one has imported torch"
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            return _lost_thread(thread.name)
    if children and (multiprocessing.active_children() or _has_subprocess(children)):
        return f"the program has started a process that a fork could not wait for. {_ADVICE}"
    return ""


def _has_subprocess(children: Collection[int]) -> bool:
    return any(
        type(thing) is subprocess.Popen and getattr(thing, "pid", None) in children
        for thing in gc.get_objects()
    )


def obstacle_in_native_threads() -> str:
    """Such as a device's or OpenMP's. Ask after a fork, ahead of which OpenBLAS ends its own."""
    # A thread that has been joined is listed for a moment longer, and no event tells of its end.
    deadline = time.monotonic() + timing.THREAD_END_WAIT
    while (names := _names_of_other_threads()) and time.monotonic() < deadline:
        time.sleep(timing.THREAD_POLL)
    return _lost_thread(names[0]) if names else ""


def _names_of_other_threads() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        if task.name != str(os.getpid()):
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text(errors="replace").strip())
    return [name for name in names if name not in _THREADS_THAT_RETURN]


def _lost_thread(name: str) -> str:
    return f"the program has started a thread, {name!r}, that would not survive a fork. {_ADVICE}"
