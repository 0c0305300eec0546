"""A team's monitor: the thread that reads the log, asks the state machine, and does its duties.

All of the protocol but the healthy vote runs here, since the thread of the blocks may be stuck in a
collective. The monitor first forms the team. From then on, each turn does one thing, and asks the
machine again, since an event may have overtaken the next. With no duty, it watches the thread.

This file holds the loop. ``gatekeeper``, ``filer``, ``roll_caller`` and ``farewell`` do the work.
"""

from __future__ import annotations

import contextlib
import enum
from typing import NamedTuple, Protocol

from collsafe import _trace
from collsafe._protocol import rounds, timing, wire
from collsafe._protocol.machine import Abort, BlockExit, End, File, Object, Post
from collsafe._protocol.messages import (
    Answer,
    Audit,
    Compared,
    Draft,
    Event,
    Fatal,
    HostLeaving,
    Notice,
    Problem,
    RollCall,
    State,
    Verdict,
)
from collsafe._protocol.tally import Tally
from collsafe._runtime import ending
from collsafe._runtime.cpython import frames
from collsafe._runtime.monitor import Judge, Monitor, Stopped
from collsafe._runtime.team import Agreement
from collsafe._store import farewell, handshake, leftovers
from collsafe._store.access import StoreAccess
from collsafe._store.ballot_box import BallotBox
from collsafe._store.client import Store, StoreLost
from collsafe._store.event_log import EventLog
from collsafe._store.filer import Filer
from collsafe._store.gatekeeper import Gatekeeper
from collsafe._store.handshake import Handshake
from collsafe._store.host_relay import HostRelay
from collsafe._store.keys import Keys
from collsafe._store.lookout import TeamLookout
from collsafe._store.operations import Operations
from collsafe._store.roll_caller import Inquiries, ProgramWatch, RollCaller

__protected__ = True

_BEFORE_ANY_CALL = -1
# Where a team votes, as its leader says when it opens the prefix.
_IN_BOX = b"box"
_ON_STORE = b"store"
_TOO_MANY_FILES = "a rank can open no more files. Raise the limit, as with ulimit -n"


class _Stage(enum.Enum):
    JOINING = enum.auto()
    SERVING = enum.auto()
    OFFLINE = enum.auto()
    """The store is lost. The monitor still ends the job if the thread comes to wait for a peer."""
    GIVEN_UP = enum.auto()
    """The monitor ended the job over a malformed record or a bug, and waits to be stopped."""


class _StopRequest(NamedTuple):
    made_at: float
    farewell: Answer | None
    awaits_end_of_store: bool


class _HostsNotice(NamedTuple):
    """The store's host has announced that it is leaving, after this many exits."""

    exit_number: int
    farewell: Answer


class _TakeSpentKeys(Protocol):
    def __call__(self, *, everything: bool) -> list[str]: ...


