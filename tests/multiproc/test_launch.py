"""``launch`` and the faults, on code that does not use collsafe."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe.testing import FaultNotFired, fault, launch, site

from .support import ddp, finish, make_model, run, start, until, write_script


def test_each_kind_of_outcome():
    def work():
        rank = dist.get_rank()
        print(f"out {rank}")
        os.write(2, b"err \xff\n")
        if rank == 1:
            raise KeyError("gone")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        if rank == 3:
            time.sleep(1000)
        if rank == 4:
            os._exit(7)
        return torch.tensor(dist.get_world_size())

    outcomes = launch(work, 5, timeout=3)
    returned, raised, killed, hung, exited = outcomes
    assert returned.value == 5
    assert returned.output.endswith("out 0\nerr \\xff\n")  # Gloo may print before that.
    assert isinstance(raised.error, KeyError)
    assert 'raise KeyError("gone")' in raised.traceback
    assert killed.signal == signal.SIGSEGV
    assert "os.kill(" in killed.stack
    assert "time.sleep(1000)" in hung.stack
    assert exited.exit_code == 7

    _, *table_rows = str(outcomes).splitlines()
    assert [row.split()[1] for row in table_rows] == [outcome.status for outcome in outcomes]
    with pytest.raises(AssertionError, match=r"(?s)rank 3 hung.*time\.sleep\(1000\)"):
        outcomes.assert_no_hang()
    with pytest.raises(AssertionError, match="ranks 0, 2-4 did not raise LookupError"):
        outcomes.assert_all_raised(LookupError)


def train():
    """Train for three steps of five stages.

    Returns how many stages were done before a ``ValueError``, or else whether the weights are
    finite.
    """
    model = ddp()
    stages_done = []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    try:
        for inputs in torch.utils.data.DataLoader(torch.randn(12, 8), 4):
            stages_done.append("data")
            output = model(inputs)
            stages_done.append("forward")
            loss = site("Loss", torch.nn.MSELoss()(output, torch.zeros(4, 1)))
            stages_done.append("loss")
            loss.backward()
            stages_done.append("backward")
            optimizer.step()
            stages_done.append("optimizer")
    except ValueError:
        return len(stages_done)
    return all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("where", "stages_done"),
    [
        ("data", 5),
        ("forward", 6),
        ("module:3", 6),
        ("before_collective:0", 6),
        ("loss", 7),
        ("backward", 8),
        ("after_collective:0", 6),
        ("optimizer", 9),
    ],
)
def test_each_site_is_at_its_stage_of_a_step(where, stages_done):
    outcomes = launch(train, inject=f"value_error@{where}:rank=all,step=1")
    assert outcomes.values() == [stages_done] * 2
    assert outcomes[0].seconds_after_fault > 0


@pytest.mark.parametrize("where", ["data", "forward", "module:5", "backward", "optimizer"])
def test_nan_spoils_the_weights(where):
    assert not launch(train, inject=f"nan@{where}").values()[1]
    assert launch(train).values() == [True, True]


def test_nan_in_a_collective():
    def total():
        value = torch.ones(1)
        dist.all_reduce(value)
        return str(value.item())

    assert launch(total, inject="nan@before_collective:0").values() == ["nan", "nan"]
    assert launch(total, inject="inf@after_collective:0").values() == ["2.0", "inf"]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("value_error", "raised ValueError"),
        ("runtime_error", "raised RuntimeError"),
        ("oom", "raised OutOfMemoryError"),
        ("keyboard_interrupt", "raised KeyboardInterrupt"),
        ("slow", "returned"),
        ("hang", "hung at test_launch.py"),
        ("gil_hang", "hung at test_launch.py"),
        ("exit", "exited with status 1"),
        ("kill", "killed by SIGKILL"),
        ("sigterm", "killed by SIGTERM"),
    ],
)
def test_how_each_fault_ends_its_rank(name, ending):
    timeout = 2 if "hang" in name else 60
    outcomes = launch(lambda: site("here"), inject=f"{name}@here", timeout=timeout)
    healthy, faulty = outcomes
    assert str(healthy) == "returned None"
    assert str(faulty).startswith(ending)
    assert faulty.faults == [f"{name}@site:here:rank=last,step=0"]
    outcomes.assert_no_hang()


@pytest.mark.parametrize(
    ("edge", "ran"), [("enter:save", False), ("exit:save", True), ("exit", True)]
)
def test_a_blocks_edges(edge, ran):
    def work():
        done = False
        with pytest.raises(ValueError, match="rank 1"), collsafe.agree_raise(name="Save"):
            done = True
        return done

    assert launch(work, inject=f"value_error@{edge}").values() == [True, ran]


def test_faults_of_ones_own(monkeypatch):
    fault("halve")(lambda value: value / 2)

    @fault("disk full")
    def disk_full():
        raise OSError(28, "No space left")

    monkeypatch.setenv("COLLSAFE_INJECT", "disk_full@size:rank=1")
    first, second = launch(lambda: site("size", 10), inject="halve@size:rank=0")
    assert first.value == 5
    assert second.error.errno == 28


@pytest.mark.parametrize(("rank", "printed"), [(0, "1.0"), (2, "nan")])
def test_a_fault_from_the_environment_finds_its_rank_under_srun(rank, printed):
    result = run(
        "-c",
        "from collsafe.testing import site; print(site('loss', 1.0))",
        COLLSAFE_INJECT="nan@loss:rank=2",
        SLURM_JOB_ID=7,
        SLURM_STEP_ID=0,
        SLURM_STEP_NUM_TASKS=4,
        SLURM_PROCID=rank,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == printed


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("oom@forward:step=9", "it reached forward, but not at step 9"),
        ("oom@module:33", "Did you mean module:3"),
        ("oom@optimizer", "it never reached optimizer"),
        ("nan@nothing", "no floating-point value"),
    ],
)
def test_a_fault_that_never_fires(spec, reason):
    def one_forward_pass():
        make_model()(torch.ones(2, 8))
        site("nothing")

    with pytest.raises(FaultNotFired, match=f"never fired on rank 1: .*{reason}"):
        launch(one_forward_pass, inject=spec)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"inject": "oom@data:rank=2"}, "rank that does not exist"),
        ({"inject": "om@data"}, "Did you mean oom"),
        ({"ranks": 0}, "ranks must be"),
        ({"backend": "tcp"}, "backend must be"),
    ],
)
def test_bad_arguments(options, advice):
    with pytest.raises(ValueError, match=advice):
        launch(print, **options)


def test_with_no_fault_armed_nothing_is_hooked():
    def hooks():
        is_tapped = torch._C._dispatch_has_kernel_for_dispatch_key(
            "c10d::allreduce_", "BackendSelect"
        )
        return len(torch.nn.modules.module._global_forward_hooks), is_tapped

    assert launch(hooks).values() == [(0, False)] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_nccl_without_a_gpu():
    assert "needs a GPU" in str(launch(print, backend="nccl")[0].error)


def is_running(pid):
    """Whether the process exists, and is no zombie."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    state = stat.rpartition(")")[2].split()[0]  # It follows the name, which is in brackets.
    return state != "Z"


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_behind(ending, tmp_path):
    script = f"""
    import os, signal, subprocess, time
    from collsafe.testing import launch

    # A job in a shell's background inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def work():
        child = subprocess.Popen(["sleep", "1000"])
        port = os.environ["MASTER_PORT"]
        with open("{tmp_path}/ids", "a") as ids:
            ids.write(f"{{port}} {{os.getpid()}} {{os.getppid()}} {{child.pid}}\\n")
        time.sleep({1000 if ending else 0})

    launch(work, timeout=1000)
    """
    ids = tmp_path / "ids"  # A line for each rank: the store's port, and three process ids.
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    with start(write_script(tmp_path, script), TMPDIR=temporary) as parent:
        until(lambda: ids.exists() and ids.read_text().count("\n") == 2, 120)
        if ending:
            parent.send_signal(ending)
        assert finish(parent).returncode == -(ending or 0)
        rows = [line.split() for line in ids.read_text().splitlines()]
        until(lambda: not any(is_running(pid) for row in rows for pid in row[1:]))

    port = int(rows[0][0])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    left_behind = [path.name for path in temporary.iterdir()]
    assert [name for name in left_behind if not name.startswith("torchinductor")] == []
