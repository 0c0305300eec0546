"""The process that the launcher sees. It forks the workers, and reports the death of each.

It forks as soon as torch is imported. That is the last moment at which the program cannot have set
up a device or started a pool of threads, neither of which survives a fork.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import socket
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol import timing, wire
from collsafe._protocol.membership import Departure
from collsafe._respawn.locker import Locker
from collsafe._runtime import orphans, succession
from collsafe._runtime.signals import relay
from collsafe._store.client import StoreLost, patient_for
from collsafe._store.departures import Contact, DepartureLog
from collsafe._store.sockets import SocketWaker

__protected__ = True


class Summons(NamedTuple):
    """What a newcomer is told when it is needed."""

    generation: int
    """The number of its predecessor's departure."""
    died_at: float
    """When that was noticed, by ``time.monotonic``."""


@dataclass
class Life:
    """What a worker has from its supervisor."""

    locker: Locker
    budget: int
    summons_descriptor: int | None
    """The pipe through which a newcomer is summoned. None for the first worker."""

    @property
    def is_newcomer(self) -> bool:
        return self.summons_descriptor is not None

    def await_summons(self) -> Summons:
        """A spare waits here for as long as the job is sound. It dies with its supervisor."""
        assert self.summons_descriptor is not None
        with open(self.summons_descriptor, "rb") as pipe:
            return Summons(*json.loads(pipe.readline()))


class _Child(NamedTuple):
    pid: int
    summons_descriptor: int | None

    def status(self) -> int | None:
        """The exit code or negated signal if it has ended. It stays a zombie, and keeps its id."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def remove(self, with_its_children: bool = True) -> None:
        if with_its_children:
            relay.send_to_session(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        if self.summons_descriptor is not None:
            os.close(self.summons_descriptor)


class _IsWorker(BaseException):
    """Takes a child that was just forked out of the supervisor's loop, and into the program."""

    def __init__(self, life: Life) -> None:
        self.life = life


def take_over(rank: int, budget: int, keeps_spare: bool) -> Life:
    """Make this process the supervisor. The call returns only in workers, once in each."""
    orphans.launcher()  # The result is kept. A worker could not tell it, with this process between.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()  # Each worker would write the buffer again.
    succession.begin()
    supervisor = _Supervisor(rank, budget, keeps_spare)
    try:
        relay.end_as(supervisor.run())
    except _IsWorker as worker:
        return worker.life


class _Supervisor:
    def __init__(self, rank: int, budget: int, keeps_spare: bool) -> None:
        self._rank = rank
        self._budget = budget
        self._keeps_spare = keeps_spare
        self._locker = Locker()
        self._relay = relay.Relay()
        self._random_state = random.getstate()
        self._spare: _Child | None = None
        self._birth = 0
        """The generation with which the present worker came."""
        self._spare_made_for = -1
        """The birth of the latest worker that has had a spare. One that fails gets no second."""
        self._is_ending = False
        """Whether a signal has asked the rank to end."""
        self._has_killed_worker = False
        self._connection = contextlib.ExitStack()
        self._log: DepartureLog | None = None
        self._patience = patient_for(0, time.monotonic)

    def run(self) -> int:
        """Returns how the last worker has ended."""
        worker = self._fork(is_newcomer=False)
        while True:
            status = self._attend(worker)
            died_at = time.monotonic()
            succession.note_death(died_at)
            generation = self._report(status)
            # What a program that has ended well has left running, it has meant to leave.
            worker.remove(with_its_children=status != 0)
            if generation is None:
                break
            self._birth = generation
            worker = self._summon(Summons(generation, died_at))
        if self._spare is not None:
            self._spare.remove()
        return status

    def _attend(self, worker: _Child) -> int:
        """Look after the worker until it ends, and return its status."""
        self._has_killed_worker = False
        while (status := worker.status()) is None:
            for number in self._relay.wait(timing.EVICTION_POLL):
                self._is_ending |= number in relay.ENDING
                relay.send_to_session(worker.pid, number)
            if worker.status() is None and self._is_evicted():
                self._has_killed_worker = True
                relay.send_to_session(worker.pid, signal.SIGKILL)
            self._keep_spare()
        return status

    # Workers

    def _fork(self, is_newcomer: bool) -> _Child:
        read_end, write_end = os.pipe() if is_newcomer else (None, None)
        self._disconnect()  # A child's copy of the socket would never be closed.
        pid = self._relay.fork()
        if pid == 0:
            random.setstate(self._random_state)  # Python seeds it anew in a child.
            if write_end is not None:
                os.close(write_end)
            raise _IsWorker(Life(self._locker, self._budget, read_end))
        if read_end is not None:
            os.close(read_end)
        return _Child(pid, write_end)

    def _keep_spare(self) -> None:
        if self._spare is not None and self._spare.status() is not None:
            self._spare.remove()
            self._spare = None
        is_due = self._spare_made_for < self._birth < self._budget and not self._is_ending
        # Its set-up would compete with that of a newcomer, for which all ranks wait.
        if self._keeps_spare and is_due and self._locker.settled.get() == self._birth:
            self._spare_made_for = self._birth
            self._spare = self._spare or self._fork(is_newcomer=True)

    def _summon(self, summons: Summons) -> _Child:
        newcomer = self._spare
        self._spare = None
        if newcomer is not None and newcomer.status() is not None:
            newcomer.remove()
            newcomer = None
        newcomer = newcomer or self._fork(is_newcomer=True)
        assert newcomer.summons_descriptor is not None
        with contextlib.suppress(BrokenPipeError):  # It has just died, which is seen next.
            os.write(newcomer.summons_descriptor, f"{json.dumps(summons)}\n".encode())
        return newcomer

    # The store

    def _report(self, status: int) -> int | None:
        """Tell the peers of the worker's end. Returns the new generation, if it is replaced."""
        refusal = self._locker.farewell.get() or ""
        if self._is_ending:
            refusal = "the job was told to end"
        elif status == 0:
            refusal = f"the program has ended on rank {self._rank}"
        # A worker that ends on purpose has told its peers why, and they need not hear it twice.
        told_status = None if refusal else status
        departure = Departure(
            self._rank, socket.gethostname(), told_status, self._has_killed_worker, refusal
        )
        try:
            log = self._connect()
            if log is None:
                return None
            generation, last = log.post(departure, self._birth, self._budget)
        except (StoreLost, wire.MalformedRecord):
            return None
        return None if last.refusal else generation

    def _is_evicted(self) -> bool:
        try:
            log = self._connect()
            return log is not None and log.is_evicted(self._rank, self._birth)
        except StoreLost:
            self._disconnect()
            return False

    def _connect(self) -> DepartureLog | None:
        """The log, for one request. None until a worker has said where it is."""
        self._patience = patient_for(timing.REPLY_WAIT, time.monotonic)
        contact: Contact | None = None if self._log else self._locker.contact.get()
        if contact is not None:
            waker = self._connection.enter_context(contextlib.closing(SocketWaker()))
            store = contact.connect(waker, lambda: self._patience())
            self._connection.callback(store.close)
            self._log = DepartureLog(store, contact.prefix)
        return self._log

    def _disconnect(self) -> None:
        self._log = None
        self._connection.close()
