"""Merge a number that each piece has given, such as its loss, into that of the whole batch.

A number may be a mean over rows or labels, a sum, or something that pieces cannot give at all, as a
contrastive loss is. A *rule* says how to merge the pieces' numbers. The right rule gives the same
result however the batch is cut, and a wrong one does not. So two cuts are compared.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from collsafe._batches.weighting import Basis, Weighting

_ROUNDING = 1e-5
"""A rule that comes this close needs no rival."""
_TOLERANCE = 2e-3
"""Room for the kernels of a device, which round otherwise for another number of rows."""
_TOLERANCE_IN_16_BITS = 2e-2


class Extreme(enum.Enum):
    """The rule for a number that is the greatest or the least over the rows."""

    MAX = enum.auto()
    MIN = enum.auto()


Rule = Weighting | Extreme
SUM = Weighting(Basis.NOTHING)


@dataclass
class Numbers:
    """What the pieces of one cut have given. Repeats are not among them."""

    shares: Mapping[Weighting, Sequence[float]]
    """Each piece's share, under each weighting that may be the right one."""
    values: dict[Hashable, dict[int, Any]] = field(default_factory=dict)
    """By a number's name and a piece's index. Not every piece need give every number."""
    likely_rules: dict[Hashable, Rule] = field(default_factory=dict)
    """For the numbers that the program has said something about."""

    @property
    def piece_count(self) -> int:
        return len(next(iter(self.shares.values())))

    def add(self, name: Hashable, piece_index: int, value: Any) -> None:
        self.values.setdefault(name, {})[piece_index] = value

    def rules_for(self, name: Hashable) -> list[Rule]:
        """The likeliest first."""
        likely = [self.likely_rules[name]] if name in self.likely_rules else []
        return [*likely, *self.shares]

    def merged(self, name: Hashable, rule: Rule) -> Any:
        values = self.values[name]
        if self.piece_count == 1:
            return values[0]
        if isinstance(rule, Extreme):
            return (max if rule is Extreme.MAX else min)(values.values())
        if rule == SUM:
            return sum(values.values())
        shares = self.shares[rule]
        total = sum(shares[index] for index in values)
        if not total:
            return next(iter(values.values()))
        # A piece with no share may have given NaN.
        counted = [index for index in values if shares[index]]
        return sum(values[index] * (shares[index] / total) for index in counted)


def rule_of(name: Hashable, numbers: Numbers, other: Numbers) -> Rule | None:
    """The rule under which two cuts of one batch agree on a number, or None. Reads the device."""
    if name not in other.values:
        return None
    rules = numbers.rules_for(name)
    if other.piece_count > 1:
        rules = [rule for rule in rules if rule in other.rules_for(name)]
    values = list(numbers.values[name].values())
    results = [(numbers.merged(name, rule), other.merged(name, rule)) for rule in rules]
    distances = [_distance(first, second, values) for first, second in results]
    for limit in (_ROUNDING, min(*distances, _tolerance(values[0]))):
        for rule, distance in zip(rules, distances, strict=True):
            if distance <= limit:
                return rule
    is_nonfinite = not any(math.isfinite(_size(result)) for result in results[0])
    return rules[0] if is_nonfinite else None  # Then so is the whole batch's number.


def is_repeatable(name: Hashable, numbers: Numbers, other: Numbers) -> bool:
    """Whether two runs of one cut agree on a number, piece by piece. Reads the device."""
    values = numbers.values[name]
    others = other.values.get(name, {})
    return values.keys() == others.keys() and all(
        _distance(values[index], others[index], ()) <= _ROUNDING for index in values
    )


def _distance(first: Any, second: Any, terms: Sequence[Any]) -> float:
    """Relative to the terms too, since a mean of large ones may be near 0 by chance."""
    sizes = [_size(number) for number in (first, second, *terms)]
    if not math.isfinite(sizes[0] + sizes[1]):
        return math.inf
    return _size(first - second) / (max(filter(math.isfinite, sizes)) or 1)


def _size(number: Any) -> float:
    return float(torch.as_tensor(number).detach().abs().max())


def _tolerance(value: Any) -> float:
    is_narrow = isinstance(value, torch.Tensor) and value.element_size() <= 2
    return _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
