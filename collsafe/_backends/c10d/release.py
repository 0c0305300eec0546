"""Make sure that a thread which is about to be released does not run on with what released it."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ... import _settings
from ..._protocol import exceptions, report
from ..._protocol.messages import Verdict
from ..._protocol.ops import describe
from .. import ending, frames
from ..interrupt import interrupt
from . import internals
from .sight import blocked_on

if TYPE_CHECKING:
    from .team import StoreTeam

LEEWAY = 1.0
"""How long an exposed thread may run before it is interrupted wherever it is."""


def secure(team: StoreTeam, overdue: bool) -> bool:
    """Whether the thread is now sure to raise before it can see filler. Call it with the session's lock.

    A thread that is running is left to reach a wait, an operation or the exit, where raising harms nothing.
    """
    strand = team.strand
    if strand.leaving or strand.flight is not None:
        return True
    ops = blocked_on(team, frames.of_thread(strand.ident))
    if not (ops or overdue):
        return False
    place = f"waiting in {describe(ops[-1][1].call)}" if ops else ""
    return interrupt(strand.ident, lambda: team.exposed and not strand.is_unwinding, lambda: strand.unwind(place))


def has_open_operations(team: StoreTeam) -> bool:
    queued = team.strand.last_queued
    on_host = any(team.ledger in flight.ledgers for flight in team.session.flights)
    return on_host or (queued is not None and team.ledger.position(*queued) is not None)


def end_strand(team: StoreTeam, verdict: Verdict) -> None:
    """The job is over: see that the thread raises, or failing that, that the process ends."""
    session, strand = team.session, team.strand
    with session.lock:
        session.flights.prune()
        named = any(team.rank in cause.ranks for cause in verdict.causes if report.is_diagnosis(cause))
        blocked = bool(blocked_on(team, frames.of_thread(strand.ident)))
        open_in_block = bool(strand.blocks) and has_open_operations(team)
        urgent = named or blocked or open_in_block or strand.leaving or strand.must_hear
        # A rank that is busy with work of its own, a checkpoint perhaps, may finish it.
        if not urgent and not strand.blocks:
            return
        patience = max(_settings.grace(), 0 if urgent else strand.blocks[-1][1].timeout)
        if urgent and strand.flight is None:
            interrupt(
                strand.ident,
                lambda: not (strand.told.is_set() or strand.is_unwinding),
                lambda: session.stop(strand, ""),
            )
    text = f"collsafe: {type(exceptions.build(verdict, exits=False)).__name__}: {report.render(verdict)}"
    ending.end_unless(strand.told, strand.ident, patience, f"rank {team.rank} could not be made to raise this", text)


def mark_weight_writers(team: StoreTeam) -> None:
    """Flag the open operations whose result lands in a parameter or optimizer state of an open block's target."""
    flights = [flight for flight in team.session.flights if flight.addresses]
    if not flights:
        return
    weights = (tensor for _, block in team.strand.blocks for tensor in block.state.weights())
    storages = (tensor.untyped_storage() for tensor in _plain(weights))
    spans = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
    starts = [start for start, _ in spans]
    for flight in flights:
        for address in flight.addresses:
            index = bisect.bisect_right(starts, address) - 1
            flight.op.writes_state |= index >= 0 and address < spans[index][1]


def _plain(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter)
    return [each for each in tensors if type(each) in plain and each.layout is torch.strided and not each.is_meta]


class SavedBuffers:
    """DDP broadcasts straight into a module's buffers. They are copied only when filler is about to flow."""

    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def save(self, team: StoreTeam) -> None:
        buffers = [buffer for _, block in team.strand.blocks for buffer in block.state.buffers()]
        for frame in frames.walk(frames.of_thread(team.strand.ident)):
            if frame.f_code.co_name == internals.DDP_BUFFER_SYNC:  # The block need not have that DDP as its target.
                buffers += frame.f_locals["self"].buffers()
        distinct = {id(buffer): buffer for buffer in _plain(buffers)}
        self._copies = [(buffer, _copy_now(buffer)) for buffer in distinct.values()]

    def restore(self) -> None:
        copies, self._copies = self._copies, []
        with torch.inference_mode():  # Which may write to tensors of either mode.
            for buffer, copy in copies:
                # An expanded buffer cannot be written to, and so it cannot have changed either.
                if all(stride or size <= 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True)):
                    buffer.copy_(copy)


def _copy_now(buffer: torch.Tensor) -> torch.Tensor:
    # The buffer's own stream is held up by the very collective that will overwrite it.
    aside = torch.cuda.stream(torch.cuda.Stream(buffer.device)) if buffer.is_cuda else contextlib.nullcontext()
    with aside:
        return buffer.detach().to("cpu", copy=True)
