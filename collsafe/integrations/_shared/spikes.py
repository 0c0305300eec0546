"""A guard's watch for spikes, in this rank's losses and in the norm of the gradient.

Its values are read with the checks for NaN, in their queue. Those of a whole step are judged by the
history from before that step. Once the step has passed, the highest of them joins the history. So a
loss that comes once in each window is normal, however many micro-batches a window has.
"""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from collsafe import finite
from collsafe._batches.unchecked import is_checked
from collsafe._frameworks import engine_gradients
from collsafe._kept import notes
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.spikes.memory import Memory, log_rise
from collsafe._settings import log
from collsafe._step import targets
from collsafe._torch.device import transfers
from collsafe.errors import SpikeError
from collsafe.integrations._shared.check_queue import CheckQueue
from collsafe.integrations._shared.evidence import Inputs
from collsafe.integrations._shared.options import Options
from collsafe.spikes import error_for

CHECKPOINT_KEY = "collsafe_spikes"

# The names of the histories. That of the step stays empty, and only counts the spikes.
_STEP = "the step"
_LOSS = "the loss"
_LOSS_PER_TOKEN = "the loss per token"
_NORM = "the gradient's norm"
_ROWS_OF_BATCH = "the rows of a batch"
_ROWS_OF_STEP = "the rows of a step"

_MAX_RANKS_SAVED = 64


class Divisors(NamedTuple):
    """What a trainer may have divided a micro-batch's loss by."""

    batches: int = 1
    """The number of micro-batches in the window."""
    tokens: Any = None
    """The number of supervised tokens in the window, if the trainer has counted them."""


