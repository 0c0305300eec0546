"""The third table of the state machine: whether a process still counts on lost ranks coming back.

Under ``collsafe run --respawn`` a rank's *supervisor* reports the death of its process as a
``Departure``, in a log that all ranks read in one order. The number of departures is the
*generation*. Each generation has a job of its own, so a job's health still only gets worse:

1. A departure ends the job, like any ``Fatal`` event. So each vote has passed on all survivors or
   on none. The job only *pauses*: nobody is told that it has failed, and no thread is interrupted.
2. The survivors and the *newcomer*, which is the process in the lost one's place, start the job of
   the new generation. They meet in an ordinary block.
3. A further departure ends that job in turn, however far the meeting has come.

A departure with a ``refusal`` ends the log. From then on nobody is replaced, and a job that has
paused fails after all. Any rank or supervisor may post one.

Like ``machine.py``, this file does no I/O. Its caller holds a lock. The diagram in
docs/architecture.md and the model in docs/membership.pml repeat ``PRESENCES``, and
tests/test_model.py compares the three.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass

from collsafe._protocol import report
from collsafe._protocol.blame import diagnosed
from collsafe._protocol.diagnosis.lost_ranks import describe_status, lost
from collsafe._protocol.messages import Cause, Problem, Verdict
from collsafe.errors import RankLostError, StallError

__protected__ = True


@dataclass(frozen=True)
class Departure:
    """An entry of the log: a rank's process has ended, or a rank has put an end to replacements."""

    rank: int
    host: str
    status: int | None = None
    """The exit code or the negated signal. None if the process has not ended."""
    was_stuck: bool = False
    """Whether its supervisor has killed it, since its peers had waited past their timeout."""
    refusal: str = ""
    """A clause that says why no rank is replaced from here on. Empty if this one is."""
    generation: int | None = None
    """If a rank has posted the refusal: the last generation whose meeting it has finished."""
    last_words: str = ""
    """If the process has killed itself to make way for a newcomer: a clause that says why."""

    def cause(self) -> Cause:
        hosts = {self.rank: self.host}
        if self.was_stuck:
            message = f"rank {self.rank} on {self.host} was stuck past the timeout, and was killed"
            return diagnosed(StallError, [self.rank], hosts, message)
        how = self.last_words or describe_status(self.status)
        return lost([self.rank], hosts, f"the process is gone ({how})")


class Presence(enum.Enum):
    """Where a process stands towards the others."""

    MEMBER = enum.auto()
    """It is in the job of the latest generation that it has heard of."""
    PAUSED = enum.auto()
    """Its job has ended on a stall or a loss, and no departure has been reported yet."""
    BEHIND = enum.auto()
    """There is a newer generation than that of its job."""
    CLOSED = enum.auto()
    """Nobody is replaced any more."""


class Change(enum.Enum):
    """What moves a process from one presence to the next."""

    PAUSE = enum.auto()
    DEPARTURE = enum.auto()
    MOVE_ON = enum.auto()
    REFUSAL = enum.auto()


# For each presence: what may happen in it, and the presence that follows.
PRESENCES: dict[Presence, dict[Change, Presence]] = {
    Presence.MEMBER: {
        Change.PAUSE: Presence.PAUSED,
        Change.DEPARTURE: Presence.BEHIND,
        Change.REFUSAL: Presence.CLOSED,
    },
    Presence.PAUSED: {Change.DEPARTURE: Presence.BEHIND, Change.REFUSAL: Presence.CLOSED},
    Presence.BEHIND: {
        Change.PAUSE: Presence.BEHIND,
        Change.DEPARTURE: Presence.BEHIND,
        Change.MOVE_ON: Presence.MEMBER,
        Change.REFUSAL: Presence.CLOSED,
    },
    Presence.CLOSED: {},
}


