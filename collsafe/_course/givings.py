"""A step of a loop whose ranks can be replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import Any

from collsafe._course.course import Giving
from collsafe._course.rehearsal import Rehearsal
from collsafe._course.window import Entry, Outcome
from collsafe._protocol import exceptions
from collsafe._protocol.causes import message_of
from collsafe._protocol.messages import Verdict
from collsafe._protocol.text import first_line
from collsafe._recovery.retrying.series import Go
from collsafe._recovery.step import Step
from collsafe._respawn import team
from collsafe._respawn.member import GivenUp, Member
from collsafe._runtime import contacts
from collsafe._runtime.cpython import frames
from collsafe.errors import RankError

__protected__ = True


class CoveredGiving(Giving):
    """A loss before the update gives the step up. After the update, the rank is held."""

    def __init__(
        self,
        entry: Entry,
        go: Go,
        batch: Any,
        member: Member,
        begin_rehearsal: Callable[[], Rehearsal | None],
    ) -> None:
        """``begin_rehearsal`` is asked at the entry, since a rank may be replaced until then."""
        super().__init__(entry, go, batch)
        self._member = member
        self._begin_rehearsal = begin_rehearsal
        self.caller: FrameType | None = None
        """The frame of the ``with`` statement, while that is open."""
        self.variables_at_entry: dict[str, object] = {}
        """That frame's, if this is a rehearsal."""
        self.rehearsal: Rehearsal | None = None
        self.update_count = 0
        """How many of its updates stand."""
        self.was_given_up = False

    @property
    def is_repeatable(self) -> bool:
        return True

    @property
    def is_open(self) -> bool:
        return self.caller is not None

    @property
    def has_ended(self) -> bool:
        """Whether its block is over, be it with an error that the program has caught."""
        return self.outcome is not None or (not self.is_open and self.go.block.decision is not None)

    @property
    def is_rehearsing(self) -> bool:
        return self.rehearsal is not None and not self.rehearsal.is_over

    def open(self, caller: FrameType, step: Step) -> Any:
        member = self._member
        self.rehearsal = self._begin_rehearsal()
        member.begin_step(is_rehearsal=self.rehearsal is not None)
        try:
            batch = super().open(caller, step)
        except BaseException:
            if self.rehearsal is not None:
                self.rehearsal.end()
            member.end_step()
            raise
        self.caller = caller
        if self.rehearsal is not None:
            self.variables_at_entry = frames.variables(caller)
        if member.open_blocks:
            member.step_block = member.open_blocks[-1]
        return batch

    def close(self, error: BaseException | None) -> bool | None:
        try:
            if self.is_rehearsing:
                return self._end_rehearsal(error)
            return super().close(error)
        except GivenUp:
            self._note_loss()
            return True
        finally:
            self.caller = None
            self.variables_at_entry = {}
            self._member.end_step()
            del error  # This frame joins the traceback, and must not form a cycle with it.

    def _note_loss(self) -> None:
        """The loss was found in the block, or in what collsafe does after the block's vote."""
        assert self._step is not None
        self.was_given_up = True
        if self._member.has_step_passed:
            self.outcome = Outcome.PASSED
            return
        self.outcome = Outcome.UNFINISHED
        job = self._member.job
        assert job is not None and job.state.verdict is not None
        self._note_failure(job.state.verdict)

    def _end_rehearsal(self, error: BaseException | None) -> bool:
        rehearsal = self.rehearsal
        assert rehearsal is not None and self._step is not None
        rehearsal.end()
        if rehearsal.last_update:
            self._member.give_up_as_newcomer(_explain_miss(error))
        step_block = self._member.step_block
        if rehearsal.outcome is not Outcome.PASSED and step_block is not None:
            # What the wrappers do next, such as to sync buffers, must be as on the survivors.
            team.discard_alone(self._member, step_block.block)
        with contextlib.suppress(GivenUp):
            self.go.block.close(GivenUp())  # So that the block draws no conclusion.
        self.was_given_up = True
        self.outcome = rehearsal.outcome
        if self.outcome is not Outcome.PASSED:
            self._note_failure(rehearsal.loss)
            self._step.skipped = self.outcome.is_skip
            self._step.gradients_dropped = self.outcome is Outcome.SKIPPED_WITH_WINDOW
        # The body's own errors are of no account, but a Ctrl-C is.
        return error is None or isinstance(error, Exception | GivenUp)

    def _note_failure(self, loss: Verdict) -> None:
        assert self._step is not None
        self._step.error = _error_for(loss)
        # The loop must not take this for a turn without training. No rank's batch is to blame.
        contacts.announce_failure(Verdict(), is_retried=False)


def _error_for(loss: Verdict) -> RankError:
    """What ``step.error`` shows after a loss. The job goes on, so it names no problem."""
    error = exceptions.build(Verdict(loss.causes), exits=False)
    assert isinstance(error, RankError)
    return error


def _explain_miss(error: BaseException | None) -> str:
    reason = "it has run the step again, and has not come to the update that the others have made"
    if error is None:
        return reason
    return f"{reason} ({type(error).__name__}: {first_line(message_of(error))})"
