"""Find the tensors that hold what the process has learned, and the memory behind them.

This is the one place that walks modules and optimizers for their tensors. ``everything`` finds the
modules and optimizers by a search of the heap, so it needs no patch and no target.
"""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

__protected__ = True
__may_wait_for_device__ = True

LOCAL_SHARD = "_local_tensor"
"""The attribute in which a DTensor keeps this rank's shard."""

shard_attributes: list[str] = []
"""Attributes in which a framework keeps this rank's shard of a parameter that it has emptied.

The registry of adapters fills this list.
"""


class Found(NamedTuple):
    """A tensor, and what a message calls it."""

    tensor: torch.Tensor
    name: str
    is_trained: bool
    is_buffer: bool = False


# One tensor

_has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
"""False for a sparse or an MKL-DNN tensor, and for one that ``vmap`` or ``grad`` has wrapped."""


def is_plain(tensor: object) -> bool:
    """Whether the object is a tensor with memory of its own that can be read."""
    # This runs for each collective, so the usual case comes first, and calls no helper.
    if type(tensor) is torch.Tensor and not torch._C._is_torch_function_mode_enabled():
        return _has_storage(tensor) and not (
            tensor.is_meta or tensor.is_nested or tensor.is_quantized
        )

    tensor_class: Any = type(tensor)
    if issubclass(
        tensor_class, nn.parameter.UninitializedParameter | nn.parameter.UninitializedBuffer
    ):
        return False
    if not isinstance(tensor, torch.Tensor):
        return False
    if tensor_class.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunction():
        return _has_storage(tensor) and not (
            tensor.is_meta or tensor.is_nested or tensor.is_quantized
        )


def is_leaf(tensor: torch.Tensor) -> bool:
    """Like ``Tensor.is_leaf``, but without raising for a view whose base has been written to.

    FSDP1 keeps such views.
    """
    base = tensor._base
    if base is not None and base.requires_grad:
        return False
    return tensor.is_leaf


def is_emptied(weight: torch.Tensor) -> bool:
    """Whether a framework keeps this parameter's values in a shard beside it."""
    return any(map(hasattr, itertools.repeat(weight), shard_attributes))


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, without the autograd of ``to_local``. Else the tensor."""
    return getattr(tensor, LOCAL_SHARD, tensor)


def parts(tensor: Any) -> Iterator[torch.Tensor]:
    """The plain tensors in which this rank stores a tensor, which may be sharded or quantised."""
    for attribute in shard_attributes:
        shard = getattr(tensor, attribute, None)
        if isinstance(shard, torch.Tensor):
            yield from parts(shard)
            return

    if is_plain(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        inner_names = tensor.__tensor_flatten__()[0]
        for name in inner_names:
            yield from parts(getattr(tensor, name))


# Modules and optimizers. Their tables are copied first, since another thread may change them.


def roots_among(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the modules that are not a child of any module in ``modules``."""
    child_ids = {id(child) for module in modules for child in list(module._modules.values())}
    return [module for module in modules if id(module) not in child_ids]


