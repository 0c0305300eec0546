"""The fields of the journal's records, in format 1. docs/journal-format.md explains each one.

Later releases must read these records. So a field may be added, but none may be changed.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from collsafe._protocol.messages import Cause, Verdict
from collsafe._protocol.text import clip, first_line
from collsafe._runtime import launchers, processes
from collsafe._runtime.journal import program, tracebacks
from collsafe._runtime.journal.endings import Ending
from collsafe._runtime.journal.history import RunHistory

__protected__ = True

VERSION = 1
MEMORY = "memory"
"""The kind of ``Fact`` by which a rank that has run out of memory sends its figures to the writer.

The fact's value is a JSON list of two items: the device's figures, and the batch's shapes.
"""

_KINDS_BY_ERROR_CLASS = {
    "DivergenceError": "divergence",
    "StallError": "stall",
    "RankLostError": "lost",
    "NonFiniteError": "nonfinite",
    "SpikeError": "spike",
}
_MAX_LINE_CHARACTERS = 1000
_MAX_TRACEBACK_CHARACTERS = 16_000


def incident(history: RunHistory, kind: str, hosts: Mapping[int, str]) -> dict[str, Any]:
    """A record about the ranks in ``hosts``, with defaults for all that describes the incident."""
    ranks = sorted(hosts)
    return {
        **_header(history, kind),
        **history.place._asdict(),
        "block": "",
        "ranks": ranks,
        "hosts": [hosts[rank] for rank in ranks],
        "cause": "",
        "message": "",
        "traceback": "",
        "problem": "",
        "seconds_lost": 0.0,
        "ended": False,
    }


def totals(history: RunHistory) -> dict[str, Any]:
    """The record of how long this rank has waited for others."""
    return {**_header(history, "totals"), "waiting": round(history.seconds_waiting, 3)}


def start(history: RunHistory) -> dict[str, Any]:
    """The first record of a rank. It names the process, so that a reader can look for it."""
    restarts = launchers.torchrun_restart_count()
    return {
        **_header(history, "start"),
        "program": first_line(program.name(), _MAX_LINE_CHARACTERS),
        "restart": int(restarts) if restarts.isdecimal() else 0,
        "slurm_job": os.environ.get("SLURM_JOB_ID", ""),
        "pid": history.pid,
        "pid_started": processes.start_time(history.pid) or "",
        "machine": processes.machine(),
        **({"newcomer": True} if history.predecessors_place else {}),
    }


def exit(history: RunHistory, ending: Ending) -> dict[str, Any]:
    """The last record of a rank."""
    return {
        **_header(history, "exit"),
        **history.place._asdict(),
        "how": ending.how.value,
        "status": ending.status,
        "cause": ending.cause,
        "message": first_line(ending.message, _MAX_LINE_CHARACTERS),
    }


def _header(history: RunHistory, kind: str) -> dict[str, Any]:
    """The fields that every record has."""
    begun_steps = history.finished_steps
    if history.is_in_step:
        begun_steps += 1
    return {
        "collsafe": VERSION,
        "kind": kind,
        "time": round(time.time(), 3),
        "job": history.job,
        "world_size": history.size,
        "rank": history.rank,
        "host": socket.gethostname(),
        "steps": begun_steps,
        "elapsed": round(time.monotonic() - history.began_at, 3),
    }


def kind_of(verdict: Verdict) -> str:
    """The kind of record for a failure that was neither skipped nor retried."""
    if not verdict.causes:
        return "error"
    return _KINDS_BY_ERROR_CLASS.get(verdict.causes[0].type_name, "error")


def describe(verdict: Verdict, rank: int) -> dict[str, Any]:
    """The arguments of ``journal.record`` for a failure. ``rank`` is the one that writes.

    The arguments name all ranks that have failed, but describe only the first cause.
    """
    hosts: dict[int, str] = {}
    for cause in verdict.causes:
        hosts.update(zip(cause.ranks, cause.hosts, strict=True))

    problem = str(verdict.problem or "")
    if verdict.causes:
        first_cause = verdict.causes[0]
    else:
        first_cause = Cause(
            ranks=(rank,), hosts=("",), type_name="", message=problem, traceback="", lineage=()
        )
    return {
        "block": verdict.block,
        "hosts": hosts,
        "cause": first_cause.type_name,
        "message": first_line(first_cause.message, _MAX_LINE_CHARACTERS),
        "traceback": clip(first_cause.traceback, _MAX_TRACEBACK_CHARACTERS),
        "place": tracebacks.place_of(first_cause.traceback),
        "problem": first_line(problem, _MAX_LINE_CHARACTERS),
        **_memory_fields(verdict, first_cause.ranks[0]),
    }


def _memory_fields(verdict: Verdict, rank: int) -> dict[str, Any]:
    """The figures that ``rank`` has sent, if it has run out of memory."""
    fields = {}
    for fact in verdict.facts:
        if fact.kind == MEMORY and fact.owner == str(rank):
            with contextlib.suppress(ValueError, TypeError):  # A peer may have sent anything.
                memory, shapes = json.loads(fact.value)
                fields = {"memory": memory, "shapes": shapes}
    return fields
