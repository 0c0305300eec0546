"""``fully_shard``, or FSDP2.

After a failure, it is not enough to zero the gradients: FSDP2 would then silently give wrong
weights.

A *unit* is a module that ``fully_shard`` was called on. Its *groups* are sets of parameters that
are gathered together. FSDP2 keeps a *record* of each parameter, with its shard and its gathered
copy.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any, ClassVar

import torch

from collsafe._frameworks.interface import Framework, Served, class_named
from collsafe._protocol.facts import BACKWARD
from collsafe._protocol.messages import Fact

__protected__ = True

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_WINDOW_ATTRIBUTES = (
    "_partial_reduce_output",
    "_partial_reduce_output_layout",
    "_post_backward_pending",
)
"""What a group carries from one micro-batch to the next."""
_STREAMS = (
    "all_gather_copy_in_stream",
    "all_gather_stream",
    "reduce_scatter_stream",
    "all_reduce_stream",
)


def _read_served(frame: FrameType) -> Served:
    variables = frame.f_locals
    group = variables["self"]
    records = variables.get("fsdp_params_with_grad", group.fsdp_params)
    names = tuple([record._param_fqn for record in records])
    if None in names:  # They get their names in the first forward pass.
        return Served()
    if len(names) < len(group.fsdp_params):
        return Served(names)
    module = group.modules[0]
    return Served(names, module, group._module_fqn or type(module).__name__.removeprefix("FSDP"))


class Fsdp2(Framework):
    """A unit, and all units inside it."""

    kind = "torch.distributed.fsdp:FSDPModule"
    entries: ClassVar = {f"{_PACKAGE}._fsdp_state:FSDPState": ["_root_pre_forward"]}
    serves: ClassVar = {
        f"{_PACKAGE}._fsdp_param_group:unshard": _read_served,
        f"{_PACKAGE}._fsdp_param_group:post_backward": _read_served,
    }
    covers_inner = True

    @staticmethod
    def wrapper_of(owner: Any, args: Sequence[Any]) -> Any:
        return args[0]  # The entry is a forward hook, which is given the module.

    def _units(self) -> list[Any]:
        unit_class = class_named(self.kind)
        return [module for module in self.wrapper.modules() if issubclass(type(module), unit_class)]

    def _groups(self) -> list[Any]:
        return [group for unit in self._units() for group in _groups_of(unit._get_fsdp_state())]

    def spans(self) -> Iterator[object]:
        # Take the meshes from the groups, since the parameters are plain tensors while gathered.
        return (group.mesh_info.mesh for group in self._groups())

    def moves(self, weight: torch.Tensor) -> bool:
        return True

    def shards(self) -> Iterator[torch.Tensor]:
        return (record.sharded_param for record in _records_of(self._groups()))

    def gathered(self) -> Iterator[tuple[str, torch.Tensor]]:
        for record in _records_of(_groups_of(self.wrapper._get_fsdp_state())):
            if hasattr(record, "_unsharded_param"):  # It exists from the first forward pass.
                yield str(record._param_fqn), record._unsharded_param

    def gradients(self) -> Iterator[torch.Tensor | None]:
        groups = self._groups()
        for owner, name in _places_of_gradients(groups):
            yield getattr(owner, name)
        for group in groups:
            partly_reduced = getattr(group, "_partial_reduce_output", None)
            if isinstance(partly_reduced, dict):
                yield from partly_reduced.values()
            else:
                yield partly_reduced

    def rewind_limit(self) -> str:
        return ""

    def return_to(self, place: object) -> None:
        self.release()

    def drop_gradients(self) -> None:
        self.release()
        self.discard([BACKWARD])

    def release(self) -> None:
        # Versions of torch differ in which gradients their reset drops. So save them all, and put
        # them back afterwards.
        groups = self._groups()
        kept = _save_window(groups)

        for unit in self._units():
            state = unit._get_fsdp_state()
            if not state._is_root:  # It is None on a rank that has never begun a forward pass.
                continue
            if hasattr(unit, "reset_iter_state"):
                unit.reset_iter_state()
            else:
                _reset(state)

        for record in _records_of(groups):
            if getattr(record, "grad_offload_event", None) is not None:
                # The gradient's memory must not go before the copy has ended.
                record.grad_offload_event.synchronize()
                record.grad_offload_event = None

        for owner, name, value in kept:
            setattr(owner, name, value)

    def discard(self, facts: Collection[Fact]) -> None:
        if BACKWARD not in facts:
            return
        groups = self._groups()
        for owner, name in _places_of_gradients(groups):
            setattr(owner, name, None)
        for group, name, value in _window_attributes(groups):
            if isinstance(value, dict | bool):
                setattr(group, name, type(value)())
            else:
                setattr(group, name, None)


def _groups_of(state: Any) -> list[Any]:
    """A unit's own groups. Older versions of torch have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    if state._fsdp_param_group:
        return [state._fsdp_param_group]
    return []


def _records_of(groups: list[Any]) -> Iterator[Any]:
    for group in groups:
        yield from group.fsdp_params


def _places_of_gradients(groups: list[Any]) -> Iterator[tuple[Any, str]]:
    """Each object that may hold a gradient, with the name of the attribute."""
    for record in _records_of(groups):
        yield record.sharded_param, "grad"
        # These have not been reduced yet.
        if hasattr(record, "_unsharded_param"):
            yield record._unsharded_param, "grad"
        if "unsharded_accumulated_grad" in vars(record):
            yield record, "unsharded_accumulated_grad"


def _window_attributes(groups: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Group, name and value, for those attributes that this version of torch has."""
    for group in groups:
        for name in _WINDOW_ATTRIBUTES:
            if name in vars(group):
                yield group, name, vars(group)[name]


def _save_window(groups: list[Any]) -> list[tuple[Any, str, Any]]:
    """Owner, name and value of each attribute that holds something of the window's gradients."""
    saved = [(owner, name, getattr(owner, name)) for owner, name in _places_of_gradients(groups)]
    for group, name, value in _window_attributes(groups):
        if isinstance(value, dict):
            value = dict(value)  # A reset empties it in place.
        saved.append((group, name, value))
    return saved


def _reset(root_state: Any) -> None:
    """Do what ``reset_iter_state`` does, on a torch before 2.13."""
    # The state that is dropped below holds tensors that these streams may still be using.
    communication = root_state._comm_ctx
    for name in _STREAMS:
        root_state._device_handle.current_stream().wait_stream(getattr(communication, name))
    communication.all_gather_state = None
    communication.reduce_scatter_state = None
    getattr(communication, "reduce_scatter_states", []).clear()
    communication.post_forward_order.clear()

    context = root_state._state_ctx
    context.iter_forward_root = None
    context.post_backward_final_callback_queued = False
    for state in context.all_states:
        idle = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        state._training_state = idle
        for group in _groups_of(state):
            work = getattr(group._all_gather_result, "all_gather_work", None)
            if work is not None:
                work.wait()
            group._wait_for_post_backward()
            group._all_gather_result = None
            group._reshard_after_forward_event = None
            group._post_forward_indices.clear()
            group._training_state = idle
            group._to_sharded()
