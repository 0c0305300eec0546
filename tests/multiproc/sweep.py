"""A loop that fails at a chosen collective, compared with a run that never saw the batch."""

import contextlib
import functools
import itertools
import logging
import os
import random
import sys
from dataclasses import dataclass

import torch.distributed as dist

import collsafe

from ..tracing import at_collectives
from .stacks import STACKS

FULL = bool(os.environ.get("COLLSAFE_TEST_FULL_SWEEP"))
SAMPLE = sys.maxsize if FULL else int(os.environ.get("COLLSAFE_TEST_SAMPLE") or 0)
BATCHES = range(7)


class Injected(Exception):
    pass


@dataclass(frozen=True)
class Case:
    rank: int
    batch: int
    boundary: int
    """0 is the block's start. 2k+1 is just before its collective k, and 2k+2 just after."""


def _in_update():
    frame = sys._getframe()
    while frame and frame.f_code.co_name not in ("_take_model_step", "_aggregate_total_loss"):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def boundaries(visit):
    """Calls ``visit`` with the number of each boundary, up to the update."""
    numbers = itertools.count()

    def at_boundary(collective):
        if not _in_update():
            visit(next(numbers))

    with at_collectives(at_boundary, at_boundary):
        visit(next(numbers))
        yield


def train(make, scope, batches, case=None):
    """Returns the final state, the batches that went into it, and how many boundaries each had."""
    stack, used, counts, pending = make(), [], {}, 0
    for number in batches:

        def visit(boundary, number=number):
            counts[number] = boundary + 1
            if case == Case(dist.get_rank(), number, boundary):
                raise Injected

        stack.load(number)
        block = collsafe.agreed(stack.target, skip=(Injected, *stack.also_skips))
        if scope == "step":
            with block as step, boundaries(visit):
                stack.whole_step(number)
        else:
            with stack.micro_batch():
                with block as step, boundaries(visit):
                    loss = stack.forward(number)
                if not step.skipped:
                    stack.backward(loss)
                    stack.update()
        assert step.skipped == (case is not None and case.batch == number), (case, step)
        if step.skipped:
            assert step.error.ranks == [case.rank]
            assert scope == "step" or not step.gradients_dropped
            stack.skipped(step)
            if step.gradients_dropped:
                del used[len(used) - pending :]
                pending = 0
        else:
            used.append(number)
            pending = (pending + 1) % stack.window
    state = stack.state()
    stack.close()
    return state, used, counts


def train_unguarded(make, batches):
    stack = make()
    for number in batches:
        stack.load(number)
        stack.whole_step(number)
    return stack.state()


def sweep(name, scope, size):
    assert dist.get_world_size() == size
    logging.disable(logging.WARNING)
    make = STACKS[name]
    reference = functools.cache(lambda used: train_unguarded(make, used))
    state, used, counts = train(make, scope, BATCHES)
    assert state == reference(tuple(used)), "a healthy run differs"
    failing = range(5) if make().window > 1 else (0, 1, 3)
    dist.all_gather_object(by_rank := [None] * size, counts)  # The stages of a pipeline differ.
    cases = [
        Case(rank, n, at)
        for rank in (0, size - 1)
        for n in failing
        for at in range(by_rank[rank][n])
    ]
    if not FULL:
        # DDP rebuilds its buckets at the start of step 1, which is where it is hardest to put back.
        rebuilding = [
            case for case in cases if name == "ddp" and case.batch == 1 and case.boundary < 6
        ]
        count = SAMPLE or 2
        cases = rebuilding + random.Random(name).sample(cases, min(len(cases), count))
    for case in cases:
        state, used, _ = train(make, scope, BATCHES, case)
        assert state == reference(tuple(used)), case
        assert state != reference(tuple(BATCHES)), (
            "the batch made no difference, so this shows nothing"
        )
