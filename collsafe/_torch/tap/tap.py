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
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, Protocol

import torch
import torch.distributed as dist

from collsafe import _trace
from collsafe._protocol.ops import NEW_GROUP, NOBODY, Channel
from collsafe._runtime import contacts, patches
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.module_marks import Mark, has_mark
from collsafe._settings import log
from collsafe._torch import groups, internals
from collsafe._torch.device import devices
from collsafe._torch.groups import Group
from collsafe._torch.tap import batches, creation, futures, queueing, routes
from collsafe._torch.tap.calls import KNOWN_OPERATORS, Layout, Request
from collsafe._torch.tap.open_ops import Batch, OpenOp
from collsafe._torch.tap.queueing import Queueing
from collsafe._torch.tap.routes import Route

__protected__ = True
__may_wait_for_device__ = True
__issues_collectives__ = True

_OPERATORS_THAT_DDP_ACTS_ON = ("broadcast_", "allgather_")
"""DDP's C++ issues these, waits for them and uses their results, all without running Python."""
_MAX_SIZE_OF_ROUTES = 20_000
"""Bounds the routes that are kept for each operator. Shapes that follow the data may never repeat.

Their number would be no bound, since a gather or an all-to-all has a tensor for each rank.
"""


class Observer(Protocol):
    """What the tap reports to, in the thread that issues an operation or waits for one.

    ``issuing`` comes first. If it returns a record, either ``issued`` or ``refused`` follows.
    ``waiting`` and ``waited`` surround each wait.
    """

    def is_filling(self) -> bool:
        """Whether this thread is issuing collsafe's own operations, and not the program's."""

    def issuing(
        self,
        route: Route,
        tensors: list[torch.Tensor],
        caller: FrameType | None,
        queueing: Queueing | None,
    ) -> OpenOp | None:
        """An operation is about to be issued. Returns its record, or None if it is of no interest.

        ``caller`` is the innermost Python frame outside the tap. ``queueing`` is given if the
        operation will run on a device's stream. If this raises, the operation is not issued.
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
    redispatch = internals.redispatcher_of(operator)
    layout = Layout(name, operator.argument_names)
    group_index = operator.argument_names.index("process_group")
    ddp_may_act_on_it = name in _OPERATORS_THAT_DDP_ACTS_ON
    known_routes: dict[tuple[Group | None, Hashable], Route] = {}
    size_of_routes = 0

    def learn_route(
        args: tuple[Any, ...], process_group: dist.ProcessGroup, outline: Hashable | None
    ) -> Route:
        nonlocal size_of_routes
        if name not in KNOWN_OPERATORS:
            _warn_of_unknown_operator(name)
        group = groups.describe(process_group)
        route = routes.trace(layout, args, group, process_group)
        if outline is not None and group.ranks:
            if size_of_routes >= _MAX_SIZE_OF_ROUTES:
                known_routes.clear()
                size_of_routes = 0
            known_routes[group, outline] = route
            size_of_routes += route.size
        return route

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(redispatch, keyset & internals.KEYS_AFTER_TAP, *args, **kwargs)
        if observer is None and not _trace.listeners:
            return run()
        if keyset.has(internals.META_KEY):
            return run()  # Meta tensors have no data, so nothing goes to a peer.

        process_group = internals.unbox_group(args[group_index])
        tensors, outline = layout.outline(args)
        route = known_routes.get((groups.by_id.get(id(process_group)), outline))
        if route is None:
            route = learn_route(args, process_group, outline)

        # The dispatcher is C++, so the frame before this one is the Python code that called it.
        caller = sys._getframe().f_back
        while detour and caller and has_mark(caller, Mark.DETOURS):
            caller = caller.f_back

        how_queued = None
        if route.queued_on is not None:
            if devices.is_capturing(route.queued_on):
                _report_capture(route.group)
                return run()
            how_queued = queueing.describe(route, process_group, caller)

        # DDP's C++ would go on to build its buckets from filler before Python had a chance to
        # raise. So the tap waits for the operation itself, where it can.
        wait_here = False
        if ddp_may_act_on_it and caller is not None:
            module_name = frames.module_of(caller)
            wait_here = internals.is_ddp_acting_on_result(module_name, caller.f_code.co_name)

        if next_inputs:
            tensors[0].copy_(torch.tensor(next_inputs.pop(0)))
        if _trace.listeners:
            return _issue_and_trace(route, tensors, caller, how_queued, run, wait_here)
        return _issue(route, tensors, caller, how_queued, run, wait_here)

    return internals.never_compiled(kernel)


def _issue(
    route: Route,
    tensors: list[torch.Tensor],
    caller: FrameType | None,
    how_queued: Queueing | None,
    run: Callable[[], Any],
    wait_here: bool,
) -> Any:
    """Issue an operation by calling ``run``, tell the observer, and return what ``run`` returns.

    With ``wait_here``, an operation on Gloo is also waited for.
    """
    current_observer = observer
    if current_observer is None:
        return run()
    if contacts.listeners and not current_observer.is_filling():
        request = _request_of(route, tensors)
        for listener in contacts.listeners:
            listener.before_operation(route.group.ranks, request)
    open_op = current_observer.issuing(route, tensors, caller, how_queued)
    if open_op is None:
        return run()

    try:
        result = run()
    except BaseException as error:
        current_observer.refused(open_op, error)
        raise
    work = _work_in(result)
    current_observer.issued(open_op, work)

    if wait_here and route.group_channel.backend == "gloo" and work is not None:
        work.wait()
    return result


def _issue_and_trace(
    route: Route,
    tensors: list[torch.Tensor],
    caller: FrameType | None,
    how_queued: Queueing | None,
    run: Callable[[], Any],
    wait_here: bool,
) -> Any:
    """Like ``_issue``, with an event before and after for listeners such as fault injection."""
    current_observer = observer
    is_collsafes = current_observer is not None and current_observer.is_filling()
    request = _request_of(route, tensors)
    kind = request.call.kind
    _trace.emit(_trace.Collective(kind, request.inputs, is_issued=False, is_collsafes=is_collsafes))

    result = _issue(route, tensors, caller, how_queued, run, wait_here)

    is_collective = request.peer == NOBODY
    work = _work_in(result) if is_collective else None
    _trace.emit(
        _trace.Collective(
            kind, request.written, is_issued=True, is_collsafes=is_collsafes, work=work
        )
    )
    return result


def _request_of(route: Route, tensors: list[torch.Tensor]) -> Request:
    """Return what listeners are told of an operation."""
    written = () if route.written is None else tensors[route.written]
    return Request(route.call, tensors[: route.input_count], written, route.peer, route.tag)


def _work_in(result: object) -> dist.Work | None:
    """Return the work in an operator's result. It comes alone, last in a tuple, or not at all."""
    boxed = result[-1] if type(result) is tuple else result
    if type(boxed) is torch.ScriptObject:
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
        has_timeout = any((*args, *kwargs.values())) if args or kwargs else False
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
        route = Route(call, participants, Channel(participants.name, NEW_GROUP), is_blocking=True)
        return _issue(route, [], sys._getframe(1), None, run, wait_here=False)

    return internals.never_compiled(make_group)


def _wrap_memory_registration(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a backend's method that also notes that its groups have registered memory."""

    @functools.wraps(original)
    def register(backend: object, *args: Any, **kwargs: Any) -> Any:
        result = original(backend, *args, **kwargs)
        groups.note_registered_memory(backend)
        return result

    return register
