"""A supervisor's workers as processes: how they are set apart, and what they leave behind.

A worker that does the rank's work is in the supervisor's process group. So the launcher and the
terminal reach it, and all that it starts, just as if there were no supervisor. A newcomer has a
group of its own until it has the model, since the program's handlers might save what it holds.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import stat
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from collsafe._respawn.locker import Locker, Stage
from collsafe._runtime import processes

__protected__ = True

_STDIN = 0
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
"""Programs that free a dead process's shared memory, and then end by themselves."""


class Summons(NamedTuple):
    """What a newcomer is told when it is needed."""

    generation: int
    """The number of its predecessor's departure."""
    died_at: float
    """When that was noticed, by ``time.monotonic``."""


class Pipes:
    """What joins a newcomer to its supervisor. They are made before the fork."""

    def __init__(self) -> None:
        self._summons_in, self._summons_out = os.pipe()
        # Nothing is ever written to the lifeline. It only closes when the supervisor ends.
        self._lifeline_in, self._lifeline_out = os.pipe()

    def summon(self, summons: Summons) -> None:
        os.write(self._summons_out, f"{json.dumps(summons)}\n".encode())

    def await_summons(self) -> Summons:
        with open(self._summons_in, "rb") as pipe:
            return Summons(*json.loads(pipe.readline()))

    def tie(self, group: int) -> None:
        """Have the kernel kill the process group when the supervisor ends, even by SIGKILL."""
        import fcntl  # Only POSIX systems have it.

        fcntl.fcntl(self._lifeline_in, fcntl.F_SETOWN, -group)
        fcntl.fcntl(self._lifeline_in, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self._lifeline_in, fcntl.F_SETFL, os.O_ASYNC)

    def untie(self) -> None:
        import fcntl

        fcntl.fcntl(self._lifeline_in, fcntl.F_SETFL, 0)

    def close_supervisors_ends(self) -> None:
        os.close(self._summons_out)
        os.close(self._lifeline_out)

    def close(self) -> None:
        os.close(self._summons_in)
        os.close(self._lifeline_in)
        self.close_supervisors_ends()


@dataclass
class Worker:
    """A worker or a spare, as its supervisor sees it."""

    pid: int
    locker: Locker
    pipes: Pipes | None
    """None for the first worker."""
    is_apart: bool
    """Whether it is yet to be let into the supervisor's process group."""
    was_spare: bool = False

    @property
    def is_setting_up(self) -> bool:
        """Whether it is a newcomer that has not come to its loop."""
        return self.pipes is not None and self.locker.stage.get() is None

    @property
    def is_rank(self) -> bool:
        return self.pipes is None or self.locker.stage.get() is Stage.JOINED

    def status(self) -> int | None:
        """The exit code or negated signal if it has ended. It stays a zombie, and keeps its id."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def shares_group(self) -> bool:
        return os.getpgid(self.pid) == os.getpgrp()

    def let_in(self) -> None:
        self.is_apart = False
        with contextlib.suppress(OSError):  # The program may have made a session of its own.
            os.setpgid(self.pid, os.getpgrp())

    def send(self, number: int) -> None:
        os.kill(self.pid, number)

    def remove(self, with_its_group: bool = True) -> None:
        self.send(signal.SIGKILL)
        if with_its_group:
            _kill(_members_of_group(self.pid))
        if self.pipes is not None:
            self.pipes.untie()
            self.pipes.close()
        self.locker.close_workers_slots()
        os.waitpid(self.pid, 0)


class Input:
    """The rank's standard input. A spare must not take what is meant for the worker."""

    def __init__(self) -> None:
        self._offset: int | None = None
        """Where the first worker has begun to read, if the input is a file."""
        self._ranks_own: int | None = None
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(_STDIN).st_mode):
                self._offset = os.lseek(_STDIN, 0, os.SEEK_CUR)

    def set_aside(self) -> None:
        """In a newcomer: read a file anew, and in place of any other input, nothing."""
        with contextlib.suppress(OSError):  # The rank may have no input.
            if self._offset is None:
                self._ranks_own = os.dup(_STDIN)
                substitute = os.open(os.devnull, os.O_RDONLY)
            else:
                substitute = os.open(f"/proc/self/fd/{_STDIN}", os.O_RDONLY)
                os.lseek(substitute, self._offset, os.SEEK_SET)
            os.dup2(substitute, _STDIN)
            os.close(substitute)

    def take_back(self) -> None:
        if self._ranks_own is not None:
            os.dup2(self._ranks_own, _STDIN)
            os.close(self._ranks_own)


# What workers have started


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _members_of_group(group: int) -> list[int]:
    return [pid for pid in _all_pids() if _group_of(pid) == group]


def own_children() -> set[int]:
    return {pid for pid in _all_pids() if processes.parent(pid) == os.getpid()}


def kill_orphans(known_children: Collection[int]) -> None:
    """Kill what a dead worker has left in this process group. The rest has left it to live on."""
    children = defaultdict(list)
    for pid in _members_of_group(os.getpgrp()):
        children[processes.parent(pid)].append(pid)
    orphans = [pid for pid in children[os.getpid()] if pid not in known_children]
    for pid in orphans:  # The list grows meanwhile.
        orphans.extend(children.pop(pid, ()))
    _kill(orphans)


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if not any(cleaner in command for cleaner in _CLEANERS):
                os.kill(pid, signal.SIGKILL)


def collect_orphans(workers: Collection[int]) -> None:
    """Free the ids of the children that have ended, unless they are among ``workers``."""
    while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_pid in workers:
            return
        os.waitpid(ended.si_pid, 0)
