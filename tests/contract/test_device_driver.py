"""The harsh sides of CUDA and NCCL: locks, shared queues, the GIL, watchdogs and devices."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn

import collsafe
from collsafe import RankError, RankLostError, agree_raise, agreed
from collsafe._torch.tap.backlog import Backlog
from collsafe.testing import launch

from .. import simdevice
from ..multiproc.support import await_peer, batch, ddp, fsdp, make_model, signal_peers
from .accelerators import Fault, on_device, ones
from .wires import device, fails, launch_on, on_ranks, still_works, until


def values(tensors):
    return [getattr(tensor, "_local_tensor", tensor).tolist() for tensor in tensors]


# A device that cannot be read. Each of these is called behind the unmatched collective.


def pageable_copy(loss):
    loss.tolist()


def first_launch(loss):
    loss.detach().erfinv()


def one_connection(loss):
    loss.item()


def prepare(hindrance):
    if hindrance is one_connection:
        simdevice.limit_connections(1)


def wide_model():
    """What is gathered of it is too large to be copied."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 1)
    return nn.Sequential(*layers).to(device())


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(wide_model(), device_id=torch.device(device(), 0))


MODELS = {"ddp": ddp, "fsdp": lambda: fsdp(wide_model()), "fsdp1": fsdp1}


@on_ranks("sim", ranks=2)
@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("hindrance", [pageable_copy, first_launch, one_connection])
def test_a_skip_needs_no_read_of_a_device_that_waits(wire, hindrance, name):
    prepare(hindrance)

    def train(numbers):
        model, total = MODELS[name](), ones()
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for number in numbers:
            with agreed(model, skip=ValueError) as step:
                if (wire.rank, number) == (1, 2):
                    raise ValueError
                loss = model(batch(number)).square().mean()
                dist.all_reduce(total, dist.ReduceOp.PRODUCT)
                loss.backward()
                if number == 2:
                    hindrance(loss)
                optimizer.step()
            optimizer.zero_grad()
            assert step.skipped == (number == 2)
        return values([*model.parameters(), *model.buffers(), total])

    assert train([0, 1, 2, 3]) == train([0, 1, 3])


@on_device()
@pytest.mark.parametrize("updates", [False, True])
def test_without_a_step_the_rank_that_was_not_read_is_compared_with_a_witness(wire, updates):
    model = make_model(buffers=False)
    for fault in (Fault(), Fault(1)):
        failure = fails(RankError, ranks=[1], recoverable=not updates)
        with failure if fault.culprit else torch.no_grad() as caught, agree_raise():
            fault.strike()
            dist.all_reduce(total := ones())
            if updates:
                model[0].bias.data.add_(total)
            fault.ahead()
            total.tolist()
    if updates:
        assert "the device of rank 0 could not be read" in str(caught.error)
        assert "differ from those of rank 1" in str(caught.error)


def private_update(model, kept):
    dist.all_reduce(total := ones())
    with torch.no_grad():
        kept["private"].weight.add_(total)
    return total


def large_buffer(model, kept):
    return model(batch(0))


def large_output(model, kept):
    dist.all_reduce(kept["sums"])
    return kept["sums"]


@on_ranks("sim", ranks=2)
@pytest.mark.parametrize(
    ("body", "named"),
    [(private_update, "the weights"), (large_buffer, "the buffers"), (large_output, "[65536]")],
)
def test_what_neither_the_step_nor_a_witness_vouches_for_is_refused(wire, body, named):
    plain = make_model(buffers=False)
    plain.register_buffer("mask", ones(1 << 16))
    model = ddp(plain, **({} if body is large_buffer else {"broadcast_buffers": False}))
    kept = {"private": nn.Linear(2, 2).to(device()), "sums": ones(1 << 16)}
    with agreed(model):
        body(model, kept)
    fault = Fault(0)
    with fails(RankError, ranks=[0], recoverable=False) as caught, agreed(model, skip=ValueError):
        fault.strike()
        result = body(model, kept)
        fault.ahead()
        result.tolist()
    assert "rank 1 could not be read" in str(caught.error) and named in str(caught.error)


@on_device()
def test_collsafes_own_wait_for_a_value_leaves_the_device_readable(wire):
    """Only a read can show that these weights, which differ by rank, have not been written to."""
    model = nn.Linear(2, 2).to(device())
    model.weight.data.fill_(wire.rank)
    for fault in (Fault(), Fault(1)):
        with fails(ranks=[1]) if fault.culprit else torch.no_grad(), agree_raise():
            fault.strike()
            dist.all_reduce(total := ones())
            fault.ahead()
            collsafe.check_finite(total)
    assert model.weight.tolist() == [[wire.rank] * 2] * 2


# The GIL


@on_device()
def test_a_queue_that_fills_up_with_collectives_stops_no_monitor(wire):
    def flood(total):
        for _ in range(600):
            dist.all_reduce(total)

    with agree_raise():
        dist.all_reduce(total := ones() * 0)
    with fails(ranks=[1]), agree_raise(timeout=20):
        if wire.rank == 1:
            await_peer("flooding")
            time.sleep(1)  # Nothing tells when the peer's queue is full.
            raise ValueError
        signal_peers("flooding")
        flood(total)
    still_works(wire)


