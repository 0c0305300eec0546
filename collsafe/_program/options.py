"""Read the options of ``collsafe run`` from their variables, and write them as Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from collsafe import _run_options, _settings
from collsafe._run_options import RunOption
from collsafe.integrations._shared import names

_MAX_DIGITS = 9


def parse(option: RunOption, text: str, source: str) -> Any:
    """The value that ``text`` stands for. Errors stay names, so that torch is not imported.

    Raises:
        ValueError: The text makes no sense for the option. ``source`` names it in the error.
    """
    if option.kind == "SWITCH":
        return _settings.switch(text, source)
    if option.kind == "DURATION":
        return _settings.duration(text, source)
    if option.kind == "DIR":
        return _settings.folder(text, source)
    if option.kind == "N":
        return _count(text, source)
    if text.lower() in _settings.OFF:
        return ()
    if option.kind == "ERRORS":
        return tuple(names.checked_error_names(text, source))
    return names.checked_signals(text, source)


def _count(text: str, source: str) -> int:
    if text.lower() in _settings.OFF:
        return 0
    if not (text.isdecimal() and len(text) <= _MAX_DIGITS):
        raise ValueError(f"{source} must be a whole number from 0, such as 5, not {text!r}.")
    return int(text)


def value_of(option: RunOption) -> Any:
    """What ``parse`` gives for the option's variable. None if that is not set."""
    if not option.text():
        return None
    return parse(option, option.text(), f"The environment variable {option.variable}")


def for_guard(on_bad_value: Callable[[RunOption, ValueError], object]) -> dict[RunOption, Any]:
    """The options that are on and that ask for a guard, with what ``parse`` gives for them.

    A value that the command has accepted may be bad in a rank, as is a signal of which the launcher
    in between would die. Such an option is left out.
    """
    values = {}
    for option in _run_options.FOR_GUARD:
        try:
            values[option] = value_of(option)
        except ValueError as error:
            on_bad_value(option, error)
    return {option: value for option, value in values.items() if value}


def as_argument(option: RunOption, value: Any) -> Any:
    """A value of ``for_guard`` as ``guard`` takes it."""
    if option.kind == "ERRORS":
        return tuple(map(names.error_class, value))
    return value


def in_python(option: RunOption, value: Any) -> str:
    """A value of ``for_guard`` as a program would give it, such as ``skip=ValueError``."""
    if option.kind == "ERRORS":
        items = [names.in_python(word) for word in value]
    elif option.kind == "SIGNALS":
        items = [f"signal.{number.name}" for number in value]
    else:
        items = [repr(value)]
    text = items[0] if len(items) == 1 else f"({', '.join(items)})"
    return f"{option.name}={text}"
