"""Which ranks share a weight: by a wrapper, or by the collectives that the step has run."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from collsafe._frameworks import registry
from collsafe._step.inventory import wrappers
from collsafe._step.restore.loop import Sharers
from collsafe._step.restore.part import parameters_of
from collsafe._step.restore.written import Summed, Written
from collsafe._step.tracking.reach import Reach
from collsafe._torch import survey

__protected__ = True


class Sharing:
    """Follows the collectives and the optimizers of one step."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self.written: Written | None = None
        """What collectives have written to. It is made at the first collective."""
        self._has_updated = False
        self.private_optimizers: dict[int, Any] = {}
        """The optimizers that have stepped on weights which no other rank shares, by id."""

    def note_collective(self, tensors: Sequence[torch.Tensor], alike_on: tuple[int, ...]) -> None:
        if self.written is None:
            self.written = self.new_written()
        self.written.add(tensors, alike_on)

    def new_written(self) -> Written:
        terms = self._reach.terms
        # Of two ranks, none gets data from a collective that the other has left out.
        copies_large = terms.may_recover and len(terms.team.ranks) > 2 and not self._has_updated
        return Written(weakref.WeakMethod(self._reach.weights_outside_wrappers), copies_large)

    def begin_update(self) -> None:
        self._has_updated = True
        if self.written is not None:
            self.written.stop_copying_large()

    def summed(self) -> dict[int, Summed]:
        return {} if self.written is None else self.written.summed()

    def outputs_at(
        self, addresses: Container[int]
    ) -> Iterable[tuple[torch.Tensor, torch.Tensor | None]]:
        return () if self.written is None else self.written.outputs_at(addresses)

    def shared_ids(self) -> set[int]:
        """The ids of the shared weights that no wrapper has.

        Those that earlier steps have summed count too, since a step may fail before its sum.
        """
        return {
            *self._reach.loop.summed_ids,
            *self.summed(),
            *map(id, parameters_of(self._reach.target)),
        }

    def sharers_of(self, updater: object) -> Sharers:
        """Who shares the weights of an updater that is not the target's."""
        if id(updater) in self._reach.ignored_ids:
            return []
        if registry.has_own_update(updater):
            return [None]

        weights = survey.parameters_of(updater)
        cache_key = (len(weights), tuple(map(id, self._reach.terms.ignore)))
        cached_key, sharers = self._reach.loop.sharers.get(updater, (None, []))
        if cached_key != cache_key:
            sharers = list(wrappers.sharers_of(weights, self._reach.ignored_ids))
            self._reach.loop.sharers[updater] = (cache_key, sharers)

        if not sharers and self.written is not None:  # The program may sum the gradients by hand.
            wanted = [weight for weight in weights if id(weight) not in self._reach.ignored_ids]
            sharers = list(self.written.sharers_of(wanted))
        if not sharers:
            self.private_optimizers[id(updater)] = updater
        return sharers
