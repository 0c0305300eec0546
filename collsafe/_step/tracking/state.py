"""The ``TrainingState`` of a block: how far its step has come, and how that is discarded.

This module imports torch only inside functions.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from collsafe._protocol import exceptions
from collsafe._protocol.facts import (
    BACKWARD,
    EARLIER_BATCHES,
    JUMPED,
    KEPT,
    LOST,
    UPDATED,
    UPDATING,
    values_of,
)
from collsafe._protocol.messages import Fact, Print, Problem
from collsafe._runtime.block import Block, Learned, TrainingState
from collsafe._runtime.cpython import frames, jumps
from collsafe._runtime.team import Team
from collsafe._step.inventory.ignored import ids_of
from collsafe._step.restore.named import NamedPart
from collsafe._step.restore.part import CannotRestore, Part, first_obstacle, parameters_of, roots_of
from collsafe._step.restore.snapshots import FrameworkSnapshots
from collsafe._step.tracking.observer import Observer

if TYPE_CHECKING:
    import torch

    from collsafe._step.inventory.replicas import Replica
    from collsafe._step.tracking.keeper import Keeper
    from collsafe._step.tracking.surroundings import Surroundings

__protected__ = True

_UPDATE_COUNT = "updates"
"""A kind of fact: how many updates a rank has finished. ``owner`` names the ranks that voted."""


class TargetState(TrainingState):
    """A target's tensors, for a block that puts nothing back."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)

    def roots(self) -> list[torch.nn.Module]:
        return roots_of(self.parts)

    def buffers(self) -> Iterable[torch.Tensor]:
        return (buffer for root in self.roots() for buffer in root.buffers())

    def buffer_storages(self) -> Sequence[Any]:
        return [storage for root in self.roots() for storage in _storage_finder()(root)]

    def weights(self) -> Iterator[torch.Tensor]:
        from collsafe._step.inventory import inventory

        ignored_ids = self.ignored()
        weights = inventory.stored_weights(self.roots())
        return (weight for weight in weights if id(weight) not in ignored_ids)

    def replaceable(self) -> set[int]:
        from collsafe._step.inventory import inventory

        return inventory.gathered_ids()

    def memory(self) -> dict[str, int]:
        if not sys.modules.get("torch"):
            return {}
        from collsafe._torch.device import devices

        return dict(devices.memory_figures())

    def prints(self, facts: Collection[Fact]) -> Iterable[Print]:
        if not sys.modules.get("torch"):
            return ()
        from collsafe._step.inventory import replicas

        ignored_ids = self.ignored()
        return replicas.prints(
            replica for replica in self._replicas(facts) if id(replica.tensor) not in ignored_ids
        )

    def _replicas(self, facts: Collection[Fact]) -> Iterable[Replica]:
        from collsafe._step.inventory import replicas

        return replicas.at_risk_in_process(self.roots())

    def trained_weights(self) -> list[torch.Tensor]:
        """The weights that the block is known to work on."""
        return parameters_of(self.parts)


@functools.cache
def _storage_finder() -> Callable[[torch.nn.Module], Sequence[Any]]:
    from collsafe._step.restore import buffer_layout

    return buffer_layout.storages_of


