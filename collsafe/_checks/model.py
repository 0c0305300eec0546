"""What one optimizer trains: the wrappers around its weights, and the weights outside them."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Framework
from collsafe._step.inventory import groups, inventory, replicas, wrappers
from collsafe._step.inventory.purposes import plain_path
from collsafe._torch import internals, survey

__protected__ = False

_MAX_NAMES = 4096


class Weight(NamedTuple):
    """Values that should be equal on all of the model's ranks."""

    name: str
    values: torch.Tensor
    is_wrapped: bool


class Model:
    """It is found at the optimizer's first update, and keeps nothing of the program's alive."""

    def __init__(self, optimizer: Any, has_peers: bool) -> None:
        self._has_peers = has_peers
        modules = _all_modules() if has_peers else []
        weights = survey.parameters_of(optimizer)
        outermost = _outermost_adapters(modules)
        adapters = _adapters_for(weights, outermost)

        self._wrappers = [weakref.ref(adapter.wrapper) for adapter in adapters]
        self.wrapper_name = adapters[0].kind.rpartition(":")[2] if adapters else ""
        self.steps_in_parts = any(list(adapter.masters()) for adapter in adapters)
        """Whether an engine may step the optimizer several times for one update."""
        self.ranks = _ranks_of(adapters[0]) if adapters else tuple(range(groups.world_size()))
        """The ranks that train this model on different data."""
        self._outside_names = _names_outside(weights, modules, outermost) if has_peers else {}
        """By id: the optimizer's weights that lie in no wrapper."""
        self._is_meant_to_differ = False

    def adapters(self) -> list[Framework]:
        living = [wrapper for reference in self._wrappers if (wrapper := reference()) is not None]
        return [adapter for adapter in map(registry.adapter_of, living) if adapter.is_ready()]

    def position(self) -> int:
        """How many collectives the model's group has had, or 0 if its back end does not tell."""
        adapters = self.adapters()
        group = _group_of(adapters[0]) if adapters else None
        return internals.collective_count(group) if self._has_peers else 0

    def order(self) -> tuple[str, ...]:
        """The tensors that the wrappers pair by their position."""
        names = []
        for adapter in self.adapters():
            parameters = adapter.wrapper.named_parameters()
            names += [f"parameter `{plain_path(name)}`" for name, _ in parameters]
            buffers = replicas.synced_buffers(adapter)
            names += [f"buffer `{plain_path(buffer.name)}`" for buffer in buffers]
        return tuple(names[:_MAX_NAMES])

    def weights(self, optimizer: Any, ignored_ids: Container[int]) -> Iterator[Weight]:
        """The weights to compare. Call it just before an update."""
        adapters = self.adapters()
        # An update inside ``no_sync`` is local SGD.
        if any(adapter.skips_averaging() for adapter in adapters):
            self._is_meant_to_differ = True
        if self._is_meant_to_differ:
            return

        for adapter in adapters:
            copies = list(adapter.copies())
            for copy in copies:
                # The experts of a mixture have a group of their own.
                is_compared = copy.group is copies[0].group and copy.weight.requires_grad
                if is_compared and id(copy.weight) not in ignored_ids:
                    values = copy.weight if copy.values is None else copy.values
                    yield Weight(plain_path(copy.name), values, is_wrapped=True)
        for weight in survey.parameters_of(optimizer):
            name = self._outside_names.get(id(weight))
            if name is not None and id(weight) not in ignored_ids:
                yield Weight(name, weight, is_wrapped=False)


def _all_modules() -> list[nn.Module]:
    """A program without blocks has no inventory, and its constructors are left unpatched."""
    known = list(inventory.modules)
    return known or [module for module in survey.instances(nn.Module) if "_modules" in vars(module)]


def _outermost_adapters(modules: list[nn.Module]) -> list[Framework]:
    adapters = [adapter for adapter in registry.adapters_among(modules) if adapter.is_ready()]
    inner_ids = set()
    for adapter in adapters:
        inner_ids |= set(map(id, adapter.wrapper.modules())) - {id(adapter.wrapper)}
    return [adapter for adapter in adapters if id(adapter.wrapper) not in inner_ids]


def _adapters_for(weights: list[torch.Tensor], candidates: list[Framework]) -> list[Framework]:
    """The wrappers of the weights that span the same ranks as the first, in the weights' order.

    Each weight has one, although a wrapper that the program has let go of may still exist.
    """
    owners: dict[int, Framework] = {}
    for adapter in candidates:
        owners.update(dict.fromkeys(map(id, [*adapter.weights(), *adapter.masters()]), adapter))
    adapters = list(dict.fromkeys(owners[id(weight)] for weight in weights if id(weight) in owners))
    return [adapter for adapter in adapters if _ranks_of(adapter) == _ranks_of(adapters[0])]


def _group_of(adapter: Framework) -> Any:
    """The group on which the wrapper has its replicas, or None if it only has shards."""
    return next((copy.group for copy in adapter.copies()), None)


def _ranks_of(adapter: Framework) -> tuple[int, ...]:
    group = _group_of(adapter)
    if group is not None:
        return groups.ranks_of(group)
    return wrappers.ranks_of(adapter) or tuple(range(groups.world_size()))


def _names_outside(
    weights: list[torch.Tensor], modules: list[nn.Module], adapters: list[Framework]
) -> dict[int, str]:
    names = {}
    for weight in weights:
        if type(weight) in inventory.PLAIN_CLASSES:
            names[id(weight)] = f"<unnamed, of shape {list(weight.shape)}>"
    for adapter in adapters:
        for weight in [*adapter.wrapper.parameters(), *adapter.weights(), *adapter.masters()]:
            names.pop(id(weight), None)

    for root in survey.roots_among(modules) if names else ():
        for path, module in survey.paths(root):
            for _, key, tensor in survey.own_tensors(module):
                if id(tensor) in names:
                    names[id(tensor)] = plain_path(f"{path}.{key}")
    return names
