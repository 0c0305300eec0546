"""The memories of ``check_spike``, one for each target, and what a failed block does to them.

A check changes its memory at once, since it may be in no block, or in one that lasts for the whole
run. If the block then fails, the change is taken back, and all ranks count the spike alike, from
the verdict.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from collsafe._protocol.causes import lineage, verdict_of
from collsafe._protocol.facts import EARLIER_BATCHES, values_of
from collsafe._protocol.messages import Verdict
from collsafe._recovery.policy import DEFAULT_MAX_SKIPS
from collsafe._recovery.spikes.memory import Memory, log_rise
from collsafe._runtime.block import Failed
from collsafe.errors import SpikeError

__protected__ = True

NAME_ATTRIBUTE = "spiked"
"""The attribute of a ``SpikeError`` that tells the other ranks the name of the value."""

_SPIKE_ERROR = lineage(SpikeError)[0]


@dataclass(slots=True, eq=False)
class Watch:
    """The memory of one target."""

    memory: Memory


class _NoBlock:
    """Stands for the target of the checks that are in no block."""


_NO_BLOCK = _NoBlock()
_watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()
_loaded: list[Memory] = []
"""The memories from a checkpoint that no target has claimed yet, in the order of first use."""
_latest_counted: list[Verdict] = []
"""The verdict of the block that last counted a spike, if there is one."""


@dataclass(slots=True, eq=False)
class Surround:
    """What the checks need to know of a block that they run in. Each block has one."""

    owner: object = _NO_BLOCK
    """What identifies the block's target."""
    is_step: bool = False
    max_skips: float = DEFAULT_MAX_SKIPS
    logs: bool = True
    before: Memory | None = None
    """The memory that a failure goes back to. None if no check has run."""

    def watch_for(self, names: Collection[str]) -> Watch:
        """The watch that a check of these names is about to change."""
        watch = _watch_of(self.owner)
        if _loaded and not watch.memory.histories:
            watch.memory = _claim_loaded(names) or watch.memory
        # A block that is no step may hold many, so only its latest check is taken back.
        if self.before is None or not self.is_step:
            self.before = watch.memory
        return watch

    def note_failure(self, failed: Failed, is_retried: bool) -> None:
        """Every rank calls this, for the innermost step, or else the innermost block."""
        inner = verdict_of(failed.original)
        if any(inner is counted for counted in _latest_counted):
            _latest_counted[:] = [failed.verdict]  # The error is only passing through.
            return
        if self.before is not None:
            _watch_of(self.owner).memory = self.before
        names = _names_that_spiked(failed.verdict)
        if is_retried or not (names or _is_from_spike(failed.verdict)):
            return

        _latest_counted[:] = [failed.verdict]
        lost = max(map(int, values_of(failed.verdict.facts, EARLIER_BATCHES)), default=0)
        watch = _watch_of(self.owner)
        watch.memory = watch.memory.after_spike(names, self.max_skips, lost)
        if watch.memory.is_empty and self.logs:
            log_rise()


def owner_of(target: object, has_state: bool, team: object) -> object:
    """What stays the same from one block of a loop to the next."""
    if not has_state:
        return team
    return target[0] if isinstance(target, list | tuple) else target


def enclosing(surrounds: Sequence[Surround]) -> Surround | None:
    """Of the open blocks, outermost first, the one that a check belongs to."""
    steps = [surround for surround in surrounds if surround.is_step]
    return next(reversed(steps or surrounds), None)


def _watch_of(owner: object) -> Watch:
    if owner not in _watches:
        _watches[owner] = Watch(Memory())
    return _watches[owner]


def _names_that_spiked(verdict: Verdict) -> set[str]:
    """A guard's error has no name, and the guard counts it by itself."""
    return {
        str(value)
        for cause in verdict.causes
        for attribute, value in cause.attributes
        if attribute == NAME_ATTRIBUTE and _SPIKE_ERROR in cause.lineage
    }


def _is_from_spike(verdict: Verdict) -> bool:
    """Whether the program has wrapped a spike in an error of its own, which has lost the name."""
    return any(_SPIKE_ERROR in cause.wrapped for cause in verdict.causes)


# Across a checkpoint


def _claim_loaded(names: Iterable[str]) -> Memory | None:
    """A target is another object in each run. It is known by its names, and by its turn."""
    for index, memory in enumerate(_loaded):
        if not memory.histories.keys().isdisjoint(names):
            return _loaded.pop(index)
    return None


def state_dict() -> dict[str, Any]:
    """This rank's histories, for a checkpoint."""
    memories = [*(watch.memory for watch in _watches.values()), *_loaded]
    # It is one text, since torch.distributed.checkpoint loads only the keys that a fresh state has.
    return {"histories": json.dumps([memory.to_state() for memory in memories if memory.histories])}


def load_state_dict(state: dict[str, Any]) -> None:
    """Replace this rank's histories with those of a checkpoint."""
    try:
        memories = [Memory.from_state(saved) for saved in json.loads(state["histories"])]
    except (LookupError, TypeError, ValueError) as trouble:
        raise ValueError(
            "check_spike.load_state_dict takes what check_spike.state_dict() has returned. "
            f"This cannot be read: {trouble!r}"
        ) from None
    _watches.clear()
    _loaded[:] = memories
