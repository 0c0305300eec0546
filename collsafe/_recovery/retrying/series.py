"""The blocks of one step, each with what ``split`` and ``keep`` need. ``attempts`` yields these."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import NamedTuple

from collsafe import _settings
from collsafe._kept.notes import Notes
from collsafe._recovery.block import StepBlock
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.splitting import Splitter
from collsafe._recovery.retrying.tries import RetryStyle, Tries

__protected__ = False


class Go(NamedTuple):
    """One run of the step's body."""

    block: StepBlock
    splitter: Splitter
    notes: Notes | None
    is_check: bool
    """Whether it only checks the pieces, and is put back even if it succeeds."""


class Series:
    """All runs of one step."""

    def __init__(self, style: RetryStyle) -> None:
        self._splitter = Splitter()
        self._tries = Tries(style, self._splitter.check_all_pieces_ran)

    def goes(self, target: object, options: StepOptions) -> Generator[Go, None, None]:
        """Yields runs until one is not repeated. A later call begins with the cut that passed."""
        splitter = self._splitter
        notes = Notes() if options.keep or _settings.read().keep else None
        options = options._replace(
            notes=notes,
            before_update=_one_after_another(splitter.check_complete, options.before_update),
            before_exit=_one_after_another(splitter.end_run, options.before_exit),
        )
        with contextlib.closing(self._tries.blocks(target, options)) as blocks:
            for block in blocks:
                splitter.begin_run(self._tries.runner)
                if notes is not None:
                    notes.begin_run()
                yield Go(block, splitter, notes, self._tries.runner.is_check)
        if notes is not None:
            notes.clear()  # The program may hold on to the last attempt.
        self._tries.log_advice()

    def release(self) -> None:
        """Let go of the batches that were split. No run is going to follow."""
        self._splitter.release()


def _one_after_another(
    first: Callable[..., None], second: Callable[..., None] | None
) -> Callable[..., None]:
    if second is None:
        return first

    def call_both(*arguments: object) -> None:
        first(*arguments)
        second(*arguments)

    return call_both
