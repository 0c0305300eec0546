"""The clock, the threads and their waits.

A job uses these only through its ``System``, so that a simulation can give it others.
"""

from __future__ import annotations

import platform
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from collsafe._protocol import timing
from collsafe._runtime import other_threads

__protected__ = True


class Waker(Protocol):
    """Lets one thread end another's wait. A wake-up that comes before the wait is not lost."""

    def wake(self) -> None:
        """End the present wait, or else the next one."""

    def wait(self, seconds: float) -> bool:
        """Wait for at most ``seconds``. Returns whether ``wake`` ended the wait."""

    def close(self) -> None:
        """Free what the waker holds, such as sockets."""


class _EventWaker:
    """A ``Waker`` for a thread that waits for nothing else at the same time."""

    def __init__(self) -> None:
        self._event = threading.Event()

    def wake(self) -> None:
        self._event.set()

    def wait(self, seconds: float) -> bool:
        is_woken = self._event.wait(seconds)
        if is_woken:
            # This can swallow a second wake-up. That does no harm, since the caller checks for news
            # only afterwards, and so also sees what the second wake-up was about.
            self._event.clear()
        return is_woken

    def close(self) -> None:
        pass


class System:
    """The real clock and threads."""

    def now(self) -> float:
        """Seconds on a clock that never goes back."""
        return time.monotonic()

    def lock(self) -> AbstractContextManager[Any]:
        """A new lock.

        It is reentrant, since a signal handler or a finalizer can issue a collective in a thread
        that holds it.
        """
        return threading.RLock()

    def waker(self) -> Waker:
        return _EventWaker()

    def start(self, name: str, run: Callable[[], None]) -> threading.Thread:
        """Call ``run`` in a new thread, which does not keep the process alive."""
        thread = threading.Thread(target=run, name=f"collsafe-{name}", daemon=True)
        thread.start()
        return thread

    def threads_that_might_call(self, waiting_thread: int) -> tuple[str, ...]:
        """The program's other threads that might yet talk to a peer, in words."""
        return other_threads.that_might_call(waiting_thread)


class AwakeClock:
    """A clock that leaves out long gaps between two readings. It must be read regularly.

    With this clock, a job that was suspended is not taken for stalled when it resumes.
    """

    def __init__(self, system: System) -> None:
        self._read = system.now
        self._last_reading = self._read()
        self._seconds_awake = 0.0

    def now(self) -> float:
        """The seconds for which the process has been running since this clock was made."""
        previous_reading = self._last_reading
        self._last_reading = self._read()
        self._seconds_awake += min(self._last_reading - previous_reading, timing.LONGEST_GAP)
        return self._seconds_awake


def require_support(what: str, needs_posix: bool = True) -> None:
    """Raise if collsafe cannot do ``what``, such as "guard a block", on this platform.

    collsafe interrupts threads through CPython's C interface, and waits for peers with POSIX calls.
    It also reads the variables of other threads' frames, which can crash a Python without the GIL.
    """
    if sys.implementation.name != "cpython":
        advice = f"on {platform.python_implementation()}. Use CPython"
    elif not getattr(sys, "_is_gil_enabled", lambda: True)():
        advice = "without the GIL. Set PYTHON_GIL=1, or use a Python that is not free-threaded"
    elif needs_posix and sys.platform == "win32":
        advice = "on Windows. Use Linux, or WSL 2"
    else:
        return
    raise RuntimeError(
        f"collsafe cannot {what} {advice}. To run unguarded, set COLLSAFE_DISABLE=1."
    )
