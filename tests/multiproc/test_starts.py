"""``collsafe run`` before the ranks have met, and after their launcher has gone."""

import sys
import time

import pytest

from .. import warm
from .support import free_port, noise, run, run_bare, torchrun, write_script

SCRIPT = """
    import datetime, glob, os, signal, sys, time, torch, torch.distributed as dist
    rank, mode = int(os.environ["RANK"]), sys.argv[1]
    # Set off together. A rank that comes after a warning has not heard it, and gives its own.
    open(f"{__file__}.ready{rank}", "w").close()
    while mode != "alone" and len(glob.glob(f"{__file__}.ready*")) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    while mode in (f"late {rank}", f"short {rank}") and time.monotonic() < float(sys.argv[2]):
        time.sleep(0.05)
    if mode == "slow" and rank:
        time.sleep(3)
    timeout = datetime.timedelta(seconds=3 if mode.startswith("short") else 600)
    dist.init_process_group("gloo", timeout=timeout)
    if mode.startswith("short"):
        sys.exit()
    assert dist.get_world_size() == int(os.environ["WORLD_SIZE"])
    if mode == "orphan" and rank == 0:
        os.kill(os.getppid(), signal.SIGKILL)
    for _ in range(600 if mode == "orphan" else 1):
        dist.barrier()
        time.sleep(0.05)
    print("finished")
"""


def command(directory, mode, until="inf"):
    return "-m", "collsafe", "run", write_script(directory, SCRIPT), mode, until


@pytest.mark.parametrize("launcher", ["bare", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_a_rank_that_never_comes_is_named_with_its_stack(launcher, tmp_path):
    variables = {"ranks": 3, "COLLSAFE_TIMEOUT": 5, "COLLSAFE_WARN_AFTER": 3}
    if launcher == "bare":
        results = run_bare(*command(tmp_path, "late 1"), **variables)
        assert [result.returncode for result in results] == [70, 70, 70], [
            r.stderr for r in results
        ]
    else:
        results = [torchrun(*command(tmp_path, "late 1"), **variables)]
    for result in results:
        assert "in init_process_group for rank 1 (rank 1: running at train.py:9)" in result.stderr
        assert "StallError" in result.stderr and "time.sleep(0.05)" in result.stderr
    lines = [line for result in results for line in result.stderr.splitlines()]
    assert sum(line.startswith("collsafe: rank ") for line in lines) == 1


def test_a_slow_start_is_logged_and_goes_on(tmp_path):
    waiting, slow = run_bare(*command(tmp_path, "slow"), COLLSAFE_WARN_AFTER=1.5)
    assert [waiting.returncode, slow.returncode] == [0, 0]
    assert "finished" in waiting.stdout and noise(slow.stderr) == []
    assert "in init_process_group for rank 1" in waiting.stderr


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_peer_that_was_never_started(rank, tmp_path):
    place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": free_port(), "COLLSAFE_TIMEOUT": 1.5}
    result = run(*command(tmp_path, "alone"), python=warm.python(), **place)
    told = "cannot reach the store that rank 0 is to open" if rank else "rank 1: no word"
    assert result.returncode == 70 and told in result.stderr, result.stderr


@pytest.mark.slow
def test_torchs_own_timeout_is_explained(tmp_path):
    results = run_bare(*command(tmp_path, "short 1", time.monotonic() + 20), COLLSAFE_WARN_AFTER=4)
    assert results[0].returncode == 1
    assert "in init_process_group" in results[0].stderr, results[0].stderr


@pytest.mark.slow  # Warm ranks are no children of their launcher.
def test_ranks_end_when_their_launcher_is_gone(tmp_path):
    result = torchrun(*command(tmp_path, "orphan"), python=sys.executable)
    assert "the launcher is gone: torchrun" in result.stderr and "finished" not in result.stdout
