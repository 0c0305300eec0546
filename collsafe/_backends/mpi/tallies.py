"""Under ``collsafe run``: count the calls on plain communicators, so that a deadlock can be proved.

From outside, a rank in a large transfer looks just like one that waits in vain. Counts tell them
apart: whether a peer has begun the collective that this rank is in, and whether any message is on
its way. So the methods of mpi4py's classes get wrappers that only count, and pass the call on.

The counts ignore tags, and take communicators with the same members for one. Wherever they cannot
tell, as once a rank has used a non-blocking receive, they prove nothing.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from mpi4py import MPI

from collsafe._protocol import ballots
from collsafe._protocol.messages.letters import Awaits, Counts
from collsafe._runtime import patches
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.c_api import set_on_c_class

# The user's call runs beneath this module's code, and an interrupt must land as soon as it returns.
__protected__ = False
__wraps_mpi__ = True

_Method = Callable[..., Any]

_ON_BUFFERS = ("Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoallw", "Reduce_scatter")
_ON_BOTH = ("Barrier", "Bcast", "Gather", "Scatter", "Allgather", "Alltoall", "Reduce", "Allreduce")
_COLLECTIVES = (
    *_ON_BUFFERS,
    *_ON_BOTH,
    *(name.lower() for name in _ON_BOTH),
    *("Reduce_scatter_block", "Scan", "scan", "Exscan", "exscan"),
    *("Dup", "Clone", "Split", "Split_type", "Create"),
)
_BLOCKING_SENDS = ("Send", "send", "Ssend", "ssend", "Rsend")
_OTHER_SENDS = (
    "Bsend",
    "bsend",
    "Isend",
    "isend",
    "Issend",
    "issend",
    "Ibsend",
    "ibsend",
    "Irsend",
)
_BLOCKING_RECEIVES = ("Recv", "recv")
_OTHER_RECEIVES = ("Irecv", "irecv", "Mprobe", "mprobe", "Improbe", "improbe")
_UNCOUNTED = (
    *("Sendrecv", "sendrecv", "Sendrecv_replace", "Isendrecv", "Isendrecv_replace"),
    *("Send_init", "Ssend_init", "Bsend_init", "Rsend_init", "Psend_init"),
    *("Recv_init", "Precv_init"),
)
"""After one of these, a message may be on its way that no count shows."""


@dataclass(eq=False, slots=True)
class _Tally:
    """What this rank has done on the communicators with certain members."""

    members: tuple[int, ...]
    """Their ranks in ``COMM_WORLD``, by index. Empty if calls on them are not counted."""
    collectives: int = 0
    sends: collections.Counter[int] = field(default_factory=collections.Counter)
    """By the index of the destination."""
    receives: int = 0
    """The blocking ones that have returned."""
    has_other_receives: bool = False
    has_uncounted: bool = False

    @property
    def id(self) -> int:
        return ballots.subject(f"plain {self.members}")


class PlainCall(NamedTuple):
    """A blocking call on a plain communicator."""

    name: str
    awaits: Awaits
    tally_id: int
    needs: tuple[int, ...]
    """The ranks that take part, or those that could send or receive the message."""


_IGNORED = _Tally(())
_tallies: dict[tuple[int, ...], _Tally] = {}
_keyval = MPI.KEYVAL_INVALID
"""The key of the attribute in which a communicator keeps its tally."""
_world: MPI.Comm | None = None
_world_tally = _IGNORED


def install() -> None:
    """Count from now on. All ranks must call this at one point of the program."""
    global _keyval, _world, _world_tally
    if not patches.is_new(patches.Patch.MPI_CALLS):
        return
    _keyval = MPI.Comm.Create_keyval()
    _world_tally = _tally_of(MPI.COMM_WORLD)
    _world = MPI.COMM_WORLD
    wrappers: dict[tuple[str, ...], Callable[[_Method], _Method]] = {
        _COLLECTIVES: _counting_collective,
        _BLOCKING_SENDS + _OTHER_SENDS: _counting_send,
        _BLOCKING_RECEIVES: _counting_receive,
        _OTHER_RECEIVES: functools.partial(_flagging, flag="has_other_receives"),
        _UNCOUNTED: functools.partial(_flagging, flag="has_uncounted"),
    }
    for names, wrap in wrappers.items():
        for name in names:
            _replace(name, wrap)


def _replace(name: str, wrap: Callable[[_Method], _Method]) -> None:
    for owner in (MPI.Comm, MPI.Intracomm):
        method = vars(owner).get(name)
        if method is not None:
            set_on_c_class(owner, name, functools.wraps(method)(wrap(method)))
            undo = functools.partial(set_on_c_class, owner, name, method)
            patches.on_removal(patches.Patch.MPI_CALLS, (owner, name), undo)


def ignore(comm: MPI.Comm) -> None:
    """Leave one of collsafe's own communicators out of the counts."""
    if _world is not None:
        comm.Set_attr(_keyval, _IGNORED)


