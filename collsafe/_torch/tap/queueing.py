"""What the tap has to know of an operation on a device's stream, beyond its arguments."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch.distributed as dist

from collsafe._protocol.ops import BATCHED, NOBODY, Call
from collsafe._runtime.cpython import frames
from collsafe._torch import internals
from collsafe._torch.tap import batches
from collsafe._torch.tap.open_ops import Batch
from collsafe._torch.tap.routes import Route

__protected__ = True
__may_wait_for_device__ = True


@dataclass(slots=True)
class Queueing:
    """How an operation goes onto a stream. That can differ between calls of one route."""

    call: Call
    """It takes the place of the route's."""
    batch: Batch | None
    """The open batch that the operation goes into."""
    by_python: bool
    """Whether a function of ``torch.distributed`` issues it, which hands the program its work."""


def describe(route: Route, process_group: dist.ProcessGroup, caller: FrameType | None) -> Queueing:
    """``caller`` is the Python frame that called the operator, if there is one."""
    batch = batches.open_on(process_group)
    by_python = caller is not None and caller.f_globals.get("__name__") == internals.PYTHON_API

    call = route.call
    if batch is not None and route.peer != NOBODY:
        call = call._replace(options=(BATCHED,))
    if route.hides_reduction:
        call = _with_reduction(call, caller, by_python)
    if route.group.has_registered_memory:
        reason = "its group has registered memory, which all ranks must then use"
        call = call._replace(no_stand_in=reason)
    return Queueing(call, batch, by_python)


def _with_reduction(call: Call, caller: FrameType | None, by_python: bool) -> Call:
    """Return the call with the reduction that torch hides, or else marked as having no stand-in.

    A stand-in on a device must reduce as its peers do. The reduction goes into ``options``, which
    ranks do not compare, since one rank may be able to read it and another not.
    """
    if by_python and caller is not None:
        # The functions of ``torch.distributed`` all call this argument ``op``.
        argument = caller.f_locals.get("op")
        if isinstance(argument, dist.ReduceOp | dist.ReduceOp.RedOpType):
            reduction: Any = getattr(argument, "op", argument)  # A ReduceOp holds a RedOpType.
            return call._replace(options=(float(reduction.value),))
    elif internals.in_backward():
        is_through_torch_ops = caller is not None and frames.module_of(caller) == "torch._ops"
        if not is_through_torch_ops:
            return call  # It comes from DDP's reducer, which sums.
    return call._replace(no_stand_in="this version of torch does not show which reduction it uses")
