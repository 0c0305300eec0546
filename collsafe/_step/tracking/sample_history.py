"""For a rescue: the samples of some weights through the last few rounds.

Those are the trained weights that are exposed, sharded or often written to, and a few others.
``value_habits.py`` says what they show.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from collsafe._protocol.messages import Problem
from collsafe._step.inventory import inventory
from collsafe._step.restore.exposed import Exposure
from collsafe._step.restore.samples import Key, Samples
from collsafe._step.tracking.value_habits import (
    SampledRound,
    is_same,
    may_be_perturbed,
)
from collsafe._torch import survey

__protected__ = True

_ROUNDS_KEPT = 4
"""Enough to see a perturbation of every second step being undone."""
_OTHERS_SAMPLED = 8
"""They reveal a swap of all weights through aliases that no look has found yet."""
_MOST_TAKES_PER_LOOK = 256

_requires_grad = operator.attrgetter("requires_grad")
_NOT_TAKEN = Samples()


@dataclass(slots=True)
class _Round:
    """The samples of all weights, as in a ``SampledRound``."""

    updated: Samples
    may_change_early: bool
    by_collectives: Container[torch.Tensor]
    """What collectives wrote to before the loop settled. That lasts, as in local SGD."""
    settled: Samples = _NOT_TAKEN
    last: Samples = _NOT_TAKEN


class SampleHistory:
    """Finds perturbed weights by their values, however they were written to."""

    def __init__(self, is_told: bool) -> None:
        """With ``is_told``, the weights are sound wherever the loop settles."""
        self._is_told = is_told
        self._rounds: deque[_Round] = deque(maxlen=_ROUNDS_KEPT)
        self.written_ids: Collection[int] = ()
        """The weights that the loop is seen to write to."""
        self._exposure: Exposure | None = None
        self._sampled_ids: set[int] = set()
        self._revision: object = None
        self._takes = 0
        """How often samples were taken since the process had something new to train."""

    def _take(self, weights: Sequence[torch.Tensor]) -> Samples:
        revision = inventory.revision()
        self._takes = self._takes + 1 if revision == self._revision else 1
        self._revision = revision
        # A look takes a pass over the modules, so it comes ever more seldom.
        is_look_due = self._takes.bit_count() == 1 or self._takes % _MOST_TAKES_PER_LOOK == 0
        if is_look_due or self._exposure is None:
            trained = list(filter(_requires_grad, weights))
            self._exposure = Exposure(trained)
            others = trained[:: len(trained) // _OTHERS_SAMPLED + 1]
            others += [weight for weight in trained if survey.local_shard(weight) is not weight]
            self._sampled_ids = self._exposure.ids | set(map(id, others))

        self._sampled_ids.update(self.written_ids)
        are_sampled = map(self._sampled_ids.__contains__, map(id, weights))
        return self._exposure.sampler.take(list(itertools.compress(weights, are_sampled)))

    # While the loop runs

    def begin(
        self,
        weights: Sequence[torch.Tensor],
        by_collectives: Container[torch.Tensor],
        is_setup: bool,
    ) -> None:
        """Begin a round. ``by_collectives`` is filled until the loop settles."""
        self._rounds.append(_Round(self._take(weights), is_setup, by_collectives))
        if self._is_told:
            self.settle(None)

    def settle(self, weights: Sequence[torch.Tensor] | None) -> None:
        """None stands for weights that cannot have changed since ``begin``."""
        present = self._rounds[-1]
        if self._is_told or present.settled is _NOT_TAKEN:
            present.settled = present.updated if weights is None else self._take(weights)
        if self._is_told:
            present.updated = present.settled

    def before_update(self, weights: Sequence[torch.Tensor]) -> None:
        self._rounds[-1].last = self._take(weights)

    # When the job must end

    def have_settled_as_updated(self, weight_ids: set[int]) -> bool:
        """Whether the round's early writes are seen to have left the weights as they were."""
        updated = self._rounds[-1].updated.by_key
        settled = self._rounds[-1].settled.by_key
        keys = weight_ids & updated.keys() & settled.keys()
        return bool(keys) and all(is_same(updated[key], settled[key]) for key in keys)

    def may_early_change_have_lasted(self, weight_id: int, had_early_writes: bool) -> bool:
        """Whether the previous round's early writes may have stayed until its update."""
        if len(self._rounds) < 2 or self._rounds[-2].may_change_early:
            return False
        updated, settled, last, _ = self._rounds_of(weight_id, None, is_counted=False)[-2]
        if updated is None:  # Most weights are sampled only after their first round with writes.
            return had_early_writes
        return not is_same(updated, last) and is_same(settled, last)

    def find_perturbed(
        self, roots: Sequence[nn.Module], left_alone: Container[int], counted_ids: Container[int]
    ) -> Problem | None:
        """``counted_ids`` are the weights whose writes in this round were seen, and are sound."""
        weights = [weight for root in roots for weight in root.parameters()]
        self._rounds[-1].last = self._take(weights)

        for weight in weights:
            if id(weight) in left_alone:
                continue
            rounds = self._rounds_of(id(weight), weight, id(weight) in counted_ids)
            if may_be_perturbed(rounds):
                return _changed(inventory.name_of(weight))

        assert self._exposure is not None
        for key, name in self._exposure.sampler.flat_shards(roots, left_alone):
            if may_be_perturbed(self._rounds_of(key, None, is_counted=False)):
                return _changed(name)
        return None

    def _rounds_of(
        self, key: Key, weight: torch.Tensor | None, is_counted: bool
    ) -> list[SampledRound]:
        return [
            SampledRound(
                sampled.updated.by_key.get(key),
                sampled.settled.by_key.get(key),
                sampled.last.by_key.get(key),
                sampled.may_change_early
                or is_counted
                or (weight is not None and weight in sampled.by_collectives),
            )
            for sampled in self._rounds
        ]


def _changed(name: str) -> Problem:
    return Problem(f"{name} has changed since the last update")
