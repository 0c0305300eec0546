"""The ranks that a block spans, as the thread that runs it sees them.

Entering a block waits for nobody. At its exit the ranks vote, and if none has failed, that is all.
Otherwise each rank takes these steps, to the same verdict:

1. *Catch up*: release the peers that are in a collective, and leave no operation unmatched.
2. The round ``REPORT``: report what this rank has raised. All reports together give the *draft*
   verdict.
3. *Discard* the failed step.
4. The round ``ACK``: report whether the discard has worked. All answers together give the final
   verdict.

``Agreement`` has that sequence. A back end subclasses it, and says how a vote is cast, how to catch
up, and how a round is held.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Protocol

from collsafe import _trace
from collsafe._protocol import exceptions, report
from collsafe._protocol.causes import asks_to_exit, causes_of, verdict_of
from collsafe._protocol.machine import Health, Round, StateMachine
from collsafe._protocol.messages import (
    Broken,
    Fact,
    FailureReport,
    Print,
    Problem,
    RecoveryAck,
    Verdict,
)
from collsafe._runtime import journal
from collsafe._runtime.block import Block, Failed, is_about_memory
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.job import Job
from collsafe._settings import log
from collsafe.errors import DivergenceError

__protected__ = True


class Team(Protocol):
    """What the code above the back ends needs of a team."""

    rank: int
    ranks: tuple[int, ...]

    def connect(self, timeout: float) -> None:
        """Make it possible to ask the peers. It waits for them only on MPI, the first time."""

    def enter(self, block: Block) -> None:
        """Open a block. It connects, and otherwise waits for nobody.

        It raises only if the job cannot go on.
        """

    def leave(self, block: Block, error: BaseException | None) -> Failed | None:
        """Close a block, in which this rank has raised ``error``, if anything.

        Returns None on every rank, or the same verdict on every rank. Raises ``Unwind`` if an outer
        block has failed.
        """

    def is_spoiled(self) -> bool:
        """Whether an unrecoverable error has put an end to blocks."""

    def explain_stall(self, reason: str) -> Verdict | None:
        """From a watchdog's thread: ask the peers who is late. None if there is nobody to ask."""

    def end(self, verdict: Verdict, ident: int) -> bool:
        """End the job on every rank. Returns whether that makes thread ``ident`` raise, too."""


class Relayed:
    """A team that outlasts a job, and passes its calls on to a team of the present one."""

    def present(self) -> Team | None:
        """That team. None while this process is in no job."""
        raise NotImplementedError


def present(team: Team) -> Team:
    """The team that does the work just now, for code that needs more of it than ``Team`` has."""
    return (team.present() if isinstance(team, Relayed) else None) or team


class JobEnded(Exception):
    """Ends a wait at a block's exit, since no outcome is going to come."""


