"""The patches that tell a step when the program reaches for state that the step has not saved.

All steps hear of each use of ``tensor.data``, and of each loan of a tensor's memory to NumPy or
through DLPack. The thread makes no difference, since on a device even a backward pass has its own.

Only the steps of the calling thread hear of the first call of a dormant module (see
``inventory.activity``), and of the move of an RNN's weights into one block of memory.
"""

from __future__ import annotations

import functools
import os
import threading
import types
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from collsafe._runtime import patches
from collsafe._runtime.cpython.interrupt import calls_users_code
from collsafe._runtime.patches import Patch
from collsafe._step.inventory import activity
from collsafe._torch.internals import never_compiled

__protected__ = True

_DATA: Any = torch._C.TensorBase.data


class Listener(Protocol):
    """A step that may still be put back."""

    @property
    def unfollowed_ids(self) -> Container[int]:
        """Tensors whose aliases do not matter. FSDP1 and ZeRO take several for each in a step."""

    def note_waking(self, modules: Sequence[nn.Module]) -> None: ...

    def note_alias(self, tensor: torch.Tensor, alias: torch.Tensor | None) -> None:
        """``alias`` is ``tensor.data``, or None if that is about to be assigned to."""

    def note_loan(self, tensor: torch.Tensor) -> None:
        """Code outside torch is about to get the tensor's memory."""

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        """The weights are about to move to other memory. The result is called when they have."""


_thread_ids: dict[Listener, int] = {}
"""The thread of each listener. Copy it before a loop, since any thread may change it."""


def start_telling(listener: Listener) -> None:
    _thread_ids[listener] = threading.get_ident()


def stop_telling(listener: Listener) -> None:
    _thread_ids.pop(listener, None)


def _own_listeners() -> list[Listener]:
    own_id = threading.get_ident()
    return [listener for listener, thread_id in _thread_ids.copy().items() if thread_id == own_id]


def install() -> None:
    if not patches.is_new(Patch.ALIASES):
        return
    activity.install()
    activity.on_waking = _note_waking
    patches.replace(Patch.ALIASES, torch.Tensor, "data", lambda _: _DataWatch(_DATA))
    autograd = torch._C._autograd
    unwatch = functools.partial(setattr, autograd, "__class__", type(autograd))
    patches.on_removal(Patch.ALIASES, autograd, unwatch)
    autograd.__class__ = _WatchedAutograd
    for name in ("numpy", "__dlpack__"):
        patches.replace(Patch.ALIASES, torch.Tensor, name, _LoanWatch)
    patches.replace(Patch.ALIASES, nn.RNNBase, "flatten_parameters", _watch_flattening)


def _note_waking(modules: Sequence[nn.Module]) -> None:
    for listener in _own_listeners():
        listener.note_waking(modules)


class _Watch:
    """Replaces an attribute of ``Tensor``. When read from the class, it must give torch's own.

    Subclasses of ``Tensor`` recognise the attribute by that, in ``__torch_function__``.
    """

    def __init__(self, original: Any) -> None:
        self._original = original

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original  # So Dynamo sees no override in a subclass.

    def __hash__(self) -> int:
        return hash(self._original)


class _DataWatch(_Watch):
    """Replaces ``Tensor.data``."""

    @never_compiled
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return _DATA
        alias = _DATA.__get__(tensor)
        if not is_dynamo_compiling():
            for listener in tuple(_thread_ids):
                if id(tensor) not in listener.unfollowed_ids:
                    listener.note_alias(tensor, alias)
        return alias

    @never_compiled
    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not is_dynamo_compiling():
            for listener in tuple(_thread_ids):
                if id(tensor) not in listener.unfollowed_ids:
                    listener.note_alias(tensor, None)
        _DATA.__set__(tensor, value)


class _WatchedAutograd(types.ModuleType):
    """The class of ``torch._C._autograd``, through which Dynamo's graphs read ``data``.

    The eager backend runs such a graph as it is, and looks the function up by its name. The
    compiler itself must get torch's own function, or it would not cache its work.
    """

    @property
    @never_compiled
    def _get_data_attr(self) -> Any:
        is_compiling = torch._guards.TracingContext.try_get() is not None
        return vars(self)["_get_data_attr"] if is_compiling else _watched_data_of


@never_compiled
def _watched_data_of(tensor: torch.Tensor) -> Any:
    return tensor.data


class _LoanWatch(_Watch):
    """Replaces a method that lends out a tensor's memory."""

    @never_compiled
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self._original
        if not is_dynamo_compiling():
            for listener in tuple(_thread_ids):
                listener.note_loan(tensor)
        return self._original.__get__(tensor)


def _watch_flattening(original: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
    """Tell the listeners when cuDNN moves an RNN's weights, which would look like a write."""

    @functools.wraps(original)
    @calls_users_code
    def flatten_parameters(self: nn.RNNBase) -> None:
        if is_dynamo_compiling():
            return original(self)
        callbacks = [listener.moving(self.parameters()) for listener in _own_listeners()]
        original(self)
        for callback in callbacks:
            callback()

    return never_compiled(flatten_parameters)


if hasattr(os, "register_at_fork"):  # A forked child has no part in its parent's steps.
    os.register_at_fork(after_in_child=_thread_ids.clear)
