"""A rank can ask the workers of its loaders where they are."""

import os
import signal
import time

import pytest
import torch

from collsafe._runtime import worker_stacks

from ..contract.wires import until


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        while index == 1:
            time.sleep(0.01)
        return os.getpid()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_each_worker_tells_its_own_stack_and_a_silent_one_holds_nobody_up(start):
    worker_stacks.install()
    loader = torch.utils.data.DataLoader(Stuck(), num_workers=2, multiprocessing_context=start)
    batches = iter(loader)
    idle_pid = next(batches).item()
    next_line = "time.sleep(0.01)"
    until(lambda: next_line in worker_stacks.collect(5)[1].stack)
    until(lambda: "index_queue.get" in worker_stacks.collect(5)[0].stack)

    idle, stuck = worker_stacks.collect(5)
    assert idle.worker == (0, idle_pid) and idle.site == ""
    assert stuck.site.startswith("test_worker_stacks.py:")
    assert "iter(loader)" not in idle.stack + stuck.stack

    os.kill(idle_pid, signal.SIGSTOP)
    os.waitid(os.P_PID, idle_pid, os.WSTOPPED)
    idle, stuck = worker_stacks.collect(0.5)
    os.kill(idle_pid, signal.SIGCONT)
    assert idle.stack == "" and "__getitem__" in stuck.stack

    os.kill(stuck.worker.pid, signal.SIGTERM)  # From its parent, this is an orderly end.
    del batches
    assert worker_stacks.collect() == []
