"""Make Lightning run a window as if the loader had never given one of its batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from collsafe._batches.pieces import Piece
from collsafe.integrations._lightning.metrics import HeldLogs, MetricsSnapshot
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.replay import KeptBatch, Replay
from collsafe.integrations._shared.wrapping import Wrapping, wrapped


class Window:
    """The batches of the accumulation window that is running."""

    def __init__(self, trainer: Any, options: Options, run_arguments: tuple[Any, ...]) -> None:
        """``run_arguments`` are those of the optimization loop's ``run``, for the first batch."""
        self._trainer = trainer
        self._engine: Any = getattr(trainer.strategy, "deepspeed_engine", None)
        self.accumulates = bool(
            trainer.lightning_module.automatic_optimization and trainer.accumulate_grad_batches > 1
        )
        is_possible = (
            self.accumulates and "batch" in run_arguments[-1] and self._begins_engines_window()
        )
        self.replay = Replay(options, is_possible)
        self._calls: list[tuple[int, dict[str, Any]]] = []
        """The index and the other arguments of each batch in ``replay``."""
        self._left_out = 0

    def _begins_engines_window(self) -> bool:
        """An engine counts by itself, and is out of step after an epoch's short last window."""
        engine = self._engine
        return engine is None or engine.micro_steps % engine.gradient_accumulation_steps() == 0

    def is_over_before(self, run_arguments: tuple[Any, ...]) -> bool:
        """Whether this batch begins another window. An epoch may end in the midst of one."""
        return self.accumulates and run_arguments[1] % self._trainer.accumulate_grad_batches == 0

    def keep(self, run_arguments: tuple[Any, ...]) -> KeptBatch | None:
        if not self.replay.is_possible:
            return None
        return self.replay.keep(run_arguments[-1]["batch"])

    def add(self, kept: KeptBatch | None, run_arguments: tuple[Any, ...], retried: bool) -> None:
        """The batch has passed."""
        self.replay.add(kept, retried)
        if self.replay.is_possible:
            _, batch_index, arguments = run_arguments
            self._calls.append((batch_index, type(arguments)(arguments, batch=None)))

    def leave_out_batch(self) -> None:
        self._left_out += 1
        if self._engine is not None:
            # The failure has put the engine's count back to the window's start. Count the missing
            # batches first, so that the engine still updates on the window's last one.
            self._engine.micro_steps += self._left_out

    def batches_so_far(self) -> list[tuple[int, dict[str, Any]]]:
        """The index and the arguments of ``training_step`` for each batch that has passed."""
        return [
            (batch_index, type(arguments)(arguments, batch=kept.fresh()))
            for kept, (batch_index, arguments) in zip(self.replay.batches, self._calls, strict=True)
        ]

    def run_again(
        self, run: Callable[..., Any], optimizer: Any, health: Health, metrics: MetricsSnapshot
    ) -> None:
        """Replay the batches, the last in the present one's place.

        They have logged and counted before, so ``metrics`` is restored ahead of any update.
        """
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        batches = self.batches_so_far()
        for batch_index, arguments in batches:
            is_last = arguments is batches[-1][1]
            make_closure = _QuietClosures(trainer, arguments["batch"], metrics if is_last else None)
            wrappings: list[Wrapping] = [(loop, "_make_closure", make_closure)]
            if not is_last:
                wrappings.append((trainer.fit_loop, "_should_accumulate", lambda plain: True))
            with wrapped(wrappings), health.forward(trainer.lightning_module, arguments["batch"]):
                run(optimizer, batch_index, arguments)


class _QuietClosures:
    """Stands for ``_make_closure``. Its closures log nothing, and then restore ``metrics``."""

    def __init__(self, trainer: Any, batch: Any, metrics: MetricsSnapshot | None) -> None:
        self._logs = HeldLogs(trainer)
        self._piece = Piece(batch, share=1.0)
        self._metrics = metrics

    def __call__(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure = plain(*args, **kwargs)
        step_and_backward = closure.closure

        def run_quietly() -> Any:
            with self._logs.holding(self._piece, counts=False, is_replay=True):
                result = step_and_backward()
            if self._metrics is not None:
                self._metrics.restore()
            return result

        closure.closure = run_quietly
        return closure
