"""A job under ``collsafe run --respawn``: supervisors, workers, and what befalls the workers.

The membership, the log of departures, the jobs, the monitors and the votes are the real ones. The
loop, the meeting and the supervisor are short forms of those in ``collsafe/_respawn``, which need
torch and real processes. All that a worker knows of the training is its *serial*: how many steps
the ranks have decided.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.ledger import Ledger
from collsafe._protocol.membership import Departure, Membership
from collsafe._protocol.messages import Answer, State, Verdict
from collsafe._protocol.sums import Sums
from collsafe._runtime.block import Block, TrainingState
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._store.access import StoreAccess
from collsafe._store.client import Patience, Store
from collsafe._store.departures import DepartureLog
from collsafe._store.members import Members
from collsafe._store.operations import Operations
from collsafe._store.team import StoreTeam, retire
from collsafe.errors import RankError

from .network import Relay, Server
from .processes import ProcessScheduler, SlowConnection
from .program import Collective, Fail
from .world import Group, Rank, SimulatedJob

STEPS = 4
REFUSAL = "a rank will not go on"
_PREFIX = "collsafe/members"
_TIMEOUT = 2.0
_SHORT_NEWCOMER_WAIT = 4.0
"""Where a rank gets stuck. Elsewhere, to wait for a newcomer in vain counts as a hang."""
_REPORT_DELAYS = (0, 0, 0.003, 0.1, 2.0)
"""From a death to its report. After the longest, as with a core dump, a roll call is faster."""
_SET_UP_TIMES = (0, 0.003, 0.5)
_KILLED = -9


class Place(enum.Enum):
    """Where a worker's thread of the blocks is."""

    WORK = enum.auto()
    VOTE = enum.auto()
    SUBGROUPS_VOTE = enum.auto()
    PAUSE = enum.auto()
    SET_UP = enum.auto()
    MEETING = enum.auto()
    END = enum.auto()


class Blow(enum.Enum):
    """What befalls a worker."""

    KILL = enum.auto()
    STOP = enum.auto()
    """All of its threads stand still, as after SIGSTOP."""
    HANG = enum.auto()
    """Its thread of the blocks stands still. Use it only at ``Place.WORK``."""
    LOSE_HOST = enum.auto()
    """Its supervisor dies with it."""
    EXIT = enum.auto()
    """It ends on purpose, and only its supervisor says so."""
    REFUSE = enum.auto()
    """It puts an end to replacements, before its next step or meeting."""


class Mishap(NamedTuple):
    """A blow to all of ``ranks`` at once, some way into the first one's time at ``place``."""

    blow: Blow
    ranks: tuple[int, ...]
    place: Place


@dataclass(frozen=True)
class Scenario:
    size: int
    mishaps: Sequence[Mishap]
    budget: int = 9
    ranks_per_host: int = 2
    subgroup: Group = ()
    """If given, these ranks vote among themselves before each step."""
    failing_rank: int | None = None
    """It raises in one step, which the ranks then skip."""
    reset_chance: float = 0.0
    late_chance: float = 0.0


