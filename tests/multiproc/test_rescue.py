"""``RankError.intact`` and ``rescue``, with ranks that really die."""

import contextlib
import functools
import math
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import RankLostError, StallError
from collsafe._protocol import timing
from collsafe.testing import launch

from ..contract.wires import backends, device, launch_on
from .stacks import STACKS, Plain, flatten
from .support import ddp, fails, launch_for_stack, make_model, run_bare, torchrun, write_script
from .sweep import SAMPLE, Injected, boundaries

pytestmark = pytest.mark.filterwarnings("ignore")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def whole_state(stack):
    return flatten(stack.model.state_dict(), stack.optimizer.state_dict()["state"])


def wait_for_all_devices():
    """Return once every rank's device has finished all that was queued before this call."""
    for _ in range(2):  # The second is issued only by a rank whose device has finished the first.
        flag = torch.ones(1, device=device())
        dist.all_reduce(flag)
        flag.item()


def train(window, guards, kill=None, waits_for_devices=False):
    """Three updates.

    ``kill`` is a rank, a micro-batch and a boundary in it, of which the last follows the update.
    """
    stack, states, counts, saved = Plain(ddp(), window), [], {}, []

    def visit(boundary):
        counts[number] = boundary + 1
        if (dist.get_rank(), number, boundary) == kill:
            die()

    def save(info):
        saved.append((info.updates, info.alone, whole_state(stack)))

    try:
        with collsafe.rescue(save) if "rescue" in guards else contextlib.nullcontext():
            for number in range(3 * window):
                with (
                    collsafe.agreed(stack.model) if "agreed" in guards else contextlib.nullcontext()
                ):
                    with boundaries(visit):
                        stack.whole_step(number)
                    if waits_for_devices:
                        wait_for_all_devices()
                    visit(counts[number])
                if kill is None and stack.count % window == 0:
                    states.append(whole_state(stack))
            dist.barrier()
    except RankLostError as error:
        return error.intact, error.survivors, whole_state(stack) if error.intact else None, saved
    return states, counts


def kill_in_the_second_window(backend, guards, window, waits_for_devices=False):
    """Kill a rank at a sample of the points, or at all in a sweep, and check the other's state.

    Returns, for each point, whether the survivor was intact.
    """
    job = functools.partial(train, window, guards, waits_for_devices=waits_for_devices)
    healthy = launch_on(backend, job, 2).values()
    _, boundary_counts = healthy[0]
    points = [
        (rank, number, boundary)
        for rank in (0, 1)
        for number in range(window, 2 * window)
        for boundary in range(boundary_counts[number])
    ]

    is_intact_by_point = {}
    for kill in random.Random(guards).sample(points, min(len(points), SAMPLE or 2)):
        victim = kill[0]
        survivor = 1 - victim
        outcomes = launch_on(backend, functools.partial(job, kill), 2)
        assert outcomes[victim].status == "killed", outcomes
        assert outcomes[survivor].status == "returned", outcomes

        states_after_updates, _ = healthy[survivor]
        is_intact, survivors, state, saved = outcomes[survivor].value
        assert survivors == [survivor]
        assert len(saved) == (is_intact and "rescue" in guards)
        assert not is_intact or state in states_after_updates[:2], kill
        for updates, _, saved_state in saved:
            assert saved_state == states_after_updates[updates - 1], kill
        is_intact_by_point[kill] = is_intact
    return is_intact_by_point


@pytest.mark.sampled(keep=4)
@pytest.mark.parametrize(
    ("guards", "window"), [("agreed", 1), ("agreed", 2), ("rescue", 2), ("agreed, rescue", 1)]
)
@pytest.mark.parametrize("backend", backends("gloo", "sim", "nccl"))
def test_intact_is_true_only_of_a_state_after_an_update(backend, guards, window, record_property):
    is_intact_by_point = kill_in_the_second_window(backend, guards, window)
    # ``agreed`` alone does not wait for a device, so there an update may be behind a collective
    # that gets aborted. The next test takes that chance away.
    if backend == "gloo" or "rescue" in guards:
        assert all(is_intact_by_point.values()), is_intact_by_point

    share = f"{sum(is_intact_by_point.values())} of {len(is_intact_by_point)}"
    record_property("rescued", share)
    print(f"{backend}, {guards}, window {window}: {share} were intact")


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("backend", backends("sim", "nccl"))
def test_agreed_alone_is_intact_on_a_device_that_has_finished_its_updates(backend, window):
    is_intact_by_point = kill_in_the_second_window(
        backend, "agreed", window, waits_for_devices=True
    )
    assert all(is_intact_by_point.values()), is_intact_by_point


