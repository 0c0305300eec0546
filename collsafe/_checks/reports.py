"""What one rank tells the others at a checked update."""

from __future__ import annotations

import enum
from dataclasses import dataclass

__protected__ = False


class Symptom(enum.Enum):
    """Why a rank's optimizer seems to learn nothing. The value completes a sentence."""

    NO_LABELS = "no label has counted, since all were -100"
    NAN_WEIGHTS = "its weights have been NaN"
    NO_GRADIENTS = "all its gradients have been zero or missing"
    STILL_WEIGHTS = "its weights have been the same"


@dataclass(frozen=True)
class Checksum:
    """The checksum of a weight, or of all weights that have one name."""

    name: str
    value: int
    is_wrapped: bool
    """Whether a wrapper, such as DDP, is to keep the weight equal on all ranks."""
    first_value: int | None = None
    """What ``value`` was before the first update. Only for a weight that is not wrapped."""


@dataclass(frozen=True)
class Share:
    """The part of a data set that a rank's ``DistributedSampler`` takes."""

    rows: int
    count: int
    """Into how many parts the sampler cuts the rows."""
    index: int
    seed: int | None
    """What the rows are shuffled by before they are cut, or None if they are not."""


@dataclass(frozen=True)
class Stretch:
    """The time between two checked updates, without any step that took unusually long."""

    seconds: float
    waiting: float
    """For how many of those seconds the rank has waited for others."""


@dataclass(frozen=True)
class Report:
    """One rank's view of one checked update."""

    rank: int
    host: str
    update: int
    optimizer: str
    """The optimizer's class, and the line of the program that steps it."""
    position: int = 0
    """How many collectives the ranks have had. Only reports that agree in it are of one step."""
    wrapper: str = ""
    """The class of the wrapper around the optimizer's weights. Empty if there is none."""
    was_wrapper_run: bool = True
    checksums: tuple[Checksum, ...] = ()
    order: tuple[str, ...] = ()
    """The wrappers' parameters and buffers, by name. Only in the first report."""
    inputs: tuple[int | None, ...] = ()
    """A checksum of the batch at each of the last few checks. None where it is unknown."""
    share: Share | None = None
    symptom: Symptom | None = None
    stretches: tuple[Stretch, ...] = ()
    """The last few, oldest first."""


@dataclass(frozen=True)
class Reports:
    """The record in the store: the reports of some ranks, or enough of them to judge all by."""

    reports: tuple[Report, ...]
