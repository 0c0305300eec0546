"""A signal that a loop holds when the job ends must not cut off the error or the rescue."""

import os
import signal

import pytest
import torch.distributed as dist

import collsafe
from collsafe.testing import launch

from .support import await_peer, ddp, signal_peers


@pytest.mark.parametrize("is_lost_in_body", [False, True])
def test_a_warning_signal_does_not_kill_a_rank_before_its_rescue(is_lost_in_body):
    def body():
        assert dist.get_world_size() == 2
        model, saves = ddp(), []
        with pytest.raises(collsafe.RankLostError), collsafe.rescue(saves.append, model):
            for _ in collsafe.together(range(3), stop_on=signal.SIGUSR1):
                if dist.get_rank() == 1:
                    await_peer("warned")
                    os.kill(os.getpid(), signal.SIGKILL)
                signal.raise_signal(signal.SIGUSR1)
                signal_peers("warned")
                if is_lost_in_body:
                    with collsafe.agree_raise():
                        dist.barrier()
        return len(saves)

    survivor, victim = outcomes = launch(body, 2)
    assert (survivor.status, victim.status) == ("returned", "killed"), outcomes.values()
    assert survivor.value == 1
