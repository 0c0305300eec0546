"""Watch a whole MPI program, for ``collsafe run``."""

from __future__ import annotations

from mpi4py import MPI

from ..._protocol import exceptions
from ..._protocol.messages import Verdict
from . import session
from .team import team_for


def watch(timeout: float) -> bool:
    """Once mpi4py is imported. Returns whether there are several ranks."""
    if not MPI.Is_initialized() or MPI.COMM_WORLD.size == 1:
        return False
    team_for(MPI.COMM_WORLD).connect(timeout)
    session.current().ambient_timeout = timeout
    return True


def last_error(error: BaseException) -> None:
    """Tell the peers of an uncaught exception."""
    own = session.current()
    if not MPI.Is_finalized() and exceptions.verdict_of(error) is None:
        own.told.set()
        own.end(Verdict(exceptions.causes_of(error, own.rank, own.host), problem=f"rank {own.rank} did not catch it"))
