"""Ranks that run a small program: a back end like any other, whose collectives are lists.

To issue a collective, a rank appends to its list for the group. The collective is complete once the
lists of all of the group's ranks are that long.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from collsafe._protocol.diagnosis.looks import Wait
from collsafe._protocol.ledger import Ledger
from collsafe._protocol.messages import Answer, Plan, Snapshot, State, Verdict
from collsafe._protocol.ops import Call, Channel, Op
from collsafe._protocol.sums import Sums
from collsafe._runtime.block import Block, TrainingState
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.job import Job
from collsafe._runtime.thread_state import ThreadState
from collsafe._store.access import StoreAccess
from collsafe._store.operations import Operations
from collsafe._store.team import StoreTeam, retire
from collsafe.errors import RankError

from .network import Connection, Relay, Server
from .program import Collective, Fail, InBlock, Only, Sleep, Statement
from .scheduler import Scheduler

_RANKS_PER_HOST = 2

Group = tuple[int, ...]


class Fate(enum.Enum):
    """The outcome of a block that has not simply failed."""

    PASSED = enum.auto()
    ENDED = enum.auto()
    """The job could not go on, at this block or at an earlier one."""


Outcome = Fate | Verdict
"""A verdict is that of a failed block after which the job goes on."""


class Signal(Exception):
    """What the simulated signal handler raises."""


class _Issued(NamedTuple):
    """One rank's part in a collective, as its peers receive it."""

    size: int
    is_stand_in: bool


class _Work(NamedTuple):
    """A collective that a rank has issued, and has yet to wait for."""

    group: Group
    position: int
    channel: Channel
    op: Op


class World:
    """One run of a program on several ranks."""

    def __init__(
        self,
        size: int,
        program: Sequence[Statement],
        seed: int,
        *,
        timeout: float = math.inf,
        signal_chance: float = 0.0,
        reset_chance: float = 0.0,
        reset_keys: str = "",
        drift: float = 0.0,
        is_on_one_host: bool = False,
    ) -> None:
        """``signal_chance`` holds at each wait or request in a block's exit, until a rank has had
        one signal. ``Server`` explains the resets, and ``Scheduler`` the drift.
        """
        self.scheduler = Scheduler(seed, drift)
        self.server = Server(self.scheduler, reset_chance, reset_keys)
        self.all_ranks = tuple(range(size))
        self.ranks_per_host = size if is_on_one_host else min(_RANKS_PER_HOST, size - 1)
        self.timeout = timeout
        self.signal_chance = signal_chance
        self.issued: dict[Group, dict[int, list[_Issued]]] = collections.defaultdict(
            lambda: collections.defaultdict(list)
        )
        """By group and rank."""
        self.ranks = [Rank(self, rank, program) for rank in self.all_ranks]

    def run(self) -> dict[str, Outcome]:
        """Return each block's outcome by its name, having checked that all ranks have the same."""
        for rank in self.ranks:
            self.scheduler.start("rank", rank.run)
        self.scheduler.run()

        outcomes = {}
        for name in {name for rank in self.ranks for name in rank.outcomes}:
            by_rank = [rank.outcomes.get(name, Fate.ENDED) for rank in self.ranks]
            are_alike = all(outcome == by_rank[0] for outcome in by_rank)
            assert are_alike, f"the ranks left {name} in different ways: {by_rank}"
            outcomes[name] = by_rank[0]
        if Fate.ENDED not in outcomes.values():
            self._check_groups_are_level()
        return outcomes

    def _check_groups_are_level(self) -> None:
        """All ranks of a group must have issued the same collectives, stand-ins included."""
        for group, by_rank in self.issued.items():
            histories = {tuple(issued.size for issued in by_rank[rank]) for rank in group}
            assert len(histories) == 1, "a group is not level"


class SimulatedJob(Job):
    def _make_raise(self, thread: ThreadState, verdict: Verdict) -> None:
        """No thread here is in a call that it cannot leave."""

    def _end_unless(self, *_: object) -> None:
        """The process is that of the tests."""