class Agreement:
    """One rank's side of a team. It is made in the thread that runs the team's blocks."""

    def __init__(self, job: Job, name: str, rank: int, ranks: tuple[int, ...]) -> None:
        self.job = job
        self.rank = rank
        self.ranks = ranks
        self.machine = StateMachine(job.state, name, rank, ranks, _trace.listeners)
        self.thread = job.thread()

    def is_spoiled(self) -> bool:
        return self.job.state.verdict is not None

    # ``enter`` and ``leave`` run in every block. For speed, their path for a healthy block is not
    # split into further functions.

    def enter(self, block: Block) -> None:
        """Open a block, as ``Team.enter`` describes."""
        job = self.job
        block.machine = self.machine
        block.handled = sys.exc_info()[1]
        with job.lock:
            if job.state.verdict is not None:
                job.thread().told.set()
                raise exceptions.build(job.state.verdict, exits=False)
            self._entering(block)
            self.thread.blocks.append(block)
            self.thread.moves += 1
            self.machine.enter()

    def leave(self, block: Block, error: BaseException | None) -> Failed | None:
        """Close a block, as ``Team.leave`` describes."""
        job = self.job
        thread = self.thread
        machine = self.machine
        with job.lock:
            machine.arrive()
            thread.moves += 1
            if thread.interrupted:
                thread.withdraw_interrupts()  # From here on the thread checks for alarms itself.

        verdict = None
        is_decided = False
        try:
            if error is not None:
                self.note(block, error)
            if not self._passes(block):
                verdict = self._recover(block)
            is_decided = True
        except BaseException as trouble:
            if isinstance(trouble, Unwind) and not job.state.ended:
                raise  # An outer block has failed, and the ranks meet at the exit of that one.
            if not isinstance(trouble, JobEnded | Unwind):
                self._give_up(trouble)
            # The verdict that has ended the job becomes the block's, but it never hides a Ctrl-C or
            # a ``sys.exit``.
            verdict = job.state.verdict
            if verdict is None or asks_to_exit(trouble):
                raise
            thread.told.set()
        finally:
            with job.lock:
                self._leaving(is_decided)
                thread.blocks.remove(block)
                thread.moves += 1
                machine.leave(is_decided)
            if thread.unfreed:
                thread.free_frames()
        self._left(verdict)

        failed = None
        if verdict is not None:
            failed = Failed(verdict, thread.original)
            thread.forget_failure()

        late_interrupt = thread.late_interrupt
        if late_interrupt is not None:
            thread.late_interrupt = None
            # The late interrupt is dropped if the block's own error is a Ctrl-C or a ``sys.exit``,
            # as when all ranks had that Ctrl-C.
            if verdict is None or isinstance(exceptions.build(verdict), Exception):
                raise late_interrupt
        return failed

    def note(self, block: Block, error: BaseException) -> None:
        """Take note of an exception in the block. If it is a cause, this rank has failed."""
        cause = self.thread.note(block, error, self._link_error(error))
        if cause is None:
            return
        causes = causes_of(cause, self.rank, self.job.host)
        self.thread.causes += causes
        self.thread.original = cause

        if verdict_of(cause) is not None:
            return  # collsafe raised this error, as from an inner block, so it is not logged again.
        will_be_skipped = block.is_expected(causes[0].lineage + causes[0].wrapped)
        if not will_be_skipped and len(self.ranks) > 1:
            # Log the failure at once, so that it is on record even if the ranks never manage to
            # meet.
            log.warning("collsafe: %s", report.headline(Verdict(causes, block.name)))

    # After a failure

    def _recover(self, block: Block) -> Verdict:
        """Take the steps from a failed vote to the final verdict, and return that."""
        failure_report = self._catch_up(block)
        draft = self._round(block, Round.REPORT, failure_report)
        problem, prints = self._discard(block, draft)
        ack = RecoveryAck(exceptions.raisable_kinds(draft), problem, prints)
        verdict = self._round(block, Round.ACK, ack)
        if verdict.problem:
            self._spoil(block, verdict)
        return verdict

    def _report(self, block: Block, obstacle: str | None = None) -> FailureReport:
        """What this rank says in the round ``REPORT``.

        ``obstacle`` is a clause that says why the job cannot go on, if the back end knows a reason.
        """
        problem = Problem(obstacle) if obstacle else None
        # The facts are gathered before the causes are read, since a Ctrl-C that comes meanwhile
        # must not lose the causes.
        facts = tuple(block.state.facts())
        original = self.thread.original
        if original is not None and journal.is_on() and is_about_memory(original):
            figures = json.dumps([block.state.memory(), journal.run().shapes])
            facts += (Fact(journal.MEMORY, figures, str(self.rank)),)

        # ``check_replicas`` raises a DivergenceError without ending the job itself. So the problem
        # in that error's verdict is passed on in this report.
        if problem is None and isinstance(original, DivergenceError):
            divergence = verdict_of(original)
            if divergence is not None:
                problem = divergence.problem
        return FailureReport(self.rank, self.thread.causes, self.thread.whereabouts, problem, facts)

    def _round(self, block: Block, round_: Round, own: FailureReport | RecoveryAck) -> Verdict:
        """Take part in a round with this rank's ``own`` report. Returns the round's conclusion."""
        with self.job.lock:
            self.machine.offer(round_, own)
        self._hold_round(block, round_, own)
        assert self.machine.exit.verdict is not None
        return self.machine.exit.verdict

    def _discard(
        self,
        block: Block,
        draft: Verdict,
        check: Callable[[tuple[Fact, ...]], str | None] = lambda facts: None,
    ) -> tuple[Problem | None, tuple[Print, ...]]:
        """Undo the failed step, unless the job cannot go on anyway.

        ``check`` runs afterwards, and returns a clause if it finds damage. The result is why this
        rank cannot go on, or else the fingerprints of its replicas.
        """
        if draft.problem:
            return None, ()
        problem = block.state.discard(draft.facts)
        if problem is not None:
            return problem, ()
        damage = check(draft.facts)
        if damage:
            return Problem(damage), ()
        if len(self.ranks) == 1:
            return None, ()  # There is nobody to compare fingerprints with.
        return None, tuple(block.state.prints(draft.facts))

    def _spoil(self, block: Block, verdict: Verdict) -> None:
        """The ranks have agreed that the job cannot go on, so refuse all later blocks."""
        self.thread.told.set()
        with self.job.lock:
            self.job.state.worsen(Health.UNRECOVERABLE, verdict)

    def _give_up(self, trouble: BaseException) -> None:
        """End the job, since an exception such as a second Ctrl-C has broken off the protocol."""
        self.job.give_up(self.thread, trouble, "the agreement with the other ranks was interrupted")

    # What a back end must give

    def _passes(self, block: Block) -> bool:
        """Vote, unless the block has failed on this rank, and wait for the outcome.

        Returns False if the block has failed on all ranks, and no outer block has.
        """
        raise NotImplementedError

    def _catch_up(self, block: Block) -> FailureReport:
        """Release the peers, and leave no operation of the block unmatched. Returns ``_report``."""
        raise NotImplementedError

    def _hold_round(self, block: Block, round_: Round, own: FailureReport | RecoveryAck) -> None:
        """Get this rank's ``own`` report out, and wait until the machine hears the conclusion."""
        raise NotImplementedError

    # What a back end may add

    def _link_error(self, error: BaseException) -> Broken | None:
        """Recognise an error that says only that a peer could not be reached."""
        return None

    def _entering(self, block: Block) -> None:
        """Called with the lock, before the block counts as open. It may refuse, by raising."""

    def _leaving(self, is_decided: bool) -> None:
        """Called with the lock, while the machine is still at this exit."""

    def _left(self, verdict: Verdict | None) -> None:
        """Called once the block is closed. It may raise ``Unwind``."""
