"""What the notes of a job's ranks add up to. Nothing here reads a file or a clock."""

from __future__ import annotations

import dataclasses
import enum
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.roll import whereabouts
from collsafe._protocol.messages import Answer, State
from collsafe._runtime.status.notes import Note
from collsafe.cli.status import waits
from collsafe.cli.status.inquiry import Presence, Reading
from collsafe.cli.status.waits import Holdup, Lag

_STEPS_UNTIL_STUCK = 5
_EARLIER_JOBS_SHOWN = 5
_GONE = (Presence.EXITED, Presence.DEAD)
_PLACES_OF_THE_ABSENT = {
    Presence.SILENT: "does not answer: it holds the GIL, is stopped, or cannot reach the folder",
    Presence.STOPPED: "does not answer: its process is stopped",
    Presence.EXITING: "exiting: the program is over, but its process is still there",
    Presence.EXITED: "has exited",
    Presence.DEAD: "does not answer: its process has died",
}


class JobState(enum.Enum):
    """The value is the command's exit status. 1 and 2 are for its own errors."""

    RUNNING = 0
    STUCK = 3
    ENDED = 4
    KILLED = 5

    @property
    def word(self) -> str:
        return self.name.lower()

    @property
    def is_alive(self) -> bool:
        return self in (JobState.RUNNING, JobState.STUCK)


@dataclass(frozen=True)
class JobStatus:
    """One job at one moment."""

    state: JobState
    readings: Mapping[int, Reading]
    """By rank. A rank that has left no note has none."""
    size: int
    step: int | None
    """The lowest step of any rank."""
    pace: float | None
    idle: float
    """Seconds since any rank made progress."""
    age: float
    """Seconds since any rank was heard from."""
    uptime: float
    """For how many seconds the job had been running by then."""
    holdup: Holdup | None
    lag: Lag | None
    error: str
    being_replaced: tuple[int, ...]
    replaced: tuple[int, ...]
    """The rank of each process that has been replaced, the earliest first."""

    @property
    def first_note(self) -> Note:
        return self.readings[min(self.readings)].note

    @property
    def hosts(self) -> list[str]:
        return self.hosts_of(self.readings)

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        found = [self.readings[rank] for rank in sorted(ranks) if rank in self.readings]
        return list(dict.fromkeys(reading.note.process.host for reading in found))

    def ranks_that_are(self, *presences: Presence) -> list[int]:
        return [rank for rank in sorted(self.readings) if self.readings[rank].presence in presences]

    def place_of(self, rank: int) -> str:
        """In words, where a rank is. It is the same for all ranks that are at one place."""
        reading = self.readings.get(rank)
        if reading is None:
            return "not seen: it has not come to collsafe yet, or is on another host"
        if rank in self.being_replaced and reading.presence in _GONE:
            return "being replaced: its process is gone, and a new one is starting"
        if reading.presence is not Presence.ANSWERS:
            return _PLACES_OF_THE_ABSENT[reading.presence]

        note = reading.note
        is_syncing = any(glance.answer.state is State.SYNCING for glance in note.glances)
        state = State.SYNCING if is_syncing else State.RUNNING
        answer = waits.wait_of(note) or Answer(0, rank, "", state)
        place = whereabouts(dataclasses.replace(answer, site=note.site, path=note.path))
        return f"{place}, at a prompt or in a debugger" if note.is_paused else place


def judge(readings: Mapping[int, Reading]) -> JobStatus:
    """Sum up the readings of one job, of which there is at least one."""
    all_notes = [reading.note for reading in readings.values()]
    size = max(note.size for note in all_notes)
    answers = {
        rank: reading.note
        for rank, reading in readings.items()
        if reading.presence is Presence.ANSWERS
    }
    living = [reading for reading in readings.values() if reading.presence not in _GONE]

    # The note of a rank that does not answer is old, and so has an old step.
    latest_notes = list(answers.values()) or all_notes
    steps = [note.step for note in latest_notes if note.step is not None]
    paces = [note.pace for note in latest_notes if note.pace is not None]
    pace = statistics.median(paces) if paces else None
    if answers:
        idle = min(note.idle for note in answers.values())
    else:
        idle = min(map(_least_idle, living or readings.values()))
    holdup = _only_seen(waits.find_holdup(answers, size), readings)

    being_replaced = _being_replaced(living)
    patience = max((reading.note.patience for reading in living), default=0.0)

    if not living:
        state = _how_it_is_over(readings.values())
    elif being_replaced and idle < patience:
        state = JobState.RUNNING
        holdup = None
    elif _is_stuck(living, idle, pace, holdup):
        state = JobState.STUCK
    else:
        state = JobState.RUNNING

    with_errors = [note for note in all_notes if note.error and note.rank not in being_replaced]
    with_errors.sort(key=_most_telling_first)
    is_flowing = state is JobState.RUNNING and holdup is None and not being_replaced
    latest = min(readings.values(), key=lambda reading: reading.age)
    return JobStatus(
        state=state,
        readings=readings,
        size=size,
        step=(min if answers else max)(steps, default=None),
        pace=pace,
        idle=idle,
        age=latest.age,
        uptime=latest.note.uptime,
        holdup=holdup,
        lag=waits.find_lag(answers) if is_flowing else None,
        error=with_errors[0].error if with_errors else "",
        being_replaced=being_replaced,
        replaced=max((note.replaced for note in all_notes), key=len),
    )


