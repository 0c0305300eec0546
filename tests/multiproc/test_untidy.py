"""Whatever a step is made of: either all state is that of a run without the batch, or the error is
unrecoverable.

``COLLSAFE_TEST_SOAK_FAULTS`` sets how many steps fail, and ``COLLSAFE_TEST_SOAK_SEED`` which.
"""

import collections
import functools
import logging
import os
import random

import pytest
import torch.distributed as dist

import collsafe

from ..contract.wires import QUEUED, backends, launch_on
from .support import check_groups, start_anew
from .untidy import STEPS, Job, Recipe, before_each_collective

CASES = int(os.environ.get("COLLSAFE_TEST_SOAK_FAULTS", 150)) // 10
SEED = os.environ.get("COLLSAFE_TEST_SOAK_SEED", "0")
WRAPPERS = ["ddp", "ddp", "raw", "fsdp"]


def unguarded(recipe, left_out):
    """Also, for each place where the left-out step can fail, whether it comes after an update."""
    places, job = [], Job(recipe)
    for number in range(left_out):
        job.step(number)
    with before_each_collective(lambda: places.append(False)):
        job.step(left_out, lambda late=False: places.append(late))
    job = Job(recipe)
    for number in range(STEPS):
        if number != left_out:
            job.step(number)
    return job.state(), places


def try_one(seed):
    chance = random.Random(seed)
    recipe, culprit, bad = (
        Recipe.draw(chance, WRAPPERS),
        chance.randrange(dist.get_world_size()),
        chance.randrange(3),
    )
    expected, places = unguarded(recipe, bad)
    place, visits, job = chance.randrange(len(places)), [], Job(recipe)
    case = f"seed {seed!r}: rank {culprit} fails at place {place} of step {bad} in {recipe}"

    def visit(late=False):
        visits.append(late)
        if (dist.get_rank(), number, len(visits)) == (culprit, bad, place + 1):
            raise MemoryError(case)

    for number in range(STEPS):
        visits.clear()
        try:
            with (
                collsafe.agreed(
                    job.target, skip=MemoryError, timeout=30, restore=job.restore
                ) as step,
                before_each_collective(visit),
            ):
                job.step(number, visit)
        except collsafe.RankError as error:
            assert (number, error.ranks) == (bad, [culprit]), f"{case}\n{error}"
            if error.recoverable:
                assert error.updated and places[place], f"{case}\n{error}"
                return "updated"
            assert recipe.update != "optimizer", f"it should have been skipped: {error}"
            start_anew()
            return "refused"
        assert step.skipped == (number == bad), case
    assert not places[place], f"an update was taken, and yet the step counts as skipped: {case}"
    for found, wanted, what in zip(
        job.state(), expected, ("tensors", "gradients", "generators"), strict=True
    ):
        assert found == wanted, f"the {what} differ: {case}"
    return "skipped"


def try_many(seed, size):
    assert dist.get_world_size() == size
    logging.disable(logging.WARNING)
    outcomes = [try_one(f"{seed}/{number}") for number in range(CASES)]
    check_groups()
    return outcomes


@pytest.mark.parametrize("backend", backends("gloo", *QUEUED))
@pytest.mark.parametrize("size", [2] if CASES < 100 else [2, 3])
def test_a_verdict_is_true_for_any_step(backend, size):
    job = functools.partial(try_many, f"{SEED}/{backend}/{size}", size)
    found = launch_on(backend, job, size, timeout=100 + 5 * CASES).values()
    assert found == [found[0]] * size
    counts = collections.Counter(found[0])
    print(counts)
    assert counts["skipped"] > CASES / 2 and counts["refused"]
