"""``collsafe run`` around whatever starts the ranks."""

import sys

import pytest

from collsafe.testing import _mpiexec

from .. import warm
from .support import free_port, noise, run, run_bare, write_script

RUN = "-m", "collsafe", "run"

WORK = """
    import multiprocessing, os, sys
    import torch, torch.distributed as dist
    from torch.distributed import destroy_process_group, init_process_group

    def work(rank, mode):
        init_process_group("gloo", rank=rank, world_size=2)
        dist.barrier()
        if rank == 1 and mode == "raise":
            raise KeyError("boom")
        if rank == 1 and mode == "kill":
            os._exit(9)
        if rank == 1 and mode == "cross":
            dist.barrier()
        if mode in ("last", "destroy"):
            dist.broadcast(torch.ones(4 + 4 * rank), 0)
        else:
            dist.all_reduce(torch.ones(2))
        if mode == "destroy":
            destroy_process_group()
        os.write(1, f"finished on {dist.get_world_size()}\\n".encode())
"""
AS_A_RANK = f"""{WORK}
    work(int(os.environ["RANK"]), sys.argv[1])
"""
FORKS = f"""{WORK}
    assert "collsafe" not in sys.modules
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=work, args=(rank, sys.argv[1])) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    print([rank.exitcode for rank in ranks])
"""
SPAWNS = f"""{WORK}
    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
"""


def torchrun():
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return warm.python(), "-m", "torch.distributed.run", "--nproc-per-node=2", *address


def test_around_torchrun_a_sound_job_hears_nothing_of_collsafe(tmp_path):
    script = write_script(tmp_path, AS_A_RANK)
    result = run(*RUN, *torchrun(), script, "sound", PYTHON_EXEC=warm.python())
    assert (result.returncode, noise(result.stdout)) == (0, ["finished on 2"] * 2), result.stderr
    assert "collsafe" not in result.stderr


def test_around_accelerate_with_a_module_an_error_reaches_both_ranks(tmp_path):
    pytest.importorskip("accelerate")
    write_script(tmp_path, AS_A_RANK)
    launcher = warm.python(), "-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu"
    options = "--num_processes=2", f"--main_process_port={free_port()}"
    command = *launcher, *options, "-m", "train", "raise"
    result = run(*RUN, "--journal=logs", *command, cwd=tmp_path, PYTHON_EXEC=warm.python())
    assert result.returncode and "no rank was watched" not in result.stderr
    for rank in range(2):
        assert f"[rank{rank}]: KeyError: 'boom'" in result.stderr, result.stderr
    assert any("KeyError" in path.read_text() for path in tmp_path.glob("logs/*.jsonl"))


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    ("mode", "text", "codes"),
    [
        ("last", "DivergenceError: rank 1 issued broadcast(float32[8]", [1, 1]),
        ("kill", "RankLostError: lost rank 1", [1, 9]),
    ],
)
def test_a_command_inside_a_launcher_ends_as_a_script_does(mode, text, codes, tmp_path):
    command = *RUN, warm.python(), write_script(tmp_path, AS_A_RANK), mode
    results = run_bare(*command, python=sys.executable)
    assert [result.returncode for result in results] == codes, results
    assert text in results[0].stderr and "Connection closed" not in results[0].stderr


def test_a_programs_own_hook_for_errors_changes_nothing_and_a_call_of_it_ends_no_job(tmp_path):
    script = f"""{WORK}
    init_process_group("gloo")
    try:
        raise OSError("only printed")
    except OSError:
        sys.excepthook(*sys.exc_info())
    sys.excepthook = lambda kind, error, traceback: print("own hook:", error)
    dist.barrier()
    if dist.get_rank() == 1:
        raise KeyError("boom")
    dist.barrier()
    """
    command = *RUN, warm.python(), write_script(tmp_path, script)
    for result in run_bare(*command, python=sys.executable):
        assert result.returncode == 1 and "boom" in result.stdout, result
        assert "only printed" not in result.stdout


def test_an_error_that_a_tool_has_caught_and_kept_ends_no_job(tmp_path):
    script = f"""{WORK}
    def as_pytest_does():
        try:
            raise KeyError("expected")
        except KeyError as error:
            sys.last_value = error
    init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        as_pytest_does()
    else:
        import time
        time.sleep(2)  # Stands for writing the results, while the peer exits.
    """
    command = *RUN, warm.python(), write_script(tmp_path, script)
    for result in run_bare(*command, python=sys.executable):
        assert (result.returncode, noise(result.stderr)) == (0, [])


