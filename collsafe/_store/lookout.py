"""What a team's monitor sees of its thread, and what it does about a wait with nobody to ask.

A long wait normally leads to a roll call. That needs the store and a team that has formed. Without
those, the rank judges from what it sees by itself: its own wait, the processes on its machine, and
the connections that peers have closed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from collsafe import _settings
from collsafe._protocol import timing
from collsafe._protocol.diagnosis import starts
from collsafe._protocol.diagnosis.looks import Look
from collsafe._protocol.diagnosis.offline import Offline, launcher_gone
from collsafe._protocol.ledger import MAX_OPS
from collsafe._protocol.messages import Answer, State, Verdict
from collsafe._runtime import launchers, orphans, processes
from collsafe._runtime.cpython import frames, source
from collsafe._runtime.lookout import Lookout, warn
from collsafe._runtime.signals import aborts
from collsafe._runtime.team import Agreement
from collsafe._runtime.thread_state import ThreadState
from collsafe._store import start_watch
from collsafe._store.access import StoreAccess
from collsafe._store.handshake import Process
from collsafe._store.operations import Operations

__protected__ = True

MAX_PROBED_RANKS = 8
"""The most ranks for which the back end is asked whether they have closed their connection."""
_OPS_IN_ANSWER = 64
"""How many of each channel's operations an answer lists, unless the call asks for all."""
_STORE_IS_SILENT = "its store does not reply"
_IS_BEING_REPLACED = "it has not come to the meeting that follows the loss of a rank"
_HAS_NOT_STARTED = "it has not come through init_process_group"


def _none_unused(ident: int) -> tuple[str, ...]:
    return ()


find_unused_parameters: Callable[[int], tuple[str, ...]] = _none_unused
"""Names the parameters that a thread's backward pass left out. Code that knows DDP sets it."""


