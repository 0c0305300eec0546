"""Real launchers, real stores, and how processes end."""

import os
import sys

import pytest
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.api import SubprocessContext

import collsafe

from .. import warm
from .support import check_groups, fails, free_port, noise, run, run_bare, torchrun, write_script

STEPS = """
    import os, sys, torch, torch.distributed as dist, collsafe

    def steps():
        rank, size = dist.get_rank(), dist.get_world_size()
        for failing in (False, True, False):
            try:
                with collsafe.agreed():
                    if failing and rank == 1:
                        raise ValueError("boom")
                    total = torch.ones(1)
                    dist.all_reduce(total)
            except ValueError as error:
                os.write(1, f"rank {rank} of {size} caught {error.ranks}\\n".encode())
        os.write(1, f"rank {rank} summed {total.item()}\\n".encode())
"""
EXPECTED = [
    "rank 0 of 2 caught [1]",
    "rank 0 summed 2.0",
    "rank 1 of 2 caught [1]",
    "rank 1 summed 2.0",
]
LOGGED = ["collsafe: rank 1 raised ValueError: boom"]


def said(*results):
    return sorted(
        line
        for result in results
        for line in result.stdout.splitlines()
        if line.startswith("rank ")
    )


def assert_torchrun_blames_rank_1(result):
    """Call it last, since it skips the test on a torch that cannot tell."""
    if not hasattr(SubprocessContext, "_capture_process_failures"):
        pytest.skip("this torchrun reads the error file of only the rank that it first sees exit")
    assert "rank      : 1 (local_rank: 1)" in result.stderr.partition("Root Cause")[2]


@pytest.mark.sampled(keep=2)
@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "pass"])
@pytest.mark.parametrize("store", ["tcp", "file"])
def test_bare_environment_variables(store, ending, tmp_path):
    method = "env://" if store == "tcp" else f"file://{tmp_path}/store"
    start = (
        f'dist.init_process_group("gloo", "{method}", rank=int(os.environ["RANK"]), world_size=2)'
    )
    results = run_bare(write_script(tmp_path, f"{STEPS}\n    {start}\n    steps()\n    {ending}"))
    assert [result.returncode for result in results] == [0, 0]
    assert said(*results) == EXPECTED
    assert [noise(result.stderr) for result in results] == [[], LOGGED]


@pytest.mark.slow
def test_mp_spawn(tmp_path):
    main = """
    def work(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        steps()

    if __name__ == "__main__":
        for method in ("spawn", "fork"):
            torch.multiprocessing.start_processes(work, nprocs=2, start_method=method)
    """
    result = run(write_script(tmp_path, STEPS + main), MASTER_PORT=free_port())
    assert (result.returncode, said(result), noise(result.stderr)) == (
        0,
        sorted(2 * EXPECTED),
        2 * LOGGED,
    )


def test_accelerate_launch(tmp_path):
    main = """
    from accelerate import Accelerator
    with collsafe.agree_raise(Accelerator(cpu=True)):
        steps()
    """
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    command = "-m", "accelerate.commands.launch", *options, write_script(tmp_path, STEPS + main)
    result = run(*command, python=warm.python(), PYTHON_EXEC=warm.python())
    assert (result.returncode, said(result)) == (0, EXPECTED), result.stderr


def test_torchrun_across_a_restart(tmp_path):
    main = """
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # Gloo's own keys outlive a restart too, so they get a prefix. collsafe's lie beside them, and
    # get none.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(attempt, store)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    steps()
    with collsafe.agreed():
        if attempt == "0" and dist.get_rank() == 0:
            raise KeyError("first attempt")
    """
    result = torchrun("--max-restarts=1", write_script(tmp_path, STEPS + main))
    assert (result.returncode, said(result)) == (0, sorted(2 * EXPECTED)), result.stderr
    for rank in (0, 1):
        assert (
            f"[rank{rank}]: collsafe.RankError[KeyError]: rank 0 raised KeyError" in result.stderr
        )


