"""No false verdict: what a host has queued behind a collective runs on whatever that collective
gets.
"""

import contextlib
import os

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn

from collsafe import RankError, agree_raise, agreed

from .. import simdevice
from ..multiproc.support import batch, check_groups, ddp, fsdp, make_model
from .accelerators import Fault, busy, on_device, ones
from .wires import QUEUED, backends, device, fails, on_ranks, run_on, still_works


def values(tensors):
    return [getattr(each, "_local_tensor", each).tolist() for each in tensors]


def by_hand(update):
    def make():
        model = ddp(make_model(buffers=False))

        def step(fault):
            loss = model(batch(0)).square().mean()
            fault.strike()
            loss.backward()
            with torch.no_grad():
                update(list(model.parameters()))
            model.zero_grad()

        return model, step

    return make


def in_place(weights):
    for weight in weights:
        weight -= 0.1 * weight.grad


def through_data(weights):
    for weight in weights:
        weight.data.add_(weight.grad, alpha=-0.1)


def by_assignment(weights):
    for weight in weights:
        weight.data = weight.data - 0.1 * weight.grad


def all_at_once(weights):
    torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-0.1)


def on_another_stream(weights):
    module = torch.get_device_module(device())
    (stream := module.Stream()).wait_stream(module.current_stream())
    with module.stream(stream):
        through_data(weights)
    module.current_stream().wait_stream(stream)


def broadcast_into_weights():
    model = make_model(buffers=False)

    def step(fault):
        fault.strike()
        for weight in model.parameters():
            dist.broadcast(weight.data, src=1)

    return model, step


def averaged_through_a_copy():
    model = make_model(buffers=False)

    def step(fault):
        fault.strike()
        for weight in model.parameters():
            dist.all_reduce(total := weight.detach().clone())
            weight.data.copy_(total / 2)

    return model, step


def optimizer_in_backward():
    model = make_model(buffers=False)
    optimizers = {weight: torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()}

    def update(weight):
        dist.all_reduce(weight.grad)
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)

    def step(fault):
        loss = model(batch(0)).square().mean()
        fault.strike()
        loss.backward()

    return model, step


UPDATES = {
    **{
        each.__name__: by_hand(each)
        for each in (in_place, through_data, by_assignment, all_at_once, on_another_stream)
    },
    **{
        each.__name__: each
        for each in (broadcast_into_weights, averaged_through_a_copy, optimizer_in_backward)
    },
}
THROUGH_DATA = ("through_data", "by_assignment", "on_another_stream", "averaged_through_a_copy")
"""These are put back, since a small weight is copied when the step takes its ``data``."""


@pytest.mark.sampled(keep=8)
@on_device()
@pytest.mark.parametrize("block", ["agreed", "agree_raise"])
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_that_was_queued_behind_filler_is_never_passed_off_as_skipped(wire, name, block):
    model, step = UPDATES[name]()

    def guarded():
        return agreed(model, skip=ValueError) if block == "agreed" else agree_raise()

    for _ in range(3):
        with guarded():
            step(Fault())
    before, fault = values(model.parameters()), Fault(1)
    if block == "agreed" and name in THROUGH_DATA:
        with guarded() as outcome:
            step(fault)
            fault.ahead()
        assert outcome.skipped and values(model.parameters()) == before
        return
    with fails(RankError, ranks=[1], recoverable=False) as caught, guarded():
        step(fault)
        fault.ahead()
    assert "rank 0" in str(caught.error)
    if wire.rank == 0 and "the failed step's data" in str(caught.error):
        assert values(model.parameters()) != before, "the refusal had no ground"


