"""See how a program ends, well or badly, and have the peers told, so that none waits for this rank.

Who sees the end depends on who runs the program:

- ``collsafe run`` runs a script or a module itself, inside ``run_main``.
- ``multiprocessing`` runs a child's function, and ``end_child`` is called after that.
- In any other process the interpreter runs it, and ``hook_interpreter`` learns of the end.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from collsafe._program.watch import Watch
from collsafe._runtime import ending, journal, patches
from collsafe._runtime.cpython import frames

_Show = Callable[[type[BaseException], BaseException, TracebackType | None], object]
"""Prints an error, as ``sys.excepthook`` does."""


class Endings:
    """Tells the watch of the program's end, once in each process."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._woken_pid = os.getpid()
        self._ended_pid: int | None = None
        watch.on_becoming_worker = self._move_to_this_process

    def _move_to_this_process(self) -> None:
        """The program goes on in this child, and its parent has become a supervisor."""
        if self._ended_pid == self._woken_pid:
            self._ended_pid = os.getpid()
        self._woken_pid = os.getpid()

    def _is_news(self) -> bool:
        """Whether the end is yet to be told. A forked child must not speak for its parent."""
        pid = os.getpid()
        is_first = self._ended_pid != pid
        self._ended_pid = pid
        return is_first and (pid == self._woken_pid or self._watch.is_rank)

    def _report(self, error: Exception, show: _Show) -> None:
        """Tell the peers of the error, and print it or the real cause behind it."""
        shown = self._watch.tell_torch_peers(error)
        sys.last_value = shown  # Exit hooks read it.
        ending.exiting_on(shown)
        show(type(shown), shown, shown.__traceback__)
        self._watch.tell_mpi_peers(shown)

    # A script or a module

    def run_main(self, main: Callable[[], None]) -> int:
        """Returns 0, or 1 if ``main`` raised. Its own ``SystemExit`` passes through."""
        self._ended_pid = os.getpid()  # The hooks are to leave the end to this method.
        try:
            self._run_to_the_end(main)
        except Exception as error:
            error.__traceback__ = _skip_collsafes_frames(error.__traceback__)
            self._report(error, sys.excepthook)
            return 1
        except SystemExit as stop:
            journal.note_exit(stop.code)
            if stop.code:
                self._watch.tell_mpi_peers(stop)
            raise
        return 0

    def _run_to_the_end(self, main: Callable[[], None]) -> None:
        """If ``main`` ends well, which includes ``sys.exit(0)``, compare with the peers."""
        try:
            main()
        except SystemExit as stop:
            if not stop.code:
                self._watch.finish()
            raise
        self._watch.finish()

    # A child of multiprocessing

    def end_child(self, error: BaseException | None) -> None:
        """The child's function has ended. This may raise an error that says more than ``error``."""
        if not self._is_news():
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._watch.finish()
            return

        # ``torch.multiprocessing.spawn`` catches the error, files it for the parent, and exits.
        cause = error.__context__ if isinstance(error, SystemExit) else error
        if not isinstance(cause, Exception):
            return
        shown = self._watch.tell_torch_peers(cause)
        ending.exiting_on(shown)
        self._watch.tell_mpi_peers(shown)
        if shown is not cause:
            raise shown from None

    # Any other program

    def hook_interpreter(self) -> None:
        def wrap(earlier_hook: _Show) -> _Show:
            def hook(
                error_class: type[BaseException], error: BaseException, tb: TracebackType | None
            ) -> None:
                if isinstance(error, Exception) and _has_ended_program(error) and self._is_news():
                    self._report(error, earlier_hook)
                else:
                    earlier_hook(error_class, error, tb)

            return hook

        patches.replace(patches.Patch.ENDINGS, sys, "excepthook", wrap)
        journal.watch_exit_calls()  # Now, since ``sys.exit(main())`` looks the function up first.
        # Unlike those of ``atexit``, this hook runs before the wait for the program's threads, and
        # before the job is closed. It cannot be added once the interpreter is shutting down.
        private_threading: Any = threading
        with contextlib.suppress(RuntimeError):
            private_threading._register_atexit(self._after_main)

    def _after_main(self) -> None:
        if not self._is_news():
            return
        error = getattr(sys, "last_value", None)
        if error is None or not _has_ended_program(error):
            self._finish_or_fail()
        elif isinstance(error, Exception):
            # The program has a hook of its own for errors, and that has printed this one.
            def show_if_new(kind: type[BaseException], shown: BaseException, tb: Any) -> None:
                if shown is not error:
                    sys.__excepthook__(kind, shown, tb)

            self._report(error, show_if_new)

    def _finish_or_fail(self) -> None:
        try:
            self._watch.finish()
        except Exception as error:
            error.__traceback__ = None
            self._report(error, sys.excepthook)
            # atexit lets go of its hooks' arguments only once all hooks have run.
            atexit.register(id, _FailsWhenFreed())


class _FailsWhenFreed:
    """Ends the process with status 1. An exit hook has no other way to change the status."""

    def __del__(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)


def _has_ended_program(error: BaseException) -> bool:
    """Whether nothing has caught it.

    A program may also call ``sys.excepthook`` just to print. And pytest, tkinter and C code that
    prints an error all leave one that they have caught in ``sys.last_value``.
    """
    returns_to_prompt = hasattr(sys, "ps1") or sys.flags.inspect
    if returns_to_prompt or getattr(sys, "last_value", None) is not error:
        return False
    if error.__traceback__ is None:
        return True
    outermost = error.__traceback__.tb_frame
    return _is_top_of_program(outermost) and outermost not in frames.walk(sys._getframe())


def _is_top_of_program(frame: FrameType) -> bool:
    if frame.f_back is None:
        return True
    # A tool may run the program beneath frames of its own, and leave them out of the traceback.
    module_name = frame.f_globals.get("__name__")
    is_script = module_name == "__main__" and frame.f_code.co_name == "<module>"
    return is_script or module_name == "runpy"


def _skip_collsafes_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback from the script's first frame on, as ``python script.py`` would print it."""
    while traceback is not None and frames.module_of(traceback.tb_frame).startswith("collsafe."):
        traceback = traceback.tb_next
    return traceback
