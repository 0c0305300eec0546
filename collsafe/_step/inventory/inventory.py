"""All modules, optimizers and schedulers of the process, and their tensors.

The heap is searched once, and from then on the constructors report. Nothing here keeps an object
alive.

A *loose* tensor is a leaf that needs a gradient, and lies in no module.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from collsafe._frameworks import registry
from collsafe._runtime import patches
from collsafe._step.inventory.register import Register, alive
from collsafe._torch import survey

__protected__ = True

PLAIN_CLASSES = frozenset({torch.Tensor, nn.Parameter})
"""The classes of tensors whose methods run no Python."""

modules: Register[nn.Module] = Register(nn.Module, sign="_modules")
optimizers: Register[Optimizer] = Register(Optimizer, sign="param_groups")
schedulers: Register[Any] = Register(
    lr_scheduler.LRScheduler,
    # These three do not call their base's constructor.
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.ReduceLROnPlateau,
    sign="optimizer",
)

_loose: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
"""The loose tensors, by id.

No module's tensor may be here, since torch refuses to swap a tensor that has a weak reference.
"""
_revision: object = None
"""What ``revision`` has last returned."""


def install() -> None:
    """Fill the registers, unless that has been done."""
    if not patches.is_new(patches.Patch.CONSTRUCTORS):
        return
    registers = (modules, optimizers, schedulers)
    # Patch the constructors before the search, so as not to miss what another thread makes
    # meanwhile.
    for register in registers:
        register.watch_constructors()

    found = survey.instances(
        torch.Tensor, *modules.classes, *optimizers.classes, *schedulers.classes
    )
    for register in registers:
        for instance in found:
            if issubclass(type(instance), register.classes):
                register.add(instance, is_new=False)
    tensors = [instance for instance in found if type(instance) in PLAIN_CLASSES]
    adopt(tensor for tensor in tensors if tensor.requires_grad and survey.is_leaf(tensor))


def include(root: nn.Module) -> None:
    """Add a module that is not yet known: it copies itself its own way, or ``gc.freeze`` hid it."""
    for module in root.modules():
        modules.add(module, is_new=False)


def revision() -> object:
    """A value that changes when the process has something new to train."""
    global _revision
    group_counts = []
    for reference in optimizers.references():
        optimizer = reference()
        if optimizer is not None:
            group_counts.append((reference.key, len(optimizer.param_groups)))

    latest = (_serial_of_newest_model(), group_counts)
    if latest != _revision:
        _revision = latest
        adopt(_optimized_weights())
    return _revision


def _serial_of_newest_model() -> int:
    """The serial of the newest module that has parameters or is a wrapper, or 0.

    A loss module that is made anew for each step has no parameters, and so does not count.
    """
    for reference in reversed(modules.references()):
        module = reference()
        if module is None:
            continue
        module_class: type = type(module)
        if module._parameters or registry.framework_for(module_class) is not None:
            return int(reference.key)
    return 0


# Modules


# These let ``_tensors_in`` stay in C, which matters since it runs over all modules in every step.
_parameter_table = operator.attrgetter("_parameters")
_buffer_table = operator.attrgetter("_buffers")
_values = operator.methodcaller("values")


def parameters_in(holders: Iterable[nn.Module]) -> list[torch.Tensor]:
    """The modules' own parameters, without those of their children."""
    return _tensors_in(map(_parameter_table, holders))


def buffers_in(holders: Iterable[nn.Module]) -> list[torch.Tensor]:
    """The modules' own buffers, without those of their children."""
    return _tensors_in(map(_buffer_table, holders))


def _tensors_in(tables: Iterable[object]) -> list[torch.Tensor]:
    filled: list[Any] = list(filter(None, tables))
    try:
        values: list[Any] = functools.reduce(operator.iadd, map(dict.values, filled), [])
    except TypeError:  # A scripted module's tables are not real dicts.
        values = list(itertools.chain.from_iterable(map(_values, filled)))
    return [value for value in values if value is not None]


