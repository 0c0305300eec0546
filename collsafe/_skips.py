"""Whether a failed step is skipped. It rests on the verdict alone, so all ranks decide alike."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ._protocol import report
from ._protocol.messages import Verdict
from ._protocol.verdict import lineage
from ._settings import log
from .errors import RankError

Kinds = type[BaseException] | Iterable[type[BaseException]]

_in_a_row: weakref.WeakKeyDictionary[Any, Counter[object]] = weakref.WeakKeyDictionary()
"""By target, since a loop makes a new block for each step."""


class Skips:
    def __init__(self, skip: Kinds, max_skips: int) -> None:
        self.kinds = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        for kind in self.kinds:
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TypeError(
                    f"skip takes subclasses of Exception, not {kind!r}. For example: skip=(torch.OutOfMemoryError,)"
                )
        if isinstance(max_skips, bool) or not isinstance(max_skips, int | float) or not max_skips >= 0:
            raise ValueError(f"max_skips must be a number from 0, not {max_skips!r}. For no limit, use math.inf.")
        self._max_skips = max_skips
        self._names = frozenset(lineage(kind)[0] for kind in self.kinds)

    def covers(self, names: Iterable[str]) -> bool:
        return RankError in self.kinds or not self._names.isdisjoint(names)

    def passed(self, owner: object, name: str) -> None:
        if self.kinds and owner in _in_a_row:
            del _in_a_row[owner][name, self._names]

    def skips(self, owner: object, name: str, verdict: Verdict, error: RankError, note: str | None) -> bool:
        """``note`` ends the log line. None on all ranks but the one that logs."""
        if not error.recoverable or error.updated or not all(self.covers(cause.lineage) for cause in verdict.causes):
            return False
        counts = _in_a_row.setdefault(owner, Counter())
        counts[name, self._names] += 1
        count = counts[name, self._names]
        if note is not None and count > self._max_skips:
            log.error("collsafe: not skipping: %d steps in a row have failed, and max_skips=%s", count, self._max_skips)
        elif note is not None:
            log.warning("collsafe: skipped a step%s: %s", note, report.headline(verdict))
        return count <= self._max_skips
