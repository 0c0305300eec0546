"""How often a program has written to each weight, including through ``data``."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from collsafe._step.restore.marks import Marks, form_of, mark_of, version_of
from collsafe._step.restore.tensors import unobserved
from collsafe._step.restore.witnesses import version_counter_of
from collsafe._torch import survey

__protected__ = True

_MAX_ALIASES_PER_WEIGHT = 32


class WriteCounts:
    """The writes to some weights since one moment. It keeps none of their memory alive."""

    def __init__(self, marks: Marks, weights: Sequence[torch.Tensor]) -> None:
        """``marks`` are the weights' present marks."""
        self._marks = marks
        self._ids = list(map(id, weights))
        self._versions = _versions_of(weights)
        self._counters: dict[int, list[torch.Tensor]] = defaultdict(list)
        """By a weight's id: tensors that share the version counters of its latest aliases."""
        self._by_older_aliases: dict[int, int] = defaultdict(int)
        self._former_places: dict[int, list[object]] = defaultdict(list)
        """By a weight's id: its address and its form before each assignment to its ``data``."""

    def note_alias(self, weight: torch.Tensor, alias: torch.Tensor | None) -> None:
        """``alias`` is ``weight.data``, or None if that is about to be assigned to."""
        if survey.is_emptied(weight):
            return
        if alias is None:
            self._former_places[id(weight)].append(_place_and_form(weight))
            return
        counters = self._counters[id(weight)]
        with unobserved():
            counters.append(version_counter_of(alias))
            if len(counters) > _MAX_ALIASES_PER_WEIGHT:
                # Keep the first alias, which the program is the likeliest to have stored.
                self._by_older_aliases[id(weight)] += counters.pop(1)._version

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        """The weights are about to move, which is no write. Call the result when they have."""
        unchanged = [weight for weight in weights if not self.of(weight)]

        def note_moved() -> None:
            self._marks.add(unchanged)
            self._version_by_id.update(
                zip(map(id, unchanged), _versions_of(unchanged), strict=True)
            )

        return note_moved

    def are_all_zero(self, present: Marks) -> bool:
        """A quick test that no weight was written to. A result of False does not prove a write."""
        return not (self._counters or self._former_places) and self._marks.covers(present)

    def of(self, weight: torch.Tensor) -> int:
        key = id(weight)
        count = self._by_older_aliases.get(key, 0)
        count += sum(map(version_of, self._counters.get(key, ())))  # An alias starts at version 0.
        if key in self._former_places:
            places = [*self._former_places[key], _place_and_form(weight)]
            count += sum(itertools.starmap(operator.ne, itertools.pairwise(places)))
        if not self._marks.has_changed(weight):
            return count
        version = mark_of(weight).version
        count += max(version - self._version_by_id.get(key, version), 0)
        return max(count, 1)

    @functools.cached_property
    def _version_by_id(self) -> dict[int, int]:
        return dict(zip(self._ids, self._versions, strict=True))


def _place_and_form(weight: torch.Tensor) -> object:
    return mark_of(weight).place, form_of(weight)


def _versions_of(weights: Sequence[torch.Tensor]) -> list[int]:
    try:
        with torch._C.DisableTorchFunction():
            return list(map(version_of, weights))
    except RuntimeError:  # One of the weights was made in inference mode, and has no version.
        return [mark.version for mark in map(mark_of, weights)]
