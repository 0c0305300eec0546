"""Every rank raises the true cause, wherever the failure falls among the collectives."""

import signal
import threading

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe.testing import launch

from ..tracing import Trace, Waiting
from .support import (
    announce_issues,
    await_peer,
    batch,
    check_groups,
    ddp,
    fails,
    fsdp,
    issued,
    others,
    signal_peers,
    until,
)

KINDS = {"value_error": ValueError, "runtime_error": RuntimeError, "oom": torch.OutOfMemoryError}


@pytest.mark.ranks([2, 3, 4])
@pytest.mark.parametrize("kind", KINDS.values())
@pytest.mark.sampled
def test_before_between_and_after_collectives(kind, rank, world_size):
    assert dist.get_world_size() == world_size
    pair = dist.new_group([0, world_size - 1])
    for culprit in range(world_size):
        for position in range(3):
            announce = f"{culprit}/{position}"
            passed = []
            with fails(kind, ranks=[culprit]) as caught, collsafe.agree_raise(name="work"):
                announce_issues(announce)
                for index in range(3):
                    if (rank, index) == (culprit, position):
                        if position < 2:
                            issued(others(rank), position + 1, announce)
                        raise kind("boom")
                    if index < 2:
                        dist.all_reduce(torch.ones(4))
                        passed.append(index)
            assert passed == list(range(position)), "a line after a released collective ran"
            (failure,) = caught.error.failures
            assert (failure.rank, failure.type_name, failure.message) == (
                culprit,
                kind.__name__,
                "boom",
            )
            assert 'raise kind("boom")' in failure.traceback
            assert str(caught.error).startswith(
                f"rank {culprit} raised {kind.__name__} in block 'work': boom\n"
            )
            assert (type(caught.error.__cause__) is kind) is (rank == culprit)
            check_groups(pair)


def train(wrap, guarded, steps=3):
    model = wrap()
    finished = []
    try:
        for step in range(steps):
            if guarded:
                with collsafe.agree_raise(model):
                    model(batch(step)).sum().backward()
                    finished.append(step)
            else:
                model(batch(step)).sum().backward()
    except collsafe.RankError as error:
        check_groups()
        return dist.get_world_size(), error.ranks, error.recoverable, finished, error


CASES = [
    (size, culprit, fault)
    for size, culprits in ((2, (0, 1)), (3, (1,)), (4, (0, 2, 3)))
    for culprit, fault in zip(culprits * 3, [*KINDS] * 3, strict=False)
][::2]


@pytest.mark.sampled(keep=14)
@pytest.mark.parametrize(("size", "culprit", "fault"), CASES)
@pytest.mark.parametrize("site", ["forward", "module:3", "backward"])
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_inside_a_training_step(wrap, site, size, culprit, fault):
    step = (size + culprit) % 3
    outcomes = launch(
        lambda: train(wrap, True), size, inject=f"{fault}@{site}:rank={culprit},step={step}"
    )
    for world_size, ranks, recoverable, finished, error in outcomes.values():
        assert (world_size, ranks, recoverable) == (size, [culprit], True)
        assert finished == list(range(step))
        assert isinstance(error, KINDS[fault])


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("site", ["forward", "backward"])
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_control_the_same_step_hangs_unguarded(wrap, site):
    outcomes = launch(lambda: train(wrap, False), inject=f"oom@{site}:rank=1,step=1", timeout=4)
    assert [outcome.status for outcome in outcomes] == ["hung", "raised"]


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_control_a_flag_does_not_help(wrap):
    def train_with_flag():
        model = wrap()
        for step in range(3):
            flag = torch.zeros(1)
            try:
                model(batch(step)).sum().backward()
            except torch.OutOfMemoryError:
                flag += 1
            dist.all_reduce(flag)
            if flag:
                return "stopped"
        return "finished"

    outcomes = launch(train_with_flag, inject="oom@backward:rank=1,step=1", timeout=4)
    assert {outcome.status for outcome in outcomes} & {"hung", "killed"}


@pytest.mark.ranks(4)
def test_several_ranks_at_once(rank):
    with fails(LookupError, ranks=[1, 2, 3]) as caught, collsafe.agree_raise():
        dist.barrier()
        if rank:
            raise (KeyError if rank == 3 else IndexError)("gone")
        dist.barrier()
    assert not isinstance(caught.error, KeyError | IndexError)
    assert [failure.type_name for failure in caught.error.failures] == [
        "IndexError",
        "IndexError",
        "KeyError",
    ]
    assert str(caught.error).startswith("ranks 1-2 raised IndexError: gone (also failed: rank 3)\n")
    assert str(caught.error).count("Traceback") == 2
    check_groups()


