"""Word the status for a terminal. A line says what it is about, and has no markup of any kind."""

from __future__ import annotations

import enum
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from collsafe._protocol.text import first_line, name_ranks, printable
from collsafe.cli._units import counted, duration, times
from collsafe.cli.status.inquiry import Presence
from collsafe.cli.status.jobs import JobState, JobStatus, Overview
from collsafe.cli.status.waits import Holdup

_MAX_PLACES = 8
_MAX_LATE_PLACES = 3
_MAX_HOSTS_NAMED = 3
_MAX_REPLACED_NAMED = 4
_MAX_RANKS_WIDTH = 28
_MAX_PLACE_CHARACTERS = 200


class Tone(enum.Enum):
    """How a line is to stand out, where a terminal can show that."""

    PLAIN = enum.auto()
    GOOD = enum.auto()
    BAD = enum.auto()
    NOTABLE = enum.auto()
    FAINT = enum.auto()


class Line(NamedTuple):
    text: str = ""
    tone: Tone = Tone.PLAIN


def render(overview: Overview, *, with_stacks: bool) -> list[Line]:
    """The lines to show, with everything that could steer a terminal spelled out."""
    lines: list[Line] = []
    for job in overview.present:
        lines += [Line()] if lines else []
        lines += _describe(job)
        if with_stacks:
            lines += _stacks(job)
    if overview.earlier:
        lines += [Line(), Line("Earlier jobs:", Tone.FAINT)]
        for job in overview.earlier:
            lines.append(Line(f"  {_name(job)}: {_headline(job)}", Tone.FAINT))
    # Only collsafe's own layout may begin a line.
    return [Line(printable(line.text).replace("\n", "\\n"), line.tone) for line in lines]


def _describe(job: JobStatus) -> Iterator[Line]:
    is_well = job.state in (JobState.RUNNING, JobState.ENDED) and not job.error
    yield Line(_headline(job), Tone.GOOD if is_well else Tone.BAD)
    yield Line(
        f"{_name(job)}: {counted(job.size, 'rank')} on {_name_hosts(job.hosts)}, "
        f"{'running' if job.state.is_alive else 'ran'} for {duration(job.uptime)}",
        Tone.FAINT,
    )
    if job.error:
        yield Line(f"Error: {job.error}", Tone.NOTABLE)
    if job.replaced:
        yield Line(_replacements(job.replaced), Tone.NOTABLE)
    if job.holdup is not None:
        yield from _describe_holdup(job, job.holdup)
    if job.lag is not None:
        verb = "has" if len(job.lag.ranks) == 1 else "have"
        yield Line(
            f"{_name_with_hosts(job, job.lag.ranks)} {verb} been slow: "
            f"the others have lately waited for {job.lag.others_share:.0%} of their time.",
            Tone.NOTABLE,
        )
    yield Line()
    yield from _places(job)


def _replacements(replaced: Sequence[int]) -> str:
    """Such as ``3 replacements: rank 1 twice, rank 0 once.``"""
    counts = Counter(replaced)
    parts = [
        f"rank {rank} {times(count)}" for rank, count in counts.most_common(_MAX_REPLACED_NAMED)
    ]
    if len(counts) > len(parts):
        parts.append(f"and {counted(len(counts) - len(parts), 'more rank')}")
    return f"{counted(len(replaced), 'replacement')}: {', '.join(parts)}."


def _name(job: JobStatus) -> str:
    note = job.first_note
    return f"{note.program or 'A program'}, job {note.job}"


def _headline(job: JobStatus) -> str:
    at_step = "" if job.step is None else f" at step {job.step:,}"
    if job.state is JobState.ENDED:
        how = " on an error" if job.error else ""
        return f"Ended{how}{at_step}, {duration(job.age)} ago."
    if job.state is JobState.KILLED:
        return f"Killed. Last heard from{at_step}, {duration(job.age)} ago."

    word = "Stuck" if job.state is JobState.STUCK else "Running"
    if all(reading.note.has_exited for reading in job.readings.values()):
        word = "Stuck in its exit" if job.state is JobState.STUCK else "Exiting"
        return f"{word}. The program ended{at_step}, {duration(job.age)} ago."
    if job.state is JobState.RUNNING and job.error:
        return f"Ending on an error{at_step}."
    if job.being_replaced:
        verb = "is" if len(job.being_replaced) == 1 else "are"
        replacing = f"{word}{at_step}: {name_ranks(job.being_replaced)} {verb} being replaced"
        if job.idle < 2.0:
            return f"{replacing}."
        return f"{replacing}, with no progress for {duration(job.idle)}."
    if not job.ranks_that_are(Presence.ANSWERS):
        return f"{word}, and no rank answers. Last heard from{at_step}, {duration(job.age)} ago."
    pace = "" if job.pace is None else f", at {_name_pace(job.pace)}"
    if job.state is JobState.STUCK:
        before = f" Until then it ran{pace.removeprefix(',')}." if pace else ""
        return f"Stuck{at_step}: no progress for {duration(job.idle)}.{before}"
    if job.idle >= max(2.0, 2 * (job.pace or 0.0)):
        return f"Running{at_step}{pace}, but with no progress for {duration(job.idle)}."
    if dead := job.ranks_that_are(Presence.DEAD):
        return f"Running{at_step}{pace}, but without {name_ranks(dead)}."
    return f"Running{at_step}{pace}, and making progress."


