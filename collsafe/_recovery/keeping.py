"""``keep=``: which batches a failure concerns, and telling all ranks where those were kept.

A rank that has failed keeps the batch that was running. A bad value differs in two ways. It is
often found only at the end of a window, so it concerns all of the window's batches unless the
error names one. And if it is found in reduced gradients, it concerns the batches of every rank.
"""

from __future__ import annotations

import functools
import socket
import time
from collections.abc import Iterator, Sequence

from collsafe._kept import writer
from collsafe._kept.entry import Circumstances
from collsafe._kept.notes import Note, Notes, Origin, may_be_about_reduced
from collsafe._protocol import timing
from collsafe._protocol.causes import lineage, namespace_of, verdict_of
from collsafe._protocol.messages import Cause, Fact, Verdict
from collsafe._protocol.sums import Key
from collsafe._protocol.text import printable
from collsafe._recovery.exchange import add_up
from collsafe._recovery.policy import Decision, ErrorClasses, Raise, Retry, Skip
from collsafe._runtime import journal
from collsafe._runtime.block import Failed
from collsafe._runtime.team import Team
from collsafe._settings import log
from collsafe._step.restore.part import Part
from collsafe.errors import Failure, NonFiniteError, SpikeError

__protected__ = True

_HAS_NOTES = Fact("has notes")
"""The rank may keep a batch. So all ranks meet once more, also those that have no ``keep``."""
_MAY_BE_REDUCED = Fact("bad value may be reduced")
_BAD_VALUES = ErrorClasses.checked((NonFiniteError, SpikeError), "keep")
_PATHS = "_collsafe_kept"
"""The attribute in which an error has its entries, so that an outer block adds no others."""
_SHARE_FOR_RETRIES = 0.5
"""Retries may be frequent and harmless, and must leave room for the batches that are lost."""
_MAX_PATHS_LOGGED = 8
_IN_A_RETRY = (
    "The step failed in a retry, which may have run the batch in pieces. The whole batch may then "
    "get other random draws, and round otherwise."
)


class Keeping(Part):
    """What one block needs to keep this rank's batches."""

    def __init__(self, folder: str, notes: Notes, is_one_step: bool, is_retry: bool) -> None:
        self.notes = notes
        self._folder = folder
        self._is_one_step = is_one_step
        self._is_retry = is_retry
        self._may_be_reduced = False

    def note_error(self, error: BaseException, has_begun_backward: bool) -> None:
        """Call it before the ranks meet."""
        if _BAD_VALUES.covers(lineage(type(error))):
            # A guard marks its errors, and its blocks count backward as begun from their start.
            is_suspect = has_begun_backward and self.notes.origin is not Origin.GUARD
            self._may_be_reduced = may_be_about_reduced(error, if_unmarked=is_suspect)

    def facts(self) -> Iterator[Fact]:
        if self.notes.window:
            yield _HAS_NOTES
        if self._may_be_reduced:
            yield _MAY_BE_REDUCED

    def write(self, rank: int, failed: Failed, decision: Decision, seconds: float) -> list[str]:
        """Keep those of this rank's batches that the failure concerns. Returns their paths."""
        verdict = failed.verdict
        own_cause = next((cause for cause in verdict.causes if rank in cause.ranks), None)
        cause = own_cause or _cause_in_reduced_value(verdict)
        if cause is None:
            return []
        if self._is_one_step and self.notes.origin is None:
            _warn_of_no_note()

        notes = self._notes_behind(cause, failed.original)
        unwritten = [note for note in notes if not note.path]
        for note in unwritten:
            if self._is_retry and _IN_A_RETRY not in note.outline.caveats:
                note.outline.caveats.append(_IN_A_RETRY)
        if unwritten:
            share = _SHARE_FOR_RETRIES if isinstance(decision, Retry) else 1.0
            circumstances = _circumstances(rank, cause)
            earlier_paths = self.notes.earlier_paths
            writer.write(unwritten, earlier_paths, self._folder, circumstances, share, seconds)
        return list(dict.fromkeys(printable(note.path) for note in notes if note.path))

    def _notes_behind(self, cause: Cause, error: BaseException | None) -> list[Note]:
        if _is_about_value(cause):
            return self.notes.sources_of(error)
        # Outside a step, the error is that of a loader, a callback or the update.
        if self._is_one_step and self.notes.present is not None:
            return [self.notes.present]
        return []


