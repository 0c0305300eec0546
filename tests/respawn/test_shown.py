"""What ``collsafe status`` and the journal show of a real job whose ranks are replaced."""

import json
import os
import signal
import time

import pytest

from collsafe import cli
from collsafe._runtime import processes
from tests.multiproc.support import write_script
from tests.respawn import jobs

SCRIPT = """
    import os, pathlib, signal, sys, threading, time
    import collsafe, torch, torch.distributed as dist
    from collsafe._runtime import journal

    folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]

    def is_first(name):
        try:
            (folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def gate(name):
        (folder / f"at {name} {rank} {os.getpid()}").touch()
        while (folder / f"closed {name}").exists():
            time.sleep(0.01)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with collsafe.agreed():  # It is step 0.
        pass
    journal.record("greeting", message=str(os.getpid()))
    gate("set-up")

    data = [torch.ones(1, 2)] * 12
    for step in collsafe.steps(data, model, optimizer, skip=KeyError):
        gate(step.index)
        with step as batch:
            model(batch).sum().backward()
            for fault in sys.argv[2:]:
                if fault.startswith(f"{rank}:{step.index}:") and is_first(fault):
                    if fault.endswith("bad"):
                        raise KeyError("a bad batch")
                    if fault.endswith("stuck"):
                        threading.Event().wait()
                    os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
"""


