"""Ranks that are slow, stuck or gone."""

import math
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import RankLostError, StallError
from collsafe.testing import launch, site

from ..tracing import Joined, Trace
from .support import await_peer, fails, signal_peers, until


def read_forever():
    while True:
        time.sleep(0.01)


def two_blocks(timeout, collective=True):
    for _ in range(2):
        with collsafe.agree_raise(name="step", timeout=timeout):
            site("work")
            if collective:
                dist.all_reduce(torch.ones(2))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("peers_wait_in", ["collective", "exit"])
def test_a_stall_names_the_late_ranks_with_their_stack(peers_wait_in, rank):
    with (
        fails(StallError, ranks=[1, 2], recoverable=False) as caught,
        collsafe.agree_raise(timeout=timedelta(seconds=1)),
    ):
        if rank in (1, 2):
            read_forever()
        if peers_wait_in == "collective":
            dist.barrier()
    text = str(caught.error)
    assert text.startswith("ranks 1-2 made no progress for ")
    assert "the timeout of 1.0 s ran out" in text
    assert text.count("in read_forever") == 1, "equal stacks are folded"
    place = "in barrier()" if peers_wait_in == "collective" else "at the end of"
    assert f"ranks 0, 3: waiting {place}" in text


@pytest.mark.ranks(2)
def test_a_stall_shows_the_exception_that_a_blocked_handler_hides(rank):
    with fails(StallError, ranks=[1], recoverable=False) as caught, collsafe.agree_raise(timeout=1):
        if rank:
            try:
                raise OSError("disk full")
            finally:
                read_forever()
    assert "It is handling this exception" in str(caught.error)
    assert "OSError: disk full" in str(caught.error)


@pytest.mark.ranks(3)
def test_a_stall_during_catch_up_keeps_the_first_error(rank):
    with (
        fails(StallError, ranks=[1, 2], recoverable=False) as caught,
        collsafe.agree_raise(timeout=1),
    ):
        if rank == 1:
            raise ValueError("first")
        if rank == 2:
            read_forever()
    assert "ValueError: first" in str(caught.error)


def test_one_line_says_who_waits_for_whom_at_growing_intervals(monkeypatch):
    def wait_for_rank_1():
        with collsafe.agree_raise():
            pass
        with collsafe.agree_raise():
            time.sleep(9 * (dist.get_rank() == 1))
        return dist.get_world_size()

    monkeypatch.setenv("COLLSAFE_WARN_AFTER", "2")
    outcomes = launch(wait_for_rank_1, 3)
    assert outcomes.values() == [3, 3, 3]
    lines = [
        line for outcome in outcomes for line in outcome.output.splitlines() if "collsafe" in line
    ]
    assert len(lines) == 2, lines
    for line in lines:
        assert line.startswith("collsafe: ranks 0, 2 have waited ")
        assert " for rank 1 (rank 1: running at test_stalls.py:" in line
    first, second = sorted(float(line.split()[6]) for line in lines)
    assert second >= 2 * first - 0.2


@pytest.mark.ranks(2)
def test_the_groups_own_timeout_is_explained_before_and_after(rank, caplog):
    group = dist.new_group(timeout=timedelta(seconds=4))
    with (
        fails(StallError, ranks=[1], recoverable=False) as caught,
        collsafe.agree_raise(timeout=math.inf),
    ):
        if rank:
            read_forever()
        dist.barrier(group)
    assert "the process group's own timeout ran out on rank 0" in str(caught.error)
    assert rank or "for rank 1 (rank 1: running at test_stalls.py" in caplog.text
    assert rank or "The process group times out at 4.0 s" in caplog.text


@pytest.mark.ranks(2)
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_never_reaches_its_first_block(late, rank):
    if rank == late:
        return await_peer("done")
    with (
        fails(StallError, ranks=[late], recoverable=False) as caught,
        collsafe.agree_raise(timeout=1),
    ):
        pass
    signal_peers("done")
    assert "has not reached its first block" in str(caught.error)


def test_a_rank_that_cannot_be_released_is_ended(monkeypatch):
    monkeypatch.setenv("COLLSAFE_GRACE", "1")
    peer, stuck = launch(lambda: two_blocks(1), inject="hang@work:rank=1,step=1")
    assert isinstance(peer.error, StallError)
    assert (stuck.status, stuck.exit_code) == ("exited", 70)
    assert "StallError: rank 1 made no progress" in stuck.output
    assert "Ending the process with status 70" in stuck.output


