"""Filler may land in the copy that FSDP1 has gathered, whatever its modules show of that copy."""

import contextlib
import functools

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import collsafe

from .. import tracing
from ..contract.wires import QUEUED, backends, launch_on, until
from .stacks import fsdp1
from .support import await_peer, signal_peers


def pause_while_views_are_shown(stack, is_summoned):
    """Run a step whose all-gather is unmatched, and stay in it until the ledger is published."""
    trace = tracing.Trace()

    def pause(*_):
        signal_peers("paused")
        until(lambda: trace.heard("Plan"))

    with contextlib.ExitStack() as contexts:
        if is_summoned:
            contexts.enter_context(FullyShardedDataParallel.summon_full_params(stack.model, False))
            pause()
        else:
            contexts.enter_context(stack.model.module[0].register_forward_hook(pause))
            stack.whole_step(1)


def skip_and_compare(options, is_summoned):
    assert dist.get_world_size() == 2
    stack, reference = fsdp1(**options), fsdp1(**options)
    for number in (0, 2):
        reference.whole_step(number)

    stack.whole_step(0)
    with collsafe.agreed(stack.model, skip=KeyError) as step:
        if dist.get_rank() == 0:
            await_peer("paused")
            raise KeyError
        pause_while_views_are_shown(stack, is_summoned)
    assert step.skipped and step.error.ranks == [0]
    stack.whole_step(2)
    assert stack.state() == reference.state()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", backends(*QUEUED))
@pytest.mark.parametrize(
    ("options", "is_summoned"),
    [
        ({"strategy": "SHARD_GRAD_OP", "use_orig_params": True}, False),
        ({"use_orig_params": True, "bf16": True}, False),
        ({}, True),
    ],
    ids=["forward", "forward-bf16", "summoned"],
)
def test_a_peer_that_shows_views_of_filler_can_skip(options, is_summoned, backend):
    launch_on(backend, functools.partial(skip_and_compare, options, is_summoned), 2).values()
