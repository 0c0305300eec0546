"""A communicator that, inside a block, votes ahead of each collective and can be interrupted in a send or receive."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ... import _hooks, _settings
from ..._protocol import ballots
from . import session
from .strand import Mail, OpenBlock, Wait
from .team import MpiTeam, team_for

COLLECTIVES = (
    *("Barrier", "Bcast", "Gather", "Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv", "Alltoall"),
    *("Alltoallv", "Alltoallw", "Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block", "Scan", "Exscan"),
    *("Neighbor_allgather", "Neighbor_allgatherv", "Neighbor_alltoall", "Neighbor_alltoallv", "Neighbor_alltoallw"),
    *("barrier", "bcast", "gather", "scatter", "allgather", "alltoall", "reduce", "allreduce", "scan", "exscan"),
    *("neighbor_allgather", "neighbor_alltoall"),
)
MAKERS = (
    *("Dup", "Dup_with_info", "Clone", "Split", "Split_type", "Create", "Sub"),
    *("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"),
)
_SAME_SIZE = {"Bcast": "buf", **dict.fromkeys(("Allreduce", "Allgather", "Alltoall", "Scan"), "recvbuf")}
_NON_BLOCKING = (*(f"I{name.lower()}" for name in COLLECTIVES if name[0].isupper()), "Idup", "Idup_with_info")
_SENDS = {"Send": "Isend", "Ssend": "Issend", "Rsend": "Irsend", "Bsend": "Ibsend"}
_SENDS |= {"send": "isend", "ssend": "issend", "bsend": "ibsend"}
_ANY = MPI.ANY_SOURCE
_KEEP_REQUESTS = 256

Method = Callable[..., Any]


def guard(comm: Any) -> Any:
    team = team_for(comm)
    if isinstance(team, MpiTeam):
        team.connect(_settings.default_timeout())
    if isinstance(comm, _Guarded):
        guarded = comm
    else:
        base: Any = type(comm) if isinstance(comm, MPI.Intracomm) else MPI.Intracomm
        guarded = _guarded_class(base)(comm)
    guarded._team = team if isinstance(team, MpiTeam) else None
    return guarded


class _Guarded:
    _team: MpiTeam | None = None

    def _active(self) -> MpiTeam | None:
        """The team, if the calling thread is in a block."""
        team = self._team
        if team is None or not team.session.strand.stack or team.session.strand.ident != threading.get_ident():
            return None
        return None if team.line.is_leaving or session.is_forked() else team


@functools.cache
def _guarded_class(base: type[Any]) -> type[Any]:
    wrappers: dict[str, Callable[[Method], Method]] = {
        **dict.fromkeys((*COLLECTIVES, "Free"), _collective),
        **dict.fromkeys(MAKERS, lambda plain: _maker(_collective(plain))),
        **dict.fromkeys(_NON_BLOCKING, _non_blocking),
        **{name: functools.partial(_send, getattr(base, start)) for name, start in _SENDS.items()},
        **dict.fromkeys(_SENDS.values(), _begin_send),
        **dict.fromkeys(("Irecv", "irecv"), _begin_receive),
        **dict.fromkeys(("Recv", "recv", "Probe", "probe", "Mprobe", "mprobe"), _receive),
        **dict.fromkeys(("Sendrecv_replace", "Isendrecv", "Isendrecv_replace"), _counted),
        "Create_group": _maker,
        "Sendrecv": lambda plain: _exchange(plain, "Isend", "Recv"),
        "sendrecv": lambda plain: _exchange(plain, "isend", "recv"),
    }
    methods: dict[str, Method] = {
        name: functools.wraps(plain)(wrap(plain))
        for name, wrap in wrappers.items()
        if (plain := getattr(base, name, None)) is not None
    }
    # It is pickled and copied as the communicator that it guards.
    methods["__reduce__"] = lambda self: (base, (MPI.Intracomm(self),))
    return type(f"Guarded{base.__name__}", (base, _Guarded), {**methods, "__module__": "collsafe"})


def _argument(plain: Method, name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Finds an argument of a method, without the cost of binding them all."""
    parameters = dict(list(inspect.signature(plain).parameters.items())[1:])
    if name not in parameters:
        return lambda args, kwargs: None
    index, default = list(parameters).index(name), parameters[name].default
    return lambda args, kwargs: args[index] if index < len(args) else kwargs.get(name, default)


