"""What follows from the ranks' reports of one update. These functions do no I/O.

A message names ranks only as examples, since a large job passes on only some of its reports.
"""

from __future__ import annotations

import enum
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from collsafe._checks.reports import Checksum, Report, Stretch, Symptom
from collsafe._protocol import timing

__protected__ = False

CHECKS_IN_A_ROW = 3
"""How many checks must show the same, where one alone could be chance."""
STRETCHES_IN_A_ROW = 2
LEAST_SCALE = 2.0**-14
"""The smallest normal float16. No overflow that a loss scaler can cure takes its scale so low."""

_LEAST_LATENESS = 0.25
"""The share of their time that the others must wait longer than a rank, for it to count as late."""
_LEAST_UPDATES_FOR_LATENESS = 16

_ADVICE = {
    Symptom.NO_LABELS: (
        "The batch has no supervised token. "
        "Check that truncation or the chat template does not mask the whole answer"
    ),
    Symptom.NAN_WEIGHTS: "collsafe.guard and collsafe.check_finite find the first NaN",
    Symptom.NO_GRADIENTS: (
        "Check that the loss depends on the weights that this optimizer has, "
        "and that zero_grad() does not come between backward() and step()"
    ),
    Symptom.STILL_WEIGHTS: (
        "Check that the learning rate is above 0, and not too small for the weights' precision"
    ),
}


class Kind(enum.Enum):
    """A job gets at most one warning of each kind. The value is the ``cause`` in the journal."""

    ORDER = "tensors in another order"
    REPLICAS = "replicas that differ"
    SAME_DATA = "the same data on all ranks"
    OVERLAP = "samplers that overlap"
    SAME_EPOCH = "a sampler that repeats its epoch"
    NO_LEARNING = "no learning"
    LATE_RANK = "a late rank"


class Finding(NamedTuple):
    """Something to warn of."""

    kind: Kind
    text: str
    witnesses: tuple[Report, ...]
    """The reports of the ranks that the text is about. The first gives the update's number."""


def is_checked(update: int) -> bool:
    """Whether the number is a power of two."""
    return update & (update - 1) == 0


def judge(reports: Sequence[Report]) -> list[Finding]:
    """The findings of one update, given the reports in the order of their ranks."""
    findings = [_other_order(reports), _no_learning(reports)]
    # Ranks may count their updates differently, as under DDP's Join.
    if len({report.position for report in reports}) == 1:
        findings += [_parted(reports), _same_data(reports), _overlap(reports), _late(reports)]
    return [finding for finding in findings if finding is not None]


