"""What all calls of an operator have in common, if they have like arguments and the same group.

A training step repeats the operations of the last. So all that follows from the arguments' types
and shapes is worked out once, as a ``Route``, and a later call needs only to find it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from collsafe._protocol.ops import BLOCKING, NOBODY, Call, Channel
from collsafe._torch import groups
from collsafe._torch.device import devices
from collsafe._torch.groups import Group
from collsafe._torch.tap.calls import Layout

__protected__ = True
__may_wait_for_device__ = True

_SAME_RESULT_ON_ALL_RANKS = ("allreduce_", "allreduce_coalesced_", "sparse_allreduce", "broadcast_")


@dataclass(slots=True, eq=False)
class Route:
    """All that is known of an operation without its tensors. It holds none of torch's memory.

    Where ``Request`` has a field of the same name, it means the same.
    """

    call: Call
    group: Group
    group_channel: Channel
    """The channel of the group's collectives on the operation's device."""
    is_blocking: bool
    """Whether the call that issues the operation waits for the peers."""
    input_count: int = 0
    """How many of the tensors that ``Layout.outline`` returns are inputs. Those come first."""
    written: slice | None = None
    """Which of those tensors the result lands in, if any."""
    is_strided: bool = True
    """Whether all that the result lands in has an address, which a sparse tensor has not."""
    writes_parameter: bool = False
    alike_on: tuple[int, ...] = ()
    """The group's ranks, if they all get the same result."""
    peer: int = NOBODY
    tag: int = 0
    hides_reduction: bool = False
    queued_on: torch.device | None = None
    """The device on whose stream the operation will run. None if it runs on the host."""

    @property
    def size(self) -> int:
        """A measure of its memory: one for itself, and one for each tensor and each split."""
        call = self.call
        parts = (call.inputs, call.outputs, call.input_splits, call.output_splits)
        return 1 + sum(map(len, parts))


def trace(
    layout: Layout, args: Sequence[Any], group: Group, process_group: dist.ProcessGroup
) -> Route:
    """Work out the route of a call with these arguments."""
    request = layout.read(args, group.group_rank)
    call = request.call
    group_channel = groups.channel_for(group, process_group, call.device)
    route = Route(call, group, group_channel, is_blocking=call.kind in BLOCKING)
    route.input_count = len(request.inputs)
    route.peer = request.peer
    route.hides_reduction = request.hides_reduction

    if request.written:
        # They are the outputs, which come last, or else the inputs of an operator without outputs.
        route.written = slice(-len(request.written), None)
    for tensor in request.written:
        route.writes_parameter |= issubclass(type(tensor), torch.nn.Parameter)
        route.is_strided &= tensor.layout is torch.strided
    if call.kind in _SAME_RESULT_ON_ALL_RANKS:
        route.alike_on = group.ranks

    if devices.is_queued(call.device, group_channel.backend):
        route.queued_on = request.device
    else:
        route.tag = request.tag  # NCCL has no tags.
    return route
