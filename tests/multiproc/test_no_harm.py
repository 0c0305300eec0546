"""A healthy run is the same with collsafe as without, and never raises a false alarm."""

import contextlib
import ctypes
import logging
import os
import random
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import collsafe
from collsafe.testing import launch

from ..tracing import Trace
from .support import (
    await_peer,
    batch,
    check_groups,
    ddp,
    fails,
    fsdp,
    make_model,
    signal_peers,
    store,
    until,
)


def weights_after_training(stack, guarded):
    trace = Trace()
    block = collsafe.agreed if guarded else lambda model: contextlib.nullcontext()
    model = {"ddp": ddp, "fsdp": fsdp, "compiled": lambda: DistributedDataParallel(make_model())}[
        stack
    ]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    forward = torch.compile(model, backend="aot_eager") if stack == "compiled" else model
    results = []
    for step in range(4):
        with block(model):
            forward(batch(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.inference_mode() if stack != "fsdp" else torch.no_grad(), block(model):
        output = model(batch(9)).clone()
        dist.all_reduce(output)
        results.append(output)
    results += [
        value.full_tensor() if stack == "fsdp" else value for value in model.state_dict().values()
    ]
    return (
        dist.get_world_size(),
        [each.flatten().tolist() for each in results],
        torch.rand(1).item(),
        not trace.events,
    )


@pytest.mark.parametrize("stack", ["ddp", "fsdp", "compiled"])
def test_training_is_bit_identical(stack):
    plain = launch(lambda: weights_after_training(stack, False), 3, timeout=200)
    guarded = launch(lambda: weights_after_training(stack, True), 3, timeout=200)
    assert [value[:3] for value in plain.values()] == [value[:3] for value in guarded.values()]
    assert [(value[0], value[3]) for value in plain.values() + guarded.values()] == [
        (3, True)
    ] * 3 + [(3, False)] * 3
    assert [outcome.exit_code for outcome in guarded] == [0, 0, 0]


@pytest.mark.ranks(2, timeout=200)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["compiled", "inference"])
def test_failures_are_agreed_under(mode, rank):
    def reduce(value):
        value = value * 2
        dist.all_reduce(value)
        return value + 1

    graphs = []
    if mode == "compiled":
        reduce = torch.compile(
            reduce, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph
        )
    with torch.inference_mode(mode == "inference"):
        for failing in (False, True, False):
            with fails(ranks=[1]) if failing else collsafe.agree_raise(), collsafe.agree_raise():
                if failing and rank:
                    raise ValueError
                assert reduce(torch.ones(2)).tolist() == [5, 5]
    assert len(graphs) == (mode == "compiled"), "collsafe's own functions must not be compiled"


def resources():
    dist.barrier()
    until(lambda: all(thread.name != "collsafe-close" for thread in threading.enumerate()))
    counts = threading.active_count(), len(os.listdir("/proc/self/fd")), store().num_keys()
    dist.barrier()
    return counts


@pytest.mark.slow
@pytest.mark.ranks(3, timeout=250)
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_500_blocks_with_random_failures_leave_nothing_behind(strict, rank):
    logging.getLogger("collsafe").setLevel(logging.ERROR)
    pair, shared, own = dist.new_group([0, 2]), random.Random(7), random.Random(rank)
    seen, baseline = [], None
    for number in range(500):
        culprits = {culprit: shared.randrange(4) for culprit in range(3) if shared.random() < 0.2}
        try:
            with collsafe.agreed(strict=strict):
                for position in range(4):
                    time.sleep(own.choice([0, 0, 0, 0.002]))
                    if culprits.get(rank) == position:
                        raise ValueError(number)
                    if position == 1 and rank != 1:
                        with collsafe.agree_raise(pair):
                            dist.broadcast(torch.ones(5), 0, group=pair)
                    elif position in (0, 2):
                        total = torch.tensor([number + 1.0])
                        dist.all_reduce(total)
                        assert total == 3 * (number + 1)
            seen.append(None)
        except ValueError as error:
            assert set(error.ranks) <= set(culprits)
            assert {failure.message for failure in error.failures} == {str(number)}
            seen.append(error.ranks)
        assert (seen[-1] is None) == (not culprits)
        if number in (49, 499):
            with (
                fails(ranks=[0]),
                collsafe.agreed(),
            ):  # To compare like with like: this retires the pair's team.
                if rank == 0:
                    raise ValueError
            baseline = baseline or resources()
    threads, descriptors, keys = resources()
    assert (threads, descriptors) == baseline[:2]
    assert keys <= baseline[2] + 10
    everyones = [None] * 3
    dist.all_gather_object(everyones, seen)
    assert everyones == [seen] * 3
    assert 150 < sum(map(bool, seen)) < 350


@pytest.mark.ranks(4, timeout=280)
@pytest.mark.slow
def test_2000_healthy_blocks_on_loaded_cores(rank, caplog):
    trace = Trace()
    stop, own = threading.Event(), random.Random(rank)

    def load():
        matrix = torch.ones(200, 200)
        while not stop.is_set():
            matrix @ matrix

    burner = threading.Thread(target=load)
    if rank < 2:
        burner.start()
    try:
        for number in range(2000):
            with collsafe.agreed(name="step", timeout=60):
                # Now and then long enough for a roll call.
                time.sleep(1.5 if own.random() < 0.0005 else own.choice([0, 0, 0, 0.001]))
                if number % 2:
                    dist.broadcast(torch.ones(2), number % 4)
    finally:
        stop.set()
    check_groups()
    assert trace.exits == 2000
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_rank_that_holds_the_gil_for_ten_seconds(rank):
    trace = Trace()
    with collsafe.agree_raise():
        dist.barrier()
    with collsafe.agree_raise(timeout=30):
        if rank:
            ctypes.PyDLL(None).sleep(10)
        dist.barrier()
    assert rank or len(trace.heard("RollCall")) >= 3, "it was asked for, again and again"


class Guarded(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    @collsafe.agree_raise()
    def __getitem__(self, index):
        time.sleep(1.5 * (index == 3) * dist.get_rank())
        return torch.ones(8)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_forked_loader_workers():
    trace = Trace()
    model = ddp(make_model())
    for _ in range(2):
        with collsafe.agree_raise(name="epoch"):
            for inputs in torch.utils.data.DataLoader(
                Guarded(), 2, num_workers=2, multiprocessing_context="fork"
            ):
                with collsafe.agreed(model, name="step"):
                    model(inputs).sum().backward()
    assert trace.exits == 10


SLOW = 1.6
"""Longer than ranks wait before a roll call."""


@pytest.mark.sampled(keep=1)
@pytest.mark.ranks(3)
@pytest.mark.parametrize("strict", [False, True])
def test_legitimate_asymmetry(strict, rank):
    pair = dist.new_group([0, 1])
    with collsafe.agree_raise(
        strict=strict
    ):  # A subgroup works while the third rank waits at the exit.
        if rank < 2:
            time.sleep(SLOW * rank)
            dist.barrier(pair)
    with collsafe.agree_raise(strict=strict):  # A pipeline.
        time.sleep(SLOW * (rank == 0))
        if rank > 0:
            dist.recv(torch.ones(rank), rank - 1)
        if rank < 2:
            dist.send(torch.ones(rank + 1), rank + 1)
    with collsafe.agree_raise(strict=strict):
        sends, receives = [rank + 1] * 3, [1, 2, 3]
        dist.all_to_all_single(torch.ones(6), torch.ones(sum(sends)), receives, sends)
    check_groups(pair)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("strict", [False, True])
def test_asynchronous_work_that_crosses_the_end_of_a_block(strict, rank):
    for slow in (SLOW, 0):
        total, inbox = torch.ones(2), torch.zeros(1)
        with collsafe.agree_raise(strict=strict):
            if rank == 0:
                works = [dist.all_reduce(total, async_op=True), dist.isend(torch.ones(1), 1)]
            time.sleep(slow * (rank == 2))
        if rank > 0:
            works = [
                dist.all_reduce(total, async_op=True),
                *([dist.irecv(inbox, 0)] if rank == 1 else []),
            ]
        for work in works:
            work.wait()
        assert (total.tolist(), inbox.item()) == ([3, 3], rank == 1)
    with fails(ranks=[1]), collsafe.agree_raise():
        if rank == 1:
            raise ValueError
        dist.barrier()
    check_groups()


@pytest.mark.ranks(2)
def test_asynchronous_work_that_crosses_the_start_of_the_first_block(rank):
    total = torch.ones(2)
    work = dist.all_reduce(total, async_op=True) if rank else None
    with collsafe.agree_raise():
        (work or dist.all_reduce(total, async_op=True)).wait()
        dist.broadcast(total, 0)
    with fails(ranks=[1]), collsafe.agree_raise():
        if rank:
            raise ValueError
        dist.barrier()
    check_groups()


@pytest.mark.ranks(2)
def test_another_thread_that_is_blocked_on_its_own_group(rank):
    background = dist.new_group()

    def checkpoint():
        if rank:
            await_peer("go")
        dist.barrier(background)

    thread = threading.Thread(target=checkpoint)
    with collsafe.agree_raise():
        thread.start()
        time.sleep(SLOW * rank)
    signal_peers("go")
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.ranks(3)
def test_the_timeout_counts_time_without_progress(rank):
    pair = dist.new_group([0, 1])
    with collsafe.agree_raise(timeout=1.5):
        for _ in range(16 * (rank < 2)):
            time.sleep(0.25)
            dist.barrier(pair)
    check_groups(pair)


@pytest.mark.ranks(2)
def test_a_slow_rank_0_section_outlives_the_groups_timeout(rank):
    group = dist.new_group(timeout=timedelta(seconds=2))
    with collsafe.agree_raise(group):
        time.sleep(3.5 * (rank == 0))
    check_groups(group)


@pytest.mark.ranks(2)
def test_a_late_helper_thread_on_the_blocks_own_group(rank):
    inbox = torch.zeros(1)

    def send():
        for step in range(2):
            await_peer(f"step/{step}")
            time.sleep(SLOW * step)
            dist.send(torch.tensor([step + 1.0]), 0)

    thread = threading.Thread(target=send)
    if rank:
        thread.start()
    for step in range(2):
        with collsafe.agree_raise():
            dist.barrier()
            signal_peers(f"step/{step}") if rank else dist.recv(inbox, 1)
        assert rank or inbox.item() == step + 1


@pytest.mark.ranks(2)
def test_a_group_that_was_handed_to_a_thread_is_not_probed(rank):
    trace = Trace()
    background, total = dist.new_group(), torch.tensor([100])
    with collsafe.agree_raise():
        pass
    dist.barrier(background)
    thread = threading.Thread(target=dist.all_reduce, args=(total,), kwargs={"group": background})
    with fails(ranks=[1]), collsafe.agree_raise():
        if rank:
            raise ValueError
        until(lambda: trace.reached("PLANNED"))
        thread.start()
    if rank:
        thread.start()
    thread.join(30)
    assert total == 200


@pytest.mark.ranks(2)
def test_a_failure_waits_for_a_slow_peer_beyond_the_groups_timeout(rank):
    group = dist.new_group(timeout=timedelta(seconds=2))
    with fails(ranks=[1]), collsafe.agree_raise(group):
        dist.barrier(group)
        if rank:
            raise ValueError
        time.sleep(3.5)
    check_groups(group)


@pytest.mark.ranks(2)
def test_computing_before_a_wait_is_not_waiting(rank):
    with collsafe.agree_raise(timeout=3):
        time.sleep(4.5 * rank)
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        time.sleep(3.5 * (1 - rank))
        work.wait()
    assert total == 2


@pytest.mark.ranks(2, timeout=200)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_ledger_too_large_for_the_store(rank):
    trace = Trace()
    tensors = [torch.ones(1) for _ in range(6000)]
    with fails(ranks=[1]), collsafe.agree_raise():
        for _ in range(64):
            dist.all_reduce_coalesced(tensors)
        if rank:
            until(lambda: trace.heard("RollCall"))
            raise ValueError
    check_groups()


@pytest.mark.ranks(2)
def test_a_roll_call_after_work_that_crossed_the_start_of_the_first_block(rank):
    total = torch.ones(2)
    work = None if rank else dist.all_reduce(total, async_op=True)
    with collsafe.agree_raise():
        (work or dist.all_reduce(total, async_op=True)).wait()
        time.sleep(SLOW * rank)
        dist.barrier()
    check_groups()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_late", [False, True], ids=["together", "after the peer has gone on"])
def test_strict_mode_forgets_an_operation_that_torch_refused(is_late, rank):
    with collsafe.agree_raise(strict=True):
        if is_late and rank:
            await_peer("gone on")
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.ones(2)] * 5, torch.ones(2))
        work = dist.all_reduce(torch.ones(3), async_op=True)
        signal_peers("gone on")
        work.wait()
        check_groups()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["sleep", "timed wait"])
