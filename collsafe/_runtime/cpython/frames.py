"""Where a thread is: its stack, the line of the user's code, and the exception that it handles.

Reports should point at the user's own lines. Code counts as the user's unless it belongs to the
standard library, to collsafe, or to one of the training libraries that collsafe knows.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from collsafe._protocol.causes import message_of
from collsafe._protocol.messages import Handling
from collsafe._protocol.text import clip, first_line
from collsafe._runtime.cpython.module_marks import Mark, files_with, has_mark
from collsafe._runtime.cpython.unwind import Unwind

__protected__ = True

_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    "accelerate",
    "collsafe",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "mpi4py",
    "pytorch_lightning",
    "torch",
    "torchmetrics",
    "transformers",
    "trl",
    "typing_extensions",
}
_DEBUGGER_PACKAGES = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
_STANDARD_LIBRARY_PATHS = (os.path.dirname(os.__file__), "<frozen ")
_COLLSAFE_PATH = sys.modules["collsafe"].__path__[0] + os.sep
_MAX_STACK_CHARACTERS = 6000

_is_users_by_filename: dict[str, bool] = {}
"""What ``is_users`` has found so far, and what ``disown`` has ruled."""


# Threads and their frames


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def of_thread(ident: int) -> FrameType | None:
    """A thread's innermost frame. None if it has ended, or has no Python code on its stack."""
    return sys._current_frames().get(ident)


def of_native_threads() -> dict[int, FrameType]:
    """The innermost frame of each native thread that is running Python code just now, by ident."""
    started_by_python = {thread.ident for thread in threading.enumerate() if not is_native(thread)}
    return {
        ident: frame
        for ident, frame in sys._current_frames().items()
        if ident not in started_by_python
    }


def is_native(thread: threading.Thread) -> bool:
    """Whether the thread was started outside Python, as autograd's are."""
    return type(thread).__name__ == "_DummyThread"


def module_of(frame: FrameType) -> str:
    """The name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__", ""))


def variables(frame: FrameType) -> dict[str, object]:
    """A copy of the frame's local variables."""
    frame_locals = frame.f_locals
    values = dict(frame_locals)
    # Before Python 3.13, a function's ``f_locals`` is a snapshot that the frame keeps. That would
    # keep the values alive for as long as the frame.
    is_snapshot = type(frame_locals) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot:
        frame_locals.clear()
    return values


def set_variable(frame: FrameType, name: str, value: object) -> None:
    """Assign to one of the frame's local variables. The frame must be of this thread."""
    frame_locals = frame.f_locals
    frame_locals[name] = value
    if type(frame_locals) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        frame_locals.clear()


# Which code is the user's


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs the user's code."""
    filename = frame.f_code.co_filename
    answer = _is_users_by_filename.get(filename)
    if answer is None:
        answer = has_mark(frame, Mark.PLAYS_USER) or not _is_librarys(frame)
        _is_users_by_filename[filename] = answer
    return answer


def _is_librarys(frame: FrameType) -> bool:
    package = module_of(frame).partition(".")[0]
    if package in sys.stdlib_module_names:
        # A user's own module may be called "trace" or "profile", so the path must agree.
        return frame.f_code.co_filename.startswith(_STANDARD_LIBRARY_PATHS)
    return package in _LIBRARY_PACKAGES


def disown(frame: FrameType | None) -> None:
    """Rule that the files on this stack are not the user's.

    The code that launches the user's script calls this. One of that code's modules is named
    ``__main__``, and would otherwise count as the user's.
    """
    for caller in walk(frame):
        _is_users_by_filename[caller.f_code.co_filename] = False


def is_users_file(filename: str) -> bool:
    """Whether a file is the user's, for another process's stack, where only paths are known."""
    if filename in files_with(Mark.PLAYS_USER):
        return True
    installed = re.search(r"(?:site|dist)-packages/(?P<package>\w+)", filename)
    if installed is None:
        return not filename.startswith((_COLLSAFE_PATH, *_STANDARD_LIBRARY_PATHS))
    package = installed["package"]
    is_test_runner = package.startswith(("pytest", "_pytest", "pluggy"))
    return package not in _LIBRARY_PACKAGES and not is_test_runner