def _name_pace(seconds: float) -> str:
    if 0 < seconds < 0.001:
        return f"{1 / seconds:,.0f} steps a second"
    return f"{duration(seconds)} a step"


def _describe_holdup(job: JobStatus, holdup: Holdup) -> Iterator[Line]:
    verb = "has" if len(holdup.waiting) == 1 else "have"
    since = time.strftime("%H:%M:%S", time.localtime(time.time() - holdup.seconds))
    waited = f"{name_ranks(holdup.waiting)} {verb} waited {duration(holdup.seconds)}"
    if not holdup.late:
        yield Line(f"Since {since}, {waited}, and no rank stands out as late.", Tone.NOTABLE)
        return

    are_unseen = holdup.late[0] not in job.readings
    some_of = "some of " if are_unseen and len(holdup.late) > 1 else ""
    yield Line(f"Since {since}, {waited} for {some_of}{name_ranks(holdup.late)}:", Tone.NOTABLE)
    for place, ranks in list(_group_by_place(job, holdup.late).items())[:_MAX_LATE_PLACES]:
        yield Line(f"  {_name_with_hosts(job, ranks)}: {place}", Tone.NOTABLE)


def _group_by_place(job: JobStatus, ranks: Sequence[int]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        place = first_line(job.place_of(rank), _MAX_PLACE_CHARACTERS)
        groups[place + _activity(job, rank)].append(rank)
    return groups


def _activity(job: JobStatus, rank: int) -> str:
    """Whether a rank that makes no progress is at work, which tells whether to give it time."""
    reading = job.readings.get(rank)
    if reading is None or reading.presence is not Presence.ANSWERS:
        return ""
    return ", and still at work" if reading.note.is_working else ""


def _places(job: JobStatus) -> Iterator[Line]:
    """A line for each place. If there are too many, those that tell the most are kept."""
    late = set(job.holdup.late if job.holdup else ())
    answering = set(job.ranks_that_are(Presence.ANSWERS))

    def most_telling_first(group: tuple[str, list[int]]) -> tuple[bool, bool, int]:
        _, ranks = group
        return late.isdisjoint(ranks), ranks[0] in answering, -len(ranks)

    groups = sorted(_group_by_place(job, range(job.size)).items(), key=most_telling_first)
    if len(groups) > _MAX_PLACES:
        rest = groups[_MAX_PLACES - 1 :]
        ranks_of_rest = [rank for _, ranks in rest for rank in ranks]
        groups[_MAX_PLACES - 1 :] = [(f"at {len(rest)} other places", ranks_of_rest)]

    names = [_name_briefly(ranks) for _, ranks in groups]
    width = max(map(len, names))
    for name, (place, ranks) in zip(names, groups, strict=True):
        yield Line(f"  {name:{width}}  {_steps_of(job, ranks)}{place}")


def _steps_of(job: JobStatus, ranks: Sequence[int]) -> str:
    """Such as "step 12, ". It is empty unless the ranks that answer are at different steps."""
    readings = [job.readings.get(rank) for rank in ranks]
    steps = {
        reading.note.step
        for reading in readings
        if reading and reading.presence is Presence.ANSWERS and reading.note.step is not None
    }
    if not steps or steps == {job.step} or job.holdup is None:
        return ""
    if len(steps) == 1:
        return f"step {min(steps):,}, "
    return f"steps {min(steps):,} to {max(steps):,}, "


def _name_briefly(ranks: Sequence[int]) -> str:
    name = name_ranks(ranks)
    if len(name) <= _MAX_RANKS_WIDTH:
        return name
    return f"{len(ranks):,} ranks, such as {min(ranks)}"


def _name_with_hosts(job: JobStatus, ranks: Sequence[int]) -> str:
    hosts = job.hosts_of(ranks)
    if not hosts:
        return name_ranks(ranks)
    name = f"{name_ranks(ranks)} on {_name_hosts(hosts)}"
    if len(ranks) == 1:
        name += f" (pid {job.readings[ranks[0]].note.process.pid})"
    return name


def _name_hosts(hosts: Sequence[str]) -> str:
    if len(hosts) > _MAX_HOSTS_NAMED:
        return counted(len(hosts), "host")
    return ", ".join(hosts)


def _stacks(job: JobStatus) -> Iterator[Line]:
    """Each distinct stack once, those of the late ranks first."""
    late = job.holdup.late if job.holdup else ()
    answering = sorted(job.ranks_that_are(Presence.ANSWERS), key=lambda rank: rank not in late)
    owners: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in answering:
        for stack in job.readings[rank].note.stacks:
            owners[stack.text][stack.name].append(rank)

    for stack_text, ranks_by_name in owners.items():
        yield Line()
        for name, ranks in ranks_by_name.items():
            yield Line(f"{name_ranks(ranks)}, {name}:", Tone.NOTABLE)
        body = textwrap.dedent(stack_text).rstrip() or "It does not answer."
        yield from (Line(f"  {line}") for line in body.split("\n"))

    without = [rank for rank in answering if not job.readings[rank].note.stacks]
    if without:
        yield Line()
        yield Line(f"No stacks have come from {name_ranks(without)}.", Tone.NOTABLE)
