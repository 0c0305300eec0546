"""The monitor's part in roll calls: when to make one, how to answer, and what follows from it.

A rank that has waited for long posts a ``RollCall`` to the log. Every monitor that reads it writes
an answer, and the caller collects those. They may prove a deadlock or a lost rank, which the caller
tells its state machine. If they only show who is late, it posts a ``Notice``, so that one rank logs
the warning for all.

Under ``collsafe run`` there is no vote to compare the ledgers, so roll calls do that too. The
caller posts ``Compared`` if they match.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from collsafe import _settings
from collsafe._protocol.diagnosis.comparisons import Comparisons
from collsafe._protocol.diagnosis.looks import Look
from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.diagnosis.timeouts import RollCalls
from collsafe._protocol.messages import Answer, Body, Compared, Notice, RollCall, State
from collsafe._runtime.lookout import warn
from collsafe._runtime.team import Agreement
from collsafe._store import rollcall
from collsafe._store.event_log import EventLog
from collsafe._store.gatekeeper import Gatekeeper
from collsafe._store.lookout import MAX_PROBED_RANKS, TeamLookout
from collsafe._store.operations import Operations
from collsafe._store.tree import Tree

__protected__ = True


@dataclass
class ProgramWatch:
    """What the thread of the blocks tells the monitor under ``collsafe run``."""

    comparisons: Comparisons | None = None
    """Set only for the team that watches the whole program."""
    is_leaving: bool = False
    """Whether the program is about to leave, and waits for a last comparison.

    The thread sets this flag, and then counts a move. So read ``thread.moves`` before the flag: a
    reader that sees the move then also sees that it was for leaving.
    """


class Inquiries(NamedTuple):
    """The requests for a roll call that other threads, such as a watchdog's, have made."""

    are_waiting: Callable[[], bool]
    answer: Callable[[Roll], None]


class RollCaller:
    """Makes and answers a team's roll calls, in the monitor's thread."""

    def __init__(
        self,
        team: Agreement,
        *,
        operations: Operations,
        lookout: TeamLookout,
        log: EventLog,
        gatekeeper: Gatekeeper,
        program: ProgramWatch,
        inquiries: Inquiries,
    ) -> None:
        self._team = team
        self._operations = operations
        self._lookout = lookout
        self._log = log
        self._gatekeeper = gatekeeper
        self._program = program
        self._inquiries = inquiries
        self._policy = RollCalls(team.machine)
        """Decides when a call is due, and what the answers prove."""
        self._call: rollcall.Call | None = None
        """This rank's own call, while its answers come in."""
        self._late_hosts: dict[int, str] = {}
        """The hosts of the ranks that this rank's last call found late, by rank."""

    @property
    def answer_wait(self) -> float:
        """For how many seconds a caller waits for the answers."""
        return self._policy.answer_wait

    # Events from the log

    def hear_call(self, call: RollCall, index: int, now: float) -> None:
        """Answer the call at ``index`` of the log. If it is this rank's, start to collect."""
        team = self._team
        store = self._log.store
        keys = self._log.keys
        is_own = call.caller == team.rank
        self._policy.heard_call(now, is_own)
        if is_own:
            self._call = rollcall.Call(store, Tree(keys.answers, team.ranks), index, now)
        comparisons = self._program.comparisons
        if comparisons is not None:
            # Read the moves before making the answer, so that the answer covers all of them.
            comparisons.heard_call(call, index, team.thread.moves, self._program.is_leaving)
        self._operations.poll()
        rollcall.give_answer(store, keys, team.ranks, self._make_answer(index, call.is_deep))

    def _make_answer(self, call_index: int, is_deep: bool) -> Answer:
        block_exit = self._team.machine.exit
        answer = self._lookout.answer(call_index, is_deep)
        if self._gatekeeper.open_if_passed(block_exit):
            # Opening the gate has just ended the thread's wait, which must not be taken for a
            # stall.
            return dataclasses.replace(answer, state=State.RUNNING, idle=0, still=0)
        return answer

    def hear_compared(self, compared: Compared, exit_number: int) -> None:
        """Note that a call found the ledgers matched, as they were at this exit."""
        team = self._team
        with team.job.lock:
            # A ledger's counts start again at each exit, so those of another exit mean nothing.
            if exit_number == team.machine.exit.number:
                self._operations.ledger.note_reached(dict(compared.reached))
        if self._program.comparisons is not None:
            self._program.comparisons.heard(compared)
        team.thread.waker.wake()  # The thread may be waiting for this before it leaves.

    def hear_notice(self, notice: Notice, now: float) -> None:
        """Log the warning about a long wait, if the notice that got into the log is this rank's."""
        warn(self._policy.heard_notice(now, notice), self._late_hosts, notice.idle)

    # Making a call

    def due_post(self, look: Look, exit_number: int) -> Body | None:
        """Return what to post now, if anything: the result of the last call, or a new call."""
        team = self._team
        comparisons = self._program.comparisons
        # No error tells of a peer's death during a wait on a device, so that has to be looked for.
        gone = self._lookout.gone() if look.wait.on_device else ()

        if self._policy.notice is not None:
            return self._policy.notice.event
        if self._policy.needs_deep_call:
            return RollCall(team.rank, is_deep=True)
        if comparisons is not None:
            is_time = self._policy.has_interval_passed(look.now)
            compared = comparisons.to_post(exit_number)
            if compared is not None:
                return compared
            call = comparisons.due(team.thread.moves, is_time, self._program.is_leaving)
            if call is not None:
                return call
        if self._inquiries.are_waiting() or self._policy.is_due(look, gone):
            return RollCall(team.rank)
        return None

    @property
    def is_collecting(self) -> bool:
        """Whether this rank has made a call that still awaits answers."""
        return self._call is not None

    def collect(self, look: Look) -> None:
        """Read the answers to this rank's call, and act on them once no more are to be expected."""
        call = self._call
        assert call is not None
        settings = _settings.latest
        # A process closes its connections a moment before it is gone, so the answers may not name
        # it yet. Its launcher may end this process soon after, so there is no time to lose.
        gone = self._lookout.gone() if look.broken else ()
        is_overdue = look.now - call.began_at >= self.answer_wait
        silent = call.collect(is_overdue, gone)
        if silent is None:
            return

        seconds_taken = self._lookout.clock.now() - call.began_at
        self._call = None
        if call.was_read_by_all:
            self._log.sweep(call.index)
        roll = self._make_roll(call, look, silent, seconds_taken)
        self._inquiries.answer(roll)
        with self._team.job.lock:
            warning = self._policy.conclude(roll, look, settings.warn_after, settings.grace)
            if self._program.comparisons is not None:
                self._program.comparisons.conclude(roll, call.index)
        self._late_hosts = roll.late_hosts
        warn(warning, self._late_hosts, roll.idle)

    def _make_roll(
        self, call: rollcall.Call, look: Look, silent: list[int], seconds_taken: float
    ) -> Roll:
        """Return a finished call's answers, with what can be learned of the silent ranks."""
        team = self._team
        needs_nobody = look.wait.state is State.RUNNING and not self._inquiries.are_waiting()
        probed = [] if needs_nobody else silent[:MAX_PROBED_RANKS]
        disconnected = self._operations.closed_by(probed)
        # A neighbour may have died since this rank gave its own answer.
        answers = call.answers | {team.rank: self._lookout.with_losses(call.answers[team.rank])}
        hosts = {rank: answer.host for rank, answer in call.last_read.items()}
        return Roll(
            team.ranks, team.rank, answers, hosts, seconds_taken, disconnected, call.last_read
        )
