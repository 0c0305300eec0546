"""The default random generators: Python's, NumPy's, and torch's on the CPU and on each device."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import random
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._imports import load
from .._protocol.messages import Fact
from .._protocol.verdict import UPDATED
from .part import Part

_DREW, _STUCK = Fact("drew"), Fact("same draw")
_HEADER = object.__basicsize__
_MAX_PASSES = 16
"""How many other blocks a loop may have between two tries of one."""


class _Generator(NamedTuple):
    aliases: tuple[object, ...]
    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


def _memory_of(*objects: object) -> list[bytes]:
    """Without the counts of references."""
    return [ctypes.string_at(id(each) + _HEADER, type(each).__basicsize__ - _HEADER) for each in objects]


def _unless_unchanged(get: Callable[[], Any], raw: Callable[[], object]) -> Callable[[], Any]:
    """Python and NumPy take 50 microseconds to list the numbers of their states, which most steps never draw from.
    The objects' own bytes tell that in one."""
    last: tuple[object, Any] = None, None

    def cached() -> Any:
        nonlocal last
        if (now := raw()) is None or now != last[0]:
            state = get()
            last = now if raw() == now else None, state  # Another thread may have drawn meanwhile.
        return last[1]

    return cached


@functools.cache
def _pythons() -> _Generator:
    own = random.seed.__self__  # type: ignore[attr-defined]
    get = _unless_unchanged(random.getstate, lambda: (_memory_of(own), own.gauss_next))
    return _Generator((random, own), get, random.setstate, random.seed)


@functools.cache
def _numpys(numpy: Any) -> _Generator:
    own = numpy.mtrand._rand

    def raw() -> object:
        return _memory_of(own, own._bit_generator) if type(own._bit_generator) is numpy.MT19937 else None

    get = _unless_unchanged(functools.partial(numpy.get_state, legacy=False), raw)
    return _Generator((numpy, own), get, numpy.set_state, lambda seed: numpy.seed(seed >> 32))


def _defaults() -> Iterator[_Generator]:
    yield _pythons()
    if (numpy := sys.modules.get("numpy.random")) and hasattr(numpy, "RandomState"):  # It may be half imported.
        yield _numpys(numpy)
    if torch := sys.modules.get("torch"):
        devices, kind = load("_torch.devices"), torch.accelerator.current_accelerator()
        # There are none until the program uses a device.
        on_devices = () if kind is None else getattr(devices.module_of(kind), "default_generators", ())
        if on_devices and (devices.is_lost_by_fork() or devices.is_capturing(kind)):
            on_devices = ()
        for each in (torch.default_generator, *on_devices):
            yield _Generator((each,), each.get_state, each.set_state, each.manual_seed)


def _digest(state: Any) -> int:
    """The same on ranks whose states are equal."""
    if isinstance(state, dict):
        state = [(key, _digest(value)) for key, value in state.items()]
    elif hasattr(state, "untyped_storage"):
        state = load("_torch.memory").checksum(state, None, lambda: None)
    text = repr(state.tolist() if hasattr(state, "tolist") else state)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass
class Failures:
    """Of one loop."""

    in_a_row: int = 0
    began_at: Sequence[int] = ()
    """The generators' states before the last, for as long as no block that has passed since has changed them."""
    passes: int = 0


class GeneratorsPart(Part):
    def __init__(self, ignore: Sequence[object], failures: Failures, tries: int) -> None:
        """``tries``: after how many failures in a row the generators move on."""
        ignored = set(map(id, ignore))
        self._saved = [
            (each, each.get()) for each in _defaults() if not ignored or ignored.isdisjoint(map(id, each.aliases))
        ]
        self._failures, self._tries = failures, tries

    def resume(self, earlier: Part) -> None:
        if isinstance(earlier, GeneratorsPart):
            self._saved = earlier._saved

    def _at_entry(self) -> list[int]:
        return [_digest(state) for _, state in self._saved]

    def _has_drawn(self) -> bool:
        return self._at_entry() != [_digest(each.get()) for each, _ in self._saved]

    def end(self, passed: bool) -> None:
        failures = self._failures
        if passed:
            failures.in_a_row, failures.passes = 0, failures.passes + 1
            if failures.began_at and (failures.passes > _MAX_PASSES or self._has_drawn()):
                failures.began_at = ()

    def facts(self) -> Iterator[Fact]:
        if has_drawn := self._has_drawn():
            yield _DREW
        if self._failures.in_a_row + 1 >= self._tries or (has_drawn and self._failures.began_at == self._at_entry()):
            yield _STUCK

    def discard(self, facts: Collection[Fact]) -> None:
        if UPDATED in facts:
            self.end(passed=True)
            return
        failures, digests = self._failures, self._at_entry()
        self._before = vars(failures).copy()
        failures.in_a_row, failures.passes = failures.in_a_row + 1, 0
        failures.began_at = digests if _DREW in facts else ()
        for (generator, state), digest in zip(self._saved, digests, strict=True):
            generator.put(state)
            if _STUCK in facts and _DREW in facts:
                generator.seed(digest)  # A step that draws its own data would otherwise fail for ever.

    def rewind(self) -> None:
        vars(self._failures).update(self._before)
        self.restore()

    def restore(self) -> None:
        for generator, state in self._saved:
            generator.put(state)
