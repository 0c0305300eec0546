"""The modules that talk to other ranks by themselves, in a target or not, and the ranks they span.

A wrapper that the program has let go of lingers until the garbage collector runs, so it may exist
on some ranks and not on others. Where that would matter, the functions here collect the garbage
first.
"""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Framework
from collsafe._step.inventory import groups, inventory

__protected__ = True


def _ready_adapters() -> list[Framework]:
    return [adapter for adapter in registry.adapters_among(inventory.modules) if adapter.is_ready()]


def outermost() -> list[nn.Module]:
    """The wrappers of the process that lie in no other."""
    all_wrappers = [adapter.wrapper for adapter in _ready_adapters()]
    inner_ids: set[int] = set()
    for wrapper in all_wrappers:
        inner_ids.update(id(module) for module in wrapper.modules() if module is not wrapper)
    return [wrapper for wrapper in all_wrappers if id(wrapper) not in inner_ids]


def outermost_adapters() -> list[Framework]:
    return list(map(registry.adapter_of, outermost()))


def around(module: nn.Module) -> list[Framework]:
    """The adapters of the wrappers around a module, which has no reference to them.

    A driver may hold only the inner module.
    """
    if len(_search_around(module)) > 1:
        gc.collect()
    return _search_around(module)


def _search_around(module: nn.Module) -> list[Framework]:
    candidates = [adapter for adapter in _ready_adapters() if not adapter.covers_inner]
    return [adapter for adapter in candidates if module in adapter.wrapper.modules()]


def adapters_for(roots: Iterable[nn.Module]) -> list[Framework]:
    """For each root, the wrappers in it, or else those around it."""
    adapters = []
    for root in roots:
        adapters += registry.adapters_beneath(root) or around(root)
    return adapters


# Names that are the same on all ranks


def by_key(left_out_ids: Container[int]) -> dict[str, list[nn.Module]]:
    """The outermost wrappers, by a key that names the same wrapper on all of its ranks.

    The key is made of a wrapper's structure, and of its age among its *twins*, which share that
    structure. The age of twins from before the first block is unknown, so they share a key.
    """
    if not groups.is_initialized():
        return {}
    if any(len(twins) > 1 for twins in _by_structure(left_out_ids).values()):
        gc.collect()

    serials = {id(reference()): reference.key for reference in inventory.modules.references()}
    wrappers_by_key = defaultdict(list)
    for structure, twins in _by_structure(left_out_ids).items():
        twins.sort(key=lambda twin: serials[id(twin)], reverse=True)
        for age, wrapper in enumerate(twins):
            is_age_known = serials[id(wrapper)] > 0
            wrappers_by_key[f"{structure}.{age if is_age_known else 'old'}"].append(wrapper)
    return wrappers_by_key


def _by_structure(left_out_ids: Container[int]) -> dict[str, list[nn.Module]]:
    twins = defaultdict(list)
    for wrapper in outermost():
        if id(wrapper) not in left_out_ids:
            twins[_structure_of(registry.adapter_of(wrapper))].append(wrapper)
    return twins


def _structure_of(adapter: Framework) -> str:
    shapes = adapter.shapes()
    classes = []
    if shapes is not None:  # Otherwise the wrapper's ranks hold different modules.
        classes = [(path, type(inner).__name__) for path, inner in adapter.wrapper.named_modules()]
    description = repr((ranks_of(adapter), classes, shapes))
    return hashlib.blake2b(description.encode(), digest_size=6).hexdigest()


# Which ranks they span


def ranks_of(adapter: Framework) -> tuple[int, ...] | None:
    """The ranks of a wrapper's collectives. None stands for all."""
    widest = groups.widest(adapter.spans())
    return None if widest is None else groups.ranks_of(widest)


def sharers_of(
    weights: Iterable[torch.Tensor], ignored_ids: Container[int]
) -> Iterator[tuple[int, ...] | None]:
    """The ranks of each mesh and each wrapper that has any of the weights. None stands for all."""
    wanted = [weight for weight in weights if id(weight) not in ignored_ids]
    meshes = [weight.device_mesh for weight in wanted if hasattr(weight, "device_mesh")]
    yield from set(map(groups.ranks_of, meshes))

    wanted_ids = set(map(id, wanted))
    for adapter in outermost_adapters():
        if not wanted_ids.isdisjoint(map(id, adapter.weights())):
            yield ranks_of(adapter)


class _Spans(NamedTuple):
    """The groups and meshes that were found in a module, and the class that it had then."""

    module_class: type
    spans: list[object]


_spans_by_module: weakref.WeakKeyDictionary[nn.Module, _Spans] = weakref.WeakKeyDictionary()


def span_of(members: Iterable[object]) -> object:
    """The group or mesh on which a target's own collectives run. None stands for all ranks."""
    spans = []
    for member in members:
        if isinstance(member, nn.Module):
            spans += _spans_in(member)
    if len(spans) == 1:
        return spans[0]
    return groups.widest(spans)


def _spans_in(root: nn.Module) -> list[object]:
    cached = _spans_by_module.get(root)
    # Sharding a module changes its class, and with it the answer.
    if cached is not None and cached.module_class is type(root):
        return cached.spans

    found: list[object] = []
    for adapter in registry.adapters_beneath(root):
        found += adapter.spans()
    found += [weight.device_mesh for weight in root.parameters() if hasattr(weight, "device_mesh")]
    spans = list({id(span): span for span in found}.values())
    if len(spans) > 1 and (widest := groups.widest(spans)) is not None:
        spans = [widest]  # Each unit of FSDP2 may have a mesh of its own.
    _spans_by_module[root] = _Spans(type(root), spans)
    return spans
