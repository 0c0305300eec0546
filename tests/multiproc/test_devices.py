"""A GPU's backend, played by Gloo: a collective returns at once, and the host blocks later and elsewhere."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import DivergenceError, RankError, StallError, agree_raise, agreed
from collsafe._backends import base
from collsafe._backends.c10d import devices, strand, tap

from .support import announce_issues, check_groups, fails, issued, make_model, others, session, until


@pytest.fixture
def queue(monkeypatch):
    """Issues an all-reduce as NCCL would. The tap gets no handle to it, and ``item()`` blocks in C."""
    collsafe.any_rank(False)
    announce_issues()

    def all_reduce(tensor):
        with monkeypatch.context() as patch:
            patch.setattr(tap, "is_queued", lambda *_: True)
            future = dist.all_reduce(tensor, async_op=True).get_future()
        return SimpleNamespace(item=torch._C.Future.wait.__get__(future))

    return all_reduce


@pytest.mark.ranks(3)
@pytest.mark.parametrize("consumed", [True, False])
def test_a_host_that_blocks_later_never_sees_filler(rank, queue, consumed):
    seen = []
    with fails(ranks=[1]), agree_raise():
        if rank == 1:
            issued(others(1), 2)
            raise ValueError
        first, _ = queue(torch.ones(2)), queue(torch.ones(3))
        if consumed:
            first.item()
            seen.append("filler")
    assert not seen
    check_groups()


@pytest.mark.ranks(2)
def test_a_host_that_runs_ahead_does_not_update(rank, queue):
    model = make_model()
    optimizer, before = torch.optim.SGD(model.parameters(), 1), [each.clone() for each in model.parameters()]
    with agreed(model, skip=ValueError) as step:
        model(torch.ones(4, 8)).sum().backward()
        if rank == 1:
            issued([0], 2)
            raise ValueError
        for parameter in list(model.parameters())[-2:]:
            queue(parameter.grad)
        optimizer.step()
    assert step.skipped and all(map(torch.equal, before, model.parameters()))
    check_groups()


@pytest.mark.ranks(2)
def test_a_roll_call_finds_the_operation_behind_a_late_wait(rank, queue):
    with fails(DivergenceError, ranks=[1]) as caught, agree_raise():
        if rank == 0:
            queue(torch.ones(7)).item()
    assert "waiting in all_reduce(float32[7])" in str(caught.error)
    check_groups()


@pytest.mark.ranks(2)
def test_a_stall_ends_a_late_wait(rank, queue):
    with fails(StallError, ranks=[1], recoverable=False), agree_raise(timeout=1.5):
        queue(torch.ones(7)).item() if rank == 0 else until(lambda: False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("text", "recoverable"), [("device-side assert triggered", False), ("out of memory", True)])
def test_a_poisoned_context_is_unrecoverable(rank, text, recoverable):
    with fails(RankError, ranks=[1], recoverable=recoverable) as caught, agree_raise():
        if rank == 1:
            raise RuntimeError(f"CUDA error: {text}")
        dist.all_reduce(torch.ones(1))
    assert ("context is poisoned" in str(caught.error)) != recoverable


@pytest.mark.ranks(2)
def test_the_alarm_is_out_before_anything_touches_the_device(rank, monkeypatch):
    touched = []

    def touching(plain):
        return lambda *args: touched.append(session().teams[0].member.meeting.level) or plain(*args)

    monkeypatch.setattr(strand, "free_frames", touching(base.free_frames))
    monkeypatch.setattr(devices, "ready_for_stand_ins", touching(devices.ready_for_stand_ins))
    with fails(torch.OutOfMemoryError, ranks=[0, 1]), agree_raise():
        raise torch.OutOfMemoryError
    assert touched == [1, 1, 1]


@pytest.mark.ranks(2)
def test_a_captured_operation_is_passed_on_unseen(queue, monkeypatch):
    with agree_raise():
        for capturing in (True, False):
            monkeypatch.setattr(devices, "is_capturing", lambda capturing=capturing: capturing)
            queue(torch.ones(1)).item()
            assert bool(session().teams[0].ledger.counts()) != capturing


@pytest.mark.ranks(2)
def test_a_failure_in_the_middle_of_a_batch_does_not_swallow_later_collectives(rank):
    with fails(ranks=[1]), agree_raise(), dist._coalescing_manager():
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            raise ValueError
    check_groups()
