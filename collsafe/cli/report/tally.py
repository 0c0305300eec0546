"""What is kept of one job while its records are read, in any order.

Its size depends on the number of ranks, and hardly on the number of incidents.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from collsafe.cli.report import kinds
from collsafe.cli.report.blames import Blames
from collsafe.cli.report.causes import Cause, Causes
from collsafe.cli.report.kinds import Role
from collsafe.cli.report.record import Record
from collsafe.cli.report.replacements import Replacements

_MAX_SAVES = 5
_MAX_WARNINGS = 20
_MAX_WAITS = 5000
"""How many of a job's long waits are checked for overlap."""


class Process(NamedTuple):
    """What a rank's ``start`` record says."""

    time: float
    pid: int | None
    pid_started: str
    machine: str


class Exit(NamedTuple):
    """What a rank's ``exit`` record says."""

    time: float
    how: str


class Totals(NamedTuple):
    """What a rank's ``totals`` record says."""

    elapsed: float
    waiting: float


class _Wait(NamedTuple):
    ended_at: float
    seconds: float
    writer: int
    ranks: tuple[int, ...]
    cause: Cause


class Tally:
    """The sums of one job. They are complete after ``finish``."""

    def __init__(self, name: str, causes: Causes) -> None:
        self.name = name
        self._causes = causes
        self.world_size = 0
        self.steps = 0
        self.seconds = 0.0
        self.began = math.inf
        self.last_time = 0.0
        self.hosts: dict[int, str] = {}
        """The host of each rank that any record names."""
        self.all_hosts: set[str] = set()

        # What the ranks say of themselves. Of each sort, a rank's latest record counts.
        self.processes: dict[int, Process] = {}
        self.exits: dict[int, Exit] = {}
        self.totals: dict[int, Totals] = {}
        self.start: Record | None = None
        """Any rank's first record."""
        self.exit_examples: dict[tuple[str, str, int | None], Record] = {}
        """The earliest ``exit`` for each way to end, with all its ranks in ``ranks``."""

        # Incidents
        self.kinds: Counter[str] = Counter()
        self.seconds_lost = 0.0
        self.seconds_saving = 0.0
        self.seconds_waited_for: dict[int, float] = defaultdict(float)
        """For each rank, the length of the long waits for it."""
        self.seconds_in_long_waits = 0.0
        self._waits: list[_Wait] = []
        self.failures = Blames()
        self.replacements = Replacements()
        self.transients_by_rank: Counter[tuple[str, int]] = Counter()
        """The transient faults whose source is known, by its host and rank."""
        self.saves: list[Record] = []
        self.warnings: list[Record] = []
        self.last_error: Record | None = None
        """The latest error that was raised to the program, and did not end the job by itself."""
        self.endings: dict[tuple[str, str], Record] = {}
        """The earliest record of the job's end, by kind and ``how``.

        Ranks that have lost touch with each other each record the end.
        """

    def add(self, record: Record) -> None:
        self._add_extent(record)
        if record.kind == "start":
            self._add_start(record)
        elif record.kind == "totals":
            self._add_totals(record)
        elif record.kind == "exit":
            self._add_exit(record)
        elif record.ended:
            self._add_ending(record)
        else:
            self._add_incident(record)

    def finish(self) -> None:
        """Count what had to wait until all records were read."""
        for ending in self.endings.values():
            self._add_incident(ending)
        self._remove_overlap()
        self.seconds_lost -= self.replacements.remove_overlap()

    def _add_extent(self, record: Record) -> None:
        self.world_size = max(self.world_size, record.world_size)
        self.steps = max(self.steps, record.steps)
        self.seconds = max(self.seconds, record.elapsed)
        self.began = min(self.began, max(0, record.time - record.elapsed))
        self.last_time = max(self.last_time, record.time)
        for rank, host in zip(record.ranks, record.hosts, strict=False):
            if host:
                self.hosts.setdefault(rank, host)
                self.all_hosts.add(host)
        if record.host:
            self.hosts[record.rank] = record.host
            self.all_hosts.add(record.host)

    def _add_start(self, record: Record) -> None:
        self.start = self.start or record
        known = self.processes.get(record.rank)
        if known is None or record.time >= known.time:
            self.processes[record.rank] = Process(
                record.time,
                record.number("pid"),
                record.text("pid_started"),
                record.text("machine"),
            )

    def _add_totals(self, record: Record) -> None:
        totals = Totals(record.elapsed, record.waiting)
        self.totals[record.rank] = max(totals, self.totals.get(record.rank, totals))

    def _add_exit(self, record: Record) -> None:
        how = record.text("how")
        known = self.exits.get(record.rank)
        if known is None or record.time >= known.time:
            self.exits[record.rank] = Exit(record.time, how)

        way = (how, record.cause, record.number("status"))
        example = self.exit_examples.get(way)
        record.ranks = [] if example is None else example.ranks
        record.ranks.append(record.rank)
        if example is None or record.time < example.time:
            self.exit_examples[way] = record

    def _add_ending(self, record: Record) -> None:
        how = "exit" if kinds.is_exit_request(record) else record.text("how")
        known = self.endings.get((record.kind, how))
        if known is None or record.time < known.time:
            self.endings[record.kind, how] = record

    def _add_incident(self, record: Record) -> None:
        was_raised = record.kind in ("error", "nonfinite", "spike", "stall", "divergence")
        is_latest = self.last_error is None or record.time >= self.last_error.time
        if was_raised and is_latest and not record.ended:
            self.last_error = record

        role = kinds.kind_of(record).role
        if role is Role.LIFE:
            return
        if role is Role.WARNING:
            if len(self.warnings) < _MAX_WARNINGS:
                self.warnings.append(record)
            return

        self.kinds[record.kind] += 1
        self.seconds_lost += record.seconds_lost
        if role is Role.SAVE:
            self.seconds_saving += record.seconds_lost
            self.saves = sorted([*self.saves, record], key=lambda save: save.time)[-_MAX_SAVES:]
            return

        cause = self._causes.add(record)
        if role is Role.FAILURE:
            self.failures.add(record)
        if record.kind == "replacement":
            self.replacements.add(record, cause)
        if record.kind == "transient":
            self.transients_by_rank.update(zip(record.hosts, record.ranks, strict=False))
        if record.kind in ("wait", "stall"):
            wait = _Wait(record.time, record.seconds_lost, record.rank, (*record.ranks,), cause)
            self._count_wait(wait, wait.seconds)
            if len(self._waits) < _MAX_WAITS:
                self._waits.append(wait)

    def _count_wait(self, wait: _Wait, seconds: float) -> None:
        self.seconds_in_long_waits += seconds
        for rank in set(wait.ranks):
            self.seconds_waited_for[rank] += seconds

    def _remove_overlap(self) -> None:
        """Count a wait once, though several ranks may have recorded it as it grew."""
        latest_by_ranks: dict[tuple[int, ...], _Wait] = {}
        for wait in sorted(self._waits, key=lambda wait: wait.ended_at):
            earlier = latest_by_ranks.get(wait.ranks)
            latest_by_ranks[wait.ranks] = wait
            if earlier is None or earlier.writer == wait.writer:
                continue  # A rank leaves out what it has recorded itself.
            overlap = max(0.0, wait.seconds - (wait.ended_at - earlier.ended_at))
            self._count_wait(wait, -overlap)
            self.seconds_lost -= overlap
            wait.cause.seconds_lost -= overlap
        self._waits.clear()
