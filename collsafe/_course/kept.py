"""Keep a batch so that it can be given again, although its step may empty it or write to it.

The first giving is of the loader's own batch, as in a plain loop. Small tensors are copied before
that. Copying large ones would slow every step, so that is done only in the first steps, and in a
loop that has been seen to write to them. Otherwise a sample of their values shows a write, even one
that torch does not count, as through ``.data`` or NumPy.

This module does not import torch.
"""

from __future__ import annotations

import sys
from typing import Any

from collsafe._batches import copies, walk

__protected__ = False

_SMALL_BYTES = 256 * 1024
_VALUES_IN_SAMPLE = 251
"""A prime, so that the sample does not come from the same column of each row."""
_STEPS_WITH_COPIES = 2


class _KeptValues:
    """One tensor or array of a batch."""

    def __init__(self, values: Any, copies_large: bool) -> None:
        self._values = values
        self._is_tensor = walk.is_tensor(values)
        self._form = self._present_form()
        self._is_strided = not self._is_tensor or _is_strided(values)
        size = values.nbytes if self._is_strided else 0
        self.is_large = size > _SMALL_BYTES
        self.is_on_host = not self._is_tensor or values.is_cpu
        self.device_bytes = 0 if self.is_on_host else size
        self._copy: Any = None
        self._sample: Any = None
        if copies_large or not self.is_large:
            self._copy = copies.with_own_memory(values)
        else:
            self._sample = _sample_of(values)

    def _present_form(self) -> object:
        values = self._values
        if not self._is_tensor:
            return values.shape
        return None if values.is_inference() else values._version

    def was_written(self, reads_values: bool) -> bool:
        if self._present_form() != self._form:
            return True
        if not (reads_values and self._is_strided):
            return False
        if self._copy is None:
            return not _are_same(_sample_of(self._values), self._sample)
        return not _are_same(self._values, self._copy)

    def shows_write(self) -> bool:
        """As far as a healthy step can afford to look."""
        return self.was_written(reads_values=self.is_on_host and self._copy is not None)

    def is_lost(self, reads_values: bool) -> bool:
        return self._copy is None and self.was_written(reads_values)

    def as_fetched(self) -> Any:
        values = self._values
        if self._copy is not None and self.was_written(reads_values=True):
            return copies.with_own_memory(self._copy)
        if self._is_tensor and values.requires_grad and values.is_leaf:
            # The step may read the gradient of its input, to which a second pass would add.
            values.grad = None
        return values


class FetchedBatch:
    """The batch as it was fetched."""

    def __init__(self, batch: Any, copies_large: bool) -> None:
        self._unused = [batch]
        self._kept: dict[int, _KeptValues] = {}
        """By the id of the tensor or array, which may be in several fields."""

        def keep(values: Any) -> Any:
            if id(values) not in self._kept:
                self._kept[id(values)] = _KeptValues(values, copies_large)
            return values

        self._outline = copies.rebuilt(batch, keep)
        """The same tensors, in containers that no step has seen."""
        self.device_bytes = sum(kept.device_bytes for kept in self._kept.values())

    def give(self) -> Any:
        if self._unused:
            return self._unused.pop()
        by_id = {key: kept.as_fetched() for key, kept in self._kept.items()}
        return copies.rebuilt(self._outline, lambda values: by_id.get(id(values), values))

    def has_written_large(self) -> bool:
        return any(kept.is_large and kept.shows_write() for kept in self._kept.values())

    def is_lost(self, reads_values: bool) -> bool:
        """Whether something has been written to of which there is no copy."""
        return any(kept.is_lost(reads_values) for kept in self._kept.values())


class BatchKeeper:
    """Keeps the batches of one loop, and learns whether the large ones need copies."""

    def __init__(self) -> None:
        self._has_seen_write = False
        self._step_count = 0

    def keep(self, batch: Any) -> FetchedBatch:
        return FetchedBatch(batch, self._has_seen_write or self._step_count < _STEPS_WITH_COPIES)

    def learn_from(self, batches: list[FetchedBatch]) -> None:
        """Call it after a step, with its batch and the one before, which a loader may refill."""
        self._step_count += 1
        if not self._has_seen_write:
            self._has_seen_write = any(batch.has_written_large() for batch in batches)


def _is_strided(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_odd = tensor.is_nested or tensor.is_meta or hasattr(tensor, "__tensor_flatten__")
    return tensor.layout is torch.strided and not is_odd


def _sample_of(values: Any) -> Any:
    if not walk.is_tensor(values):
        return values.flat[:: max(1, values.size // _VALUES_IN_SAMPLE)]
    # All dimensions in the order of their strides can usually be viewed as one, with no copy.
    order = sorted(range(values.ndim), key=values.stride, reverse=True)
    flat = values.detach().permute(order).reshape(-1)
    return flat[:: max(1, len(flat) // _VALUES_IN_SAMPLE) | 1].clone()


def _are_same(values: Any, other: Any) -> bool:
    if not walk.is_tensor(values):
        return bool(values.tobytes() == other.tobytes())
    if values.shape != other.shape or values.device != other.device:
        return False
    return bool(values.equal(other) or ((values == other) | (other != other)).all())
