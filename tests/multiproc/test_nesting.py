"""Blocks in blocks, on one group and on several."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist

import collsafe

from .support import announce_issues, await_peer, check_groups, fails, issued, signal_peers


def halves():
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    return groups[dist.get_rank() // 2]


@pytest.mark.ranks(3)
def test_an_inner_failure_can_be_handled_inside_the_outer_block(rank):
    with collsafe.agree_raise(name="outer"):
        with fails(ranks=[2]), collsafe.agree_raise(name="inner"):
            if rank == 2:
                raise ValueError
            dist.barrier()
        check_groups()


@pytest.mark.ranks(3)
def test_an_inner_failure_keeps_its_cause_through_the_outer_block(rank):
    with (
        fails(ranks=[2]) as caught,
        collsafe.agree_raise(name="outer"),
        collsafe.agree_raise(name="inner"),
    ):
        if rank == 2:
            raise ValueError("deep")
        dist.barrier()
    assert len(caught.error.failures) == 1
    assert str(caught.error).count("Traceback") == 1
    check_groups()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("inner", ["world", "half"])
@pytest.mark.parametrize("peers_wait_in", ["collective", "exit"])
def test_an_inner_handler_cannot_swallow_an_outer_failure(inner, peers_wait_in, rank):
    group = halves() if inner == "half" else None
    for attempt in range(3):
        swallowed = False
        with fails(ranks=[1]), collsafe.agree_raise(name="outer"):
            if rank == 1:
                await_peer(f"inside/{attempt}/0")
                raise ValueError
            try:
                with collsafe.agree_raise(group, name="inner"):
                    signal_peers(f"inside/{attempt}/{rank}")
                    if peers_wait_in == "collective":
                        dist.barrier(group)
            except Exception:
                swallowed = True
        assert not swallowed
        with collsafe.agree_raise(), collsafe.agree_raise(group):
            check_groups(*filter(None, [group]))


@pytest.mark.ranks(4)
def test_a_subgroup_handles_its_own_failure(rank):
    half = halves()
    expectation = fails(ranks=[3]) if rank >= 2 else contextlib.nullcontext()
    with collsafe.agree_raise():
        with expectation, collsafe.agree_raise(half):
            if rank == 3:
                raise ValueError
            dist.barrier(half)
        check_groups(half)


@pytest.mark.ranks(4)
def test_a_subgroups_failure_reaches_the_world(rank):
    half = halves()
    with fails(ranks=[3]), collsafe.agree_raise():
        with collsafe.agree_raise(half):
            if rank == 3:
                raise ValueError
            dist.barrier(half)
        dist.barrier()
    check_groups(half)


@pytest.mark.ranks(4)
def test_a_world_collective_in_a_subgroups_block_is_left_to_the_world(rank):
    half, ran_on = halves(), False
    with fails(ranks=[3]), collsafe.agree_raise(), collsafe.agree_raise(half):
        announce_issues()
        if rank == 3:
            issued([0, 1, 2])
            raise ValueError
        dist.barrier()
        ran_on = True
    assert not ran_on
    check_groups(half)


@pytest.mark.ranks(4)
def test_outsiders_are_never_handed_filler(rank):
    half = halves()
    with collsafe.agree_raise():
        pass
    with fails(collsafe.RankError, ranks=[3], recoverable=False) as caught:  # noqa: SIM117
        with collsafe.agree_raise(half):
            announce_issues()
            if rank == 3:
                issued([0, 1, 2])
                raise ValueError
            dist.barrier()
    assert "ranks that are not in the block" in str(caught.error)


@pytest.mark.sampled(keep=1)
@pytest.mark.ranks(4, timeout=120)
@pytest.mark.parametrize("seed", range(3))
def test_random_failures_at_every_depth(seed, rank):
    half, chooser = halves(), random.Random(seed)
    for _ in range(40):
        failures = {
            (chooser.randrange(4), chooser.randrange(6)) for _ in range(chooser.randrange(3))
        }

        def point(number, group=None, failures=failures):
            if (rank, number) in failures:
                raise ValueError
            total = torch.ones(number + 1)
            dist.all_reduce(total, group=group)
            assert total[0] == dist.get_world_size(group)

        outcome = None
        try:
            with collsafe.agree_raise(name="epoch"):
                point(0, half)
                with collsafe.agree_raise(name="step"):
                    point(1, half)
                    with collsafe.agree_raise(half):
                        point(2, half)
                        point(3, half)
                    point(4)
                point(5, half)
        except collsafe.RankError as error:
            assert isinstance(error, ValueError), str(error)
            outcome = error.ranks
        outcomes = [None] * 4
        dist.all_gather_object(outcomes, outcome)
        assert outcomes == [outcome] * 4
        assert bool(outcome) == bool(failures)
        assert set(outcome or ()) <= {culprit for culprit, _ in failures}
