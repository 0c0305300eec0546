"""For a rescue: a restore point as after the last update, kept through all steps of a loop."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Holding
from collsafe._protocol.messages import Problem, Verdict
from collsafe._step.inventory import ignored, inventory, wrappers
from collsafe._step.restore import intact
from collsafe._step.restore.generators import SavedGenerators
from collsafe._step.restore.history import TrainingHistory, mark_settled, process_record
from collsafe._step.restore.part import Part, roots_of
from collsafe._step.restore.point import RestorePoint, Writes
from collsafe._step.restore.saved_modules import SavedModules
from collsafe._step.restore.schedules import SavedSchedules
from collsafe._step.tracking import accesses
from collsafe._step.tracking.hand_changes import HandChanges, has_whole_weights
from collsafe._step.tracking.observer import BackwardCall, Observer
from collsafe._step.tracking.sample_history import SampleHistory
from collsafe._torch import survey
from collsafe._torch.device import devices

__protected__ = True


class Keeper(Part):
    """Takes a new restore point after each update, and goes back to it when the job must end.

    The point is taken twice. Right after the update it holds only weights and buffers, since the
    loop has yet to step its schedulers and the like. The loop has *settled* by the next forward
    pass, and then the point also holds the schedules and the generators.

    As a ``Part``, it makes the ranks vote before the update of any wrapper, if the target names no
    model.
    """

    def __init__(
        self,
        target: Sequence[Part],
        history: TrainingHistory,
        *,
        team_size: int,
        ignore: Sequence[object],
        check: Callable[[], None],
        is_told: bool,
    ) -> None:
        """``check`` is called where nothing is half done, and may raise.

        With ``is_told``, a trainer's guard calls ``end_step`` where the loop has settled.
        """
        self._target = list(target)
        self._history = history
        self._team_size = team_size
        self._ignore = ignore
        self._check = check
        self._is_told = is_told
        self._is_shared: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """By updater: whether the whole team shares its weights."""
        self.updates = 0
        """How many voted updates have finished in the block."""
        self._samples = SampleHistory(is_told)
        self._by_hand = HandChanges(self._roots, self._samples, is_told)
        self.observer = Observer() if is_told else _FirstBackward(self._by_hand)
        accesses.install()
        self._take_point(has_settled=False)  # The model may have yet to be made, or loaded.
        accesses.start_telling(self._by_hand)

    def _take_point(self, has_settled: bool, follows_point: bool = False) -> None:
        """Take a new point. ``follows_point``: no optimizer has stepped since the last point."""
        modules = list(inventory.modules)
        weights = inventory.parameters_in(modules)
        point = RestorePoint.capture(self._history, modules, weights)
        self._extra_state = _save_extra_state(modules)
        point.order = mark_settled()
        if has_settled:
            point.schedules = SavedSchedules()
            point.generators = SavedGenerators(self._ignore)
        self._point = point
        self._written = _WrittenStorages()
        self._has_settled = has_settled
        if not follows_point:
            self._by_hand.begin(point, weights, self.updates)
            self._samples.begin(weights, self._written, is_setup=not self.updates)
        if has_settled and (follows_point or not self._is_told):
            self._by_hand.settle(point.weight_marks, weights)
            self._samples.settle(weights if follows_point else None)

    def _roots(self) -> list[nn.Module]:
        return roots_of(self._target) or intact.presumed_roots()

    # While the loop runs

    def end(self, has_passed: bool) -> None:
        accesses.stop_telling(self._by_hand)

    def is_updated_by(self, updater: object) -> bool:
        if self._target:
            return False  # The target's own parts answer.
        if updater not in self._is_shared:
            self._is_shared[updater] = self._is_shared_by_team(updater)
        return self._is_shared[updater]

    def _is_shared_by_team(self, updater: object) -> bool:
        if self._team_size == 1 or registry.has_own_update(updater):
            return True
        sharers = wrappers.sharers_of(survey.parameters_of(updater), ())
        return any(ranks is None or len(ranks) == self._team_size for ranks in sharers)

    def before_pass(self) -> None:
        self._by_hand.is_updating = False  # An update that was refused never reported its end.
        is_due = not (self._has_settled and self._point.is_current)
        # A pass without gradients is an evaluation, for which the weights may have been swapped.
        if is_due and not self._is_told and torch.is_grad_enabled():
            self._take_point(has_settled=True, follows_point=self._point.is_current)
        self._check()

    def wrote(self, tensors: Sequence[torch.Tensor]) -> None:
        self._written.add(tensors)

    def before_update(self, updater: object) -> None:
        self._check()
        weights = inventory.parameters_in(list(inventory.modules))
        self._by_hand.before_update(updater, weights, self._point.is_current)
        self._samples.before_update(weights)
        # Wait for the device, since an update that is queued behind a collective would run on
        # garbage if the collective were aborted.
        process = process_record()
        if process is not None and process.backlog.device is not None:
            devices.current_stream(process.backlog.device).synchronize()
            process.backlog.poll(is_users_thread=True)

    def after_update(self) -> None:
        self._by_hand.after_update()
        self.updates += 1
        if self._extra_state is not None:
            self._extra_state.learn(lambda: ignored.ids_of(self._ignore), ())
        self._point.buffers.learn(lambda: ignored.ids_of(self._ignore), ())
        self._take_point(has_settled=self._is_told)

    def end_step(self) -> None:
        """Take the settled point, since a guard says that the loop has settled."""
        self._history.note_pass()
        self._take_point(has_settled=True, follows_point=self._point.is_current)

    # When the job must end

    def holding(self) -> Holding:
        return intact.holding(self._roots(), self._team_size, trusts_plain=bool(self._target))

    def put_back(self, verdict: Verdict, is_updating: bool) -> Problem | None:
        """Go back to the point. Returns why what this rank then holds is not as after an update."""
        roots = self._roots()
        doubt = intact.find_doubt(roots, verdict, self._history, self._point, is_updating)
        if doubt is not None:
            return doubt
        if verdict.can_save:
            for adapter in wrappers.adapters_for(roots):
                adapter.save()  # ``release`` relies on what ``save`` has noted.
                adapter.release()

        whole = list(filter(has_whole_weights, roots))
        left_alone = ignored.ids_of([*self._ignore, *self._followers(roots)])
        if self._point.is_current:
            sound_ids = self._by_hand.undo(left_alone)
            if not isinstance(sound_ids, Problem):
                sound_ids = self._samples.find_perturbed(roots, left_alone, sound_ids) or sound_ids
            if isinstance(sound_ids, Problem):
                # If the weights are ruined anyway, that is the more useful thing to report.
                left_alone |= {id(weight) for root in roots for weight in root.parameters()}
                writes = Writes(self._written, left_alone)
                return intact.go_back(self._point, roots, whole, writes) or sound_ids
            left_alone |= sound_ids
            if self._extra_state is not None:
                problem = self._extra_state.check(left_alone, self._written)
                if problem is not None:
                    return problem
                self._extra_state.restore_attributes(left_alone)
        return intact.go_back(self._point, roots, whole, Writes(self._written, left_alone))

    def _followers(self, roots: Sequence[nn.Module]) -> list[nn.Module]:
        """The models that the loop has moved by hand since the point, such as a moving average.

        Their buffers have moved with their weights, and so must not go back without them.
        """
        if not any(map(_is_trained, roots)):
            return []  # In a loop that trains by hand, nothing tells a model from its average.
        return [
            module
            for module in survey.roots_among(list(inventory.modules))
            if not _is_trained(module) and any(map(self._by_hand.has_changed, module.parameters()))
        ]


class _FirstBackward(Observer):
    """Says when a step has begun, for a model that has no wrapper to report its forward pass."""

    def __init__(self, by_hand: HandChanges) -> None:
        self._by_hand = by_hand

    def before_backward(self, call: BackwardCall) -> None:
        self._by_hand.settle_at_backward()


def _save_extra_state(modules: Sequence[nn.Module]) -> SavedModules | None:
    """Save the modules whose attributes go into a checkpoint, through ``get_extra_state``."""
    classes = {
        module_class
        for module_class in set(map(type, modules))
        if getattr(module_class, "get_extra_state", None) is not nn.Module.get_extra_state
    }
    if not classes:
        return None
    return SavedModules([module for module in modules if type(module) in classes], [])


def _is_trained(root: nn.Module) -> bool:
    return bool(wrappers.adapters_for([root]) or inventory.optimizers_of(root.parameters()))


class _WrittenStorages:
    """A container of the tensors that collectives have written to, by their storages' addresses."""

    def __init__(self) -> None:
        self._addresses: set[int] = set()

    def add(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            if survey.is_plain(tensor):
                self._addresses.add(tensor.untyped_storage().data_ptr())

    def __contains__(self, tensor: object) -> bool:
        for part in survey.parts(tensor):
            # All empty storages lie at 0.
            if part.numel() and part.untyped_storage().data_ptr() in self._addresses:
                return True
        return False
