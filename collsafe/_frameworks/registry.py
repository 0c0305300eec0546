"""The list of adapters, and the ways to find the one for an object."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from collsafe._frameworks.accelerate import Accelerate
from collsafe._frameworks.ddp import Ddp
from collsafe._frameworks.deepspeed import DeepSpeed
from collsafe._frameworks.fsdp1 import Fsdp1
from collsafe._frameworks.fsdp2 import Fsdp2
from collsafe._frameworks.interface import Driver, Framework, Reader, class_named
from collsafe._frameworks.pipelining import Pipelining
from collsafe._torch import survey

__protected__ = True

FRAMEWORKS: tuple[type[Framework], ...] = (Ddp, DeepSpeed, Fsdp1, Fsdp2, Pipelining)
DRIVERS: tuple[type[Driver], ...] = (Accelerate,)

# ``survey`` is in a lower layer and cannot import the adapters, so it is given these names.
survey.shard_attributes.extend(
    framework.shard_attribute for framework in FRAMEWORKS if framework.shard_attribute
)


@functools.lru_cache(maxsize=1024)
def framework_for(wrapper_class: type) -> type[Framework] | None:
    """The adapter's class for objects of this class. None if they are no wrappers."""
    for framework in FRAMEWORKS:
        if issubclass(wrapper_class, class_named(framework.kind)):
            return framework
    return None


def find_adapter(candidate: object) -> Framework | None:
    """A new adapter for the object. None if it is no wrapper."""
    candidate_class: type = type(candidate)
    framework = framework_for(candidate_class)
    if framework is None:
        return None
    return framework(candidate)


def adapter_of(wrapper: object) -> Framework:
    """A new adapter for an object that is known to be a wrapper."""
    adapter = find_adapter(wrapper)
    assert adapter is not None
    return adapter


def adapters_among(modules: Iterable[nn.Module]) -> Iterator[Framework]:
    """An adapter for each of the modules that is a wrapper."""
    return filter(None, map(find_adapter, modules))


def adapters_beneath(root: nn.Module) -> list[Framework]:
    """Adapters that together stand for all wrappers in ``root``, in one order on every rank."""
    adapters = []
    covered_ids = set()
    for adapter in adapters_among(root.modules()):
        if id(adapter.wrapper) in covered_ids:
            continue
        adapters.append(adapter)
        if adapter.covers_inner:
            for inner in adapters_among(adapter.wrapper.modules()):
                if type(inner) is type(adapter):
                    covered_ids.add(id(inner.wrapper))
    return adapters


def all_adapters() -> list[Framework]:
    """An adapter for each wrapper that is ready. This searches the heap."""
    classes = filter(None, (class_named(framework.kind) for framework in FRAMEWORKS))
    adapters = filter(None, map(find_adapter, survey.instances(*classes)))
    return [adapter for adapter in adapters if adapter.is_ready()]


def gathered_in(modules: Iterable[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    """The named parameters that the modules run in place of their shards."""
    for adapter in adapters_among(modules):
        yield from adapter.gathered()


def package_prefixes() -> list[str]:
    """How the names of the modules begin that belong to a framework from outside torch."""
    packages = {re.split(r"[.:]", framework.kind)[0] for framework in FRAMEWORKS}
    return [f"{package}." for package in sorted(packages - {"torch"})]


def update_methods() -> list[tuple[type, str]]:
    """The imported classes that have an update of their own, each with the method's name."""
    methods = []
    for framework in FRAMEWORKS:
        for class_name, method_name in framework.updates.items():
            updater_class = class_named(class_name)
            if updater_class:
                methods.append((updater_class, method_name))
    return methods


def has_own_update(updater: object) -> bool:
    """Whether this is an engine or the like, whose update takes all ranks."""
    return any(isinstance(updater, updater_class) for updater_class, _ in update_methods())


def reader_for(function_name: str) -> Reader | None:
    """How to tell what the collectives beneath the function ``module:name`` are for."""
    for framework in FRAMEWORKS:
        if function_name in framework.serves:
            return framework.serves[function_name]
    return None
