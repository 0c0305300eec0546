"""``DistributedDataParallel``: put its reducer back, with the buckets that it would have had.

The reducer is DDP's C++ object, which sums the gradients in *buckets*. DDP *rebuilds* the buckets
once, in the forward pass after its first backward pass, with a layout that the group's first rank
broadcasts. The layout decides the order of the sums, and so the last bits of the weights.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from collsafe._frameworks.interface import (
    Copy,
    Framework,
    Holding,
    class_named,
    first_limit,
    steps_in_backward,
)
from collsafe._protocol.facts import BACKWARD, NO_STEP
from collsafe._protocol.messages import Fact
from collsafe._torch import internals
from collsafe._torch.tap import tap

__protected__ = True

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_POWER_SGD = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook:PowerSGDState"
_UNREADY_INDICES = re.compile(r"indices which did not receive grad for rank \d+:([ \d]*)")
"""The reducer tells which gradients it lacks only in the text of an error."""

# The kinds of fact that say which layout a rank has.
_FIRST_BUCKETS = "first buckets"
_REBUILT_BUCKETS = "rebuilt buckets"


class Ddp(Framework):
    """A module under ``DistributedDataParallel``."""

    kind = _DDP
    entries: ClassVar = {_DDP: ["_pre_forward"]}
    syncs_buffers = True
    discard_takes_collectives = True

    def is_ready(self) -> bool:
        if "reducer" not in vars(self.wrapper):
            return False
        return self.wrapper.process_group in internals.registered_groups()

    def spans(self) -> list[object]:
        return [self.wrapper.process_group]

    def is_stateless(self) -> bool:
        return True

    def weights(self) -> Iterator[torch.Tensor]:
        for name, weight in self.wrapper.module.named_parameters():
            if name not in self.wrapper.parameters_to_ignore:
                yield weight

    def holding(self) -> Holding:
        names = {name for name, _ in self.wrapper.module.named_parameters()}
        if names.isdisjoint(self.wrapper.parameters_to_ignore):
            return Holding.ALL
        return Holding.PART  # The parameters that DDP ignores may differ between ranks.

    def limit(self, after_backward: bool) -> str:
        ddp = self.wrapper
        is_reducer_known = hasattr(ddp.reducer, "_reset_state")
        is_static_with_unused = ddp.static_graph and ddp.find_unused_parameters
        features = {
            "a reducer that this version of collsafe does not know": not is_reducer_known,
            "both static_graph and find_unused_parameters": is_static_with_unused,
            "Join": ddp._join_config.enable,
            "mixed_precision": ddp.mixed_precision is not None,
            "the Python reducer": getattr(ddp, "_use_python_reducer", False),
            "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        }
        if after_backward:
            are_hooks_known = all(map(_is_power_sgd, self._hook_states()))
            features["a communication hook that keeps state"] = not are_hooks_known
            features["an optimizer in backward"] = steps_in_backward(ddp.parameters())
        return first_limit("DDP", features)

    def _hook_states(self) -> list[Any]:
        """The state of each communication hook that keeps any."""
        hooks = getattr(self.wrapper, "_comm_hooks", ())
        return [state for _, state in hooks if not isinstance(state, dist.ProcessGroup | None)]

    def unused_parameters(self) -> Iterable[str]:
        try:
            self.wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            found = _UNREADY_INDICES.search(str(error))
            indices = map(int, found[1].split()) if found else ()
            parameters = _reducer_parameters(self.wrapper)
            names = {id(weight): name for name, weight in self.wrapper.module.named_parameters()}
            return [names[id(parameters[index])] for index in indices]
        return ()

    # Replicas

    def copies(self) -> Iterator[Copy]:
        return self._copies_among(self.wrapper.module.named_parameters())

    def buffer_copies(self) -> Iterator[Copy]:
        return self._copies_among(self.wrapper.module.named_buffers())

    def _copies_among(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Copy]:
        if any(type(state).__name__ == "PostLocalSGDState" for state in self._hook_states()):
            return  # Local SGD lets the ranks drift apart.
        for name, tensor in named_tensors:
            if name not in self.wrapper.parameters_to_ignore:
                yield Copy(self.wrapper.process_group, name, tensor)

    def is_compared_after_failure(self) -> bool:
        # Under Join, a rank that has run out of data takes no more updates.
        return not self.wrapper._join_config.enable

    def model_name(self) -> str:
        return type(self.wrapper.module).__name__

    def skips_averaging(self) -> bool:
        return not self.wrapper.require_backward_grad_sync

    # Buffers

    def will_sync_buffers(self) -> bool:
        return bool(self.wrapper.will_sync_module_buffers())

    def sync_state(self) -> object:
        return self.wrapper.require_forward_param_sync

    def set_sync_state(self, state: object) -> None:
        self.wrapper.require_forward_param_sync = state

    # Going back to before several steps

    _layout: tuple[bool, list[list[int]]] | None = None
    """Whether the buckets had been rebuilt when their layout was last read, and that layout."""

    def rewind_limit(self) -> str:
        features = {
            "static_graph": self.wrapper.static_graph,
            "a communication hook that keeps state": self._hook_states(),
        }
        return self.limit(after_backward=True) or first_limit("DDP", features)

    def settle(self) -> None:
        ddp = self.wrapper
        if not ddp._has_rebuilt_buckets and ddp.reducer._rebuild_buckets():
            ddp._has_rebuilt_buckets = True

    def place(self) -> object:
        ddp = self.wrapper
        # Reading the layout takes as much memory as the gradients do, if only for a moment.
        if self._layout is None or self._layout[0] != ddp._has_rebuilt_buckets:
            messages = [] if ddp.find_unused_parameters else _layout_messages(ddp)
            self._layout = (ddp._has_rebuilt_buckets, messages)
        return (*self._layout, ddp.require_forward_param_sync)

    def forget_place(self) -> None:
        self._layout = None

    def return_to(self, place: Any) -> None:
        ddp = self.wrapper
        is_rebuilt, messages, ddp.require_forward_param_sync = place
        ddp.reducer._reset_state()
        if messages:
            _rebuild_buckets(ddp, messages)
        if not is_rebuilt:
            ddp.reducer._reset_state()  # The next backward pass has yet to show the best order.
        ddp._has_rebuilt_buckets = is_rebuilt
        self._layout = (is_rebuilt, messages)

    # Putting a step back

    def save(self) -> None:
        ddp = self.wrapper
        self._learns_graph = ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
        self._saved_hooks: list[tuple[Any, dict[str, Any]]] = []
        if ddp._comm_hooks:
            for state in filter(_is_power_sgd, self._hook_states()):
                self._saved_hooks.append((state, _save_power_sgd(state)))

    def facts(self) -> Iterator[Fact]:
        if self.wrapper._has_rebuilt_buckets:
            yield Fact(_REBUILT_BUCKETS, self.key)
        else:
            yield Fact(_FIRST_BUCKETS, self.key)

    def obstacle(self, facts: Collection[Fact]) -> str:
        if NO_STEP in facts and self._may_rebuild_be_due(facts):
            return "DDP's buckets have to be settled by all ranks, and some were in no step"
        return ""

    def discard(self, facts: Collection[Fact]) -> None:
        ddp = self.wrapper
        for state, attributes in self._saved_hooks:
            for name, value in attributes.items():
                setattr(state, name, value)

        if self._learns_graph:
            _make_reducer_anew(ddp)
        elif self._may_rebuild_be_due(facts):
            _settle_buckets(ddp)
        ddp.reducer._reset_state()
        ddp._has_rebuilt_buckets = False
        # This flag decides whether buffers are broadcast, and only some ranks have set it.
        ddp.require_forward_param_sync = True

        if ddp.find_unused_parameters and BACKWARD not in facts:
            # The reset also forgot which parameters the window's earlier micro-batches used.
            for index, parameter in enumerate(_reducer_parameters(ddp)):
                if parameter.grad is not None:
                    ddp.reducer._autograd_hook(index)

    def _may_rebuild_be_due(self, facts: Collection[Fact]) -> bool:
        if self.wrapper.find_unused_parameters:
            return False  # DDP then never rebuilds.
        if Fact(_FIRST_BUCKETS, self.key) not in facts:
            return False
        # A backward pass before any rebuild means that none was due yet.
        return Fact(_REBUILT_BUCKETS, self.key) in facts or BACKWARD not in facts


def _is_power_sgd(hook_state: object) -> bool:
    return type(hook_state) is class_named(_POWER_SGD)


def _save_power_sgd(state: Any) -> dict[str, Any]:
    """The attributes of PowerSGD's state, copied as far as the hook writes into them."""
    attributes = {name: getattr(state, name) for name in state.__slots__}
    # The hook writes into its small factors, so clone those. Its error tensors are as large as the
    # model, and it only ever replaces them, so a copy of their dict is enough.
    for name in ("p_memory_dict", "q_memory_dict"):
        attributes[name] = {index: factor.clone() for index, factor in attributes[name].items()}
    attributes["error_dict"] = dict(state.error_dict)
    attributes["rng"] = copy.deepcopy(state.rng)
    return attributes


