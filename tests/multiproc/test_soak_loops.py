"""The soak for a whole loop: retries, skips and padding on every kind of stack, with the journal on
and a store whose connections are reset. It takes the variables of ``test_soak.py``."""

import collections
import functools
import itertools
import logging
import os
import random

import pytest
import torch.distributed as dist

import collsafe

from .. import simdevice
from ..contract.wires import backends
from .stacks import STACKS
from .support import check_groups, launch_for_stack, loaded_cores
from .sweep import Injected, boundaries
from .test_journal import records
from .test_store_resets import KINDS, Proxy

TOTAL = int(os.environ.get("COLLSAFE_TEST_SOAK_FAULTS", 90))
SEED = os.environ.get("COLLSAFE_TEST_SOAK_SEED", "0")
NAMES = {"gloo": ["ddp", "fsdp", "fsdp1", "zero2", "zero3"], "sim": ["ddp", "fsdp", "fsdp1"]}
SAMPLED = {"gloo": ["ddp", "zero3"], "sim": ["fsdp1"]}
WARM_UP = 3
"""Healthy steps, in which the places to fail are counted."""


def train(name, seed, faults, proxy):
    """Returns the state, the real batches of each epoch that went into it, and the incidents."""
    rank, size, stack, chance = (
        dist.get_rank(),
        dist.get_world_size(),
        STACKS[name](),
        random.Random(seed),
    )
    kept, incidents, places, steps = [], [], 1000, itertools.count()
    while len(incidents) < faults:
        first, lengths = 10 * len(kept), [chance.randint(1, 6) for _ in range(size)]
        batches = collsafe.together(range(first, first + lengths[rank]))
        kept.append([])
        turns = 0
        for item in batches:
            turns += 1
            failing = 0 if next(steps) < WARM_UP else chance.choice([0, 1, 1, 2])
            resets = chance.choices(
                [None] * 30 + [*itertools.product(KINDS, ("before", "after"))], k=size
            )
            proxy.due[:] = filter(None, [resets[rank]])
            for attempt in collsafe.attempts(
                stack.target, retry=Injected, tries=2, skip=Injected, max_skips=100
            ):
                culprit, place, seen = chance.randrange(size), int(chance.random() * places), []

                def visit(
                    at, due=attempt.number <= failing and rank == culprit, place=place, seen=seen
                ):
                    seen.append(at)
                    if due and at == place:
                        raise Injected

                with attempt, boundaries(visit):
                    stack.backward(stack.forward(item) * batches.weight)
                    stack.update()
                if attempt.error:
                    assert attempt.error.ranks == [culprit], attempt.error
                    incidents.append(("skip" if attempt.number == 2 else "retry", [culprit]))
                else:
                    places = min(places, len(seen))
            assert (attempt.number, attempt.skipped) == (min(failing + 1, 2), failing == 2)
            if failing < 2 and not batches.padding:
                kept[-1].append(item)
        assert turns == max(lengths)
    proxy.due.clear()
    return stack.state(), kept, incidents


def soak(name, backend, ranks, seed, faults, journal):
    logging.disable(logging.WARNING)
    proxy = Proxy(int(os.environ["MASTER_PORT"]))
    os.environ["COLLSAFE_JOURNAL"] = str(journal)
    options = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    options["store"] = dist.TCPStore("127.0.0.1", proxy.port)
    simdevice.init(**options) if backend == "sim" else dist.init_process_group(backend, **options)
    assert dist.get_world_size() == ranks
    state, kept, incidents = train(name, seed, faults, proxy)
    reference = STACKS[name]()
    padded = 0
    for items in kept:
        batches = collsafe.together(items)
        for item in batches:
            reference.backward(reference.forward(item))
            reference.update()
            padded += batches.padding
    assert state == reference.state() and not proxy.repeated
    check_groups()
    return incidents, len(proxy.resets), padded


def jobs():
    for each in backends(*NAMES):
        for name in (NAMES if TOTAL > 100 else SAMPLED)[each.values[0]]:
            for ranks in (2, 3) if TOTAL > 100 else (3,):
                yield pytest.param(name, ranks, *each.values, marks=each.marks)


@pytest.mark.sampled(keep=2)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "ranks", "backend"), list(jobs()))
def test_no_hang_no_split_verdict_no_wrong_weight_and_no_false_alarm(
    name, ranks, backend, tmp_path
):
    if "zero" in name:
        pytest.importorskip("deepspeed")
    if backend == "sim":
        simdevice.build()
    faults = max(
        10, -(-TOTAL // (4 * len(NAMES[backend])))
    )  # Half of the total is for the other soak.
    job = functools.partial(soak, name, backend, ranks, f"{SEED}/{name}/{ranks}", faults, tmp_path)
    with loaded_cores(TOTAL > 100):
        incidents, resets, padded = zip(
            *launch_for_stack(name, job, ranks, backend=None, timeout=120 + faults).values(),
            strict=True,
        )
    assert (
        incidents == (incidents[0],) * ranks
        and len(incidents[0]) >= faults
        and sum(resets)
        and sum(padded)
    )
    written = collections.Counter((each["kind"], *each["ranks"]) for each in records(tmp_path))
    assert written == collections.Counter((kind, *culprits) for kind, culprits in incidents[0])
    print(f"{len(incidents[0])} faults, {sum(resets)} resets, {sum(padded)} padded batches")
