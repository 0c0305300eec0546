"""Turn an outline's tree back into a batch.

A tree names classes, and the file may come from anyone. So no module is imported for a name, and
no constructor is called that the file chooses. A container gets its own class only if the program
has that already, and if the class is a plain record. Otherwise it gets a look-alike.
"""

from __future__ import annotations

import collections
import dataclasses
import pathlib
import sys
import types
from collections.abc import Sequence
from typing import Any

__protected__ = False

_MAPPINGS_OF_TRANSFORMERS = (
    "transformers.tokenization_utils_base:BatchEncoding",
    "transformers.feature_extraction_utils:BatchFeature",
)


class Fields(dict[Any, Any]):
    """Stands for a mapping of another class. Many of those offer their items as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def rebuilt(node: Any, data: Sequence[Any]) -> Any:
    """The value that the node describes, with the items of ``data`` in their places."""
    if isinstance(node, list):
        return [rebuilt(item, data) for item in node]
    if not isinstance(node, dict):
        return node

    match node["type"]:
        case "datum":
            return data[node["index"]]
        case "path":
            return pathlib.Path(node["text"])
        case "complex":
            return complex(*node["items"])
        case "tuple":
            return tuple(rebuilt(node["items"], data))
        case "set":
            return set(map(_hashable, rebuilt(node["items"], data)))
        case "mapping":
            items = {_hashable(key): value for key, value in rebuilt(node["items"], data)}
            return _mapping(node["class"], items)
        case "named tuple":
            return _named_tuple(node["class"], _fields(node, data))
        case "dataclass":
            return _dataclass(node["class"], _fields(node, data))
        case "object":
            return types.SimpleNamespace(**_fields(node, data))
        case unknown:
            raise ValueError(f"it has a value of the unknown type {unknown!r}")


def _fields(node: dict[str, Any], data: Sequence[Any]) -> dict[str, Any]:
    return {name: rebuilt(child, data) for name, child in node["fields"].items()}


def _hashable(key: Any) -> Any:
    return frozenset(key) if isinstance(key, set) else key


def _mapping(class_name: str, items: dict[Any, Any]) -> Any:
    if class_name == "builtins:dict":
        return items
    original = _loaded_class(class_name) if class_name in _MAPPINGS_OF_TRANSFORMERS else None
    return (original or Fields)(items)


def _named_tuple(class_name: str, fields: dict[str, Any]) -> Any:
    original = _loaded_class(class_name)
    if original is None or getattr(original, "_fields", None) != tuple(fields):
        # ``rename`` replaces any name that is not a plain identifier.
        make_class: Any = collections.namedtuple
        original = make_class("Batch", list(fields), rename=True)
    return tuple.__new__(original, fields.values())


def _dataclass(class_name: str, fields: dict[str, Any]) -> Any:
    original = _loaded_class(class_name)
    if original is None or not _takes_plainly(original, fields):
        return types.SimpleNamespace(**fields)
    instance = object.__new__(original)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)  # It may be frozen.
    return instance


def _takes_plainly(candidate: Any, fields: dict[str, Any]) -> bool:
    """Whether it is a dataclass that can be given these fields with none of its code running."""
    if not dataclasses.is_dataclass(candidate) or candidate.__new__ is not object.__new__:
        return False
    for name in fields:
        member = getattr(candidate, name, None)
        is_slot = isinstance(member, types.MemberDescriptorType)
        if name.startswith("__") or (hasattr(member, "__set__") and not is_slot):
            return False
    return True


def _loaded_class(class_name: str) -> Any:
    """The class, if the program has it and nothing runs when an instance is freed. Else None."""
    module_name, _, qualified_name = class_name.partition(":")
    found: object = sys.modules.get(module_name)
    for part in qualified_name.split("."):
        # ``getattr`` on a module may import.
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and not hasattr(found, "__del__"):
        return found
    return None