@pytest.mark.ranks(3)
def test_failures_in_consecutive_blocks(rank):
    for number in range(30):
        with fails(ranks=[number % 3]) as caught, collsafe.agree_raise():
            if rank == number % 3:
                raise ValueError(number)
            dist.all_reduce(torch.ones(number + 1))
        assert caught.error.failures[0].message == str(number)
    check_groups()


@pytest.mark.ranks(3)
def test_the_report_says_where_each_peer_was(rank):
    with fails(ranks=[1]) as caught, collsafe.agree_raise():
        announce_issues()
        if rank == 0:
            dist.recv(torch.ones(5), 1)
        if rank == 1:
            issued([0])
            raise ValueError
    assert "\nrank 0: waiting in recv(float32[5]) at test_agreement.py:" in str(caught.error)
    assert "\nrank 2: reached the end of the block" in str(caught.error)


@pytest.mark.ranks(2)
def test_as_a_decorator(rank):
    @collsafe.agree_raise(name="load")
    def load(path):
        """Loads."""
        if rank and path == "missing":
            raise FileNotFoundError(2, "No such file", path)
        return path

    assert (load("there"), load.__doc__) == ("there", "Loads.")
    with fails(FileNotFoundError, ranks=[1]) as caught:
        load("missing")
    assert (caught.error.errno, caught.error.filename) == (2, "missing")


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), SystemExit(3), SystemExit(0), SystemExit("bye")], ids=repr
)
def test_exits_reach_all_ranks_as_themselves(error, rank):
    with pytest.raises(type(error)) as info, collsafe.agree_raise():
        if rank == 1:
            raise error
        dist.barrier()
    assert type(info.value) is type(error)
    assert getattr(info.value, "code", None) == getattr(error, "code", None)
    check_groups()


@pytest.mark.ranks(2)
def test_a_clean_exit_does_not_hide_an_error(rank):
    with pytest.raises(SystemExit) as info, collsafe.agree_raise():
        raise ValueError("real") if rank else SystemExit(0)
    assert "ValueError: real" in info.value.code


@pytest.mark.ranks(2)
def test_ctrl_c_while_waiting_at_the_exit(rank):
    collsafe.any_rank(False)
    trace = Trace()

    def interrupt():
        until(lambda: trace.of(Waiting))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        until(lambda: trace.reached("ALARMED"))
        signal_peers("interrupted")

    with pytest.raises(KeyboardInterrupt, match="rank 0"), collsafe.agree_raise():
        if rank == 0:
            threading.Thread(target=interrupt).start()
        else:
            await_peer("interrupted")
    check_groups()


@pytest.mark.ranks(2)
def test_a_class_that_one_rank_lacks(rank):
    kind = type("OnlyHere", (ArithmeticError,), {}) if rank else None
    with fails(ArithmeticError, ranks=[1]) as caught, collsafe.agree_raise():
        if rank:
            raise kind("odd")
    assert caught.error.failures[0].type_name == "OnlyHere"
    assert not (rank and isinstance(caught.error, kind)), (
        "an except clause would catch on one rank only"
    )


@pytest.mark.ranks(2)
def test_awkward_exceptions_arrive(rank):
    from ..awkward import AWKWARD

    for make, base, text in AWKWARD:
        with fails(base, ranks=[1]) as caught, collsafe.agree_raise():
            if rank:
                raise make()
            dist.barrier()
        assert text in str(caught.error)
        assert len(str(caught.error).encode()) < 50_000
    check_groups()


@pytest.mark.ranks(2)
def test_find_executable_batch_size(rank):
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=16)
    def fit(size):
        with collsafe.agree_raise():
            if rank == 1 and size > 10:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")
            dist.barrier()
        return size

    sizes = [None, None]
    dist.all_gather_object(sizes, fit())
    assert sizes[0] == sizes[1] <= 10


@pytest.mark.ranks(2)
def test_a_signal_handlers_exception_at_the_exit_is_agreed_too(rank):
    def on_alarm(*args):
        raise TimeoutError("alarm")

    collsafe.any_rank(False)
    trace = Trace()

    def interrupt():
        until(lambda: trace.of(Waiting))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        until(lambda: trace.reached("ALARMED"))
        signal_peers("interrupted")

    signal.signal(signal.SIGUSR1, on_alarm)
    with fails(TimeoutError, ranks=[0]), collsafe.agree_raise():
        await_peer("interrupted") if rank else threading.Thread(target=interrupt).start()
    check_groups()


@pytest.mark.ranks(2)
def test_an_exception_that_a_blocked_finally_hides_is_shown(rank):
    with fails(KeyError, ranks=[0]) as caught, collsafe.agree_raise():
        announce_issues()
        if rank == 0:
            issued([1])
            raise KeyError
        try:
            raise ValueError("corrupt data")
        finally:
            dist.barrier()
    assert ", while handling ValueError: corrupt data" in str(caught.error)
