"""Checks that wait for values on the device.

To read a value from a device holds the host up. So a check is queued with the tensors that it
needs, and all checks are read together. On the CPU a read is free, and each check is made at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from collsafe import finite

Judge = Callable[[list[Any]], object]
"""It is given the values of a check's tensors, once they have been read."""


class _Check(NamedTuple):
    tensors: Sequence[torch.Tensor]
    judge: Judge


class CheckQueue:
    """The checks that have not been made yet."""

    def __init__(self) -> None:
        self._checks: list[_Check] = []

    @property
    def is_empty(self) -> bool:
        return not self._checks

    def add(self, tensors: Sequence[torch.Tensor], judge: Judge) -> None:
        if tensors:
            self._checks.append(_Check(tensors, judge))
        if all(tensor.is_cpu for check in self._checks for tensor in check.tensors):
            self.read()

    def read(self) -> None:
        """Make the queued checks, with one read of the device."""
        checks = self._checks
        self._checks = []
        values = iter(finite.read([tensor for check in checks for tensor in check.tensors]))
        for check in checks:
            check.judge(list(itertools.islice(values, len(check.tensors))))

    def clear(self) -> None:
        self._checks = []