def _tally_of(comm: MPI.Comm) -> _Tally:
    if comm is _world:
        return _world_tally
    if not isinstance(comm, MPI.Intracomm) or not comm:
        return _IGNORED
    tally: Any = comm.Get_attr(_keyval)
    if tally is None:
        members = _members_of(comm)
        tally = _tallies.setdefault(members, _Tally(members)) if members else _IGNORED
        comm.Set_attr(_keyval, tally)
    return tally  # type: ignore[no-any-return]


def _members_of(comm: MPI.Comm) -> tuple[int, ...]:
    """Empty if some member is not in ``COMM_WORLD``."""
    group = comm.Get_group()
    world_group = MPI.COMM_WORLD.Get_group()
    members = tuple(group.Translate_ranks(None, world_group))
    group.Free()
    world_group.Free()
    return () if MPI.UNDEFINED in members else members


# The wrappers. ``call_in`` reads their variables, which spares each call any further bookkeeping.


def _counting_collective(method: _Method) -> _Method:
    def collective(self: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
        tally = _tally_of(self)
        tally.collectives += 1
        return method(self, *args, **kwargs)

    return collective


def _counting_send(method: _Method) -> _Method:
    def send(self: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
        tally = _tally_of(self)
        peer = args[1] if len(args) > 1 else kwargs.get("dest")
        try:
            tally.sends[peer.__index__()] += 1  # type: ignore[union-attr]
        except (AttributeError, TypeError):
            tally.has_uncounted = True  # Let mpi4py judge the argument.
        return method(self, *args, **kwargs)

    return send


def _counting_receive(method: _Method) -> _Method:
    def receive(self: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
        tally = _tally_of(self)
        peer = args[1] if len(args) > 1 else kwargs.get("source", MPI.ANY_SOURCE)
        message = method(self, *args, **kwargs)
        if peer != MPI.PROC_NULL:
            tally.receives += 1
        return message

    return receive


def _flagging(method: _Method, flag: str) -> _Method:
    def flagged(self: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
        setattr(_tally_of(self), flag, True)
        return method(self, *args, **kwargs)

    return flagged


# For the monitor


def call_in(frame: FrameType | None) -> PlainCall | None:
    """The blocking call that a thread with this innermost frame is making, if it is counted."""
    if frame is None or frame.f_globals is not globals():
        return None
    variables: dict[str, Any] = frames.variables(frame)
    tally = variables.get("tally", _IGNORED)
    name = getattr(variables.get("method"), "__name__", "")
    if not tally.members:
        return None
    if name in _COLLECTIVES:
        return PlainCall(name, Awaits.PLAIN_COLLECTIVE, tally.id, tally.members)

    peer = variables.get("peer")
    is_rank = isinstance(peer, int) and 0 <= peer < len(tally.members)
    peers = (tally.members[peer],) if is_rank else tally.members
    if name in _BLOCKING_RECEIVES:
        return PlainCall(name, Awaits.PLAIN_RECEIVE, tally.id, peers)
    if name in _BLOCKING_SENDS and is_rank:
        return PlainCall(name, Awaits.PLAIN_SEND, tally.id, peers)
    return None


def counts() -> tuple[Counts, ...]:
    """What this rank has done so far, for its peers."""
    return tuple(
        Counts(
            tally.id,
            tally.collectives,
            sends=tuple(
                (tally.members[index], count)
                for index, count in tally.sends.copy().items()
                if 0 <= index < len(tally.members)
            ),
            receives=tally.receives,
            has_other_receives=tally.has_other_receives,
            has_uncounted=tally.has_uncounted,
        )
        for tally in list(_tallies.values())
    )
