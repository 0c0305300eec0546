"""``collsafe selftest`` under real launchers, and its checks against a collsafe that is broken on
purpose.
"""

import contextlib
import dataclasses
import json
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe.cli import main
from collsafe.cli.selftest import checks, launchers, training
from collsafe.cli.selftest.joining import join
from collsafe.cli.selftest.torch_job import TorchJob
from collsafe.cli.selftest.verdicts import CheckFailed
from collsafe.testing import _mpiexec, launch

from .. import simdevice, warm
from .support import finish, free_port, run, start, torchrun, write_script

SELFTEST = ("-m", "collsafe", "selftest")
ON_THE_CPU = {
    **dict.fromkeys(
        ["start", "healthy", "error_in_collective", "ddp_skip", "divergence", "teardown"], "passed"
    ),
    **dict.fromkeys(["fsdp2_skip", "fsdp1_skip"], "passed"),
    **dict.fromkeys(["deepspeed_skip", "real_oom", "killed_rank"], "not applicable"),
    **dict.fromkeys(["stall", "lost_rank"], "not run"),
}
ON_MPI4PY = ON_THE_CPU | dict.fromkeys(
    ["ddp_skip", "fsdp2_skip", "fsdp1_skip", "teardown"], "not applicable"
)


@pytest.fixture(autouse=True)
def without_deepspeed(tmp_path_factory, monkeypatch):
    """Its check takes a quarter of a minute, so only one test has it.

    ``wrapped`` leaves out ``killed_rank`` too, which has tests of its own.
    """
    directory = tmp_path_factory.mktemp("site")
    (directory / "sitecustomize.py").write_text("import sys\nsys.modules['deepspeed'] = None")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.setattr(training, "deepspeed_obstacle", lambda _: "it is left out")


@pytest.mark.slow
def test_it_tries_a_deepspeed_of_an_untested_version(tmp_path, monkeypatch):
    pytest.importorskip("deepspeed")
    monkeypatch.delenv("PYTHONPATH")
    result = torchrun(
        wrapped(tmp_path, "import deepspeed\ndeepspeed.__version__ = '0.99.0'"), "--device=cpu"
    )
    assert result.returncode == 0 and "3 of DeepSpeed 0.99.0" in result.stdout, (
        result.stdout + result.stderr
    )


def statuses(report):
    return {row["name"]: row["status"] for row in report["checks"]}


def detail(report, name):
    return next(row["detail"] for row in report["checks"] if row["name"] == name)


def wrapped(directory, preamble):
    """A script that runs ``preamble`` and then the command."""
    ending = (
        "from collsafe.cli import killed_rank, main\n"
        "killed_rank.obstacle = lambda: 'it is left out'\n"
        "raise SystemExit(main(['selftest', *__import__('sys').argv[1:]]))"
    )
    return write_script(directory, f"{preamble}\n{ending}")


def mpiexec(*command, ranks=2):
    arguments = [*_mpiexec.command(ranks), sys.executable, *command]
    become = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    return run("-c", become, *arguments, **_mpiexec.environment() | {"MASTER_ADDR": ""})


@pytest.mark.slow
def test_under_torchrun_with_a_lost_rank():
    result = torchrun(*SELFTEST, "--device=cpu", "--json", "--lost-rank")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert statuses(report) == ON_THE_CPU | {"killed_rank": "passed", "lost_rank": "passed"}
    assert detail(report, "lost_rank") == "the others raised RankLostError and named rank 1"
    facts = {
        "ok": True,
        "launcher": "torchrun",
        "ranks": 2,
        "hosts": 1,
        "torch": torch.__version__,
        "device": "cpu",
    }
    assert facts.items() <= report.items() and report["backend"].startswith("gloo")


@pytest.mark.slow
def test_under_mpiexec_with_a_stall_and_no_address():
    result = mpiexec(*SELFTEST, "--backend=gloo", "--stall")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {
        "ranks 2",
        f"torch {torch.__version__}",
        "device cpu",
        "backend gloo as built into torch",
    } <= set(lines)
    shown = {"passed": "pass", "not applicable": "n/a", "not run": "not run"}
    for name, status in (ON_THE_CPU | {"killed_rank": "passed", "stall": "passed"}).items():
        assert sum(line.startswith(f"{name} {shown[status]} ") for line in lines) == 1, (
            result.stdout
        )
    assert re.fullmatch(r"OK: \d+ passed, \d not applicable, 1 not run", lines[-1])


