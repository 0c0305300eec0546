"""Marks by which one of collsafe's modules says what its frames on a stack mean.

collsafe often reads the stack of another thread, to learn what that thread is doing. It could tell
its own frames apart by their module's name or folder, but then moving a file would change
behaviour. So a module sets a mark below its imports, and the mark moves with the file::

    __protected__ = True

When you split a file, give each part the marks of the whole.
"""

from __future__ import annotations

import enum
import sys
from types import FrameType

__protected__ = True


class Mark(enum.Enum):
    """The value is the name of the variable that a module sets to True."""

    PROTECTED = "__protected__"
    """No interrupt may land in this module's code, or in what it calls.

    The exception would leave collsafe's bookkeeping half done. A module without the mark is as
    protected as its caller. A module that wraps the user's training loop must not have the mark,
    since the loop could then never be interrupted.
    """

    MAY_WAIT_FOR_DEVICE = "__may_wait_for_device__"
    """A thread that stays in one of this module's calls into C may be waiting for its device."""

    ISSUES_COLLECTIVES = "__issues_collectives__"
    """A thread with one of this module's frames on its stack is inside a collective."""

    DETOURS = "__detours__"
    """This module lies between the dispatcher and the tap, so its caller has issued the call."""

    REPEATS_COLLECTIVES = "__repeats_collectives__"
    """This module issues earlier collectives again, so its callers tell nothing about them."""

    WRAPS_MPI = "__wraps_mpi__"
    """This module passes the user's calls on to MPI, so its caller tells which call it is."""

    PLAYS_USER = "__plays_user__"
    """This module plays the part of a user's script, so reports point at its lines."""


def has_mark(frame: FrameType, mark: Mark) -> bool:
    """Whether the frame runs code of one of collsafe's modules that has the mark."""
    namespace = frame.f_globals
    return namespace.get(mark.value) is True and _is_own(namespace.get("__name__"))


def files_with(mark: Mark) -> set[str]:
    """The files of the marked modules that this process has imported."""
    files = set()
    for name, module in list(sys.modules.items()):
        if _is_own(name) and getattr(module, mark.value, False) is True:
            files.add(str(module.__file__))
    return files


def _is_own(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.startswith("collsafe.")
