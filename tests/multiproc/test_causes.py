"""The cause behind a hang: other threads, groups, unused parameters, workers and Gloo's abort."""

import contextlib
import math
import os
import queue
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import DivergenceError, StallError

from .support import ddp, fails, run_bare, write_script

# Other threads


def send_when_told(told):
    if told.get():
        dist.send(torch.full((2,), 7.0), 1)


@pytest.mark.ranks(2)
def test_a_thread_that_has_yet_to_send_is_a_suspicion_and_no_deadlock(rank, monkeypatch):
    assert dist.get_world_size() == 2
    told = queue.SimpleQueue()
    own_store = dist.distributed_c10d._get_default_store().clone()
    monkeypatch.setattr(
        collsafe._settings.log, "warning", lambda _, text: own_store.set("log", text)
    )
    received = torch.zeros(2)

    def feed():
        told.put(own_store.clone().get("log"))
        send_when_told(told)

    with collsafe.agree_raise(timeout=math.inf):
        if rank == 0:
            threading.Thread(target=feed, name="feeder").start()
        else:
            dist.recv(received, 0)
        dist.barrier()
    assert received.tolist() == [7.0 * rank] * 2
    logged = own_store.get("log").decode()
    assert "may be a deadlock" in logged and "rank 0's thread 'feeder' at test_causes.py" in logged


@pytest.mark.ranks(2)
def test_a_thread_that_never_sends_has_until_the_timeout(rank):
    told = queue.SimpleQueue()
    threading.Thread(target=send_when_told, args=[told]).start()
    began = time.monotonic()
    with (
        fails(DivergenceError, ranks=[1], recoverable=False) as caught,
        collsafe.agree_raise(timeout=2),
    ):
        dist.recv(torch.zeros(2), 1 - rank)
    told.put(False)
    assert time.monotonic() - began >= 1.5
    assert "within the timeout of 2.0 s" in str(caught.error)


@pytest.mark.ranks(2)
def test_threads_that_talk_to_no_peer_do_not_put_off_a_deadlock(rank):
    from concurrent.futures import ThreadPoolExecutor

    tqdm = pytest.importorskip("tqdm")
    with ThreadPoolExecutor() as pool, tqdm.tqdm():
        pool.submit(int).result()
        batches = iter(torch.utils.data.DataLoader(range(8), num_workers=1))
        assert next(batches).item() == 0
        with fails(DivergenceError, ranks=[1]), collsafe.agree_raise(timeout=math.inf):
            if rank == 0:
                dist.barrier()


@pytest.mark.ranks(2)
def test_two_threads_on_one_group(rank):
    def gather():
        with contextlib.suppress(BaseException):
            work = dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1), async_op=True)
            is_issued.set()
            work.wait()

    is_issued = threading.Event()
    saver = threading.Thread(target=gather, name="saver", daemon=True)
    with (
        fails(DivergenceError, ranks=[0, 1], recoverable=False) as caught,
        collsafe.agree_raise(timeout=math.inf),
    ):
        if rank == 0:
            saver.start()
            assert is_issued.wait(60)
        dist.barrier()
    assert "two threads use one process group" in str(caught.error)
    assert "in the thread 'saver'" in str(caught.error)


# Groups


@pytest.mark.ranks(3)
def test_a_rank_that_leaves_out_new_group_is_told_so_and_not_that_its_data_ran_out(rank):
    with fails(DivergenceError, ranks=[1]) as caught, collsafe.agree_raise(timeout=math.inf):
        for members in [[0, 1]] * (rank != 1):
            dist.new_group(members)
    assert "new_group(ranks 0-1)" in str(caught.error)
    assert "What to do: make every call of new_group on every rank" in str(caught.error)


# Advice


def fixed_steps(rank):
    for _ in range(2 - rank):
        dist.barrier()


def branch(rank):
    for loss in [0.0] * 2 + [rank] * 1:
        if loss == 0:
            dist.barrier()


def stage(rank):
    zero_stage = 3 - rank
    if zero_stage == 3:
        dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "pattern", [fixed_steps, branch, pytest.param(stage, marks=pytest.mark.slow)]
)
def test_no_guess_is_given_as_a_fact(pattern, rank):
    with fails(DivergenceError, ranks=[1]) as caught, collsafe.agree_raise(timeout=math.inf):
        pattern(rank)
    advice = str(caught.error).partition("What to do: ")[2]
    if pattern is branch:
        assert "If it ran out of data" in advice and "If it did not take the branch" in advice
    else:
        assert advice == ""


