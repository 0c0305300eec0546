"""The series of runs for one step, from its first try to the one that passes or is the last.

After the first failure, the order is:

1. For a trainer, the whole batch with its activations on the host.
2. The *tries* proper, in 2, 4, 8 pieces and so on. Each is checked first. A loop that does not
   call ``split`` runs whole in each try, with its activations on the host.
3. The *fallback*: the whole batch with its activations on the host. It comes early if a check
   finds that the batch cannot be cut.

A run that fails on a bad value is outside this order. It is followed by its *rerun*, and a bad
value in that is final.
"""

from __future__ import annotations

import dataclasses
import gc
import sys
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from collsafe._batches.weighting import BY_LABELS, BY_ROWS, Weighting
from collsafe._protocol import report
from collsafe._protocol.facts import BACKWARD, UPDATED
from collsafe._protocol.messages import Verdict
from collsafe._protocol.sums import Key
from collsafe._protocol.text import first_line, name_ranks, printable
from collsafe._recovery.block import StepBlock
from collsafe._recovery.exchange import add_up
from collsafe._recovery.options import Report, StepOptions
from collsafe._recovery.policy import (
    Decision,
    ErrorClasses,
    Policy,
    Raise,
    Refusal,
    Retry,
    is_bad_value,
)
from collsafe._recovery.retrying import transients
from collsafe._recovery.retrying.advice import Adviser, FinishedStep
from collsafe._recovery.retrying.check import Check, Exact, Finding, Inexact
from collsafe._recovery.retrying.contributions import Contributions
from collsafe._recovery.retrying.runner import Runner
from collsafe._recovery.retrying.runs import (
    Cutting,
    Ending,
    GradientsWereNeeded,
    Result,
    RetryLoopError,
    Run,
    RunOver,
    UnsoundPieces,
)
from collsafe._runtime import contacts, journal
from collsafe._runtime.block import Failed
from collsafe._runtime.cpython import frames
from collsafe._runtime.team import Team
from collsafe._settings import log
from collsafe._step import tracked_step
from collsafe._step.tracked_step import TrackedStep

__protected__ = True

_ADVICE_FOR_OWN_LOOP = "Use batches of {rows} rows, and accumulate {count} times as many"
_ON_THE_HOST = "whole, with its activations on the host"
_EARLIER_GRADIENTS_LOST = (
    "the failure has also cost the gradients from before the attempt. "
    "Put the whole accumulation window in one attempt"
)
_ONCE_MORE = "once more, unchanged, to see whether the fault repeats"
_REPRODUCED = (
    "its fault can be reproduced: it came again when the same batch ran once more with the same "
    "random state. That points to the data or the weights, or to hardware that fails every time"
)
_MAX_REASON_LENGTH = 500
_FIRST_RUN = Run()


def _classes(*classes: type[BaseException]) -> ErrorClasses:
    return ErrorClasses.checked(classes, "retry")


_RUN_OVER = _classes(RunOver)
_UNSOUND = _classes(UnsoundPieces)
_NEEDED_GRADIENTS = _classes(GradientsWereNeeded)
_ALL_BUT_MISUSE = dataclasses.replace(
    _classes(Exception), excepted_names=_classes(RetryLoopError).names
)


@dataclass(frozen=True)
class RetryStyle:
    """What kind of step is retried."""

    is_exact: bool = True
    """False if the user accepts pieces that have not been checked."""
    is_trainer: bool = False
    """A trainer can always cut its batch, and tries the whole on the host before it does."""
    trains: bool = True
    """False for an evaluation, which has no activations to move and no gradient to check."""
    unchecked_weighting: Weighting = BY_ROWS
    """The weighting for pieces that no check chooses one for."""
    earlier_gradients_lost: str = _EARLIER_GRADIENTS_LOST
    """Why a step is not retried whose failure has cost more gradients than its own."""


@dataclass
class _Loop:
    """What is remembered from one step of a loop to the next."""

    weighting: Weighting | None = None
    """The weighting that has passed the latest check. The next check tries it first."""
    adviser: Adviser = field(default_factory=Adviser)


_loops: weakref.WeakKeyDictionary[Any, _Loop] = weakref.WeakKeyDictionary()
"""The state of each loop, by the owner of its blocks."""


