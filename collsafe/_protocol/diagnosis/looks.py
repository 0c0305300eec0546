"""Follow one thread through time: whether it waits, for how long, and when that is worth a warning.

At each look the back end describes the thread as a ``Wait``. The ``Stopwatch`` compares that with
the last look, and gives two times:

``idle``    Seconds since the thread made progress, or began to wait. Timeouts count this.
``still``   Seconds in this very wait. A proof of a deadlock counts this.

Progress is a change in the thread's count of *moves*, which rises with each operation, and each
time that it enters or leaves a block.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.messages import Broken, State
from collsafe._protocol.ops import Channel

__protected__ = True

_MAX_TOPICS_TOLD = 64


@dataclass(frozen=True)
class Wait:
    """What a back end sees of a thread. ``Answer`` explains the fields that both classes have."""

    state: State = State.RUNNING
    identity: object = None
    """Any value that tells one wait from the next."""
    progress: object = None
    """Any value that changes when the thread makes progress that its count of moves misses."""
    began: float | None = None
    """When the wait began, if that is known to be before it was first seen."""
    held_since: float = -math.inf
    """``still`` counts from this time at the earliest."""
    timeout: float | None = None
    """The wait's timeout in seconds, if the wait is outside blocks."""
    group_timeout: float = math.inf
    """The timeout of the process group on which the thread waits."""
    expiring: float = 0.0
    """The group's own timeout, if the back end is about to end the process over it. Otherwise 0."""
    operation: str = ""
    on_device: bool = False
    blocked_on: tuple[tuple[Channel, int], ...] = ()
    partners: tuple[int, ...] = ()
    holds_device: bool = False
    """Whether the device has come to a collective that has not finished. Only for the journal."""


class Look(NamedTuple):
    """A wait, with the times that a monitor has measured for it."""

    now: float
    wait: Wait
    idle: float
    """Seconds since the thread made progress, or began to wait."""
    still: float
    """Seconds in this very wait."""
    timeout: float | None
    """None if nothing bounds the wait, as outside blocks."""
    in_block: bool
    broken: Broken | None

    @property
    def is_watched(self) -> bool:
        """Whether it is collsafe's business to warn of this wait, and to end it."""
        return self.timeout is not None or self.broken is not None or bool(self.wait.expiring)

    @property
    def waited(self) -> float:
        """The seconds that count against the timeout."""
        if self.wait.state is State.SYNCING:
            # A host that waits for its device now and then may be computing in between, so only the
            # present wait counts.
            return min(self.idle, self.still)
        return self.idle

    @property
    def has_expired(self) -> bool:
        """Whether collsafe's timeout has run out, or the process group's is about to."""
        return self.waited >= (self.timeout or math.inf) or bool(self.wait.expiring)


class Stopwatch:
    """Measures ``idle`` and ``still`` for one thread, from look to look."""

    def __init__(self) -> None:
        self._last_progress: object = None
        self._last_wait: object = None
        self._idle_since = 0.0
        self._wait_began = 0.0

    def read(
        self, now: float, moves: int, wait: Wait, is_debugged: bool, is_broken: bool
    ) -> tuple[float, float]:
        """Take in one look at the thread, and return ``idle`` and ``still``."""
        previous_idle_since = self._idle_since

        progress = (moves, wait.progress)
        # Time in a debugger counts as progress, unless the thread waits for its peers there.
        is_in_debugger = is_debugged and wait.state not in (State.EXIT, State.BLOCKED)
        if progress != self._last_progress or is_in_debugger:
            self._last_progress = progress
            self._idle_since = now

        state = _state_for_timing(wait)
        this_wait = (state, self._last_progress, wait.identity)
        if this_wait != self._last_wait:
            self._last_wait = this_wait
            self._wait_began = now if wait.began is None else wait.began
            if state is not State.RUNNING:
                # The time before this wait began does not count as waiting.
                self._idle_since = max(self._idle_since, self._wait_began)

        if is_broken and previous_idle_since:
            # A rank whose connection broke gives up its wait, and then waits to hear why. That is
            # no progress, so the old time stays. At the first look there is no old time, and
            # ``previous_idle_since`` is 0.
            self._idle_since = previous_idle_since

        idle = now - self._idle_since
        still = now - max(self._wait_began, wait.held_since)
        return idle, still


def _state_for_timing(wait: Wait) -> State:
    """The state whose change begins a new wait."""
    if wait.state is State.SYNCING:
        return State.RUNNING  # The host's wait for its device is no sign of a wait for peers.
    if wait.on_device:
        return State.QUEUED  # The device's wait is one wait, wherever the host is meanwhile.
    return wait.state


class Reminder:
    """Spaces out warnings: one after ``first`` seconds, and one each time the wait doubles."""

    def __init__(self) -> None:
        self._given_at = -math.inf
        self._waited_when_given = 0.0
        self._topics_told: set[str] = set()

    def is_due(self, now: float, waited: float, first: float) -> bool:
        """Whether a wait that has lasted ``waited`` seconds is due for a warning."""
        is_same_wait = now - self._given_at <= waited
        doubled = 2 * self._waited_when_given if is_same_wait else 0
        return waited >= max(first, doubled)

    def given(self, now: float, waited: float) -> None:
        """Note that a warning was given, by this rank or by a peer."""
        self._given_at = now
        self._waited_when_given = waited

    def take(self, now: float, waited: float, first: float) -> bool:
        """Whether a warning is due. If so, it counts as given."""
        if not self.is_due(now, waited, first):
            return False
        self.given(now, waited)
        return True

    def take_topic(self, topic: str) -> bool:
        """Whether this topic has yet to be reported. If so, it now counts as reported.

        A topic is the class of an exception that keeps peers waiting, or the place of a suspected
        deadlock. Those are reported at once, but only the first time.
        """
        if not topic or topic in self._topics_told:
            return False
        if len(self._topics_told) >= _MAX_TOPICS_TOLD:
            return False
        self._topics_told.add(topic)
        return True


def is_busy_for_long(look: Look, reminder: Reminder) -> bool:
    """Whether to warn now that the thread has been busy for longer than its timeout.

    A timeout limits only waiting, so being busy is no error. But if no rank waits for this one,
    this warning is the only sign that the rank may be stuck.
    """
    if look.wait.state not in (State.RUNNING, State.SYNCING):
        return False
    limit = (look.timeout or math.inf) + timing.BUSY_MARGIN
    return reminder.take(look.now, look.idle, limit)
