"""``retry=`` for Lightning: run an accumulation window, or a batch to evaluate, in pieces."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from collsafe._batches.fields import ROOT_NAME, fields_of, map_fields
from collsafe._batches.pieces import Piece, first_length, fractions_of, joined
from collsafe._batches.weighting import BY_ROWS
from collsafe._frameworks import registry
from collsafe._protocol.causes import lineage, message_of
from collsafe._protocol.sums import Key
from collsafe._protocol.text import first_line, printable
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.retrying.runs import WHOLE, Cutting, Run, UnsoundPieces, Variant
from collsafe._recovery.retrying.tries import explain_refused_evaluation
from collsafe._runtime.team import Team
from collsafe._settings import log
from collsafe._step.restore.generators import SavedGenerators
from collsafe.integrations._lightning.metrics import HeldLogs, MetricsSnapshot
from collsafe.integrations._shared.cutter import Cutter, times_share
from collsafe.integrations._shared.evaluation import PieceEvaluator
from collsafe.integrations._shared.health import Health
from collsafe.integrations._shared.merging import SUM, Numbers, is_repeatable, rule_of
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.wrapping import Wrapping, wrapped

_ADVICE = "Use a batch size of {rows}, and multiply accumulate_grad_batches by {count}"
_OTHER_VARIANTS = (Variant.FINER, Variant.PAIRED)


class _KeptBatch(NamedTuple):
    """One batch of the window, as Lightning would pass it to ``training_step``."""

    batch_index: int
    arguments: dict[str, Any]
    generators: SavedGenerators | None = None
    """As they were before it, where the loader may have drawn since the window's previous batch."""


_MakeClosure = Callable[[_KeptBatch], Any]
"""Gives Lightning's closure for a batch, which runs ``training_step`` and backward."""


