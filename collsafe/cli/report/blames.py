"""Count the records of one job that name each rank and each host."""

from __future__ import annotations

from collections import Counter

from collsafe.cli.report.record import Record


class Blames:
    """The counts for one sort of failure. A failure may name several ranks, or none."""

    def __init__(self) -> None:
        self.total = 0
        self.by_rank: Counter[int] = Counter()
        self.by_host: Counter[str] = Counter()

    def add(self, failure: Record) -> None:
        count = max(1, failure.number("deaths") or 1)  # A replacement may follow several.
        self.total += count
        self.by_rank.update(dict.fromkeys(failure.ranks, count))
        self.by_host.update(dict.fromkeys(filter(None, failure.hosts), count))