class Tries:
    """Gives a block for each run of one step."""

    def __init__(self, style: RetryStyle, check_loop: Callable[[], None] | None = None) -> None:
        """``check_loop`` is passed on to each ``Runner``."""
        self._style = style
        self._check_loop = check_loop
        self.number = 1
        """The number of the present try. A check and the fallback keep the number of their try."""
        self.retries = 0
        """How often the step has failed and been run again. Checks do not count."""
        self._reruns = 0
        """How many of the retries were for a bad value."""
        self.runner = Runner(_FIRST_RUN)
        """The runner of the present run."""

        self._cleared: list[Cutting] = []
        """How to cut each of the window's first batches, as a check has found."""
        self._unchecked = Cutting()
        """How to cut the batches where no check is wanted."""
        self._dropped_weight_ids: set[int] = set()
        self._has_split = style.is_trainer
        self._rows = 0
        self._whole_may_fit = True
        self._why_not_cut: str | None = None

        self._contributions: Contributions | None = None
        """Those of the window since its latest failure. None unless a rerun may follow."""
        self._failed_contributions: Contributions | None = None

        self._first_failure: Failed | None = None
        self._latest_failure: Verdict | None = None
        self._result: Result | None = None
        """The result of the run that has just been put back."""
        self._policy = Policy()
        self._team: Team | None = None
        self._owner: object = None
        self._logs = False

    def blocks(self, target: object, options: StepOptions) -> Generator[StepBlock, None, None]:
        """Yields blocks until one is not run again. The caller must enter each.

        A step of several micro-batches calls this for each of them, and the count goes on.
        """
        self._policy = options.policy
        runs = self._with_reruns(self._runs())
        run = next(runs)
        while True:
            self.runner = Runner(run, self._cleared[:], self._dropped_weight_ids, self._check_loop)
            block = StepBlock(target, self._options_for(run, options), self._number_of(run))
            try:
                yield block
            except GeneratorExit:
                if isinstance(block.decision, Retry):
                    log.warning(
                        "collsafe: a loop over attempts was left when a retry was due, so its "
                        "batch was not trained on. If other ranks retry, they now diverge. "
                        "Let the loop end by itself, with no break or return."
                    )
                raise
            if not block.was_opened:
                raise RuntimeError(
                    "An attempt was never entered. "
                    "Write: for attempt in collsafe.attempts(...): with attempt: ..."
                )
            self._owner = block.owner
            self._logs = block.logs
            self._has_split |= self.runner.has_split
            self._rows = max(self._rows, self.runner.rows)
            self.runner.tracked = None  # Free the copies from which the step is put back.
            if not isinstance(block.decision, Retry):
                return
            assert self._result is not None
            # A run that ended as planned has used its graph up.
            if self._result.ending is not Ending.AS_PLANNED:
                _free_memory()
            self._failed_contributions = self._contributions
            self._contributions = None
            run = runs.send(self._result)

    def log_advice(self, remedy: str = _ADVICE_FOR_OWN_LOOP) -> None:
        """Call it when the step is over. ``Adviser.note`` explains ``remedy``."""
        if self._logs and self._policy.retry:
            pieces = self.runner.cutting_of(0).count
            self._loop().adviser.note(FinishedStep(self._is_cramped, pieces, self._rows), remedy)

    @property
    def _is_cramped(self) -> bool:
        """Whether the step has had a retry that is meant to save memory."""
        return self.retries > self._reruns

    def _loop(self) -> _Loop:
        loop = _loops.get(self._owner)
        if loop is None:
            loop = _Loop()
            _loops[self._owner] = loop
        return loop

    # The order of the runs

    def _with_reruns(self, runs: Generator[Run, Result, None]) -> Generator[Run, Result, None]:
        """Yield the same runs, and a rerun after each that has failed on a bad value."""
        run = next(runs)
        while True:
            result = yield run
            if result.ending is Ending.BAD_VALUE:
                self._announce(_ONCE_MORE)
                self._reruns += 1
                result = yield dataclasses.replace(run, is_rerun=True)
            run = runs.send(result)

    def _number_of(self, run: Run) -> int:
        """A rerun is shown as the next try. It uses up none, and so leads to no finer cut."""
        return self.number + run.is_rerun

    def _runs(self) -> Generator[Run, Result, None]:
        """Yield the runs in order. The generator is sent the result of each that was put back."""
        style = self._style
        last_number = self._policy.tries
        # Reset these, since they are about one micro-batch, and the window may have had others.
        self._first_failure = None
        self._why_not_cut = None
        if not self._is_cramped:
            yield _FIRST_RUN
            if style.is_trainer and style.trains:
                self._announce(_ON_THE_HOST)
                yield Run(offloads=True)
                self._whole_may_fit = False
        else:
            # A later micro-batch of a window that has failed. If it fails too, all run again.
            yield Run(self._unchecked, offloads=True)

        # If earlier batches were cleared, their number of pieces is worth a check on the new batch
        # too. Otherwise go on to the next try.
        first_number = self.number if self._cleared else self.number + 1
        for number in range(first_number, last_number + 1):
            self.number = number
            self._announce(f"attempt {number} of {last_number}")
            yield from self._runs_of_one_try(is_last=number == last_number)
            self._cleared = []
            if self._why_not_cut is not None:
                self._log("collsafe: the batch cannot be cut, since %s.", self._why_not_cut)
                break

        self._unchecked = Cutting()
        self._announce(_ON_THE_HOST)
        yield Run(offloads=True, is_last=True)

    def _runs_of_one_try(self, is_last: bool) -> Generator[Run, Result, None]:
        style = self._style
        count = 2 ** (self.number - 1)
        if not style.trains:
            weighting = self._loop().weighting or style.unchecked_weighting
            yield Run(Cutting(count, weighting), is_last=is_last)
            return

        first_guess = self._agree_on_start()
        if not self._has_split:
            result = yield Run(offloads=True, restarts_if_split=True, is_last=is_last)
            if result.ending is not Ending.AS_PLANNED:
                return

        # Only the last try also moves its activations to the host, to have the best chance. The
        # earlier tries are faster without those copies.
        offloads = is_last
        if style.is_exact and sys.modules.get("torch"):
            finding = yield from self._check(count, offloads, first_guess)
            if isinstance(finding, Inexact):
                self._why_not_cut = finding.reason
            if not isinstance(finding, Exact):
                return
            self._cleared += [finding.cutting] * finding.batch_count
        else:
            self._unchecked = Cutting(count, style.unchecked_weighting)
        result = yield Run(self._unchecked, offloads=offloads)
        if result.ending is Ending.OTHER_ERROR:
            self._why_not_cut = result.reason

    def _check(
        self, count: int, offloads: bool, first_guess: Weighting
    ) -> Generator[Run, Result, Finding]:
        assert self._team is not None
        check = Check(self._team, count, offloads, self._whole_may_fit)
        finding = yield from check.runs(first_guess)
        self._whole_may_fit = check.whole_may_fit
        if isinstance(finding, Exact):
            self._loop().weighting = finding.cutting.weighting
        return finding

    def _agree_on_start(self) -> Weighting:
        """Learn whether any rank has called ``split``. Returns the weighting to check first."""
        assert self._team is not None
        guess = self._loop().weighting
        if guess is None:
            guess = self._style.unchecked_weighting if self._style.is_trainer else BY_LABELS
        own: dict[Key, float] = {guess.to_key(): float(self._has_split)}
        sums = add_up(self._team, f"the start of attempt {self.number}", lambda: own)
        self._has_split = any(found.total for found in sums.values())
        return Weighting.from_key(str(min(sums)))

    def _announce(self, how: str) -> None:
        assert self._latest_failure is not None
        self.retries += 1
        failure = report.headline(self._latest_failure) + journal.name_trainer_step()
        self._log("collsafe: retrying a step (%s): %s", how, failure)

    def _log(self, message: str, *arguments: object) -> None:
        if self._logs:
            log.warning(message, *arguments)

    # The block of one run

    def _options_for(self, run: Run, options: StepOptions) -> StepOptions:
        if not options.policy.retry:
            return options
        before_exit = options.before_exit
        runner = self.runner

        def end_body(has_raised: bool) -> None:
            try:
                if before_exit is not None:
                    before_exit(has_raised)
            except BaseException:
                has_raised = True
                raise
            finally:
                if self._contributions is not None:
                    contacts.remove(self._contributions)
                runner.end(has_raised)

        return options._replace(
            policy=options.policy if run is _FIRST_RUN else self._policy_for(run),
            after_entry=self._begin_body,
            before_exit=end_body,
            after_pass=self._record_transient_fault if run.is_rerun else None,
            report_failure=self._report,
        )

    def _begin_body(self, tracked: TrackedStep) -> None:
        self._team = tracked.state.team
        self.runner.begin(tracked, self._style.trains)
        if self._policy.reruns and not self.runner.is_check:
            self._contributions = self._contributions or Contributions()
            contacts.add(self._contributions)

    def _record_transient_fault(self) -> None:
        tracked = self.runner.tracked
        failed = self._failed_contributions or Contributions()
        passed = self._contributions or Contributions()
        assert tracked is not None and self._latest_failure is not None
        transients.record(tracked, self._latest_failure, failed, passed)

    def _policy_for(self, run: Run) -> Policy:
        """A policy under which the block ends quietly exactly if another run will follow."""
        policy = self._policy
        number = self._number_of(run)
        retried = _classes(RunOver, UnsoundPieces, *policy.retry.classes)
        if not self._style.trains:
            retried = policy.retry  # An evaluation has nothing to fall back on.
        return dataclasses.replace(
            policy,
            retry=retried if run.measure is None else _ALL_BUT_MISUSE,
            tries=number if run.is_last else number + 1,
            uncounted=_RUN_OVER,
            is_rerun=run.is_rerun,
        )

    def _report(self, failed: Failed, decision: Decision) -> Report:
        """Take note of a run that has failed, and say how its block is to report that."""
        verdict = failed.verdict
        first = self._first_failure or failed
        # A bad value may pass, and is then not what a later error is about.
        if not is_bad_value(verdict):
            self._first_failure = first
        is_put_back = verdict.problem is None and UPDATED not in verdict.facts
        if not is_put_back:
            return Report(failed)
        if decision == Raise(Refusal.EARLIER_GRADIENTS_LOST) or _has(verdict, _NEEDED_GRADIENTS):
            return Report(first, self._style.earlier_gradients_lost)

        ending = self._ending_of(verdict)
        if not isinstance(decision, Retry):
            if ending is Ending.BAD_VALUE and self.runner.run.is_rerun:
                return Report(failed, _REPRODUCED)
            if _has(verdict, _UNSOUND) and not self._style.trains:
                return Report(first, explain_refused_evaluation(_reason(verdict)))
            if self._why_not_cut is not None and ending is Ending.RETRIED_ERROR:
                return Report(first, _explain_refusal(self._why_not_cut))
            return Report(failed)

        runner = self.runner
        log.debug("collsafe: a run of the step has ended: %s", report.headline(verdict))
        self._result = Result(ending, _reason(verdict), runner.survey, runner.record)
        if BACKWARD in verdict.facts and runner.tracked is not None:
            self._dropped_weight_ids.update(map(id, runner.tracked.weights_with_spent_gradients()))
        if ending in (Ending.RETRIED_ERROR, Ending.BAD_VALUE) and not runner.run.is_optional:
            self._latest_failure = verdict
            return Report(failed)
        return Report(first, is_incident=False)

    def _ending_of(self, verdict: Verdict) -> Ending:
        if _RUN_OVER.covers_all(verdict):
            return Ending.AS_PLANNED
        if _has(verdict, _UNSOUND):
            return Ending.OTHER_ERROR
        if is_bad_value(verdict) and not self.runner.is_check:
            return Ending.BAD_VALUE
        errors_that_are_expected = _classes(RunOver, *self._policy.retry.classes)
        if errors_that_are_expected.covers_all(verdict):
            return Ending.RETRIED_ERROR
        return Ending.OTHER_ERROR


