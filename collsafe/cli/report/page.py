"""A summary as one web page, made from the template page.html.

The page has no script. A mark of a timeline is a link to its incidents, which show while they are
the address's target. So the keyboard and the browser's Back work as on any page.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from importlib import resources

from collsafe._protocol.text import MAX_TRACEBACK, clip, first_line, printable
from collsafe.cli import _units
from collsafe.cli.report import jobs, kinds, saves, timeline, words
from collsafe.cli.report.causes import Cause, place_of
from collsafe.cli.report.kinds import Role, Tone
from collsafe.cli.report.reading import Journal
from collsafe.cli.report.record import Record
from collsafe.cli.report.summary import Summary, Sums

_MAX_JOBS = 300
_MAX_TIMELINES = 60
_MAX_CAUSES = 100
_MAX_REPEATED_CHARACTERS = 3_000_000
"""How much text the marks' tracebacks may take. Beyond it they link to those of their causes."""
_MAX_OTHER_FIELDS = 12
_FIELDS_SHOWN_ELSEWHERE = {"place", "trainer_step", "in_step", "memory", "shapes", "saved"}
_FIELDS_SHOWN_ELSEWHERE |= {"donor", "deaths", "caveats"}

_LEGEND = {
    Tone.RETRY: ("R", "retry"),
    Tone.SKIP: ("S", "skip, NaN or Inf"),
    Tone.WAIT: ("W", "long wait"),
    Tone.WARNING: ("?", "warning"),
    Tone.REPLACED: ("N", "replaced by a new process"),
    Tone.ERROR: ("!", "error, stall or lost rank"),
    Tone.SAVED: ("\N{CHECK MARK}", "saved"),
    Tone.NOT_SAVED: ("\N{MULTIPLICATION SIGN}", "not saved"),
    Tone.OTHER: ("\N{BULLET}", "other"),
}
"""For each tone a sign, so that no meaning rests on colour alone, and its explanation."""


@dataclass(frozen=True)
class _Incident:
    """One record, as an opened mark shows it."""

    heading: str
    title: str
    facts: list[tuple[str, str]]
    traceback: str
    remark: str
    """What there is to know about the traceback, or about its absence."""
    cause_number: int | None
    """Set if the traceback is not shown here, and its cause's may serve."""


class _Incidents:
    """Describes incidents, and repeats tracebacks only as far as the page can bear."""

    def __init__(self, summary: Summary, sums: Sums) -> None:
        self._causes = sums.causes
        self._numbers = {cause: number for number, cause in enumerate(summary.causes[:_MAX_CAUSES])}
        self._characters_left = _MAX_REPEATED_CHARACTERS

    def describe(self, record: Record) -> _Incident:
        event = jobs.event(record)
        kind = kinds.kind_of(record)
        label = kind.label or words.label(record.kind)
        title = words.title(event)
        if kind.role is Role.SAVE:
            label = words.save_label(saves.outcome_of(record))
        if kind.role in (Role.SAVE, Role.WARNING) or record.kind == "wait":
            title = first_line(record.message, 1000)
        where = words.who(record.ranks, record.hosts) if record.ranks else ""
        when = words.step(event)
        if when and event.after_step:
            when = f"after {when}"
        heading = ", ".join(filter(None, [when, where]))

        cause = self._causes.find(record)
        traceback, remark = self._traceback(record, cause)
        has_other = not traceback and cause is not None and bool(cause.traceback)
        return _Incident(
            heading=f"{label}: {heading}" if heading else label,
            title=title,
            facts=_facts(record),
            traceback=traceback,
            remark=remark,
            cause_number=self._numbers.get(cause) if cause and has_other else None,
        )

    def _traceback(self, record: Record, cause: Cause | None) -> tuple[str, str]:
        traceback = record.traceback
        remark = ""
        if not traceback and cause is not None and cause.traceback:
            place = cause.places.get(place_of(record))
            if place is None or not place.traceback:
                return "", "The journal has kept no traceback of this repeat."
            traceback = place.traceback
            remark = "This traceback is that of an earlier failure with the same frames."

        traceback = clip(traceback, MAX_TRACEBACK)
        # What has ended a job is always shown.
        if len(traceback) > self._characters_left and not record.ended:
            return "", "The page has no room to repeat this traceback."
        self._characters_left -= len(traceback)
        return traceback, remark


def _facts(record: Record) -> list[tuple[str, str]]:
    """The record's other fields, with those that this release does not know."""
    has_two_numbers = record.number("trainer_step") not in (None, record.step)
    donor = record.number("donor")
    deaths = record.number("deaths") or 1
    facts = {
        "Time": _units.moment(record.time),
        "Cost": _units.duration(record.seconds_lost) if record.seconds_lost else "",
        "Step in the journal": str(record.step) if has_two_numbers else "",
        "Block": words.label(record.block),
        "Could not go on": first_line(record.problem),
        "Memory": words.memory(record.table("memory") or {}),
        "Shapes": words.table(record.table("shapes") or {}),
        "Model taken from": "" if donor is None else f"rank {donor}",
        "Processes lost": f"{deaths:,}" if deaths > 1 else "",
    }
    shown = [(name, text) for name, text in facts.items() if text]
    for caveat in record.texts("caveats")[:_MAX_OTHER_FIELDS]:
        shown.append(("May differ, since", first_line(caveat, 1000)))
    for name in sorted(record.more.keys() - _FIELDS_SHOWN_ELSEWHERE)[:_MAX_OTHER_FIELDS]:
        value = record.more[name]
        if value is not None and value != "":
            text = value if isinstance(value, str) else json.dumps(value)
            shown.append((words.label(name).replace("_", " ").capitalize(), first_line(text, 1000)))
    return shown


def render(summary: Summary, sums: Sums, journal: Journal, folder: str) -> str:
    """The page's HTML. This reads the journal once more."""
    import jinja2  # Imported here, so that only ``--html`` pays for the import.

    shown_jobs = words.by_urgency(summary.jobs)[:_MAX_JOBS]
    eventful = [sums.tallies[job.job] for job in shown_jobs if job.kinds or job.warnings]
    timelines = timeline.lay_out(eventful[:_MAX_TIMELINES], journal.records() if eventful else [])

    environment = jinja2.Environment(
        autoescape=True,
        finalize=_spell_out_controls,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        summary=summary,
        folder=folder,
        written_at=time.time(),
        jobs=shown_jobs,
        causes=summary.causes[:_MAX_CAUSES],
        timelines=timelines,
        columns=timeline.COLUMNS,
        legend=_LEGEND,
        describe=_Incidents(summary, sums).describe,
        words=words,
        units=_units,
        short_time=lambda seconds: time.strftime("%b %d %H:%M", time.localtime(seconds)),
        zone=time.strftime("%Z", time.localtime(shown_jobs[0].began if shown_jobs else None)),
        whole=lambda traceback: clip(traceback, MAX_TRACEBACK),
    )


def _spell_out_controls(value: object) -> object:
    """Escape the control characters in a value. Jinja calls this for each value that it prints."""
    # Leave subclasses of str alone. A macro returns Markup, which would be escaped a second time if
    # it became a plain string.
    return printable(value) if type(value) is str else value
