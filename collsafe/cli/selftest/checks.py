"""The checks. Every rank of a job calls one, as in ``checks.ddp_skip(TorchJob(device, size=2))``.

Each check returns a line on what it saw, or raises ``CheckFailed`` or ``NotApplicable``, and does
the same on all ranks. The function's name is the name of its row in the report.

``training`` is imported inside the checks, since it imports torch, which a job on mpi4py may lack.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from unittest import mock

from collsafe import DivergenceError, RankError, RankLostError, StallError, agree_raise
from collsafe._protocol.text import printable
from collsafe._runtime import processes
from collsafe._settings import log
from collsafe.cli import killed_rank as killing
from collsafe.cli.selftest.job import Job, Topic
from collsafe.cli.selftest.verdicts import (
    CheckFailed,
    NotApplicable,
    alike,
    blames_culprit,
    check,
    require,
    require_applicable,
    survivable,
)

__plays_user__ = True

_PLANNED_MESSAGE = "planned by collsafe selftest"
_NEEDS_TORCH = "it needs torch's process group, and this job is on mpi4py"
_STALL = 3.0
"""The timeout of the block in which a rank gets stuck, in seconds."""
_MAX_SILENCE_SECONDS = 15.0
"""The longest timeout of the block in which a rank is lost, if only a timeout can show the loss."""
_NAP_SECONDS = 0.05
_SECOND_JOB_TIMEOUTS = 1.8
"""How many of a block's timeouts a second job may take. At 2, the warden would end this rank."""


@check
def usable(job: Job) -> str:
    """Whether further checks can run. The decorator does all the work."""
    return "an all-reduce in a block is right"


@check
def healthy(job: Job) -> str:
    """With no fault, collsafe changes no bit."""
    if job.device is None:
        fraction = 1 / (job.rank + 3)
        outside = job.sum(fraction)
        with agree_raise(job.target, timeout=job.block_timeout):
            inside = job.sum(fraction)
        require(inside == outside, f"a sum is {inside} in a block and {outside} outside")
        return "a sum is bit-identical in a block and outside"

    from collsafe.cli.selftest import training

    digest = training.compare_healthy(job)
    return f"DDP's weights are bit-identical with and without collsafe ({digest})"


@survivable
def error_in_collective(job: Job) -> str:
    """The culprit's error reaches peers that are already waiting for it in a collective."""
    ran_on = False
    with (
        blames_culprit(job, ValueError, must_say=_PLANNED_MESSAGE),
        agree_raise(job.target, timeout=job.block_timeout),
    ):
        if job.rank == job.culprit:
            job.gather(Topic.MEETING)  # Wait until every peer has issued its collective.
            raise ValueError(_PLANNED_MESSAGE)
        job.sum(1, issued=lambda: job.gather(Topic.MEETING))
        job.sum(1)  # On a device, the first sum may return before news of the error has come.
        ran_on = True
    require(not ran_on, "this rank ran on past collectives that a peer never joined")
    return f"all raised rank {job.culprit}'s ValueError"


@check
def ddp_skip(job: Job) -> str:
    """Under DDP, a step that fails in backward is skipped exactly."""
    if job.device is None:
        raise NotApplicable(_NEEDS_TORCH)
    from collsafe.cli.selftest import training

    digest = training.compare_skip(job, training.with_ddp, training.raise_oom)
    return f"after an error in backward, the weights equal a run's without that batch ({digest})"


@check
def fsdp2_skip(job: Job) -> str:
    """Under FSDP2, a step that fails in backward is skipped exactly."""
    if job.device is None:
        raise NotApplicable(_NEEDS_TORCH)
    from collsafe.cli.selftest import training

    # The line has no digest, since it must be the same on all ranks and their shards differ.
    training.compare_skip(job, training.with_fsdp2, training.raise_oom)
    return "after an error in backward, the shards equal a run's without that batch"


@check
def fsdp1_skip(job: Job) -> str:
    """Under FSDP1, a step that fails in backward is skipped exactly."""
    if job.device is None:
        raise NotApplicable(_NEEDS_TORCH)
    from collsafe.cli.selftest import training

    training.compare_skip(job, training.with_fsdp1, training.raise_oom)
    return "after an error in backward, the shards equal a run's without that batch"


@check
def deepspeed_skip(job: Job) -> str:
    """At each stage of DeepSpeed's ZeRO, a step that fails in backward is skipped exactly."""
    if job.device is None:
        raise NotApplicable(_NEEDS_TORCH)
    from collsafe.cli.selftest import training

    require_applicable(job, training.deepspeed_obstacle(job.device))
    # This check is how a user finds out whether to allow an untested version.
    with mock.patch.dict(os.environ, COLLSAFE_ALLOW_UNTESTED="1"):
        for stage in (1, 2, 3):
            with_zero = functools.partial(training.with_zero, stage=stage)
            training.compare_skip(job, with_zero, training.raise_oom)
    version = sys.modules["deepspeed"].__version__
    return f"the same holds for ZeRO 1, 2 and 3 of DeepSpeed {version}"


