"""No hang and no false alarm, wherever a host waits for its device."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist

from collsafe import DivergenceError, RankError, RankLostError, StallError, agree_raise, agreed

from .. import simdevice
from ..multiproc.support import await_peer, check_groups, signal_peers
from .accelerators import Fault, busy, captured, on_device, ones
from .wires import QUEUED, backends, device, fails, run_on, still_works, until

queued = pytest.mark.parametrize("backend", backends(*QUEUED))


def summed():
    dist.all_reduce(total := ones(4))
    return total


def item():
    summed()[0].item()


def branch():
    total = summed().sum()
    if total > 0:
        pass


def mask():
    total = summed()
    return total[total > 0]


def text():
    return f"{summed()[0]:.3f}"


def backward():
    loss = summed() * ones(4, requires_grad=True)
    loss.register_hook(lambda grad: None if grad.isfinite().all() else grad.nan_to_num())
    loss.sum().backward()


def barrier():
    dist.barrier()


def upload():
    summed()
    torch.ones(1 << 20).to(device())


def full_queue():
    total = summed()
    for _ in range(3000):
        total.add_(1)


def _reads_a_value(total):
    return total[total > 0].cos()


def compiled():
    if not hasattr(compiled, "graph"):
        torch._dynamo.config.capture_dynamic_output_shape_ops = True
        compiled.graph = torch.compile(_reads_a_value, backend="aot_eager", fullgraph=True)
    compiled.graph(summed())


def whole_device():
    work = dist.all_reduce(ones(4), async_op=True)
    torch.accelerator.synchronize()
    work.wait()


def event():
    summed()
    reached = torch.accelerator.current_stream().record_event()
    reached.synchronize()


def polling():
    summed()
    reached = torch.accelerator.current_stream().record_event()
    while not reached.query():
        time.sleep(0.001)


BLOCKING = (
    item,
    branch,
    mask,
    text,
    backward,
    barrier,
    upload,
    full_queue,
    compiled,
    whole_device,
    event,
)


def rehearse(line):
    with agree_raise():
        line()
    torch.accelerator.synchronize()


@pytest.mark.sampled(keep=4)
@queued
@pytest.mark.parametrize("line", [*BLOCKING, polling])
def test_a_killed_peer_is_reported_without_a_timeout(backend, line):
    def body(wire):
        if device() == "sim":
            simdevice.silence_links()
        rehearse(line)
        with fails(RankLostError, ranks=[1], recoverable=False), agree_raise(timeout=3600):
            if wire.rank == 1:
                await_peer("inside")
                os.kill(os.getpid(), signal.SIGKILL)
            signal_peers("inside")
            line()
            pytest.fail("it ran on")

    survivor, victim = outcomes = run_on(backend, body, 2)
    assert (survivor.status, victim.status) == ("returned", "killed"), outcomes.values()


@pytest.mark.sampled(keep=4)
@on_device()
@pytest.mark.parametrize("line", [*BLOCKING, polling])
def test_a_stalled_peer_is_named(wire, line):
    rehearse(line)
    with fails(StallError, ranks=[1], recoverable=False) as caught, agree_raise(timeout=1.5):
        until(lambda: wire.rank != 1, 60)
        line()
        pytest.fail("it ran on")
    assert "in until" in str(caught.error)


@on_device()
def test_a_peers_error_ends_every_wait_before_it_yields_filler(wire):
    for line in (*BLOCKING, polling):
        rehearse(line)
        fault = Fault(1)
        with fails(ranks=[1]), agree_raise():
            fault.strike()
            fault.ahead()
            line()
            pytest.fail(f"{line.__name__} ran on")
        still_works(wire)


@pytest.mark.slow
@on_device(timeout=120)
def test_a_peer_that_left_out_the_collective_is_found_from_every_wait(wire):
    for line in BLOCKING:
        rehearse(line)
        with fails(DivergenceError, ranks=[1]) as caught, agree_raise(timeout=30):
            if wire.rank == 0:
                line()
                pytest.fail(f"{line.__name__} ran on")
        assert __file__.rpartition("/")[2] in str(caught.error)
        still_works(wire)


@on_device()
def test_a_host_at_work_of_its_own_is_in_no_deadlock(wire):
    """Rank 0's device waits for rank 1, which waits on the host for rank 0, which is only slow."""
    on_host = dist.new_group(backend="gloo")
    rehearse(item)
    with agree_raise():
        if wire.rank == 0:
            total = summed()
            time.sleep(len(total))
            dist.barrier(on_host)
        else:
            dist.barrier(on_host)
            total = summed()
        assert total.tolist() == [2] * 4


