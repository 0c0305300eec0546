"""Take back the sends and receives of a failed block, so that no later receive gets one of its messages."""

from __future__ import annotations

import contextlib
import functools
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
                until(functools.partial(MPI.Request.Test, request))


def drain(mail: Mail, team: Line, lines: Sequence[Line], until: Until) -> str:
    """All ranks of ``team`` call it, once none has a receive open. Returns what cannot be put right, if anything.

    Each sender follows its messages with a marker on the same tag, and MPI keeps those in order. So the receiver needs
    no count of what it has taken.
    """
    marker = secrets.token_hex(16)
    counts: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    sent = [key for key in mail.sent if key[0].members[key[1]] in team.span and not key[0].is_leaving]
    for line, to, tag in sent:
        counts[line.members[to]].append((line.id, tag, mail.sent[line, to, tag]))
    by_id = {line.id: line for line in lines if not line.is_leaving}
    due = [
        (by_id[line_id], rank, tag, count, note.marker.encode())
        for rank, note in _exchange(team, {rank: Sent(marker, tuple(each)) for rank, each in counts.items()}, until)
        for line_id, tag, count in note.counts
        if line_id in by_id
    ]
    problem = ""
    for line, rank, tag, *_ in due:
        sources, tags = (MPI.ANY_SOURCE, line.members.index(rank)), (MPI.ANY_TAG, tag)
        if any(request and source in sources and wanted in tags for source, wanted, request in line.receives):
            problem = f"a receive from before the block may have taken a message that rank {rank} sent inside it"
    if team.maximum(bool(problem), lambda request: until(request.Test)):
        return problem  # That receive would take a marker too.
    requests = [request for line, to, request in mail.sends if line.members[to] in team.span]
    requests += [line.public.Isend([marker.encode(), MPI.BYTE], to, tag) for line, to, tag in sent]
    for line, rank, tag, count, theirs in due:
        if _discard(line, rank, tag, theirs, until) > count:
            problem = f"a message that rank {rank} sent with tag {tag} before the block was lost with the block's own"
    for request in requests:
        until(functools.partial(MPI.Request.Test, request))
    return problem


def _exchange(team: Line, notes: dict[int, Sent], until: Until) -> list[tuple[int, Sent]]:
    """Send these by rank, and return those that the others have for this one."""
    senders = team.reduce([int(rank in notes) for rank in team.members], MPI.SUM, lambda request: until(request.Test))
    requests = [
        team.private.Isend([wire.encode(notes[rank]), MPI.BYTE], index, NOTES)
        for index, rank in enumerate(team.members)
        if rank in notes
    ]
    found = []
    for _ in range(senders[team.index]):
        until(lambda: team.private.Iprobe(MPI.ANY_SOURCE, NOTES))
        index, data = team.take(NOTES) or (0, b"")
        found.append((team.members[index], wire.decode(data, Sent)))
    until(lambda: MPI.Request.Testall(requests))
    return found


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