def _being_replaced(living: Sequence[Reading]) -> tuple[int, ...]:
    """None is, once any rank has given up or if all are stopped."""
    notes = [reading.note for reading in living if reading.presence is not Presence.STOPPED]
    if any(note.error or note.has_exited for note in notes):
        return ()
    return tuple(sorted({rank for note in notes for rank in note.being_replaced}))


def _most_telling_first(note: Note) -> tuple[bool, int]:
    return note.is_deserted, note.rank


def _least_idle(reading: Reading) -> float:
    """For how long a rank that does not answer has shown no progress, at the least."""
    # It may have gone on for as long as it takes to write the next note.
    pause = min(timing.STATUS_INTERVAL, max(timing.FIRST_CALL, reading.note.uptime))
    return max(0.0, reading.age - pause)


def _only_seen(holdup: Holdup | None, readings: Mapping[int, Reading]) -> Holdup | None:
    """Spare the ranks without a note, which may be on other hosts, if a rank with one is late."""
    if holdup is None:
        return None
    seen = tuple(rank for rank in holdup.late if rank in readings)
    return dataclasses.replace(holdup, late=seen or holdup.late)


def _how_it_is_over(readings: Iterable[Reading]) -> JobState:
    """A launcher kills the peers of a rank that has failed. Such a job has ended on that error."""
    readings = list(readings)
    if any(reading.note.error and not reading.note.is_deserted for reading in readings):
        return JobState.ENDED
    has_lost_rank = any(
        reading.presence is Presence.DEAD or reading.note.is_deserted for reading in readings
    )
    return JobState.KILLED if has_lost_rank else JobState.ENDED


def _is_stuck(
    living: Sequence[Reading], idle: float, pace: float | None, holdup: Holdup | None
) -> bool:
    """Whether the job has gone without progress for longer than a sound job plausibly would."""
    if all(reading.presence is Presence.STOPPED for reading in living):
        return True
    notes = [reading.note for reading in living if reading.presence is Presence.ANSWERS]
    if notes and holdup is None and all(note.is_paused for note in notes):
        return False

    settings = living[0].note
    limit = min(timing.STUCK_AFTER, settings.warn_after)
    if holdup is None:
        # No collective shows that ranks evaluate by themselves, for example.
        if any(note.is_working for note in notes):
            limit = settings.timeout
    elif any(note.is_working for note in notes if note.rank in holdup.late):
        # The rank may be evaluating or saving. If it is in an endless loop, that is to be told well
        # before the timeout ends the job.
        limit = max(limit, settings.timeout / 2)
    return idle >= max(limit, _STEPS_UNTIL_STUCK * (pace or 0.0))


@dataclass(frozen=True)
class Overview:
    """The jobs that one command tells of."""

    present: list[JobStatus]
    """Those that are alive, or else the one that was last heard from."""
    earlier: list[JobStatus]

    @property
    def state(self) -> JobState | None:
        """The worst state of the present jobs."""
        return max((job.state for job in self.present), key=lambda state: state.value, default=None)


def overview(jobs: Iterable[JobStatus]) -> Overview:
    latest_first = sorted(jobs, key=lambda job: job.age)
    alive = [job for job in latest_first if job.state.is_alive]
    over = [job for job in latest_first if not job.state.is_alive]
    if not alive:
        return Overview(over[:1], over[1:][:_EARLIER_JOBS_SHOWN])
    # The order must not change from one look to the next.
    alive.sort(key=lambda job: job.age + job.uptime)
    return Overview(alive, over[:_EARLIER_JOBS_SHOWN])
