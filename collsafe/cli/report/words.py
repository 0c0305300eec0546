"""The sentences that the terminal and the page share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from collsafe._protocol import timing
from collsafe._protocol.text import first_line, name_ranks
from collsafe.cli import _units
from collsafe.cli._units import counted, duration, moment, times
from collsafe.cli.report.causes import Cause
from collsafe.cli.report.jobs import Event, Job, Save
from collsafe.cli.report.outcomes import Outcome
from collsafe.cli.report.saves import Saved
from collsafe.cli.report.summary import Straggler, Summary, share_of
from collsafe.cli.report.suspects import FailingHost, FailingRank

_MAX_LISTED = 3
"""The most hosts, files or suspects of one sort that the first lines name."""
_MAX_KINDS = 10
_MAX_FIGURES = 16
_MAX_LABEL_CHARACTERS = 40
"""The limit for a kind of incident, or for a job's name."""
_MAX_NAME_CHARACTERS = 100
"""The limit for the name of a host, of a program, or of an exception's class."""
_MAX_MESSAGE_CHARACTERS = 300
_MAX_PATH_CHARACTERS = 1000
_MAX_BYTES = 1 << 60
_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in (\S+)')
_LIBRARY_FILE = re.compile(r"(^|[/\\])(site-packages|dist-packages|collsafe|python3[.\d]*)[/\\]|^<")

_LOSES_WORK = (Outcome.FAILED, Outcome.KILLED, Outcome.TERMINATED)
_SAVE_LABELS = {
    Saved.SAVED: "Saved",
    Saved.RETURNED: "Save not checked",
    Saved.FAILED: "SAVE FAILED",
    Saved.NOTHING_NEW: "Nothing new to save",
    Saved.NOTHING_SAVED: "NOT SAVED",
    Saved.UNKNOWN: "Rescue",
}


# The whole journal


def headline(summary: Summary) -> str:
    """Such as ``12 jobs: 9 failed, 3 finished``."""
    counts = [
        f"{count:,} {'with no end on record' if outcome == Outcome.UNKNOWN else outcome}"
        for outcome, count in summary.outcomes.items()
    ]
    return f"{counted(len(summary.jobs), 'job')}: {', '.join(counts)}"


def alarms(summary: Summary) -> list[str]:
    """What the reader must act on."""
    lines = [
        f"Take out {_name(host.host)}: it ended {host.ended:,} of the {counted(host.of, 'job')} "
        "that it ran."
        for host in summary.fatal_hosts
        if host.take_out
    ]
    lines += [
        f"Test the hardware of {_name(host.host)}: {host.faults:,} of the "
        f"{counted(host.of, 'transient fault')} arose there, on {name_ranks(host.ranks)}."
        for host in summary.faulty_hosts[:_MAX_LISTED]
    ]
    unsaved = [job for job in summary.jobs if job.rescue and job.rescue.saved.is_loss]
    if unsaved:
        lines.append(f"The work of {_some_jobs(unsaved)} could not be saved.")
    inexact = [job for job in summary.jobs if job.caveats]
    if inexact:
        lines.append(
            f"After a replacement, {_some_jobs(inexact)} may differ from an undisturbed run."
        )
    return lines


def cost(summary: Summary) -> list[str]:
    """Lines on what was lost, on how many incidents there were, and on how recent that is."""
    lost = ""
    if summary.steps:
        lost = (
            f"{summary.steps_lost:,} of {counted(summary.steps, 'step')} "
            f"({summary.share_of_steps_lost:.1%}), and "
        )
    lost += (
        f"{duration(summary.seconds_lost)} of {duration(summary.seconds)} "
        f"({summary.share_of_time_lost:.1%})"
    )
    happened = "No incidents are on record"
    if summary.incidents:
        happened = f"{counted(summary.incidents, 'incident')}: {kinds(summary.kinds)}"
    lines = [f"Lost: {lost}.", f"{happened}."]
    cut_short = [job for job in summary.jobs if _is_cut_short(job)]
    if cut_short:
        lines.append(f"The figures of {_some_jobs(cut_short)} go only as far as the last record.")
    return lines


def suspects(summary: Summary) -> list[str]:
    """A line for each rank or host that stands out, and one if there are warnings."""
    lines = []
    doubtful = [host for host in summary.fatal_hosts if not host.take_out]
    if doubtful and len(doubtful) == len(summary.fatal_hosts):
        counts = [f"{_name(host.host)} ({host.ended:,} of {host.of:,})" for host in doubtful]
        lines.append(f"Jobs ended on {_listed(counts)}. That does not show a host to be at fault.")

    lines += _standing_out(summary.often_replaced, "replacements")
    others = [suspect for suspect in summary.failing if suspect not in summary.often_replaced]
    lines += _standing_out(others, "failures")

    groups: dict[tuple[str, str], list[Straggler]] = defaultdict(list)
    for straggler in summary.waited_for:
        groups[straggler.job, straggler.host].append(straggler)
    lines += [_stragglers(group) for group in list(groups.values())[:_MAX_LISTED]]

    warned = [job for job in summary.jobs if job.warnings]
    if warned:
        lines.append(f"There are warnings about the training of {_some_jobs(warned)}.")
    return lines


