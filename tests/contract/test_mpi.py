"""What only MPI has: guarded communicators, the abort, and the end of the program.

A test with ``@on_mpi`` runs on three ranks, and ``wire.target`` is their guarded ``COMM_WORLD``. A
test of how a whole job ends runs a script through the ``mpiexec`` fixture. mpi4py is imported only
inside the ranks, since importing it starts MPI.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref

import pytest

import collsafe
from collsafe import DivergenceError, RankError, agree_raise
from collsafe.testing import _mpiexec, launch

from ..tracing import Trace, Waiting
from .test_contract import fail_if
from .wires import BACKENDS, fails, on_ranks, still_works, until

pytestmark = pytest.mark.skipif(
    "mpi" not in BACKENDS, reason="COLLSAFE_TEST_BACKENDS leaves out mpi"
)
needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="this environment has no torch"
)
on_mpi = on_ranks("mpi")

PREAMBLE = """\
import os, sys, time, collsafe
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank = comm.rank
"""
ABORTED = 70
"""The exit status of a job that collsafe has aborted."""


@pytest.fixture
def mpiexec(tmp_path):
    """Runs a script on several ranks, as ``python *before job.py`` with these variables."""

    def run(text, *before, ranks=3, preamble=PREAMBLE, **variables):
        script = tmp_path / "job.py"
        script.write_text(preamble + textwrap.dedent(text))
        command = [*_mpiexec.command(ranks), sys.executable, *before, script]
        additions = {name: str(value) for name, value in variables.items()}
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=_mpiexec.environment() | additions,
            cwd=tmp_path,
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=120)
            finally:
                process.send_signal(signal.SIGTERM)  # If it overran, mpiexec ends the ranks.
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    return run


def blocking_collectives(comm):
    """Each blocking collective, with arguments that are right for three ranks."""
    import numpy as np
    from mpi4py import MPI

    one = np.ones(1)
    three = np.ones(3)
    counts = [1, 1, 1]
    by_bytes = [counts, [0, 8, 16]], [MPI.DOUBLE] * 3
    arguments = {
        **dict.fromkeys(("Barrier", "barrier", "Dup", "Split", "Clone"), ()),
        **dict.fromkeys(("Reduce", "Allreduce", "Scan", "Exscan"), (one, one.copy())),
        **dict.fromkeys(("Gather", "Allgather"), (one, three)),
        **dict.fromkeys(("Gatherv", "Allgatherv"), (one, [three, counts])),
        **dict.fromkeys(("Scatter", "Reduce_scatter_block"), (three, one)),
        **dict.fromkeys(
            ("bcast", "gather", "allgather", "reduce", "allreduce", "scan", "exscan"), (1,)
        ),
        **dict.fromkeys(("scatter", "alltoall"), (counts,)),
        "Bcast": (one,),
        "Scatterv": ([three, counts], one),
        "Reduce_scatter": (three, one, counts),
        "Alltoall": (three, three.copy()),
        "Alltoallv": ([three, counts], [three.copy(), counts]),
        "Alltoallw": ([three, *by_bytes], [three.copy(), *by_bytes]),
        "Create_cart": ([3],),
    }
    return [(getattr(comm, name), given) for name, given in arguments.items()]


@on_mpi
def test_every_collective_votes_ahead(wire):
    for method, arguments in blocking_collectives(wire.target):
        with fails(ranks=[1]) as caught, agree_raise():
            method(*arguments)
            fail_if(wire.rank == 1)
            method(*arguments)
        assert f"ranks 0, 2: waiting in {method.__name__}(" in str(caught.error)
    still_works(wire)


@on_mpi
def test_it_is_a_real_communicator_and_what_is_made_from_it_stays_guarded(wire):
    import pickle

    from mpi4py import MPI
    from mpi4py.util import pkl5

    comm = wire.target
    assert isinstance(comm, MPI.Intracomm)
    assert comm == MPI.COMM_WORLD
    assert collsafe.guard(comm) is comm
    assert pickle.loads(pickle.dumps(comm)) == MPI.COMM_WORLD
    assert pkl5.Intracomm(comm).bcast(wire.rank) == 0
    cart = comm.Create_cart([3], [True])
    assert cart.Shift(0, 1) == ((wire.rank - 1) % 3, (wire.rank + 1) % 3)
    assert not comm.Split(MPI.UNDEFINED)
    assert comm.Split(wire.rank).allreduce(5) == 5
    for made in (
        comm.Dup(),
        comm.Split(0, -wire.rank),
        cart,
        cart.Sub([True]),
        comm.Create_group(comm.group),
    ):
        with fails(ranks=[0]), agree_raise():
            fail_if(wire.rank == 0)
            made.barrier()
        with fails(ranks=[2]), agree_raise(made):
            fail_if(wire.rank == 2)
        made.Free()
    assert "torch" not in sys.modules


@on_mpi
def test_freed_communicators_give_their_duplicates_back(wire):
    from collsafe._backends.mpi.control_comm import ControlComm

    freed = []
    original_free = ControlComm.free
    ControlComm.free = lambda self: freed.append(original_free(self))
    for _ in range(50):
        made = wire.target.Dup()
        with agree_raise(made):
            made.barrier()
        made.Free()
    until(lambda: len(freed) == 50)


@on_mpi
def test_sends_and_receives_of_a_failed_block_are_taken_back(wire):
    import numpy as np
    from mpi4py import MPI

    comm = wire.target
    large = np.zeros(1 << 20)  # Too large for MPI to buffer, so that a send of it waits.
    left = (wire.rank - 1) % 3
    right = (wire.rank + 1) % 3
    for call in (
        lambda: comm.Send(large, 1),
        lambda: comm.ssend("stale", 1),
        lambda: comm.Isend(large, 1).Wait(),
        lambda: [comm.isend("stale", 1) for _ in range(300)],
        lambda: comm.Recv(large, source=1),
        lambda: comm.recv(),
        lambda: comm.Probe(1),
        lambda: comm.mprobe(1),
        lambda: comm.irecv(source=1).wait(),
        lambda: comm.Irecv(large),
        lambda: until(comm.iprobe),
        lambda: until(comm.Irecv(large).Test),
        lambda: comm.sendrecv("stale", right, source=left),
        lambda: comm.Sendrecv(large, right, recvbuf=large.copy(), source=left),
    ):
        with fails(ranks=[1]), agree_raise():
            fail_if(wire.rank == 1)
            call()
        with agree_raise():
            status = MPI.Status()
            assert comm.sendrecv(wire.rank, right, status=status) == left == status.source
            comm.send("nowhere", MPI.PROC_NULL)


@on_mpi
def test_a_message_from_before_the_block_is_kept_or_its_loss_is_told(wire):
    comm = wire.target
    if wire.rank == 0:
        comm.send("early", 1, tag=1)
        comm.send("early", 1, tag=2)
    with fails(ranks=[1]), agree_raise():
        fail_if(wire.rank == 1)
        comm.send("stale", 1, tag=3)
    if wire.rank == 1:
        assert comm.recv(source=0, tag=1) == "early"
    with fails(RankError, ranks=[1], recoverable=False) as caught, agree_raise():
        fail_if(wire.rank == 1)
        comm.send("stale", 1, tag=2)
    assert "rank 0 sent with tag 2 before the block" in str(caught.error)


@on_mpi
def test_a_non_blocking_collective_does_not_wait_and_cannot_be_taken_back(wire):
    comm = wire.target
    with agree_raise():
        if wire.rank == 1:
            comm.recv(source=0)
        request = comm.Ibarrier()
        if wire.rank == 0:
            comm.send(None, 1)
        request.Wait()
    with fails(RankError, ranks=[1], recoverable=False), agree_raise():
        comm.barrier()
        if wire.rank == 1:
            comm.recv(source=0)
            raise ValueError
        request = comm.Ibarrier()
        if wire.rank == 0:
            comm.send(None, 1)
        request.Wait()


@on_mpi
def test_different_collectives_are_a_divergence_before_they_are_issued(wire):
    import numpy as np

    comm = wire.target
    is_odd_one_out = wire.rank == 2
    for call, told in (
        (
            lambda: comm.barrier() if is_odd_one_out else comm.allreduce(1),
            "rank 2: waiting in barrier()",
        ),
        (lambda: comm.bcast(1, root=is_odd_one_out), "rank 2: waiting in bcast(root=1)"),
        (
            lambda: comm.Bcast(np.zeros(1 + is_odd_one_out)),
            "rank 2: waiting in Bcast(16 bytes, root=0)",
        ),
    ):
        with fails(DivergenceError, ranks=[2]) as caught, agree_raise(strict=True):
            call()
        assert told in str(caught.error)
    with fails(DivergenceError, ranks=[2]), agree_raise(name=str(is_odd_one_out)):
        pass
    still_works(wire)


@on_mpi
def test_a_receive_that_nobody_will_answer_is_diagnosed(wire):
    with pytest.raises(DivergenceError, match=r"rank 0: waiting in recv\(rank 1\)"), agree_raise():
        if wire.rank == 0:
            wire.target.recv(source=1)


@on_mpi
def test_peers_that_keep_talking_unguarded_are_not_aborted(wire):
    from mpi4py import MPI

    plain = MPI.COMM_WORLD.Split(wire.rank == 1)
    with fails(ranks=[1]), agree_raise():
        fail_if(wire.rank == 1)
        deadline = time.monotonic() + 4.5
        while not plain.allreduce(time.monotonic() > deadline):
            time.sleep(0.05 * wire.rank)


@on_mpi
def test_a_signal_during_a_vote_does_not_split_the_ranks(wire):
    trace = Trace()
    handled = []

    def on_ctrl_c(*_):
        handled.append(True)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, on_ctrl_c)

    def interrupt_the_wait():
        until(lambda: trace.of(Waiting))
        signal.raise_signal(signal.SIGINT)
        until(lambda: handled)
        wire.target.send(None, 1)

    with pytest.raises(KeyboardInterrupt), agree_raise():
        if wire.rank == 0:
            threading.Thread(target=interrupt_the_wait).start()
        if wire.rank == 1:
            wire.target.recv(source=0)
        wire.sum(1)
    still_works(wire)


@on_mpi
def test_a_failure_that_passes_a_collective_in_finally_stays_the_cause(wire):
    with fails(ranks=[1]), agree_raise():
        made = wire.target.Dup()
        try:
            fail_if(wire.rank == 1)
            made.allreduce(1)
        finally:
            made.Free()
    still_works(wire)


@on_mpi
def test_a_receive_from_before_the_block_can_be_waited_for_and_gets_no_marker(wire):
    comm = wire.target
    buffer = bytearray(64)
    request = comm.Irecv(buffer, source=1, tag=5)
    with fails(ranks=[1]), agree_raise():
        fail_if(wire.rank == 1)
        request.Wait()
    with fails(RankError, ranks=[1], recoverable=False) as caught, agree_raise():
        if wire.rank == 1:
            comm.Send(b"stale", 0, tag=5)
            raise ValueError
    assert "a receive from before the block" in str(caught.error)


@on_mpi
def test_other_spellings_and_other_threads_are_no_divergence(wire):
    from mpi4py import MPI

    comm = wire.target
    buffer = bytearray(8)
    spellings_of_buffer = [buffer, [buffer, MPI.BYTE], [buffer, 8, MPI.BYTE]]
    aside = comm.Dup()
    sums = []
    with agree_raise(strict=True):
        if wire.rank == 0:
            comm.Barrier()
        else:
            comm.barrier()
        comm.Bcast(spellings_of_buffer[wire.rank])
        thread = threading.Thread(target=lambda: sums.append(aside.Dup().allreduce(1)))
        thread.start()
        thread.join(30)
    assert sums == [3]


@on_mpi
def test_watching_a_thread_does_not_keep_its_variables_alive(wire):
    large = threading.Event()
    reference = weakref.ref(large)
    time.sleep(1.2)  # Long enough for a look at what kind of call this is.
    del large
    assert reference() is None


@on_mpi
def test_bad_targets_are_refused(wire):
    from mpi4py import MPI

    part = MPI.COMM_WORLD.Split(wire.rank == 0)
    between = part.Create_intercomm(0, MPI.COMM_WORLD, int(wire.rank == 0))
    with pytest.raises(TypeError, match="Merge"), agree_raise(between):
        pass
    with pytest.raises(ValueError, match="COMM_NULL"), agree_raise(MPI.COMM_NULL):
        pass
    with pytest.raises(TypeError, match="plain mpi4py"):
        collsafe.guard(importlib.import_module("mpi4py.util.pkl5").Intracomm(part))
    with pytest.raises(TypeError, match="no options"):
        collsafe.guard(MPI.COMM_WORLD, skip=ValueError)
    with fails(ranks=[wire.rank]), agree_raise(MPI.COMM_SELF):
        raise ValueError


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    "call",
    [
        "comm.Barrier()",
        "wait = comm.recv; wait(source=1)",
        "MPI.Request.Waitall([guarded.Irecv(bytearray(1), 1)])",
    ],
)
def test_a_peer_that_cannot_be_released_has_the_job_aborted(mpiexec, call):
    result = mpiexec(
        f"""
        guarded = collsafe.guard(comm)
        try:
            with collsafe.agree_raise(comm):
                if rank == 1:
                    raise ValueError("the real cause")
                if rank == 2:
                    {call}
        except collsafe.RankError as error:
            open(f"handled{{rank}}", "w").close()
            print(f"recoverable={{error.recoverable}}", flush=True)
        """,
        COLLSAFE_GRACE=600,
    )
    assert result.returncode == ABORTED, result.stderr
    assert "ValueError: the real cause" in result.stderr
    assert "nothing can release rank 2" in result.stderr
    assert result.stdout.count("recoverable=False") == 2


def test_a_collective_that_raises_on_one_rank_ends_the_job(mpiexec):
    result = mpiexec("with collsafe.agree_raise():\n    collsafe.guard(comm).bcast(lambda: 0)")
    assert result.returncode != 0
    assert "rank 0 raised PicklingError" in result.stderr


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
def test_a_healthy_job_ends_quietly_and_waits_for_a_slow_rank(mpiexec, ending):
    result = mpiexec(
        f"""
        with collsafe.agree_raise(comm.Split(rank % 2)), collsafe.agree_raise(comm):
            pass
        time.sleep(3 * (rank == 0))
        print("finished", flush=True)
        {ending}
        """,
        COLLSAFE_TIMEOUT=1.5,
    )
    assert (result.returncode, result.stdout.count("finished"), result.stderr) == (0, 3, "")


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    "peers", ["comm.Barrier()", "collsafe.any_rank(True)", "guarded.Barrier()"]
)
def test_an_error_between_blocks_does_not_hang_in_finalize(mpiexec, peers):
    result = mpiexec(f"guarded = collsafe.guard(comm)\n1 / (rank - 1)\n{peers}")
    assert result.returncode == ABORTED
    _, _, collsafes_report = result.stderr.partition("collsafe: ")
    assert "ZeroDivisionError" in collsafes_report


@pytest.mark.parametrize(("before", "status"), [((), ABORTED), (("-m", "mpi4py"), 3)])
def test_a_failing_exit_does_not_hang_in_finalize(mpiexec, before, status):
    result = mpiexec("collsafe.any_rank(True)\nrank == 1 and sys.exit(3)\ncomm.Barrier()", *before)
    assert result.returncode == status


def test_the_programs_exit_hooks_can_still_use_mpi(mpiexec):
    result = mpiexec(
        """
        import atexit
        if rank == 0:
            atexit.register(comm.send, "stop", 1)
        collsafe.any_rank(True)
        if rank == 1:
            print(comm.recv())
        """,
        ranks=2,
        COLLSAFE_TIMEOUT=5,
    )
    assert (result.returncode, result.stdout) == (0, "stop\n")


def test_a_solver_that_outlasts_a_finished_rank_is_left_alone(mpiexec):
    solver = "import functools\nsolve = functools.partial(sorted, key=time.sleep)\n"
    result = mpiexec(
        f"{solver}collsafe.any_rank(True)\nsolve({{5 * rank: comm}})", ranks=2, COLLSAFE_TIMEOUT=1
    )
    assert result.returncode == 0, result.stderr


def test_an_uncaught_agreed_error_needs_no_abort(mpiexec):
    result = mpiexec("with collsafe.agree_raise():\n    1 / (rank - 1)")
    assert result.returncode == 1
    assert "collsafe: aborting" not in result.stderr


def test_a_rank_that_never_comes_to_the_first_block_is_a_stall(mpiexec):
    result = mpiexec("time.sleep(600 * rank)\nwith collsafe.agree_raise(timeout=1): pass", ranks=2)
    assert result.returncode == ABORTED
    assert "first use of a communicator" in result.stderr


def test_a_thread_level_that_is_too_low_is_refused(mpiexec):
    preamble = f"import mpi4py\nmpi4py.rc.thread_level = 'funneled'\n{PREAMBLE}"
    result = mpiexec("collsafe.any_rank(True)", preamble=preamble, ranks=2)
    assert result.returncode != 0
    assert "needs MPI_THREAD_MULTIPLE" in result.stderr


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("1 / (rank - 1)", "rank 1 raised ZeroDivisionError"),
        ("rank == 1 and sys.exit(3)", "rank 1 raised SystemExit"),
        ("time.sleep(600 * (rank == 1))", "rank 1 made no progress"),
    ],
)
def test_run_ends_an_unmodified_script(mpiexec, fault, told):
    result = mpiexec(
        f"comm.Barrier()\n{fault}\ncomm.Barrier()",
        "-m",
        "collsafe",
        "run",
        "--timeout=2",
        COLLSAFE_GRACE=2,
    )
    assert result.returncode == ABORTED
    assert told in result.stderr


def test_faults_from_the_environment_find_their_rank(mpiexec):
    result = mpiexec(
        "with collsafe.agree_raise():\n    comm.size", COLLSAFE_INJECT="value_error@exit:rank=2"
    )
    assert result.returncode == 1
    assert "rank 2 raised ValueError" in result.stderr


def test_launch_tells_a_killed_rank_from_a_hung_one():
    def wait_for_rank_one():
        from mpi4py import MPI

        collsafe.testing.site("here")
        MPI.COMM_WORLD.barrier()
        return os.getpid()

    pids = launch(wait_for_rank_one, backend="mpi").values()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    hung, raised = launch(wait_for_rank_one, backend="mpi", inject="value_error@here", timeout=4)
    assert hung.status == "hung"
    assert "COMM_WORLD.barrier()" in hung.stack
    assert raised.status == "raised"

    _, killed = launch(wait_for_rank_one, backend="mpi", inject="kill@here")
    assert killed.signal == signal.SIGKILL


def test_the_marker_works_in_a_module_that_begins_mpi_as_it_is_imported(pytester):
    pytester.makepyfile(
        """
        import pytest
        from mpi4py import MPI

        RANK = MPI.COMM_WORLD.rank

        @pytest.mark.ranks(2, backend="mpi")
        def test_passes(rank, shared_tmp_path):
            assert rank == RANK and len(set(MPI.COMM_WORLD.allgather(shared_tmp_path))) == 1
            assert MPI.COMM_WORLD.size == 2

        @pytest.mark.ranks(2, backend="mpi")
        def test_fails():
            assert RANK == 0
            MPI.COMM_WORLD.barrier()
        """
    )
    result = pytester.runpytest_subprocess("--junitxml=report.xml")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*assert 1 == 0*", "*rank 0 was stopped*"])
    assert 'tests="2"' in (pytester.path / "report.xml").read_text()


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize(
    ("guard", "block", "status", "verdict"),
    [
        ("", "open(__file__)", 1, "HUNG"),
        ("collsafe.guard", "collsafe.agree_raise()", 0, "all raised"),
    ],
    ids=["unguarded", "guarded"],
)
def test_the_drill(tmp_path, guard, block, status, verdict):
    script = tmp_path / "job.py"
    script.write_text(f"{PREAMBLE}comm = {guard}(comm)\nwith {block}:\n    comm.allreduce(1.0)")
    (tmp_path / "torch.py").write_text("raise SystemExit('an MPI drill must not import torch')")
    options = ["--mpi", "--json", "--faults=oom", "--sites=before_collective:0", "--timeout=3"]
    command = [sys.executable, "-m", "collsafe", "drill", *options, script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    cases = json.loads(result.stdout)["cases"]
    assert len(cases) == 2
    # A fault that never fired would fail the drill too.
    assert {(case["result"], len(case["ranks"])) for case in cases} == {(verdict, 2)}


@pytest.mark.parametrize(("fault", "told"), [("oom", "MemoryError"), ("nan", "NonFiniteError")])
def test_faults_need_no_torch(mpiexec, fault, told):
    text = """
        comm = collsafe.guard(comm)
        try:
            with collsafe.agree_raise():
                collsafe.check_finite(comm.allgather({"loss": [1.0]}))
        except collsafe.RankError as error:
            assert "torch" not in sys.modules
            assert (comm.size, 1 in error.ranks) == (3, True)
            print(error.failures[0].type_name, flush=True)
    """
    result = mpiexec(text, COLLSAFE_INJECT=f"{fault}@before_collective:0:rank=1")
    assert (result.returncode, result.stdout.count(told)) == (0, 3), result.stderr


@needs_torch
def test_a_plain_model_that_mpi_keeps_in_step_skips_a_batch():
    def train():
        import torch
        from mpi4py import MPI

        comm = collsafe.guard(MPI.COMM_WORLD)
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        start = model.weight.sum().item()
        skipped = []
        for number in range(3):
            with collsafe.agreed(model, skip=ValueError) as step:
                model(torch.ones(2)).backward()
                comm.Allreduce(MPI.IN_PLACE, model.weight.grad.numpy())
                fail_if((comm.rank, number) == (1, 1))
                optimizer.step()
                optimizer.zero_grad()
            skipped.append(step.skipped)
        return skipped, round(start - model.weight.sum().item())

    assert launch(train, backend="mpi").values() == [([False, True, False], 8)] * 2


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize(
    "framework", ["accelerate", pytest.param("deepspeed", marks=pytest.mark.slow)]
)
def test_a_framework_job_that_mpiexec_started(mpiexec, framework, request):
    from ..multiproc.support import free_port

    if not importlib.util.find_spec(framework):
        pytest.skip("this environment lacks the framework")
    text = (request.config.rootpath / "examples" / f"with_{framework}.py").read_text()
    if framework == "deepspeed":
        # DeepSpeed's own discovery would choose an address beyond loopback.
        text = "os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE='2')\n" + text
    result = mpiexec(
        text,
        ranks=2,
        COLLSAFE_INJECT="oom@backward:rank=1,step=1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=free_port(),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS=1,
        ACCELERATE_USE_CPU="true",
        DS_ACCELERATOR="cpu",
    )
    assert result.returncode == 0, result.stderr
    assert "rank 1 raised OutOfMemoryError" in result.stderr
