"""What a Trainer's log must know of the steps that were left out, and of the run before a stop.

Trainer keeps no such thing in a checkpoint, so the guard adds a file of its own to one.
"""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collsafe._settings import log
from collsafe.integrations._shared.health import Counts

_FILE = "collsafe_state.json"


@dataclass(frozen=True)
class Losses:
    """What Trainer has summed up at a stop. Without it, a resume would log other means."""

    first_step: int
    last_logged_step: int
    logged_sum: float
    unlogged_sums: list[float]
    """Each rank's sum of the losses that have not been logged yet."""
    nonfinite_shares: list[tuple[int, float]]
    health: Counts


class RunLog:
    """The counts of one run. Steps are Trainer's global steps, which include the skipped ones."""

    def __init__(self) -> None:
        self.first_step: int | None = None
        """None until the first window begins. After a resume it need not be 0."""
        self.last_logged_step = 0
        self.skipped_steps: list[int] = []
        self.left_out_batches = 0
        """How many micro-batches were skipped in steps that went on without them."""
        self.nonfinite_shares: dict[int, float] = {}
        """By step: the share of its losses that were NaN or Inf, and were logged as 0."""
        self.retries = 0
        self.earlier: Losses | None = None
        """The losses of the stopped run that this run resumes."""
        self.loaded: dict[str, Any] = {}
        """All entries of the guard's file in the checkpoint that this run resumes."""
        self._unlogged_sum = 0.0
        """This rank's unlogged sum from ``earlier``, until it has been added to Trainer's sum."""

    @property
    def skips(self) -> int:
        return len(self.skipped_steps) + self.left_out_batches

    # The means

    def correct_losses(self, logs: dict[str, float], trainer: Any) -> None:
        """Make each loss a mean over the losses that count. Trainer divides by all steps."""
        step = trainer.state.global_step
        whole_run = range(self.first_step or 0, step)
        if "train_loss" in logs and self.earlier is not None:
            logs["train_loss"] = trainer._total_loss_scalar / max(len(whole_run), 1)
        self._correct(logs, "loss", range(self.last_logged_step, step))
        self._correct(logs, "train_loss", whole_run)

    @property
    def has_corrections(self) -> bool:
        return bool(self.skipped_steps or self.nonfinite_shares or self.earlier)

    def _correct(self, logs: dict[str, float], key: str, steps: range) -> None:
        if key not in logs:
            return
        skipped = sum(step in steps for step in self.skipped_steps)
        nonfinite = sum(share for step, share in self.nonfinite_shares.items() if step in steps)
        if not (skipped or nonfinite):
            return
        counted = len(steps) - skipped - nonfinite
        if counted > 0:
            logs[key] *= len(steps) / counted
        else:
            del logs[key]

    # Across a checkpoint

    def write(
        self, checkpoint: Path, step: int, more: dict[str, str], losses: Losses | None = None
    ) -> None:
        """Write the counts and ``more`` into the checkpoint. If there is nothing, leave no file."""
        skipped_steps = [skipped for skipped in self.skipped_steps if skipped < step]
        if not (skipped_steps or self.left_out_batches or self.retries or more or losses):
            (checkpoint / _FILE).unlink(missing_ok=True)  # An earlier run may have left one.
            return
        content = {
            "step": step,
            "skipped_steps": skipped_steps,
            "left_out_batches": self.left_out_batches,
            "retries": self.retries,
            "losses": None if losses is None else dataclasses.asdict(losses),
            **more,
        }
        (checkpoint / _FILE).write_text(json.dumps(content))

    def begin(self, trainer: Any, checkpoint: str | None) -> None:
        """Call it before the first window, with the checkpoint that Trainer has resumed from."""
        step = trainer.state.global_step
        self.first_step = step
        self.last_logged_step = step
        if checkpoint is None or not Path(checkpoint, _FILE).exists():
            return
        try:
            self._read(Path(checkpoint, _FILE), step)
        except (OSError, ValueError, LookupError, TypeError) as trouble:
            log.warning(
                "collsafe: the counts of skips and retries begin at 0 again, since %s cannot be "
                "read: %r",
                Path(checkpoint, _FILE),
                trouble,
            )
        if self.earlier is not None:
            self._take_over(self.earlier, trainer)

    def _read(self, file: Path, step: int) -> None:
        content = json.loads(file.read_text())
        if content["step"] != step:
            return  # The program has loaded only the weights, and counts its steps afresh.
        self.loaded = content
        self.skipped_steps = [int(skipped) for skipped in content["skipped_steps"]]
        self.left_out_batches = int(content.get("left_out_batches", 0))
        self.retries = int(content["retries"])
        losses = content["losses"]
        if losses is not None:
            self.earlier = Losses(**losses | {"health": Counts(**losses["health"])})

    def _take_over(self, earlier: Losses, trainer: Any) -> None:
        self.first_step = earlier.first_step
        self.last_logged_step = earlier.last_logged_step
        self.nonfinite_shares = dict(earlier.nonfinite_shares)
        trainer._globalstep_last_logged = earlier.last_logged_step
        trainer._total_loss_scalar = earlier.logged_sum

        sums = earlier.unlogged_sums
        if len(sums) == trainer.args.world_size:
            self._unlogged_sum = sums[trainer.args.process_index]
        else:
            self._unlogged_sum = sum(sums) / len(sums)
        # If Trainer exposes its running sum, add to it now. That keeps the order of the additions,
        # and so the logged mean is bit-identical to that of a run with no stop.
        if hasattr(trainer, "_tr_loss"):
            self.add_earlier_losses(trainer._tr_loss)

    def add_earlier_losses(self, running_sum: Any) -> None:
        """Add what the stopped run had not logged to Trainer's tensor. It does so only once."""
        if self._unlogged_sum:
            running_sum.add_(self._unlogged_sum)
            self._unlogged_sum = 0.0