class StepState(TargetState):
    """One open step. The ``StepTracker`` tells it what happens."""

    discards = True

    def __init__(
        self,
        parts: Sequence[Part],
        team: Team,
        timeout: float,
        ignore: Sequence[object],
        drops_window: bool,
        may_recover: bool,
    ) -> None:
        """With ``drops_window``, any failure drops the gradients, even one before backward."""
        super().__init__(parts)
        self.team = team
        self.ignore = ignore
        self.timeout = timeout
        self.drops_window = drops_window
        self.may_recover = may_recover

        # These are among the parts too.
        self.snapshots = FrameworkSnapshots(warns=may_recover and team.rank == team.ranks[0])
        self.parts.append(self.snapshots)
        self.named: NamedPart | None = None
        self.surroundings: Surroundings | None = None
        self.keeper: Keeper | None = None

        self.observers: list[Observer] = []
        self.before_update: Callable[[], None] | None = None
        """A function that runs before the vote on an update, and may raise."""

        # How far the step has come
        self.has_begun_backward = drops_window
        self.is_updating = False
        """True from the end of the vote to the end of the update."""
        self.has_updated_in_backward = False
        self.update_counts: dict[tuple[int, ...], int] = {team.ranks: 0}
        """How many updates have finished, by the ranks that voted on them."""
        self.refused_weights: list[torch.Tensor] = []
        """The weights of an update that was refused, since an earlier step damaged some of them."""

    # While the step runs

    def buffers(self) -> Iterable[torch.Tensor]:
        if self.surroundings is None:
            return super().buffers()
        return self.surroundings.baseline.buffers()

    def buffer_storages(self) -> Sequence[Any]:
        if self.surroundings is None:
            return super().buffer_storages()
        return self.surroundings.baseline.buffers_at_entry()

    def ignored(self) -> Container[int]:
        return ids_of(self.ignore) if self.ignore else ()

    def replaceable(self) -> set[int]:
        if self.surroundings is None:
            return super().replaceable()
        return super().replaceable() | self.surroundings.baseline.put_back_ids()

    def outputs_at(
        self, addresses: Container[int]
    ) -> Iterable[tuple[torch.Tensor, torch.Tensor | None]]:
        return () if self.surroundings is None else self.surroundings.sharing.outputs_at(addresses)

    def wrote(self, tensors: Sequence[torch.Tensor], alike_on: tuple[int, ...]) -> None:
        surroundings = self.surroundings
        if surroundings is not None and not surroundings.baseline.is_syncing_buffers:
            surroundings.sharing.note_collective(tensors, alike_on)
        if self.keeper is not None:
            self.keeper.wrote(tensors)

    def begin_backward(self) -> None:
        if self.surroundings is not None:
            self.surroundings.before_gradients_change()
        self.has_begun_backward = True

    def begin_update(self) -> None:
        self.is_updating = True
        if self.surroundings is not None:
            self.surroundings.begin_update()

    def is_updated_by(self, updater: object) -> bool:
        return any(map(operator.methodcaller("is_updated_by", updater), self.parts))

    def vote(self, site: str, team: Team) -> None:
        """Return once all of ``team`` has come this far. The vote is an empty, nested block."""
        block = Block("the update", self.timeout, False, TrainingState(), site)
        team.enter(block)
        failed = team.leave(block, None)
        if failed is not None:
            raise exceptions.for_rank(*failed)

    # After a failure

    @property
    def is_half_updated(self) -> bool:
        """Whether some weights may have changed, and others not."""
        return self.is_updating or self.has_updated_in_backward

    def facts(self) -> Iterator[Fact]:
        for ranks, count in self.update_counts.items():
            owner = "" if ranks == self.team.ranks else str(hash(ranks))
            yield Fact(_UPDATE_COUNT, str(count), owner)
        if self.has_begun_backward:
            yield BACKWARD
            # A trainer's guard may yet replay the window, and so tells the cost itself.
            surroundings = None if self.drops_window else self.surroundings
            if surroundings is not None and surroundings.earlier_batches():
                yield Fact(EARLIER_BATCHES, str(surroundings.earlier_batches()))
        jumping_frame = jumps.find_jump(sys._getframe()) if self.may_recover else None
        if jumping_frame is not None:
            yield Fact(JUMPED, frames.site(jumping_frame))
        if self.is_half_updated:
            yield UPDATING
        if any(self.update_counts.values()):
            yield UPDATED
        for part in self.parts:
            yield from part.facts()

    def accounts_for(self, own_facts: Collection[Fact], after_broadcast: bool) -> set[Learned]:
        if self.surroundings is None or UPDATED in own_facts:
            return set()
        kinds = set()
        if not values_of(own_facts, KEPT):
            kinds.add(Learned.WEIGHTS)
        # A wrapper's broadcast of the buffers is not taken for a write.
        if not (after_broadcast and self.surroundings.baseline.has_uncopied_buffers()):
            kinds.add(Learned.BUFFERS)
        return kinds

    def discard(self, facts: Collection[Fact]) -> Problem | None:
        facts = frozenset(facts)
        if UPDATING in facts:
            return Problem(
                "the failure came during the update, so the weights and the optimizer's state are "
                "half-changed"
            )
        # Equal facts count once, so a team that comes twice has given two different counts.
        teams = [fact.owner for fact in facts if fact.kind == _UPDATE_COUNT]
        if len(teams) > len(set(teams)):
            return Problem("some ranks have updated their weights and others have not")

        obstacle = first_obstacle(self.parts, facts)
        if obstacle:
            return Problem(obstacle, can_save=self._release(facts))
        for part in self.parts:
            part.before_discard(facts)
        try:
            for part in self.parts:
                part.discard(facts)
        except CannotRestore as error:
            return Problem(str(error))
        return None

    def rewind(self) -> None:
        for part in self.parts:
            part.rewind()

    def _release(self, facts: Collection[Fact]) -> bool:
        """Release the parts of a step that cannot be discarded. Returns whether saving can work."""
        try:
            for part in self.parts:
                part.release(facts)
        except Exception:  # The framework may be of a version that collsafe does not know.
            return False
        return not values_of(facts, LOST)

    def _replicas(self, facts: Collection[Fact]) -> Iterable[Replica]:
        if self.surroundings is None:
            return super()._replicas(facts)
        return self.surroundings.replicas(facts)

    def trained_weights(self) -> list[torch.Tensor]:
        return self.refused_weights or super().trained_weights()

    def harm(self) -> Callable[[TrainingState], bool]:
        if not sys.modules.get("torch"):
            return super().harm()
        from collsafe._step.restore.damage import DamagedWeights

        # Only a failed update is known to have stayed within the target.
        damage = DamagedWeights(self.trained_weights() if self.is_updating else [])

        def concerns(later: TrainingState) -> bool:
            weights = later.trained_weights() if isinstance(later, TargetState) else []
            if not weights and not later.discards:
                return False  # The later block may be the one that makes the new model.
            return damage.reaches(weights)

        return concerns