@pytest.mark.ranks(2, backend=None)
@pytest.mark.parametrize("holds_old_group", [False, True])
@pytest.mark.parametrize("store", ["file", "tcp"])
def test_a_group_that_is_destroyed_and_made_again(store, holds_old_group, rank, shared_tmp_path):
    import threading

    kept = []
    base = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    for life in range(3):
        own = (
            dist.PrefixStore(str(life), base)
            if store == "tcp"
            else dist.FileStore(f"{shared_tmp_path}/{life}", 2)
        )
        dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
        kept += [dist.group.WORLD] * holds_old_group
        with fails(ranks=[life % 2]), collsafe.agree_raise():
            if rank == life % 2:
                raise ValueError
            dist.barrier()
        with collsafe.agree_raise():
            check_groups()
        assert sum(thread.name == "collsafe-monitor" for thread in threading.enumerate()) == 1
        dist.destroy_process_group()


def test_a_group_that_is_made_again_on_the_same_port(tmp_path):
    main = """
    __import__("gc").disable()  # So that the old store does not go by luck.
    for _ in range(3):
        dist.init_process_group("gloo")
        steps()
        dist.destroy_process_group()
    """
    results = run_bare(write_script(tmp_path, STEPS + main))
    assert [result.returncode for result in results] == [0, 0], results
    assert said(*results) == sorted(3 * EXPECTED)


@pytest.mark.ranks(2)
def test_torchs_own_client_serves_if_the_wire_protocol_changes(rank, monkeypatch):
    from collsafe._store import tcpstore

    monkeypatch.setattr(tcpstore, "_APPEND", tcpstore._SET)
    with fails(ranks=[1]), collsafe.agree_raise():
        if rank:
            raise ValueError
        dist.barrier()
    monkeypatch.setattr(
        tcpstore.TcpConnection, "_send", lambda *_: pytest.fail("collsafe's own client was used")
    )
    assert collsafe.reduce_metrics({"rank": rank}) == {"rank": 0.5}


def test_rank_0_keeps_its_store_for_a_subgroup_that_goes_on(tmp_path):
    script = """
    import time, torch.distributed as dist, collsafe
    dist.init_process_group("gloo")
    pair = dist.new_group([1, 2])
    with collsafe.agree_raise():
        if dist.get_rank():
            with collsafe.agree_raise(pair):
                pass
    if dist.get_rank():
        time.sleep(4)
        with collsafe.agree_raise(pair):
            dist.barrier(pair)
    dist.destroy_process_group()
    """
    results = run_bare(write_script(tmp_path, script), ranks=3)
    assert [(result.returncode, noise(result.stderr)) for result in results] == [(0, [])] * 3


def test_rank_0_does_not_wait_for_a_subgroup_that_has_failed(tmp_path):
    script = """
    import os, time, torch.distributed as dist, collsafe
    dist.init_process_group("gloo")
    pair = dist.new_group([1, 2])
    with collsafe.agree_raise():
        if dist.get_rank():
            with collsafe.agree_raise(pair):
                pass
    if dist.get_rank():
        time.sleep(3)
        with collsafe.agree_raise(pair):
            dist.get_rank() == 1 and os._exit(9)
    """
    assert [
        result.returncode
        for result in run_bare(write_script(tmp_path, script), ranks=3, timeout=45)
    ] == [0, 9, 1]


BLOCKERS = {
    "thread": "threading.Thread(target=time.sleep, args=(1000,)).start()",
    "atexit": "atexit.register(time.sleep, 1000)",
    "destroy": "dist.ProcessGroup.shutdown = lambda self: time.sleep(1000)",
}


