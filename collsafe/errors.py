"""The exceptions that blocks raise."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Failure:
    """What went wrong on one rank.

    Attributes:
        rank: Its number in the whole job.
        host: Where it runs.
        type_name, message, traceback: The class, message and traceback of its exception, as text.
    """

    rank: int
    host: str
    type_name: str
    message: str
    traceback: str


class RankError(Exception):
    """Raised by a block on every rank when any rank failed in it.

    A recoverable error is also an instance of the class that the failing rank raised.

    Attributes:
        ranks: The ranks that failed.
        failures: The causes, by rank. Knock-on errors in peers are left out.
        recoverable: Whether the job can go on. If not, every later block raises on entry.
        updated: Whether the step had already updated the parameters.
        survivors: The ranks that are known to be alive.
    """

    # These are class attributes, so that they hide any property of the same name in the class that
    # this one is mixed with.
    failures: tuple[Failure, ...] = ()
    recoverable: bool = True
    updated: bool = False
    survivors: tuple[int, ...] | list[int] = ()
    _why_not_retried: str | None = None
    """The message's line on why there was no retry. The error of an outer block repeats it."""
    _intact: bool | Callable[[], bool] = False
    """The value of ``intact``, or a function that computes it on demand by reading all weights."""

    def __init__(
        self,
        message: str = "",
        failures: Iterable[Failure] = (),
        *,
        recoverable: bool = True,
        updated: bool = False,
        survivors: Iterable[int] = (),
    ) -> None:
        # Not super(): the next class in line may be any exception, with any constructor.
        self.args = (message,)
        self.failures = tuple(failures)
        self.recoverable = recoverable
        self.updated = updated
        self.survivors = sorted(survivors)

    @property
    def intact(self) -> bool:
        """Whether this rank is known to hold a whole, finite model and optimizer.

        If it is true, both are exactly as they were after a finished update. It can be true only
        for an error of ``agreed``, ``guard`` or ``rescue``. Read it before training goes on.
        """
        if callable(self._intact):
            self._intact = self._intact()
        return self._intact

    @property
    def ranks(self) -> list[int]:
        """The ranks that failed, in order."""
        return sorted({failure.rank for failure in self.failures})

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""

    def __repr__(self) -> str:
        headline = str(self).partition("\n")[0]
        return f"{type(self).__name__}({headline!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Have pickle restore the error as the nearest of its base classes in this module.

        The error's own class may be made at run time, by mixing ``RankError`` with the class that
        was raised. Such a class cannot be imported by name, and the raised class may not be either.
        """
        own_classes = [base for base in type(self).__mro__ if globals().get(base.__name__) is base]
        state = {
            "failures": self.failures,
            "recoverable": self.recoverable,
            "updated": self.updated,
            "survivors": self.survivors,
        }
        return own_classes[0], (str(self),), state


class DivergenceError(RankError):
    """The ranks disagree on what comes next: which collective, which block, or whether to go on."""


class StallError(RankError):
    """A timeout passed while ranks waited for one that made no progress."""


class RankLostError(RankError):
    """A rank's process is gone."""


class NonFiniteError(RankError):
    """A value holds NaN or an infinity."""


class SpikeError(RankError):
    """A finite value, such as a loss, lies far above its recent history."""
