"""What is particular to TRL's trainers, which are subclasses of ``transformers.Trainer``.

They keep metrics between micro-batches, DPO's batches have their rows in pairs, and GRPO and RLOO
generate their own data. A skip or a retry must leave all of that in order.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch

from collsafe._batches.fields import map_fields
from collsafe._batches.pieces import Cut, by_rows
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up, team_of
from collsafe.integrations._shared.options import Options

_TOKENS = "tokens"
_COMPLETION_TABLES = ("_logs", "_pending_extra_logs", "_pending_metrics")
"""Where GRPO and RLOO keep what they are to log about their latest completions."""


class MetricsSnapshot:
    """The metrics that a trainer has gathered since it last logged, as they are at one moment.

    TRL has a table for training and one for evaluation. In each, a metric has a list with an entry
    for each micro-batch. Other trainers have no such tables, and for them this does nothing.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._tokens = getattr(trainer, "_total_train_tokens", None)
        self._tables: list[dict[str, list[float]]] = []
        tables_by_mode = getattr(trainer, "_metrics", None)
        if isinstance(tables_by_mode, dict):
            self._tables = [table for table in tables_by_mode.values() if isinstance(table, dict)]
        self._saved_tables = [_copy_table(table) for table in self._tables]

    def restore(self) -> None:
        for table, saved in zip(self._tables, self._saved_tables, strict=True):
            table.clear()
            table.update(_copy_table(saved))
        if self._tokens is not None:
            self._trainer._total_train_tokens = self._tokens

    def merge_pieces(self, batch: Any, piece_sizes: list[float]) -> None:
        """Merge the entries that the pieces of ``batch`` have added since the snapshot into one.

        Every rank must call it. TRL's entry for a piece is a mean over all ranks, and so its
        weight is the size of that piece on all ranks together.
        """
        if not self._tables:
            return

        def own_sizes() -> dict[Key, float]:
            sizes: dict[Key, float] = dict(enumerate(piece_sizes))
            if "attention_mask" in batch:
                sizes[_TOKENS] = float(batch["attention_mask"].sum())
            return sizes

        sums = add_up(team_of(self._trainer.accelerator), "the metrics of a retry", own_sizes)
        tokens = sums.pop(_TOKENS, None)
        if tokens is not None:
            self._count_tokens_once(int(tokens.total))

        weights = [sums[index].total for index in range(len(sums))]
        for table, saved in zip(self._tables, self._saved_tables, strict=True):
            for name, entries in table.items():
                first_new = len(saved.get(name, ()))
                if len(entries) - first_new == len(weights):
                    entries[first_new:] = [_weighted_mean(entries[first_new:], weights)]

    def _count_tokens_once(self, tokens_in_batch: int) -> None:
        """Correct TRL's count of tokens, which includes the pieces that were only repeats."""
        trainer = self._trainer
        if self._tokens is None or self._tokens == trainer._total_train_tokens:
            return  # The trainer counts no tokens at all, or this is an evaluation.
        # Under tensor parallelism, several ranks have the same batch.
        ranks_per_batch = getattr(trainer, "_tp_size", 1)
        trainer._total_train_tokens = self._tokens + tokens_in_batch // ranks_per_batch
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]


def _copy_table(table: dict[str, Any]) -> dict[str, Any]:
    """Copy a dict of sequences and of more such dicts. The sequences' entries are shared."""
    copied = copy.copy(table)  # This keeps a dict's default, and a deque's greatest length.
    for name, value in table.items():
        copied[name] = _copy_table(value) if isinstance(value, dict) else copy.copy(value)
    return copied


def _weighted_mean(values: list[float], weights: list[float]) -> float:
    # A piece with no weight may have given NaN.
    terms = [value * weight for value, weight in zip(values, weights, strict=True) if weight]
    return sum(terms) / (sum(weights) or 1)