def test_under_srun_with_a_noisy_torch(tmp_path):
    preamble = """
import atexit, os, torch.distributed as dist
all_reduce = dist.all_reduce
dist.all_reduce = lambda *args, **kwargs: os.write(1, b"noise\\n") and all_reduce(*args, **kwargs)
atexit.register(print, "farewell")
"""
    command = wrapped(tmp_path, preamble), "--device=cpu", "--json"
    step = {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    step |= {"MASTER_ADDR": "", "MASTER_PORT": free_port(), "python": warm.python()}
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(start(*command, SLURM_PROCID=n, SLURM_LOCALID=n, **step))
            for n in range(2)
        ]
        first, second = map(finish, tasks)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), (
        first.stdout + first.stderr
    )
    report = json.loads(first.stdout)
    assert (report["launcher"], report["ranks"]) == ("Slurm", 2)
    assert statuses(report) == ON_THE_CPU
    assert "noise" in first.stderr and "farewell" in first.stderr


def test_on_mpi4py_without_torch(tmp_path):
    result = mpiexec(
        wrapped(tmp_path, "import sys; sys.modules['torch'] = None"), "--json", "--stall", ranks=3
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert statuses(report) == ON_MPI4PY | {"stall": "not applicable"}
    assert report["ranks"] == 3 and "mpi4py" in report["backend"]


def test_a_failure_on_one_rank_fails_the_command_and_later_checks_still_run(tmp_path):
    preamble = """
import collsafe
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    real = collsafe.RankError.__str__
    collsafe.RankError.__str__ = lambda self: (
        "no cause" if isinstance(self, ValueError) else real(self)
    )
"""
    result = mpiexec(wrapped(tmp_path, preamble), "--backend=mpi", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False)
    assert statuses(report) == ON_MPI4PY | {"error_in_collective": "failed"}
    assert detail(report, "error_in_collective").startswith("rank 1: the error does not say")


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("ctypes.PyDLL(None).sleep(100)", "it was not over after 1 s"),
        ("os.kill(os.getpid(), 9)", "rank 0 was ended"),
    ],
    ids=["holds_the_gil", "is_killed"],
)
def test_the_report_comes_out_once_when_rank_0(action, words, tmp_path):
    preamble = (
        "import ctypes, os, collsafe.cli.selftest.runner as runner\n"
        f"runner._join = lambda *_: {action}"
    )
    result = run(
        wrapped(tmp_path, preamble), "--json", "--timeout=1", RANK=0, WORLD_SIZE=2, timeout=30
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (-9, False)
    assert statuses(report) == dict.fromkeys(ON_THE_CPU, "not run") | {"start": "failed"}
    assert detail(report, "start").startswith(words)
    assert ("in <lambda>" in result.stderr) == ("sleep" in action)


def test_an_exit_that_hangs_is_ended(tmp_path):
    script = wrapped(tmp_path, "import atexit, time; atexit.register(time.sleep, 100)")
    result = run(
        script,
        "--json",
        "--timeout=1",
        "--backend=mpi",
        "--device=cuda",
        RANK=0,
        WORLD_SIZE=2,
        timeout=30,
    )
    assert "Leave out --device cuda" in detail(json.loads(result.stdout), "start")
    assert result.returncode == -9 and "the exit was not over after 1 s" in result.stderr


@pytest.fixture
def set_variables(monkeypatch):
    """In an environment that has no launcher's."""
    for name in list(os.environ):
        if name.startswith(
            ("SLURM_", "PMI_", "OMPI_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_RANK")
        ):
            monkeypatch.delenv(name)
    return lambda text: [monkeypatch.setenv(*each.split("=")) for each in text.split()]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("", "no launcher started this. Start it as you start your training"),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8", "no launcher started this"),
        ("RANK=0 WORLD_SIZE=1", "there is only one rank. Start it as you start your training"),
        ("RANK=2 WORLD_SIZE=2", "rank 2 of 2"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE must be a whole number"),
    ],
)
def test_a_start_without_peers_is_refused(variables, words, set_variables, capsys):
    set_variables(variables)
    with pytest.raises(SystemExit) as caught:
        main(["selftest", "--json"])
    out, err = capsys.readouterr()
    assert (caught.value.code, out) == (2, "") and words in err


def test_slurm_gives_the_place_and_the_address(set_variables):
    set_variables(
        "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1"
    )
    set_variables("SLURM_STEP_NODELIST=r[2-3]n[07,09-12],login")
    place = launchers.find_place()
    assert (place, launchers.find_address(place)) == (
        launchers.Place("Slurm", 9, 16, 1),
        ("r2n07", 20218),
    )
    set_variables("RANK=70 WORLD_SIZE=128 LOCAL_RANK=6")
    assert launchers.find_place() == launchers.Place("torchrun", 70, 128, 6)


@pytest.mark.parametrize(
    ("device", "backend", "words"),
    [
        ("tpu", None, "no device of the type 'tpu'"),
        ("cpu", "glue", "no backend 'glue'"),
        ("cpu", None, "MASTER_ADDR"),
    ],
)
def test_a_job_that_cannot_be_made_says_why(device, backend, words, set_variables):
    with pytest.raises(ValueError, match=words):
        join(launchers.Place("torchrun", 0, 2, 0), device, backend, 1)


