"""What ranks send each other on MPI, where they share no log.

A *letter* is a point-to-point message on a *control communicator*, which is collsafe's private
duplicate of one of the user's communicators. ``ballots.py`` explains the votes on it.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol.messages.answers import Answer
from collsafe._protocol.messages.events import Fatal


class Awaits(enum.Enum):
    """What a thread on MPI is waiting for."""

    NOTHING = ""
    VOTE = "vote"
    """The other ranks' ballots."""
    DESERTERS = "gone"
    """Ranks that have exited or freed the communicator, and so will never come."""
    MESSAGE = "message"
    """A message that no peer is known to have sent yet."""
    TRANSFER = "transfer"
    """The end of a request that is under way."""
    COLLECTIVE = "call"
    """A collective whose vote has passed."""
    UNGUARDED = "unguarded"
    """A call that collsafe does not guard, and only sees on the thread's stack."""
    LIBRARY = "library"
    """A call into C that was given a communicator. It may just as well be computing."""
    # These three are unguarded too. But they are counted, as calls are under ``collsafe run``.
    PLAIN_COLLECTIVE = "plain collective"
    PLAIN_RECEIVE = "plain receive"
    PLAIN_SEND = "plain send"


class Counts(NamedTuple):
    """The calls that a rank has made on the plain communicators with certain members."""

    tally_id: int
    """Stands for those members."""
    collectives: int = 0
    sends: tuple[tuple[int, int], ...] = ()
    """Each rank to which it has begun sends, with their number."""
    receives: int = 0
    """How many blocking receives have returned."""
    has_other_receives: bool = False
    has_uncounted: bool = False
    """Whether it has used sends or receives that the counts miss, such as persistent ones."""


@dataclass(frozen=True)
class Stop:
    """Vote ``number`` will be refused, since the block at ``height`` has failed."""

    number: int
    height: int


@dataclass(frozen=True)
class Nudge:
    """Asks its receiver to hold a roll call. All ranks that wait ask the same one."""

    timeout: float
    """The timeout of the sender's wait, in seconds."""
    has_left: bool
    """Whether the sender has finished its program, and waits only to exit."""


@dataclass(frozen=True)
class Call:
    """A roll call. Each rank replies with a ``Presence`` whose answer carries ``number``."""

    number: int


@dataclass(frozen=True)
class Presence:
    """A rank's reply to a roll call. ``answer.needs`` are the ranks it waits for, if not all."""

    answer: Answer
    awaits: Awaits = Awaits.NOTHING
    control: int = 0
    """The id of the control communicator on which the rank waits, or else of the ``Counts``."""
    cast: tuple[tuple[int, int], ...] = ()
    """How many votes the rank has cast, by the id of each control communicator."""
    may_send: bool = False
    """Whether the rank has sends of a block under way."""
    broke_off: bool = False
    """Whether a collective that had passed its vote raised on this rank."""
    counts: tuple[Counts, ...] = ()


@dataclass(frozen=True)
class Bye:
    """The job has to be aborted, and this rank has nothing more to do first."""


@dataclass(frozen=True)
class Letter:
    """The envelope in which a monitor receives any of the messages above."""

    body: Stop | Nudge | Call | Presence | Fatal | Bye


@dataclass(frozen=True)
class Sent:
    """What a rank sent to another inside a failed block.

    This message needs no ``Letter``, since the recovering thread reads it under a tag of its own.
    """

    marker: str
    """The random text that the sender sends after those messages, to mark where they end."""
    counts: tuple[tuple[int, int, int], ...]
    """For each control communicator's id and tag, how many messages were sent."""
