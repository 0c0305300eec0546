"""The modules and weights that a step answers for, and those that it must leave alone.

``inventory.py`` defines a *loose* weight.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from collsafe._runtime.team import Team
from collsafe._step.inventory import activity, garbage, ignored, inventory, wrappers
from collsafe._step.inventory.register import Reference, alive
from collsafe._step.restore.history import TrainingHistory
from collsafe._step.restore.loop import Loop
from collsafe._step.restore.named import NamedPart
from collsafe._step.restore.part import Part, roots_of
from collsafe._torch.device import devices

__protected__ = True


class Terms(NamedTuple):
    """What the block says about its step."""

    team: Team
    timeout: float
    ignore: Sequence[object]
    named: NamedPart | None
    """The part for ``restore=``."""
    may_recover: bool
    """Whether a failure may be skipped or retried, so that preparing for one is worth its cost."""
    drops_window: bool


class Reach:
    """What lies in and around the target of one step."""

    def __init__(
        self, target: Sequence[Part], loop: Loop, history: TrainingHistory, terms: Terms
    ) -> None:
        self.target = list(target)
        self.loop = loop
        self.history = history
        self.terms = terms
        self._thread = threading.current_thread()
        self._claim_target()

        self.modules = activity.awake()
        """The saved modules. The references are weak, so that the block can free a model."""
        if devices.is_lost_by_fork():
            self.modules = list(filter(_is_within_reach, self.modules))

    def _claim_target(self) -> None:
        """Tie the target to this thread, and start the loop afresh if there is a new model."""
        roots = roots_of(self.target)
        for root in roots:
            self.history.threads[root] = self._thread
        named = self._named_modules()
        activity.reviews.before_step(lambda: [*self.history.threads, *named])

        def revision() -> object:
            return inventory.revision(), activity.revision, list(map(id, roots + named))

        if revision() != self.loop.revision:
            for root in roots + named:
                inventory.include(root)
                activity.wake(root.modules())
            garbage.collections.before_step()
            self.loop.start_afresh(revision(), activity.outside(roots))

    def _named_modules(self) -> list[nn.Module]:
        return [] if self.terms.named is None else self.terms.named.modules

    def add(self, modules: Sequence[nn.Module]) -> None:
        # A new list, since the first one belongs to ``activity``.
        self.modules = self.modules + list(map(weakref.ref, modules))

    def weights_outside_wrappers(self) -> list[torch.Tensor]:
        """The weights whose gradients no wrapper sums."""
        if self.loop.outside_wrappers is None:
            self.loop.outside_wrappers = activity.outside(wrappers.outermost())
        return weights_in(self.loop.outside_wrappers)

    def weights_outside_target(self) -> list[torch.Tensor]:
        """Look these weights up anew, to include those of modules that the step has made."""
        weights = weights_in(activity.outside(roots_of(self.target)))
        return weights + inventory.parameters_in(activity.dormant())

    def weights(self) -> list[torch.Tensor]:
        """The weights of the modules that have been saved."""
        return inventory.parameters_in(alive(self.modules))

    def trained_weights(self) -> Iterator[torch.Tensor]:
        """Yield the target's weights, or all if there is no target. They are listed lazily."""
        for part in self.target:
            yield from part.parameters()
        if not self.target:
            yield from weights_in(self.modules)

    @functools.cached_property
    def ignored_ids(self) -> set[int]:
        return ignored.ids_of(self.terms.ignore)

    def left_alone(self) -> set[int]:
        """The ids of what the user has ignored, and of what another thread is using."""
        foreign_roots = []
        for root, thread in list(self.history.threads.items()):
            if thread is not self._thread and thread.is_alive():
                foreign_roots.append(root)
        foreign_ids = ignored.ids_of(foreign_roots)
        foreign = activity.of_other_threads(self._thread.ident or 0)
        for things in (foreign, inventory.parameters_in(foreign), inventory.buffers_in(foreign)):
            foreign_ids.update(map(id, things))
        if foreign_ids:
            foreign_ids -= ignored.ids_of(roots_of(self.target) + self._named_modules())
        return self.ignored_ids | foreign_ids

    def named_ids(self) -> set[int]:
        """The ids of the tensors that ``restore=`` puts back."""
        return set() if self.terms.named is None else self.terms.named.tensor_ids


def _is_within_reach(reference: Reference) -> bool:
    """A forked child cannot touch a module whose buffers lie on its parent's device."""
    return not any(map(devices.is_out_of_reach, inventory.buffers_in(alive([reference]))))


def weights_in(references: Sequence[Reference]) -> list[torch.Tensor]:
    """The parameters of these modules, and the loose tensors."""
    return inventory.parameters_in(alive(references)) + inventory.loose()