def _standing_out(suspects: list[FailingRank | FailingHost], noun: str) -> list[str]:
    hosts = [
        f"Host {_name(suspect.host)} had {suspect.failures:,} of the {suspect.of:,} {noun}."
        for suspect in suspects
        if isinstance(suspect, FailingHost)
    ]
    ranks = [
        f"Rank {suspect.rank} had {suspect.failures:,} of the {suspect.of:,} {noun}."
        for suspect in suspects
        if isinstance(suspect, FailingRank)
    ]
    return hosts[:_MAX_LISTED] + ranks[:_MAX_LISTED]


def _stragglers(group: list[Straggler]) -> str:
    """A line on the slow ranks of one host in one job. The worst is first."""
    worst = group[0]
    ranks = who([straggler.rank for straggler in group], [worst.host])
    bound = "up to " if len(group) > 1 else ""
    return (
        f"{_capitalised(ranks)} kept the others waiting for {bound}{duration(worst.seconds)}, "
        f"{worst.share:.0%} of job {label(worst.job)}."
    )


def gaps(summary: Summary) -> list[str]:
    """Lines on what could not be read."""
    lines = [
        f"Not read: {first_line(unread.path, _MAX_PATH_CHARACTERS)}: {first_line(unread.reason)}."
        for unread in summary.unread[:_MAX_LISTED]
    ]
    if len(summary.unread) > _MAX_LISTED:
        more = counted(len(summary.unread) - _MAX_LISTED, "more file")
        lines.append(f"Not read: {more}, which --json lists.")
    if summary.unusable_lines:
        lines.append(f"{counted(summary.unusable_lines, 'line')} could not be used.")
    if summary.newer_records:
        lines.append(
            f"{counted(summary.newer_records, 'record')} in a newer format could not be read. "
            "Upgrade collsafe."
        )
    return lines


def nothing_found(folder: str) -> str:
    return (
        f"There are no records in {folder}, so nothing is known of any job. "
        "Each job writes some as it starts, if COLLSAFE_JOURNAL names this folder. "
        "Under collsafe 0.2.0, a healthy job wrote none."
    )


def by_urgency(jobs: list[Job]) -> list[Job]:
    """The jobs that need attention most come first, and of those the latest."""
    order = {outcome: position for position, outcome in enumerate(Outcome)}

    def urgency(job: Job) -> tuple[bool, int, float]:
        is_unsaved = job.rescue is not None and job.rescue.saved.is_loss
        return not is_unsaved, order[job.outcome], -job.began

    return sorted(jobs, key=urgency)


def _some_jobs(jobs: list[Job]) -> str:
    return f"job {label(jobs[0].job)}" if len(jobs) == 1 else f"{len(jobs):,} jobs"


# One job


def job_name(job: Job) -> str:
    """The job's name, with what else its user may know it by."""
    known_as = [program(job)]
    if job.slurm_job:
        known_as.append(f"Slurm job {label(job.slurm_job)}")
    details = ", ".join(filter(None, known_as))
    return f"Job {label(job.job)} ({details})" if details else f"Job {label(job.job)}"


def program(job: Job) -> str:
    return _name(job.program)


def extent(job: Job) -> str:
    text = f"{counted(job.world_size, 'rank')}, from {moment(job.began)}"
    text += f", for {'at least ' if _is_cut_short(job) else ''}{duration(job.seconds)}"
    if job.steps:
        text += f" and {'at least ' if _is_cut_short(job) else ''}{counted(job.steps, 'step')}"
    return text


def ran(job: Job) -> str:
    """How long the job has run, for a table."""
    return f"{'>' if _is_cut_short(job) else ''}{duration(job.seconds)}"


def _is_cut_short(job: Job) -> bool:
    """Whether the job has lived on after its last record."""
    return job.ended_by is None and job.outcome is not Outcome.FINISHED


def job_cost(job: Job) -> str:
    """What the job's incidents have cost, such as ``2 steps, 1.4 s (13%)``. It may be empty."""
    parts = [counted(job.steps_lost, "step")] if job.steps_lost else []
    if job.seconds_lost:
        share = share_of(job.seconds_lost, job.seconds)
        percent = f"{share:.0%}" if share >= 0.01 else "<1%"
        parts.append(f"{duration(job.seconds_lost)} ({percent})")
    return ", ".join(parts)


