"""What a step does to weights and to optimizers' state outside a voted update.

A change to what other ranks share is put back if there is a copy. Otherwise it is ``LOST``, and
ends the job. A change to any other weight is ``KEPT``: it stays, and the log says so. If one of
the ``flags`` may describe that change, then either both are put back or both stay.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import torch

from collsafe._protocol.facts import KEPT, LOST
from collsafe._protocol.messages import Fact
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.restore.early_writes import EarlyWrites
from collsafe._step.restore.exposed import Exposure
from collsafe._step.restore.loop import Loop
from collsafe._step.restore.marks import Marks, mark_of
from collsafe._step.restore.optimizer_state import SavedState
from collsafe._step.restore.point import Writes
from collsafe._step.restore.samples import FlatShard, Key
from collsafe._step.restore.written import Summed
from collsafe._step.tracking import flags
from collsafe._torch import survey

__protected__ = True

_MAX_KEPT_NAMED = 4
_ADVICE = (
    "That cannot be put back. Make the change after the optimizer's step or after the block, "
    "or pass the tensor in restore=, or in ignore= if it may stay"
)


class WeightChanges:
    """Follows the weights and the optimizers of the process through one step."""

    def __init__(self, weights: Sequence[torch.Tensor], loop: Loop, may_copy: bool) -> None:
        self._states: dict[int, SavedState] = {}
        """The saved state of each optimizer, by the optimizer's id."""
        state_tensors = []
        for reference in inventory.optimizers.references():
            state = SavedState.of(reference)
            if state is not None:
                self._states[id(reference())] = state
                state_tensors += state.tensors()

        tensors = [*weights, *state_tensors]
        self.marks = Marks(tensors)
        self.early_writes = EarlyWrites(self.marks, loop.written_early, may_copy)
        self.early_writes.copy_known(tensors)
        if loop.exposure is None:
            loop.exposure = Exposure(tensors)
        self._exposure = loop.exposure
        self._samples = self._exposure.take(tensors)
        self.unmarked_ids = self._exposure.sampler.unmarked_ids
        """The weights that a framework moves about. Their samples alone are looked at."""
        self._undo_steps: list[Callable[[], None]] = []
        """The functions that ``discard`` calls. ``facts`` fills this list."""
        self.kept_ids: set[int] = set()
        """After ``facts``: the modules and tensors that stay with the weights they describe."""
        self.kept_flag_ids: set[int] = set()
        """Those of the flag tensors among them. No other buffer stays."""
        self.has_private_changes = False
        """After ``facts``: whether the step has changed a weight that no other rank shares."""

    def add(self, tensors: Sequence[torch.Tensor]) -> None:
        self.marks.add(tensors)
        self.early_writes.copy_known(tensors)

    def state_tensors(self) -> list[torch.Tensor]:
        states = list(self._states.values())  # In one call, since any thread may ask.
        return [tensor for state in states for tensor in state.tensors()]

    def resume(self, earlier: WeightChanges) -> None:
        self.early_writes.resume(earlier.early_writes)

    def forget_state_of(self, optimizer: object) -> None:
        """Drop the saved state of an optimizer that is about to step.

        If the optimizer makes its state anew, the old state must not take up memory.
        """
        self._states.pop(id(optimizer), None)

    def forget_all(self) -> None:
        """Drop all copies, since an update has begun, and nothing goes back to before an update."""
        self._states.clear()
        self._samples = None
        self.early_writes.forget_copies()

    def _find_hidden_writes(self, tensors: Sequence[torch.Tensor]) -> set[Key]:
        """Compare the exposed tensors with their samples, and note those that were written to."""
        if self._samples is None:
            return set()
        changed_keys = self._exposure.changed_since(self._samples, tensors)
        for key in changed_keys:
            if not isinstance(key, FlatShard):
                self.early_writes.note_hidden_write(key)
        return changed_keys

    def learn(self, weights: list[torch.Tensor], shared_ids: set[int]) -> None:
        """Just before an update: have later steps copy the shared tensors that have changed."""
        tensors = weights + self.state_tensors()
        if self._samples is not None and not self._samples.devices:  # No device may be read.
            self._find_hidden_writes(tensors)
        if not self.early_writes.has_taken_aliases() and self.marks.covers(Marks(tensors)):
            return
        sharing = _Sharing(shared_ids)
        shared = [weight for weight in weights if sharing.is_shared(weight)]
        shared = [weight for weight in shared if not sharing.is_moved(weight)]
        for state in self._shared_states(sharing, ()):
            shared += state.tensors()
        self.early_writes.learn(shared)

    # After a failure

    def facts(
        self,
        weights: list[torch.Tensor],
        writes: Writes,
        *,
        shared_ids: set[int],
        summed: Mapping[int, Summed],
        private_optimizers: Sequence[object],
        changed_ids: Callable[[], Container[int]],
    ) -> Iterator[Fact]:
        """One ``LOST`` fact for the first change that cannot be put back, or a few ``KEPT``.

        ``changed_ids`` gives those of the modules and the flag tensors that the step has changed.
        """
        sharing = _Sharing(shared_ids)
        weights = weights + sharing.shards + inventory.loose_weights()
        self._undo_steps = []
        self.kept_ids = set()
        self.kept_flag_ids = set()

        hidden_keys = self._find_hidden_writes(weights + self.state_tensors())
        for name in self._changed_shards(hidden_keys, weights, writes.left_alone):
            yield _changed_early(name)
            return

        # Any other tensor whose gradient was summed may be an input. It is a weight if it has been
        # updated since.
        for key in summed.keys() - map(id, weights):
            tensor, _, mark = summed[key]
            has_changed = mark_of(tensor) != mark or tensor in self.early_writes
            if key not in writes.left_alone and has_changed and not self._plan_undo(tensor):
                yield _changed_early(inventory.name_of(tensor))
                return

        private: dict[int, torch.Tensor] = {}
        for weight in weights:
            if id(weight) in writes.left_alone or sharing.is_moved(weight):
                continue
            if weight in writes.by_collectives:
                name = inventory.name_of(weight)
                yield Fact(LOST, f"a collective of the step wrote to {name}. {_ADVICE}")
                return
            if not self.early_writes.has_changed(weight):
                continue
            if not sharing.is_shared(weight):
                private[id(weight)] = weight
            elif not self._plan_undo(weight):
                yield _changed_early(inventory.name_of(weight))
                return

        self.has_private_changes = bool(private)

        for state in self._shared_states(sharing, writes.left_alone):
            self._undo_steps.append(state.restore)
            for tensor in state.tensors():
                if id(tensor) in writes.left_alone:
                    continue
                is_changed = tensor in writes.by_collectives or self.early_writes.has_changed(
                    tensor
                )
                if is_changed and not self._plan_undo(tensor):
                    yield _changed_early(state.name_of(tensor))
                    return

        for optimizer in private_optimizers:
            for key in inventory.optimized_ids(optimizer):
                private.pop(key, None)
        for flagged in flags.find(set(private), changed_ids, sharing.is_shared):
            if all(map(self.early_writes.copy_of, flagged.weights)):
                for weight in flagged.weights:
                    self._plan_undo(weight)
                    private.pop(id(weight), None)
            elif flagged.may_stay:
                self.kept_ids |= flagged.owner_ids | flagged.flag_ids
                self.kept_flag_ids |= flagged.flag_ids
            else:
                yield _changed_with_flag(inventory.name_of(flagged.weights[0]))
                return

        # Name one weight for each private optimizer, and one that was changed by hand.
        for optimizer in private_optimizers[:_MAX_KEPT_NAMED]:
            for weight in survey.parameters_of(optimizer)[:1]:
                yield Fact(KEPT, inventory.name_of(weight))
        for weight in list(private.values())[:1]:
            yield Fact(KEPT, inventory.name_of(weight))

    def _changed_shards(
        self, keys: set[Key], weights: Sequence[torch.Tensor], left_alone: Container[int]
    ) -> Iterator[str]:
        """Name the shards among ``keys`` that a framework moves about. They are never copied."""
        if not keys:
            return
        sampler = self._exposure.sampler
        for weight in weights:
            is_moved = id(weight) in sampler.moved_ids
            if is_moved and id(weight) in keys and id(weight) not in left_alone:
                yield inventory.name_of(weight)
        for key, name in sampler.flat_shards(wrappers.outermost(), left_alone):
            if key in keys:
                yield name

    def _shared_states(self, sharing: _Sharing, left_alone: Container[int]) -> Iterator[SavedState]:
        for optimizer_id, state in self._states.items():
            optimizer = state.optimizer()
            if optimizer is None or optimizer_id in left_alone:
                continue
            weights = survey.parameters_of(optimizer)
            if any(
                sharing.is_shared(weight) and id(weight) not in left_alone for weight in weights
            ):
                yield state

    def _plan_undo(self, tensor: torch.Tensor) -> bool:
        """Have ``discard`` put the tensor back. Returns False if that cannot be done."""
        copy = self.early_writes.copy_of(tensor)
        if copy is not None:
            self._undo_steps.append(copy.restore)
        return copy is not None

    def discard(self) -> None:
        for undo in self._undo_steps:
            undo()


