"""Tell the tracebacks of one place of failure from those of another."""

from __future__ import annotations

import hashlib
import re

__protected__ = True

_FRAME = re.compile(r'File "[^"\n]*", line \d+, in \S+')


def place_of(traceback: str) -> str:
    """A short name that is equal for tracebacks with the same frames. Empty if there are none."""
    all_frames = "\n".join(_FRAME.findall(traceback))
    if not all_frames:
        return ""
    return hashlib.blake2b(all_frames.encode(errors="replace"), digest_size=4).hexdigest()