@pytest.mark.ranks(3)
@pytest.mark.inject("gil_hang@work:rank=1,step=1")
def test_a_held_gil_is_a_stall_and_not_a_loss():
    with fails(StallError, ranks=[1], recoverable=False) as caught:
        two_blocks(3)
    assert "holds the GIL" in str(caught.error)


collsafe.testing.fault("freeze")(lambda: os.kill(os.getpid(), signal.SIGSTOP))


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("stopped", [0, 1])
@pytest.mark.parametrize("collective", [True, False])
def test_a_stopped_process_is_a_stall_even_if_it_hosts_the_store(stopped, collective):
    outcomes = launch(
        lambda: two_blocks(2, collective), inject=f"freeze@work:rank={stopped},step=1", timeout=8
    )
    error = outcomes[1 - stopped].error
    assert isinstance(error, StallError), outcomes
    assert error.ranks == [stopped]


@pytest.mark.parametrize("fault", ["kill", "exit", "sigterm"])
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("collective", [True, False])
@pytest.mark.sampled(pairs=True)
def test_a_lost_rank_is_named(fault, victim, collective):
    outcomes = launch(
        lambda: two_blocks(math.inf, collective),
        3,
        inject=f"{fault}@work:rank={victim},step=1",
        timeout=20,
    )
    outcomes.assert_all_raised(RankLostError)
    for outcome in outcomes:
        if outcome.rank != victim:
            assert (outcome.error.ranks, outcome.error.recoverable) == ([victim], False)
            assert str(outcome.error).startswith(f"lost rank {victim}")
            assert "Connection closed" not in str(outcome.error)


@pytest.mark.parametrize("step", [0, 1], ids=["first block", "later"])
def test_a_lost_rank_on_another_host_is_known_by_its_connection(step):
    def train():
        from collsafe._runtime import processes

        processes.machine = lambda: ""
        if step == 0:
            dist.barrier()
            site("work")
        two_blocks(math.inf)

    outcomes = launch(train, 3, inject=f"kill@work:rank=1,step={step}", timeout=20)
    outcomes.assert_all_raised(RankLostError)
    assert outcomes[0].error.ranks == outcomes[2].error.ranks == [1]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_whose_loader_workers_keep_its_sockets_open(victim):
    def train():
        with collsafe.agree_raise():
            pass
        if os.fork() == 0:
            time.sleep(60)
        site("forked")
        two_blocks(math.inf)

    outcomes = launch(train, inject=f"kill@forked:rank={victim}", timeout=20)
    outcomes.assert_all_raised(RankLostError)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_of_an_exception_between_blocks(victim):
    def train():
        two_blocks(math.inf)
        site("between")
        two_blocks(math.inf)

    peer = launch(train, inject=f"value_error@between:rank={victim}", timeout=20)[1 - victim]
    assert isinstance(peer.error, RankLostError)
    assert "it exited on an uncaught ValueError: injected" in str(peer.error)
    assert 'site("between")' in str(peer.error)


@pytest.mark.sampled(keep=2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["log", "votes", "report"])
@pytest.mark.parametrize("junk", [b"\x80\x04junk", b'{"Event":[0]}'], ids=["bytes", "json"])
def test_a_malformed_record(where, junk, rank, monkeypatch):
    from collsafe._protocol import wire
    from collsafe._store import ballot_box

    from .support import store

    if where == "votes":
        monkeypatch.setattr(ballot_box, "make_descriptors", lambda size: [])
    trace = Trace()
    with collsafe.agree_raise():
        pass
    await_peer("passed") if rank else signal_peers("passed")
    key, raw = trace.of(Joined)[0].prefix + ("/log/0" if where == "log" else "/1/votes"), store()
    key = f"collsafe/{raw.get('collsafe/scope').decode()}/{key}"
    while hasattr(raw, "underlying_store"):
        raw = raw.underlying_store
    if rank and where == "report":
        encode = wire.encode
        wire.encode = lambda message: (
            junk if type(message).__name__ == "FailureReport" else encode(message)
        )
    elif rank:
        raw.set(key, junk)
        until(lambda: raw.check([key]))
    with (
        pytest.raises(collsafe.RankError, match="malformed record") as info,
        collsafe.agree_raise(),
    ):
        if rank:
            raise ValueError
    assert not info.value.recoverable
