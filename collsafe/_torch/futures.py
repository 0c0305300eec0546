"""Which futures stand for a collective. A wait for one begins in C++, and looks like a wait for anything else."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from .._runtime import frames, patches, statements

_of_collectives: weakref.WeakSet[Any] = weakref.WeakSet()


def follow() -> None:
    def wrap(plain: Callable[..., Any]) -> Callable[..., Any]:
        # pybind11 knows this for no override of a Python subclass only by its name and its first argument.
        def get_future(self: Any, *args: Any, **kwargs: Any) -> Any:
            future = plain(self, *args, **kwargs)
            if isinstance(self, dist.Work) or self in _of_collectives:
                _of_collectives.add(future)
            return future

        return functools.wraps(plain)(get_future)

    patches.replace(patches.Patch.WAITS, dist.Work, "get_future", wrap)
    patches.replace(patches.Patch.WAITS, torch._C.Future, "then", wrap)


def is_awaited(frame: FrameType | None) -> bool:
    """Whether the statement that a thread is at, or that called ``wait_all``, is known to wait for such a future."""
    frame = next((each for each in frames.walk(frame) if frames.module_of(each) != "torch.futures"), None)
    if frame is None:
        return False
    known = {id(each) for each in _of_collectives.copy()}
    for name, value, _, _ in statements.operands(frame):
        members: Any = value if type(value) in (list, tuple) else (value,)
        if name == "get_future" or any(id(each) in known or issubclass(type(each), dist.Work) for each in members):
            return True
    return False
