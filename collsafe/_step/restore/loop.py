"""What lasts from one step of a loop to the next, since each step has a block of its own.

This module does not import torch.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from collsafe._step.restore.generators import Failures

if TYPE_CHECKING:
    from collsafe._step.inventory.register import Reference
    from collsafe._step.restore.exposed import Exposure
    from collsafe._step.restore.gradients import GradientMark, GradientMarks
    from collsafe._step.restore.point import RestorePoint

__protected__ = True

_MAX_LOOPS_PER_OWNER = 64

Sharers = list[tuple[int, ...] | None]
"""Sets of ranks that share some weights. None stands for all ranks."""


class OpenWindow(NamedTuple):
    """Gradients that the loop's latest steps have added up, and that no update has used."""

    batch_count: int
    update_count: int
    """The process's ``update_count`` when the window began."""
    sample: GradientMark | None
    """The mark of one of the gradients. None if a wrapper holds them."""


class Loop:
    """The state that is shared by all blocks with the same target."""

    def __init__(self) -> None:
        self.failures = Failures()
        self.window_gradients: GradientMarks = {}
        """The gradients outside the target, as the last step that passed has left them."""
        self.window_start: RestorePoint | None = None
        """The state before the accumulation window, while one is open."""
        self.open_window: OpenWindow | None = None
        self.written_early: set[int] = set()
        """The ids of the shared tensors that some step has written to before its update."""
        self.summed_ids: set[int] = set()
        """The ids of the weights whose gradients the program has last summed by hand."""
        self.start_afresh(None, [])

    def start_afresh(self, revision: object, outside_target: list[Reference]) -> None:
        """Forget what is known of the process, which has something new to train."""
        self.revision = revision
        self.outside_target = outside_target
        """The modules that are not under the target."""
        self.outside_wrappers: list[Reference] | None = None
        """The modules that are under no wrapper, once they have been asked for."""
        self.update_count = 0
        """How many of the loop's steps have come to an update."""
        self.exposure: Exposure | None = None
        """None if the next step is to find out anew which weights are exposed."""
        self.searched_graph_sizes: set[int] = set()
        """The sizes of the autograd graphs that have been searched for loose weights."""
        self.sharers: weakref.WeakKeyDictionary[Any, tuple[object, Sharers]] = (
            weakref.WeakKeyDictionary()
        )
        """By optimizer: a key that shows if the entry is stale, and who shares its weights."""


_loops: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Loop]] = weakref.WeakKeyDictionary()
"""The loops, by owner, and then by the ids of the target's other members."""


def loop_of(owner: object, target: object) -> Loop:
    """``owner`` is the target's first member, or the team if the target has no state."""
    loops = _loops.get(owner) or _loops.setdefault(owner, {})
    key: tuple[int, ...] = ()
    if isinstance(target, (list, tuple)):
        key = tuple(map(id, target[1:]))
    if key not in loops:
        if len(loops) >= _MAX_LOOPS_PER_OWNER:
            oldest_key = next(iter(loops))
            del loops[oldest_key]
        loops[key] = Loop()
    return loops[key]