def paths(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, but a module need not be hashable. Paths start with a class name."""
    pending = [(type(root).__name__, root)]
    seen_ids = set()
    while pending:
        path, module = pending.pop()
        if id(module) in seen_ids:
            continue
        seen_ids.add(id(module))
        yield path, module
        for key, child in reversed(list(module._modules.items())):
            if child is not None:
                pending.append((f"{path}.{key}", child))


def own_tensors(module: nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield "parameter" or "buffer", the key and the tensor, for each of a module's own tensors."""
    for role, table in (("parameter", module._parameters), ("buffer", module._buffers)):
        for key, tensor in list(table.items()):
            if tensor is not None:
                yield role, key, tensor


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor of an optimizer's state with its key, such as ``exp_avg``."""
    for state in list(getattr(optimizer, "state", {}).values()):
        if not isinstance(state, dict):
            continue
        for key, value in list(state.items()):
            if isinstance(value, torch.Tensor):
                yield key, value


# The whole process


def everything(weights: Iterable[torch.Tensor], result_addresses: Container[int]) -> list[Found]:
    """The plain parts of all parameters, buffers and optimizer state, each once.

    ``weights`` are included even if the search misses them. ``result_addresses`` are where the
    collectives that the caller cares about write their results. They help to recognise a weight
    that is a bare tensor.
    """
    by_id: dict[int, Found] = {}
    for found in _candidates(weights, result_addresses):
        for part in parts(found.tensor):
            by_id.setdefault(id(part), found._replace(tensor=part))
    return list(by_id.values())


def _candidates(
    weights: Iterable[torch.Tensor], result_addresses: Container[int]
) -> Iterator[Found]:
    """Yield the tensors for ``everything``. One that comes repeatedly has its best name first."""
    objects = instances(nn.Module, Optimizer, torch.Tensor)

    for root in roots_among(_set_up(objects, nn.Module, "_modules")):
        for path, module in paths(root):
            for role, key, tensor in own_tensors(module):
                name = f"the {role} {path}.{key}"
                yield Found(tensor, name, tensor.requires_grad, is_buffer=role == "buffer")

    for optimizer in _set_up(objects, Optimizer, "param_groups"):
        owner = type(optimizer).__name__
        for tensor in parameters_of(optimizer):
            yield Found(tensor, f"a parameter of {owner}", tensor.requires_grad)
        for key, tensor in state_of(optimizer):
            yield Found(tensor, f"{key} in the state of {owner}", tensor.requires_grad)

    yield from map(_nameless, weights)
    for candidate in objects:
        is_tensor = type(candidate) is torch.Tensor
        if isinstance(candidate, nn.Parameter) or (
            is_tensor and _is_updated_by_hand(candidate, result_addresses)
        ):
            yield _nameless(candidate)


def _set_up(objects: list[Any], base: type, sign: str) -> list[Any]:
    """The instances of ``base`` whose constructor has come as far as the attribute ``sign``."""
    return [found for found in objects if isinstance(found, base) and sign in vars(found)]


def _nameless(weight: torch.Tensor) -> Found:
    # It counts as trained even if it needs no gradient, as with FSDP1's shards.
    return Found(weight, f"a weight of shape {list(weight.shape)}", is_trained=True)


def _is_updated_by_hand(tensor: torch.Tensor, result_addresses: Container[int]) -> bool:
    if not (tensor.requires_grad and is_leaf(tensor) and is_plain(tensor)):
        return False
    # An input that needs a gradient is a leaf too, and must be left out. Unlike a weight, it is
    # never written to (its version stays 0), and no collective sums its gradient.
    if tensor._version > 0 or tensor.data_ptr() in result_addresses:
        return True
    gradient = tensor.grad
    return gradient is not None and is_plain(gradient) and gradient.data_ptr() in result_addresses


def instances(*bases: type) -> list[Any]:
    """All instances of the classes that the garbage collector knows of."""
    classes: set[type] = set()
    pending = list(bases)
    while pending:
        found_class = pending.pop()
        classes.add(found_class)
        pending += set[type](type.__subclasses__(found_class)) - classes
    class_ids = set(map(id, classes))

    # No Python code may run while the list of all objects exists, because the interpreter could
    # then switch to another thread. If that thread is still building a tuple, the list's second
    # reference to the tuple makes it fail. So three lazy iterators fill, sift and empty the list,
    # and one call into C runs them all. The list is sifted by ids, since hashing a class can run
    # Python code too.
    objects: list[Any] = []
    fill = map(objects.extend, map(gc.get_objects, [None]))
    sift = itertools.compress(objects, map(class_ids.__contains__, map(id, map(type, objects))))
    empty = map(list.clear, [objects])
    results = list(itertools.chain(fill, sift, empty))
    return results[1:-1]  # ``fill`` and ``empty`` each give one None.
