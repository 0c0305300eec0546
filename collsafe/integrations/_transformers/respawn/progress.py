"""All that a trainer carries from step to step, but for its weights and its optimizer's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol

import torch
from torch import nn
from transformers.trainer_callback import ExportableState

from collsafe._course import handover
from collsafe._course.batches import print_of
from collsafe._course.belongings import Belongings
from collsafe._course.snapshot import Snapshot, Snapshots
from collsafe._respawn.frozen import Frozen
from collsafe._step.restore.loop import loop_of
from collsafe._torch import survey
from collsafe.integrations._transformers.respawn.attributes import Attributes, Foreign, has_state

_ENTRIES_IN_A_PAGE = 256
_UNKNOWN = -1
_MAX_OWN_BYTES = 16 * 2**20
"""For each of the trainer's attributes that no peer has alike. It goes to the host at each mark."""
_TENSORS_IN_PRINT = 4
_SETTINGS = (int, float, str, PurePath, type(None))


class GuardsMemory(Protocol):
    """The guard's own counts."""

    def memory(self) -> object:
        """A value that can be pickled. It may change with the guard, until it is frozen."""

    def recall(self, memory: Any) -> None:
        """Go back to a copy of that value."""


@dataclass
class Stage:
    """The progress at one moment."""

    snapshot: Snapshot
    own: Frozen
    """What is of this rank alone, however large."""
    pages: list[Frozen]
    """The older entries of the log history."""


