"""Record a *transient* fault, a bad value that a rerun did not bring back, and find its rank.

The rank that finds a bad value need not be the one that made it. So each rank compares its two
runs, but only up to the first operation by which another rank's difference may have reached it. A
rank that differs before that is a *source*. A rank is named only if it is the one source, and if
its difference is gross. Where several ranks differ by themselves, the step is not repeatable.
"""

from __future__ import annotations

import socket
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from collsafe._protocol import report
from collsafe._protocol.causes import lineage
from collsafe._protocol.messages import Verdict
from collsafe._protocol.sums import MAX_KEYS, Key, Sum
from collsafe._protocol.text import printable
from collsafe._recovery.exchange import add_up
from collsafe._recovery.retrying.contributions import Contribution, Contributions, Difference
from collsafe._runtime import journal
from collsafe._runtime.team import Team
from collsafe._settings import log
from collsafe._step.tracked_step import TrackedStep
from collsafe.errors import NonFiniteError, SpikeError

__protected__ = True

# The marks by which a rank says from where on its part in a group's collectives is in doubt.
_DIFFERS = "differs"
_ENDS = "ends"
"""The failed run has ended there on this rank, so that its peers have got filler."""

_NONFINITE = lineage(NonFiniteError)[0]
_IS_CLEAR = "is_clear_spike"
"""The attribute of a ``SpikeError`` that says whether more than noise has made it one."""
_CLEAR_MARGIN = 0.25


def note_height(error: SpikeError, value: float, ceiling: float) -> None:
    """Note whether the spike is too high for a sound rerun to bring it below its ceiling."""
    setattr(error, _IS_CLEAR, value > ceiling + _CLEAR_MARGIN * abs(ceiling))


def record(
    tracked: TrackedStep, verdict: Verdict, failed: Contributions, passed: Contributions
) -> None:
    """Tell of a fault that is gone. Every rank must call it, once the rerun has passed."""
    team = tracked.state.team
    culprit = _find_culprit(team, verdict, failed, passed, _may_overflow(tracked))
    if team.rank != team.ranks[0]:
        return

    origin = "Where it arose is not known"
    for rank, host in culprit.items():
        origin = printable(f"It arose on rank {rank} on {host}, whose hardware may be faulty")
    log.warning(
        "collsafe: the fault was transient: the same batch has passed, and the step counts%s. %s.",
        journal.name_trainer_step(),
        origin,
    )
    if journal.is_on():
        journal.record(
            "transient",
            culprit,
            block=verdict.block,
            cause=verdict.causes[0].type_name,
            message=f"gone on a second run: {report.headline(verdict)}",
            found_by=sorted({rank for cause in verdict.causes for rank in cause.ranks}),
            seconds_lost=0.0,  # The record of the retry has the time of the failed run.
        )


def _may_overflow(tracked: TrackedStep) -> bool:
    if not sys.modules.get("torch"):
        return False
    from collsafe._step.checking.recording import has_loss_scaler

    float16 = sys.modules["torch"].float16
    weights = tracked.state.trained_weights()
    return has_loss_scaler(tracked.state) or any(weight.dtype is float16 for weight in weights)


def _find_culprit(
    team: Team, verdict: Verdict, failed: Contributions, passed: Contributions, may_overflow: bool
) -> dict[int, str]:
    """The rank that the fault arose on, with its host. Empty if that is not known."""
    contributions: list[Contribution] = []
    own_marks: dict[Key, float] = {}

    def compare_runs() -> dict[Key, float]:
        contributions.extend(failed.compared_with(passed, may_overflow))
        own_marks.update(_marks(contributions, failed.groups() | passed.groups()))
        return own_marks

    all_marks = add_up(team, "the comparison of two runs", compare_runs)
    if len(all_marks) > MAX_KEYS:
        return {}

    finding = _finding(team.rank, verdict, may_overflow)
    doubts = _doubts(all_marks, own_marks, heeds_ends=finding is None)
    own = _own_difference(contributions, doubts, team, finding)
    claim: dict[Key, float] = {f"{team.rank} {socket.gethostname()}": own.value} if own else {}
    sources = add_up(team, "the source of a fault", lambda: claim)
    if len(sources) != 1:
        return {}
    [(name, source)] = sources.items()
    if source.total != Difference.GROSS:
        return {}
    return {source.first: str(name).partition(" ")[2]}


def _marks(contributions: Sequence[Contribution], groups: set[tuple[int, ...]]) -> dict[Key, float]:
    counts: Counter[tuple[int, ...]] = Counter()
    first_differences: dict[tuple[int, ...], int] = {}
    for contribution in contributions:
        if contribution.position is None:
            continue
        counts[contribution.group] += 1
        if contribution.difference:
            first_differences.setdefault(contribution.group, contribution.position)

    marks = [(_ENDS, group, counts[group]) for group in groups]
    marks += [(_DIFFERS, group, position) for group, position in first_differences.items()]
    # The hash of a tuple of integers is the same in every process.
    return {f"{mark} {hash(group)} {position}": 1.0 for mark, group, position in marks}


def _doubts(
    all_marks: Mapping[Key, Sum], own_marks: Mapping[Key, float], heeds_ends: bool
) -> dict[int, int]:
    """By a group's hash: its first collective in which another rank's part is in doubt.

    A rank that has raised an error of its own has read no filler, and need not heed the ends.
    """
    doubts: dict[int, int] = {}
    for key, found in all_marks.items():
        mark, group_hash, position = str(key).split()
        is_only_own = key in own_marks and found.ranks == 1
        if not is_only_own and (heeds_ends or mark == _DIFFERS):
            earliest = doubts.get(int(group_hash), int(position))
            doubts[int(group_hash)] = min(earliest, int(position))
    return doubts


def _finding(rank: int, verdict: Verdict, may_overflow: bool) -> Difference | None:
    """What this rank's error shows of the value that it was about. None if it has raised none."""
    for cause in verdict.causes:
        if rank not in cause.ranks:
            continue
        if cause.may_be_knock_on:
            return Difference.NONE
        if _NONFINITE in cause.lineage + cause.wrapped and not may_overflow:
            return Difference.GROSS
        return Difference.GROSS if (_IS_CLEAR, True) in cause.attributes else Difference.SLIGHT
    return None


def _own_difference(
    contributions: Sequence[Contribution],
    doubts: Mapping[int, int],
    team: Team,
    finding: Difference | None,
) -> Difference:
    """The greatest difference between this rank's two runs that no other rank can have caused."""
    greatest = Difference.NONE
    is_mixed = False
    groups = {contribution.group for contribution in contributions}
    within_team = set(filter(set(team.ranks).issuperset, groups))
    for group, position, receives, has_floats, reduces, difference in contributions:
        greatest = max(greatest, difference)
        if not receives:
            continue
        if position is None or group not in within_team:
            return greatest
        if position >= doubts.get(hash(group), position + 1):
            return greatest
        if has_floats:
            is_mixed = reduces

    # A bad value that is found straight after a reduction may have come about on the way.
    if finding is None or is_mixed:
        return greatest
    return max(greatest, finding)
