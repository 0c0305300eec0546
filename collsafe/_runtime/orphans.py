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


class Launcher(NamedTuple):
    """A launcher's process on this machine."""

    name: str
    pid: int
    start_time: str

    @property
    def is_gone(self) -> bool:
        return processes.is_gone(self.pid, self.start_time)


@functools.cache
def launcher() -> Launcher | None:
    """This process's launcher. Ask early, since an orphan can no longer tell who that was."""
    for variable, name in _LAUNCHERS_BY_VARIABLE.items():
        if variable in os.environ:
            pid = _first_ancestor_without(variable)
            start_time = None if pid is None else processes.start_time(pid)
            return Launcher(name, pid, start_time) if pid and start_time else None
    return None


def _first_ancestor_without(variable: str) -> int | None:
    """The process that has set the variable. Wrapper scripts may lie between it and this one."""
    pid = os.getppid()
    try:
        for _ in range(_MAX_ANCESTORS):
            if not was_started_with(pid, f"{variable}="):
                return pid
            pid = processes.parent(pid)
    except OSError:
        pass  # The ancestor is another user's or has ended, or this is not Linux.
    return None


def was_started_with(pid: int, setting: str) -> bool:
    """Whether a setting of the process's first environment begins so. It may raise ``OSError``."""
    environment = Path(f"/proc/{pid}/environ").read_bytes()
    return b"\0" + os.fsencode(setting) in b"\0" + environment
