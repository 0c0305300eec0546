"""What the report says of one job. The dataclasses' fields are keys of ``--json``."""

from __future__ import annotations

from dataclasses import dataclass

from collsafe.cli.report import outcomes, saves
from collsafe.cli.report.outcomes import Ending, Outcome
from collsafe.cli.report.record import Record
from collsafe.cli.report.replacements import Caveat, ReplacedRank
from collsafe.cli.report.saves import Saved
from collsafe.cli.report.tally import Tally


@dataclass(frozen=True)
class Event:
    """The fields of a record that the summary repeats."""

    time: float
    kind: str
    step: int | None
    trainer_step: int | None
    after_step: bool
    """Whether it happened after that step, and not in it."""
    block: str
    ranks: list[int]
    hosts: list[str]
    cause: str
    message: str
    problem: str
    traceback: str


@dataclass(frozen=True)
class Save(Event):
    """A rescue, or the checkpoint of a stop."""

    saved: Saved
    path: str


@dataclass
class Job:
    """One run of a job. A restart counts as another job."""

    job: str
    """The job's name."""
    program: str
    slurm_job: str
    began: float
    last_record: float
    world_size: int
    steps: int
    steps_lost: int
    seconds: float
    seconds_lost: float
    kinds: dict[str, int]
    outcome: Outcome
    ended_by: Event | None
    exit_status: int | None
    silent_ranks: list[int]
    """The few ranks that were killed outright, in a job whose other ranks have recorded an end."""
    silent_hosts: list[str]
    has_left_group: bool
    """Whether all ranks have destroyed their group with no error, and not all have ended since."""
    unheard_ranks: int
    """How many ranks have no start on record, though others have."""
    rescue: Save | None
    """The last of ``saves``."""
    saves: list[Save]
    warnings: list[Event]
    replacements: int
    """How many processes were replaced."""
    replaced: list[ReplacedRank]
    seconds_replacing: float
    """The part of ``seconds_lost`` that the replacements have taken."""
    caveats: list[Caveat]
    restart_of: str | None = None
    restarted_as: str | None = None


def event(record: Record) -> Event:
    return Event(
        time=record.time,
        kind=record.kind,
        step=record.step,
        trainer_step=record.number("trainer_step"),
        after_step=_is_after_step(record),
        block=record.block,
        ranks=record.ranks,
        hosts=record.hosts,
        cause=record.cause,
        message=record.message,
        problem=record.problem,
        traceback=record.traceback,
    )


def _is_after_step(record: Record) -> bool:
    if record.kind in ("end", "rescue") and record.ranks:
        return False  # It is written after the step, and is about that step's failure.
    return record.more.get("in_step") is False


def describe(tally: Tally, ending: Ending, seconds_lost: float) -> Job:
    all_saves = [
        Save(**vars(event(record)), saved=saves.outcome_of(record), path=saves.path_of(record))
        for record in tally.saves
    ]
    silent_ranks = outcomes.ranks_without_exit(tally)
    has_left_group = bool(outcomes.ranks_that_went_on(tally)) and not silent_ranks
    is_few = 2 * len(silent_ranks) <= len(tally.processes)
    if not is_few or ending.outcome not in (Outcome.KILLED, Outcome.TERMINATED):
        silent_ranks = []
    return Job(
        job=tally.name,
        program=tally.start.text("program") if tally.start else "",
        slurm_job=tally.start.text("slurm_job") if tally.start else "",
        began=tally.began,
        last_record=tally.last_time,
        world_size=tally.world_size,
        steps=tally.steps,
        steps_lost=tally.kinds["skip"],
        seconds=tally.seconds,
        seconds_lost=round(seconds_lost, 3),
        kinds=dict(tally.kinds.most_common()),
        outcome=ending.outcome,
        ended_by=event(ending.record) if ending.record else None,
        exit_status=ending.status,
        silent_ranks=silent_ranks,
        silent_hosts=sorted({tally.hosts[rank] for rank in silent_ranks if rank in tally.hosts}),
        has_left_group=has_left_group and ending.record is None,
        unheard_ranks=max(0, tally.world_size - len(tally.processes)) if tally.processes else 0,
        rescue=all_saves[-1] if all_saves else None,
        saves=all_saves,
        warnings=[event(record) for record in tally.warnings],
        replacements=tally.replacements.blames.total,
        replaced=tally.replacements.ranks(tally.hosts),
        seconds_replacing=round(tally.replacements.seconds_lost, 3),
        caveats=tally.replacements.caveats(),
    )


def link_restarts(jobs: list[Job], tallies: dict[str, Tally]) -> None:
    """Join each job that torchrun has restarted to its successor. The earliest job is first."""
    for position, job in enumerate(jobs):
        number = _restart_number(tallies[job.job])
        if not number:
            continue
        candidates = [
            earlier
            for earlier in jobs[:position]
            if earlier.restarted_as is None and _restart_number(tallies[earlier.job]) == number - 1
        ]
        # The name stays if the job's store does. Otherwise the program and a host must be the same.
        stem = job.job.rpartition(".")[0]
        by_name = [earlier for earlier in candidates if earlier.job.rpartition(".")[0] == stem]
        by_place = [
            earlier
            for earlier in candidates
            if earlier.outcome is not Outcome.FINISHED and earlier.last_record <= job.began
            if job.program and earlier.program == job.program
            if tallies[earlier.job].all_hosts & tallies[job.job].all_hosts
        ]
        if predecessors := by_name or by_place:
            predecessors[-1].restarted_as = job.job
            job.restart_of = predecessors[-1].job


def _restart_number(tally: Tally) -> int:
    if tally.start is not None:
        return tally.start.number("restart") or 0
    suffix = tally.name.rpartition(".")[2]
    return int(suffix) if suffix.isdecimal() and len(suffix) <= 6 else 0
