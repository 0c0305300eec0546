"""For a rescue: the writes to weights that no optimizer makes, including those through ``data``.

A loop makes two kinds of write, which ``write_habits`` tells apart:

- A *perturbation* is undone again, as in adversarial training. It must not be saved. A weight that
  a step has written to between its first pass and its update is copied after each update from then
  on, so that it can be put back.
- A *lasting* change follows the update and stays, as a clamp does. It may be saved.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import nn

from collsafe._frameworks.interface import Holding
from collsafe._protocol.messages import Problem
from collsafe._step.inventory import inventory, wrappers
from collsafe._step.restore.early_writes import EarlyWrites
from collsafe._step.restore.marks import Marks
from collsafe._step.restore.point import RestorePoint, changed_since_update
from collsafe._step.tracking.sample_history import SampleHistory
from collsafe._step.tracking.write_counts import WriteCounts
from collsafe._step.tracking.write_habits import NO_WRITES, Habit, Round, Sound

__protected__ = True

_UPDATES_REMEMBERED = 1000
"""A weight that has not been perturbed for this many updates is no longer copied."""


def has_whole_weights(root: nn.Module) -> bool:
    """False if a wrapper shards the weights, since it moves them about and gathers into them."""
    return all(adapter.holding() is not Holding.PART for adapter in wrappers.adapters_for([root]))


class HandChanges:
    """Follows the weights from one restore point of a ``Keeper`` to the next.

    ``Keeper`` explains when a loop has *settled*.
    """

    def __init__(
        self, roots: Callable[[], Sequence[nn.Module]], samples: SampleHistory, is_told: bool
    ) -> None:
        """``roots`` gives the models that are to be saved.

        With ``is_told``, the loop settles where its trainer would write a checkpoint. So the
        weights are sound there, whatever was written to them.
        """
        self._roots = roots
        self._samples = samples
        self._is_told = is_told
        self.is_updating = False
        """True during an update, when the optimizer may write through ``data`` too."""

        # What the earlier steps have shown, by the weights' ids
        self._habits: dict[int, Habit] = {}
        samples.written_ids = self._habits.keys()  # A view, which follows the habits.
        self._last_perturbed_at: dict[int, int] = {}
        self._is_watched: dict[int, bool] = {}
        """False for a weight of another model, and for one that a framework moves about."""
        self.unfollowed_ids: set[int] = set()
        """The weights that a framework moves about."""
        self._rounds: dict[int, Round] = {}
        """The writes from each weight's own last update up to the latest point."""

        # Since the last update
        self._updates = 0
        self._writes = WriteCounts(Marks([]), [])
        """The writes since the latest point."""
        self._writes_before_backward: WriteCounts | None = None
        """If the loop has settled without a point: ``_writes`` as it was until then."""
        self._writes_at_update: dict[int, int] = {}
        self._others_ids: set[int] = set()
        """The weights that the latest update has left to other optimizers."""
        self._copies = EarlyWrites(Marks([]), set(), may_copy=False)
        self._copied_late_ids: set[int] = set()
        """The weights that had been written to when the copies were taken."""
        self._has_settled = False

    # What ``accesses`` tells a listener

    def note_alias(self, tensor: torch.Tensor, alias: torch.Tensor | None) -> None:
        if isinstance(tensor, nn.Parameter) and not self.is_updating:
            self._writes.note_alias(tensor, alias)

    def note_loan(self, tensor: torch.Tensor) -> None:
        """Do nothing, since a keeper has samples of all weights."""

    def moving(self, weights: Iterable[torch.Tensor]) -> Callable[[], None]:
        return self._writes.moving(weights)

    def note_waking(self, modules: Sequence[nn.Module]) -> None:
        """Do nothing, since a keeper's points cover the dormant modules too."""

    # While the loop runs

    def begin(self, point: RestorePoint, weights: Sequence[torch.Tensor], updates: int) -> None:
        """Start anew from a point whose weights are those of an update."""
        self.is_updating = False
        self._updates = updates
        self._has_settled = False
        self._writes = WriteCounts(point.weight_marks, weights)
        self._writes_before_backward = None
        self._take_copies(point.weight_marks, weights)

    def _take_copies(self, marks: Marks, weights: Sequence[torch.Tensor]) -> None:
        oldest = self._updates - _UPDATES_REMEMBERED
        copied_ids = {key for key, update in self._last_perturbed_at.items() if update >= oldest}
        self._copies = EarlyWrites(marks, copied_ids, may_copy=True)
        self._copies.copy_known(weights)
        self._copied_late_ids = set(self._rounds)

    def settle(self, marks: Marks, weights: Sequence[torch.Tensor]) -> None:
        """Move on to the later point, where the loop has done all that follows an update."""
        counts = self._counts(weights, marks)
        # With a trainer, nothing before its first checkpoint place is a write of the loop.
        if self._updates or not self._is_told:
            self._rounds = self._rounds_with(counts)
        if self._is_told and counts and not self._has_settled:
            self._take_copies(marks, weights)
        self._has_settled = True
        self._writes = WriteCounts(marks, weights)
        self._writes_before_backward = None

    def settle_at_backward(self) -> None:
        """A backward pass begins, so the loop has settled, even if no forward pass was seen."""
        if self._has_settled or self.is_updating:
            return
        weights = inventory.parameters_in(list(inventory.modules))
        writes = self._writes
        self.settle(Marks(weights), weights)
        self._samples.settle(weights)
        self._writes_before_backward = writes

    def before_update(
        self, updater: object, weights: Sequence[torch.Tensor], is_current: bool
    ) -> None:
        """Count the step's writes. ``is_current``: there was no update since the latest point."""
        self.is_updating = True
        self._writes_at_update = self._counts(weights, Marks(weights)) if is_current else {}
        if self._writes_at_update or self._rounds or self._habits:
            self._others_ids = _ids_of_other_optimizers(updater)

    def after_update(self) -> None:
        """Learn from the rounds that the update has ended."""
        rounds = self._rounds_with(self._writes_at_update)
        self._writes_at_update = {}
        self._rounds = {}
        for key in rounds.keys() | self._habits.keys():
            present = rounds.get(key, NO_WRITES)
            if key in self._others_ids and self._updates and not present.late:
                # Its round goes on, as that of a GAN's critic does while the generator learns.
                if present.early:
                    self._rounds[key] = present
                continue
            if present.late:
                self._last_perturbed_at[key] = self._updates
            habit = self._habits.setdefault(key, Habit())
            habit.finish(present, is_setup=not self._updates)
            if habit == Habit():
                del self._habits[key]

    def _rounds_with(self, counts: dict[int, int]) -> dict[int, Round]:
        """The rounds so far, with the counts of the writes since the latest point added."""
        rounds = dict(self._rounds)
        for key, count in counts.items():
            early, late = rounds.get(key, NO_WRITES)
            if self._has_settled:
                rounds[key] = Round(early, late + count)
            else:
                rounds[key] = Round(early + count, late)
        return rounds

    def _counts(self, weights: Sequence[torch.Tensor], present: Marks) -> dict[int, int]:
        """How often the watched weights that have changed since the latest point were written."""
        if self._writes.are_all_zero(present):
            return {}
        counts = {
            id(weight): count
            for weight in weights
            if self._is_watched.get(id(weight), True) and (count := self._writes.of(weight))
        }
        if not counts.keys() <= self._is_watched.keys():
            self._sort(set(counts))
        return {key: count for key, count in counts.items() if self._is_watched[key]}

    def _sort(self, weight_ids: set[int]) -> None:
        """Find out which of the weights are watched. This is too slow to do in every step."""
        self._is_watched.update(dict.fromkeys(weight_ids, False))
        for root in self._roots():
            watched_ids = set(map(id, _watched_weights(root)))
            self._is_watched.update(dict.fromkeys(watched_ids, True))
            self.unfollowed_ids |= set(map(id, root.parameters())) - watched_ids

    def has_changed(self, weight: torch.Tensor) -> bool:
        """Whether the weight has been written to since the latest point."""
        earlier = self._writes_before_backward
        return bool(self._writes.of(weight) or (earlier is not None and earlier.of(weight)))

    # When the job must end

    def undo(self, left_alone: Container[int]) -> set[int] | Problem:
        """Put the perturbed weights back. Returns the ids of the changed weights that are sound."""
        weights = [
            weight
            for root in self._roots()
            for weight in _watched_weights(root)
            if id(weight) not in left_alone
        ]
        counts = {id(weight): count for weight in weights if (count := self._writes.of(weight))}
        rounds = self._rounds_with(counts)
        is_swapped_back = self._was_swapped_back(weights, rounds)
        # If most weights changed at once, that may be a swap for an evaluation.
        may_be_swapped = not self._has_settled and _are_most(set(counts), weights)

        for weight in weights:
            key = id(weight)
            sound = self._sound_value(key, rounds.get(key, NO_WRITES), is_swapped_back)
            if sound is Sound.PRESENT and not (may_be_swapped and key in counts):
                continue
            copy = self._copies.copy_of(weight) if sound is Sound.UPDATED else None
            if copy is None and key in rounds:
                return changed_since_update(weight)
            if copy is None:
                name = inventory.name_of(weight)
                return Problem(f"{name} was changed before the last update, and may be perturbed")
            copy.restore()
        return set(rounds)

    def _sound_value(self, key: int, present: Round, is_swapped_back: bool) -> Sound:
        if self._is_told and self._has_settled:
            return Sound.UPDATED if present.late else Sound.PRESENT
        habit = self._habits.get(key, Habit())
        if habit.may_have_perturbed_update(present, self._has_settled):
            return Sound.UNKNOWN
        if is_swapped_back:
            present = Round(0, present.late)
        sound = habit.sound_value(present)
        if sound is not Sound.UPDATED:
            return sound
        # The counts cannot tell a clamp beside late noise from early noise that is undone late.
        lacks_clamp = present.early and self._samples.may_early_change_have_lasted(
            key, had_early_writes=habit.last.early > 0
        )
        return Sound.UNKNOWN if lacks_clamp or key in self._copied_late_ids else sound

    def _was_swapped_back(self, weights: Sequence[torch.Tensor], rounds: dict[int, Round]) -> bool:
        """Whether other weights stood in for the trained ones for a while, as for an evaluation."""
        swapped_ids = {key for key, present in rounds.items() if present.early > 1}
        if not self._updates or any(present.early == 1 for present in rounds.values()):
            return False
        trained = [weight for weight in weights if weight.requires_grad]
        is_swap = _are_most(swapped_ids, trained)
        return is_swap and self._samples.have_settled_as_updated(swapped_ids)


def _ids_of_other_optimizers(updater: object) -> set[int]:
    """The ids of the weights that some optimizer trains, and that the updater has left alone."""
    if not isinstance(updater, torch.optim.Optimizer):
        return set()
    others_ids: set[int] = set()
    for optimizer in inventory.optimizers:
        if optimizer is not updater:
            others_ids |= inventory.optimized_ids(optimizer)
    return others_ids - inventory.optimized_ids(updater)


def _are_most(ids: set[int], weights: Sequence[torch.Tensor]) -> bool:
    return 2 * len(ids) > len(weights)


def _watched_weights(root: nn.Module) -> list[torch.Tensor]:
    """The weights on which the program's writes can be told from a framework's own.

    Among shards, that is true only of DTensors.
    """
    if has_whole_weights(root):
        return list(root.parameters())
    return [weight for weight in root.parameters() if hasattr(weight, "device_mesh")]
