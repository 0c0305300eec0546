"""Notice that the launcher of this rank has ended.

Ranks outlive a launcher that is killed. They keep their devices, nobody sees their exit status, and
a job that is started in their place meets them there. Only a launcher that is known to stay for as
long as its ranks counts, since a shell script may well start ranks and leave.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import NamedTuple

from collsafe._runtime import processes

__protected__ = True

_LAUNCHERS_BY_VARIABLE = {"TORCHELASTIC_RUN_ID": "torchrun", "CROSS_RANK": "deepspeed"}
"""Launchers that stay, by a variable that each gives to its ranks."""
_MAX_ANCESTORS = 16

launched_by: int | None = None
"""In a supervisor's worker: the supervisor's parent."""


class Launcher(NamedTuple):
    """A launcher's process on this machine."""

    name: str
    pid: int
    start_time: str

    @property
    def is_gone(self) -> bool:
        return processes.is_gone(self.pid, self.start_time)


def parent() -> int:
    """The id of the process that has started this one. A supervisor in between does not count."""
    return launched_by or os.getppid()


def _forget_in_child() -> None:
    global launched_by
    launched_by = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


@functools.cache
def launcher() -> Launcher | None:
    """This process's launcher. Ask early, since an orphan can no longer tell who that was."""
    for variable, name in _LAUNCHERS_BY_VARIABLE.items():
        if variable in os.environ:
            pid = _ancestor_that_has_set(variable)
            start_time = None if pid is None else processes.start_time(pid)
            return Launcher(name, pid, start_time) if pid and start_time else None
    return None


def _ancestor_that_has_set(variable: str) -> int | None:
    """The launcher that has set the variable. Wrapper scripts may lie between it and this process.

    The variable alone proves nothing, since a shell or the program itself may set it. Both
    launchers import torch, and that tells them from a shell.
    """
    pid = os.getpid()
    try:
        for _ in range(_MAX_ANCESTORS):
            if not was_started_with(pid, f"{variable}="):
                return None
            pid = processes.parent(pid)
            if has_loaded_torch(pid):
                # One that has the variable is a rank, or the launcher of a job that a rank has
                # started. Such a job may be meant to outlive the first one's launcher.
                return None if was_started_with(pid, f"{variable}=") else pid
    except OSError:
        pass  # The ancestor is another user's or has ended, or this is not Linux.
    return None


def has_loaded_torch(pid: int) -> bool:
    """Whether the process has imported torch. It may raise ``OSError``."""
    return b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes()


def was_started_with(pid: int, setting: str) -> bool:
    """Whether a setting of the process's first environment begins so. It may raise ``OSError``."""
    environment = Path(f"/proc/{pid}/environ").read_bytes()
    return b"\0" + os.fsencode(setting) in b"\0" + environment
