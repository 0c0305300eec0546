"""Operations between ranks, and the channels in which they are matched up."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol.text import name_ranks

ANY_SOURCE = -1
"""In place of a rank: a receive that takes a message from any sender."""
NOBODY = -2
"""In place of a rank, where an operation has no source, destination or root."""

NEW_GROUP = "new_group"
"""The kind of call that makes a process group. It is also the back end of such a call's channel."""
BLOCKING = (NEW_GROUP, "monitored_barrier_")
"""Kinds of call that wait for the peers before they return."""
BATCHED = "batched"
"""The option that marks a send or receive in a batch.

NCCL may carry batched messages on a different communicator from single ones.
"""
REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
"""The names of torch's ``ReduceOp``, by number."""

Spec = tuple[str, tuple[int, ...]]
"""A tensor's dtype and shape."""

_MAX_TENSORS_NAMED = 2
_MAX_MODULES_NAMED = 2

# The names that users know, for each kind of call where stripping underscores does not give it.
_FAMILIES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "sparse_allreduce": "sparse all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_coalesced",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_coalesced",
    "gather_into_tensor_": "gather",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "recv_any_source_": "recv",
}
_FAMILIES_OF_ANY_SIZE = ("all_to_all", "sparse all_reduce", "send", "recv")


class Channel(NamedTuple):
    """A sequence in which the n-th operation of one rank meets the n-th of the others.

    Collectives have a channel for each group and back end. Sends and receives have a channel for
    each pair of ranks and tag. An operation's index in its channel is its *position*.
    """

    group: str
    backend: str
    source: int = NOBODY
    destination: int = NOBODY
    tag: int = 0

    @property
    def point_to_point(self) -> bool:
        """Whether the channel carries sends and receives, and not collectives."""
        return self.destination != NOBODY


class Call(NamedTuple):
    """The arguments of an operation, as far as a stand-in needs them."""

    kind: str
    """Mostly the name of torch's ``c10d`` operator, such as ``allreduce_``."""
    device: str = "cpu"
    inputs: tuple[Spec, ...] = ()
    outputs: tuple[Spec, ...] = ()
    root: int = NOBODY
    reduction: int = 0
    """An index into ``REDUCTIONS``."""
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    options: tuple[str | float | tuple[int, ...] | None, ...] = ()
    """Further arguments, whose meaning depends on ``kind``."""
    no_stand_in: str = ""
    """Why the call cannot have a stand-in. Empty if it can."""


class Purpose(NamedTuple):
    """What a collective is for. This tells apart collectives of equal size in a sharded model."""

    modules: tuple[str, ...] = ()
    """The modules whose parameters the collective serves.

    Without a key, this is merely the module that was running, whose name may differ between ranks.
    """
    key: int = 0
    """A number that stands for the parameters gathered or reduced, or 0 if they are unknown.

    It is compared only between ranks that both have one.
    """


NO_PURPOSE = Purpose()


@dataclass(slots=True, eq=False)
class Op:
    """One rank's record of an operation that it issued. It is equal only to itself."""

    call: Call
    site: str = ""
    """The file and line of the user's code that issued it."""
    order: int = 0
    """Rises with every operation of the process, across channels. A batch's operations share it."""
    pending: bool = False
    """True while the operation is not known to have finished."""
    awaited: bool = False
    """Whether a thread has begun to wait for the operation."""
    queued: bool = False
    """Whether it runs on a device's stream, unseen by the host, and may feed later operations."""
    writes_state: bool = False
    """Whether the result lands in a parameter or in optimizer state."""
    in_backward: bool = False
    purpose: Purpose = NO_PURPOSE
    thread: str = ""
    """The name of the program's thread that issued it, unless that is the thread of the blocks."""


def family(call: Call) -> str:
    """The name by which users know the operation. All spellings of one operation share it."""
    return _FAMILIES.get(call.kind) or call.kind.strip("_")


def shared_specs(call: Call) -> tuple[Spec, ...]:
    """The tensors whose size every rank must agree on, leaving out those that may be uneven."""
    name = family(call)
    if name in _FAMILIES_OF_ANY_SIZE:
        return ()
    # With uneven parts, each rank's own part has its own size. The list of all parts is the same on
    # every rank.
    if call.kind == "allgather_" and len(set(call.outputs)) > 1:
        return call.outputs
    if call.kind == "reduce_scatter_" and len(set(call.inputs)) > 1:
        return call.inputs
    if name.startswith(("scatter", "reduce_scatter")):
        return call.outputs
    return call.inputs


def members_named(call: Call) -> tuple[int, ...]:
    """The ranks that a call of ``new_group`` names. Empty for any other, as for ``split_group``."""
    if call.kind == NEW_GROUP and call.options and isinstance(call.options[0], tuple):
        return call.options[0]
    return ()


@functools.lru_cache(maxsize=4096)
def signature(call: Call) -> int:
    """A positive number that is equal for calls that match, on every rank.

    Tensors count by their dtype and number of elements, and not by their shape.
    """
    name = family(call)
    if name in ("send", "recv"):
        return 1  # A send matches a receive.
    sizes = [(dtype, math.prod(shape)) for dtype, shape in shared_specs(call)]
    dtypes = sorted({dtype for dtype, _ in call.inputs + call.outputs})
    return 1 + zlib.crc32(repr((name, sizes, dtypes, call.root, call.reduction)).encode())


def describe(op: Op, others: Iterable[Op] = ()) -> str:
    """The operation in words, such as ``all_reduce(float32[4, 2], op=MAX)``.

    ``others`` are the operations that are shown beside ``op``. The modules that set ``op`` apart
    from them are named first.
    """
    name = family(op.call)
    arguments = _describe_arguments(op.call)
    modules = op.purpose.modules
    in_thread = f" in the thread {op.thread!r}" if op.thread else ""
    if op.purpose.key and modules:
        return f"{name} of {_name_modules(modules, others)} ({arguments}){in_thread}"
    origin = "".join(f" from `{module}`" for module in modules)
    return f"{name}({arguments}){origin}{in_thread}"


def _describe_arguments(call: Call) -> str:
    if members_named(call):
        return name_ranks(members_named(call))
    specs = shared_specs(call) or call.inputs or call.outputs
    parts = [f"{dtype}{list(shape)}" for dtype, shape in specs[:_MAX_TENSORS_NAMED]]
    if len(specs) > _MAX_TENSORS_NAMED:
        parts.append(f"{len(specs) - _MAX_TENSORS_NAMED} more")
    if call.root != NOBODY:
        parts.append(f"root={call.root}")
    if 0 < call.reduction < len(REDUCTIONS):
        parts.append(f"op={REDUCTIONS[call.reduction]}")
    return ", ".join(parts)


def _name_modules(modules: tuple[str, ...], others: Iterable[Op]) -> str:
    """Name a few of ``modules``, preferring those that not all of ``others`` serve too."""
    served_by_others = [set(other.purpose.modules) for other in others]

    def is_common(module: str) -> bool:
        return all(module in served for served in served_by_others)

    named = sorted(modules, key=is_common)[:_MAX_MODULES_NAMED]
    text = ", ".join(f"`{module}`" for module in named)
    if len(modules) > len(named):
        text += f" and {len(modules) - len(named)} more"
    return text
