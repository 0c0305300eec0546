"""Threads that take turns, and a clock that jumps when all of them wait."""

import math
import random
import threading

from collsafe._runtime.system import System


class Halt(BaseException):
    """Ends every thread of a run that is over."""


class Actor(threading.Thread):
    def __init__(self, scheduler, run):
        super().__init__(daemon=True)
        self._scheduler, self._body = scheduler, run
        self.turn = threading.Lock()
        self.turn.acquire()
        # Very unequal speeds find the races that a fair scheduler would hardly ever reach.
        self.speed = scheduler.random.choice([1, 1, 10, 100])
        self.until, self.deadline, self.locks, self.is_done = None, 0.0, 0, False

    def run(self):
        self.turn.acquire()
        try:
            self._scheduler.is_over or self._body()
        except BaseException as error:
            if not self._scheduler.is_over:
                self._scheduler.stop(error)
        finally:
            self.is_done = True
            self._scheduler.actors.remove(self)
            self._scheduler.next().release()

    def join(self, timeout=None):
        self._scheduler.pause(lambda: self.is_done, timeout)

    def is_alive(self):
        return not self.is_done


class Scheduler(System):
    LIMIT = 30.0

    def __init__(self, seed, drift=0.0):
        """``drift``: the chance that time passes at a change of turns, as on a loaded machine."""
        self.random, self.drift = random.Random(seed), drift
        self.time, self.actors, self.error, self.is_over = 0.0, [], None, False
        self._main = threading.Lock()
        self._main.acquire()

    def run(self):
        self.next().release()
        assert self._main.acquire(timeout=60), "a thread blocked outside the simulation"
        if self.error is not None:
            raise self.error

    def stop(self, error):
        self.error, self.is_over = error, True

    def next(self):
        self.time += 0.02 * (self.random.random() < self.drift)
        while self.actors and not self.is_over:
            ready = [each for each in self.actors if each.deadline <= self.time or each.until()]
            if ready and self.time <= self.LIMIT:
                return self.random.choices(ready, [each.speed for each in ready])[0].turn
            self.time = max(self.time, min(each.deadline for each in self.actors))
            if self.time > self.LIMIT:
                self.stop(AssertionError("the ranks hung"))
        return self.actors[0].turn if self.actors else self._main

    def pause(self, until=lambda: True, seconds=math.inf):
        me = threading.current_thread()
        if not self.is_over:
            assert not me.locks, "a thread waited while it held the job's lock"
            me.until, me.deadline = until, self.time + seconds
            if (turn := self.next()) is not me.turn:
                turn.release()
                me.turn.acquire()
        if self.is_over:
            raise Halt
        return until()

    # What the product is given

    def now(self):
        return self.time

    def lock(self):
        return Lock(self)

    def waker(self):
        return Waker(self)

    def start(self, name, run):
        self.actors.append(actor := Actor(self, run))
        actor.start()
        return actor


class Lock:
    """Nobody waits under it, so it is always free."""

    def __init__(self, scheduler):
        self._scheduler = scheduler

    def __enter__(self):
        me = threading.current_thread()
        me.locks or self._scheduler.pause()
        me.locks += 1

    def __exit__(self, *_):
        threading.current_thread().locks -= 1


class Waker:
    def __init__(self, scheduler):
        self._scheduler, self._is_set = scheduler, False
        self.signal = lambda: None
        """May raise, as a signal handler does in a wait."""

    def wake(self):
        self._is_set = True

    def wait(self, seconds, until=lambda: False):
        self.signal()
        self._scheduler.pause(lambda: self._is_set or until(), seconds)
        self.signal()
        was_set, self._is_set = self._is_set, False
        return was_set

    def close(self):
        pass