class Retries:
    """Runs the batches of one stage in pieces."""

    def __init__(
        self, trainer: Any, options: Options, health: Health, target: Callable[[], object]
    ) -> None:
        self._trainer = trainer
        self._options = options
        self._health = health
        self._target = target
        self._cutter = Cutter(options, trainer.lightning_module)

        self.tries = self._cutter.tries()
        """The tries of the present window."""
        self._window: list[_KeptBatch] = []
        self._has_run_batch = False
        """Whether the present batch has run before, and so has failed."""
        self._metrics_before_batch: MetricsSnapshot | None = None
        self._share = 1.0
        """The share of the piece that is running."""
        self._logged_in_checks: dict[Cutting, Numbers] = {}
        """What the present batch has logged in the runs of its checks."""
        self._warned_of: set[str] = set()
        self._evaluator = PieceEvaluator(self._cutter, options.exact)
        self._evaluates_together = True

    # Training

    def begin_batch(self, run_arguments: tuple[Any, ...]) -> None:
        """``run_arguments`` are those of the optimization loop's ``run``."""
        if not self._options.retry:
            return
        step_arguments = run_arguments[-1]
        is_automatic = self._trainer.lightning_module.automatic_optimization
        if not (is_automatic and "batch" in step_arguments):
            raise TypeError(
                "guard cannot cut a step that updates by itself or takes dataloader_iter. "
                "Leave out retry=, and use collsafe.attempts inside training_step."
            )
        generators = None
        if self._window and self._options.policy.reruns:
            generators = SavedGenerators(self._options.ignore, self._options.restore)
        self._window.append(_KeptBatch(run_arguments[1], step_arguments.copy(), generators))
        step_arguments["batch"] = self._cutter.whole(step_arguments["batch"])
        self._has_run_batch = False
        self._logged_in_checks = {}
        self._metrics_before_batch = MetricsSnapshot(self._trainer)

    def end_window(self) -> None:
        self.tries.log_advice(_ADVICE)
        self.tries = self._cutter.tries()
        self._window = []

    def resume_window(self, batches: list[tuple[int, dict[str, Any]]]) -> None:
        """After ``end_window``: the window goes on, with these batches as its earlier ones."""
        if self._options.retry:
            self._window = [_KeptBatch(*batch) for batch in batches]

    def trying(self, run_arguments: tuple[Any, ...]) -> AbstractContextManager[None]:
        """A context around one try at the present batch."""
        has_failed = self._has_run_batch
        self._has_run_batch = True
        if not self.tries.retries:
            batch = run_arguments[-1].get("batch") if run_arguments else None
            return self._health.forward(self._trainer.lightning_module, batch)
        # The pieces run inside the optimizer's closure. So the optimizer steps once, and one that
        # calls its closure many times, as L-BFGS does, sees all pieces each time.
        loop = self._trainer.fit_loop.epoch_loop.automatic_optimization
        return wrapped([(loop, "_make_closure", functools.partial(self._make_closure, has_failed))])

    def weighed(self, loss: Any) -> Any:
        """The loss to run backward on: the piece's own, times its share."""
        return times_share(loss, self._share)

    def _make_closure(
        self,
        has_failed: bool,
        plain: Callable[..., Any],
        arguments: Any,
        optimizer: Any,
        batch_index: int,
    ) -> Any:
        metrics_before_batch = self._metrics_before_batch
        assert metrics_before_batch is not None
        runner = self.tries.runner
        present_number = len(self._window) - 1
        first_number = present_number
        if has_failed:
            # The failure has cost the gradients of the window's earlier batches, and has put the
            # module's attributes back to before them.
            first_number = runner.first_batch_number
            self._health.restart_window()

        def make_closure(kept: _KeptBatch) -> Any:
            return plain(kept.arguments, optimizer, kept.batch_index)

        def run_all_pieces() -> Any:
            engine = getattr(self._trainer.strategy, "deepspeed_engine", None)
            for number in range(first_number, present_number):
                with self._averaging_as_at_first(runner):
                    self._train_in_pieces(make_closure, runner, number)
                if engine is not None:
                    # The engine's ``step`` counted this batch the first time.
                    engine.micro_steps += 1
            metrics_before_batch.restore()
            result = self._train_in_pieces(make_closure, runner, present_number)
            runner.end_check()
            return result

        closure = plain(arguments, optimizer, batch_index)
        closure.closure = run_all_pieces
        return closure

    def _averaging_as_at_first(self, runner: Runner) -> AbstractContextManager[None]:
        """For an earlier batch. A rerun must leave it unaveraged, or it would round otherwise."""
        strategy = self._trainer.strategy
        if runner.run.is_rerun and hasattr(strategy, "block_backward_sync"):
            blocking: AbstractContextManager[None] = strategy.block_backward_sync()
            return blocking
        return contextlib.nullcontext()

    def _train_in_pieces(self, make_closure: _MakeClosure, runner: Runner, number: int) -> Any:
        """Run the window's batch with this number. Returns Lightning's result for all of it."""
        kept = self._window[number]
        if runner.run.is_rerun and kept.generators is not None:
            kept.generators.restore()
        # Only the present batch logs and counts. An earlier batch has done so before, and a check
        # must not.
        counts = number == len(self._window) - 1 and not runner.is_check
        is_replay = not (counts or runner.is_check)
        pieces = self._cutter.pieces(runner, kept.arguments["batch"], number)
        rows = [_rows_of(piece) for piece in pieces if not piece.is_repeat]
        logs = HeldLogs(self._trainer)
        outputs = []
        shares = []
        for piece in pieces:
            is_first = piece is pieces[0]
            is_real = not piece.is_repeat
            arguments = type(kept.arguments)(kept.arguments, batch=piece.batch)
            closure = make_closure(kept._replace(arguments=arguments))
            if not is_first:
                closure._zero_grad_fn = None
            with (
                runner.piece(pieces, piece, may_update=counts),
                logs.holding(piece, counts and is_real, is_replay and is_real),
                self._health.forward(self._trainer.lightning_module, piece.batch, int(is_first)),
            ):
                result = self._run_closure(closure, piece)
            result.closure_loss = None  # It holds the piece's graph.
            if not piece.is_repeat:
                outputs.append(result.asdict())
                shares.append(piece.share)
        losses = [output.pop("loss") for output in outputs]
        cutting = runner.cutting_of(number)
        means = {BY_ROWS: rows}
        if cutting.weighting != SUM:
            means = {cutting.weighting: shares} | means
        numbers = Numbers(means | {SUM: shares})
        logs.add_to(numbers)
        _add_outputs(outputs, numbers)
        if runner.is_check and number == len(self._window) - 1:
            self._logged_in_checks[cutting] = numbers
        runner.end_batch()

        merged = {}
        if counts:
            merged = self._merged(numbers, cutting, logs.names_from_hooks())
            unknown = self._unknown_on_any_rank(numbers, merged, cutting)
            logs.flush(merged, unknown)
            merged |= {name: numbers.merged(name, SUM) * math.nan for name in unknown}
        result.loss = joined(losses, shares)
        result.extra = _whole_output(outputs, shares, merged)
        return result

    def _merged(
        self, numbers: Numbers, cutting: Cutting, from_hooks: set[Hashable]
    ) -> dict[Hashable, Any]:
        """The whole batch's numbers, as far as the runs of its check make them known."""
        if numbers.piece_count == 1 or not self._options.exact:
            return {
                name: numbers.merged(name, numbers.rules_for(name)[0]) for name in numbers.values
            }
        checked = self._logged_in_checks.get(cutting)
        other = None if checked is None else self._other_cut(cutting, checked)
        if checked is None or other is None:
            return {}

        merged = {}
        for name in numbers.values.keys() & checked.values.keys() & other.values.keys():
            rule = rule_of(name, checked, other)
            # The check's run of the whole batch had other random draws, and no backward pass.
            is_in_whole = other.piece_count == 1 and name not in from_hooks
            if rule is not None:
                merged[name] = numbers.merged(name, rule)
            elif is_in_whole and is_repeatable(name, numbers, checked):
                merged[name] = other.merged(name, SUM)
        return merged

    def _other_cut(self, cutting: Cutting, checked: Numbers) -> Numbers | None:
        """What the check has logged with another number of pieces, and at best with one."""
        for other in (WHOLE, *(replace(cutting, variant=variant) for variant in _OTHER_VARIANTS)):
            numbers = self._logged_in_checks.get(other)
            if numbers is not None and numbers.piece_count != checked.piece_count:
                return numbers
        return None

    def _unknown_on_any_rank(
        self, numbers: Numbers, merged: dict[Hashable, Any], cutting: Cutting
    ) -> set[Hashable]:
        """The names of the numbers to leave out. With ``sync_dist``, all ranks must log alike."""
        if cutting.count == 1 or not self._options.exact:
            return set()
        team = team_of(self._target())
        own: dict[Key, float] = {str(name): 1.0 for name in numbers.values if name not in merged}
        sums = add_up(team, "the numbers of a retried step", lambda: own, self._options.seconds)
        unknown = set(map(str, sums))
        if team.rank == team.ranks[0]:
            for description in sorted(unknown - self._warned_of):
                log.warning(
                    "collsafe: %s is left out of each step that is retried in pieces, since they "
                    "give it neither as a sum nor as a mean.",
                    printable(description),
                )
        self._warned_of |= unknown
        return {name for name in numbers.values if str(name) in unknown}

    def _run_closure(self, closure: Any, piece: Piece) -> Any:
        # A check wants only the loss, but Lightning's closure enables gradients.
        if not torch.is_grad_enabled():
            closure._step_fn = torch.no_grad()(closure._step_fn)
        self._share = piece.share
        try:
            return closure.closure()
        finally:
            self._share = 1.0

    # Evaluation

    def evaluation_wrappings(self) -> list[Wrapping]:
        """What must be wrapped so that a batch of an evaluation is retried."""
        if not self._options.retry:
            return []
        trainer = self._trainer
        loops = (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        )
        wrappings: list[Wrapping] = []
        for loop in loops:
            wrappings.append((loop, "on_run_start", functools.partial(self._begin_loop, loop)))
        for method in ("validation_step", "test_step", "predict_step"):
            wrappings.append((trainer.strategy, method, self._evaluate))
        return wrappings

    def _begin_loop(self, loop: Any, plain: Callable[..., Any]) -> None:
        """Find out whether the ranks can meet at each batch.

        They cannot if they have different numbers of batches. They need to only if the model is
        sharded, and then the numbers must be equal anyway.
        """
        own_lengths = str(hash(tuple(loop.max_batches)))
        all_lengths = add_up(team_of(self._target()), "evaluation", lambda: {own_lengths: 1.0})
        has_equal_lengths = len(all_lengths) == 1 and math.inf not in loop.max_batches
        wrappers = registry.adapters_beneath(self._trainer.strategy.model)
        is_sharded = not all(wrapper.is_stateless() for wrapper in wrappers)
        self._evaluates_together = is_sharded or has_equal_lengths
        plain()

    def _evaluate(self, plain: Callable[..., Any], batch: Any, *args: Any) -> Any:
        metrics = MetricsSnapshot(self._trainer)

        def run_try(runner: Runner) -> Any:
            is_whole = runner.run.cutting.count == 1
            if runner.run.is_rerun or not is_whole:
                metrics.restore()
            if is_whole:
                return plain(self._cutter.whole(batch), *args)
            team = team_of(self._target()) if self._evaluates_together else None
            return self._evaluate_in_pieces(lambda piece: plain(piece, *args), batch, runner, team)

        if not self._evaluates_together:
            try:
                return self._retry_alone(run_try)
            except UnsoundPieces as error:
                reason = explain_refused_evaluation(str(error))
                raise RuntimeError(f"An evaluation has failed, and {reason}.") from error
        tries = self._cutter.tries(trains=False)
        for block in tries.blocks(self._target(), self._options.for_evaluation()):
            output = None  # Free the output of a failed try, which this rank may have finished.
            with block:
                output = run_try(tries.runner)
        return output

    def _evaluate_in_pieces(
        self, step: Callable[[Any], Any], batch: Any, runner: Runner, team: Team | None
    ) -> Any:
        real_logs = HeldLogs(self._trainer)
        real_outputs: list[Any] = []

        def run_pieces(pieces: list[Piece], numbers: Numbers, counts: bool) -> None:
            logs = real_logs if counts else HeldLogs(self._trainer)
            outputs = real_outputs if counts else []
            for piece in pieces:
                with logs.holding(piece, counts and not piece.is_repeat):
                    output = step(piece.batch)
                if not piece.is_repeat:
                    outputs.append(output)
            logs.add_to(numbers)
            _add_outputs(outputs, numbers)

        merged = self._evaluator.evaluate(run_pieces, batch, runner.run.cutting, team)
        real_logs.flush(merged)
        return _whole_output(real_outputs, [1.0] * len(real_outputs), merged)

    def _retry_alone(self, run_try: Callable[[Runner], Any]) -> Any:
        """Retry on this rank only, with no block."""
        policy = self._options.policy
        weighting = self._cutter.likely_weighting
        *runs, last_run = [Run(Cutting(2**number, weighting)) for number in range(policy.tries)]
        for run in runs:
            try:
                return run_try(Runner(run))
            except Exception as error:
                if not policy.retry.covers(lineage(type(error))):
                    raise
                log.warning(
                    "collsafe: retrying a batch of the evaluation after %s: %s",
                    type(error).__name__,
                    printable(first_line(message_of(error))),
                )
            gc.collect()
        return run_try(Runner(last_run))


def _rows_of(piece: Piece) -> float:
    with contextlib.suppress(ValueError):  # A batch that only ``cut=`` can read has no rows.
        return first_length(piece.batch)
    return piece.share


def _add_outputs(outputs: list[Any], numbers: Numbers) -> None:
    """Add the single floats that the pieces have returned. Rows and counts need no rule."""
    for index, output in enumerate(outputs):
        for name, field in fields_of(output).items():
            is_single_tensor = isinstance(field, torch.Tensor) and field.ndim == 0
            if is_single_tensor and field.is_floating_point():
                numbers.add(_name_of_output(name), index, field.detach())
            elif isinstance(field, float):
                numbers.add(_name_of_output(name), index, field)


def _name_of_output(field_name: str) -> str:
    return f"the returned value{field_name.removeprefix(ROOT_NAME)}"


def _whole_output(outputs: list[Any], shares: list[float], merged: dict[Hashable, Any]) -> Any:
    output = joined(outputs, fractions_of(shares))
    if not merged:
        return output
    return map_fields(output, lambda name, field: merged.get(_name_of_output(name), field))
