"""Padding gives no wrong update to a loop that sums its gradients, or keeps them on their ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local

import collsafe

from .support import ddp, fails, make_model
from .test_padding import alone, assert_alike, loss_of, sgd, stream

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.ranks(3, timeout=120)]

LENGTHS = (2, 4, 3)


def train_by_hand(model, lengths, divides, pad=None, max_norm=1e9, has_scaler=False):
    assert dist.get_world_size() == 3
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler("cpu", enabled=has_scaler)
    for rows in collsafe.together(stream(lengths), pad=pad):
        loss = loss_of(model, rows)
        if divides == "loss":
            loss = loss / 3
        if divides == "inside the loss":
            loss = (loss / 3).sum()
        scaler.scale(loss).backward()
        for weight in model.parameters():
            if divides == "before":
                weight.grad.data /= 3
            dist.all_reduce(weight.grad)
            if divides == "after":
                weight.grad.data /= 3
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_sum_is_refused_before_its_update_and_an_average_is_exact(has_scaler):
    model = make_model(buffers=False)
    with fails(RuntimeError, ranks=[0]) as caught:
        train_by_hand(model, LENGTHS, None, has_scaler=has_scaler)
    assert "sums its gradients" in str(caught.error)
    assert_alike(model, train_by_hand(make_model(buffers=False), (2, 2, 2), None))

    for divides, pad in [
        ("loss", None),
        ("before", None),
        ("after", None),
        ("inside the loss", True),
    ]:
        model = make_model(buffers=False)
        train_by_hand(model, LENGTHS, divides, pad, has_scaler=has_scaler)
        assert_alike(model, alone(LENGTHS))


def test_a_sum_that_clipping_makes_small_is_exact():
    model = train_by_hand(make_model(buffers=False), LENGTHS, None, max_norm=1e-2)
    assert_alike(model, alone(LENGTHS, max_norm=1e-2))


def test_an_optimizer_that_averages_in_its_own_step_is_exact():
    class Averaging(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                dist.all_reduce(weight.grad)
                weight -= 0.1 * weight.grad / 3

    model = make_model(buffers=False)
    optimizer = Averaging(model.parameters(), {})
    for rows in collsafe.together(stream(LENGTHS)):
        loss_of(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_alike(
        model, alone(LENGTHS, make_optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1))
    )


@pytest.mark.parametrize("kind", ["plain", "no_sync", "hook"])
def test_local_sgd_is_refused_before_a_wrong_update(kind):
    def make():
        model = make_model(buffers=False)
        if kind != "plain":
            model = ddp(model)
            model.require_backward_grad_sync = kind == "hook"
        if kind == "hook":
            state = post_local.PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False)
            model.register_comm_hook(state, post_local.post_localSGD_hook)
        return model

    def run(model, lengths):
        optimizer = sgd(model)
        for number, rows in enumerate(collsafe.together(stream(lengths))):
            loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            for weight in model.parameters() if number % 2 else ():
                dist.all_reduce(weight.data)
                weight.data /= 3
        return model

    expected = run(make(), (2, 2, 2))
    model = make()
    with fails(RuntimeError, ranks=[0]) as caught:
        run(model, LENGTHS)
    assert "local SGD" in str(caught.error)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("alias", [lambda labels: labels.data, torch.Tensor.numpy])
def test_an_uncounted_edit_of_a_later_item_is_not_made_twice(alias, rank):
    batches = collsafe.together(torch.ones(2) for _ in range(2 + rank))
    for number, labels in enumerate(batches):
        assert (labels.tolist(), batches.padding) == ([1, 1], number >= 2 + rank)
        if number >= 1:
            alias(labels)[:] -= 1
        dist.barrier()
    assert number == 3
