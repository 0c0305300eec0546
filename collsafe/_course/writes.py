"""Tell whether a step has written files before its update, such as a checkpoint.

A newcomer that takes over at the update runs that part of the step again, and its weights are those
of after the update. torch and safetensors write from compiled code, so only the kernel sees it.
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from collsafe._respawn.locker import Slot

__protected__ = True

_COUNTS = Path("/proc/thread-self/io")
_WRITTEN = re.compile(rb"wchar: (\d+)")
_LEAST_BYTES = 4096
_MOST_BYTES = 256 * 1024
"""More than this counts as a checkpoint, however large the model. Less may be a log."""


class WriteWatch:
    """Counts what the calling thread writes."""

    def __init__(self, model_bytes: int) -> None:
        self._limit = min(max(model_bytes // 2, _LEAST_BYTES), _MOST_BYTES)
        self._at_begin = 0

    def begin(self) -> None:
        self._at_begin = _bytes_written()

    def has_written_files(self) -> bool:
        return _bytes_written() - self._at_begin > self._limit


def _bytes_written() -> int:
    with contextlib.suppress(OSError):  # A kernel may be built without these counts.
        found = _WRITTEN.search(_COUNTS.read_bytes())
        return int(found[1]) - Slot.bytes_written if found else 0
    return 0
