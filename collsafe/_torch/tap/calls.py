"""Read the arguments of a ``c10d`` operator.

The result is a ``Request``. Its ``Call`` is the part that goes into the ledger and may be sent to
peers: enough to compare the operation with theirs, and to issue a stand-in for it. The rest, such
as the tensors themselves, is needed only while the operation is being issued.

That takes time, so the tap first takes an *outline* of the arguments. Calls with equal outlines
make the same request, apart from the tensors themselves.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from collsafe._protocol.ops import ANY_SOURCE, NOBODY, Call, Spec
from collsafe._torch import internals

__protected__ = True
__may_wait_for_device__ = True

KNOWN_OPERATORS = frozenset(
    {
        "_allgather_base_",
        "_reduce_scatter_base_",
        "allgather_",
        "allgather_coalesced_",
        "allgather_into_tensor_coalesced_",
        "allreduce_",
        "allreduce_coalesced_",
        "alltoall_",
        "alltoall_base_",
        "barrier",
        "broadcast_",
        "gather_",
        "gather_into_tensor_",
        "monitored_barrier_",
        "recv_",
        "recv_any_source_",
        "reduce_",
        "reduce_scatter_",
        "reduce_scatter_tensor_coalesced_",
        "scatter_",
        "send",
    }
)
"""The operators that have a stand-in."""

_INPUT_NAMES = (
    "tensor",
    "tensors",
    "input",
    "inputs",
    "input_list",
    "input_tensor",
    "input_tensors",
)
_OUTPUT_NAMES = ("output", "outputs", "output_lists", "output_tensor", "output_tensors")

_SUM = 0
"""The number of ``ReduceOp.SUM``. A ``Call`` has it too if the operation reduces nothing."""

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}

_traits_of = operator.attrgetter("dtype", "shape", "device", "layout", "__class__")
"""Reads all of a tensor that goes into an outline."""


@dataclass(slots=True)
class Request:
    """An operation that is about to be issued."""

    call: Call
    inputs: Sequence[torch.Tensor] = ()
    written: Sequence[torch.Tensor] = ()
    """The tensors that the result lands in."""
    peer: int = NOBODY
    """For a send or receive: the group rank at the other end, or ``ANY_SOURCE``."""
    tag: int = 0
    device: torch.device | None = None
    """The device of the operation's tensors, or None for the CPU."""
    hides_reduction: bool = False
    """Whether torch hides which reduction the operation uses, as torch 2.8 does.

    The call then names a sum, which is all that a stand-in on Gloo needs.
    """


