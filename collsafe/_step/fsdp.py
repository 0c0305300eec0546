"""Fully sharded modules. Zeroing the gradients is not enough here: it gives wrong weights and no error."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from .._protocol.messages import Fact
from .part import BACKWARD

_OF_THE_WINDOW = ("_partial_reduce_output", "_post_backward_pending")
"""What a parameter group carries from one micro-batch to the next."""


def _kinds() -> tuple[Any, Any]:
    """FSDP2's class and FSDP1's, if the program has imported them."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return ((), ()) if fsdp is None else (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, _kinds())


def _parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))


def spans(module: Any) -> Iterator[object]:
    if isinstance(module, _kinds()[0]):
        # Not from its parameters, which are plain tensors for as long as they are gathered.
        yield from (group.mesh_info.mesh for group in _parameter_groups(module))
    else:
        yield from filter(None, [module.process_group, getattr(module, "_inter_node_pg", None)])


def is_first_version(module: nn.Module) -> bool:
    return isinstance(module, _kinds()[1])


def _own_parameters(module: nn.Module) -> list[Any]:
    groups = _parameter_groups(module) if isinstance(module, _kinds()[0]) else ()
    return [each for group in groups for each in group.fsdp_params]


def shards(model: nn.Module) -> Iterator[nn.Parameter]:
    """FSDP2's weights, which its modules do not show while they are gathered."""
    return (each.sharded_param for module in model.modules() for each in _own_parameters(module))


def own_gathered_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The stand-ins for the shards on which FSDP2 runs forward and backward. They exist from the first forward pass."""
    found = (each for each in _own_parameters(module) if hasattr(each, "_unsharded_param"))
    return ((str(each._param_fqn), each._unsharded_param) for each in found)


def gathered_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return (each for module in model.modules() for each in own_gathered_parameters(module))


def obstacle(module: nn.Module) -> str:
    if is_first_version(module):
        return "FullyShardedDataParallel cannot be put back after a failure. fully_shard can"
    if not hasattr(module, "reset_iter_state"):
        return "this version of torch cannot put FSDP back after a failure: it has no reset_iter_state()"
    return ""


def _holders_of_gradients(groups: list[Any]) -> Iterator[tuple[Any, str]]:
    for parameter in (each for group in groups for each in group.fsdp_params):
        yield parameter.sharded_param, "grad"
        # Those that have not been reduced yet.
        if hasattr(parameter, "_unsharded_param"):
            yield parameter._unsharded_param, "grad"
        if "unsharded_accumulated_grad" in vars(parameter):
            yield parameter, "unsharded_accumulated_grad"


def discard(modules: list[Any], facts: Collection[Fact]) -> None:
    """Versions of torch differ in which gradients their reset drops. Here they all go, or all stay."""
    groups = [group for module in modules for group in _parameter_groups(module)]
    holders = list(_holders_of_gradients(groups))
    kept = [(holder, name, getattr(holder, name)) for holder, name in holders]
    for group in groups:
        kept += [(group, name, vars(group)[name]) for name in _OF_THE_WINDOW if name in vars(group)]
        if layout := vars(group).get("_partial_reduce_output_layout"):
            kept.append((group, "_partial_reduce_output_layout", dict(layout)))  # The reset empties it in place.
    for module in modules:
        if module._get_fsdp_state()._is_root:  # None on a rank that has never begun a forward pass.
            module.reset_iter_state()
    for holder, name, value in [(*each, None) for each in holders] if BACKWARD in facts else kept:
        setattr(holder, name, value)
