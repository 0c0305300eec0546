"""The thread that is in blocks: which are open, what has gone wrong in them, and what it waits for."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..._protocol.messages import Cause
from ..base import Block
from .line import Line


@dataclass(slots=True)
class Mail:
    """Sends and receives that were begun inside a block."""

    sent: Counter[tuple[Line, int, int]] = field(default_factory=Counter)
    """By line, destination and tag."""
    sends: list[tuple[Line, int, Any]] = field(default_factory=list)
    """Line, destination and request."""
    receives: list[tuple[Line, int, Any]] = field(default_factory=list)


@dataclass(slots=True)
class OpenBlock:
    line: Line
    block: Block
    height: int
    mail: Mail | None = None


@dataclass(eq=False, slots=True)
class Wait:
    awaits: str
    line: Line
    operation: str = ""
    """Empty at the end of a block."""
    needs: tuple[int, ...] = ()
    """Whom it waits for, if not all of the line."""
    timeout: float | None = None
    """Where no open block has one."""


class Strand:
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.ident = threading.get_ident()
        self.stack: list[OpenBlock] = []
        self.moves = 0
        self.wait: Wait | None = None
        self.deferred: BaseException | None = None
        """What a signal handler raised during a wait that cannot be given up."""
        self.clear()

    def clear(self) -> None:
        self.trouble = 0
        """The height of the block that is known to have failed."""
        self.unwound = False
        """What it raises from now on is a knock-on error."""
        self.broke_off = False
        self.place = ""
        self.causes: tuple[Cause, ...] = ()
        self.original: BaseException | None = None
        self.suspect: BaseException | None = None
        """What it was handling when it was stopped."""

    def covering(self, line: Line) -> OpenBlock | None:
        """The innermost block that all ranks of ``line`` are in."""
        for each in reversed(self.stack):
            if each.line is line or line.span <= each.line.span:
                return each
        return None
