"""Find what a window depends on, or has done, that no snapshot holds: gradients and weights."""

from __future__ import annotations

import torch

from collsafe._course.belongings import Belongings
from collsafe._torch import survey

__protected__ = True

_OLD_GRADIENTS = "the first of them has added to gradients that were there already"
_WEIGHTS_CHANGED = "the loop has changed weights between them"


class Leftovers:
    """Follows one window at a time. Only ``obstacle`` reads the device."""

    def __init__(self, belongings: Belongings) -> None:
        self._belongings = belongings
        # A wrapper that shards the weights writes to them as it gathers them.
        moves = any(
            adapter.moves(weight) for adapter in belongings.adapters for weight in adapter.weights()
        )
        self._weights = [] if moves else belongings.weights
        self._write_count = 0
        self.begin_window()

    def begin_window(self) -> None:
        self._old_gradient_flags: list[torch.Tensor] | None = None
        self._has_changed_weights = False

    def before_first_pass(self) -> None:
        """By now a loop has cleared the gradients of its last update, if it means to."""
        # With several optimizers, one may clear its gradients only before a later pass.
        if self._old_gradient_flags is not None or len(self._belongings.optimizers) != 1:
            return
        found = [gradient for gradient in self._belongings.gradients() if gradient is not None]
        shards = map(survey.local_shard, found[:1] + found[1:][-1:])
        self._old_gradient_flags = [shard.any() for shard in shards if survey.is_plain(shard)]

    def before_giving(self) -> None:
        self._write_count = self._count_writes()

    def after_passed_giving(self) -> None:
        """Call it for a step with no update."""
        self._has_changed_weights |= self._count_writes() != self._write_count

    def _count_writes(self) -> int:
        return sum([weight._version for weight in self._weights])

    def obstacle(self) -> str:
        """Why the window would not give the same gradients again, or ""."""
        if any(map(bool, self._old_gradient_flags or ())):
            return _OLD_GRADIENTS
        return _WEIGHTS_CHANGED if self._has_changed_weights else ""