class Progress:
    """Takes the stages of one run, and goes back to them."""

    def __init__(self, trainer: Any, guard: GuardsMemory, named: tuple[object, ...]) -> None:
        """``named`` are the things in the guard's ``restore=``."""
        self._trainer = trainer
        self._guard = guard
        target = [trainer.model_wrapped, trainer.optimizer, trainer.accelerator]
        self.belongings = Belongings(target, [trainer.lr_scheduler, *named])
        foreign = self._find_foreign()

        self._callbacks = list(trainer.callback_handler.callbacks)
        self._shared = {
            f"the state of {type(callback).__name__} (callback {number})": Attributes(
                callback, foreign
            )
            for number, callback in enumerate(self._callbacks)
            if _may_have_state(callback)
        }
        self._prints_of_teachers = {
            name: _print_of(list(value.parameters()))
            for name, value in vars(trainer).items()
            if isinstance(value, nn.Module) and id(value) not in foreign.ids
        }
        self._shared["the trainer's own objects"] = Attributes(trainer, foreign, self._has_state)
        self.belongings.others.update(self._shared)
        self.snapshots = Snapshots(self.belongings)

        self._of_trainer = Attributes(trainer, foreign, _is_trainers_data, _MAX_OWN_BYTES)
        self._pages: list[Frozen] = []
        self._last_in_pages: object = None
        self._lacks_callback = False

    def _find_foreign(self) -> Foreign:
        trainer = self._trainer
        belongings = self.belongings
        things = [trainer, trainer.args, trainer.state, trainer.control, trainer.callback_handler]
        things += [trainer.accelerator, trainer.optimizer, trainer.data_collator, self._guard]
        things += [*belongings.optimizers, *belongings.others.values(), *belongings.weights]
        things += [module for model in belongings.models for module in model.modules()]
        things += [trainer.model, *trainer.callback_handler.callbacks]
        # The ids must stay theirs.
        self._foreign_things = things
        weights = filter(survey.is_plain, belongings.weights)
        storages = {weight.untyped_storage().data_ptr() for weight in weights}
        return Foreign(set(map(id, things)), storages)

    def _has_state(self, name: str, value: object) -> bool:
        if isinstance(value, nn.Module) and name in self._prints_of_teachers:
            # A second model, such as a teacher, is not worth a copy while it stays as it was.
            return _print_of(list(value.parameters())) != self._prints_of_teachers[name]
        return has_state(value) and not name.endswith("dataset")

    def take(self) -> Stage:
        """It raises if something cannot be copied."""
        trainer = self._trainer
        numbers = {id(callback): number for number, callback in enumerate(self._callbacks)}
        own = {
            "state": vars(trainer.state) | {"log_history": self._entries_after_pages()},
            "control": vars(trainer.control),
            "arguments": _settings_in(trainer.args),
            "attributes": self._of_trainer.state_dict(),
            "callbacks": [numbers.get(id(found), _UNKNOWN) for found in self._present_callbacks],
            "trained": [weight.requires_grad for weight in self.belongings.weights],
            "has overflown": trainer.optimizer._is_overflow,
            "failures": vars(loop_of(trainer.accelerator, trainer.accelerator).failures),
            "guard": self._guard.memory(),
        }
        return Stage(self.snapshots.take(), Frozen(own, is_own=True), self._pages[:])

    @property
    def _present_callbacks(self) -> list[object]:
        callbacks: list[object] = self._trainer.callback_handler.callbacks
        return callbacks

    def _entries_after_pages(self) -> list[object]:
        """A long history is not pickled anew in each step. A callback may add to its last entry."""
        history = self._trainer.state.log_history
        count = len(self._pages) * _ENTRIES_IN_A_PAGE
        if count and (len(history) < count or history[count - 1] is not self._last_in_pages):
            self._pages = []
            count = 0
        while len(history) - count > 2 * _ENTRIES_IN_A_PAGE:
            self._pages.append(Frozen(history[count : count + _ENTRIES_IN_A_PAGE], is_own=True))
            count += _ENTRIES_IN_A_PAGE
            self._last_in_pages = history[count - 1]
        entries: list[object] = history[count:]
        return entries

    def put(self, stage: Stage) -> None:
        """The process must be alone."""
        trainer = self._trainer
        own = stage.own.thaw()
        self._guard.recall(own["guard"])
        for weight, is_trained in zip(self.belongings.weights, own["trained"], strict=True):
            weight.requires_grad_(is_trained)
        self.snapshots.put(stage.snapshot, with_gradients=True)

        history = trainer.state.log_history
        history[:] = [entry for page in stage.pages for entry in page.thaw()]
        history += own["state"].pop("log_history")
        vars(trainer.state).update(own["state"])
        vars(trainer.control).update(own["control"])
        vars(trainer.args).update(own["arguments"])
        self._of_trainer.load_state_dict(own["attributes"])
        self._lacks_callback = _UNKNOWN in own["callbacks"]
        if not self._lacks_callback:
            self._present_callbacks[:] = [self._callbacks[number] for number in own["callbacks"]]
        trainer.optimizer._is_overflow = own["has overflown"]
        vars(loop_of(trainer.accelerator, trainer.accelerator).failures).update(own["failures"])

    def caveats(self, stage: Stage) -> list[str]:
        """For a newcomer, after ``put``: what it lacks of its predecessor's."""
        caveats = handover.caveats_of_large(stage.snapshot.things)
        for attributes in (self._of_trainer, *self._shared.values()):
            caveats += [f"{name} could not be copied" for name in attributes.lacking]
        if self._lacks_callback:
            caveats.append("it lacks a callback that was added during the run")
        return caveats

    # What an update changes alike on all ranks, beside the weights and their state

    def after_update(self) -> object:
        scalers = [scaler for scaler in self.belongings.scalers if scaler.is_enabled()]
        return [
            self.snapshots.things.settings(),
            [[scaler._scale, scaler._growth_tracker] for scaler in scalers],
            self._trainer.optimizer._is_overflow,
        ]

    def put_after_update(self, value: Any) -> None:
        settings, scales, self._trainer.optimizer._is_overflow = value
        self.snapshots.things.put_settings(settings)
        scalers = [scaler for scaler in self.belongings.scalers if scaler.is_enabled()]
        for scaler, (scale, growth_tracker) in zip(scalers, scales, strict=True):
            scaler._scale, scaler._growth_tracker = scale, growth_tracker
            scaler._per_optimizer_states.clear()
        for optimizer in self.belongings.optimizers:
            # Otherwise the scheduler warns that it steps before the optimizer.
            vars(optimizer)["_opt_called"] = True


def _print_of(tensors: Sequence[torch.Tensor]) -> int:
    """A number that most likely differs for other values. It looks at few of them."""
    spread = tensors[:: -max(1, len(tensors) // _TENSORS_IN_PRINT)]
    return print_of({str(number): tensor.detach() for number, tensor in enumerate(spread)})


def _settings_in(arguments: object) -> dict[str, object]:
    """A callback may change them, and a newcomer may have named its ``output_dir`` by the clock."""
    return {name: value for name, value in vars(arguments).items() if isinstance(value, _SETTINGS)}


def _is_trainers_data(name: str, value: object) -> bool:
    if name.endswith("dataset") or name in ("state", "control", "__reduce_ex__"):
        return False
    return not has_state(value)


def _may_have_state(callback: object) -> bool:
    """Those of transformers that export none only report, and a newcomer's have set up anew."""
    is_built_in = type(callback).__module__.startswith("transformers.")
    return hasattr(callback, "__dict__") and (
        isinstance(callback, ExportableState) or not is_built_in
    )
