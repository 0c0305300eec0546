"""The random state of an entry: a dict with the state of each default generator, by its library.

A rank uses one device, so only that one's generator is stored. It is named by its kind alone, since
the process that replays the batch is likely to use another of them.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from collsafe._batches.walk import is_tensor
from collsafe._kept.notes import Note

__protected__ = False

_PYTHON = "python"
_NUMPY = "numpy"
_TORCH = "torch"


def of_note(note: Note) -> dict[str, Any]:
    """Call it in the step's own thread, since each thread has its own current device."""
    device = None
    if sys.modules.get("torch"):
        from collsafe._kept import tensors

        values = [datum.value for datum in note.outline.data]
        device = tensors.device_in_use(list(filter(is_tensor, values)))

    states = {}
    for alias, state in note.generators.by_alias():
        if alias is random:
            states[_PYTHON] = state
        elif alias is sys.modules.get("numpy.random"):
            states[_NUMPY] = state
        elif alias.device.type == "cpu":
            states[_TORCH] = state
        elif alias.device == device:
            states[alias.device.type] = state
    return states


def missing_devices(states: dict[str, Any]) -> list[str]:
    """The kinds of device that have a state here, and that this process lacks."""
    kinds = states.keys() - {_PYTHON, _NUMPY, _TORCH}
    if not kinds:
        return []
    from collsafe._kept import tensors

    return sorted(kind for kind in kinds if not tensors.is_available(kind))


@contextlib.contextmanager
def in_force(states: dict[str, Any]) -> Iterator[None]:
    """Inside, the default generators have these states. Afterwards they have their own again."""
    missing = missing_devices(states)
    with contextlib.ExitStack() as stack:
        for name, state in states.items():
            if name not in missing:
                get_state, set_state = _accessors(name)
                stack.callback(set_state, get_state())
                set_state(state)
        yield


def _accessors(name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if name == _PYTHON:
        return random.getstate, random.setstate
    if name == _NUMPY:
        import numpy

        return functools.partial(numpy.random.get_state, legacy=False), numpy.random.set_state

    import torch

    module = torch if name == _TORCH else torch.get_device_module(name)
    return module.get_rng_state, module.set_rng_state
