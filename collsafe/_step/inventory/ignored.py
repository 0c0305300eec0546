"""The user's ``ignore=``: things that are not put back, and are no reason to refuse a skip.

This module does not import torch.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any

__protected__ = True

_ACCEPTED = (
    "modules, optimizers, tensors and generators, such as torch.default_generator, random or "
    "numpy.random"
)


def checked(ignore: object) -> tuple[object, ...]:
    """The things that were given, singly or in any iterable. Raises ``TypeError`` for others."""
    things: tuple[object, ...] = (ignore,)
    # A tensor and a ``Sequential`` are iterable too.
    if isinstance(ignore, Iterable) and not isinstance(ignore, str) and not _is_accepted(ignore):
        things = tuple(ignore)

    for thing in things:
        if _is_accepted(thing):
            continue
        message = f"ignore takes {_ACCEPTED}, not {type(thing).__name__}."
        if isinstance(thing, str):
            message += " Give the object, not its name: ignore=[model.get_submodule(name)]"
        raise TypeError(message)
    return things


def _is_accepted(thing: object) -> bool:
    if thing is random or isinstance(thing, random.Random):
        return True
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None and (
        thing is numpy_random
        or isinstance(thing, (numpy_random.RandomState, numpy_random.Generator))
    ):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        thing, (torch.nn.Module, torch.optim.Optimizer, torch.Tensor, torch.Generator)
    )


def ids_of(things: Iterable[Any]) -> set[int]:
    """The ids of the things, and of the modules and tensors that they hold."""
    torch = sys.modules.get("torch")
    if torch is None:
        return set()
    from collsafe._torch import survey  # It imports torch.

    held = []
    for thing in things:
        held.append(thing)
        if isinstance(thing, torch.nn.Module):
            held += [*thing.modules(), *thing.parameters(), *thing.buffers()]
        elif isinstance(thing, torch.optim.Optimizer):
            for group in thing.param_groups:
                held += group["params"]
            for state in list(thing.state.values()):
                held += list(state.values())
            held.append(getattr(thing, "optimizer", thing))  # It may only wrap the real one.

    local_shards = map(survey.local_shard, held)
    return {*map(id, held), *map(id, local_shards)}
