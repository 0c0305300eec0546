"""A supervisor's side of the log of departures. It has no thread, and each request has a bound."""

from __future__ import annotations

import contextlib
import socket
import time

from collsafe._protocol import timing, wire
from collsafe._protocol.membership import Departure
from collsafe._respawn.locker import Locker
from collsafe._store.client import StoreLost, patient_for
from collsafe._store.departures import Contact, DepartureLog
from collsafe._store.sockets import SocketWaker

__protected__ = True


class Reporter:
    """It does nothing until a worker has said in the locker where the log is."""

    def __init__(self, locker: Locker, budget: int) -> None:
        self._locker = locker
        self._budget = budget
        self._connection = contextlib.ExitStack()
        self._log: DepartureLog | None = None
        self._patience = patient_for(0, time.monotonic)
        self._heard_at = time.monotonic()
        self.replacements = 0
        """How many the log is known to have."""
        self.is_over = False
        """Whether the log is known to have ended."""
        self.is_store_lost = False
        self.refusal = ""
        """The log's answer to the latest report, if the worker is not replaced."""

    def report(
        self, status: int | None, was_stuck: bool, refusal: str, last_words: str = ""
    ) -> int | None:
        """Tell the peers of the worker's end. Returns the new generation, if it is replaced."""
        rank = self._locker.rank.get()
        host = socket.gethostname()
        departure = Departure(rank, host, status, was_stuck, refusal, last_words=last_words)
        try:
            log = self._connect(timing.PROBE_WAIT)
            if log is None:
                return None
            generation, last = log.post(departure, self.replacements, self._budget)
        except (StoreLost, wire.MalformedRecord):
            return None
        self.refusal = last.refusal
        if last.refusal:
            return None
        self.replacements = generation
        self._heard_at = time.monotonic()
        return generation

    def is_evicted(self, birth: int) -> bool:
        """Whether the peers have found the worker stuck that came with this generation."""
        try:
            log = self._connect(timing.REPLY_WAIT)
            is_evicted = log is not None and log.is_evicted(self._locker.rank.get(), birth)
        except StoreLost:
            self.disconnect()
            self.is_store_lost = time.monotonic() - self._heard_at > timing.WORD_WAIT
            return False
        self._heard_at = time.monotonic()
        self.is_store_lost = False
        return is_evicted

    def read_on(self) -> None:
        """Take in the entries that have come. It does not wait for any."""
        try:
            log = self._connect(timing.REPLY_WAIT)
            while log is not None and not self.is_over:
                departure = log.peek(self.replacements + 1)
                if departure is None:
                    break
                if departure.refusal:
                    self.is_over = True
                else:
                    self.replacements += 1
        except (StoreLost, wire.MalformedRecord):
            self.disconnect()

    def _connect(self, seconds: float) -> DepartureLog | None:
        """The log, for requests that may take so long."""
        self._patience = patient_for(seconds, time.monotonic)
        contact: Contact | None = None if self._log else self._locker.contact.get()
        if contact is not None:
            waker = self._connection.enter_context(contextlib.closing(SocketWaker()))
            store = contact.connect(waker, lambda: self._patience())
            self._connection.callback(store.close)
            self._log = DepartureLog(store, contact.prefix)
        return self._log

    def disconnect(self) -> None:
        self._log = None
        self._connection.close()
