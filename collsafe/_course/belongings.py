"""Find what a loop trains, and what else it carries from step to step.

Each process finds the same things in the same order, and so gives each the same name.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Driver, Framework
from collsafe._step.inventory import groups, inventory, replicas, wrappers
from collsafe._torch import survey

__protected__ = True

_NO_COPY = (
    "no other rank holds a copy of this rank's weights and optimizer. That takes DDP, or FSDP2 on "
    "a mesh with replicas"
)


class Belongings:
    """The things that were given to ``steps``, and those that clearly go with them."""

    def __init__(self, target: object, state: Sequence[object]) -> None:
        given = [*(target if isinstance(target, list | tuple) else [target]), *state]
        self.limit = ""
        """A clause that says why the things cannot be put back exactly, or ""."""
        self.drivers = _adapters_of_drivers(given)
        state = [*state]
        for driver in self.drivers:
            state += driver.other_state()
            given += [*driver.members(), *driver.other_state()]

        self.optimizers = _once([innermost(thing) for thing in given if _is_optimizer(thing)])
        trained_ids = {id(weight) for weight in self._optimized_weights()}
        self.models: list[nn.Module] = _once(
            [
                thing
                for thing in given
                if isinstance(thing, nn.Module)
                if all(thing is not other for other in state) or _is_trained(thing, trained_ids)
            ]
        ) or (wrappers.outermost() if groups.is_initialized() else [])
        inventory.install()  # A driver holds only the inner module, whose wrapper must be found.
        self.adapters: list[Framework] = _once_by_wrapper(wrappers.adapters_for(self.models))
        self.weights = self._find_weights()

        others = _once([thing for thing in given if self._is_other_state(thing)])
        others += self._adopt_unnamed(others)
        self.others = {
            f"{type(thing).__name__} {number}": thing for number, thing in enumerate(others)
        }
        """Everything else that has a state, by a name."""
        self.scalers = [thing for thing in others if isinstance(thing, torch.amp.GradScaler)]
        self.device = next((weight.device for weight in self.weights if not weight.is_cpu), None)

        for adapter in self.adapters:
            self.limit = self.limit or adapter.rewind_limit()
        for thing in given:
            self.limit = self.limit or _limit_of_optimizer(thing)

    def _optimized_weights(self) -> Iterator[torch.Tensor]:
        for optimizer in self.optimizers:
            yield from survey.parameters_of(optimizer)

    def _find_weights(self) -> list[torch.Tensor]:
        """The parameters as they are stored, whatever a wrapper has gathered just now."""
        weights = [shard for adapter in self.adapters for shard in adapter.shards()]
        for model in self.models:
            gathered_ids = {id(weight) for _, weight in registry.gathered_in(model.modules())}
            weights += [weight for weight in model.parameters() if id(weight) not in gathered_ids]
        return _once(weights)

    def _is_other_state(self, thing: object) -> bool:
        if thing is None or groups.is_group(thing) or _is_driver(thing) or _is_optimizer(thing):
            return False
        if any(driver.means_all_ranks(thing) for driver in registry.DRIVERS):
            return False
        return all(thing is not known for known in (*self.models, *self.weights))

    def modules(self) -> list[nn.Module]:
        """Those of the models, but for wrappers that are modules of their own."""
        own_ids = {id(adapter.wrapper) for adapter in self.adapters if not adapter.covers_inner}
        modules = [module for model in self.models for module in model.modules()]
        return _once([module for module in modules if id(module) not in own_ids])

    # What the program has not named

    def _adopt_unnamed(self, named: Sequence[object]) -> list[object]:
        """Add the optimizers of the models. Returns their schedulers, and any scaler."""
        accelerate = sys.modules.get("accelerate")
        driver_classes = [accelerate.Accelerator] if accelerate and not self.drivers else []
        found = survey.instances(Optimizer, LRScheduler, torch.amp.GradScaler, *driver_classes)
        if len(found) > len(self.optimizers) + len(named):
            del found
            gc.collect()  # Those that the program has dropped must not count.
            found = survey.instances(Optimizer, LRScheduler, torch.amp.GradScaler, *driver_classes)
        self.drivers += _adapters_of_drivers(found)

        places = {id(weight): place for place, weight in enumerate(self.weights)}
        known_ids = {id(part) for thing in (*named, *self.optimizers) for part in _layers(thing)}
        optimizers = {}
        for optimizer in _once([innermost(thing) for thing in found if _is_optimizer(thing)]):
            own = [places.get(id(weight), -1) for weight in survey.parameters_of(optimizer)]
            if id(optimizer) not in known_ids and max(own, default=-1) >= 0:
                optimizers[id(optimizer)] = (max(own), optimizer)
        self.optimizers += self._in_order(list(optimizers.values()))

        numbers = {id(optimizer): number for number, optimizer in enumerate(self.optimizers)}
        schedulers = [thing for thing in found if isinstance(thing, LRScheduler)]
        inner_ids = {
            id(part) for thing in schedulers for part in _layers(thing) if part is not thing
        }
        unnamed: list[tuple[int, object]] = []
        for thing in found:
            if id(thing) in known_ids or id(thing) in inner_ids:
                continue
            if isinstance(thing, torch.amp.GradScaler) and thing.is_enabled():
                unnamed.append((-1, thing))
            elif isinstance(thing, LRScheduler) and id(innermost(thing.optimizer)) in numbers:
                unnamed.append((numbers[id(innermost(thing.optimizer))], thing))
        return self._in_order(unnamed)

    def _in_order(self, numbered: Sequence[tuple[int, Any]]) -> list[Any]:
        """Sort things that the heap has given in no order. Two of a kind cannot be told apart."""
        keyed = [((number, type(thing).__name__), thing) for number, thing in numbered]
        for (_, name), count in Counter(key for key, _ in keyed).items():
            if count > 1:
                self.limit = f"there are {count} of {name}. Give those that the loop uses to steps"
        return [thing for _, thing in sorted(keyed, key=lambda pair: pair[0])]

    # Replicas

    def holders(self, ranks: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
        """The ranks that have all the trained weights that this one has, or else why none does."""
        holders_by_id = replicas.holders_by_id(self.adapters, self.weights)
        common = set(ranks)
        for weight in self._optimized_weights():
            common.intersection_update(holders_by_id.get(id(weight), ()))
        for weight in self.weights:
            common.intersection_update(holders_by_id.get(id(weight), ranks))
        if not self.optimizers:
            return (), "steps has found no optimizer. Give it the model and the optimizer"
        return tuple(sorted(common)), "" if len(common) > 1 else _NO_COPY

    def syncing_wrappers(self) -> list[object]:
        return [
            adapter.wrapper for adapter in self.adapters if replicas.has_synced_buffers(adapter)
        ]

    def gradients(self) -> Iterator[torch.Tensor | None]:
        """Each place that may hold a gradient."""
        for weight in self._optimized_weights():
            yield weight.grad
        for adapter in self.adapters:
            yield from adapter.gradients()


def innermost(optimizer: Any) -> Any:
    """A framework's optimizer only passes its calls on."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _is_optimizer(thing: object) -> bool:
    return isinstance(thing, Optimizer) and hasattr(thing, "param_groups")


