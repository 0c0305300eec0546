"""Tell from another thread whether a thread is blocked in an MPI call that collsafe does not guard."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

from mpi4py import MPI

from .. import frames
from ..interrupt import interrupt

_OF_MPI = frozenset(
    name
    for kind in (MPI.Distgraphcomm, MPI.Cartcomm, MPI.Request, MPI.Message, MPI.Win, MPI.File)
    for name in dir(kind)
    if callable(getattr(kind, name)) and not name.startswith(("_", "Get_", "Is_"))
)
_WAITS = frozenset(name for name in _OF_MPI if not re.match("test|im?probe", name, re.IGNORECASE))
"""Polling is no progress."""
GIVEN = "a call that was given"
_GUARD = (f"{__package__}.guarded", f"{__package__}.messaging")
_UNKNOWN = object()
_CLOSER_LOOK = 0.5


class Sight:
    """Call ``look`` regularly."""

    def __init__(self) -> None:
        self._position: object = None
        self._moved = self._probing = False
        self._calls: dict[bool, str] = {}
        self.since = 0.0
        """When the thread was last known to run Python code."""
        self.active_at = 0.0
        """When it was last seen to come to a line that names an MPI method."""

        self.call = ""
        """The MPI call that the thread has been in since ``since``, or nothing."""

    def look(self, ident: int, now: float, closely: bool) -> None:
        """Only ``closely`` are local variables read. Before Python 3.13 that keeps their values alive."""
        frame = frames.of_thread(ident)
        position = frame and (id(frame), frame.f_code, frame.f_lasti)
        if frame is None or position != self._position or self._moved:
            self._position, self._moved, self._calls, self.call, self.since = position, False, {}, "", now
            if frames.names_on_line(_outside_guard(frame)) & _WAITS:
                self.active_at = now
            return
        # A loop around one call is always found at that call. A pending call runs only once the thread is in Python.
        if not self._probing and ident == threading.main_thread().ident:
            self._probing = True
            self._probing &= interrupt(ident, self._note_move, BaseException)
        if closely not in self._calls and now - self.since >= _CLOSER_LOOK:
            self.call = self._calls[closely] = next(_calls(frame, closely), "")

    def _note_move(self) -> bool:
        self._moved, self._probing = True, False
        return False


def _outside_guard(frame: FrameType | None) -> FrameType | None:
    return next((each for each in frames.walk(frame) if frames.module_of(each) not in _GUARD), None)


def _calls(frame: FrameType, closely: bool) -> Iterator[str]:
    """Names in the current statement that mean MPI. None of the user's code is run to find them."""
    if frames.module_of(frame).startswith("torch.distributed") and "wait" in frames.names_on_line(frame):
        yield f"torch.distributed.{frame.f_code.co_name}"
    if (caller := _outside_guard(frame)) is not frame:
        yield min(frames.names_on_line(caller) & _OF_MPI, default="an MPI call")
    if frames.module_of(frame).startswith("collsafe."):
        return
    code = frame.f_code
    own = (
        frame.f_locals
        if closely
        else dict.fromkeys((*code.co_varnames, *code.co_freevars, *code.co_cellvars), _UNKNOWN)
    )
    scopes = {**frame.f_globals, **own}
    value, name = _UNKNOWN, ""
    for each in _statement(frame.f_code, frame.f_lasti, frame.f_lineno):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name = each.argval
            if name in _OF_MPI and (value is _UNKNOWN or _is_of_mpi(value)):
                yield name
            value = _UNKNOWN if value is _UNKNOWN else inspect.getattr_static(value, name, _UNKNOWN)
            value = _UNKNOWN if inspect.isdatadescriptor(value) else value
            continue
        if isinstance(value, MPI.Comm):
            yield f"{GIVEN} {name}"
        elif inspect.ismethod(value) and _is_of_mpi(value.__self__) and value.__name__ in _OF_MPI:
            yield value.__name__
        value = _UNKNOWN
        if any(kind in each.opname for kind in ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")):
            name = each.argval[-1] if isinstance(each.argval, tuple) else each.argval
            value = scopes.get(name, _UNKNOWN)


def _is_of_mpi(value: object) -> bool:
    kind = value if inspect.isclass(value) else type(value)
    return value is MPI or any(base.__module__ == MPI.__name__ for base in kind.__mro__)


@functools.lru_cache(maxsize=64)
def _statement(code: CodeType, offset: int, line: int) -> list[dis.Instruction]:
    """From the start of the line on which the current call begins, up to that call."""
    start = min((start for start, _, number in code.co_lines() if number == line), default=offset)
    return [each for each in dis.get_instructions(code) if start <= each.offset <= offset]
