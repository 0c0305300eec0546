"""Evaluate one batch in pieces, and give its numbers only if they are those of the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from collsafe._batches import weighting
from collsafe._batches.pieces import Piece
from collsafe._recovery.exchange import add_up
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.retrying.runs import Cutting, Run, UnsoundPieces, Variant
from collsafe._runtime.team import Team
from collsafe._step.checking.draws import call_with_draws_held
from collsafe.integrations._shared.cutter import Cutter
from collsafe.integrations._shared.merging import Numbers, Rule, rule_of

RunPieces = Callable[[list[Piece], Numbers, bool], None]
"""Runs the pieces, and adds their numbers. If the last argument is false, it leaves no trace."""


class PieceEvaluator:
    """Runs the evaluation batches of one trainer in pieces."""

    def __init__(self, cutter: Cutter, is_exact: bool) -> None:
        self._cutter = cutter
        self._is_exact = is_exact
        self.known_rules: dict[Hashable, Rule] = {}
        """By a number's name. They serve for a batch that has no second cut to compare with."""

    def evaluate(
        self, run_pieces: RunPieces, batch: Any, cutting: Cutting, team: Team | None
    ) -> dict[Hashable, Any]:
        """The batch's numbers, by name. ``team`` is None if this rank retries by itself.

        Raises:
            UnsoundPieces: The pieces do not give one of the numbers.
        """
        numbers = self._run(run_pieces, batch, cutting, counts=True)
        rules = {name: numbers.rules_for(name)[0] for name in numbers.values}
        # All ranks run the same cuts, since each pass of a sharded model has collectives.
        if self._is_exact and _on_any_rank(bool(rules) and numbers.piece_count > 1, team):
            rules |= self._checked_rules(run_pieces, batch, cutting, numbers, team)
        return {name: numbers.merged(name, rule) for name, rule in rules.items()}

    def _checked_rules(
        self, run_pieces: RunPieces, batch: Any, cutting: Cutting, real: Numbers, team: Team | None
    ) -> dict[Hashable, Rule]:
        finer_cutting = replace(cutting, variant=Variant.FINER)
        finer = self._run(run_pieces, batch, finer_cutting)
        has_finer_cut = finer.piece_count > real.piece_count
        found = _rules_of(real, finer) if has_finer_cut else {}
        if _on_any_rank(has_finer_cut and len(found) < len(real.values), team):
            # The step may draw random numbers, and each cut gives a row other ones.
            with _DrawsHeld():  # type: ignore[no-untyped-call]
                held = [self._run(run_pieces, batch, how) for how in (cutting, finer_cutting)]
            if has_finer_cut:
                found = _rules_of(*held) | found
        if real.piece_count == 1:
            return {}

        if not has_finer_cut:
            found = {
                name: self.known_rules[name] for name in real.values if name in self.known_rules
            }
        for name in real.values:
            if name not in found:
                raise UnsoundPieces(_explain(name, has_finer_cut))
        self.known_rules |= found
        # A rule that was found on another batch may go by a mask that this one does not have.
        return {name: rule for name, rule in found.items() if rule in real.rules_for(name)}

    def _run(
        self, run_pieces: RunPieces, batch: Any, cutting: Cutting, counts: bool = False
    ) -> Numbers:
        shares = {}
        for candidate in (cutting.weighting, *weighting.candidates(batch)):
            pieces = self._pieces(batch, replace(cutting, weighting=candidate))
            shares[candidate] = [piece.share for piece in pieces if not piece.is_repeat]
        numbers = Numbers(shares)
        run_pieces(self._pieces(batch, cutting), numbers, counts)
        return numbers

    def _pieces(self, batch: Any, cutting: Cutting) -> list[Piece]:
        # A piece with no supervised token adds nothing to the loss, but its predictions count.
        return self._cutter.pieces(Runner(Run(cutting)), batch, keeps_empty=True)


def _rules_of(numbers: Numbers, other: Numbers) -> dict[Hashable, Rule]:
    rules = {name: rule_of(name, numbers, other) for name in numbers.values}
    return {name: rule for name, rule in rules.items() if rule is not None}


def _explain(name: Hashable, has_finer_cut: bool) -> str:
    """A clause that follows "since"."""
    if has_finer_cut:
        return f"{name} of the evaluation differs from cut to cut, as a mean and as a sum"
    return f"pieces of one row do not show whether {name} of the evaluation is a mean or a sum"


def _on_any_rank(condition: bool, team: Team | None) -> bool:
    if team is None:
        return condition
    return bool(add_up(team, "the check of an evaluation", lambda: {1: 1.0} if condition else {}))


class _DrawsHeld(TorchDispatchMode):
    """Inside, each random draw of torch gives fixed values."""

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return call_with_draws_held(operator, args, kwargs or {})
