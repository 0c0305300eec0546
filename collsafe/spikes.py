"""``check_spike``: raise when a finite value lies far above its recent history."""

from __future__ import annotations

import math
import socket
from collections.abc import Callable
from typing import Any, Protocol, cast

from collsafe import finite
from collsafe._batches import walk
from collsafe._batches.unchecked import is_checked
from collsafe._kept import notes
from collsafe._protocol.text import printable
from collsafe._recovery import nesting
from collsafe._recovery.retrying import transients
from collsafe._recovery.spikes import watches
from collsafe._recovery.spikes.history import Normal
from collsafe._recovery.spikes.memory import log_rise
from collsafe._step import targets
from collsafe.errors import Failure, SpikeError


class _CheckWithState(Protocol):
    """A function that can be saved and loaded, as an optimizer can."""

    def __call__(self, *values: object, **named: object) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def _with_state(check: Callable[..., None]) -> _CheckWithState:
    vars(check).update(state_dict=watches.state_dict, load_state_dict=watches.load_state_dict)
    return cast(_CheckWithState, check)


@_with_state
def check_spike(*values: object, **named: object) -> None:
    """Raise ``SpikeError`` if any value lies far above its recent history. Inside a block, that
    reaches every rank.

    A value is a number, a tensor or an array with one element, or None, or a nest of them. Each
    rank keeps a history for each name and each target of the enclosing block. The first ten values
    always pass, and so do NaN and Inf. A step that fails leaves no mark on the history. A rise that
    lasts for five steps is the new normal. A call synchronises with the device once at
    most. ``check_spike.state_dict()`` and ``check_spike.load_state_dict(state)`` take the
    histories through a checkpoint.

    Args:
        *values: What to check. Such a value's name is its position, so all calls share its history.
        **named: More values to check. Each keyword has a history of its own.

    Raises:
        SpikeError: A value is far too high. The error says which.
        TypeError: A value is no single real number.
    """
    leaves = _single_values(finite.name_values(values, named))
    if not is_checked():
        return
    numbers = _read(finite.without_padding(leaves))
    if not numbers:
        return

    block = nesting.surround_of_checks()
    surround = block or watches.Surround()
    watch = surround.watch_for(numbers)
    for name, number in numbers.items():
        normal = watch.memory.normal_of(name)
        if normal is not None and number > normal.ceiling:
            # Count it now, since the program may catch the error before any block hears of it.
            watch.memory = watch.memory.after_spike([name], surround.max_skips)
            if watch.memory.is_empty and block is None:
                log_rise()
            error = error_for(normal, name, number)
            setattr(error, watches.NAME_ATTRIBUTE, name)
            notes.blame_if_losses(error, [dict(leaves).get(name)])
            raise error
    watch.memory = watch.memory.after_pass(numbers)


def error_for(normal: Normal, name: str, number: float) -> SpikeError:
    """A ``SpikeError`` that names this rank."""
    rank = targets.own_rank()
    message = printable(normal.describe(name, number))
    failure = Failure(rank, socket.gethostname(), SpikeError.__name__, message, traceback="")
    error = SpikeError(f"on rank {rank}, {message}", [failure])
    transients.note_height(error, number, normal.ceiling)
    return error


def _single_values(named_nests: list[tuple[str, object]]) -> list[tuple[str, Any]]:
    """The leaves of the nests. Raises ``TypeError`` unless each is one real number."""
    for name, nest in named_nests:
        if not finite.can_be_checked(nest):
            raise TypeError(
                "check_spike takes numbers, tensors of one element and nests of them, "
                f"but {name} is a {type(nest).__name__}."
            )
    leaves = list(walk.leaves(named_nests))
    for name, leaf in leaves:
        shape = tuple(getattr(leaf, "shape", ()))
        if math.prod(shape) != 1:
            raise TypeError(
                f"check_spike takes single numbers, but {name} has the shape {shape}. "
                "Give its mean, its norm or its maximum."
            )
        if "complex" in str(getattr(leaf, "dtype", type(leaf))):
            raise TypeError(f"check_spike takes real numbers, but {name} is complex. Give its abs.")
    # Of a DTensor, such as the norm of FSDP2's gradients, a rank may hold only a partial sum.
    return [
        (name, leaf.detach().full_tensor() if hasattr(leaf, "full_tensor") else leaf)
        for name, leaf in leaves
    ]


def _read(leaves: list[tuple[str, Any]]) -> dict[str, float]:
    """The finite values, by name. All tensors that are on a device are read together."""
    numbers: dict[str, float] = {}
    on_device = {}
    for name, leaf in leaves:
        if not walk.is_tensor(leaf):
            numbers[name] = float(leaf.item() if hasattr(leaf, "item") else leaf)
            continue
        tensor = leaf.detach()
        if tensor.is_cpu:
            numbers[name] = float(tensor.item())
        elif not tensor.is_meta:
            # Widen it, or reading it together with a narrower type could round it.
            on_device[name] = (tensor if tensor.dtype.itemsize == 8 else tensor.float()).reshape(())
    numbers.update(zip(on_device, map(float, finite.read([*on_device.values()])), strict=True))
    return {name: number for name, number in numbers.items() if math.isfinite(number)}
