"""``retry=`` for ``transformers.Trainer``: run an accumulation window, or an evaluation's batch,
again. ``Tries`` says how, and this file makes the trainer's own steps go that way.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer_pt_utils import nested_concat

from collsafe._batches.pieces import Piece
from collsafe._batches.weighting import size_of
from collsafe._recovery.exchange import team_of
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.retrying.runs import UnsoundPieces
from collsafe._recovery.retrying.tries import Tries
from collsafe.integrations._shared.cutter import Cutter, times_share
from collsafe.integrations._shared.evaluation import PieceEvaluator
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.merging import Numbers
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.wrapping import wrapped
from collsafe.integrations._transformers import trl

ADVICE = (
    "Set per_device_train_batch_size={rows}, and multiply gradient_accumulation_steps by {count}"
)

_NOT_WEIGHED = (
    "training_step does not pass its loss to self.accelerator.backward, "
    "where a piece would be weighted"
)

_LOSS = "the loss"

TrainingStep = Callable[[Any, Any], Any]
"""Trainer's ``training_step``.

It takes a batch and the window's count of supervised tokens, which may be None. It runs forward and
backward, and returns the loss.
"""
PredictionStep = Callable[[Any], Any]
"""Trainer's ``prediction_step``. It takes a batch, and returns its loss, logits and labels."""


