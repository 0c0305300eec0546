"""``collsafe status`` on real jobs. tests/test_status_files.py has what needs no ranks."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import cli
from collsafe._runtime import processes
from collsafe._runtime.status import folders
from collsafe.cli import status
from collsafe.cli.status.jobs import JobState

from .. import warm
from .support import (
    await_peer,
    batch,
    ddp,
    environment,
    finish,
    free_port,
    signal_peers,
    start,
    torchrun,
    until,
    write_script,
)

RUNNING, STUCK, ENDED, KILLED = 0, 3, 4, 5

# A test steers the job by making files.
SCRIPT = """\
    import contextlib, ctypes, os, sys, threading, time
    from pathlib import Path
    import torch, torch.distributed as dist
    import collsafe

    folder, rank = Path(__file__).parent, int(os.environ.get("RANK", 0))

    def told(name):
        return (folder / name).exists()

    def hang(name):
        while told(name):
            time.sleep(0.5)  # The hang.

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            hang(f"worker{rank}")
            return torch.ones(4)

    hang(f"start{rank}")
    model = torch.nn.Linear(4, 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    threading.Thread(target=threading.Event().wait, name="uploader", daemon=True).start()
    block = lambda: collsafe.agreed(model) if "blocks" in sys.argv else contextlib.nullcontext()
    for x in torch.utils.data.DataLoader(Data(), num_workers=int("workers" in sys.argv)):
        with block():
            hang(f"hang{rank}")
            if told(f"gil{rank}"):
                ctypes.PyDLL(None).sleep(300)
            if told(f"raise{rank}"):
                raise ValueError("bad \\x1b[31m[bold]sample")
            time.sleep(0.2 if told(f"slow{rank}") else 0.02)
            model(x).sum().backward()  # The backward pass.
            optimizer.step()
        done = torch.tensor(float(told("end")))
        if dist.is_initialized():
            dist.all_reduce(done)
        if done:
            break
    if dist.is_initialized():
        dist.destroy_process_group()
"""


def line_of(comment, script=SCRIPT):
    (number,) = [n for n, line in enumerate(script.splitlines(), 1) if line.endswith(comment)]
    return f"train.py:{number}"


class Job:
    """A running job, and the command that asks it."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self.journal = folder / "journal"
        self.processes = []
        self._capsys = capsys

    def tell(self, name):
        (self.folder / name).touch()

    def release(self, name):
        (self.folder / name).unlink()

    def text(self, *options):
        exit_status = cli.main(["status", str(self.journal), *options])
        return exit_status, self._capsys.readouterr().out

    def ask(self, *options):
        """The present job, as the JSON has it. None if there is none yet."""
        exit_status, output = self.text("--json", *options)
        answer = json.loads(output)
        states = {0: "running", 1: "unknown", 3: "stuck", 4: "ended", 5: "killed"}
        assert answer["state"] == states[exit_status]
        return answer["jobs"][0] if answer["jobs"] else None

    def until(self, condition, ask=None):
        deadline = time.monotonic() + 90
        while True:
            job = (ask or self.ask)()
            if job is not None and condition(job):
                return job
            assert time.monotonic() < deadline, job
            time.sleep(0.1)

    def until_training(self):
        return self.until(lambda job: job["seconds_per_step"] and job["state"] == "running")


@pytest.fixture
def launch(tmp_path, capsys):
    """Gives a function that starts ranks with no launcher."""
    job = Job(tmp_path, capsys)
    with contextlib.ExitStack() as running:

        def launch(*words, ranks=2, under_run=False, script=SCRIPT, **variables):
            command = ["-m", "collsafe", "run"] if under_run else []
            command += [write_script(tmp_path, script), *words]
            variables = {"COLLSAFE_JOURNAL": job.journal, "COLLSAFE_WARN_AFTER": 2} | variables
            variables |= {"MASTER_PORT": free_port(), "python": warm.python()}
            for rank in range(ranks):
                place = {"RANK": rank, "WORLD_SIZE": ranks} if ranks > 1 else {}
                job.processes.append(running.enter_context(start(*command, **place, **variables)))
            return job

        yield launch


def test_under_run_it_follows_a_job_from_its_start_through_a_hang_to_its_end(launch, tmp_path):
    (tmp_path / "start1").touch()
    job = launch("workers", under_run=True)
    found = job.until(lambda job: job["waiting"])
    assert (found["waiting"], found["waited_for"]) == ([0], [1])
    assert "waiting in init_process_group at train.py" in found["ranks"][0]["place"]
    assert found["ranks"][1]["process"] == "unseen"

    job.release("start1")
    first = job.until_training()
    assert first["world_size"] == 2 and first["seconds_per_step"] >= 0.02
    job.until(lambda job: job["step"] > first["step"])

    job.tell("worker1")
    found = job.until(lambda job: job["state"] == "stuck" and job["waiting"])
    assert (found["waiting"], found["waited_for"]) == ([0], [1])
    assert found["ranks"][0]["site"] == line_of("The backward pass.")
    assert status.states(job.journal) == {found["job"]: JobState.STUCK}

    exit_status, text = job.text("--stacks")
    assert exit_status == STUCK and text.startswith(f"Stuck at step {found['step']}: no progress")
    assert re.search(r"Since \d\d:\d\d:\d\d, rank 0 has waited [\d.]+ s for rank 1:", text)
    assert "ranks 0-1, thread uploader:" in text and "collsafe-" not in text
    assert re.search(r"(?s)rank 1, loader worker 0:.*__getitem__.*# The hang", text)

    job.release("worker1")
    job.until_training()
    job.tell("end")
    assert [finish(process).returncode for process in job.processes] == [0, 0]
    exit_status, text = job.text()
    assert exit_status == ENDED and text.startswith("Ended at step") and "Earlier" not in text
    for path in job.journal.glob(".status*/**/*"):
        assert path.stat().st_mode & 0o077 == 0


def test_without_a_journal_it_finds_the_job_and_names_the_late_ranks_line(launch, capsys):
    config = f"{os.urandom(4).hex()}.yaml"  # It tells this job from others on the host.
    job = launch("blocks", config, ranks=3, COLLSAFE_JOURNAL="")

    def ask_this_host():
        cli.main(["status", "--json"])
        jobs = json.loads(capsys.readouterr().out)["jobs"]
        return next((job for job in jobs if job["program"] == f"train.py {config}"), None)

    job.until(lambda job: job["step"], ask_this_host)
    job.tell("hang2")
    found = job.until(lambda job: job["state"] == "stuck" and job["waiting"], ask_this_host)
    assert (found["waiting"], found["waited_for"]) == ([0, 1], [2])
    assert found["ranks"][2]["site"] == line_of("The hang.")
    assert not job.journal.exists()


def test_a_rank_that_holds_the_gil_is_stopped_or_is_dead_is_shown_as_such(launch, monkeypatch):
    job = launch("blocks")
    pids = [rank["pid"] for rank in job.until_training()["ranks"]]
    job.tell("gil1")
    found = job.until(lambda job: job["state"] == "stuck" and job["waiting"])
    assert found["waited_for"] == [1] and found["ranks"][1]["process"] == "silent"
    assert "rank 1  does not answer: it holds the GIL" in job.text()[1]

    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    job.until(lambda job: [rank["process"] for rank in job["ranks"]] == ["stopped"] * 2)
    assert job.text()[0] == STUCK

    # From here on the command sees none of the job's processes, as in another container.
    elsewhere = processes.machine() + "0"
    monkeypatch.setattr(processes, "machine", lambda: elsewhere)
    assert [rank["process"] for rank in job.ask()["ranks"]] == ["silent"] * 2
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for process in job.processes:
        finish(process)
    exit_status, text = job.text()
    assert exit_status == KILLED and "ranks 0-1  does not answer: its process has died" in text


@pytest.mark.parametrize("how", ["raise", pytest.param("kill", marks=pytest.mark.slow)])
def test_an_error_ends_a_job_and_a_lost_rank_kills_it(how, launch):
    job = launch("blocks")
    found = job.until_training()
    if how == "raise":
        job.tell("raise1")
    else:
        os.kill(found["ranks"][1]["pid"], signal.SIGKILL)
    assert all(finish(process).returncode for process in job.processes)
    exit_status, text = job.text()
    if how == "raise":
        assert exit_status == ENDED and text.startswith("Ended on an error at step")
        assert r"ValueError: bad \x1b[31m[bold]sample" in text and "rank 1" in text
    else:
        assert exit_status == KILLED and "rank 1  does not answer: its process has died" in text


@pytest.mark.slow
def test_a_steadily_slow_rank_is_named_while_the_job_runs(launch):
    job = launch("blocks")
    job.tell("slow1")
    assert job.until(lambda job: job["slow"])["slow"] == [1]
    exit_status, text = job.text()
    assert exit_status == RUNNING and re.search(r"rank 1 on .* has been slow", text)


@pytest.mark.slow
def test_under_run_a_group_of_one_rank_answers(launch):
    job = launch(ranks=1, under_run=True, RANK=0, WORLD_SIZE=1)
    assert job.until_training()["world_size"] == 1


def test_one_process_answers_and_a_terminal_can_watch_it_without_torch(launch, tmp_path):
    job = launch("workers", "blocks", ranks=1)
    job.until_training()
    job.tell("hang0")
    assert job.until(lambda job: job["state"] == "stuck")["ranks"][0]["site"] == line_of("hang.")

    (tmp_path / "barred").mkdir()
    (tmp_path / "barred/torch.py").write_text("raise SystemExit('torch was imported')")
    path = os.pathsep.join([str(tmp_path / "barred"), str(Path(collsafe.__file__).parents[1])])
    terminal, its_end = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "collsafe", "status", job.journal, "--watch"],
        env=environment(TERM="xterm", PYTHONPATH=path),
        stdout=its_end,
    ) as watcher:
        os.close(its_end)
        shown = b""
        try:
            while b"Stuck at step" not in shown:
                shown += os.read(terminal, 4096)
            job.release("hang0")
            job.tell("end")
            with contextlib.suppress(OSError):  # That is how a terminal says that it is closed.
                while part := os.read(terminal, 4096):
                    shown += part
            assert watcher.wait(30) == ENDED
        finally:
            watcher.kill()
            os.close(terminal)
    on_screen, _, afterwards = shown.partition(b"\x1b[?1049l")
    assert b"\x1b[?1049h" in on_screen and b"Ended at step" in afterwards
    assert b"Earlier" not in afterwards, "the loader's worker is no job"


