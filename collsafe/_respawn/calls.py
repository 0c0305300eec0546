"""One call of a ``c10d`` operator: issue it, copy it, or answer it without any peer."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from collsafe._protocol import timing
from collsafe._protocol.ops import NOBODY
from collsafe._respawn.frozen import Form
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.module_marks import Mark, has_mark
from collsafe._torch import internals, successors
from collsafe._torch.device import transfers
from collsafe._torch.tap.calls import Layout, Request
from collsafe._torch.tap.tap import Kernel

__protected__ = True
__may_wait_for_device__ = True
__detours__ = True


class Route(NamedTuple):
    """What all calls of one operator share."""

    operator: internals.Operator
    kernel: Kernel
    """The tap's."""
    layout: Layout
    group_index: int
    async_index: int | None
    """Where the argument is that says whether the caller waits. Not every torch has one."""

    @classmethod
    def of(cls, operator: internals.Operator, kernel: Kernel) -> Route:
        names = operator.argument_names
        layout = Layout(operator.name, names)
        async_index = names.index("async_op") if "async_op" in names else None
        return cls(operator, kernel, layout, names.index("process_group"), async_index)

    def may_be_async(self, args: Sequence[Any]) -> bool:
        index = self.async_index
        return index is None or index >= len(args) or bool(args[index])

    def redirected(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments, with the group's successor in place of the group if it has one."""
        if not successors.by_group:
            return args
        successor = successors.by_group.get(internals.unbox_group(args[self.group_index]))
        if successor is None:
            return args
        return (*args[: self.group_index], successor.boxed(), *args[self.group_index + 1 :])


class LeftOpen(Exception):
    """The program has asked not to wait for an operation, and that does not finish by itself.

    Its peers may first need something else of this rank, so a longer wait could be a deadlock.
    """

    def __init__(self, result: Any) -> None:
        self.result = result


def _is_asked_to_be_async() -> bool:
    """Whether a function of ``torch.distributed`` that was given ``async_op`` makes this call."""
    for frame in frames.walk(sys._getframe()):
        if frames.module_of(frame) == internals.PYTHON_API:
            return bool(frames.variables(frame).get("async_op"))
        if frames.is_users(frame) or has_mark(frame, Mark.REPEATS_COLLECTIVES):
            break
    return False


def _finishes_soon(work: dist.Work) -> bool:
    deadline = time.monotonic() + timing.ASYNC_WAIT
    while not work.is_completed():  # This polls, since a wait that times out breaks the group.
        if time.monotonic() > deadline:
            return False
        time.sleep(timing.SOON)
    return True


@dataclass(frozen=True)
class Call:
    """A call as the program has made it."""

    route: Route
    keyset: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.route.operator.name

    def request(self) -> Request:
        group = internals.unbox_group(self.args[self.route.group_index])
        return self.route.layout.read(self.args, group.rank())

    def issue(self) -> Any:
        return self.route.kernel(self.keyset, *self.route.redirected(self.args), **self.kwargs)

    def issue_and_await(self) -> Any:
        """Returns once the result is there, also on a device. It may raise ``LeftOpen``."""
        result = self.issue()
        work = work_in(result)
        if work is not None:
            if _is_asked_to_be_async() and not _finishes_soon(work):
                raise LeftOpen(result)
            work.wait()
        device = self.request().device
        if device is not None:
            transfers.await_stream(device)
        return result

    def copy(self) -> Call:
        """The same call with clones of its inputs, and no memory for its other tensors."""
        input_ids = set(map(id, self.request().inputs))

        def keep(tensor: torch.Tensor) -> object:
            return tensor.detach().clone() if id(tensor) in input_ids else _Room(Form.of(tensor))

        return replace(self, args=tree_map_only(torch.Tensor, keep, self.args))

    def on_scratch(self) -> Call:
        """For a ``copy``: a call that can be issued, and that leaves the copy as it is."""

        def make(value: torch.Tensor | _Room) -> torch.Tensor:
            return (
                value.form.empty(value.form.device) if isinstance(value, _Room) else value.clone()
            )

        return replace(self, args=tree_map_only((torch.Tensor, _Room), make, self.args))

    def take_inputs_of(self, copy: Call) -> None:
        """Undo what an operation that was cut short has written over its inputs."""
        saved_inputs = copy.on_scratch().request().inputs
        for tensor, saved in zip(self.request().inputs, saved_inputs, strict=True):
            tensor.detach().copy_(saved)

    # Without peers

    def make_up_results(self) -> None:
        """Fill the outputs as if all ranks had this one's input. They only have to be tame."""
        request = self.request()
        input_ids = set(map(id, request.inputs))
        own = request.inputs[0].detach().flatten().clone() if request.inputs else None
        for tensor in request.written:
            if id(tensor) in input_ids:
                continue
            output = tensor.detach()
            if own is not None and own.numel() and output.numel() % own.numel() == 0:
                output.copy_(own.repeat(output.numel() // own.numel()).view(output.shape))
            else:
                output.zero_()

    def finished_result(self) -> Any:
        """What the operator returns, with a work that is complete."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        request = self.request()
        future.set_result(list(request.written or request.inputs))
        work: dist.Work = internals.work_of_future(future)
        return_count = len(self.route.operator.overload._schema.returns)
        return (None, work.boxed(), (self.args[0], work.boxed()))[return_count]


@dataclass(frozen=True)
class _Room:
    """Stands for a tensor that the operation only writes."""

    form: Form


def work_in(result: Any) -> dist.Work | None:
    """The work among what an operator has returned, if it has one."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return internals.unbox_work(boxed) if isinstance(boxed, torch.ScriptObject) else None


def is_repeatable(request: Request) -> bool:
    """Whether it can be waited for as it is issued, and copied.

    A send may well wait for a receive that this rank has yet to post.
    """
    is_dense = all(tensor.layout is torch.strided for tensor in request.inputs)
    return request.peer == NOBODY and is_dense and not request.call.no_stand_in
