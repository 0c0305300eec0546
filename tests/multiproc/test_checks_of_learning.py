"""Whether a run learns: sound runs that look as if they did not, and a scaler that drops all."""

import functools
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import collsafe
from collsafe import _checks
from collsafe._checks import readings
from collsafe.testing import launch

from .. import simdevice
from ..contract.wires import launch_on
from .support import batch, ddp, make_model
from .test_training_checks import ROWS, Labelled, assert_one, sgd, train, warnings_of_all_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def begin():
    """Start the job and the checks, as the first block of a program does."""
    model = ddp()
    train(model, sgd(model), [batch(0)])


def update(loss, *optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def a_critic_that_joins_late():
    model, critic = ddp(), ddp(nn.Linear(1, 1))
    optimizers = sgd(critic), sgd(model)
    for number in range(16):
        output = model(batch(number))
        update(output.square().mean() + 0 * critic(output).mean(), *optimizers)


def a_loss_that_is_mostly_flat():
    model = ddp()
    optimizer = sgd(model)
    for number in range(1, 17):
        update(model(batch(number)).square().mean() * (number % 4 != 0), optimizer)


def a_first_micro_batch_without_labels():
    model = ddp(Labelled(8, 2))
    optimizer = sgd(model)
    for number in range(8):
        model(batch(number), labels=torch.full((6,), -100)).backward()
        update(model(batch(number), labels=torch.full((6,), 1)), optimizer)


def an_unused_weight_without_values():
    model = ddp()
    optimizer = sgd(model, nn.ParameterList([torch.full((1,), torch.nan)]))
    for number in range(16):
        update(model(batch(number)).square().mean(), optimizer)


def an_adapter_that_begins_at_zero_and_warms_up():
    inner = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2), nn.Linear(2, 1))
    nn.init.zeros_(inner[2].weight)
    model = ddp(inner)
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda number: number / 100)
    for number in range(16):
        update(model(batch(number)).square().mean(), optimizer)
        schedule.step()


def a_rank_that_pads():
    model = ddp()
    optimizer = sgd(model)
    batches = [batch(number) for number in range(16 if dist.get_rank() else 2)]
    for rows in collsafe.together(batches, model):
        update(model(rows).square().mean(), optimizer)


def a_run_that_resumes_within_an_epoch():
    model = ddp()
    optimizer = sgd(model)
    sampler = DistributedSampler(ROWS)
    loader = DataLoader(ROWS, 3, sampler=sampler)
    next(iter(loader))
    for epoch, batches_done in [(0, 3), (1, 0), (2, 0)]:
        sampler.set_epoch(epoch)
        for number, rows in enumerate(loader):
            if number >= batches_done:
                update(model(rows).square().mean(), optimizer)


def train_with_scaler(steps, overflows, fused):
    model = ddp()
    optimizer = sgd(model, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for number in range(steps):
        factor = torch.inf if number < overflows else 1.0
        scaler.scale(model(batch(number)).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def a_scaler_that_is_slow_to_find_its_scale():
    train_with_scaler(32, overflows=15, fused=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "program",
    [
        a_critic_that_joins_late,
        a_loss_that_is_mostly_flat,
        a_first_micro_batch_without_labels,
        an_unused_weight_without_values,
        an_adapter_that_begins_at_zero_and_warms_up,
        a_rank_that_pads,
        a_run_that_resumes_within_an_epoch,
        a_scaler_that_is_slow_to_find_its_scale,
    ],
)
def test_a_run_that_learns_is_not_warned(program, rank):
    with warnings_of_all_ranks() as said:
        begin()
        program()
    assert dist.get_world_size() == 2
    assert said == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_drops_every_update(fused, rank):
    with warnings_of_all_ranks() as said:
        begin()
        train_with_scaler(32, overflows=32, fused=fused)
    assert_one(said, "SGD at test_checks_of_learning.py:", "GradScaler keeps dropping updates")


@pytest.mark.ranks(2)
def test_an_earlier_run_that_learned_is_no_excuse(rank):
    model = ddp()
    optimizers = sgd(model), sgd(model, lr=0.0)
    with warnings_of_all_ranks() as said:
        for optimizer in optimizers:
            train(model, optimizer, map(batch, range(16)))
    assert_one(said, "its weights have been the same")


@pytest.mark.simulated
def test_a_scale_is_read_without_a_wait():
    from collsafe._checks.scalers import Scalers

    def body():
        scaler = torch.amp.GradScaler("cpu")
        scaler._scale = torch.zeros((), device=torch.accelerator.current_accelerator())
        scalers = Scalers()
        before = simdevice.synchronisations()
        steps = scalers.before_step(scaler)
        waits = simdevice.synchronisations() - before
        torch.accelerator.synchronize()
        return waits, bool(steps or scalers.before_step(scaler))

    assert launch_on("sim", body, 2).values() == [(0, True)] * 2


def test_a_check_copies_no_tensor_on_the_host():
    def body():
        model = nn.Linear(512, 512)
        optimizer = sgd(model)
        model(torch.ones(512)).sum().backward()
        _checks.start()
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        return max(event.cpu_memory_usage for event in profile.events())

    [largest] = launch(body, 1, backend=None).values()
    assert 0 < largest < 4096


def test_the_error_of_a_handler_that_is_no_function_reaches_the_program():
    class Handler:
        def __call__(self, reason, number, frame):
            raise TimeoutError(reason)

    def body():
        signal.signal(signal.SIGUSR1, functools.partial(Handler(), "preempted"))
        readings.checksum = lambda part: signal.raise_signal(signal.SIGUSR1)
        _checks.start()
        with pytest.raises(TimeoutError, match="preempted"):
            sgd(make_model()).step()

    assert launch(body, 1, backend=None).values() == [None]
