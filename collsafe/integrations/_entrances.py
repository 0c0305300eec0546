"""Reach trainers and engines that nobody hands to ``guard``, at the moment that they are used.

An *entrance* is a method by which a program sets such an object to work, such as ``train``. It is
patched on the class. A constructor would be too early: a subclass has yet to finish its own, the
program may still replace methods of the object, and it may still call ``guard`` itself.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from collsafe._runtime import patches


class Kind(enum.Enum):
    """The kinds of object that ``guard`` takes."""

    TRAINER = enum.auto()
    LIGHTNING = enum.auto()
    ENGINE = enum.auto()


class Use(NamedTuple):
    """An object is about to be set to work."""

    obj: Any
    kind: Kind
    trains: bool
    """False for an evaluation or a prediction."""
    model: Any = None
    """Lightning's module, which its trainer has yet to take up."""
    forget_checkpoint: Callable[[], None] = lambda: None
    """Makes this call of a Trainer's ``train`` resume from nothing."""


_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_ENTRANCES: dict[str, tuple[Kind, list[str]]] = {
    "transformers.trainer:Trainer": (Kind.TRAINER, ["train", "evaluate", "predict"]),
    # Unlike ``fit``, this one runs in each rank, also in one that ``fit`` has spawned.
    "lightning.pytorch.trainer.trainer:Trainer": (Kind.LIGHTNING, ["_run"]),
    "pytorch_lightning.trainer.trainer:Trainer": (Kind.LIGHTNING, ["_run"]),
    _ENGINE: (Kind.ENGINE, ["forward"]),
    "deepspeed.runtime.pipe.engine:PipelineEngine": (Kind.ENGINE, ["train_batch"]),
}

_listeners: list[Callable[[Use], None]] = []
_running_trainers = 0
_announced_engines: weakref.WeakSet[Any] = weakref.WeakSet()
_loaded_entries: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
"""By engine: what a guard had put into the checkpoint that it has loaded without a guard."""


def listen(listener: Callable[[Use], None], *, is_first: bool = False) -> None:
    """Tell ``listener`` of each use of an object whose framework has been imported by now.

    It does not hear of what a running trainer does by itself, such as to evaluate or to call its
    engine. Of an engine it hears only once, as that begins to train.
    """
    # Imported here, since it imports torch.
    from collsafe._frameworks.interface import class_named

    if listener not in _listeners:
        _listeners.insert(0 if is_first else len(_listeners), listener)
    for class_name, (kind, method_names) in _ENTRANCES.items():
        owner = class_named(class_name)
        for name in method_names:
            if owner and hasattr(owner, name):
                wrap = _engines_entrance if kind is Kind.ENGINE else _trainers_entrance
                patch = functools.partial(wrap, kind, owner, name)
                patches.replace(patches.Patch.ENTRANCES, owner, name, patch)
    engine_class = class_named(_ENGINE)
    if engine_class and hasattr(engine_class, "load_checkpoint"):
        patches.replace(patches.Patch.ENTRANCES, engine_class, "load_checkpoint", _keeping_entries)
    if engine_class and hasattr(engine_class, "backward"):
        patches.replace(patches.Patch.ENTRANCES, engine_class, "backward", _following_guard)


def take_loaded_entries(engine: object) -> dict[str, Any]:
    """What the engine's new guard would have got, had it been there for ``load_checkpoint``."""
    return _loaded_entries.pop(engine, {})


def is_trainer_running() -> bool:
    return _running_trainers > 0


def guard_of(obj: object) -> Any:
    """What ``guard`` has attached to the object, which holds its ``options``. Or else None."""
    return vars(obj).get("_collsafe")


def _tell(use: Use) -> None:
    for listener in _listeners:
        listener(use)


def _trainers_entrance(
    kind: Kind, owner: type, name: str, original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def entrance(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _running_trainers

        def forget_checkpoint() -> None:
            nonlocal args
            args = (None, *args[1:]) if args else ()
            kwargs.pop("resume_from_checkpoint", None)

        if _running_trainers == 0 and kind is Kind.LIGHTNING:
            model = args[0] if args else kwargs.get("model")
            _tell(Use(self, kind, trains=self.state.fn == "fit", model=model))
        elif _running_trainers == 0:
            _tell(Use(self, kind, trains=name == "train", forget_checkpoint=forget_checkpoint))
        _running_trainers += 1
        try:
            return original(self, *args, **kwargs)
        finally:
            _running_trainers -= 1

    return entrance


def _keeping_entries(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Any:
        from collsafe.integrations._shared.spikes import CHECKPOINT_KEY  # It imports torch.

        path, client_state = original(self, *args, **kwargs)
        is_unguarded = not _running_trainers and guard_of(self) is None
        if is_unguarded and CHECKPOINT_KEY in (client_state or ()):
            _loaded_entries[self] = {CHECKPOINT_KEY: client_state.pop(CHECKPOINT_KEY)}
        return path, client_state

    return load_checkpoint


def _following_guard(original: Callable[..., Any]) -> Callable[..., Any]:
    """In ``engine.backward(engine(x))``, the method is looked up before the guard is attached."""

    @functools.wraps(original)
    def backward(self: Any, *args: Any, **kwargs: Any) -> Any:
        guard = guard_of(self)
        if guard is None:
            return original(self, *args, **kwargs)
        return guard.ensure_guarded_backward(functools.partial(original, self), *args, **kwargs)

    return backward


def _engines_entrance(
    kind: Kind, owner: type, name: str, original: Callable[..., Any]
) -> Callable[..., Any]:
    import torch

    @functools.wraps(original)
    def entrance(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _running_trainers or self in _announced_engines:
            return original(self, *args, **kwargs)
        if not (torch.is_grad_enabled() and (self.module.training or name == "train_batch")):
            return original(self, *args, **kwargs)

        # Unlike a trainer's, this very call is a part of the step. So it starts again inside the
        # new guard, unless that would run an override for a second time.
        is_overridden = name in vars(self) or getattr(type(self), name) is not getattr(owner, name)
        _announced_engines.add(self)
        _tell(Use(self, kind, trains=True))
        if name in vars(self) and not is_overridden:
            return getattr(self, name)(*args, **kwargs)
        return original(self, *args, **kwargs)

    return entrance
