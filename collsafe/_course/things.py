"""How a snapshot reads and puts back each kind of thing that a loop has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from collsafe._course.belongings import Belongings
from collsafe._course.modules import ModuleState, overwrite
from collsafe._recovery.spikes import watches
from collsafe._step.restore import generators

__protected__ = True


class Access(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    is_own: bool = False
    """Whether it goes into the locker however large it is."""


class Things:
    """The things of one loop."""

    def __init__(self, belongings: Belongings) -> None:
        self._belongings = belongings

    def accesses(self) -> dict[str, Access]:
        """By the names that messages use.

        They are not kept here. That cycle would keep the model and its process group alive after
        the loop, and a later ``init_process_group`` would find the old group's store.
        """
        belongings = self._belongings
        modules = ModuleState(belongings.modules())
        return {
            "the buffers": Access(lambda: modules.buffers(True), modules.put_buffers, True),
            "the large buffers": Access(lambda: modules.buffers(False), modules.put_buffers),
            "the modules' attributes": Access(modules.attributes, modules.put_attributes, True),
            "the histories of spikes": Access(watches.state_dict, _put_spikes),
            **{name: self._access_to(thing) for name, thing in belongings.others.items()},
            # This comes last, since loading a scheduler may set the rates.
            "the optimizers' settings": Access(self.settings, self.put_settings, True),
        }

    def settings(self) -> list[list[dict[str, Any]]]:
        """The learning rates and the like, for each group of each optimizer."""
        return [
            [
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for group in optimizer.param_groups
            ]
            for optimizer in self._belongings.optimizers
        ]

    def put_settings(self, settings: list[list[dict[str, Any]]]) -> None:
        for optimizer, saved_groups in zip(self._belongings.optimizers, settings, strict=True):
            for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
                for key, value in saved.items():
                    if not overwrite(group.get(key), value):
                        group[key] = value

    def _access_to(self, thing: Any) -> Access:
        if isinstance(thing, torch.amp.GradScaler):
            return Access(
                lambda: self._scaler_state(thing), lambda got: self._put_scaler(thing, got)
            )
        if isinstance(thing, torch.Tensor):
            return Access(lambda: thing, functools.partial(overwrite, thing))
        if hasattr(thing, "__array_interface__"):
            return Access(lambda: thing, functools.partial(thing.__setitem__, ...))
        if generators.is_default(thing) or generators.is_generator_class(type(thing)):
            return Access(lambda: None, lambda _: None)  # It is part of the position.
        if isinstance(thing, nn.Module):
            return _module_access(thing)
        return Access(thing.state_dict, thing.load_state_dict)

    def _scaler_state(self, scaler: Any) -> object:
        """With what it has found in the present step, which decides the next scale."""
        if not scaler.is_enabled():
            return None
        found = {
            number: dict(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"])
            for number, optimizer in enumerate(self._belongings.optimizers)
            if id(optimizer) in scaler._per_optimizer_states
        }
        return scaler._scale, scaler._growth_tracker, found

    def _put_scaler(self, scaler: Any, state: Any) -> None:
        if state is None:
            return
        scaler._scale, scaler._growth_tracker, found = state
        for number, by_device in found.items():
            optimizer = self._belongings.optimizers[number]
            scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = by_device


def _module_access(module: nn.Module) -> Access:
    """For a module that is not trained, such as a moving average."""
    attributes = ModuleState(list(module.modules()))

    def get() -> object:
        return module.state_dict(), attributes.attributes()

    def put(state: Any) -> None:
        module.load_state_dict(state[0])
        attributes.put_attributes(state[1])

    return Access(get, put)


def _put_spikes(state: dict[str, Any]) -> None:
    if state != watches.state_dict():
        watches.load_state_dict(state)
