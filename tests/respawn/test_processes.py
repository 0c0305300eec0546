"""The processes of ``collsafe run --respawn``: how they start, take signals, die and end."""

import contextlib
import dataclasses
import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from collsafe._runtime import processes
from collsafe.cli import main
from tests import warm
from tests.multiproc.support import environment, free_port, until

MORTAL = Path(__file__).with_name("mortal.py")
ROOT = Path(__file__).parents[2]
RESPAWN = ("--respawn", 20)
WITH_SPARE = (*RESPAWN, "--spare")
REPLACED = "has been replaced"
CANNOT_HELP = "--respawn cannot help"
SECONDS = 200

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--respawn needs Linux")


@dataclasses.dataclass
class Ended:
    statuses: list
    output: str
    notes: list

    def noted(self, text):
        """The processes that have noted this, each as RANK.NUMBER."""
        return sorted(line.split()[0] for line in self.notes if text in line)

    @property
    def weights(self):
        return [line.partition(" ")[2] for line in self.notes if " weights " in line]


def living_in(sessions):
    pids = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions and processes.start_time(pid):
                pids.append(pid)
    return pids


def run_commands(folder, commands, plan, stdin=subprocess.DEVNULL, may_outlive=False):
    """Each command comes with its variables. All events must fire, and no process may be left."""
    argument = json.dumps({"folder": str(folder), **plan})
    common = {"MASTER_PORT": free_port(), "PYTHONPATH": ROOT, "PYTHONUNBUFFERED": ""}
    with open(folder / "output", "ab") as output:
        started = [
            subprocess.Popen(
                [*map(str, words), MORTAL, argument],
                env=environment(**common | variables),
                stdin=stdin,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for words, variables in commands
        ]
    (folder / "launcher").write_text(str(started[0].pid))

    def left():
        ids = [path.read_text().split() for path in folder.glob("life *")]
        sessions = {int(pair[1]) for pair in ids if pair} | {process.pid for process in started}
        return living_in(sessions)

    try:
        statuses = [process.wait(SECONDS) for process in started]
        until(lambda: not left(), SECONDS if may_outlive else 15)
    except BaseException:
        print((folder / "output").read_text())
        raise
    finally:
        for pid in left():
            os.kill(pid, signal.SIGKILL)
        for process in started:
            process.wait()
    notes = (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []
    ended = Ended(statuses, (folder / "output").read_text(), notes)
    print(ended.output, *notes, sep="\n")
    fired = {path.name.removeprefix("fired ") for path in folder.glob("fired *")}
    assert fired == set(plan.get("events", ()))
    return ended


def run_bare(folder, *flags, variables=None, python=None, stdin=subprocess.DEVNULL, **plan):
    """Two ranks with no launcher, so that nothing else ends them or hosts their store."""
    words = [python or warm.python(), "-m", "collsafe", "run", *flags]
    rank_name, size_name = "RANK", "WORLD_SIZE"
    if plan.get("meeting") == "slurm":
        rank_name, size_name = "SLURM_PROCID", "SLURM_NTASKS"
    commands = [(words, {rank_name: rank, size_name: 2, **(variables or {})}) for rank in range(2)]
    return run_commands(folder, commands, plan, stdin)


def run_cold(folder, *words, variables=None, may_outlive=False, **plan):
    command = ([sys.executable, *words], variables or {})
    return run_commands(folder, [command], plan, may_outlive=may_outlive)


def torchrun():
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]


def accelerates_flags():
    return ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]


