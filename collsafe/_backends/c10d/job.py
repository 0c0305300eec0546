"""What collsafe keeps for one life of the default process group: the job, and its teams."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist

from collsafe._backends.c10d.status import TorchSource
from collsafe._backends.single import SingleTeam
from collsafe._protocol import timing
from collsafe._protocol.messages import Answer, Broken, State
from collsafe._runtime import ending, journal, status
from collsafe._runtime.block import Block, Failed
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.job import Job
from collsafe._runtime.link_errors import link_error
from collsafe._runtime.signals import sigterm
from collsafe._runtime.system import require_support
from collsafe._runtime.team import Agreement, Team
from collsafe._runtime.thread_state import ThreadState
from collsafe._store.access import StoreAccess
from collsafe._store.sockets import SocketSystem
from collsafe._store.team import StoreTeam, retire
from collsafe._torch import connections, groups, internals, job_store
from collsafe._torch.catch_up import filler_guard
from collsafe._torch.catch_up.operations import TorchOperations
from collsafe._torch.tap.backlog import Backlog
from collsafe._torch.tap.open_ops import OpenOps
from collsafe._torch.tap.records import ProcessRecord, TeamRecord

__protected__ = True

_TeamKey = str | tuple[int, ...]
"""The name of a team's process group, or its ranks if the team was requested by ranks."""


class TorchTeam(StoreTeam):
    """A team on the store whose operations are torch's collectives."""

    job: TorchJob
    key: _TeamKey
    """What the job finds the team by. The job sets it."""

    def __init__(
        self, job: TorchJob, name: str, ranks: tuple[int, ...], sole_backend_group: str | None
    ) -> None:
        """``sole_backend_group`` names the team's process group, if that has only one back end."""

        # The base class calls this halfway through its ``__init__``. The record cannot be made
        # earlier, since it needs the team's state machine.
        def operations_of(team: Agreement) -> TorchOperations:
            self.record = TeamRecord(job.process, team, sole_backend_group)
            return TorchOperations(self.record, self.wake, job.check_still_current)

        super().__init__(job, name, ranks, job.access, operations_of)
        self.record.strictness = self.strictness

    def _link_error(self, error: BaseException) -> Broken | None:
        return link_error(error)

    def _successor(self) -> Team | None:
        return None if self.job.closed else self.job.successor_of(self)

    def leave(self, block: Block, error: BaseException | None) -> Failed | None:
        job = self.job
        if not job.closed:
            if self.is_retired:
                return job.successor_of(self).leave(block, error)
            return super().leave(block, error)

        # There is nobody to agree with: this is a forked child, or the process group was destroyed
        # inside the block.
        self.thread.blocks.remove(block)
        if job.pid != os.getpid():
            return None  # In a forked child, any exception propagates unchanged.
        if job.state.verdict and isinstance(error, Unwind):
            return Failed(job.state.verdict, None)
        alone = SingleTeam(self.rank)
        alone.enter(block)
        return alone.leave(block, error)


