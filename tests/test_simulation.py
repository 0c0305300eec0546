"""One outcome for each block, in every interleaving of the real monitor and the real vote."""

import itertools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collsafe._protocol.machine import StateMachine
from collsafe._store.ballot_box import BallotBox
from collsafe._store.client import Store
from collsafe._store.filer import Filer
from collsafe._store.gatekeeper import Gatekeeper
from collsafe._store.vote import Voter

from .simulation.planting import faulty_code
from .simulation.program import Collective, Fail, InBlock, Only, Sleep, Statement
from .simulation.world import Fate, World

MAX_DEPTH = 3

seeds = st.integers(0, 2**32)
sample = settings(max_examples=int(os.environ.get("COLLSAFE_TEST_WORLDS", 100)))


@pytest.fixture(autouse=True)
def no_fault_in_a_monitor(caplog):
    """A monitor survives its own exceptions, and only logs them."""
    caplog.set_level(logging.ERROR, "collsafe")
    yield
    messages = [record.message for record in caplog.get_records("call")]
    assert not [message for message in messages if "a bug" in message]


@st.composite
def programs(draw):
    """A number of ranks, and a few nested blocks with collectives and failures in them."""
    size = draw(st.integers(2, 4))
    ranks = st.integers(0, size - 1)
    groups = st.sets(ranks, min_size=2).map(lambda members: tuple(sorted(members)))
    numbers = itertools.count()  # No two names, messages or sizes are equal.

    def draw_block(depth):
        kinds = ["sync", "async", "fail"]
        if depth < MAX_DEPTH:
            kinds.append("block")
        body = []
        for kind in draw(st.lists(st.sampled_from(kinds), max_size=4)):
            if kind == "block":
                body.append(draw_block(depth + 1))
            elif kind == "fail":
                body.append(Fail(draw(ranks), message=str(next(numbers))))
            else:
                body.append(Collective(draw(groups), next(numbers), is_async=kind == "async"))
        return InBlock(f"b{next(numbers)}", body)

    block_count = draw(st.integers(1, 4))
    return size, [draw_block(depth=1) for _ in range(block_count)]


@sample
@given(programs(), seeds, st.sampled_from([0, 0, 0.01, 0.1]), st.booleans())
def test_every_failure_is_agreed_on_and_resets_harm_no_block(case, seed, reset_chance, one_host):
    size, program = case
    outcomes = World(size, program, seed, reset_chance=reset_chance, is_on_one_host=one_host).run()
    for block in program:
        outcome = outcomes[block.name]
        # A failure in an inner block is that block's own, and does not reach this one.
        messages = {statement.message for statement in block.body if isinstance(statement, Fail)}
        if messages:
            assert outcome not in (Fate.PASSED, Fate.ENDED)
            assert messages & {cause.message for cause in outcome.causes}
        else:
            assert outcome is Fate.PASSED


@sample
@given(programs(), seeds, st.booleans())
def test_a_signal_that_races_the_last_vote_splits_nothing(case, seed, one_host):
    size, program = case
    World(size, program, seed, signal_chance=0.05, is_on_one_host=one_host).run()


def test_nor_does_one_that_comes_while_the_sums_are_fetched():
    program = [InBlock("sums", [Collective((0, 1, 2), 1)])]
    outcomes_with_signal = []
    for seed in range(60):
        world = World(3, program, seed, signal_chance=0.05)
        outcome = world.run()["sums"]
        assert outcome is not Fate.ENDED
        if any(rank.was_signalled for rank in world.ranks):
            outcomes_with_signal.append(outcome)
    assert Fate.PASSED in outcomes_with_signal, "no signal came late enough"


def late_by(seconds):
    """A program in whose block "slow" rank 0 has to wait for rank 1."""
    return [
        InBlock("first"),
        InBlock("slow", [Sleep(1, seconds), Collective((0, 1), 1)]),
        InBlock(""),
    ]


@pytest.mark.parametrize("one_host", [False, True])
def test_a_timeout_that_races_the_last_vote_splits_nothing(one_host):
    outcomes = set()
    for seed in range(60):
        program = late_by(0.9 + seed / 100)
        world = World(3, program, seed, timeout=1, drift=0.02, is_on_one_host=one_host)
        outcomes.add(world.run()["slow"])
    assert outcomes == {Fate.PASSED, Fate.ENDED}


