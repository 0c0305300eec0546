"""A rank's answer to a roll call: where its thread is, what it waits for, and for how long."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol.ledger import Page
from collsafe._protocol.messages.failures import Cause
from collsafe._protocol.ops import Channel

EVERYONE = (-1,)
"""In ``Answer.partners``, this stands for all ranks."""


class State(enum.Enum):
    """What the thread that runs a rank's blocks is doing."""

    RUNNING = "running"
    """Not known to wait for anything."""
    EXIT = "exit"
    """Waiting at the end of a block."""
    BLOCKED = "blocked"
    """Waiting for an operation."""
    QUEUED = "queued"
    """The rank's device waits for an operation. The host may be waiting too, or running."""
    SYNCING = "syncing"
    """The host waits for the device, but for no known operation."""
    LEFT = "left"
    """The rank has exited, or destroyed its process group. Its last answer is its *farewell*."""


class Broken(NamedTuple):
    """Why a rank cannot reach its peers."""

    text: str
    """The back end's error."""
    timed_out: bool = False
    """Whether the group's own timeout ran out. Then a peer is late, but perhaps not lost."""
    site: str = ""


class Handling(NamedTuple):
    """An exception that a rank is still handling: in ``except``, ``finally`` or an exit hook."""

    type_name: str
    summary: str
    """One line with the name of its class and its message."""
    traceback: str


class Statement(NamedTuple):
    """A statement around the user's line at which a rank waits. Ranks may have parted there."""

    kind: str
    """``hints.FOR_ONE_RANK``, ``hints.LOOP`` or ``hints.TRY``."""
    site: str
    ways: tuple[str, ...] = ()
    """For a loop: the ways to end it early, out of ``hints.DATA``, ``STOP`` and ``SKIP``."""


class Source(NamedTuple):
    """Where a thread is in the user's code, outermost first."""

    lines: tuple[tuple[str, int], ...] = ()
    """Functions, each with its current line."""
    inside: tuple[Statement, ...] = ()
    """The statements around those lines."""


@dataclass(frozen=True)
class Answer:
    """A rank's reply to a roll call. Its monitor gives it, since the thread may be blocked."""

    call: int
    """The number of the roll call that this answers."""
    rank: int
    host: str
    state: State
    exit_number: int = 0
    """How many of the team's exits the rank has left. Ledgers compare only at the same exit."""
    path: tuple[str, ...] = ()
    """The names of the team's open blocks, outermost first."""
    team: str = ""
    """The team at whose exit the rank waits, if that is not the team that called."""
    needs: tuple[int, ...] = ()
    """The ranks of that other team. On MPI: the ranks that this rank waits for, if not all."""
    blocked_on: tuple[tuple[Channel, int], ...] = ()
    """The rank waits for at least one of these positions, or with ``on_device`` for all."""
    frozen: bool = False
    """Whether the rank has published its ledger after a failure, and is not yet released."""
    idle: float = 0.0
    """Seconds since the rank last issued an operation, or entered or left a block."""
    still: float = 0.0
    """Seconds that the rank has been in this very wait."""
    pages: tuple[Page, ...] = ()
    """The rank's ledger."""
    shared: tuple[str, ...] = ()
    """Groups that the rank's other threads use, which may yet issue anything."""
    operation: str = ""
    """The operation that the rank is blocked on, in words."""
    site: str = ""
    """The file and line at which the rank is in the user's code."""
    stack: str = ""
    source: Source | None = None
    """Given only by a rank that has been waiting for a while."""
    is_working: bool | None = None
    """Whether the rank is seen to compute, read or write.

    None unless the rank is running, and has made no progress for a while.
    """
    handling: Handling | None = None
    causes: tuple[Cause, ...] = ()
    """What the rank has raised. In a farewell: the error on which it exited."""
    broken: Broken | None = None
    gone: tuple[int, ...] = ()
    """Ranks on the same machine whose process no longer exists."""
    statuses: tuple[tuple[int, int], ...] = ()
    """For some ranks in ``gone``: the rank, and its exit code or its negated signal number."""
    is_strict: bool = False
    """Whether the rank is in strict mode, which compares each collective before it is issued."""
    unseen: tuple[str, ...] = ()
    """Groups on which the rank has ever issued something that the ledger missed."""
    on_device: bool = False
    """Whether the device, rather than the host, waits for ``blocked_on``."""
    partners: tuple[int, ...] = ()
    """The ranks of the operations that are unfinished on this rank's device, or ``EVERYONE``."""
    released: bool = False
    """Whether the rank has heard that the stand-ins may be issued."""
    threads: tuple[str, ...] = ()
    """Other threads of a rank that waits, which might yet make any call. Each is in words."""
    worker: str = ""
    """The worker of a loader that the rank has long been waiting for, in words."""
    unused: tuple[str, ...] = ()
    """The parameters whose gradient DDP still lacks. Only a deep call is told of them."""
    is_aborting: bool = False
    """Whether Gloo has aborted the process, which is being kept alive for a moment."""

    def has_partner(self, rank: int) -> bool:
        """Whether ``rank`` takes part in an operation that is unfinished on this rank's device."""
        return rank in self.partners or self.partners == EVERYONE
