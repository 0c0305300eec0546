"""Become the command that the user has named.

The command takes this process's place, with its id. So nothing stands between it and its caller,
and its signals, streams and exit status need no passing on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from collsafe._program import unwatched
from collsafe._runtime import processes

_STDERR = 2
_POLL_SECONDS = 0.05
_SHELL = "/bin/sh"


def find(name: str) -> str | None:
    """The path of a command: on ``PATH``, in the current folder, or beside this Python."""
    for folders in (None, os.curdir, os.path.dirname(sys.executable)):
        path = shutil.which(name, path=folders)
        if path is not None:
            return path
    return None


def become(path: str, words: Sequence[str]) -> NoReturn:
    """Raises ``OSError`` if the file cannot be run."""
    # Python ignores these two, and a command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # A program may look for its own files by its first word, as Python does.
    first_word = words[0] if shutil.which(words[0]) else path
    try:
        os.execv(path, [first_word, *words[1:]])
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execv(_SHELL, [_SHELL, path, *words[1:]])  # A shell does this for a file with no "#!".


def leave_observer(doubt: int) -> None:
    """Leave a process behind that warns if the command ends before any rank has been watched.

    A command in Python does that by itself, but a shell or ``mpiexec`` cannot. The observer goes as
    soon as a rank is watched. It is a grandchild, so that the command finds no child to wait for.
    It takes over ``doubt``, the descriptor from ``unwatched.raise_doubt``.
    """
    pid = os.getpid()
    started = processes.start_time(pid)
    os.set_inheritable(doubt, False)
    if not started:
        return  # There is no way to tell the command's end.
    try:
        child = os.fork()
    except OSError:
        return  # The command matters more than the warning.
    if child != 0:
        with contextlib.suppress(ChildProcessError):  # The caller may be ignoring SIGCHLD.
            os.waitpid(child, 0)
        return
    try:
        if os.fork() == 0:
            _observe(pid, started, doubt)
    finally:
        os._exit(0)


def _observe(pid: int, started: str, doubt: int) -> None:
    # Another process may be waiting for one of these files to be closed.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (_STDERR, doubt):
            os.closerange(descriptor, descriptor + 1)

    while not processes.is_gone(pid, started):
        is_dropped, _, _ = select.select([doubt], [], [], _POLL_SECONDS)
        if is_dropped:
            return
    unwatched.warn_if_in_doubt()
