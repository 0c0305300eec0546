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
from collsafe._protocol.messages import Verdict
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
        """Guards ``membership``, ``_job`` and ``_stuck``. It may be taken under a job's lock."""
        self._job: Job | None = None
        self._stuck: dict[int, int] = {}
        """The ranks that are yet to be evicted, each with the generation in which it was stuck."""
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
        if self.is_closed:
            self._end_overdue_job()  # The log has ended since ``move_on``, and its reader with it.

    def _pauses_on(self, verdict: Verdict) -> bool:
        with self._lock:
            is_paused = not sigterm.has_come() and self.membership.pauses_on(verdict)
            if is_paused:
                self._stuck |= dict.fromkeys(stuck_in(verdict), self.membership.generation)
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

    def note_met(self) -> None:
        """Call it once the vote has passed after which each newcomer has the model."""
        with self._lock:
            self.membership.note_met()

    def refuse(self, reason: str, status: int | None = None) -> bool:
        """See that no rank is replaced any more. Returns whether this call was the first to.

        With a ``status``, this process is about to exit so, and the peers end their job at once.
        """
        if self.is_closed:
            return False
        own = dataclasses.replace(
            self._own, status=status, refusal=reason, generation=self.membership.met_in
        )
        last = own
        patience = patient_for(timing.REPLY_WAIT, self._system.now)
        with (
            contextlib.suppress(StoreLost, wire.MalformedRecord),
            contextlib.closing(self._system.waker()) as waker,
            contextlib.closing(self._connect(waker, patience)) as store,
        ):
            log = DepartureLog(store, self.prefix)
            heard = len(self.membership.departures)
            length, last = log.post(own, heard, budget=0)
            # The reader may be behind, and the verdict has to name every rank that is lost.
            for number in range(heard + 1, length):
                self._read(log, number, timing.REPLY_WAIT)
        self._hear(last)
        return last == own

    def refused(self, verdict: Verdict) -> Verdict:
        """The verdict of a job that has paused in vain, with the reason."""
        with self._lock:
            return self.membership.refused(verdict)

    # The thread that reads the log

    def _follow(self) -> None:
        try:
            with contextlib.closing(self._connect(self._reader_waker, self._patience)) as store:
                log = DepartureLog(store, self.prefix)
                while not self.is_closed:
                    self._read(log, len(self.membership.departures) + 1, timing.TICK)
                    self._end_overdue_job()
                    self._evict(log)
                    self._refuse_if_job_has_failed()
        except (StoreLost, wire.MalformedRecord):
            self._hear(dataclasses.replace(self._own, refusal=_NO_STORE))
        self._end_overdue_job()
        self._bound_pause()

    def _bound_pause(self) -> None:
        job = self._job
        if job is not None and job.state.is_paused and job.state.verdict is not None:
            job.bound_pause(self.refused(job.state.verdict))

    def _patience(self) -> None:
        # A silent store is the monitors' to judge. When they have, somebody refuses.
        if self.is_closed:
            raise StoreLost("no reply")

    def _read(self, log: DepartureLog, number: int, seconds: float) -> None:
        departure = log.read(number, seconds)
        if departure is not None:
            self._hear(departure, number)

    def _hear(self, departure: Departure, number: int | None = None) -> None:
        """Two threads may read one entry. Only a refusal needs no ``number``, since it is last."""
        with self._lock:
            if number in (None, len(self.membership.departures) + 1):
                self.membership.hear(departure)
        self._waiter_waker.wake()
        self._reader_waker.wake()

    def _evict(self, log: DepartureLog) -> None:
        if not self._stuck:
            return
        with self._lock:
            stuck, self._stuck = self._stuck, {}
        for rank, generation in stuck.items():
            log.evict(rank, generation)

    def _refuse_if_job_has_failed(self) -> None:
        job = self._job
        if job is not None and job.state.ended and not job.state.is_paused:
            self.refuse("the job has ended")

    def _end_overdue_job(self) -> None:
        with self._lock:
            job = self._job
            verdict = self.membership.overdue_end()
        if job is not None and verdict is not None and not job.closed:
            self._end_through_log(job, verdict)

    def _end_through_log(self, job: Job, verdict: Verdict) -> None:
        """End the job. If its ranks have a log of events yet, all get one verdict from there."""
        deadline = self._system.now() + timing.ANNOUNCE_WAIT
        while not job.state.ended and self._system.now() < deadline:
            team = _team_of_all(job)
            if team is None:
                break
            # The request lapses if the last ballot is faster, and so it is repeated.
            with job.lock:
                team.machine.end_job(verdict)
            team.wake()
            self._reader_waker.wait(timing.THREAD_POLL)
        job.end(verdict)


def _team_of_all(job: Job) -> StoreTeam | None:
    for team in job.teams:
        if isinstance(team, StoreTeam) and len(team.ranks) == job.size and team.monitor.is_serving:
            return team
    return None
