"""Fingerprints of the tensors that must be equal on several ranks. They show what no version counter does."""

from __future__ import annotations

import gc
import hashlib
import math
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._protocol.messages import Print
from .._torch import memory, survey
from . import groups, inventory, wrappers

_CHUNK = 1 << 20
_MAX_PRINTS = 4096
"""Of all ranks together, roughly. Beyond that, neighbours share one."""

apart: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""DDP wrappers that have taken an update without averaging, as in local SGD."""


class Replica(NamedTuple):
    holders: str
    """Tells the ranks that hold it from others."""
    name: str
    tensor: torch.Tensor
    shards: int = 1


def _words(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    view = memory.bytes_of(tensor)
    is_aligned = len(view) % 4 == 0 and view.storage_offset() % 4 == 0
    yield from (view.view(torch.int32) if is_aligned else view).split(_CHUNK) if len(view) else ()


def fingerprint(tensor: torch.Tensor) -> int:
    """Computed where the tensor is, and in integers, so that the order of the sum makes no difference."""
    sums = []
    for words in (each for part in survey.parts(tensor) for each in _words(part)):
        sums.append(torch.arange(1, 2 * len(words), 2, device=words.device).mul_(words).sum())
    return hash(tuple(torch.stack(sums).tolist() if sums else ()))


def _of_ddp(wrapper: Any, constant: Container[int]) -> Iterator[Replica]:
    hooks = (type(state).__name__ for _, state in getattr(wrapper, "_comm_hooks", ()))
    if wrapper in apart or "PostLocalSGDState" in hooks or wrapper._join_config.enable:
        return
    holders, prefix = str(groups.ranks_of(wrapper.process_group)), type(wrapper.module).__name__
    buffers = [each for each in wrapper.module.named_buffers() if id(each[1]) in constant]
    for kind, named in (("parameter", wrapper.module.named_parameters()), ("buffer", buffers)):
        for name, tensor in named:
            if name not in wrapper.parameters_to_ignore:
                yield Replica(holders, f"the {kind} {prefix}.{name}", tensor)


def _of_dtensor(name: str, tensor: Any) -> Iterator[Replica]:
    mesh, copied = tensor.device_mesh, [each.is_replicate() for each in tensor.placements]
    if any(copied) and (place := mesh.get_coordinate()) is not None:
        shard = [None if is_copied else index for index, is_copied in zip(place, copied, strict=True)]
        count = math.prod(size for size, is_copied in zip(mesh.shape, copied, strict=True) if not is_copied)
        yield Replica(f"{groups.ranks_of(mesh)} {shard}", f"the parameter {name}", tensor, count)


def under(roots: Iterable[nn.Module], constant: Container[int] = ()) -> Iterator[Replica]:
    """``constant`` are the ids of buffers that DDP has made equal, and that are thought not to have changed."""
    seen: set[int] = set()
    for root in roots:
        for path, module in root.named_modules(prefix=type(root).__name__):
            if id(module) in seen:
                continue
            seen.add(id(module))
            if isinstance(module, DistributedDataParallel):
                yield from _of_ddp(module, constant)
            for key, parameter in module._parameters.items():
                if hasattr(parameter, "placements"):
                    yield from _of_dtensor(f"{path}.{key}", parameter)


def of_the_process(target: Iterable[nn.Module]) -> list[Replica]:
    """For a block that has not followed what ran."""
    inventory.install()
    roots = list(target)
    own = {id(each) for root in roots for each in root.modules()}
    if any(id(each) not in own for each in wrappers.roots()):
        gc.collect()  # What has become of a dead one is of no concern.
    return list(under([*roots, *wrappers.roots()]))


def prints(replicas: Iterable[Replica]) -> Iterator[Print]:
    """Ranks compare those with the same key. Tensors of one name are added up, since their order is not known."""
    by_holders: dict[tuple[str, int], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for each in replicas:
        by_holders[each.holders, each.shards][each.name].append(fingerprint(each.tensor))
    for (holders, shards), named in by_holders.items():
        rows = sorted(named.items())
        size = math.ceil(len(rows) / max(1, _MAX_PRINTS // shards))
        for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
            key = repr((holders, [(name, len(values)) for name, values in chunk])).encode()
            name = chunk[0][0] + (f" or one of the next {len(chunk) - 1} by name" if len(chunk) > 1 else "")
            total = hash(tuple(sum(values) for _, values in chunk))
            yield Print(hashlib.blake2b(key, digest_size=6).hexdigest(), name[:300], total)
