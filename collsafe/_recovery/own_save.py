"""The ``save`` that a user gives to ``rescue``, with or without a folder to write to."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

from collsafe._recovery import lone_saver, staging
from collsafe._recovery.saving import RescueInfo, Saved
from collsafe._runtime.cpython.interrupt import calls_users_code

__protected__ = True

_NUMBERED_NAME = re.compile(r"rescued-([0-9]+)")


def checked_folder(to: object) -> Path:
    """Check ``to``, and make it absolute, since the program may change its directory."""
    if not isinstance(to, str | os.PathLike) or not os.fspath(to):
        raise TypeError(f'to must be the path of a folder, not {to!r}. For example: to="rescued"')
    if "://" in os.fsdecode(to):
        raise ValueError(
            f"to must be on a file system that can rename, and {to} is none. "
            "Rescue to a local folder, and upload from there."
        )
    return Path(os.fsdecode(to)).expanduser().absolute()


def require_writable(folder: Path) -> None:
    """Raise now, and not when work is at stake, if the folder is not writable. Creates nothing."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"rescue cannot write to {folder}, since {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"rescue cannot write to {folder}. Give another folder as to=.")


@calls_users_code
def call(save: Callable[[RescueInfo], object], info: RescueInfo) -> None:
    """Call ``save``, and wait until it has finished, even if it writes in the background."""
    result = save(info)
    # ``torch.distributed.checkpoint.async_save`` returns a future, or an object that holds one.
    pending = getattr(result, "upload_completion", result)
    if isinstance(pending, concurrent.futures.Future):
        pending.result()  # The rescue has a time limit of its own.


def plan(save: Callable[[RescueInfo], object], to: Path, info: RescueInfo) -> staging.Plan:
    """Have ``save`` write a folder, which then becomes the next ``rescued-N`` under ``to``."""

    def write(folder: Path) -> Path:
        with contextlib.nullcontext() if info.together else lone_saver.as_main_process():
            call(save, dataclasses.replace(info, folder=folder))
        return folder

    def publish(written: Path) -> Saved:
        number = _highest_number(to) + 1
        while not staging.rename_unless_taken(written, to / f"rescued-{number}"):
            number += 1  # Another saver was faster.
        final = to / f"rescued-{number}"
        return Saved(f"saved the state after {info.updates} updates in {final}", str(final))

    return staging.Plan(to, write, publish, is_sharded=info.together)


def _highest_number(folder: Path) -> int:
    matches = map(_NUMBERED_NAME.fullmatch, os.listdir(folder))
    return max((int(match[1]) for match in matches if match), default=0)
