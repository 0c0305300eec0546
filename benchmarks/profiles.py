"""where collsafe's time goes on 2 ranks: in a step and in an empty block, in microseconds, and in a
recovery.
"""

import collections
import functools
import logging
import pkgutil
import statistics
import threading
import time

import collsafe
from collsafe import _trace
from collsafe._protocol.machine import Transition
from collsafe.testing import launch

from . import restarted_job, steps

PARTS = {
    "entering the block": [
        "blocks:agreed.__init__",
        "blocks:agreed.__enter__",
        "_recovery.block:StepBlock.__enter__",  # A guard enters its blocks by this.
    ],
    "the vote before the update": ["_step.tracking.update_vote:begin"],
    "leaving the block, with its vote": [
        "blocks:agreed.__exit__",
        "_recovery.block:StepBlock.__exit__",
    ],
    "reading the collectives' arguments": ["_torch.tap.calls:Layout.outline"],
    "recording them": [
        f"_torch.tap.traffic:Traffic.{each}" for each in ("issuing", "issued", "waiting", "waited")
    ],
    "following forward and backward": [
        "_step.tracking.tracker:StepTracker._before_entry",
        "_step.tracking.tracker:StepTracker._before_backward",
    ],
    "looking for NaN": [
        "integrations._shared.evidence:Extremes.note",
        "integrations._shared.health:Health.check_loss",
    ],
    "the monitor's looks": ["_store.monitor:StoreMonitor._watch"],
}
STAGES = {
    "ALARMED": "raising, formatting the traceback and the alarm",
    "RELEASED": "the freeze and the plan",
    "DRAFTED": "stand-ins and reports",
    "FAILED": "putting the step back and comparing replicas",
    "trained": "the next step",
}


class Stopwatch:
    """Adds up the time of each part, for each step.

    That of a part inside another counts for the inner one.
    """

    def __init__(self) -> None:
        self.steps, self._spent = [collections.Counter()], collections.Counter()
        for part, names in PARTS.items():
            for owner, _, name in (each.replace(":", ".").rpartition(".") for each in names):
                found = pkgutil.resolve_name(f"collsafe.{owner}")
                setattr(found, name, self._timed(part, getattr(found, name)))

    def _timed(self, part: str, plain: object) -> object:
        def timed(*args: object, **kwargs: object) -> object:
            thread = threading.get_ident()
            began = time.perf_counter() - self._spent[thread]
            try:
                return plain(*args, **kwargs)
            finally:
                took = time.perf_counter() - self._spent[thread] - began
                self._spent[thread] += took
                self.steps[-1][part] += 1e6 * took

        return timed

    def __enter__(self) -> None:
        self.steps.append(collections.Counter())

    def __exit__(self, *_: object) -> None:
        pass


def in_steps(stack: str) -> dict[str, float]:
    stopwatch = Stopwatch()
    if stack == "Trainer":
        steps.train_distilgpt2(True, stopwatch)
    elif stack in steps.STEPS:
        steps.train(stack, True, stopwatch, 60)
    else:
        for _ in range(5000):
            with stopwatch, collsafe.agreed():
                pass
    return {part: statistics.median(each[part] for each in stopwatch.steps[3:]) for part in PARTS}


def in_a_recovery() -> dict[str, float]:
    """The job is that of ``restarts``. Nothing is logged."""
    logging.getLogger("collsafe").disabled = True
    times = {}

    def note(event: object) -> None:
        if isinstance(event, Transition):
            times.setdefault(event.after.name, time.monotonic())

    _trace.listeners.append(note)
    count, failing = restarted_job.BAD_STEP + 2, lambda: times.update(raised=time.monotonic())
    times["trained"] = restarted_job.train(restarted_job.skipping, count, failing)
    return times


def main() -> None:
    for stack in (*steps.STEPS, "an empty block"):
        found = launch(functools.partial(in_steps, stack), timeout=120).values()
        print(f"  {stack}")
        for part in PARTS:  # The smaller figure, since a vote's time includes waiting for the peer.
            print(f"    {part}: {min(each[part] for each in found):.0f}")
    print("  a recovery, milliseconds")
    runs, before = [launch(in_a_recovery).values()[1] for _ in range(15)], "raised"
    for stage, title in STAGES.items():
        print(
            f"    {title}: "
            f"{1000 * statistics.median(each[stage] - each[before] for each in runs):.1f}"
        )
        before = stage
