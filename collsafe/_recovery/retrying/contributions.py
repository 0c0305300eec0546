"""What one rank has put into the operations of a step, and how that differs between two runs.

A reduction mixes one rank's bad gradient into those of all ranks, and overwrites the evidence. So
the length of each input is taken just before its operation. The lengths stay on the device, and are
read only after a fault that did not come again.

This module imports torch only inside functions.
"""

from __future__ import annotations

import enum
import math
import sys
import threading
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from collsafe._protocol.ops import NOBODY, Call
from collsafe._runtime import contacts
from collsafe._runtime.cpython import frames

__protected__ = True
__may_wait_for_device__ = True

_NOISE = 0.02
"""Kernels that are not deterministic change a length by far less than this share."""
_GROSS_FACTOR = 4.0


class Difference(enum.IntEnum):
    """How a value of the failed run differs from the same value of the run that passed."""

    NONE = 0
    SLIGHT = 1
    """More than noise, but the program or its arithmetic may explain it."""
    GROSS = 2


def difference(failed: float, passed: float, may_overflow: bool) -> Difference:
    """With ``may_overflow``, as in float16, noise is enough to turn a value into NaN or Inf."""
    if not math.isfinite(passed):
        return Difference.SLIGHT if math.isfinite(failed) else Difference.NONE
    if not math.isfinite(failed):
        return Difference.SLIGHT if may_overflow else Difference.GROSS
    if math.isclose(failed, passed, rel_tol=_NOISE):
        return Difference.NONE
    if 0 < _GROSS_FACTOR * abs(passed) < abs(failed):
        return Difference.GROSS
    return Difference.SLIGHT


class _Operation(NamedTuple):
    group: tuple[int, ...]
    call: Call | None
    receives: bool
    is_collective: bool
    lengths: list[Any]
    """A tensor of one value for each input that holds floats."""


class Contribution(NamedTuple):
    """One operation of the failed run."""

    group: tuple[int, ...]
    """The ranks of its process group."""
    position: int | None
    """Its number among the group's collectives. None for a send, a receive or a call of MPI."""
    receives: bool
    """Whether it has brought values from other ranks to this one."""
    has_floats: bool
    reduces: bool
    difference: Difference
    """That of this rank's input."""


class Contributions(contacts.Listener):
    """The operations of one run, in order. The run may be spread over several blocks."""

    def __init__(self) -> None:
        self._operations: list[_Operation] = []
        self._thread = threading.get_ident()

    def before_contact(self) -> None:
        # MPI does not say what it exchanges, so all that follows may come from any rank.
        if "mpi4py.MPI" in sys.modules:
            self._operations.append(_Operation((), None, True, False, []))

    def before_operation(self, ranks: tuple[int, ...], request: Any) -> None:
        is_steps_thread = threading.get_ident() == self._thread
        if not (is_steps_thread or frames.is_native(threading.current_thread())):
            return
        receives = bool(request.written)
        is_collective = request.peer == NOBODY
        # The input of a rank that only receives is a buffer, which may hold anything.
        only_receives = receives and (request.call.kind == "broadcast_" or not is_collective)
        lengths = [] if only_receives else _lengths_of(request.inputs)
        self._operations.append(_Operation(ranks, request.call, receives, is_collective, lengths))

    def groups(self) -> set[tuple[int, ...]]:
        return {operation.group for operation in self._operations if operation.is_collective}

    def compared_with(self, passed: Contributions, may_overflow: bool) -> list[Contribution]:
        """This run's operations, each compared with its like in ``passed``. It reads the device."""
        # A wrapper may set itself up in only one of the runs, so the runs are matched call by call.
        passed_lengths = passed._lengths_by_call()
        differences = {
            like: iter(_differences(lengths, passed_lengths.get(like, []), may_overflow))
            for like, lengths in self._lengths_by_call().items()
        }

        contributions = []
        counts: Counter[tuple[int, ...]] = Counter()
        for group, call, receives, is_collective, lengths in self._operations:
            found = next(differences[group, call])
            position = counts[group] if is_collective else None
            counts[group] += is_collective
            reduces = call is not None and "reduce" in call.kind
            contribution = Contribution(group, position, receives, bool(lengths), reduces, found)
            contributions.append(contribution)
        return contributions

    def _lengths_by_call(self) -> dict[object, list[float]]:
        """By group and call: for each such operation, the length of all its inputs together."""
        tensors = [length for operation in self._operations for length in operation.lengths]
        values = iter(_read(tensors))
        lengths: dict[object, list[float]] = defaultdict(list)
        for operation in self._operations:
            length = math.hypot(*[next(values) for _ in operation.lengths])
            lengths[operation.group, operation.call].append(length)
        return lengths


def _differences(failed: list[float], passed: list[float], may_overflow: bool) -> list[Difference]:
    """The difference of each length in ``failed``. Both lists are those of one kind of call."""
    if len(failed) <= len(passed):
        return [difference(*pair, may_overflow) for pair in zip(failed, passed, strict=False)]
    # The rerun has left some out, as it does with the logs of a window's earlier batches. It is not
    # known which, so only a length that is not finite can be told from all of those that are left.
    if not passed:
        return [Difference.NONE] * len(failed)
    total = sum(passed)
    return [
        Difference.NONE if math.isfinite(length) else difference(length, total, may_overflow)
        for length in failed
    ]


def _read(tensors: list[Any]) -> list[float]:
    if not tensors:
        return []
    from collsafe._step.checking.sketches import on_host

    return list(map(float, on_host(tensors)))


def _lengths_of(tensors: list[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    lengths = []
    for tensor in tensors:
        # The norm has no kernel for floats of 8 bits or fewer.
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            continue
        values = tensor.detach()
        if values.is_sparse:
            values = values._values()
        dtype = torch.promote_types(values.dtype, torch.float32)
        lengths.append(torch.linalg.vector_norm(values, dtype=dtype))
    return lengths
