"""The faults that can be injected, by name: the built-in ones, and those that a user registers."""

from __future__ import annotations

import ctypes
import functools
import inspect
import itertools
import math
import os
import re
import signal
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from collsafe._batches.walk import is_tensor, map_pytree
from collsafe.testing import _names

_F = TypeVar("_F", bound=Callable[..., Any])

_SLOW_SECONDS = 2
_FOREVER_SECONDS = 1e6
_NAP_MICROSECONDS = 10_000
_NAPS_PER_SECOND = 1_000_000 // _NAP_MICROSECONDS


class Visit(Protocol):
    """What a hook calls when the program reaches a site, so that a fault can fire there.

    The call returns ``value``, or what a fault has put in its place.
    """

    def __call__(self, name: str, value: Any = None, step: int | None = None) -> Any: ...


@dataclass(frozen=True)
class Shot:
    """One firing of a fault."""

    spec: str
    seconds: float | None
    value: Any
    """What passes through the site: a module's output, a gradient, a batch. None at some sites."""


@dataclass(frozen=True)
class Fault:
    """A failure that a spec can name."""

    name: str
    summary: str
    """One line for ``collsafe drill --list``."""
    fire: Callable[[Shot], Any]
    """Returns a replacement for the site's value, or None to leave the value as it is."""
    fells: bool = False
    """Whether the fault stops its rank for good, so that nothing more is expected of the rank."""


class NothingToSpoil(Exception):
    """The site's value holds no floating-point number, so the fault has not fired."""


# The built-in faults


def _raise(error_class: type[BaseException], shot: Shot) -> None:
    raise error_class(f"injected by {shot.spec}")


def _run_out_of_memory(shot: Shot) -> None:
    # To import torch here would take seconds, and look like a hang.
    torch = sys.modules.get("torch")
    if torch is None:
        raise MemoryError(f"injected by {shot.spec}")
    # Handlers such as Accelerate's look for these very words.
    raise torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate 2.00 GiB (injected by {shot.spec})"
    )


def _spoil(non_finite: float, shot: Shot) -> Any:
    """A copy of the site's value, with NaN or Inf for each floating-point number in it."""
    has_spoiled = False

    def spoil_leaf(leaf: Any) -> Any:
        nonlocal has_spoiled
        if not _is_floating_point(leaf):
            return leaf
        has_spoiled = True
        return leaf + non_finite  # Add and do not overwrite, so that gradients still flow.

    spoiled = map_pytree(spoil_leaf, shot.value)
    if not has_spoiled:
        raise NothingToSpoil
    return spoiled


def _is_floating_point(leaf: Any) -> bool:
    """Whether the leaf is a float, or a numpy array or a tensor of floats."""
    dtype = getattr(leaf, "dtype", None)
    if getattr(dtype, "kind", None) == "f" or isinstance(leaf, float):
        return True
    return is_tensor(leaf) and leaf.is_floating_point()


def _flip_bit(shot: Shot) -> Any:
    """A copy of the site's value, with the highest bit of one number's exponent flipped.

    The number is the largest below 1 in the first leaf of floats, so that it comes out huge and
    yet finite. That is the flip which no check for NaN finds.
    """
    has_flipped = False

    def flip_leaf(leaf: Any) -> Any:
        nonlocal has_flipped
        if has_flipped or not _is_floating_point(leaf):
            return leaf
        flipped = _with_flipped_bit(leaf)
        has_flipped = flipped is not None
        return flipped if has_flipped else leaf

    spoiled = map_pytree(flip_leaf, shot.value)
    if not has_flipped:
        raise NothingToSpoil
    return spoiled


def _with_flipped_bit(leaf: Any) -> Any:
    """None if this rank holds no number of the leaf in a dense tensor or an array."""
    if isinstance(leaf, float):
        (bits,) = struct.unpack("q", struct.pack("d", leaf))
        return struct.unpack("d", struct.pack("q", bits ^ _highest_exponent_bit(8)))[0]

    if is_tensor(leaf):
        from collsafe._torch import survey  # It imports torch.

        torch = sys.modules["torch"]
        if leaf.layout is not torch.strided:
            return None
        copy = leaf.clone(memory_format=torch.contiguous_format)
        values = survey.local_shard(copy).detach().view(-1)
        integers = getattr(torch, f"int{8 * values.itemsize}")
    else:
        copy = sys.modules["numpy"].array(leaf, order="C")
        values = copy.reshape(-1)
        integers = f"i{values.itemsize}"
    if not len(values):
        return None
    position = int((abs(values) * (abs(values) < 1)).argmax())
    values.view(integers)[position] ^= _highest_exponent_bit(values.itemsize)
    return copy


