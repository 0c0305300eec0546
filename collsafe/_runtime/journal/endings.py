"""How a rank's part in a job can end, for its ``exit`` record."""

from __future__ import annotations

import enum
import socket
from dataclasses import dataclass, replace

from collsafe._protocol import exceptions
from collsafe._protocol.causes import causes_of, message_of, verdict_of
from collsafe._protocol.messages import Verdict
from collsafe._runtime.link_errors import link_error

__protected__ = True

_STATUS_OF_A_MESSAGE = 1
"""The status with which Python exits if ``sys.exit`` is given anything but a number."""


class How(str, enum.Enum):
    """The values of a record's field ``how``."""

    FINISHED = "finished"
    LEFT = "left"
    """The rank has destroyed its process group with no error, and its program goes on."""
    ERROR = "error"
    SIGNAL = "signal"
    EXIT = "exit"
    """``sys.exit``, unless its status was 0 and it came from outside any block."""
    STOPPED = "stopped"
    """By ``stop_on``."""


@dataclass(frozen=True)
class Ending:
    """One way to end. It holds only text, and so keeps no exception's frames alive."""

    how: How
    cause: str = ""
    """The name of an exception's class, or of a signal."""
    message: str = ""
    status: int | None = None
    """What ``sys.exit`` was given, if that is known."""
    verdict: Verdict | None = None
    """The failure, if the ending calls for a record of one."""
    is_shared: bool = False
    """Whether a block has given ``verdict`` to all ranks, so that it has a record already."""


FINISHED = Ending(How.FINISHED)
LEFT = Ending(How.LEFT)
UNSEEN_EXIT = Ending(How.EXIT, "SystemExit")
"""The program has left before its last line, and collsafe did not get to see the status."""
TERMINATED = Ending(How.SIGNAL, "SIGTERM", "the job was sent SIGTERM")


def of_error(error: BaseException, rank: int) -> Ending:
    """The ending of a program that ``error`` ends."""
    shared = verdict_of(error)
    if shared is not None:
        return replace(of_verdict(shared), verdict=shared, is_shared=True)
    if isinstance(error, SystemExit) and not error.code:
        return FINISHED
    if link_error(error) is not None:
        # It says only that a peer was out of reach, so this rank is not to be blamed.
        return _describe(error)
    return replace(_describe(error), verdict=Verdict(causes_of(error, rank, socket.gethostname())))


def of_verdict(verdict: Verdict) -> Ending:
    """The ending of a program that does not catch what a block raises for ``verdict``."""
    exit_request = exceptions.exit_for_rank(verdict, None)
    if exit_request is not None:
        return _describe(exit_request)
    if not verdict.causes:
        return Ending(How.ERROR, message=str(verdict.problem or ""))
    return Ending(How.ERROR, verdict.causes[0].type_name, verdict.causes[0].message)


def of_exit_call(status: object, handled: BaseException | None, rank: int) -> Ending:
    """The ending that ``sys.exit(status)`` asks for, while ``handled`` is being handled."""
    if isinstance(handled, SystemExit):
        if verdict_of(handled) is not None:
            return of_error(handled, rank)  # It has come through a block.
        handled = handled.__context__
    if not status:
        return FINISHED
    if handled is not None and not isinstance(handled, SystemExit):
        return of_error(handled, rank)
    return _describe(SystemExit(status))


def _describe(error: BaseException) -> Ending:
    if isinstance(error, KeyboardInterrupt):
        return Ending(How.SIGNAL, "SIGINT", "the job was interrupted, as by Ctrl-C")
    if not isinstance(error, SystemExit):
        return Ending(How.ERROR, type(error).__name__, message_of(error))
    if error.code is None or isinstance(error.code, int):
        return Ending(How.EXIT, type(error).__name__, status=int(error.code or 0))
    return Ending(How.EXIT, type(error).__name__, message_of(error), _STATUS_OF_A_MESSAGE)
