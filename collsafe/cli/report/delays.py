"""What a job's slow ranks have cost it.

A record of a long wait names the ranks that were late. Many short waits show only in the ``totals``
records, where the rank that the others wait for is the one that has waited least.
"""

from __future__ import annotations

import statistics
from typing import NamedTuple

from collsafe.cli.report.tally import Tally

_MIN_SECONDS = 0.5
_MIN_SHARE_OF_JOB = 0.1


class Delays(NamedTuple):
    """The slow ranks of one job."""

    seconds_by_rank: dict[int, float]
    """How long each rank that stands out has kept the others waiting, in all."""
    unrecorded_seconds: float
    """What that has cost the job beyond the incidents that are on record."""
    unrecorded_ranks: list[int]


def of_job(job: Tally) -> Delays:
    waiting = _seconds_waiting(job)
    # The median is that of a rank which is not slow, even if a whole host of two is.
    usual = statistics.median_high(waiting.values()) if waiting else 0.0
    least = max(_MIN_SECONDS, _MIN_SHARE_OF_JOB * job.seconds)

    seconds_by_rank = {}
    unrecorded = {}
    for rank in sorted(waiting.keys() | job.seconds_waited_for.keys()):
        recorded = job.seconds_waited_for.get(rank, 0.0)
        seconds = max(recorded, usual - waiting.get(rank, usual))
        if seconds >= least:
            seconds_by_rank[rank] = seconds
            if seconds > recorded:
                unrecorded[rank] = seconds - recorded
    if not unrecorded:
        return Delays(seconds_by_rank, 0.0, [])

    # Ranks may be late at the same time, so their sum counts only as far as the others have waited.
    all_at_most = usual - job.seconds_in_long_waits
    cost = max(*unrecorded.values(), min(sum(unrecorded.values()), all_at_most))
    cost = min(cost, max(0.0, job.seconds - job.seconds_lost))
    return Delays(seconds_by_rank, cost, list(unrecorded))


def _seconds_waiting(job: Tally) -> dict[int, float]:
    """How long each rank has waited for the others, for the ranks of which that is known."""
    # The last totals of a rank that was killed are older than the others', and so are scaled.
    waiting = {
        rank: totals.waiting * job.seconds / totals.elapsed
        for rank, totals in job.totals.items()
        if totals.elapsed and totals.elapsed >= job.seconds / 2
    }
    # Under 0.2.0 a rank wrote no totals if it had hardly waited, or if it was killed. So missing
    # totals count as 0 in a job that ended well, and in which at least half the ranks wrote some.
    if job.start is None and not job.endings and len(waiting) >= job.world_size / 2:
        return dict.fromkeys(range(job.world_size), 0.0) | waiting
    return waiting
