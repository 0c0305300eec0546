"""How many of a run's losses were NaN or Inf: in the present step, and since the last log."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from typing import NamedTuple

from collsafe._protocol.sums import Key, Sum
from collsafe._runtime import journal

METRIC = "frac_nonfinite_loss"
"""The name under which a trainer logs the share of its losses that were NaN or Inf."""

# The keys under which the ranks add up their counts.
_ALL_LOSSES = "losses"
_BAD_LOSSES = "flawed"
_LOSSES_OF_STEP = "losses of the step"


class LossCount(NamedTuple):
    """How many losses were not finite, and how many there were, on all ranks together."""

    bad: float = 0.0
    total: float = 0.0


class LossCounts:
    """One rank's counts of losses. The ranks add theirs up only when one of them has news."""

    def __init__(self) -> None:
        self._in_step = 0
        self._untold = 0
        """How many losses of finished steps this rank has not reported yet."""
        self._bad = 0
        self.since_last_log: LossCount | None = None

    @property
    def has_bad_losses(self) -> bool:
        """Whether this rank has any that the others have not heard of."""
        return bool(self._bad)

    def expect(self, losses: int) -> None:
        self._in_step += losses

    def note_bad_loss(self) -> None:
        self._bad += 1
        # A batch may have more losses than were announced, or evaluate its own again.
        self._in_step = max(self._in_step, self._bad)

    def restart_step(self) -> None:
        self._in_step = 0
        self._bad = 0

    def end_step(self) -> dict[Key, float]:
        """Returns what the ranks must add up for ``share_of_step``."""
        own: dict[Key, float] = {_LOSSES_OF_STEP: self._in_step}
        self._untold += self._in_step
        self._in_step = 0
        return own

    def take_untold(self) -> dict[Key, float]:
        """What the ranks must add up for ``add_sums``."""
        own: dict[Key, float] = {_ALL_LOSSES: self._untold}
        if self._bad:
            own[_BAD_LOSSES] = self._bad
        self._untold = 0
        self._bad = 0
        return own

    def add_sums(self, sums: Mapping[Key, Sum]) -> None:
        earlier = self.since_last_log or LossCount()
        bad = sums.get(_BAD_LOSSES)
        total = earlier.total + sums[_ALL_LOSSES].total
        if total:
            self.since_last_log = LossCount(earlier.bad + (bad.total if bad else 0), total)

    def take_share(self, prefix: str) -> dict[str, float]:
        count = self.since_last_log
        self.since_last_log = None
        self._untold = 0
        if count is None:
            return {}
        return {prefix + METRIC: count.bad / (count.total or 1)}


def share_of_step(sums: Mapping[Key, Sum]) -> float:
    """The share of one step's losses that were not finite, on all ranks together."""
    if _BAD_LOSSES not in sums:
        return 0.0
    return min(1.0, sums[_BAD_LOSSES].total / (sums[_LOSSES_OF_STEP].total or 1))


def record_bad_losses(sums: Mapping[Key, Sum], rank: int) -> None:
    """Put any bad losses into the journal, if this is the lowest rank that has one."""
    bad = sums.get(_BAD_LOSSES)
    if bad is not None and bad.first == rank and journal.is_on():
        journal.record(
            "nonfinite",
            {bad.first: socket.gethostname()},
            cause="NonFiniteError",
            message=f"{bad.total:.0f} of the losses, on {bad.ranks} of the ranks, had NaN or Inf",
        )