def test_a_wait_that_ends_by_itself_is_no_deadlock(how, rank):
    config, total = SimpleNamespace(wait=2), torch.ones(1)
    with collsafe.agree_raise():
        if rank == 0:
            work = dist.all_reduce(total, async_op=True)
            with contextlib.suppress(RuntimeError):
                if how == "sleep":
                    time.sleep(config.wait)
                else:
                    work.wait(timedelta(seconds=2))
    dist.all_reduce(total) if rank else work.wait()
    assert total == 2


@pytest.mark.ranks(2)
def test_teams_of_destroyed_groups_leave_no_keys():
    def keys_after(guarded):
        before = resources()[2]
        for _ in range(10):
            group = dist.new_group()
            with collsafe.agree_raise(group) if guarded else contextlib.nullcontext():
                dist.barrier(group)
            dist.destroy_process_group(group)
        return resources()[2] - before

    assert keys_after(True) <= keys_after(False) + 10


@pytest.mark.ranks(2)
def test_a_wait_for_something_else_is_no_divergence(rank):
    side, trace, unrelated = dist.new_group(), Trace(), torch.futures.Future()
    chained = unrelated.then(lambda _: None)

    def set_later():
        until(lambda: len(trace.heard("RollCall")) >= 2)
        unrelated.set_result(1)

    with collsafe.agree_raise():
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=side, async_op=True)
            own = work.get_future()
            threading.Thread(target=set_later).start()
            chained.wait()
        dist.barrier()
        own.wait() if rank == 0 else dist.all_reduce(torch.ones(1), group=side)
    check_groups(side)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "wait", [torch.futures.wait_all, lambda futures: {"own": futures.pop()}["own"].wait()]
)
def test_a_wait_for_a_collectives_future_still_shows_a_deadlock(wait, rank):
    with fails(collsafe.DivergenceError, ranks=[1]), collsafe.agree_raise():
        if rank == 0:
            futures = [
                dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None)
            ]
            wait(futures)
    check_groups()
