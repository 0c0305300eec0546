"""The one owner of the process's signal handlers. No other module of the library installs any.

There are two kinds of handler:

- A handler in Python runs in the main thread, between two instructions. So it cannot run while that
  thread is in a collective. The program can see it with ``signal.getsignal``.
- A handler in C, which is ``faulthandler``'s or the C library's ``sleep``, runs at once, whatever
  the threads are doing. All that it can do is to write stacks to a file, or to sleep. Python does
  not know of it, and still reports the handler that was there before.

The program has the last word on both: a handler that it installs replaces collsafe's.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

from collsafe._runtime.cpython.c_api import c_function

__protected__ = True

Callback = Callable[[int, FrameType | None], object]
Handler = Callback | int | None
"""A function, ``SIG_DFL`` or ``SIG_IGN``. None stands for a handler installed from C."""

_STDERR = 2
_MACHINES_WITH_KNOWN_SIGACTION = ("x86_64", "aarch64", "ppc64le")
_SA_RESETHAND = 0x8000_0000


# Handlers in Python


def in_main_thread() -> bool:
    """Whether the caller may install a handler in Python, which only the main thread may."""
    return threading.current_thread() is threading.main_thread()


def current(number: signal.Signals) -> Handler:
    """The signal's handler, as far as Python knows."""
    return signal.getsignal(number)


@dataclass(frozen=True)
class Replacement:
    """A callback of collsafe's that stands in the place of an earlier handler."""

    number: signal.Signals
    callback: Callback
    earlier: Handler

    def undo(self) -> None:
        """Put the earlier handler back, unless the program has installed another since."""
        if current(self.number) == self.callback:
            signal.signal(self.number, self.earlier)


def replace(number: signal.Signals, callback: Callback) -> Replacement:
    """Make ``callback`` the signal's handler. Only the main thread may call this."""
    earlier = signal.signal(number, callback)
    if earlier is None:
        earlier = signal.SIG_DFL  # Python cannot put back a handler that was installed from C.
    return Replacement(number, callback, earlier)


@contextlib.contextmanager
def default_action(number: signal.Signals) -> Iterator[None]:
    """Let the signal have no handler for a while. Only the main thread may call this."""
    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(number, earlier)


# Handlers in C


def is_claimed(number: signal.Signals) -> bool:
    """Whether the signal is handled or ignored, be that from Python or from C."""
    get_handler = c_function("PyOS_getsig", ctypes.c_void_p, ctypes.c_int)
    return bool(get_handler(number))  # SIG_DFL is the null pointer.


def send_to_pipe(number: signal.Signals, write_end: int) -> None:
    """Have the signal write some bytes to a pipe, in place of its usual effect."""
    # faulthandler does not notice when the program replaces its handler. Without this call it would
    # assume that the signal is still registered, and install nothing.
    faulthandler.unregister(number)
    faulthandler.register(number, write_end, all_threads=False)


def stop_sending_to_pipe(number: signal.Signals) -> None:
    """Give the signal the handler that it had before ``send_to_pipe``."""
    faulthandler.unregister(number)


def dump_stacks_on(number: int) -> None:
    """Have the signal write the stacks of all threads to stderr, even while the GIL is held."""
    faulthandler.register(number, _STDERR, all_threads=True)


class _Sigaction(ctypes.Structure):
    """Linux's ``struct sigaction``."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def sleep_once_on(number: signal.Signals, also_blocking: signal.Signals) -> bool:
    """Have the thread that next gets the signal sleep, for as many seconds as the signal's number.

    The signal has its usual effect again from the moment that the sleep begins. Returns False, and
    does nothing, on a system where that cannot be arranged.
    """
    if sys.platform != "linux" or platform.machine() not in _MACHINES_WITH_KNOWN_SIGACTION:
        return False
    action = _Sigaction(handler=_address_of_sleep(), flags=_SA_RESETHAND)
    action.mask[0] = 1 << (also_blocking - 1)
    return bool(_c_library().sigaction(number, ctypes.byref(action), None) == 0)


def has_slept_on(number: signal.Signals, also_blocking: signal.Signals) -> bool:
    """Whether the signal has come since ``sleep_once_on``. The sleep may be over."""
    action = _Sigaction()
    _c_library().sigaction(number, None, ctypes.byref(action))
    # Linux then takes away the handler alone. A program that does so replaces the mask too.
    return not action.handler and bool(action.mask[0] >> (also_blocking - 1) & 1)


def stop_sleeping_on(number: signal.Signals) -> None:
    """Undo ``sleep_once_on``, unless the program has installed a handler since."""
    get_handler = c_function("PyOS_getsig", ctypes.c_void_p, ctypes.c_int)
    if get_handler(number) == _address_of_sleep():
        c_function("PyOS_setsig", ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(number, None)


def _address_of_sleep() -> int | None:
    return ctypes.cast(_c_library().sleep, ctypes.c_void_p).value


@functools.cache
def _c_library() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)  # Its functions keep the GIL, so no thread has to wait to regain it.


# Signals without a handler


def block(numbers: Iterable[signal.Signals]) -> None:
    """Keep the signals from the calling thread and those that it starts, for ``sigwaitinfo``."""
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
