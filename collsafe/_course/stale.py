"""Notice whether a newcomer's program reads a tensor that its rehearsal has left wrong.

Those are the gradients, and the large outputs of the forward pass. Few loops look at either after
the update, and the log should say that the run may differ only for those that do.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from collsafe._runtime.cpython import frames

__protected__ = True

_CLEARING = frozenset({"zero_", "_foreach_zero_"})
_READING_NO_VALUES = frozenset(
    {"detach_", "requires_grad_", "size", "dim", "numel", "is_complex", "__len__", "__hash__"}
)

_on_read: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For each tensor that is being watched, the function to call."""


class _Stale(torch.Tensor):
    """The class that a tensor has for as long as it is watched."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        is_attribute = name in ("__get__", "__set__") and not isinstance(result, torch.Tensor)
        is_collsafes = frames.module_of(sys._getframe(1)).startswith("collsafe.")
        if is_attribute or is_collsafes or name in _READING_NO_VALUES:
            return result
        for tensor in tree_leaves((args, kwargs)):
            on_read = _release(tensor) if type(tensor) is _Stale else None
            if on_read is not None and name not in _CLEARING:
                on_read()
        return result


def watch(tensor: torch.Tensor | None, on_read: Callable[[], None]) -> None:
    """Call ``on_read`` if the tensor's values are used before ``release_all``."""
    if type(tensor) is torch.Tensor:
        _on_read[tensor] = on_read
        tensor.__class__ = _Stale


def release_all() -> None:
    for tensor in list(_on_read):
        _release(tensor)


def _release(tensor: torch.Tensor) -> Callable[[], None] | None:
    tensor.__class__ = torch.Tensor
    on_read: Callable[[], None] | None = _on_read.pop(tensor, None)
    return on_read
