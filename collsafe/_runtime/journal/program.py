"""What the journal says of the program: which one it is, and whether it has run to its end."""

from __future__ import annotations

import dis
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from collsafe._runtime.cpython import frames

__protected__ = True

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".gin")
_MAX_CONFIGS = 2


def name() -> str:
    """The script and its configuration files, such as ``train.py small.yaml``.

    Other arguments are left out, since they may hold secrets.
    """
    script, *arguments = getattr(sys, "argv", None) or [""]
    folder, file_name = os.path.split(str(script))
    if file_name == "__main__.py":
        file_name = os.path.basename(folder)
    configs = [
        os.path.basename(word.rpartition("=")[2])
        for word in map(str, arguments)
        if word.endswith(_CONFIG_SUFFIXES)
    ]
    return " ".join([file_name, *configs[:_MAX_CONFIGS]])


class MainFrame:
    """The frame that runs the user's program, kept so that an exit hook can see how it has ended.

    Python keeps no trace of a ``SystemExit`` for the hooks. But a frame that has ended still knows
    its last instruction, and that is a return only if no exception has left it.
    """

    def __init__(self) -> None:
        self._frame = next(filter(_runs_program, _main_stack()), None)

    def is_running(self) -> bool:
        """Whether the program is known not to have ended yet."""
        return self._frame in _main_stack()

    def was_left_early(self) -> bool:
        """Whether an exception has ended the program, which is no longer running."""
        frame = self._frame
        if frame is None:
            return False
        last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return not last_instruction.startswith("RETURN_")


def _main_stack() -> list[FrameType]:
    return list(frames.walk(frames.of_thread(threading.main_thread().ident or 0)))


def _runs_program(frame: FrameType) -> bool:
    """Whether this is the top level of the script, or of a child of ``multiprocessing``."""
    if frames.module_of(frame) == "__main__" and frame.f_code.co_name == "<module>":
        return True
    return frame.f_back is not None and _starts_child(frame.f_back)


def _starts_child(frame: FrameType) -> bool:
    is_of_process = frames.module_of(frame) == "multiprocessing.process"
    return is_of_process and frame.f_code.co_name == "_bootstrap"


def before_child_prints_its_error(callback: Callable[[], None]) -> None:
    """Call it in a child of ``multiprocessing``. ``callback`` runs while that error is handled.

    Such a child never calls ``sys.excepthook``. In newer versions of Python, its exit hooks also
    run only after the error has been forgotten.
    """
    print_exc = traceback.print_exc

    @functools.wraps(print_exc)
    def call_and_print(*args: Any, **kwargs: Any) -> None:
        if _starts_child(sys._getframe(1)):
            callback()
        print_exc(*args, **kwargs)

    traceback.print_exc = call_and_print