class SpikeWatch:
    """One rank's watch over one loop. It does nothing unless the options name ``SpikeError``."""

    def __init__(self, options: Options, checks: CheckQueue) -> None:
        self.options = options
        self.divisors = Divisors()
        self.judges_losses = True
        self._checks = checks
        self._memory = Memory()
        self._device = torch.device("cpu")
        """That of the latest loss. The gradients may have been offloaded from it."""
        self._saved: dict[int, Any] = {}
        """By rank: the state of its memory, if no step has ended since a checkpoint."""
        self._on_trial: tuple[str, ...] = ()
        """The histories that are a peer's, and have yet to fit a step of this rank."""

        # The present step
        self._highest: dict[str, float] = {}
        self._rows = 0
        self._gradients: _Gradients | None = None
        self._has_spiked = False
        self._has_updated = False

    @property
    def is_on(self) -> bool:
        # ``skip=Exception`` covers the error too, but does not ask for it.
        policy = self.options.policy
        return SpikeError in policy.skip.classes or SpikeError in policy.retry.classes

    @property
    def _is_watching(self) -> bool:
        # Once a step has updated, as a GAN's does halfway, an error could only end the run.
        return self.is_on and is_checked() and not self._has_updated

    # In a step

    def check_loss(self, values: torch.Tensor, inputs: Inputs) -> None:
        if not self._is_watching:
            return
        self._device = values.device
        rows = inputs.count_rows()
        self._rows += rows
        self._note(_ROWS_OF_BATCH, rows)
        if values.is_complex() or not self.judges_losses:
            return

        loss = _widened(values).mean()
        readings = {_LOSS: loss * self.divisors.batches}
        own_tokens = None if self.divisors.tokens is None else inputs.count_supervised()
        if own_tokens is not None:
            all_tokens = transfers.to_device(torch.as_tensor(self.divisors.tokens), loss.device)
            own_tokens = transfers.to_device(own_tokens, loss.device)
            readings[_LOSS_PER_TOKEN] = (loss * all_tokens / own_tokens).mean()

        def judge(numbers: list[float]) -> None:
            by_name = dict(zip(readings, numbers, strict=True))
            name = min(by_name, key=self._unsteadiness)
            if math.isfinite(by_name[name]):
                self._judge(name, by_name[name], self._noise(_ROWS_OF_BATCH, rows), inputs)
            for name, number in by_name.items():
                self._note(name, number)

        self._checks.add(list(readings.values()), judge)

    def _unsteadiness(self, name: str) -> float:
        """A loss may be a mean, or its batch's share of the window's tokens. Trainer does not tell.

        Under the wrong reading a long sample looks like a spike. The right one varies less.
        """
        normal = self._memory.normal_of(name)
        return math.inf if normal is None else (normal.ceiling - normal.median) / abs(normal.median)

    def note_gradients(self, model: nn.Module, scaler: Any) -> None:
        """Call it after the last backward pass of a window, before anything clips the gradients.

        ``scaler`` is the ``GradScaler`` whose scale they still have, or None. If the model is
        sharded, every rank must call it.
        """
        if self._is_watching:
            self._gradients = _whole_gradients(model, scaler, self._device)

    def note_gradients_of_engine(self, engine: Any) -> None:
        """Every rank must call it, as a DeepSpeed engine's update is about to begin."""
        if self._is_watching:
            self._gradients = _gradients_of_engine(engine)

    def check_gradients(self) -> None:
        """Queue the check of the norm that ``note_gradients`` has last taken."""
        gradients = self._gradients
        self._gradients = None
        if gradients is None:
            return

        def judge(numbers: list[float]) -> None:
            (norm,) = numbers
            if math.isfinite(norm) or (norm == math.inf and gradients.has_only_norm_overflowed()):
                self._judge(_NORM, norm, self._noise(_ROWS_OF_STEP, self._rows), inputs=None)
            self._note(_NORM, norm)

        self._checks.add([gradients.norm], judge)

    def note_update(self) -> None:
        self._has_updated = True

    def _noise(self, name: str, rows: int) -> float:
        """How much noisier than usual the mean of a small batch is, as of an epoch's last one."""
        usual = self._memory.normal_of(name)
        if usual is None or not rows:
            return 1.0
        return math.sqrt(max(1.0, usual.median / rows))

    def _judge(self, name: str, number: float, noise: float, inputs: Inputs | None) -> None:
        """``inputs`` are those of the micro-batch behind the number. None if it is reduced."""
        usual = self._memory.normal_of(name)
        if usual is None or name in self._on_trial:
            return
        normal = usual.widened(noise)
        if number > normal.ceiling:
            self._has_spiked = True
            raise _blamed(error_for(normal, name, number), inputs)

    def _note(self, name: str, number: float) -> None:
        if math.isfinite(number):
            self._highest[name] = max(float(number), self._highest.get(name, -math.inf))

    # Between steps

    def restart_step(self) -> None:
        self._highest = {}
        self._rows = 0
        self._gradients = None
        self._has_spiked = False
        self._has_updated = False

    def end_step(self, target: object, is_skipped: bool) -> None:
        """Every rank must call it, since the ranks meet here after a skip."""
        if not self.is_on:
            return
        self._saved = {}
        if is_skipped:
            self._count_any_spike(target)
        else:
            self._end_trial()
            self._note(_ROWS_OF_STEP, self._rows)
            self._memory = self._memory.after_pass(self._highest | {_STEP: 0.0})
        self.restart_step()

    def _end_trial(self) -> None:
        """Drop a peer's history if this rank's losses are higher, as with another kind of data."""
        for name in self._on_trial:
            normal = self._memory.normal_of(name)
            if normal is not None and self._highest.get(name, -math.inf) > normal.ceiling:
                histories = dict(self._memory.histories)
                del histories[name]
                self._memory = dataclasses.replace(self._memory, histories=histories)
        self._on_trial = ()

    def _count_any_spike(self, target: object) -> None:
        team = team_of(target)
        own: dict[Key, float] = {_STEP: 1.0} if self._has_spiked else {}
        if not add_up(team, "the count of spikes", lambda: own, self.options.seconds):
            return
        self._memory = self._memory.after_spike([_STEP], self.options.max_skips)
        if self._memory.is_empty and team.rank == team.ranks[0]:
            log_rise()

    # Across a lost rank

    def memory(self) -> object:
        return self._memory, self._on_trial, self._highest, self._rows, self._has_spiked

    def recall(self, memory: Any) -> None:
        self._memory, self._on_trial, self._highest, self._rows, self._has_spiked = memory

    # Across a checkpoint

    def gather(self, target: object) -> None:
        """Learn the other ranks' histories, for ``state``. Every rank must call it."""
        if not self.is_on:
            return
        team = team_of(target)
        if team.is_spoiled():
            return  # No block can be entered, and a checkpoint may still be wanted.
        own: dict[Key, float] = {}
        if team.rank in team.ranks[:_MAX_RANKS_SAVED]:
            own[json.dumps([team.rank, self._memory.to_state()])] = 1.0
        texts = add_up(team, "the history of spikes", lambda: own, self.options.seconds)
        self._saved = dict(json.loads(str(text)) for text in texts)

    def state(self) -> dict[str, str]:
        """An entry for a checkpoint, if the watch is on. One rank may ask alone, as in a rescue.

        The entry then has only that rank's history.
        """
        if not self.is_on:
            return {}
        by_rank = self._saved | {targets.own_rank(): self._memory.to_state()}
        return {CHECKPOINT_KEY: json.dumps(sorted(by_rank.items()))}

    def resume(self, entries: dict[str, Any]) -> None:
        """Take over what ``state`` has put among a checkpoint's entries, if anything.

        A rank whose history is not among them takes a peer's.
        """
        if not (self.is_on and CHECKPOINT_KEY in entries):
            return
        try:
            saved = dict(json.loads(entries[CHECKPOINT_KEY]))
            memories = {int(rank): Memory.from_state(state) for rank, state in saved.items()}
            # Of a pipeline's stages, only the last has a history of losses.
            fullest = max(memories.values(), key=lambda memory: len(memory.histories))
        except (ValueError, TypeError) as trouble:
            log.warning("collsafe: the history of spikes begins afresh: %r", trouble)
            return
        rank = targets.own_rank()
        self._memory = memories.get(rank, fullest)
        self._on_trial = () if rank in memories else (_LOSS, _LOSS_PER_TOKEN)
        self._saved = {}


