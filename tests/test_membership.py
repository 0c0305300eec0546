"""Lost ranks are replaced, or all ranks end alike, in every interleaving of the real membership.

``Run`` itself checks that no rank hangs, that no vote is split, that no sound rank is evicted, and
that all ranks end at one step.
"""

import logging
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import pytest

from collsafe._protocol.diagnosis.lost_ranks import lost
from collsafe._protocol.machine import StateMachine
from collsafe._protocol.membership import Departure, Membership
from collsafe._protocol.messages import Verdict
from collsafe._store.departures import DepartureLog
from collsafe._store.lookout import TeamLookout
from collsafe._store.members import Members
from collsafe._store.vote import Voter
from collsafe._store.waiter import Waiter

from .simulation.planting import faulty_code
from .simulation.respawning import REFUSAL, STEPS, Blow, Mishap, Place, Run, Scenario

SAMPLE = int(os.environ.get("COLLSAFE_TEST_WORLDS", 100)) // 5
IN_LOOP = (Place.WORK, Place.VOTE, Place.VOTE, Place.SUBGROUPS_VOTE)


@pytest.fixture(autouse=True)
def no_fault_in_a_monitor(caplog):
    """A monitor survives its own exceptions, and only logs them."""
    caplog.set_level(logging.ERROR, "collsafe")
    yield
    messages = [record.message for record in caplog.get_records("call")]
    assert not [message for message in messages if "a bug" in message]


def draw_scenario(seed, blow, place=None, budget=9):
    """Kills of one rank or two in the loop and perhaps anywhere later, and one ``blow``."""
    draw = random.Random(seed)
    size = draw.choice((2, 3, 3, 4))

    def ranks(count):
        return tuple(draw.sample(range(size), count))

    mishaps = [
        Mishap(Blow.KILL, ranks(draw.choice((1, 1, size - 1))), draw.choice(IN_LOOP)),
        Mishap(blow, ranks(1), place or draw.choice(list(Place))),
    ]
    return Scenario(
        size,
        mishaps,
        budget,
        ranks_per_host=draw.choice((1, 2, 2, size)),
        subgroup=draw.choice(((), tuple(sorted(ranks(2))))) if size > 2 else (),
        failing_rank=draw.choice((None, *ranks(1))),
        reset_chance=draw.choice((0, 0, 0.01)),
        late_chance=draw.choice((0, 0, 0.02)),
    )


def check_run(scenario, seed):
    """Also check that the loop is finished, unless there is a reason. Return the run."""
    run = Run(scenario, seed)
    run.run()
    struck = [rank for mishap in run.struck for rank in mishap.ranks]
    blows = {mishap.blow for mishap in run.struck}
    has_copy = len(set(struck)) < scenario.size
    if has_copy and len(struck) <= scenario.budget and blows <= {Blow.KILL, Blow.STOP, Blow.HANG}:
        assert run.endings
        assert all(ending.serial == STEPS for ending in run.endings), "a sound run has failed"
    return run


def reasons(runs):
    problems = {ending.verdict.problem for run in runs for ending in run.endings if ending.verdict}
    return " ".join(map(str, problems))


@pytest.mark.parametrize(
    ("blow", "place"),
    [(Blow.KILL, None), (Blow.KILL, Place.MEETING), (Blow.STOP, None), (Blow.HANG, Place.WORK)],
)
def test_ranks_that_are_killed_or_stuck_are_replaced(blow, place):
    runs = [check_run(draw_scenario(seed, blow, place), seed) for seed in range(SAMPLE)]
    replaced = [run for run in runs if run.endings and run.endings[0].verdict is None]
    assert any(len(run.struck) == 2 and run.endings[0].generation >= 2 for run in replaced)


@pytest.mark.parametrize(
    ("blow", "budget", "reason"),
    [
        (Blow.REFUSE, 9, REFUSAL),
        (Blow.EXIT, 9, "has ended by itself"),
        (Blow.KILL, 1, "--respawn 1 allows no more"),
        pytest.param(Blow.LOSE_HOST, 9, "no supervisor has reported", marks=pytest.mark.slow),
    ],
)
def test_after_a_refusal_all_ranks_end_alike(blow, budget, reason):
    seeds = range(SAMPLE)
    runs = [check_run(draw_scenario(seed, blow, budget=budget), seed) for seed in seeds]
    assert reason in reasons(runs)


def kill(*ranks, at=Place.VOTE):
    return Mishap(Blow.KILL, ranks, at)


def test_an_eviction_is_not_taken_back_by_a_rank_that_is_behind():
    run = Run(Scenario(2, ()), seed=0)

    def evict():
        log = DepartureLog(run.open_store(run.scheduler.waker(), lambda: None), "prefix")
        for generation in (1, 3, 2):
            log.evict(0, generation)
        assert log.is_evicted(0, birth=3)
        assert not log.is_evicted(0, birth=4)

    run.scheduler.start_process(None, evict)
    run.scheduler.run()


