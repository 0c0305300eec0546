"""Errors and signals by name, as they are written on a command line or in a configuration file."""

from __future__ import annotations

import builtins
import copyreg
import difflib
import functools
import importlib
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from collsafe import errors
from collsafe._protocol.causes import lineage
from collsafe._recovery.policy import ErrorClasses, wildcard
from collsafe._runtime import signals

SHORT_NAMES = {
    "oom": "torch.OutOfMemoryError",
    "nonfinite": "collsafe.NonFiniteError",
    "spike": "collsafe.SpikeError",
}
"""The errors that have a short name, each with the name of its class in a program."""

_HOMES = {"builtins": builtins, "collsafe": errors}
"""The packages whose exception classes every rank is sure to have, and where those classes are."""


def words_in(text: str) -> list[str]:
    """The items of a list that has commas or spaces between them."""
    return re.findall(r"[^,\s]+", text)


# Errors


class _NamedError(type):
    """The type of a class that stands for all exception classes of one name, in any letter case.

    The name is not looked up. The program may define such a class late, or on some ranks only, and
    yet all ranks must decide alike on a failure.
    """

    word: str


@functools.cache
def _stand_in_for(word: str) -> type[Exception]:
    package = word.partition(".")[0] if "." in word else ""
    module, _, name = wildcard(package, word.rpartition(".")[2]).partition(":")
    stand_in: object = _NamedError(name, (Exception,), {"__module__": module, "word": word})
    assert isinstance(stand_in, type)
    return stand_in


def _reduce(stand_in: _NamedError) -> tuple[Callable[..., Any], tuple[str]]:
    return _stand_in_for, (stand_in.word,)


copyreg.pickle(_NamedError, _reduce)  # A guarded trainer is pickled with its options.


def checked_error_names(text: str, source: str) -> list[str]:
    """The names in a text such as ``oom, ValueError``. It does not import torch.

    Raises:
        ValueError: One of them cannot be the name of an error. ``source`` names the text.
    """
    words = words_in(text)
    for word in words:
        is_name = all(part.isidentifier() for part in word.split("."))
        if not is_name or not issubclass(_well_known_class(word) or Exception, Exception):
            raise ValueError(
                f"{source} takes {', '.join(SHORT_NAMES)} or the name of a subclass of Exception, "
                f"with commas between, not {word!r}."
            )
    return words


def error_class(word: str) -> type[BaseException]:
    """The class for one of ``checked_error_names``, as ``skip=`` and ``retry=`` take it."""
    for full_name in SHORT_NAMES.values():
        package, _, name = full_name.partition(".")
        if word.lower() in (name.lower(), full_name.lower()) or _expanded(word) == full_name:
            found: type[BaseException] = getattr(importlib.import_module(package), name)
            return found
    return _well_known_class(word) or _stand_in_for(word)


def _expanded(word: str) -> str:
    return SHORT_NAMES.get(word.lower(), word)


def _well_known_class(word: str) -> type[BaseException] | None:
    package, _, name = word.lower().rpartition(".")
    for home_name, home in _HOMES.items():
        if package and package.partition(".")[0] != home_name:
            continue
        for key, value in vars(home).items():
            if key.lower() == name and isinstance(value, type) and issubclass(value, BaseException):
                return value
    return None


def in_python(word: str) -> str:
    """How a program would write the class that this word names."""
    known = _well_known_class(word)
    if known is None:
        return _expanded(word)
    return known.__name__ if known.__module__ == "builtins" else f"collsafe.{known.__name__}"


def correction_of(word: str) -> str | None:
    """None if the process has a class of this name. Otherwise the nearest name that it has."""
    wanted = error_class(word)
    if not isinstance(wanted, _NamedError):
        return None
    kinds = ErrorClasses.checked([wanted], word)
    loaded = [kind for kind in _subclasses(Exception) if not isinstance(kind, _NamedError)]
    if any(kinds.covers(lineage(kind)[:1]) for kind in loaded):
        return None
    known = {name.lower(): name for name in (*SHORT_NAMES, *(kind.__name__ for kind in loaded))}
    last_part = word.rpartition(".")[2].lower()
    (nearest,) = difflib.get_close_matches(last_part, known, n=1, cutoff=0)
    return known[nearest]


def _subclasses(kind: type) -> Iterator[type]:
    direct: Iterable[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


# Signals


def checked_signals(text: str, source: str) -> tuple[signal.Signals, ...]:
    """The signals in a text such as ``SIGTERM, usr1`` or ``15``.

    Raises:
        ValueError: One of them is no signal, or cannot be waited for. ``source`` names the text.
    """
    numbers = []
    for word in words_in(text):
        name = "SIG" + word.upper().removeprefix("SIG")
        if word.isdecimal():
            numbers.append(int(word))
        elif name in signal.Signals.__members__:
            numbers.append(signal.Signals[name])
        else:
            raise ValueError(
                f"{source} takes signals such as SIGTERM or USR1, with commas between, "
                f"not {word!r}."
            )
    return signals.checked(numbers)