class Outcome(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    UNDECIDED = enum.auto()
    """The job has ended or paused."""


class Ending(NamedTuple):
    """How a worker that has the model has come to its end."""

    serial: int
    generation: int
    verdict: Verdict | None
    """None if it has finished the loop."""
    has_paused_in_vain: bool


class _Generation:
    """What the ranks of one generation share. To a ``Rank`` it is the world."""

    def __init__(self, run: Run) -> None:
        self.scheduler = run.scheduler
        self.all_ranks = run.all_ranks
        self.issued: Any = collections.defaultdict(lambda: collections.defaultdict(list))


class Run:
    """One run of a scenario."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        self.scheduler = ProcessScheduler(seed, self._deal_blows)
        self.server = Server(self.scheduler, scenario.reset_chance, reset_keys="")
        self.connect = functools.partial(SlowConnection, self.server, scenario.late_chance)
        self.all_ranks = tuple(range(scenario.size))
        self.generations: dict[int, _Generation] = collections.defaultdict(
            lambda: _Generation(self)
        )
        self.workers: dict[int, list[Worker]] = {rank: [] for rank in self.all_ranks}
        self.endings: list[Ending] = []
        self.struck: list[Mishap] = []
        self._countdowns = [[mishap, self._draw_countdown(mishap)] for mishap in scenario.mishaps]
        self._outcomes: dict[object, dict[int, Outcome]] = collections.defaultdict(dict)
        self._is_ending = False
        """Whether a supervisor has exited, after which the launcher ends what is stuck."""

    def _draw_countdown(self, mishap: Mishap) -> int:
        """How often the worker may give way at the mishap's place, before the blow comes."""
        if mishap.blow is Blow.REFUSE and mishap.place is Place.PAUSE:
            return 0  # A rank looks for obstacles as soon as it has paused.
        # Many counts are low, so that the first moments at a place are tried well.
        random = self.scheduler.random
        return random.randrange(random.choice((4, 30, 150)))

    def run(self) -> None:
        """Run the job, and check that all workers have ended alike."""
        for rank in self.all_ranks:
            self._start_worker(rank, birth=0)
            self.scheduler.start_process(None, functools.partial(self._supervise, rank))
        self.scheduler.run()

        endings = self.endings
        finished = {ending.generation for ending in endings if ending.verdict is None}
        assert len(finished) <= 1, "the ranks have finished in different generations"
        if not self.scenario.late_chance or all(ending.has_paused_in_vain for ending in endings):
            assert len({ending.serial for ending in endings}) <= 1, "the ranks ended apart"
        refused = [ending.verdict for ending in endings if ending.has_paused_in_vain]
        assert len({verdict.problem for verdict in refused}) <= 1, "the reasons differ"
        if not any(mishap.blow is Blow.LOSE_HOST for mishap in self.struck):
            assert len({verdict.survivors for verdict in refused}) <= 1, "the survivors differ"

    def note_outcome(self, exit_key: object, rank: int, outcome: Outcome) -> None:
        """Check that a rank leaves an exit as all others have, even those killed since."""
        by_rank = self._outcomes[exit_key]
        by_rank[rank] = outcome
        assert len(set(by_rank.values())) == 1, f"the vote {exit_key} is split: {by_rank}"

    def open_store(self, waker: Any, patience: Patience) -> Store:
        open_connection = functools.partial(self.connect, waker)
        return Store(open_connection, patience, self.scheduler.now, lambda connection: None)

    def worker_of(self, rank: int, generation: int) -> Worker:
        return next(worker for worker in reversed(self.workers[rank]) if worker.birth <= generation)

    def _deal_blows(self, worker: Worker) -> None:
        for countdown in self._countdowns.copy():
            mishap = countdown[0]
            if mishap.ranks[0] != worker.rank or mishap.place is not worker.place:
                continue
            countdown[1] -= 1
            if countdown[1] < 0:
                self._countdowns.remove(countdown)
                self.struck.append(mishap)
                for rank in mishap.ranks:
                    self.workers[rank][-1].suffer(mishap.blow)

    # A rank's supervisor

    def _start_worker(self, rank: int, birth: int) -> None:
        self.workers[rank].append(Worker(self, rank, birth))

    def _supervise(self, rank: int) -> None:
        scheduler = self.scheduler
        log = DepartureLog(self.open_store(scheduler.waker(), lambda: None), _PREFIX)
        while True:
            worker = self.workers[rank][-1]
            was_evicted = self._attend(worker, log)
            if worker.status is None or worker.has_lost_host:
                return
            scheduler.sleep(scheduler.random.choice(_REPORT_DELAYS))
            departure = Departure(rank, "host", worker.status, was_evicted)
            if worker.status != _KILLED:
                departure = Departure(rank, "host", refusal="its program has ended by itself")
            generation, last = log.post(departure, worker.birth, self.scenario.budget)
            if last.refusal:
                self._is_ending = True
                return
            self._start_worker(rank, birth=generation)

    def _attend(self, worker: Worker, log: DepartureLog) -> bool:
        """Wait until the worker ends, or the launcher would end it. Return if it was evicted."""
        while worker.status is None and not (worker.is_stuck and self._is_ending):
            self.scheduler.pause(lambda: worker.status is not None, timing.EVICTION_POLL)
            if log.is_evicted(worker.rank, worker.birth) and worker.status is None:
                assert worker.is_stuck, "a sound rank was evicted"
                worker.suffer(Blow.KILL)
                return True
        return False


class _SubgroupsOperations(Operations):
    """The subgroup only votes."""

    def __init__(
        self, ledger: Ledger, closed_by: Callable[[Iterable[int]], frozenset[int]]
    ) -> None:
        super().__init__(ledger)
        ledger.settle({})
        self.closed_by = closed_by


class _Part(Rank):
    """A worker's part in one generation: its job, its teams and its collectives."""

    def __init__(self, run: Run, worker: Worker, generation: int) -> None:
        super().__init__(run.generations[generation], worker.rank, ())
        self._run = run
        self._worker = worker
        self.generation = generation
        self.is_connected = generation == 0
        self.job = SimulatedJob(self.rank, run.scenario.size, run.scheduler)
        self._subgroups_team: StoreTeam | None = None
        self._subgroups_lives = 0

    def start(self) -> None:
        self.team = self._start_team("all", self._run.all_ranks, self)

    def _start_team(self, name: str, ranks: Group, operations: Operations) -> StoreTeam:
        name = f"{name}.{self.generation}"
        team = StoreTeam(self.job, name, ranks, self._worker.access, lambda team: operations)
        self.job.teams += (team,)
        team.monitor.start()
        return team

    def subgroups_team(self) -> StoreTeam:
        """A failure among all ranks retires it, and then it gets a successor."""
        if self._subgroups_team is None or self._subgroups_team.is_retired:
            ranks = self._run.scenario.subgroup
            operations = _SubgroupsOperations(Ledger(self.rank, ranks), self.closed_by)
            self._subgroups_lives += 1
            self._subgroups_team = self._start_team(
                f"some{self._subgroups_lives}", ranks, operations
            )
        return self._subgroups_team

    def closed_by(self, ranks: Iterable[int]) -> frozenset[int]:
        workers = [self._run.worker_of(rank, self.generation) for rank in ranks]
        gone = [worker.rank for worker in workers if worker.status is not None]
        return frozenset(gone if self.is_connected else ())

    def train(self, serial: int) -> None:
        run = self._run
        statements: list[Any] = [Collective(run.all_ranks, serial)]
        if serial == 1 and run.scenario.failing_rank is not None:
            statements.insert(0, Fail(run.scenario.failing_rank, "planned"))
        self._run_statements(statements)

    def vote(self, team: StoreTeam, block: Block, body: Callable[[], None], at: Place) -> Outcome:
        try:
            team.enter(block)
        except RankError:
            return Outcome.UNDECIDED
        error = None
        try:
            body()
        except (ValueError, Unwind) as raised:
            error = raised.with_traceback(None)

        self._worker.place = at
        block_exit = team.machine.exit
        failed = team.leave(block, error)
        outcome = Outcome.PASSED
        if failed is not None:
            outcome = Outcome.UNDECIDED if failed.verdict.problem else Outcome.FAILED
        # A job that has failed waits only a moment for a late reply.
        is_excused = self._run.scenario.late_chance and not self.job.state.is_paused
        if outcome is not Outcome.UNDECIDED or not is_excused:
            self._run.note_outcome((team.machine.name, block_exit.number), self.rank, outcome)
        return outcome

    def leave(self, farewell: Answer | None) -> None:
        self.job.closed = True
        retire(self.job, self.job.teams, farewell)


def _block(name: str, is_rare: bool = False) -> Block:
    return Block(name, _TIMEOUT, False, TrainingState(), "", is_rare=is_rare)


class Worker:
    """One process of a rank: the first, or a newcomer."""

    # These are made by its own thread.
    access: StoreAccess
    _members: Members

    def __init__(self, run: Run, rank: int, birth: int) -> None:
        self.rank = rank
        self.birth = birth
        self.place = Place.SET_UP if birth else Place.WORK
        self.status: int | None = None
        self.is_stuck = False
        self.has_lost_host = False
        self._run = run
        self._scheduler = run.scheduler
        self._serial: int | None = None if birth else 0
        """None while it lacks the model."""
        self._must_refuse = False
        self._part: _Part | None = None
        self._thread = run.scheduler.start_process(self, self._live)

    def suffer(self, blow: Blow) -> None:
        threads = self._scheduler.threads_of(self)
        if blow is Blow.REFUSE:
            self._must_refuse = True
        elif blow in (Blow.STOP, Blow.HANG):
            self.is_stuck = True
            self._scheduler.halt(
                thread for thread in threads if blow is Blow.STOP or thread is self._thread
            )
        elif self.status is None:
            self.status = 0 if blow is Blow.EXIT else _KILLED
            self.has_lost_host = blow is Blow.LOSE_HOST
            self._scheduler.halt(threads)

    def _live(self) -> None:
        self._set_up()
        if self.birth and not self._meet_until_done():
            self._members.refuse("the job has ended", status=1)
            self._exit(1)
            return
        while self._serial < STEPS and self._step():
            pass
        self._end()

    def _set_up(self) -> None:
        run = self._run
        scenario = run.scenario
        if self.birth:
            self._scheduler.sleep(self._scheduler.random.choice(_SET_UP_TIMES))
        self.access = StoreAccess(self.rank, self._scheduler, run.connect, host=None)
        host = self.rank // scenario.ranks_per_host
        self.access.make_relay = functools.partial(Relay, run.server, host)
        membership = Membership(scenario.size, scenario.budget)
        membership.generation = max(0, self.birth - 1)
        own = Departure(self.rank, "host")
        self._members = Members(own, membership, self._scheduler, run.open_store, _PREFIX)
        self._members.start()
        if not self.birth:
            self._start_generation(0)

    def _start_generation(self, generation: int) -> _Part:
        if self._part is not None:
            self._part.leave(farewell=None)
        part = self._part = _Part(self._run, self, generation)
        if generation:
            blows = {mishap.blow for mishap in self._run.scenario.mishaps}
            may_get_stuck = blows & {Blow.STOP, Blow.HANG, Blow.LOSE_HOST}
            part.job.least_timeout = _SHORT_NEWCOMER_WAIT if may_get_stuck else timing.NEWCOMER_WAIT
        self._members.attach(part.job)
        part.start()
        return part

    def _refuse_if_due(self) -> None:
        if self._must_refuse:
            self._members.refuse(REFUSAL)

    # The loop

    def _step(self) -> bool:
        """Run a step, or go through a replacement. Return False if the job has failed."""
        part = self._part
        serial = self._serial
        self.place = Place.WORK
        self._refuse_if_due()
        if self.rank in self._run.scenario.subgroup:
            part.vote(part.subgroups_team(), _block("some"), lambda: None, Place.SUBGROUPS_VOTE)
            self.place = Place.WORK

        # The steps take turns with the ways to pass: with numbers, plainly, and by an audit.
        block = _block(f"step {serial}", is_rare=serial % 3 == 2)

        def body() -> None:
            part.train(serial)
            if serial % 3 != 1:
                block.sums = Sums.of(self.rank, {"ranks": 1.0})

        outcome = part.vote(part.team, block, body, Place.VOTE)
        if outcome is Outcome.UNDECIDED:
            return part.job.state.is_paused and self._meet_until_done()
        if outcome is Outcome.PASSED and block.sums:
            assert dict(block.sums.entries)["ranks"].total == part.job.size, "a sum is wrong"
        part.job.least_timeout = 0.0
        self._serial += 1
        return True

    def _end(self) -> None:
        self.place = Place.END
        part = self._part
        state = part.job.state
        has_paused_in_vain = state.is_paused and self._serial < STEPS
        self._members.refuse("the loop is over")
        if state.is_paused:
            part.job.fail_after_pause(self._members.refused(state.verdict))
        verdict = None
        if self._serial < STEPS:
            verdict = state.verdict
            assert verdict is not None, "a rank has left the loop of a sound job"
        self._run.endings.append(Ending(self._serial, part.generation, verdict, has_paused_in_vain))
        part.leave(Answer(call=0, rank=self.rank, host="host", state=State.LEFT))
        self._exit(0 if verdict is None else 1)

    def _exit(self, status: int) -> None:
        self.status = status
        threads = self._scheduler.threads_of(self)
        self._scheduler.halt(thread for thread in threads if thread is not self._thread)

    # The meeting

    def _meet_until_done(self) -> bool:
        members = self._members
        while True:
            self.place = Place.PAUSE
            self._scheduler.pause()
            self._refuse_if_due()
            generation = members.move_on() if members.await_word() else None
            if generation is None:
                return False
            self.place = Place.MEETING
            part = self._start_generation(generation)
            if self._meet(part):
                return True
            if not part.job.state.is_paused:
                return False

    def _meet(self, part: _Part) -> bool:
        standings = _block("standings")

        def tell_standing() -> None:
            own = {} if self._serial is None else {str(self._serial): 1.0}
            standings.sums = Sums.of(self.rank, own)

        if part.vote(part.team, standings, tell_standing, Place.MEETING) is not Outcome.PASSED:
            return False
        serials = [int(key) for key, _ in standings.sums.entries]
        assert len(serials) <= 1, f"the survivors are at different marks: {serials}"
        if not serials:
            self._members.refuse("no copy of the model has survived")
            part.job.end(self._members.refused(Verdict()))
            return False

        def copy() -> None:
            part.is_connected = True
            (self._serial,) = serials

        if part.vote(part.team, _block("copy"), copy, Place.MEETING) is not Outcome.PASSED:
            return False
        self._members.note_met()
        return True