def test_a_job_whose_store_cannot_serve_runs_on(tmp_path):
    script = f"""{WORK}
    inner, rank, size = next(dist.rendezvous("env://"))
    def passed_on(name):
        return lambda self, *arguments: getattr(inner, name)(*arguments)
    methods = {{name: passed_on(name) for name in ("set", "get", "add", "wait", "check")}}
    own = type("Shelf", (dist.Store,), methods)()
    init_process_group("gloo", store=own, rank=rank, world_size=size)
    total = torch.ones(1)
    dist.all_reduce(total)
    print(total.item())
    destroy_process_group()
    """
    first, second = run_bare(*RUN, write_script(tmp_path, script))
    for result in (first, second):
        assert (result.returncode, noise(result.stdout)) == (0, ["2.0"]), result.stderr
    (warning,) = noise(first.stderr + second.stderr)
    assert "the job runs on, but is not watched" in warning and "a Shelf, lacks" in warning


@pytest.mark.sampled(keep=2)
@pytest.mark.parametrize(
    ("mode", "text", "codes"),
    [
        ("sound", "", [0, 0]),
        ("raise", "RankError: rank 1 raised KeyError", [1, 1]),
        ("kill", "RankLostError: lost rank 1", [1, 9]),
        ("destroy", "DivergenceError: rank 1 issued broadcast(float32[8]", [1, 1]),
    ],
)
def test_forked_ranks_are_watched_while_their_parent_never_loads_collsafe(
    mode, text, codes, tmp_path
):
    script = write_script(tmp_path, FORKS)
    result = run(*RUN, warm.python(), script, mode, MASTER_PORT=free_port())
    assert noise(result.stdout)[-1] == str(codes), result.stderr
    assert text in result.stderr and bool(text) == bool(noise(result.stderr)), result.stderr


def test_the_ranks_of_mp_spawn_are_watched(tmp_path):
    script = write_script(tmp_path, SPAWNS)
    result = run(*RUN, script, "cross", python=warm.python(), MASTER_PORT=free_port())
    assert result.returncode == 1
    assert "rank 1 issued barrier() where rank 0 issued all_reduce" in result.stderr, result.stderr


def test_a_loop_of_the_users_own_is_told_what_to_add(tmp_path):
    script = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    for _ in range(3):
        optimizer.step()
    """
    flags = "--skip=oom,keyerror", "--retry=oom", "--rescue", "--stop-on=usr1"
    first, second = run_bare(*RUN, *flags, write_script(tmp_path, script))
    assert (first.returncode, second.returncode, noise(second.stderr)) == (0, 0, [])
    headline, *lines = noise(first.stderr)
    assert headline.startswith(
        "collsafe: --retry, --skip, --rescue and --stop-on have no effect on the loop that updates "
        "at train.py:6"
    )
    assert list(map(str.strip, lines)) == [
        'with collsafe.rescue(save, to="rescued"):',
        "for step in collsafe.steps(loader, model, optimizer, retry=torch.OutOfMemoryError, "
        "skip=(torch.OutOfMemoryError, KeyError), stop_on=signal.SIGUSR1):",
        "with step as batch:",
    ]


@pytest.mark.slow
def test_a_ranks_own_child_is_no_rank_although_it_inherits_the_variables(tmp_path):
    script = """
    import subprocess, sys, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        code = "import sys, torch; print('collsafe' in sys.modules)"
        subprocess.run([sys.executable, "-c", code])
    dist.barrier()
    """
    first, second = run_bare(*RUN, write_script(tmp_path, script))
    assert (first.returncode, second.returncode, noise(first.stdout)) == (0, 0, ["False"])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pass", "raise KeyError('boom')"])
def test_around_mpiexec(ending, tmp_path):
    pytest.importorskip("mpi4py")
    script = f"""
    from mpi4py import MPI
    assert MPI.COMM_WORLD.size == 2
    if MPI.COMM_WORLD.rank == 1:
        {ending}
    MPI.COMM_WORLD.Barrier()
    """
    command = *_mpiexec.command(2), sys.executable, write_script(tmp_path, script)
    result = run(*RUN, *command, **_mpiexec.environment())
    if ending == "pass":
        assert (result.returncode, result.stderr) == (0, "")
    else:
        assert result.returncode and "rank 1 raised KeyError" in result.stderr, result.stderr
