"""Tell the user if no process under the command has been a rank, and so nothing was watched.

The command opens a socket, the *doubt*, that has room for one connection and never accepts it. So
only the first attempt to connect succeeds, and that *drops* the doubt. A process does so as it
joins a job. Whoever can still do so at the command's end gives the warning.

The socket has one of Linux's abstract names, so that nothing is left behind by a command that is
killed. On other systems there is no doubt, and no warning.

A dormant process loads this module, so it imports nothing that the interpreter has not loaded.
"""

from __future__ import annotations

import atexit
import os
import sys

_VARIABLE = "_COLLSAFE_DOUBT"
"""Holds the id of the command's first process and the socket's name, with a colon between."""
_JOINED = "_COLLSAFE_JOINED"
"""With ``--respawn``, a rank sets this as it joins its job, and so its later children have it."""
_STDERR = 2
_WARNING = (
    "collsafe: no rank was watched, since no process on this host joined a process group under "
    "collsafe. If the job did have ranks, they ran on other hosts, without the PYTHONPATH that "
    "collsafe run sets, under python -I, -E or -S, or in a Python that has no collsafe. Then put "
    "collsafe run inside the launcher: srun collsafe run train.py\n"
)


def raise_doubt() -> int | None:
    """Open the socket, and return its descriptor, which is readable once the doubt is dropped.

    Returns None if it cannot be opened, or if an outer command has opened one.
    """
    if _VARIABLE in os.environ or sys.platform != "linux":
        return None
    import socket

    name = f"collsafe-run-{os.urandom(8).hex()}"
    try:
        with socket.socket(socket.AF_UNIX) as doubt:
            doubt.bind("\0" + name)
            doubt.listen(0)  # Linux adds one.
            doubt.set_inheritable(True)  # A script may replace its process.
            os.environ[_VARIABLE] = f"{os.getpid()}:{name}"
            return doubt.detach()
    except OSError:
        return None


def _doubt() -> tuple[str, str]:
    first_pid, _, name = os.environ.get(_VARIABLE, "").partition(":")
    return first_pid, name


def drop_doubt() -> bool:
    """Returns whether there still was one. It never waits."""
    _, name = _doubt()
    if not name:
        return False
    import socket

    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect("\0" + name)
    except OSError:
        return False
    return True


def note_rank() -> None:
    os.environ[_JOINED] = str(os.getpid())


def is_below_rank() -> bool:
    """Whether a rank has started this process. It is known only with ``--respawn``."""
    return os.environ.get(_JOINED, str(os.getpid())) != str(os.getpid())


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