def _limit_of_optimizer(thing: object) -> str:
    if not _is_optimizer(thing):
        return ""
    is_sharded = registry.has_own_update(thing) or hasattr(thing, "consolidate_state_dict")
    is_accelerates = type(thing).__module__.startswith("accelerate.")
    if is_sharded or not (is_accelerates or innermost(thing) is thing):
        return f"a {type(thing).__name__} keeps state that collsafe cannot copy"
    return ""


def _is_driver(thing: object) -> bool:
    return any(driver.is_driver(thing) for driver in registry.DRIVERS)


def _adapters_of_drivers(things: Sequence[object]) -> list[Driver]:
    return [kind(thing) for thing in things for kind in registry.DRIVERS if kind.is_driver(thing)]


def _is_trained(module: nn.Module, trained_ids: set[int]) -> bool:
    """If not, as with a moving average, the module is copied like any other state."""
    is_wrapped = bool(registry.adapters_beneath(module))
    has_gradients = any(weight.requires_grad for weight in module.parameters())
    is_optimized = not trained_ids.isdisjoint(map(id, module.parameters()))
    return is_optimized or (is_wrapped and has_gradients)


def untrained_among(state: Sequence[object], target: object) -> list[object]:
    """What a skip or a retry has to copy. The step's block puts all else back by itself."""
    given = [*(target if isinstance(target, list | tuple) else [target]), *state]
    optimizers = [innermost(thing) for thing in given if _is_optimizer(thing)]
    trained_ids = {id(weight) for found in optimizers for weight in survey.parameters_of(found)}

    def is_put_back_anyway(thing: object) -> bool:
        if isinstance(thing, nn.Module):
            return _is_trained(thing, trained_ids)
        is_scaler = isinstance(thing, torch.amp.GradScaler)
        return is_scaler or _is_optimizer(thing) or id(thing) in trained_ids

    return [thing for thing in state if not is_put_back_anyway(thing)]


def _layers(thing: Any) -> Iterator[object]:
    """The thing, and the schedulers whose state its own includes."""
    yield thing
    attributes = getattr(thing, "__dict__", {})
    for inner in (attributes.get("scheduler"), *attributes.get("_schedulers", ())):
        if inner is not None:
            yield from _layers(inner)


def _once(things: Sequence[Any]) -> list[Any]:
    return list({id(thing): thing for thing in things}.values())


def _once_by_wrapper(adapters: Sequence[Framework]) -> list[Framework]:
    return list({id(adapter.wrapper): adapter for adapter in adapters}.values())
