"""The replicas that were equal when a step was put back, and that must stay so.

A step can leave a trace where collsafe does not look, as in momentum that the program keeps by
hand. That shows only later, when an update makes the replicas differ.

A program may also make them differ on purpose after its update, and equal again before the next
step. So they are read both right after the update and at the end of the block.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from collsafe._frameworks import registry
from collsafe._protocol.messages import Print
from collsafe._step.inventory import ignored, inventory, replicas
from collsafe._step.inventory.register import alive
from collsafe._step.inventory.replicas import Replica
from collsafe._step.restore.history import TrainingHistory, process_record
from collsafe._step.restore.marks import Marks
from collsafe._step.restore.tensors import unobserved
from collsafe._step.restore.written import Share, Summed
from collsafe._torch import internals, survey
from collsafe._torch.device import devices

__protected__ = True

_MAX_READS_PER_STEP = 4
"""So that the reads stop if the program goes on with updates, and opens no more blocks."""


class Progress(NamedTuple):
    """What a later step has done. Only a step that has passed gives one."""

    update_count_at_entry: int
    averaging: Mapping[int, bool]
    """By the id of each wrapper that ran with gradients: whether its latest pass averages them."""
    has_changed: Callable[[torch.Tensor], bool]
    summed: Mapping[int, Summed]


class Aftermath:
    """Follows the steps after one that was put back. It keeps no model alive."""

    def __init__(
        self,
        roots: Iterable[nn.Module],
        summed: Mapping[int, Summed],
        ignored_ids: set[int],
        history: TrainingHistory,
    ) -> None:
        self._roots = list(map(weakref.ref, roots))
        self._shares = {key: entry.share for key, entry in summed.items()}
        """By the id of each weight whose gradient the program sums by hand."""
        self._left_out_ids = set(ignored_ids)
        self._history = history
        self._update_count = history.update_count
        self._marks = Marks(self._weights())
        self._averaging: dict[int, bool] = {}
        """As in ``Progress``, for all passes since the last update."""
        self._reads_left = _MAX_READS_PER_STEP
        self._prints_after_update: list[Print] = []
        """Those right after the latest update. Empty if they could not be taken."""
        history.update_listeners.add(self)

    def after_update(self, updater: object) -> None:
        weights = self._weights()
        summed = []
        if isinstance(updater, torch.optim.Optimizer):
            updated = survey.parameters_of(updater)
            summed = [weight for weight in updated if id(weight) in self._shares]
            if not summed and set(map(id, weights)).isdisjoint(map(id, updated)):
                return

        self._prints_after_update = []
        if not self._reads_left or internals.in_backward():
            return
        if any(map(devices.is_captured, weights + summed)):
            return
        self._reads_left -= 1
        shares = [(weight, self._shares[id(weight)]) for weight in summed]
        # An error, as for want of memory, would count as one in the midst of the update.
        with contextlib.suppress(RuntimeError), unobserved():
            self._prints_after_update = self._prints_with(shares)

    def take_prints_after_update(self) -> list[Print]:
        """Each set of them is given once, so that none is taken for a later update's."""
        prints = self._prints_after_update
        self._prints_after_update = []
        return prints

    def has_summed_weights(self) -> bool:
        """If so, the prints after an update cover only those of that update's optimizer."""
        return bool(self._shares)

    def _weights(self) -> list[torch.Tensor]:
        weights = [weight for root in alive(self._roots) for weight in root.parameters()]
        return [weight for weight in weights if weight.requires_grad]

    def note_step(self, progress: Progress) -> bool:
        """Returns whether there has been an update since the step before."""
        self._reads_left = _MAX_READS_PER_STEP
        before_step = progress.update_count_at_entry != self._update_count
        in_step = self._history.update_count != progress.update_count_at_entry
        self._update_count = self._history.update_count

        if next(iter(inventory.optimizers), None) is None:  # The program updates by hand.
            weights = self._weights()
            summed = [entry.weight for entry in progress.summed.values()]
            in_step = any(map(progress.has_changed, weights + summed))
            marks = Marks(weights)
            before_step = not (in_step or self._marks.covers(marks))
            self._marks = marks

        if before_step:
            self._note_update()
        self._averaging.update(progress.averaging)
        if in_step:
            self._note_update()
        return before_step or in_step

    def _note_update(self) -> None:
        """Stop comparing a wrapper that was updated without an averaged pass, as in local SGD.

        Its replicas differ on purpose.
        """
        for root in alive(self._roots):
            for adapter in registry.adapters_beneath(root):
                wrapper = adapter.wrapper
                if adapter.is_compared_after_failure() and not self._averaging.get(id(wrapper)):
                    self._left_out_ids |= ignored.ids_of([wrapper])
        self._averaging.clear()

    def prints(self, progress: Progress) -> list[Print]:
        summed = [entry for key, entry in progress.summed.items() if key in self._shares]
        return self._prints_with([(entry.weight, entry.share) for entry in summed])

    def _prints_with(self, summed: list[tuple[torch.Tensor, Share]]) -> list[Print]:
        if _may_wait_for_peers():
            return []
        found = list(replicas.at_risk(alive(self._roots)))
        paths = inventory.names() if summed else {}
        for weight, share in summed:
            name = inventory.name_of(weight, paths)
            found.append(Replica(share.ranks, name, weight, weight, key=share.key))
        kept = [replica for replica in found if id(replica.tensor) not in self._left_out_ids]
        return list(replicas.prints(kept))


def _may_wait_for_peers() -> bool:
    """Whether the device may be held up by a message whose other half comes after the block."""
    process = process_record()
    if process is None or process.backlog.device is None:
        return False
    process.backlog.poll(is_users_thread=True)
    with process.job.lock:
        return any(queued.channel.point_to_point for queued in process.backlog)
