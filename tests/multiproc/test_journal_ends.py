"""The journal has each job's start and end, and the report tells one end from another."""

import pytest

from .. import warm
from .support import run, run_bare, torchrun, write_script
from .test_journal import records
from .test_selftest import mpiexec

LOOP = """
    import os, signal, sys, torch, torch.distributed as dist, collsafe
    mode, rank = sys.argv[1], int(os.environ.get("RANK", 0))
    is_last = rank == int(os.environ.get("WORLD_SIZE", 1)) - 1
    model = torch.nn.Linear(2, 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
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

    steps = 10**6 if mode == "SIGTERM" else 5
    with collsafe.rescue(save, model, to=os.environ["COLLSAFE_JOURNAL"] + "-saved"):
        for step in collsafe.together(range(steps), stop_on=signal.SIGUSR1):
            with collsafe.agreed(model):
                if step == 2 and is_last:
                    misbehave()
                model(torch.ones(1, 2)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    if dist.is_initialized():
        dist.destroy_process_group()
    if mode == "late error" and is_last:
        raise ValueError("after the loop")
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


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("well", [FINISHED] * 2),
        ("SIGTERM", [("exit", "SystemExit", 143), TERMINATED]),
        ("exit", [("exit", "SystemExit", 3)] * 2),
        ("SIGUSR1", [("stopped", "SIGUSR1", None)] * 2),
        ("SIGKILL", [("error", "RankLostError", None)]),
        ("bad save", [("error", "KeyError", None)] * 2),
        ("late error", [FINISHED, ("error", "ValueError", None)]),
    ],
)
def test_each_rank_records_its_start_and_its_end(mode, expected, tmp_path):
    folder = tmp_path / "journal"
    run_bare(
        write_script(tmp_path, LOOP), mode, "--key=secret", "a/b.yaml", COLLSAFE_JOURNAL=folder
    )
    starts = [record for record in records(folder, but=()) if record["kind"] == "start"]
    assert sorted((start["rank"], start["world_size"]) for start in starts) == [(0, 2), (1, 2)]
    assert {start["program"] for start in starts} == {"train.py b.yaml"}
    assert exits(folder) == expected


def test_a_restart_that_goes_well_is_on_record(tmp_path):
    folder = tmp_path / "journal"
    script = write_script(tmp_path, LOOP)
    result = torchrun("--max-restarts=1", script, "restart", COLLSAFE_JOURNAL=folder)
    assert result.returncode == 0, result.stderr
    starts = [record for record in records(folder, but=()) if record["kind"] == "start"]
    assert [start["restart"] for start in starts] == [0, 0, 1, 1]
    assert exits(folder) == [FINISHED] * 2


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


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)"])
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