def _make_reducer_anew(ddp: Any) -> None:
    """Replace the reducer, after a failure in the first step with ``static_graph``.

    The reducer counts the hooks of its first backward pass, and cannot be told to count again.
    """
    ddp.reducer._remove_autograd_hooks()
    parameters, are_sparse = _reducer_inputs(ddp)
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, True)
    ddp.reducer._set_static_graph()
    ddp.logger._set_static_graph()
    ddp._static_graph_delay_allreduce_enqueued = False
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)


def _reducer_inputs(ddp: Any) -> Any:
    """The parameters in the reducer's order, and for each whether its gradient is sparse."""
    if hasattr(ddp, "_build_params_for_reducer"):  # The name depends on the version of torch.
        return ddp._build_params_for_reducer()
    return ddp._build_parameters_for_reducer()


def _reducer_parameters(ddp: Any) -> list[torch.Tensor]:
    parameters, _ = _reducer_inputs(ddp)
    return list(parameters)


def _settle_buckets(ddp: Any) -> None:
    """Give all ranks the layout that is due on the first rank, or else the one that it has.

    A failure can leave only some ranks with the new layout, and a reset would forget one that is
    due.
    """
    reducer = ddp.reducer
    is_first_rank = ddp.process_group.rank() == 0
    if is_first_rank and not ddp._has_rebuilt_buckets and reducer._rebuild_buckets():
        return

    reducer._reset_state()
    _rebuild_buckets(ddp, _layout_messages(ddp) if is_first_rank else [])


def _rebuild_buckets(ddp: Any, messages: list[list[int]]) -> None:
    """Take part in a rebuild, after a reset. ``messages`` replace what this rank would send."""
    ddp.reducer._push_all_rebuilt_params()
    tap.next_inputs[:] = messages
    try:
        ddp.reducer._rebuild_buckets()
    finally:
        tap.next_inputs.clear()


def _layout_messages(ddp: Any) -> list[list[int]]:
    """The present layout, as the reducer's two broadcasts spell it.

    The list is empty if a rebuild failed half-way, and left some parameters in no bucket.
    """
    index_by_id = {id(parameter): index for index, parameter in enumerate(_reducer_parameters(ddp))}
    indices = []
    bucket_sizes = []
    for bucket in ddp.reducer._get_zeros_like_grad_buckets():
        parameters = bucket.parameters()
        indices += [index_by_id[id(parameter)] for parameter in parameters]
        bucket_sizes.append(len(parameters))
    if len(indices) != len(index_by_id):
        return []
    return [[*indices, len(bucket_sizes)], bucket_sizes]