@on_device()
def test_a_long_kernel_is_no_deadlock_and_delays_no_verdict_for_good(wire):
    for culprit in (None, 1):
        fault = Fault(culprit)
        with fails(ranks=[1]) if culprit else contextlib.nullcontext(), agree_raise():
            if wire.rank == 0:
                busy(3)
            fault.strike()
            total = summed()
            fault.ahead()
            assert total.tolist() == [2] * 4
    check_groups()


def graph_that_sums():
    total = summed()
    with captured() as graph:
        dist.all_reduce(total)
    return graph, total


@on_device()
def test_a_graph_is_captured_while_the_monitor_has_operations_to_ask_about(wire):
    still_works(wire)
    with agree_raise():
        total = summed()
        with captured() as graph:
            dist.all_reduce(total)
            time.sleep(0.5)  # The monitor looks several times.
        graph.replay()
        graph.replay()
        assert total.tolist() == [8] * 4
    del graph


@on_device()
def test_a_collective_that_the_tap_cannot_see_never_pairs_with_a_later_one(wire):
    os.environ["COLLSAFE_GRACE"] = "2"
    still_works(wire)
    (graph, _), fault = graph_that_sums(), Fault(1)
    with fails(RankError, ranks=[1], recoverable=False) as caught, agree_raise():
        fault.strike()
        graph.replay()
        fault.ahead()
    assert "the device of rank 0 made no progress" in str(caught.error)


@queued
def test_a_peer_that_is_killed_during_a_replay_is_reported(backend):
    def body(wire):
        still_works(wire)
        graph, total = graph_that_sums()
        with fails(RankLostError, ranks=[1], recoverable=False), agree_raise(timeout=3600):
            if wire.rank == 1:
                await_peer("replaying")
                os.kill(os.getpid(), signal.SIGKILL)
            graph.replay()
            signal_peers("replaying")
            total.tolist()
            pytest.fail("it ran on")

    survivor, victim = outcomes = run_on(backend, body, 2)
    assert (survivor.status, victim.status) == ("returned", "killed"), outcomes.values()


@pytest.mark.sampled(keep=1)
@on_device()
@pytest.mark.parametrize("host_waits", [True, False])
def test_the_report_comes_before_the_backends_watchdog_ends_the_process(wire, host_waits):
    group = dist.new_group(timeout=timedelta(seconds=6))
    dist.all_reduce(ones(), group=group)
    still_works(wire)
    with fails(RankError, ranks=[1], recoverable=False) as caught, agree_raise():
        until(lambda: wire.rank != 1, 60)
        dist.all_reduce(total := ones(), group=group)
        total.item() if host_waits else until(lambda: False, 60)
    assert isinstance(caught.error, StallError) and "own timeout of 6" in str(caught.error)


@on_device()
def test_a_backward_pass_that_one_rank_leaves_out_is_named_with_the_users_line_before_the_update(
    wire,
):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(with_backward=True):
        with agreed(model):
            loss = model(ones(4))
            if with_backward:
                loss.backward()
            optimizer.step()

    for _ in range(3):
        step()
    before = model.module.weight.tolist()
    with fails(DivergenceError, ranks=[1]) as caught:
        step(with_backward=wire.rank == 0)
    assert (
        "issued all_reduce(float32[5]) at test_device_waits.py:"
        in str(caught.error).splitlines()[0]
    )
    assert model.module.weight.tolist() == before
    check_groups()


@on_device()
def test_any_other_collective_may_find_its_peers_after_the_block(wire):
    rehearse(item)
    with agree_raise():
        total = None if wire.rank else summed()
    assert (summed() if wire.rank else total).tolist() == [2] * 4
    still_works(wire)