class StoreMonitor(Monitor):
    """The monitor of one team on one rank."""

    # These exist once the team has formed.
    _log: EventLog
    _gatekeeper: Gatekeeper
    _filer: Filer
    _roll_caller: RollCaller

    def __init__(self, team: Agreement, operations: Operations, access: StoreAccess) -> None:
        super().__init__(team.job)
        self._team = team
        self._machine = team.machine
        self._operations = operations
        self._access = access
        self._now = team.job.system.now

        # Shared with the thread of the blocks.
        self.lookout = TeamLookout(team, operations, access)
        self.program = ProgramWatch()
        self.tally = Tally(len(team.ranks))
        self.relay = HostRelay()
        self.box: BallotBox | None = None
        """Where the team votes, if all of its ranks are on this host."""
        self.keys: Keys | None = None
        """None until all ranks have joined. ``relay`` and ``box`` are final once this is set."""
        self.host_leaving: _HostsNotice | None = None
        self.take_spent_keys: _TakeSpentKeys = lambda *, everything: []
        """Gives strict mode's old keys. The monitor deletes them, to spare the thread a request."""

        self._stage = _Stage.JOINING
        self._store: Store | None = None
        self._signed: Keys | None = None
        """The keys that this rank has signed up under, whether or not all ranks have."""
        self._why_store_is_lost = ""
        self._trouble: Exception | None = None
        self._stop_request: _StopRequest | None = None
        self._last_failure_at: float | None = None
        self._watched_at: float | None = None

    # Called by other threads

    def report_trouble(self, error: Exception) -> None:
        """Have the monitor handle another thread's ``StoreLost`` or ``MalformedRecord``."""
        self._trouble = self._trouble or error
        self.waker.wake()

    def ask_all(self, judge: Judge) -> Verdict | None:
        """Have a roll call made now, and return the verdict, if any, that ``judge`` finds."""
        if self.keys is None:
            return None
        seconds = timing.INQUIRY_WAIT + self._roll_caller.answer_wait
        return self.inquire(judge, seconds, self.waker.wake)

    def end_job(self, verdict: Verdict) -> None:
        """End the job on all ranks through the log, or failing that on this rank alone."""
        with self.job.lock:
            self._machine.end_job(verdict)
        self.waker.wake()
        if not self.job.has_ended.wait(timing.ANNOUNCE_WAIT):
            self.job.end(verdict)

    @property
    def is_serving(self) -> bool:
        """Whether the team has formed, and this rank can still reach its log."""
        return self._stage is _Stage.SERVING

    @property
    def is_comparing(self) -> bool:
        """Under ``collsafe run``: whether some moves of the thread are still to be compared."""
        comparisons = self.program.comparisons
        if comparisons is None or comparisons.confirmed == self._team.thread.moves:
            return False
        return self._stage in (_Stage.JOINING, _Stage.SERVING)

    def note_failure(self) -> None:
        """Note that a block or the job has just failed, so that the process may be about to end."""
        self._last_failure_at = self._now()

    def stop(self, farewell: Answer | None, awaits_end_of_store: bool) -> None:
        """Ask the monitor to stop. With a farewell, it tells the peers that this rank has left."""
        self._stop_request = _StopRequest(self._now(), farewell, awaits_end_of_store)
        self.waker.wake()

    def leftover_keys(self) -> list[str]:
        """Return all that this rank may have left in the store, once the monitor is stopped."""
        keys = self._signed
        if keys is None:
            return []
        log_cursor = self._log.cursor if self.keys else 0
        team_keys = leftovers.of_this_rank(self._team, keys, log_cursor)
        return team_keys + self.take_spent_keys(everything=True)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
        self.relay.close()
        if self.box is not None:
            self.box.close()
        self.waker.close()

    # The loop

    def _step(self) -> None:
        try:
            if self._stage is _Stage.SERVING:
                self._serve()
            elif self._stage is _Stage.JOINING:
                self._join()
            elif self._stage is _Stage.OFFLINE:
                self._serve_offline()
            else:
                self._rest()
        except StoreLost as error:
            self._why_store_is_lost = str(error)
            self._stage = _Stage.OFFLINE
        except wire.MalformedRecord as error:
            self._give_up(
                f"the job's store holds a malformed record: {error}. "
                "Is another program writing to it?"
            )

    def _is_needed(self) -> bool:
        if self._stage is _Stage.JOINING or self._stop_request is not None:
            return True
        return not self._machine.is_quiet

    def _give_up(self, problem: str) -> None:
        self._stage = _Stage.GIVEN_UP
        if self._stop_request is not None:
            return
        verdict = Verdict(self._team.thread.causes, problem=Problem(problem))
        # The peers are told if that can be done. There may be no log yet, or the log itself may be
        # what fails.
        with contextlib.suppress(Exception):
            self._log.post_unread(Event(self._machine.exit.number, Fatal(verdict)))
        self.job.end(verdict)

    def _serve_offline(self) -> None:
        if self._stop_request is None:
            hosts_farewell = self.host_leaving.farewell if self.host_leaving else None
            self.lookout.judge_lost_store(self._why_store_is_lost, hosts_farewell)
        self._rest()

    def _rest(self) -> None:
        if self._stop_request is not None:
            raise Stopped
        self._operations.tidy()
        self.waker.wait(timing.TICK)

    def _patience(self) -> None:
        """While a reply is overdue: give up if the monitor was stopped, or else judge the wait."""
        request = self._stop_request
        if request is not None:
            limit = timing.FAREWELL_WAIT if request.farewell else timing.TICK
            if self._now() - request.made_at >= limit:
                raise Stopped
        self.lookout.judge_silent_store()

    # Forming the team

    def _join(self) -> None:
        """Wait until all ranks have joined, and get ready to serve."""
        team = self._team
        store = self._store = self._access.connect(self.waker, self._patience)
        first_answer = Answer(_BEFORE_ANY_CALL, team.rank, self.job.host, State.RUNNING)
        joining = Handshake(store, self._machine.name, team.ranks, first_answer)

        # ``find_agents_ranks`` is called twice: rank 0 publishes the count before it signs up, and
        # the other ranks can be sure to read it only once all have signed up.
        self._access.find_agents_ranks(store)
        keys = joining.run(
            self._replace_relay, self._hand_out_box, lambda: self._while_joining(store, joining)
        )
        self._signed = keys
        self._access.find_agents_ranks(store)

        if store.read(keys.opened) == _IN_BOX:
            self.box = self.box or self.relay.take_box(len(team.ranks))
            if self.box is None:
                self._give_up(_TOO_MANY_FILES)
                return
            self.relay.close()
        elif team.rank != team.ranks[0]:
            self.relay.open()
        self.lookout.neighbours = handshake.neighbours(store, keys)
        self._make_helpers(store, keys)
        self._stage = _Stage.SERVING
        _trace.emit(_trace.Joined(team.ranks, keys.prefix))
        self.keys = keys  # Set this last, since it tells the thread that it can vote.
        team.thread.waker.wake()
        wire.prepare(Event, *rounds.REPORT_TYPES.values())

    def _replace_relay(self, keys: Keys) -> None:
        """Meet this machine's other ranks under a prefix, before signing up under it."""
        self.relay.close()
        self.relay = self._access.make_relay(keys.prefix)

    def _hand_out_box(self) -> bytes:
        """As the team's leader, which is the relay of its machine: settle where the team votes."""
        self.relay.open()
        self.box = self.relay.hand_out_box(len(self._team.ranks))
        return _ON_STORE if self.box is None else _IN_BOX

    def _while_joining(self, store: Store, joining: Handshake) -> None:
        """At each turn of the handshake: give up if the monitor was stopped, or judge the wait."""
        keys = self._signed = joining.signed
        request = self._stop_request
        if request is not None:
            if request.farewell is None:
                raise Stopped
            if self._now() - request.made_at >= timing.LATE_JOIN:
                if keys is not None:
                    # Otherwise the ranks that join later would take this one for lost.
                    store.set(keys.answer(self._team.rank), wire.encode(request.farewell))
                    store.has(keys.opened)  # The reply confirms the write.
                raise Stopped
        self._operations.tidy()
        self.lookout.judge_missing_ranks(
            joining.missing_ranks, "it has not reached its first block on this group"
        )

    def _make_helpers(self, store: Store, keys: Keys) -> None:
        self._log = EventLog(store, keys)
        self._gatekeeper = Gatekeeper(self._team, self.tally, store, keys, self.box)
        self._filer = Filer(self._team, self._operations, self.lookout.clock, self._log)
        self._roll_caller = RollCaller(
            self._team,
            operations=self._operations,
            lookout=self.lookout,
            log=self._log,
            gatekeeper=self._gatekeeper,
            program=self.program,
            inquiries=Inquiries(lambda: not self._inquiries.empty(), self._answer_inquiries),
        )

    # Serving

    def _serve(self) -> None:
        """Do one thing, and then listen to the log unless there is more to do."""
        request = self._stop_request
        if request is not None:
            if request.farewell is not None:
                self._say_farewell(request.farewell, request.awaits_end_of_store)
            raise Stopped
        if self._trouble is not None:
            raise self._trouble
        if self._may_release_host():
            farewell.release_host(self._log)
            self._log.store.close()
            raise StoreLost("its host has left")

        seconds = self._act()
        if seconds:
            event = self._log.next(seconds)
            if event is not None:
                self._hear(event)

    def _may_release_host(self) -> bool:
        """Whether the host is leaving, and this rank is past every exit that the host passed."""
        notice = self.host_leaving
        if notice is None:
            return False
        return self.job.state.ended or self._machine.exit.number >= notice.exit_number

    def _hear(self, event: Event) -> None:
        """Pass the event that was just read to whoever it is for."""
        body = event.body
        index = self._log.cursor - 1
        now = self.lookout.clock.now()
        if isinstance(body, RollCall):
            self._roll_caller.hear_call(body, index, now)
        elif isinstance(body, Compared):
            self._roll_caller.hear_compared(body, event.exit_number)
        elif isinstance(body, Notice):
            self._roll_caller.hear_notice(body, now)
        elif isinstance(body, HostLeaving):
            self.host_leaving = _HostsNotice(event.exit_number, body.farewell)
        else:
            if isinstance(body, Audit | Draft):
                self._filer.round_opened_at = index
            with self.job.lock:
                self._machine.hear(event)
            self._team.thread.waker.wake()

    def _act(self) -> float:
        """Do the next duty, or else watch. Return for how many seconds to listen afterwards."""
        with self.job.lock:
            block_exit = self._machine.exit
            duty = self._machine.duty(self._now())
        if isinstance(duty, End):
            self._end(duty.verdict)
        elif isinstance(duty, Abort):
            self.job.abort()
        elif isinstance(duty, Post):
            self._hear(self._log.post(duty.event))
        elif isinstance(duty, Object):
            self._gatekeeper.shut(block_exit)
        elif isinstance(duty, File):
            return self._file(block_exit, duty)
        elif block_exit.is_frozen and self._has_just_watched():
            # Events follow each other closely now, and a look after each would hold the next up.
            return timing.POLL
        else:
            return self._watch()
        return 0

    def _has_just_watched(self) -> bool:
        if self._watched_at is None or self._roll_caller.is_collecting:
            return False
        return self._now() - self._watched_at < timing.POLL

    def _end(self, verdict: Verdict) -> None:
        """End the job on this rank."""

        # The abort that follows closes connections. A peer that had not heard why would blame its
        # own connection.
        def let_peers_hear() -> None:
            farewell.await_all(self._team, self._log.store, self._log.keys.heard, timing.HEARD_WAIT)

        self.note_failure()
        self._operations.poll()
        self.job.end(verdict, let_peers_hear)

    def _file(self, block_exit: BlockExit, duty: File) -> float:
        """Try to file a report. Return for how many seconds to listen afterwards."""
        if self._filer.file(block_exit, duty):
            return 0
        if duty.waited <= timing.TICK:
            return timing.SOON
        # Keep watching, because the report may be waiting for the device, and the device for a peer
        # that has since been lost.
        return min(timing.POLL, self._watch())

    def _watch(self) -> float:
        """Look at the thread, and make or continue a roll call. Return for how long to listen."""
        self._watched_at = self._now()
        exit_number = self._machine.exit.number
        self._keep_house()
        if self.job.state.ended:
            return timing.TICK
        look = self.lookout.look()
        if self._roll_caller.is_collecting:
            self._roll_caller.collect(look)
            return timing.POLL if self._roll_caller.is_collecting else timing.SOON
        body = self._roll_caller.due_post(look, exit_number)
        if body is None:
            return timing.TICK
        self._hear(self._log.post(Event(exit_number, body)))
        return 0

    def _keep_house(self) -> None:
        store = self._log.store
        self._operations.tidy()
        self._access.guests.renew_lease(store)
        spent_keys = self.take_spent_keys(everything=False)
        if spent_keys:
            store.delete(spent_keys)
        if self._last_failure_at is not None:
            ident = self._team.thread.ident
            ending.watch_teardown(ident, frames.of_thread(ident))

    def _say_farewell(self, last_answer: Answer, awaits_end_of_store: bool) -> None:
        """Tell the peers that this rank has left, and wait for them where that helps."""
        team = self._team
        log = self._log
        # If the job has ended here, that news must get into the log first.
        while self.job.state.ended and self._machine.fatal is None:
            if self._act():
                break  # ``_act`` has returned a time to listen, so no duty is left to do now.
        last_answer = farewell.publish(log, last_answer, self.lookout.answer())

        # A launcher ends the job at the first exit. So after a failure, each rank gives the others
        # time to report it.
        linger = timing.LINGER if self._has_failed_recently() else 0
        farewell.await_all(team, log.store, log.keys.left, linger)

        host = self._access.host
        if host == team.rank:
            farewell.leave_as_host(team, log, last_answer)
            return
        farewell.release_host(log)
        if host is not None and awaits_end_of_store:
            farewell.await_end_of_store(log)

    def _has_failed_recently(self) -> bool:
        failed_at = self._last_failure_at
        return failed_at is not None and self._now() - failed_at < timing.RECENT_FAILURE
