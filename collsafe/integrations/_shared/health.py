"""Whether a guarded run is learning: its losses, its gradients, and its dropped updates.

All checks of an accumulation window are read from the device together, just before the update.

A NaN or Inf ends a run only where it does harm: when an update is about to apply it, or when the
losses have had one for many steps in a row. Until then it is only a *finding*, which is kept to
name the rank and the cause. If the user has asked to skip such steps, it is raised at once.

A guard calls ``forward``, ``check_loss`` and ``backward`` for each micro-batch, and then
``before_update`` and ``end_step`` for the window. Those calls also drive the watch for spikes.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from collsafe import finite
from collsafe._batches.shapes import note_shapes
from collsafe._batches.unchecked import is_checked
from collsafe._protocol.causes import lineage
from collsafe._protocol.sums import Key, Sum
from collsafe._recovery.exchange import add_up, team_of
from collsafe.errors import NonFiniteError
from collsafe.integrations._shared.check_queue import CheckQueue
from collsafe.integrations._shared.evidence import (
    NO_LABELS,
    Extremes,
    Inputs,
    named_weights,
    watching_gradients,
    watching_outputs,
)
from collsafe.integrations._shared.findings import Explainer, Finding, MicroBatch, Place
from collsafe.integrations._shared.loss_counts import (
    LossCount,
    LossCounts,
    record_bad_losses,
    share_of_step,
)
from collsafe.integrations._shared.notices import Notice, Notices
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.spikes import SpikeWatch
from collsafe.integrations._shared.streaks import MAX_NONFINITE_STEPS, Streaks, Update

_NONFINITE_LINEAGE = lineage(NonFiniteError)

# The keys under which the ranks tell each other what became of a step.
_DROPPED = "dropped"
_RUINED = "ruined"


class _Response(enum.Enum):
    """What a non-finite value in training leads to."""

    WARN = enum.auto()
    RAISE_IF_HARMFUL = enum.auto()
    RAISE_AT_ONCE = enum.auto()
    """The error is going to be skipped or retried, and so ends no run."""


@dataclass(frozen=True)
class Counts:
    """What a run that resumes after a stop takes over. It is the same on all ranks."""

    bad_losses: float
    all_losses: float
    nonfinite_steps_in_a_row: int


class Health:
    """One rank's watch over one loop."""

    def __init__(self, options: Options) -> None:
        self._notices = Notices()
        self._streaks = Streaks(self._notices)
        self._losses = LossCounts()

        # The present micro-batch
        self.is_in_forward = False
        """Whether it has yet to give a loss."""
        self._model = nn.Module()
        self._micro_batch = MicroBatch()
        self._gradients = Extremes()
        self._is_scaled = False
        self._engine: Any = None
        self._has_checked_final_gradients = False

        # The present step, on this rank
        self._checks = CheckQueue()
        self._findings: dict[Place, Finding] = {}
        """The first finding in each place."""

        self.spikes = SpikeWatch(options, self._checks)

    @property
    def options(self) -> Options:
        return self.spikes.options

    @options.setter
    def options(self, options: Options) -> None:
        self.spikes.options = options

    @property
    def is_on(self) -> bool:
        return self.options.nonfinite != "ignore"

    @property
    def lets_harmless_losses_pass(self) -> bool:
        """Whether a run that goes on after a non-finite loss is known to be sound."""
        return self.is_on and self._response is _Response.RAISE_IF_HARMFUL

    @property
    def _response(self) -> _Response:
        if self.options.nonfinite == "warn":
            return _Response.WARN
        if self.options.policy.expects(_NONFINITE_LINEAGE):
            return _Response.RAISE_AT_ONCE
        return _Response.RAISE_IF_HARMFUL

    @property
    def _explainer(self) -> Explainer:
        return Explainer(self._model, self._engine, self.options.locate)

    # Each micro-batch

    @contextlib.contextmanager
    def forward(self, model: nn.Module, inputs: object, losses: int = 1) -> Iterator[None]:
        """Put this around a micro-batch. ``losses`` is how many losses it is expected to give."""
        note_shapes(inputs)
        self.is_in_forward = True
        if not self.is_on:
            if self.spikes.is_on:
                self._micro_batch = MicroBatch(Inputs(inputs))
            yield
            return
        self._model = model
        self._micro_batch = MicroBatch(Inputs(inputs))
        self._gradients = Extremes()
        self._has_checked_final_gradients = False
        # Count the losses in advance, so that the share of bad ones does not depend on how far the
        # micro-batch gets before a failure.
        self._losses.expect(losses)
        if self.options.locate:
            with watching_outputs(model, self._micro_batch.outputs):
                yield
        else:
            yield

    def check_loss(self, loss: object, in_float16: bool = False, trains: bool = True) -> None:
        """``trains`` says whether an update is at stake. If none is, a bad loss only warns."""
        self.is_in_forward = False
        if not (is_checked() and isinstance(loss, torch.Tensor)):
            return
        values = finite.floats_of(loss)
        if values is None:
            return
        if self.is_on:
            self._check_for_nan(loss, values, in_float16, trains)
        if trains:
            self.spikes.check_loss(values, self._micro_batch.inputs)

    def _check_for_nan(
        self, loss: torch.Tensor, values: torch.Tensor, in_float16: bool, trains: bool
    ) -> None:
        micro_batch = self._micro_batch
        micro_batch.in_float16 = in_float16 or values.dtype is torch.float16
        detached = loss.detach()

        def judge(answers: list[Any]) -> None:
            is_finite, is_zero, is_supervised = map(bool, answers)
            self._streaks.note_loss(is_zero)
            if trains and not is_supervised:
                self._notices.add(Notice.NO_LABELS, NO_LABELS)
            if not is_finite:
                self._losses.note_bad_loss()
                flaws = finite.flaws([("the loss", detached)])
                # The program may have mended the loss in place since.
                micro_batch.bad_loss = str(flaws[0]) if flaws else "the loss was not finite"
                self._found(Finding(Place.LOSS, micro_batch, micro_batch.bad_loss), trains)

        questions = [
            values.isfinite().all(),
            (values == 0).all(),
            micro_batch.inputs.is_supervised(),
        ]
        self._checks.add(questions, judge)
        if not trains:
            self.read_checks()  # Otherwise the queue would keep the inputs of a whole evaluation.

    @contextlib.contextmanager
    def backward(self, model: nn.Module, scaled: bool, engine: Any = None) -> Iterator[None]:
        """Put this around a backward pass. ``scaled`` says whether a loss scaler is in use.

        A scaler expects gradients to overflow, and then drops the update, so scaled gradients are
        not checked. ``engine`` is the DeepSpeed engine that runs the pass, if there is one.
        """
        self._model = model
        self._engine = engine
        self._is_scaled = scaled
        if scaled or not (self.is_on and is_checked()):
            yield
            return
        with watching_gradients(model, self._gradients):
            yield
        self._check_gradients(Place.OWN_GRADIENTS, self._gradients)

    # Each accumulation window

    def restart_window(self) -> None:
        """The window is run again from its start, so what it has shown so far does not count."""
        self._losses.restart_step()
        self._streaks.restart_step()
        self.spikes.restart_step()
        self._checks.clear()
        self._findings = {}

    def end_window(self) -> None:
        """Make the final checks in the window's last block, for a trainer that updates after it.

        Inside that block, a step with a finding can still be skipped.
        """
        self.spikes.check_gradients()
        if not self._checks.is_empty:
            self._read_final_checks()
            # The program may yet mend a bad gradient, so that gets another look at the update.
            self._has_checked_final_gradients = not self._findings

    def before_update(self) -> None:
        """Check the gradients that the optimizer is about to use. Raises if they are not finite."""
        if self._engine is not None:
            self.spikes.note_gradients_of_engine(self._engine)
        self._findings.pop(Place.FINAL_GRADIENTS, None)
        self._read_final_checks()
        final = self._findings.get(Place.FINAL_GRADIENTS)
        own = self._findings.get(Place.OWN_GRADIENTS)
        if self._engine is None:
            is_harmful = final is not None
        else:
            # An engine keeps the final gradients in buffers of its own. ZeRO 1 and 2 may look at
            # them by themselves, and drop the update.
            is_dropped = getattr(self._engine.optimizer, "check_grad_overflow", False)
            is_harmful = (own or final) is not None and not is_dropped
        culprit = own or final
        if is_harmful and culprit is not None:
            self._findings = {}
            raise self._explainer.error_for(culprit)
        self.spikes.note_update()

    def _read_final_checks(self) -> None:
        if self.is_on and not (self._is_scaled or self._has_checked_final_gradients):
            # A pipeline updates in the midst of its batch, and so while ``backward`` is open.
            self._check_gradients(Place.OWN_GRADIENTS, self._gradients)
            final = Extremes()
            for name, parameter in self._model.named_parameters():
                if parameter.grad is not None:
                    final.note(f"the final gradient of {name}", parameter.grad)
            self._check_gradients(Place.FINAL_GRADIENTS, final)
        self.spikes.check_gradients()
        self.read_checks()

    # The checks

    def read_checks(self) -> None:
        """Make the queued checks, with one read of the device."""
        self._checks.read()

    def _check_gradients(self, place: Place, extremes: Extremes) -> None:
        micro_batch = self._micro_batch
        noted = extremes.take()

        def judge(bounds: list[Any]) -> None:
            flaw = noted.first_flaw(bounds)
            if flaw is not None:
                self._found(Finding(place, micro_batch, str(flaw)), trains=True)

        self._checks.add(noted.bounds, judge)

    def _found(self, finding: Finding, trains: bool) -> None:
        """Raise, warn, or wait and see, as the options say."""
        response = self._response if trains else _Response.WARN
        if response is _Response.RAISE_AT_ONCE:
            raise self._explainer.error_for(finding)
        if response is _Response.RAISE_IF_HARMFUL:
            self._findings.setdefault(finding.place, finding)
        else:
            self._warn_of(finding)

    def _warn_of(self, finding: Finding, *remarks: str) -> None:
        if self._notices.has(Notice.NONFINITE):
            return  # To explain it is costly, and only the first is logged.
        is_averaged = finding.place is Place.FINAL_GRADIENTS
        notice = Notice.NONFINITE_AVERAGE if is_averaged else Notice.NONFINITE
        self._notices.add(notice, self._explainer.explain(finding, *remarks))

    # Between steps

    def has_news(self) -> bool:
        """Whether ``end_step`` may have something to tell the other ranks.

        It is asked before the step is over, so a count that is one short of its limit is news.
        """
        if self._losses.has_bad_losses or self._findings or self._notices.pending:
            return True
        return self._streaks.is_near_a_notice()

    def end_step(
        self, target: object, update: Update, trains: bool = True, is_quiet: bool = False
    ) -> float:
        """Finish a step. Every rank must call it, since the ranks may meet here, and may all raise.

        ``is_quiet`` means that all ranks know that ``has_news`` was false on every rank. They then
        need not meet, and what has come up since waits for the next step. Returns the share of the
        step's losses that were not finite.
        """
        if trains:
            self.spikes.end_step(target, is_skipped=update is Update.NOT_TRIED)
        if not self.is_on:
            self._checks.clear()
            return 0.0
        findings = self._findings
        if update is Update.NOT_TRIED:
            findings = {}
        else:
            self._streaks.count_update(update)
        own = self._losses.end_step()
        self._micro_batch = MicroBatch()
        self._checks.clear()
        self._findings = {}

        count = self._losses.since_last_log or LossCount()
        if is_quiet and not count.bad:
            self._losses.since_last_log = count  # The share is 0, whatever the total.
            if update is not Update.NOT_TRIED:
                self._streaks.nonfinite_steps = 0
            return 0.0

        if update is Update.DROPPED:
            own[_DROPPED] = 1.0
        first = findings.get(Place.LOSS) or findings.get(Place.OWN_GRADIENTS)
        if first is not None and self._has_ruined_weights(findings, update):
            own[_RUINED] = 1.0
        elif first is not None:
            self._warn_of(first, "It has not reached the weights, so the run goes on")
        sums = self._compare_with_peers(target, own, trains)

        share = share_of_step(sums)
        if _RUINED in sums:
            culprit = findings[Place.OWN_GRADIENTS] if _RUINED in own else None
            self._raise_on_all(target, culprit, "It has reached the weights")
        may_end_run = update is not Update.NOT_TRIED and self.lets_harmless_losses_pass
        if may_end_run and self._streaks.count_bad_losses(share, _DROPPED in sums):
            remark = f"The last {MAX_NONFINITE_STEPS} steps have all had such a loss"
            self._raise_on_all(target, findings.get(Place.LOSS), remark)
        return share

    def _has_ruined_weights(self, findings: dict[Place, Finding], update: Update) -> bool:
        """Whether a bad gradient has made the weights non-finite.

        An optimizer that steps during backward, as LOMO does, gets past ``before_update``.
        """
        if update is not Update.APPLIED or Place.OWN_GRADIENTS not in findings:
            return False
        return bool(finite.flaws(named_weights(self._model, trained=True)))

    def _raise_on_all(self, target: object, own: Finding | None, remark: str) -> None:
        """Raise on every rank, with an error that names the ranks that have a finding."""

        def raise_own() -> dict[Key, float]:
            if own is not None:
                raise self._explainer.error_for(own, remark)
            return {}

        add_up(team_of(target), "the health check's result", raise_own, self.options.seconds)

    def _compare_with_peers(
        self, target: object, more: dict[Key, float], trains: bool
    ) -> dict[Key, Sum]:
        """Add up the ranks' counts of losses, and whatever ``more`` has, and log their notices."""
        own = self._losses.take_untold() | more
        own_notices = self._notices.take_pending()
        for notice in own_notices:
            own[notice.value] = 1.0

        team = team_of(target)
        sums = add_up(team, "the health check", lambda: own, self.options.seconds)

        self._losses.add_sums(sums)
        # An error that was raised is in the journal already.
        was_raised = trains and self._response is _Response.RAISE_AT_ONCE
        if not was_raised:
            record_bad_losses(sums, team.rank)
        self._notices.report(own_notices, sums, team.rank)
        return sums

    def counts(self, target: object) -> Counts:
        """The counts to keep in a checkpoint. Every rank must call it, between two steps."""
        if self.is_on:
            self._compare_with_peers(target, {}, trains=True)
        count = self._losses.since_last_log or LossCount()
        return Counts(count.bad, count.total, self._streaks.nonfinite_steps)

    def resume(self, counts: Counts) -> None:
        if counts.all_losses:
            self._losses.since_last_log = LossCount(counts.bad_losses, counts.all_losses)
        self._streaks.nonfinite_steps = counts.nonfinite_steps_in_a_row

    def memory(self) -> object:
        """All that outlasts a micro-batch, for a mark. It can be pickled."""
        return self._notices, self._streaks, self._losses, self.spikes.memory()

    def recall(self, memory: Any) -> None:
        """Go back to a copy of what ``memory`` has returned."""
        self.restart_window()
        self._notices, self._streaks, self._losses, spikes = memory
        self.spikes.recall(spikes)

    def take_share(self, prefix: str = "") -> dict[str, float]:
        """The metric for the steps since it was last taken, or nothing if they had no loss.

        It is the same on every rank.
        """
        return self._losses.take_share(prefix)