def _blamed(error: SpikeError, inputs: Inputs | None) -> SpikeError:
    """The error, with a mark that tells ``keep`` which batches to save."""
    if inputs is None:
        notes.blame_all_ranks(error)
    else:
        inputs.blame_for(error)
    return error


class _Gradients(NamedTuple):
    """The gradients of a whole model at the end of backward."""

    norm: torch.Tensor
    tensors: list[torch.Tensor]
    """This rank's part of them."""
    may_overflow: bool
    """Whether a scaler or an engine expects non-finite values, and then drops the update."""

    def has_only_norm_overflowed(self) -> bool:
        """Whether an infinite norm comes of finite gradients. It may read the device."""
        return not self.may_overflow and not finite.flaws([("", self.tensors)])


def _whole_gradients(model: nn.Module, scaler: Any, device: torch.device) -> _Gradients:
    """The norm is left on ``device``. For a sharded model it takes an all-reduce of one number."""
    copies = _copies_of_plain_weights(model)
    parts = []
    for weight in model.parameters():
        gradient = weight.grad
        if gradient is not None:
            parts.append(_shard_of(gradient) if _is_dtensor(gradient) else (gradient, copies or 1))
    return _measured(parts, scaler, device, is_sharded=copies is not None)


def _gradients_of_engine(engine: Any) -> _Gradients:
    held = engine_gradients.of_engine(engine)
    parts = [(tensor, held.holders) for tensor in held.tensors]
    # Even without ZeRO, the ranks may hold different stages or experts.
    whole = _measured(parts, held.scaler, engine.device, is_sharded=True)
    may_overflow = whole.may_overflow or held.may_overflow
    return _Gradients(whole.norm / held.scale, whole.tensors, may_overflow)


def _measured(
    parts: list[tuple[torch.Tensor, int]], scaler: Any, device: torch.device, is_sharded: bool
) -> _Gradients:
    """``parts`` has this rank's gradients, each with the number of ranks that hold the same."""
    tensors = []
    norms = [torch.zeros((), device=device)]
    for gradient, holders in parts:
        values = finite.floats_of(gradient.coalesce() if gradient.is_sparse else gradient)
        if values is None:
            continue
        tensors.append(gradient)
        dtype = torch.promote_types(values.dtype, torch.float32)
        norm = transfers.to_device(torch.linalg.vector_norm(values, dtype=dtype), device)
        norms.append(norm if holders == 1 else norm / math.sqrt(holders))

    norm = torch.linalg.vector_norm(torch.stack(norms))
    if is_sharded:
        square = norm.float().square()  # A rank without gradients must send the same type.
        dist.all_reduce(square)
        norm = square.sqrt()
    is_scaled = scaler is not None and scaler.is_enabled()
    if is_scaled:
        norm = norm / scaler.scale(torch.ones_like(norm))  # ``get_scale`` would read the device.
    return _Gradients(norm, tensors, is_scaled)


def _copies_of_plain_weights(model: nn.Module) -> int | None:
    """How many ranks have the same values in a weight that is no DTensor. None if not sharded."""
    for module in model.modules():
        if hasattr(module, "_fsdp_wrapped_module"):  # The shards of FSDP1 are plain tensors.
            is_sharded = module.sharding_strategy.name != "NO_SHARD"  # type: ignore[union-attr]
            return dist.get_world_size() // cast(int, module.world_size) if is_sharded else None
    if any(map(_is_dtensor, model.parameters())):
        return dist.get_world_size()
    # Lightning gives the module inside FSDP1's wrapper, which may be the only one.
    return 1 if getattr(model, "_is_fsdp_managed_module", False) else None


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _shard_of(gradient: Any) -> tuple[torch.Tensor, int]:
    """This rank's part of a DTensor, and how many ranks have the same part."""
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
    return gradient.to_local(), dist.get_world_size() // shards


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