def around(*flags):
    return ["-m", "collsafe", "run", *flags, sys.executable]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Those of both ranks after an undisturbed run."""
    ended = run_bare(tmp_path_factory.mktemp("plain"))
    assert len(ended.weights) == 2 and ended.weights[0].startswith("weights 2 ")
    return ended.weights


def check_goes_on(ended, weights, replacements):
    assert set(ended.statuses) == {0}
    assert ended.weights == weights
    assert ended.output.count(REPLACED) == replacements
    assert CANNOT_HELP not in ended.output


# Deaths


def test_each_kind_of_death_is_replaced_with_no_launcher_to_host_the_store(tmp_path, weights):
    events = ["0:1:segfault", "1:3:abort", "0:5:exit", "1:7:self:TERM", "0:9:poison"]
    ended = run_bare(tmp_path, *RESPAWN, events=events)
    check_goes_on(ended, weights, 5)
    for cause in ("died of SIGSEGV", "died of SIGABRT", "status 3", "died of SIGTERM", "poisoned"):
        assert cause in ended.output
    assert "it ended itself, since the CUDA context is poisoned" in ended.output
    assert "SIGKILL" not in ended.output
    assert ended.noted("exit hook") == ["0.3", "1.2"]
    assert ended.output.count("is done") == 2  # It is buffered until the exit.


def test_a_loss_that_a_peer_finds_first_is_told_with_its_true_cause(tmp_path, weights):
    ended = run_bare(tmp_path, *RESPAWN, events=["0:1:find loss first:1", "1:3:segfault"])
    check_goes_on(ended, weights, 1)
    assert "the process is gone (it died of SIGSEGV)" in ended.output


@pytest.mark.slow
def test_a_stuck_and_a_stopped_rank_are_killed_and_replaced(tmp_path, weights):
    events = ["1:2:stuck", "0:6:self:STOP"]
    ended = run_bare(tmp_path, *RESPAWN, "--timeout", 6, events=events)
    check_goes_on(ended, weights, 2)


def test_deaths_of_spares_and_of_a_newcomer(tmp_path, weights):
    events = [
        *("0:2:await spare:1", "0:2:spare:KILL", "0:2:await spare:2", "0:3:self:KILL"),
        *("1:start1:stray", "1:5:await end:1", "1:6:self:KILL", "1:start2:self:KILL"),
    ]
    ended = run_bare(tmp_path, *WITH_SPARE, events=events)
    check_goes_on(ended, weights, 2)
    assert ended.noted("weights") == ["0.2", "1.3"]
    assert "rank 1 has no spare any more, since its new process has given up, as it" in ended.output
    assert "rank 0 has no spare" not in ended.output


@pytest.mark.slow
def test_a_spare_that_raises_runs_no_exit_hook(tmp_path, weights):
    events = ["1:start1:raise", "1:2:await end:1", "1:3:self:KILL"]
    ended = run_bare(tmp_path, *WITH_SPARE, events=events)
    check_goes_on(ended, weights, 1)
    assert ended.noted("exit hook") == ["0.0", "1.2"]


@pytest.mark.slow
def test_a_watchdog_spares_an_idle_spare_and_those_who_wait(tmp_path, weights):
    naps = [f"0:{index}:sleep:1" for index in range(2, 9)]
    events = ["0:1:await spare:1", *naps, "0:9:self:KILL", "1:start1:sleep:20", "1:10:stuck"]
    ended = run_bare(tmp_path, *WITH_SPARE, events=events, watchdog=5)
    check_goes_on(ended, weights, 2)
    assert ended.noted("weights") == ["0.1", "1.1"]


@pytest.mark.parametrize(
    "sites",
    [
        ("forward", "optimizer"),
        pytest.param(("after_collective:0", "backward"), marks=pytest.mark.slow),
    ],
)
def test_an_injected_kill_fires_once(tmp_path, weights, sites):
    faults = f"kill@{sites[0]}:rank=0,step=2;kill@{sites[1]}:rank=0,step=6"
    ended = run_bare(tmp_path, *RESPAWN, variables={"COLLSAFE_INJECT": faults})
    check_goes_on(ended, weights, 2)


# Ends


ENDS = {
    "no budget left": (
        ["--respawn", 1],
        ["1:2:self:KILL", "0:5:self:KILL"],
        [-signal.SIGKILL, 1],
        "--respawn 1 allows no more replacements",
    ),
    "a lost supervisor": (
        WITH_SPARE,
        ["0:2:self:KILL", "1:5:await spare:1", "1:5:supervisor:KILL:stuck"],
        [1, -signal.SIGKILL],
        "the supervisor of rank 1 is lost",
    ),
    "the lost supervisor of the store": (
        RESPAWN,
        ["1:4:self:KILL", "0:5:group:KILL"],
        [-signal.SIGKILL, 1],
        "RankLostError",
    ),
    "a newcomer that raises": (
        RESPAWN,
        ["1:5:self:KILL", "1:start1:raise"],
        [1, 1],
        "its program has ended before the loop",
    ),
    "an error": (WITH_SPARE, ["0:2:await spare:1", "1:5:raise"], [1, 1], "a bug"),
    "an exit": (WITH_SPARE, ["0:updated2:self:KILL", "1:5:sys.exit"], [5, 5], "must end"),
}


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("end", ENDS)
def test_a_job_that_cannot_go_on_is_rescued(tmp_path, end):
    flags, events, statuses, reason = ENDS[end]
    ended = run_bare(tmp_path, *flags, events=events, rescues=True)
    assert ended.statuses == statuses
    assert reason in ended.output
    assert len(ended.noted("saved")) == len(ended.noted("saved 5")) == 1


@pytest.mark.parametrize(
    "name", ["TERM", *(pytest.param(name, marks=pytest.mark.slow) for name in ("INT", "KILL"))]
)
def test_a_signal_to_the_ranks_ends_them_and_all_that_they_have_started(tmp_path, name):
    events = ["1:2:self:KILL", "1:5:await spare:2", f"1:5:group:{name}:stuck"]
    ended = run_bare(tmp_path, *WITH_SPARE, events=events, workers=1, has_child=True)
    assert ended.statuses[1] == -signal.Signals[f"SIG{name}"] and ended.statuses[0] != 0
    assert ended.output.count(REPLACED) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["INT", "KILL"])
def test_the_end_of_torchrun_leaves_no_process(tmp_path, name):
    events = ["0:2:self:KILL", "1:5:await spare:1", f"1:5:launcher:{name}:stuck"]
    words = [*around(*WITH_SPARE), *torchrun()]
    ended = run_cold(tmp_path, *words, events=events, workers=1, may_outlive=True)
    assert ended.statuses != [0]
    assert ended.output.count(REPLACED) == 1


@pytest.mark.slow
def test_a_stuck_rank_ends_at_its_timeout_when_no_newcomer_comes(tmp_path):
    events = ["1:3:stuck", "0:3:await note:1.0 stuck:die", "0:start1:supervisor:KILL"]
    ended = run_bare(tmp_path, *RESPAWN, "--timeout", 20, events=events)
    assert ended.statuses == [-signal.SIGKILL, 70]
    assert "rank 1 could not be made to raise this after 20 s" in ended.output
    assert "the rank cannot be replaced" in ended.output


# A sound program


def test_a_signal_comes_once_and_only_to_whom_it_was_sent(tmp_path, weights):
    """The loader's worker has the handlers too. A spare must run none, though Slurm signals it."""
    events = [
        *(
            "0:2:await spare:1",
            "0:2:spare:USR1",
            "0:2:supervisor:USR1",
            "0:2:await note:0.0 SIGUSR1",
        ),
        *("0:3:self:KILL", "0:6:group:USR2", "0:6:supervisor:USR1", "0:6:await note:0.1 SIGUSR1"),
    ]
    ended = run_bare(tmp_path, *WITH_SPARE, events=events, has_handlers=True, workers=1)
    check_goes_on(ended, weights, 1)
    assert ended.noted("SIGUSR1") == ["0.0", "0.1"]
    assert ended.noted("SIGUSR2") in (["0.1"], ["0.1", "0.1"])  # The loader's worker may be older.


