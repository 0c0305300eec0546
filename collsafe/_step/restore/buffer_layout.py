"""Where the buffers of some modules lie, worked out once so that each step can copy them fast."""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from collsafe._step.inventory import inventory
from collsafe._step.inventory.register import are_referred_to
from collsafe._step.restore.marks import Form, whereabouts
from collsafe._step.restore.tensors import SMALL_BYTES, PartCopy, is_freed, location_of
from collsafe._torch import survey
from collsafe._torch.device import memory

__protected__ = True

_Table = Mapping[str, torch.Tensor | None]
_table_of = operator.attrgetter("_buffers")


class Slot(NamedTuple):
    """A name under which a module has registered a buffer."""

    module: weakref.ref[nn.Module]
    key: str
    position: int | None
    """The index among all buffers that are not None. None if this one is."""


class Bundle(NamedTuple):
    """Small buffers of one device and dtype, which a single call of ``torch.cat`` copies."""

    positions: list[int]
    forms: list[Form]
    byte_views: list[torch.Tensor]

    def split(self, copy: torch.Tensor, buffers: Sequence[torch.Tensor]) -> Iterator[PartCopy]:
        """The copy of each buffer, out of one of the bundle. ``buffers`` are by position."""
        copied_bytes = copy.split(list(map(len, self.byte_views)))
        members = zip(self.positions, self.forms, self.byte_views, copied_bytes, strict=True)
        for position, form, byte_view, own_bytes in members:
            values = own_bytes.view(form.dtype).as_strided(form.shape, form.strides)
            yield PartCopy(buffers[position], location_of(byte_view), form, values)


class Layout:
    """How to copy the buffers at some addresses. It is valid for as long as they stay there.

    It keeps the memory of the small buffers alive, but no module and no tensor.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        tables: Sequence[_Table],
        buffers: Sequence[torch.Tensor],
    ) -> None:
        self.holders = list(map(weakref.ref, modules))
        self.signature = _signature(tables, buffers)
        self.slots = list(_slots_of(modules, tables))

        self.unbundled: dict[int, Slot] = {}
        """By position: the buffers that are too large or too unusual for a bundle."""
        small_positions = defaultdict(list)
        for slot in self.slots:
            if slot.position is None:
                continue
            buffer = buffers[slot.position]
            if _can_be_bundled(buffer):
                small_positions[buffer.device, buffer.dtype].append(slot.position)
            else:
                self.unbundled[slot.position] = slot

        self.bundles = []
        for positions in small_positions.values():
            forms = [Form.of(buffers[position]) for position in positions]
            byte_views = [memory.bytes_of(buffers[position]) for position in positions]
            self.bundles.append(Bundle(positions, forms, byte_views))


def _slots_of(modules: Sequence[nn.Module], tables: Sequence[_Table]) -> Iterator[Slot]:
    position = 0
    for module, table in zip(modules, tables, strict=True):
        for key, buffer in table.items():
            if buffer is None:
                yield Slot(weakref.ref(module), key, None)
            else:
                yield Slot(weakref.ref(module), key, position)
                position += 1


def _signature(tables: Sequence[_Table], buffers: Sequence[torch.Tensor]) -> object:
    """A value that is quick to work out, and changes when a layout is no longer valid."""
    with torch._C.DisableTorchFunction():
        return list(map(len, tables)), whereabouts(buffers)


def _can_be_bundled(buffer: torch.Tensor) -> bool:
    if not (type(buffer) is torch.Tensor and survey.is_plain(buffer) and buffer.is_contiguous()):
        return False
    if not 0 < buffer.nbytes <= SMALL_BYTES:
        return False
    return not (buffer.is_conj() or buffer.is_neg() or is_freed(buffer))


_EMPTY = Layout((), (), ())
_recent: deque[Layout] = deque(maxlen=2)
"""The recent layouts, latest first. A step and a rescue may each have their own."""


def layout_of(modules: Sequence[nn.Module]) -> tuple[Layout, list[torch.Tensor]]:
    """The layout of the modules' buffers, and those buffers in the order of its positions."""
    holders = list(filter(_table_of, modules))
    if not holders:
        _recent.appendleft(_EMPTY)  # Push out old layouts, which hold the memory of dead modules.
        return _EMPTY, []

    buffers = inventory.buffers_in(holders)
    signature = _signature(list(map(_table_of, holders)), buffers)
    for layout in list(_recent):  # Copy it, since another thread's step may change it.
        if layout.signature == signature and are_referred_to(holders, layout.holders):
            return layout, buffers

    # Each table is read once, since another thread may change it.
    tables = [dict(holder._buffers.items()) for holder in holders]
    buffers = []
    for table in tables:
        buffers += [buffer for buffer in table.values() if buffer is not None]
    layout = Layout(holders, tables, buffers)
    _recent.appendleft(layout)
    return layout, buffers


_tables_by_root: weakref.WeakKeyDictionary[nn.Module, list[_Table]] = weakref.WeakKeyDictionary()


def storages_of(root: nn.Module) -> list[torch.UntypedStorage]:
    """The memory of the buffers, for those submodules that had any at the first call."""
    tables = _tables_by_root.get(root)
    if tables is None:
        tables = [module._buffers for module in root.modules() if module._buffers]
        _tables_by_root[root] = tables

    storages = []
    for table in tables:
        for buffer in table.values():
            if type(buffer) is torch.Tensor and buffer.layout is torch.strided:
                storages.append(buffer.untyped_storage())
    return storages