class Rank(Operations):
    """One rank's thread of the blocks, and the back end's view of its collectives."""

    # These are made by ``run``, since they belong to the rank's own thread.
    job: Job
    team: StoreTeam

    def __init__(self, world: World, rank: int, program: Sequence[Statement]) -> None:
        super().__init__(Ledger(rank, world.all_ranks))
        self.ledger.settle({})
        self.rank = rank
        self.outcomes: dict[str, Outcome] = {}
        self.was_signalled = False
        self._world = world
        self._scheduler = world.scheduler
        self._program = program
        self._issued_count = 0

    def run(self) -> None:
        """Join the team, run the program, and leave with a farewell."""
        world = self._world
        self.job = SimulatedJob(self.rank, len(world.all_ranks), self._scheduler)
        connect = functools.partial(Connection, world.server)
        access = StoreAccess(self.rank, self._scheduler, connect, host=None)
        access.make_relay = functools.partial(
            Relay, world.server, self.rank // world.ranks_per_host
        )
        self.team = StoreTeam(self.job, "team", world.all_ranks, access, lambda team: self)
        self.job.teams = (self.team,)
        self.team.thread.waker.deliver_signal = self._maybe_raise_signal
        self.team.monitor.start()

        self._run_statements(self._program)
        farewell = Answer(call=0, rank=self.rank, host="host", state=State.LEFT)
        retire(self.job, [self.team], farewell)

    def _maybe_raise_signal(self) -> None:
        if not self.was_signalled and self._scheduler.random.random() < self._world.signal_chance:
            self.was_signalled = True
            raise Signal

    # The program

    def _run_statements(self, statements: Sequence[Statement]) -> None:
        open_works: list[_Work] = []
        for statement in statements:
            self._scheduler.pause()
            self._run_statement(statement, open_works)
        for work in open_works:
            self._wait_for(work)

    def _run_statement(self, statement: Statement, open_works: list[_Work]) -> None:
        """Do this rank's part in a statement, if it has one."""
        match statement:
            case InBlock():
                self._run_block(statement)
            case Collective() if self.rank in statement.group:
                work = self._issue(statement.group, statement.size)
                if statement.is_async:
                    open_works.append(work)
                else:
                    self._wait_for(work)
            case Fail() if self.rank == statement.rank:
                raise ValueError(statement.message)
            case Sleep() if self.rank == statement.rank:
                self._scheduler.pause(lambda: False, statement.seconds)
            case Only() if self.rank == statement.rank:
                self._run_statement(statement.statement, open_works)

    def _run_block(self, statement: InBlock) -> None:
        name = statement.name
        block = Block(name, self._world.timeout, False, TrainingState(), "")
        try:
            self.team.enter(block)
        except RankError:
            return  # The job has ended.

        error = None
        try:
            self._run_statements(statement.body)
            # Some blocks add numbers up. Each rank gives one bit, so the total shows who is in it.
            if len(statement.body) % 2:
                block.sums = Sums.of(self.rank, {name: 2.0**self.rank})
        except (ValueError, Unwind) as raised:
            error = raised.with_traceback(None)

        verdict = self._leave(block, error)
        if verdict is not None:
            self.outcomes[name] = Fate.ENDED if verdict.problem else verdict
            return
        self.outcomes[name] = Fate.PASSED
        if block.sums:
            bits_of_all = 2 ** len(self._world.all_ranks) - 1
            assert dict(block.sums.entries)[name].total == bits_of_all, "a sum is wrong"

    def _leave(self, block: Block, error: BaseException | None) -> Verdict | None:
        """Leave the block, and return its verdict if it has failed."""
        block_exit = self.team.machine.exit
        try:
            failed = self.team.leave(block, error)
        except Signal:  # It came too late to fail the block.
            if block_exit is self.team.machine.exit:
                return self.job.state.verdict  # The exit was never decided.
            return block_exit.verdict
        return None if failed is None else failed.verdict

    # The collectives

    def _issue(self, group: Group, size: int) -> _Work:
        """Issue a collective and record it, unless the rank is frozen. The tap does the same."""
        machine = self.team.machine
        channel = Channel(str(group), "gloo")
        with self.job.lock:
            if self.job.state.aborted or (machine.exit.is_frozen and not machine.is_filling):
                raise self.job.stop(self.team.thread)
            call = Call("allreduce_", inputs=(("float32", (size,)),))
            op = Op(call, order=self._issued_count, pending=True)
            self._issued_count += 1
            self.team.thread.moves += 1
            self.ledger.record(channel, op, group)
            history = self._world.issued[group][self.rank]
            history.append(_Issued(size, is_stand_in=machine.is_filling))
        return _Work(group, len(history) - 1, channel, op)

    def _wait_for(self, work: _Work) -> None:
        """Wait for a collective, and check that the program gets only real values from it."""
        by_rank = self._world.issued[work.group]
        thread = self.team.thread
        state = self.job.state

        def is_over() -> bool:
            return state.aborted or all(len(by_rank[peer]) > work.position for peer in work.group)

        if not self.team.machine.exit.is_exposed:
            thread.wait = (work.channel, work.op)
            self._scheduler.pause(is_over)
            thread.wait = None
        if self.team.machine.exit.is_exposed or state.aborted:
            raise self.job.stop(thread)
        parts = {by_rank[peer][work.position] for peer in work.group}
        assert len(parts) == 1, "filler reached the user's code"

    # What the protocol asks of ``Operations``

    def wait(self, now: float, is_watched: bool) -> Wait:
        awaited = self.team.thread.wait
        if awaited is None:
            return Wait()
        channel, op = awaited
        position = self.ledger.position(channel, op)
        blocked_on = () if position is None else ((channel, position),)
        return Wait(State.BLOCKED, awaited, blocked_on=blocked_on)

    def begin(self, block: Block) -> None:
        block.start = self._issued_count

    def complete(self, snapshot: Snapshot) -> Snapshot:
        return dataclasses.replace(snapshot, pages=self.ledger.pages())

    def catch_up(self, plan: Plan) -> None:
        groups_by_name = {str(group): group for group in self._world.issued}
        for fill in plan.fills:
            if self.rank in fill.behind:
                _, peers_op = fill.issued[0]
                _, (size,) = peers_op.call.inputs[0]
                self._issue(groups_by_name[fill.channel.group], size)
