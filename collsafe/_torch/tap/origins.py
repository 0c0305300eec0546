"""Read from the stack where an operation comes from: its site, and its purpose.

Both are found in one walk. Most frames belong to a library and show neither, so what each function
has to show is worked out only once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType

from collsafe._protocol.ops import NO_PURPOSE, Purpose
from collsafe._runtime.cpython import frames

__protected__ = True

PurposeReader = Callable[[FrameType], Purpose | None]
"""Reads a purpose from a frame. None means that one of the frame's callers may show it."""
ReaderFinder = Callable[[FrameType], PurposeReader | None]
"""Returns the reader for all frames of this frame's function, if they can show a purpose."""

_MAX_FUNCTIONS = 100_000


@dataclass(slots=True)
class _Role:
    """What the frames of one function can show."""

    sites: dict[int, str] | None
    """The sites that have been met, by instruction. None unless the function is the user's."""
    read_purpose: PurposeReader | None


_UNSEEN = _Role(None, None)

_roles: dict[int, _Role | None] = {}
"""By the id of each function's code, since code is slow to hash. None if it shows nothing."""
_codes: list[CodeType] = []
"""Keeps the ids in ``_roles`` from being reused."""
_find_reader: ReaderFinder | None = None


def read_purposes_with(find_reader: ReaderFinder) -> None:
    """Give operations a purpose from now on. Code that knows the frameworks calls this."""
    global _find_reader
    if _find_reader is not find_reader:
        _find_reader = find_reader
        _roles.clear()


def find(frame: FrameType | None) -> tuple[str, Purpose]:
    """Return the innermost line of the user's code on a stack, and the innermost purpose."""
    site = ""
    purpose = None if _find_reader else NO_PURPOSE
    while frame is not None:
        role = _roles.get(id(frame.f_code), _UNSEEN)
        if role is not None:
            if role is _UNSEEN:
                role = _learn_role(frame)
            if role.sites is not None and not site:
                site = role.sites.get(frame.f_lasti) or _learn_site(frame, role.sites)
            if role.read_purpose is not None and purpose is None:
                purpose = role.read_purpose(frame)
            if site and purpose is not None:
                break
        frame = frame.f_back
    return site, purpose or NO_PURPOSE


def _learn_role(frame: FrameType) -> _Role:
    if len(_codes) > _MAX_FUNCTIONS:  # A program may compile new code without end.
        _roles.clear()
        _codes.clear()
    is_users = frames.is_users(frame)
    reader = _find_reader(frame) if _find_reader else None
    role = _Role({} if is_users else None, reader)
    _codes.append(frame.f_code)
    _roles[id(frame.f_code)] = role if is_users or reader else None
    return role


def _learn_site(frame: FrameType, sites: dict[int, str]) -> str:
    return sites.setdefault(frame.f_lasti, frames.site(frame))