MPI_SCRIPT = """\
    import sys, time
    from pathlib import Path
    from mpi4py import MPI
    import collsafe

    comm, folder = MPI.COMM_WORLD, Path(__file__).parent

    def step():
        time.sleep(0.02)
        while (folder / f"hang{comm.rank}").exists():
            time.sleep(0.5)  # The hang.

    while not comm.allreduce((folder / "end").exists()):  # The sum.
        if "blocks" in sys.argv:
            with collsafe.agreed(comm):
                step()
        else:
            step()
"""


@pytest.mark.parametrize("under_run", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_on_mpi(under_run, tmp_path, capsys):
    pytest.importorskip("mpi4py")
    job = Job(tmp_path, capsys)
    script = write_script(tmp_path, MPI_SCRIPT)
    command = ["-m", "collsafe", "run", script] if under_run else [script, "blocks"]
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    variables = {"COLLSAFE_JOURNAL": job.journal, "COLLSAFE_WARN_AFTER": 2}
    with start("-n", 2, sys.executable, *command, python=mpiexec, **variables) as launcher:
        job.until(lambda job: all(rank["site"] for rank in job["ranks"]))
        job.tell("hang1")
        found = job.until(lambda job: job["state"] == "stuck" and job["waiting"])
        assert (found["world_size"], found["waiting"], found["waited_for"]) == (2, [0], [1])
        assert found["ranks"][1]["site"] == line_of("The hang.", MPI_SCRIPT)
        job.release("hang1")
        job.tell("end")
        result = finish(launcher)
        assert result.returncode == 0, result.stderr
    assert status.states(job.journal) == {found["job"]: JobState.ENDED}


@pytest.mark.slow
def test_after_a_restart_by_torchrun_it_tells_of_the_new_job(tmp_path, capsys):
    script = """\
        import os, sys, torch.distributed as dist, collsafe
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("gloo", store=dist.PrefixStore(restarts, store), **place)
        with collsafe.agree_raise():
            if restarts == "0" and dist.get_rank() == 1:
                raise ValueError("the first time")
        dist.destroy_process_group()
    """
    job = Job(tmp_path, capsys)
    result = torchrun(
        "--max-restarts=1", write_script(tmp_path, script), COLLSAFE_JOURNAL=job.journal
    )
    assert result.returncode == 0, result.stderr
    answer = json.loads(job.text("--json")[1])
    ((present,), (earlier,)) = answer["jobs"], answer["earlier_jobs"]
    assert (present["state"], present["error"]) == ("ended", "")
    assert earlier["state"] == "ended" and "the first time" in earlier["error"]


def ask_from_rank(journal):
    """The job as its own rank finds it."""
    return status.jobs.judge(
        status.inquiry.inquire(str(journal), with_stacks=False).jobs[0].readings
    )


def until_found(journal, condition):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(IndexError, status.inquiry.NoAnswer):
            job = ask_from_rank(journal)
            if condition(job):
                return job
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.ranks(4)
def test_the_ledgers_tell_a_rank_that_is_waited_for_from_one_that_is_elsewhere(
    rank, shared_tmp_path
):
    os.environ["COLLSAFE_JOURNAL"] = str(shared_tmp_path)
    pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    with collsafe.agree_raise():
        pass
    with collsafe.agree_raise():
        if rank == 3:
            job = until_found(shared_tmp_path, lambda job: job.holdup and job.holdup.waiting[1:])
            signal_peers("asked")
            assert (job.size, job.holdup.waiting, job.holdup.late) == (4, (0, 1), (2,))
        if rank == 2:
            await_peer("asked")
        if rank in (1, 2):
            dist.all_reduce(torch.ones(1), group=pairs[1])
        if rank in (0, 1):
            dist.all_reduce(torch.ones(1), group=pairs[0])


@pytest.mark.ranks(2)
def test_a_journal_that_hangs_holds_up_neither_the_job_nor_its_status_on_the_host(
    rank, shared_tmp_path
):
    hung = threading.Event()
    make_board = folders.Site.make_board

    def hang_in_the_journal(site):
        if site != folders.local_site():
            hung.set()
            threading.Event().wait()
        return make_board(site)

    folders.Site.make_board = hang_in_the_journal
    os.environ["COLLSAFE_JOURNAL"] = str(shared_tmp_path)
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(4):
        with collsafe.agreed(model, skip=ValueError) as step:
            assert hung.wait(30)
            if (rank, number) == (1, 2):
                raise ValueError
            model(batch(number)).sum().backward()
            optimizer.step()
        assert step.skipped == (number == 2)

    def own_step():
        for job in status.inquiry.inquire(None, with_stacks=False).jobs:
            for reading in job.readings.values():
                if reading.note.process.pid == os.getpid() and reading.note.asks:
                    return reading.note.step
        return None

    until(lambda: own_step() == 3)
