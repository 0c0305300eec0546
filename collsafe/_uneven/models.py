"""The modules and optimizers of the process, for the rest of a loop in which a rank is idle.

One scan of the heap finds them, so ``together`` needs no model as its target. The scan is made only
once a rank is idle, so a loop over even data pays nothing.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Framework
from collsafe._torch import survey

__protected__ = True

_MAX_FROZEN_BY_PYTHON = 10_000
"""Some versions of Python freeze a few hundred objects of their own. torch alone has far more."""


class Models:
    """The modules and optimizers that a scan of the heap has found. It keeps none of them alive."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: list[weakref.ref[Any]] = []
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.may_be_hidden = gc.get_freeze_count() > _MAX_FROZEN_BY_PYTHON
        """Whether ``gc.freeze`` has hidden objects from the scan."""
        for found in survey.instances(nn.Module, Optimizer, GradScaler):
            # An object whose constructor has raised may lack its tables.
            if isinstance(found, nn.Module) and "_modules" in vars(found):
                self._modules[id(found)] = found
            elif "param_groups" in vars(found):
                self._optimizers.append(weakref.ref(found))
            elif isinstance(found, GradScaler):
                self.scalers.add(found)

    def include(self, root: nn.Module) -> list[nn.Module]:
        """Add a model that the scan may have missed. Returns the modules that are new."""
        unknown = [module for module in root.modules() if id(module) not in self._modules]
        for module in unknown:
            self._modules[id(module)] = module
        return unknown

    def has(self, module: nn.Module) -> bool:
        return id(module) in self._modules

    def modules(self) -> list[nn.Module]:
        return list(self._modules.values())

    def optimizers(self) -> list[Any]:
        return [found for reference in self._optimizers if (found := reference()) is not None]

    def wrappers(self) -> list[Framework]:
        """Adapters for the modules that average their gradients over ranks by themselves."""
        adapters = registry.adapters_among(self.modules())
        return [adapter for adapter in adapters if adapter.is_ready()]


class Weights:
    """Classifies the leaves of one backward pass, by which time FSDP has gathered its weights."""

    def __init__(self, models: Models) -> None:
        wrappers = models.wrappers()
        self.has_wrappers = bool(wrappers)
        self._wrapped_ids: set[int] = set()
        self._optional_ids: set[int] = set()
        for adapter in wrappers:
            ids = {id(weight) for weight in adapter.weights()}
            ids.update(id(weight) for _, weight in adapter.gathered())
            self._wrapped_ids |= ids
            if _finds_unused(adapter.wrapper):
                self._optional_ids |= ids

        self._optimized_ids: set[int] = set()
        for optimizer in models.optimizers():
            self._optimized_ids.update(map(id, survey.parameters_of(optimizer)))

    def is_weight(self, leaf: torch.Tensor) -> bool:
        """Whether the leaf is trained. If not, it is an input, whose gradient may start a pass."""
        if isinstance(leaf, nn.Parameter) or id(leaf) in self._optimized_ids:
            return True
        # A program with no optimizer updates its tensors by hand.
        return not (self._optimized_ids or self.has_wrappers)

    def is_wrapped(self, weight: torch.Tensor) -> bool:
        """Whether a wrapper or a device mesh sees to the average of its gradient."""
        return id(weight) in self._wrapped_ids or hasattr(weight, "device_mesh")

    def is_optional(self, weight: torch.Tensor) -> bool:
        """Whether the weight's wrapper lets a rank have no gradient for it."""
        return id(weight) in self._optional_ids


def _finds_unused(wrapper: object) -> bool:
    if not isinstance(wrapper, DistributedDataParallel):
        return False
    return wrapper.find_unused_parameters and not wrapper.static_graph
