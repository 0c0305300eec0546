"""Evidence of the writes to a tensor that its own version does not count.

``tensor.data`` is an *alias* with a version of its own. A *loan* of the tensor's memory, to NumPy
or through DLPack, has no version at all, so only the values can tell of a write.
"""

from __future__ import annotations

import math

import torch

from collsafe._step.inventory.fingerprints import fingerprints
from collsafe._step.inventory.inventory import PLAIN_CLASSES
from collsafe._step.restore.marks import version_of
from collsafe._step.restore.tensors import unobserved
from collsafe._torch import survey
from collsafe._torch.device import memory

__protected__ = True

_MAX_ALIASES = 16
_MAX_BYTES_READ = 8 << 20
"""Of a larger loan, only an even spread is read. Every step may lend a vast table."""


class Witnesses:
    """Tells whether one tensor has been written to through its aliases or its loans."""

    def __init__(self) -> None:
        self._counters: list[torch.Tensor] = []
        """Tensors that share the version counters of the aliases."""
        self._first_loan: tuple[torch.Tensor, int] | None = None
        """What was lent, and its fingerprint at that time."""
        self._is_write_known = False

    def note_alias(self, alias: torch.Tensor) -> None:
        if self._has_counted_a_write():
            return
        del self._counters[1:-_MAX_ALIASES]  # Keep only the first counter and the latest ones.
        with unobserved():
            self._counters.append(version_counter_of(alias))

    def note_loan(self, lent: torch.Tensor) -> None:
        if self._first_loan is None:
            with unobserved():
                self._first_loan = (lent.detach(), _fingerprint_of(lent))

    def note_write(self) -> None:
        self._is_write_known = True

    def show_a_write(self) -> bool:
        if self._has_counted_a_write():
            return True
        if self._first_loan is None:
            return False
        lent, fingerprint = self._first_loan
        return _fingerprint_of(lent) != fingerprint

    def _has_counted_a_write(self) -> bool:
        """An alias starts at version 0, so any other version means a write."""
        return self._is_write_known or any(map(version_of, self._counters))


def _fingerprint_of(tensor: torch.Tensor) -> int:
    with unobserved():
        all_bytes = memory.bytes_of(tensor)
        # An odd stride comes to each byte of a number in turn.
        stride = math.ceil(len(all_bytes) / _MAX_BYTES_READ) | 1
        return fingerprints([all_bytes[::stride].contiguous()])[0]


def version_counter_of(alias: torch.Tensor) -> torch.Tensor:
    """A tensor with the alias's version, and without its memory, which the program may free."""
    if alias.is_inference():
        # An inference tensor has no version, so assume a write, unless torch would refuse one
        # because inference mode is off.
        return _raised_counter() if torch.is_inference_mode_enabled() else torch.empty(0)
    if type(alias) not in PLAIN_CLASSES or not survey.is_plain(alias):
        return alias
    with torch.inference_mode(False):
        counter = alias.detach()
        torch._C.TensorBase.data.__set__(counter, alias.new_empty(0))  # type: ignore[attr-defined]
    return counter


def _raised_counter() -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu").zero_()
