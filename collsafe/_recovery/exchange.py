"""A block in which the ranks also add up numbers. Like any block, it uses no training group."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence

from collsafe import _settings, _trace
from collsafe._protocol import exceptions
from collsafe._protocol.causes import verdict_of
from collsafe._protocol.sums import Key, Sum, Sums, Weighted
from collsafe._runtime import contacts, journal, succession
from collsafe._runtime.block import Block, Failed, TrainingState
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.interrupt import calls_users_code
from collsafe._runtime.team import Team
from collsafe._step import targets

__protected__ = True


def team_of(target: object) -> Team:
    """The ranks that ``target`` spans, for a public function that opens no ``StepBlock``."""
    _settings.read()
    _trace.first_use()
    team, _ = targets.resolve(target)
    return team


def note_failure(failed: Failed, kind: str = "", kept: Sequence[str] = ()) -> None:
    """Tell loops and the journal of a failure.

    ``kind`` is "skip" or "retry" after a recovery. ``kept`` are the paths of its kept batches.
    """
    contacts.announce_failure(failed.verdict, is_retried=kind == "retry")
    if not journal.is_on():
        return
    if failed.verdict.problem and succession.replacement is not None:
        return  # A further loss only pauses the job. If the job does end, it records that itself.
    # An error that only passes through from an inner block is on record already.
    is_from_inner_block = verdict_of(failed.original) is not None
    if kind or not is_from_inner_block:
        journal.failure(failed.verdict, kind, kept)


@calls_users_code
def add_up(
    team: Team,
    name: str,
    values: Callable[[], Mapping[Key, float | Weighted]],
    timeout: float | None = None,
    is_rare: bool = False,
) -> dict[Key, Sum]:
    """The sums, by key, of what ``values`` returns on each rank.

    ``values`` is called inside the block, so if it raises on any rank, this raises on all.

    Pass ``is_rare`` if usually no rank has a value. All ranks must pass it alike. The call then
    costs only a vote, as at the exit of any block, if no rank has a value, and much more if one
    has.
    """
    if contacts.listeners and len(team.ranks) > 1:
        contacts.announce()
    block = Block(
        name,
        timeout or _settings.latest.timeout,
        strict=False,
        state=TrainingState(),
        site=frames.site(sys._getframe(1)),
        is_rare=is_rare,
    )
    team.enter(block)
    try:
        block.sums = Sums.of(team.rank, values())
    except BaseException as error:
        failed = team.leave(block, error)
    else:
        failed = team.leave(block, None)
    if failed is not None:
        note_failure(failed)
        try:
            raise exceptions.for_rank(failed.verdict, failed.original)
        finally:
            del failed  # This frame joins the traceback, and must not form a cycle with it.
    assert block.sums is not None
    return dict(block.sums.entries)
