"""The folder of entries: its limits, and adding a file to it whole or not at all.

Ranks and jobs may share the folder, and take no lock. No entry that has been reported is ever
removed, since it is the user's.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from typing import IO

__protected__ = False

MAX_ENTRIES = 100
MAX_BYTES = 2 * 2**30
_ENTRY_NAME = re.compile(r"step\d*-rank\d+-[0-9a-f]{8}\.zip")
_STAGED_PREFIX = ".collsafe-batch-"
_ABANDONED_AFTER_SECONDS = 3600
_OWNER_ONLY = 0o600
_FOLDER_FOR_OWNER_ONLY = 0o700


class Full(Exception):
    """The folder is at its limit."""


def new_name(step: int | None, rank: int) -> str:
    return f"step{'' if step is None else step}-rank{rank}-{os.urandom(4).hex()}.zip"


@contextlib.contextmanager
def adding(path: str, share: float) -> Iterator[IO[bytes]]:
    """A file to write, which appears at ``path`` once it is whole and on the disk.

    Raises:
        Full: With it, the folder would hold more than ``share`` of its limits.
    """
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, _FOLDER_FOR_OWNER_ONLY, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError("it is no folder") from None
    _check_room(folder, share, more_entries=1)

    descriptor = _open_unnamed(folder)
    if descriptor is None:
        staging = _staged_by_name(path, _place_for_staging(os.path.realpath(folder)))
    else:
        staging = _staged_unnamed(descriptor, path)
    with staging as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        _check_room(folder, share, more_entries=1, more_bytes=os.fstat(file.fileno()).st_size)

    try:
        # Other ranks may have taken the same room. Only the later ones give way, or else many ranks
        # that fail together could all do so.
        _check_room(folder, share, up_to=os.stat(path).st_ctime)
    except BaseException:
        os.unlink(path)
        raise


def _check_room(
    folder: str, share: float, more_entries: int = 0, more_bytes: int = 0, up_to: float = math.inf
) -> None:
    """Entries that have appeared after the time ``up_to`` do not count."""
    sizes = []
    for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(os.path.join(folder, name))
            if status.st_ctime <= up_to:
                sizes.append(status.st_size)
    if len(sizes) + more_entries > MAX_ENTRIES * share:
        raise Full(f"it has reached its limit of {MAX_ENTRIES * share:g} entries")
    if sum(sizes) + more_bytes > MAX_BYTES * share:
        raise Full(f"it has reached its limit of {MAX_BYTES * share / 2**30:g} GiB")


# A file with no name, which is gone with its process


def _open_unnamed(folder: str) -> int | None:
    """None if the system cannot make such a file there, or could not give it a name later."""
    flag = getattr(os, "O_TMPFILE", None)
    if flag is None or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, flag | os.O_WRONLY, _OWNER_ONLY)
    except OSError:
        return None


@contextlib.contextmanager
def _staged_unnamed(descriptor: int, path: str) -> Iterator[IO[bytes]]:
    with open(descriptor, "wb") as file:
        yield file
        # Python follows the link only if it is given a folder's descriptor.
        descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        try:
            os.link(str(descriptor), path, src_dir_fd=descriptors)
        finally:
            os.close(descriptors)


# A hidden file, as NFS needs


@contextlib.contextmanager
def _staged_by_name(path: str, place: str) -> Iterator[IO[bytes]]:
    _remove_abandoned(place)
    staged = os.path.join(place, _STAGED_PREFIX + os.urandom(8).hex())
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)
    try:
        with open(descriptor, "wb") as file:
            yield file
        _move(staged, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(staged)


def _move(staged: str, path: str) -> None:
    folder = os.path.dirname(path)
    try:
        os.rename(staged, path)
    except OSError as error:
        if error.errno != errno.EXDEV or os.path.dirname(staged) == folder:
            raise
        # The folder is a bind mount or has a quota of its own, and ``ismount`` sees neither.
        with open(staged, "rb") as source, _staged_by_name(path, folder) as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())


def _place_for_staging(folder: str) -> str:
    """The folder's parent if that will do, so that a kill leaves nothing in the folder itself."""
    parent = os.path.dirname(folder)
    if os.path.ismount(folder) or not os.access(parent, os.R_OK | os.W_OK):
        return folder
    return parent


def _remove_abandoned(place: str) -> None:
    """Remove what a process was writing when it was killed."""
    for name in os.listdir(place):
        if name.startswith(_STAGED_PREFIX):
            path = os.path.join(place, name)
            with contextlib.suppress(OSError):
                if time.time() - os.lstat(path).st_mtime > _ABANDONED_AFTER_SECONDS:
                    os.unlink(path)
