"""Take back the sends and receives of a failed block, so that no later receive gets one of its messages."""

from __future__ import annotations

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence

from mpi4py import MPI

from ..._protocol import wire
from ..._protocol.ballots import Sent
from .line import NOTES, Line
from .strand import Mail

Until = Callable[[Callable[[], object]], None]


def merge(inner: Mail, outer: Mail) -> None:
    outer.sent.update(inner.sent)
    outer.sends += [each for each in inner.sends if each[2]]
    outer.receives += [each for each in inner.receives if each[2]]


def cancel_receives(mail: Mail, team: Line, until: Until) -> None:
    for line, source, request in mail.receives:
        if request and (source == MPI.ANY_SOURCE or line.members[source] in team.span):
            request.Cancel()
            with contextlib.suppress(MPI.Exception):  # Truncated, for one.
                until(lambda: MPI.Request.Test(request))  # noqa: B023


def drain(mail: Mail, team: Line, lines: Sequence[Line], until: Until) -> str:
    """All ranks of ``team`` call it, once none has a receive open. Returns what cannot be put right, if anything.

    Each sender follows its messages with a marker on the same tag, and MPI keeps those in order. So the receiver needs
    no count of what it has taken.
    """
    marker = secrets.token_hex(16)
    counts: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    requests = [request for line, to, request in mail.sends if line.members[to] in team.span]
    for (line, to, tag), count in mail.sent.items():
        if line.members[to] in team.span and not line.is_leaving:
            counts[line.members[to]].append((line.id, tag, count))
            requests.append(line.public.Isend([marker.encode(), MPI.BYTE], to, tag))
    for index, rank in enumerate(team.members):
        if rank in counts:
            note = wire.encode(Sent(marker, tuple(counts[rank])))
            requests.append(team.private.Isend([note, MPI.BYTE], index, NOTES))
    senders = team.reduce([int(rank in counts) for rank in team.members], MPI.SUM, lambda request: until(request.Test))
    by_id = {line.id: line for line in lines if not line.is_leaving}
    problem = ""
    for _ in range(senders[team.index]):
        until(lambda: team.private.Iprobe(MPI.ANY_SOURCE, NOTES))
        index, data = team.take(NOTES) or (0, b"")
        sent, rank = wire.decode(data, Sent), team.members[index]
        for line_id, tag, count in sent.counts:
            if line_id in by_id and _discard(by_id[line_id], rank, tag, sent.marker.encode(), until) > count:
                problem = (
                    f"a message that rank {rank} sent with tag {tag} before the block was lost with the block's own"
                )
    for request in requests:
        until(lambda: MPI.Request.Test(request))  # noqa: B023
    return problem


def _discard(line: Line, rank: int, tag: int, marker: bytes, until: Until) -> int:
    """Returns how many messages came before the marker."""
    source, status, count = line.members.index(rank), MPI.Status(), 0
    while True:
        until(lambda: line.public.Iprobe(source, tag, status))
        data = bytearray(status.Get_count(MPI.BYTE))
        until(line.public.Irecv([data, MPI.BYTE], source, tag).Test)
        if data == marker:
            return count
        count += 1