# Collectives


@functools.lru_cache(maxsize=1024)
def _describe(name: str, root: object, size: str) -> tuple[str, int]:
    text = f"{name}({', '.join(filter(None, [size, '' if root is None else f'root={root}']))})"
    return text, ballots.subject(text)


def _size_of(buffer: Any) -> str:
    with contextlib.suppress(Exception):
        if not isinstance(buffer, list | tuple):
            return f"{MPI.buffer(buffer).nbytes} bytes"
    return ""


def _collective(plain: Method) -> Method:
    name = plain.__name__
    root_of, buffer_of = _argument(plain, "root"), _argument(plain, _SAME_SIZE.get(name, ""))

    def call(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        team = self._active()
        cover = None if team is None else team.session.strand.covering(team.line)
        if team is None or cover is None:
            return plain(self, *args, **kwargs)
        own, line, strand = team.session, team.line, team.session.strand
        size = _size_of(buffer_of(args, kwargs)) if cover.block.strict else ""
        root = root_of(args, kwargs)
        operation, subject = _describe(name, None if root is None else int(root), size)
        strand.moves += 1
        is_stopped = strand.trouble or own.fatal is not None
        if is_stopped or not team.vote(subject, cover.height, Wait(ballots.VOTE, line, operation)):
            team.unwind(f"waiting in {operation}")
        strand.wait = Wait(ballots.COLLECTIVE, line, operation)
        try:
            result = plain(self, *args, **kwargs)
        except Exception:
            line.unvoted, strand.broke_off = line.unvoted + 1, True
            raise
        finally:
            strand.wait = None
        if strand.deferred is not None:
            deferred, strand.deferred = strand.deferred, None
            raise deferred
        return result

    def spied(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        if _hooks.around_mpi is None or name not in COLLECTIVES:
            return call(self, *args, **kwargs)
        return _hooks.around_mpi(functools.partial(call, self), args, kwargs)

    return spied


def _maker(plain: Method) -> Method:
    def call(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        made = plain(self, *args, **kwargs)
        return guard(made) if made else made

    return call


def _non_blocking(plain: Method) -> Method:
    """It gets no vote, since a program may count on its returning before the others have come."""

    def call(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        team = self._active()
        if team is not None:
            _check(team, _ANY, plain.__name__)
        request = plain(self, *args, **kwargs)
        if self._team is not None:
            self._team.line.unvoted += 1
        return _Request.of(request, self, _ANY) if team and isinstance(request, MPI.Request) else request

    return call


# Sends and receives


def _check(team: MpiTeam, peer: int, operation: str) -> None:
    """Unwind if a block that this rank and ``peer`` are in has failed."""
    own, strand = team.session, team.session.strand
    own.monitor.read_letters()
    for each in strand.stack:
        line = each.line
        is_next = (line.stop.number, line.stop.height) == (line.count + 1, each.height)
        if is_next and (peer == _ANY or team.line.members[peer] in line.span):
            strand.trouble = max(strand.trouble, each.height)
    if strand.trouble or own.fatal is not None:
        team.unwind(f"waiting in {operation}")


def _await(team: MpiTeam, done: Callable[[], object], awaits: str, peer: int, operation: str) -> None:
    needs = () if peer == _ANY else (team.line.members[peer],)
    operation += f"(rank {needs[0]})" if needs else "()"
    team.session.strand.moves += 1
    if team.session.strand.trouble:
        team.unwind(operation)
    team.session.wait(done, Wait(awaits, team.line, operation, needs), lambda: _check(team, peer, operation))


def _with_peer(comm: Any, peer: Any) -> MpiTeam | None:
    """PROC_NULL and what is no rank at all are for MPI to deal with."""
    team: MpiTeam | None = comm._active()
    is_rank = team is not None and hasattr(peer, "__index__") and (peer == _ANY or 0 <= peer < len(team.ranks))
    return team if is_rank else None


def _mail(team: MpiTeam) -> Mail:
    top: OpenBlock = team.session.strand.stack[-1]
    mail = top.mail = top.mail or Mail()
    for requests in (mail.sends, mail.receives):
        if requests and len(requests) % _KEEP_REQUESTS == 0:
            requests[:] = [each for each in requests if each[2]]
    return mail


class _Request(MPI.Request):
    _comm: _Guarded | None = None
    _peer = _ANY

    @classmethod
    def of(cls, request: MPI.Request, comm: _Guarded, peer: int) -> _Request:
        own = cls(request)
        own._comm, own._peer = comm, peer
        return own

    def _await_completion(self, operation: str) -> None:
        team = None if self._comm is None else self._comm._active()
        if team is not None:
            _await(team, self.Get_status, ballots.TRANSFER, self._peer, operation)

    def Wait(self, status: MPI.Status | None = None) -> Any:
        self._await_completion("Wait")
        return super().Wait(status)

    def wait(self, status: MPI.Status | None = None) -> Any:
        self._await_completion("wait")
        return super().wait(status)


def _begin_send(plain: Method) -> Method:
    destination_of, tag_of = _argument(plain, "dest"), _argument(plain, "tag")

    def call(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        to = destination_of(args, kwargs)
        if (team := _with_peer(self, to)) is None:
            return plain(self, *args, **kwargs)
        if team.session.strand.trouble:
            team.unwind(plain.__name__)
        request, mail = _Request.of(plain(self, *args, **kwargs), self, to), _mail(team)
        mail.sent[team.line, int(to), int(tag_of(args, kwargs))] += 1
        mail.sends.append((team.line, to, request))
        return request

    return call


def _send(start: Method, plain: Method) -> Method:
    destination_of, begin = _argument(plain, "dest"), _begin_send(start)

    def call(self: _Guarded, *args: Any, **kwargs: Any) -> None:
        if _with_peer(self, destination_of(args, kwargs)) is None:
            plain(self, *args, **kwargs)
        else:
            request = begin(self, *args, **kwargs)
            request._await_completion(plain.__name__)
            MPI.Request.Wait(request)

    return call


def _counted(plain: Method) -> Method:
    """It cannot be interrupted, but what it sent can be taken back."""
    destination_of, tag_of = _argument(plain, "dest"), _argument(plain, "sendtag")

    def call(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        result, to = plain(self, *args, **kwargs), destination_of(args, kwargs)
        if (team := _with_peer(self, to)) is not None:
            _mail(team).sent[team.line, int(to), int(tag_of(args, kwargs))] += 1
        return result

    return call


def _begin_receive(plain: Method) -> Method:
    source_of = _argument(plain, "source")

    def call(self: _Guarded, *args: Any, **kwargs: Any) -> Any:
        request, source = plain(self, *args, **kwargs), source_of(args, kwargs)
        if (team := _with_peer(self, source)) is not None:
            request = _Request.of(request, self, source)
            _mail(team).receives.append((team.line, source, request))
        return request

    return call


def _receive(plain: Method) -> Method:
    """Waits until the message is there, so that the call itself will not."""
    source_of, tag_of = _argument(plain, "source"), _argument(plain, "tag")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        source, tag = source_of(args, kwargs), tag_of(args, kwargs)
        if (team := _with_peer(self, source)) is not None:
            _await(team, lambda: self.Iprobe(source, tag), ballots.MESSAGE, source, plain.__name__)
        return plain(self, *args, **kwargs)

    return call


def _exchange(plain: Method, send: str, receive: str) -> Method:
    signature = inspect.signature(plain)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._active() is None:
            return plain(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        request = getattr(self, send)(*bound.args[1:4])
        result = getattr(self, receive)(*bound.args[4:])
        request.Wait()
        return result

    return call
