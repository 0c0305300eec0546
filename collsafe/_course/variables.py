"""Carry what a step has computed before its update, such as its loss, over to a newcomer.

A rehearsal computes those values with the weights of after the update, with made-up results of
collectives, and with gradients of zero. The rest of the step may report them, or act on them.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

from collsafe._course.belongings import Belongings
from collsafe._course.modules import overwrite
from collsafe._respawn.frozen import MAX_RESULT_BYTES, as_bytes
from collsafe._runtime.cpython import frames
from collsafe._torch import survey

__protected__ = True
__may_wait_for_device__ = True

_NUMBER_TYPES = frozenset({bool, int, float})
_MAX_ITEMS = 16
"""A longer list or dict is taken for a history or for data, and not for the results of one step."""
_MAX_TENSORS = 64


class _Place(NamedTuple):
    """Where a value is, in terms that mean the same in a newcomer."""

    function: str
    variable: str
    key: str | int | None
    """For an item of a list, a tuple or a dict."""


class _Found(NamedTuple):
    place: _Place
    value: Any
    frame: FrameType
    variable_value: Any
    """The value itself, or the container that has it."""


def _find(caller: FrameType) -> Iterator[_Found]:
    """The numbers and tensors of the user's functions, from this call up to ``caller``."""
    for frame in frames.walk(sys._getframe()):
        variables = frames.variables(frame) if frames.is_users(frame) else {}
        for name, variable_value in variables.items():
            for key, value in _items_of(variable_value):
                if type(value) in _NUMBER_TYPES or _is_tensor(value):
                    place = _Place(frame.f_code.co_name, name, key)
                    yield _Found(place, value, frame, variable_value)
        if frame is caller:
            return


def _items_of(value: Any) -> list[tuple[Any, object]]:
    kind = type(value)
    if issubclass(kind, dict) and dict.__len__(value) <= _MAX_ITEMS:
        return [(key, item) for key, item in dict.items(value) if type(key) in (str, int)]
    if kind in (list, tuple) and len(value) <= _MAX_ITEMS:
        return list(enumerate(value))
    return [(None, value)]


def _is_tensor(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and survey.is_plain(value)


class Collector:
    """Collects the values before each update."""

    def __init__(self) -> None:
        self._earlier: dict[_Place, weakref.ref[torch.Tensor]] = {}
        """The tensors as of the last call. One that is still there is no result of this step."""

    def collect(self, caller: FrameType) -> dict[_Place, object]:
        """``caller`` has the step's ``with`` statement."""
        values: dict[_Place, object] = {}
        tensors: dict[_Place, torch.Tensor] = {}
        for found in _find(caller):
            if isinstance(found.value, torch.Tensor):
                tensors[found.place] = found.value
            else:
                values[found.place] = found.value

        # A tensor of one element may be a sum that the loop adds to.
        wanted = [
            (place, tensor)
            for place, tensor in tensors.items()
            if not tensor.ndim or place not in self._earlier or self._earlier[place]() is not tensor
        ]
        self._earlier = {place: weakref.ref(tensor) for place, tensor in tensors.items()}
        size = 0
        for place, tensor in sorted(wanted, key=lambda pair: pair[1].nbytes)[:_MAX_TENSORS]:
            size += tensor.nbytes
            if size <= MAX_RESULT_BYTES:
                values[place] = tensor
        return values


def put(
    values: Mapping[_Place, Any],
    caller: FrameType,
    at_entry: Mapping[str, object],
    belongings: Belongings,
) -> list[tuple[str, torch.Tensor]]:
    """End a rehearsal with the predecessor's values.

    Returns the outputs of the forward pass that were too large to keep, each with its name.
    ``at_entry`` has the variables of ``caller`` as they were when the rehearsal began.
    """
    updated = set(map(_memory_of, _updated_tensors(belongings)))
    missing = []
    for found in list(_find(caller)):
        place = found.place
        is_assigned = found.frame is not caller or (
            at_entry.get(place.variable) is not found.variable_value
        )
        if not isinstance(found.value, torch.Tensor):
            if is_assigned and type(values.get(place)) is type(found.value):
                _put_number(found, values[place])
        elif _memory_of(found.value) in updated:
            continue  # It is a view of a weight, and must stay as it is after the update.
        elif not _put_tensor(found.value, values.get(place)) and found.value.grad_fn is not None:
            missing.append((place.variable, found.value))
    return missing


def _updated_tensors(belongings: Belongings) -> Iterator[torch.Tensor]:
    yield from belongings.weights
    for optimizer in belongings.optimizers:
        for state in optimizer.state.values():
            yield from (value for _, value in _items_of(state) if isinstance(value, torch.Tensor))


def _memory_of(tensor: torch.Tensor) -> int:
    return survey.local_shard(tensor).untyped_storage().data_ptr()


def _put_tensor(present: torch.Tensor, value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    # A batch is the same already, and would count as written to.
    is_same = present.device == value.device and torch.equal(as_bytes(present), as_bytes(value))
    return is_same or overwrite(present, value)


def _put_number(found: _Found, number: object) -> None:
    _, name, key = found.place
    if key is None:
        frames.set_variable(found.frame, name, number)
    elif type(found.variable_value) is tuple:
        items: Any = frames.variables(found.frame)[name]
        frames.set_variable(found.frame, name, _with_item(items, int(key), number))
    elif found.value != number:
        found.variable_value[key] = number


def _with_item(items: tuple[object, ...], index: int, item: object) -> tuple[object, ...]:
    return (*items[:index], item, *items[index + 1 :])
