"""What a rank has done with its peers since a mark, kept so that it can be done again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol import exceptions
from collsafe._protocol.sums import Sums
from collsafe._respawn.calls import Call
from collsafe._respawn.frozen import size_of
from collsafe._runtime.block import Block, TrainingState
from collsafe._runtime.team import Team

__protected__ = True
__repeats_collectives__ = True

MAX_BYTES = 256 * 2**20
"""How much memory the copies of a stretch may hold. A sound run must still fit."""
_MAX_EVENTS = 100_000
TOO_LONG = "the ranks have sent each other too much since the last step, to send it all again"


@dataclass(eq=False)
class OpenBlock:
    """A block that may outlast the job in which it was entered."""

    block: Block
    find_team: Callable[[], Team]
    """Gives the team for its ranks in the present job."""
    team: Team | None = None
    """The team that it has entered. None while this rank is alone, or its job has paused."""
    is_open: bool = True


class Entered(NamedTuple):
    opened: OpenBlock


class Left(NamedTuple):
    opened: OpenBlock
    own_sums: Sums | None


Event = Entered | Left | Call


class Stretch:
    """It begins with the entries of the blocks that are open at its mark."""

    def __init__(self, open_blocks: Iterable[OpenBlock]) -> None:
        self.events: list[Event] = list(map(Entered, open_blocks))
        self._size = 0
        self.obstacle = ""
        """A clause that says why it cannot be repeated. Nothing is kept from then on."""

    def has_room_for(self, call: Call) -> bool:
        if not self.obstacle and self._size + size_of(call.request().inputs) > MAX_BYTES:
            self.spoil(TOO_LONG)
        return not self.obstacle

    def add(self, event: Event) -> None:
        if self.obstacle:
            return
        self.events.append(event)
        if len(self.events) > _MAX_EVENTS:
            self.spoil(TOO_LONG)

    def add_call(self, copy: Call, size: int) -> None:
        self._size += size
        self.add(copy)

    def spoil(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.events = []

    def repeat(self) -> None:
        """Do it all again in the present job. The results are known, and are thrown away.

        The blocks that are still open end up open in this job.
        """
        doubles: dict[OpenBlock, tuple[Team, Block]] = {}
        for event in self.events:
            if isinstance(event, Call):
                event.on_scratch().issue_and_await()
            elif isinstance(event, Entered):
                opened = event.opened
                team = opened.find_team()
                block = opened.block
                if opened.is_open:
                    opened.team = team
                else:
                    block = dataclasses.replace(block, state=TrainingState())
                    doubles[opened] = (team, block)
                team.enter(block)
            else:
                team, block = doubles.pop(event.opened)
                block.sums = event.own_sums
                failed = team.leave(block, None)
                if failed is not None:
                    raise exceptions.for_rank(*failed)