def _has(verdict: Verdict, classes: ErrorClasses) -> bool:
    """Whether any rank has raised one of the classes."""
    return any(classes.covers(cause.lineage) for cause in verdict.causes)


def _reason(verdict: Verdict) -> str:
    """Why pieces that have failed like this are of no use, as a clause that follows "since"."""
    for cause in verdict.causes:
        if _UNSOUND.covers(cause.lineage):
            words = first_line(cause.message, _MAX_REASON_LENGTH)
            return printable(f"on {name_ranks(cause.ranks)} {words}")
    return f"in pieces {report.headline(verdict).removesuffix('.')}"


def _explain_refusal(why_not_cut: str) -> str:
    return (
        f"its batch cannot be cut: {why_not_cut}. It has also failed {_ON_THE_HOST}. "
        "Use a smaller batch, or give exact=False to accept pieces that do not add up to it"
    )


def explain_refused_evaluation(why_not_cut: str) -> str:
    return (
        f"its batch cannot be cut: {why_not_cut}. "
        "Use a smaller batch, or give exact=False to accept the mean of its pieces"
    )


def _free_memory() -> None:
    """Free the failed run's activations, since the next run needs their memory.

    The frames that had ended were cleared with the traceback. But the frame with the loop lives
    on, and a variable such as ``loss`` in it holds the whole graph.
    """
    for frame in frames.walk(sys._getframe()):
        if not frames.module_of(frame).startswith("collsafe."):
            tracked_step.free_outputs_of_failed_steps(frames.variables(frame).values())
            break
    gc.collect()
