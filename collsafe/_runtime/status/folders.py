"""The files of the status, which only their owner can reach.

A *board* is one user's folder, in ``/tmp`` or in a journal's folder::

    ask             What ``collsafe status`` has asked for. See ``asks.py``.
    JOB/rank-N      A rank's note.
    JOB/alive       Each rank locks one byte of it for as long as its process exists.
    JOB/relay-N     In ``/tmp`` only: a copy of the asks in the journal's folder.

Others may be able to write in a board's parent. So the board is checked once it is open, and from
then on is reached only through that descriptor. A file is opened anew for each read, which is what
makes NFS look for changes.

Any function here may hang, and may raise ``OSError``.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from collsafe._protocol import timing, wire

__protected__ = True

ASK = "ask"
ALIVE = "alive"
RELAY = "relay"
LOCAL_PARENT = "/tmp"
"""Not ``TMPDIR``, which a scheduler sets for the job and not for the shell from which one asks."""

_NOTE_NAME = re.compile(r"rank-([0-9]{1,9})")
_PAST_JOBS_KEPT = 20
_NOT_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class Site(NamedTuple):
    """Where boards lie."""

    parent: str
    prefix: str
    """How the boards of all users begin."""

    @property
    def own_name(self) -> str:
        return f"{self.prefix}{os.geteuid()}"

    def boards(self) -> list[Folder]:
        """Open all of this user's boards. There are several only if the usual name was taken."""
        names = [
            name
            for name in sorted(os.listdir(self.parent))
            if name == self.own_name or name.startswith(f"{self.own_name}-")
        ]
        boards = [self._open_if_private(name) for name in names]
        return [board for board in boards if board is not None]

    def make_board(self) -> Folder:
        """Open this user's board, and make it if there is none."""
        board = self._make_if_missing(self.own_name)
        if board is not None:
            return board
        # Someone else has made a folder of that name, and could take any other foreseeable name.
        boards = self.boards()
        for spare in boards[1:]:
            spare.close()
        board = (
            boards[0] if boards else self._make_if_missing(f"{self.own_name}-{os.urandom(6).hex()}")
        )
        if board is None:
            raise PermissionError(errno.EACCES, "No folder can be private there", self.parent)
        return board

    def _make_if_missing(self, name: str) -> Folder | None:
        path = os.path.join(self.parent, name)
        try:
            os.mkdir(path, stat.S_IRWXU)
        except FileExistsError:
            return self._open_if_private(name)
        board = self._open_if_private(name)
        if board is None:
            os.rmdir(path)  # The file system keeps no owners or permissions.
        return board

    def _open_if_private(self, name: str) -> Folder | None:
        try:
            board = Folder(os.path.join(self.parent, name))
        except OSError:
            return None
        details = os.fstat(board.descriptor)
        if details.st_uid == os.geteuid() and not details.st_mode & _NOT_FOR_OTHERS:
            return board
        board.close()
        return None


def local_site() -> Site:
    return Site(LOCAL_PARENT, "collsafe-status-")


def journal_site(journal: str) -> Site:
    return Site(journal, ".status-")


class Content(NamedTuple):
    """A file as it was read."""

    data: bytes
    modified_at: float
    """By the file system's clock."""