@pytest.mark.slow
def test_stop_on_hears_a_signal_that_comes_during_a_replacement(tmp_path):
    events = ["1:2:self:KILL", "1:start1:group:TERM"]
    ended = run_bare(tmp_path, *RESPAWN, events=events, stops=True)
    assert ended.statuses == [0, 0]
    assert len(ended.noted("last batch")) == 2 and not ended.noted("last batch 11")


@pytest.mark.slow
def test_a_spare_leaves_the_input_to_the_worker(tmp_path):
    read_end, write_end = os.pipe()
    os.write(write_end, b"a line")
    os.close(write_end)
    events = ["0:start1:read", "0:2:await spare:1", "0:3:self:KILL", "0:6:read"]
    with open(read_end) as stdin:
        ended = run_bare(tmp_path, *WITH_SPARE, events=events, stdin=stdin)
    assert [line for line in ended.notes if "read" in line] == ["0.1 read ''", "0.1 read 'a line'"]


# Launchers


@pytest.mark.slow
@pytest.mark.parametrize("meeting", ["slurm", "twice"])
def test_a_store_at_a_tcp_address_outlives_rank_0(tmp_path, weights, meeting):
    ended = run_bare(tmp_path, *RESPAWN, events=["0:3:self:KILL"], meeting=meeting)
    check_goes_on(ended, weights, 1)


