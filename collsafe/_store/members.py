"""A rank's part in the membership: follow the log of departures, and pause each job in turn.

``_protocol/membership.py`` decides. This file has the thread that reads the log, and the waits.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from collsafe._protocol import timing, wire
from collsafe._protocol.membership import Departure, Membership, Presence, stuck_in
from collsafe._protocol.messages import Problem, Verdict
from collsafe._runtime.job import Job
from collsafe._runtime.signals import sigterm
from collsafe._runtime.system import System
from collsafe._store.client import Patience, Store, StoreLost, patient_for
from collsafe._store.departures import DepartureLog
from collsafe._store.team import StoreTeam

__protected__ = True

_NO_WORD = "no supervisor has reported its end, as when its whole host is lost"
_NO_STORE = "the job's store is lost"
_TERMINATED = "the job was sent SIGTERM"


class Members:
    """It outlives the jobs of the generations, which ``attach`` gives it one after another."""

    def __init__(
        self,
        own: Departure,
        membership: Membership,
        system: System,
        connect: Callable[[Any, Patience], Store],
        prefix: str,
    ) -> None:
        """``own`` names this rank. ``connect`` is given one of the system's wakers."""
        self._own = own
        self.membership = membership
        self._system = system
        self._connect = connect
        self.prefix = prefix
        self._lock = system.lock()
        """Guards ``membership`` and ``_job``. It may be taken under a job's lock."""
        self._job: Job | None = None
        self._evicted_in = -1
        """The latest generation whose stuck ranks this one has reported."""
        self._reader_waker = system.waker()
        self._waiter_waker = system.waker()

    def start(self) -> None:
        self._system.start("members", self._follow)

    def attach(self, job: Job) -> None:
        """From now on this job pauses on a loss. It is the one of the present generation."""
        job.pauses_on = self._pauses_on
        with self._lock:
            self._job = job
        self._reader_waker.wake()

    def _pauses_on(self, verdict: Verdict) -> bool:
        with self._lock:
            is_paused = not sigterm.has_come() and self.membership.pauses_on(verdict)
        self._reader_waker.wake()
        return is_paused

    @property
    def is_closed(self) -> bool:
        return self.membership.presence is Presence.CLOSED

    @property
    def has_budget_left(self) -> bool:
        return not self.is_closed and self.membership.has_budget_left

    # For the thread of the blocks

    def await_word(self) -> bool:
        """After a pause: return whether a newcomer is on its way, once that is known."""
        deadline = self._system.now() + timing.WORD_WAIT
        while not self.membership.has_word:
            if sigterm.has_come():
                self.refuse(_TERMINATED)
            elif self._system.now() > deadline:
                self.refuse(_NO_WORD)
            else:
                self._waiter_waker.wait(timing.TICK)
        return not self.is_closed

    def move_on(self) -> int | None:
        """Leave the paused job. Returns the generation to start, or None if there is to be none."""
        with self._lock:
            if self.is_closed:
                return None
            self._job = None
            return self.membership.move_on()

    def refuse(self, reason: str) -> bool:
        """See that no rank is replaced any more. Returns whether this call was the first to."""
        if self.is_closed:
            return False
        own = dataclasses.replace(self._own, refusal=reason, generation=self.membership.generation)
        last = own
        patience = patient_for(timing.REPLY_WAIT, self._system.now)
        with (
            contextlib.suppress(StoreLost, wire.MalformedRecord),
            contextlib.closing(self._system.waker()) as waker,
            contextlib.closing(self._connect(waker, patience)) as store,
        ):
            after = len(self.membership.departures)
            _, last = DepartureLog(store, self.prefix).post(own, after, budget=0)
        self._hear(last)
        return last == own

    def refused(self, verdict: Verdict) -> Verdict:
        """The verdict of a job that has paused in vain, with the reason."""
        last = self.membership.last
        assert last is not None
        return dataclasses.replace(
            verdict, problem=Problem(f"the rank cannot be replaced, since {last.refusal}")
        )

    # The thread that reads the log

    def _follow(self) -> None:
        try:
            with contextlib.closing(self._connect(self._reader_waker, self._patience)) as store:
                log = DepartureLog(store, self.prefix)
                while not self.is_closed:
                    departure = log.read(len(self.membership.departures) + 1, timing.TICK)
                    if departure is not None:
                        self._hear(departure)
                    self._look_at_job(log)
        except (StoreLost, wire.MalformedRecord):
            self._hear(dataclasses.replace(self._own, refusal=_NO_STORE))
        self._end_overdue_job()

    def _patience(self) -> None:
        # A silent store is the monitors' to judge. When they have, somebody refuses.
        if self.is_closed:
            raise StoreLost("no reply")

    def _hear(self, departure: Departure) -> None:
        with self._lock:
            self.membership.hear(departure)
        self._waiter_waker.wake()
        self._reader_waker.wake()

    def _look_at_job(self, log: DepartureLog) -> None:
        self._end_overdue_job()
        with self._lock:
            job = self._job
            generation = self.membership.generation
        if job is None or not job.state.ended or job.state.verdict is None:
            return
        if not job.state.is_paused:
            self.refuse("the job has ended")
        elif self._evicted_in < generation:
            self._evicted_in = generation
            for rank in stuck_in(job.state.verdict):
                log.evict(rank, generation)

    def _end_overdue_job(self) -> None:
        with self._lock:
            job = self._job
            verdict = self.membership.overdue_end()
        if job is None or verdict is None or job.closed or job.state.ended:
            return
        if self.is_closed:
            verdict = self.refused(verdict)
        _end_through_log(job, verdict)


def _end_through_log(job: Job, verdict: Verdict) -> None:
    """End the job, and have a vote that is under way pass on all ranks or on none."""
    deadline = job.system.now() + timing.ANNOUNCE_WAIT
    while not job.state.ended and job.system.now() < deadline:
        formed = [
            team
            for team in job.teams
            if isinstance(team, StoreTeam) and len(team.ranks) == job.size and team.monitor.keys
        ]
        if not formed:
            break  # This rank has not voted in this generation.
        # The request lapses if the last ballot is faster, and so it is repeated.
        with job.lock:
            formed[0].machine.end_job(verdict)
        formed[0].wake()
        job.system.pause(timing.THREAD_POLL)
    job.end(verdict)
