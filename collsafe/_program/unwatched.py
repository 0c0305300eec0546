"""Tell the user if no process under the command has been a rank, and so nothing was watched.

The command makes an empty file, the *doubt*. A process that joins a job removes it. Whoever still
finds it at the command's end, and succeeds in removing it, gives the warning.

A dormant process loads this module, so it imports nothing that the interpreter has not loaded.
"""

from __future__ import annotations

import atexit
import os
import sys

_VARIABLE = "_COLLSAFE_DOUBT"
"""Holds the id of the command's first process and the file's path, with a colon between."""
_STDERR = 2
_WARNING = (
    "collsafe: no rank was watched, since no process on this host joined a process group under "
    "collsafe. If the job did have ranks, they ran on other hosts, without the PYTHONPATH that "
    "collsafe run sets, or in a Python that has no collsafe. Then put collsafe run inside the "
    "launcher: srun collsafe run train.py\n"
)


def raise_doubt() -> bool:
    """Make the file. Returns False if it cannot be made, or if an outer command has made one."""
    if _VARIABLE in os.environ:
        return False
    # Not by ``tempfile``, which would fix its folder before the user's script can choose one.
    folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    path = os.path.join(folder, f"collsafe-run-{os.urandom(8).hex()}")
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError:
        return False
    os.environ[_VARIABLE] = f"{os.getpid()}:{path}"
    return True


def _doubt() -> tuple[str, str]:
    first_pid, _, path = os.environ.get(_VARIABLE, "").partition(":")
    return first_pid, path


def is_in_doubt() -> bool:
    _, path = _doubt()
    return os.path.exists(path)


def drop_doubt() -> bool:
    """Remove the file. Returns whether it was still there."""
    _, path = _doubt()
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def warn_if_in_doubt() -> None:
    if drop_doubt():
        try:
            os.write(_STDERR, _WARNING.encode())
        except OSError:
            return  # Nobody is listening any more.


def warn_at_exit_of_first_process() -> None:
    """If this is the command's first process, have it give the warning as it exits."""

    def at_exit() -> None:
        first_pid, _ = _doubt()
        if first_pid != str(os.getpid()):
            return
        if hasattr(sys, "last_value"):
            drop_doubt()  # The program's own error says more.
        else:
            warn_if_in_doubt()

    atexit.register(at_exit)
