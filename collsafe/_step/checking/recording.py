"""Watch one run of a step whose batches are in pieces, and record its gradient and its loss."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import unittest.mock
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from collsafe._runtime.cpython.interrupt import calls_users_code
from collsafe._step.checking.measures import Measure
from collsafe._step.checking.operators import FLOAT32_EPSILON, OperatorWatch
from collsafe._step.checking.row_statistics import Statistics
from collsafe._step.checking.sketches import GradientSketch, Sketcher, on_host
from collsafe._step.checking.terms import Terms, term_of
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.restore import gradients
from collsafe._step.restore.generators import SavedGenerators
from collsafe._step.restore.part import parameters_of
from collsafe._step.restore.scaler import ScalerPart
from collsafe._step.tracking.observer import BackwardCall, Observer
from collsafe._step.tracking.state import StepState
from collsafe._torch import internals, survey

__protected__ = True
__may_wait_for_device__ = True

_DAMPING = 2.0**-10


class Stage(enum.Enum):
    """Where a gradient is looked at."""

    PRODUCED = enum.auto()
    """As backward produces it on this rank, which can be seen under every framework."""
    KEPT = enum.auto()
    """In ``grad`` after the last piece, which shows any clearing or clipping between pieces."""


class GradientKey(NamedTuple):
    stage: Stage
    weight_id: int


@dataclass
class Record:
    """What one run has given on this rank. Its tensors are still on the device."""

    gradients: dict[GradientKey, GradientSketch] = field(default_factory=dict)
    weights: dict[int, torch.Tensor] = field(default_factory=dict)
    """The weights that the gradients belong to, by id."""
    losses: dict[int, list[Terms]] = field(default_factory=dict)
    """By the batch's number: what each piece has run backward on, its share included."""
    statistics: Statistics = field(default_factory=Statistics)
    epsilon: float = FLOAT32_EPSILON
    """The rounding step of the run's coarsest arithmetic."""
    is_scaled: bool = False
    """Whether a loss scaler was in use, under which a gradient may overflow in any step."""

    def is_finite(self) -> bool:
        """Whether all gradients are finite. This reads from the device."""
        totals = on_host([sketch.total for sketch in self.gradients.values()])
        return all(total.isfinite().all() for total in totals)

    def is_zero(self) -> bool:
        """Whether all gradients are zero. This reads from the device."""
        totals = on_host([sketch.total for sketch in self.gradients.values()])
        return not any(total.any() for total in totals)


