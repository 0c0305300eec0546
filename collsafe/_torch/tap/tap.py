"""See every operation between ranks as it is issued, and every wait for one.

Collectives, sends and receives are caught in torch's dispatcher, by a kernel that runs ahead of the
backend's. That also sees DDP's C++ reducer, functional collectives and compiled code. Waits and the
making of groups do not pass the dispatcher, so those functions are wrapped.

The tap itself sends nothing and decides nothing. It tells its ``observer``, which may raise.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from collsafe import _trace
from collsafe._protocol.ops import NEW_GROUP, NOBODY, Channel
from collsafe._runtime import contacts, patches
from collsafe._runtime.cpython import frames
from collsafe._settings import log
from collsafe._torch import groups, internals
from collsafe._torch.device import devices
from collsafe._torch.groups import Group
from collsafe._torch.tap import batches, creation, futures, queueing
from collsafe._torch.tap.calls import KNOWN_OPERATORS, Layout, Request
from collsafe._torch.tap.open_ops import Batch, OpenOp

__protected__ = True
__may_wait_for_device__ = True
__issues_collectives__ = True

_OPERATORS_THAT_DDP_ACTS_ON = ("broadcast_", "allgather_")
"""DDP's C++ issues these, waits for them and uses their results, all without running Python."""


class Observer(Protocol):
    """What the tap reports to, in the thread that issues an operation or waits for one.

    ``issuing`` comes first. If it returns a record, either ``issued`` or ``refused`` follows.
    ``waiting`` and ``waited`` surround each wait.
    """

    def is_filling(self) -> bool:
        """Whether this thread is issuing collsafe's own operations, and not the program's."""

    def issuing(self, group: Group, group_channel: Channel, request: Request) -> OpenOp | None:
        """An operation is about to be issued. Returns its record, or None if it is of no interest.

        ``group_channel`` is the channel of the group's collectives on the operation's device. If
        this raises, the operation is not issued.
        """

    def captured(self, group: Group) -> None:
        """An operation went into a device graph, whose replays the tap will not see."""

    def refused(self, open_op: OpenOp, error: BaseException) -> None:
        """The call that was to issue the operation has raised."""

    def issued(self, open_op: OpenOp, work: dist.Work | None) -> None:
        """The call that issues the operation has returned."""

    def launched(self, batch: Batch, work: dist.Work | None) -> None:
        """A batch has ended, so the backend has launched its operations."""

    def waiting(self, work: dist.Work, has_timeout: bool) -> OpenOp | None:
        """A wait for a work begins. Returns the record of its operation, if there is one."""

    def waited(self, open_op: OpenOp | None, error: BaseException | None) -> None:
        """A wait has ended. This may raise, so that the caller never sees filler."""


observer: Observer | None = None
"""Another thread clears this when the job closes. So read it into a variable before you use it."""

next_inputs: list[list[int]] = []
"""Values to write over the inputs of the next operations, one entry for each.

This is how DDP's C++ is made to broadcast a bucket layout of collsafe's choice.
"""


Kernel = Callable[..., Any]

detour: Callable[[internals.Operator, Kernel], Kernel] | None = None
"""Puts a kernel of its own ahead of each of the tap's. It must be set before ``install``."""


def install() -> None:
    """Put the tap in place, unless it is already.

    While there is no observer and no trace listener, it only passes calls on.
    """
    if not patches.is_new(patches.Patch.TAP):
        return
    library = torch.library.Library("c10d", "IMPL")
    patches.on_removal(patches.Patch.TAP, None, library._destroy)
    for operator in internals.c10d_operators():
        if "process_group" in operator.argument_names:  # Other operators do not involve peers.
            kernel = _make_kernel(operator)
            if detour is not None:
                kernel = internals.never_compiled(detour(operator, kernel))
            library.impl(operator.name, kernel, "BackendSelect", with_keyset=True)

    patches.replace(patches.Patch.WAITS, dist.Work, "wait", _wrap_wait)
    futures.follow()
    internals.wrap_group_creation(_wrap_group_creation)
    internals.wrap_registrations(_wrap_memory_registration)
    internals.wrap_symmetric_memory(groups.note_symmetric_memory)
    batches.follow(_report_launch)


# Operations that pass the dispatcher


def _make_kernel(operator: internals.Operator) -> Callable[..., Any]:
    """Return the kernel that reports each call of an operator, and passes it on to the backend."""
    name = operator.name
    redispatch = operator.overload.redispatch
    layout = Layout(name, operator.argument_names)
    group_index = operator.argument_names.index("process_group")
    ddp_may_act_on_it = name in _OPERATORS_THAT_DDP_ACTS_ON

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(redispatch, keyset & internals.KEYS_AFTER_TAP, *args, **kwargs)
        if observer is None and not _trace.listeners:
            return run()
        if keyset.has(internals.META_KEY):
            return run()  # Meta tensors have no data, so nothing goes to a peer.
        if name not in KNOWN_OPERATORS:
            _warn_of_unknown_operator(name)

        # The group and the channel are looked up here, which saves two calls once they are known.
        process_group = internals.unbox_group(args[group_index])
        group = groups.by_id.get(id(process_group))
        if group is None:
            group = groups.describe(process_group)
        request = layout.read(args, group.group_rank)
        device_type = request.call.device
        group_channel = group.channels.get(device_type)
        if group_channel is None:
            group_channel = groups.channel_for(group, process_group, device_type)

        # The dispatcher is C++, so the frame before this one is the Python code that called it.
        caller = None
        if ddp_may_act_on_it or request.device is not None:
            caller = sys._getframe().f_back
            while detour and caller and frames.module_of(caller).startswith("collsafe._respawn"):
                caller = caller.f_back

        if request.device is not None and devices.is_queued(device_type, group_channel.backend):
            if devices.is_capturing(request.device):
                _report_capture(group)
                return run()
            queueing.mark_as_queued(request, group, process_group, caller)

        # DDP's C++ would go on to build its buckets from filler before Python had a chance to
        # raise. So the tap waits for the operation itself, where it can.
        wait_here = False
        if ddp_may_act_on_it and caller is not None:
            module_name = frames.module_of(caller)
            wait_here = internals.is_ddp_acting_on_result(module_name, caller.f_code.co_name)

        if next_inputs:
            request.inputs[0].copy_(torch.tensor(next_inputs.pop(0)))
        if _trace.listeners:
            return _issue_and_trace(group, group_channel, request, run, wait_here)
        return _issue(group, group_channel, request, run, wait_here)

    return internals.never_compiled(kernel)


