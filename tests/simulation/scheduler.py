"""Threads that take turns, and a clock that jumps ahead when all of them wait.

Each thread sleeps on a lock of its own, its *turn*. The one thread that is running chooses the
next, releases that one's turn, and goes to sleep itself.
"""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Callable

from collsafe._runtime.system import System

_MAX_SIMULATED_SECONDS = 30.0
"""A run that takes longer counts as hung."""
_MAX_REAL_SECONDS = 60
_SECONDS_PER_DRIFT = 0.02
_SPEEDS = [1, 1, 10, 100]
"""Very unequal speeds find the races that a fair scheduler would hardly ever reach."""


class Halt(BaseException):
    """Ends every thread of a run that is over."""


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


def _current_actor() -> Actor:
    actor = threading.current_thread()
    assert isinstance(actor, Actor)
    return actor


class Actor(threading.Thread):
    """A thread that runs only when it has the turn."""

    def __init__(self, scheduler: Scheduler, body: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._scheduler = scheduler
        self._body = body
        self.turn = _held_lock()
        self.speed = scheduler.random.choice(_SPEEDS)
        """Its weight in the choice among the threads that are ready."""
        self.until: Callable[[], bool] = lambda: True
        """What it waits for. It is ready once that holds, or the time has reached ``deadline``."""
        self.deadline = 0.0
        self.held_locks = 0
        self.is_done = False

    def run(self) -> None:
        scheduler = self._scheduler
        self.turn.acquire()
        try:
            if not scheduler.is_over:
                self._body()
        except BaseException as error:
            if not scheduler.is_over:
                scheduler.stop(error)
        finally:
            self.is_done = True
            scheduler.actors.remove(self)
            scheduler.next_turn().release()

    def join(self, timeout: float | None = None) -> None:
        self._scheduler.pause(lambda: self.is_done, math.inf if timeout is None else timeout)

    def is_alive(self) -> bool:
        return not self.is_done


class Scheduler(System):
    """Gives collsafe its clock, locks, wakers and threads, and decides which thread runs."""

    def __init__(self, seed: int, drift: float = 0.0) -> None:
        """``drift`` is the chance that time passes at a change of turns, as on a loaded machine."""
        self.random = random.Random(seed)
        self.actors: list[Actor] = []
        self.is_over = False
        self._drift = drift
        self._time = 0.0
        self._error: BaseException | None = None
        self._turn_of_test = _held_lock()

    def threads_that_might_call(self, waiting_thread: int) -> tuple[str, ...]:
        return ()  # The process's other threads are other ranks, and the test itself.

    def run(self) -> None:
        """From the test's thread: run until all actors are done, and raise the first error."""
        self.next_turn().release()
        has_finished = self._turn_of_test.acquire(timeout=_MAX_REAL_SECONDS)
        assert has_finished, "a thread blocked outside the simulation"
        if self._error is not None:
            raise self._error

    def stop(self, error: BaseException) -> None:
        """End the run with an error. Each actor then gets the turn once more, and is halted."""
        self._error = error
        self.is_over = True

    def next_turn(self) -> threading.Lock:
        """Choose the thread that runs next, and return its turn. Time passes if none is ready."""
        if self.random.random() < self._drift:
            self._time += _SECONDS_PER_DRIFT
        while self.actors and not self.is_over:
            ready = [actor for actor in self.actors if self._is_ready(actor)]
            if ready and self._time <= _MAX_SIMULATED_SECONDS:
                (chosen,) = self.random.choices(ready, [actor.speed for actor in ready])
                return chosen.turn
            next_deadline = min(actor.deadline for actor in self.actors)
            self._time = max(self._time, next_deadline)
            if self._time > _MAX_SIMULATED_SECONDS:
                self.stop(AssertionError("the ranks hung"))
        if self.actors:
            return self.actors[0].turn
        return self._turn_of_test

    def _is_ready(self, actor: Actor) -> bool:
        return actor.deadline <= self._time or actor.until()

    def pause(self, until: Callable[[], bool] = lambda: True, seconds: float = math.inf) -> None:
        """From an actor: let the others run until ``until`` holds, for at most ``seconds``.

        Without arguments it only gives them the chance to come first.
        """
        actor = _current_actor()
        if not self.is_over:
            assert not actor.held_locks, "a thread waited while it held the job's lock"
            actor.until = until
            actor.deadline = self._time + seconds
            turn = self.next_turn()
            if turn is not actor.turn:
                turn.release()
                actor.turn.acquire()
        if self.is_over:
            raise Halt

    # What collsafe asks of a ``System``

    def now(self) -> float:
        return self._time

    def lock(self) -> Lock:
        return Lock(self)

    def waker(self) -> Waker:
        return Waker(self)

    def start(self, name: str, run: Callable[[], object]) -> Actor:
        actor = Actor(self, run)
        self.actors.append(actor)
        actor.start()
        return actor


class Lock:
    """A re-entrant lock. No thread may pause under it, so it is always free."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def __enter__(self) -> None:
        actor = _current_actor()
        if not actor.held_locks:
            self._scheduler.pause()
        actor.held_locks += 1

    def __exit__(self, *_: object) -> None:
        _current_actor().held_locks -= 1


class Waker:
    """One thread's wake-up flag. Its waits are also where a signal reaches that thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._is_set = False
        self.deliver_signal: Callable[[], None] = lambda: None
        """It may raise, as a signal handler does in a wait."""

    def wake(self) -> None:
        self._is_set = True

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Return whether a wake-up came. ``until`` ends the wait too, as data on a socket would."""
        self.deliver_signal()
        self._scheduler.pause(lambda: self._is_set or until(), seconds)
        self.deliver_signal()
        was_set = self._is_set
        self._is_set = False
        return was_set

    def close(self) -> None:
        pass
