"""A team of ranks that meet on the store, as the thread of the blocks sees it.

``Agreement`` lays down the way from a block's exit to its verdict, and ``StoreTeam`` supplies the
steps. It also owns the team's other parts: the monitor, the voter, the waits and strict mode.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence

from collsafe._protocol import timing
from collsafe._protocol.diagnosis import lost_ranks, roll_calls
from collsafe._protocol.machine import Round
from collsafe._protocol.messages import (
    Alarm,
    Answer,
    Fact,
    FailureReport,
    Print,
    Problem,
    RecoveryAck,
    Verdict,
)
from collsafe._protocol.ops import Channel
from collsafe._protocol.sums import Sums
from collsafe._runtime.block import Block
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.job import Job
from collsafe._runtime.team import Agreement, JobEnded, Team
from collsafe._store import leftovers
from collsafe._store.access import StoreAccess
from collsafe._store.box_vote import BoxVoter
from collsafe._store.client import StoreLost
from collsafe._store.monitor import StoreMonitor
from collsafe._store.operations import Operations
from collsafe._store.recovery import Recovery
from collsafe._store.strict import Strictness
from collsafe._store.vote import Voter
from collsafe._store.waiter import Waiter

__protected__ = True


class StoreTeam(Agreement):
    """One rank's side of a team on the store. Its owner must start ``monitor``."""

    def __init__(
        self,
        job: Job,
        name: str,
        ranks: tuple[int, ...],
        access: StoreAccess,
        operations_of: Callable[[Agreement], Operations],
    ) -> None:
        """``name`` must be the same on all of the ranks, and differ from that of any other team."""
        super().__init__(job, name, job.rank, ranks)
        self.access = access
        self.operations = operations_of(self)
        self.monitor = StoreMonitor(self, self.operations, access)
        self.waiter = Waiter(self, self.monitor)
        self.voter = Voter(self, self.monitor, access, self.waiter)
        self._caster: Voter | BoxVoter | None = None
        """What casts this rank's ballots. That is known only once the team has formed."""
        self._ledger = self.operations.ledger
        self.strictness = Strictness(self, self._ledger, self.monitor, access)
        self._recovery = Recovery(self, self.operations, self.waiter, self.wake, self._link_error)
        self._counts_at_vote: dict[Channel, int] = {}
        """How many operations of each channel the latest ballot stood for."""
        self._retired_inner_teams: list[StoreTeam] = []
        """The teams that the current recovery has stopped, and whose keys are yet to be deleted."""
        self.is_retired = False

    def connect(self, timeout: float) -> None:
        """Do nothing: the monitor forms the team in the background."""

    def wake(self) -> None:
        """Wake the monitor, so that it asks the machine for its duty at once."""
        self.monitor.waker.wake()

    # Entering a block

    def enter(self, block: Block) -> None:
        if self.is_retired and (successor := self._successor()):
            successor.enter(block)
            return
        self.operations.prepare(block)
        super().enter(block)
        if block.strict and self.monitor.keys is None:
            self._await_keys_for_strict_mode(block)

    def _successor(self) -> Team | None:
        """Once this team is retired: the one that has taken its place, if the back end has one."""
        return None

    def _await_keys_for_strict_mode(self, block: Block) -> None:
        """Wait until the team has formed, since strict mode checks nothing before that."""
        try:
            # These two exceptions can be dropped, since the block's exit finds the same reason
            # again and acts on it.
            with contextlib.suppress(JobEnded, Unwind):
                self.voter.await_keys()
        except BaseException:
            # An entry that raises is followed by no exit, so it is undone here.
            with self.job.lock:
                self.thread.blocks.remove(block)
                self.machine.leave(is_decided=False)
            raise

    def _entering(self, block: Block) -> None:
        if self.thread.ident != threading.get_ident():
            self._move_to_calling_thread()
        self.operations.begin(block)
        if self.machine.exit.level:
            self.wake()  # A peer has failed already, and the freeze has been waiting for this.

    def _move_to_calling_thread(self) -> None:
        """With the lock: let another thread run the team's blocks, unless a block is open."""
        if self.machine.depth:
            raise RuntimeError(
                "Another thread is inside a block on this process group, and ranks could not tell "
                "the two apart. Give each thread a group of its own: "
                "collsafe.agree_raise(torch.distributed.new_group())"
            )
        self.thread = self.job.thread()
        self.voter.close()  # Its connection has the other thread's waker.

    # Leaving a block

    def _passes(self, block: Block) -> bool:
        # Every block runs this, so its healthy path is kept in one function.
        thread = self.thread
        machine = self.machine
        block_exit = machine.exit
        with self.job.lock:
            if self.job.state.verdict is not None:
                raise JobEnded
            if self.waiter.has_outer_failed():
                raise self.waiter.abandon()
            self.operations.prune()
            has_failed = thread.causes or thread.unwound
            if has_failed:
                machine.raise_alarm(Alarm(machine.depth))
            # A rank with a broken connection neither votes nor raises an alarm. It only waits, and
            # a roll call finds out which rank is the cause.
            may_vote = not (has_failed or thread.broken or block_exit.level)
            self._counts_at_vote = self._ledger.counts()
            block_names = [open_block.name for open_block in thread.blocks_of(machine)]
            share = self._ledger.share(block_names)
        if block.is_rare and block.sums and block.sums.entries:
            # A block that seldom has numbers does not send them with its vote. Adding 1 keeps the
            # shares from cancelling, so an audit follows and collects the numbers.
            share += 1

        interruption = None
        try:
            gate_opened = may_vote and (self._caster or self._await_caster()).cast(share, block)
            if not gate_opened:
                self.wake()
                self.waiter.until(lambda: block_exit.level or block_exit.passed)
        except (JobEnded, Unwind):
            raise
        except BaseException as error:  # A signal handler has raised.
            interruption = error
        if interruption is not None:
            self._object(block, interruption)

        if not block_exit.level:
            if block.is_rare:
                block.sums = Sums(block_exit.passed.rare if block_exit.passed else ())
            elif block.sums is not None:
                self._finish_sums(block, passed=True)
        return not block_exit.level

    def _await_caster(self) -> Voter | BoxVoter:
        """Wait until the team has formed, and return what casts this rank's ballots."""
        if self._caster is None:
            self.voter.await_keys()
            box = self.monitor.box
            self._caster = BoxVoter(self, self.monitor, box, self.waiter) if box else self.voter
        return self._caster

    def _object(self, block: Block, interruption: BaseException) -> None:
        """Fail the block for an exception that a signal handler raised during the vote.

        This rank's ballot may be cast already, so the last vote can be faster than the objection.
        The block then passes as on all ranks, and the exception is raised after it.
        """
        block_exit = self.machine.exit
        self.note(block, interruption)
        with self.job.lock:
            self.machine.raise_alarm(Alarm(self.machine.depth))
        self.wake()
        hear_gate = self._await_caster().hear_gate
        self.waiter.until(lambda: block_exit.level or block_exit.passed, hear_gate)
        if not block_exit.level:
            self.thread.forget_failure()
            self.thread.late_interrupt = interruption

    def _finish_sums(self, block: Block, passed: bool) -> None:
        """Call ``finish_sums``, and call it once more if a signal handler raises in it."""
        caster = self._await_caster()
        try:
            caster.finish_sums(block, passed)
        except (JobEnded, Unwind):
            raise
        except BaseException as error:
            # The peers may have left with the outcome by now, so this must not change it.
            self.thread.late_interrupt = error
            caster.finish_sums(block, passed)

    def _leaving(self, is_decided: bool) -> None:
        """With the lock: drop from the ledger what this exit has shown to be matched."""
        if not is_decided:
            return
        block_exit = self.machine.exit
        plan = block_exit.plan
        if plan is not None:
            # The catch-up has matched everything, but for some sends and receives that stay open.
            kept = dict(plan.kept)
            counts = self._ledger.counts()
            self._ledger.settle({channel: kept.get(channel, counts[channel]) for channel in counts})
            self.operations.settle(plan)
            self.monitor.note_failure()
        elif block_exit.passed:  # The block has passed by an audit.
            self._ledger.settle(dict(block_exit.passed.matched))
        else:
            self._ledger.settle(self._counts_at_vote)

    def _left(self, verdict: Verdict | None) -> None:
        # Each of these gives the monitor something to do that had to wait for this exit.
        if self.machine.fatal or self.monitor.host_leaving or self.strictness.has_keys:
            self.wake()
        # An outer team's monitor does not interrupt a thread that it finds at an exit. That monitor
        # relies on this check instead.
        if self.waiter.has_outer_failed():
            raise self.thread.unwind()

    # After a failure

    def _recover(self, block: Block) -> Verdict:
        verdict = super()._recover(block)
        if block.sums is not None and not block.is_rare:
            self._finish_sums(block, passed=False)
        self._await_caster().tidy_after_failure()
        return verdict

    def _catch_up(self, block: Block) -> FailureReport:
        plan = self._recovery.await_release(block)
        self.thread.free_frames()
        obstacle = self._retire_inner_teams()
        if plan.problem:
            self._recovery.await_abort(block)
            return self._report(block, obstacle)
        with self._recovery.filling():
            self.operations.catch_up(plan)
        return self.operations.amend(block, self._report(block, obstacle))

    def _retire_inner_teams(self) -> str | None:
        """Stop this thread's other teams whose ranks all belong to this one.

        A failure can catch the ranks of such a team at different points of their own protocol. So
        every rank retires every such team, and its next block starts a new one.

        Returns why the job cannot go on, or None if it can.
        """
        open_machines = {block.machine for block in self.thread.blocks}
        inner_teams = []
        other_teams = []
        for team in self.job.teams:
            if not isinstance(team, StoreTeam) or team is self or team.thread is not self.thread:
                continue
            if team.machine not in open_machines and set(team.ranks) <= set(self.ranks):
                inner_teams.append(team)
            else:
                other_teams.append(team)
        self._retired_inner_teams = inner_teams
        retire(self.job, inner_teams)
        if any(team.machine.is_abandoned for team in other_teams):
            return (
                "it had entered a block that spans other ranks than the one that failed, "
                "and left those waiting"
            )
        return None

    def _hold_round(self, block: Block, round_: Round, own: FailureReport | RecoveryAck) -> None:
        self._recovery.await_conclusion(block, round_)

    def _discard(
        self,
        block: Block,
        draft: Verdict,
        check: Callable[[tuple[Fact, ...]], str | None] = lambda facts: None,
    ) -> tuple[Problem | None, tuple[Print, ...]]:
        # The keys cannot be deleted sooner, because only the draft shows that all ranks have
        # stopped the inner teams.
        self._delete_keys_of_inner_teams()
        plan = self.machine.exit.plan
        if plan is not None and not plan.problem:
            with self._recovery.filling():
                self.operations.confirm(plan)
                problem, prints = super()._discard(
                    block, draft, lambda facts: self.operations.damage(block, facts)
                )
                if problem is None and draft.problem is None:
                    prints += tuple(self.operations.prints(block, draft.facts))
                return problem, prints
        return None, ()

    def _delete_keys_of_inner_teams(self) -> None:
        # If the store is lost, the monitor finds that too.
        with contextlib.suppress(StoreLost):
            store = self.voter.store
            keys = []
            for team in self._retired_inner_teams:
                keys += team.monitor.leftover_keys()
            store.delete(keys)
        self._retired_inner_teams = []

    def _spoil(self, block: Block, verdict: Verdict) -> None:
        if len(self.ranks) < self.job.size:
            # The ranks outside this team have yet to learn that the job cannot go on.
            self.thread.told.set()
            self.job.end(verdict)
        super()._spoil(block, verdict)

    # Called by other threads

    def end_if_lost(self) -> None:
        """After SIGTERM: end the job with the real cause, if a rank on this machine has died.

        That death is the likely reason for the signal, and may not have been reported yet.
        """
        if self.job.state.ended or not self.monitor.lookout.gone():
            return
        verdict = self.monitor.ask_all(lost_ranks.losses)
        if verdict is not None:
            self.monitor.end_job(verdict)

    def explain_stall(self, reason: str) -> Verdict | None:
        """For a watchdog: ask the peers who is late. Return None if there is nobody to ask."""
        if self.job.state.ended:
            return self.job.state.verdict
        return self.monitor.ask_all(lambda roll: roll_calls.missed_beat(roll, reason))

    def end(self, verdict: Verdict, ident: int) -> bool:
        """End the job on every rank. Return whether that makes the thread ``ident`` raise."""
        with self.job.lock:
            if self.job.state.ended:
                return False  # Which threads to interrupt was decided when the job ended.
            self.thread.must_hear = self.thread.ident == ident
        self.monitor.end_job(verdict)
        return self.thread.ident == ident and not self.job.closed

    # The end of the team

    def delete_keys_if_last(self) -> None:
        """Count this rank among those that have retired the team. The last deletes its keys.

        The team must have formed.
        """
        keys = self.monitor.keys
        assert keys is not None
        with contextlib.suppress(StoreLost), self.access.brief_connection() as store:
            if store.add(keys.retired, 1) == len(self.ranks):
                answers = leftovers.answers_of_all(keys, self.ranks)
                store.delete([*self.monitor.leftover_keys(), *answers, keys.retired])

    def close(self) -> None:
        """Close the team's sockets. Its monitor must not be running."""
        self.voter.close()
        self.strictness.close()
        self.monitor.close()


def retire(
    job: Job,
    teams: Sequence[StoreTeam],
    farewell: Answer | None = None,
    awaits_end_of_store: bool = False,
) -> None:
    """Take teams out of the job, stop their monitors, and close those whose monitor has stopped.

    With a farewell, the peers are told that this rank has left. With ``awaits_end_of_store`` it
    then gives the store's host a moment to take the store away.
    """
    with job.lock:
        job.teams = tuple(team for team in job.teams if team not in teams)
        for team in teams:
            team.is_retired = True
            team.operations.retire()
    # All are stopped before any is joined, since each may wait for its peers.
    for team in teams:
        team.monitor.stop(farewell, awaits_end_of_store)
    deadline = job.system.now() + timing.LAST_STEP_WAIT
    for team in teams:
        thread = team.monitor.thread
        if thread is None or thread is threading.current_thread():
            continue
        thread.join(max(0, deadline - job.system.now()))
        if not thread.is_alive():
            team.close()
