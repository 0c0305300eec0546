"""What each kind of record means to the report.

A new kind needs no more than a row in ``_KINDS``. Without one it counts as an incident that blames
nobody, and the page shows its fields as they are.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from collsafe.cli.report.record import Record


class Role(enum.Enum):
    """Where the report lists a record."""

    FAILURE = enum.auto()
    """Among the causes, and it counts against the ranks that it names."""
    INCIDENT = enum.auto()
    """Among the causes."""
    SAVE = enum.auto()
    WARNING = enum.auto()
    """Among the warnings about the training."""
    LIFE = enum.auto()
    """Nowhere by itself. It tells of a job's start, progress or end, and is no incident."""


class Tone(enum.IntEnum):
    """How the timeline draws a record. Of several in one place, the highest shows."""

    OTHER = 0
    RETRY = 1
    SKIP = 2
    WAIT = 3
    WARNING = 4
    REPLACED = 5
    SAVED = 6
    ERROR = 7
    NOT_SAVED = 8


class Kind(NamedTuple):
    """The meaning of one kind of record."""

    role: Role
    tone: Tone = Tone.OTHER
    label: str = ""
    """The heading of one such record."""


_KINDS = {
    "retry": Kind(Role.FAILURE, Tone.RETRY, "Retried"),
    "skip": Kind(Role.FAILURE, Tone.SKIP, "Skipped"),
    "nonfinite": Kind(Role.FAILURE, Tone.SKIP, "NaN or Inf"),
    "spike": Kind(Role.FAILURE, Tone.SKIP, "Spike"),
    "error": Kind(Role.FAILURE, Tone.ERROR, "Error"),
    "lost": Kind(Role.FAILURE, Tone.ERROR, "Lost rank"),
    "stall": Kind(Role.FAILURE, Tone.ERROR, "Stall"),
    "replacement": Kind(Role.FAILURE, Tone.REPLACED, "Replaced"),
    "transient": Kind(Role.INCIDENT, Tone.WARNING, "Transient fault"),
    "divergence": Kind(Role.INCIDENT, Tone.ERROR, "Divergence"),
    "wait": Kind(Role.INCIDENT, Tone.WAIT, "Long wait"),
    "rescue": Kind(Role.SAVE, label="Rescue"),
    "finding": Kind(Role.WARNING, Tone.WARNING, "Warning"),
    "start": Kind(Role.LIFE),
    "kept": Kind(Role.LIFE),
    "totals": Kind(Role.LIFE),
    "end": Kind(Role.LIFE),
    "exit": Kind(Role.LIFE),
}
_UNKNOWN = Kind(Role.INCIDENT)
_EXIT_REQUEST = Kind(Role.LIFE)
_EXIT_CLASSES = ("SystemExit", "KeyboardInterrupt", "SIGTERMException")
"""For the records of 0.2.0, which have no ``how``. The last is Lightning's."""


def kind_of(record: Record) -> Kind:
    if is_exit_request(record):
        return _EXIT_REQUEST
    return _KINDS.get(record.kind, _UNKNOWN)


def is_exit_request(record: Record) -> bool:
    """Whether the record's error is only ``sys.exit`` or Ctrl-C, and so no rank's fault."""
    if record.kind not in ("error", "end"):
        return False
    is_interrupt = record.kind == "error" and record.text("how") == "signal"
    return is_interrupt or record.text("how") == "exit" or record.cause in _EXIT_CLASSES
