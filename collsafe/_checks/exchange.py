"""Take a report to the other ranks, and say what is found. This module does not import torch.

Each report is put into a tree of keys by a brief thread. The rank that completes the tree judges,
and leaves no key behind. If some rank never reports, nobody judges and nobody waits.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from collsafe._checks import findings
from collsafe._checks.findings import Finding, Kind
from collsafe._checks.reports import Report, Reports
from collsafe._protocol import timing, wire
from collsafe._protocol.text import clip, printable
from collsafe._runtime import journal, launchers
from collsafe._settings import log
from collsafe._store.access import StoreAccess
from collsafe._store.client import Store
from collsafe._store.tree import SPLIT, Records, Tree

__protected__ = False

_MAX_TEXT_LENGTH = 2000

_has_guard_warned = False


def leave_learning_to_guard() -> None:
    """``guard`` has warned of the run's losses, and knows more of them than the checks do."""
    global _has_guard_warned
    _has_guard_warned = True


class Exchange:
    """One rank's side of the checks of one job."""

    def __init__(self, access: StoreAccess | None) -> None:
        """Without ``access``, the process has no peers that it can reach."""
        self._access = access
        self._threads: list[threading.Thread] = []
        self._said: set[Kind] = set()

    def send(self, report: Report, subject: str, ranks: Sequence[int]) -> None:
        """Have the report compared with those that ``ranks`` send for this subject and update."""
        if self._access is None or len(ranks) == 1:
            self.say(findings.judge([report]))
        else:
            tree = Tree(f"{self._prefix}/{subject}/{report.update}", ranks)
            self._in_background(functools.partial(self._compare, tree, report))

    def say(self, found: Sequence[Finding]) -> None:
        """Log what this rank has found by itself, unless some rank has logged the like."""
        if all(finding.kind in self._said for finding in found):
            return
        if self._access is not None:
            self._in_background(functools.partial(self._say_once, found))
        elif (launchers.launched_as() or launchers.ALONE).rank == 0:
            self._say_once(found, None)

    def finish(self) -> None:
        """Give the reports that are on their way a moment, since the job is about to close."""
        deadline = time.monotonic() + timing.REPLY_WAIT
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
        self._access = None

    @property
    def _prefix(self) -> str:
        assert self._access is not None
        return f"collsafe/checks/{self._access.job_name}"

    def _in_background(self, request: Callable[[Store], None]) -> None:
        access = self._access
        assert access is not None

        def run() -> None:
            try:
                with access.brief_connection(timing.PROBE_WAIT) as store:
                    request(store)
            except Exception:  # If the store is lost, the monitor reports that.
                log.debug("collsafe: a check of training was given up.", exc_info=True)

        thread = threading.Thread(target=run, name="collsafe-check", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _compare(self, tree: Tree, report: Report, store: Store) -> None:
        place = tree.ranks.index(report.rank)
        records = tree.climb(store, place, wire.encode(Reports((report,))), _merged)
        if records is not None:
            self._say_once(findings.judge(_reports_in(records)), store)

    def _say_once(self, found: Iterable[Finding], store: Store | None) -> None:
        for finding in found:
            kind = finding.kind
            if kind in self._said or (kind is Kind.NO_LEARNING and _has_guard_warned):
                continue
            self._said.add(kind)
            if store is None or store.add(f"{self._prefix}/said/{kind.name}", 1) == 1:
                _tell(finding)


def _reports_in(records: Records) -> list[Report]:
    reports: list[Report] = []
    for data in records.values():
        if data != SPLIT:
            reports += wire.decode(data, Reports).reports
    return sorted(reports, key=lambda report: report.rank)


def _merged(records: Records) -> bytes:
    return wire.encode(Reports(tuple(findings.thinned(_reports_in(records)))))


def _tell(finding: Finding) -> None:
    text = printable(clip(finding.text, _MAX_TEXT_LENGTH))
    log.warning("collsafe: %s. This is reported once.", text)
    if journal.is_on():
        journal.record(
            "finding",
            {report.rank: report.host for report in finding.witnesses},
            cause=finding.kind.value,
            message=text,
            update=finding.witnesses[0].update,
        )