@check
def real_oom(job: Job) -> str:
    """As ``ddp_skip``, with an error that the device's allocator raises by itself."""
    if job.device is None or job.device.type == "cpu":
        raise NotApplicable(
            "it needs an accelerator: a host that runs out of memory kills the process"
        )
    from collsafe.cli.selftest import training

    require_applicable(job, training.oom_obstacle(job.device))
    digest = training.compare_skip(job, training.with_ddp, training.allocate_too_much)
    return f"the allocator's own error in backward was skipped exactly ({digest})"


@survivable
def divergence(job: Job) -> str:
    """A rank that leaves out a collective is named."""
    # The error has to name the collective, which is all_reduce in torch and allreduce in mpi4py.
    with (
        blames_culprit(job, DivergenceError, must_say="reduce("),
        agree_raise(job.target, timeout=job.block_timeout),
    ):
        if job.rank != job.culprit:
            job.sum(1)
    return f"all named rank {job.culprit}, which left out a collective"


@check
def killed_rank(job: Job) -> str:
    """Under ``--respawn``, a rank that is killed in backward is replaced exactly.

    Each rank starts its like in a second job, on the same device. This job only waits for that one.
    """
    if job.device is None:
        raise NotApplicable(_NEEDS_TORCH)
    require_applicable(job, killing.obstacle())
    from collsafe.cli.killed_rank import launching

    store = launching.host_store(os.environ["MASTER_ADDR"]) if job.rank == 0 else None
    address = "" if store is None else f"{store.host} {store.port}"
    host, port = max(job.gather(Topic.MEETING, address)).split()
    plan = launching.Plan(host, int(port), job.size, job.backend)
    ending = launching.run(plan, {job.rank: job.device}, _SECOND_JOB_TIMEOUTS * job.block_timeout)

    require_applicable(job, ending.obstacle)  # It also keeps the store until all are done.
    if ending.problem is not None:
        output = printable(ending.outputs[job.rank])
        log.error("collsafe selftest: rank %d of the second job wrote:\n%s", job.rank, output)
        raise CheckFailed(ending.problem)
    digest = ending.results[job.rank].digest
    return f"rank {job.culprit} was replaced, and the weights equal an undisturbed run's ({digest})"


@check
def stall(job: Job) -> str:
    """A rank that is stuck is named, with its stack. The job cannot go on afterwards."""
    if job.device is None:
        raise NotApplicable(
            "on mpi4py collsafe aborts a stalled job, so no exit status could say that it passed"
        )
    with (
        blames_culprit(job, StallError, must_say=_stay_stuck.__name__, recoverable=False),
        agree_raise(timeout=_STALL),
    ):
        if job.rank == job.culprit:
            _stay_stuck(_STALL + job.block_timeout)
        job.sum(1)
    return f"all raised StallError with rank {job.culprit}'s stack"


def _stay_stuck(seconds: float) -> None:
    # Sleep in short naps, since collsafe can raise in this thread only between two naps.
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(_NAP_SECONDS)


@check
def lost_rank(job: Job) -> str:
    """The culprit's process ends, and the others name it. The job cannot go on afterwards."""
    if job.device is None:
        raise NotApplicable("on mpi4py, mpiexec ends the job before a loss can be reported")

    error_type: type[RankError]
    if _loss_can_be_seen(job):
        error_type = RankLostError
        timeout = job.block_timeout
    else:
        error_type = StallError
        timeout = min(job.block_timeout, _MAX_SILENCE_SECONDS)

    try:
        with (
            blames_culprit(job, error_type, must_say=f"rank {job.culprit}", recoverable=False),
            agree_raise(timeout=timeout),
        ):
            job.gather(Topic.MEETING)  # Wait until every peer is in the block.
            if job.rank == job.culprit:
                # Exit as abruptly as in a crash. The status is 0, since at any other status the
                # launcher would end the surviving ranks.
                os._exit(0)
            job.sum(1)
    finally:
        # This is outside the block, since an error can be raised at any line inside it.
        job.alive.remove(job.culprit)
    return f"the others raised {error_type.__name__} and named rank {job.culprit}"


def _loss_can_be_seen(job: Job) -> bool:
    """Whether any rank can tell that the culprit is gone. Every rank must call it.

    A rank on the culprit's machine sees the process end. On Gloo, the culprit's connections close.
    If neither applies, the other ranks can only time out.
    """
    ranks_by_machine = job.gather(Topic.MEETING, processes.machine())
    for machine, ranks in ranks_by_machine.items():
        if machine and job.culprit in ranks and len(ranks) > 1:
            return True
    return job.backend == "gloo"


@alike
def teardown(job: Job) -> str:
    """The backend shuts down. An operation that a failure has left open can hang here."""
    return job.destroy()


USUAL = (
    healthy,
    error_in_collective,
    ddp_skip,
    fsdp2_skip,
    fsdp1_skip,
    deepspeed_skip,
    real_oom,
    divergence,
    killed_rank,
)
"""The checks of every run, in order. ``teardown`` comes last of all."""
ENDING = (stall, lost_rank)
"""Each of these checks ends the job, so it runs only on request."""
