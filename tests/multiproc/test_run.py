"""``collsafe run`` finds what a block finds."""

import base64

import pytest

from .. import warm
from .support import free_port, noise, run, run_bare, write_script

SCRIPT = """
    import sys, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, mode = dist.get_rank(), sys.argv[1]; assert dist.get_world_size() == 2
    dist.barrier()
    if mode in ("at_exit", "goes_on", "late"):
        if mode == "late" and rank:  # So a roll call finds that only rank 0 has issued it.
            from collsafe._trace import Heard, listeners
            done = threading.Event()
            compared = lambda e: isinstance(e, Heard) and type(e.message).__name__ == "Compared"
            listeners.append(lambda event: compared(event) and done.set())
            assert done.wait(60)
        dist.broadcast(torch.ones(4 + 4 * rank), 0)
    while mode == "goes_on":
        dist.barrier()
        time.sleep(0.01)
    if mode == "ragged":
        dist.all_reduce(torch.ones(4 + 400 * rank))
        dist.barrier()
    if mode == "legal":
        alone = [dist.new_group([each]) for each in range(2)]
        for step in range(30):
            dist.all_reduce(torch.ones(1 + rank), group=alone[rank])
            sizes = [1 + rank + each for each in range(2)]
            dist.all_to_all_single(torch.empty(sum(sizes)), torch.ones(sum(sizes)), sizes, sizes)
            (dist.send, dist.recv)[rank](torch.ones(step + 1), 1 - rank)
            time.sleep(0.05)
    print("finished")
"""


def command(directory, mode, *flags):
    return "-m", "collsafe", "run", *flags, write_script(directory, SCRIPT), mode


@pytest.mark.parametrize("mode", ["at_exit", "goes_on", "late"])
def test_a_mismatch_that_does_not_hang_fails_the_job(mode, tmp_path):
    for result in run_bare(*command(tmp_path, mode)):
        assert result.returncode == 1
        headline = next(
            line for line in result.stderr.splitlines() if "errors.DivergenceError" in line
        )
        assert (
            "broadcast(float32[4], root=0)" in headline
            and "broadcast(float32[8], root=0)" in headline
        )


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--strict"], {}), ([], {"COLLSAFE_STRICT": "yes"})]
)
def test_strict_mode_gives_both_calls(flags, variables, tmp_path):
    for result in run_bare(*command(tmp_path, "ragged", *flags), **variables):
        assert result.returncode == 1 and "pair closure" not in result.stderr, result.stderr
        headline = next(
            line for line in result.stderr.splitlines() if "errors.DivergenceError" in line
        )
        assert (
            "all_reduce(float32[4]) at train.py:18" in headline
            and "all_reduce(float32[404])" in headline
        )


@pytest.mark.parametrize("flags", [[], ["--strict"]])
def test_legal_differences_stay_legal(flags, tmp_path):
    for result in run_bare(*command(tmp_path, "legal", *flags)):
        assert (result.returncode, noise(result.stdout), noise(result.stderr)) == (
            0,
            ["finished"],
            [],
        )


TWO_RANKS = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    ("launcher", "options", "added"),
    [
        # What the deepspeed command starts on each host. That command itself wants GPUs.
        (
            "deepspeed.launcher.launch",
            f"--world_info={TWO_RANKS} --master_port={{}} --module",
            ["--local_rank={}"],
        ),
        ("torch.distributed.launch", "--nproc-per-node=2 --master-port={} -m", ["--local-rank={}"]),
        (
            "accelerate.commands.launch",
            "--multi_gpu --num_processes=2 --main_process_port={} -m",
            [],
        ),
    ],
    ids=["deepspeed", "launch", "accelerate"],
)
def test_under_other_launchers_the_script_gets_its_arguments_and_is_watched(
    launcher, options, added, tmp_path
):
    pytest.importorskip(launcher.partition(".")[0])
    script = """
    import pathlib, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    pathlib.Path(f"{dist.get_rank()} of {dist.get_world_size()}").write_text(" ".join(sys.argv[1:]))
    dist.barrier()
    dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))
    """
    ours = "collsafe", "run", "--strict", write_script(tmp_path, script), "--lr", "1"
    command = "-m", launcher, *options.format(free_port()).split(), *ours
    result = run(*command, cwd=tmp_path, python=warm.python(), PYTHON_EXEC=warm.python())
    assert result.returncode and "DivergenceError: rank " in result.stderr, result.stderr
    for rank in range(2):
        assert (tmp_path / f"{rank} of 2").read_text().split() == [
            *(each.format(rank) for each in added),
            "--lr",
            "1",
        ]


def test_sigterm_still_ends_a_healthy_rank_inside_a_collective_and_a_forked_child(tmp_path):
    script = """
    import multiprocessing, os, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
    child.terminate()
    child.join()
    print(child.exitcode, flush=True)
    dist.barrier()
    if dist.get_rank():
        threading.Timer(0.2, os.kill, [os.getpid(), 15]).start()
        dist.recv(torch.ones(1), 0)
    time.sleep(2)  # Once this rank has exited, the other would raise.
    """
    results = run_bare("-m", "collsafe", "run", write_script(tmp_path, script))
    assert [noise(each.stdout) for each in results] == [["-15"]] * 2 and results[
        1
    ].returncode == -15, results
