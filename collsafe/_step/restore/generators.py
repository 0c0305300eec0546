"""The default random generators: Python's, NumPy's, and torch's on the CPU and on each device.

This module does not import torch or NumPy.
"""

from __future__ import annotations

import functools
import hashlib
import random
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from collsafe._protocol.facts import UPDATED
from collsafe._protocol.messages import Fact
from collsafe._runtime.cpython.raw_memory import memory_of
from collsafe._step.restore.part import Part

__protected__ = True

_DREW = Fact("drew")
"""The step has drawn random numbers."""
_STUCK = Fact("same draw")
"""The loop keeps failing from the same state of the generators."""
_MAX_PASSES = 16
"""How many other blocks a loop may have between two tries of one."""


class Generator(NamedTuple):
    """One generator, of any library."""

    aliases: tuple[object, ...]
    """The objects by which a user may name it in ``ignore=``."""
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]
    """Seeds the generator with a number of 64 bits."""


def _cached(get_state: Callable[[], Any], get_bytes: Callable[[], object]) -> Callable[[], Any]:
    """Call ``get_state`` only if the generator's own bytes have changed, or are None.

    Python and NumPy take 50 microseconds to list the numbers of a state, and most steps never draw
    from it. Comparing its bytes shows that in one microsecond.
    """
    latest: tuple[object, Any] = (None, None)  # One value, so that threads see both or neither.

    def get_cached_state() -> Any:
        nonlocal latest
        present_bytes = get_bytes()
        if present_bytes is None or present_bytes != latest[0]:
            state = get_state()
            if get_bytes() != present_bytes:  # Another thread has drawn meanwhile.
                present_bytes = None
            latest = (present_bytes, state)
        return latest[1]

    return get_cached_state


@functools.cache
def _python_generator() -> Generator:
    instance = random.seed.__self__  # type: ignore[attr-defined]
    memory = memory_of(instance)
    get_state = _cached(random.getstate, lambda: (memory.raw, instance.gauss_next))
    return Generator((random, instance), get_state, random.setstate, random.seed)


@functools.cache
def _numpy_generator(numpy_random: Any) -> Generator:
    instance = numpy_random.mtrand._rand
    bit_generator = instance._bit_generator
    memory = memory_of(instance)
    memory_of_bits = memory_of(bit_generator)

    def get_bytes() -> object:
        if instance._bit_generator is not bit_generator:
            return None
        if type(bit_generator) is not numpy_random.MT19937:
            return None  # Another kind may keep its state outside the object.
        return memory.raw, memory_of_bits.raw

    def seed(number: int) -> None:
        numpy_random.seed(number >> 32)  # It takes only 32 bits.

    get_state = _cached(functools.partial(numpy_random.get_state, legacy=False), get_bytes)
    return Generator((numpy_random, instance), get_state, numpy_random.set_state, seed)


@functools.cache
def _torch_generator(instance: Any) -> Generator:
    return generator_of(instance)


@functools.cache
def _device_generator_finder() -> Callable[[], Sequence[object]]:
    from collsafe._torch.device import devices

    return devices.default_generators


def is_generator_class(candidate: type) -> bool:
    torch = sys.modules.get("torch")
    numpy_random = sys.modules.get("numpy.random")
    if issubclass(candidate, random.Random):
        return not issubclass(candidate, random.SystemRandom)  # A SystemRandom has no state.
    classes = [getattr(numpy_random, name, ()) for name in ("RandomState", "Generator")]
    return issubclass(candidate, (*classes, getattr(torch, "Generator", ())))


def is_default(thing: object) -> bool:
    """Whether the thing is ``random`` or ``numpy.random``, which stand for default generators."""
    return thing is random or (thing is not None and thing is sys.modules.get("numpy.random"))


def generator_of(instance: Any) -> Generator:
    """The ``Generator`` for an object whose class passes ``is_generator_class``."""
    if isinstance(instance, random.Random):
        return Generator((instance,), instance.getstate, instance.setstate, instance.seed)
    if hasattr(instance, "manual_seed"):
        return Generator((instance,), instance.get_state, instance.set_state, instance.manual_seed)
    if hasattr(instance, "get_state"):
        get_state = functools.partial(instance.get_state, legacy=False)
        return Generator(
            (instance,), get_state, instance.set_state, lambda number: instance.seed(number >> 32)
        )

    bits = instance.bit_generator
    set_state = functools.partial(setattr, bits, "state")
    return Generator(
        (instance,),
        lambda: bits.state,
        set_state,
        lambda number: set_state(type(bits)(number).state),
    )


