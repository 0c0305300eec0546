"""torch's side of the protocol: what a team's operations tell its monitor, and catching up on them.

The protocol in ``_store`` knows no torch. It calls an ``Operations`` object, whose base class says
when each method is called, and whether with the job's lock.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
import torch.distributed as dist

from collsafe._protocol.diagnosis.looks import Wait
from collsafe._protocol.messages import (
    Broken,
    Fact,
    FailureReport,
    Plan,
    Print,
    Problem,
    Snapshot,
    Verdict,
)
from collsafe._runtime.block import Block, is_about_memory
from collsafe._store.operations import Operations
from collsafe._torch import connections, groups
from collsafe._torch.catch_up import filler_guard, probes, snapshots, standins, witness
from collsafe._torch.catch_up.baseline import Baseline
from collsafe._torch.device import devices
from collsafe._torch.tap import batches
from collsafe._torch.tap.background import ThreadReport
from collsafe._torch.tap.backlog import is_tolerated
from collsafe._torch.tap.open_ops import OpenOp, QueuedOp
from collsafe._torch.tap.records import TeamRecord
from collsafe._torch.tap.waits import WaitFinder

__protected__ = True
__may_wait_for_device__ = True


class _Reading(NamedTuple):
    """A baseline that is still being read, and the plan that it is for."""

    plan: Plan
    baseline: Baseline


class TorchOperations(Operations):
    """The operations of one team on ``torch.distributed``."""

    def __init__(
        self, record: TeamRecord, wake: Callable[[], None], check_job: Callable[[], None]
    ) -> None:
        """``wake`` wakes the team's monitor. ``check_job`` closes the job if its group is gone."""
        super().__init__(record.ledger)
        self._record = record
        self._process = record.process
        self._team = record.team
        self._wake = wake
        self._check_job = check_job
        self._wait_finder = WaitFinder(record)

        # These last for one recovery.
        self._reading: _Reading | None = None
        self._stand_in_works: list[dist.Work] = []
        self._restored_baselines: list[Baseline] = []

    # In the monitor's thread

    def poll(self) -> None:
        backlog = self._process.backlog
        backlog.poll()
        if self._team.job.state.aborted:
            return  # The abort itself has broken the links.
        for failure in self._link_failures().values():
            # Treat the error as if the thread had raised it. A roll call then finds the cause, and
            # ends the job.
            self._team.thread.broken = self._team.thread.broken or failure

    def _link_failures(self) -> dict[QueuedOp, Broken]:
        """Return the team's operations on the device whose links have failed, with the errors."""
        backlog = self._process.backlog
        if not backlog.failures:
            return {}
        with self._team.job.lock:
            return {
                queued: error for queued, error in backlog.failed() if self._record.owns(queued)
            }

    def tidy(self) -> None:
        self._check_job()
        self._check_unseen_groups()
        with self._team.job.lock:
            self._process.open_ops.prune()
            self._process.open_ops.forget_unwaited_messages()

    def closed_by(self, ranks: Iterable[int]) -> frozenset[int]:
        asked = frozenset(ranks)
        # A device's backend does not say whose connection failed, so all partners are suspects.
        suspects = {
            rank
            for queued, failure in self._link_failures().items()
            if not failure.timed_out
            for rank in queued.partners
        }
        return connections.closed_by(asked) | (asked & suspects)

    def _check_unseen_groups(self) -> None:
        """If collsafe watches the whole program, end it on an error in a group that no ledger sees.

        The backend's watchdog has been told to leave the ending of the process to collsafe.
        """
        job = self._team.job
        device = self._process.backlog.device or torch.accelerator.current_accelerator()
        if job.ambient_timeout is None or device is None or job.state.aborted:
            return
        for name in tuple(self._process.unseen_groups):
            kind = groups.error_of(name, device.type)
            if kind is not None and not is_tolerated(kind):
                problem = Problem(f"the backend of a group that another thread uses reports {kind}")
                with job.lock:
                    self._team.machine.end_job(Verdict(problem=problem.on_rank(self._team.rank)))

    def wait(self, now: float, is_watched: bool) -> Wait:
        return self._wait_finder.find(now, is_watched)

    def shared_groups(self) -> tuple[str, ...]:
        return self._record.shared_groups()

    def unseen_groups(self) -> tuple[str, ...]:
        return tuple(self._process.unseen_groups)

    def is_issuing(self) -> bool:
        """Whether a call that issues an operation is under way, and can be expected to end soon."""
        for open_op in self._process.open_ops.being_issued:
            op = open_op.op
            # Some operations wait for the peers inside that call, and a device's barrier may too.
            may_wait_for_peers = op.awaited or (op.queued and op.call.kind == "barrier")
            if not may_wait_for_peers:
                return True
        return False

    def has_open(self) -> bool:
        return self._record.has_open()

    def complete(self, snapshot: Snapshot) -> Snapshot:
        return snapshots.complete(self._record, snapshot)

    def secure(self, plan: Plan, now: float, is_overdue: bool) -> bool:
        """Prepare this exposed rank for filler, and return whether that may flow now.

        First its thread must be sure to raise, and then its baseline must have been read. The
        monitor calls this again until it returns True.
        """
        if self._reading is None or self._reading.plan is not plan:
            if not filler_guard.secure(self._record, self._wait_finder, now, is_overdue):
                return False
            if plan.problem:
                return True  # The groups will be aborted, and nothing will be put back.
            tainted_from = plan.tainted_from[plan.exposed.index(self._team.rank)]
            baseline = Baseline(self._record, tainted_from, on_done=self._wake)
            self._reading = _Reading(plan, baseline)
            self._team.thread.baselines.append(baseline)

        if not self._reading.baseline.is_settled():
            return False
        self._reading = None
        return True

    # In the thread of the blocks: for every block

    def prepare(self, block: Block) -> None:
        """Note what was there before the block, to tell it later from what the block has made."""
        if self._process.backlog.device or self._process.find_device():
            block.older = block.state.buffer_storages()
        if block.state.discards:
            block.threads = threading.enumerate()
            block.background = self._process.background.collective_count

    def begin(self, block: Block) -> None:
        self._record.counting = True
        block.start = self._process.order

    def prune(self) -> None:
        self._process.open_ops.prune()

    def retire(self) -> None:
        teams = self._process.teams
        self._process.teams = tuple(record for record in teams if record is not self._record)

    # In the thread of the blocks: after a failure, in this order

    def filling(self) -> AbstractContextManager[None]:
        # If the device is still a guess, guess again. After a failure, it is worth the time to
        # search the weights for it.
        weights = (weight for block in self._team.thread.blocks for weight in block.state.weights())
        return devices.ready_for_stand_ins(self._process.find_device(weights))

    def catch_up(self, plan: Plan) -> None:
        """Issue this rank's stand-ins, after making room for them if it has run out of memory."""
        batches.close_all()
        device = self._process.backlog.device
        error = self._team.thread.original
        # Emptying the cache waits for the device. An exposed rank must not do that before its
        # stand-ins are out, since its peers may need those first.
        is_exposed = self._record.machine.exit.is_exposed
        may_wait_for_device = not is_exposed and self._has_device_to_itself(plan)
        if device is not None and error and is_about_memory(error) and may_wait_for_device:
            devices.empty_cache(device)
        self._stand_in_works = standins.catch_up(plan, self._team.rank, self._process.backlog)

    def amend(self, block: Block, report: FailureReport) -> FailureReport:
        threads = ThreadReport()
        if block.state.discards:
            threads = self._process.background.report(block)
        doubts = witness.doubts(self._team.thread.baselines, block, report.facts, self._team.rank)
        return dataclasses.replace(
            report, waits=threads.waits, served=threads.served, facts=(*report.facts, *doubts)
        )

    def confirm(self, plan: Plan) -> None:
        """Wait until all filler has flowed, test the groups, and put back the buffers."""
        works = self._stand_in_works
        self._stand_in_works = []
        # Wait for the block's own collectives too, since their callbacks must run while the team is
        # still frozen.
        works += self._works_of_open_collectives()
        probes.confirm(plan, works, self._process.backlog)

        backlog = self._process.backlog
        for device in {backlog.device, *backlog.devices_by_group.values()}:
            if device is not None:
                self._drain(device, plan)

        thread = self._team.thread
        self._restored_baselines = thread.baselines
        thread.baselines = []
        for baseline in reversed(self._restored_baselines):  # So that the oldest values stay.
            baseline.restore()

    def damage(self, block: Block, facts: Collection[Fact]) -> str:
        """Return why this rank's state cannot be trusted, or an empty string.

        This comes after the discard, which frees the copies that a sharded model has gathered,
        filler and all.
        """
        for baseline in self._restored_baselines:
            damage = baseline.damage(block)
            if damage is not None:
                return damage
        unproven = witness.why_unproven(facts, self._witness())
        return unproven or self._process.background.problem(block, facts, self._team.rank) or ""

    def prints(self, block: Block, facts: Collection[Fact]) -> Iterable[Print]:
        return witness.prints(
            self._restored_baselines,
            block,
            facts,
            rank=self._team.rank,
            witness=self._witness(),
            progress=self._note_progress,
        )

    def _witness(self) -> int | None:
        plan = self._record.machine.exit.plan
        assert plan is not None
        return witness.choose(plan, self._team.ranks)

    def _note_progress(self) -> None:
        with self._team.job.lock:
            self._team.thread.moves += 1

    def settle(self, plan: Plan) -> None:
        """Let go of the failed block's operations."""
        kept_channels = {channel for channel, _ in plan.kept}
        flushed_groups = {channel.group for channel, _, has_messages in plan.probes if has_messages}

        def is_over(open_op: OpenOp) -> bool:
            # The group's probe came behind its messages, even those that nobody has waited for.
            channel = open_op.channel
            return channel.group in flushed_groups and channel not in kept_channels

        self._process.open_ops.finish_all(is_over)
        self._process.open_ops.prune()
        self._restored_baselines = []

    def _works_of_open_collectives(self) -> list[dist.Work]:
        """Return the works of the team's collectives on the host, on groups within the team."""
        record = self._record
        works = []
        with self._team.job.lock:
            for open_op in self._process.open_ops:
                if open_op.work is None or open_op.channel.point_to_point:
                    continue
                if record.owns(open_op) and record.spans(open_op.group.ranks):
                    works.append(open_op.work)
        return works

    def _drain(self, device: torch.device, plan: Plan) -> None:
        """Wait until the device has run what the failed block has queued.

        Then all that filler can change has changed, and no collective of this block can meet one of
        the next.
        """
        streams = None
        with self._team.job.lock:
            if not self._has_device_to_itself(plan):
                streams = list(self._process.backlog.joined_streams)
        devices.drain(device, only=streams)

    def _has_device_to_itself(self, plan: Plan) -> bool:
        """Whether all operations on the device are the team's, and will end with this recovery.

        Otherwise a wait for all of the device's streams may wait for a peer that will take part
        only after this block.
        """
        record = self._record
        with self._team.job.lock:
            for queued in self._process.backlog:
                if not (record.owns(queued) and record.spans(queued.partners)):
                    return False
            return not (plan.kept or record.shared_groups())
