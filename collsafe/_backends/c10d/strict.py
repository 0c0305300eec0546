"""Strict mode: the first rank to reach a position says what it issues there, and the others check before they do.

Nobody waits for anybody, so asynchronous code stays asynchronous. A rank that differs never issues its operation,
and catch-up answers the one that was issued.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from ..._protocol import compare, wire
from ..._protocol.messages import Alarm, Intent
from ..._protocol.ops import Channel, Op
from .store import Store, StoreLost, Waker

if TYPE_CHECKING:
    from .team import StoreTeam


_WITHDRAWAL_WAIT = 0.5
"""A claim is made before its operation is issued, and is withdrawn if torch refuses that."""


class Strictness:
    def __init__(self, team: StoreTeam) -> None:
        self._team = team
        self._lock = threading.Lock()
        self._connection: tuple[Store, Waker] | None = None
        self._claimed: list[tuple[Channel, int, str]] = []

    def check(self, channel: Channel, op: Op) -> None:
        team, session = self._team, self._team.session
        if team.keys is None or team.member.meeting.frozen or team.strand.leaving:
            return
        own = Intent(session.rank, session.host, op)
        position = team.ledger.next_position(channel)
        key = team.keys[f"strict/{channel.group}/{channel.backend}/{position}"]
        deadline = time.monotonic() + _WITHDRAWAL_WAIT
        try:
            while True:
                with self._lock:
                    first = wire.decode(self._store().claim(key, wire.encode(own)), Intent)
                    if first.rank == own.rank:
                        self._claimed.append((channel, position, key))
                        return
                cause = compare.find_mismatch(first, own)
                if cause is None or time.monotonic() > deadline:
                    break
                time.sleep(_WITHDRAWAL_WAIT / 20)
        except (StoreLost, wire.MalformedRecord) as error:
            team.monitor.report_trouble(error)
            raise session.stop(team.strand, "") from None
        if cause is not None:
            with session.lock:
                team.strand.causes += (cause,)
                team.member.want_alarm(Alarm(team.member.depth))
                team.monitor.wake()
                raise team.strand.unwind()

    def withdraw(self, channel: Channel) -> None:
        """The operation that was checked last on ``channel`` was not issued after all."""
        position = self._team.ledger.next_position(channel)
        with self._lock, contextlib.suppress(StoreLost):
            if self._claimed and self._claimed[-1][:2] == (channel, position):
                self._store().delete([self._claimed.pop()[2]])

    def _store(self) -> Store:
        if self._connection is None:
            waker = Waker()
            self._connection = self._team.session.connect(waker, self._patience), waker
        return self._connection[0]

    def _patience(self) -> None:
        self._team.monitor.report_silence()
        if self._team.session.aborted:
            raise StoreLost("no reply")

    @property
    def has_keys(self) -> bool:
        return bool(self._claimed)

    def take_keys(self, everything: bool = False) -> list[str]:
        """The keys that no rank will look at again, for the caller to delete."""
        done = [each for each in self._claimed if everything or self._team.ledger.is_settled(*each[:2])]
        if done:
            with self._lock:
                gone = set(done)
                self._claimed = [each for each in self._claimed if each not in gone]
        return [key for _, _, key in done]

    def close(self) -> None:
        for part in self._connection or ():
            part.close()
