"""``collsafe run`` on a program that uses plain mpi4py."""

import pytest

from .test_mpi import ABORTED, pytestmark  # noqa: F401
from .test_mpi import mpiexec as mpiexec

RUN = ("-m", "collsafe", "run")
PREAMBLE = """\
import sys, threading, time
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank = comm.rank
assert comm.size == 3
"""
DEADLOCKS = {
    "uneven": (
        "for _ in range(1 + (rank < 2)):\n    comm.allreduce(1)\ncomm.Barrier()",
        ["ranks 0-1: waiting in allreduce at job.py:7", "rank 2: waiting in Barrier at job.py:8"],
    ),
    "receives": (
        "comm.send(0, (rank + 1) % 3)\ncomm.recv()\ncomm.recv(source=(rank + 1) % 3)",
        ["ranks 0-2: waiting in recv at job.py:8"],
    ),
    "sends": ("comm.ssend(0, dest=(rank + 1) % 3)", ["ranks 0-2: waiting in ssend at job.py:6"]),
    "finished": ("if rank: comm.Barrier()", ["rank 0 finished the program"]),
    "subgroup": (
        "part = comm.Split(rank // 2)\nif rank == 0: part.bcast(0, root=1)\ncomm.Barrier()",
        ["rank 0: waiting in bcast at job.py:7", "rank"],
    ),
}


@pytest.mark.parametrize(
    "name",
    ["uneven", *(pytest.param(name, marks=pytest.mark.slow) for name in list(DEADLOCKS)[1:])],
)
def test_a_deadlock_is_found_without_a_timeout(mpiexec, name):
    script, texts = DEADLOCKS[name]
    result = mpiexec(script, *RUN, preamble=PREAMBLE, COLLSAFE_TIMEOUT="inf")
    assert result.returncode == ABORTED
    assert all(text in result.stderr for text in texts), result.stderr


@pytest.mark.slow
def test_a_slow_collective_and_a_late_thread_are_no_deadlock(mpiexec):
    script = """
        class Slow:  # Unpickling it keeps the root inside the call, without the GIL.
            def __reduce__(self):
                return time.sleep, (2,)

        assert comm.gather(Slow() if rank else None) == (None if rank else [None] * 3)
        comm.Barrier()
        if rank == 0:
            threading.Timer(5, comm.send, ["late", 1]).start()
        if rank == 1:
            assert comm.recv(source=0) == "late"
        comm.Barrier()
        print("finished")
    """
    result = mpiexec(script, *RUN, preamble=PREAMBLE)
    assert result.returncode == 0 and result.stdout.count("finished") == 3, result.stderr
    assert result.stderr.count("this may be a deadlock") == 1


def test_a_thread_level_that_is_too_low_on_one_rank_leaves_the_job_alone(mpiexec):
    preamble = """\
import os, mpi4py
if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
    mpi4py.rc.thread_level = "funneled"
"""
    result = mpiexec("print(comm.allreduce(1))", *RUN, preamble=preamble + PREAMBLE)
    assert result.returncode == 0 and "".join(result.stdout.split()) == "333"
    assert result.stderr.count("collsafe: ") == 1 and "are not watched" in result.stderr


@pytest.mark.slow
def test_calls_that_only_seem_to_differ_are_no_deadlock_while_a_rank_is_late(mpiexec):
    script = """
        if rank == 2:
            time.sleep(5)
        comm.Barrier() if rank else comm.barrier()
        print("finished")
    """
    result = mpiexec(script, *RUN, preamble=PREAMBLE)
    assert result.returncode == 0 and result.stdout.count("finished") == 3, result.stderr
