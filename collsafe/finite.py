"""``check_finite``: find NaN and Inf in tensors, arrays and numbers, and say where they are.

Reading a value from a device makes the host wait for it. So the bad values of each tensor are
counted on its device, and all the counts are read together.
"""

from __future__ import annotations

import cmath
import decimal
import numbers
import socket
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from collsafe._batches import unchecked as checking
from collsafe._batches import walk
from collsafe._kept import notes
from collsafe._protocol.text import printable
from collsafe._step import targets
from collsafe._uneven import body
from collsafe.errors import Failure, NonFiniteError

_MAX_FLAWS_LISTED = 3


class Flaw(NamedTuple):
    """How many of the values in one tensor, array or number are NaN, and how many infinite."""

    name: str
    dtype: str
    size: int
    nans: int
    infs: int

    def __str__(self) -> str:
        counts = []
        if self.nans:
            counts.append(f"{self.nans} NaN")
        if self.infs:
            counts.append(f"{self.infs} Inf")
        noun = "value" if self.size == 1 else "values"
        return f"{self.name} ({self.dtype}) has {' and '.join(counts)} in {self.size} {noun}"


def check_finite(*values: object, **named: object) -> None:
    """Raise ``NonFiniteError`` if any value holds NaN or an infinity. Inside a block, that reaches
    every rank.

    A value is a tensor, an array, a number or None, or a nest of them in dicts, sequences,
    dataclasses and generators. Other things in a nest are passed over. Of a sharded tensor, this
    rank's shard is checked. A call synchronises with the device once at most. What comes from
    the padding of ``together`` is not checked.

    Args:
        *values: What to check.
        **named: More values to check. The error calls each by its keyword.

    Raises:
        NonFiniteError: A value is not finite. The error says which.
        TypeError: A value is of no kind that can be checked.
    """
    named_values = name_values(values, named)
    for name, value in named_values:
        if not can_be_checked(value):
            raise TypeError(
                "check_finite takes tensors, numbers and nests of them, "
                f"but {name} is a {type(value).__name__}. "
                "For a model, write check_finite(model.state_dict())."
            )

    if checking.is_checked():
        found_flaws = flaws(without_padding(named_values))
        if found_flaws:
            raise _error_about(named_values, found_flaws)


def _error_about(named_values: list[tuple[str, object]], found_flaws: list[Flaw]) -> NonFiniteError:
    error = error_for(_summarise(found_flaws))
    notes.blame_if_losses(error, [value for _, value in named_values])
    return error


def name_values(values: tuple[object, ...], named: dict[str, object]) -> list[tuple[str, object]]:
    """The arguments of a check, each with the name by which an error calls it."""
    if len(values) == 1:
        return [("the value", values[0]), *named.items()]
    return [*((f"value {index}", value) for index, value in enumerate(values)), *named.items()]


def can_be_checked(value: object) -> bool:
    return value is None or walk.is_numeric(value) or walk.children(value) is not None


def without_padding(named_nests: list[tuple[str, object]]) -> list[tuple[str, object]]:
    """Leave out values from padding. A NaN there is harmless, and must not fail the peers' step."""
    loop_body = body.running()
    if loop_body is None or not loop_body.turn.is_padding:
        return named_nests
    named_leaves = walk.leaves(named_nests)
    return [(name, leaf) for name, leaf in named_leaves if not loop_body.may_be_of_padding(leaf)]


def _summarise(found_flaws: list[Flaw]) -> str:
    summary = "; ".join(str(flaw) for flaw in found_flaws[:_MAX_FLAWS_LISTED])
    unlisted = len(found_flaws) - _MAX_FLAWS_LISTED
    if unlisted > 0:
        summary += f"; and so do {unlisted} more"
    return summary


def error_for(message: str, *marks: str) -> NonFiniteError:
    """A ``NonFiniteError`` that names this rank. Each mark becomes an attribute of it."""
    rank = targets.own_rank()
    message = printable(message)
    failure = Failure(rank, socket.gethostname(), NonFiniteError.__name__, message, traceback="")
    error = NonFiniteError(f"on rank {rank}, {message}", [failure])
    for mark in marks:
        setattr(error, mark, None)
    return error