def cut_for(trainer: Any, options: Options) -> Cut | None:
    """How to cut this trainer's batches. None is by rows.

    Raises:
        TypeError: This trainer's batches cannot be cut.
    """
    trl_classes = {
        base.__name__ for base in type(trainer).__mro__ if base.__module__.startswith("trl.")
    }
    is_unknown = bool(trl_classes) and trl_classes.isdisjoint({"SFTTrainer", "DPOTrainer"})
    if GenerationPosition.is_kept_by(trainer) or (is_unknown and not options.cut):
        raise TypeError(
            f"guard cannot retry the steps of a {type(trainer).__name__}, since their rows depend "
            "on each other. Of TRL's trainers, it retries SFT and DPO. Use skip= for the others."
        )
    # A DPOTrainer with this method has separate fields for the chosen and the rejected rows.
    if "DPOTrainer" in trl_classes and not hasattr(trainer, "concatenated_forward"):
        return _CutInPairs()
    return None


class _CutInPairs:
    """Cuts a batch of DPO, which has all chosen rows and then all rejected ones.

    A field with one value for each pair has half as many rows, and needs no care.
    """

    rows_per_example = 2

    def __call__(self, batch: Any, count: int) -> list[Any]:
        rows = len(batch["input_ids"])
        paired_names = set()

        def pair(name: str, field: Any) -> Any:
            if not (isinstance(field, torch.Tensor) and field.shape[:1] == (rows,)):
                return field
            paired_names.add(name)
            return torch.stack(field.chunk(2), dim=1)

        def unpair(name: str, field: Any) -> Any:
            if name not in paired_names:
                return field
            return torch.cat(field.unbind(dim=1))

        pieces = by_rows(map_fields(batch, pair), count)
        return [map_fields(piece, unpair) for piece in pieces]


def unpaired(outputs: list[Any]) -> list[Any]:
    """The chosen halves of the pieces' outputs and then the rejected ones, as in a whole batch."""

    def half(output: Any, index: int) -> Any:
        def take(name: str, field: Any) -> Any:
            return field.chunk(2)[index] if hasattr(field, "chunk") else field

        return map_fields(output, take)

    chosen = [half(output, 0) for output in outputs]
    rejected = [half(output, 1) for output in outputs]
    return chosen + rejected


class GenerationPosition:
    """Where a trainer that generates its own data stands at the start of a window.

    Such a trainer generates completions once for several micro-batches. It counts micro-batches in
    ``_step``, to know when to generate again.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_micro_batch = trainer._step
        self._had_completions = trainer._buffered_inputs is not None
        self._tokens_seen = trainer.state.num_input_tokens_seen
        self._tables = {
            name: _copy_table(getattr(trainer, name))
            for name in _COMPLETION_TABLES
            if hasattr(trainer, name)
        }

    @staticmethod
    def is_kept_by(trainer: Any) -> bool:
        names = ("_step", "_buffered_inputs", "num_iterations")
        return all(hasattr(trainer, name) for name in names)

    def pass_window(self, micro_batches: int) -> None:
        """Move to the end of a skipped window, in which the ranks stopped at different places."""
        trainer = self._trainer
        window = range(self._first_micro_batch, self._first_micro_batch + micro_batches)
        trainer._step = window.stop
        trainer.state.num_input_tokens_seen = self._tokens_seen
        # The failure may have left columns of unequal lengths, which TRL cannot log.
        vars(trainer).update(self._tables)

        period = trainer.args.steps_per_generation * trainer.num_iterations
        was_to_generate = any(number % period == 0 for number in window)
        if was_to_generate or not self._had_completions:
            # Not every rank may have these completions, so the next window generates its own.
            trainer._buffered_inputs = None
        _finish_generation(trainer)


def _finish_generation(trainer: Any) -> None:
    """Switch checkpointing and ZeRO 3's hooks on again.

    TRL switches them off to generate, and leaves them off if the generation raises.
    """
    if trainer.args.gradient_checkpointing:
        model = trainer.accelerator.unwrap_model(trainer.model)
        settings = trainer.args.gradient_checkpointing_kwargs
        if hasattr(model, "is_activation_checkpointing"):
            if not model.is_activation_checkpointing:
                model.activation_checkpointing_enable(settings)
        elif not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable(settings)

    zero_optimizer = getattr(trainer.model_wrapped, "optimizer", None)
    offload = getattr(zero_optimizer, "parameter_offload", None)
    if offload is not None and not offload.forward_hooks:
        sys.modules["trl.models.utils"].add_hooks(trainer.model_wrapped)
