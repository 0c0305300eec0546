"""The ranks of a communicator as a team: the vote at a block's end, and recovery after a failure.

A healthy block costs one vote, at its exit. When a rank fails:

1. It casts a refusal on every control communicator within the block. Whichever vote a peer is in
   or comes to next does not pass, and the peer unwinds to the block's exit. Peers that wait in a
   send or a receive are reached by a ``Stop`` letter instead.
2. Each rank that gets to the exit refuses in the same way, on the communicators where it has not
   yet seen a vote fail. In the end each communicator has had exactly one failed vote on all its
   ranks, so the ranks' sequences of votes are in step again.
3. The ranks take back the block's sends and receives, and hold the rounds that give the verdict.

This folder's ``__init__.py`` defines the terms.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from mpi4py import MPI

from collsafe._backends.mpi import p2p_log, process, tallies
from collsafe._backends.mpi.control_comm import ControlComm
from collsafe._backends.mpi.job import MpiJob, MpiWait, OpenBlock
from collsafe._backends.mpi.monitor import MpiMonitor
from collsafe._backends.mpi.p2p_log import P2PLog
from collsafe._backends.single import SingleTeam
from collsafe._protocol import ballots, rounds, sums, wire
from collsafe._protocol.causes import causes_of
from collsafe._protocol.machine import Round
from collsafe._protocol.messages import Event, FailureReport, RecoveryAck, Verdict
from collsafe._protocol.messages.letters import Awaits, Stop
from collsafe._protocol.sums import Sums
from collsafe._protocol.text import name_block
from collsafe._runtime.block import Block
from collsafe._runtime.team import Agreement, JobEnded, Team

__protected__ = True


def team_for(comm: Any) -> Team:
    """Return the team of a communicator's ranks. The first call makes it, without waiting.

    The team is kept as an MPI attribute of the communicator, so every Python object on the same
    handle finds it. Every block comes through here, so for speed the checks are inline.
    """
    # A communicator is false if it is COMM_NULL.
    if not isinstance(comm, MPI.Intracomm) and comm:
        if comm.Is_inter():
            raise TypeError(
                "The target is an intercommunicator. "
                "Pass the intracommunicator that its Merge() returns."
            )
        comm = MPI.Intracomm(comm)
    if not comm:
        raise ValueError(
            "The target is COMM_NULL: it has been freed, or this rank is not in it. "
            "Enter the block only on the communicator's ranks."
        )

    monitor = process.current_monitor()
    if process.is_forked():
        return SingleTeam(monitor.job.rank)

    team: Team | None = comm.Get_attr(_team_keyval())
    if team is None:
        if comm.size > 1:
            team = MpiTeam(monitor, ControlComm(comm))
        else:
            team = SingleTeam(monitor.job.rank)
        comm.Set_attr(_team_keyval(), team)
    return team


def watch(timeout: float) -> bool:
    """For ``collsafe run``: bound the waits of the whole program, and not only of its blocks.

    Returns False, and does nothing, unless MPI is running on several ranks and lets a monitor run.
    """
    if not MPI.Is_initialized() or MPI.COMM_WORLD.size == 1:
        return False
    if not process.can_all_ranks_be_watched(timeout):
        return False
    tallies.install()
    team_for(MPI.COMM_WORLD).connect(timeout)
    process.current_monitor().job.ambient_timeout = timeout
    return True


@functools.cache
def _team_keyval() -> int:
    """The key of the attribute that holds a team. MPI tells of a freed communicator through it."""

    def on_free(comm: object, keyval: int, team: Team) -> None:
        if isinstance(team, MpiTeam):
            team.control.is_leaving = True

    return MPI.Comm.Create_keyval(delete_fn=on_free)


@functools.lru_cache(maxsize=1024)
def _exit_subject(block_name: str, height: int) -> int:
    """The subject of the vote at a block's end."""
    return ballots.subject(f"exit {height} {block_name}")


