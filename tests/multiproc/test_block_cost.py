"""The cost of an empty block is held by a count of calls, which does not change with the load."""

import gc

import pytest
import torch
import torch.distributed as dist

from benchmarks import block_calls

MOST_CALLS = {"agreed": 200, "agree_raise": 75}
"""A twentieth above what ``python -m benchmarks block_calls`` gives. Raise them only on purpose."""


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", block_calls.BLOCKS)
def test_an_empty_block_makes_no_more_calls_than_it_did(name):
    assert dist.get_world_size() == 2
    gc.collect()  # A model that is left from an earlier test would be saved too.
    calls = block_calls.count_calls(name)
    assert calls["_store"]
    # The rank that waits in a vote makes more calls than the one that comes last.
    fewest = torch.tensor(calls.total())
    dist.all_reduce(fewest, dist.ReduceOp.MIN)
    assert fewest <= MOST_CALLS[name], calls
