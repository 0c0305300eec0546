"""The operations that are queued on a device, and are not known to have finished.

The host does not see when such an operation ends, so the monitor asks the device. What it asks
about is the operation's *end marker*. At first that is the backend's work. Once a stream has
*joined* the operation, so that it runs on only after it, the marker is an event on that stream.

The operations of a channel finish in order. So when one has finished, all before it have too, and
not every operation needs to keep a marker.

An operation whose link has failed never counts as finished, whatever its marker says. So all that
is queued behind it stays suspect.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from collsafe._protocol import timing
from collsafe._protocol.ledger import MAX_OPS, Ledger
from collsafe._protocol.messages import Broken
from collsafe._protocol.ops import Channel, describe
from collsafe._torch import groups, internals
from collsafe._torch.device import captures, cuda, devices, settings
from collsafe._torch.tap.open_ops import QueuedOp

__protected__ = True
__may_wait_for_device__ = True

_DEFAULT_STREAM_ID = 0
_TIMEOUT = "TIMEOUT"
_MARGIN_SHARE_OF_TIMEOUT = 0.05

_Entry = tuple[QueuedOp, torch.Event | dist.Work | None]
"""An operation with the end marker that it had, for use outside the lock.

It is a plain tuple because each poll makes one for every operation, while it holds the lock.
"""


class Backlog:
    """A queue of unfinished operations for each channel.

    Call every method with the job's lock, except ``poll``.
    """

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._lock = lock
        self.device: torch.device | None = None
        """The device that the process has used last. Before any use it is a guess, or None."""
        self.devices_by_group: dict[str, torch.device] = {}
        """Where each group's operations have run. A backend has a communicator for each device."""
        self.failures: dict[Channel, Broken] = {}
        """The errors that backends have found on links. The dict is replaced, never altered."""
        self.joined_streams: set[torch.Stream] = set()
        """The streams that have ever joined an operation."""
        self.finished_count = 0
        """How many operations were seen to finish. A change shows that the device is moving."""
        self.holds_device = False
        """Whether the device has come to an operation that has not finished.

        Only the monitor asks the device this.
        """
        self._queues: dict[Channel, deque[QueuedOp]] = {}
        self._by_work_id: dict[int, Sequence[QueuedOp]] = {}
        self._spent: list[object] = []
        """Works, events and operations that are no longer needed. See ``take_spent``."""
        self._take_count = 0
        self._is_stale = False
        """Whether a graph capture has kept the last poll from asking the device."""

    def __iter__(self) -> Iterator[QueuedOp]:
        """Iterate over a copy, so that the queues may change meanwhile."""
        return iter([queued for queue in self._queues.values() for queued in queue])

    def use_device(self, device: torch.device) -> None:
        if device != self.device:
            captures.follow(device)
            settings.free_the_gil_in_compiled_launches()
            self.device = device

    def device_of(self, group_name: str) -> torch.device | None:
        """Return the device on which the group's next operation is to be expected."""
        return self.devices_by_group.get(group_name, self.device)

    # For the threads that issue operations

    def add(self, queued: QueuedOp) -> None:
        """Append an operation that is about to be issued, also to its batch if it has one."""
        if queued.device != self.device:
            self.use_device(queued.device)
        if queued.op.call.kind != "barrier":  # A barrier's device is only this backlog's guess.
            self.devices_by_group[queued.channel.group] = queued.device
        batch = queued.batch
        if batch is not None:
            batch.open_ops.append(queued)
            queued.op.order = batch.open_ops[0].op.order  # A batch runs as one operation.
        queue = self._queues.get(queued.channel)
        if queue is None:
            queue = deque()
            self._queues[queued.channel] = queue
        queue.append(queued)
        if len(queue) > MAX_OPS:
            self._retire(queue.popleft())

    def remove(self, queued: QueuedOp) -> None:
        """Take back an operation that torch has refused."""
        queue = self._queues.get(queued.channel)
        if queue is not None and queued in queue:
            queue.remove(queued)
        if queued.batch is not None and queued in queued.batch.open_ops:
            queued.batch.open_ops.remove(queued)

    def launched(self, queued_ops: Sequence[QueuedOp], work: dist.Work) -> None:
        """The backend has launched these operations, and ``work`` tells when they end."""
        self._by_work_id[id(work)] = queued_ops
        for queued in queued_ops:
            queued.end_marker = work
            if queued.op.in_backward:
                queued.seconds_to_proof = 0.0
            elif queued.by_python:
                queued.seconds_to_proof = math.inf  # Until the tap sees the program wait for it.
            else:
                queued.seconds_to_proof = timing.OTHER_STREAM  # A wait for it may go unseen.

            # A work keeps its tensors alive, and a host that runs ahead would hold those of a whole
            # step. The oldest marker and the latest are enough to tell whether the channel is
            # stuck. So drop the marker before the latest, unless it is the oldest or the program
            # has yet to wait for it. (``QueuedOp`` explains ``seconds_to_proof``.)
            queue = self._queues.get(queued.channel)
            if queue is None or len(queue) <= 2:
                continue
            previous = queue[-2]
            if isinstance(previous.end_marker, dist.Work) and previous.seconds_to_proof < math.inf:
                older_indices = range(len(queue) - 2)
                if any(queue[index].end_marker is not None for index in older_indices):
                    self._drop_end_marker(previous)

    def find(self, work: dist.Work) -> Sequence[QueuedOp]:
        """Return the operations that a work stands for: one, those of a batch, or none."""
        return self._by_work_id.get(id(work), ())

    def joined(
        self, queued_ops: Sequence[QueuedOp], stream: torch.Stream, end_event: torch.Event
    ) -> None:
        """All that is queued on ``stream`` from ``end_event`` on waits for these operations."""
        self.joined_streams.add(stream)
        for queued in queued_ops:
            if queued.end_marker is not None:
                self._drop_end_marker(queued)
            queued.end_marker = end_event
            if queued.op.in_backward or stream.stream_id == _DEFAULT_STREAM_ID:
                queued.seconds_to_proof = 0.0
            else:
                queued.seconds_to_proof = timing.OTHER_STREAM

    def _retire(self, queued: QueuedOp) -> None:
        """An operation has left its queue."""
        self._drop_end_marker(queued)
        self._spent.append(queued)  # It holds its start event.

    def _drop_end_marker(self, queued: QueuedOp) -> None:
        marker = queued.end_marker
        queued.end_marker = None
        if marker is not None:
            self._by_work_id.pop(id(marker), None)
            self._spent.append(marker)

    def take_spent(self) -> list[object]:
        """Hand over what is no longer needed, to be dropped without the job's lock.

        Dropping a work frees tensors, and dropping an event calls the driver. Either can block on a
        lock that a thread holds while it waits for the device. So while any operation is
        unfinished, only a thread that issues operations drops them, and the monitor does not.
        """
        spent = self._spent
        self._spent = []
        self._take_count += 1
        return spent

    # For the monitor

    def poll(self, is_users_thread: bool = False) -> None:
        """Ask the device what has finished, and take that out of the queues.

        Call it without the job's lock, so that issuing an operation never waits for a query.
        """
        self.holds_device = False
        if not (self._queues or self._spent) or self.device is None:
            return

        with captures.held_off() as may_query:
            self._is_stale = not may_query
            if not may_query:
                return
            # Without this, the queries below would make this thread set up device 0. The user's
            # thread has a current device already, which must stay as it is.
            if not is_users_thread:
                torch.accelerator.set_device_index(self.device.index)
            with self._lock:
                queue_copies = self._copy_queues()
                take_count = self._take_count

            last_finished = [_last_finished(entries) for entries in queue_copies]
            # Look for errors second, since a backend notes an error before the device goes on.
            failures = dict(filter(None, map(_failure, queue_copies, last_finished)))
            if not is_users_thread:
                self.holds_device = any(map(_has_begun_next, queue_copies, last_finished))

            with self._lock:
                if failures:
                    self._note_failures(failures)
                self._finish(last_finished)
                if take_count != self._take_count:
                    self._spent.append(queue_copies)  # They may have the last references by now.
                del queue_copies, last_finished
                # With the queues empty, no collective holds up the device. Only then is it safe
                # for this thread to drop anything.
                spent = [] if self._queues else self.take_spent()
            del spent  # Without the lock, and while no capture can begin.

    def _copy_queues(self) -> list[list[_Entry]]:
        return [
            [(queued, queued.end_marker) for queued in queue] for queue in self._queues.values()
        ]

    def _finish(self, last_finished: Sequence[QueuedOp | None]) -> None:
        for queued in last_finished:
            if queued is not None and queued.channel not in self.failures:
                self._finish_up_to(queued)

    def _note_failures(self, failures: dict[Channel, Broken]) -> None:
        self.failures = failures | self.failures
        for channel in failures:
            for queued in self._queues.get(channel, ()):
                queued.seconds_to_proof = 0.0  # The job must end, whether or not anything waits.

    def failed(self) -> list[tuple[QueuedOp, Broken]]:
        """Return the oldest operation of each channel whose link has failed, with that error."""
        return [
            (self._queues[channel][0], failure)
            for channel, failure in self.failures.items()
            if self._queues.get(channel)
        ]

    def _finish_up_to(self, last: QueuedOp) -> None:
        queue = self._queues.get(last.channel, deque())
        while queue and queue[0].op.order <= last.op.order:
            self._retire(queue.popleft())
            self.finished_count += 1
        if not queue:
            self._queues.pop(last.channel, None)

    def unfinished(self, ledger: Ledger) -> list[QueuedOp]:
        """Return the operations that best show what a team's device is stuck on, oldest first.

        For each channel, those are the oldest and the latest operation that are known to be
        unfinished, and the latest that something waits for. The list is empty while the device
        cannot be asked.
        """
        if self._is_stale:
            return []
        chosen: set[QueuedOp] = set()
        for queue in self._queues.values():
            of_team = [queued for queued in queue if ledger in queued.ledgers]
            # An operation with no marker may have finished unnoticed, unless it is being issued.
            known = [
                queued for queued in of_team if queued.end_marker is not None or queued.op.pending
            ]
            waited_for = [queued for queued in known if queued.seconds_to_proof < math.inf]
            chosen.update(known[:1], known[-1:], waited_for[-1:])
        return sorted(chosen, key=lambda queued: queued.op.order)


