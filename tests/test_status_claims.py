"""``collsafe status`` claims neither more progress nor less life than there is."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from collsafe import cli
from collsafe._protocol import timing
from collsafe._runtime import processes
from collsafe._runtime.status import folders
from collsafe._runtime.status.notes import Process
from collsafe._runtime.status.observer import Observer
from collsafe._runtime.status.poster import Poster
from collsafe._runtime.status.source import Source
from collsafe.cli.status import jobs, text
from collsafe.cli.status.inquiry import Presence, Reading

from .multiproc.support import finish, start, write_script
from .test_status_files import note, status, write  # noqa: F401

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@needs_proc
@pytest.mark.parametrize(("age", "words"), [(1, "Exiting."), (30, "Stuck in its exit.")])
def test_a_job_has_not_ended_while_a_process_hangs_in_its_exit(age, words, status, tmp_path):  # noqa: F811
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        started = processes.start_time(child.pid)
        process = Process(socket.gethostname(), child.pid, processes.machine(), started)
        write(tmp_path, [note(has_exited=True, process=process)], age=age)
        exit_status, output = status()
        assert exit_status == (3 if age == 30 else 0) and output.startswith(words)
    assert status()[0] == 4


@pytest.mark.parametrize(
    ("error", "headline"),
    [("", "Running at step 7, but without rank 1."), ("lost", "Ending on an error at step 7.")],
)
def test_a_job_that_has_just_lost_a_rank_is_not_said_to_make_progress(error, headline):
    readings = {
        0: Reading(note(0, 2, error=error), Presence.ANSWERS, 0.0),
        1: Reading(note(1, 2), Presence.DEAD, 0.5),
    }
    lines = text.render(jobs.overview([jobs.judge(readings)]), with_stacks=False)
    assert lines[0].text == headline


def test_a_job_that_exits_at_once_clears_away_old_ones_too(tmp_path):
    past = [write(tmp_path, [note()], f"past{n}", age=100 + n) for n in range(22)]
    observer = Observer(Source(f"short-{tmp_path.name}", rank=0, size=1), lambda: None)
    poster = Poster(folders.journal_site(str(tmp_path)), lambda: observer, lambda: "")
    poster.stop(keeps_note=True)
    poster.start()
    poster.join()
    assert [folder.exists() for folder in past] == [True] * 20 + [False] * 2


@needs_proc
@pytest.mark.parametrize("kind", ["thread", "grandchild"])
def test_work_that_is_handed_to_a_new_helper_counts_and_an_old_helpers_does_not(kind, monkeypatch):
    if not os.path.exists("/proc/thread-self/children"):
        pytest.skip("this kernel does not list a thread's children")
    monkeypatch.setattr(timing, "FIRST_CALL", 0.0)
    monkeypatch.setattr(processes, "effort", lambda thread: None)  # The rank itself only waits.
    is_done = threading.Event()

    def work():
        while not is_done.is_set():
            pass

    def is_working(observer):
        for _ in range(5):
            observer.tick()
            time.sleep(0.08)
        return observer.note().is_working

    before = Observer(Source("job", rank=0, size=1), lambda: None)
    if kind == "thread":
        threading.Thread(target=work).start()
    else:
        loop = "(while kill -0 $$; do :; done) 2>/dev/null & read line"
        shell = subprocess.Popen(["sh", "-c", loop], stdin=subprocess.PIPE)
    try:
        deadline = time.monotonic() + 30
        while not is_working(before):
            assert time.monotonic() < deadline
        assert not is_working(Observer(Source("job", rank=0, size=1), lambda: None))
    finally:
        is_done.set()
        if kind == "grandchild":
            shell.communicate()


def test_mpi_ranks_that_share_no_parent_and_no_namespace_are_one_job(tmp_path, capsys):
    pytest.importorskip("mpi4py")
    script = """\
        import os
        from mpi4py import MPI
        import collsafe

        # That is how ranks on two hosts start under MPICH.
        os.environ.pop("PMIX_NAMESPACE", None)
        os.getppid = os.getpid
        for number in range(3):
            with collsafe.agreed(MPI.COMM_WORLD, skip=ValueError):
                if (MPI.COMM_WORLD.rank, number) == (1, 0):
                    raise ValueError
    """
    journal = tmp_path / "journal"
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    command = ["-n", 2, sys.executable, write_script(tmp_path, script)]
    with start(*command, python=mpiexec, COLLSAFE_JOURNAL=journal) as launcher:
        result = finish(launcher)
    assert result.returncode == 0, result.stderr

    cli.main(["report", str(journal), "--json"])
    (job,) = json.loads(capsys.readouterr().out)["jobs"]
    assert (job["world_size"], job["steps"], job["outcome"]) == (2, 3, "finished")
    assert cli.status.states(journal) == {job["job"]: jobs.JobState.ENDED}