KUBERNETES = {"RANK": 0, "WORLD_SIZE": 2}
LAUNCHES = {
    "inside torchrun": lambda: ([*torchrun(), "-m", "collsafe", "run", *RESPAWN], {}),
    "a launcher with a rank": lambda: ([*around(*RESPAWN), *torchrun()], KUBERNETES),
    "accelerate": lambda: (
        [*around(*RESPAWN), "-m", "accelerate.commands.launch", *accelerates_flags()],
        {},
    ),
    "spawn": lambda: (["-m", "collsafe", "run", *RESPAWN], {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_launcher(tmp_path, weights, launch):
    """These interpreters are new, and so the script imports torch before collsafe."""
    words, variables = LAUNCHES[launch]()
    variables = variables | {"COLLSAFE_INJECT": "kill@forward:rank=1,step=7"}
    meeting = "spawn" if launch == "spawn" else "env"
    if launch != "inside torchrun":
        del variables["COLLSAFE_INJECT"]
    events = ["0:3:self:KILL"]
    ended = run_cold(tmp_path, *words, variables=variables, events=events, meeting=meeting)
    check_goes_on(ended, weights, 1 + ("COLLSAFE_INJECT" in variables))


# Where it cannot help


def check_says_once(ended, weights, reason):
    assert set(ended.statuses) == {0} and ended.weights == weights
    assert ended.output.count(CANNOT_HELP) == 1 and reason in ended.output


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    ("plan", "reason"),
    [({"uses_steps": False}, "outside collsafe.steps"), ({"meeting": "own store"}, "of its own")],
)
def test_it_says_that_it_cannot_help(tmp_path, weights, plan, reason):
    check_says_once(run_bare(tmp_path, *WITH_SPARE, **plan), weights, reason)


PRELUDE = """
import os, runpy, sys, threading
{}
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.slow
def test_a_thread_on_one_rank_prevents_the_fork(tmp_path, weights):
    script = tmp_path / "prelude.py"
    start = "threading.Thread(target=threading.Event().wait, name='uploader', daemon=True).start()"
    script.write_text(PRELUDE.format(f"if os.environ['RANK'] == '1': {start}"))
    ended = run_bare(tmp_path, *RESPAWN, script, python=sys.executable)
    check_says_once(ended, weights, "'uploader'")


@pytest.mark.slow
def test_mpi_takes_in_no_newcomer(tmp_path, weights):
    script = tmp_path / "prelude.py"
    lines = "import torch\nfrom mpi4py import MPI\n"
    lines += "os.environ.update(RANK=str(MPI.COMM_WORLD.rank), WORLD_SIZE='2')"
    script.write_text(PRELUDE.format(lines))
    mpiexec = Path(sys.executable).with_name("mpiexec")
    words = [mpiexec, "-n", 2, sys.executable, "-m", "collsafe", "run", *RESPAWN, script]
    check_says_once(run_commands(tmp_path, [(words, {})], {}), weights, "use MPI")


@pytest.mark.slow
def test_one_rank_cannot_be_replaced(tmp_path):
    words = [warm.python(), "-m", "collsafe", "run", *RESPAWN]
    ended = run_commands(tmp_path, [(words, {"RANK": 0, "WORLD_SIZE": 1})], {})
    assert ended.statuses == [0] and "the job has only one rank" in ended.output


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["--respawn", "-1"], {}, "whole number from 0, such as 5, not '-1'"),
        (["--respawn"], {}, "whole number from 0, such as 5, not 'train.py'"),
        (["--spare"], {}, "so give that too: --respawn 5"),
        (["--respawn", "5", "--spare", "2"], {}, "--spare takes no value, so leave out '2'"),
        ([], {"COLLSAFE_RESPAWN": "yes"}, "COLLSAFE_RESPAWN must be a whole number"),
        (["--respawn", "5"], {"COLLSAFE_SPARE": "2"}, "COLLSAFE_SPARE must be"),
    ],
)
def test_a_bad_value(monkeypatch, capsys, words, variables, message):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with pytest.raises(SystemExit) as stop:
        main(["run", *words, "train.py"])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_torch_makes_its_store_with_the_arguments_that_the_host_expects():
    create = sys.modules["torch.distributed.rendezvous"]._create_c10d_store
    names = ["hostname", "port", "rank", "world_size", "timeout", "use_libuv"]
    assert list(inspect.signature(create).parameters) == names
