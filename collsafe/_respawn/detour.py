"""What becomes of each operation before the tap sees it. ``member.Mode`` lists the cases."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

from collsafe._respawn import calls
from collsafe._respawn.calls import Call, LeftOpen, Route
from collsafe._respawn.frozen import MAX_RESULT_BYTES, size_of
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.tape import OffTape
from collsafe._runtime.cpython import frames
from collsafe._torch import internals
from collsafe._torch.tap import tap

__protected__ = True
__may_wait_for_device__ = True
__detours__ = True

_PASSED_ON = (Mode.ASIDE, Mode.PLAIN)

_MAX_CALLS_BEFORE_LOOP = 100_000

_ENDLESS_SET_UP = f"the program issues over {_MAX_CALLS_BEFORE_LOOP:,} collectives before its loop"
_SENDS = "the program sends or receives outside a step's forward and backward passes"
_BACKWARD = "a backward pass talks to other ranks after the step's update, or outside its block"
_LEFT_OPEN = "a collective with async_op=True stays open for long, outside a step's passes"
_THREAD = "another thread than the loop's talks to other ranks"


def make_kernel(member: Member, operator: internals.Operator, kernel: tap.Kernel) -> tap.Kernel:
    route = Route.of(operator, kernel)

    def detour(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if member.mode in _PASSED_ON or keyset.has(internals.META_KEY):
            return kernel(keyset, *route.redirected(args), **kwargs)
        if member.mode is Mode.STEP:
            result = kernel(keyset, *route.redirected(args), **kwargs)
            if route.may_be_async(args) and not internals.in_backward():
                _note_pending(member, Call(route, keyset, args, kwargs), result)
            return result
        call = Call(route, keyset, args, kwargs)
        if member.mode is Mode.ALONE:
            return _answer(member, call)

        obstacle = _obstacle(member, call)
        if member.mode is Mode.SET_UP:
            return _record(member, call, obstacle)
        if obstacle:
            member.spoil(obstacle)
            member.on_obstacle(obstacle)
        return _hold(member, call, may_wait=not obstacle)

    return detour


def _note_pending(member: Member, call: Call, result: Any) -> None:
    """A step may start to reduce its loss before its update, and wait for that only after it."""
    request = call.request()
    is_loops = threading.get_ident() == member.thread_ident
    # A work keeps its tensors alive, so it is kept only if they are small.
    if is_loops and calls.is_repeatable(request) and size_of(request.written) <= MAX_RESULT_BYTES:
        work = calls.work_in(result)
        if work is not None:
            member.pending_works.append(work)


def _obstacle(member: Member, call: Call) -> str:
    """Why the call could not be repeated for a newcomer, or ""."""
    is_other_thread = threading.get_ident() != member.thread_ident or os.getpid() != member.pid
    if is_other_thread and not frames.is_native(threading.current_thread()):
        return _THREAD
    if member.mode is Mode.HELD and (is_other_thread or internals.in_backward()):
        return _BACKWARD
    return "" if calls.is_repeatable(call.request()) else _SENDS


def _answer(member: Member, call: Call) -> Any:
    if tap.next_inputs:
        call.request().inputs[0].copy_(torch.tensor(tap.next_inputs.pop(0)))
    elif member.tape is None:
        call.make_up_results()
    else:
        try:
            member.tape.play(call)
        except OffTape as difference:
            member.give_up_as_newcomer(str(difference))
    return call.finished_result()


def _record(member: Member, call: Call, obstacle: str) -> Any:
    if member.tape is not None and len(member.tape) >= _MAX_CALLS_BEFORE_LOOP:
        obstacle = _ENDLESS_SET_UP  # The program may never come to a loop, as if it only serves.
    member.set_up_obstacle = member.set_up_obstacle or obstacle
    if member.set_up_obstacle or member.tape is None:
        return call.issue()
    try:
        result = call.issue_and_await()
    except LeftOpen as left_open:
        member.set_up_obstacle = _LEFT_OPEN
        return left_open.result
    member.tape.record(call)
    return result


def _hold(member: Member, call: Call, may_wait: bool) -> Any:
    """Issue the call, and again after each replacement, until it has finished."""
    stretches = [stretch for stretch in member.stretches() if stretch.has_room_for(call)]
    copy = call.copy() if stretches else None
    while True:
        try:
            result = call.issue_and_await() if copy is not None else call.issue()
            # On a device an abort ends the wait as if all were well.
            if not (member.is_paused and may_wait):
                break
        except LeftOpen as left_open:
            member.spoil(_LEFT_OPEN)
            member.on_obstacle(_LEFT_OPEN)
            return left_open.result
        except BaseException as error:
            if threading.get_ident() != member.thread_ident or not member.is_loss(error):
                member.spoil("a collective has failed")
                raise
        if not member.replace():
            raise member.stop()
        assert copy is not None  # Without one, the stretch has an obstacle.
        call.take_inputs_of(copy)

    if copy is not None:
        for stretch in member.stretches():
            stretch.add_call(copy, size_of(call.request().inputs))
    if member.tape is not None and copy is not None:
        member.tape.record(call)
    return result
