"""What a rank says of itself, and how that is written.

A note is rewritten in place, since a network file system may go on showing other hosts a file that
has been replaced. So a reader can meet half of a write, and a checksum tells.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

from collsafe._protocol import wire
from collsafe._protocol.messages import Answer

__protected__ = True


@dataclass(frozen=True)
class Glance:
    """What one team's monitor saw of the rank at its last look."""

    answer: Answer
    """The wait, and what a ``WaitGraph`` needs. It has no site and no stack."""
    members: tuple[int, ...] = ()
    """The ranks of the team. Empty means all."""
    looks: int = 0
    """The number of recent looks that ``waits`` is out of."""
    waits: int = 0
    """In how many of them the rank was waiting for others."""


@dataclass(frozen=True)
class Stack:
    """Where one thread, or one worker of a loader, is."""

    name: str
    text: str
    """As a traceback prints it. Empty for a worker that gave no answer."""


@dataclass(frozen=True)
class Process:
    """What never changes about a rank's process."""

    host: str
    pid: int
    machine: str = ""
    """As ``processes.machine`` gives it."""
    start_time: str = ""
    """As ``processes.start_time`` gives it."""


@dataclass(frozen=True)
class Note:
    """One rank at one moment. Times are in seconds before that moment, since clocks differ."""

    job: str
    """The job's name in the journal."""
    rank: int
    size: int
    process: Process
    program: str = ""
    journal: str = ""
    """The journal's folder, if the job has one."""
    uptime: float = 0.0

    # How far the rank has come
    step: int | None = None
    pace: float | None = None
    """Seconds for each of the recent steps."""
    idle: float = 0.0
    """Seconds since the last step, collective, or start or end of a block."""

    # Where it is
    site: str = ""
    path: tuple[str, ...] = ()
    """The names of the open blocks, outermost first."""
    glances: tuple[Glance, ...] = ()
    is_working: bool = False
    """Whether a rank that makes no progress is seen to compute, read or write."""
    is_paused: bool = False
    """Whether the rank waits for a person: in a debugger, at a prompt or in a notebook."""
    stacks: tuple[Stack, ...] = ()

    # Replacements
    being_replaced: tuple[int, ...] = ()
    """The ranks whose newcomers have yet to catch up."""
    patience: float = 0.0
    """How long that may take with no progress."""
    replaced: tuple[int, ...] = ()
    """The rank of each process that has been replaced, the earliest first."""

    # The job's settings
    warn_after: float = 0.0
    timeout: float = 0.0

    # The end
    has_exited: bool = False
    error: str = ""
    """The error that the rank ends on, in one line."""
    is_deserted: bool = False
    """Whether that error says only that a peer is gone."""

    # The exchange with those who ask
    asks: tuple[str, ...] = ()
    """The asks that this note answers."""
    holds_lock: bool = False
    is_lock_shared: bool = False
    """Whether the rank's file system shows its lock to other hosts."""


class Torn(Exception):
    """The note was being written, or its write has failed."""


def encode(note: Note) -> bytes:
    record = wire.encode(note)
    return b"%d %d\n" % (len(record), zlib.crc32(record)) + record


def decode(data: bytes) -> Note:
    """The note in a file. What a longer, earlier note has left behind it is ignored.

    Raises:
        Torn: The file holds no whole note.
        MalformedRecord: Another version of collsafe has written it.
    """
    header, _, rest = data.partition(b"\n")
    try:
        length, checksum = map(int, header.split())
    except ValueError:
        raise Torn from None
    record = rest[:length]
    if zlib.crc32(record) != checksum:
        raise Torn
    return wire.decode(record, Note)
