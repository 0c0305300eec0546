"""Save the work when an error is about to end the job.

Each rank first puts its state back to the last update, and finds out whether that is sound. Who
saves then depends on whether the ranks can still meet:

- If they can, they compare what they hold. All of them save a sharded model. Otherwise the lowest
  rank that is sound saves.
- If they cannot, as after a lost rank, the ranks that hold a whole and sound model stand for an
  election, and the winner saves.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from collsafe._backends.plain import PlainTeam
from collsafe._frameworks.interface import Holding
from collsafe._protocol import exceptions, report, timing
from collsafe._protocol.causes import message_of
from collsafe._protocol.messages import Problem, Verdict
from collsafe._protocol.text import first_line, printable
from collsafe._recovery import own_save, staging
from collsafe._recovery.election import Election
from collsafe._recovery.exchange import add_up
from collsafe._recovery.saving import Condition, RescueInfo, Saved, SaveOutcome, SaveStatus
from collsafe._recovery.sigterm import Sigterm
from collsafe._runtime import ending, journal, signals
from collsafe._runtime.block import Failed
from collsafe._runtime.team import Agreement, Team, present
from collsafe._settings import log
from collsafe._step.tracked_step import TrackedStep
from collsafe._store.team import StoreTeam
from collsafe.errors import RankError

if TYPE_CHECKING:
    from collsafe._step.tracking.keeper import Keeper

__protected__ = True

_MAX_FLAW_LENGTH = 500
_NOTHING_NEW = "had no new update to save"


@dataclass(frozen=True)
class OwnSave:
    """The arguments of ``rescue``."""

    function: Callable[[RescueInfo], object]
    to: Path | None


@dataclass(frozen=True)
class GuardsSave:
    """How a guard saves. It marks each step's end, and can save weights without the optimizer."""

    plan: Callable[[RescueInfo], staging.Plan]
    """Brings the trainer's counts in line with its last update, and says how to write that."""


