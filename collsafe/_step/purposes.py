"""What a collective is for, read from the stack that issues it. So it takes no hook on any module."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Iterable
from types import CodeType, FrameType

from torch import nn

from .._protocol.ops import NO_PURPOSE, Purpose
from .._protocol.text import clip
from .._runtime import frames
from .._torch import traffic
from . import framework
from .framework import Reader

_CALL = nn.Module._call_impl.__code__
_WRAPPING = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_MAX_MODULES = 128
_MAX_CODES = 100_000
_readers: dict[int, tuple[CodeType, Reader | None]] = {}
"""By the code's id, since its own hash is slow. Holding it keeps the id from passing to another."""


class _Model:
    """A module that was called from outside any other."""

    def __init__(self, root: nn.Module) -> None:
        self.paths = {id(module): plain_path(path) for path, module in root.named_modules()}
        self.has_several_wrappers = len(framework.beneath(root)) > 1


_models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()


def install() -> None:
    traffic.purpose_of = _purpose_of


def _reader_for(frame: FrameType) -> Reader | None:
    if len(_readers) > _MAX_CODES:
        _readers.clear()
    name = f"{frames.module_of(frame)}:{frame.f_code.co_name}"
    found = next((kind.serves[name] for kind in framework.known() if name in kind.serves), None)
    _readers[id(frame.f_code)] = frame.f_code, found
    return found


def _purpose_of(frame: FrameType | None) -> Purpose:
    innermost = outermost = serving = None
    while frame is not None:
        if (code := frame.f_code) is _CALL:
            innermost, outermost = innermost or frame, frame
        elif serving is None and innermost is None:
            known = _readers.get(id(code))
            if reader := known[1] if known else _reader_for(frame):
                serving = reader, frame
        frame = frame.f_back
    try:
        model = outermost and _model(outermost.f_locals["self"])
        if serving is not None and (served := serving[0](serving[1])).names:
            # Wrappers that lie side by side each count their names from themselves.
            place = model.paths.get(id(served.module), "") if model and model.has_several_wrappers else ""
            return _serving(served.names, place, served.unit)
        if model is None or innermost is None:
            return NO_PURPOSE
        module = innermost.f_locals["self"]
        return Purpose((model.paths.get(id(module)) or type(module).__name__,))
    except (AttributeError, KeyError, IndexError, TypeError, ValueError):
        return NO_PURPOSE  # A framework's private names may change, and that must not end a healthy run.


def _model(root: nn.Module) -> _Model:
    if (found := _models.get(root)) is None:
        found = _models[root] = _Model(root)
    return found


def plain_path(path: str) -> str:
    """Without the parts that wrappers add."""
    return clip(".".join(part for part in path.split(".") if part not in _WRAPPING).removeprefix("module."), 200)


@functools.lru_cache(maxsize=4096)
def _serving(names: tuple[str, ...], place: str, unit: str) -> Purpose:
    plain = list(map(plain_path, names))
    owners: Iterable[str] = [place or plain_path(unit)] if place or unit else (e.rpartition(".")[0] or e for e in plain)
    return Purpose(tuple(dict.fromkeys(owners))[:_MAX_MODULES], 1 + zlib.crc32(repr((place, plain)).encode()))
