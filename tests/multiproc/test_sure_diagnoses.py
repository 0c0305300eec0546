"""The diagnoses leave sound jobs alone, and give no advice that they are unsure of."""

import math
import os
import signal

import pytest
import torch

import collsafe
from collsafe import DivergenceError, _settings
from collsafe._backends.c10d import meetings
from collsafe._runtime import orphans, processes

from .support import ddp, fails, run_bare, write_script


@pytest.mark.parametrize(
    ("timeout", "limit"), [(_settings.DefaultTimeout(1800), math.inf), (300.0, 300.0)]
)
def test_only_a_chosen_timeout_limits_the_start(timeout, limit):
    assert meetings._describe({"rank": 0, "world_size": 2}, timeout).timeout == limit


# A line of processes from the rank upwards. Each says whether it was started with torchrun's
# variable, and whether it has loaded torch.
RANK = NESTED_TORCHRUN = (True, True)
WRAPPER = (True, False)
TORCHRUN = SETS_IT_ITSELF = (False, True)
SHELL = (False, False)


@pytest.mark.parametrize(
    ("line", "launcher"),
    [
        ([RANK, TORCHRUN, SHELL], 1),
        ([RANK, WRAPPER, TORCHRUN, SHELL], 2),
        ([RANK, SHELL, TORCHRUN], None),
        ([SETS_IT_ITSELF, TORCHRUN], None),
        ([RANK, NESTED_TORCHRUN, RANK, TORCHRUN], None),
    ],
)
def test_only_a_real_launcher_is_missed(line, launcher, monkeypatch):
    own = os.getpid()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setattr(processes, "parent", lambda pid: pid + 1)
    monkeypatch.setattr(processes, "start_time", lambda pid: "1")
    monkeypatch.setattr(orphans, "was_started_with", lambda pid, _: line[pid - own][0])
    monkeypatch.setattr(orphans, "has_loaded_torch", lambda pid: line[pid - own][1])
    found = orphans.launcher.__wrapped__()
    assert (found and found.pid - own) == launcher


SIGNALLED = """
    import signal, time, torch.distributed as dist
    dist.init_process_group("gloo")
    assert dist.get_world_size() == 2
    dist.barrier()
    if dist.get_rank():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001)  # This cuts the handler's sleep short.
        signal.raise_signal(signal.SIGABRT)
        time.sleep(3)
        print("outlived it", flush=True)
    dist.barrier()
"""


@pytest.mark.slow
def test_a_sigabrt_that_is_only_sent_is_not_swallowed(tmp_path):
    _, aborted = run_bare("-m", "collsafe", "run", write_script(tmp_path, SIGNALLED))
    assert aborted.returncode in (-signal.SIGABRT, 128 + signal.SIGABRT) and not aborted.stdout


@pytest.mark.ranks(2)
def test_a_backward_pass_that_may_have_raised_is_not_put_down_to_unused_parameters(rank):
    def run_out_of_memory(gradient):
        raise MemoryError

    model = ddp(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
    if rank:
        model.module[0].weight.register_hook(run_out_of_memory)
    with fails(DivergenceError, ranks=[1]) as caught, collsafe.agree_raise(timeout=math.inf):
        try:  # noqa: SIM105
            model(torch.ones(2, 4)).sum().backward()
        except MemoryError:
            pass
    assert "got no gradient on rank 1" in str(caught.error)
    assert "What to do: if rank 1 caught an exception in the `try` at" in str(caught.error)
