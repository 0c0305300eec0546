"""Cut a trainer's batches for a retry."""

from __future__ import annotations

from typing import Any

from torch import nn

from collsafe._batches.fields import copy_of
from collsafe._batches.pieces import Cut, Piece
from collsafe._batches.weighting import BY_LABELS, BY_NEXT_LABELS
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.retrying.tries import RetryStyle, Tries
from collsafe.integrations._shared.options import Options


class Cutter:
    """Cuts the batches of one model."""

    def __init__(self, options: Options, model: nn.Module, default_cut: Cut | None = None) -> None:
        """``default_cut`` applies if the user has given no ``cut``. None cuts by rows."""
        self._options = options
        self._cut = options.cut or default_cut
        self.is_causal = bool(options.retry) and _is_causal(model)
        self.likely_weighting = BY_NEXT_LABELS if self.is_causal else BY_LABELS
        """The weighting that a check tries first, and the one that is used if there is no check."""

    def tries(self, trains: bool = True) -> Tries:
        """A new ``Tries``, for one accumulation window or one batch of an evaluation."""
        style = RetryStyle(
            is_exact=self._options.exact,
            is_trainer=True,
            trains=trains,
            unchecked_weighting=self.likely_weighting,
        )
        return Tries(style)

    def whole(self, batch: Any) -> Any:
        """The batch for a run that does not cut it. It is a copy, which the step may empty."""
        if not self._options.retry:
            return batch
        return copy_of(batch)

    def pieces(
        self, runner: Runner, batch: Any, batch_number: int = 0, keeps_empty: bool = False
    ) -> list[Piece]:
        """The pieces for the present run. A batch that is not to be cut is its own only piece."""
        if runner.cutting_of(batch_number).count == 1 and not runner.is_check:
            # This also accepts a batch that cannot be cut.
            return [Piece(self.whole(batch), share=1.0)]
        return runner.pieces_of(batch, batch_number, None, self._cut, keeps_empty)


def times_share(loss: Any, share: float) -> Any:
    """The loss to run backward on. For a whole batch, it is the very same tensor."""
    return loss if share == 1 else loss * share


def _is_causal(model: nn.Module) -> bool:
    """Whether the model holds a language model of transformers that predicts each next token."""
    for module in model.modules():
        if hasattr(type(module), "generate"):
            config = getattr(module, "config", None)
            if not getattr(config, "is_encoder_decoder", True):
                return True
    return False