class Folder:
    """An open folder: a board, or a job's folder in it."""

    def __init__(self, name: str, parent: Folder | None = None) -> None:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        within = parent.descriptor if parent else None
        self.descriptor: int = os.open(name, flags, dir_fd=within)

    def close(self) -> None:
        os.close(self.descriptor)

    def names(self) -> list[str]:
        # The folder is opened anew, since NFS keeps the listing of one that stays open.
        with contextlib.closing(Folder(".", self)) as again:
            return os.listdir(again.descriptor)

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.descriptor)

    def make_folder(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, stat.S_IRWXU, dir_fd=self.descriptor)

    def open(self, name: str, *, to_write: bool) -> int:
        flags = os.O_RDWR | os.O_CREAT if to_write else os.O_RDONLY
        mode = stat.S_IRUSR | stat.S_IWUSR
        return os.open(name, flags | os.O_NOFOLLOW, mode, dir_fd=self.descriptor)

    @contextlib.contextmanager
    def opened(self, name: str, *, to_write: bool = False) -> Iterator[int]:
        descriptor = self.open(name, to_write=to_write)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, name: str) -> Content:
        with self.opened(name) as descriptor:
            details = os.fstat(descriptor)
            data = os.read(descriptor, min(details.st_size, wire.MAX_BYTES))
        return Content(data, details.st_mtime)

    def write(self, name: str, data: bytes) -> None:
        """Overwrite the start of a file. That mostly works even once the disk is full."""
        with self.opened(name, to_write=True) as descriptor:
            os.write(descriptor, data)

    def still_has(self, name: str, descriptor: int) -> bool:
        """Whether the open file is still the one of that name."""
        try:
            named = os.stat(name, dir_fd=self.descriptor)
            return os.path.samestat(named, os.fstat(descriptor))
        except OSError:
            return False

    def remove_folder(self, name: str) -> None:
        """Remove a job's folder with its files. Another process may be doing the same."""
        with contextlib.suppress(OSError):
            with contextlib.closing(Folder(name, self)) as job:
                for file_name in job.names():
                    os.unlink(file_name, dir_fd=job.descriptor)
            os.rmdir(name, dir_fd=self.descriptor)


# Names


def job_folder_name(job: str) -> str:
    """A job's name may have come through the store, and so may be anything."""
    return "job-" + re.sub(r"[^A-Za-z0-9.-]", "_", job)[:100]


def job_folder_names(board: Folder) -> list[str]:
    return [name for name in board.names() if name.startswith("job-")]


def note_name(rank: int) -> str:
    return f"rank-{rank}"


def ranks_with_notes(job: Folder) -> list[int]:
    matches = map(_NOTE_NAME.fullmatch, job.names())
    return sorted(int(match[1]) for match in matches if match)


# Locks. They are POSIX's, which a forked child does not inherit. A process loses its lock when it
# closes any descriptor of the file, so a rank must not test its own job's.


def take_lock(alive: int, rank: int) -> bool:
    """Lock the rank's byte, without waiting. Returns whether that has worked."""
    try:
        os.lseek(alive, rank, os.SEEK_SET)
        os.lockf(alive, os.F_TLOCK, 1)
    except OSError:
        return False
    return True


def is_locked(alive: int, rank: int | None = None) -> bool | None:
    """Whether the rank's byte is locked, or by default any. None if there are no locks here."""
    try:
        os.lseek(alive, rank or 0, os.SEEK_SET)
        os.lockf(alive, os.F_TEST, 0 if rank is None else 1)  # 0 means all that follow.
    except OSError as error:
        return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return False


class Pulse(NamedTuple):
    """What a job's folder shows without its notes being read."""

    name: str
    heard_at: float
    """When any rank last wrote, by the file system's clock."""
    is_locked: bool

    def may_be_alive(self, now: float) -> bool:
        return self.is_locked or now - self.heard_at < timing.STATUS_LEASE


def pulse_of(board: Folder, name: str) -> Pulse | None:
    """None if the job's folder has just been cleared away."""
    try:
        with contextlib.closing(Folder(name, board)) as job:
            if not job.has(ALIVE):
                return Pulse(name, os.fstat(job.descriptor).st_mtime, is_locked=False)
            with job.opened(ALIVE) as alive:
                return Pulse(name, os.fstat(alive).st_mtime, bool(is_locked(alive)))
    except OSError:
        return None


def latest_first(pulses: Iterable[Pulse | None]) -> list[Pulse]:
    return sorted(filter(None, pulses), key=lambda pulse: pulse.heard_at, reverse=True)


def remove_old_jobs(board: Folder, own: str, now: float) -> Iterator[None]:
    """Keep only the latest jobs of those that are over. ``now`` is by the file system's clock.

    It yields after each job, so that a rank can answer in between. Each surplus job is removed as
    it is found, so that this helps even if it is given up halfway.
    """
    past: list[Pulse] = []
    for name in job_folder_names(board):
        pulse = None if name == own else pulse_of(board, name)
        if pulse is not None and not pulse.may_be_alive(now):
            past = latest_first([*past, pulse])
        if len(past) > _PAST_JOBS_KEPT:
            board.remove_folder(past.pop().name)
        yield
