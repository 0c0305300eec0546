"""The insides of DeepSpeed's ZeRO optimizers, for the adapter in ``deepspeed``.

Stage 1 shards the optimizer's state, stage 2 also the gradients, and stage 3 also the parameters.
Releases differ in which attributes they have, hence the many uses of ``hasattr`` and ``getattr``.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from collsafe._frameworks.interface import Reader, Served
from collsafe._runtime.cpython import frames

__protected__ = True

PACKAGE = "deepspeed.runtime.zero"
OPTIMIZERS = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")
_FETCHES_IN_PROGRESS = (
    "inflight_param_registry",
    "active_backward_submodules",
    "ongoing_fetch_leaf_module_events",
)

_names_by_number: dict[int, str] = {}
"""Each parameter's name by its ``ds_id`` in stage 3, a number that may differ between ranks."""


# What a collective is for


def _read_gather(frame: FrameType) -> Served:
    variables = frame.f_locals
    if "params" in variables:
        return _served_by_name(variables["params"], frame)
    return _served_by_name(variables["param_list"], frame)


def _read_scatter(frame: FrameType) -> Served:
    return _served_by_name(frame.f_locals["params_in_bucket"], frame)


def _read_reduction(frame: FrameType) -> Served:
    """Stages 1 and 2 lay a bucket out in the order in which its gradients came."""
    optimizer = frame.f_locals["self"]
    bucket = optimizer.ipg_buckets[frame.f_locals["comm_dtype"]]
    weights = [optimizer.bit16_groups[group][index] for group, index, _ in bucket.params]
    return Served(tuple([optimizer.param_names[weight] for weight in weights]))


def _served_by_name(parameters: Sequence[Any], frame: FrameType) -> Served:
    if any(parameter.ds_id not in _names_by_number for parameter in parameters):
        _learn_names(frame)
    names = [_names_by_number.get(parameter.ds_id, "") for parameter in parameters]
    if not all(names):
        return Served()
    return Served(tuple(sorted(names)))


def _learn_names(frame: FrameType) -> None:
    """Fill ``_names_by_number`` from a fetch hook on the stack, which knows the whole model."""
    for caller in frames.walk(frame):
        if not caller.f_code.co_name.startswith("pre_sub_module_"):
            continue
        for name, parameter in caller.f_locals["self"].module.named_parameters():
            if hasattr(parameter, "ds_id"):
                _names_by_number.setdefault(parameter.ds_id, name)


READERS: Mapping[str, Reader] = {
    f"{PACKAGE}.partition_parameters:all_gather_coalesced": _read_gather,
    f"{PACKAGE}.partition_parameters:_all_gather": _read_gather,
    f"{PACKAGE}.stage3:__reduce_and_partition_ipg_grads": _read_scatter,
    f"{PACKAGE}.stage_1_and_2:reduce_ipg_grads": _read_reduction,
}


# Gradients


def has_accumulated(optimizer: Any, stage: int) -> bool:
    """Whether there has been a backward pass since the last update."""
    if stage == 0 or not hasattr(optimizer, "micro_step_id"):
        return False
    if stage < 3:
        return bool(optimizer.micro_step_id >= 0)
    # Stage 3 counts a backward pass only at the next forward pass.
    is_uncounted = getattr(optimizer, "_epilogue_ran_this_backward", False)
    return bool(is_uncounted or optimizer.micro_step_id > 0)


def reduced_shards(optimizer: Any) -> list[Any]:
    """This rank's shards of the window's gradients. An offloaded one is given by its norm."""
    if getattr(optimizer, "cpu_offload", False) or getattr(optimizer, "offload_optimizer", False):
        return list(optimizer.norm_for_param_grads.values())
    return [shard for group in optimizer.averaged_gradients.values() for shard in group or ()]


def end_backward(optimizer: Any) -> None:
    """Reset the counters by which any of DeepSpeed's optimizers knows that backward is running."""
    hook_state = getattr(optimizer, "_backward_hook_state", None)
    if hook_state is not None:
        hook_state.reset_for_new_step()
        hook_state.backward_active_depth = 0
        hook_state.remaining_grad_acc_hooks = 0
    elif hasattr(optimizer, "_backward_active_depth"):
        optimizer._backward_active_depth = 0
        optimizer._remaining_grad_acc_hooks = 0


def drop_gradients(optimizer: Any, stage: int) -> None:
    """Drop the window's gradients, wherever on their way to the shards they are."""
    # In stage 3 this also has the next gradients overwrite the accumulated ones.
    optimizer.zero_grad()
    _empty_buckets(optimizer, stage)
    _drop_offloaded_gradients(optimizer, stage)
    if stage == 3:
        return

    optimizer.extra_large_param_to_reduce.clear()
    optimizer._clear_previous_reduced_grads()
    optimizer._release_ipg_buffers()
    if hasattr(optimizer, "_release_preflattened_grad_buffers"):
        optimizer._release_preflattened_grad_buffers()
    for sums in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
        sums.update(dict.fromkeys(sums))
    optimizer.micro_step_id = sys.modules[type(optimizer).__module__].INITIAL_MICRO_STEP_ID


def _empty_buckets(optimizer: Any, stage: int) -> None:
    is_reduced = optimizer.params_already_reduced
    if isinstance(is_reduced, dict):
        is_reduced.update(dict.fromkeys(is_reduced, False))
    else:
        is_reduced[:] = [False] * len(is_reduced)

    for bucket in optimizer.ipg_buckets.values():
        if stage < 3:
            bucket.clear()
        elif hasattr(bucket, "clear_params"):
            bucket.clear_params()
        else:  # Its ``clear`` would let go of the buffer too.
            bucket.params = []
            bucket.elements = 0


def _drop_offloaded_gradients(optimizer: Any, stage: int) -> None:
    offloads = optimizer.offload_optimizer if stage == 3 else optimizer.cpu_offload
    if offloads:
        # Gradients may be on their way to the host.
        sys.modules["deepspeed"].get_accelerator().synchronize()
        optimizer.reset_cpu_buffers()
    for name, value in vars(optimizer).items():
        # These say which gradients the window has offloaded.
        if name.startswith("_offload_") and name.endswith("_ids"):
            value.clear()


# The parameters of stage 3


def forward_stack() -> list[object]:
    """The modules whose forward pass has begun and not ended. All engines share the list."""
    stack: list[object] = sys.modules[f"{PACKAGE}.parameter_offload"].FWD_MODULE_STACK
    return stack


def release_parameters(engine: Any) -> None:
    """Free all gathered parameters, and forget the trace that prefetching follows.

    Each rank stopped with other parameters gathered, and at another place in the trace.
    """
    # An engine that is not trained has no optimizer around this object.
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    coordinator = offload.get_param_coordinator()
    for name in _FETCHES_IN_PROGRESS:
        getattr(coordinator, f"_PartitionedParameterCoordinator__{name}", set()).clear()
    for parameter in engine.module.parameters():
        statuses = type(parameter.ds_status)
        if parameter.ds_status is statuses.INFLIGHT:
            parameter.ds_status = statuses.AVAILABLE  # Only so that the release below accepts it.

    coordinator.release_and_reset_all(engine.module)
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    for module in engine.module.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False


def forget_backward_hooks(engine: Any) -> None:
    """Reset what each module counts to know when backward has left it."""
    for module in engine.module.modules():
        getattr(module, "ds_recompute_parameters", set()).clear()
        module.applied_pre_backward_ref_cnt = 0
        module.ds_grads_remaining = 0
