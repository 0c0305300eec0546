"""The attributes of modules that change in place: tensors, arrays, containers and generators.

Objects of other classes are not looked into. A module may refer to a trainer, a logger or a lock,
which are not its own.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from collsafe._step.restore import generators
from collsafe._step.restore.attributes import SavedAttributes
from collsafe._step.restore.tensors import SMALL_BYTES, Held, SavedTensors
from collsafe._torch.device import devices

__protected__ = True

_DICT_CLASSES = frozenset(
    {dict, collections.OrderedDict, collections.defaultdict, collections.Counter}
)
_CONTAINER_CLASSES = _DICT_CLASSES | {list, set, collections.deque}

# A vocabulary or a data set must not cost time in every step, so these bound the work.
_MAX_ITEMS_COPIED = 4096
_MAX_ITEMS_SEARCHED = 64
_MAX_DEPTH = 3


@functools.lru_cache(maxsize=256)
def _can_change(value_class: type) -> bool:
    if value_class in _CONTAINER_CLASSES or value_class is tuple:
        return True
    if issubclass(value_class, torch.Tensor):
        return not issubclass(value_class, nn.Parameter)
    return _is_array_class(value_class) or generators.is_generator_class(value_class)


def _is_array_class(value_class: type) -> bool:
    return value_class is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_worth_a_copy(array: Any) -> bool:
    """False for a large array, and for a view of other memory, such as a file's or a weight's."""
    owner = array if array.base is None else array.base
    is_own = _is_array_class(type(owner)) and owner.flags.owndata
    return bool(is_own and array.flags.writeable and array.nbytes <= SMALL_BYTES)


class _SavedArray:
    """The values of a NumPy array."""

    def __init__(self, array: Any, owner_id: int) -> None:
        self.owner_id = owner_id
        self._array = array
        self._values = array.copy()

    def has_changed(self) -> bool:
        return bool(self._array.tobytes() != self._values.tobytes())

    def restore(self) -> None:
        self._array.flat = self._values


class _SavedContainer:
    """The items of a list, dict, set or deque. If it is very long, only its length is saved."""

    def __init__(self, container: Any, owner_id: int) -> None:
        self.owner_id = owner_id
        self._container = container
        self._length = len(container)
        self._items: list[Any] | None = []
        if self._length:
            self._items = self._list_items() if self._length <= _MAX_ITEMS_COPIED else None

    def _list_items(self) -> list[Any]:
        """The container's items as a list. For a dict, its keys and then its values."""
        if type(self._container) in _DICT_CLASSES:
            return [*self._container, *self._container.values()]
        return list(self._container)

    def has_changed(self) -> bool:
        if len(self._container) != self._length:
            return True
        if self._items is None:
            return False
        return any(map(operator.is_not, self._list_items(), self._items))

    def restore(self) -> None:
        container = self._container
        is_dict = type(container) in _DICT_CLASSES
        if self._items is None:
            while len(container) > self._length and type(container) is not set:
                container.popitem() if is_dict else container.pop()
            return

        container.clear()
        if is_dict:
            for key, value in zip(self._items, self._items[self._length :], strict=False):
                container[key] = value
        elif type(container) is set:
            container.update(self._items)
        else:
            container.extend(self._items)


class SavedContents:
    """The contents of the mutable values among some saved attributes."""

    def __init__(self, attributes: SavedAttributes) -> None:
        self._containers: list[_SavedContainer | _SavedArray] = []
        self._generators: list[tuple[int, object, generators.Generator, Any]] = []
        """For each generator: its module's id, the object, its ``Generator``, and its state."""
        self.held: list[Held] = []

        layout = attributes.layout
        for position in _changeable_positions(attributes):
            module = layout.references[layout.owners[position]]
            self._save(module, layout.names[position], attributes.values[position], _MAX_DEPTH)
        self.tensors = SavedTensors(self.held, "tensor")

    def _save(self, module: weakref.ref[nn.Module], key: str, value: Any, depth: int) -> None:
        value_class = type(value)
        if value_class in _CONTAINER_CLASSES:
            self._containers.append(_SavedContainer(value, id(module())))
        elif issubclass(value_class, torch.Tensor):
            if _is_state(value):
                self.held.append(Held(module, key, value))
            return
        elif _is_array_class(value_class):
            if _is_worth_a_copy(value):
                self._containers.append(_SavedArray(value, id(module())))
            return
        elif value_class is not tuple:
            generator = generators.generator_of(value)
            self._generators.append((id(module()), value, generator, generator.get_state()))
            return

        if depth == 1 or not 0 < len(value) <= _MAX_ITEMS_SEARCHED:
            return
        items = list(value.values() if value_class in _DICT_CLASSES else value)
        classes = set(filter(_can_change, set(map(type, items))))
        for index, item in enumerate(items if classes else ()):
            if type(item) in classes:
                self._save(module, f"{key}[{index}]", item, depth - 1)

    def close(self) -> None:
        """At the block's end, forget the containers that it has not changed. Later changes stay."""
        self._containers = [saved for saved in self._containers if saved.has_changed()]

    def changed_ids(self) -> set[int]:
        """The ids of the modules whose containers have changed, and of the changed flag tensors."""
        owner_ids = {saved.owner_id for saved in self._containers if saved.has_changed()}
        return owner_ids | self.tensors.changed_flag_ids()

    def restore(self, left_alone: Container[int]) -> None:
        for saved in self._containers:
            if saved.owner_id not in left_alone and saved.has_changed():
                saved.restore()
        for owner_id, value, generator, state in self._generators:
            if owner_id not in left_alone and id(value) not in left_alone:
                generator.set_state(state)

        own = [held for held in self.held if id(held.module()) not in left_alone]
        own_ids = {id(held.tensor) for held in own if id(held.tensor) not in left_alone}
        self.tensors.restore({id(held.tensor) for held in self.held} - own_ids)


def _changeable_positions(attributes: SavedAttributes) -> list[int]:
    layout = attributes.layout
    classes = list(map(type, attributes.values))
    cached_classes, positions = layout.cache
    if classes == cached_classes:
        return positions

    changeable = set(filter(_can_change, set(classes)))
    positions = []
    for position, value_class in enumerate(classes):
        if value_class not in changeable:
            continue
        # The tuples and lists of torch's own layers are settings, such as a kernel's size.
        module_class = type(layout.references[layout.owners[position]]())
        is_torchs = module_class.__module__.startswith("torch.nn.")
        is_setting = value_class is tuple or layout.names[position].startswith("_")
        if not (is_torchs and is_setting):
            positions.append(position)
    layout.cache = (classes, positions)
    return positions


def _is_state(tensor: torch.Tensor) -> bool:
    """False for an activation, and for a view of a weight, such as FSDP1 gives each layer."""
    with torch._C.DisableTorchFunction():
        if tensor.requires_grad or isinstance(tensor._base, nn.Parameter):
            return False
    return not (devices.is_lost_by_fork() and devices.is_out_of_reach(tensor))
