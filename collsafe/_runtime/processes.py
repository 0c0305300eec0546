"""What Linux tells of a process or a thread on this machine.

Reading ``/proc`` needs no help from the process in question, so it works even when that process is
dead or stuck. Process ids are reused, so a process is known by its id together with its start time.
"""

from __future__ import annotations

import functools
import os
import socket
import struct
import sys
import time
from collections.abc import Iterable
from pathlib import Path

__protected__ = True

_CREDENTIALS = struct.Struct("iII")
"""A peer's process id, user id and group id."""
# Positions in the list that ``_stat_fields`` returns. Each is 3 less than its number in proc(5).
_STATE = 0
_PARENT = 1
_USER_TIME = 11
_SYSTEM_TIME = 12
_CHILDRENS_SYSTEM_TIME = 14
_START_TIME = 19
_EXIT_STATUS = 49

_ENDED_STATES = (b"Z", b"X")
"""The states of a zombie and of a dead process."""
_STOPPED_STATES = (b"T", b"t")
_UNKNOWN = ""


@functools.cache
def machine() -> str:
    """A name that is equal for processes which see the same process ids. Empty if it is unknown."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return _UNKNOWN
    return f"{boot_id}-{pid_namespace}"


def is_same_kernel(other_machine: str) -> bool:
    """Whether a process with that ``machine()`` runs on this host, if only in another container."""
    boot_id = machine().rpartition("-")[0]
    return bool(boot_id) and boot_id == other_machine.rpartition("-")[0]


def start_time(pid: int) -> str | None:
    """When a process started. None if it has ended, and empty if it cannot be seen."""
    fields = _stat_fields(str(pid))
    if fields is None:
        return None
    if fields and fields[_STATE] in _ENDED_STATES:
        return None
    if len(fields) <= _START_TIME:
        return _UNKNOWN
    return fields[_START_TIME].decode()


def parent(pid: int) -> int:
    """The id of a process's parent, or 0 if that cannot be seen."""
    fields = _stat_fields(str(pid))
    return int(fields[_PARENT]) if fields else 0


def is_gone(pid: int, started: str) -> bool:
    """Whether the process that had this id and start time has certainly ended."""
    return start_time(pid) not in (_UNKNOWN, started)


def is_stopped(pid: int) -> bool:
    """Whether Ctrl-Z, a scheduler or gdb has stopped the process."""
    fields = _stat_fields(str(pid))
    return bool(fields and fields[_STATE] in _STOPPED_STATES)


def status(pid: int, started: str) -> int:
    """How a process that is gone has ended: its exit code, or the negated number of the signal.

    The status can be read only until the parent has collected the process. From then on the result
    is 0.
    """
    fields = _stat_fields(str(pid))
    if fields is None or len(fields) <= _EXIT_STATUS:
        return 0
    if fields[_START_TIME].decode() != started:
        return 0  # Another process has the id by now.
    return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))


def effort(thread: int) -> object:
    """A value that changes as a thread of this process computes, reads or writes.

    ``thread`` is its native id. Returns None where none of that can be seen.
    """
    fields = _stat_fields(f"self/task/{thread}") or []
    processor_times = fields[_USER_TIME : _SYSTEM_TIME + 1]
    try:
        io_counters = Path(f"/proc/self/task/{thread}/io").read_bytes()
    except OSError:
        return processor_times or None
    return processor_times, io_counters


def effort_of_new_helpers(threads: Iterable[int], seconds: float) -> int:
    """The processor time of those ``threads``, and of their descendants, that are at most that old.

    ``threads`` are native ids in this process. The result is in ticks of the system's clock.
    """
    if sys.platform != "linux":
        return 0
    earliest = (time.clock_gettime(time.CLOCK_BOOTTIME) - seconds) * os.sysconf("SC_CLK_TCK")
    ticks = 0
    paths = [f"self/task/{thread}" for thread in threads]
    while paths:
        path = paths.pop()
        is_thread = path.startswith("self/")
        fields = _stat_fields(path)
        is_new = bool(fields and int(fields[_START_TIME]) >= int(earliest))
        if fields and is_new:
            # A thread shows the time of the whole process's past children.
            last = _SYSTEM_TIME if is_thread else _CHILDRENS_SYSTEM_TIME
            ticks += sum(map(int, fields[_USER_TIME : last + 1]))
        if is_thread:
            paths += _children(path)
        elif is_new:
            paths += _children(f"{path}/task/{path}")
    return ticks


def _children(thread_path: str) -> list[str]:
    """The ids of the processes that a thread has started."""
    try:
        return Path(f"/proc/{thread_path}/children").read_text().split()
    except OSError:
        return []


def _stat_fields(path: str) -> list[bytes] | None:
    """The fields of ``/proc/<path>/stat``, from the state on.

    Returns None if the process has ended and been collected, and no fields if it cannot be seen.
    """
    try:
        stat = Path(f"/proc/{path}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    except OSError:
        return []
    # The process's name comes before these fields, in parentheses. It may itself have spaces and
    # parentheses.
    return stat.rpartition(b")")[2].split()


def is_same_user(connection: socket.socket) -> bool:
    """Whether the other end is this user's. An abstract socket has no permissions of its own."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user_id, _ = _CREDENTIALS.unpack(credentials)
    return bool(user_id == os.geteuid())
