"""The signs that a run has stopped learning: too many steps in a row of one bad kind."""

from __future__ import annotations

import enum

from collsafe.integrations._shared.notices import Notice, Notices

MAX_NONFINITE_STEPS = 10
_MOST = 0.5
"""A step counts as non-finite if at least this share of its losses is."""
_MAX_ZERO_LOSS_STEPS = 10
_MAX_DROPPED_UPDATES = 25
"""A loss scaler that starts at 2**32 drops up to 20 or so while it finds its scale."""


class Update(enum.Enum):
    """What became of a step's update."""

    APPLIED = enum.auto()
    DROPPED = enum.auto()
    """A loss scaler or ZeRO has left it out, for non-finite gradients."""
    NOT_TRIED = enum.auto()
    """The step was skipped, or was no training step."""


class Streaks:
    """How many steps in a row have had a loss of 0, a dropped update or a non-finite loss."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._losses_were_zero: set[bool] = set()
        """The answers for the losses of the present step."""
        self._zero_steps = 0
        self._dropped_updates = 0
        self.nonfinite_steps = 0
        """The same on all ranks."""

    def note_loss(self, is_zero: bool) -> None:
        self._losses_were_zero.add(is_zero)

    def restart_step(self) -> None:
        self._losses_were_zero = set()

    def is_near_a_notice(self) -> bool:
        """Whether the present step may bring a count to its limit."""
        reported = self._notices.reported
        is_near_zero_limit = self._zero_steps + 1 >= _MAX_ZERO_LOSS_STEPS
        if is_near_zero_limit and Notice.ZERO_LOSS not in reported:
            return True
        is_near_drop_limit = self._dropped_updates + 1 >= _MAX_DROPPED_UPDATES
        return is_near_drop_limit and Notice.DROPPED_UPDATES not in reported

    def count_update(self, update: Update) -> None:
        if self._losses_were_zero == {True}:
            self._zero_steps += 1
        else:
            self._zero_steps = 0
        self._losses_were_zero = set()
        if self._zero_steps >= _MAX_ZERO_LOSS_STEPS:
            self._notices.add(
                Notice.ZERO_LOSS,
                f"the loss has been exactly 0 for {_MAX_ZERO_LOSS_STEPS} steps in a row. "
                "Check the labels, and that the loss depends on the model",
            )

        if update is Update.DROPPED:
            self._dropped_updates += 1
        else:
            self._dropped_updates = 0
        if self._dropped_updates >= _MAX_DROPPED_UPDATES:
            self._notices.add(
                Notice.DROPPED_UPDATES,
                f"the loss scaler or ZeRO has dropped {_MAX_DROPPED_UPDATES} updates in a row for "
                "non-finite gradients, so the model is not learning. "
                "Try bfloat16 or a lower learning rate",
            )

    def count_bad_losses(self, share: float, is_dropped: bool) -> bool:
        """Count a step with this share of non-finite losses. Returns whether the run must end.

        A large job may have a batch with no supervised token in every step. So a step that has
        learnt from most of its batches does not count.
        """
        if share >= _MOST or (share and is_dropped):
            self.nonfinite_steps += 1
        else:
            self.nonfinite_steps = 0
        if self.nonfinite_steps < MAX_NONFINITE_STEPS:
            return False
        self.nonfinite_steps = 0
        return True