class Recording(Observer):
    """Records the gradient of a run, and changes nothing in it."""

    def __init__(self, step: StepState) -> None:
        self._step = step
        self._sketcher = Sketcher()
        self._hooks: dict[int, torch.utils.hooks.RemovableHandle] = {}
        self._optimized_ids = {id(weight) for weight in inventory.loose_weights()}
        self._other_leaves: weakref.WeakValueDictionary[int, torch.Tensor]
        self._other_leaves = weakref.WeakValueDictionary()
        """The leaves not known to be weights, by id: inputs, or tensors updated by hand."""
        self._is_muted = False
        self.record = Record()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context around the body of the step."""
        self._step.observers.append(self)
        try:
            yield
        finally:
            self._step.observers.remove(self)
            for hook in self._hooks.values():
                hook.remove()
            # Free the sketcher's signs, since the record outlives the run.
            self._sketcher = Sketcher()

    @contextlib.contextmanager
    def piece(self, batch_number: int, is_empty: bool) -> Iterator[None]:
        """A context around one piece. An empty piece is not recorded: its gradient is zeroed."""
        self._is_muted = is_empty
        try:
            yield
        finally:
            self._is_muted = False

    def end_batch(self) -> None:
        """Take note that all pieces of a batch have run."""

    def before_backward(self, call: BackwardCall) -> None:
        self.record.is_scaled = has_loss_scaler(self._step)
        # The graph tells which weights get a gradient, whatever the target or the framework is.
        leaves = gradients.leaves_behind(call.outputs)
        weights = []
        for leaf in leaves:
            if isinstance(leaf, torch.nn.Parameter) or id(leaf) in self._optimized_ids:
                weights.append(leaf)
            else:
                self._other_leaves[id(leaf)] = leaf
        if not weights and not internals.in_backward():
            weights = leaves  # If the program trains at all, it trains these plain tensors.

        for weight in weights:
            if id(weight) not in self._hooks:
                hook = functools.partial(self._note, Stage.PRODUCED, weight)
                self._hooks[id(weight)] = weight.register_hook(hook)

    @internals.never_compiled
    def _note(self, stage: Stage, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is None or self._is_muted:
            return
        sketch = self._sketcher.sketch(gradient)
        key = GradientKey(stage, id(weight))
        self.record.weights[id(weight)] = weight
        if key in self.record.gradients:
            self.record.gradients[key].add(sketch)
        else:
            self.record.gradients[key] = sketch


class CheckRecording(Recording):
    """Records a run that is only there to be compared, and ends it before the update."""

    def __init__(self, step: StepState, measure: Measure, end_run: Callable[[], None]) -> None:
        """``end_run`` must raise. It is called where the step turns to its update."""
        super().__init__(step)
        self._measure = measure
        self._end_run = end_run
        self._operators = OperatorWatch(end_run)
        self.record.statistics = self._operators.statistics
        self._piece_terms: Terms | None = None
        self._without_earlier_gradient: list[torch.Tensor] | None = None
        """The target's weights that had no gradient when backward first began."""

    @property
    def has_used_torch(self) -> bool:
        return self._operators.has_seen_operator

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().running())
            if "torch._dynamo" in sys.modules:
                # Compiled code hides its random draws, and would be compiled anew for each cut.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self._operators)
            yield

    @contextlib.contextmanager
    def piece(self, batch_number: int, is_empty: bool) -> Iterator[None]:
        self._piece_terms = []
        self.record.losses.setdefault(batch_number, []).append(self._piece_terms)
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().piece(batch_number, is_empty))
            # Give every piece the same generator states, to hold the draws of Python and NumPy
            # still.
            stack.callback(SavedGenerators(ignore=()).restore)
            stack.callback(self._end_piece)
            if self._measure.is_forward_only:
                # Drop the activations even under ``no_grad``, since a framework may switch
                # gradients on again.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _refuse))
            if self._measure is Measure.LOSS:
                stack.enter_context(torch.no_grad())
            for adapter in wrappers.outermost_adapters():
                if adapter.backward_method is not None:
                    stack.enter_context(self._in_place_of(adapter.wrapper, adapter.backward_method))
            self._operators.is_in_piece = True
            yield

    @contextlib.contextmanager
    def _in_place_of(self, wrapper: Any, method_name: str) -> Iterator[None]:
        """Note the loss in a framework's own backward method, and omit that in a forward-only run.

        The method cannot run without gradients.
        """
        plain = getattr(wrapper, method_name)

        @calls_users_code
        def backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._note_loss([loss], [None])
            if self._measure.is_forward_only:
                return loss
            piece_terms = self._piece_terms
            # Keep the loss from being noted again once the framework has scaled it.
            self._piece_terms = None
            try:
                return plain(loss, *args, **kwargs)
            finally:
                self._piece_terms = piece_terms

        with unittest.mock.patch.object(wrapper, method_name, backward):
            yield

    def _end_piece(self) -> None:
        self._operators.is_in_piece = False
        self._operators.terms.clear()
        self._piece_terms = None
        self.record.epsilon = self._operators.epsilon

    def end_batch(self) -> None:
        weights = [*self.record.weights.values(), *parameters_of(self._step.parts)]
        weights += self._other_leaves.values()
        self._operators.look_out_for(grad for _, grad in gradients.with_gradients(weights))

    def before_backward(self, call: BackwardCall) -> None:
        if not internals.in_backward():  # Activation checkpointing runs passes of its own.
            self._note_loss(call.outputs, call.output_gradients)
            if self._measure.is_forward_only:
                call.is_left_out = call.accumulates
                return
            if self._without_earlier_gradient is None:
                weights = parameters_of(self._step.parts) or gradients.leaves_behind(call.outputs)
                having = {id(weight) for weight, _ in gradients.with_gradients(weights)}
                self._without_earlier_gradient = [
                    weight for weight in weights if id(weight) not in having
                ]
            if self._measure is Measure.DAMPED_GRADIENT:
                call.output_gradients = tuple(seed * _DAMPING for seed in call.output_gradients)
        super().before_backward(call)

    def _note_loss(self, outputs: Sequence[Any], seeds: Sequence[Any]) -> None:
        """Note the loss's terms. A seed is the gradient that backward starts from. None means 1."""
        if self._piece_terms is None:
            return
        for output, seed in zip(outputs, seeds, strict=False):
            if not isinstance(output, torch.Tensor):
                continue
            local = survey.local_shard(output).detach()
            factor = 1.0 if seed is None else survey.local_shard(seed).detach()
            if local.ndim == 0:
                terms = self._operators.terms.terms_of(local)
                self._piece_terms += [(term * factor).float() for term in terms]
            else:
                self._piece_terms.append(term_of((local.float() * factor).sum()))

    def before_update(self, updater: object) -> None:
        self._end_run()

    def finish(self) -> None:
        """Look at the gradients that the run has left. Call it once, before they are dropped."""
        self._operators.look_out_for([])
        self._is_muted = False
        self.record.epsilon = self._operators.epsilon
        for weight, gradient in gradients.with_gradients(self._without_earlier_gradient or []):
            self._note(Stage.KEPT, weight, gradient)


def has_loss_scaler(step: StepState) -> bool:
    for part in step.parts:
        if isinstance(part, ScalerPart) and part.scaler.is_enabled():
            return True
    return any(adapter.scales_loss() for adapter in step.snapshots.adapters())


def _drop(activation: torch.Tensor) -> None:
    return None


def _refuse(dropped: None) -> torch.Tensor:
    raise RuntimeError("The step needs a gradient to compute its loss.")