@pytest.mark.parametrize("blocker", BLOCKERS)
def test_an_uncaught_error_ends_the_process(blocker, tmp_path):
    script = f"""
    import atexit, threading, time, torch.distributed as dist, collsafe
    dist.init_process_group("gloo")
    try:
        with collsafe.agree_raise():
            {BLOCKERS[blocker]}
            if dist.get_rank():
                raise ValueError("boom")
    finally:
        dist.destroy_process_group()
    """
    for result in run_bare(write_script(tmp_path, script), COLLSAFE_GRACE=1, timeout=60):
        assert result.returncode == 70
        assert "--- rank 1 on " in result.stderr
        assert "Ending the process with status 70" in result.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("value_error", "rank 1 raised ValueError"),
        pytest.param("hang", "rank 1 made no progress", marks=pytest.mark.slow),
    ],
)
def test_torchrun_reports_the_real_root_cause(fault, cause, tmp_path):
    script = """
    import torch.distributed as dist, collsafe
    dist.init_process_group("gloo")
    for _ in range(2):
        with collsafe.agree_raise(timeout=3):
            dist.barrier()
    """
    result = torchrun(
        write_script(tmp_path, script), ranks=3, COLLSAFE_INJECT=f"{fault}@enter:rank=1,step=1"
    )
    assert result.returncode != 0
    root_cause = result.stderr.partition("Root Cause (first observed failure)")[2]
    assert cause in root_cause
    for rank in (0, 2):
        assert any(
            line.startswith(f"[rank{rank}]: collsafe.") and cause in line
            for line in result.stderr.splitlines()
        )
    assert_torchrun_blames_rank_1(result)


def test_a_fault_from_the_environment_that_never_fires_fails_the_run(tmp_path):
    script = "import collsafe\nwith collsafe.agree_raise(name='step'):\n    pass"
    result = run(write_script(tmp_path, script), COLLSAFE_INJECT="oom@enter:stop")
    assert result.returncode == 1
    assert (
        "never fired on rank 0: it never reached enter:stop. Did you mean enter:step"
        in result.stderr
    )


UNMODIFIED = """
    import sys, time
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, mode = dist.get_rank(), sys.argv[1]
    is_main = sys.modules["__main__"].__file__ == __file__
    print(__name__, is_main, sys.argv[1:], dist.get_world_size())
    dist.barrier()
    if rank == 1 and mode == "raise":
        raise ValueError("boom")
    if rank == 1 and mode == "kill":
        __import__("os")._exit(9)
    if rank == 1 and mode == "cross":
        dist.broadcast(torch.ones(2), 0)
    while rank == 1 and mode == "stall":
        time.sleep(0.01)
    if not (rank == 1 and mode == "skip"):
        dist.all_reduce(torch.ones(2))
    sys.exit(int(sys.argv[-1]) if mode == "exit" else None)
"""
IMPORTS_TORCH_ITSELF = f"""
    import sys
    assert "torch" not in sys.modules
{UNMODIFIED}"""
"""For a new interpreter, in which ``collsafe run`` must wait for the script's import of torch."""


def test_run_keeps_arguments_and_exit_codes(tmp_path):
    command = "-m", "collsafe", "run", write_script(tmp_path, IMPORTS_TORCH_ITSELF)
    for result in run_bare(*command, "exit", "--timeout", "--", "5", python=sys.executable):
        assert (result.returncode, noise(result.stderr)) == (5, [])
        assert noise(result.stdout) == ["__main__ True ['exit', '--timeout', '--', '5'] 2"]


@pytest.mark.sampled(keep=3)
@pytest.mark.parametrize(
    ("mode", "text", "codes"),
    [
        (
            "cross",
            "DivergenceError: rank 1 issued broadcast(float32[2], root=0) "
            "where rank 0 issued all_reduce",
            [1, 1],
        ),
        ("skip", "DivergenceError: rank 1 finished the program", [1, 0]),
        ("kill", "RankLostError: lost rank 1", [1, 9]),
        ("stall", "StallError: rank 1 made no progress", [1, 1]),
    ],
)
def test_run_diagnoses_an_unmodified_script(mode, text, codes, tmp_path):
    results = run_bare(
        "-m", "collsafe", "run", "--timeout=4", write_script(tmp_path, UNMODIFIED), mode
    )
    assert [result.returncode for result in results] == codes, results
    assert text in results[0].stderr
    assert "Connection closed" not in results[0].stderr


def test_run_prints_the_first_error_on_every_rank_under_torchrun(tmp_path):
    script = write_script(tmp_path, IMPORTS_TORCH_ITSELF)
    result = torchrun("-m", "collsafe", "run", script, "raise", ranks=3, python=sys.executable)
    assert result.returncode != 0
    for rank in range(3):
        assert f"[rank{rank}]: ValueError: boom" in result.stderr
    assert "cli/run.py" not in result.stderr.partition("[rank1]: Traceback")[2].partition("boom")[0]
    assert_torchrun_blames_rank_1(result)