def _default_generators() -> list[Generator]:
    generators = [_python_generator()]
    numpy_random = sys.modules.get("numpy.random")
    if hasattr(numpy_random, "RandomState"):  # It may be missing, or half imported.
        generators.append(_numpy_generator(numpy_random))
    torch = sys.modules.get("torch")
    if torch is not None:
        generators.append(_torch_generator(torch.default_generator))
        generators += map(_torch_generator, _device_generator_finder()())
    return generators


def _digest(state: Any) -> int:
    """A number of 64 bits that is the same on ranks whose states are equal."""
    if isinstance(state, dict):
        state = [(key, _digest(value)) for key, value in state.items()]
    elif hasattr(state, "untyped_storage"):
        from collsafe._torch.device import memory

        state = memory.checksum(state, None, lambda: None)
    if hasattr(state, "tolist"):
        state = state.tolist()
    return int.from_bytes(hashlib.blake2b(repr(state).encode(), digest_size=8).digest(), "little")


def _is_same(state: Any, other: Any) -> bool:
    if hasattr(state, "equal"):  # It is a tensor.
        return bool(state.equal(other))
    return state is other or _digest(state) == _digest(other)


class SavedGenerators:
    """The states of the default generators at one moment."""

    def __init__(self, ignore: Sequence[object], restore: Sequence[object] = ()) -> None:
        """The generators among ``restore`` are saved as well."""
        generators = _default_generators()
        generators += [generator_of(thing) for thing in restore if is_generator_class(type(thing))]
        if ignore:
            ignored_ids = set(map(id, ignore))
            generators = [
                generator
                for generator in generators
                if ignored_ids.isdisjoint(map(id, generator.aliases))
            ]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def by_alias(self) -> list[tuple[Any, Any]]:
        """Each state, after the module or the object by which a user knows its generator."""
        return [(generator.aliases[0], state) for generator, state in self._states]

    def digests(self) -> list[int]:
        return [_digest(state) for _, state in self._states]

    def have_changed(self) -> bool:
        return not all(_is_same(generator.get_state(), state) for generator, state in self._states)

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)

    def move_on(self) -> None:
        """Seed each generator from its saved state, so that ranks which were alike stay alike."""
        for generator, state in self._states:
            generator.seed(_digest(state))


@dataclass
class Failures:
    """The latest failures of one loop."""

    in_a_row: int = 0
    digests_before: Sequence[int] = ()
    """The digests of the generators before the last failure.

    They are cleared once a later block draws and passes, or after ``_MAX_PASSES`` passes.
    """
    passes_since: int = 0


class GeneratorsPart(Part):
    """Puts the generators back, and reseeds them if the loop would otherwise fail for ever.

    That happens to a step that draws its own data: it would get the same bad batch each time.
    """

    def __init__(
        self,
        ignore: Sequence[object],
        failures: Failures,
        failures_before_new_seed: int,
        restore: Sequence[object] = (),
    ) -> None:
        self._saved = SavedGenerators(ignore, restore)
        self._failures = failures
        self._failures_before_new_seed = failures_before_new_seed

    def resume(self, earlier: Part) -> None:
        if isinstance(earlier, GeneratorsPart):
            self._saved = earlier._saved

    def end(self, has_passed: bool) -> None:
        if not has_passed:
            return
        failures = self._failures
        failures.in_a_row = 0
        failures.passes_since += 1
        if failures.digests_before and (
            failures.passes_since > _MAX_PASSES or self._saved.have_changed()
        ):
            failures.digests_before = ()

    def facts(self) -> Iterator[Fact]:
        has_drawn = self._saved.have_changed()
        if has_drawn:
            yield _DREW
        # Add 1 for the present failure, which ``discard`` has yet to count.
        has_failed_often = self._failures.in_a_row + 1 >= self._failures_before_new_seed
        is_repeat = has_drawn and self._failures.digests_before == self._saved.digests()
        if has_failed_often or is_repeat:
            yield _STUCK

    def discard(self, facts: Collection[Fact]) -> None:
        if UPDATED in facts:
            self.end(has_passed=True)
            return
        failures = self._failures
        self._failures_before = replace(failures)
        failures.in_a_row += 1
        failures.passes_since = 0
        failures.digests_before = self._saved.digests() if _DREW in facts else ()

        self._saved.restore()
        if _STUCK in facts and _DREW in facts:
            self._saved.move_on()

    def rewind(self) -> None:
        vars(self._failures).update(vars(self._failures_before))
        self._saved.restore()