class Retries:
    """Runs the batches of one trainer in pieces."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer = trainer
        self._options = options
        self._cut_in_pairs = trl.cut_for(trainer, options) if options.retry else None
        self._cutter = Cutter(options, trainer.model, self._cut_in_pairs)
        self._evaluator = PieceEvaluator(self._cutter, options.exact)
        self._share = 1.0
        """The share of the piece that is running."""
        self._has_weighed = False

    def tries(self) -> Tries:
        """A new ``Tries``, for one accumulation window."""
        return self._cutter.tries()

    def whole(self, inputs: Any) -> Any:
        """The batch for a first try."""
        return self._cutter.whole(inputs)

    # Training

    def weighed(self, loss: Any) -> Any:
        """The loss to run backward on: the piece's own, times its share."""
        self._has_weighed = True
        return times_share(loss, self._share)

    def train(
        self,
        training_step: TrainingStep,
        runner: Runner,
        health: Health,
        batches: dict[int, Any],
        items_in_window: Any,
    ) -> Any:
        """Run micro-batches as the runner says, and return the sum of their losses.

        ``batches`` maps places in the window to micro-batches. Only the last may lead to an update.
        """
        last_number = max(batches)
        losses = []
        for number, inputs in batches.items():
            if number < runner.first_batch_number:
                continue
            pieces = self._cutter.pieces(runner, inputs, number)
            may_update = number == last_number and not runner.is_check
            with (
                self._averaging_as_at_first(runner, is_earlier=number < last_number),
                self._metrics_as_of_one_batch(inputs, pieces, counts=not runner.is_check),
            ):
                for piece in pieces:
                    loss_count = 1 if piece is pieces[0] else 0  # All pieces count as one loss.
                    with (
                        runner.piece(pieces, piece, may_update),
                        health.forward(self._trainer.model, piece.batch, loss_count),
                    ):
                        loss = self._train_piece(training_step, piece, items_in_window)
                    if len(pieces) > 1 and not self._has_weighed:
                        raise UnsoundPieces(_NOT_WEIGHED)
                    if piece.share:  # Otherwise its loss may be NaN.
                        losses.append(loss * piece.share)
            runner.end_batch()
            if len(pieces) > 1 and not runner.is_check:
                self._evaluator.known_rules[_LOSS] = runner.cutting_of(number).weighting
        runner.end_check()
        return functools.reduce(operator.add, losses)

    def _averaging_as_at_first(
        self, runner: Runner, is_earlier: bool
    ) -> contextlib.AbstractContextManager[None]:
        """A rerun must average the gradients where the first run did, or it rounds otherwise."""
        if runner.run.is_rerun and is_earlier and self._trainer.accelerator.sync_gradients:
            return only_accumulating(self._trainer)
        return contextlib.nullcontext()

    def _train_piece(self, training_step: TrainingStep, piece: Piece, items_in_window: Any) -> Any:
        self._share = piece.share
        self._has_weighed = False
        try:
            return training_step(piece.batch, _items_for(piece, items_in_window))
        finally:
            self._share = 1.0

    # Evaluation

    def predict(self, prediction_step: PredictionStep, inputs: Any) -> Any:
        """Evaluate one batch, and retry that if it fails."""
        if not self._options.retry:
            return prediction_step(inputs)
        tries = self._cutter.tries(trains=False)
        metrics = trl.MetricsSnapshot(self._trainer)
        for block in tries.blocks(self._trainer.accelerator, self._options.for_evaluation()):
            # Free any output that this rank got in the failed try. The retry needs the memory.
            output = None
            with block:
                if tries.retries:
                    metrics.restore()
                if tries.number == 1:
                    output = prediction_step(self._cutter.whole(inputs))
                else:
                    output = self._predict_in_pieces(prediction_step, inputs, tries.runner)
        return output

    def _predict_in_pieces(
        self, prediction_step: PredictionStep, inputs: Any, runner: Runner
    ) -> Any:
        trainer = self._trainer
        items_in_batch = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        if items_in_batch is not None and self._cutter.is_causal:
            # Trainer itself relies on such a loss being a sum over tokens, divided by that count.
            self._evaluator.known_rules.setdefault(_LOSS, runner.run.cutting.weighting)
        predictions: list[Any] = []

        def run_pieces(pieces: list[Piece], numbers: Numbers, counts: bool) -> None:
            with self._metrics_as_of_one_batch(inputs, pieces, counts):
                for index, piece in enumerate(pieces):
                    items = _items_for(piece, items_in_batch)
                    with wrapped([(trainer, "_get_num_items_in_batch", lambda *_, n=items: n)]):
                        loss, *logits_and_labels = prediction_step(piece.batch)
                    if loss is not None and not piece.is_repeat:
                        numbers.add(_LOSS, index, loss)
                    if counts and not piece.is_repeat:
                        predictions.append(logits_and_labels)

        team = team_of(trainer.accelerator)
        loss = self._evaluator.evaluate(run_pieces, inputs, runner.run.cutting, team).get(_LOSS)
        if self._cut_in_pairs is not None and self._options.cut is None:
            predictions = trl.unpaired(predictions)
        return loss, *map(_concatenated, zip(*predictions, strict=True))

    @contextlib.contextmanager
    def _metrics_as_of_one_batch(
        self, inputs: Any, pieces: list[Piece], counts: bool
    ) -> Iterator[None]:
        """TRL notes its metrics for each piece. Afterwards they are merged into one entry.

        Unless the run ``counts``, they are dropped.
        """
        metrics = trl.MetricsSnapshot(self._trainer)
        if len(pieces) == 1 or not counts:
            yield
            if not counts:
                metrics.restore()
            return
        # Measure the pieces now, since the step may empty them.
        weighting = self._cutter.likely_weighting
        sizes = [size_of(piece.batch, weighting) if piece.share else 0.0 for piece in pieces]
        yield
        metrics.merge_pieces(inputs, sizes)


@contextlib.contextmanager
def only_accumulating(trainer: Any) -> Iterator[None]:
    """What Trainer's loop puts around each micro-batch of a window but the last."""
    accelerator = trainer.accelerator
    gradient_state = accelerator.gradient_state
    with contextlib.ExitStack() as stack:
        gradient_state._set_sync_gradients(False)
        stack.callback(gradient_state._set_sync_gradients, True)
        syncs_each_batch = gradient_state.plugin_kwargs.get("sync_each_batch", False)
        if not (syncs_each_batch or trainer.is_deepspeed_enabled):
            stack.enter_context(accelerator.no_sync(trainer.model_wrapped))
        yield


def _items_for(piece: Piece, items: Any) -> Any:
    """The count of supervised tokens to give a piece, whose loss is then multiplied by its share.

    The count is multiplied by the share too. A loss may be a sum that is divided by this count, or
    a mean that ignores it. For a sum the two factors cancel, and for a mean the loss keeps its
    share. So both come out right.
    """
    if items is None or piece.share in (0, 1):
        return items
    return items * piece.share


def _concatenated(parts: tuple[Any, ...]) -> Any:
    if parts[0] is None:
        return None
    return functools.reduce(nested_concat, parts)
