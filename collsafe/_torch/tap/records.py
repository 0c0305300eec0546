"""What is known of the operations of the process, and of those of each team.

A process has one ``ProcessRecord``, and a ``TeamRecord`` for each team that it is in. An operation
can belong to several teams, and is then in the ledger of each. Change the ledgers and the open
operations only under the job's lock.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist

from collsafe._protocol.ledger import Ledger
from collsafe._protocol.messages import Broken
from collsafe._protocol.ops import ANY_SOURCE, Channel, Op
from collsafe._runtime.cpython import frames
from collsafe._runtime.job import Job
from collsafe._runtime.team import Agreement
from collsafe._store.strict import Strictness
from collsafe._torch.device import captures, devices
from collsafe._torch.groups import Group
from collsafe._torch.tap.background import BackgroundThreads
from collsafe._torch.tap.backlog import Backlog
from collsafe._torch.tap.open_ops import OpenOp, OpenOps

__protected__ = True
__may_wait_for_device__ = True


class ProcessRecord:
    """The operations of the whole process, for one life of the default process group."""

    def __init__(self, job: Job, world: dist.ProcessGroup) -> None:
        self.job = job
        self.world = weakref.ref(world)
        self.teams: tuple[TeamRecord, ...] = ()
        self.open_ops = OpenOps()
        self.backlog = Backlog(job.lock)
        self.background = BackgroundThreads()
        self.order = 0
        """The number that the next operation gets. It counts across all groups."""
        self.unseen_groups: set[str] = set()
        """The names of the groups on which some ledger has missed an operation."""
        self.cut_short: list[Op] = []
        """The operations that were unfinished on the device when the groups were aborted.

        All that was queued behind them has run on garbage.
        """
        self.had_settled = False
        """Whether the device had reached the last ``mark_settled`` before the abort."""
        self._settled_event: torch.Event | None = None
        self._accelerator = devices.accelerator_of(world)

    def mark_settled(self) -> None:
        """Mark the point on the device's stream at which the training state is whole.

        That is after the last update, and after the copies that a step takes as it begins.
        """
        device = self.backlog.device
        if device is not None and not devices.is_capturing(device):
            # Once a link has failed, it is too late to learn which operations had finished before.
            self.backlog.poll(is_users_thread=True)
            self._settled_event = devices.current_stream(device).record_event()

    def before_abort(self) -> None:
        """Note how far the device has come, in ``cut_short`` and ``had_settled``.

        After the abort the device runs all that is queued, and can no longer tell. Call this
        without the job's lock, since it queries the device.
        """
        with self.job.lock:
            self.cut_short = [queued.op for queued in self.backlog]
        event = self._settled_event
        # After a link's error, the backend may have let the device run on by itself.
        if self.cut_short and event is not None and not self.backlog.failures:
            with captures.held_off() as may_query, contextlib.suppress(RuntimeError):
                self.had_settled = may_query and event.query()

    def find_device(self, weights: Iterable[torch.Tensor] = ()) -> torch.device | None:
        """Return the device on which this process queues operations, if that can be told yet.

        Until an operation has been queued, which may never happen, the result is a guess. Call this
        from a thread that runs blocks, since each thread has a current device of its own.
        """
        if self._accelerator is not None and not self.backlog.devices_by_group:
            device = getattr(self.world(), "bound_device_id", None)
            if device is None:
                device = devices.device_in_use(self._accelerator, weights)
            if device is not None:
                self.backlog.use_device(device)
        return self.backlog.device


class _Membership(NamedTuple):
    """How a process group overlaps with a team, in the form that the ledger takes."""

    members: tuple[int, ...]
    """The team's ranks that are in the group. Empty means all of them."""
    has_outsiders: bool
    """Whether the group also has ranks from outside the team."""


