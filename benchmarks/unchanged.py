"""milliseconds for a step of an unchanged DDP script on 2 ranks, under ``run`` and without it."""

import contextlib
import os
import statistics
import subprocess
import sys
from pathlib import Path

from .figures import free_port, interval, ratios

RANKS = 2
STEPS = 34
PAIRS = int(os.environ.get("PAIRS", "6"))
LATER_CHECKED_UPDATES = (4, 8, 16, 32)
"""Update 2 is checked too, but DDP rebuilds its buckets there, which hides the check."""
SCRIPT = str(Path(__file__).with_name("unchanged_job.py"))


class Job:
    """The script's ranks, which take one step when they are told to."""

    def __init__(self, command: list[str], cleanup: contextlib.ExitStack) -> None:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        place |= {"WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
        self._ranks = []
        for rank in range(RANKS):
            process = subprocess.Popen(
                [sys.executable, *command],
                env=os.environ | place | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            self._ranks.append(cleanup.enter_context(process))
        # A rank ends only together with its peers, so all are told before any is waited for.
        for process in self._ranks:
            cleanup.callback(process.stdin.close)

    def await_start(self) -> None:
        for process in self._ranks:
            assert process.stdout.readline() == b"ready\n"

    def step(self) -> float:
        for process in self._ranks:
            process.stdin.write(b"\n")
        return max(float(process.stdout.readline()) for process in self._ranks)


def measure_pair() -> tuple[list[float], list[float]]:
    """The times of all steps, with collsafe and without. The two jobs take turns."""
    with contextlib.ExitStack() as cleanup:
        own = Job(["-m", "collsafe", "run", SCRIPT], cleanup)
        plain = Job([SCRIPT], cleanup)
        times: dict[Job, list[float]] = {own: [], plain: []}
        for job in times:
            job.await_start()
        for number in range(STEPS):
            for job in (own, plain) if number % 2 else (plain, own):
                times[job].append(job.step())
    return times[own], times[plain]


def extra_time(pairs: list[tuple[list[float], list[float]]], updates: tuple[int, ...]) -> float:
    return statistics.median(
        own[update - 1] - plain[update - 1] for own, plain in pairs for update in updates
    )


def main() -> None:
    pairs = [measure_pair() for _ in range(PAIRS)]
    own_time = statistics.median(time for own, _ in pairs for time in own)
    plain_time = statistics.median(time for _, plain in pairs for time in plain)
    by_pair = [statistics.median(ratios(own, plain)) for own, plain in pairs]
    print(f"  collsafe {own_time:,.0f}, unguarded {plain_time:,.0f}, ratio {interval(by_pair)}")

    first = extra_time(pairs, (1,))
    later = extra_time(pairs, LATER_CHECKED_UPDATES)
    print(
        f"    the first checked update takes {first:,.0f} more, and a later one {later:,.0f} more"
    )
    # Ten of the first 1,000 updates are checked.
    ratio = statistics.median(by_pair) + (first + 9 * later) / (1000 * plain_time)
    print(f"    with these, a run of 1,000 steps has the ratio {ratio:.3f}")
