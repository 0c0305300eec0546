"""The state of an exposed rank just before filler flows.

A *baseline* has copies of the buffers and of the tensors that filler lands in, which are put back
afterwards. On a device it also has checksums of the weights and the optimizers' state. Those
tensors cannot be put back, but a change to them is noticed. This folder's ``__init__.py`` defines
the terms.

The checksums are needed because an interrupt stops the host, but not the work that the host has
queued on its device. That work runs once the stand-ins arrive, and nobody can list it. So the
device is read while the first unmatched collective, the *blocker*, holds it up, and again when it
has drained.

That first read can hang: another thread may wait for the device with the driver's lock, or no
stream may be free. The read is then given up, and the baseline is *unread*. See ``witness.py``.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from collsafe import _settings
from collsafe._protocol import timing
from collsafe._protocol.messages import Fact
from collsafe._protocol.ops import describe
from collsafe._runtime.block import Block, Learned
from collsafe._runtime.cpython import frames
from collsafe._torch import internals, survey
from collsafe._torch.device import captures, devices, memory
from collsafe._torch.tap.open_ops import QueuedOp
from collsafe._torch.tap.records import TeamRecord

__protected__ = True
__may_wait_for_device__ = True

_SAMPLE_BYTES = 1024 * 1024
"""How much of an untrained tensor is compared. Frozen weights can fill most of a device."""


class _Copy(NamedTuple):
    buffer: torch.Tensor
    bytes_on_host: torch.Tensor


class _Checksum(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    name: str
    byte_limit: int | None
    """None for a tensor that is trained, which is read whole."""
    value: int | None
    """None if the tensor had no memory."""


@dataclass
class _Contents:
    """What has been read."""

    copies: list[_Copy] = field(default_factory=list)
    checksums: list[_Checksum] = field(default_factory=list)


class _GivenUp(Exception):
    """Ends the reading thread once nobody waits for its result."""


class Baseline:
    """Reads a rank's state when it is constructed, and later puts that state back or compares it.

    Make a baseline with the job's lock, and hold back the stand-ins until it ``is_settled``. A
    device is read in a thread of its own, since such a read may never return.
    """

    def __init__(self, record: TeamRecord, tainted_from: int, on_done: Callable[[], None]) -> None:
        """``tainted_from`` is the order of the first operation that filler can reach.

        ``on_done`` is called from the reading thread when that ends, if one is needed.
        """
        self._team = record.team
        self._backlog = record.process.backlog
        blocks = self._team.thread.blocks

        tainted = _tainted_operations(record, tainted_from)
        self._blocker = tainted[0] if tainted else None
        self.result_addresses = {
            address for queued in tainted for address in queued.result_addresses
        }
        """Where on the device the results land that filler can reach."""
        self._may_be_broadcast = not tainted or any(
            queued.op.call.kind == "broadcast_" for queued in tainted
        )
        self._left_out: list[Container[int]] = [blocks[-1].state.ignored()] if blocks else []
        """The ids of the tensors that may change."""

        self._contents: _Contents | None = None
        """None while the baseline is unread."""
        self._reader: threading.Thread | None = None
        self._is_done = False
        self._is_at_blocker = False
        self._last_look_at = time.monotonic()
        self._seconds_without_progress = 0.0
        self._finished_count = self._backlog.finished_count

        buffers = self._buffers_to_copy()
        self._earlier_values: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Outputs that the block has copied itself, each with that copy."""
        self._uncopied_outputs: set[StorageWeakRef] = set()
        """The memory of the other outputs."""
        addresses = self.result_addresses | _addresses_on_host(record, tainted_from)
        for block in reversed(blocks):  # So that the oldest values are put back last.
            for output, before in block.state.outputs_at(addresses):
                if before is None:
                    buffers.append(output)
                    self._uncopied_outputs.add(StorageWeakRef(output.untyped_storage()))
                else:
                    self._earlier_values.append((output, before))

        if self._blocker is None and all(buffer.device.type == "cpu" for buffer in buffers):
            self._contents = _Contents([_Copy(buffer, memory.copy(buffer)) for buffer in buffers])
            self._is_done = True
            return

        weights = []
        if tainted and blocks:
            weights = [weight for block in blocks for weight in block.state.weights()]
            self._left_out.append(blocks[-1].state.replaceable())
        self._reader = threading.Thread(
            target=self._run_reader,
            args=(buffers, weights, on_done),
            name="collsafe-read",
            daemon=True,
        )
        self._reader.start()

    def _buffers_to_copy(self) -> list[torch.Tensor]:
        """Return the buffers that filler may reach, each once.

        DDP broadcasts straight into a module's buffers, and a forward pass writes to them.
        """
        thread = self._team.thread
        buffers: list[torch.Tensor] = []
        for block in thread.blocks:
            buffers.extend(filter(survey.is_plain, block.state.buffers()))

        if self._blocker is not None:
            # Memory that the block has taken since it began may have no value yet, because the
            # write is queued behind the blocker. Then there is none to put back.
            older = _addresses_of_older_buffers(thread.blocks)
            buffers = [buffer for buffer in buffers if buffer.untyped_storage().data_ptr() in older]

        # A DDP that is broadcasting its buffers just now need not be the target of any block.
        for frame in frames.walk(frames.of_thread(thread.ident)):
            if frame.f_code.co_name == internals.DDP_BUFFER_SYNC:
                buffers.extend(filter(survey.is_plain, frame.f_locals["self"].buffers()))

        by_id = {id(buffer): buffer for buffer in buffers}
        return list(by_id.values())

    # In the monitor's thread

    def is_settled(self) -> bool:
        """Whether the stand-ins may be issued: all has been read, or the read has been given up.

        Until the device comes to the blocker, the read is given up only after the grace period has
        passed without progress. At the blocker the patience is shorter, since a read that hangs
        there will go on hanging. Call this with the job's lock.
        """
        now = time.monotonic()
        # Count at most one tick, since a pause of the whole process is not the reader's fault.
        self._seconds_without_progress += min(now - self._last_look_at, timing.TICK)
        self._last_look_at = now
        if self._finished_count != self._backlog.finished_count:
            self._seconds_without_progress = 0.0
            self._finished_count = self._backlog.finished_count

        patience = timing.READ_WAIT if self._is_at_blocker else _settings.latest.grace
        if self._seconds_without_progress > patience:
            self._is_done = True
        return self._is_done

    # In the reading thread

    def _run_reader(
        self, buffers: list[torch.Tensor], weights: list[torch.Tensor], on_done: Callable[[], None]
    ) -> None:
        contents = None
        with contextlib.suppress(Exception):  # Whatever the reason, the baseline is then unread.
            contents = self._read(buffers, weights)
        with self._team.job.lock:
            # If the read was given up, filler is flowing already, and may be in what was read.
            if not self._is_done:
                self._contents = contents
                self._is_done = True
        on_done()

    def _read(self, buffers: list[torch.Tensor], weights: list[torch.Tensor]) -> _Contents:
        """Copy the buffers, and take checksums of all else that the process has learned.

        The references to the tensors that are found must be gone before the reading counts as
        done. They are local to this method for that reason.
        """
        if self._blocker is None:
            watched = []
            device = next(buffer.device for buffer in buffers if not buffer.is_cpu)
        else:
            watched = [
                entry
                for entry in survey.everything(weights, self.result_addresses)
                if not self._may_change(entry.tensor)
            ]
            device = self._blocker.device
        contents = _Contents()
        if not (buffers or watched):
            return contents
        self._switch_to_free_stream(device)

        for buffer in buffers:
            contents.copies.append(_Copy(buffer, memory.copy(buffer)))
            self._note_reading()

        copied_ids = {id(buffer) for buffer in buffers}
        for entry in watched:
            if id(entry.tensor) in copied_ids:
                continue
            byte_limit = byte_limit_for(entry)
            value = memory.checksum(entry.tensor, byte_limit, self._note_reading)
            reference = weakref.ref(entry.tensor)
            contents.checksums.append(_Checksum(reference, entry.name, byte_limit, value))
        return contents

    def _may_change(self, tensor: torch.Tensor) -> bool:
        """Whether the user has said to ignore the tensor, or the step's discard will replace it."""
        return any(id(tensor) in ids for ids in self._left_out)

    def _switch_to_free_stream(self, device: torch.device) -> None:
        """Wait until the device has come to the blocker, and take a stream that is not held up."""
        torch.accelerator.set_device_index(device.index)
        while self._blocker is not None and not _has_reached(self._blocker.start_event):
            self._pause()
        with self._team.job.lock:
            self._is_at_blocker = True
            self._seconds_without_progress = 0.0

        ends: dict[torch.Stream, torch.Event] = {}
        next_try_at = time.monotonic()
        while True:
            if time.monotonic() >= next_try_at:
                stream = devices.new_stream(device)
                ends[stream] = stream.record_event()  # This may hang, so it must hold no lock.
                next_try_at = time.monotonic() + timing.STREAM_WAIT
            for stream, end in ends.items():
                if _has_reached(end):
                    torch.accelerator.set_stream(stream)
                    return
            self._pause()

    def _pause(self) -> None:
        if self._is_done:
            raise _GivenUp
        time.sleep(timing.SOON)

    def _note_reading(self) -> None:
        if self._is_done:
            raise _GivenUp
        self._note_progress()

    def _note_progress(self) -> None:
        """Keep a long read from being given up, or from being taken for a stall of this rank."""
        with self._team.job.lock:
            self._seconds_without_progress = 0.0
            self._team.thread.moves += 1

    # In the thread of the blocks, before it reports

    def doubts(self, block: Block, own_facts: Collection[Fact]) -> set[Learned]:
        """Return the kinds of tensor in which filler may end up unnoticed."""
        if self._contents is not None:
            return set()
        kinds = {Learned.BUFFERS} if self._blocker is None else set(Learned)
        if self._blocker is not None and self._blocker.op.order < block.start:
            return kinds  # The block knows nothing of what was queued before it began.
        return kinds - block.state.accounts_for(own_facts, self._may_be_broadcast)

    # In the thread of the blocks, once the device has drained

    def restore(self) -> None:
        """Put the buffers back, except any whose memory has been freed or resized since."""
        if self._reader is not None:
            # A reader that was given up can end by now. It must not read what the discard frees.
            self._reader.join(timing.READ_WAIT)
        with torch.inference_mode():  # This mode may write to tensors of either mode.
            for buffer, bytes_on_host in self._contents.copies if self._contents else ():
                view = memory.bytes_of(buffer)
                if len(view) == len(bytes_on_host):
                    memory.write(view, bytes_on_host)
            for output, before in self._earlier_values:
                if len(memory.bytes_of(output)) and 0 not in output.stride():
                    output.copy_(before)

    def damage(self, block: Block) -> str | None:
        """Return why this rank's state cannot be trusted, or None if it can.

        ``block`` is the one that has failed. The thread may have been in one further inside when
        the baseline was made, such as the vote on an update, which knows nothing of the step.
        """
        self._left_out += (block.state.ignored(), block.state.replaceable())
        rank = self._team.rank
        if self._contents is None:
            output = self._output_in_use()
            if output is None:
                return None
            return (
                f"the device of rank {rank} could not be read while it waited, so a tensor of "
                f"shape {list(output.shape)} that a collective wrote to cannot be put back. "
                "Pass it in restore= or ignore=, or keep no reference to it"
            )
        if self._blocker is None:
            return None  # Nothing was queued behind filler, and no checksums were taken.

        op = self._blocker.op
        for checksum in self._contents.checksums:
            if self._is_damaged(checksum):
                return (
                    f"rank {rank} had queued a write to {checksum.name} behind the {describe(op)} "
                    f"at {op.site or 'an unknown line'}, which the failure left unmatched, "
                    "and its device has run that write on zeros in place of the data. "
                    "Give collsafe.agreed the model and its optimizer, "
                    "or move the write to after the block"
                )
        return None

    def _output_in_use(self) -> torch.Tensor | None:
        """Return a tensor that filler has landed in, has no copy, and is still the program's."""
        if all(reference.expired() for reference in self._uncopied_outputs):
            return None
        self._backlog.poll()  # The works of the finished operations hold their tensors.
        gc.collect()
        tensors: list[torch.Tensor] = survey.instances(torch.Tensor)
        for tensor in tensors:
            if self._may_change(tensor) or not survey.is_plain(tensor):
                continue
            if StorageWeakRef(tensor.untyped_storage()) not in self._uncopied_outputs:
                continue
            # What autograd has computed belongs to the failed step.
            if survey.is_leaf(tensor) and len(memory.bytes_of(tensor)):
                return tensor
        return None

    def _is_damaged(self, before: _Checksum) -> bool:
        """Whether a tensor has changed since its checksum was taken, and is still in use."""
        tensor = before.tensor()
        if tensor is None or before.value is None or self._may_change(tensor):
            return False
        value = memory.checksum(tensor, before.byte_limit, self._note_progress)
        if value is None or value == before.value:
            return False

        is_trained = before.byte_limit is None
        if is_trained:
            return True
        # A buffer that the step made is of no concern once the discard has put the old buffer in
        # its place. A new search then no longer finds the step's buffer.
        return any(entry.tensor is tensor for entry in survey.everything((), ()))


