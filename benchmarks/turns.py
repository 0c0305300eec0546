"""Two jobs take a step in turn, so that the machine's drift hits both alike.

One of them has never had a tap.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .figures import free_port

WAIT = 300


class Turn:
    """Around each step of a rank."""

    def __init__(self, barrier: Any, times: Any, clock: Callable[[], float]) -> None:
        self._barrier, self._times, self._clock = barrier, times, clock

    def __enter__(self) -> None:
        self._barrier.wait(WAIT)
        self._began = self._clock()

    def __exit__(self, *_: object) -> None:
        self._times.put(1000 * (self._clock() - self._began))


def _rank(
    train: Callable[..., None],
    ranks: int,
    rank: int,
    port: int,
    guarded: bool,
    turn: Turn,
    start: Any,
) -> None:
    torch.set_num_threads(1)
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank)
    )
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    start() if start else dist.init_process_group("gloo")
    train(guarded, turn)
    turn._barrier.wait(WAIT)


def measure(
    train: Callable[..., None],
    steps: int,
    ranks: int = 2,
    start: Any = None,
    clock: Callable[[], float] = time.perf_counter,
) -> list[list[float]]:
    """``train(guarded, turn)`` takes that many steps.

    Returns their milliseconds, without collsafe and with it.
    """
    context = multiprocessing.get_context("spawn")
    barriers, times, ports = (
        [context.Barrier(ranks + 1) for _ in range(2)],
        context.Queue(),
        [free_port(), free_port()],
    )
    jobs = [
        (train, ranks, rank, ports[own], bool(own), Turn(barriers[own], times, clock), start)
        for own in (0, 1)
        for rank in range(ranks)
    ]
    processes = [context.Process(target=_rank, args=job, daemon=True) for job in jobs]
    for process in processes:
        process.start()
    found: list[list[float]] = [[], []]
    for number in range(steps):
        for own in (0, 1) if number % 2 else (1, 0):
            barriers[own].wait(WAIT)
            found[own].append(max(times.get(timeout=WAIT) for _ in range(ranks)))
    for barrier in barriers:
        barrier.wait(WAIT)
    for process in processes:
        process.join(30)
    return [series[2:] for series in found]
