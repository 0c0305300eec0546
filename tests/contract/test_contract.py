"""What every backend promises. ``COLLSAFE_TEST_BACKENDS`` chooses among gloo, mpi, sim and nccl."""

import random
import signal
import threading
import time

import pytest

import collsafe
from collsafe import DivergenceError, RankError, StallError, agree_raise, agreed

from .wires import backends, fails, on_ranks, run_on, still_works, until

every_backend = pytest.mark.parametrize("backend", backends())


def fail_if(condition, kind=ValueError):
    if condition:
        raise kind("the real cause")


@on_ranks()
def test_all_raise_the_real_error(wire):
    for culprits in ([1], [0], [0, 2], [0, 1, 2]):
        with fails(KeyError, ranks=culprits) as caught, agree_raise(wire.target, name="load"):
            fail_if(wire.rank in culprits, KeyError)
        assert "in block 'load': 'the real cause'" in str(caught.error).splitlines()[0]
        assert "in fail_if" in caught.error.failures[0].traceback
        assert (caught.error.__cause__ is not None) == (wire.rank in culprits)
    still_works(wire)


@on_ranks()
def test_peers_inside_a_collective_raise_and_do_not_run_on(wire):
    for call in (lambda: wire.sum(1), lambda: wire.broadcast("text", 1)):
        with fails(ranks=[1]), agree_raise(wire.target):
            assert wire.sum(1) == 3
            fail_if(wire.rank == 1)
            call()
            wire.sum(1)
            pytest.fail("it ran on")
        still_works(wire)


@on_ranks()
def test_peers_in_a_send_or_a_receive_raise_and_no_message_is_left_over(wire):
    with fails(ranks=[1]), agree_raise(wire.target):
        fail_if(wire.rank == 1)
        wire.send(13, 1) if wire.rank == 0 else wire.receive(1)
    with agree_raise(wire.target):
        if wire.rank == 1:
            assert wire.receive(0) == 7
            wire.send(8, 2)
        else:
            assert (wire.send(7, 1) if wire.rank == 0 else wire.receive(1) - 8) in (None, 0)


@on_ranks()
def test_a_peer_on_a_subgroup_is_released(wire):
    part = wire.among([1, 2])
    for culprit in (0, 1):
        with fails(ranks=[culprit]), agree_raise(wire.target):
            fail_if(wire.rank == culprit)
            if part:
                part.sum(1)
        assert not part or part.sum(wire.rank) == 3
    still_works(wire)


@on_ranks()
def test_a_subgroups_failure_stays_in_the_subgroup(wire):
    part = wire.among([1, 2])
    with agree_raise(wire.target):
        if part:
            with fails(ranks=[2]), agree_raise(part.target):
                fail_if(wire.rank == 2)
                part.sum(1)
        assert wire.sum(1) == 3


@on_ranks()
def test_an_outer_failure_passes_through_inner_blocks(wire):
    part = wire.among([1, 2])
    for inner in (wire, part):
        with fails(ranks=[1]), agree_raise(wire.target, name="outer"):
            fail_if(wire.rank == 1)
            if inner:
                try:
                    with agree_raise(inner.target, name="inner"):
                        inner.sum(1)
                except Exception:
                    pytest.fail("an inner handler caught it")
        still_works(wire)


@on_ranks()
def test_random_failures_in_a_row_have_one_outcome(wire):
    part, schedule = wire.among([0, 2]), random.Random(0)
    for step in range(100):
        points = {
            schedule.randrange(3): schedule.randrange(4) for _ in range(schedule.randrange(3))
        }
        with agreed(wire.target, skip=ValueError, max_skips=100) as outcome:
            fail_if(points.get(wire.rank) == 0)
            assert wire.sum(step) == 3 * step
            with agree_raise(wire.target):
                fail_if(points.get(wire.rank) == 1)
                assert not part or part.sum(step) == 2 * step
            fail_if(points.get(wire.rank) == 2)
            assert wire.broadcast(step, 2) == step
            fail_if(points.get(wire.rank) == 3)
        assert outcome.skipped == bool(points)
        assert not points or set(outcome.error.ranks) <= set(points)