def brief_reason(job: Job) -> str:
    """A few words to follow the outcome, in a table."""
    end = job.ended_by
    parts = []
    if end is not None and job.outcome is Outcome.FAILED:
        culprits = f", {who(end.ranks, end.hosts)}" if end.ranks else ""
        parts.append(f"{_name(end.cause) or 'an error'}{culprits}")
    elif end is not None and job.outcome is Outcome.EXITED:
        parts.append(_exit_call(job, end))
        if job.exit_status is None:
            parts.append("status not seen")
    elif end is not None:
        parts.append(_name(end.cause))
    if job.has_left_group:
        parts.append("left its group with no error")
    if job.silent_ranks:
        parts.append(f"lost {who(job.silent_ranks, job.silent_hosts)}")
    if job.restarted_as is not None:
        parts.append("restarted")
    elif job.restart_of is not None:
        parts.append("after a restart")
    if job.replacements:
        inexact = ", not exact" if job.caveats else ""
        parts.append(f"{counted(job.replacements, 'replacement')}{inexact}")
    if job.warnings:
        parts.append(counted(len(job.warnings), "warning"))
    return "; ".join(parts)


def brief_save(job: Job) -> str:
    """Where the job's last rescue or stop has saved, or that it has not."""
    save = job.rescue
    if save is None:
        return "no rescue" if job.outcome in _LOSES_WORK else ""
    return first_line(save.path, _MAX_PATH_CHARACTERS) or save_label(save.saved)


def fate(job: Job) -> list[str]:
    """Sentences on how the job ended, and on what followed."""
    lines = [_ending(job)]
    if job.ended_by is not None and job.ended_by.problem:
        lines.append(f"It could not go on, since {first_line(job.ended_by.problem).rstrip('.')}.")
    if job.silent_ranks:
        ranks = _capitalised(who(job.silent_ranks, job.silent_hosts))
        lines.append(f"{ranks} left no last record, as after SIGKILL or a crash.")
    if job.unheard_ranks:
        lines.append(f"{job.unheard_ranks:,} of its {job.world_size:,} ranks left no records here.")
    if job.restart_of is not None:
        lines.append(f"It is a restart of job {label(job.restart_of)}.")
    if job.restarted_as is not None:
        lines.append(f"It was restarted as job {label(job.restarted_as)}.")
    if job.outcome in _LOSES_WORK and not job.saves:
        lines.append("No rescue is on record, so only the program's own checkpoints remain.")
    if job.outcome is Outcome.STOPPED and not job.saves:
        lines.append("No checkpoint of this stop is on record. The program may have written one.")
    return lines


def _ending(job: Job) -> str:
    end = job.ended_by
    last = moment(job.last_record)
    if job.has_left_group:
        left = f"It had destroyed its process group with no error by {last}"
        if job.outcome is Outcome.RUNNING:
            return f"Still running. {left}."
        return f"{left}. How the program ended after that is not on record."
    if end is None:
        return {
            Outcome.FINISHED: f"Finished at {last}.",
            Outcome.RUNNING: f"Still running. The figures are as of {last}.",
            Outcome.STUCK: (
                f"Still alive, but stuck. collsafe status says where. The figures are as of {last}."
            ),
            Outcome.KILLED: (
                "Killed outright, as by SIGKILL, a crash or os._exit, after its last record at "
                f"{last}. A job writes one every {duration(timing.TOTALS_INTERVAL)}."
            ),
            Outcome.UNKNOWN: (
                "No end is on record, and the job cannot be found from here. "
                f"Its last record is of {last}."
            ),
        }[job.outcome]

    line = f"{job.outcome.value.capitalize()} at {moment(end.time)}"
    if step(end):
        line += f", {'after' if end.after_step else 'in'} {step(end)}"
    if job.outcome is Outcome.EXITED:
        return f"{line}, by {_exit_call(job, end)}{_exit_remark(job, end)}"
    if end.ranks:
        line += f", by {who(end.ranks, [])}"
    if job.outcome is not Outcome.FAILED:
        return f"{line}: {first_line(end.message, _MAX_MESSAGE_CHARACTERS) or _name(end.cause)}."
    return f"{line}: {title(end)}"


def _exit_call(job: Job, end: Event) -> str:
    call = "sys.exit" if job.exit_status is None else f"sys.exit({job.exit_status})"
    is_by_all = len(end.ranks) == job.world_size
    return call if is_by_all or not end.ranks else f"{call} on {who(end.ranks, [])}"


def _exit_remark(job: Job, end: Event) -> str:
    if end.message and end.message != str(job.exit_status):
        return f": {first_line(end.message, _MAX_MESSAGE_CHARACTERS)}"
    if job.exit_status is None:
        return ". No error is on record, and the exit status was not seen."
    return "."


