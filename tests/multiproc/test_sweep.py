"""After a skip, weights and optimizer state are bit-identical to those of a run that never saw the batch.

By default this takes a seeded sample of the failure points. ``tox -e sweep`` takes them all.
"""

import contextlib
import functools
import logging
import os
import random

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from .sweep import STACKS, Case, train, train_unguarded

with contextlib.suppress(ImportError):
    import deepspeed  # noqa: F401  Here, so that the ranks are forked with it loaded.

FULL = bool(os.environ.get("COLLSAFE_FULL_SWEEP"))
BATCHES = range(7)


def shapes():
    for index, name in enumerate(STACKS):
        for scope in ("step",) if "closure" in name else ("step", "forward"):
            # With three ranks the order of a sum depends on the bucket layout, so that is the harder case.
            for size in (4,) if "2d" in name else (2, 3) if FULL else (2 + (scope == "step" or index % 2),):
                marks = [pytest.mark.ranks(size, timeout=3000 if FULL else 200)]
                if "fsdp" in name and not hasattr(FSDPModule, "reset_iter_state"):
                    marks.append(pytest.mark.skip(reason="unrecoverable in this torch, as test_steps.py shows"))
                yield pytest.param(name, scope, size, marks=marks, id=f"{name}-{scope}-{size}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "scope", "size"), list(shapes()))
def test_a_skipped_batch_leaves_no_trace(name, scope, size):
    assert dist.get_world_size() == size
    if "zero" in name:
        pytest.importorskip("deepspeed")
    logging.disable(logging.WARNING)
    make = STACKS[name]
    reference = functools.cache(lambda used: train_unguarded(make, used))
    state, used, counts = train(make, scope, BATCHES)
    assert state == reference(tuple(used)), "a healthy run differs"
    failing = range(5) if make().window > 1 else (0, 1, 3)
    cases = [Case(rank, number, at) for rank in (0, size - 1) for number in failing for at in range(counts[number])]
    if not FULL:
        # DDP rebuilds its buckets at the start of step 1, which is where it is hardest to put back.
        rebuilding = [case for case in cases if name == "ddp" and case.batch == 1 and case.boundary < 6]
        cases = rebuilding + random.Random(name).sample(cases, min(len(cases), 3 if "zero" in name else 5))
    for case in cases:
        state, used, _ = train(make, scope, BATCHES, case)
        assert state == reference(tuple(used)), case
        assert state != reference(tuple(BATCHES)), "the batch made no difference, so this shows nothing"
