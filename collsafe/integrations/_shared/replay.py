"""Let an accumulation window go on without a micro-batch whose forward pass has failed.

A trainer's block undoes the whole window, since a peer may have run backward on the failed batch.
The window's earlier micro-batches are then *replayed*: they run again, in one block. That gives the
gradients of a window which never had the failed batch, under any wrapper. If the failed batch was
the window's last, the last of the replay averages the gradients in its place.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from collsafe._batches.fields import SINGLE_VALUE_TYPES, map_fields
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.options import StepOptions
from collsafe._recovery.policy import ErrorClasses
from collsafe._recovery.step import Step
from collsafe._settings import log
from collsafe._step import tracked_step
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.options import Options

_MAX_DEVICE_BYTES = 256 * 2**20
"""How much device memory the batches of one window may hold. A sound run must still fit."""
_TOLERANCE = 1e-3
"""Room for the kernels of a device, which need not add in the same order twice."""


class ReplayError(RuntimeError):
    """A batch has not given the same loss again, so the window cannot go on."""


class ReplayableBatch:
    """A batch as it was before its step, which may empty it or write to it."""

    def __init__(self, batch: Any) -> None:
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._is_known = True
        self.is_readable = True
        self.device_bytes = 0
        try:
            self._batch = map_fields(batch, self._keep)
        except (ValueError, TypeError):
            self.is_readable = False

    def _keep(self, name: str, field: Any) -> Any:
        if isinstance(field, torch.Tensor) and not field.is_inference():
            self._versions.append((field, field._version))
            if not field.is_cpu:
                self.device_bytes += field.numel() * field.element_size()
        elif isinstance(field, list | tuple) or hasattr(field, "__array_interface__"):
            return copy.copy(field)
        elif not isinstance(field, SINGLE_VALUE_TYPES):
            self._is_known = False  # A change inside such an object would not show.
        return field

    @property
    def is_unchanged(self) -> bool:
        if not (self.is_readable and self._is_known):
            return False
        return all(tensor._version == version for tensor, version in self._versions)

    def fresh(self) -> Any:
        """The batch in new containers, for one more run."""
        return ReplayableBatch(self._batch)._batch


class Replay:
    """The micro-batches of one window that have passed, for as long as they can be replayed."""

    def __init__(self, options: Options, is_possible: bool) -> None:
        self._options = options
        self.is_possible = is_possible and bool(options.skip)
        self.batches: list[ReplayableBatch] = []
        self._update_count = tracked_step.update_count()

    def keep(self, batch: Any) -> ReplayableBatch | None:
        """Call it before a micro-batch runs, and give the result to ``add`` if that has passed."""
        return ReplayableBatch(batch) if self.is_possible else None

    def add(self, batch: ReplayableBatch | None, was_retried: bool) -> None:
        if batch is not None:
            self.batches.append(batch)
        device_bytes = sum(kept.device_bytes for kept in self.batches)
        # A batch that needed a retry would only fail again.
        if was_retried or device_bytes > _MAX_DEVICE_BYTES:
            self.give_up()

    def give_up(self) -> None:
        self.is_possible = False
        self.batches = []

    def can_follow(self, step: Step, health: Health, target: object) -> bool:
        """Whether the window can go on after this skipped step. Every rank must ask."""
        assert step.error is not None
        has_failed_here = team_of(target).rank in step.error.ranks
        return self.holds_on_all(
            self.is_possible
            and (health.is_in_forward or not has_failed_here)
            and all(batch.is_unchanged for batch in self.batches)
            # A step that updates by itself has used the gradients of its micro-batch already.
            and tracked_step.update_count() == self._update_count,
            target,
        )

    def holds_on_all(self, condition: bool, target: object) -> bool:
        refusals = add_up(
            team_of(target),
            "the replay of a window",
            lambda: {} if condition else {"refused": 1.0},
            self._options.seconds,
        )
        return not refusals


def require_same_loss(
    loss: torch.Tensor | None, first: torch.Tensor | None, factors: Sequence[float] = (1.0,)
) -> None:
    """Raise unless a replay's loss is the ``first`` one, times one of the factors.

    What runs between a window's batches is not replayed, and only the loss shows whether the step
    depends on that. It reads the device.
    """
    if first is None or loss is None:
        is_same = first is loss
    else:
        # In 16 bits, a loss that is divided by another number rounds otherwise.
        tolerance = max(_TOLERANCE, 2 * torch.finfo(torch.result_type(loss, 1.0)).eps)
        found = loss.detach().float()
        is_same = loss.shape == first.shape and any(
            torch.allclose(found, first.float() * factor, rtol=tolerance, equal_nan=True)
            for factor in factors
        )
    if not is_same:
        raise ReplayError("a batch gave another loss when it was run again")


def options_for_replay(options: StepOptions) -> StepOptions:
    """A replay that fails costs the window, and is not retried.

    That holds for any error. The program has not asked for the replay, and its step need not be
    one that can run twice.
    """
    policy = dataclasses.replace(
        options.policy,
        skip=ErrorClasses.checked(Exception, "skip"),
        max_skips=math.inf,  # The skip that has led to the replay was within the limit.
        retry=ErrorClasses(),
    )
    return options._replace(policy=policy)


def log_lost_window(batch_count: int, target: object) -> None:
    """Say how many batches a skip has cost, if that is more than its own."""
    team = team_of(target)
    if batch_count > 1 and team.rank == team.ranks[0]:
        log.warning(
            "collsafe: that has cost %d batches, whose gradients were to make one update.",
            batch_count,
        )
