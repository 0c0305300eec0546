"""What a wait in ``init_process_group`` means, where there is no team yet to hold a roll call.

A rank that is slow to start leaves a *note*, which is an ``Answer`` that nobody has asked for. A
rank that is ``BLOCKED`` in its note is inside ``init_process_group``, and any other is yet to come.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from collsafe._protocol.blame import blame_handlers, diagnosed
from collsafe._protocol.camps import camps_by
from collsafe._protocol.folding import fold_causes, fold_places, list_places
from collsafe._protocol.messages import Answer, Cause, Problem, State, Verdict
from collsafe._protocol.text import duration, name_ranks
from collsafe.errors import StallError

_NO_NOTE = "no word, so it has not started, has not imported torch, or cannot reach the store"


class Start(NamedTuple):
    """What a rank that waits knows of the job's start."""

    own: Answer
    size: int
    notes: Mapping[int, Answer]
    """By rank. Empty if they cannot be read."""
    no_store: str = ""
    """A clause on the store, if that cannot be reached."""


def warning(start: Start) -> str:
    """The line that is logged during the wait."""
    waited = f"rank {start.own.rank} has waited {duration(start.own.idle)} in init_process_group"
    if not start.notes:
        return f"{waited}{_at_site(start.own)}{start.no_store}"
    places = _places(start)
    late = _late(start)
    if late:
        late_places = {rank: places[rank] for rank in late}
        return f"{waited} for {name_ranks(late)} ({list_places(fold_places(late_places))})"
    return f"{waited}, although all ranks have come to it ({list_places(fold_places(places))})"


def verdict(start: Start, timeout: float) -> Verdict:
    """The end of the job, when the timeout has run out."""
    message = f"the timeout of {duration(timeout)} ran out: {warning(start)}"
    notes = {**start.notes, start.own.rank: start.own}
    blamed = _late(start) or [start.own.rank]
    return Verdict(
        causes=_causes(message, {rank: notes.get(rank) for rank in blamed}),
        places=fold_places(_places(start)) if start.notes else (),
        problem=Problem("its ranks have not met"),
    )


def with_notes(finding: Verdict, notes: Mapping[int, Answer]) -> Verdict:
    """Add the stacks of late ranks to the verdict of a rank that is past ``init_process_group``."""
    first, *later_causes = finding.causes
    causes = _causes(first.message + where(notes), notes)
    return dataclasses.replace(finding, causes=(*causes, *later_causes))


def where(notes: Mapping[int, Answer]) -> str:
    """A sentence on where the ranks that left ``notes`` are."""
    places = {rank: _place(note) for rank, note in notes.items()}
    return f". Last heard from {list_places(fold_places(places))}"


def _causes(message: str, notes: Mapping[int, Answer | None]) -> tuple[Cause, ...]:
    """One cause for each distinct stack."""
    hosts = {rank: note.host for rank, note in notes.items() if note}
    causes = []
    for camp in camps_by({rank: note and note.stack for rank, note in notes.items()}):
        note = notes[camp[0]]
        stack = f"Stack (most recent call last):\n{note.stack}" if note else ""
        cause = diagnosed(StallError, camp, hosts, message, stack)
        causes.append(blame_handlers(cause, {camp[0]: note.handling if note else None}, hosts))
    return fold_causes(causes)


def _late(start: Start) -> list[int]:
    if not start.notes:
        return []
    inside = {rank for rank, note in start.notes.items() if note.state is State.BLOCKED}
    return [rank for rank in range(start.size) if rank not in inside]


def _places(start: Start) -> dict[int, str]:
    return {rank: _place(start.notes.get(rank)) for rank in range(start.size)}


def _place(note: Answer | None) -> str:
    if note is None:
        return _NO_NOTE
    if note.state is State.BLOCKED:
        return f"waiting in {note.operation}{_at_site(note)}"
    return f"running{_at_site(note)}"


def _at_site(note: Answer) -> str:
    return f" at {note.site}" if note.site else ""
