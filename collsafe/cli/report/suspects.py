"""Find the ranks and hosts that fail more than their share.

A rank's or a host's share depends on the jobs that it was in: rank 0 is in all of them, and a host
may have run only one. The fields of these classes are keys in the output of ``--json``.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from collsafe.cli.report.blames import Blames
from collsafe.cli.report.jobs import Job
from collsafe.cli.report.outcomes import Outcome
from collsafe.cli.report.tally import Tally

_Name = TypeVar("_Name", int, str)

_MAX_SUSPECTS = 10
_MIN_TRANSIENT_FAULTS = 2
_MAX_CHANCE = 0.1
"""A rank or host is named only if the chance of any failing so often by luck is below this."""
_HARDWARE_ERROR = re.compile(r"\bECC\b|\bXid\b|uncorrectable NVLink|fallen off the bus")
"""Errors that no program causes."""
_DEVICE_OR_DISK_ERROR = re.compile(
    r"CUDA error(?!: (out of memory|device-side assert))|NVLink|CUBLAS_STATUS|CUDNN_STATUS"
    r"|Input/output error|Stale file handle|No space left"
)
"""Errors that a host may be to blame for. Any other follows the program to the next host."""


@dataclass(frozen=True)
class FailingRank:
    """A rank that stands out. It had ``failures`` failures, and the journal has ``of`` in all."""

    rank: int
    failures: int
    of: int


@dataclass(frozen=True)
class FailingHost:
    """A host that stands out. It had ``failures`` failures, and the journal has ``of`` in all."""

    host: str
    failures: int
    of: int


@dataclass(frozen=True)
class FatalHost:
    """A host whose lost rank, stall or hardware error has ``ended`` jobs, ``of`` those it ran."""

    host: str
    ended: int
    of: int
    take_out: bool
    """Whether that is more than chance, or a fault of the program, would explain."""


@dataclass(frozen=True)
class FaultyHost:
    """A host on whose ``ranks`` several transient ``faults`` arose, ``of`` those in the journal."""

    host: str
    faults: int
    of: int
    ranks: list[int]


def faulty_hosts(tallies: list[Tally]) -> list[FaultyHost]:
    """The hosts with several transient faults, the worst first.

    No share is expected of a host, since sound hardware has next to none.
    """
    faults: Counter[str] = Counter()
    ranks: dict[str, set[int]] = defaultdict(set)
    for job in tallies:
        for (host, rank), count in job.transients_by_rank.items():
            faults[host] += count
            ranks[host].add(rank)
    total = sum(job.kinds["transient"] for job in tallies)
    return [
        FaultyHost(host, count, of=total, ranks=sorted(ranks[host]))
        for host, count in faults.most_common(_MAX_SUSPECTS)
        if host and count >= _MIN_TRANSIENT_FAULTS
    ]


def failing(tallies: list[Tally]) -> list[FailingRank | FailingHost]:
    """The ranks, and then the hosts, that have failed more often than chance would explain."""
    return _standing_out({job: job.failures for job in tallies})


def often_replaced(tallies: list[Tally]) -> list[FailingRank | FailingHost]:
    """The same for replacements alone, of which a few would be lost among many skips."""
    return _standing_out({job: job.replacements.blames for job in tallies})


def _standing_out(blames_by_job: Mapping[Tally, Blames]) -> list[FailingRank | FailingHost]:
    by_rank: Counter[int] = Counter()
    by_host: Counter[str] = Counter()
    expected_by_host: dict[str, float] = defaultdict(float)
    for job, blames in blames_by_job.items():
        by_rank += blames.by_rank
        by_host += blames.by_host
        for host, share in _shares_of_hosts(job).items():
            expected_by_host[host] += share * blames.by_host.total()

    def expected_of_rank(rank: int) -> float:
        return sum(
            blames.by_rank.total() / max(job.world_size, len(blames.by_rank))
            for job, blames in blames_by_job.items()
            if rank < job.world_size or rank in blames.by_rank
        )

    failures = sum(blames.total for blames in blames_by_job.values())
    sizes = [job.world_size for job, blames in blames_by_job.items() if blames.total]
    suspects: list[FailingRank | FailingHost] = []
    for rank in _beyond_chance(by_rank, expected_of_rank, max(sizes, default=1)):
        suspects.append(FailingRank(rank, by_rank[rank], of=failures))
    for host in _beyond_chance(by_host, expected_by_host.__getitem__, len(expected_by_host)):
        suspects.append(FailingHost(host, by_host[host], of=failures))
    return suspects


def _shares_of_hosts(job: Tally) -> Mapping[str, float]:
    """Each host's share of the job's ranks. Where not all are known, the hosts count alike."""
    if job.world_size and len(job.processes) == job.world_size:
        ranks = Counter(job.hosts.values())
        if ranks.keys() == job.all_hosts:
            return {host: count / ranks.total() for host, count in ranks.items()}
    return {host: 1 / len(job.all_hosts) for host in job.all_hosts}


def fatal_hosts(jobs: list[Job], tallies: Mapping[str, Tally]) -> list[FatalHost]:
    """The hosts on which jobs have come to their end, the worst first."""
    ran: Counter[str] = Counter()
    ended: Counter[str] = Counter()
    ended_jobs: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        ran.update(tallies[job.job].all_hosts)
        _, hosts = _blamed(job)
        if len(hosts) == 1:
            ended.update(hosts)
            ended_jobs[hosts.pop()].append(job)
    if len(ran) < 2:
        return []  # There is nothing to compare the host with, and none to take its place.

    def expected(host: str) -> float:
        return ended.total() * ran[host] / ran.total()

    at_fault = {
        host
        for host in _beyond_chance(ended, expected, len(ran))
        if ended[host] > 1 and _is_not_the_program(host, ended_jobs[host], jobs, tallies)
    }
    return [
        FatalHost(host, count, of=ran[host], take_out=host in at_fault)
        for host, count in ended.most_common(_MAX_SUSPECTS)
    ]


def _is_not_the_program(
    host: str, ended: list[Job], jobs: list[Job], tallies: Mapping[str, Tally]
) -> bool:
    """Whether anything tells the host, on which the jobs have ``ended``, from what it was running.

    A restart puts each rank on the same host again. So a bug or a bad sample that crashes one rank
    also strikes one host time after time.
    """
    if any(job.ended_by and _HARDWARE_ERROR.search(job.ended_by.message) for job in ended):
        return True
    programs = {job.program for job in ended}
    ranks = {rank for job in ended for rank in _blamed(job)[0]}
    # Rank 0 has duties of its own in any program, such as checkpoints.
    if len(programs) > 1 and ranks != {0}:
        return True
    were_other_hosts_spared = all(len(tallies[job.job].all_hosts) > 1 for job in ended)
    if len(ranks) > 1 and were_other_hosts_spared:
        return True
    return any(
        tallies[job.job].hosts.get(rank, host) != host
        for job in jobs
        if job.program in programs and job.outcome in (Outcome.FINISHED, Outcome.STOPPED)
        for rank in ranks
    )


def _blamed(job: Job) -> tuple[list[int], set[str]]:
    """The ranks and hosts that have ended the job, if that may be a host's fault."""
    end = job.ended_by
    if job.outcome is not Outcome.FAILED or end is None:
        return job.silent_ranks, set(job.silent_hosts)
    is_of_host = _HARDWARE_ERROR.search(end.message) or _DEVICE_OR_DISK_ERROR.search(end.message)
    if end.kind in ("lost", "stall") or is_of_host:
        return end.ranks, set(filter(None, end.hosts))
    return [], set()


def _beyond_chance(
    counts: Counter[_Name], expected_of: Callable[[_Name], float], population: int
) -> Iterator[_Name]:
    """Yield the names whose counts are too high to be chance.

    ``population`` is the number of ranks or hosts that could have failed.
    """
    total = counts.total()
    for name, count in counts.most_common(_MAX_SUSPECTS):
        expected = expected_of(name)
        if not 0 < expected < count:
            continue
        # Multiply by the population, since any rank or host might have been the unlucky one.
        if max(1, population) * _chance_of(count, total, expected) < _MAX_CHANCE:
            yield name


def _chance_of(count: int, total: int, expected: float) -> float:
    """Chernoff's bound on the chance of ``count`` or more hits in ``total`` tries."""
    exponent = -count * math.log(count / expected)
    misses = total - count
    if misses > 0:
        exponent -= misses * math.log(misses / (total - expected))
    return math.exp(exponent)
