"""The rule that tells a spike from a sound value.

It rests on quantiles, so that one wild value does not bend it, and on their distances, so that
it suits values of any sign and scale. ``python -m benchmarks spikes`` measures it on real runs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

__protected__ = True

_MIN_VALUES = 10
_MAX_VALUES = 128
_TAIL_SHARE = 0.02
_MARGIN_IN_SPREADS = 8
_MARGIN_IN_MEDIANS = 2


class Normal(NamedTuple):
    """What a history leads one to expect."""

    median: float
    ceiling: float
    """Any higher value is a spike."""

    def widened(self, factor: float) -> Normal:
        """For a value that is ``factor`` times as noisy as those of the history."""
        return self._replace(ceiling=self.ceiling + (factor - 1) * abs(self.ceiling))

    def describe(self, name: str, value: float) -> str:
        """The message for a spike."""
        size = f"is {value:.4g}" if math.isfinite(value) else "is too large for its type"
        return (
            f"{name} {size}, far above its recent median of {self.median:.4g}. "
            f"Up to {self.ceiling:.4g} would have passed"
        )


class History(NamedTuple):
    """The recent values of one name, oldest first."""

    values: tuple[float, ...] = ()
    earlier_top: float | None = None
    """The highest that the upper quantile has ever been."""
    steps: int = 0
    """How many values it has been given, including those that it has left out."""

    def extended(self, value: float) -> History:
        # An exact 0 says nothing of the scale. A hinge loss, or the gradient of GRPO, may be 0 in
        # most steps, and the other steps are those that it learns from.
        if not (value and math.isfinite(value)):
            return self._replace(steps=self.steps + 1)
        values = (*self.values, value)[-_MAX_VALUES:]
        earlier_top = self.earlier_top
        if len(values) >= _MIN_VALUES:
            _, _, top = _quantiles(values)
            earlier_top = top if earlier_top is None else max(top, earlier_top)
        return History(values, earlier_top, self.steps + 1)

    def normal(self) -> Normal | None:
        """None while there are too few values to tell."""
        if len(self.values) < _MIN_VALUES:
            return None
        bottom, median, top = _quantiles(self.values)
        spread = top - median
        # A short history has yet to show its tail, so its spread is too small.
        shortness = max(1.0, 1 / (len(self.values) * _TAIL_SHARE))
        margin = _MARGIN_IN_SPREADS * spread * shortness
        # The second term is for values that hardly vary, to which any change would be a spike.
        ceiling = top + max(margin, _MARGIN_IN_MEDIANS * abs(median))

        # A loss that has converged is near to 0 for most batches, and far higher for a hard one.
        # Such a lopsided history gets more room, up to what was usual earlier in the run.
        if self.earlier_top is not None and median > bottom:
            lopsidedness = spread / (median - bottom)
            lopsided_ceiling = top + _MARGIN_IN_SPREADS * spread * lopsidedness
            ceiling = max(ceiling, min(lopsided_ceiling, self.earlier_top))
        return Normal(median, ceiling)


def _quantiles(values: tuple[float, ...]) -> tuple[float, float, float]:
    """A low quantile, the median and a high quantile. The two extremes are never among them."""
    ordered = sorted(values)
    left_out = max(1, int(len(ordered) * _TAIL_SHARE))
    return ordered[left_out], ordered[len(ordered) // 2], ordered[-1 - left_out]