@on_device()
def test_an_optimizers_step_in_agree_raise_is_named(wire):
    model = ddp(make_model(buffers=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for fault in (Fault(), Fault(), Fault(), Fault(1)):
        with (
            fails(RankError, ranks=[1], recoverable=False)
            if fault.culprit
            else contextlib.nullcontext() as caught,
            agree_raise(),
        ):
            loss = model(batch(0)).square().mean()
            fault.strike()
            loss.backward()
            optimizer.step()
            fault.ahead()
    assert "a write to the parameter DistributedDataParallel.module.0.weight" in str(caught.error)


@on_device()
def test_an_update_that_was_queued_before_the_unmatched_collective_is_no_ground_for_refusal(wire):
    model = ddp(make_model(buffers=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for fault in (Fault(), Fault(), Fault(), Fault(1)):
        with fails(ranks=[1]) if fault.culprit else contextlib.nullcontext(), agree_raise():
            model(batch(0)).square().mean().backward()
            busy(0.2)  # So that the alarm comes before the update has run.
            optimizer.step()
            fault.strike()
            dist.all_reduce(ones())
            fault.ahead()
    dist.all_gather_object(everyones := [None, None], values(model.parameters()))
    assert everyones[0] == everyones[1]


@on_device()
def test_more_buffers_than_a_device_has_streams_are_put_back(wire):
    model = ddp(
        nn.Sequential(nn.Linear(8, 8), *(nn.BatchNorm1d(8) for _ in range(14))).to(device())
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for fault in (Fault(), Fault(), Fault(), Fault(0)):
        before = values(model.state_dict().values())
        with agreed(model, skip=ValueError) as step:
            fault.strike()
            model(
                batch(0)
            ).square().mean().backward()  # It begins with a broadcast from rank 0 into the buffers.
            fault.ahead()
            optimizer.step()
        optimizer.zero_grad()
    assert step.skipped and len(list(model.buffers())) > 32
    assert values(model.state_dict().values()) == before
    check_groups()


@on_device()
def test_a_rank_goes_on_only_once_its_device_has_drained(wire):
    module, fault = torch.get_device_module(device()), Fault(1)
    still_works(wire)
    busy(0.001)
    with fails(ranks=[1]), agree_raise():
        with module.stream(stream := module.Stream()):
            busy(1)
        fault.strike()
        fault.ahead()
    assert stream.query()


@pytest.mark.parametrize("backend", backends(*QUEUED))
def test_a_device_that_never_drains_ends_the_job(backend):
    def body(wire):
        os.environ["COLLSAFE_GRACE"] = "1"
        still_works(wire)
        busy(0.001)
        fault = Fault(1)
        with fails(RankError, ranks=[1], recoverable=False), agree_raise():
            if wire.rank == 0:
                busy(30)
            fault.strike()
            fault.ahead()

    held, peer = run_on(backend, body, 2)
    assert (held.exit_code, peer.status) == (
        70,
        "returned",
    )  # Nothing can raise in a thread that waits for a kernel.
    assert (
        "the device of rank 0 made no progress" in held.output
        and "raise COLLSAFE_GRACE" in held.output
    )


@on_ranks("sim", ranks=2)
def test_a_healthy_block_never_waits_for_the_device(wire):
    for model in (ddp(), fsdp()):
        optimizer, counts = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for number in range(6):
            before = simdevice.synchronisations()
            with agreed(model, skip=ValueError), agree_raise():
                model(batch(number)).square().mean().backward()
            with agreed([model, optimizer], skip=ValueError):
                optimizer.step()
            counts.append(simdevice.synchronisations() - before)
        assert counts[2:] == [0] * 4  # DDP itself waits while it rebuilds its buckets.
    ones().item()
    assert simdevice.synchronisations() > before


@on_ranks("sim", ranks=2)
def test_the_cache_is_emptied_after_an_oom_so_that_the_backend_finds_memory(wire):
    still_works(wire)
    simdevice.limit_memory(64 << 20)
    with fails(torch.OutOfMemoryError, ranks=[1]), agree_raise():
        if wire.rank == 1:
            ones(10 << 20), ones(10 << 20)
        wire.sum(1)
    assert torch.sim.memory_reserved() < 40 << 20


@on_device()
def test_a_buffer_that_the_step_made_behind_filler_and_the_skip_took_out_causes_no_refusal(
    wire,
):
    module = nn.Module()
    module.register_buffer("mean", ones())
    for fault in (Fault(), Fault(1)):
        before = module.mean.item()
        with agreed(module, skip=ValueError) as step:
            fault.strike()
            dist.all_reduce(total := ones())
            module.mean = made = module.mean * 3.25 + total
            fault.ahead()
    assert (
        step.skipped and module.mean.item() == before and (made is module.mean) == (wire.rank == 1)
    )