class Rescuer:
    """The rescue of one block."""

    def __init__(self, save: OwnSave | GuardsSave) -> None:
        self._save = save
        self._is_for_guard = isinstance(save, GuardsSave)
        self.token = ""
        """A name for this rescue that is unique, and the same on all ranks."""
        self._keeper: Keeper | None = None
        """Keeps the state as after the last update. None outside the block, and without torch."""
        self._tracked: TrackedStep | None = None
        self._updates_before_step = 0
        self.has_only_weights = False
        """While ``save`` runs: whether this rank lacks a part of the optimizer's state."""
        self._own_outcome: SaveOutcome | None = None
        """Set once this rank has taken part in a save."""
        self._reports_for_all = True
        """False if all ranks have saved together, and another one logs that."""

    # What the block calls, in this order

    def agree_on_token(self, team: Team, timeout: float) -> None:
        """Agree on ``token`` now, since the ranks may be unable to meet when it is needed."""

        def propose() -> dict[int | str, float]:
            if isinstance(self._save, OwnSave) and self._save.to is not None:
                # This is inside ``add_up``, so that all ranks raise.
                own_save.require_writable(self._save.to)
            return {os.urandom(8).hex(): 1.0} if team.rank == team.ranks[0] else {}

        proposals = add_up(team, "rescue()", propose, timeout)
        # Keep only letters and digits: the token came through the store, and goes into file names.
        self.token = "".join(filter(str.isalnum, str(min(proposals))))

    def start(self, team: Team, tracked: TrackedStep) -> None:
        """From now on SIGTERM ends the loop, and the state after each update is kept."""
        self._team = team
        self._tracked = tracked
        self._sigterm = Sigterm(team)
        self._keeper = tracked.keep_last_update(self._sigterm.check, is_told=self._is_for_guard)

    def hold_off_sigterm(self) -> None:
        """The block has failed. A launcher's SIGTERM must not cut the save short."""
        self._sigterm.is_ending.set()

    def rescue(
        self, failed: Failed, timeout: float, exit_request: BaseException | None
    ) -> BaseException:
        """Save if that can be done. Returns what the block is to raise."""
        team = self._team
        verdict = failed.verdict
        working_team = present(team)
        if isinstance(working_team, Agreement):
            timeout = working_team.job.lengthened(timeout)
        limit = max(timing.LEAST_SAVE, timeout)
        if math.isinf(limit):
            limit = timing.TIMEOUT  # A save must end even if blocks never time out.
        began = time.monotonic()

        is_first_survivor = team.rank == min(verdict.survivors, default=team.rank)
        if is_first_survivor:  # Log before the save, since the launcher may not wait for it.
            log.error(
                "collsafe: the job must end, and its work is saved if it can be: %s",
                report.headline(verdict),
            )
        # Ranks that only wait give up at ``limit``. The margin lets them do so before the deadline.
        deadline = ending.saving(limit + timing.LINGER, f"collsafe: {report.render(verdict)}")
        with signals.loaders_unheard(), deadline:
            try:
                raise RankError(report.headline(verdict))
            except RankError:
                # Save while handling a RankError, since watchdogs and monitors do not interrupt a
                # thread that does. The real error cannot serve here, since its text must tell how
                # the save went.
                condition = self._put_back(verdict)
                outcome = self._save_somewhere(verdict, condition, limit)

        error = exit_request
        if error is None:
            error = self._error_for(failed, condition, outcome)
        has_saved = self._own_outcome is not None and self._reports_for_all
        if has_saved or (outcome.status is SaveStatus.NOTHING_SAVED and is_first_survivor):
            self._record(outcome, time.monotonic() - began)
        return error

    def stop(self) -> None:
        """Let SIGTERM through again, and free what was kept. It may be called twice."""
        self._sigterm.release()
        self._tracked = None
        self._keeper = None

    # What a guard calls

    @property
    def is_keeping(self) -> bool:
        """Whether a state is being kept to save. False while collsafe is switched off."""
        return self._keeper is not None

    def end_step(self) -> None:
        """The trainer has come to where it would write a checkpoint. A rescue goes back to here."""
        if self._keeper is not None:
            self._keeper.end_step()
            self._updates_before_step = self._keeper.updates

    @property
    def has_updated_in_this_step(self) -> bool:
        """Whether an update has finished since the last ``end_step``."""
        return self._keeper is not None and self._keeper.updates > self._updates_before_step

    # The parts of a rescue

    def _put_back(self, verdict: Verdict) -> Condition:
        """Put this rank's state back to the last update, and say what it then holds."""
        keeper = self._keeper
        if keeper is None:
            return Condition(
                "it has no torch model", is_whole=True, has_whole_weights=True, updates=0
            )
        assert self._tracked is not None
        try:
            holding = keeper.holding()
            problem = keeper.put_back(verdict, self._tracked.is_updating)
        except Exception as trouble:  # The device may have failed. That must not hide the error.
            holding = Holding.ALL
            reason = first_line(message_of(trouble))
            problem = Problem(f"its state cannot be read: {reason}")
        return Condition(
            None if problem is None else problem.detail[:_MAX_FLAW_LENGTH],
            is_whole=holding is Holding.ALL,
            has_whole_weights=holding is not Holding.PART,
            updates=keeper.updates,
        )

    def _save_somewhere(self, verdict: Verdict, condition: Condition, limit: float) -> SaveOutcome:
        team = self._team
        if len(team.ranks) == 1:
            if condition.flaw is not None:
                return SaveOutcome.nothing_saved(team.rank, condition.flaw)
            return self._save_alone(RescueInfo(condition.updates, together=True, alone=True))

        meeting = self._way_to_meet(verdict)
        if meeting is not None:
            with contextlib.suppress(RankError, RuntimeError):  # A rank may be lost even now.
                return self._save_by_agreement(meeting, condition, limit)
            if self._own_outcome is not None:
                return self._own_outcome
        return self._save_by_election(verdict, condition, limit)

    def _way_to_meet(self, verdict: Verdict) -> Team | None:
        """A team through which all ranks can still exchange values, or None."""
        team = self._team
        if verdict.problem is None:
            return team
        working_team = present(team)
        is_aborted = isinstance(working_team, Agreement) and working_team.job.state.aborted
        if verdict.problem.can_save and not is_aborted:
            # The step could not be put back, so no block can be entered. But the groups work.
            return PlainTeam(None)
        return None

    def _save_by_agreement(self, meeting: Team, condition: Condition, limit: float) -> SaveOutcome:
        rank = self._team.rank
        offers = add_up(
            meeting, "rescue(), before the save", lambda: {condition.to_key(): 1.0}, limit
        )
        # Ranks in the same condition share one entry, under the lowest of them.
        conditions = {offer.first: Condition.from_key(key) for key, offer in offers.items()}
        flaws = {first: offer.flaw for first, offer in conditions.items() if offer.flaw}
        sound_ranks = conditions.keys() - flaws.keys()
        is_sharded = not all(offer.is_whole for offer in conditions.values())

        if not sound_ranks or (is_sharded and flaws):  # A sharded model needs every rank's part.
            return SaveOutcome.nothing_saved(*min(flaws.items()))
        if is_sharded and len({offer.updates for offer in conditions.values()}) > 1:
            flaw = "the ranks have taken different numbers of updates"
            return SaveOutcome.nothing_saved(rank, flaw)

        if is_sharded:
            info = RescueInfo(condition.updates, together=True, alone=False)
            return self._save_together(info, meeting, limit)

        own_report: dict[int | str, float] = {}
        if rank == min(sound_ranks):
            outcome = self._save_alone(RescueInfo(condition.updates, together=False, alone=True))
            own_report[outcome.to_key()] = 1.0
        (report_of_saver,) = add_up(meeting, "rescue(), after the save", lambda: own_report, limit)
        return SaveOutcome.from_key(report_of_saver)

    def _save_by_election(
        self, verdict: Verdict, condition: Condition, limit: float
    ) -> SaveOutcome:
        team = present(self._team)
        flaw = condition.flaw or self._missing_part(condition)
        access = team.access if isinstance(team, StoreTeam) else None
        with Election(self.token, team.rank, access) as election:
            if flaw is None:
                if election.stand(self._turn(verdict)):
                    self.has_only_weights = not condition.is_whole
                    info = RescueInfo(condition.updates, together=False, alone=election.is_certain)
                    outcome = self._save_alone(info)
                    election.tell(outcome.text)
                    return outcome
            else:
                survivors = len(verdict.survivors) or len(team.ranks)
                is_another_saving = election.decline(survivors, timing.GRACE)
                if not is_another_saving:
                    return SaveOutcome.nothing_saved(team.rank, flaw)
            text = election.outcome(limit)
        unheard = "Another rank was to save, and has not told how that went."
        return SaveOutcome(SaveStatus.LEFT_TO_ANOTHER, text or unheard)

    def _turn(self, verdict: Verdict) -> int:
        """How many others this rank lets go first in an election.

        The first rank is the best saver, since a ``save`` may have a rank variable of its own and
        write only on that rank. A culprit, which was stuck or has failed, is the worst.
        """
        team = self._team
        culprits = {rank for cause in verdict.causes for rank in cause.ranks}
        first = team.ranks[0]
        is_first_ahead = team.rank != first and first in verdict.survivors and first not in culprits
        return int(is_first_ahead) + int(team.rank in culprits)

    def _missing_part(self, condition: Condition) -> str | None:
        """Why this rank's share of the model is not enough for a save on its own."""
        if condition.is_whole:
            return None
        if not condition.has_whole_weights:
            return "it holds only a part of the model"
        if not self._is_for_guard:
            return "it holds only a part of the optimizer"
        return None

    def _save_alone(self, info: RescueInfo) -> SaveOutcome:
        rank = self._team.rank
        name = f"{self.token}-{rank}"
        how = None
        try:
            how = self._how_to_save(info)
            if how is None:
                outcome = SaveOutcome(SaveStatus.NOTHING_NEW, f"Rank {rank} {_NOTHING_NEW}.")
            elif isinstance(how, staging.Plan):
                outcome = _saved(f"Rank {rank}", staging.save_alone(how, name))
            else:
                how()
                outcome = _returned(f"rank {rank}", info)
        except Exception as trouble:
            log.exception("collsafe: the rescue's save failed on rank %d", rank)
            message = message_of(trouble)
            outcome = SaveOutcome.failed(rank, type(trouble).__name__, message, _remains(how, name))
        self._own_outcome = outcome
        return outcome

    def _save_together(self, info: RescueInfo, meeting: Team, limit: float) -> SaveOutcome:
        """Save on all ranks. One missing shard spoils the checkpoint, so if one fails, all do."""
        rank = self._team.rank
        reporter = self._team.ranks[0]
        how = None
        try:
            how = self._how_to_save(info)
            if how is None:
                outcome = SaveOutcome(SaveStatus.NOTHING_NEW, f"All ranks {_NOTHING_NEW}.")
            elif isinstance(how, staging.Plan):
                outcome = _saved(
                    "All ranks", staging.save_together(how, self.token, meeting, limit)
                )
            else:
                staging.on_every_rank(meeting, "the checkpoint", how, limit)
                outcome = _returned("all ranks", info)
        except Exception as trouble:
            culprit = rank
            type_name = type(trouble).__name__
            message = message_of(trouble)
            if isinstance(trouble, RankError) and trouble.failures:
                failure = trouble.failures[0]
                culprit, type_name, message = failure.rank, failure.type_name, failure.message
                reporter = min(trouble.survivors, default=reporter)
            if culprit == rank:
                log.exception("collsafe: the rescue's save failed on rank %d", rank)
            outcome = SaveOutcome.failed(culprit, type_name, message, _remains(how, self.token))
        self._reports_for_all = rank == reporter
        self._own_outcome = outcome
        return outcome

    def _how_to_save(self, info: RescueInfo) -> staging.Plan | Callable[[], None] | None:
        """A plan, or else a call that writes where it likes. None if there is nothing to write."""
        save = self._save
        if isinstance(save, GuardsSave):
            return save.plan(info) if info.updates else None
        if save.to is None:
            return functools.partial(own_save.call, save.function, info)
        return own_save.plan(save.function, save.to, info)

    def _error_for(self, failed: Failed, condition: Condition, outcome: SaveOutcome) -> RankError:
        rank = self._team.rank
        remarks = report.Remarks(rescue_outcome=outcome.text)
        error = exceptions.error_for_rank(failed.verdict, failed.original, remarks)
        error.survivors = error.survivors or [rank]
        error._intact = condition.is_whole and condition.flaw is None
        ending.tell_torchrun(failed.verdict, rank, str(error))
        return error

    def _record(self, outcome: SaveOutcome, seconds: float) -> None:
        log.warning("collsafe: %s", outcome.text)
        journal.rescue(outcome.status.value, outcome.path, outcome.text, seconds)


def _saved(who: str, saved: Saved) -> SaveOutcome:
    return SaveOutcome(SaveStatus.SAVED, printable(f"{who} {saved.description}."), saved.path)


def _remains(how: object, name: str) -> Path | None:
    return staging.remains_of(how, name) if isinstance(how, staging.Plan) else None


def _returned(where: str, info: RescueInfo) -> SaveOutcome:
    text = (
        f"The rescue's save was called after {info.updates} updates, and returned on {where}. "
        "To have its files checked, give rescue a folder as to=."
    )
    return SaveOutcome(SaveStatus.RETURNED, text)
