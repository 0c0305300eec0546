"""Modules' buffers, saved in every step and put back after a failure."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import torch
from torch import nn

from collsafe._protocol.messages import Problem
from collsafe._step.restore.buffer_layout import layout_of
from collsafe._step.restore.tensors import Held, PartCopy, SavedTensors, is_flag

__protected__ = True


class SavedBuffers(SavedTensors):
    """The buffers of some modules at one moment: their values, and the names that they are under.

    The usual small buffers are copied in bundles, and the base class saves the rest.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._layout, self.tensors = layout_of(modules)
        unbundled = [
            Held(slot.module, slot.key, self.tensors[position])
            for position, slot in self._layout.unbundled.items()
        ]
        super().__init__(unbundled, "buffer")

        self._bundle_copies: list[torch.Tensor] | None
        """None if there was no memory for the copies."""
        try:
            self._bundle_copies = [torch.cat(bundle.byte_views) for bundle in self._layout.bundles]
        except torch.OutOfMemoryError:
            self._bundle_copies = None

    def check(self, left_alone: Container[int], written: Container[torch.Tensor]) -> Problem | None:
        if self._bundle_copies is None:
            return Problem("there was no memory left for a copy of the buffers when the step began")
        return super().check(left_alone, written)

    def rebound_ids(self) -> set[int]:
        """The ids of the modules that now have another tensor under the name of a buffer."""
        return {id(module) for module, _, _ in self._rebound()}

    def changed_flag_ids(self) -> set[int]:
        bundled = self._bundled() if self._bundle_copies is not None else ()
        ids = {id(copy.part) for copy in bundled if copy.is_changed_flag()}
        for module, key, _ in self._rebound():
            present = _buffer_of(module, key)
            if present is not None and is_flag(present):
                ids.add(id(present))
        return ids | super().changed_flag_ids()

    def restore(self, left_alone: Container[int], may_stay_cast: bool = True) -> None:
        """``may_stay_cast`` says that some weights stay changed, and so may have a new dtype."""
        super().restore(left_alone)
        for copy in self._bundled():
            if id(copy.part) not in left_alone:
                copy.restore()
        for module, key, before in self._rebound():
            concerned = (module, before, _buffer_of(module, key))
            if not any(thing is not None and id(thing) in left_alone for thing in concerned):
                _rebind(module, key, before, may_stay_cast)

    def _bundled(self) -> Iterator[PartCopy]:
        """The copy of each buffer that is in a bundle."""
        for bundle, copy in zip(self._layout.bundles, self._bundle_copies or (), strict=True):
            yield from bundle.split(copy, self.tensors)

    def _rebound(self) -> Iterator[tuple[nn.Module, str, torch.Tensor | None]]:
        for slot in self._layout.slots:
            module = slot.module()
            before = None if slot.position is None else self.tensors[slot.position]
            if module is not None and _buffer_of(module, slot.key) is not before:
                yield module, slot.key, before


def _buffer_of(module: nn.Module, key: str) -> torch.Tensor | None:
    return dict(module._buffers.items()).get(key)  # A scripted module's table has no ``get``.


def _rebind(module: nn.Module, key: str, before: torch.Tensor | None, may_stay_cast: bool) -> None:
    """Undo an assignment of another tensor to the buffer's name."""
    present = _buffer_of(module, key)
    if present is None or before is None:
        module._buffers[key] = before
        return
    stays_cast = may_stay_cast and present.dtype != before.dtype
    stays_moved = present.device != before.device
    if present.shape != before.shape or not (stays_cast or stays_moved):
        module._buffers[key] = before
    elif not (present.is_meta or before.is_meta):
        # The module has been moved or cast. Its parameters stay that way, so convert the old buffer
        # too.
        with torch.inference_mode(False):
            module._buffers[key] = before.to(present)
