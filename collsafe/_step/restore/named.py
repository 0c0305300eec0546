"""The user's ``restore=``: more things for a skip or a retry to put back.

They are copied whole when the block begins. This module imports torch only inside functions.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from collsafe._protocol.causes import message_of
from collsafe._protocol.facts import LOST, UPDATED
from collsafe._protocol.messages import Fact
from collsafe._protocol.text import first_line
from collsafe._step.restore import generators
from collsafe._step.restore.part import CannotRestore, Part

__protected__ = True

_ACCEPTED = (
    "modules, optimizers, tensors, NumPy arrays, random generators, and objects with state_dict() "
    "and load_state_dict()"
)


def checked(
    restore: object, ignore: Sequence[object], taker: str = "restore"
) -> tuple[object, ...]:
    """The things that were given, singly or in any iterable. Raises for any of another kind."""
    things: tuple[object, ...] = (restore,)
    is_one = _is_accepted(restore) or isinstance(restore, str | dict)
    if isinstance(restore, Iterable) and not is_one:
        things = tuple(restore)

    for thing in things:
        if not _is_accepted(thing):
            advice = "Keep its value in a tensor, or in an object with those two methods."
            if isinstance(thing, str):
                advice = "Give the object, not its name."
            raise TypeError(f"{taker} takes {_ACCEPTED}, not {type(thing).__name__}. {advice}")
        if any(thing is ignored for ignored in ignore):
            raise ValueError(
                f"The same {type(thing).__name__} is in both restore= and ignore=. "
                "Take it out of one."
            )
    return things


def _is_a(thing: object, module_name: str, class_name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module_name), class_name, ()))


def _is_accepted(thing: object) -> bool:
    if _is_a(thing, "torch", "Tensor") or _is_a(thing, "numpy", "ndarray"):
        return True
    if generators.is_generator_class(type(thing)) or generators.is_default(thing):
        return True
    has_methods = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    return has_methods and not isinstance(thing, type)


class NamedPart(Part):
    """The part for everything in ``restore=``, except two things that other parts put back.

    Those are generators, and the names under which modules hold their buffers and attributes.
    """

    def __init__(self, things: Sequence[object]) -> None:
        self.things = things
        self.modules: list[Any] = [thing for thing in things if _is_a(thing, "torch.nn", "Module")]
        self.tensor_ids: set[int] = set()
        """The ids of the tensors that this part puts back, whose changes do not prevent a skip."""
        self.optimizer_ids: set[int] = set()
        self._undo_steps: list[tuple[str, Callable[[], object]]] = []
        """The functions that put things back, each with a class's name for messages."""
        self._loss = ""
        for thing in things:
            name = type(thing).__name__
            try:
                self._undo_steps += [(name, undo) for undo in self._save(thing)]
            except Exception as error:
                # Do not raise: the block has not begun, so the peers would not hear of it.
                self._loss = f"the {name} in restore= could not be saved: {_describe(error)}"

    def _save(self, thing: Any) -> Iterator[Callable[[], object]]:
        if generators.is_generator_class(type(thing)) or generators.is_default(thing):
            return
        if _is_a(thing, "numpy", "ndarray"):
            yield functools.partial(thing.__setitem__, ..., thing.copy())
        elif _is_a(thing, "torch", "Tensor"):
            yield from self._save_tensors([thing])
        elif _is_a(thing, "torch.nn", "Module"):
            yield from self._save_module(thing)
        elif _is_a(thing, "torch.optim", "Optimizer"):
            yield from self._save_optimizer(thing)
        else:
            state = copy.deepcopy(thing.state_dict())
            # Load a fresh copy: the object may keep what it is given, and a retry can fail again.
            yield lambda: thing.load_state_dict(copy.deepcopy(state))

    def _save_tensors(self, tensors: Iterable[Any]) -> Iterator[Callable[[], object]]:
        from collsafe._step.restore.tensors import TensorCopy
        from collsafe._torch import survey

        for tensor in tensors:
            if id(tensor) in self.tensor_ids:
                continue
            parts = list(survey.parts(tensor))
            if parts:
                yield TensorCopy(tensor).restore
            elif tensor.is_sparse:
                yield functools.partial(_restore_sparse, tensor, tensor.detach().clone())
            else:
                continue  # The tensor has no values, as on the meta device.
            self.tensor_ids.update(map(id, [tensor, *parts]))

    def _save_module(self, root: Any) -> Iterator[Callable[[], object]]:
        import torch

        from collsafe._frameworks import registry

        # Leave out the weights that a framework gathers and frees. All ranks share them, so only a
        # voted update changes them.
        moving_ids: set[int] = set()
        for adapter in registry.adapters_beneath(root):
            moving_ids.update(id(weight) for weight in adapter.weights() if adapter.moves(weight))
        tensors = [*root.parameters(), *root.buffers()]
        for module in root.modules():
            plain = [value for value in vars(module).values() if type(value) is torch.Tensor]
            tensors += [tensor for tensor in plain if tensor._base is None and tensor.is_leaf]
            if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
                extra = copy.deepcopy(module.get_extra_state())
                yield functools.partial(_restore_extra_state, module, extra)
        yield from self._save_tensors(tensor for tensor in tensors if id(tensor) not in moving_ids)

    def _save_optimizer(self, optimizer: Any) -> Iterator[Callable[[], object]]:
        from collsafe._step.restore.optimizer_state import SavedState
        from collsafe._torch import survey

        while _is_a(getattr(optimizer, "optimizer", None), "torch.optim", "Optimizer"):
            optimizer = optimizer.optimizer  # A framework's optimizer only passes the calls on.
        self.optimizer_ids.add(id(optimizer))
        yield from self._save_tensors(survey.parameters_of(optimizer))
        state = SavedState.of(weakref.ref(optimizer))
        if state is not None:
            yield state.restore
            yield from self._save_tensors(state.tensors())

    def resume(self, earlier: Part) -> None:
        if isinstance(earlier, NamedPart):
            self._undo_steps = earlier._undo_steps
            self._loss = earlier._loss

    def facts(self) -> Iterator[Fact]:
        if self._loss:
            yield Fact(LOST, self._loss)

    def discard(self, facts: Collection[Fact]) -> None:
        if UPDATED in facts:
            return
        if self._loss:
            raise CannotRestore(self._loss)
        for name, undo in self._undo_steps:
            try:
                undo()
            except Exception as error:
                raise CannotRestore(
                    f"the {name} in restore= could not be put back: {_describe(error)}"
                ) from None


def _restore_sparse(tensor: Any, values: Any) -> None:
    tensor.data = values.clone()


def _restore_extra_state(module: Any, state: object) -> None:
    module.set_extra_state(copy.deepcopy(state))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(message_of(error))}"