def flaws(named_nests: Iterable[tuple[str, object]]) -> list[Flaw]:
    """A ``Flaw`` for each leaf of the nests that holds NaN or an infinity, in order."""
    candidates: list[Flaw] = []
    # By type of device, and then by index in ``candidates``: the counts that are still to be read.
    unread: dict[str, dict[int, Any]] = defaultdict(dict)

    for name, leaf in walk.leaves(named_nests):
        if walk.is_tensor(leaf):
            floats = floats_of(leaf)
            if floats is not None:
                unread[floats.device.type][len(candidates)] = _count_nan_and_finite(floats)
                dtype = str(leaf.dtype).removeprefix("torch.")
                candidates.append(Flaw(name, dtype, floats.numel(), nans=0, infs=0))
        elif hasattr(leaf, "dtype"):
            if leaf.dtype.kind in "fc":  # numpy's floating and complex types.
                candidates.append(_examine_array(name, leaf))
        elif not isinstance(leaf, numbers.Rational):  # Always finite, and may overflow a float.
            candidates.append(_examine_number(name, leaf))

    for counts_by_index in unread.values():
        counts = read(list(counts_by_index.values()))
        for index, (nans, finite) in zip(counts_by_index, counts, strict=True):
            candidate = candidates[index]
            candidates[index] = candidate._replace(nans=nans, infs=candidate.size - finite - nans)

    return [candidate for candidate in candidates if candidate.nans or candidate.infs]


def _examine_array(name: str, array: Any) -> Flaw:
    numpy = sys.modules["numpy"]
    nans = int(numpy.isnan(array).sum())
    finite = int(numpy.isfinite(array).sum())
    return Flaw(name, str(array.dtype), array.size, nans=nans, infs=array.size - finite - nans)


def _examine_number(name: str, number: Any) -> Flaw:
    if isinstance(number, decimal.Decimal):  # As a float, a large one would turn into Inf.
        type_name = "Decimal"
        is_nan = number.is_nan()
        is_inf = number.is_infinite()
    else:
        type_name = type(number).__name__
        is_nan = cmath.isnan(number)
        is_inf = cmath.isinf(number) and not is_nan  # A complex number can be both.
    return Flaw(name, type_name, size=1, nans=int(is_nan), infs=int(is_inf))


def _count_nan_and_finite(tensor: Any) -> Any:
    """The two counts as one tensor, which stays on the device."""
    nans = tensor.isnan().count_nonzero()
    finite = tensor.isfinite().count_nonzero()
    return sys.modules["torch"].stack([nans, finite])


def read(tensors: list[Any]) -> list[Any]:
    """The Python values of tensors that have one shape, at the cost of one synchronisation."""
    if not tensors:
        return []
    from collsafe._torch.device import transfers  # It imports torch.

    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    moved = [transfers.to_device(tensor, device) for tensor in tensors]
    return list(transfers.to_host(sys.modules["torch"].stack(moved)).tolist())


def floats_of(tensor: Any) -> Any:
    """This rank's values of the tensor, as a dense tensor that every kernel takes.

    Returns None if none of them can be NaN or Inf.
    """
    from collsafe._torch import survey  # It imports torch.

    torch = sys.modules["torch"]
    tensor = survey.local_shard(tensor).detach()
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if "float4" in str(tensor.dtype):  # float4 has no bit pattern for NaN or Inf.
        return None

    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested or tensor.layout is not torch.strided:
        # ``values()`` refuses a sparse COO tensor that is not coalesced.
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if not tensor.numel():
        return None

    # float8 lacks most kernels, so it is widened, which is exact. No other type is converted, since
    # narrowing a float64 would turn a large value into a false Inf.
    if tensor.dtype.itemsize == 1:
        return tensor.float()
    return tensor