def _last_finished(entries: Sequence[_Entry]) -> QueuedOp | None:
    """Return the latest operation of one channel that the device shows as finished."""
    if not entries:
        return None
    # After a wait for the device all has finished, and one query shows that. It must be of an
    # event, since a work whose link has failed also counts as completed.
    latest, marker = entries[-1]
    if marker is not None and not isinstance(marker, dist.Work) and devices.has_finished(marker):
        return latest

    last = None
    for queued, end_marker in entries:
        if end_marker is None:
            continue
        if not devices.has_finished(end_marker):
            break
        last = queued
    return last


def _failure(
    entries: Sequence[_Entry], last_finished: QueuedOp | None
) -> tuple[Channel, Broken] | None:
    """Return the error of one channel's link, if its backend has found one."""
    if not entries:
        return None
    oldest, _ = entries[0]
    kind = groups.error_of(oldest.channel.group, oldest.device.type)
    for queued, end_marker in entries:
        if kind is None and queued is last_finished and isinstance(end_marker, dist.Work):
            kind = internals.error_of_work(end_marker)

    if kind is None or is_tolerated(kind):
        return None
    text = f"{oldest.channel.backend} reports {kind} for the {describe(oldest.op)}"
    return oldest.channel, Broken(text, timed_out=kind == _TIMEOUT, site=oldest.op.site)


def is_tolerated(error_kind: str) -> bool:
    """Whether the error is a timeout, and the user has asked torch to ignore timeouts."""
    return error_kind == _TIMEOUT and cuda.watchdog_is_off()


def _has_begun_next(entries: Sequence[_Entry], last_finished: QueuedOp | None) -> bool:
    """Whether the device has come to the first unfinished operation of one channel."""
    for queued, _ in entries:
        if last_finished is None or queued.op.order > last_finished.op.order:
            return devices.has_finished(queued.start_event)
    return False


def expiring_timeout(queued: QueuedOp) -> float:
    """Return the group's own timeout if this operation is about to exceed it, and otherwise zero.

    The backend's watchdog would then end the process, with no word of the cause. The watchdog
    counts from when the operation was issued, whether or not anything waits for it.
    """
    age = time.monotonic() - queued.issued_at
    if queued.block_timeout is None or cuda.watchdog_is_off():
        return 0
    group_timeout = groups.timeout_of(queued.channel.group, queued.device.type)
    margin = max(timing.GROUP_TIMEOUT_MARGIN, _MARGIN_SHARE_OF_TIMEOUT * group_timeout)
    margin = min(margin, group_timeout / 2)
    if age >= group_timeout - margin:
        return group_timeout
    return 0
