"""The status as JSON. docs/status.md explains the fields, which scripts rely on."""

from __future__ import annotations

import json
from typing import Any

from collsafe.cli.status.inquiry import Presence
from collsafe.cli.status.jobs import JobStatus, Overview

_FORMAT = 1


def render(overview: Overview, *, with_stacks: bool, problem: str = "") -> str:
    """One line of JSON. ``problem`` says why no job was found, if none was."""
    state = overview.state
    return json.dumps(
        {
            "collsafe_status": _FORMAT,
            "state": "unknown" if state is None else state.word,
            "problem": problem,
            "jobs": [_in_full(job, with_stacks) for job in overview.present],
            "earlier_jobs": [_in_brief(job) for job in overview.earlier],
        }
    )


def _in_brief(job: JobStatus) -> dict[str, Any]:
    note = job.first_note
    return {
        "job": note.job,
        "state": job.state.word,
        "program": note.program,
        "world_size": job.size,
        "hosts": job.hosts,
        "step": job.step,
        "seconds_per_step": None if job.pace is None else round(job.pace, 6),
        "seconds_running": round(job.uptime, 3),
        "seconds_since_heard": round(job.age, 3),
        "error": job.error,
        "replacements": len(job.replaced),
    }


def _in_full(job: JobStatus, with_stacks: bool) -> dict[str, Any]:
    holdup = job.holdup
    return _in_brief(job) | {
        "seconds_without_progress": round(job.idle, 3) if job.state.is_alive else None,
        "waiting": holdup.waiting if holdup else [],
        "waited_for": holdup.late if holdup else [],
        "seconds_waited": round(holdup.seconds, 3) if holdup else 0,
        "being_replaced": job.being_replaced,
        "slow": job.lag.ranks if job.lag else [],
        "ranks": [_rank(job, rank, with_stacks) for rank in range(job.size)],
    }


def _rank(job: JobStatus, rank: int, with_stacks: bool) -> dict[str, Any]:
    reading = job.readings.get(rank)
    note = reading.note if reading else None
    answer = note if reading and reading.presence is Presence.ANSWERS else None
    fields: dict[str, Any] = {
        "rank": rank,
        "process": reading.presence.value if reading else "unseen",
        "host": note.process.host if note else None,
        "pid": note.process.pid if note else None,
        "step": note.step if note else None,
        "place": job.place_of(rank),
        "site": answer.site if answer else "",
        "working": answer.is_working if answer else False,
        "replacements": job.replaced.count(rank),
    }
    if with_stacks:
        stacks = answer.stacks if answer else ()
        fields["stacks"] = [{"name": stack.name, "stack": stack.text} for stack in stacks]
    return fields