class Scene:
    """A job of two ranks, which stop at the gates that are closed."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self.journal = folder / "journal"
        self.capsys = capsys
        self.job = None

    def start(self, *flags, faults, closed=(), **variables):
        for gate in closed:
            self.close(gate)
        script = write_script(self.folder, SCRIPT)
        words = ("--respawn", 9, "--journal", self.journal, *flags, script, self.folder, *faults)
        self.job = jobs.Job(self.folder, *words, ranks=2, **variables)
        return self.job

    def close(self, gate):
        (self.folder / f"closed {gate}").touch()

    def open(self, gate):
        (self.folder / f"closed {gate}").unlink()

    def pids_at(self, gate, rank):
        return {int(path.name.split()[-1]) for path in self.folder.glob(f"at {gate} {rank} *")}

    def until(self, find):
        deadline = time.monotonic() + 120
        while not (found := find()):
            assert time.monotonic() < deadline and self.job.is_running, self.job.output
            time.sleep(0.02)
        return found

    def ask(self, command, *options):
        exit_status = cli.main([command, str(self.journal), *options])
        output = self.capsys.readouterr().out
        return exit_status, json.loads(output) if "--json" in options else output

    def status_when(self, condition):
        """No answer until then may speak of a second job, of an error or of a stuck job."""

        def find():
            exit_status, answer = self.ask("status", "--json")
            (job,) = answer["jobs"]
            assert (exit_status, job["error"], answer["earlier_jobs"]) == (0, "", []), answer
            return condition(job) and job

        return self.until(find)

    def records(self):
        lines = [path.read_text().splitlines() for path in self.journal.glob("*.jsonl")]
        found = [json.loads(line) for of_file in lines for line in of_file]
        return sorted(found, key=lambda record: record["time"])


@pytest.fixture
def scene(tmp_path, capsys):
    return Scene(tmp_path, capsys)


def test_status_and_report_through_two_replacements(scene):
    faults = ["1:3:kill", "1:6:bad", "0:8:kill"]
    # After that long without progress, a job that replaces no rank counts as stuck.
    with scene.start(faults=faults, closed=[3, 5], COLLSAFE_WARN_AFTER="0.5") as job:
        (first_pid,) = scene.until(lambda: scene.pids_at(3, 0) and scene.pids_at(3, 1))
        scene.close("set-up")
        scene.open(3)
        (doomed_pid,) = scene.until(lambda: scene.pids_at("set-up", 1) - {first_pid})
        scene.until(lambda: "waiting for a new process" in job.output)
        waiting = scene.status_when(
            lambda job: job["being_replaced"] == [1] and job["seconds_without_progress"] > 1.5
        )
        assert (waiting["step"], waiting["replacements"]) == (4, 0)
        text = scene.ask("status")[1]
        assert text.startswith("Running at step 4: rank 1 is being replaced"), text
        assert "rank 1  being replaced: its process is gone" in text
        assert scene.ask("report", "--json")[1]["outcomes"] == {"running": 1}

        os.kill(doomed_pid, signal.SIGKILL)
        scene.open("set-up")
        (new_pid,) = scene.until(lambda: scene.pids_at(5, 0) and scene.pids_at(5, 1))
        (after,) = scene.ask("status", "--json")[1]["jobs"]
        assert (after["replacements"], after["being_replaced"], after["error"]) == (2, [], "")
        assert after["seconds_running"] > waiting["seconds_running"]
        newcomer = after["ranks"][1]
        assert (newcomer["pid"], newcomer["replacements"]) == (new_pid, 2)
        assert "2 replacements: rank 1 twice." in scene.ask("status")[1]
        scene.open(5)
        ended = job.wait()
    assert ended.statuses == [0, 0], ended.output

    exit_status, text = scene.ask("status")
    assert exit_status == 4 and "3 replacements: rank 1 twice, rank 0 once." in text, text
    assert "Earlier jobs" not in text

    records = [record for record in scene.records() if record["job"] == after["job"]]
    starts = [record for record in records if record["kind"] == "start"]
    assert [record.get("newcomer") for record in starts] == [None, None, True, True]
    first, second = (record for record in records if record["kind"] == "replacement")
    assert (first["ranks"], first["deaths"], first["donor"], first["caveats"]) == ([1], 2, 0, [])
    assert first["seconds_lost"] > 1.5 and first["cause"] == "RankLostError"
    assert (second["ranks"], second["deaths"], second["step"]) == ([0], 1, 9)
    assert (first["step"], first["in_step"]) == (4, True)
    assert [record["step"] for record in records if record["kind"] == "skip"] == [7]
    exits = [record for record in records if record["kind"] == "exit"]
    assert {(record["steps"], record["step"]) for record in exits} == {(13, 12)}

    report = scene.ask("report", "--json")[1]
    (summed,) = report["jobs"]
    assert (summed["outcome"], summed["steps"], summed["steps_lost"]) == ("finished", 13, 1)
    assert summed["replacements"] == 3
    assert summed["kinds"].keys() - {"wait"} == {"greeting", "replacement", "skip"}
    # No process has lived through all of it.
    assert summed["seconds"] == pytest.approx(summed["last_record"] - summed["began"], abs=0.5)
    began, ended_at = first["time"] - first["seconds_lost"], first["time"]
    waits = [record for record in records if record["kind"] == "wait"]
    assert [wait for wait in waits if began + 1 < wait["time"] < ended_at] == []


@pytest.mark.slow
def test_a_spare_and_a_supervisor_leave_no_trace(scene):
    with scene.start("--spare", faults=["1:5:kill"], closed=[4]) as job:

        def spares():
            found = [scene.pids_at("set-up", rank) - scene.pids_at(4, rank) for rank in (0, 1)]
            return scene.pids_at(4, 0) and scene.pids_at(4, 1) and all(found) and found

        (idle_spare,), (used_spare,) = scene.until(spares)
        workers = [*scene.pids_at(4, 0), *scene.pids_at(4, 1)]
        (running,) = scene.ask("status", "--json")[1]["jobs"]
        assert [rank["pid"] for rank in running["ranks"]] == workers
        cli.main(["status", "--json"])
        local = json.loads(scene.capsys.readouterr().out)["jobs"]
        listed = {rank["pid"] for job in local for rank in job["ranks"]}
        supervisors = set(map(processes.parent, workers))
        assert set(workers) <= listed and not listed & {idle_spare, used_spare, *supervisors}
        greeters = [record["message"] for record in scene.records() if record["kind"] == "greeting"]
        assert sorted(map(int, greeters)) == sorted(workers)
        assert len(list(scene.journal.glob("*.jsonl"))) == 2
        scene.open(4)
        ended = job.wait()
    assert ended.statuses == [0, 0], ended.output

    starts = [record for record in scene.records() if record["kind"] == "start"]
    assert [record["pid"] for record in starts if record.get("newcomer")] == [used_spare]
    assert idle_spare not in {record["pid"] for record in starts}
    assert scene.ask("report", "--json")[1]["outcomes"] == {"finished": 1}


@pytest.mark.slow
def test_a_stuck_rank_costs_the_timeout_and_its_replacement(scene):
    with scene.start("--timeout", 8, faults=["1:3:stuck"]) as job:
        ended = job.wait()
    assert ended.statuses == [0, 0], ended.output
    report = scene.ask("report", "--json")[1]
    assert report["outcomes"] == {"finished": 1}
    assert report["kinds"] == {"greeting": 2, "wait": 1, "replacement": 1}
    costs = {cause["cause"]: cause["seconds_lost"] for cause in report["causes"]}
    assert 4 < costs["a long wait"] < 12 and costs["StallError"] > 0


@pytest.mark.slow
def test_a_rank_that_cannot_be_replaced_is_not_counted(scene):
    with scene.start("--respawn", 1, faults=["1:3:kill", "0:6:kill"]) as job:
        job.wait()
    (summed,) = scene.ask("report", "--json")[1]["jobs"]
    assert (summed["outcome"], summed["replacements"]) == ("failed", 1)
    assert (summed["ended_by"]["ranks"], summed["ended_by"]["step"]) == ([0], 7)
    (over,) = scene.ask("status", "--json")[1]["jobs"]
    assert (over["state"], over["replacements"], over["being_replaced"]) == ("killed", 1, [])