class _Sharing:
    """Which weights other ranks share, and which of those a framework gathers and frees."""

    def __init__(self, shared_ids: set[int]) -> None:
        """The wrappers' weights count as shared, as well as those in ``shared_ids``."""
        self.shards: list[torch.Tensor] = []
        self._shared_ids = set(shared_ids)
        self._moved = {}  # By id. Holding the tensors keeps their ids from being reused.
        for adapter in wrappers.outermost_adapters():
            shards = list(adapter.shards())
            wrapped = list(adapter.weights())
            self.shards += shards
            self._shared_ids.update(map(id, wrapped))
            for weight in filter(adapter.moves, shards + wrapped):
                self._moved[id(weight)] = weight

    def is_shared(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._shared_ids or hasattr(weight, "device_mesh")

    def is_moved(self, weight: torch.Tensor) -> bool:
        """Whether a framework moves the weight, so that its mark means nothing.

        A DTensor's mark stays meaningful.
        """
        return id(weight) in self._moved and not hasattr(weight, "device_mesh")


def _changed_with_flag(name: str) -> Fact:
    return Fact(
        LOST,
        f"the step changed {name}, of which there is no copy, and an attribute of the model that "
        "may describe that change. Pass the weight's module in restore=, or in ignore= if the "
        "change may stay",
    )


def _changed_early(name: str) -> Fact:
    return Fact(
        LOST,
        f"the step changed {name} before all ranks were known to have come that far. {_ADVICE}",
    )
