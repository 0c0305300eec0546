"""Deadlocks are proved, so none of these waits for a timeout: there is none."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import DivergenceError
from collsafe.testing import launch

from .support import batch, check_groups, ddp, fails, fsdp


def block(*args, **options):
    return collsafe.agree_raise(*args, timeout=math.inf, **options)


@pytest.mark.ranks(3, timeout=20)
@pytest.mark.parametrize("how", ["continue", "break", "swallowed"])
def test_one_rank_skips_the_rest_of_a_block(how, rank):
    with fails(DivergenceError, ranks=[1]) as caught:
        for step in range(3):
            with block(name="step"), contextlib.suppress(KeyError):
                if (rank, step) == (1, 1):
                    if how == "continue":
                        continue
                    if how == "break":
                        break
                    raise KeyError
                dist.all_reduce(torch.ones(4))
    assert step == 1
    headline, _, _, title, header, row, site, *_ = str(caught.error).splitlines()
    assert headline.startswith(
        "ranks 0, 2 are waiting in all_reduce(float32[4]) at test_divergence.py:"
    )
    assert headline.endswith(", which rank 1 never issued")
    assert title == "Operations on the default gloo group of ranks 0-2:"
    assert [cell.strip() for cell in header.split("|")] == ["", "ranks 0, 2", "rank 1"]
    assert [cell.strip() for cell in row.split("|")] == [
        "> 1",
        "all_reduce(float32[4])",
        "(not issued)",
    ]
    assert "at test_divergence.py:" in site
    check_groups()


@pytest.mark.ranks(2, timeout=20)
def test_a_collective_hidden_in_rank_0_code(rank):
    model = fsdp()
    with fails(DivergenceError, ranks=[1]) as caught, block(model):
        if rank == 0:
            model[0].weight.full_tensor().sum().item()
    assert "rank 0 is waiting in all_gather" in str(caught.error)
    check_groups()


@pytest.mark.ranks(2, timeout=20)
def test_one_rank_skips_backward(rank):
    model = ddp()
    with fails(DivergenceError, ranks=[1]), block(model):
        loss = model(batch(0)).sum()
        if rank == 0:
            loss.backward()
    check_groups()


@pytest.mark.ranks(2, timeout=20)
def test_a_branch_of_a_sharded_model_that_one_rank_takes(rank):
    from torch import nn

    class Branching(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)) if rank == 0 else self[0](x)

    model = fsdp(Branching(nn.Linear(8, 8), nn.Linear(8, 4)))
    with fails(DivergenceError, ranks=[1]) as caught, block(model), torch.no_grad():
        model(batch(0))
    assert "all_gather" in str(caught.error)


@pytest.mark.ranks(2, timeout=20)
def test_different_counts(rank):
    with fails(DivergenceError, ranks=[0]) as caught, block():
        for size in range(1, 3 + rank):
            dist.all_reduce(torch.ones(size))
    assert "  2 | all_reduce(float32[2])" in str(caught.error)
    assert "> 3 | (not issued)" in str(caught.error)
    check_groups()


@pytest.mark.ranks(2, timeout=20)
def test_different_orders_on_one_group(rank):
    steps = [lambda: dist.all_reduce(torch.ones(4)), dist.barrier]
    with fails(DivergenceError, ranks=[0, 1], recoverable=False) as caught, block():
        for step in steps[:: 1 - 2 * rank]:
            step()
    assert str(caught.error).startswith(
        "rank 1 issued barrier() where rank 0 issued all_reduce(float32[4])\n"
    )


@pytest.mark.ranks(2, timeout=20)
def test_different_orders_across_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    with pytest.raises(DivergenceError) as info, block():
        for group in groups[:: 1 - 2 * rank]:
            dist.barrier(group)
    assert not info.value.recoverable
    assert str(info.value).count("(not issued)") == 2


@pytest.mark.ranks(3, timeout=20)
def test_different_operations_that_did_not_hang(rank):
    with fails(DivergenceError, ranks=[2], recoverable=False) as caught, block():
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))
    assert (
        "rank 2 issued all_reduce(int32[4]) where ranks 0-1 issued all_reduce(float32[4])"
        in str(caught.error)
    )


@pytest.mark.ranks(3, timeout=20)
def test_differently_named_blocks(rank):
    with fails(DivergenceError, ranks=[1]) as caught, block(name="eval" if rank == 1 else "train"):
        pass
    assert "rank 1 reached the end of block 'eval' (test_divergence.py:" in str(caught.error)
    assert "while ranks 0, 2 reached the end of block 'train'" in str(caught.error)
    with block():
        check_groups()


@pytest.mark.ranks(3, timeout=20)
def test_one_rank_skips_an_inner_block(rank):
    with fails(DivergenceError, ranks=[1]), block(name="outer"):
        if rank != 1:
            with contextlib.suppress(Exception), block(name="inner"):
                pass
    check_groups()


@pytest.mark.ranks(2, timeout=20)
def test_blocks_on_different_groups(rank):
    other = dist.new_group()
    with block(), block(other):
        pass
    with pytest.raises(DivergenceError, match="never reached"), block(other if rank else None):
        pass


@pytest.mark.ranks(2, timeout=20)
def test_a_rank_that_strays_between_blocks(rank):
    with pytest.raises(DivergenceError) as info:
        for _ in range(2):
            with block():
                pass
            if rank == 0:
                dist.all_reduce(torch.ones(2))
    assert not info.value.recoverable
    assert "rank 0 is waiting in all_reduce(float32[2]) at test_divergence.py" in str(info.value)
    assert "(outside any block)" in str(info.value)


@pytest.mark.parametrize("finisher", [0, 2])
def test_a_rank_finishes_while_others_enter_a_block(finisher):
    def train():
        for _ in range(1 if dist.get_rank() == finisher else 2):
            with block():
                dist.barrier()
        return dist.get_world_size()

    for outcome in launch(train, 3, timeout=20):
        if outcome.rank == finisher:
            assert outcome.value == 3
        else:
            assert isinstance(outcome.error, DivergenceError), outcome
            assert outcome.error.ranks == [finisher]
            assert str(outcome.error).startswith(f"rank {finisher} finished the program")


MISMATCHES = {
    "shape": (lambda odd: dist.all_reduce(torch.ones(3 + 60 * odd)), "all_reduce(float32[63])"),
    "layout": (
        lambda odd: dist.all_reduce(torch.ones((2, 3) if odd else (3, 2))),
        "all_reduce(float32[2, 3])",
    ),
    "dtype": (
        lambda odd: dist.all_reduce(torch.ones(3).double() if odd else torch.ones(3)),
        "all_reduce(float64[3])",
    ),
    "root": (lambda odd: dist.broadcast(torch.ones(3), int(odd)), "broadcast(float32[3], root=1)"),
}


@pytest.mark.sampled(keep=4)
@pytest.mark.ranks(3, timeout=20)
@pytest.mark.parametrize("what", MISMATCHES)
@pytest.mark.parametrize("by_variable", [False, True])
def test_strict_mode_stops_a_mismatch_before_it_is_issued(what, by_variable, rank, monkeypatch):
    monkeypatch.setenv("COLLSAFE_STRICT", str(int(by_variable)))
    issue, text = MISMATCHES[what]
    with pytest.raises(DivergenceError) as info, block(strict=not by_variable):
        dist.barrier()
        issue(rank == 1)
    assert info.value.recoverable
    assert 1 in info.value.ranks
    assert f"{text} at test_divergence.py:" in str(info.value).splitlines()[0]
    check_groups()


def test_control_without_strict_mode_gloo_aborts_the_process():
    outcomes = launch(lambda: MISMATCHES["shape"][0](dist.get_rank() == 1), timeout=5)
    assert "killed" in [outcome.status for outcome in outcomes]