class MpiTeam(Agreement):
    """One rank's side of the team of a communicator with several ranks."""

    job: MpiJob

    def __init__(self, monitor: MpiMonitor, control: ControlComm) -> None:
        super().__init__(monitor.job, "", control.rank, control.ranks)
        self.monitor = monitor
        self.control = control
        self._exit_wait = MpiWait(Awaits.VOTE, control)
        self._recovery_wait = MpiWait(Awaits.TRANSFER, control, "recovery from the failure")

    def connect(self, timeout: float) -> None:
        """Set up the control communicator. The first call waits for all ranks."""
        if not self.control.is_joined:
            self.job.join(self.control, timeout)

    # The healthy path. For speed it stays in few functions.

    def enter(self, block: Block) -> None:
        """Open a block, or raise ``Unwind`` if a block around it is known to have failed."""
        job = self.job
        control = self.control
        self.thread = job.claim_for_this_thread()
        if job.failed_height and job.open_blocks:
            self.unwind("entering a block")
        if not control.is_joined and job.state.verdict is None:
            job.join(control, block.timeout)

        depth = 0
        for outer in job.open_blocks:
            if outer.control.span == control.span:
                depth += 1
        super().enter(block)
        job.open_blocks.append(OpenBlock(control, block, ballots.height(len(control.ranks), depth)))

    def vote(self, subject: int, height: int, wait: MpiWait, has_sums: bool = False) -> bool:
        """Cast a vote and wait for its result. Returns whether it passed.

        ``height`` is the height of the block that fails if the vote does not pass.
        """
        request = self.control.cast(subject, height, needed=1, extra=has_sums)
        if not request.Test():
            self.job.wait(request.Test, wait)
        if self.control.settle_vote():
            return True
        self._note_refusal()
        return False

    def _passes(self, block: Block) -> bool:
        job = self.job
        thread = self.thread
        open_block = job.open_blocks[-1]
        has_failed = thread.causes or thread.unwound or job.failed_height or job.state.ended
        if not has_failed:
            # The vote also tells whether any rank has metrics to add up, which takes a round.
            has_sums = bool(block.sums and block.sums.entries)
            subject = _exit_subject(block.name, open_block.height)
            if self.vote(subject, open_block.height, self._exit_wait, has_sums):
                if block.sums is not None and self.control.result.extra:
                    block.sums = self._gather_and_conclude(block.sums, Sums, sums.merge, Sums)
                return True
            thread.place = f"at the end of {name_block(block.name)} at {block.site}"
        self._agree_that_it_failed(open_block)
        return False

    def _leaving(self, is_decided: bool) -> None:
        open_blocks = self.job.open_blocks
        inner = open_blocks.pop()
        if inner.p2p is not None and open_blocks:
            outer = open_blocks[-1]
            if outer.p2p is None:
                outer.p2p = P2PLog()
            outer.p2p.absorb(inner.p2p)

    def _left(self, verdict: Verdict | None) -> None:
        if verdict is not None:
            self.job.failed_height = 0
            self.job.broke_off = False

    # Getting all ranks to the exit of the block that has failed

    def unwind(self, place: str) -> NoReturn:
        """Raise the exception that takes the thread to the failed block's exit.

        ``place`` tells the peers where the thread was stopped.
        """
        raise self.job.stop(self.job.owner, place)

    def _note_refusal(self) -> None:
        """Note which block has failed, from the result of a vote that did not pass."""
        job = self.job
        refusal = self.control.refusal
        assert refusal is not None
        if refusal.deserted:
            # A peer has left for good, so there is no recovery. Wait for a roll call to find out
            # why, and to end the job. That makes this call raise.
            wait = MpiWait(Awaits.DESERTERS, self.control, "a call on a guarded communicator")
            job.wait(lambda: False, wait)
        job.failed_height = max(job.failed_height, refusal.height)

    def _agree_that_it_failed(self, open_block: OpenBlock) -> None:
        """At the exit of a block that has not passed, wait until all its ranks know that.

        Raises ``Unwind`` if it is a block further out that has failed.
        """
        job = self.job
        control = self.control
        self._fail_on_late_interrupt(open_block.block)
        if job.state.ended:
            raise JobEnded

        job.failed_height = max(job.failed_height, open_block.height)
        if control.refusal is None and job.failed_height == open_block.height:
            self._refuse(open_block)
            self._await_refusal(control)
            self._note_refusal()

        # The vote on the block's own communicator decides, since that is the one thing that all
        # its ranks have seen.
        if control.refusal is None or control.refusal.height > open_block.height:
            self._unwind_to_outer_block()
        with job.lock:
            self.machine.vote_refused()

    def _fail_on_late_interrupt(self, block: Block) -> None:
        """If an exception was held back during a vote that failed anyway, report it as a cause."""
        thread = self.thread
        interruption = thread.late_interrupt
        if interruption is not None:
            thread.late_interrupt = None
            thread.unwound = False  # Or the exception would be taken for a knock-on error.
            self.note(block, interruption)

    def _unwind_to_outer_block(self) -> NoReturn:
        job = self.job
        outer_blocks = job.open_blocks[:-1]
        if not any(outer.height >= job.failed_height for outer in outer_blocks):
            problem = "the failure is in a wider block, which this rank has not entered"
            job.give_up(self.thread, None, problem)
        raise self.thread.unwind()

    def _refuse(self, open_block: OpenBlock) -> list[ControlComm]:
        """Release every rank of the block that waits for this one, or is going to.

        Returns the communicators within the block. Each now has a vote that has failed or will.
        """
        controls = [
            control
            for control in self.job.controls
            if control.span <= self.control.span and not control.is_leaving
        ]
        for control in controls:
            if control.refusal is None and control.pending_vote is None:
                # A peer may have freed any communicator but the block's own. The peer is not
                # ``needed`` there, so that its farewell does not count as desertion.
                control.cast(ballots.REFUSAL, open_block.height, needed=control is self.control)
        self.control.spread_stop(Stop(number=self.control.votes_cast, height=open_block.height))
        return controls

    def _await_refusal(self, control: ControlComm) -> None:
        """Wait for the result of the pending vote, if there is one. Raises if the vote passes."""
        if control.pending_vote is None:
            return
        self.job.wait(control.pending_vote.Test, MpiWait(Awaits.VOTE, control))
        if control.settle_vote():
            # The pending vote was no refusal, but an ordinary vote whose wait was interrupted.
            raise RuntimeError("an exception came just as the other ranks went on")

    # Recovery, with all ranks at the exit

    def _catch_up(self, block: Block) -> FailureReport:
        open_block = self.job.open_blocks[-1]
        controls = self._refuse(open_block)
        for control in controls:
            self._await_refusal(control)
        self.thread.free_frames()

        log = open_block.p2p or P2PLog()
        open_block.p2p = None
        p2p_log.cancel_receives(log, self.control, self._wait_until)
        p2p_log.finish_matched_messages(log, self.control, self._wait_until)
        # This waits for all ranks. So all have cancelled their receives before any sends the
        # markers of ``discard_messages``, which an open receive could match.
        collective_problem = self._clear_refusals(controls)
        if collective_problem is None:
            p2p_log.finish_collectives(log, self.control, self._wait_until)
        message_problem = p2p_log.discard_messages(
            log, self.control, self.job.controls, self._wait_until
        )
        self._blame_suspect_if_no_rank_raised()
        return self._report(block, message_problem or collective_problem or "")

    def _clear_refusals(self, controls: list[ControlComm]) -> str | None:
        """Let the communicators vote again. Returns why one of them is out of step, if one is."""
        problem = None
        # Use the same order on every rank, since each iteration waits for a communicator's ranks.
        for control in sorted(controls, key=lambda control: control.id):
            refusal = control.refusal
            control.refusal = None
            if refusal is None or refusal.subject == ballots.FAREWELL:
                continue
            count = control.unvoted_collectives
            highest, negated_lowest = control.reduce([count, -count], MPI.MAX, self._finish)
            if highest != -negated_lowest:
                problem = (
                    "a collective was begun, or broke off, on some ranks of a communicator "
                    "and not on others"
                )
        return problem

    def _blame_suspect_if_no_rank_raised(self) -> None:
        """If no rank has a cause, blame the exception that this rank was handling when it stopped.

        An exception may be on its way through a ``finally`` clause that calls a collective. It then
        shows only as a vote that did not pass.
        """
        thread = self.thread
        has_any_rank_a_cause = self.control.maximum(bool(thread.causes), self._finish)
        if not has_any_rank_a_cause and thread.suspect is not None:
            thread.causes = causes_of(thread.suspect, self.rank, self.job.host)
            thread.original = thread.suspect

    def _hold_round(self, block: Block, round_: Round, report: FailureReport | RecoveryAck) -> None:
        block_exit = self.machine.exit

        def conclude(reports: list[Any]) -> Event:
            # An event is only the envelope here. Each rank fills in its own number for the exit.
            return Event(0, rounds.conclude(round_, block_exit, self.ranks, block.name, reports))

        event = self._gather_and_conclude(report, type(report), conclude, Event)
        with self.job.lock:
            self.machine.hear(Event(block_exit.number, event.body))

        draft = block_exit.verdict
        if round_ is Round.REPORT and draft is not None and draft.problem:
            self.job.is_out_of_step = True

    def _gather_and_conclude(
        self,
        report: object,
        report_type: Any,
        conclude: Callable[[list[Any]], object],
        conclusion_type: Any,
    ) -> Any:
        """Gather every rank's report, and return the result of ``conclude`` on all ranks."""

        def conclude_encoded(encoded_reports: list[bytes]) -> bytes:
            reports = [wire.decode(encoded, report_type) for encoded in encoded_reports]
            return wire.encode(conclude(reports))

        conclusion = self.control.hold_round(wire.encode(report), conclude_encoded, self._finish)
        return wire.decode(conclusion, conclusion_type)

    def _wait_until(self, is_done: Callable[[], object]) -> None:
        self.job.wait(is_done, self._recovery_wait)

    def _finish(self, request: MPI.Request) -> None:
        self._wait_until(request.Test)

    # For a watchdog

    def explain_stall(self, reason: str) -> Verdict | None:
        """Ask the peers who is late. If the job has ended already, return the reason for that."""
        if self.job.state.ended:
            return self.job.state.verdict
        return self.monitor.explain_stall(self.control, reason)

    def end(self, verdict: Verdict, ident: int) -> bool:
        """End the job on all ranks. Returns whether that makes thread ``ident`` raise."""
        self.job.end(verdict)
        return self.job.owner.ident == ident
