"""The patches that tell a step when the program reaches for state that the step has not saved.

They report the first call of a dormant module (see ``inventory.activity``), each use of
``tensor.data``, and the move of an RNN's weights into one block of memory. Only the steps of the
calling thread are told.
"""

from __future__ import annotations

import functools
import os
import threading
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

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        """The weights are about to move to other memory. The result is called when they have."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []


this_thread = _ThisThread()


def install() -> None:
    if not patches.is_new(Patch.ALIASES):
        return
    activity.install()
    activity.on_waking = _note_waking
    patches.replace(Patch.ALIASES, torch.Tensor, "data", lambda _: _DataWatch())
    patches.replace(Patch.ALIASES, nn.RNNBase, "flatten_parameters", _watch_flattening)


def _note_waking(modules: Sequence[nn.Module]) -> None:
    for listener in this_thread.listeners:
        listener.note_waking(modules)


class _DataWatch:
    """Replaces ``Tensor.data``. When read from the class, it gives torch's own descriptor.

    Subclasses of ``Tensor`` recognise the attribute by that descriptor, in ``__torch_function__``.
    """

    @never_compiled
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return _DATA
        alias = _DATA.__get__(tensor)
        if not is_dynamo_compiling():
            for listener in this_thread.listeners:
                if id(tensor) not in listener.unfollowed_ids:
                    listener.note_alias(tensor, alias)
        return alias

    @never_compiled
    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not is_dynamo_compiling():
            for listener in this_thread.listeners:
                if id(tensor) not in listener.unfollowed_ids:
                    listener.note_alias(tensor, None)
        _DATA.__set__(tensor, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is _DATA  # So Dynamo sees no override in a subclass.

    def __hash__(self) -> int:
        return hash(_DATA)


def _watch_flattening(original: Callable[[nn.RNNBase], None]) -> Callable[[nn.RNNBase], None]:
    """Tell the listeners when cuDNN moves an RNN's weights, which would look like a write."""

    @functools.wraps(original)
    @calls_users_code
    def flatten_parameters(self: nn.RNNBase) -> None:
        if is_dynamo_compiling():
            return original(self)
        callbacks = [listener.moving(self.parameters()) for listener in this_thread.listeners]
        original(self)
        for callback in callbacks:
            callback()

    return never_compiled(flatten_parameters)


if hasattr(os, "register_at_fork"):  # A forked child has no part in its parent's steps.
    os.register_at_fork(after_in_child=lambda: this_thread.listeners.clear())
