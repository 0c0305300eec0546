"""All that one loop remembers on one rank: its histories, and which recent steps had a spike.

The histories are the rank's own. A spike is counted on every rank, whichever has had it. So all
ranks accept a rise in the same step, even if they have taken turns to spike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from collsafe._recovery.spikes.history import History, Normal
from collsafe._settings import log

__protected__ = True

_SPIKES_IN_A_ROW_OF_A_RISE = 5
_SPIKES_OF_A_RISE_BY_STEPS = {20: 5, 100: 12}
"""The spikes of a rise need not be in a row, since new data may be in only some of the batches."""
_MAX_OUTCOMES = max(_SPIKES_OF_A_RISE_BY_STEPS)
_FORMAT = 1


@dataclass(frozen=True)
class Memory:
    """It is never changed, so that to keep one is to keep a state that can be gone back to."""

    histories: Mapping[str, History] = field(default_factory=dict)
    outcomes: Mapping[str, tuple[bool, ...]] = field(default_factory=dict)
    """By name: whether each of its latest steps was a spike, oldest first."""
    spikes_in_a_row: int = 0
    """How many steps in a row have had a spike, of any name."""
    steps_to_learn: int = 0
    """After a rise in only some of the steps: how many a history needs before it shows those."""

    def normal_of(self, name: str) -> Normal | None:
        history = self.histories.get(name, History())
        return history.normal() if history.steps >= self.steps_to_learn else None

    def after_pass(self, values: Mapping[str, float]) -> Memory:
        """The memory after a step without a spike, which had these values."""
        histories = dict(self.histories)
        outcomes = dict(self.outcomes)
        for name, value in values.items():
            histories[name] = histories.get(name, History()).extended(value)
            outcomes[name] = (*outcomes.get(name, ()), False)[-_MAX_OUTCOMES:]
        return Memory(histories, outcomes, steps_to_learn=self.steps_to_learn)

    def after_spike(self, names: Iterable[str], max_skips: float, lost_passes: int = 0) -> Memory:
        """The memory after a step in which these names had a spike. After a rise it is empty.

        ``lost_passes`` is how many earlier micro-batches were dropped with the step. They count as
        no steps of their own, or one spike in each long window would starve the run.
        """
        in_a_row = self.spikes_in_a_row + 1
        if in_a_row >= _SPIKES_IN_A_ROW_OF_A_RISE or in_a_row + 1 > max_skips:
            return Memory()
        outcomes = dict(self.outcomes)
        for name in names:
            earlier = list(outcomes.get(name, ()))
            for _ in range(lost_passes):
                if earlier and not earlier[-1]:
                    earlier.pop()
            outcomes[name] = (*earlier, True)[-_MAX_OUTCOMES:]
            for steps, spikes in _SPIKES_OF_A_RISE_BY_STEPS.items():
                if sum(outcomes[name][-steps:]) >= spikes:
                    return Memory(steps_to_learn=steps * (1 + lost_passes))
        return dataclasses.replace(self, outcomes=outcomes, spikes_in_a_row=in_a_row)

    @property
    def is_empty(self) -> bool:
        return not (self.histories or self.outcomes)

    # In a checkpoint

    def to_state(self) -> dict[str, Any]:
        """Plain values, which suit JSON and ``torch.load(weights_only=True)``."""
        return {
            "format": _FORMAT,
            "histories": {
                name: history._asdict() | {"values": list(history.values)}
                for name, history in self.histories.items()
            },
            "outcomes": {name: list(outcomes) for name, outcomes in self.outcomes.items()},
            "spikes_in_a_row": self.spikes_in_a_row,
            "steps_to_learn": self.steps_to_learn,
        }

    @classmethod
    def from_state(cls, state: Any) -> Memory:
        """Raises ``ValueError`` for anything but a result of ``to_state``."""
        try:
            if state["format"] != _FORMAT:
                raise ValueError(f"its format is {state['format']!r}, and not {_FORMAT}")
            histories = {name: _history_of(saved) for name, saved in state["histories"].items()}
            outcomes = {name: tuple(map(bool, saved)) for name, saved in state["outcomes"].items()}
            return cls(
                histories, outcomes, int(state["spikes_in_a_row"]), int(state["steps_to_learn"])
            )
        except (LookupError, TypeError, AttributeError) as trouble:
            raise ValueError(f"it is no history of spikes: {trouble!r}") from None


def _history_of(saved: Any) -> History:
    top = saved["earlier_top"]
    values = tuple(map(float, saved["values"]))
    return History(values, None if top is None else float(top), int(saved["steps"]))


def log_rise() -> None:
    log.warning(
        "collsafe: the spikes have lasted, so they are taken for the new normal. "
        "Their history begins afresh."
    )
