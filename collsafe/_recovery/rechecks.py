"""Compare the replicas again after the first few updates that follow a skip or a retry.

This is the safety net for all state that a rollback does not know of. Whether the ranks compare is
decided by what all of them have heard, so they do it after the same blocks.
"""

from __future__ import annotations

import contextlib
import json
import socket
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from collsafe._protocol import exceptions, report
from collsafe._protocol.camps import camps_by, diverged
from collsafe._protocol.facts import REPLICATED
from collsafe._protocol.messages import Print, Problem, Verdict
from collsafe._protocol.sums import Key
from collsafe._recovery.exchange import add_up
from collsafe._runtime.team import Team
from collsafe._step.tracked_step import TrackedStep, note_drift

if TYPE_CHECKING:
    from collsafe._step.tracking.aftermath import Aftermath

__protected__ = True

_UPDATES_CHECKED = 3
_MAX_BLOCKS_FOLLOWED = 1000
"""When to stop following if no update comes, as in an evaluation."""
_BLOCK_NAME = "the comparison of replicas"
_UPDATED = "updated"
_HINT = (
    "the failed step has changed something on some ranks that collsafe does not know of, such as "
    "momentum that is kept by hand. Pass that in restore=, and resume from an earlier checkpoint. "
    "If the parameter is meant to differ, pass it in ignore="
)


@dataclass
class _Suspicion:
    """A step that was put back, and may have left a trace."""

    description: str
    aftermath: Aftermath | None
    """None on a rank without torch."""
    updates_left: int = _UPDATES_CHECKED
    blocks_left: int = _MAX_BLOCKS_FOLLOWED


_suspicions: weakref.WeakKeyDictionary[Any, _Suspicion] = weakref.WeakKeyDictionary()
"""The suspicions by team, since ranks may name different targets but leave its blocks together."""
_is_put_off = False


def forget() -> None:
    """Call off the rechecks that are due. Every rank must call it at the same point."""
    _suspicions.clear()


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    """No recheck is made inside. Every rank must enter it at the same point."""
    global _is_put_off
    was_put_off, _is_put_off = _is_put_off, True
    try:
        yield
    finally:
        _is_put_off = was_put_off


def after_recovery(team: Team, tracked: TrackedStep, verdict: Verdict, how: str) -> None:
    """Start the rechecks for a step that was put back. ``how`` is "skipped" or "retried"."""
    if len(team.ranks) == 1 or REPLICATED not in verdict.facts:
        return
    description = f"the step that was {how} when {report.headline(verdict)}"
    surroundings = tracked.state.surroundings
    aftermath = None if surroundings is None else surroundings.aftermath(verdict.facts)
    _suspicions[team] = _Suspicion(description, aftermath)


def after_pass(team: Team, tracked: TrackedStep) -> None:
    """Recheck after a step has passed. All ranks raise ``DivergenceError`` if replicas differ."""
    if not _suspicions or _is_put_off or team not in _suspicions:
        return
    suspicion = _suspicions[team]
    aftermath = suspicion.aftermath
    surroundings = tracked.state.surroundings
    progress = None if surroundings is None else surroundings.progress()
    prints: list[Print] = []
    prints_after_update = [] if aftermath is None else aftermath.take_prints_after_update()

    def own_news() -> dict[Key, float]:
        """Whether there was an update, and with that the prints, so that one round is enough."""
        if aftermath is None or progress is None or not aftermath.note_step(progress):
            return {}
        if prints_after_update and not aftermath.has_summed_weights():
            return {_UPDATED: 1.0} | _entries_of(prints_after_update)
        return {_UPDATED: 1.0} | own_prints()

    def own_prints() -> dict[Key, float]:
        if aftermath is not None and progress is not None and not prints:
            prints.extend(aftermath.prints(progress))
        return _entries_of(prints)

    def own_prints_after_update() -> dict[Key, float]:
        """Where a rank has none, its print from the block's end stands in."""
        values = {key: value for key, _, value in prints_after_update}
        return {f"{key} {values.get(key, value)}": 1.0 for key, _, value in prints}

    suspicion.blocks_left -= 1
    parted_keys = []
    news = add_up(team, _BLOCK_NAME, own_news)
    updated = news.pop(_UPDATED, None)
    if updated is not None:
        suspicion.updates_left -= 1
    if updated is not None and (updated.ranks < len(team.ranks) or _keys_with_several_values(news)):
        parted_keys = _keys_with_several_values(add_up(team, _BLOCK_NAME, own_prints))
    if parted_keys:
        # What the update left equal was changed later, by the program and on purpose.
        by_update = _keys_with_several_values(add_up(team, _BLOCK_NAME, own_prints_after_update))
        parted_keys = [key for key in parted_keys if key in by_update]
    if parted_keys or not (suspicion.updates_left and suspicion.blocks_left):
        del _suspicions[team]
    if parted_keys:
        note_drift(tracked.state.roots(), have_drifted=True)
        verdict = _blame(team, prints, parted_keys[0], suspicion)
        # Raise inside a block, so that the job ends as on any other error that leaves no way on.
        add_up(team, _BLOCK_NAME, _raiser(verdict))


def _entries_of(prints: Iterable[Print]) -> dict[Key, float]:
    return {f"{key} {value}": 1.0 for key, _, value in prints}


def _keys_with_several_values(entries: Iterable[Key]) -> list[str]:
    values_by_key = defaultdict(list)
    for entry in entries:
        key, value = str(entry).split()
        values_by_key[key].append(value)
    return sorted(key for key, values in values_by_key.items() if len(values) > 1)


def _blame(team: Team, prints: list[Print], key: str, suspicion: _Suspicion) -> Verdict:
    """Build the verdict on who differs. Each rank with a print under ``key`` tells the others."""
    own: dict[Key, float] = {
        json.dumps([team.rank, socket.gethostname(), name, value]): 1.0
        for own_key, name, value in prints
        if own_key == key
    }
    rows = sorted(json.loads(str(row)) for row in add_up(team, _BLOCK_NAME, lambda: own))
    camps = camps_by({rank: value for rank, _, _, value in rows})
    hosts = {rank: host for rank, host, _, _ in rows}
    _, _, name, _ = rows[0]
    message = f"{name} has come to differ between ranks since {suspicion.description}"
    cause = diverged(camps, hosts, message, hint=_HINT)
    return Verdict((cause,), problem=Problem("the replicas have come apart"))


def _raiser(verdict: Verdict) -> Callable[[], NoReturn]:
    def raise_it() -> NoReturn:
        raise exceptions.build(verdict)

    return raise_it
