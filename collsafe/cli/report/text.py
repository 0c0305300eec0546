"""A summary for the terminal. The first lines say what matters most."""

from __future__ import annotations

import time

from collsafe._protocol.text import printable
from collsafe.cli._units import counted, duration
from collsafe.cli.report import kept, words
from collsafe.cli.report.jobs import Job
from collsafe.cli.report.outcomes import Outcome
from collsafe.cli.report.summary import Summary

_MAX_JOBS_WITHOUT_TABLE = 3
_MAX_ROWS = 100
_MAX_JOBS_IN_FULL = 10
_MAX_CAUSES = 10
_MAX_PADDED_WIDTH = 48
"""A longer cell sticks out, so that one job does not make all rows wide."""


def render(summary: Summary, folder: str) -> str:
    """The whole report. It is ``printable``."""
    if not summary.jobs:
        lines = words.gaps(summary)
        if not summary.newer_records:
            lines.insert(0, words.nothing_found(folder))
        return printable("\n".join(lines))

    top = [
        f"{words.headline(summary)}.",
        *words.alarms(summary),
        *words.gaps(summary),
        *words.cost(summary),
        *words.suspects(summary),
    ]
    jobs = words.by_urgency(summary.jobs)
    causes = _section("Where the time went", _cause_lines(summary))
    if len(jobs) <= _MAX_JOBS_WITHOUT_TABLE:
        paragraphs = [top, *map(_job_in_full, jobs), causes]
    else:
        paragraphs = [top, _table(jobs), causes, *_notable_jobs(jobs)]
    paragraphs.append(_section("Kept batches, for collsafe.replay", kept.lines(summary.kept)))
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _section(heading: str, lines: list[str]) -> list[str]:
    """The lines, indented under their heading. Nothing if there are none."""
    if not lines:
        return []
    return [heading, *(f"  {line}" for line in lines)]


def _table(jobs: list[Job]) -> list[str]:
    """A row for each job. A column that has nothing to say is left out."""
    shown = jobs[:_MAX_ROWS]
    zone = time.strftime("%Z", time.localtime(jobs[0].began))
    columns = {
        "Job": [words.label(job.job) for job in shown],
        "Program": [words.program(job) for job in shown],
        f"Began ({zone})": [
            time.strftime("%b %d %H:%M", time.localtime(job.began)) for job in shown
        ],
        "Ran": [words.ran(job) for job in shown],
        "Lost": [words.job_cost(job) for job in shown],
        "End": [": ".join(filter(None, [job.outcome, words.brief_reason(job)])) for job in shown],
        "Saved": [words.brief_save(job) for job in shown],
    }
    if len(set(columns["Program"])) == 1:
        del columns["Program"]
    padded = [_padded([heading, *cells]) for heading, cells in columns.items() if any(cells)]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    if len(jobs) > len(shown):
        lines.append(f"({counted(len(jobs) - len(shown), 'more job')}: see --json)")
    return lines


def _padded(cells: list[str]) -> list[str]:
    cells = [printable(cell) for cell in cells]  # That may make a cell longer.
    width = min(_MAX_PADDED_WIDTH, max(map(len, cells)))
    return [cell.ljust(width) for cell in cells]


def _notable_jobs(jobs: list[Job]) -> list[list[str]]:
    """A paragraph for each job of which there is more to say than its row."""
    notable = [job for job in jobs if job.outcome is not Outcome.FINISHED or job.caveats]
    paragraphs = [_job_in_full(job) for job in notable[:_MAX_JOBS_IN_FULL]]
    if len(notable) > _MAX_JOBS_IN_FULL:
        more = counted(len(notable) - _MAX_JOBS_IN_FULL, "more job")
        are_all_unfinished = notable[-1].outcome is not Outcome.FINISHED
        which = " that did not finish" if are_all_unfinished else ""
        paragraphs.append([f"({more}{which}: see --html or --json)"])

    # Jobs of one sweep often have the same warning, and it is to be read once.
    told = {job.job for job in notable[:_MAX_JOBS_IN_FULL]}
    warnings = {
        warning.cause: f"Job {words.label(job.job)}: {words.warning(warning)}"
        for job in reversed(jobs)
        if job.job not in told
        for warning in job.warnings
    }
    return [_section("Warnings, one of each sort", [*warnings.values()][:_MAX_CAUSES]), *paragraphs]


def _job_in_full(job: Job) -> list[str]:
    lines = [
        *words.fate(job),
        *filter(None, [words.replacements(job)]),
        *words.caveats(job),
        *map(words.save, job.saves),
        *map(words.warning, job.warnings),
    ]
    if words.job_cost(job):
        lines.append(f"Lost: {words.job_cost(job)}.")
    return _section(f"{words.job_name(job)}: {words.extent(job)}", lines)


def _cause_lines(summary: Summary) -> list[str]:
    """The seconds of these lines add up to those of the whole."""
    lines = []
    for cause in summary.causes[:_MAX_CAUSES]:
        lines.append(_costing(cause.seconds_lost, words.cause_title(cause)))
        lines.append(_costing(None, words.cause_details(cause)))
        if cause.memory:
            lines.append(_costing(None, f"memory: {words.memory(cause.memory)}"))
    rest = summary.causes[_MAX_CAUSES:]
    if rest:
        seconds = sum(cause.seconds_lost for cause in rest)
        lines.append(_costing(seconds, f"{counted(len(rest), 'more cause')}: see --html or --json"))
    if summary.seconds_saving:
        lines.append(_costing(summary.seconds_saving, "The saves of rescues"))
    return lines


def _costing(seconds: float | None, text: str) -> str:
    cost = "" if seconds is None else duration(seconds)
    return f"{cost:>11}  {text}"