# Parameters


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.label = torch.nn.Linear(4, 2)
        self.box = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.label(x), self.box(x)


@pytest.mark.ranks(2)
def test_a_parameter_that_one_rank_leaves_out_is_named(rank):
    model = ddp(TwoHeads())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with fails(DivergenceError, ranks=[1]) as caught, collsafe.agreed(model, timeout=math.inf):
        labels, boxes = model(torch.ones(2, 4))
        (labels.sum() if rank else labels.sum() + boxes.sum()).backward()
        optimizer.step()
    assert str(caught.error).startswith("`box.weight`, `box.bias` got no gradient on rank 1")
    assert "find_unused_parameters=True" in str(caught.error)


# Workers


class Samples(torch.utils.data.Dataset):
    def __init__(self, stuck_at=None):
        self.stuck_at = stuck_at

    def __len__(self):
        return 4

    def __getitem__(self, index):
        while index == self.stuck_at:
            time.sleep(0.05)
        return torch.full((2,), os.getpid())


@pytest.mark.ranks(2)
def test_a_stall_shows_the_worker_that_is_stuck(rank):
    loader = torch.utils.data.DataLoader(Samples(1 if rank else None), num_workers=2)
    with fails(StallError, ranks=[1], recoverable=False) as caught, collsafe.agree_raise(timeout=3):
        batches = iter(loader)
        for _ in batches:
            dist.barrier()
    for worker in batches._workers:
        worker.terminate()
    headline, _, details = str(caught.error).partition("\n")
    assert "Rank 1 is waiting for worker 1 of its loader" in headline
    assert "which is at test_causes.py" in headline and "may only be slow" not in headline
    assert "Stack of worker 1" in details and "in __getitem__" in details


@pytest.mark.ranks(2)
def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named(rank):
    def die_and_reset(timeout):
        os.kill(batches._workers[0].pid, signal.SIGKILL)
        raise ConnectionResetError

    with fails(RuntimeError, ranks=[1]) as caught, collsafe.agree_raise():
        if rank:
            batches = iter(torch.utils.data.DataLoader(Samples(0), num_workers=1))
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # As for a loader in another thread.
            batches._workers[0].is_alive = lambda: True  # It has yet to finish dying.
            batches._data_queue.get = die_and_reset
            next(batches)
    assert "DataLoader worker (pid" in str(caught.error) and "SIGKILL" in str(caught.error)


# Gloo's abort, which pytest's faulthandler would keep collsafe from holding up

ABORTING = """
    import ctypes, os, sys, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, mode = dist.get_rank(), sys.argv[1]; assert dist.get_world_size() == 2
    dist.barrier()
    if mode == "sizes":
        dist.all_reduce(torch.ones(4 + 400 * rank))
    if mode == "message":
        (dist.recv, dist.send)[rank](torch.ones(4 + 400 * rank), 1 - rank)
    if mode == "other" and rank:
        threading.Thread(target=ctypes.CDLL(None).abort).start()
        time.sleep(4)
        print("outlived it", flush=True)
    dist.barrier()
"""


def run_aborting(directory, mode):
    return run_bare("-m", "collsafe", "run", write_script(directory, ABORTING), mode)


@pytest.mark.parametrize(
    ("mode", "calls"),
    [
        ("sizes", ["all_reduce(float32[4])", "all_reduce(float32[404])"]),
        pytest.param("message", ["recv(float32[4])", "send(float32[404])"], marks=pytest.mark.slow),
    ],
)
def test_when_gloo_aborts_a_rank_both_ranks_show_both_calls(mode, calls, tmp_path):
    results = run_aborting(tmp_path, mode)
    assert "EnforceNotMet" in results[0].stderr
    if torch.__version__ < "2.9":  # Gloo's threads have no names, so it looks like any other abort.
        assert results[0].returncode in (-signal.SIGABRT, 128 + signal.SIGABRT)
        assert "RankLostError" in results[1].stderr
        return
    for result in results:
        assert result.returncode and "DivergenceError" in result.stderr, result.stderr
        assert all(call in result.stderr for call in calls), result.stderr
        assert "--strict" not in result.stderr


def test_any_other_abort_ends_the_process_at_once(tmp_path):
    survivor, aborted = run_aborting(tmp_path, "other")
    assert aborted.returncode in (-signal.SIGABRT, 128 + signal.SIGABRT)
    assert "outlived it" not in aborted.stdout
    assert "RankLostError" in survivor.stderr
