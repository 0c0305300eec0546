"""How a job has ended, from all that its ranks have said.

When one rank ends, the others end too, each in its own way: one finds a rank lost, and another gets
the launcher's SIGTERM. The job's *ending* is the record of what came first.
"""

from __future__ import annotations

import dataclasses
import enum
import signal
from collections.abc import Iterator
from typing import NamedTuple

from collsafe.cli.report import kinds
from collsafe.cli.report.record import Record
from collsafe.cli.report.tally import Tally

_CLOCK_SKEW = 1.0
"""By how many seconds the clocks of two hosts are taken to differ at most."""
_WITHOUT_FAULT = ("finished", "left")
"""The values of ``how`` that give no reason for the job's end."""
_SIGNALS_BY_STATUS = {128 + number: number.name for number in (signal.SIGINT, signal.SIGTERM)}


class Outcome(str, enum.Enum):
    """What has become of a job. Those that need attention most come first."""

    STUCK = "stuck"
    FAILED = "failed"
    KILLED = "killed"
    """Its processes are gone, and have left no record of their end."""
    TERMINATED = "terminated"
    """By a signal that collsafe could see."""
    EXITED = "exited"
    STOPPED = "stopped"
    """By ``stop_on``."""
    UNKNOWN = "unknown"
    RUNNING = "running"
    FINISHED = "finished"


class Ending(NamedTuple):
    """A job's outcome, and the record that explains it."""

    outcome: Outcome
    record: Record | None = None
    status: int | None = None
    """What ``sys.exit`` was given, if that is known."""


def ending_of(job: Tally) -> Ending | None:
    """None if the records do not tell, since the job is running or was killed outright."""
    for candidates in (_incidents(job), _exits(job)):
        timed = [(_time_of(candidate), candidate) for candidate in candidates]
        if timed:
            return _first_cause(timed)
    if job.exits and not ranks_without_exit(job) and not ranks_that_went_on(job):
        return Ending(Outcome.FINISHED)
    return None


def ranks_that_went_on(job: Tally) -> list[int]:
    """The ranks whose last record is that they have destroyed their process group."""
    return sorted(rank for rank, left in job.exits.items() if left.how == "left")


def _is_of_last_life(job: Tally, rank: int, time: float) -> bool:
    """A launcher may start all ranks again under the same name. Then only their last life counts.

    The time is compared with the rank's own start, since hosts' clocks may differ.
    """
    return rank not in job.processes or time >= job.processes[rank].time


def ranks_without_exit(job: Tally) -> list[int]:
    """The ranks that have recorded their start, and no end since."""
    return sorted(
        rank
        for rank, process in job.processes.items()
        if rank not in job.exits or job.exits[rank].time < process.time
    )


def _first_cause(timed: list[tuple[float, Ending]]) -> Ending:
    # A stop is followed by an exit or a signal, which say less. An error after it says more.
    outcomes = {candidate.outcome for _, candidate in timed}
    if Outcome.STOPPED in outcomes:
        wanted = Outcome.FAILED if Outcome.FAILED in outcomes else Outcome.STOPPED
        timed = [(time, candidate) for time, candidate in timed if candidate.outcome is wanted]
    return min(timed, key=lambda pair: pair[0])[1]


def _time_of(candidate: Ending) -> float:
    assert candidate.record is not None
    # A launcher sends its signal a moment after a failure, and maybe on a host whose clock is late.
    is_signal = candidate.outcome is Outcome.TERMINATED
    return candidate.record.time + (_CLOCK_SKEW if is_signal else 0.0)


def _incidents(job: Tally) -> Iterator[Ending]:
    """The endings that may have come first."""
    records = [record for record in job.endings.values() if not _only_tells_of_exit(job, record)]
    if job.last_error is not None and _was_fatal(job, job.last_error):
        records.append(job.last_error)
    records = [record for record in records if _is_of_last_life(job, record.rank, record.time)]
    yield from map(_classify, records)

    # An error has an incident, unless it only says that a peer was out of reach.
    has_exit_request = any(map(kinds.is_exit_request, records))
    for ending in _exits(job):
        is_news = ending.status is not None and not has_exit_request
        if is_news or ending.outcome in (Outcome.TERMINATED, Outcome.STOPPED):
            yield ending


def _exits(job: Tally) -> Iterator[Ending]:
    """The endings that ranks have recorded for themselves."""
    for record in job.exit_examples.values():
        how = record.text("how")
        ranks = [
            rank
            for rank in sorted(set(record.ranks))
            if job.exits[rank].how == how and _is_of_last_life(job, rank, job.exits[rank].time)
        ]
        if how not in _WITHOUT_FAULT and ranks:
            hosts = [job.hosts.get(rank, "") for rank in ranks]
            yield _classify(dataclasses.replace(record, ranks=ranks, hosts=hosts))


def _only_tells_of_exit(job: Tally, record: Record) -> bool:
    """Whether the ranks that this record misses had said before why they were leaving."""
    if record.kind != "lost" or not record.ranks:
        return False
    exits = [job.exits.get(rank) for rank in record.ranks]
    return all(
        left is not None and left.how == "signal" and left.time <= record.time + _CLOCK_SKEW
        for left in exits
    )


def _was_fatal(job: Tally, error: Record) -> bool:
    """Whether an error that the program could have caught has ended the training."""
    if job.steps > error.steps:
        return False
    if job.saves and job.saves[-1].time >= error.time - _CLOCK_SKEW:
        return True
    has_finished = any(left.how in _WITHOUT_FAULT for left in job.exits.values())
    return kinds.is_exit_request(error) and not has_finished


def _classify(record: Record) -> Ending:
    how = record.text("how")
    if how == "stopped":
        return Ending(Outcome.STOPPED, _blameless(record))
    if record.cause == "KeyboardInterrupt":
        return Ending(Outcome.TERMINATED, _signal_record(record, "SIGINT"))
    if how == "exit" or kinds.is_exit_request(record):
        status = _status_of(record)
        if record.cause == "SIGTERMException":
            return Ending(Outcome.TERMINATED, _signal_record(record, "SIGTERM"))
        if status in _SIGNALS_BY_STATUS:
            return Ending(Outcome.TERMINATED, _signal_record(record, _SIGNALS_BY_STATUS[status]))
        return Ending(Outcome.EXITED, record, status)
    if how == "signal":
        return Ending(Outcome.TERMINATED, _signal_record(record, record.cause))
    if record.kind == "end" and not record.ranks and record.cause.startswith("SIG"):
        # 0.2.0 tells a stop from a signal only in words.
        is_stop = "write a checkpoint and stop" in record.message
        return Ending(Outcome.STOPPED if is_stop else Outcome.TERMINATED, record)
    if record.kind == "exit" and how != "error":
        return Ending(Outcome.EXITED, record)  # A later release may know more ways to end.
    return Ending(Outcome.FAILED, record)


def _status_of(record: Record) -> int | None:
    status = record.number("status")
    if status is None and record.message.isdecimal() and len(record.message) <= 3:
        return int(record.message)  # The message of a ``SystemExit`` is its status.
    return status


def _blameless(record: Record) -> Record:
    """The rank that was first to notice a signal is not to blame for it."""
    return dataclasses.replace(record, ranks=[], hosts=[], problem="")


def _signal_record(record: Record, name: str) -> Record:
    return dataclasses.replace(_blameless(record), cause=name, message=f"the job was sent {name}")