@contextlib.contextmanager
def nudging(model, **options):
    """Leaves one weight of the last rank off by the last bit."""
    with collsafe.agreed(model, ignore=model.parameters(), **options) as step:
        yield step
    if dist.get_rank() == dist.get_world_size() - 1:
        weight = next(model.parameters()).detach()
        weight = (weight.to_local() if hasattr(weight, "to_local") else weight).view(-1)[:1]
        weight.copy_(torch.nextafter(weight.cpu(), torch.ones(1)))


@contextlib.contextmanager
def swallowing(*arguments, **options):
    with contextlib.suppress(collsafe.RankError), collsafe.agree_raise(*arguments, **options):
        yield


@contextlib.contextmanager
def misblaming(*arguments, **options):
    try:
        with collsafe.agree_raise(*arguments, **options):
            yield
    except collsafe.RankError as error:
        error.failures = tuple(dataclasses.replace(each, rank=0) for each in error.failures)
        raise


def assert_fails(check, job, words, *breakage):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckFailed, match=words):
        patch.setattr(*breakage)
        check(job)


def assert_a_skip_can_fail(check, job):
    assert_fails(check, job, "the weights differ", training, "agreed", nudging)
    assert_fails(check, job, "the fault never fired", training._Run, "_arm", lambda *_: None)


def test_each_check_can_fail():
    def body():
        with pytest.raises(ValueError, match=r"size is 2\. It must be 3"):
            TorchJob("cpu", size=3)
        job = TorchJob("cpu", size=2)
        assert_fails(checks.usable, job, "numbers 1 to 2 gave 1", job, "sum", lambda number: number)
        assert_fails(
            checks.healthy, job, "^rank 1: the weights differ", training, "agreed", nudging
        )
        assert_a_skip_can_fail(checks.ddp_skip, job)
        assert_a_skip_can_fail(checks.fsdp2_skip, job)
        assert_a_skip_can_fail(checks.fsdp1_skip, job)
        assert_fails(
            checks.error_in_collective,
            job,
            "there was no ValueError",
            checks,
            "agree_raise",
            swallowing,
        )
        assert_fails(
            checks.error_in_collective, job, "the error blames", checks, "agree_raise", misblaming
        )
        assert_fails(
            checks.divergence,
            job,
            "there was no DivergenceError",
            checks,
            "agree_raise",
            swallowing,
        )
        assert_fails(
            checks.teardown, job, "ZeroDivisionError", dist, "destroy_process_group", lambda: 1 / 0
        )
        assert_fails(
            checks.lost_rank, job, "there was no RankLostError", checks, "agree_raise", swallowing
        )

    outcomes = launch(body)
    assert [outcome.status for outcome in outcomes] == ["returned", "exited"], outcomes


def test_the_stall_check_can_fail():
    def body():
        checks._STALL = 0.5
        assert_fails(
            checks.stall,
            TorchJob("cpu", 2),
            "there was no StallError",
            checks,
            "agree_raise",
            swallowing,
        )

    launch(body).values()


@pytest.mark.parametrize("mode", ["strict", "detail"])
def test_an_error_reaches_collectives_that_block_as_they_are_issued(mode):
    def body():
        if mode == "strict":
            os.environ["COLLSAFE_STRICT"] = "1"
        else:
            dist.set_debug_level(dist.DebugLevel.DETAIL)
        checks.error_in_collective(join(launchers.find_place(), "cpu", None, 30))

    launch(body, ranks=3, backend=None).values()


@pytest.fixture
def simulated_device():
    simdevice.build()


@pytest.mark.simulated
def test_on_two_ranks_that_share_a_device(simulated_device):
    def body():
        simdevice.install()
        torch.accelerator.device_count = lambda: 1
        job = join(launchers.find_place(), None, None, 30)
        assert (job.device, job.backend) == (torch.device("sim", 0), "simccl")
        assert os.environ["NCCL_HOSTID"] == f"collsafe-{job.rank}"
        assert_a_skip_can_fail(checks.real_oom, job)
        for check in (*checks.USUAL, checks.teardown):
            # DeepSpeed knows only the devices that it lists, and a new process only real ones.
            if check not in (checks.deepspeed_skip, checks.killed_rank):
                check(job)

    launch(body, backend=None).values()


@pytest.mark.simulated
def test_a_rank_that_finds_no_accelerator_is_named(simulated_device):
    def body():
        place = launchers.find_place()
        if place.rank == 0:
            simdevice.install()
        with pytest.raises(ValueError, match="rank 0: simccl on sim; rank 1: gloo on cpu"):
            join(place, "cpu" if place.rank else None, None, 30)

    launch(body, backend=None).values()
