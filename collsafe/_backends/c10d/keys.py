"""The names of a team's keys in the store."""

from __future__ import annotations

from dataclasses import dataclass

from ..._protocol.member import Round


@dataclass(frozen=True)
class Keys:
    prefix: str
    """Unique to one life of one team."""

    def __getitem__(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    def votes(self, meeting: int) -> str:
        return f"{self.prefix}/{meeting}/votes"

    def gate(self, meeting: int) -> str:
        return f"{self.prefix}/{meeting}/gate"

    def total(self, meeting: int) -> str:
        return f"{self.prefix}/{meeting}/sums"

    def of_meeting(self, meeting: int) -> list[str]:
        """What is left of a meeting once it is over. Whoever decides the next one deletes it."""
        return [self.votes(meeting), self.gate(meeting), self.total(meeting)]

    def reports(self, meeting: int, round_: Round) -> str:
        return f"{self.prefix}/{meeting}/{round_.value}"

    def event(self, index: int) -> str:
        return f"{self.prefix}/log/{index}"

    def answer(self, rank: int) -> str:
        return f"{self.prefix}/answer/{rank}"
