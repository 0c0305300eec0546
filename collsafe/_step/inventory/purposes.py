"""What a collective is for: the module that issues it, or the parameters that it moves.

Ranks that have taken different branches can meet in collectives that look alike, and only their
purposes tell them apart. A purpose is read from the stack, so it takes no hook on any module.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from types import FrameType
from typing import Any

from torch import nn

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Reader
from collsafe._protocol.ops import NO_PURPOSE, Purpose
from collsafe._protocol.text import clip
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.module_marks import Mark, has_mark
from collsafe._step.inventory import unused
from collsafe._store import lookout
from collsafe._torch.tap import origins

__protected__ = True

_MODULE_CALL = nn.Module._call_impl.__code__
_WRAPPING_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_MAX_PATH_LENGTH = 200
_MAX_MODULES_NAMED = 128
_READING_ERRORS = (AttributeError, KeyError, IndexError, TypeError, ValueError)
"""A framework's private names may change, and that must not end a healthy run."""


class _Model:
    """What is known of a module that was called from outside any other."""

    def __init__(self, root: nn.Module) -> None:
        self.paths = {id(module): plain_path(path) for path, module in root.named_modules()}
        self.has_several_wrappers = len(registry.adapters_beneath(root)) > 1


# All of these are caches, since a purpose is asked for each collective.
_models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
_module_purposes: weakref.WeakKeyDictionary[nn.Module, Purpose] = weakref.WeakKeyDictionary()
_prefixes: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def install() -> None:
    """Have the tap ask for the purpose of each collective, and monitors for unused parameters."""
    lookout.find_unused_parameters = unused.find
    origins.read_purposes_with(_find_reader)


def plain_path(path: str) -> str:
    """A module's or a parameter's path, without the names that wrappers add."""
    names = [name for name in path.split(".") if name not in _WRAPPING_NAMES]
    return clip(".".join(names).removeprefix("module."), _MAX_PATH_LENGTH)


def _find_reader(frame: FrameType) -> origins.PurposeReader | None:
    """Return what reads a purpose from the frames of this frame's function, if they show one."""
    if frame.f_code is _MODULE_CALL:
        return _purpose_of_module
    if has_mark(frame, Mark.REPEATS_COLLECTIVES):
        return lambda _: NO_PURPOSE
    reader = registry.reader_for(f"{frames.module_of(frame)}:{frame.f_code.co_name}")
    if reader is None:
        return None
    return functools.partial(_purpose_in_framework, reader)


def _purpose_in_framework(reader: Reader, frame: FrameType) -> Purpose | None:
    try:
        served = reader(frame)
        if not served.names:
            return None
        prefix = _prefix_of(served.module, frame)
        return _purpose_of_parameters(served.names, prefix, served.unit)
    except _READING_ERRORS:
        return NO_PURPOSE


def _purpose_of_module(call_frame: FrameType) -> Purpose:
    try:
        module = call_frame.f_locals["self"]
        purpose = _module_purposes.get(module)
        if purpose is None:
            model = _model_around(call_frame)
            path = model.paths.get(id(module)) if model else None
            purpose = Purpose((path or type(module).__name__,))
            _module_purposes[module] = purpose
        return purpose
    except _READING_ERRORS:
        return NO_PURPOSE


def _prefix_of(module: Any, frame: FrameType) -> str:
    """The module's path in the whole model, if its parameters' names do not show that.

    When wrappers lie side by side, each names its parameters relative to itself.
    """
    if module is None:
        return ""
    if module not in _prefixes:
        model = _model_around(frame)
        if model is None:
            return ""
        _prefixes[module] = model.paths.get(id(module), "") if model.has_several_wrappers else ""
    return _prefixes[module]


def _model_around(frame: FrameType) -> _Model | None:
    """The outermost module that is being called on this stack."""
    call_frames = [outer for outer in frames.walk(frame) if outer.f_code is _MODULE_CALL]
    if not call_frames:
        return None
    root = call_frames[-1].f_locals["self"]
    if root not in _models:
        _models[root] = _Model(root)
    return _models[root]


@functools.lru_cache(maxsize=4096)
def _purpose_of_parameters(names: tuple[str, ...], prefix: str, unit: str) -> Purpose:
    paths = list(map(plain_path, names))
    if prefix or unit:
        owners = [prefix or plain_path(unit)]
    else:
        owners = [path.rpartition(".")[0] or path for path in paths]
    key = 1 + zlib.crc32(repr((prefix, paths)).encode())  # Add 1, since 0 would mean no key.
    return Purpose(tuple(dict.fromkeys(owners))[:_MAX_MODULES_NAMED], key)
