"""Writes that raise no version are neither saved by a rescue nor left behind by a skip."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe

from ..contract.wires import QUEUED, backends, launch_on
from .stacks import STACKS, Plain, flatten
from .support import announce_issues, check_groups, ddp, issued
from .sweep import Injected
from .test_verdicts import refused

pytestmark = pytest.mark.filterwarnings("ignore")

LAST = 4
SHARDED = ["fsdp1", "fsdp1_orig", pytest.param("zero3", marks=pytest.mark.slow)]


def older_alias(weight):
    return weight.data


def through_numpy(weight):
    return torch.from_numpy(weight.detach().numpy())


def rescue_loop(alias_of, fails_at, **writes):
    """Whether the weight was saved as it was at the failure, or None if nothing was saved."""
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(8)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    weight = model[7].bias
    alias = alias_of(weight) if alias_of else None
    saved = []

    def reach(step, place):
        if place in writes:
            writes[place](step, weight.data if alias is None else alias)
        if (step, place) == (LAST, fails_at):
            saved.append(flatten(weight))
            raise Injected

    with (
        pytest.raises(Injected),
        collsafe.rescue(lambda info: saved.append(flatten(weight)), model),
    ):
        for step in range(LAST + 1):
            reach(step, "start")
            model(torch.ones(8)).add(1).square().mean().backward()
            reach(step, "backward")
            reach(step, "ready")
            optimizer.step()
            optimizer.zero_grad()
            reach(step, "update")
    return saved[0] == saved[1] if len(saved) == 2 else None


def add(amount, steps=range(LAST + 1)):
    def write(step, values):
        noise = torch.rand(8, generator=torch.Generator().manual_seed(step))
        values.add_(noise * amount * (step in steps))

    return write


def clamp(step, values):
    values.clamp_(-0.05, 0.05)


def normalise(step, values):
    values.div_(values.norm())


def clamp_and_then_perturb(step, values):
    clamp(step, values)
    add(0.5, [LAST])(step, values)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("alias_of", [older_alias, through_numpy])
def test_a_hidden_perturbation_is_not_saved(alias_of):
    for fails_at, writes in [
        ("backward", {"backward": add(0.01), "ready": add(-0.01)}),
        ("backward", {"start": add(0.01), "ready": add(-0.01)}),
        ("start", {"start": add(0.01, [LAST])}),
        ("update", {"backward": add(0.01), "update": add(-0.01, range(LAST))}),
        ("backward", {"update": normalise, "start": add(0.01), "ready": add(-0.01)}),
        ("backward", {"start": clamp_and_then_perturb}),
        ("backward", {"update": normalise, "backward": add(0.01), "ready": add(-0.01)}),
    ]:
        assert rescue_loop(alias_of, fails_at, **writes) is None, (fails_at, writes)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("alias_of", [older_alias, through_numpy])
def test_a_hidden_change_that_lasts_or_was_undone_is_saved(alias_of):
    for fails_at in ("start", "ready", "update"):
        for writes in [
            {},
            {"update": clamp},
            {"start": clamp},
            {"update": normalise},
            {"update": lambda step, values: values.add_(torch.randn(8) * 0.01)},
            {"backward": add(0.01), "ready": add(-0.01)},
        ]:
            assert rescue_loop(alias_of, fails_at, **writes), (fails_at, writes)


@pytest.mark.ranks(1)
def test_noise_in_every_second_step_is_not_taken_for_a_clamp():
    def add_or_undo(step, values):
        values.add_(-0.5 if step % 2 else 0.5)

    assert rescue_loop(None, "backward", start=add_or_undo) is None


def local_values(stack):
    """Aliases of this rank's values of the weights, wherever the framework keeps them."""
    weights = [getattr(weight, "ds_tensor", weight) for weight in stack.model.parameters()]
    return [weight.data for weight in weights if weight.numel()]


def perturb(stack):
    for values in local_values(stack):
        values.add_(0.5)


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize("name", SHARDED)
def test_a_shard_is_saved_if_it_is_clamped_and_not_if_it_is_perturbed(name):
    for is_perturbed in (False, True):
        stack = STACKS[name]()
        saved = []
        with pytest.raises(Injected) as caught, collsafe.rescue(saved.append, stack.model):
            for step in range(3):
                stack.whole_step(step)
                for values in local_values(stack):
                    values.clamp_(-0.1, 0.1)
            stack.backward(stack.forward(3))
            if is_perturbed:
                perturb(stack)
            raise Injected
        assert len(saved) == (not is_perturbed), caught.value
    assert "has changed since the last update" in str(caught.value)
    assert dist.get_world_size() == 2


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize("name", SHARDED)
def test_a_step_that_perturbed_a_shard_is_not_called_skipped(name):
    stack = STACKS[name]()
    for number in range(3):
        with collsafe.agreed(stack.model, skip=Injected) as step:
            stack.backward(stack.forward(number))
            if number != 1:
                raise Injected
            stack.update()
        assert step.skipped == (number != 1)
    with refused("the step changed"), collsafe.agreed(stack.model, skip=Injected):
        stack.backward(stack.forward(3))
        perturb(stack)
        raise Injected


@pytest.mark.ranks(2)
@pytest.mark.parametrize("alias_of", [older_alias, through_numpy])
def test_a_skip_puts_a_hidden_write_back_or_is_refused(alias_of):
    stack = Plain(ddp())
    first, *_, last = map(alias_of, stack.model.parameters())
    for number in range(3):
        before = stack.state()
        with collsafe.agreed(stack.model, skip=Injected) as step:
            first.mul_(0.9)
            if number == 2:
                raise Injected
            stack.whole_step(number)
    assert step.skipped and stack.state() == before

    with refused("changed the parameter .*bias"), collsafe.agreed(stack.model, skip=Injected):
        last.add_(1)
        raise Injected


def skip_with_hidden_write():
    stack = Plain(ddp())
    alias = older_alias(next(stack.model.parameters()))
    for number in range(3):
        with collsafe.agreed(stack.model, skip=Injected) as step:
            loss = stack.forward(number)
            if (number, dist.get_rank()) == (1, 1):
                raise Injected
            stack.backward(loss)
            stack.update()
        assert step.skipped == (number == 1)
    with refused("changed the parameter"), collsafe.agreed(stack.model, skip=Injected):
        alias.add_(1)
        raise Injected


@pytest.mark.parametrize("backend", backends(*QUEUED))
def test_so_it_is_on_a_device(backend):
    launch_on(backend, skip_with_hidden_write, 2).values()


@pytest.mark.ranks(3)
def test_a_large_tensor_keeps_no_part_of_the_other_ranks_values(rank):
    kept = torch.full((3, 20_000), rank + 1.0)
    for name, collective in {
        "all_reduce": lambda: dist.all_reduce(kept),
        "all_gather": lambda: dist.all_gather_into_tensor(kept, torch.full((1, 20_000), 9.0)),
    }.items():
        announce_issues(name)
        with collsafe.agreed(skip=Injected) as step:
            if rank == 2:
                issued([0, 1], name=name)
                raise Injected
            collective()
        assert step.skipped and kept.eq(rank + 1).all(), name
    check_groups()