class TeamLookout:
    """Follows the thread of one team's blocks, and the team's processes on this machine."""

    def __init__(self, team: Agreement, operations: Operations, access: StoreAccess) -> None:
        self._team = team
        self._operations = operations
        self._access = access
        self._lookout = Lookout(team.job)
        self.sightings = self._lookout.sightings
        self._offline = Offline(team.machine)
        self.clock = self._lookout.clock
        """A clock that leaves out the time for which the job was suspended."""
        self.neighbours: dict[int, Process] = {}
        """The team's processes on this machine, by rank. Empty until the team has formed."""
        self._exit_statuses: dict[int, int] = {}
        """Exit statuses by rank, kept because they vanish when the parent collects the process."""
        self._silent_since: float | None = None
        """When the reply that the monitor waits for was first found overdue."""

    # The other processes on this machine

    def gone(self) -> tuple[int, ...]:
        """Return the team's ranks on this machine whose process has ended. Any thread may ask."""
        gone = tuple(
            rank
            for rank, process in self.neighbours.items()
            if processes.is_gone(process.pid, process.start_time)
        )
        for rank in gone:
            process = self.neighbours[rank]
            status = processes.status(process.pid, process.start_time)
            if status:
                self._exit_statuses[rank] = status
        return gone

    def with_losses(self, answer: Answer) -> Answer:
        """Return the answer with the ranks that are gone by now, and how they ended."""
        gone = self.gone()  # Call this first, since it notes the statuses.
        return dataclasses.replace(answer, gone=gone, statuses=tuple(self._exit_statuses.items()))

    # The thread of the blocks

    def look(self) -> Look:
        """Ask the device, look at the thread, and log its stack if it has been busy for too long.

        Only the monitor's thread may call it, since asking a device makes it the calling thread's
        current device.
        """
        team = self._team
        self._silent_since = None
        aborts.attend(team.job)
        self._end_if_orphaned()
        self._operations.poll()
        look = self._look_at_thread()
        if self._speaks_for_thread() and not team.job.state.ended:
            self._lookout.mention_if_busy(team.thread, look, team.rank)
        return look

    def _end_if_orphaned(self) -> None:
        """Under ``collsafe run``: end the job if the launcher of its ranks has ended."""
        job = self._team.job
        launcher = orphans.launcher() if job.ambient_timeout else None
        if launcher is None or job.state.ended or not launcher.is_gone:
            return
        # Another job may have inherited the launcher's variables, and be meant to outlive it.
        if launchers.launched_as() == (job.rank, job.size):
            job.pauses_on = lambda verdict: False  # With no launcher, no rank is replaced.
            job.end(launcher_gone(job.rank, job.host, launcher.name, launcher.pid))

    def _speaks_for_thread(self) -> bool:
        """Whether this team is the one, among the thread's teams, that logs the thread's stack.

        That is the team of the innermost block, and outside blocks one that spans all ranks.
        """
        team = self._team
        # Read the list only once, since the thread may be leaving that block.
        innermost = team.thread.blocks[-1:]
        if innermost:
            return innermost[0].machine is team.machine
        return len(team.ranks) == team.job.size

    def _look_at_thread(self) -> Look:
        """Return what the thread waits for, and for how long. Any thread may call this."""
        job = self._team.job
        machine = self._team.machine
        with job.lock:
            thread = self._team.thread
            blocks = thread.blocks_of(machine)
            is_watched = bool(blocks or job.ambient_timeout)
            wait = self._operations.wait(self.clock.now(), is_watched)
            if thread.parked_at:
                wait = dataclasses.replace(wait, state=State.EXIT)
            if machine.is_abandoned or self._is_frozen_by_another_team(thread):
                # That team's catch-up is about to move the thread, so this wait proves nothing.
                wait = dataclasses.replace(
                    wait, state=State.RUNNING, on_device=False, blocked_on=()
                )
            # When any of these changes, a new wait has begun.
            identity = (wait.identity, thread.parked_at, machine.exit.is_released)
            wait = dataclasses.replace(wait, identity=identity)
            return self._lookout.look(thread, blocks, wait)

    def _is_frozen_by_another_team(self, thread: ThreadState) -> bool:
        for other in self._team.job.teams:
            is_another = other.thread is thread and other.machine is not self._team.machine
            if is_another and other.machine.exit.is_frozen:
                return True
        return False

    def answer(self, call_index: int = 0, is_deep: bool = False) -> Answer:
        """Return this rank's answer to a roll call. A deep one holds the whole ledger."""
        team = self._team
        operations = self._operations
        with team.job.lock:
            thread = team.thread
            block_exit = team.machine.exit
            other_team = thread.parked_at
            if other_team is team.machine:
                other_team = None
            answer = self._lookout.answer(
                thread,
                thread.blocks_of(team.machine),
                self._look_at_thread(),
                call_index,
                exit_number=block_exit.number,
                team=other_team.name if other_team else "",
                needs=other_team.ranks if other_team else (),
                frozen=block_exit.is_frozen and not block_exit.is_released,
                released=block_exit.is_released,
                pages=operations.ledger.pages(MAX_OPS if is_deep else _OPS_IN_ANSWER),
                shared=operations.shared_groups(),
                unseen=operations.unseen_groups(),
                is_aborting=aborts.is_held,
            )

        # What follows may wait, and so must not run under the lock.
        answer = self._lookout.with_worker(answer)
        if is_deep and answer.state is not State.RUNNING:
            answer = dataclasses.replace(
                answer,
                source=source.around(frames.of_thread(thread.ident)),
                unused=find_unused_parameters(thread.ident),
            )
        return self.with_losses(answer)

    # With nobody to ask. Each of these does nothing, logs a warning, or ends the job.

    def judge_missing_ranks(self, find_ranks: Callable[[], Sequence[int]], reason: str) -> None:
        """Judge the thread's wait, if it waits, for ranks that cannot be asked.

        ``reason`` says what they have failed to do.
        """
        job = self._team.job
        first_machines = [team.machine for team in job.teams[:1]]  # None once all are retired.
        if job.least_timeout:
            reason = _IS_BEING_REPLACED
        elif job.ambient_timeout and self._team.machine in first_machines:
            reason = _HAS_NOT_STARTED  # This team is made along with the process group.
        look = self.look()
        if self._offline.is_waiting(look):
            self._judge_wait(look, find_ranks(), reason)

    def judge_silent_store(self) -> None:
        """Judge the thread's wait, if it waits, while a reply to the monitor is overdue."""
        silent_since = self._silent_since
        look = self.look()
        self._silent_since = look.now if silent_since is None else silent_since
        # A reply that is only late must not get the blame for a wait on a rank that is stuck.
        is_silent = look.now - self._silent_since >= timing.ANSWER_WAIT
        if is_silent and look.is_watched and self._offline.is_waiting(look):
            self._judge_wait(look, self._access.ranks_silent_with_store, _STORE_IS_SILENT)

    def judge_own_wait_for_store(self) -> None:
        """Judge a silent store from the thread of the blocks, whose own reply is overdue.

        That thread is known to be waiting, so the check for that is left out.
        """
        look = self._look_at_thread()
        if look.is_watched:
            self._judge_wait(look, self._access.ranks_silent_with_store, _STORE_IS_SILENT)

    def judge_lost_store(self, reason: str, hosts_farewell: Answer | None) -> None:
        """Judge the thread's wait, if it waits, after the store has gone.

        ``hosts_farewell`` is given if the store's host announced that it was leaving.
        """
        if self._team.job.state.ended:
            return
        if not self._offline.is_waiting(self.look(), is_store_lost=True):
            return
        answer = self.answer()
        if hosts_farewell is not None:
            outcome = self._offline.host_left(answer, hosts_farewell)
        else:
            lost_ranks = self._access.ranks_lost_with_store
            is_hosted = self._access.host is not None
            outcome = self._offline.store_lost(answer, reason, lost_ranks, is_hosted)
        if isinstance(outcome, Verdict):
            self._team.job.end(outcome)
        else:
            warn(outcome)

    def _judge_wait(self, look: Look, awaited: Sequence[int], reason: str) -> None:
        """End the job if an awaited rank is gone or the time is up, or else warn if that is due."""
        job = self._team.job
        if job.state.ended:
            return
        answer = self.answer()
        lost = set(answer.gone) & set(awaited)
        if self._offline.may_probe(look.now):
            peers = [rank for rank in awaited[:MAX_PROBED_RANKS] if rank != answer.rank]
            lost |= self._operations.closed_by(peers)
        warn_after = _settings.latest.warn_after
        outcome = self._offline.missing(look, answer, awaited, lost, reason, warn_after)
        is_worth_notes = outcome and reason == _HAS_NOT_STARTED and not lost
        notes = start_watch.notes_of(awaited) if is_worth_notes else {}
        if isinstance(outcome, Verdict):
            job.end(starts.with_notes(outcome, notes) if notes else outcome)
        else:
            if notes:
                outcome += starts.where(notes)
            unknown_hosts = dict.fromkeys(awaited, "")
            warn(outcome, unknown_hosts, look.waited)
