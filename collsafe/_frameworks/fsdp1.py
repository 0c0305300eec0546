"""``FullyShardedDataParallel``, the first FSDP.

FSDP1 has no method that resets it, so this adapter does what the end of its backward pass does.

A *unit* is one wrapper among those of a model. It joins its parameters into one *flat parameter*,
which a *handle* gathers and shards. A unit without parameters has no handle.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, ClassVar

import torch

from collsafe._frameworks.interface import Copy, Framework, Served, first_limit, steps_in_backward
from collsafe._protocol.facts import BACKWARD
from collsafe._protocol.messages import Fact

__protected__ = True

_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"
_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_DEFAULT_HOOKS = "torch.distributed.algorithms._comm_hooks.default_hooks"
_STREAMS = ("_pre_unshard_stream", "_unshard_stream", "_post_backward_stream", "_all_reduce_stream")
_GATHERED_TENSORS = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")

_FIRST_ITERATION = "first iteration"
"""A kind of fact: the rank was still recording the order that prefetching follows."""


def _read_served(frame: FrameType) -> Served:
    """Tell which parameters a collective is for.

    A unit knows only their short names. The root has the full names from its first forward pass on.
    """
    variables = frame.f_locals
    handle = variables["handle"]
    whole_names = variables["state"]._exec_order_data.param_to_fqn
    flat = handle.flat_param
    names: list[str] = []
    for parameter in flat._params or [flat]:
        names += whole_names.get(parameter, ())
    if handle._handle_index is None or not names:
        return Served()

    module = handle._fully_sharded_module
    path = names[0].removesuffix(flat._fqns[0]).rstrip(".")
    return Served(tuple(names), module, path or type(module).__name__)


class Fsdp1(Framework):
    """A unit, and all units inside it."""

    kind = _FSDP
    entries: ClassVar = {_FSDP: ["forward"]}
    serves: ClassVar = {
        f"{_RUNTIME}:_unshard": _read_served,
        f"{_RUNTIME}:_reduce_grad": _read_served,
        f"{_RUNTIME}:_reduce_grad_no_shard": _read_served,
    }
    covers_inner = True

    def _units(self) -> list[Any]:
        unit_class = type(self.wrapper)
        return [module for module in self.wrapper.modules() if isinstance(module, unit_class)]

    def _started_units(self) -> list[Any]:
        """The units that a first forward pass has set up."""
        return [unit for unit in self._units() if unit._is_root is not None]

    def _flat_parameters(self) -> list[Any]:
        return [unit._handle.flat_param for unit in self._units() if unit._handle]

    def is_ready(self) -> bool:
        return "_state_dict_type" in vars(self.wrapper)

    def spans(self) -> Iterator[object]:
        for unit in self._units():
            yield from filter(None, [unit.process_group, getattr(unit, "_inter_node_pg", None)])

    def weights(self) -> Iterator[torch.Tensor]:
        yield from self.wrapper.parameters()
        # In the midst of a pass, ``parameters()`` misses these, since the modules hold views
        # instead.
        for unit in self._units():
            for _, weight in Fsdp1(unit).gathered():
                yield weight

    def shapes(self) -> object:
        shapes: list[tuple[int, ...] | None] = []
        for unit in self._units():
            if unit._handle:
                shapes.append(tuple(unit._handle.flat_param._unpadded_unsharded_size))
            else:
                shapes.append(None)
        return shapes

    def moves(self, weight: torch.Tensor) -> bool:
        return True

    def shards(self) -> Iterator[torch.Tensor]:
        for flat in self._flat_parameters():
            if hasattr(flat, "_local_shard"):
                yield flat._local_shard
            else:
                yield flat.detach()

    def gathered(self) -> Iterator[tuple[str, torch.Tensor]]:
        handle = getattr(self.wrapper, "_handle", None)
        if handle:
            flat = handle.flat_param
            yield f"the flat parameter of {type(self.wrapper.module).__name__}", flat
            yield from zip(flat._fqns, flat._params or (), strict=False)

    def view_slots(self) -> Iterator[tuple[torch.nn.Module, str]]:
        handle = getattr(self.wrapper, "_handle", None)
        if handle:
            flat = handle.flat_param
            for info in (*flat._param_infos, *flat._shared_param_infos):
                yield info.module, info.param_name

    def copies(self) -> Iterator[Copy]:
        paths = {id(module): path for path, module in self.wrapper.named_modules()}
        for unit in self._units():
            if unit._handle:
                yield from _copies_of(unit, paths[id(unit)])

    def limit(self, after_backward: bool) -> str:
        if not after_backward:
            return ""
        are_hooks_known = all(_is_constant(unit._comm_hook_state) for unit in self._units())
        features = {
            "a communication hook that keeps state": not are_hooks_known,
            "an optimizer in backward": steps_in_backward(self.weights()),
        }
        return first_limit("FSDP1", features)

    def gradients(self) -> Iterator[torch.Tensor | None]:
        for flat in self._flat_parameters():
            yield flat.grad

    def facts(self) -> Iterator[Fact]:
        if self.wrapper._exec_order_data.is_first_iter:
            yield Fact(_FIRST_ITERATION, owner=self.key)

    def release(self) -> None:
        for unit in self._started_units():
            stream = unit._device_handle.current_stream()
            for name in _STREAMS:
                stream.wait_stream(getattr(unit, name))
            if unit.cpu_offload.offload_params and unit.compute_device.type != "cpu":
                stream.synchronize()  # A gradient may still be on its way to the host.

            unit.training_state = type(unit.training_state).IDLE
            unit._post_backward_callback_queued = False
            # Only the first pass casts the buffers, and putting them back may undo that cast.
            unit._needs_buffer_dtype_restore_check = True
            unit._exec_order_data.handles_post_forward_order.clear()
            unit._exec_order_data.current_order_index = 0
            if unit._handle:
                _reshard(unit._handle)

    def discard(self, facts: Collection[Fact]) -> None:
        for unit in self._started_units():
            if Fact(_FIRST_ITERATION, owner=self.key) in facts:
                _forget_order(unit)
            if unit._handle and BACKWARD in facts:
                _drop_gradients(unit._handle.flat_param)


def _copies_of(unit: Any, path: str) -> Iterator[Copy]:
    """For each parameter of a unit, the part of it that lies in this rank's shard."""
    group = unit.process_group
    if unit._handle.uses_sharded_strategy:
        group = getattr(unit, "_inter_node_pg", None)  # Only a hybrid strategy has one.
    if not group:
        return

    flat = unit._handle.flat_param
    shard = getattr(flat, "_local_shard", flat).detach()
    for index, (name, place) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
        values = shard[:0]
        if place.in_shard:
            values = shard[place.offset_in_shard :][: place.numel_in_shard]
        weight = flat._params[index] if flat._params else flat
        yield Copy(group, f"{path}.{name}".lstrip("."), weight, values)


