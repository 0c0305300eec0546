"""Modules, wrapped or sharded or neither, and their optimizers."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._backends.base import Team, TrainingState
from . import groups

_spans: weakref.WeakKeyDictionary[nn.Module, tuple[type, list[Any]]] = weakref.WeakKeyDictionary()


class ModuleState(TrainingState):
    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.modules = modules
        self.optimizers = optimizers

    def buffers(self) -> Iterator[torch.Tensor]:
        for module in self.modules:
            yield from module.buffers()

    def weights(self) -> Iterator[torch.Tensor]:
        held: list[object] = [parameter for module in self.modules for parameter in module.parameters()]
        for optimizer in self.optimizers:
            held += [parameter for group in optimizer.param_groups for parameter in group["params"]]
            held += [value for state in list(optimizer.state.values()) for value in list(state.values())]
        for tensor in held:
            if isinstance(tensor, torch.Tensor):
                yield getattr(tensor, "_local_tensor", tensor)


def resolve(target: object) -> tuple[Team, TrainingState] | None:
    parts = list(target) if isinstance(target, list | tuple) else [target]
    modules = [part for part in parts if isinstance(part, nn.Module)]
    optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
    if not parts or len(modules) + len(optimizers) < len(parts):
        return None
    spans = [span for module in modules for span in _spans_of(module)]
    span = spans[0] if len(spans) == 1 else groups.widest(spans)
    return groups.team_of(span), ModuleState(modules, optimizers)


def _spans_of(module: nn.Module) -> list[Any]:
    """The groups and meshes that a module's own collectives run on. Sharding changes its class, and so the answer."""
    kind, found = _spans.get(module, (None, []))
    if kind is not type(module):
        found = list({id(span): span for span in _find_spans(module)}.values())
        _spans[module] = type(module), found
    return found


def _find_spans(root: nn.Module) -> Iterator[object]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in root.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            yield module.process_group
        elif fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
            yield from filter(None, [module.process_group, getattr(module, "_inter_node_pg", None)])
        elif fsdp is not None and isinstance(module, fsdp.FSDPModule):
            # Not from its parameters, which are plain tensors for as long as they are gathered.
            yield from (group.mesh_info.mesh for group in fsdp_parameter_groups(module))
    for parameter in root.parameters():
        if hasattr(parameter, "device_mesh"):
            yield parameter.device_mesh


def fsdp_parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))
