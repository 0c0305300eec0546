"""Modules, wrapped or sharded or neither, and their optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._protocol.messages import Fact
from . import ddp, deepspeed, fsdp, groups, inventory, wrappers
from .inventory import parameters_of
from .part import BACKWARD, Part, values_of
from .scaler import ScalerPart

_WRAPPERS = "wrappers"
_spans: weakref.WeakKeyDictionary[nn.Module, tuple[type, list[Any]]] = weakref.WeakKeyDictionary()
_optimized: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class OptimizerPart(Part):
    def __init__(self, optimizer: Any) -> None:
        # Accelerate's and Lightning's wrappers pass the step on, and only the inner one runs the hooks.
        self._chain = [optimizer]
        while isinstance(getattr(self._chain[-1], "optimizer", None), torch.optim.Optimizer):
            self._chain.append(self._chain[-1].optimizer)

    def parameters(self) -> Iterator[torch.Tensor]:
        return iter(parameters_of(self._chain[-1]))

    def is_updated_by(self, updater: object) -> bool:
        return any(updater is optimizer for optimizer in self._chain)

    def discard(self, facts: Collection[Fact]) -> None:
        if BACKWARD in facts:
            for parameter in self.parameters():
                parameter.grad = None


class ModulePart(Part):
    def __init__(self, module: nn.Module, key: str) -> None:
        self._module, self.key = module, key
        self._wrappers: list[Any] = []

    def roots(self) -> list[nn.Module]:
        return [self._module]

    def covered(self) -> list[nn.Module]:
        return [*self._wrappers, self._module]

    def is_updated_by(self, updater: object) -> bool:
        known = _optimized.setdefault(self._module, weakref.WeakSet())
        if isinstance(updater, torch.optim.Optimizer) and updater not in known:
            own = set(map(id, self._module.parameters()))
            if not own.isdisjoint(map(id, parameters_of(updater))):
                known.add(updater)
        return updater in known

    def _sharded(self) -> list[nn.Module]:
        return [module for module in self._module.modules() if fsdp.is_sharded(module)]

    def facts(self) -> Iterator[Fact]:
        self._wrappers = [each for each in self._module.modules() if isinstance(each, DistributedDataParallel)]
        if not self._wrappers and not self._sharded() and dist.is_available() and dist.is_initialized():
            inventory.install()
            self._wrappers = wrappers.around(self._module)
        yield Fact(_WRAPPERS, str(len(self._wrappers)), self.key)
        for index, wrapper in enumerate(self._wrappers):
            yield from ddp.facts(wrapper, f"{self.key}.{index}")

    def obstacle(self, facts: Collection[Fact]) -> str:
        if len(values_of(facts, _WRAPPERS, self.key)) > 1:
            return "the target is wrapped in DDP on some ranks and not on others"
        found = [*(ddp.obstacle(wrapper, facts) for wrapper in self._wrappers), *map(fsdp.obstacle, self._sharded())]
        return next(filter(None, found), "")

    def discard(self, facts: Collection[Fact]) -> None:
        fsdp.discard(self._sharded(), facts)
        if BACKWARD in facts:
            for module in (self._module, *self._wrappers):
                module.zero_grad(set_to_none=True)
        for index, wrapper in enumerate(self._wrappers):
            ddp.discard(wrapper, f"{self.key}.{index}", facts)


def part_for(module: nn.Module, key: str) -> Part:
    return deepspeed.EnginePart(module, key) if deepspeed.is_engine(module) else ModulePart(module, key)


def parts_of(members: Iterable[object]) -> list[Part] | None:
    """None if one of ``members`` is nothing that belongs in a target."""
    parts: list[Part] = []
    for index, member in enumerate(members):
        if isinstance(member, nn.Module):
            parts.append(part_for(member, f"module{index}"))
        elif isinstance(member, torch.optim.Optimizer):
            parts.append(OptimizerPart(member))
        elif isinstance(member, torch.amp.GradScaler):
            parts.append(ScalerPart(member))
        else:
            return None
    return parts


def span_of(members: Iterable[object]) -> object:
    """The group or mesh that the members' own collectives run on, or None for the world."""
    modules = [member for member in members if isinstance(member, nn.Module)]
    if any(map(deepspeed.is_engine, modules)):
        return None
    spans = [span for module in modules for span in _spans_of(module)]
    return spans[0] if len(spans) == 1 else groups.widest(spans)


def _spans_of(module: nn.Module) -> list[Any]:
    """Sharding a module changes its class, and with it the answer."""
    kind, found = _spans.get(module, (None, []))
    if kind is not type(module):
        found = list({id(span): span for span in _find_spans(module)}.values())
        _spans[module] = type(module), found
    return found


def _find_spans(root: nn.Module) -> Iterator[object]:
    for module in root.modules():
        if isinstance(module, DistributedDataParallel):
            yield module.process_group
        elif fsdp.is_sharded(module):
            yield from fsdp.spans(module)
    for parameter in root.parameters():
        if hasattr(parameter, "device_mesh"):
            yield parameter.device_mesh
