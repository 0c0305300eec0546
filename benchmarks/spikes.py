"""false alarms of check_spike's rule in real runs, and the share of injected spikes it catches."""

import collections
import statistics
from collections.abc import Iterable

import torch

from collsafe._recovery.policy import DEFAULT_MAX_SKIPS
from collsafe._recovery.spikes.memory import Memory

from .spike_runs import Series, record

SEEDS = (3, 4, 5)
"""The rule's constants were chosen on the seeds 0, 1 and 2."""
_RECENT_STEPS = 128


def judge(run: Series) -> collections.Counter[str]:
    """Follow a run as a guard would. At each step, also ask whether a spike would be caught."""
    counts: collections.Counter[str] = collections.Counter()
    memory = Memory()
    losses = run["loss"]
    for step, loss in enumerate(losses):
        counts["steps"] += 1
        ceilings = {}
        for name in run:
            normal = memory.normal_of(name)
            if normal is not None:
                ceilings[name] = normal.ceiling

        if len(ceilings) == len(run):
            counts["judged"] += 1
            recent = losses[max(0, step - _RECENT_STEPS) : step]
            injected = {
                "10 x the step's loss": 10 * loss,
                "10 x the recent mean": 10 * statistics.fmean(recent),
                "10 x the recent maximum": 10 * max(recent),
                "10 x the first loss": 10 * losses[0],
            }
            counts.update({size: int(value > ceilings["loss"]) for size, value in injected.items()})

        spiked = [name for name, ceiling in ceilings.items() if run[name][step] > ceiling]
        if spiked:
            counts["false alarms"] += 1
            memory = memory.after_spike(spiked, DEFAULT_MAX_SKIPS)
        else:
            memory = memory.after_pass({name: run[name][step] for name in run})
    return counts


def report(recordings: Iterable[dict[str, Series]]) -> None:
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for runs in recordings:
        for kind, run in runs.items():
            totals[kind].update(judge(run))
    for kind, counts in totals.items():
        print(f"  {kind}: {counts['false alarms']} false alarms in {counts['steps']} steps")
        for size in counts:
            if size.startswith("10 x"):
                print(f"    {size}: {counts[size] / counts['judged']:.1%} caught")


def main() -> None:
    torch.set_num_threads(1)
    report(map(record, SEEDS))
