"""``StepBlock``, the one block behind ``agree_raise``, ``agreed``, ``attempts``, ``rescue`` and
``guard``.

A block goes through these phases:

1. ``open`` finds the team, which is the ranks that the target spans, and starts to follow the step.
2. The user's code runs.
3. ``close`` meets the other ranks. If any has failed, the team puts the step back and gives every
   rank the same verdict.
4. The policy decides what becomes of that failure, and the block carries the decision out.
5. The error is built, once, with all that is known by then.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType

from collsafe import _checks, _settings, _trace
from collsafe._kept.notes import Notes
from collsafe._protocol import exceptions, report
from collsafe._protocol.causes import lineage
from collsafe._protocol.facts import BACKWARD, JUMPED, values_of
from collsafe._protocol.sums import Sums
from collsafe._recovery import keeping, nesting, rechecks
from collsafe._recovery.exchange import add_up, note_failure
from collsafe._recovery.options import Report, Scope, StepOptions
from collsafe._recovery.policy import (
    Decision,
    History,
    Raise,
    Refusal,
    Rescue,
    Retry,
    Skip,
    decide,
    decide_on_exit,
)
from collsafe._recovery.rescuer import Rescuer
from collsafe._recovery.skips import SkipRecord
from collsafe._recovery.spikes import watches
from collsafe._recovery.step import Step
from collsafe._runtime import contacts, journal, patches
from collsafe._runtime.block import Block, Failed
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.interrupt import interrupt
from collsafe._runtime.team import Team
from collsafe._step import targets
from collsafe._step.restore.part import Part
from collsafe._step.tracked_step import TrackedStep, untracked
from collsafe.errors import RankError

__protected__ = True

_JOURNAL_KINDS: dict[type, str] = {Skip: "skip", Retry: "retry"}


class StepBlock:
    """One run of a ``with`` statement. It can be opened only once.

    The public blocks call ``open`` and ``close``. A guard uses it as a context manager.
    """

    def __init__(
        self,
        target: object,
        options: StepOptions,
        try_number: int = 1,
        rescuer: Rescuer | None = None,
    ) -> None:
        """``rescuer`` must be given if the policy rescues."""
        self._target = target
        self._options = options
        self._rescuer = rescuer
        self.try_number = try_number

        self.was_opened = False
        self.is_open = False
        self.decision: Decision | None = None
        """What became of the block's failure. None if it has not failed."""
        self.is_quiet = False
        """Whether the block has passed, and the option ``has_news`` gave false on every rank."""
        self.owner: object = None
        """What identifies the loop that the step belongs to. None if the block is no step."""
        self.logs = False
        """Whether this is the one rank that logs for the team."""

        # These are set only while the block is open, so that a block which the program holds on
        # to keeps no snapshot alive.
        self._entry: nesting.OpenBlock | None = None
        self._running: _Running | None = None
        self._injected: list[BaseException] = []
        """A fault that was injected at the entry, and that the body has yet to raise."""

    def __enter__(self) -> Step:
        step = Step()
        self.open(sys._getframe(1), step)
        return step

    def __exit__(
        self,
        error_class: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return self.close(error)
        finally:
            del error  # This frame joins the traceback, and must not form a cycle with it.

    @property
    def may_retry(self) -> bool:
        return bool(self._options.policy.retry)

    # Entering

    def open(self, caller: FrameType, step: Step | None) -> None:
        """Enter the block. It does not wait for peers.

        ``caller`` is the frame with the ``with`` statement. A failure is noted in ``step``.
        """
        settings = _settings.read()
        self.was_opened = True
        if _trace.at_first_use:
            _trace.first_use()
        if settings.disable:
            if not nesting.is_inside_a_block():
                # collsafe may have been switched off in mid-run, as in a notebook.
                patches.remove_all()
            self.is_open = True
            return

        options = self._options
        team, parts = targets.resolve(self._target)
        if contacts.listeners and len(team.ranks) > 1:
            contacts.announce()
        block = Block(
            self._name(),
            options.timeout or settings.timeout,
            options.strict or settings.strict,
            untracked(parts),
            frames.site(caller),
        )
        surround = watches.Surround(
            watches.owner_of(self._target, bool(parts), team),
            options.scope is Scope.STEP,
            options.policy.max_skips,
            team.rank == team.ranks[0],
        )
        running = _Running(team, block, step, surround)
        if options.scope is not Scope.CODE:
            self._begin_step(running, parts)
            if options.keep or settings.keep:
                self._begin_keeping(running, options.keep or settings.keep)
        try:
            team.enter(block)
        except BaseException:
            self._end_step(running, has_failed=False)
            raise
        self._running = running
        self._entry = nesting.push(block, self._leave, surround, caller)
        self.is_open = True
        if options.after_entry is not None:
            self._call_after_entry(options.after_entry, running)
        if _trace.listeners:
            self._trace_entry(block)

    def _name(self) -> str:
        if self.try_number == 1:
            return self._options.name
        # Blocks of different names do not meet. So a rank that has left the loop over attempts is
        # reported, and its next step is not taken for the others' retry.
        return f"{self._options.name or 'step'}, attempt {self.try_number}"

    def _begin_step(self, running: _Running, parts: list[Part]) -> None:
        """Start to follow the training step, so that it can be put back."""
        options = self._options
        policy = options.policy
        team = running.team
        block = running.block
        if self._rescuer is not None:
            self._rescuer.agree_on_token(team, block.timeout)

        is_one_step = options.scope is Scope.STEP
        tracked = TrackedStep(
            self._target,
            parts,
            team,
            timeout=block.timeout,
            ignore=options.ignore,
            restore=options.restore,
            is_one_step=is_one_step,
            drops_window=options.drops_window,
            may_recover=bool(policy.skip.classes or policy.retry.classes),
            # A step that draws its own data would fail for ever on the same random state. So the
            # second failure in a row reseeds the generators, or the first if only one step in a row
            # may be skipped.
            failures_before_new_seed=1 if policy.max_skips == 1 else 2,
            before_update=options.before_update,
            shared_start=options.shared_start,
        )
        running.tracked = tracked
        _checks.start(options.ignore)
        block.state = tracked.state
        block.frees_frames = True
        block.is_expected = policy.expects
        self.owner = tracked.owner
        self.logs = team.rank == team.ranks[0]
        if is_one_step and options.counts_in_journal:
            running.has_journal_step = journal.begin_step()
        if options.checks_earlier_gradients:
            running.watches_gradients = tracked.watch_earlier_gradients()
        if self._rescuer is not None:
            self._rescuer.start(team, tracked)

    def _begin_keeping(self, running: _Running, folder: str) -> None:
        is_one_step = self._options.scope is Scope.STEP
        notes = self._options.notes
        if notes is None and is_one_step and running.step is not None:
            notes = running.step._notes = Notes()
        if notes is not None:
            assert running.tracked is not None
            running.keeping = keeping.Keeping(folder, notes, is_one_step, self.try_number > 1)
            running.tracked.state.parts.append(running.keeping)

    def _call_after_entry(self, hook: Callable[[TrackedStep], None], running: _Running) -> None:
        assert running.tracked is not None
        try:
            hook(running.tracked)
        except BaseException as error:
            self.close(error)  # Python calls no ``__exit__`` after an ``__enter__`` that raises.
            raise

    def _trace_entry(self, block: Block) -> None:
        """Tell the trace hook of the entry. An injected fault is raised from there."""
        try:
            _trace.emit(_trace.Edge("enter", block.name))
        except BaseException as fault:
            if not block.is_expected(lineage(type(fault))):
                self.close(fault)
                raise
            # Python lets a ``with`` statement swallow only what its body raises. So a fault that
            # is to be skipped is raised at the body's first call, or else by ``close``.
            pending = self._injected
            pending.append(fault)
            interrupt(threading.get_ident(), lambda: bool(pending), pending.pop)

    # Leaving

    def close(self, error: BaseException | None) -> bool | None:
        """End the ``with`` statement. Returns what its ``__exit__`` is to return, or raises."""
        self.is_open = False
        if self._injected:
            error = self._injected.pop()
        entry = self._entry
        if entry is None:
            return None  # collsafe is switched off.
        self._entry = None
        try:
            return nesting.end_statement(entry, error) or None
        finally:
            del error, entry  # This frame joins the traceback, and must not form a cycle with it.

    def _leave(self, error: BaseException | None, may_recover: bool) -> bool:
        """Meet the other ranks. Returns whether a failure was skipped or is to be retried."""
        running = self._running
        assert running is not None
        self._running = None
        failed = None
        try:
            error = self._finish_body(running, error)
            if error is not None and running.keeping is not None:
                assert running.tracked is not None
                running.keeping.note_error(error, running.tracked.state.has_begun_backward)
            failed = self._meet_peers(running, error)
            if failed is None:
                if may_recover:
                    self._note_pass(running)
                return False
            error = self._settle(running, failed, may_recover)
            if isinstance(self.decision, Skip | Retry):
                return True
            raise error
        finally:
            if running.keeping is not None:
                self._end_keeping(running.keeping.notes, running.step)
            if running.has_journal_step:
                journal.end_step(not isinstance(self.decision, Retry))
            if self._rescuer is not None:
                self._rescuer.stop()
            # This frame joins the traceback, and each of these leads to the exception.
            del error, failed, running

    def _end_keeping(self, notes: Notes, step: Step | None) -> None:
        if self._options.notes is None and step is not None:
            step._notes = None
            notes.clear()
        elif isinstance(self.decision, Skip):
            notes.drop_present()
        elif isinstance(self.decision, Raise):
            notes.clear()

    def _finish_body(self, running: _Running, error: BaseException | None) -> BaseException | None:
        """Run the hooks that count as the body's last lines. Returns the error to vote with."""
        options = self._options
        block = running.block
        try:
            if options.before_exit is not None:
                options.before_exit(error is not None)
        except BaseException as raised:
            if error is None:
                error = raised
        if options.has_news is not None:
            block.is_rare = True
            block.sums = Sums.of(running.team.rank, {"news": 1.0} if options.has_news() else {})
        try:
            if error is None and running.tracked is not None:
                running.tracked.finish_body()
            if error is None and _trace.listeners:
                _trace.emit(_trace.Edge("exit", block.name))
        except BaseException as fault:
            return fault
        return error

    def _meet_peers(self, running: _Running, error: BaseException | None) -> Failed | None:
        """Returns None if the block has passed on all ranks."""
        has_failed = True  # This stays true if ``leave`` raises because an outer block has failed.
        try:
            failed = running.team.leave(running.block, error)
            has_failed = failed is not None
            return failed
        finally:
            self._end_step(running, has_failed)
            del error, running

    def _end_step(self, running: _Running, has_failed: bool) -> None:
        if self._rescuer is not None:
            if has_failed:
                self._rescuer.hold_off_sigterm()
            else:
                self._rescuer.stop()
        if running.tracked is not None:
            running.tracked.close(has_failed)

    def _note_pass(self, running: _Running) -> None:
        options = self._options
        if options.has_news is not None:
            self.is_quiet = running.block.sums == Sums()
        if options.policy.skip.classes:
            self._skip_record(running).note_pass()
        if options.after_pass is not None:
            options.after_pass()
        if options.scope is Scope.STEP:
            assert running.tracked is not None
            rechecks.after_pass(running.team, running.tracked)

    def _skip_record(self, running: _Running) -> SkipRecord:
        assert running.tracked is not None
        return SkipRecord(
            running.tracked.owner,
            self._options.name,
            running.block.site,
            self._options.policy,
            logs=self.logs,
        )

    # After a failure

    def _settle(self, running: _Running, failed: Failed, may_recover: bool) -> BaseException:
        """Decide what becomes of a failure, and carry that out. Returns the error."""
        verdict = failed.verdict
        exit_request = exceptions.exit_for_rank(verdict, failed.original)
        # Ask this first, since it may put buffers back to where the step found them.
        intact = None if exit_request is not None else self._is_intact(running, failed)

        decision: Decision
        if not may_recover:
            decision = Raise()
        elif exit_request is not None:
            decision = decide_on_exit(self._options.policy, verdict, exit_request)
        else:
            decision = self._decide(running, failed)
        self.decision = decision
        if isinstance(decision, Skip | Retry):
            assert running.tracked is not None
            how = "skipped" if isinstance(decision, Skip) else "retried"
            rechecks.after_recovery(running.team, running.tracked, verdict, how)
        if isinstance(decision, Retry):
            assert running.tracked is not None
            running.tracked.rewind()
        if running.surround.is_step or not nesting.is_inside_a_step():
            running.surround.note_failure(failed, is_retried=isinstance(decision, Retry))
        telling = Report(failed)
        if self._options.report_failure is not None and exit_request is None:
            telling = self._options.report_failure(failed, decision)
        kept: list[str] = []
        if telling.is_incident and exit_request is None:
            timeout = running.block.timeout
            kept = keeping.keep(running.keeping, running.team, failed, decision, timeout)
        self._count_skip(running, failed, decision, kept)
        if telling.is_incident:
            note_failure(failed, _JOURNAL_KINDS.get(type(decision), ""), kept)

        if isinstance(decision, Rescue):
            assert self._rescuer is not None
            return self._rescuer.rescue(failed, running.block.timeout, exit_request)
        if exit_request is not None:
            return exit_request

        error = _error_for(running, telling, decision, intact)
        keeping.attach_paths(error, kept)
        if may_recover and running.step is not None:
            running.step.error = error
            running.step.gradients_dropped = error.recoverable and BACKWARD in verdict.facts
            running.step.skipped = isinstance(decision, Skip)
        if isinstance(decision, Skip | Retry) and failed.original is not None:
            # The Step outlives the block, and must not keep the caller's frame alive. The text of
            # the traceback is in the error's failures.
            BaseException.with_traceback(failed.original, None)
        return error

    def _is_intact(self, running: _Running, failed: Failed) -> bool | Callable[[], bool] | None:
        """None if the block has not followed the step closely enough to know."""
        if running.tracked is None:
            return None
        return running.tracked.is_intact(failed.verdict)

    def _decide(self, running: _Running, failed: Failed) -> Decision:
        policy = self._options.policy
        verdict = failed.verdict
        skips_in_a_row = self._skip_record(running).in_a_row if policy.skip else 0
        history = History(self.try_number, skips_in_a_row)
        decision = decide(policy, verdict, history)

        # To learn of earlier gradients takes a read of the device and a vote, so the ranks ask
        # only where the answer can change the decision.
        if isinstance(decision, Retry) and running.watches_gradients and BACKWARD in verdict.facts:
            is_lost = _any_rank_had_earlier_gradients(running)
            history = dataclasses.replace(history, lost_earlier_gradients=is_lost)
            decision = decide(policy, verdict, history)
        return decision

    def _count_skip(
        self, running: _Running, failed: Failed, decision: Decision, kept: list[str]
    ) -> None:
        """Count and log a skip, or the refusal of one too many."""
        if isinstance(decision, Skip):
            self._skip_record(running).note_skip(failed.verdict, kept)
        elif decision == Raise(Refusal.TOO_MANY_SKIPS):
            self._skip_record(running).note_refusal()


@dataclasses.dataclass(slots=True)
class _Running:
    """What a ``StepBlock`` holds from its entry to its exit."""

    team: Team
    block: Block
    step: Step | None
    surround: watches.Surround
    tracked: TrackedStep | None = None
    """None if the block is no training step."""
    has_journal_step: bool = False
    """Whether it has begun a step in the journal, and so must end that."""
    watches_gradients: bool = False
    keeping: keeping.Keeping | None = None
    """None if this rank keeps no batches."""


def _any_rank_had_earlier_gradients(running: _Running) -> bool:
    """Whether the gradients that the failure has cost included some from before the block.

    Only a rank that got as far as backward knows, since until then the step may still clear the
    previous step's gradients. If no rank knows, the answer is the cautious one: True.
    """
    tracked = running.tracked
    assert tracked is not None
    had_some, had_none = 1, 0

    def own_answer() -> dict[int | str, float]:
        had_gradients = tracked.had_earlier_gradients()
        if had_gradients is None:
            return {}
        return {had_some if had_gradients else had_none: 1.0}

    answers = add_up(running.team, "the gradients before an attempt", own_answer)
    return had_some in answers or had_none not in answers


def _explain_jump(failed: Failed) -> str:
    site = min(values_of(failed.verdict.facts, JUMPED)) or "an unknown line"
    return (
        f"a rank was leaving the block at {site} by return, break or continue, and the others "
        "would have gone on below it. Move that statement to after the block"
    )


def _error_for(
    running: _Running, telling: Report, decision: Decision, intact: bool | Callable[[], bool] | None
) -> RankError:
    """The error that this rank raises, or that its ``Step`` shows."""
    failed = telling.shown
    inner = failed.original
    why_not_retried = telling.why_not_retried
    if why_not_retried is None and isinstance(inner, RankError):
        why_not_retried = inner._why_not_retried  # As from a step in a trainer's outer block.
    remarks = report.Remarks(is_intact=intact is True, why_not_retried=why_not_retried)
    if decision == Raise(Refusal.JUMP):
        remarks = dataclasses.replace(remarks, why_not_recovered=_explain_jump(failed))
    error = exceptions.error_for_rank(failed.verdict, inner, remarks)
    error._why_not_retried = why_not_retried
    error.survivors = error.survivors or [running.team.rank]
    if intact is not None:
        error._intact = intact
    elif isinstance(inner, RankError) and inner.recoverable == error.recoverable:
        error._intact = inner._intact  # All that this block knows is what an inner one has found.
    return error
