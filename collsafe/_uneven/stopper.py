"""Find out, between two turns of a loop, whether any rank has got a signal to stop."""

from __future__ import annotations

import signal
from collections.abc import Callable

from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up
from collsafe._runtime import journal, signals, succession
from collsafe._runtime.team import Team


class Stopper:
    """The signals of ``stop_on``, for one loop."""

    def __init__(
        self,
        team: Team,
        held: signals.HeldSignals,
        stop_on: tuple[signal.Signals, ...],
        check: Callable[[], object],
    ) -> None:
        """``check`` is called in each exchange, so that a stop cannot hide what it raises."""
        self._team = team
        self._held = held
        self._stop_on = stop_on
        self._check = check

    def agreed_signal(self, exchange_name: str) -> signal.Signals | None:
        """The lowest signal that any rank has got, or None. Every rank must call it."""
        if not self._stop_on:
            return None
        received = add_up(self._team, exchange_name, self._received_here, is_rare=True)
        if not received:
            return None
        lowest = signal.Signals(min(int(number) for number in received))
        # Otherwise the signals would go to the earlier handlers when the loop ends.
        self._held.received.clear()
        is_first = self._team.rank == self._team.ranks[0]
        journal.stopping(lowest.name, f"{lowest.name} has ended the loop", is_writer=is_first)
        return lowest

    def _received_here(self) -> dict[Key, float]:
        self._check()
        # The first call installs the handlers. If that fails on one rank, it raises on all.
        self._held.hold(self._stop_on)
        if succession.replacement is not None:
            return {}  # A newcomer may be repeating an exchange on which its peers have acted.
        return {int(number): 1.0 for number in self._held.received}
