"""What becomes of the operations that the tap sees.

``Traffic`` decides which teams an operation belongs to, records it, and follows the waits for it.
It also keeps two rules after a failure, by raising in the thread that would break them:

- A team that is *frozen* has shown its ledger to the peers, and must issue nothing more. The check
  and the entry in the ledger happen under one hold of the job's lock. So an operation is either in
  the ledger that the peers see, or is never issued.
- A rank that is *exposed* must not return from a wait, since the result may be filler.

Nothing here touches a device under the job's lock, since that blocks if the launch queue is full.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from types import FrameType

import torch
import torch.distributed as dist

from collsafe import _trace
from collsafe._protocol.ops import ANY_SOURCE, NOBODY, Channel, Op, describe
from collsafe._protocol.text import clip
from collsafe._runtime.cpython import frames
from collsafe._runtime.link_errors import link_error
from collsafe._runtime.thread_state import ThreadState
from collsafe._torch import internals
from collsafe._torch.device import devices
from collsafe._torch.groups import Group
from collsafe._torch.tap import origins, streams, strict_mode
from collsafe._torch.tap.open_ops import Batch, OpenOp, QueuedOp
from collsafe._torch.tap.queueing import Queueing
from collsafe._torch.tap.records import ProcessRecord, TeamRecord
from collsafe._torch.tap.routes import Route

__protected__ = True
__may_wait_for_device__ = True

_MAX_THREAD_NAME_LENGTH = 100

_address_of = operator.methodcaller("data_ptr")


class Traffic:
    """The tap's observer. ``tap.Observer`` says when each public method is called."""

    def __init__(self, process: ProcessRecord) -> None:
        self.process = process
        self._job = process.job
        self._backward_site = (internals.NO_BACKWARD, "")
        """The latest backward pass in a thread of autograd's, and the line that waits for it."""

    def is_filling(self) -> bool:
        ident = threading.get_ident()
        return any(record.is_filling(ident) for record in self.process.teams)

    def captured(self, group: Group) -> None:
        self.process.unseen_groups.add(group.name)

    # Before an operation is issued

    def issuing(
        self,
        route: Route,
        tensors: list[torch.Tensor],
        caller: FrameType | None,
        queueing: Queueing | None,
    ) -> OpenOp | None:
        """Record an operation, or raise if it must not be issued. None means that no team owns it.

        This runs for every operation, so the usual case is in one piece.
        """
        process = self.process
        job = self._job
        if process.world() is not dist.group.WORLD:
            return None  # The default group has been made anew, and the monitor has yet to notice.

        # Usually all teams own the operation, since it comes from their thread.
        ident = threading.get_ident()
        owners = process.teams
        for record in owners:
            if ident != record.team.thread.ident or record.shared:
                owners = self._owners_of(route, ident)
                break
        if not owners:
            if route.peer == NOBODY and not frames.is_native(threading.current_thread()):
                process.background.note(route.group, route.call, frames.site(caller))
            return None
        thread = owners[0].team.thread

        # Describe the operation.
        site, purpose = origins.find(caller)
        op = Op(route.call if queueing is None else queueing.call, site)
        op.purpose = purpose
        op.pending = True
        op.queued = queueing is not None
        op.writes_state = route.writes_parameter
        op.in_backward = internals.backward_id() != internals.NO_BACKWARD
        if ident != thread.ident:
            self._note_other_thread(op, thread)
        channel = route.group_channel
        if route.peer != NOBODY:
            channel = _message_channel(route, job.rank)

        # Note where its result lands, which is where filler would land.
        written = () if route.written is None else tensors[route.written]
        if route.is_strided:
            addresses = tuple(map(_address_of, written))
        else:
            addresses = _addresses_of_strided(written)

        # Tell the open blocks. The list is copied, since it may be another thread's.
        is_strict = job.is_strict
        for block in thread.blocks[:]:
            is_strict |= block.strict
            if block.state.discards and (written or route.alike_on):
                # A broadcast's root writes nothing, but its input is what all ranks then have.
                block.state.wrote(written or tensors, route.alike_on)
        if is_strict:
            strict_mode.check(owners, route.group, channel, op)

        open_op: OpenOp
        if queueing is None:
            open_op = OpenOp(op, channel, route.group, owners, addresses)
        else:
            open_op = self._make_queued(op, channel, route, owners, addresses, queueing)
        try:
            self._admit(open_op, owners, route.is_blocking)
        except BaseException:
            strict_mode.withdraw(process, open_op, refused=None)
            raise
        return open_op

    def _owners_of(self, route: Route, ident: int) -> tuple[TeamRecord, ...]:
        """Return the teams that own an operation of the calling thread's."""
        teams = self.process.teams
        owners = tuple([record for record in teams if record.claim(route.group_channel, ident)])
        if len(owners) < len(teams):
            self.process.unseen_groups.add(route.group.name)
        return owners

    def _note_other_thread(self, op: Op, thread: ThreadState) -> None:
        """Complete the record of an operation that this thread issues in place of ``thread``."""
        issuer = threading.current_thread()
        if not frames.is_native(issuer):
            op.thread = clip(issuer.name, _MAX_THREAD_NAME_LENGTH)
        elif not op.site:
            # Autograd's thread has none of the user's frames, so take the line that waits for it.
            # That line is the same throughout a backward pass.
            backward_id = internals.backward_id()
            known_id, site = self._backward_site
            if backward_id != known_id or not op.in_backward:
                site = frames.site(frames.of_thread(thread.ident))
                self._backward_site = (backward_id, site)
            op.site = site

    def _make_queued(
        self,
        op: Op,
        channel: Channel,
        route: Route,
        owners: Sequence[TeamRecord],
        addresses: tuple[int, ...],
        queueing: Queueing,
    ) -> QueuedOp:
        """Make the record of an operation on a device, and mark its start on the current stream."""
        device = route.queued_on
        if op.call.kind == "barrier":
            # A barrier's tensor is a dummy. It is on the current device, even if the program never
            # chose that device.
            device = self.process.backlog.device or device
        assert device is not None

        # Read in one step, since the list may be another thread's.
        innermost = owners[0].team.thread.blocks[-1:]
        timeout = innermost[0].timeout if innermost else self._job.ambient_timeout
        return QueuedOp(
            op,
            channel,
            route.group,
            owners,
            addresses,
            device=device,
            start_event=streams.current(device).record_event(),
            block_timeout=timeout,
            batch=queueing.batch,
            by_python=queueing.by_python,
        )

    def _admit(self, open_op: OpenOp, owners: Sequence[TeamRecord], is_blocking: bool) -> None:
        """Enter an operation in its teams' ledgers, or raise if one of the teams is frozen."""
        process = self.process
        job = self._job
        op = open_op.op
        with job.lock:
            for record in owners:
                # ``level`` is 0 unless a block has failed.
                if record.machine.exit.level or job.state.aborted:
                    self._stop_if_frozen(record, op)

            op.order = process.order
            process.order += 1
            if type(open_op) is QueuedOp:
                process.backlog.add(open_op)
            for record in owners:
                record.add(open_op)
            process.open_ops.being_issued.add(open_op)
            if is_blocking:
                self._begin_wait(open_op)
            if _trace.listeners:
                _trace.emit(_trace.Recorded(op.order))

    def _stop_if_frozen(self, record: TeamRecord, op: Op) -> None:
        """Raise if a team must not issue the operation. Call it with the job's lock."""
        job = self._job
        # A frozen team may still issue stand-ins.
        is_barred = record.machine.exit.is_frozen and not record.is_filling(threading.get_ident())
        if is_barred or job.state.aborted:
            raise job.stop(record.team.thread, f"stopped before {describe(op)}")

    # After it was issued

    def refused(self, open_op: OpenOp, error: BaseException) -> None:
        with self._job.lock:
            self.process.open_ops.add(open_op, work=None)
            if isinstance(open_op, QueuedOp):
                self.process.backlog.remove(open_op)
            # An operation that met a broken connection was attempted, and stays on record. Any
            # other error, such as that of a bad argument, means that it never ran.
            if not link_error(error):
                for ledger in open_op.ledgers:
                    ledger.retract(open_op.channel, open_op.op)
        strict_mode.withdraw(self.process, open_op, refused=open_op.op)
        self.waited(open_op, error)

    def issued(self, open_op: OpenOp, work: dist.Work | None) -> None:
        if isinstance(open_op, QueuedOp):
            # An operation that went into a batch is launched only when the batch ends.
            launched = [open_op] if open_op.batch is None else []
            self._note_launch(launched, work, last_issued=open_op)
            return
        with self._job.lock:
            self.process.open_ops.add(open_op, work)
        if open_op.op.awaited:  # Some kinds wait for the peers while they are being issued.
            self.waited(open_op, None)

    def launched(self, batch: Batch, work: dist.Work | None) -> None:
        self._note_launch(batch.open_ops, work, last_issued=batch.open_ops[-1])

    def _note_launch(
        self, launched: list[QueuedOp], work: dist.Work | None, last_issued: QueuedOp
    ) -> None:
        """A call into a device's backend has returned. It has launched these operations, if any."""
        process = self.process
        if launched and work is None:
            # Without a work, the backend has put them on the current stream.
            self._note_join(launched)
        with self._job.lock:
            process.open_ops.add(last_issued, None)  # From here on, only the backlog follows it.
            if launched and work is not None:
                process.backlog.launched(launched, work)
            spent = process.backlog.take_spent()
            # The call may have waited, as a barrier does, and so may have got filler. But do not
            # raise inside an open batch, which has to be closed first.
            if launched:
                self._stop_if_exposed(last_issued)
        del spent  # This frees tensors and events, which must not happen under the lock.

    def _note_join(self, queued_ops: Sequence[QueuedOp]) -> None:
        """All that is queued on the current stream from now on comes after these operations."""
        stream = streams.current(queued_ops[0].device)
        end_event = stream.record_event()
        with self._job.lock:
            self.process.backlog.joined(queued_ops, stream, end_event)

    # Waits

    def waiting(self, work: dist.Work, has_timeout: bool) -> OpenOp | None:
        process = self.process
        with self._job.lock:
            open_op = process.open_ops.find(work)
            queued_ops = process.backlog.find(work) if open_op is None else ()
            if queued_ops:
                open_op = queued_ops[0]
            self._stop_if_exposed(open_op, is_about_to_wait=True)
            if open_op is None:
                return None

            open_op.wait_has_timeout = has_timeout
            if not queued_ops:
                self._begin_wait(open_op)
            elif not has_timeout:
                # Such a wait usually only orders two streams. If it does hold the host, as that of
                # a barrier does, then these operations are what the host waits for.
                for queued in queued_ops:
                    queued.seconds_to_proof = 0.0
        return open_op

    def _begin_wait(self, open_op: OpenOp) -> None:
        """Let the monitor know what this thread blocks on. Call it with the job's lock."""
        open_op.op.awaited = True
        thread = self._job.threads.get(threading.get_ident())
        if thread is not None:
            thread.wait = open_op

    def waited(self, open_op: OpenOp | None, error: BaseException | None) -> None:
        job = self._job
        if isinstance(open_op, QueuedOp) and error is None:
            # The wait has made the current stream follow the operation, or its whole batch.
            queued_ops = [open_op] if open_op.batch is None else open_op.batch.open_ops
            if not devices.is_capturing(open_op.device):
                self._note_join(queued_ops)

        with job.lock:
            thread = job.threads.get(threading.get_ident())
            if thread is not None:
                thread.wait = None
            if open_op is not None:
                open_op.op.awaited = False
                if error is None:
                    self.process.open_ops.finish(open_op)
                else:
                    self._note_dead_link(open_op, error)
            # Ctrl-C and the like must reach the program, so no other exception may replace them.
            if error is None or isinstance(error, Exception):
                self._stop_if_exposed(open_op)

    def _note_dead_link(self, open_op: OpenOp, error: BaseException) -> None:
        """If the error is that of a connection, keep it for the teams that own the operation."""
        for record in self.process.teams:
            if record.owns(open_op) and record.dead_link is None:
                record.dead_link = link_error(error)

    def _stop_if_exposed(self, open_op: OpenOp | None, is_about_to_wait: bool = False) -> None:
        """Before or after a wait, raise if this thread must not go on. Call it with the job's lock.

        ``open_op`` is the operation that the thread waits for, if that is known.
        """
        job = self._job
        for record in self.process.teams:
            thread = record.team.thread
            block_exit = record.machine.exit
            if not (block_exit.is_exposed or thread.unwound or job.state.aborted):
                continue  # The healthy case.
            ident = threading.get_ident()
            if record.is_filling(ident) and not job.state.aborted:
                continue

            is_teams_op = open_op is not None and record.owns(open_op)
            may_read_filler = block_exit.is_exposed and (is_teams_op or thread.ident == ident)
            # A rank that was kept from issuing one operation must not then block on another. The
            # rank that owes it the second may be waiting for the first.
            may_deadlock = (
                is_about_to_wait and is_teams_op and thread.unwound and block_exit.is_frozen
            )
            was_aborted = is_teams_op and job.state.aborted
            if may_read_filler or may_deadlock or was_aborted:
                place = "" if open_op is None else f"waiting in {describe(open_op.op)}"
                raise job.stop(thread, place)


def _addresses_of_strided(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided])


def _message_channel(route: Route, rank: int) -> Channel:
    """Return the channel of a send or receive. ``rank`` is the global rank of this process."""
    group = route.group
    if route.peer == ANY_SOURCE:
        peer = ANY_SOURCE
    elif 0 <= route.peer < len(group.ranks):
        peer = group.ranks[route.peer]
    else:
        return route.group_channel  # There is no such peer, and torch is about to refuse the call.

    backend = route.group_channel.backend
    if route.call.kind == "send":
        return Channel(group.name, backend, rank, peer, route.tag)
    return Channel(group.name, backend, peer, rank, route.tag)
