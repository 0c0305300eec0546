"""collsafe's environment variables, and the durations that users give, read and checked.

A program may set a variable at any time, so the user's thread calls ``read`` at each use of
collsafe, and gets the error if a value is bad. collsafe's own threads never parse, since nobody
could catch their error. They use ``latest``, which is what ``read`` last returned.
"""

from __future__ import annotations

import difflib
import functools
import logging
import math
import numbers
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from collsafe import _run_options
from collsafe._protocol import timing

__protected__ = True

log = logging.getLogger("collsafe")

_PREFIX = "COLLSAFE_"
_HARNESS_NAMES = ("INJECT", "MPIEXEC")
"""Variables that ``collsafe.testing`` reads by itself, without the prefix."""
_TEST_SUITE_PREFIX = "TEST_"
"""Variables that begin with ``COLLSAFE_TEST_`` are left to test suites, and cause no warning."""

_SECONDS_PER_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
_DURATION = re.compile(r"(?P<number>infinity|inf|[\d_.e+]+(?:-\d+)?)\s*(?P<unit>[a-z]*)")
"""A minus may come only as in ``1e-3``, so that no duration is negative."""
_ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")


class DefaultTimeout(float):
    """A timeout that the user has not chosen. A process group with a longer one lengthens it.

    The groups' timeouts are looked up only during a wait, since a block may make groups after it
    was entered.
    """


class Settings(NamedTuple):
    """The settings. Each field has a variable, as ``timeout`` has ``COLLSAFE_TIMEOUT``."""

    timeout: float = DefaultTimeout(timing.TIMEOUT)
    warn_after: float = timing.WARN_AFTER
    grace: float = timing.GRACE
    strict: bool = False
    disable: bool = False
    allow_untested: bool = False
    journal: str = ""
    """A folder. Empty if no journal is kept."""
    keep: str = ""
    """The folder for the batches of failed steps, where a block names none. It may be empty."""


latest = Settings()
"""What ``read`` last returned."""
timeout_limit = math.inf
"""No finite timeout is longer than this. Only a drill lowers it, before the script starts."""

# For speed, ``read`` looks into the private table behind ``os.environ``. ``os.environ.get`` takes a
# microsecond for each variable that is not set, and a whole block on MPI takes only some fifteen.
_environment: Any = os.environ
_ENCODED_NAMES = [_environment.encodekey(_PREFIX + name.upper()) for name in Settings._fields]


def read() -> Settings:
    """The settings as they are now. Call it only from the user's thread.

    Raises:
        ValueError: A variable has a value that makes no sense for it.
    """
    global latest
    latest = _parse(*map(_environment._data.get, _ENCODED_NAMES))
    return latest


@functools.lru_cache(maxsize=1)
def _parse(*raw_values: bytes | str | None) -> Settings:
    """Parse the variables, given in the order of the fields. It runs only when one has changed."""
    _warn_of_unknown_names()
    parsers: dict[type, Callable[[str, str], Any]] = {
        bool: switch,
        float: duration,
        DefaultTimeout: duration,
        str: folder,
    }
    values: dict[str, Any] = {}
    for name, raw_value in zip(Settings._fields, raw_values, strict=True):
        text = os.fsdecode(raw_value or "").strip()
        if text:
            parse = parsers[type(Settings._field_defaults[name])]
            values[name] = parse(text, f"The environment variable {_PREFIX}{name.upper()}")
    if "timeout" in values:
        values["timeout"] = _limited(values["timeout"])
    return Settings(**values)


def _limited(timeout: float) -> float:
    return timeout if timeout == math.inf else min(timeout, timeout_limit)


def _warn_of_unknown_names() -> None:
    """Warn of a variable that is misspelt or not in capitals, which would silently do nothing."""
    known_names = [name.upper() for name in Settings._fields]
    known_names += _HARNESS_NAMES
    known_names += [option.name.upper() for option in _run_options.OPTIONS]
    for variable in list(os.environ):
        if not variable.upper().startswith(_PREFIX):
            continue
        name = variable[len(_PREFIX) :].upper()
        if name.startswith(_TEST_SUITE_PREFIX):
            continue
        (nearest_name,) = difflib.get_close_matches(name, known_names, n=1, cutoff=0)
        if variable != _PREFIX + nearest_name:
            _warn_once(variable, _PREFIX + nearest_name)


@functools.cache
def _warn_once(variable: str, nearest: str) -> None:
    log.warning(
        "collsafe: the environment variable %r has no effect. The nearest name is %s.",
        variable,
        nearest,
    )


def switch(text: str, source: str) -> bool:
    """A word such as ``yes`` or ``off`` as a truth value. ``source`` names it in the error."""
    if text.lower() in _ON:
        return True
    if text.lower() in OFF:
        return False
    raise ValueError(
        f"{source} must be 1, true, yes or on, or else 0, false, no or off, not {text!r}."
    )


def folder(text: str, source: str) -> str:
    """The folder's name, or an empty one for a word such as ``off``."""
    if text.lower() in _ON:
        raise ValueError(
            f"{source} must be a folder, such as ./journal, and is no switch: {text!r}."
        )
    if text.lower() in OFF:
        return ""
    return text


def duration(text: str, source: str) -> float:
    """A text such as ``90`` or ``5m`` as seconds. ``source`` names it in the error.

    Raises:
        ValueError: The text is no duration, or is 0.
    """
    value = _seconds_in(text)
    if value is None or value == 0:
        raise ValueError(
            f"{source} must be a duration above 0, such as 90, 90s, 5m, 1.5h or inf, not {text!r}."
        )
    return value


def _seconds_in(text: str) -> float | None:
    match = _DURATION.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in _SECONDS_PER_UNIT:
        return None
    try:
        return float(match["number"]) * _SECONDS_PER_UNIT[match["unit"]]
    except ValueError:
        return None


def seconds(value: object, source: str = "timeout") -> float:
    """An argument that is a number or a ``timedelta``, as seconds. ``source`` is its name.

    Raises:
        TypeError: The value is neither a number nor a ``timedelta``.
        ValueError: The value is not above 0.
    """
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{source} must be seconds or a timedelta, not {value!r}. For example: {source}=600"
        )
    if not float(value) > 0:  # Unlike ``<= 0``, this refuses NaN too.
        raise ValueError(
            f"{source} must be more than 0 seconds, not {value!r}. "
            "For no limit, use infinity (inf)."
        )
    return _limited(float(value))
