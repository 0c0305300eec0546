"""Who waits for whom, from what the ranks' monitors last saw."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.wait_graph import WaitGraph
from collsafe._protocol.messages import Answer, State
from collsafe._runtime.status.notes import Note

_WAITING_STATES = (State.EXIT, State.BLOCKED, State.QUEUED)
_LEAST_LOOKS = 20
_LEAST_DIFFERENCE = 0.25
"""By how much a slow rank's share of waiting must lie below the usual one."""
_CHANCE = 2.5
"""Five standard deviations of a share that is measured in one look. It shrinks with more looks."""


@dataclass(frozen=True)
class Holdup:
    """Ranks that have been waiting for a while."""

    waiting: tuple[int, ...]
    late: tuple[int, ...]
    """The ranks that they wait for, and that wait for nobody. Empty if there are none."""
    seconds: float


@dataclass(frozen=True)
class Lag:
    """Ranks that are slower than the others, step after step."""

    ranks: tuple[int, ...]
    others_share: float
    """The share of their time that the other ranks spend waiting."""


def wait_of(note: Note) -> Answer | None:
    """The wait for peers that the rank is in, if any."""
    waits = [glance.answer for glance in note.glances if glance.answer.state in _WAITING_STATES]
    return max(waits, key=lambda answer: answer.still, default=None)


def find_holdup(notes: Mapping[int, Note], size: int) -> Holdup | None:
    """``notes`` are those of the ranks that have answered."""
    waited = {}
    for rank, note in notes.items():
        wait = wait_of(note)
        if wait is not None and wait.still >= timing.FIRST_CALL:
            waited[rank] = wait.still
    if not waited:
        return None

    needed: set[int] = set()
    possible: set[int] = set()
    for members, answers in _answers_by_team(notes).items():
        team = members or range(size)
        graph = WaitGraph(team, answers, took=0.0)
        for rank in answers.keys() & waited.keys():
            answer = answers[rank]
            if answer.state not in _WAITING_STATES:
                continue
            needs = graph.needs(answer)
            if needs:
                needed |= needs
            elif len(possible) < size:
                # No ledger says whom this wait is for, as on MPI.
                possible.update(answer.needs or team)

    # Of the ranks that may be waited for, one that goes on with its work is the least likely.
    possible -= waited.keys()
    standing = {
        rank for rank in possible if rank not in notes or notes[rank].idle >= timing.FIRST_CALL
    }
    late = (needed - waited.keys()) | (standing or possible)
    return Holdup(tuple(sorted(waited)), tuple(sorted(late)), max(waited.values()))


def _answers_by_team(notes: Mapping[int, Note]) -> dict[tuple[int, ...], dict[int, Answer]]:
    answers: dict[tuple[int, ...], dict[int, Answer]] = defaultdict(dict)
    for rank, note in notes.items():
        for glance in note.glances:
            answers[glance.members].setdefault(rank, glance.answer)
    return answers


def find_lag(notes: Mapping[int, Note]) -> Lag | None:
    """The ranks that wait far less than most. A wait of a fraction of a step shows only so."""
    shares = {}
    fewest_looks = math.inf
    for rank, note in notes.items():
        glances = [glance for glance in note.glances if glance.looks >= _LEAST_LOOKS]
        if glances:
            shares[rank] = max(glance.waits / glance.looks for glance in glances)
            fewest_looks = min(fewest_looks, *(glance.looks for glance in glances))
    if not shares:
        return None

    usual = statistics.median_high(shares.values())
    limit = usual - max(_LEAST_DIFFERENCE, _CHANCE / math.sqrt(fewest_looks))
    slow = sorted(rank for rank, share in shares.items() if share <= limit)
    return Lag(tuple(slow), usual) if slow else None