@pytest.mark.parametrize("backend", backends("sim", "nccl"))
def test_an_update_that_was_queued_behind_an_aborted_collective_is_not_intact(backend):
    from ..contract.accelerators import busy

    def body():
        stack = Plain(ddp())
        with pytest.raises(RankLostError) as caught:
            for number in range(4):
                with collsafe.agreed(stack.model):
                    if (dist.get_rank(), number) == (1, 2):
                        # Its host runs ahead through the vote, and its device never comes to the
                        # all-reduce.
                        busy(30)
                    stack.whole_step(number)
                if (dist.get_rank(), number) == (1, 2):
                    die()
        return number, caught.value.intact

    assert launch_on(backend, body, 2)[0].value == (3, False)


def spoiled(how):
    stack, saved = STACKS[how]() if how in STACKS else Plain(ddp()), []

    def interrupt(*_):
        raise Injected

    with pytest.raises(collsafe.RankError) as caught, collsafe.rescue(saved.append, stack.target):
        stack.whole_step(0)
        if how == "non-finite":
            stack.model.module[0].bias.data[0] = math.nan
        if how == "half an update":
            stack.optimizer.register_step_pre_hook(interrupt)
        if how == "drift":
            stack.model.module[0].bias.data += dist.get_rank()
            collsafe.check_replicas(stack.model)
        stack.whole_step(1)
        if how == "a hand's change":
            stack.forward(2)
            stack.model.module[0].bias.detach().add_(1)
        if how == "a swap":
            for each in stack.model.parameters():
                each.data.mul_(0.5)
            with torch.no_grad():
                stack.forward(2)
        if how == "two optimizers":
            second = torch.optim.SGD([stack.optimizer.param_groups[0]["params"].pop()], 0.1)
            stack.backward(stack.forward(2))
            second.step()
        die() if dist.get_rank() else dist.barrier()
    return caught.value.intact, saved, str(caught.value).splitlines()[-1]


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("fsdp", "it holds only a part of the model"),
        ("zero2", "it holds only a part of the optimizer"),
        ("non-finite", "its weights hold NaN or Inf"),
        ("half an update", "it was in the midst of an update"),
        ("two optimizers", "it was in the midst of an update"),
        ("a swap", "has changed since the last update"),
        ("drift", "the ranks have diverged"),
        ("a hand's change", "has changed since the last update"),
    ],
)
def test_with_no_rank_intact_nothing_is_written_and_the_error_says_why(how, reason):
    if "zero" in how:
        pytest.importorskip("deepspeed")
    is_intact, saved, last_line = launch_for_stack(
        how, functools.partial(spoiled, how), timeout=120
    )[0].value
    assert (
        (is_intact, saved) == (False, [])
        and last_line.startswith("Nothing was saved")
        and reason in last_line
    )


@pytest.mark.ranks(3)
def test_a_recoverable_error_tells_too(rank):
    def intact(model):
        with collsafe.agreed(model, skip=Injected) as step:
            raise Injected
        assert step.error.survivors == [0, 1, 2]
        return step.error.intact

    assert [intact(each) for each in (ddp(), STACKS["fsdp"]().model, make_model())] == [
        True,
        False,
        False,
    ]


@pytest.mark.ranks(3, timeout=120)
@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp1"])
def test_with_all_ranks_alive_one_saves_or_all_save_their_shards(name, rank):
    (reference := STACKS[name]()).whole_step(0)
    stack, saved = STACKS[name](), []
    expected, reference = whole_state(reference), None

    def save(info):
        saved.append((info.updates, info.together, info.alone, whole_state(stack)))

    def visit(boundary):
        if (rank, boundary) == (1, 2):
            raise Injected

    with fails(Injected, ranks=[1]) as caught, collsafe.rescue(save, stack.model):
        stack.whole_step(0)
        with boundaries(visit):
            stack.whole_step(1)
    assert saved == (
        [(1, True, False, expected)]
        if name != "ddp"
        else [(1, False, True, expected)] * (rank == 0)
    )
    where = "rank 0" if name == "ddp" else "all ranks"
    assert f"save was called after 1 updates, and returned on {where}." in str(caught.error)


