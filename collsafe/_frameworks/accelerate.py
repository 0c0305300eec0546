"""Accelerate: the count of micro-batches in an ``Accelerator``, and the state of its loaders.

This module must not import torch, since ``import collsafe`` imports it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from collsafe._frameworks.interface import CountListener, Driver, class_named
from collsafe._protocol.facts import BACKWARD, UPDATED
from collsafe._protocol.messages import Fact
from collsafe._runtime import patches

__protected__ = True

_ACCELERATOR = "accelerate.accelerator:Accelerator"
_GRADIENT_STATE = "accelerate.state:GradientState"
_LOADER = "accelerate.data_loader:DataLoaderStateMixin"
_UNSUPPORTED_TYPES = ("MEGATRON_LM", "XLA")

_COUNTED = Fact("counted by the accelerator")
"""``accumulate()`` was called inside the block."""


class Accelerate(Driver):
    """An ``Accelerator``. Its attribute ``step`` counts the calls of ``accumulate()``."""

    _counts_at_exit: ClassVar[weakref.WeakKeyDictionary[Any, int]] = weakref.WeakKeyDictionary()
    """By accelerator: its count at the exit of its last block."""
    _open_pieces: ClassVar[int] = 0
    """How many contexts of ``amid_micro_batch`` are open."""

    @staticmethod
    def is_driver(target: object) -> bool:
        accelerate = sys.modules.get("accelerate")
        return accelerate is not None and isinstance(target, accelerate.Accelerator)

    @staticmethod
    def means_all_ranks(target: object) -> bool:
        accelerate = sys.modules.get("accelerate")
        if accelerate is None:
            return False
        return isinstance(target, accelerate.PartialState | accelerate.state.AcceleratorState)

    @staticmethod
    def follow(listener: CountListener) -> None:
        accelerator_class = class_named(_ACCELERATOR)
        if accelerator_class:
            wrap = functools.partial(_watch_accumulate, listener=listener)
            patches.replace(patches.Patch.ACCUMULATE, accelerator_class, "accumulate", wrap)

    @staticmethod
    @contextlib.contextmanager
    def amid_micro_batch() -> Iterator[None]:
        # All accelerators share this state, which is empty until the first one is made. While its
        # ``sync_gradients`` is false, their optimizers and engines take no step.
        state_class = class_named(_GRADIENT_STATE)
        shared = {"sync_gradients": True}
        if state_class and state_class._shared_state:
            shared = state_class._shared_state

        did_sync = shared["sync_gradients"]
        shared["sync_gradients"] = False
        Accelerate._open_pieces += 1
        try:
            yield
        finally:
            Accelerate._open_pieces -= 1
            shared["sync_gradients"] = did_sync

    @staticmethod
    def announce_no_update() -> Callable[[], None]:
        # A loop reads ``sync_gradients`` to learn whether its step has updated. The change must be
        # taken back, since a loop without ``accumulate()`` never sets the flag, and its optimizer
        # would never step again.
        state_class = class_named(_GRADIENT_STATE)
        if not (state_class and state_class._shared_state):
            return lambda: None
        patches.replace(patches.Patch.ACCUMULATE, state_class, "__setattr__", _watch_setting)
        shared = state_class._shared_state
        if _Announcement.value_before is None:
            _Announcement.value_before = shared["sync_gradients"]
        shared["sync_gradients"] = False

        def take_back() -> None:
            if _Announcement.value_before is not None and shared:
                shared["sync_gradients"] = _Announcement.value_before
            _Announcement.value_before = None

        return take_back

    def members(self) -> list[object]:
        engine_wrapper = getattr(self.driver, "deepspeed_engine_wrapped", None)
        if engine_wrapper:
            return [engine_wrapper.engine]
        return [*self.driver._models, *self.driver._optimizers]

    def other_state(self) -> list[object]:
        scalers = [] if self.driver.scaler is None else [self.driver.scaler]
        return [*self.driver._schedulers, *scalers, *self.driver._custom_objects]

    def count(self) -> tuple[int, bool]:
        return self.driver.step, self.driver.gradient_state.sync_gradients

    def set_count(self, count: tuple[int, bool]) -> None:
        self.driver.step, self.driver.gradient_state.sync_gradients = count
        self._counts_at_exit[self.driver] = self.driver.step

    def limit(self) -> str:
        distributed_type = self.driver.distributed_type.name
        if distributed_type in _UNSUPPORTED_TYPES:
            return f"a step under {distributed_type} cannot be put back"
        return ""

    def save(self) -> None:
        self._at_entry: int = self.driver.step
        self._at_last_exit = self._counts_at_exit.get(self.driver, max(0, self._at_entry - 1))

    def end(self) -> None:
        self._counts_at_exit[self.driver] = self.driver.step

    def facts(self) -> Iterator[Fact]:
        if self.driver.step != self._at_entry:
            yield _COUNTED

    def discard(self, facts: Collection[Fact]) -> None:
        if UPDATED in facts:
            self.driver.step = 0
            return

        # accumulate() may be around the block, and then it had already counted this micro-batch at
        # the entry. The count at the entry is then one more than at the last exit, or 0 if the
        # micro-batch ends a window or an epoch.
        count = self._at_entry
        if _COUNTED not in facts and self._at_entry in (self._at_last_exit + 1, 0):
            count = self._at_last_exit
        if BACKWARD in facts:  # The whole window is lost.
            count -= count % self.driver.gradient_accumulation_steps
        self.driver.step = count

    def rewind(self) -> None:
        self.driver.step = self._at_entry
        self._counts_at_exit[self.driver] = self._at_entry


def _watch_accumulate(original: Callable[..., Any], listener: CountListener) -> Callable[..., Any]:
    @functools.wraps(original)
    def accumulate(self: Any, *models: Any) -> Any:
        listener(self, functools.partial(setattr, self, "step", self.step))
        if Accelerate._open_pieces:
            # This leaves out ``no_sync`` too, under which FSDP would keep whole gradients just when
            # memory is short.
            return contextlib.nullcontext()
        return original(self, *models)

    return accumulate


class _Announcement:
    """What ``sync_gradients`` was before ``announce_no_update``, until anybody sets it anew."""

    value_before: bool | None = None


def _watch_setting(original: Callable[..., None]) -> Callable[..., None]:
    def set_attribute(self: object, name: str, value: object) -> None:
        if name == "sync_gradients":
            _Announcement.value_before = None
        original(self, name, value)

    return set_attribute


class LoaderState:
    """The state by which an Accelerate loader marks an epoch's end, where the window is closed.

    For an iterable of any other kind, this class does nothing.
    """

    def __init__(self, iterable: object) -> None:
        self._loader: Any = None
        inside_tqdm = getattr(iterable, "iterable", None)
        for candidate in (iterable, inside_tqdm):
            if isinstance(candidate, class_named(_LOADER)):
                self._loader = candidate
                break

    @property
    def at_last_batch(self) -> bool:
        """Whether the loader is at its last batch.

        If ranks differed on this, one would average its gradients while others accumulate.
        """
        return self._loader is not None and bool(self._loader.end_of_dataloader)

    @at_last_batch.setter
    def at_last_batch(self, value: bool) -> None:
        if self._loader is None:
            return
        gradient_state = self._loader.gradient_state
        if self._loader not in gradient_state.dataloader_references:
            # The loader has run out and signed off, and this rank goes on with padding.
            gradient_state._add_dataloader(self._loader)
        self._loader.end_of_dataloader = value

    def finish(self) -> None:
        """Sign the loader off. It does that by itself only if it is read to its end."""
        if self._loader is None:
            return
        if self._loader.gradient_state.active_dataloader is self._loader:
            self._loader.end()
