"""Describe a batch before its step, which may empty it or write to it.

This runs in every step that has ``keep``, so it reads no tensor. It does not use ``_batches.walk``,
which copies a container by means of its class, while a file can hold only the name of that.
"""

from __future__ import annotations

import dataclasses
import enum
import os
import pathlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from collsafe._batches.walk import is_tensor
from collsafe._protocol.text import clip

# It calls the methods of the user's containers.
__protected__ = False

_JSON_TYPES = frozenset({type(None), bool, int, float, str})
_MAX_VALUES = 100_000
"""How many values are looked at one by one. A list of plain values counts as one."""
_MAX_DEPTH = 32
_MAX_NAME_CHARACTERS = 200
_MAX_COPIED_ARRAY_BYTES = 2**20


class Datum(NamedTuple):
    """A tensor, a NumPy array or scalar, or bytes."""

    name: str
    value: Any
    version: int | None = None
    """For a tensor: torch's count of the writes to it."""
    is_watched: bool = True
    """False if a write to it would change what is kept, and would not show."""


class _TooLarge(Exception):
    """A container has more values than are left."""


class Outline:
    """A nest as JSON, apart from its data. Making one never raises an ``Exception``."""

    def __init__(self, nest: object, name: str) -> None:
        self.data: list[Datum] = []
        self.caveats: list[str] = []
        self.nbytes = 0
        """The size of the data."""
        self.tensor_ids: set[int] = set()
        self._values_left = _MAX_VALUES
        self._open_ids: set[int] = set()
        self.tree = self._node(nest, name)

    def _node(self, value: Any, name: str) -> Any:
        if type(value) in _JSON_TYPES:
            return value
        if id(value) in self._open_ids or len(self._open_ids) > _MAX_DEPTH:
            return self._leave_out(name, "it contains itself, or lies too deep")
        self._open_ids.add(id(value))
        try:
            return self._describe(value, name)
        except _TooLarge:
            return self._leave_out(name, f"the batch has more than {_MAX_VALUES:,} parts")
        except Exception as error:
            return self._leave_out(name, f"reading it raises {type(error).__name__}")
        finally:
            self._open_ids.discard(id(value))

    def _describe(self, value: Any, name: str) -> Any:
        if is_tensor(value):
            return self._describe_tensor(value, name)
        if _is_numpy(value):
            return self._describe_array(value, name)
        if isinstance(value, Mapping):
            return self._describe_mapping(value, name)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = dict(zip(value._fields, value, strict=True))
            return self._describe_record("named tuple", value, fields, name)
        if isinstance(value, list):
            return self._items(value, name)
        if isinstance(value, tuple):
            return {"type": "tuple", "items": self._items(value, name)}
        if isinstance(value, set | frozenset):
            return {"type": "set", "items": self._items(value, name)}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._describe_record("dataclass", value, _fields_of(value), name)
        return self._describe_other(value, name)

    def _describe_other(self, value: Any, name: str) -> Any:
        if isinstance(value, bytes | bytearray):
            self.nbytes += len(value)
            return self._add(Datum(name, bytes(value)))
        if isinstance(value, complex):
            return {"type": "complex", "items": [value.real, value.imag]}
        if isinstance(value, pathlib.PurePath):
            return {"type": "path", "text": os.fspath(value)}
        if isinstance(value, enum.Enum):
            return self._node(value.value, name)
        if isinstance(value, int | float | str):
            return value  # JSON takes a subclass for its base.
        if isinstance(value, types.SimpleNamespace) or _is_holder_of_data(value):
            return self._describe_record("object", value, dict(vars(value)), name)
        return self._leave_out(name, f"its class, {type(value).__name__}, cannot be stored")

    def _describe_tensor(self, tensor: Any, name: str) -> Any:
        self.tensor_ids.add(id(tensor))
        if tensor.grad_fn is not None:
            # It would hold its graph, and so any amount of memory. This shares the count of writes.
            tensor = tensor.detach().requires_grad_()
        # An inference tensor has no count, and a step that trains cannot write to it.
        version = None if tensor.is_inference() else tensor._version
        self.nbytes += tensor.numel() * tensor.element_size()
        return self._add(Datum(name, tensor, version))

    def _describe_array(self, array: Any, name: str) -> Any:
        if array.dtype.hasobject:
            return self._node(array.tolist(), name)
        self.nbytes += array.nbytes
        # NumPy does not count writes, and a checksum would take longer than a copy.
        if array.nbytes <= _MAX_COPIED_ARRAY_BYTES:
            return self._add(Datum(name, array.copy()))
        return self._add(Datum(name, array, is_watched=not array.flags.writeable))

    def _describe_mapping(self, mapping: Mapping[Any, Any], name: str) -> Any:
        self._spend(len(mapping))
        items = [
            [self._node(key, f"a key of {name}"), self._node(child, f"{name}[{key!r}]")]
            for key, child in mapping.items()
        ]
        return {"type": "mapping", "class": _class_name(mapping), "items": items}

    def _describe_record(self, kind: str, record: object, fields: dict[str, Any], name: str) -> Any:
        self._spend(len(fields))
        nodes = {key: self._node(child, f"{name}.{key}") for key, child in fields.items()}
        return {"type": kind, "class": _class_name(record), "fields": nodes}

    def _items(self, values: Any, name: str) -> list[Any]:
        if _JSON_TYPES.issuperset(map(type, values)):
            return list(values)
        self._spend(len(values))
        return [self._node(child, f"{name}[{index}]") for index, child in enumerate(values)]

    def _spend(self, count: int) -> None:
        if count > self._values_left:
            raise _TooLarge
        self._values_left -= count

    def _add(self, datum: Datum) -> Any:
        self.data.append(datum)
        return {"type": "datum", "index": len(self.data) - 1}

    def _leave_out(self, name: str, reason: str) -> None:
        self.caveats.append(left_out(name, reason))


def left_out(name: str, reason: str) -> str:
    """The caveat for a value that the entry lacks."""
    return f"{clip(name, _MAX_NAME_CHARACTERS)} is left out, since {reason}."


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, (getattr(numpy, "ndarray", ()), getattr(numpy, "generic", ())))


def _is_holder_of_data(value: object) -> bool:
    """Whether the object has tensors or arrays as attributes, as a batch of a class of its own has.

    A module or a data set may have them too, but is no part of a batch.
    """
    dataset_class = getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
    if callable(value) or isinstance(value, dataset_class):
        return False
    attributes: Iterable[object] = getattr(value, "__dict__", {}).values()
    return any(is_tensor(attribute) or _is_numpy(attribute) for attribute in attributes)


def _fields_of(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that are set, and what ``__post_init__`` has added to them."""
    names = [field.name for field in dataclasses.fields(instance)]
    fields = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return fields | getattr(instance, "__dict__", {})


def _class_name(instance: object) -> str:
    return f"{type(instance).__module__}:{type(instance).__qualname__}"
