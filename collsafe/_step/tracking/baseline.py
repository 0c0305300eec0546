"""The state of the process as it was when a step began, and the way back to it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from collsafe._frameworks.interface import Framework
from collsafe._protocol.facts import LOST
from collsafe._protocol.messages import Fact
from collsafe._step.inventory import ignored, inventory
from collsafe._step.inventory.register import alive
from collsafe._step.restore.marks import MemoryReference, memory_of
from collsafe._step.restore.point import RestorePoint, Writes
from collsafe._step.restore.saved_modules import SavedModules
from collsafe._step.restore.schedules import SavedSchedules
from collsafe._step.restore.tensors import unobserved
from collsafe._step.restore.written import Written
from collsafe._step.tracking.outside_gradients import OutsideGradients
from collsafe._step.tracking.reach import Reach, weights_in
from collsafe._step.tracking.sharing import Sharing
from collsafe._step.tracking.weight_changes import WeightChanges
from collsafe._torch import survey

__protected__ = True


class Baseline:
    """Saves modules, schedules and the marks of weights. It listens to the step's ``accesses``."""

    def __init__(self, reach: Reach, sharing: Sharing) -> None:
        self._reach = reach
        self._sharing = sharing
        loose = inventory.loose()
        self.gradients = OutsideGradients(reach, loose)

        modules = alive(reach.modules)
        weights = inventory.parameters_in(modules) + loose
        self.changes = WeightChanges(weights, reach.loop, reach.terms.may_recover)
        self._at_entry = SavedModules(modules, weights)
        self._saved = [self._at_entry]
        """Saved state, oldest first: from the step's earlier blocks, the entry, and each waking."""
        self.entry = RestorePoint(
            reach.history,
            reach.history.update_count,
            self.changes.marks,
            self._at_entry.buffers,
            self._at_entry.attributes,
            SavedSchedules(),
        )
        self.unfollowed_ids = self.changes.unmarked_ids
        self._followed_ids: set[int] | None = None
        """The ids of the tensors whose aliases matter. It is filled at the step's first alias."""
        self._followed_memories: dict[int, MemoryReference] = {}
        """The memory of those tensors, by the id of each reference. It is filled with the ids."""
        self.is_syncing_buffers = False
        self._synced_wrappers: dict[int, nn.Module] = {}

    def resume(self, earlier: Baseline) -> None:
        self._saved = earlier._saved + self._saved
        self.changes.resume(earlier.changes)
        self.entry = dataclasses.replace(
            self.entry,
            buffers=earlier.entry.buffers,
            attributes=earlier.entry.attributes,
            schedules=earlier.entry.schedules,
        )

    # What has been saved

    def put_back_ids(self) -> set[int]:
        """The ids of the weights and other state that can be put back from a copy."""
        return self._reach.named_ids() | self.changes.early_writes.copied_ids()

    def unseen_writes(self) -> Container[torch.Tensor]:
        return _Either(self._sharing.written or (), self.changes.early_writes)

    def buffers_at_entry(self) -> Sequence[torch.Tensor]:
        return self._at_entry.buffers.tensors

    def buffers(self) -> list[torch.Tensor]:
        """The plain parts of the buffers that this step answers for."""
        left_alone = self._reach.left_alone()
        parts: list[torch.Tensor] = []
        for buffer in self.buffers_at_entry():
            if id(buffer) not in left_alone:
                parts += survey.parts(buffer)
        return parts

    def has_uncopied_buffers(self) -> bool:
        """Whether the step answers for a buffer that was too large to be copied."""
        watched_ids = {key for saved in self._saved for key in saved.buffers.watched_ids()}
        return bool(watched_ids - self._reach.left_alone() - self._reach.named_ids())

    def synced_ids(self) -> set[int]:
        """The ids of the buffers that a wrapper has broadcast, and that have not been put back."""
        synced_ids = ignored.ids_of(self._synced_wrappers.values())
        return synced_ids & self._at_entry.buffers.watched_ids()

    # While the step runs

    def note_waking(self, modules: Sequence[nn.Module]) -> None:
        weights = inventory.parameters_in(modules)
        with unobserved():
            self._saved.append(SavedModules(modules, weights))
            self.changes.add(weights)
            self.gradients.add(weights)
        self._reach.add(modules)
        self._followed_ids = None

    def note_alias(self, tensor: torch.Tensor, alias: torch.Tensor | None) -> None:
        if self.is_syncing_buffers:
            return
        followed_ids = self._find_followed() if self._followed_ids is None else self._followed_ids
        early_writes = self.changes.early_writes
        if id(tensor) in followed_ids:
            early_writes.note_alias(tensor, alias)
            # Any other tensor may be a passing one, with the id of a weight that has been freed.
            if isinstance(tensor, nn.Parameter):
                return
        if alias is None:
            return
        base = tensor._base if type(tensor) is torch.Tensor else None
        if base is not None and id(base) in followed_ids:
            early_writes.note_alias(base, alias)
        if id(memory_of(survey.local_shard(alias))) in self._followed_memories:
            early_writes.witnesses_at(alias).note_alias(alias)

    def note_loan(self, tensor: torch.Tensor) -> None:
        if self._followed_ids is None:
            self._find_followed()
        # To compare the values on a device would make a healthy step wait for it.
        if id(memory_of(tensor)) in self._followed_memories and tensor.is_cpu:
            self.changes.early_writes.witnesses_at(tensor).note_loan(tensor)

    def _find_followed(self) -> set[int]:
        followed_ids = set(map(id, self.changes.state_tensors() + inventory.loose()))
        memories = self.changes.marks.memories(but_ids=self.unfollowed_ids)
        for saved in self._saved:
            followed_ids.update(saved.weight_ids, saved.watched_ids())
            memories += saved.watched_memories()
        self._followed_memories = dict(zip(map(id, memories), memories, strict=True))
        self._followed_ids = followed_ids  # Last, since it tells another thread that both are done.
        return followed_ids

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        return self.changes.early_writes.moving(weights)

    def add_loose(self, weights: Sequence[torch.Tensor]) -> None:
        self.changes.add(weights)
        self._followed_ids = None
        self.gradients.add(weights)

    def before_sync(self, adapter: Framework) -> Callable[[bool], None]:
        """A wrapper that syncs buffers is about to run. The result is called when it has."""
        # The wrapper may now overwrite all buffers, even constant ones. That does not count as a
        # change, and the wrapper's next forward pass overwrites them again anyway.
        for saved in self._saved:
            saved.buffers.note_writes()
        self.is_syncing_buffers = True
        return functools.partial(self._after_sync, adapter.wrapper, adapter.will_sync_buffers())

    def _after_sync(self, wrapper: nn.Module, was_due: bool, has_returned: bool) -> None:
        self.is_syncing_buffers = False
        for saved in self._saved:
            saved.buffers.forgive_writes()
        if was_due and has_returned:
            self._synced_wrappers[id(wrapper)] = wrapper

    def learn(self) -> None:
        """Have later steps copy what this one has changed."""
        for saved in self._saved:
            saved.learn(lambda: self._reach.ignored_ids, self.unseen_writes())

    def keep_for_later_blocks(self) -> None:
        """Let a later block of the step undo this block, but not what runs between the two."""
        if not self.entry.is_current:
            return
        first_own = self._saved.index(self._at_entry)
        self._at_entry.close(is_first=first_own == 0)
        for woken in self._saved[first_own + 1 :]:
            woken.close(is_first=True)

    # After a failure

    def facts(self, written: Written, left_alone: set[int]) -> Iterator[Fact]:
        left_alone = left_alone | self._reach.named_ids()
        private_optimizers = [
            optimizer
            for optimizer in self._sharing.private_optimizers.values()
            if not inventory.optimized_ids(optimizer) <= self._reach.named_ids()
        ]
        yield from self.changes.facts(
            self._reach.weights(),
            Writes(written, left_alone),
            shared_ids=self._sharing.shared_ids(),
            summed=self._sharing.summed(),
            private_optimizers=private_optimizers,
            changed_ids=lambda: {key for saved in self._saved for key in saved.changed_ids()},
        )
        for saved in self._saved:
            problem = saved.check(left_alone, self.unseen_writes())
            if problem is not None:
                yield Fact(LOST, problem.detail)

    def restore_attributes(self) -> None:
        left_alone = self._reach.left_alone()
        for saved in reversed(self._saved):
            saved.restore_attributes(left_alone | self.changes.kept_ids)
        self._restore_freezing(left_alone)

    def _restore_freezing(self, left_alone: set[int]) -> None:
        weights = weights_in(self._reach.modules)
        for saved in reversed(self._saved):
            saved.restore_freezing(weights, left_alone)

    def restore_the_rest(self, left_alone: set[int]) -> None:
        """Put back the schedules, the buffers and the weights, after ``restore_attributes``."""
        # An optimizer keeps its schedule if its update stays, or if any of its weights does.
        optimizer_ids = set(self._sharing.private_optimizers)
        if self._reach.terms.named is not None:
            optimizer_ids -= self._reach.terms.named.optimizer_ids
        for optimizer in inventory.optimizers:
            if not left_alone.isdisjoint(inventory.optimized_ids(optimizer)):
                optimizer_ids.add(id(optimizer))
        self.entry.restore(left_alone | optimizer_ids, with_buffers=False)
        for saved in reversed(self._saved):
            saved.buffers.restore(
                left_alone | self.changes.kept_flag_ids,
                may_stay_cast=self.changes.has_private_changes,
            )
        self._restore_freezing(left_alone)  # Again, for the shards that the modules now show.
        self.changes.discard()


@dataclasses.dataclass(slots=True)
class _Either:
    """The union of two containers of tensors."""

    first: Container[torch.Tensor]
    second: Container[torch.Tensor]

    def __contains__(self, tensor: Any) -> bool:
        return tensor in self.first or tensor in self.second
