"""One run of a step's body, as plain data: how it is to go, and how it went.

All ranks make the same runs in the same order, since they choose each from what they agree on.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from collsafe._batches.weighting import BY_ROWS, Weighting
from collsafe._step.checking.measures import Measure

if TYPE_CHECKING:
    from collsafe._step.checking.recording import Record

__protected__ = True


class Variant(enum.Enum):
    """A cut, or one of the others that a check compares it with."""

    PLAIN = enum.auto()
    FINER = enum.auto()
    """A cut into more pieces, in which other rows meet."""
    PAIRED = enum.auto()
    """For a batch that has no finer cut: half as many pieces, and repeats to make up the count."""


@dataclass(frozen=True)
class Cutting:
    """How a batch is cut."""

    count: int = 1
    weighting: Weighting = BY_ROWS
    variant: Variant = Variant.PLAIN


WHOLE = Cutting()


@dataclass(frozen=True)
class Run:
    """How the step's body is to run."""

    cutting: Cutting = WHOLE
    """How to cut the batches that no check has *cleared*, that is, found an exact cut for."""
    offloads: bool = False
    """Whether the activations are kept on the host."""
    measure: Measure | None = None
    """None for a run that trains. Any other run is part of a check, and is put back."""
    is_optional: bool = False
    """Whether a check can do without this run, so that its failure is not a failed try."""
    ends_after_batches: int | None = None
    """When to end a run without a backward pass, which gives no sign of where its update begins."""
    restarts_if_split: bool = False
    """Whether to end the run if the loop calls ``split``, so that pieces are tried first.

    It is set while the loop is not known to call ``split``.
    """
    is_last: bool = False
    is_rerun: bool = False
    """Whether it repeats a run that has had a bad value, to see whether that comes again."""


class Ending(enum.Enum):
    """How a run that was put back has ended. It is the same on every rank."""

    AS_PLANNED = enum.auto()
    """collsafe has ended the run, having seen enough."""
    RETRIED_ERROR = enum.auto()
    """The run has failed on an error that ``retry=`` names."""
    BAD_VALUE = enum.auto()
    """The run has failed on a NaN, an Inf or a spike, and a rerun is due."""
    OTHER_ERROR = enum.auto()


@dataclass
class Survey:
    """What one rank has learnt of its batches by cutting them."""

    batch_count: int = 0
    has_finer_cut: bool = False
    has_only_one_cut: bool = False
    """Some batch was cut, and no other cut of it has pieces as small."""
    shares: dict[Weighting, list[float]] = field(default_factory=dict)
    """The shares that each weighting would give. Two with equal shares need not both be tried."""


@dataclass(frozen=True)
class Result:
    """What a run has left, once it has been put back."""

    ending: Ending
    reason: str
    """The error in one line."""
    survey: Survey
    record: Record | None
    """None without torch, and for a run that nothing has watched."""


class RunOver(Exception):
    """Ends a run that collsafe has no more use for. The block then puts the step back."""


class UnsoundPieces(Exception):
    """The pieces must not reach the update. Its message says why, and follows "since"."""


class RetryLoopError(RuntimeError):
    """The loop is written in a way that cannot be retried."""


class GradientsWereNeeded(RetryLoopError):
    """A failure has dropped gradients that looked spent, and the loop goes on to use them."""
