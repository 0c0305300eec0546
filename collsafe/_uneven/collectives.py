"""Tell what the program's own collectives carry, as opposed to those of its frameworks."""

from __future__ import annotations

import sys
from types import FrameType

import torch

from collsafe._protocol.ops import NOBODY
from collsafe._runtime.cpython import frames
from collsafe._torch.tap.calls import Request

__protected__ = True
__may_wait_for_device__ = True

_PLUMBING = sys.stdlib_module_names | {"collsafe", "torch", "deepspeed", "typing_extensions"}
"""The packages that a collective passes through on its way from the code that wants it."""
_MODULE_CALL = "torch.nn.modules.module"
_FRAMEWORK_CODE = (
    "torch.autograd.graph",  # A backward pass, in which DDP's reducer has no frame of its own.
    "torch.nn.parallel",
    "torch.nn.modules._functions",  # SyncBatchNorm
    "torch.distributed.fsdp",
    "deepspeed.runtime.engine",
    "deepspeed.runtime.zero",
)

_REDUCTIONS = ("allreduce", "sparse_allreduce", "reduce_", "_reduce_scatter")
_SUM_AND_AVERAGE = (0, 1)
"""The numeric values of ``ReduceOp.SUM`` and ``ReduceOp.AVG``."""
_KINDS_WITHOUT_DATA = ("barrier", "monitored_barrier_", "broadcast_", "scatter_")
"""These carry nothing of a batch. A broadcast or scatter only tells of, for example, a seed."""


def is_programs_own(frame: FrameType | None) -> bool:
    """Whether the collective that this stack issues comes from the program, not a framework."""
    for caller in frames.walk(frame):
        module_name = frames.module_of(caller)
        if module_name.startswith(_FRAMEWORK_CODE):
            return False
        if module_name == _MODULE_CALL or module_name.partition(".")[0] not in _PLUMBING:
            return True
    return False  # A thread of autograd's, with none of the program's code on its stack.


def is_in_optimizer_step(frame: FrameType | None) -> bool:
    """Whether an optimizer issues the collective, as one does that averages gradients itself."""
    return any(frames.module_of(caller) == "torch.optim.optimizer" for caller in frames.walk(frame))


def sent_size(request: Request) -> int:
    """How many floats this rank gives to the operation."""
    return sum(tensor.numel() for tensor in request.inputs if tensor.is_floating_point())


def summed_size(request: Request) -> int:
    """How many floats the operation adds up over the ranks."""
    call = request.call
    if not call.kind.startswith(_REDUCTIONS) or call.reduction not in _SUM_AND_AVERAGE:
        return 0
    return sent_size(request)


def recipients(ranks: tuple[int, ...], request: Request) -> tuple[int, ...]:
    """The ranks that get this rank's data from the operation. ``ranks`` are those of its group."""
    if request.call.kind == "send":
        return ranks[request.peer : request.peer + 1]
    if request.peer != NOBODY or request.call.kind in _KINDS_WITHOUT_DATA:
        return ()
    return ranks


def may_enter_loss(request: Request, frame: FrameType | None) -> bool:
    """Whether what this rank sends before its backward pass may become part of a peer's loss.

    Activations may, as with the negatives of a contrastive loss, and so may a count of tokens that
    the loss is divided by. A flag, an object, and a loss that is gathered for the log do not.
    """
    callers = [(frames.module_of(caller), caller.f_code.co_name) for caller in frames.walk(frame)]
    if any(name.startswith("torch.") and "_object" in function for name, function in callers):
        return False
    if any(name == _MODULE_CALL for name, _ in callers):
        return True
    if request.call.reduction not in _SUM_AND_AVERAGE:
        return False
    return any(tensor.dim() > 1 or _is_count(tensor) for tensor in request.inputs)


def _is_count(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one whole number above 1. It reads the device, on idle ranks only."""
    # In half precision, many a loss is a whole number.
    is_rounded = tensor.is_floating_point() and tensor.element_size() < 4
    if tensor.numel() != 1 or tensor.is_complex() or is_rounded:
        return False
    value = float(tensor.item())
    return value > 1 and value.is_integer()
