"""What a process counts for the journal between two records: steps, lost time and waiting time."""

from __future__ import annotations

import os
import threading
import time
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._runtime.journal import endings
from collsafe._runtime.journal.endings import Ending, How
from collsafe._runtime.journal.file import JournalFile
from collsafe._runtime.journal.program import MainFrame
from collsafe._runtime.succession import Legacy

__protected__ = True


class StepPlace(NamedTuple):
    """Where a process is in its steps. The names are those of a record's fields."""

    step: int | None
    trainer_step: int | None
    in_step: bool


class RunHistory:
    """One *run*, as this process has seen it: the life of a job from its start to its end.

    Times are those of ``time.monotonic``.
    """

    def __init__(self, job: str, rank: int, size: int, is_job: bool = True) -> None:
        self.job = job
        self.rank = rank
        self.size = size
        self.is_job = is_job
        """False in a helper process of a job, whose start and end are not recorded."""
        self.pid = os.getpid()
        self.began_at = time.monotonic()
        self.file: JournalFile | None = None
        self.legacy: Legacy | None = None
        """Where the counts are kept up to date for a process that may take this one's place."""
        self.predecessors_place: StepPlace | None = None
        """Only in a newcomer: where the rank's last process has died."""

        # Steps
        self.finished_steps = 0
        self.is_in_step = False
        self.step_number: int | None = None
        """The number of the present step, or of the last one."""
        self.trainer_step: int | None = None
        """The number that a trainer logs for that step."""
        self.shapes: dict[str, list[int]] = {}
        """The shapes of the present batch's tensors, for the record of running out of memory."""

        # Time
        self.lost_since: float | None = None
        """When the step began, or had its last incident. Earlier time is already accounted for."""
        self.seconds_waiting = 0.0
        self.waiting_accounted_for = 0.0
        """What ``seconds_waiting`` was as the step began, or had its last incident."""
        self._sampled_at = self.began_at
        self.totalled_at = self.began_at
        """When the totals were last due."""

        # The end
        self.closing = threading.RLock()
        """Held while the end is recorded. A monitor may do that just as an exit hook does."""
        self.main_frame: MainFrame | None = None
        self.fatal: Ending | None = None
        """The failure that has ended the job, whatever the program does about it."""
        self.stop: Ending | None = None
        """Set once the ranks have agreed to stop for a signal."""
        self.exit_request: Ending | None = None
        """The latest ``sys.exit`` or Ctrl-C that was seen. The program may have caught it."""
        self.ending: Ending | None = None
        """What the last ``exit`` record has said."""

    @property
    def place(self) -> StepPlace:
        return StepPlace(self.step_number, self.trainer_step, self.is_in_step)

    def bequeath(self, legacy: Legacy) -> None:
        legacy.began_at = self.began_at
        legacy.seconds_waiting = self.seconds_waiting
        legacy.finished_steps = self.finished_steps
        legacy.step_number = -1 if self.step_number is None else self.step_number
        legacy.trainer_step = -1 if self.trainer_step is None else self.trainer_step
        legacy.is_in_step = self.is_in_step

    def take_over(self, job: str, rank: int, size: int, legacy: Legacy) -> None:
        """Count on from where the rank's last process has died."""
        self.job = job
        self.rank = rank
        self.size = size
        self.legacy = legacy
        self.began_at = legacy.began_at
        self.seconds_waiting = self.waiting_accounted_for = legacy.seconds_waiting
        self.finished_steps = legacy.finished_steps
        self.step_number = None if legacy.step_number < 0 else legacy.step_number
        self.trainer_step = None if legacy.trainer_step < 0 else legacy.trainer_step
        self.predecessors_place = self.place._replace(in_step=legacy.is_in_step)
        self._sampled_at = self.totalled_at = time.monotonic()

    def sample(self, now: float, is_waiting: bool) -> None:
        """Count the time since the last sample as spent waiting, if the rank is waiting now."""
        gap = now - self._sampled_at
        self._sampled_at = now
        if is_waiting:
            # A long gap means that the job was suspended.
            self.seconds_waiting += min(gap, timing.LONGEST_GAP)
            if self.legacy is not None:
                self.legacy.seconds_waiting = self.seconds_waiting

    def take_lost_seconds(self, waited: float = 0.0) -> float:
        """The time that an incident has cost, less what earlier records have accounted for.

        For a failure that is the time since the step began. For a wait it is ``waited``.
        """
        now = time.monotonic()
        self.waiting_accounted_for = self.seconds_waiting
        since = self.lost_since
        if self.is_in_step or waited:
            self.lost_since = now
        else:
            self.lost_since = None

        if since is None:
            lost = waited
        elif waited:
            lost = min(waited, now - since)
        else:
            lost = now - since
        return round(lost, 3)

    def ending_without_error(self) -> Ending:
        """How the program has ended, given that no uncaught error is to be seen."""
        if self.main_frame is None:
            return endings.FINISHED
        if self.main_frame.is_running():
            return endings.LEFT
        if self.main_frame.was_left_early():
            return self.exit_request or endings.UNSEEN_EXIT
        return endings.FINISHED

    def is_news(self, ending: Ending) -> bool:
        """Whether ``ending`` says more than the last ``exit`` record, if there is one."""
        if self.ending is None:
            return True
        if self.ending.how is How.LEFT:
            return ending.how is not How.LEFT
        has_seemed_sound = self.ending.how in (How.FINISHED, How.STOPPED)
        return ending.how is How.ERROR and (has_seemed_sound or self.ending == endings.UNSEEN_EXIT)

    def explain(self, ending: Ending, *, was_terminated: bool) -> Ending:
        """The reason behind ``ending``, such as the signal for which the program has exited."""
        if self.fatal is not None:
            ending = self.fatal
        if ending.how is How.ERROR:
            return ending
        if self.stop is not None:
            return self.stop
        if was_terminated and ending.how is How.EXIT:
            return endings.TERMINATED
        return ending
