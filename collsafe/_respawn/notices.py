"""What the log, the journal and the status say of replacements."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from collsafe._protocol import report
from collsafe._protocol.membership import Departure, stuck_in
from collsafe._protocol.messages import Verdict
from collsafe._protocol.text import printable
from collsafe._runtime import journal, succession
from collsafe._settings import log

__protected__ = True


def waiting_for_newcomer(loss: Verdict) -> None:
    """Call it on one survivor."""
    text = report.headline(loss)
    stuck = stuck_in(loss)
    if stuck:
        text = report.render(Verdict(loss.causes))  # It shows where the rank was stuck.
        hosts = {
            rank: host
            for cause in loss.causes
            for rank, host in zip(cause.ranks, cause.hosts, strict=True)
            if rank in stuck
        }
        journal.wait_for_stuck(text, hosts)
    log.warning("collsafe: waiting for a new process: %s", text)


def meeting_begins(departures: Sequence[Departure], known_count: int, patience: float) -> None:
    """Call it on all ranks. The departures after the first ``known_count`` are the news."""
    ranks = tuple(departure.rank for departure in departures)
    missing = frozenset(ranks[known_count:])
    succession.begin_replacement(succession.Replacement(missing, patience, history=ranks))


def replicas_compared() -> None:
    """Call it on all ranks."""
    succession.end_replacement()


_has_said_cannot_help = False


def cannot_help(reason: str) -> None:
    """Call it on one rank. Only the first reason is told, since later ones follow from that."""
    global _has_said_cannot_help
    if _has_said_cannot_help:
        return
    _has_said_cannot_help = True
    log.warning(
        "collsafe: --respawn cannot help: a rank that dies will end the job, since %s.",
        printable(reason),
    )


@functools.cache  # So that it warns once for each reason.
def has_gap(reason: str) -> None:
    """Call it on one rank."""
    log.warning(
        "collsafe: --respawn cannot help in a part of the loop: a rank that dies between there "
        "and the next step will end the job, since %s. This is reported once.",
        reason,
    )


def left_early(batch_index: int) -> None:
    log.warning(
        "collsafe: the loop over steps was left in the step that lost a rank, so the batches from "
        "%d on were not trained on. After the step's block, write: if step.error: continue",
        batch_index,
    )


@dataclass
class Arrival:
    """A newcomer's account of itself. It is told once its replicas have been compared."""

    rank: int
    loss: Verdict
    died_at: float
    donor: int = -1
    caveats: list[str] = field(default_factory=list)
    """Each is a clause on something that may differ from a run without the loss."""

    def tell(self, batch_index: int) -> None:
        deaths, first_death_at = succession.take_deaths(self.died_at)
        seconds = time.monotonic() - first_death_at
        text = (
            f"rank {self.rank} has been replaced in {seconds:.1f} s, with the model of rank "
            f"{self.donor}. Training goes on with batch {batch_index}."
        )
        if self.caveats:
            text += (
                " The run may differ from an undisturbed one, since "
                f"{', and since '.join(self.caveats)}."
            )
        log.warning("collsafe: %s", text)
        journal.replacement(
            self.loss, seconds, donor=self.donor, caveats=self.caveats, deaths=deaths
        )
