"""What TRL's online trainers, GRPO and RLOO, keep between micro-batches, and what their generation leaves undone."""

from __future__ import annotations

import sys
from typing import Any


class Position:
    """Made at the start of a window. The trainer generates once for several micro-batches, and counts them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._start = trainer, trainer._step
        self._had_completions, self._tokens = trainer._buffered_inputs is not None, trainer.state.num_input_tokens_seen

    @staticmethod
    def is_kept_by(trainer: Any) -> bool:
        return all(hasattr(trainer, name) for name in ("_step", "_buffered_inputs", "num_iterations"))

    def pass_window(self, micro_batches: int) -> None:
        """The ranks stopped at different places. Now each is where it would be after the window."""
        trainer = self._trainer
        every = trainer.args.steps_per_generation * trainer.num_iterations
        trainer._step, trainer.state.num_input_tokens_seen = self._start + micro_batches, self._tokens
        if not self._had_completions or any(step % every == 0 for step in range(self._start, trainer._step)):
            trainer._buffered_inputs = None  # So the next window generates, if it was to use this one's completions.
        _finish_generation(trainer)


def _finish_generation(trainer: Any) -> None:
    """TRL switches checkpointing and ZeRO 3's hooks off to generate, and on again only if that returns."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    kind = "activation" if hasattr(model, "is_activation_checkpointing") else "gradient"
    if trainer.args.gradient_checkpointing and not getattr(model, f"is_{kind}_checkpointing"):
        getattr(model, f"{kind}_checkpointing_enable")(trainer.args.gradient_checkpointing_kwargs)
    offload = getattr(getattr(trainer.model_wrapped, "optimizer", None), "parameter_offload", None)
    if offload is not None and not offload.forward_hooks:
        sys.modules["trl.models.utils"].add_hooks(trainer.model_wrapped)