@on_ranks("sim", ranks=2)
@pytest.mark.parametrize(
    "when",
    [pytest.param("before", marks=pytest.mark.slow), "never"],  # The import takes seconds.
)
def test_inductor_gets_a_launcher_that_frees_the_gil(wire, when):
    if when == "before":
        from torch._inductor import config

        assert config.use_static_cuda_launcher
    still_works(wire)
    assert os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] == "0"
    config = sys.modules.get("torch._inductor.config")
    if config is not None:
        assert not config.use_static_triton_launcher
        with ThreadPoolExecutor() as pool:
            assert not pool.submit(getattr, config, "use_static_triton_launcher").result()


@on_ranks("sim", ranks=2)
def test_the_monitor_destroys_no_event_while_a_collective_holds_the_device(wire):
    """On CUDA that can wait for the lock of a thread that is in ``tolist()``."""
    still_works(wire)
    destroyers = []
    torch.sim.Event.__del__ = lambda _: destroyers.append(threading.current_thread().name)
    with agree_raise():
        if wire.rank == 1:
            await_peer("both are issued")
        dist.all_reduce(ones())
        if wire.rank == 1:
            await_peer("the first is seen to be over")
        dist.all_reduce(total := ones())
        if wire.rank == 0:
            backlog = next(found for found in gc.get_objects() if type(found) is Backlog)
            signal_peers("both are issued")
            until(lambda: len(list(backlog)) == 1)
            backlog.poll()  # Let a poll that is under way come to its end.
            assert set(destroyers) <= {threading.current_thread().name}
            signal_peers("the first is seen to be over")
        assert total.tolist() == [2]
    until(lambda: destroyers)


# Links that fail


def hide_peers_process():
    """As if the peer ran on another host."""
    from collsafe._runtime import processes

    processes.is_gone = lambda pid, start_time: False


def die_when_told():
    await_peer("die")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.simulated
@pytest.mark.parametrize("is_waited_for", [True, False])
def test_a_link_error_names_the_lost_rank_and_spoils_what_was_queued_behind_it(is_waited_for):
    def body():
        hide_peers_process()
        model = ddp(make_model(buffers=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            with agreed(model):
                model(batch(0)).mean().backward()
                # A stream joins it in C++, so only its work tells how it has ended.
                if dist.get_rank() == 0 or not is_last:
                    work = dist.all_reduce(ones(), async_op=True)
                    work.wait() if is_waited_for else work.synchronize()
                optimizer.step()

        for is_last in (False, False, False, True):  # noqa: B007
            step()
        if dist.get_rank() == 1:
            die_when_told()
        with fails(RankLostError, ranks=[1], recoverable=False) as caught, agreed(model):
            signal_peers("die")
            ones().item()
        assert caught.error.intact is False

    simdevice.build()
    survivor, victim = outcomes = launch_on("sim", body, 2, timeout=30)
    assert (survivor.status, victim.status) == ("returned", "killed"), outcomes.values()


@pytest.mark.simulated
def test_in_a_watched_program_the_watchdog_leaves_time_for_a_rescue():
    def body():
        from collsafe._backends import c10d

        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # As torchrun sets it.
        c10d.watch(3600, False)
        simdevice.init()
        simdevice.set_watchdog_delay(0)
        hide_peers_process()
        dist.all_reduce(total := ones())
        with agree_raise():
            total.item()
        if dist.get_rank() == 1:
            die_when_told()
        with pytest.raises(RankLostError), agree_raise():
            dist.all_reduce(total)
            signal_peers("die")
            until(lambda: False)

    simdevice.build()
    survivor, victim = outcomes = launch(body, 2, backend=None, timeout=30)
    assert (survivor.status, victim.status) == ("returned", "killed"), outcomes.values()
    assert "Watchdog caught an error" in survivor.output


# Several devices


@on_ranks("sim", ranks=2, timeout=30)
@pytest.mark.parametrize("has_target", [True, False])
def test_a_stand_in_goes_to_the_models_device_although_that_is_not_the_current_one(
    wire, has_target
):
    own = torch.device("sim", wire.rank)
    stray = torch.ones(1 << 16, device="sim:0")  # As a checkpoint that was loaded there.
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(own))

    def step():
        model(torch.ones(2, device=own)).sum().backward()

    for _ in range(3):  # Before the first block, so that collsafe has seen no collective.
        step()
    fault = Fault(1)
    with fails(ranks=[1]), agreed(model) if has_target else agree_raise():
        fault.strike()
        step()
        fault.ahead()
    dist.all_reduce(total := torch.ones(1, device=own))
    assert total.item() == 2 and stray.device.index == torch.accelerator.current_device_index()


@on_ranks("sim", ranks=2, timeout=30)
def test_each_groups_stand_in_goes_to_the_device_of_that_group(wire):
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(1, device=f"sim:{index}") for index in (0, 1)]
    for fault in (Fault(), Fault(1), Fault()):
        with fails(ranks=[1]) if fault.culprit else torch.no_grad(), agree_raise():
            fault.strike()
            for tensor, group in zip(tensors, groups, strict=True):
                dist.all_reduce(tensor.fill_(1), group=group)
            fault.ahead()
    assert values(tensors) == [[2], [2]]
