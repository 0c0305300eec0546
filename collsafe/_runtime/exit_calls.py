"""Tell listeners of the main thread's calls of ``sys.exit``, whose status no exit hook can see.

A call is missed if the program has looked the function up before ``listen`` was first called, as
``sys.exit(main())`` does. So is ``raise SystemExit``.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from collsafe._runtime import patches

__protected__ = True

_listeners: list[Callable[[object], None]] = []


def listen(listener: Callable[[object], None]) -> None:
    """Have ``listener`` called with the argument of each ``sys.exit``. It must not raise."""
    if listener not in _listeners:
        _listeners.append(listener)
    patches.replace(patches.Patch.EXIT, sys, "exit", _wrap_exit)


def _wrap_exit(original: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
    @functools.wraps(original)
    def exit(status: Any = None, /) -> NoReturn:
        # In any other thread the call ends only that thread.
        if threading.current_thread() is threading.main_thread():
            for listener in _listeners:
                listener(status)
        original(status)

    return exit
