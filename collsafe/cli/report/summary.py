"""What a journal's records add up to.

``--json`` prints these classes as they are, so the names of their fields are part of the command's
output.
"""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from collsafe.cli.report import delays, jobs, outcomes, suspects
from collsafe.cli.report.causes import Cause, Causes
from collsafe.cli.report.jobs import Job
from collsafe.cli.report.kept import KeptBatch, KeptBatches
from collsafe.cli.report.liveness import Liveness
from collsafe.cli.report.outcomes import Ending, Outcome
from collsafe.cli.report.reading import Journal, Unread
from collsafe.cli.report.suspects import FailingHost, FailingRank, FatalHost, FaultyHost
from collsafe.cli.report.tally import Tally

_JSON_FORMAT = 1


@dataclass(frozen=True)
class Straggler:
    """A rank for which the others waited ``seconds``, which is ``share`` of the job's time."""

    job: str
    rank: int
    host: str
    """Empty if no record names the rank's host."""
    seconds: float
    share: float


@dataclass(frozen=True)
class Summary:
    """All that the report says. The steps and seconds are sums over the jobs."""

    format: int
    outcomes: dict[str, int]
    """How many jobs have had each outcome."""
    incidents: int
    kinds: dict[str, int]
    """How many incidents of each kind, the most frequent first."""
    steps: int
    steps_lost: int
    seconds: float
    seconds_lost: float
    """The sum of the causes' ``seconds_lost``, and of ``seconds_saving``."""
    seconds_saving: float
    share_of_steps_lost: float
    share_of_time_lost: float
    jobs: list[Job]
    """The earliest first."""
    causes: list[Cause]
    """The costliest first."""
    fatal_hosts: list[FatalHost]
    faulty_hosts: list[FaultyHost]
    failing: list[FailingRank | FailingHost]
    often_replaced: list[FailingRank | FailingHost]
    waited_for: list[Straggler]
    """The worst first."""
    kept: list[KeptBatch]
    """The latest first."""
    unread: list[Unread]
    unusable_lines: int
    newer_records: int

    def as_json(self) -> str:
        return json.dumps(self, indent=1, default=_json_value)


def _json_value(value: object) -> Any:
    """A set, or one of the summary's dataclasses, as JSON can hold it."""
    if isinstance(value, set):
        return sorted(value)
    if not isinstance(value, Cause):
        return vars(value)
    # A cause leaves out the figures that it lacks.
    fields = {name: figure for name, figure in vars(value).items() if figure is not None}
    places = list(value.places.values())
    return fields | {"seconds_lost": round(value.seconds_lost, 3), "places": places}


class Sums:
    """The sums of a journal's records, by job and by cause."""

    def __init__(self, journal: Journal) -> None:
        self.causes = Causes()
        self.kept = KeptBatches()
        self.tallies: dict[str, Tally] = {}
        for record in journal.records():
            if record.job not in self.tallies:
                self.tallies[record.job] = Tally(record.job, self.causes)
            self.tallies[record.job].add(record)
            self.kept.add(record)
        for tally in self.tallies.values():
            tally.finish()


def summarise(journal: Journal, sums: Sums) -> Summary:
    """Call it only once for ``sums``, since it adds the slow ranks to their causes."""
    tallies = [tally for tally in sums.tallies.values() if not _is_prelude(tally)]
    tallies.sort(key=lambda tally: tally.began)
    liveness = Liveness()
    all_jobs = []
    stragglers = []
    for tally in tallies:
        ending = outcomes.ending_of(tally)
        if ending is None:
            ending = Ending(liveness.outcome(tally, journal.folders[tally.name]))

        delay = delays.of_job(tally)
        if delay.unrecorded_seconds:
            hosts = {rank: tally.hosts.get(rank, "") for rank in delay.unrecorded_ranks}
            sums.causes.add_slow_ranks(hosts, delay.unrecorded_seconds, tally.last_time)
        stragglers += _stragglers(tally, delay)
        all_jobs.append(jobs.describe(tally, ending, tally.seconds_lost + delay.unrecorded_seconds))
    jobs.link_restarts(all_jobs, sums.tallies)

    kinds = sum((tally.kinds for tally in tallies), Counter[str]())
    counts = Counter(job.outcome for job in all_jobs)
    steps = sum(job.steps for job in all_jobs)
    steps_lost = sum(job.steps_lost for job in all_jobs)
    seconds = round(sum(job.seconds for job in all_jobs), 3)
    seconds_lost = round(sum(job.seconds_lost for job in all_jobs), 3)
    return Summary(
        format=_JSON_FORMAT,
        outcomes={outcome.value: counts[outcome] for outcome in Outcome if counts[outcome]},
        incidents=kinds.total(),
        kinds=dict(kinds.most_common()),
        steps=steps,
        steps_lost=steps_lost,
        seconds=seconds,
        seconds_lost=seconds_lost,
        seconds_saving=round(sum(tally.seconds_saving for tally in tallies), 3),
        share_of_steps_lost=share_of(steps_lost, steps),
        share_of_time_lost=share_of(seconds_lost, seconds),
        jobs=all_jobs,
        causes=sums.causes.costliest_first(),
        fatal_hosts=suspects.fatal_hosts(all_jobs, sums.tallies),
        faulty_hosts=suspects.faulty_hosts(tallies),
        failing=suspects.failing(tallies),
        often_replaced=suspects.often_replaced(tallies),
        waited_for=sorted(stragglers, key=lambda straggler: -straggler.seconds),
        kept=sums.kept.latest_first(),
        unread=journal.gaps.unread,
        unusable_lines=journal.gaps.unusable_lines,
        newer_records=journal.gaps.newer_records,
    )


def share_of(part: float, whole: float) -> float:
    """Return ``part / whole``, but at most 1. Returns 0 if ``whole`` is 0."""
    return min(1.0, part / whole) if whole else 0.0


def _is_prelude(tally: Tally) -> bool:
    """Whether this is only what a process did, with no incident, before it joined its job."""
    has_gone_on = any(record.text("continued_as") for record in tally.exit_examples.values())
    return has_gone_on and not tally.kinds and not tally.warnings


def _stragglers(tally: Tally, delay: delays.Delays) -> list[Straggler]:
    return [
        Straggler(
            job=tally.name,
            rank=rank,
            host=tally.hosts.get(rank, ""),
            seconds=round(seconds, 3),
            share=share_of(seconds, tally.seconds),
        )
        for rank, seconds in delay.seconds_by_rank.items()
    ]
