"""How ``collsafe status`` asks the ranks for new notes.

An *ask* is a random word, which the command adds to a file that all ranks read. The file keeps the
last few, so that several commands can ask at once. A note repeats the asks that it answers, and so
no clocks need to be compared.
"""

from __future__ import annotations

import os
import re
import struct
import time
from collections.abc import Callable

from collsafe._protocol import timing

__protected__ = True

FILE_BYTES = 256
"""The file always has this length, so that it can be rewritten in place."""

_ASKS_KEPT = 12
_FOR_STACKS = "S"
_FOR_PLACES = "P"
_ASK = re.compile(r"[SP][0-9a-f]{12}")
_TIME = struct.Struct("d")

Asks = tuple[str, ...]


def new(*, with_stacks: bool) -> str:
    kind = _FOR_STACKS if with_stacks else _FOR_PLACES
    return kind + os.urandom(6).hex()


def wants_stacks(ask: str) -> bool:
    return ask.startswith(_FOR_STACKS)


def encode(asks: Asks) -> bytes:
    return " ".join(asks[-_ASKS_KEPT:]).ljust(FILE_BYTES).encode()


def decode(data: bytes) -> Asks:
    return tuple(_ASK.findall(data.decode("ascii", "replace")))


def relayed(relay: int, read_original: Callable[[], Asks]) -> Asks:
    """The asks in a shared folder, by way of a copy in the local file with descriptor ``relay``.

    Whichever rank finds the copy old reads the original. So the file server hears from each host,
    and not from each rank, and yet no rank depends on another one being able to run.
    """
    copy = os.pread(relay, _TIME.size + FILE_BYTES, 0)
    now = time.time()
    if len(copy) == _TIME.size + FILE_BYTES:
        (copied_at,) = _TIME.unpack_from(copy)
        if 0 <= now - copied_at < timing.TICK:
            return decode(copy[_TIME.size :])
    asks = read_original()
    os.pwrite(relay, _TIME.pack(now) + encode(asks), 0)
    return asks
