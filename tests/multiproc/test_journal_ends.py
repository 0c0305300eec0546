"""The journal has each job's start and end, and the report tells one end from another."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import collsafe
from collsafe.cli import main
from collsafe.cli.status import states

from .. import warm
from .support import run, run_bare, start, torchrun, write_script
from .test_journal import records
from .test_selftest import mpiexec

LOOP = """
    import os, pathlib, signal, sys, time, torch, torch.distributed as dist, collsafe
    mode, rank = sys.argv[1], int(os.environ.get("RANK", 0))
    is_last = rank == int(os.environ.get("WORLD_SIZE", 1)) - 1
    model = torch.nn.Linear(2, 1)
    if "RANK" in os.environ:
        # torchrun's store outlives a restart, and Gloo would find the old addresses in it.
        store, _, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def save(info):
        if mode == "bad save":
            raise OSError("no space left")
        torch.save(model.state_dict(), info.folder / "state.pt")

    def misbehave():
        if mode in ("SIGTERM", "SIGUSR1", "SIGKILL"):
            os.kill(os.getpid(), signal.Signals[mode])
        if mode == "exit":
            sys.exit(3)
        is_first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
        if mode == "bad save" or (mode == "restart" and is_first_try):
            raise KeyError("labels")

    stop_on = [signal.SIGUSR1] if mode == "SIGUSR1" else []
    steps = 10**6 if mode == "SIGTERM" else 5
    with collsafe.rescue(save, model, to=os.environ["COLLSAFE_JOURNAL"] + "-saved"):
        for step in collsafe.together(range(steps), stop_on=stop_on):
            with collsafe.agreed(model):
                if step == 2 and is_last:
                    misbehave()
                model(torch.ones(1, 2)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    if dist.is_initialized():
        dist.destroy_process_group()
    def has_left(path):
        return f"-rank{rank}-" in path.name and '"how": "left"' in path.read_text()

    if mode.startswith("late"):  # DDP still holds the group, so a monitor has to notice its end.
        while not any(map(has_left, pathlib.Path(os.environ["COLLSAFE_JOURNAL"]).glob("*.jsonl"))):
            time.sleep(0.05)
    if mode == "late error" and is_last:
        raise ValueError("after the loop")
    if mode == "late exit":
        raise SystemExit(4)
    if mode == "late kill" and is_last:
        os.kill(os.getpid(), signal.SIGKILL)
"""

ALONE = """
    import os, signal, sys, threading, collsafe

    def main():
        with collsafe.agreed():
            pass
        {}

    {}
"""


def exits(folder):
    """How each rank has ended, by its last record."""
    found = {
        record["rank"]: (record["how"], record["cause"], record["status"])
        for record in records(folder, but=())
        if record["kind"] == "exit"
    }
    return [found[rank] for rank in sorted(found)]


FINISHED = ("finished", "", None)
TERMINATED = ("signal", "SIGTERM", None)


def told(folder, capsys):
    """The report's jobs, and its text."""
    assert main(["report", str(folder), "--json"]) == 0
    jobs = json.loads(capsys.readouterr().out)["jobs"]
    assert main(["report", str(folder), "--html", str(folder / "page.html")]) == 0
    return jobs, capsys.readouterr().out


ENDS = {
    # How each rank ends, the job's outcome, its rescue, and words of the report.
    "well": ([FINISHED] * 2, "finished", None, "Finished at "),
    "SIGTERM": (
        [("exit", "SystemExit", 143), TERMINATED],
        "terminated",
        "saved",
        ": the job was sent SIGTERM.",
    ),
    "exit": ([("exit", "SystemExit", 3)] * 2, "exited", "saved", "by sys.exit(3) on rank 1."),
    "SIGUSR1": ([("stopped", "SIGUSR1", None)] * 2, "stopped", None, "SIGUSR1 has ended the loop"),
    "SIGKILL": ([("error", "RankLostError", None)], "failed", "saved", "by rank 1: RankLostError"),
    "bad save": ([("error", "KeyError", None)] * 2, "failed", "failed", "SAVE FAILED: "),
    "late error": ([FINISHED, ("error", "ValueError", None)], "failed", None, "after step 4, by"),
    "late exit": ([("exit", "SystemExit", None)] * 2, "exited", None, "status was not seen"),
    "late kill": ([FINISHED, ("left", "", None)], "unknown", None, "after that is not on record"),
}
OFTEN_RUN = ("well", "SIGTERM", "exit", "bad save", "late exit")


@pytest.mark.parametrize(
    "mode",
    [mode if mode in OFTEN_RUN else pytest.param(mode, marks=pytest.mark.slow) for mode in ENDS],
)
def test_each_rank_records_its_start_and_its_end(mode, tmp_path, capsys):
    expected_exits, outcome, saved, words = ENDS[mode]
    folder = tmp_path / "journal"
    script = write_script(tmp_path, LOOP)
    run_bare(script, mode, "--key=secret", "a/b.yaml", COLLSAFE_JOURNAL=folder)
    starts = [record for record in records(folder, but=()) if record["kind"] == "start"]
    assert sorted((start["rank"], start["world_size"]) for start in starts) == [(0, 2), (1, 2)]
    assert exits(folder) == expected_exits

    (job,), text = told(folder, capsys)
    assert (job["program"], job["outcome"]) == ("train.py b.yaml", outcome)
    assert (job["rescue"] and job["rescue"]["saved"]) == saved
    assert words in text and "by rank 0" not in text
    if saved == "saved":
        assert Path(job["rescue"]["path"], "state.pt").exists()


def test_a_restart_that_goes_well_is_on_record(tmp_path, capsys):
    folder = tmp_path / "journal"
    script = write_script(tmp_path, LOOP)
    result = torchrun("--max-restarts=1", script, "restart", COLLSAFE_JOURNAL=folder)
    assert result.returncode == 0, result.stderr
    (first, second), _ = told(folder, capsys)
    assert (first["outcome"], first["ended_by"]["cause"]) == ("failed", "KeyError")
    assert (second["outcome"], second["world_size"]) == ("finished", 2)
    assert (first["restarted_as"], second["restart_of"]) == (second["job"], first["job"])


def test_a_running_job_is_told_from_a_killed_one(tmp_path, capsys):
    wait = "print(os.getpid(), flush=True); threading.Event().wait(120)"
    script = write_script(tmp_path, ALONE.format(wait, "main()"))
    with start(script, python=warm.python(), COLLSAFE_JOURNAL=tmp_path) as process:
        pid = int(process.stdout.readline())
        assert [job["outcome"] for job in told(tmp_path, capsys)[0]] == ["running"]
        os.kill(pid, signal.SIGKILL)
        process.wait(60)
    assert [job["outcome"] for job in told(tmp_path, capsys)[0]] == ["killed"]


def test_a_stuck_job_is_told_from_a_running_one(tmp_path, capsys):
    wait = "print(os.getpid(), flush=True); threading.Event().wait(120)"
    script = write_script(tmp_path, ALONE.format(wait, "main()"))
    with start(script, python=warm.python(), COLLSAFE_JOURNAL=tmp_path) as process:
        pid = int(process.stdout.readline())
        try:
            deadline = time.monotonic() + 60
            while not states(tmp_path):
                assert time.monotonic() < deadline
            os.kill(pid, signal.SIGSTOP)
            (job,), text = told(tmp_path, capsys)
        finally:
            os.kill(pid, signal.SIGKILL)
        process.wait(60)
    assert job["outcome"] == "stuck" and "Still alive, but stuck" in text


def test_a_single_process_writes_its_totals_as_it_goes(tmp_path):
    steps = (
        "collsafe._protocol.timing.TOTALS_INTERVAL = 0\n"
        "        for _ in range(3):\n"
        "            with collsafe.agreed(): pass\n"
        "        os._exit(0)"
    )
    script = write_script(tmp_path, ALONE.format(steps, "main()"))
    result = run(script, python=warm.python(), COLLSAFE_JOURNAL=tmp_path)
    assert max(record["steps"] for record in records(tmp_path, but=())) == 4, result.stderr


@pytest.mark.parametrize(
    "seconds", [1.2, pytest.param(600, marks=pytest.mark.slow)], ids=["slow disk", "hung disk"]
)
def test_the_last_record_waits_for_the_disk_but_not_for_ever(seconds, tmp_path):
    script = f"""
        import threading, time, collsafe
        from collsafe._runtime.journal import file
        with collsafe.agreed():
            pass

        def open_slowly(*args):
            time.sleep({seconds})
            return open(*args)

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        file.open = open_slowly
        threading.Thread.start = refuse  # As in the exit hooks of Python 3.12.
    """
    result = run(write_script(tmp_path, script), python=warm.python(), COLLSAFE_JOURNAL=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert exits(tmp_path) == ([FINISHED] if seconds < 2 else [])


def test_a_forked_child_does_not_speak_for_its_parent(tmp_path):
    fork = (
        "if not os.fork():\n"
        "            with collsafe.agreed(): pass\n"
        "            sys.exit(5)\n"
        "        os.wait()"
    )
    script = write_script(tmp_path, ALONE.format(fork, "main()"))
    run(script, python=warm.python(), COLLSAFE_JOURNAL=tmp_path)
    assert [record["kind"] for record in records(tmp_path, but=["totals"])] == ["start", "exit"]
    assert exits(tmp_path) == [FINISHED]


def test_a_child_of_multiprocessing_records_its_error(tmp_path, capsys):
    last_lines = (
        "import multiprocessing as mp; child = mp.get_context('fork').Process(target=main); "
        "child.start(); child.join()"
    )
    script = write_script(tmp_path, ALONE.format("1 / 0", last_lines))
    run(script, python=warm.python(), COLLSAFE_JOURNAL=tmp_path)
    assert exits(tmp_path) == [("error", "ZeroDivisionError", None)]


@pytest.mark.sampled(keep=4)
@pytest.mark.parametrize(
    ("in_main", "last_lines", "status", "expected"),
    [
        ("pass", "main()", 0, FINISHED),
        ("sys.exit(0)", "main()", 0, FINISHED),
        ("sys.exit(4)", "main()", 4, ("exit", "SystemExit", 4)),
        ("sys.exit(4)", "try: main()\n    except SystemExit: pass", 0, FINISHED),
        ("1 / 0", "try: main()\n    except: sys.exit(2)", 2, ("error", "ZeroDivisionError", None)),
        ("return 4", "sys.exit(main())", 4, ("exit", "SystemExit", None)),
        ("raise KeyboardInterrupt", "main()", None, ("signal", "SIGINT", None)),
        ("os.kill(os.getpid(), 15); threading.Event().wait(60)", "main()", None, TERMINATED),
    ],
)
def test_a_single_process_records_its_end(in_main, last_lines, status, expected, tmp_path):
    script = write_script(tmp_path, ALONE.format(in_main, last_lines))
    result = run(script, python=warm.python(), COLLSAFE_JOURNAL=tmp_path)
    assert exits(tmp_path) == [expected], result.stderr
    assert result.returncode == status or (status is None and result.returncode != 0)


@pytest.mark.parametrize("is_command", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("status", "expected"), [(0, FINISHED), (4, ("exit", "SystemExit", 4))])
def test_run_sees_the_status_of_main(is_command, status, expected, tmp_path):
    last_line = "import torch; sys.exit(main())" if is_command else "sys.exit(main())"
    script = write_script(tmp_path, ALONE.format(f"return {status}", last_line))
    command = [sys.executable, script] if is_command else [script]
    result = run("-m", "collsafe", "run", "--journal", tmp_path, *command, RANK=0, WORLD_SIZE=1)
    assert (result.returncode, exits(tmp_path)) == (status, [expected]), result.stderr


@pytest.mark.parametrize("ending", [pytest.param("pass", marks=pytest.mark.slow), "sys.exit(3)"])
def test_on_mpi(ending, tmp_path, monkeypatch):
    pytest.importorskip("mpi4py")
    script = f"""
        import sys, collsafe
        from mpi4py import MPI
        with collsafe.agree_raise(MPI.COMM_WORLD):
            if MPI.COMM_WORLD.rank == 1:
                {ending}
    """
    monkeypatch.setenv("COLLSAFE_JOURNAL", str(tmp_path))
    result = mpiexec(write_script(tmp_path, script))
    expected = FINISHED if ending == "pass" else ("exit", "SystemExit", 3)
    assert exits(tmp_path) == [expected] * 2, result.stderr


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=200)
@pytest.mark.inject("oom@backward:rank=1,step=3")
@pytest.mark.filterwarnings("ignore")
def test_deepspeeds_own_number_of_the_step():
    pytest.importorskip("deepspeed")
    from .test_guard_deepspeed import ZeroWithLoss

    stack, told_of = ZeroWithLoss(1), []
    collsafe.guard(stack.model, skip=torch.OutOfMemoryError, on_incident=told_of.append)
    for number in range(6):
        stack.whole_step(number)
    # Micro-batch 3 is in the second window, which DeepSpeed logs as step 2.
    found = [(record["kind"], record["step"], record["trainer_step"]) for record in told_of]
    everyones = [None, None]
    torch.distributed.all_gather_object(everyones, found)
    assert everyones[0] + everyones[1] == [("skip", 1, 2)]
