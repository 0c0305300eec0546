"""Evidence that a process on this machine is gone, which needs no help from that process."""

from __future__ import annotations

import functools
import os
from pathlib import Path


@functools.cache
def machine() -> str:
    """Equal for processes that see the same process ids. Empty where that cannot be told."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None if it has ended, and empty if it cannot be seen."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    except (OSError, ValueError):
        return ""
    return None if state in (b"Z", b"X") else fields[18].decode()


def is_gone(pid: int, started: str) -> bool:
    return start_time(pid) not in ("", started)
