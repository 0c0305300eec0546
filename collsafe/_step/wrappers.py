"""The modules that talk to other ranks by themselves: DDP, FSDP and DeepSpeed's engines, in a target or not."""

from __future__ import annotations

import functools
import gc
import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._runtime import patches
from .._runtime.interrupt import calls_users_code
from .._torch import internals
from . import deepspeed, fsdp, groups, inventory

Listener = Callable[[nn.Module], list[Callable[[bool], None]]]
"""Told that a wrapper is about to run. What it returns is told afterwards whether the method returned."""

_ENTRIES = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", ("_pre_forward",)),
    ("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState", ("_root_pre_forward",)),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", ("forward",)),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", ("forward", "backward", "step")),
)


def follow(listener: Listener) -> None:
    """Call it for each step, since a framework may be imported late."""
    for module, kind, methods in _ENTRIES:
        if (found := getattr(sys.modules.get(module), kind, None)) and patches.is_new(patches.Patch.WRAPPERS, found):
            for name in methods:
                patches.replace(patches.Patch.WRAPPERS, found, name, functools.partial(_telling, listener=listener))


@internals.never_compiled
def _call(functions: list[Callable[[bool], None]], has_returned: bool) -> None:
    for each in functions:
        each(has_returned)


def _telling(plain: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    tell = internals.never_compiled(listener)

    @functools.wraps(plain)
    @calls_users_code
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        after = [] if internals.is_traced() else tell(self if isinstance(self, nn.Module) else args[0])
        if not after:
            return plain(self, *args, **kwargs)
        try:
            result = plain(self, *args, **kwargs)
        except BaseException:
            _call(after, False)
            raise
        _call(after, True)
        return result

    return internals.never_compiled(method, nor_its_callees=False)


def _is_wrapper(module: nn.Module) -> bool:
    if isinstance(module, DistributedDataParallel):
        return "reducer" in vars(module) and module.process_group in internals.registered_groups()
    return fsdp.is_sharded(module) or (deepspeed.is_engine(module) and "micro_steps" in vars(module))


def roots() -> list[nn.Module]:
    """Those that lie in no other."""
    found = list(filter(_is_wrapper, inventory.modules))
    inner = {id(child) for each in found for child in each.modules() if child is not each}
    return [each for each in found if id(each) not in inner]


def around(module: nn.Module) -> list[Any]:
    """The DDP wrappers around a module, which has no reference to them. Accelerate keeps only the module."""

    def search() -> list[Any]:
        found = (each for each in inventory.modules if isinstance(each, DistributedDataParallel))
        return [each for each in found if _is_wrapper(each) and module in each.modules()]

    if len(search()) > 1:
        gc.collect()  # An earlier wrapper may linger on some ranks and not on others.
    return search()


def is_stateless(wrapper: Any) -> bool:
    """Whether a forward pass without gradients leaves nothing behind in it."""
    if deepspeed.is_engine(wrapper):
        return int(wrapper.zero_optimization_stage()) < 3
    return isinstance(wrapper, DistributedDataParallel)


def ranks_of(wrapper: Any) -> tuple[int, ...] | None:
    """None for all."""
    if isinstance(wrapper, DistributedDataParallel):
        return groups.ranks_of(wrapper.process_group)
    if deepspeed.is_engine(wrapper):
        return None
    spans = [span for each in wrapper.modules() if fsdp.is_sharded(each) for span in fsdp.spans(each)]
    return None if (widest := groups.widest(spans)) is None else groups.ranks_of(widest)


def _structure(wrapper: Any) -> str:
    """It must not depend on what is gathered at the moment."""
    is_flat = fsdp.is_first_version(wrapper)
    shapes = [] if is_flat else [tuple(getattr(each, "ds_shape", each.shape)) for each in wrapper.parameters()]
    kinds = [(name, type(each).__name__) for name, each in wrapper.named_modules()]
    return hashlib.blake2b(repr((ranks_of(wrapper), kinds, shapes)).encode(), digest_size=6).hexdigest()


def by_key(is_wanted: Callable[[nn.Module], bool]) -> dict[str, list[nn.Module]]:
    """A key names the same wrapper on all of its ranks: by its structure, and by its age among those that share that.

    Nothing tells the age of those that were made before the first block, so those share a key.
    """

    def search() -> dict[str, list[nn.Module]]:
        alike: dict[str, list[nn.Module]] = defaultdict(list)
        for each in filter(is_wanted, roots()):
            alike[_structure(each)].append(each)
        return alike

    if not (dist.is_available() and dist.is_initialized()):
        return {}
    if any(len(twins) > 1 for twins in search().values()):
        gc.collect()  # A dead one may linger on some ranks and not on others.
    serials = {id(each()): each.key for each in reversed(inventory.modules.references())}
    found: dict[str, list[nn.Module]] = defaultdict(list)
    for structure, twins in search().items():
        for age, each in enumerate(sorted(twins, key=lambda each: -serials[id(each)])):
            found[f"{structure}.{age if serials[id(each)] > 0 else 'old'}"].append(each)
    return found


def spans_of(weights: Iterable[torch.Tensor], ignored: Container[int]) -> Iterator[tuple[int, ...] | None]:
    """For each wrapper or mesh that has any of these weights: its ranks, or None for all."""
    wanted = [each for each in weights if id(each) not in ignored]
    ids = set(map(id, wanted))
    yield from {groups.ranks_of(each.device_mesh) for each in wanted if hasattr(each, "device_mesh")}
    for wrapper in roots():
        if not ids.isdisjoint(map(id, weights_of(wrapper))):
            yield ranks_of(wrapper)


def weights_of(wrapper: nn.Module) -> Iterator[torch.Tensor]:
    """Without those that DDP was told to leave alone."""
    if not isinstance(wrapper, DistributedDataParallel):
        return wrapper.parameters()
    return (each for name, each in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore)