class TeamRecord:
    """This rank's operations as one team sees them.

    "The team's thread" is the one that runs its blocks. A group is *shared* if another thread of
    the program uses it too.
    """

    strictness: Strictness
    """Set later by the team, which makes its ``Strictness`` only after this record."""

    def __init__(
        self, process: ProcessRecord, team: Agreement, sole_backend_group: str | None
    ) -> None:
        self.process = process
        self.team = team
        self.machine = team.machine
        self.sole_backend_group = sole_backend_group
        """The name of the group that the team was made for, if that has only one backend."""
        self.ledger = Ledger(team.rank, team.ranks)
        self.counting = False
        """Whether operations go into the ledger yet.

        That begins with the first block, which all ranks enter at one point of the program.
        """
        self.group_ranks: dict[str, tuple[int, ...]] = {}
        """The ranks of each group that the ledger has seen, even if it has been destroyed since."""
        self.shared: set[Channel] = set()
        """The channels of collectives that another thread was the last to use."""
        self.dead_link: Broken | None = None
        """The first error of a connection. It is kept since the user's code may swallow it."""
        self._other_threads: dict[str, weakref.WeakSet[threading.Thread]] = {}
        """By group: every other thread that has used it, and so may again."""
        self._team_ranks = frozenset(team.ranks)
        self._memberships: dict[str, _Membership] = {}

    def spans(self, ranks: Iterable[int]) -> bool:
        """Whether all of these ranks are in the team."""
        return self._team_ranks.issuperset(ranks)

    def owns(self, open_op: OpenOp) -> bool:
        """Whether the operation is one of this team's."""
        return self in open_op.owners

    def has_open(self) -> bool:
        """Whether any of the team's operations may be unfinished, on the host or on the device."""
        open_ops = (*self.process.open_ops, *self.process.backlog)
        return any(self.owns(open_op) for open_op in open_ops)

    def is_filling(self, ident: int) -> bool:
        """Whether that thread is the team's, and is issuing collsafe's own operations just now."""
        return self.machine.is_filling and ident == self.team.thread.ident

    def shared_groups(self) -> tuple[str, ...]:
        """Return the names of the groups that were used by another thread which is still alive."""
        return tuple(
            name
            for name, threads in self._other_threads.items()
            if any(thread.is_alive() for thread in threads)
        )

    def claim(self, group_channel: Channel, ident: int) -> bool:
        """Note that the calling thread uses a channel. Returns whether the operation is the team's.

        The answer depends on the kind of thread and not on timing, so that every rank counts the
        same operations. ``ident`` identifies the calling thread.
        """
        if ident == self.team.thread.ident:
            self.shared.discard(group_channel)
            return True

        thread = threading.current_thread()
        if frames.is_native(thread):
            # This thread was started outside Python. It is a worker of autograd's, or one of Gloo's
            # that runs a future's callback. It is taken to work for the thread that used the
            # channel last.
            return group_channel not in self.shared

        with self.process.job.lock:
            self.shared.add(group_channel)
            self._other_threads.setdefault(group_channel.group, weakref.WeakSet()).add(thread)
        # Operations on the team's own group count whichever thread issues them, unless the group
        # has two backends. Then one of the backends is there to be used in the background.
        return group_channel.group == self.sole_backend_group

    def add(self, open_op: OpenOp) -> None:
        """Count an operation as progress, and enter it in the ledger if the team can match it."""
        self.team.thread.moves += 1
        channel = open_op.channel
        if self.ledger.extend(channel, open_op.op):
            return  # The checks below were passed by the channel's first operation.

        group = open_op.group
        if not (self.counting and group.ranks):
            return
        if channel.point_to_point:
            both_ends = {channel.source, channel.destination} - {ANY_SOURCE}
            if not self.spans(both_ends):
                return

        if group.name not in self._memberships:
            self._note_group(group)
        members, has_outsiders = self._memberships[group.name]
        self.ledger.record(channel, open_op.op, members, has_outsiders, group.label)

    def _note_group(self, group: Group) -> None:
        self.group_ranks[group.name] = group.ranks
        members = tuple(sorted(self._team_ranks.intersection(group.ranks)))
        has_outsiders = len(members) < len(group.ranks)
        if members == self.team.ranks:
            members = ()
        self._memberships[group.name] = _Membership(members, has_outsiders)
