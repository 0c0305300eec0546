"""``guard`` as a callback, for a configuration file that takes a list of them.

A callback must be a subclass of its framework's own, and importing collsafe imports no framework.
So each class is made when it is first asked for.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from collsafe import _run_options, _settings
from collsafe.integrations import _entrances, guard
from collsafe.integrations._shared import names
from collsafe.integrations._shared.options import DEFAULT_NAME, Options

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_GUARDS_PARAMETERS = [
    parameter.replace(annotation=Any)
    for parameter in inspect.signature(guard).parameters.values()
    if parameter.kind is parameter.KEYWORD_ONLY
]


class _GuardCallback:
    """Calls ``guard`` on the trainer that has it among its callbacks, before that starts to work.

    It takes the options of ``guard``. Errors and signals may also be given by name, as on the
    command line, and ``timeout`` as a text such as ``10m``.
    """

    def __init__(self, **options: Any) -> None:
        self._options = _from_configuration(options)
        self._has_been_used = False
        _listen_at_entrances()

    # LightningCLI accepts only the arguments that it finds in the signature.
    vars(__init__)["__signature__"] = inspect.Signature(
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *_GUARDS_PARAMETERS]
    )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _listen_at_entrances()  # This may be another process.

    def _guard(self, trainer: Any) -> None:
        self._has_been_used = True
        guard(trainer, **self._options)


def _from_configuration(given: dict[str, Any]) -> dict[str, Any]:
    """The options as ``guard`` takes them. A bad one raises here, and not when training starts."""
    known = [parameter.name for parameter in _GUARDS_PARAMETERS]
    for name in given:
        if name not in known:
            raise TypeError(f"guard has no option {name!r}. It has: {', '.join(known)}.")

    options = {name: value for name, value in given.items() if value is not None}
    for option in _run_options.OPTIONS:
        if option.name not in options:
            continue
        value = options[option.name]
        if option.kind == "ERRORS":
            options[option.name] = tuple(_items_of(value, option.name, _error_classes))
        elif option.kind == "SIGNALS":
            options[option.name] = tuple(_items_of(value, option.name, names.checked_signals))
        elif option.kind == "DURATION" and isinstance(value, str):
            options[option.name] = _settings.duration(value, option.name)
    Options(**{"name": DEFAULT_NAME, **options})
    return options


def _items_of(
    value: object, source: str, parse: Callable[[str, str], tuple[object, ...]]
) -> Iterator[object]:
    """The items of one value or of a list, with each text replaced by what it names."""
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    for item in items:
        if isinstance(item, str):
            yield from parse(item, source)
        else:
            yield item


def _error_classes(text: str, source: str) -> tuple[object, ...]:
    return tuple(map(names.error_class, names.checked_error_names(text, source)))


def _listen_at_entrances() -> None:
    if not _settings.read().disable:
        _entrances.listen(_guard_if_asked, is_first=True)


def _guard_if_asked(use: _entrances.Use) -> None:
    if use.kind is _entrances.Kind.ENGINE:
        return
    holder = use.obj if use.kind is _entrances.Kind.LIGHTNING else use.obj.callback_handler
    for callback in holder.callbacks:
        if isinstance(callback, _GuardCallback):
            callback._guard(use.obj)


@functools.cache
def _trainer_callback() -> type:
    base: Any = importlib.import_module("transformers.trainer").TrainerCallback

    def on_train_begin(self: _GuardCallback, *args: Any, **kwargs: Any) -> None:
        if not (self._has_been_used or _settings.read().disable):
            raise RuntimeError(
                "collsafe.TrainerCallback could not guard this trainer, since it was added too "
                "late or Trainer.train was not called. Write: collsafe.guard(trainer, ...)"
            )

    return _make_class("TrainerCallback", (base,), on_train_begin)


@functools.cache
def _lightning_callback() -> type:
    """A class for the packages of Lightning that the program uses, or else for one that it has."""
    packages = [name for name in _LIGHTNING_PACKAGES if name in sys.modules]
    if not packages:
        has_new_name = importlib.util.find_spec("lightning") is not None
        packages = [_LIGHTNING_PACKAGES[0] if has_new_name else _LIGHTNING_PACKAGES[1]]

    def setup(self: _GuardCallback, trainer: Any, pl_module: Any, stage: str) -> None:
        # One that a module's ``configure_callbacks`` returns is not there at the entrance.
        self._guard(trainer)

    bases = tuple(importlib.import_module(package).Callback for package in packages)
    return _make_class("LightningCallback", bases, setup)


def _make_class(name: str, bases: tuple[type, ...], hook: Callable[..., None]) -> type:
    members = {"__module__": "collsafe", "__doc__": _GuardCallback.__doc__, hook.__name__: hook}
    return type(name, (_GuardCallback, *bases), members)


CLASSES: dict[str, Callable[[], type]] = {
    "LightningCallback": _lightning_callback,
    "TrainerCallback": _trainer_callback,
}
"""The functions that give the public classes."""
