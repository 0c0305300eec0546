"""The signals of a supervisor, which passes them on to the process that does its rank's work."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
from typing import NoReturn

__protected__ = True

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
"""A process that dies after one of these was meant to, and is not replaced."""
_RELAYED = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)
_SET_PARENT_DEATH_SIGNAL = 1
"""``PR_SET_PDEATHSIG`` of Linux's ``prctl``."""
_SIGNALS_PER_READ = 256


class Relay:
    """Turns this process's signals into bytes in a pipe, so that one wait can see them all."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._earlier_descriptor = signal.set_wakeup_fd(self._write_end)
        self._earlier_handlers = {
            number: signal.signal(number, lambda *_: None) for number in (*_RELAYED, signal.SIGCHLD)
        }

    def wait(self, seconds: float) -> list[int]:
        """The signals to pass on, after at most ``seconds``. A child's end cuts the wait short."""
        poll = select.poll()
        poll.register(self._read_end, select.POLLIN)
        if not poll.poll(1000 * seconds):
            return []
        numbers = os.read(self._read_end, _SIGNALS_PER_READ)
        return [number for number in numbers if number != signal.SIGCHLD]

    def fork(self) -> int:
        """Like ``os.fork``. The child has the program's own handlers, and dies with this process.

        It leads a session of its own. A launcher signals a rank's whole process group, and the
        child would otherwise get each signal twice.
        """
        parent = os.getpid()
        # A signal that came before the child had its handlers back would be lost.
        earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._earlier_handlers)
        pid = os.fork()
        if pid == 0:
            os.setsid()
            die_with(parent)
            self._remove()
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        return pid

    def _remove(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(self._earlier_descriptor)
        os.close(self._read_end)
        os.close(self._write_end)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, however that comes about."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def send_to_session(leader: int, number: int) -> None:
    """Signal a child of ``Relay.fork``, and what it has started, as a launcher would."""
    try:
        os.killpg(leader, number)
    except ProcessLookupError:
        # It has yet to make its session, or all of that is gone.
        with contextlib.suppress(ProcessLookupError):
            os.kill(leader, number)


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
