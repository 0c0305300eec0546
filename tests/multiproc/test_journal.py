"""``COLLSAFE_JOURNAL``, on real ranks."""

import json
import math
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe._runtime.journal import file as journal_file
from collsafe.testing import launch

from ..contract.wires import backends, launch_on
from .stacks import Plain
from .support import batch, ddp, fails, run, torchrun, write_script

pytestmark = pytest.mark.filterwarnings("ignore")
OOM = torch.OutOfMemoryError


def records(folder, but=("start", "totals", "exit")):
    found = [
        json.loads(line)
        for path in folder.glob("*.jsonl")
        for line in path.read_text().splitlines()
    ]
    return sorted(
        (each for each in found if each["kind"] not in but),
        key=lambda each: each["time"],
    )


def summary(folder):
    return json.loads(run("-m", "collsafe", "report", folder, "--json").stdout)


@pytest.mark.parametrize("backend", backends("gloo", "sim", "nccl"))
def test_each_incident_is_written_once_and_a_healthy_step_writes_nothing(backend, tmp_path):
    def body():
        os.environ["COLLSAFE_JOURNAL"], rank = f" {tmp_path / 'new'} ", dist.get_rank()
        stack = Plain(ddp())
        for number in range(4):
            assert number > 2 or not records(tmp_path / "new")
            for attempt in collsafe.attempts(
                stack.model, retry=OOM, tries=2, skip=OOM, name="step"
            ):
                with attempt:
                    for piece, _ in attempt.split({"x": batch(number)}):
                        loss = stack.model(piece["x"]).mean()
                        if (rank, number) == (1, 2):
                            raise OOM("out of memory")
                        loss.backward()
                    stack.update()
        with (
            fails(collsafe.NonFiniteError, ranks=[0]),
            collsafe.agree_raise(),
            collsafe.agreed(stack.model),
        ):
            collsafe.check_finite(rank or math.nan)
        with (
            fails(collsafe.DivergenceError, ranks=[0, 1]),
            collsafe.agree_raise(name=f"rank {rank}"),
        ):
            pass

    launch_on(backend, body, 2).values()
    found = records(tmp_path / "new")
    expected = [
        ("retry", 2, [1]),
        ("retry", 2, [1]),
        ("skip", 2, [1]),
        ("nonfinite", 4, [0]),
        ("divergence", 4, [0, 1]),
    ]
    assert [(each["kind"], each["step"], each["ranks"]) for each in found] == expected
    retry = found[0]
    # The whole batch, a piece, and the fallback.
    assert [record["shapes"]["batch['x']"] for record in found[:3]] == [[6, 8], [3, 8], [6, 8]]
    assert (retry["block"], retry["cause"], retry["hosts"]) == (
        "step",
        "OutOfMemoryError",
        [os.uname().nodename],
    )
    assert 'raise OOM("out of memory")' in retry["traceback"] and 0 < retry["seconds_lost"] < 30
    assert (retry["memory"].get("allocated", 0) > 0) == (backend != "gloo") and len(
        {e["job"] for e in found}
    ) == 1


def test_a_long_wait_and_a_stall(tmp_path):
    def body():
        os.environ.update(COLLSAFE_JOURNAL=str(tmp_path), COLLSAFE_WARN_AFTER="1")
        with pytest.raises(collsafe.StallError), collsafe.agreed(timeout=4):
            while dist.get_rank() == 0:
                time.sleep(0.01)

    launch(body, 3).values()
    *waits, last = [(each["kind"], *each["ranks"], each["ended"]) for each in records(tmp_path)]
    assert set(waits) == {("wait", 0, False)} and last == (
        "stall",
        0,
        True,
    )  # One each time that the wait has doubled.


SCRIPT = """
    import os, signal, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in range(30):
        if dist.get_rank() == 1:
            time.sleep(0.1)
            if step == 3 and sys.argv[1] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 3 and sys.argv[1] == "raise":
                raise KeyError("<b>")
        dist.all_reduce(torch.ones(1))
"""


@pytest.mark.slow
def test_run_tells_what_ended_each_job_and_who_was_waited_for(tmp_path):
    for mode in ("kill", "raise", "slow"):
        torchrun(
            "-m", "collsafe", "run", write_script(tmp_path, SCRIPT), mode, COLLSAFE_JOURNAL=tmp_path
        )
    found = summary(tmp_path)
    ends = [
        each["ended_by"] and (each["ended_by"]["cause"], each["ended_by"]["ranks"])
        for each in found["jobs"]
    ]
    assert ends == [("RankLostError", [1]), ("KeyError", [1]), None]
    assert (found["waited_for"][0]["rank"], found["waited_for"][0]["job"]) == (
        1,
        found["jobs"][2]["job"],
    )


@pytest.mark.parametrize("trouble", ["a file", "full", "hangs", "limit"])
def test_the_disk_never_harms_training(trouble, tmp_path, monkeypatch, caplog):
    folder, release = tmp_path / "journal", threading.Event()
    monkeypatch.setenv("COLLSAFE_JOURNAL", str(folder))

    def open_badly(path, mode):
        release.wait(60 * (trouble == "hangs"))
        return open({"full": "/dev/full", "hangs": os.devnull}.get(trouble, path), mode)

    monkeypatch.setattr(journal_file, "open", open_badly, raising=False)
    monkeypatch.setattr(journal_file, "MAX_BYTES", 20_000)
    if trouble == "a file":
        folder.touch()
    for _ in range(60 if trouble == "limit" else 5):
        with collsafe.agreed(skip=KeyError, max_skips=math.inf) as step:
            raise KeyError
        assert step.skipped
    release.set()
    assert caplog.text.count("collsafe: the journal in ") == (trouble != "hangs")
    if trouble == "limit":
        assert [bool(each["traceback"]) for each in records(folder)][:11] == [True] * 10 + [False]
        assert sum(each.stat().st_size for each in folder.glob("*.jsonl")) <= 20_000


def test_a_switch_is_no_folder(monkeypatch):
    monkeypatch.setenv("COLLSAFE_JOURNAL", "True")
    with pytest.raises(ValueError, match="COLLSAFE_JOURNAL must be a folder"), collsafe.agreed():
        pass


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("oom@backward:rank=1,step=2", "nan@forward:rank=0,step=4")
def test_a_trainer_tells_on_incident_and_logs_its_counts(shared_tmp_path, monkeypatch, rank):
    from .test_guard_trainer import Items, make_trainer

    def tell(record):
        told.append(record)
        raise OSError("the pager is down")

    monkeypatch.setenv("COLLSAFE_JOURNAL", str(shared_tmp_path))
    trainer, told = make_trainer(shared_tmp_path, Items(range(16))), []
    collsafe.guard(trainer, retry=OOM, skip=collsafe.NonFiniteError, on_incident=tell).train()
    assert told == records(shared_tmp_path)[: 2 * (rank == 0)]
    assert rank or [(each["kind"], each["step"]) for each in told] == [("retry", 1), ("skip", 1)]
    assert [
        (each["skips"], each["retries"]) for each in trainer.state.log_history if "loss" in each
    ] == [(1, 1)] * 2


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("oom@backward:rank=1,step=1")
def test_and_so_does_lightning_with_no_journal(rank):
    from .test_guard_lightning import fit, make_trainer

    trainer, told = make_trainer(log_every_n_steps=1), []
    fit(collsafe.guard(trainer, skip=OOM, on_incident=told.append), range(3))
    assert [each["kind"] for each in told] == ["skip"] * (rank == 0) and trainer.callback_metrics[
        "skips"
    ] == 1