def replacements(job: Job) -> str:
    """Which ranks were replaced, and what that has cost. Empty if none was."""
    if not job.replaced:
        return ""
    ranks = [f"{who([rank.rank], [rank.host])} {times(rank.count)}" for rank in job.replaced]
    return f"Replaced: {_listed(ranks)}. That took {duration(job.seconds_replacing)}."


def caveats(job: Job) -> list[str]:
    return [
        f"After the replacement of {name_ranks(caveat.ranks)} the run may differ from an "
        f"undisturbed one, since {first_line(caveat.reason, _MAX_PATH_CHARACTERS).rstrip('.')}."
        for caveat in job.caveats
    ]


def save_label(saved: Saved) -> str:
    return _SAVE_LABELS[saved]


def save(record: Save) -> str:
    return f"{save_label(record.saved)}: {first_line(record.message, _MAX_PATH_CHARACTERS)}"


def warning(finding: Event) -> str:
    return f"Warning: {first_line(finding.message, _MAX_PATH_CHARACTERS).rstrip('.')}."


# Incidents


def title(failure: Cause | Event) -> str:
    """The class and the message, such as ``KeyError: 'labels'``. Either may be missing."""
    class_name = _name(failure.cause)
    message = first_line(failure.message, _MAX_MESSAGE_CHARACTERS)
    if class_name and message:
        return f"{class_name}: {message}"
    return class_name or message


def cause_title(cause: Cause) -> str:
    """Each wait has a message of its own, so waits are named by the ranks that were late."""
    if not cause.count:
        return f"Waits for {who(cause.ranks, cause.hosts)}, beyond those that have records"
    if cause.kinds.keys() == {"wait"} and cause.ranks:
        return f"Long waits for {who(cause.ranks, cause.hosts)}"
    return title(cause)


def cause_details(cause: Cause) -> str:
    if not cause.count:
        return "measured by how much longer the other ranks have waited"
    if cause.kinds.keys() == {"wait"} and cause.ranks:
        return f"such as: {first_line(cause.message, _MAX_MESSAGE_CHARACTERS)}"
    parts = [kinds(dict(cause.kinds.most_common()))]
    if cause.ranks:
        parts.append(who(cause.ranks, cause.hosts))
    sites = dict.fromkeys(filter(None, (site(place.traceback) for place in cause.places.values())))
    if sites:
        parts.append(f"at {_listed(list(sites))}")
    return "; ".join(parts)


def site(traceback: str) -> str:
    """The innermost line of the user's, such as ``train.py:12 in forward``. Empty if none is."""
    frames = _FRAME.findall(traceback)
    users_frames = [frame for frame in frames if not _LIBRARY_FILE.search(frame[0])]
    if not frames:
        return ""
    path, line, function = (users_frames or frames)[-1]
    return _name(f"{path.rpartition('/')[2]}:{line} in {function}")


def step(incident: Event) -> str:
    """Such as ``step 180``. Under a trainer it is the number that the trainer has logged."""
    if incident.trainer_step is not None:
        return f"the trainer's step {incident.trainer_step:,}"
    return "" if incident.step is None else f"step {incident.step:,}"


def who(ranks: Collection[int], hosts: Collection[str]) -> str:
    """Such as ``ranks 2-3 on node1``."""
    names = sorted(set(filter(None, hosts)))
    if not names:
        return name_ranks(ranks)
    if len(names) > _MAX_LISTED:
        return f"{name_ranks(ranks)} on {len(names):,} hosts"
    return f"{name_ranks(ranks)} on {_listed([_name(name) for name in names])}"


def kinds(counts: Mapping[str, int]) -> str:
    """The count of each kind of incident, such as ``7 retry, 2 skip``."""
    shown = list(counts.items())[:_MAX_KINDS]
    return ", ".join(f"{count:,} {label(kind)}" for kind, count in shown)


def memory(figures: Mapping[str, object]) -> str:
    """Such as ``allocated 71 GiB, total 80 GiB``."""
    sizes = {
        name.replace("_", " "): _units.size(value)
        for name, value in figures.items()
        if isinstance(value, int | float) and 0 <= value < _MAX_BYTES
    }
    return table(sizes)


def table(figures: Mapping[str, object]) -> str:
    shown = list(figures.items())[:_MAX_FIGURES]
    return ", ".join(_name(f"{name} {value}") for name, value in shown)


def label(text: str) -> str:
    return first_line(text, _MAX_LABEL_CHARACTERS)


def _name(text: str) -> str:
    return first_line(text, _MAX_NAME_CHARACTERS)


def _listed(items: list[str]) -> str:
    """Such as ``a, b and c``, or ``a, b, c and 4 more``."""
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], f"{len(items) - _MAX_LISTED:,} more"]
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