# Optimizers


def optimized_ids(optimizer: object) -> set[int]:
    """The ids of the optimizer's parameters."""
    return set(map(id, survey.parameters_of(optimizer)))


def optimizers_of(weights: Iterable[torch.Tensor]) -> list[Optimizer]:
    """The optimizers that have any of the weights."""
    weight_ids = set(map(id, weights))
    return [optimizer for optimizer in optimizers if weight_ids & optimized_ids(optimizer)]


def _optimized_weights() -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        yield from survey.parameters_of(optimizer)


# Loose tensors


def loose() -> list[torch.Tensor]:
    references = _loose.valuerefs()
    return alive(references) if references else []


def loose_weights() -> list[torch.Tensor]:
    """The loose tensors that are surely weights.

    The others may be inputs that need a gradient, such as what a pipeline stage receives into.
    """
    optimized = set(map(id, _optimized_weights()))
    return [leaf for leaf in loose() if type(leaf) is nn.Parameter or id(leaf) in optimized]


def adopt(leaves: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Remember those of the leaves that are loose. Returns the ones that were unknown."""
    all_modules = list(modules)
    known_ids = {*map(id, parameters_in(all_modules)), *map(id, buffers_in(all_modules))}
    for key in known_ids.intersection(map(id, loose())):
        _loose.pop(key, None)  # The tensor has since been put into a module.
    known_ids.update(map(id, loose()))
    known_ids.update(gathered_ids())

    unknown = {}
    for leaf in leaves:
        if type(leaf) in PLAIN_CLASSES and id(leaf) not in known_ids:
            unknown[id(leaf)] = leaf
    _loose.update(unknown)
    return list(unknown.values())


# All weights


def gathered_ids() -> set[int]:
    """The ids of the parameters that are only gathered copies of shards."""
    return {id(parameter) for _, parameter in registry.gathered_in(modules)}


def stored_weights(roots: Iterable[nn.Module]) -> Iterator[torch.Tensor]:
    """The plain tensors in which this rank stores all parameters and all optimizer state.

    The monitor calls this while the program runs on, and so while frameworks swap parameters.
    """
    install()
    for root in roots:
        include(root)

    shards = {}
    view_slots = set()
    for adapter in registry.adapters_among(modules):
        if adapter.is_ready():
            shards.update({id(shard): shard for shard in adapter.shards()})
            view_slots.update({(id(module), key) for module, key in adapter.view_slots()})

    parameters = [
        tensor
        for module in modules
        for role, key, tensor in survey.own_tensors(module)
        if role == "parameter" and (id(module), key) not in view_slots
    ]
    # Ask for the gathered copies second, so as to know of any that was made just now.
    left_out = gathered_ids() | shards.keys()

    weights = [weight for weight in parameters if id(weight) not in left_out]
    weights += shards.values()
    weights += loose_weights()
    for optimizer in optimizers:
        weights += [tensor for _, tensor in survey.state_of(optimizer)]
    for weight in weights:
        yield from survey.parts(weight)


# Names for messages


def names() -> dict[int, str]:
    """By id: the path of each module, parameter and buffer, such as ``Net.head.weight``."""
    roots = survey.roots_among(list(modules))
    # If two roots hold one tensor, prefer any other name to that in a graph made by Dynamo.
    roots.sort(key=lambda root: hasattr(root, "graph"))
    paths: dict[int, str] = {}
    for root in roots:
        for path, module in survey.paths(root):
            paths.setdefault(id(module), path)
            for _, key, tensor in survey.own_tensors(module):
                paths.setdefault(id(tensor), f"{path}.{key}")
    return paths


def name_of(weight: torch.Tensor, paths: Mapping[int, str] | None = None) -> str:
    """What a message calls the weight. Give the result of ``names`` to name several faster."""
    path = (paths or names()).get(id(weight))
    if path:
        return f"the parameter {path}"
    return f"a parameter of shape {list(weight.shape)} that is in no module"