def keep(
    keeping: Keeping | None, team: Team, failed: Failed, decision: Decision, timeout: float
) -> list[str]:
    """Keep the batches behind a failure. Every rank calls it, and gets the paths of all ranks.

    If the job cannot go on, the ranks cannot meet, and each gets only its own paths.
    They are logged here, except that a skip has them in its own line.
    """
    verdict = failed.verdict
    # Peers that cannot meet do not wait, and the launcher ends this rank once they have gone.
    is_last_chance = isinstance(decision, Raise) and verdict.problem is None
    # The peers wait meanwhile, and must not take this rank for stalled.
    seconds = min(timing.LAST_KEEP_WAIT if is_last_chance else timing.KEEP_WAIT, timeout / 2)
    from_inner_block = _paths_of(failed.original)
    paths = from_inner_block
    if keeping is not None and not from_inner_block:
        paths = keeping.write(team.rank, failed, decision, seconds)

    if verdict.problem is None and _HAS_NOTES in verdict.facts and len(team.ranks) > 1:
        own: dict[Key, float] = dict.fromkeys(paths, 1.0)
        sums = add_up(team, "the kept batches", lambda: own, timeout + seconds)
        paths = sorted(printable(str(path)) for path in sums)
    if paths and not from_inner_block and not isinstance(decision, Skip):
        _tell(team, failed, paths, is_retried=isinstance(decision, Retry))
    return paths


def _tell(team: Team, failed: Failed, paths: list[str], is_retried: bool) -> None:
    """Log the paths, and record them unless the failure's own record is going to have them."""
    verdict = failed.verdict
    has_met_peers = verdict.problem is None
    if has_met_peers and team.rank != team.ranks[0]:
        return
    log.warning("collsafe: %s", in_words(paths))
    has_earlier_record = verdict_of(failed.original) is not None and not is_retried
    if journal.is_on() and (has_earlier_record or not has_met_peers):
        cause = verdict.causes[0].type_name
        journal.record("kept", block=verdict.block, cause=cause, kept=paths)


def _paths_of(error: BaseException | None) -> list[str]:
    """The entries of an error that a block has raised."""
    paths = None if error is None else namespace_of(error).get(_PATHS)
    return paths if isinstance(paths, list) else []


def attach_paths(error: BaseException, paths: list[str]) -> None:
    if paths:
        namespace_of(error)[_PATHS] = paths


def in_words(paths: Sequence[str]) -> str:
    """Such as ``the batch is kept in PATH``."""
    if len(paths) == 1:
        return f"the batch is kept in {paths[0]}"
    text = f"the batches are kept in {' and '.join(paths[:_MAX_PATHS_LOGGED])}"
    if len(paths) > _MAX_PATHS_LOGGED:
        text += f" and {len(paths) - _MAX_PATHS_LOGGED} more"
    return text


def _is_about_value(cause: Cause) -> bool:
    return _BAD_VALUES.covers(cause.lineage + cause.wrapped)


def _cause_in_reduced_value(verdict: Verdict) -> Cause | None:
    """A failure that any rank's batch may be behind. Not every rank need have come to the check."""
    for cause in verdict.causes:
        if _is_about_value(cause) and (cause.may_be_knock_on or _MAY_BE_REDUCED in verdict.facts):
            return cause
    return None


def _circumstances(rank: int, cause: Cause) -> Circumstances:
    run = journal.run()
    place = cause.ranks.index(rank) if rank in cause.ranks else 0
    failure = Failure(
        cause.ranks[place], cause.hosts[place], cause.type_name, cause.message, cause.traceback
    )
    return Circumstances(
        time=round(time.time(), 3),
        job=run.job,
        rank=rank,
        world_size=run.size,
        host=socket.gethostname(),
        step=journal.present_step(),
        error=failure,
    )


@functools.cache
def _warn_of_no_note() -> None:
    log.warning(
        "collsafe: no batch was kept, since the step had named none. In a loop of your own, call "
        "step.note(batch) first in the block. This is reported once."
    )
