"""microseconds for one healthy empty block on Gloo, against a flag all-reduce that the same job
timed before collsafe started.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import collsafe

from .figures import compare, free_port

JOBS = 7
WARM_UP_CALLS = 100
TIMED_CALLS = 600
WAIT = 120


def flag() -> None:
    failed = torch.zeros(1)
    dist.all_reduce(failed)
    failed.item()


def agreed() -> None:
    with collsafe.agreed():
        pass


def agree_raise() -> None:
    with collsafe.agree_raise():
        pass


ACTIONS = (flag, agreed, agree_raise)
"""The flag comes first, so that it is timed in a process that collsafe has not touched."""


def time_calls(action: Callable[[], None]) -> list[float]:
    """The microseconds of each single call."""
    times = []
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        began = time.perf_counter()
        action()
        times.append(1e6 * (time.perf_counter() - began))
    return times[WARM_UP_CALLS:]


def run_rank(rank: int, ranks: int, port: int, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    results.put({action.__name__: time_calls(action) for action in ACTIONS})
    dist.destroy_process_group()


def run_job(ranks: int) -> dict[str, float]:
    """For each action, the median of the calls of all ranks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    results = context.Queue()
    port = free_port()
    processes = [
        context.Process(target=run_rank, args=(rank, ranks, port, results), daemon=True)
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    by_rank = [results.get(timeout=WAIT) for _ in processes]
    for process in processes:
        process.join(WAIT)
    return {
        name: statistics.median(call for times in by_rank for call in times[name])
        for name in by_rank[0]
    }


def main() -> None:
    for ranks in (2, 8):
        jobs = [run_job(ranks) for _ in range(JOBS)]
        flags = [job["flag"] for job in jobs]
        for name in ("agreed", "agree_raise"):
            blocks = [job[name] for job in jobs]
            compare(f"{name} on {ranks} ranks", blocks, {"flag all_reduce": flags})