class TorchJob(Job):
    """This process's part in a job on ``torch.distributed``."""

    def __init__(
        self,
        world: dist.ProcessGroup,
        on_close: Callable[[TorchJob], None],
        generation: int = 0,
        access: StoreAccess | None = None,
    ) -> None:
        """``on_close`` is called once, before the job tells its peers that this rank has left.

        ``generation`` is how many ranks have been replaced. ``access`` is that of an earlier one.
        """
        require_support("guard several ranks")
        super().__init__(world.rank(), world.size(), SocketSystem())
        self.world = weakref.ref(world)
        """The reference is weak, since the job is closed when the group is freed."""
        self.generation = generation
        self.access = access or job_store.access(self.rank, self.system)
        self.process = ProcessRecord(self, world)
        self.before_closing: list[Callable[[], None]] = []
        """Called by ``close``, while the store and the journal can still be used."""
        self._on_close = on_close
        self._teams_by_key: dict[_TeamKey, TorchTeam] = {}
        """Changed only under the lock. Without the lock, take a copy or make a single lookup."""
        self._alone = SingleTeam(self.rank)
        self._closing = threading.RLock()
        """Held throughout ``close``, so that an exit waits if another thread is closing the job."""
        status.join(TorchSource(self.access.job_name, self.rank, self.size, self))

    # Teams

    def team(self, group: dist.ProcessGroup | None, ranks: Sequence[int] | None) -> Team:
        """Return the team of ``group``, or else of ``ranks``. It is started at its first use."""
        key = tuple(ranks or ()) if group is None else group.group_name
        team = self._teams_by_key.get(key)
        if team is not None and not team.is_retired:
            return team

        if group is None:
            members = tuple(sorted(ranks or ()))
        else:
            members = tuple(sorted(dist.get_process_group_ranks(group)))
        if len(members) == 1:
            return self._alone
        sole_backend_group = None
        if group is not None and len(internals.backends(group)) == 1:
            sole_backend_group = group.group_name
        return self._start_team(key, members, sole_backend_group)

    def successor_of(self, retired: TorchTeam) -> TorchTeam:
        """Return the team that runs the blocks of a retired one, which a loop may still hold."""
        team = self._teams_by_key.get(retired.key)
        if team is not None and not team.is_retired:
            return team
        return self._start_team(retired.key, retired.ranks, retired.record.sole_backend_group)

    def _start_team(
        self, key: _TeamKey, members: tuple[int, ...], sole_backend_group: str | None
    ) -> TorchTeam:
        # All members arrive at this name without talking to each other.
        identity = (key, members, self.generation)
        name = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
        # These two calls make requests to the store, and so must not run under the lock.
        self._retire_teams_of_destroyed_groups()
        self.access.note_team(members)
        with self.lock:
            self._teams_by_key = {
                known_key: team
                for known_key, team in self._teams_by_key.items()
                if not team.is_retired
            }
            if key not in self._teams_by_key:  # Another thread may have been faster.
                team = TorchTeam(self, name, members, sole_backend_group)
                team.key = key
                self._teams_by_key[key] = team
                self.teams = (*self.teams, team)
                self.process.teams = (*self.process.teams, team.record)
                team.monitor.start()
            return self._teams_by_key[key]

    def live_teams(self) -> list[TorchTeam]:
        """Return the teams that have not been retired, oldest first. Any thread may call this."""
        return [team for team in list(self._teams_by_key.values()) if not team.is_retired]

    def _retire_teams_of_destroyed_groups(self) -> None:
        """Stop the teams whose group is gone, unless they are in a block or have yet to form."""
        live_groups = {group.group_name for group in internals.registered_groups()}
        orphans = []
        for key, team in list(self._teams_by_key.items()):
            has_lost_group = isinstance(key, str) and key not in live_groups
            is_idle = not team.is_retired and not team.machine.depth
            if has_lost_group and is_idle and team.monitor.keys is not None:
                orphans.append(team)
        retire(self, orphans)
        for team in orphans:
            team.delete_keys_if_last()

    # What ``Job`` asks of a back end

    def _longest_group_timeout(self) -> float:
        return groups.longest_timeout()

    def _depends_on_peers(self, thread: ThreadState) -> bool:
        return any(
            filler_guard.depends_on_peers(record)
            for record in self.process.teams
            if record.team.thread is thread
        )

    def _release(self) -> None:
        """Abort the process groups, to release the threads that are blocked on a peer.

        A group that the program's other threads use is spared, unless the blocks need it freed:
        that is, unless it is a team's ``sole_backend_group`` or has an operation still open.
        """
        process = self.process
        process.before_abort()
        with self.lock:
            used_by_other_threads = {
                channel.group for record in process.teams for channel in record.shared.copy()
            }
            used_by_blocks = {record.sole_backend_group for record in process.teams}
            used_by_blocks |= {open_op.channel.group for open_op in process.open_ops}
        connections.abort_groups(used_by_other_threads - used_by_blocks)

    # The end

    def before_termination(self) -> None:
        """Before SIGTERM takes effect, report any lost rank and leave time to print the error."""
        for team in self.live_teams():
            team.end_if_lost()
        if journal.is_on():
            journal.terminated()
        if self.state.verdict is not None:
            # The process exits by itself, once it has printed the error.
            threading.Event().wait(timing.LAST_WORDS)

    def check_still_current(self) -> None:
        """Close the job if its process group has been destroyed. The monitors call this.

        The program may still hold references to a destroyed group. Then the finalizer that would
        close the job does not run.
        """
        if not self.closed and dist.group.WORLD is not self.world():
            # Close in a new thread, since closing waits for the monitors, and the caller is one.
            self.system.start("close", self.close)

    def give_way(self) -> None:
        """Close a job that has paused, without a farewell: this rank goes on in the next one."""
        self.is_released.wait(
            timing.LAST_STEP_WAIT
        )  # The abort must not hit the next one's groups.
        with self._closing:
            self.closed = True
            self._on_close(self)
            retire(self, self.live_teams())
            sigterm.forget(self.before_termination)
            self._forget_operations()

    def close(self, may_be_recreated: bool = False) -> None:
        """Tell the peers that this rank has left, and why, and let go of the store.

        Any thread may call it. ``may_be_recreated`` says that the program may go on to make a new
        process group.
        """
        if self.pid != os.getpid():
            return  # A forked child must not speak for its parent.
        with self._closing:
            if self.closed:
                return
            self.closed = True
            self._on_close(self)
            ending.teardown_over()
            for callback in self.before_closing:
                callback()

            error = error_in_flight()
            causes = self.causes_of(error)
            farewell = Answer(
                call=0,
                rank=self.rank,
                host=self.host,
                state=State.LEFT,
                causes=causes,
                broken=link_error(error),
            )
            journal.close(error)
            retire(self, self.live_teams(), farewell, awaits_end_of_store=may_be_recreated)
            sigterm.forget(self.before_termination)
            self.access.close(has_failed=bool(causes or self.state.verdict))
            self._forget_operations()

    def _forget_operations(self) -> None:
        self.process.open_ops = OpenOps()
        self.process.backlog = Backlog(self.lock)
        self._teams_by_key = {}
        for thread in self.threads.values():
            thread.waker.close()


def error_in_flight() -> BaseException | None:
    """Return the exception that the process is exiting on, if any."""
    # By the time that exit hooks run, an uncaught exception is only in ``sys.last_value``.
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if not isinstance(error, SystemExit):
        return error
    if not error.code:
        return None
    # With ``sys.exit(1)`` in an ``except`` clause, the cause is the error that was being handled.
    return error.__context__ or error