def byte_limit_for(entry: survey.Found) -> int | None:
    """Return how much of a tensor is compared, or None for all of it."""
    return None if entry.is_trained else _SAMPLE_BYTES


def _has_reached(event: torch.Event) -> bool:
    with captures.held_off() as may_query:
        return may_query and event.query()


def _tainted_operations(record: TeamRecord, tainted_from: int) -> list[QueuedOp]:
    """Return the team's operations on the device that filler can reach, oldest first."""
    tainted = [
        queued
        for queued in record.process.backlog
        if record.owns(queued) and queued.op.order >= tainted_from
    ]
    return sorted(tainted, key=lambda queued: queued.op.order)


def _addresses_on_host(record: TeamRecord, tainted_from: int) -> set[int]:
    """Return the result addresses of the team's operations on the host that filler can reach."""
    return {
        address
        for open_op in record.process.open_ops
        if record.owns(open_op) and open_op.op.order >= tainted_from
        for address in open_op.result_addresses
    }


def _addresses_of_older_buffers(blocks: Sequence[Block]) -> set[int]:
    """Return the address of each storage that held a buffer when one of the blocks began."""
    addresses = set()
    for block in blocks:
        for storage_or_tensor in block.older:
            if isinstance(storage_or_tensor, torch.UntypedStorage):
                addresses.add(storage_or_tensor.data_ptr())
            elif torch.is_tensor(storage_or_tensor):
                for part in survey.parts(storage_or_tensor):
                    addresses.add(part.untyped_storage().data_ptr())
    return addresses
