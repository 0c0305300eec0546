"""Tell from another thread whether a thread is blocked in an MPI call that collsafe does not guard.

Such a call runs in C, so it has no frame, and MPI cannot be asked about it. What can be seen is
that the thread stays at one instruction, and which names the statement there uses. None of the
user's code is run to find that out.
"""

from __future__ import annotations

import inspect
import re
from types import FrameType
from typing import NamedTuple

from mpi4py import MPI

from collsafe._backends.mpi import tallies
from collsafe._protocol import timing
from collsafe._protocol.messages.letters import Awaits
from collsafe._runtime.cpython import frames, statements
from collsafe._runtime.cpython.module_marks import Mark, has_mark
from collsafe._runtime.cpython.stillness import Stillness

__protected__ = True


def _public_methods(*classes: type) -> frozenset[str]:
    """The names of the classes' public methods, without the getters."""
    return frozenset(
        name
        for mpi_class in classes
        for name in dir(mpi_class)
        if callable(getattr(mpi_class, name)) and not name.startswith(("_", "Get_", "Is_"))
    )


_MPI_METHODS = _public_methods(
    MPI.Distgraphcomm, MPI.Cartcomm, MPI.Request, MPI.Message, MPI.Win, MPI.File
)
_POLL = re.compile("test|im?probe", re.IGNORECASE)
_PROGRESS_METHODS = frozenset(name for name in _MPI_METHODS if not _POLL.match(name))
"""A thread that comes to one of these has made progress. One that only polls has not."""


class UnguardedCall(NamedTuple):
    """A call into C that a thread has stayed in."""

    name: str
    """The call, as reports name it."""
    awaits: Awaits
    tally_id: int = 0
    """For a call that is counted: the id of its ``Counts``."""
    needs: tuple[int, ...] = ()
    """For such a call: the ranks that take part, or that could send or receive the message."""


class UnguardedCallDetector:
    """Follows one thread. Call ``look`` regularly."""

    def __init__(self) -> None:
        self.call: UnguardedCall | None = None
        """The call that the thread has been in since ``still_since``, if one was recognised."""
        self.progressed_at = 0.0
        """When the thread was last seen to come to a line that calls an MPI method."""
        self._stillness = Stillness()
        self._ways_tried: set[bool] = set()
        """The values of ``read_locals`` with which the current statement has been examined."""

    @property
    def still_since(self) -> float:
        """When the thread was last known to run Python code."""
        return self._stillness.since

    def look(self, ident: int, now: float, read_locals: bool) -> None:
        """Update ``call`` and ``progressed_at`` from where thread ``ident`` is.

        Without ``read_locals``, only a statement's global variables and method names are used.
        """
        frame = self._stillness.look(ident, now)
        has_moved = self.still_since == now
        if frame is None or has_moved:
            self._ways_tried = set()
            self.call = None
            if statements.names_on_line(_caller_of_guard(frame)) & _PROGRESS_METHODS:
                self.progressed_at = now
            return

        has_stayed = now - self.still_since >= timing.MPI_CLOSER_LOOK
        if has_stayed and read_locals not in self._ways_tried:
            self._ways_tried.add(read_locals)
            self.call = _recognise_call(frame, read_locals)


def _caller_of_guard(innermost: FrameType | None) -> FrameType | None:
    """The innermost frame that is not part of a guarded communicator's methods."""
    for frame in frames.walk(innermost):
        if not has_mark(frame, Mark.WRAPS_MPI):
            return frame
    return None


def _recognise_call(frame: FrameType, read_locals: bool) -> UnguardedCall | None:
    """The call that a thread's innermost frame is making, if it is one that may wait for peers."""
    module = frames.module_of(frame)
    if module.startswith("torch.distributed") and "wait" in statements.names_on_line(frame):
        return UnguardedCall(f"torch.distributed.{frame.f_code.co_name}", Awaits.UNGUARDED)

    counted = tallies.call_in(frame)
    if counted is not None:
        return UnguardedCall(*counted)

    caller = _caller_of_guard(frame)
    if caller is not frame:
        # A guarded method has passed the call on to MPI, as it does outside blocks.
        method_names = statements.names_on_line(caller) & _MPI_METHODS
        return UnguardedCall(min(method_names, default="an MPI call"), Awaits.UNGUARDED)

    if module.startswith("collsafe."):
        return None
    for operand in statements.operands(frame, read_locals):
        call = _call_suggested_by(operand)
        if call is not None:
            return call
    return None


def _call_suggested_by(operand: statements.Operand) -> UnguardedCall | None:
    """What one name in a statement says about the call that the statement makes."""
    name, value, owner, is_whole = operand

    # As in ``comm.Barrier()``.
    is_named_like_a_method = name in _MPI_METHODS
    if is_named_like_a_method and owner is not None:
        may_be_of_mpi = owner.value is statements.UNKNOWN or _is_of_mpi(owner.value)
        if may_be_of_mpi:
            return UnguardedCall(name, Awaits.UNGUARDED)

    if not is_whole:
        return None
    # As in ``solve(matrix, comm)``.
    if isinstance(value, MPI.Comm):
        return UnguardedCall(f"a call that was given {name}", Awaits.LIBRARY)
    # As in ``barrier()``, after ``barrier = comm.Barrier``.
    if inspect.ismethod(value) and _is_of_mpi(value.__self__) and value.__name__ in _MPI_METHODS:
        return UnguardedCall(value.__name__, Awaits.UNGUARDED)
    return None


def _is_of_mpi(value: object) -> bool:
    """Whether a value is the module ``MPI``, one of its classes or a subclass, or an instance."""
    if value is MPI:
        return True
    value_class = value if inspect.isclass(value) else type(value)
    return any(base.__module__ == MPI.__name__ for base in value_class.__mro__)