def _highest_exponent_bit(byte_count: int) -> int:
    """In every format of float, it is the one after the sign."""
    return 1 << (8 * byte_count - 2)


def _be_slow(shot: Shot) -> None:
    time.sleep(shot.seconds or _SLOW_SECONDS)


def _hang(shot: Shot) -> None:
    time.sleep(shot.seconds or _FOREVER_SECONDS)


def _hang_with_gil(shot: Shot) -> None:
    seconds = shot.seconds or _FOREVER_SECONDS
    naps = itertools.repeat(_NAP_MICROSECONDS, round(seconds * _NAPS_PER_SECOND))
    # A call through PyDLL keeps the GIL. The loop is in sum() and map(), which run no bytecode,
    # since between two bytecodes Python would hand the GIL over.
    usleep = ctypes.PyDLL(None).usleep
    sum(map(usleep, naps))


def _exit(shot: Shot) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _kill(shot: Shot) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _terminate(shot: Shot) -> None:
    signal.raise_signal(signal.SIGTERM)


_BUILT_IN = (
    Fault("value_error", "raises ValueError", functools.partial(_raise, ValueError)),
    Fault("runtime_error", "raises RuntimeError", functools.partial(_raise, RuntimeError)),
    Fault(
        "oom",
        "raises torch.OutOfMemoryError, or MemoryError where torch is not loaded",
        _run_out_of_memory,
    ),
    Fault("nan", "turns the site's values into NaN", functools.partial(_spoil, math.nan)),
    Fault("inf", "turns the site's values into Inf", functools.partial(_spoil, math.inf)),
    Fault("bit_flip", "flips a bit in one of the site's values, which makes it huge", _flip_bit),
    Fault("slow", "sleeps for seconds= (default 2)", _be_slow),
    Fault("hang", "sleeps for ever, or for seconds=", _hang, fells=True),
    Fault("gil_hang", "the same, holding the GIL", _hang_with_gil, fells=True),
    Fault("exit", "ends the process with status 1 and no cleanup", _exit, fells=True),
    Fault("kill", "sends the process SIGKILL", _kill, fells=True),
    Fault("sigterm", "sends the process SIGTERM", _terminate, fells=True),
    Fault(
        "keyboard_interrupt",
        "raises KeyboardInterrupt",
        functools.partial(_raise, KeyboardInterrupt),
    ),
)


# The registry

_fault_by_key = {_names.key(built_in.name): built_in for built_in in _BUILT_IN}
_BUILT_IN_KEYS = frozenset(_fault_by_key)


def known() -> list[Fault]:
    """All faults, the built-in ones first."""
    return list(_fault_by_key.values())


def find(name: str) -> Fault:
    """The fault of that name. If there is none, a ``ValueError`` suggests others."""
    key = _names.key(name)
    if key not in _fault_by_key:
        valid_names = [known_fault.name for known_fault in known()]
        raise ValueError(f"There is no fault named {name!r}. {_names.suggest(name, valid_names)}")
    return _fault_by_key[key]


def fault(name: str) -> Callable[[_F], _F]:
    """A decorator that registers a fault of your own, for use in specs as ``name@site``.

    The function runs on the chosen rank when that reaches the site. If it takes an argument, it
    gets the value that passes through the site, and whatever it returns other than None takes that
    value's place.

    Raises:
        ValueError: A spec cannot hold the name, or a built-in fault has it.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w -]*", name):
        raise ValueError(
            f"A fault's name is letters, digits and underscores, not {name!r}. "
            'Write @fault("disk_full").'
        )
    if _names.key(name) in _BUILT_IN_KEYS:
        raise ValueError(f"{name!r} is a built-in fault. Give yours another name.")

    def register(function: _F) -> _F:
        takes_value = bool(inspect.signature(function).parameters)

        def fire(shot: Shot) -> Any:
            if takes_value:
                return function(shot.value)
            return function()

        docstring = inspect.getdoc(function) or "your own"
        summary = docstring.partition("\n")[0]
        _fault_by_key[_names.key(name)] = Fault(name, summary, fire)
        return function

    return register