@pytest.mark.parametrize("seed", range(5))
def test_a_deadlock_is_proved_and_a_slow_rank_is_waited_for(seed):
    program = [InBlock("lone", [Only(0, Collective((0, 1, 2), 1))]), *late_by(10)]
    outcomes = World(3, program, seed, reset_chance=0.005).run()
    assert [cause.type_name for cause in outcomes["lone"].causes] == ["DivergenceError"]
    assert outcomes["slow"] is Fate.PASSED


# The simulation is worth only as much as it can find. So bugs are planted in the real code.

EMPTY_BLOCKS = [InBlock(str(number)) for number in range(4)]
BLOCKS_WITH_SUMS = [InBlock(str(number), [Collective((0, 1), 1)]) for number in range(3)]
INNER_FAILURE = [
    InBlock(
        "outer",
        [Collective((0, 1), 1), InBlock("inner", [Fail(2, "x"), Collective((0, 1, 2), 2)])],
    )
]


@dataclass(frozen=True)
class PlantedFault:
    """A change to the source of a function, and the circumstances in which it does harm."""

    function: Callable[..., object]
    right: str
    wrong: str
    program: Sequence[Statement]
    signal_chance: float = 0.0
    reset_keys: str = ""
    """If it is given, requests for the keys that contain it often meet a reset."""
    is_on_one_host: bool = False

    def check_run(self, seed):
        """Run the program once, and raise ``AssertionError`` if anything goes wrong."""
        world = World(
            3,
            self.program,
            seed,
            signal_chance=self.signal_chance,
            reset_chance=0.25 if self.reset_keys else 0.0,
            reset_keys=self.reset_keys,
            is_on_one_host=self.is_on_one_host,
        )
        outcomes = world.run()
        if not self.signal_chance:
            assert Fate.ENDED not in outcomes.values()


PLANTED_FAULTS = {
    "no objection": PlantedFault(
        Gatekeeper._object_on_store,
        right="is Standing.OPEN:",
        wrong="is None:",
        program=EMPTY_BLOCKS,
        signal_chance=0.1,
    ),
    "an objection in the box is never too late": PlantedFault(
        BallotBox.object,
        right="is not Standing.PASSED:",
        wrong="is not None:",
        program=EMPTY_BLOCKS,
        signal_chance=0.3,
        is_on_one_host=True,
    ),
    "a list is emptied while it is read": PlantedFault(
        BallotBox.empty_after,
        right="exit_number - 1",
        wrong="exit_number",
        program=EMPTY_BLOCKS,
        is_on_one_host=True,
    ),
    "a lost gate stays shut": PlantedFault(
        Gatekeeper.open_if_passed,
        right="if block_exit.has_voted",
        wrong="if False",
        program=EMPTY_BLOCKS,
        reset_keys="gate",
    ),
    "a conclusion is not posted": PlantedFault(
        Filer.file,
        right="self._machine.propose(conclusion)",
        wrong="pass",
        program=INNER_FAILURE,
    ),
    "an early event is dropped": PlantedFault(
        StateMachine.hear,
        right="self._early.append(event)",
        wrong="pass",
        program=EMPTY_BLOCKS + INNER_FAILURE,
    ),
    "a freeze outside the block": PlantedFault(
        StateMachine._due,
        right=" and self.depth >= current.level",
        wrong="",
        program=INNER_FAILURE,
    ),
    "nobody is exposed": PlantedFault(
        StateMachine._apply,
        right="self.rank in body.exposed",
        wrong="False",
        program=INNER_FAILURE,
    ),
    "a ballot is sent twice": PlantedFault(
        Store.add,
        right="return None",
        wrong="return self.add(key, amount)",
        program=EMPTY_BLOCKS,
        reset_keys="votes",
    ),
    "a write is not sent again": PlantedFault(
        Store._write_again,
        right="self._send(write)",
        wrong="pass",
        program=BLOCKS_WITH_SUMS,
        reset_keys="sums",
    ),
    "an audit stops a relay": PlantedFault(
        Voter.cast,
        right="lambda: block_exit.level,",
        wrong="lambda: block_exit.phase > 1,",
        program=BLOCKS_WITH_SUMS,
        reset_keys="votes",
    ),
}


@pytest.mark.parametrize("name", PLANTED_FAULTS)
def test_a_fault_that_is_planted_in_the_real_code_is_caught(name, monkeypatch, caplog):
    fault = PLANTED_FAULTS[name]
    code = faulty_code(fault.function, fault.right, fault.wrong)
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(fault.function, "__code__", code)
        for seed in range(300):
            fault.check_run(seed)

    # With the right code the same seed passes, so it was the fault that was caught.
    caplog.clear()
    fault.check_run(seed)
