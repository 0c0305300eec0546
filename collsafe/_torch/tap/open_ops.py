"""Open operations: those that were issued, and are not known to have finished."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.distributed as dist

from collsafe._protocol import timing
from collsafe._protocol.ledger import Ledger
from collsafe._protocol.ops import ANY_SOURCE, Channel, Op
from collsafe._torch import internals
from collsafe._torch.groups import Group

__protected__ = True
__may_wait_for_device__ = True


class Owner(Protocol):
    """The record of a team that an operation belongs to."""

    ledger: Ledger


@dataclass(slots=True, eq=False)
class OpenOp:
    """What this process keeps of an operation while it is open."""

    op: Op
    """The part that is in the ledgers, and that peers may be shown."""
    channel: Channel
    group: Group
    owners: Sequence[Owner]
    result_addresses: tuple[int, ...]
    """The address of each tensor that its result lands in."""
    work: dist.Work | None = None
    wait_has_timeout: bool = False
    """A wait with a timeout ends by itself, and so proves no deadlock."""
    left_ledgers_at: float | None = None
    """For a send or receive: when it was first seen to be in no ledger."""

    @property
    def ledgers(self) -> list[Ledger]:
        """The ledgers of the teams that own the operation."""
        return [owner.ledger for owner in self.owners]

    @property
    def partners(self) -> tuple[int, ...]:
        """The global ranks that may take part in it, including this one."""
        channel = self.channel
        if channel.point_to_point and channel.source != ANY_SOURCE:
            return (channel.source, channel.destination)
        return self.group.ranks


@dataclass(slots=True, eq=False, kw_only=True)
class QueuedOp(OpenOp):
    """An open operation that runs on a device's stream."""

    device: torch.device
    start_event: torch.Event
    """The device reaches this event when all that was queued before the operation has run."""
    issued_at: float = field(default_factory=time.monotonic)
    batch: Batch | None
    by_python: bool
    """Whether the program is handed its work, so that the tap will see a wait for it."""
    block_timeout: float | None
    """The timeout of the block that issued the operation. It still applies after that block."""
    end_marker: torch.Event | dist.Work | None = None
    """The event or work that shows whether the operation has finished.

    Without a marker, its end shows only when a later operation of its channel has finished.
    """
    seconds_to_proof: float = 0.0
    """How long the host must have waited for the device, to prove that it waits for this operation.

    A wait for the device does not tell which stream it is for. This is zero where such a wait is
    taken to cover the operation, some seconds if the operation may be on another stream, and
    infinite while nothing waits for it.
    """


@dataclass(eq=False)
class Batch:
    """Operations that a backend holds back and launches together, as for ``batch_isend_irecv``."""

    device: torch.device
    open_ops: list[QueuedOp] = field(default_factory=list)


class OpenOps:
    """The open operations on the host, and all that are being issued. Use it with the job's lock.

    The table holds the operations' works. Gloo needs that too: a send or receive whose work is
    dropped half-way wedges its connection.
    """

    def __init__(self) -> None:
        self.being_issued: set[OpenOp] = set()
        """The operations for which the call into torch has yet to return."""
        self._by_work_id: dict[int, OpenOp] = {}
        """The other open operations, oldest first."""

    def __iter__(self) -> Iterator[OpenOp]:
        """Iterate over a copy, so that operations may finish meanwhile."""
        return iter([*self._by_work_id.values(), *self.being_issued])

    def add(self, open_op: OpenOp, work: dist.Work | None) -> None:
        """The call that issues an operation is over. Without a work, there is nothing to follow."""
        self.being_issued.discard(open_op)
        # A work keeps its tensors alive. So each new operation drops the oldest, if that is done.
        if self._by_work_id:
            oldest = next(iter(self._by_work_id.values()))
            if oldest.work is not None and oldest.work.is_completed():
                self.finish(oldest)

        if work is None:
            open_op.op.pending = False
        else:
            open_op.work = work
            self._by_work_id[id(work)] = open_op

    def find(self, work: dist.Work) -> OpenOp | None:
        return self._by_work_id.get(id(work))

    def finish(self, open_op: OpenOp) -> None:
        """Take an operation as finished, and let go of its work."""
        work = open_op.work
        open_op.work = None
        open_op.op.pending = False
        if work is None:
            return
        # The work may be missing, since a job that closes during a wait starts an empty table.
        self._by_work_id.pop(id(work), None)
        if open_op.channel.source == ANY_SOURCE and open_op.group.ranks and work.is_completed():
            _resolve_source(open_op, work)

    def finish_all(self, is_chosen: Callable[[OpenOp], bool]) -> None:
        """Take the chosen operations as finished, whatever their works say."""
        for open_op in list(self._by_work_id.values()):
            if is_chosen(open_op):
                self.finish(open_op)

    def prune(self) -> None:
        """Let go of the works that have finished, and with them of their tensors."""
        if self._by_work_id:
            self.finish_all(_has_finished)

    def forget_unwaited_messages(self) -> None:
        """Let go of the sends and receives that were matched long ago, but never waited for.

        Gloo shows a send as finished only once it has been waited for. But one that has left the
        ledgers was matched, and after some time it is taken to be over. Call this regularly.
        """
        now = time.monotonic()
        for open_op in list(self._by_work_id.values()):
            if open_op.op.awaited or not open_op.channel.point_to_point:
                continue
            if open_op.left_ledgers_at is None:
                if not _is_in_a_ledger(open_op):
                    open_op.left_ledgers_at = now
            elif now - open_op.left_ledgers_at > timing.FORGET_SEND_AFTER:
                self.finish(open_op)


def _has_finished(open_op: OpenOp) -> bool:
    return open_op.work is not None and open_op.work.is_completed()


def _is_in_a_ledger(open_op: OpenOp) -> bool:
    positions = (ledger.position(open_op.channel, open_op.op) for ledger in open_op.ledgers)
    return any(position is not None for position in positions)


def _resolve_source(receive: OpenOp, work: dist.Work) -> None:
    """Tell the ledgers which rank a finished receive from any source has heard from."""
    ranks = receive.group.ranks
    source = internals.source_of(work)
    if 0 <= source < len(ranks):
        for ledger in receive.ledgers:
            ledger.resolve_source(receive.channel, receive.op, ranks[source])
