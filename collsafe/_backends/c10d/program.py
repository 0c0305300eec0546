"""Watch a whole program as if it were inside a block, for ``collsafe run``."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from ..._protocol import exceptions
from ..._protocol.messages import Verdict
from .. import ending
from ..transport import transport_error
from . import internals
from .recovery import Doomed
from .session import team_for
from .team import StoreTeam

_team: StoreTeam | None = None


def watch(timeout: float) -> None:
    """From the moment that the program has a process group."""

    def wrap(initialise: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(initialise)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            global _team
            result = initialise(*args, **kwargs)
            team = team_for(None)
            if isinstance(team, StoreTeam):
                _team = team
                team.counting = team.strand.must_hear = True
                team.session.ambient_timeout = timeout
            return result

        return init_process_group

    internals.wrap_initialisation(wrap)


def last_error(error: Exception) -> BaseException:
    """Tell the peers of an uncaught exception. Returns what to print: the real cause, if this is a knock-on error."""
    team = _team
    if team is None or team.session.closed or exceptions.verdict_of(error) is not None:
        return error
    session, strand = team.session, team.strand
    strand.told.set()
    strand.broken = transport_error(error)
    if strand.broken:
        team.monitor.wake()
        with contextlib.suppress(Doomed):
            team.wait_until(lambda: False)
        assert session.damage is not None
        return exceptions.build(session.damage, exits=False)
    causes = exceptions.causes_of(error, session.rank, session.host)
    team.end(Verdict(causes, problem=f"rank {session.rank} did not catch it"), threading.get_ident())
    if session.damage is not None:
        ending.exiting_on(exceptions.build(session.damage, exits=False))
    return error