def _is_constant(hook_state: object) -> bool:
    """Whether a communication hook's state is one that no step changes."""
    if type(hook_state).__module__ == _DEFAULT_HOOKS:
        return True
    return isinstance(hook_state, torch.distributed.ProcessGroup | None)


def _reshard(handle: Any) -> None:
    flat = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE
    handle._use_sharded_flat_param()
    # Free the gathered tensors. FSDP takes storage of the full size to be gathered already, and
    # after a failure it may hold filler in place of the peers' shards.
    for name in _GATHERED_TENSORS:
        tensor = getattr(flat, name, None)
        if tensor is not None:
            tensor.untyped_storage().resize_(0)

    hook_state = vars(flat).pop("_post_backward_hook_state", None)
    if hook_state is not None:
        hook_state[-1].remove()
    flat._post_backward_called = False
    handle._ran_pre_backward_hook = False
    handle._needs_pre_backward_unshard = False
    handle._prefetched = False
    handle._post_forward_index = None


def _forget_order(unit: Any) -> None:
    """Have the next step record the order that prefetching follows."""
    unit._exec_order_data._iter = 0
    unit._exec_order_data.handles_pre_forward_order.clear()
    if unit._handle:
        unit._handle._pre_forward_order_index = None


def _drop_gradients(flat: Any) -> None:
    for parameter in (flat, *(flat._params or ()), *(flat._shared_params or ())):
        parameter.grad = None
    vars(flat).pop("_saved_grad_shard", None)
    offloaded = getattr(flat, "_cpu_grad", None)
    if offloaded is not None:
        offloaded.zero_()
