"""The signals of a supervisor, and of the processes that it forks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
from collections.abc import Iterable, Iterator
from typing import NoReturn

__protected__ = True

_ENDING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_ABOUT_THIS_PROCESS = (
    *("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGCHLD"),
    *("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS", "SIGPIPE", "SIGXFSZ"),
)
"""The signals that are not passed on. They go by name, since not every platform has them."""
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
"""These two are options of Linux's ``prctl``."""
_SIGNALS_PER_READ = 256
_SIGACTION_BYTES = 256
"""More than any platform's ``struct sigaction`` takes."""


def _numbers(names: Iterable[str]) -> set[int]:
    return {signal.Signals[name] for name in names}


def _relayed() -> set[int]:
    return set(map(int, signal.valid_signals())) - _numbers(_ABOUT_THIS_PROCESS)


class _Actions:
    """How the kernel takes some signals now. Python does not know of a handler that is in C."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._library = ctypes.CDLL(None)
        self._saved = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in numbers}
        for number, action in self._saved.items():
            self._library.sigaction(number, None, action)

    def ignore(self) -> None:
        for number in self._saved:
            self._library.signal(number, ctypes.c_void_p(signal.SIG_IGN))

    def restore(self) -> None:
        for number, action in self._saved.items():
            self._library.sigaction(number, action, None)


@contextlib.contextmanager
def deaf() -> Iterator[None]:
    """Ignore all signals that a supervisor would pass on."""
    actions = _Actions(_relayed())
    actions.ignore()
    try:
        yield
    finally:
        actions.restore()


class Relay:
    """Turns this process's signals into bytes in a pipe, so that one wait can see them all."""

    def __init__(self) -> None:
        self._numbers = {*_relayed(), signal.SIGCHLD}
        self.ending = {
            number for number in _numbers(_ENDING) if signal.getsignal(number) != signal.SIG_IGN
        }
        """A worker that dies after one of these signals was meant to, and is not replaced."""
        self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._earlier_actions = _Actions(self._numbers)
        self._earlier_descriptor = signal.set_wakeup_fd(self._write_end)
        self._earlier_handlers = {
            number: signal.signal(number, lambda *_: None) for number in self._numbers
        }
        # A program may block a signal in order to wait for it.
        self._earlier_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)

    def wait(self, seconds: float) -> list[int]:
        """The signals to pass on, after at most ``seconds``. A child's end cuts the wait short."""
        poll = select.poll()
        poll.register(self._read_end, select.POLLIN)
        if not poll.poll(1000 * seconds):
            return []
        numbers = os.read(self._read_end, _SIGNALS_PER_READ)
        return [number for number in numbers if number != signal.SIGCHLD]

    def fork(self, keeps_signals_pending: bool = False) -> int:
        """Like ``os.fork``. The child has the program's own handlers."""
        # A signal that came before the child had its handlers back would be lost.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        pid = None
        try:
            pid = os.fork()
        finally:
            if pid != 0:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)
        if pid == 0:
            self.remove(keeps_signals_pending)
        return pid

    def remove(self, keeps_signals_pending: bool = False) -> None:
        """Give this process the program's own handlers back."""
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._earlier_actions.restore()
        signal.set_wakeup_fd(self._earlier_descriptor)
        os.close(self._read_end)
        os.close(self._write_end)
        if not keeps_signals_pending:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._earlier_mask)


class Timers:
    """Takes the program's timers out of this process, where a worker could not call them off."""

    def __init__(self) -> None:
        kinds = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
        self._settings = {kind: signal.setitimer(kind, 0) for kind in kinds}

    def resume(self) -> None:
        """Call it in a worker. A fork inherits no timer."""
        for kind, (seconds, interval) in self._settings.items():
            signal.setitimer(kind, seconds, interval)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, however that comes about."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """Make this process the parent of each descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def end_as(status: int) -> NoReturn:
    """End this process with an exit code, or by a signal if ``status`` is its negated number."""
    if status < 0:
        import resource

        # The process that has crashed has left the core file, which this one must not replace.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to set.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
