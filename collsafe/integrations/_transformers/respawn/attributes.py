"""Copy the state of an object that has no method for that, such as a callback.

Its state is those of its attributes that are data. A file, a connection or a progress bar is not,
and a newcomer has its own.
"""

from __future__ import annotations

import collections
import enum
import functools
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from collsafe._respawn.frozen import size_of
from collsafe._runtime.cpython import frames
from collsafe._step.restore import generators
from collsafe._torch import survey

_MAX_PICKLE_BYTES = 2**20
_MAX_TENSOR_BYTES = 256 * 2**20
"""For one attribute. Each mark has a copy, and a sound run must still fit."""
_MAX_DEPTH = 2

_SIMPLE_TYPES = frozenset({bool, int, float, str, type(None)})
_CONTAINERS = (dict, list, set, collections.deque)
_VALUES = (
    *_CONTAINERS,
    *(tuple, frozenset, bytes, range, complex, enum.Enum, pathlib.PurePath, types.SimpleNamespace),
    *(numpy.generic, numpy.ndarray, numpy.dtype, torch.dtype, torch.device),
)
_NAMED_IN_A_PICKLE = (type, types.FunctionType, types.BuiltinFunctionType)


_Slot = tuple[type, str]
"""An attribute: the class of its owner, and its name."""


class Foreign(NamedTuple):
    """What an object may refer to, and is copied in another way: the model, the trainer, ..."""

    ids: Collection[int] = ()
    storages: Collection[int] = ()
    """The addresses of the weights, of which an attribute may be a view."""


@dataclass
class Saved:
    """An object's attributes, by name. It shares them with the object, until it is frozen."""

    data: dict[str, Any] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    """Of those that have a ``state_dict``."""
    helpers: dict[str, Saved] = field(default_factory=dict)
    """Of those whose class is the user's."""
    others: list[str] = field(default_factory=list)
    too_large: list[str] = field(default_factory=list)


class _TooLarge(Exception):
    """An attribute is data, but too much to copy in each step."""


class Attributes:
    """Gives one object the two methods by which any other state is copied."""

    def __init__(
        self,
        owner: object,
        foreign: Foreign,
        takes: Callable[[str, object], bool] = lambda name, value: True,
        max_bytes: int = _MAX_TENSOR_BYTES,
    ) -> None:
        """``takes`` chooses among the owner's own attributes."""
        self._owner = owner
        self._foreign = foreign
        self._takes = takes
        self._max_bytes = max_bytes
        self._too_large: dict[_Slot, bool] = {}
        """What need not be measured again, each with whether it has a ``state_dict``."""
        self._inputs: Collection[_Slot] = ()
        self.state_dict()
        # Data that are so large from the start are an input, such as the texts of an evaluation.
        self._inputs = {slot for slot, is_state in self._too_large.items() if not is_state}
        self.lacking: list[str] = []
        """The attributes that the latest ``load_state_dict`` could not supply."""

    def state_dict(self) -> Saved:
        return self._save(self._owner, depth=0)

    def _save(self, owner: object, depth: int) -> Saved:
        saved = Saved()
        for name, value in vars(owner).items():
            if depth == 0 and not self._takes(name, value):
                continue
            slot = (type(owner), name)
            if type(value) in _SIMPLE_TYPES:
                saved.data[name] = value
            elif id(value) in self._foreign.ids or slot in self._inputs:
                continue
            elif slot in self._too_large:
                saved.too_large.append(name)
            else:
                try:
                    self._add(saved, name, value, depth)
                except _TooLarge:
                    self._too_large[slot] = has_state(value)
                    saved.too_large.append(name)
        return saved

    def _add(self, saved: Saved, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Dataset | DataLoader | types.MethodType | types.FunctionType):
            return
        if has_state(value):
            state = value.state_dict()
            if self._is_data(state):
                saved.states[name] = state
                return
        elif (
            _is_users(type(value).__module__)
            and hasattr(value, "__dict__")
            and not _is_value(value)
        ):
            if depth < _MAX_DEPTH:
                saved.helpers[name] = self._save(value, depth + 1)
                return
        elif self._is_data(value):
            saved.data[name] = value
            return
        saved.others.append(name)

    def _is_data(self, value: object) -> bool:
        if not _is_value(value):
            return False
        try:
            _Examiner(self._foreign, self._max_bytes).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return False
        return True

    def load_state_dict(self, saved: Saved) -> None:
        self.lacking = []
        self._load(self._owner, saved, type(self._owner).__name__, depth=0)

    def _load(self, owner: object, saved: Saved, path: str, depth: int) -> None:
        table = vars(owner)
        known = {*saved.data, *saved.states, *saved.helpers, *saved.others, *saved.too_large}
        present_data = self._save(owner, depth).data.keys()
        for name in present_data - known:
            del table[name]  # It was set after the mark.
        for name, value in saved.data.items():
            if not _refill(table.get(name), value):
                table[name] = value

        absent = [name for name in known - saved.data.keys() if table.get(name) is None]
        stale = present_data & saved.others  # As a list that has since been given a file.
        self.lacking += [f"{path}.{name}" for name in sorted({*absent, *stale, *saved.too_large})]
        for name, state in saved.states.items():
            if name not in absent:
                table[name].load_state_dict(state)
        for name, inner in saved.helpers.items():
            if name not in absent:
                self._load(table[name], inner, f"{path}.{name}", depth + 1)


def has_state(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def _is_value(value: object) -> bool:
    return isinstance(value, (*_VALUES, torch.Tensor)) or generators.is_generator_class(type(value))


@functools.cache
def _is_users(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return bool(file and "-packages" not in file and frames.is_users_file(file))


def _refill(present: Any, value: Any) -> bool:
    """Put the value into the object that is there, which the program may refer to elsewhere."""
    if type(present) is not type(value):
        return False
    if generators.is_generator_class(type(value)):
        generators.generator_of(present).set_state(generators.generator_of(value).get_state())
        return True
    if not isinstance(value, _CONTAINERS):
        return False
    present.clear()
    if isinstance(value, dict):
        for key, item in value.items():
            present[key] = item
    elif isinstance(value, set):
        present.update(value)
    else:
        present.extend(value)
    return True


class _Scales:
    """A file that keeps nothing, and raises once it has been given too much."""

    def __init__(self) -> None:
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MAX_PICKLE_BYTES:
            raise _TooLarge


class _Examiner(pickle.Pickler):
    """Raises unless a value is data throughout. A pickler walks large containers quickly."""

    def __init__(self, foreign: Foreign, max_bytes: int) -> None:
        super().__init__(_Scales(), pickle.HIGHEST_PROTOCOL)
        self._foreign = foreign
        self._room = max_bytes

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._foreign.ids or isinstance(value, nn.Module | nn.Parameter):
            raise pickle.PicklingError
        if isinstance(value, torch.Tensor):
            self._weigh(value)
            return int, ()
        if generators.is_generator_class(type(value)):
            return int, ()
        if isinstance(value, (*_VALUES, *_NAMED_IN_A_PICKLE)) or _is_users(type(value).__module__):
            return NotImplemented
        raise pickle.PicklingError

    def _weigh(self, tensor: torch.Tensor) -> None:
        if not survey.is_plain(tensor):
            raise pickle.PicklingError
        if tensor.numel() and tensor.untyped_storage().data_ptr() in self._foreign.storages:
            raise pickle.PicklingError
        self._room -= size_of([tensor])
        if self._room < 0:
            raise _TooLarge