def thinned(reports: Sequence[Report]) -> list[Report]:
    """A few of the reports, from which ``judge`` finds what it would find from all."""
    aspects: list[Callable[[Report], object]] = [
        lambda report: report.position,
        lambda report: report.order,
        lambda report: report.checksums,
        _start_of,
        lambda report: report.inputs,
        lambda report: report.symptom,
    ]
    first = reports[0]
    kept = [first]
    for aspect in aspects:
        kept += [report for report in reports if aspect(report) != aspect(first)][:1]
    overlap = _overlap(reports)
    if overlap is not None:
        kept += overlap.witnesses
    by_waiting = sorted(reports, key=lambda report: [*map(_waiting_share, report.stretches)][::-1])
    kept += [by_waiting[0], by_waiting[len(reports) // 2], by_waiting[-1]]
    by_rank = {report.rank: report for report in kept}
    return [by_rank[rank] for rank in sorted(by_rank)]


# The model


def _other_order(reports: Sequence[Report]) -> Finding | None:
    first = reports[0]
    for other in reports[1:]:
        # Ranks with other names altogether hold other modules, as the stages of a pipeline do.
        if other.order == first.order or sorted(other.order) != sorted(first.order):
            continue
        pairs = zip(first.order, other.order, strict=True)
        expected, found = next(pair for pair in pairs if pair[0] != pair[1])
        text = (
            f"the ranks have built their models in different orders: where rank {first.rank} has "
            f"the {expected}, rank {other.rank} has the {found}. {first.wrapper} pairs tensors by "
            "their position, and so mixes these up. Look for a loop over a set where the model is "
            "built, and sort it"
        )
        return Finding(Kind.ORDER, text, (first, other))
    return None


def _parted(reports: Sequence[Report]) -> Finding | None:
    first = reports[0]
    for checksum, other in _differences(reports):
        text = (
            f"the replicas have come apart: before update {first.update} of {first.optimizer}, the "
            f"parameter `{checksum.name}` on rank {other.rank} differs from that on rank "
            f"{first.rank}. {_why_parted(checksum, (first, other))}. If the ranks are meant to "
            "differ, as in local SGD or model parallelism, nothing is wrong"
        )
        return Finding(Kind.REPLICAS, text, (first, other))
    return None


def _differences(reports: Sequence[Report]) -> Iterator[tuple[Checksum, Report]]:
    """Each weight that should be equal and is not, with a report that differs from the first."""
    # With no wrapper at all, only an equal start shows that the ranks hold replicas. It must be so
    # for all weights, since biases begin at 0 in any model.
    if not reports[0].wrapper and len(set(map(_start_of, reports))) > 1:
        return
    copies: dict[str, list[tuple[Checksum, Report]]] = defaultdict(list)
    for report in reports:
        for checksum in report.checksums:
            copies[checksum.name].append((checksum, report))

    for (first, _), *others in copies.values():
        if len(others) + 1 == len(reports):
            yield from ((copy, report) for copy, report in others if copy.value != first.value)


def _start_of(report: Report) -> frozenset[tuple[str, int | None]]:
    return frozenset((checksum.name, checksum.first_value) for checksum in report.checksums)


def _why_parted(checksum: Checksum, reports: Sequence[Report]) -> str:
    wrapper = reports[0].wrapper
    if not checksum.is_wrapped:
        return (
            f"It lies outside {wrapper or 'any wrapper such as DistributedDataParallel'}, so only "
            "the program's own code can reduce its gradient. To have that done, put it inside the "
            "wrapper"
        )
    if reports[0].update == 1:
        return "Look for code that has changed or replaced it since the model was wrapped"
    if not all(report.was_wrapper_run for report in reports):
        return (
            f"The step was not seen to call {wrapper}, which reduces gradients only for its own "
            "calls. Look for a call that bypasses it, as through `model.module`"
        )
    return (
        "Look for an update under no_sync(), a parameter that was added or unfrozen after the "
        "model was wrapped, or a learning rate that differs between ranks"
    )


def _no_learning(reports: Sequence[Report]) -> Finding | None:
    first = reports[0]
    if first.symptom is None or any(report.symptom is None for report in reports):
        return None
    updates = [str(first.update >> age) for age in reversed(range(CHECKS_IN_A_ROW))]
    text = (
        f"{first.optimizer} seems to learn nothing: at updates {', '.join(updates[:-1])} and "
        f"{updates[-1]}, {first.symptom.value}. {_ADVICE[first.symptom]}"
    )
    return Finding(Kind.NO_LEARNING, text, (first,))


def dropped_updates(report: Report) -> Finding:
    """The finding for a loss scaler whose scale has collapsed, which a rank can see by itself."""
    text = (
        f"{report.optimizer} seems to learn nothing: its GradScaler keeps dropping updates, since "
        f"their gradients are NaN or infinite, and the scale is now below {LEAST_SCALE:.1g}. "
        "Check whether the loss itself is finite. A model that was trained in bfloat16 may "
        "overflow in float16"
    )
    return Finding(Kind.NO_LEARNING, text, (report,))


# The data


def _same_data(reports: Sequence[Report]) -> Finding | None:
    first = reports[0]
    if len(reports) < 2 or not all(_have_same_batches(first, other) for other in reports[1:]):
        return None
    if first.share is not None and first.share.count == 1:
        advice = "Their DistributedSampler has num_replicas=1"
    else:
        advice = "Give each rank a part of its own, as DistributedSampler does"
    text = (
        f"all ranks of {first.wrapper} were given the same batch in each of the last "
        f"{CHECKS_IN_A_ROW} updates that were checked, so they repeat each other's work. {advice}. "
        "If this is meant, as in tensor parallelism, nothing is wrong"
    )
    return Finding(Kind.SAME_DATA, text, (first, reports[1]))


def _have_same_batches(first: Report, other: Report) -> bool:
    """A batch that stays the same from step to step is left alone, as in a benchmark."""
    does_vary = len(set(first.inputs) - {None}) == CHECKS_IN_A_ROW
    return does_vary and first.inputs == other.inputs


def _overlap(reports: Sequence[Report]) -> Finding | None:
    # By the rows, the number of parts and the part's index: the first rank that takes that part.
    takers: dict[tuple[int, int, int], Report] = {}
    first = reports[0]
    for report in reports:
        share = report.share
        if share is None or share.count == 1:
            continue
        taker = takers.setdefault((share.rows, share.count, share.index), report)
        # Ranks may take the same part of different data sets, so the batches must confirm it.
        is_taken_twice = taker is not report and _have_same_batches(taker, report)
        if is_taken_twice and any(other.inputs != report.inputs for other in reports):
            text = (
                f"ranks {taker.rank} and {report.rank} train on the same rows, since both have a "
                f"DistributedSampler with rank={share.index} and num_replicas={share.count}. Give "
                "it the global rank, and not the local one. If this is meant, as in tensor "
                "parallelism, nothing is wrong"
            )
            return Finding(Kind.OVERLAP, text, (taker, report))

        reference = first.share
        if reference is None or (reference.rows, reference.count) != (share.rows, share.count):
            continue
        if reference.seed != share.seed:
            text = (
                f"the DistributedSamplers of ranks {first.rank} and {report.rank} shuffle the rows "
                "differently before each takes its part. So their parts overlap, and some rows are "
                "left out. Give all ranks the same `seed`, and the same number in set_epoch()"
            )
            return Finding(Kind.OVERLAP, text, (first, report))
    return None


def same_epoch(report: Report, epoch: int) -> Finding:
    """The finding for a sampler's second pass in one order, which a rank can see by itself."""
    text = (
        f"a shuffling DistributedSampler has begun another pass with its epoch still at {epoch}, "
        "so every pass has the same order. Call sampler.set_epoch(epoch) before each pass"
    )
    return Finding(Kind.SAME_EPOCH, text, (report,))


# The pace


def _late(reports: Sequence[Report]) -> Finding | None:
    """The rank that the others wait for is the one that waits least itself."""
    if len(reports) < 2 or reports[0].update < _LEAST_UPDATES_FOR_LATENESS:
        return None
    if any(len(report.stretches) < STRETCHES_IN_A_ROW for report in reports):
        return None
    late = min(reports, key=lambda report: _waiting_share(report.stretches[-1]))
    others = [report for report in reports if report is not late]

    lateness = 0.0
    for index, stretch in enumerate(late.stretches):
        usual = statistics.median(_waiting_share(other.stretches[index]) for other in others)
        lateness = usual - _waiting_share(stretch)
        # The shares come from a monitor's looks, and a short stretch has few of those.
        uncertainty = math.sqrt(timing.TICK / max(stretch.seconds, timing.TICK))
        if lateness < _LEAST_LATENESS + uncertainty:
            return None
    text = (
        f"rank {late.rank}, on {late.host}, is steadily late: up to update {late.update}, the "
        f"others have spent about {round(lateness, 1):.0%} of their time waiting for it. Look at "
        "its loader, the sizes of its batches and its device"
    )
    return Finding(Kind.LATE_RANK, text, (late,))


def _waiting_share(stretch: Stretch) -> float:
    return stretch.waiting / stretch.seconds if stretch.seconds > 0 else 0.0