def _issue(
    group: Group, group_channel: Channel, request: Request, run: Callable[[], Any], wait_here: bool
) -> Any:
    """Issue an operation by calling ``run``, tell the observer, and return what ``run`` returns.

    With ``wait_here``, an operation on Gloo is also waited for.
    """
    current_observer = observer
    if current_observer is None:
        return run()
    if contacts.listeners and not current_observer.is_filling():
        for listener in contacts.listeners:
            listener.before_operation(group.ranks, request)
    open_op = current_observer.issuing(group, group_channel, request)
    if open_op is None:
        return run()

    try:
        result = run()
    except BaseException as error:
        current_observer.refused(open_op, error)
        raise
    work = _work_in(result)
    current_observer.issued(open_op, work)

    if wait_here and group_channel.backend == "gloo" and work is not None:
        work.wait()
    return result


def _issue_and_trace(
    group: Group, group_channel: Channel, request: Request, run: Callable[[], Any], wait_here: bool
) -> Any:
    """Like ``_issue``, with an event before and after for listeners such as fault injection."""
    current_observer = observer
    is_collsafes = current_observer is not None and current_observer.is_filling()
    kind = request.call.kind
    _trace.emit(_trace.Collective(kind, request.inputs, is_issued=False, is_collsafes=is_collsafes))

    result = _issue(group, group_channel, request, run, wait_here)

    is_collective = request.peer == NOBODY
    work = _work_in(result) if is_collective else None
    _trace.emit(
        _trace.Collective(
            kind, request.written, is_issued=True, is_collsafes=is_collsafes, work=work
        )
    )
    return result


def _work_in(result: object) -> dist.Work | None:
    """Return the work in an operator's result. It comes alone, last in a tuple, or not at all."""
    boxed = result[-1] if isinstance(result, tuple) else result
    if isinstance(boxed, torch.ScriptObject):
        return internals.unbox_work(boxed)
    return None


@functools.cache  # So that it warns once for each operator.
def _warn_of_unknown_operator(name: str) -> None:
    log.warning(
        "collsafe: c10d::%s is unknown. A failure while peers are in it is unrecoverable.", name
    )


def _report_capture(group: Group) -> None:
    current_observer = observer
    if current_observer is not None:
        current_observer.captured(group)


def _report_launch(batch: Batch, work: dist.Work | None) -> None:
    current_observer = observer
    if current_observer is not None:
        current_observer.launched(batch, work)


# Functions that are wrapped


def _wrap_wait(original: Callable[..., bool]) -> Callable[..., bool]:
    """Return a ``Work.wait`` that tells the observer before and after."""

    # For a Python subclass of Work, pybind11 looks for an override of ``wait``, and finds this one.
    # pybind11 refrains from calling it again only if the calling frame has the method's name, and
    # has the work as its first argument. So keep both, and call the original from this function.
    def wait(self: dist.Work, *args: Any, **kwargs: Any) -> bool:
        current_observer = observer
        if current_observer is None:
            return original(self, *args, **kwargs)

        # The only argument is the timeout, and zero means none.
        has_timeout = any((*args, *kwargs.values()))
        open_op = current_observer.waiting(self, has_timeout)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            current_observer.waited(open_op, error)
            raise
        current_observer.waited(open_op, None)
        return result

    return internals.never_compiled(wait)


def _wrap_group_creation(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that makes a group as ``original`` does, and reports it as an operation."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, *args, **kwargs)
        if observer is None:
            return run()

        try:
            bound = signature.bind(*args, **kwargs)
            arguments = bound.arguments
            if arguments.get("ranks") is not None:
                # ``ranks`` may be an iterator, which can be read only once. So torch gets the list.
                arguments["ranks"] = list(arguments["ranks"])
                run = functools.partial(original, *bound.args, **bound.kwargs)
            participants, call = creation.describe(arguments)
        except (TypeError, ValueError, AttributeError):
            return run()  # Let torch raise its own, better error for a bad argument.

        if dist.get_rank() not in participants.ranks:
            return run()
        channel = Channel(participants.name, NEW_GROUP)
        return _issue(participants, channel, Request(call), run, wait_here=False)

    return internals.never_compiled(make_group)


def _wrap_memory_registration(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a backend's method that also notes that its groups have registered memory."""

    @functools.wraps(original)
    def register(backend: object, *args: Any, **kwargs: Any) -> Any:
        result = original(backend, *args, **kwargs)
        groups.note_registered_memory(backend)
        return result

    return register
