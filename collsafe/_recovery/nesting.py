"""The order in which a thread's blocks are left.

The ranks number their block exits, so each rank must leave its blocks innermost first. Python does
that by itself, except where a generator holds a ``with`` statement open across a ``yield``. Two
things can then happen:

- The generator's statement ends while a newer block is still running. Its exit is put off until
  that block has been left.
- An older block ends while the generator is suspended inside its statement. Peers may be waiting
  for the older exit, so the generator's block is left first, with a warning.

Several functions here delete their variables in a ``finally`` clause. Their frames become part of
the traceback of what they raise. A variable that leads to that exception would form a cycle, and
keep the failed step's tensors alive until the garbage collector runs.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

from collsafe._protocol.text import name_block
from collsafe._recovery.spikes import watches
from collsafe._runtime.block import Block
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._settings import log

__protected__ = True

_RESUMABLE_CODE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Leave(Protocol):
    """Meets the other ranks at a block's exit, and raises what they agree on."""

    def __call__(self, error: BaseException | None, may_recover: bool) -> bool:
        """Returns whether a failure was skipped or is to be retried.

        ``may_recover`` is false if the block is left out of turn. Its own ``with`` statement is
        then not there to swallow the exception.
        """


@dataclass(slots=True, eq=False)
class OpenBlock:
    """A block that has been entered and not yet left."""

    block: Block
    leave: Leave
    surround: watches.Surround
    stack: list[OpenBlock]
    """All open blocks of the thread that entered it, outermost first."""
    generator_id: int | None
    """The id of the frame of the generator that holds it, if one does."""
    is_put_off: bool = False
    """True if its ``with`` statement has ended, and the exit waits for the blocks inside it."""
    error: BaseException | None = None
    """If the exit is put off: the exception, if any, with which the statement ended."""

    def is_running(self) -> bool:
        """Whether an exception that is raised now would come to its ``with`` statement."""
        if self.is_put_off:
            return False
        if self.generator_id is None:
            return True
        return any(id(frame) == self.generator_id for frame in frames.walk(sys._getframe()))


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.stack: list[OpenBlock] = []


_this_thread = _ThisThread()


def is_inside_a_block() -> bool:
    return bool(_this_thread.stack)


def is_inside_a_step() -> bool:
    return any(entry.surround.is_step for entry in _this_thread.stack)


def surround_of_checks() -> watches.Surround | None:
    """The block that a ``check_spike`` in this thread now belongs to, if any."""
    return watches.enclosing([entry.surround for entry in _this_thread.stack])


def push(block: Block, leave: Leave, surround: watches.Surround, caller: FrameType) -> OpenBlock:
    """Note that ``caller``, the frame with the ``with`` statement, has entered a block."""
    stack = _this_thread.stack
    entry = OpenBlock(block, leave, surround, stack, _generator_of(caller))
    stack.append(entry)
    return entry


def _generator_of(frame: FrameType | None) -> int | None:
    """The id of the generator's frame that can suspend ``frame``'s statement, if there is one."""
    if frame is None or not frame.f_code.co_flags & _RESUMABLE_CODE:
        return None
    driver = frame.f_back
    if driver is not None and frames.module_of(driver) == "contextlib":
        # A generator that stands for a context manager runs in step with the code that uses it.
        return _generator_of(driver.f_back)
    return id(frame)


def end_statement(entry: OpenBlock, error: BaseException | None) -> bool:
    """The block's ``with`` statement has ended. Returns whether it is to swallow ``error``."""
    stack = entry.stack
    if entry not in stack:
        return False  # This block has been left already, together with an outer block.

    is_closed = isinstance(error, GeneratorExit)
    if is_closed:
        error = None  # A generator that is closed leaves its block as ``break`` would.
    is_innermost = stack[-1] is entry
    # The garbage collector closes a generator in whichever thread it happens to run.
    is_in_other_thread = is_closed and stack is not _this_thread.stack
    if is_in_other_thread or (not is_innermost and _must_wait_for_inner(entry)):
        entry.is_put_off = True
        entry.error = None if isinstance(error, Unwind) else error
        return False

    try:
        if is_innermost:
            return _leave_innermost(stack, error, may_recover=True)
        return _leave_with_inner(entry, error)
    finally:
        del error, entry


def _must_wait_for_inner(entry: OpenBlock) -> bool:
    """Whether a generator's statement has ended inside a newer block that is still running."""
    if entry.generator_id is None:
        return False
    inner_blocks = entry.stack[entry.stack.index(entry) + 1 :]
    return any(inner.is_running() for inner in inner_blocks)


def _leave_innermost(
    stack: list[OpenBlock], error: BaseException | None, may_recover: bool
) -> bool:
    """Leave the innermost block, and then those whose exit was put off for it."""
    try:
        is_recovered = stack.pop().leave(error, may_recover)
    except BaseException as raised:
        if stack and _would_miss(stack[-1], raised):
            return _leave_innermost(stack, raised, may_recover=False)
        raise
    finally:
        del error
    if stack and stack[-1].is_put_off:
        _leave_innermost(stack, stack[-1].error, may_recover=False)
    return is_recovered


def _would_miss(outer: OpenBlock, raised: BaseException) -> bool:
    """Whether ``outer`` has to be left now, because ``raised`` will not come to its statement."""
    if outer.is_put_off:
        return True
    # An Unwind is on its way to an outer block, and would pass a suspended generator by.
    return isinstance(raised, Unwind) and not outer.is_running()


def _leave_with_inner(entry: OpenBlock, error: BaseException | None) -> bool:
    """Leave the blocks that were left open inside ``entry``, and then ``entry`` itself.

    Each block is given the exception that the one before it has raised, as nested statements would
    be.
    """
    inner = entry.stack[-1]
    if inner is entry:
        return _leave_innermost(entry.stack, error, may_recover=True)
    if not inner.is_put_off:
        _warn_of_open_block(inner.block.name, inner.block.site, entry.block.site)
    entry.stack.pop()
    try:
        inner.leave(error, may_recover=False)
    except BaseException as raised:
        return _leave_with_inner(entry, raised)
    return _leave_with_inner(entry, None)


@functools.lru_cache(maxsize=64)  # The cache makes a loop warn only once.
def _warn_of_open_block(name: str, site: str, outer_site: str) -> None:
    log.warning(
        "collsafe: %s at %s was still open, as in a generator, when the one at %s ended. "
        "It has been ended with that.",
        name_block(name),
        site,
        outer_site,
    )