@on_ranks()
def test_an_exit_reaches_all_as_itself(wire):
    for kind in (KeyboardInterrupt, SystemExit):
        with pytest.raises(kind), agree_raise(wire.target):
            fail_if(wire.rank == 2, kind)
            wire.sum(1)
    still_works(wire)


@on_ranks()
def test_a_skipped_collective_is_diagnosed(wire):
    with fails(DivergenceError, ranks=[1]) as caught, agree_raise(wire.target):
        if wire.rank != 1:
            wire.sum(1)
    assert "wires.py" in str(caught.error)
    still_works(wire)


@pytest.mark.sampled(keep=2)
@on_ranks()
def test_a_busy_peer_is_waited_for(wire):
    with fails(ranks=[1]), agree_raise(wire.target):
        fail_if(wire.rank == 1)
        if wire.rank == 0:
            time.sleep(4)  # Longer than it takes to find a rank that is blocked for good.
        wire.sum(1)
    still_works(wire)


@on_ranks()
def test_loop_helpers(wire):
    assert [collsafe.any_rank(wire.rank == 2, wire.target), collsafe.any_rank(False)] == [
        True,
        False,
    ]
    assert list(collsafe.together(range(2 + wire.rank), wire.target, pad=False)) == [0, 1]
    metrics = collsafe.reduce_metrics(
        {"all": wire.rank, f"own{wire.rank % 2}": 10 * wire.rank}, wire.target
    )
    assert metrics == {"all": 1, "own0": 10, "own1": 10}
    batches = collsafe.together(range(9), wire.target, stop_on=signal.SIGUSR1)
    seen = [
        signal.raise_signal(signal.SIGUSR1) if (wire.rank, item) == (1, 3) else item
        for item in batches
    ]
    assert (len(seen), batches.signal) == (4, signal.SIGUSR1)
    with fails(collsafe.NonFiniteError, ranks=[2]), agree_raise(wire.target):
        collsafe.check_finite(float("inf") if wire.rank == 2 else 0.0)


def stuck_here():
    until(lambda: False, 60)


@on_ranks()
def test_a_stall_names_the_stuck_rank_and_ends_later_blocks(wire):
    still_works(wire)
    with (
        fails(StallError, ranks=[1], recoverable=False) as caught,
        agree_raise(wire.target, timeout=1.5),
    ):
        if wire.rank == 1:
            stuck_here()
        wire.sum(1)
    assert "in stuck_here" in str(caught.error)
    with pytest.raises(StallError), agree_raise(wire.target):
        pytest.fail("it was entered")


@on_ranks()
def test_a_watchdog_names_the_stuck_rank(wire):
    still_works(wire)
    with (
        fails(StallError, ranks=[2], recoverable=False) as caught,
        collsafe.Watchdog(1.5, wire.target),
    ):
        if wire.rank == 2:
            stuck_here()
        still_works(wire)
    assert "in stuck_here" in str(caught.error)


@every_backend
def test_a_rank_that_dies_between_blocks_leaves_its_traceback(backend):
    def body(wire):
        still_works(wire)
        fail_if(wire.rank == 1, ZeroDivisionError)
        still_works(wire)

    outcomes = run_on(backend, body)
    assert [outcome.status for outcome in outcomes] == ["raised"] * 3
    for error in (outcomes[0].error, outcomes[2].error):
        assert isinstance(error, RankError) and (error.ranks, error.recoverable) == ([1], False)


@every_backend
def test_an_injected_fault_reaches_all(backend):
    def body(wire):
        with agree_raise(wire.target):
            wire.sum(1)
            wire.sum(2)

    for outcome in run_on(backend, body, inject="runtime_error@before_collective:1:rank=1"):
        assert isinstance(outcome.error, RuntimeError) and outcome.error.ranks == [1]


@on_ranks()
def test_a_block_in_another_thread(wire):
    def work():
        with fails(ranks=[1]) as caught, agree_raise(wire.target):
            fail_if(wire.rank == 1)
        results.append(caught.error)

    results = []
    (thread := threading.Thread(target=work)).start()
    thread.join(30)
    assert len(results) == 1
    still_works(wire)