@pytest.mark.ranks(3)
def test_after_a_stall_exactly_one_saves_and_no_watchdog_or_grace_cuts_that_short(
    rank, shared_tmp_path, monkeypatch
):
    monkeypatch.setenv("COLLSAFE_GRACE", "0.5")
    stack = Plain(ddp())

    def save(info):
        time.sleep(2.5)
        (shared_tmp_path / f"{rank} {info.alone}").touch()

    with (
        fails(StallError, ranks=[0], recoverable=False),
        collsafe.Watchdog(2),
        collsafe.rescue(save),
    ):
        stack.whole_step(0)
        with collsafe.agreed(stack.model, timeout=1):
            while rank == 0:
                time.sleep(0.01)
            stack.whole_step(1)
    assert [each.name for each in shared_tmp_path.iterdir()] in (["1 True"], ["2 True"])


@pytest.mark.parametrize("how", ["raises", "hangs"])
def test_a_save_that_fails_does_not_hide_the_error(how):
    def body():
        timing.LEAST_SAVE = timing.LINGER = 0.5
        os.environ["COLLSAFE_TIMEOUT"], stack = "2", Plain(ddp())
        with collsafe.rescue(lambda _: 1 / 0 if how == "raises" else time.sleep(600)):
            stack.whole_step(0)
            die() if dist.get_rank() else stack.whole_step(1)

    first = launch(body)[0]
    if how == "raises":
        assert isinstance(first.error, RankLostError) and "save failed on rank 0 with Zero" in str(
            first.error
        )
    else:
        assert (
            first.exit_code == 70
            and "lost rank 1" in first.output
            and "save had not returned" in first.output
        )


SCRIPT = """
    import os, signal, sys, time, torch, torch.distributed as dist, collsafe
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if "handler" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(3))

    def save(info):
        time.sleep(1.5)
        print("saved", info.updates, info.alone, flush=True)

    with collsafe.rescue(save):
        loader = torch.utils.data.DataLoader(range(10**6), num_workers=1, persistent_workers=True)
        for step, _ in enumerate(loader):
            if (step, dist.get_rank()) == (3, int(sys.argv[1])):
                os.kill(os.getpid(), getattr(signal, sys.argv[2]))
            model(torch.ones(8)).backward()
            optimizer.step()
"""


def saves(*results):
    return [
        line for each in results for line in each.stdout.splitlines() if line.startswith("saved")
    ]


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("arguments", [["0", "SIGKILL"], ["1", "SIGKILL", "handler"]])
def test_it_finishes_under_torchrun(arguments, tmp_path):
    result = torchrun(write_script(tmp_path, SCRIPT), *arguments, ranks=3, COLLSAFE_GRACE=0.5)
    assert result.returncode and saves(result) == ["saved 3 True"], result.stderr
    assert f"lost rank {arguments[0]}" in result.stderr and "Do not count on" not in result.stderr


def test_without_the_store_one_rank_of_a_host_saves(tmp_path):
    results = run_bare(write_script(tmp_path, SCRIPT), 0, "SIGKILL", ranks=3, TMPDIR=tmp_path)
    assert [each.returncode for each in results] == [-9, 1, 1] and saves(*results) == [
        "saved 3 False"
    ]
    assert all("after 3 updates, and returned" in each.stderr for each in results[1:])


def test_sigterm_ends_the_loop_on_all_ranks_after_a_save(tmp_path):
    results = run_bare(write_script(tmp_path, SCRIPT), 1, "SIGTERM")
    assert [each.returncode for each in results] == [143, 143] and len(saves(*results)) == 1, (
        results
    )


def test_in_one_process_and_with_nothing_wrong():
    def body():
        stack, saved = Plain(make_model()), []
        stack.forward = lambda number: stack.model(torch.randn(6, 8)).mean()
        with collsafe.rescue(saved.append):
            stack.whole_step(0)
        with (
            pytest.raises(Injected),
            collsafe.rescue(lambda info: saved.append(whole_state(stack))),
        ):
            stack.whole_step(1)
            expected = whole_state(stack)
            stack.forward(2)
            raise Injected
        assert saved == [expected]
        with pytest.raises(TypeError, match="takes a function first"):
            collsafe.rescue(stack.model)

    launch(body, 1).values()
