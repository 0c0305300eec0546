"""Put off SIGTERM, which torchrun sends to the survivors within 0.1 s of a rank's death.

What can be done depends on whether the program handles the signal:

- If the program has no handler, the signal would end the process. ``defer`` names callbacks that
  run first. A handler in Python would not do for running them: it cannot run while the main thread
  is in a collective, and the program would see it. So a handler in C writes to a pipe, and a thread
  that reads the pipe runs the callbacks and then sends the signal again. A handler that the program
  installs later replaces this one.
- If the program has a handler, a ``Gate`` stands before that handler, and can keep the signal from
  it for a while.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from collsafe._runtime import patches
from collsafe._runtime.signals import handlers

__protected__ = True


class _Pipe(NamedTuple):
    read_end: int
    write_end: int


class _Deferral:
    """The handler in C, its pipe and its thread. A process has one."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], object]] = []
        self.has_signal_come = False
        self._pipe: _Pipe | None = None
        """The pipe and its thread are made when they are first needed, and then stay."""

    def install(self) -> None:
        """Install the handler, if there are callbacks and the signal would end the process."""
        if not self.callbacks:
            return
        if handlers.is_claimed(signal.SIGTERM):
            return  # The program or an earlier call has installed a handler.
        if self._pipe is None:
            self._pipe = _Pipe(*os.pipe())
            # The thread reads only once. A full pipe must not block whichever thread a later
            # signal reaches.
            os.set_blocking(self._pipe.write_end, False)
            threading.Thread(
                target=self._await_signal,
                args=[self._pipe.read_end],
                name="collsafe-sigterm",
                daemon=True,
            ).start()
        handlers.send_to_pipe(signal.SIGTERM, self._pipe.write_end)
        patches.on_removal(patches.Patch.TERMINATION, None, self.uninstall)

    def uninstall(self) -> None:
        """Take the handler away, unless the program has since put its own in that place."""
        if self._pipe is not None and handlers.current(signal.SIGTERM) is signal.SIG_DFL:
            handlers.stop_sending_to_pipe(signal.SIGTERM)

    def reset_in_child(self) -> None:
        """Start afresh in a forked child, which has neither the parent's thread nor its duties."""
        self.callbacks.clear()
        if self._pipe is not None:
            os.close(self._pipe.read_end)
            os.close(self._pipe.write_end)
        self._pipe = None
        self.has_signal_come = False

    def _await_signal(self, read_end: int) -> None:
        os.read(read_end, 1)
        self.has_signal_come = True
        try:
            for callback in reversed(self.callbacks.copy()):
                callback()
        finally:
            handlers.stop_sending_to_pipe(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)


_deferral = _Deferral()

if hasattr(os, "register_at_fork"):
    # A child must not have the handler even for a moment. Its own SIGTERM would go down the pipe,
    # and end the parent.
    os.register_at_fork(
        before=_deferral.uninstall,
        after_in_parent=_deferral.install,
        after_in_child=_deferral.reset_in_child,
    )


def defer(callback: Callable[[], object], *, is_last: bool = False) -> None:
    """Have ``callback`` run before SIGTERM ends the process.

    It runs in a thread of collsafe's, and must return within a bounded time. Of several callbacks,
    the latest runs first, unless it ``is_last``.
    """
    if callback not in _deferral.callbacks:
        _deferral.callbacks.insert(0 if is_last else len(_deferral.callbacks), callback)
    _deferral.install()


def has_come() -> bool:
    """Whether a SIGTERM is being put off."""
    return _deferral.has_signal_come


def forget(callback: Callable[[], object]) -> None:
    """Undo ``defer``. With the last callback the handler goes too, unless the signal has come."""
    with contextlib.suppress(ValueError):
        _deferral.callbacks.remove(callback)
    if not _deferral.callbacks and not _deferral.has_signal_come:
        _deferral.uninstall()


class Gate:
    """Stands before the program's own handler of SIGTERM, until it is removed.

    A signal that comes while ``is_shut()`` holds is delivered when the gate is removed. Any other
    is passed on at once. If the program has no handler in Python, or this is not the main thread,
    the gate does nothing.
    """

    def __init__(self, is_shut: Callable[[], bool]) -> None:
        self._is_shut = is_shut
        self._holds_signal = False
        self._replacement: handlers.Replacement | None = None
        programs_handler = handlers.current(signal.SIGTERM)
        if callable(programs_handler) and handlers.in_main_thread():
            self._pass_on = programs_handler
            self._replacement = handlers.replace(signal.SIGTERM, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_shut():
            self._holds_signal = True
        else:
            self._pass_on(number, frame)

    def remove(self) -> None:
        """Put the program's handler back, and deliver the signal if one was held."""
        if self._replacement is not None:
            self._replacement.undo()
            self._replacement = None  # Break the reference cycle through the callback.
        if self._holds_signal:
            # The handler may use a group that is broken. Its error must not hide the first one.
            with contextlib.suppress(Exception):
                signal.raise_signal(signal.SIGTERM)
