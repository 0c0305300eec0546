"""What a monitor can see of the thread that runs its team's blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING

from ..._protocol.messages import Answer
from ..._protocol.ops import Channel, Op, describe
from .. import frames
from ..clock import AwakeClock
from . import internals

if TYPE_CHECKING:
    from .team import StoreTeam

_WAITS = frozenset({"wait", "wait_all", "wait_tensor"})
_DEVICE_WAITS = frozenset({"item", "tolist", "cpu", "synchronize", "_cuda_synchronize"})
_OPS_IN_ANSWER = 64


def blocked_on(team: StoreTeam, frame: FrameType | None) -> list[tuple[Channel, Op]]:
    """The operations of which the thread is waiting for at least one. Call it with the session's lock."""
    strand = team.strand
    if strand.flight is not None:
        return [(strand.flight.channel, strand.flight.op)]
    # Waits that begin in C++ are known only by the name of the call that the thread is in.
    names = frames.names_on_line(frame)
    if internals.BACKWARD not in names and not names & (_WAITS | _DEVICE_WAITS):
        return []
    team.session.flights.prune()
    flights = [flight for flight in team.session.flights if team.ledger in flight.ledgers]
    if internals.BACKWARD in names:
        flights = [flight for flight in flights if flight.in_backward or flight.op.awaited][-1:]
    elif names & _WAITS:
        flights = [flight for flight in flights if not flight.channel.point_to_point]
    else:
        queued = strand.last_queued
        return [queued] if queued and team.ledger.position(*queued) is not None else []
    return [(flight.channel, flight.op) for flight in flights]


@dataclass(frozen=True)
class Sight:
    state: str
    idle: float
    still: float
    timeout: float
    """That of the innermost block. Infinite outside blocks, unless the whole program is being watched."""
    watched: bool
    ops: list[tuple[Channel, Op]]


class Lookout:
    def __init__(self, team: StoreTeam) -> None:
        self._team = team
        self.clock = AwakeClock()
        self._moves, self._moved_at = -1, 0.0
        self._wait: object = None
        self._wait_began = 0.0

    def look(self) -> Sight:
        team, now = self._team, self.clock.now()
        with team.session.lock:
            strand = team.strand
            frame = frames.of_thread(strand.ident)
            ops = [] if strand.parked_at else blocked_on(team, frame)
            state = "exit" if strand.parked_at else "blocked" if ops else "running"
            if team.abandoned or any(o is not team and o.member.meeting.frozen for o in team.session.teams_of(strand)):
                state = "running"  # Another team's catch-up is about to move it.
            if strand.moves != self._moves or (state == "running" and frames.in_debugger(frame)):
                self._moves, self._moved_at = strand.moves, now
            spot = (id(frame), frame.f_lasti) if frame and state == "blocked" and not strand.flight else None
            wait = (state, strand.moves, strand.parked_at, ops, spot, team.member.meeting.released)
            if wait != self._wait:
                self._wait, self._wait_began = wait, now
                if state != "running":
                    self._moved_at = now  # What it did before was no waiting.
            blocks = strand.blocks_of(team)
            ambient = team.session.ambient_timeout
            timeout = blocks[-1].timeout if blocks else ambient or math.inf
            watched = bool(blocks or ambient or strand.broken)
        return Sight(state, now - self._moved_at, now - self._wait_began, timeout, watched, ops)

    def answer(self, call: int, gone: tuple[int, ...] = ()) -> Answer:
        team, session = self._team, self._team.session
        with session.lock:
            sight, strand, meeting = self.look(), team.strand, team.member.meeting
            frame = frames.of_thread(strand.ident)
            positions = [(channel, team.ledger.position(channel, op)) for channel, op in sight.ops]
            known = tuple((channel, position) for channel, position in positions if position is not None)
            provable = sight.state == "blocked" and not (strand.flight and strand.flight.bounded)
            elsewhere = strand.parked_at if strand.parked_at is not team else None
            return Answer(
                call,
                team.rank,
                session.host,
                sight.state,
                meeting.number,
                tuple(block.name for block in strand.blocks_of(team)),
                elsewhere.name if elsewhere else "",
                elsewhere.ranks if elsewhere else (),
                # One operation that this team knows nothing of, and the wait may end for reasons of its own.
                known if len(known) == len(positions) and provable else (),
                meeting.frozen and not meeting.released,
                sight.idle,
                sight.still,
                team.ledger.pages(_OPS_IN_ANSWER),
                team.shared_groups(),
                describe(sight.ops[0][1].call) if sight.ops else "",
                frames.site(frame),
                "" if sight.state == "exit" else frames.stack(frame),
                "" if sight.state == "exit" else frames.handling(strand.ident),
                strand.causes,
                strand.broken,
                gone,
            )