# Sites and stacks, in words


def site(frame: FrameType | None) -> str:
    """The innermost line of the user's code on a stack, as ``train.py:12``. Empty if none is."""
    # This runs for every block and every collective. For speed it does not use ``walk``, and it
    # makes no call for the many frames that are already known to be a library's.
    while frame is not None:
        filename = frame.f_code.co_filename
        if _is_users_by_filename.get(filename, True) and is_users(frame):
            return _format_site(filename, frame.f_lineno)
        frame = frame.f_back
    return ""


def site_of_error(error: BaseException) -> str:
    """The innermost line of the user's code in the error's traceback. Empty if there is none."""
    users_lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame)
    ]
    if not users_lines:
        return ""
    filename, line = users_lines[-1]
    return _format_site(filename, line)


@functools.lru_cache(maxsize=1024)
def _format_site(filename: str, line: int | None) -> str:
    return f"{os.path.basename(filename)}:{line}"


def stack(frame: FrameType | None, outermost: FrameType | None = None) -> str:
    """A stack as a traceback prints it, from the user's outermost frame, and without collsafe's.

    The callers of ``outermost``, if that is given, are left out.
    """
    outermost_first = list(walk(frame))[::-1]
    if outermost in outermost_first:
        del outermost_first[: outermost_first.index(outermost)]
    start = 0
    for index, caller in enumerate(outermost_first):
        if is_users(caller):
            start = index
            break
    summary = traceback.StackSummary.extract(
        (caller, caller.f_lineno or 0)
        for caller in outermost_first[start:]
        if is_users(caller) or not caller.f_code.co_filename.startswith(_COLLSAFE_PATH)
    )
    return clip("".join(summary.format()), _MAX_STACK_CHARACTERS)


# The exception that a thread is handling


def handled_by(ident: int) -> BaseException | None:
    """The exception for which a thread is in an ``except`` or ``finally`` clause."""
    handled: object = sys._current_exceptions().get(ident)
    if isinstance(handled, tuple):  # Before Python 3.12 it is the class, the value and a traceback.
        handled = handled[1]
    return handled if isinstance(handled, BaseException) else None


def in_flight(ident: int) -> BaseException | None:
    """Like ``handled_by``. In the main thread's exit hooks, the error that ended the program."""
    main = threading.main_thread()
    is_in_exit_hooks = ident == main.ident and not main.is_alive()
    handled = handled_by(ident)
    # At a prompt, the last error is not what has ended the program.
    if handled is None and is_in_exit_hooks and not hasattr(sys, "ps1"):
        return getattr(sys, "last_value", None)
    return handled


def handling(error: BaseException | None) -> Handling | None:
    """What peers are told of an exception that a thread is handling. None if it is no concern."""
    if error is None:
        return None
    if isinstance(error, Unwind | StopIteration | GeneratorExit):
        return None  # Such an exception is control flow, and no failure.
    if not site_of_error(error):
        return None  # A library has raised it and caught it by itself.

    summary = type(error).__name__
    message = first_line(message_of(error))
    if message:
        summary += f": {message}"
    try:
        text = clip("".join(traceback.format_exception(error)), _MAX_STACK_CHARACTERS)
    except Exception:
        text = ""
    return Handling(type(error).__name__, summary, text)


# Debuggers


def in_debugger(frame: FrameType | None) -> bool:
    """Whether the thread with this stack sits at a debugger's prompt, or is traced by one."""
    for caller in walk(frame):
        # A debugger's trace function is a method, often of a subclass of one that is known here.
        tracer_class = type(getattr(caller.f_trace, "__self__", None))
        modules = [module_of(caller), *(base.__module__ for base in tracer_class.__mro__)]
        if any(module.partition(".")[0] in _DEBUGGER_PACKAGES for module in modules):
            return True

    if "pydevd" not in sys.modules:
        return False
    get_debugger = getattr(sys.modules["pydevd"], "get_global_debugger", None)
    if get_debugger is None:
        return True  # This pydevd cannot be asked, so it is taken to be attached.
    return get_debugger() is not None
