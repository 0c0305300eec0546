"""Tell from another thread whether a thread is blocked in an MPI call that collsafe does not guard."""

from __future__ import annotations

import dis
import functools
import inspect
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
_UNKNOWN = object()
_CLOSER_LOOK = 0.5


class Sight:
    """Call ``look`` regularly."""

    def __init__(self) -> None:
        self._position: object = None
        self._moved = self._probing = False
        self._call: str | None = None
        self.since = 0.0
        """When the thread was last known to run Python code."""
        self.active_at = 0.0
        """When it was last seen to come to a line that names an MPI method."""

    @property
    def call(self) -> str:
        """The MPI call that the thread has been in since ``since``, or nothing."""
        return self._call or ""

    def look(self, ident: int, now: float) -> None:
        frame = frames.of_thread(ident)
        position = frame and (id(frame), frame.f_code, frame.f_lasti)
        if frame is None or position != self._position or self._moved:
            self._position, self._moved, self._call, self.since = position, False, None, now
            if frame is not None and frames.names_on_line(frame) & _OF_MPI:
                self.active_at = now
            return
        # A loop around one call is always found at that call. A pending call runs only once the thread is in Python.
        if not self._probing and ident == threading.main_thread().ident:
            self._probing = True
            self._probing &= interrupt(ident, self._note_move, BaseException)
        if self._call is None and now - self.since >= _CLOSER_LOOK:
            self._call = next(_calls(frame), "")

    def _note_move(self) -> bool:
        self._moved, self._probing = True, False
        return False


def _calls(frame: FrameType) -> Iterator[str]:
    """Names in the current statement that mean MPI. None of the user's code is run to find them."""
    if frames.module_of(frame).startswith("torch.distributed") and "wait" in frames.names_on_line(frame):
        yield f"torch.distributed.{frame.f_code.co_name}"
    if frames.module_of(frame).startswith("collsafe."):
        return
    scopes = {**frame.f_globals, **frame.f_locals}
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
            yield f"a call that was given {name}"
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