class Membership:
    """What one process knows of the log."""

    def __init__(self, size: int, budget: int) -> None:
        """``budget`` is how many ranks may be replaced in all."""
        self._size = size
        self._budget = budget
        self.presence = Presence.MEMBER
        self.generation = 0
        """That of this process's job."""
        self.met_in = 0
        """The last generation whose meeting this process has finished."""
        self.departures: list[Departure] = []
        """Those for which a newcomer comes."""
        self.last: Departure | None = None
        """The entry that has ended the log."""

    @property
    def has_budget_left(self) -> bool:
        return len(self.departures) < self._budget

    @property
    def has_word(self) -> bool:
        """Whether the log, as far as it has been read, says what follows this process's job."""
        return self.presence is Presence.CLOSED or len(self.departures) > self.generation

    def _move(self, change: Change) -> None:
        self.presence = PRESENCES[self.presence][change]

    def hear(self, departure: Departure) -> None:
        """Take in the log's next entry."""
        if self.presence is Presence.CLOSED:
            return
        if departure.refusal:
            self.last = departure
            self._move(Change.REFUSAL)
        else:
            self.departures.append(departure)
            self._move(Change.DEPARTURE)

    def pauses_on(self, verdict: Verdict) -> bool:
        """The job is ending on ``verdict``. Returns whether it only pauses."""
        if self.presence is Presence.CLOSED or not self._is_about_absence(verdict):
            return False
        if self.presence is Presence.MEMBER and not self.has_budget_left:
            return False
        self._move(Change.PAUSE)
        return True

    def _is_about_absence(self, verdict: Verdict) -> bool:
        """Whether new processes in place of the blamed ranks would remove all that was diagnosed.

        What a rank has raised meanwhile does not count. Its step is given up, and is run again.
        """
        classes = {report.diagnosis_class(cause) for cause in verdict.causes} - {None}
        is_anybody_left = len(blamed_by(verdict)) < self._size
        return bool(classes) and classes <= {RankLostError, StallError} and is_anybody_left

    def move_on(self) -> int:
        """Leave a job that has paused for that of the latest generation, and return its number."""
        self._move(Change.MOVE_ON)
        self.generation = len(self.departures)
        return self.generation

    def note_met(self) -> None:
        """The vote has passed after which each newcomer of this generation has the model."""
        self.met_in = self.generation

    # How a job ends

    def overdue_end(self) -> Verdict | None:
        """The verdict on which this process's job has to end, if the log has left it behind."""
        missed = self.departures[self.generation :]
        last = self.last
        if last is None and missed:
            return self._naming(missed, Verdict(problem=Problem("a rank is gone")))
        if last is not None and (missed or last.status or self._is_meeting_hopeless(last)):
            return self.refused(Verdict())
        return None

    def _is_meeting_hopeless(self, refusal: Departure) -> bool:
        """Whether this generation's meeting waits for the rank that has refused."""
        # A supervisor's refusal says that its worker has ended, however far that had come.
        has_come_to = self.met_in if refusal.generation is None else refusal.generation
        return has_come_to < self.generation

    def refused(self, verdict: Verdict) -> Verdict:
        """Once the log has ended: the verdict, with the reason and with all who were not replaced.

        The survivors may be in different generations, and so know of different losses. But they
        have finished the same meetings, and so all name the same ranks here.
        """
        last = self.last
        assert last is not None
        unreplaced = self.departures[self.met_in :] + ([last] if last.status else [])
        problem = Problem(f"the rank cannot be replaced, since {last.refusal}")
        verdict = with_true_ends(verdict, unreplaced)
        return self._naming(unreplaced, dataclasses.replace(verdict, problem=problem))

    def _naming(self, departures: list[Departure], verdict: Verdict) -> Verdict:
        """The verdict with a cause for each of these ranks, and all others as the survivors."""
        by_rank: dict[int, Departure] = {}
        for departure in departures:
            by_rank.setdefault(departure.rank, departure)  # A newcomer's end only follows from it.
        if not by_rank:
            return verdict
        blamed = blamed_by(verdict)
        causes = [departure.cause() for rank, departure in by_rank.items() if rank not in blamed]
        survivors = tuple(rank for rank in range(self._size) if rank not in by_rank)
        return dataclasses.replace(verdict, causes=(*verdict.causes, *causes), survivors=survivors)


def with_true_ends(verdict: Verdict, departures: Sequence[Departure]) -> Verdict:
    """The verdict, with the supervisors' word on how its lost ranks have ended.

    Peers may find a loss before they read the log. They can see an exit status only on their own
    host, and only until the supervisor has collected the process.
    """
    ends: dict[int, Cause] = {}
    for departure in departures:
        if departure.status is not None and not departure.was_stuck:
            ends.setdefault(departure.rank, departure.cause())

    causes = []
    for cause in verdict.causes:
        is_loss = report.diagnosis_class(cause) is RankLostError
        if not is_loss or not ends.keys() >= set(cause.ranks):
            causes.append(cause)
            continue
        first, *others = (ends[rank] for rank in cause.ranks)
        causes.append(dataclasses.replace(first, traceback=cause.traceback, hint=cause.hint))
        causes += others
    return dataclasses.replace(verdict, causes=tuple(causes))


def blamed_by(verdict: Verdict) -> set[int]:
    """The ranks that the verdict's diagnoses blame."""
    return {rank for cause in verdict.causes if report.is_diagnosis(cause) for rank in cause.ranks}


def stuck_in(verdict: Verdict) -> set[int]:
    """The ranks that the verdict blames for a stall. They live, and so have to be killed."""
    stalls = [cause for cause in verdict.causes if report.diagnosis_class(cause) is StallError]
    return {rank for cause in stalls for rank in cause.ranks}
