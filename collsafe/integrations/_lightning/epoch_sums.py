"""Carry what an epoch has summed so far across a stop. Lightning keeps none of it in a checkpoint.

That is the sums behind ``self.log(on_epoch=True)``, the state of the module's torchmetrics, and the
latest value of each metric, which a scheduler or a callback may monitor. Each rank has its own.

Between ranks, and in the checkpoint, a rank's sums are a tensor of bytes. Only the rank that
resumes in its place reads them, with ``weights_only=True``.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from collsafe._settings import log
from collsafe.integrations._lightning.metrics import named_metrics
from collsafe.integrations._shared.wrapping import Wrapping

State = dict[str, Any]
"""It has only tensors, numbers and containers, so that ``weights_only=True`` can load it."""


def gather(trainer: Any) -> list[torch.Tensor]:
    """The sums of each rank. Every rank must call it."""
    results = trainer.fit_loop.epoch_loop._results
    own = {
        "logs": {
            key: _state_of(result)
            for key, result in results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        },
        "metrics": {
            path: _state_of(metric) for path, metric in named_metrics(trainer.lightning_module)
        },
        "latest": dict(trainer._logger_connector._callback_metrics),
    }
    packed = _packed(_on_host(own))
    if trainer.world_size == 1:
        return [packed]

    device = trainer.strategy.root_device
    sizes = torch.zeros(trainer.world_size, dtype=torch.int64, device=device)
    sizes[trainer.global_rank] = len(packed)
    dist.all_reduce(sizes)
    # One rank at a time, since a device that is full of training has no room for all.
    gathered = []
    for rank, size in enumerate(sizes.tolist()):
        is_own = rank == trainer.global_rank
        data = packed.to(device) if is_own else packed.new_empty(size, device=device)
        dist.broadcast(data, rank)
        gathered.append(data.cpu())
    return gathered


def _packed(value: Any) -> torch.Tensor:
    file = io.BytesIO()
    torch.save(value, file)
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8).clone()


def _unpacked(packed: torch.Tensor) -> Any:
    file = io.BytesIO(packed.cpu().numpy().tobytes())
    return torch.load(file, map_location="cpu", weights_only=True)


def _state_of(metric: Any) -> State:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def _on_host(state: State) -> State:
    """A copy with its tensors on the CPU, and without the entries that could not be loaded."""
    copied: State = {}
    for group, entries in state.items():
        copied[group] = {}
        for name, entry in entries.items():
            try:
                copied[group][name] = _unpacked(_packed(entry))
            except Exception as error:  # It must not cost the checkpoint.
                log.warning("collsafe: %s will begin afresh after a resume: %r", name, error)
    return copied


class Resumed:
    """Gives this rank its sums back, in the run that resumes."""

    def __init__(self, trainer: Any, states: list[torch.Tensor]) -> None:
        self._trainer = trainer
        self._states = states
        self._logs: dict[str, State] = {}
        """The sums behind the logged values, while the epoch of the stop lasts."""

    def wrappings(self) -> list[Wrapping]:
        results = self._trainer.fit_loop.epoch_loop._results
        return [
            (self._trainer.fit_loop, "on_advance_start", self._begin_epoch),
            (results, "update_metrics", self._update_metrics),
        ]

    def _begin_epoch(self, plain: Callable[[], None]) -> None:
        # This comes after ``on_train_start``, which an undisturbed run would not call again, and
        # before ``on_train_epoch_start``. Either may reset a metric.
        self._logs = {}
        self._restore()
        plain()

    def _restore(self) -> None:
        trainer = self._trainer
        states = self._states
        self._states = []
        if not states:
            return
        if len(states) != trainer.world_size:
            if trainer.is_global_zero:
                log.warning(
                    "collsafe: this epoch's metrics begin afresh, since the run has stopped with "
                    "%d ranks and resumes with %d.",
                    len(states),
                    trainer.world_size,
                )
            return

        own = _unpacked(states[trainer.global_rank])
        self._logs = dict(own["logs"])
        for path, metric in named_metrics(trainer.lightning_module):
            _load(metric, own["metrics"].get(path, {}))
        latest = trainer._logger_connector._callback_metrics
        for name, value in own["latest"].items():
            latest.setdefault(name, _moved(value, trainer.strategy.root_device))

    def _update_metrics(self, plain: Callable[..., None], key: str, *args: Any) -> None:
        """Stands for the method that adds a logged value. Only then does its sum exist."""
        results = self._trainer.fit_loop.epoch_loop._results
        # A skip may have removed the sum again, so the state is kept until the epoch ends.
        if key in self._logs and not results[key]._update_count:
            _load(results[key], self._logs[key])
        plain(key, *args)


def _load(metric: Any, state: State) -> None:
    for name, value in state.items():
        setattr(metric, name, _moved(value, metric.device))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