class Layout:
    """Which of an operator's arguments holds the inputs, the outputs, the root and so on.

    The positions are found by the arguments' names, so that a newer torch may add arguments. A
    position is None if the operator has no such argument.
    """

    def __init__(self, kind: str, argument_names: Sequence[str]) -> None:
        def position_of(*candidates: str) -> int | None:
            for index, name in enumerate(argument_names):
                if name in candidates:
                    return index
            return None

        self._kind = kind
        self._inputs_at = position_of(*_INPUT_NAMES)
        self._outputs_at = position_of(*_OUTPUT_NAMES)
        self._root_at = position_of("root_rank")
        self._reduction_at = position_of("reduce_op")
        self._input_splits_at = position_of("input_split_sizes")
        self._output_splits_at = position_of("output_split_sizes")
        self._peer_at = position_of("src", "dst")
        self._tag_at = position_of("tag")
        self._config_at = position_of("config")
        self._timeout_at = position_of("timeout") if kind == "monitored_barrier_" else None

        setting_positions = (
            self._root_at,
            self._input_splits_at,
            self._output_splits_at,
            self._peer_at,
            self._tag_at,
            self._timeout_at,
        )
        self._setting_positions = [index for index in setting_positions if index is not None]

    def outline(self, args: Sequence[Any]) -> tuple[list[torch.Tensor], Hashable | None]:
        """Return the tensors in the arguments, inputs first, and the arguments' outline.

        The outline has all that ``read`` looks at. It is None for the rare calls that only ``read``
        can tell apart. This runs for every operation.
        """
        tensors = [] if self._inputs_at is None else _flatten(args[self._inputs_at])
        settings: list[Hashable] = [len(tensors)]
        if self._outputs_at is not None:
            tensors = tensors + _flatten(args[self._outputs_at])
        if self._kind not in KNOWN_OPERATORS or (tensors and tensors[0].is_sparse):
            return tensors, None
        if self._config_at is not None and self._has_config(args):
            return tensors, None

        if self._reduction_at is not None:
            settings.append(internals.reduction_of(args[self._reduction_at]))
        for index in self._setting_positions:
            setting = args[index]
            settings.append(tuple(setting) if type(setting) is list else setting)
        return tensors, (*settings, *map(_traits_of, tensors))

    def _has_config(self, args: Sequence[Any]) -> bool:
        # The dispatcher leaves out trailing arguments that have their default value.
        config_at = self._config_at
        return config_at is not None and config_at < len(args) and args[config_at] is not None

    def read(self, args: Sequence[Any], group_rank: int) -> Request:
        """Return the request that these arguments make. ``group_rank`` is that of this process."""
        kind = self._kind
        inputs = () if self._inputs_at is None else _flatten(args[self._inputs_at])
        outputs = () if self._outputs_at is None else _flatten(args[self._outputs_at])

        tensors = inputs or outputs
        if tensors and not tensors[0].is_cpu:
            device = tensors[0].device
            device_type = device.type
        else:
            device = None
            device_type = "cpu"

        # For these operations the ``Call`` describes no tensors, even if there are some.
        if kind not in KNOWN_OPERATORS:
            reason = "this version of collsafe does not know the operation"
            return Request(Call(kind, device_type, no_stand_in=reason), device=device)
        if kind == "barrier":
            return Request(Call(kind, device_type), device=device)
        if self._timeout_at is not None:
            milliseconds = float(args[self._timeout_at])
            return Request(Call(kind, device_type, options=(milliseconds,)), device=device)

        reduction = _SUM
        hides_reduction = False
        if self._reduction_at is not None:
            shown_reduction = internals.reduction_of(args[self._reduction_at])
            if shown_reduction is None:
                hides_reduction = True
            else:
                reduction = shown_reduction

        if kind == "allreduce_" and inputs and inputs[0].is_sparse:
            return Request(
                _sparse_all_reduce(inputs, device_type, reduction), inputs, device=device
            )

        root = NOBODY if self._root_at is None else args[self._root_at]
        input_splits = output_splits = ()
        if self._input_splits_at is not None and self._output_splits_at is not None:
            input_splits = tuple(args[self._input_splits_at])
            output_splits = tuple(args[self._output_splits_at])
        call = Call(
            kind,
            device_type,
            _specs(inputs),
            _specs(outputs),
            root,
            reduction,
            input_splits,
            output_splits,
        )

        if self._has_config(args):
            reason = "it was given a config, which must be the same on all ranks"
            call = call._replace(no_stand_in=reason)

        written: Sequence[torch.Tensor]
        if kind == "send" or (kind == "broadcast_" and root == group_rank):
            written = ()
        elif self._outputs_at is None:
            written = inputs  # It works in place.
        else:
            written = outputs

        peer = NOBODY
        tag = 0
        if self._tag_at is not None:  # Only sends and receives have a tag.
            peer = ANY_SOURCE if self._peer_at is None else args[self._peer_at]
            tag = args[self._tag_at]
        return Request(call, inputs, written, peer, tag, device, hides_reduction)


def _flatten(argument: Any) -> list[torch.Tensor]:
    """Return the tensors of an argument, which is a tensor, a list of them, or a list of lists."""
    if not isinstance(argument, list):
        return [argument]
    if argument and isinstance(argument[0], list):
        return [tensor for row in argument for tensor in row]
    return argument


def _sparse_all_reduce(inputs: Sequence[torch.Tensor], device_type: str, reduction: int) -> Call:
    """Describe an all-reduce of sparse tensors. Its option is the number of sparse dimensions."""
    specs = _specs(inputs)
    options = (float(inputs[0].sparse_dim()),)
    return Call("sparse_allreduce", device_type, specs, reduction=reduction, options=options)


def _specs(tensors: Sequence[torch.Tensor]) -> tuple[Spec, ...]:
    """Return the tensors' dtypes and shapes as plain values, which can be sent to peers."""
    return tuple([(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for tensor in tensors])
