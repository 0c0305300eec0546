"""The count of a loop's skipped steps, and what is logged about them."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collsafe._protocol import report
from collsafe._protocol.facts import EARLIER_BATCHES, KEPT, values_of
from collsafe._protocol.messages import Verdict
from collsafe._protocol.text import name_ranks
from collsafe._recovery import keeping
from collsafe._recovery.policy import Policy
from collsafe._runtime import journal
from collsafe._settings import log

__protected__ = True

_WINDOW_STEPS = 100
_MAX_SKIPS_IN_WINDOW = 5
_MIN_STEPS_BEFORE_WARNING = 20
_MAX_CAUSES_SHOWN = 8
_MAX_WEIGHTS_SHOWN = 4


class _SkipCause(NamedTuple):
    type_name: str
    ranks: tuple[int, ...]


@dataclass
class _RecentSteps:
    """The latest steps of one ``with`` statement, watched for a high share of skips."""

    steps: deque[tuple[_SkipCause, ...]] = field(
        default_factory=lambda: deque(maxlen=_WINDOW_STEPS)
    )
    """The causes of each step's skip. A step that passed has none."""
    has_warned: bool = False

    def add(self, causes: tuple[_SkipCause, ...]) -> None:
        if self.has_warned:
            return
        self.steps.append(causes)
        if len(self.steps) < _MIN_STEPS_BEFORE_WARNING:
            return
        skipped = len(self.steps) - self.steps.count(())
        if skipped > _MAX_SKIPS_IN_WINDOW:
            self._warn(skipped)

    def _warn(self, skipped: int) -> None:
        """Warn that skips change what is learned, since the long batches run out of memory."""
        self.has_warned = True
        counts = Counter(cause for causes in self.steps for cause in causes).most_common()
        shown = [
            f"{count} for {cause.type_name} on {name_ranks(cause.ranks)}"
            for cause, count in counts[:_MAX_CAUSES_SHOWN]
        ]
        if len(counts) > _MAX_CAUSES_SHOWN:
            shown.append("and others")
        log.warning(
            "collsafe: %d of the last %d steps were skipped (%s). That biases the run, since the "
            "skipped batches are not a random sample: fix the cause, or use smaller batches. "
            "This is reported once.",
            skipped,
            len(self.steps),
            ", ".join(shown),
        )


@dataclass
class _Counts:
    """What is remembered of the skips on one target."""

    in_a_row: Counter[tuple[str, frozenset[str]]] = field(default_factory=Counter)
    """The failures in a row, by a block's name and skipped classes, which all ranks agree on."""
    recent: dict[str, _RecentSteps] = field(default_factory=dict)
    """The recent steps, by a block's line. Only the rank that logs keeps them."""


# A loop makes a new block for each step, so the counts are kept with its target.
_counts: weakref.WeakKeyDictionary[Any, _Counts] = weakref.WeakKeyDictionary()


def forget() -> None:
    """Begin all counts anew. Every rank must call it at the same point."""
    _counts.clear()


class SkipRecord:
    """One block's view of the counts of its loop."""

    def __init__(self, owner: object, name: str, site: str, policy: Policy, logs: bool) -> None:
        """``owner`` identifies the loop's target. ``logs`` is true on one rank of the team."""
        if owner not in _counts:
            _counts[owner] = _Counts()
        self._counts = _counts[owner]
        self._key = (name, policy.skip.names)
        self._site = site
        self._max_skips = policy.max_skips
        self._logs = logs

    @property
    def in_a_row(self) -> int:
        """How many steps have failed since the last one that passed."""
        return self._counts.in_a_row[self._key]

    def note_pass(self) -> None:
        self._counts.in_a_row.pop(self._key, None)
        if self._logs:
            self._recent_steps().add(())

    def note_skip(self, verdict: Verdict, kept_batches: list[str]) -> None:
        self._counts.in_a_row[self._key] += 1
        if not self._logs:
            return
        remark = ""
        kept = sorted(values_of(verdict.facts, KEPT))[:_MAX_WEIGHTS_SHOWN]
        if kept:
            remark = f" (but kept its update of {' and '.join(kept)}, which no other rank shares)"
        failure = report.headline(verdict) + journal.name_trainer_step()
        if kept_batches:
            failure += f"; {keeping.in_words(kept_batches)}"
        log.warning("collsafe: skipped a step%s: %s", remark, failure)
        earlier_count = max(map(int, values_of(verdict.facts, EARLIER_BATCHES)), default=0)
        if earlier_count:
            log.warning(
                "collsafe: that has cost %d batches: its own, and the %d before it whose gradients "
                "were waiting for the next update.",
                earlier_count + 1,
                earlier_count,
            )
        causes = tuple(_SkipCause(cause.type_name, cause.ranks) for cause in verdict.causes)
        self._recent_steps().add(causes)

    def note_refusal(self) -> None:
        """Count and log a failure that is not skipped, because it would be one skip too many."""
        self._counts.in_a_row[self._key] += 1
        if self._logs:
            log.error(
                "collsafe: not skipping: %d steps in a row have failed, and max_skips=%s",
                self.in_a_row,
                self._max_skips,
            )

    def _recent_steps(self) -> _RecentSteps:
        recent = self._counts.recent
        if self._site not in recent:
            recent[self._site] = _RecentSteps()
        return recent[self._site]
