"""The answers to one roll call, and what every diagnosis needs to read from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from collsafe._protocol.folding import fold_causes, fold_places
from collsafe._protocol.messages import Answer, Cause, Fatal, Handling, Problem, State, Verdict
from collsafe._protocol.ops import Op
from collsafe._protocol.text import name_block

_LEAST_WAITING_FIRST = (State.RUNNING, State.SYNCING, State.QUEUED, State.BLOCKED)
"""The states of a late rank, from the weakest sign that it waits for a peer to the strongest."""


@dataclass(frozen=True)
class Roll:
    """The outcome of one roll call, as its caller saw it."""

    team: Sequence[int]
    caller: int
    answers: Mapping[int, Answer]
    """The answers by rank. A silent rank has none, and a rank that has left has its farewell."""
    hosts: Mapping[int, str]
    took: float
    """Seconds from the call to the last answer read."""
    disconnected: frozenset[int] = frozenset()
    """Silent ranks whose connection to the caller was closed from their side."""
    earlier: Mapping[int, Answer] = field(default_factory=dict)
    """What silent ranks answered the last time."""

    @property
    def own(self) -> Answer:
        """The caller's answer."""
        return self.answers[self.caller]

    @property
    def staying(self) -> dict[int, Answer]:
        """The answers of the ranks that have not left, by rank."""
        return {
            rank: answer for rank, answer in self.answers.items() if answer.state is not State.LEFT
        }

    @property
    def abreast(self) -> list[Answer]:
        """The answers of the ranks at the caller's exit, whose ledgers count from one point."""
        exit_number = self.own.exit_number
        return [answer for answer in self.answers.values() if answer.exit_number == exit_number]

    @property
    def is_recovering(self) -> bool:
        """Whether some rank is in the midst of the recovery from a failure."""
        return any(answer.frozen or answer.released for answer in self.answers.values())

    @property
    def idle(self) -> float:
        """Seconds since any rank made progress."""
        # On MPI, ranks that have all left still answer until they exit.
        idle = min((answer.idle for answer in self.staying.values()), default=0.0)
        if self.own.state is State.SYNCING:
            # A rank that waits for its device now and then may be at work of its own, and then it
            # waits for no peer. So only its present wait counts.
            return min(idle, self.own.still)
        return idle

    @property
    def late(self) -> list[int]:
        """The ranks that are being waited for: those with the least evidence that they wait too.

        A silent rank counts as running. Empty if all ranks are at an exit or have left.
        """
        states = {rank: self._state_of(rank) for rank in self.team}
        for late_state in _LEAST_WAITING_FIRST:
            ranks = [rank for rank, state in states.items() if state is late_state]
            if ranks:
                return ranks
        return []

    def _state_of(self, rank: int) -> State:
        if rank not in self.answers:
            return State.RUNNING
        return self.answers[rank].state

    @property
    def late_hosts(self) -> dict[int, str]:
        """The host of each late rank, or "" where that is not known."""
        return {rank: self.hosts.get(rank, "") for rank in self.late}

    @property
    def handled_class(self) -> str:
        """The name of the class of an exception that a late rank is handling, or ""."""
        for exception in self.handling(self.late).values():
            if exception is not None:
                return exception.type_name
        return ""

    def handling(self, ranks: Iterable[int]) -> dict[int, Handling | None]:
        """The exception that each of ``ranks`` is handling, for those that have answered."""
        return {rank: self.answers[rank].handling for rank in ranks if rank in self.answers}

    def answers_of(self, ranks: Iterable[int]) -> list[Answer]:
        """The answers of ``ranks``, none of which may be silent."""
        return [self.answers[rank] for rank in ranks]

    def without_farewells(self) -> Roll:
        """The roll without the ranks that have left, for a verdict whose causes name those."""
        return Roll(self.team, self.caller, self.staying, self.hosts, self.took)


def fatal(roll: Roll, diagnoses: Iterable[Cause], problem: str) -> Fatal:
    """The event that ends the job: ``diagnoses``, what any rank raised, and where each one is."""
    raised = [cause for answer in roll.answers.values() for cause in answer.causes]
    places = {rank: whereabouts(answer) for rank, answer in roll.answers.items()}
    verdict = Verdict(
        causes=fold_causes([*diagnoses, *raised]),
        block=innermost_block(roll.own),
        places=fold_places(places),
        problem=Problem(problem),
        survivors=tuple(sorted(roll.staying)),
    )
    return Fatal(verdict)


def innermost_block(answer: Answer) -> str:
    """The name of the innermost block that the rank is in, or "" outside blocks."""
    return answer.path[-1] if answer.path else ""


def awaited_ops(answer: Answer) -> list[Op]:
    """The operations that the rank is blocked on, as far as they are on record."""
    pages = {page.channel: page for page in answer.pages}
    ops = [
        pages[channel].at(position) for channel, position in answer.blocked_on if channel in pages
    ]
    return [op for op in ops if op is not None]


def whereabouts(answer: Answer) -> str:
    """What a rank is doing and where, such as "waiting in barrier() at train.py:12"."""
    if answer.state is State.LEFT:
        return "has exited"
    at_site = f" at {answer.site}" if answer.site else ""
    if answer.broken is not None:
        if answer.broken.timed_out:
            return f"gave up waiting{at_site}"
        return f"lost its connection{at_site}"
    if answer.state is State.EXIT:
        if answer.path and not answer.team:
            return f"waiting at the end of {name_block(answer.path[-1])}{at_site}"
        return f"waiting at the end of a block on another group{at_site}"

    outside = "" if answer.path else " (outside any block)"
    if answer.worker:
        return f"waiting{at_site}{outside} for {answer.worker}"
    if answer.state is State.RUNNING:
        return f"running{at_site}{outside}"
    if answer.state is State.SYNCING:
        return f"waiting for its device{at_site}{outside}"
    if answer.state is State.QUEUED:
        host_place = at_site.strip() or "running"
        return f"{host_place}{outside}, with {answer.operation} unfinished on its device"
    return f"waiting in {answer.operation}{at_site}{outside}"
