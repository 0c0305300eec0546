"""Make Lightning run a window as if the loader had never given one of its batches.

The loader and the hooks run between a window's batches, and are not replayed. So each batch gets
the random state that it had at first, and its loss shows whether anything else has differed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from collsafe._batches.pieces import Piece
from collsafe._step.restore.generators import SavedGenerators
from collsafe.integrations._lightning.metrics import HeldLogs, MetricsSnapshot
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.replay import Replay, ReplayableBatch, require_same_loss
from collsafe.integrations._shared.wrapping import Wrapping, wrapped


class BatchStart(NamedTuple):
    """What a replay needs of the moment before a batch."""

    batch: ReplayableBatch
    generators: SavedGenerators
    metrics: MetricsSnapshot | None
    """None for the first of the batches, whose failure needs no replay."""


class _Call(NamedTuple):
    """A call of ``training_step`` that has passed."""

    batch_index: int
    arguments: dict[str, Any]
    """They have None in place of the batch."""
    generators: SavedGenerators
    loss: torch.Tensor | None


class Window:
    """The batches of the accumulation window that is running."""

    def __init__(self, trainer: Any, options: Options, run_arguments: tuple[Any, ...]) -> None:
        """``run_arguments`` are those of the optimization loop's ``run``, for the first batch."""
        self._trainer = trainer
        self._options = options
        self._engine: Any = getattr(trainer.strategy, "deepspeed_engine", None)
        self.accumulates = bool(
            trainer.lightning_module.automatic_optimization and trainer.accumulate_grad_batches > 1
        )
        is_possible = (
            self.accumulates and "batch" in run_arguments[-1] and self._begins_engines_window()
        )
        self.replay = Replay(options, is_possible)
        self._calls: list[_Call] = []
        """One for each batch in ``replay``."""
        self._left_out = 0

    def _begins_engines_window(self) -> bool:
        """An engine counts by itself, and is out of step after an epoch's short last window."""
        engine = self._engine
        return engine is None or engine.micro_steps % engine.gradient_accumulation_steps() == 0

    def is_over_before(self, run_arguments: tuple[Any, ...]) -> bool:
        """Whether this batch begins another window. An epoch may end in the midst of one."""
        return self.accumulates and run_arguments[1] % self._trainer.accumulate_grad_batches == 0

    def begin_batch(self, run_arguments: tuple[Any, ...]) -> BatchStart | None:
        """None if the window cannot be replayed."""
        if not self.replay.is_possible:
            return None
        return BatchStart(
            ReplayableBatch(run_arguments[-1]["batch"]),
            SavedGenerators(self._options.ignore, self._options.restore),
            MetricsSnapshot(self._trainer) if self.replay.batches else None,
        )

    def add(
        self, start: BatchStart, run_arguments: tuple[Any, ...], output: Any, retried: bool
    ) -> None:
        """The batch has passed."""
        self.replay.add(start.batch, retried)
        if self.replay.is_possible:
            _, batch_index, arguments = run_arguments
            others = type(arguments)(arguments, batch=None)
            self._calls.append(_Call(batch_index, others, start.generators, output.get("loss")))

    def leave_out_batch(self) -> None:
        self._left_out += 1
        if self._engine is not None:
            # The failure has put the engine's count back to the window's start. Count the missing
            # batches first, so that the engine still updates on the window's last one.
            self._engine.micro_steps += self._left_out

    def batches_so_far(self) -> list[tuple[int, dict[str, Any]]]:
        """The index and the arguments of ``training_step`` for each batch that has passed."""
        return [
            (call.batch_index, type(call.arguments)(call.arguments, batch=kept.fresh()))
            for kept, call in zip(self.replay.batches, self._calls, strict=True)
        ]

    def run_again(
        self, run: Callable[..., Any], optimizer: Any, health: Health, failed: BatchStart
    ) -> None:
        """Replay the batches, the last in the failed one's place."""
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        for call, (batch_index, arguments) in zip(self._calls, self.batches_so_far(), strict=True):
            is_last = call is self._calls[-1]
            call.generators.restore()
            make_closure = _QuietClosures(trainer, call, failed if is_last else None)
            wrappings: list[Wrapping] = [(loop, "_make_closure", make_closure)]
            if not is_last:
                wrappings.append((trainer.fit_loop, "_should_accumulate", lambda plain: True))
            with wrapped(wrappings), health.forward(trainer.lightning_module, arguments["batch"]):
                run(optimizer, batch_index, arguments)


class _QuietClosures:
    """Stands for ``_make_closure``. Its closures log nothing, and check their loss.

    Ahead of any update they then go on to the moment before the ``failed`` batch, if it is given.
    So no batch counts twice in a metric, and the loader draws no random number twice.
    """

    def __init__(self, trainer: Any, call: _Call, failed: BatchStart | None) -> None:
        self._logs = HeldLogs(trainer)
        self._call = call
        self._failed = failed
        self._has_checked = False

    def __call__(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure = plain(*args, **kwargs)
        step_and_backward = closure.closure

        def run_quietly() -> Any:
            with self._logs.holding(Piece(None, share=1.0), counts=False, is_replay=True):
                result = step_and_backward()
            self._check(result.loss)
            if self._failed is not None:
                assert self._failed.metrics is not None
                self._failed.metrics.restore()
                self._failed.generators.restore()
            return result

        closure.closure = run_quietly
        return closure

    def _check(self, loss: torch.Tensor | None) -> None:
        if self._has_checked:
            return  # L-BFGS calls its closure again, on other weights.
        self._has_checked = True
        require_same_loss(loss, self._call.loss)
