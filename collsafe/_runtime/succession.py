"""What the journal and the status know of replacements, under ``collsafe run --respawn``.

To both, a rank is one thing from the job's start to its end, whichever process does its work. A
supervisor and a spare are nothing. ``_respawn`` defines those words, and keeps this up to date.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import NamedTuple

__protected__ = True


class Legacy(ctypes.Structure):
    """What a rank's process leaves to the next, in memory that they share with their supervisor.

    Times are those of ``time.monotonic``.
    """

    began_at: float
    seconds_waiting: float
    finished_steps: int
    step_number: int
    """It is negative if there is none, and so is ``trainer_step``."""
    trainer_step: int
    is_in_step: bool
    deaths: int
    """How many of the rank's processes have died since the journal's last replacement."""
    first_death_at: float

    _fields_ = (
        ("began_at", ctypes.c_double),
        ("seconds_waiting", ctypes.c_double),
        ("finished_steps", ctypes.c_int64),
        ("step_number", ctypes.c_int64),
        ("trainer_step", ctypes.c_int64),
        ("is_in_step", ctypes.c_bool),
        ("deaths", ctypes.c_int64),
        ("first_death_at", ctypes.c_double),
    )


class Replacement(NamedTuple):
    """One that is under way. It lasts until the replicas have been compared."""

    ranks: frozenset[int]
    patience: float
    """For how many seconds a sound newcomer may keep the others waiting."""
    history: tuple[int, ...] = ()
    """What ``replaced`` is going to be."""


legacy: Legacy | None = None
"""None unless this process is a supervisor, or descends from one."""
is_hidden = False
"""Whether this is a newcomer that has yet to meet its peers. It leaves no record and no note."""
replacement: Replacement | None = None
replaced: tuple[int, ...] = ()
"""The rank of each process that the job has lost and gone on without, the earliest first."""


def begin() -> None:
    """This process is about to become a supervisor."""
    global legacy
    legacy = Legacy.from_buffer(mmap.mmap(-1, ctypes.sizeof(Legacy)))


def note_death(died_at: float) -> None:
    """For a supervisor. A newcomer may die too, before it has told of its predecessor."""
    if legacy is not None:
        if not legacy.deaths:
            legacy.first_death_at = died_at
        legacy.deaths += 1


def take_deaths(latest_at: float) -> tuple[int, float]:
    """For a newcomer: how many deaths it has to tell of, and when the first was."""
    if legacy is None or not legacy.deaths:
        return 1, latest_at
    deaths, legacy.deaths = legacy.deaths, 0
    return deaths, legacy.first_death_at


def hide() -> None:
    global is_hidden
    is_hidden = True


def begin_replacement(begun: Replacement) -> None:
    """The ranks are about to meet. A further loss adds its ranks to those that were missing."""
    global is_hidden, replacement
    earlier_ranks = frozenset() if replacement is None else replacement.ranks
    replacement = begun._replace(ranks=begun.ranks | earlier_ranks)
    is_hidden = False


def end_replacement() -> None:
    global replacement, replaced
    if replacement is not None:
        replaced, replacement = replacement.history, None