def test_a_refusal_names_only_the_ranks_that_were_not_replaced():
    membership = Membership(size=4, budget=2)
    membership.hear(Departure(0, "host", -9))
    membership.move_on()
    membership.note_met()
    membership.hear(Departure(1, "host", -9))
    membership.move_on()
    membership.hear(Departure(2, "host", -9, refusal="the budget is spent"))
    verdict = membership.overdue_end()
    assert [cause.ranks for cause in verdict.causes] == [(1,), (2,)]
    assert verdict.survivors == (0, 3)


def test_a_refusal_has_the_supervisors_word_on_how_each_rank_ended():
    membership = Membership(size=4, budget=1)
    membership.hear(Departure(1, "host", -11))
    membership.hear(Departure(2, "host", 3, refusal="the budget is spent"))
    found = lost([1, 2], {}, "the connection was closed", detail="the last calls")
    causes = membership.refused(Verdict((found,))).causes
    assert [cause.message for cause in causes] == [
        "lost rank 1 on host: the process is gone (it died of SIGSEGV)",
        "lost rank 2 on host: the process is gone (it exited with status 3)",
    ]
    assert [cause.traceback for cause in causes] == ["the last calls", ""]


class PlantedFault(NamedTuple):
    """A change to the source of a function, and a scenario in which it does harm."""

    function: Callable[..., object]
    right: str
    wrong: str
    scenario: Scenario
    symptom: str


RELAY_IS_KILLED = Scenario(3, [kill(0)] * 5, late_chance=0.1)
LATE_REPLIES = Scenario(3, [kill(0)] * 5, ranks_per_host=1, late_chance=0.25)
BESIDE_A_SUBGROUP = Scenario(3, [kill(2)] * 5, ranks_per_host=1, subgroup=(0, 1), late_chance=0.1)
REFUSAL_AT_A_KILL = Scenario(
    4, [kill(0, 2, at=Place.WORK), Mishap(Blow.REFUSE, (1,), Place.PAUSE)], late_chance=0.2
)

PLANTED_FAULTS = {
    "a rank leaves its exit as soon as the job pauses": PlantedFault(
        Waiter.is_in_vain.fget,
        right="is_known or not",
        wrong="True or not",
        scenario=RELAY_IS_KILLED,
        symptom="is split",
    ),
    "a subgroup's end is passed on with no objection": PlantedFault(
        StateMachine._pass_on,
        right="is Standing.OPEN:",
        wrong="is None:",
        scenario=BESIDE_A_SUBGROUP,
        symptom="is split",
    ),
    "a late reply is given up": PlantedFault(
        Voter._patience,
        right=" and not job.is_settling",
        wrong="",
        scenario=LATE_REPLIES,
        symptom="is split",
    ),
    "a late reply gets the blame for a stall": PlantedFault(
        TeamLookout.judge_silent_store,
        right="is_silent and ",
        wrong="",
        scenario=Scenario(2, [Mishap(Blow.HANG, (1,), Place.WORK)], late_chance=0.2),
        symptom="sound",
    ),
    "a death in a meeting is overlooked": PlantedFault(
        Membership.overdue_end,
        right="last is None and missed",
        wrong="last is None and missed and self.met_in == self.generation",
        scenario=Scenario(3, [kill(0, at=Place.WORK), kill(1, at=Place.MEETING)]),
        symptom="hung",
    ),
    "a meeting waits for a newcomer that has ended": PlantedFault(
        Membership._is_meeting_hopeless,
        right="self.met_in if",
        wrong="self.generation if",
        scenario=Scenario(3, [kill(0, at=Place.WORK), Mishap(Blow.EXIT, (0,), Place.SET_UP)]),
        symptom="hung",
    ),
    "a refusal comes between two jobs": PlantedFault(
        Members.attach,
        right="if self.is_closed:",
        wrong="if False:",
        scenario=Scenario(4, [kill(0, 1, at=Place.WORK)], budget=1),
        symptom="hung",
    ),
    "a refusal passes over a departure": PlantedFault(
        Members.refuse,
        right="range(heard + 1, length)",
        wrong="()",
        scenario=REFUSAL_AT_A_KILL,
        symptom="survivors differ",
    ),
    "an eviction hits the newcomer": PlantedFault(
        DepartureLog.is_evicted,
        right=">= birth",
        wrong=">= 0",
        scenario=Scenario(3, [Mishap(Blow.STOP, (1,), Place.VOTE)]),
        symptom="sound rank",
    ),
}


@pytest.mark.parametrize("name", PLANTED_FAULTS)
def test_a_fault_that_is_planted_in_the_real_code_is_caught(name, monkeypatch, caplog):
    fault = PLANTED_FAULTS[name]
    code = faulty_code(fault.function, fault.right, fault.wrong)
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match=fault.symptom):
        patch.setattr(fault.function, "__code__", code)
        for seed in range(300):
            check_run(fault.scenario, seed)

    # With the right code the same seed passes, so it was the fault that was caught.
    caplog.clear()
    check_run(fault.scenario, seed)
