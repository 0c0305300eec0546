"""A copy of all the loop's state apart from its weights and their optimizers' state."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from collsafe._course.belongings import Belongings
from collsafe._course.things import Things
from collsafe._respawn.frozen import Frozen
from collsafe._step.restore import generators
from collsafe._step.restore.generators import SavedGenerators
from collsafe._torch import survey
from collsafe._torch.device import devices

__protected__ = True

_PYTHON = "python"
_NUMPY = "numpy"


@dataclass
class Snapshot:
    """The state between two windows, or just before an update."""

    position: Frozen
    things: dict[str, Frozen]
    places: list[object]
    """For each wrapper, what ``Framework.place`` has returned."""
    has_gradient: list[bool]
    """For each weight. A gradient of zeros is not the same to an optimizer as none."""

    def without_large(self) -> Snapshot:
        things = {name: frozen for name, frozen in self.things.items() if not frozen.is_large}
        return replace(self, things=things)


def random_state() -> dict[str, Any]:
    """The states of the default generators, by names that mean the same in a newcomer."""
    states = {}
    for alias, state in SavedGenerators(ignore=()).by_alias():
        if alias is random:
            states[_PYTHON] = state
        elif alias is sys.modules.get("numpy.random"):
            states[_NUMPY] = state
        else:
            states[str(alias.device)] = state
    return states


def set_random_state(states: dict[str, Any]) -> None:
    random.setstate(states[_PYTHON])
    if _NUMPY in states:
        import numpy

        numpy.random.set_state(states[_NUMPY])
    for generator in (torch.default_generator, *devices.default_generators()):
        if str(generator.device) in states:
            generator.set_state(states[str(generator.device)])


class Snapshots:
    """Takes the snapshots of one loop, and goes back to them."""

    def __init__(self, belongings: Belongings) -> None:
        self._belongings = belongings
        self._generators = [
            generators.generator_of(thing)
            for thing in belongings.others.values()
            if generators.is_generator_class(type(thing))
        ]
        """They are part of the position, since the loader may draw from them too."""
        self.things = Things(belongings)
        self._accesses = self.things.accesses()

    # The random state, and the drivers' counts

    def position(self) -> Frozen:
        counts = [adapter.count() for adapter in self._belongings.drivers]
        own_states = [generator.get_state() for generator in self._generators]
        return Frozen((random_state(), own_states, counts), is_own=True)

    def put_position(self, position: Frozen) -> None:
        states, own_states, counts = position.thaw()
        set_random_state(states)
        for generator, state in zip(self._generators, own_states, strict=True):
            generator.set_state(state)
        for adapter, count in zip(self._belongings.drivers, counts, strict=False):
            adapter.set_count(count)

    # All of it

    def take(self) -> Snapshot:
        """It raises if something cannot be copied."""
        belongings = self._belongings
        things = {
            name: Frozen(access.get(), access.is_own) for name, access in self._accesses.items()
        }
        return Snapshot(
            self.position(),
            things,
            [adapter.place() for adapter in belongings.adapters],
            [weight.grad is not None for weight in belongings.weights],
        )

    def put(self, snapshot: Snapshot, with_gradients: bool) -> None:
        """All ranks must call it, unless the process is alone."""
        belongings = self._belongings
        if with_gradients:
            self.drop_gradients()
        for adapter, place in zip(belongings.adapters, snapshot.places, strict=True):
            adapter.return_to(place)
        self.put_things(snapshot.things)
        self.put_position(snapshot.position)
        if with_gradients:
            for weight, has_one in zip(belongings.weights, snapshot.has_gradient, strict=True):
                if has_one:
                    weight.grad = torch.zeros_like(weight)

    def take_things(self) -> dict[str, Frozen]:
        """Those that can be copied."""
        things = {}
        for name, access in self._accesses.items():
            with contextlib.suppress(Exception):
                things[name] = Frozen(access.get(), access.is_own)
        return things

    def put_things(self, things: dict[str, Frozen]) -> None:
        for name, access in self._accesses.items():
            frozen = things.get(name)
            if frozen is not None and not frozen.lacks_tensors:
                like = Frozen(access.get()).tensors if frozen.forms and self._has_shards else ()
                access.put(frozen.thaw(like))

    @functools.cached_property
    def _has_shards(self) -> bool:
        weights = self._belongings.weights
        return any(survey.local_shard(weight) is not weight for weight in weights)

    def drop_gradients(self) -> None:
        belongings = self._belongings
        for adapter in belongings.adapters:
            adapter.drop_gradients()
        for weight in belongings.weights:
            weight.grad = None
        for optimizer in belongings.optimizers:
            for weight in survey.parameters_of(optimizer):
                weight.grad = None
            # A scaler lends these to a fused optimizer, and takes them back only if that returns.
            vars(optimizer).pop("grad_scale", None)
            vars(optimizer).pop("found_inf", None)
        for scaler in belongings.scalers:
            if scaler.is_enabled():
                scaler._per_optimizer_states.clear()
