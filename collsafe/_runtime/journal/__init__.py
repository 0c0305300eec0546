"""The record of incidents, for ``COLLSAFE_JOURNAL`` and ``on_incident``.

An *incident* is anything that costs a job time: a skip, a retry, a long wait, a rescue, its end.
Each becomes one record, which goes to this process's file and to the listeners. The file also gets
the rank's ``start``, its ``totals`` and its ``exit``, which are no incidents. A healthy step writes
nothing. docs/journal-format.md has the format.

To add a kind of incident, call ``record`` with its name and any fields of its own, and give it a
row in that page. The report shows it as it is, or as ``collsafe.cli.report.kinds`` says.

This file decides what is recorded, and by which rank. ``history`` has what a process counts between
records, ``records`` their fields, ``file`` the writing, and ``alerts`` the listeners. ``endings``
and ``program`` find out how the process ends.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from collsafe import _settings
from collsafe._protocol import report, timing
from collsafe._protocol.messages import Verdict
from collsafe._runtime import exit_calls, launchers, succession
from collsafe._runtime.journal import alerts, endings, program, records
from collsafe._runtime.journal.alerts import Listener as Listener
from collsafe._runtime.journal.alerts import listeners as listeners
from collsafe._runtime.journal.endings import Ending, How
from collsafe._runtime.journal.file import JournalFile
from collsafe._runtime.journal.history import RunHistory
from collsafe._runtime.journal.records import MEMORY as MEMORY
from collsafe._runtime.journal.records import VERSION as VERSION
from collsafe._runtime.signals import sigterm

__protected__ = True

_history = RunHistory(job="", rank=0, size=1)
"""The present run. Until ``join`` is called, this is a placeholder with no job name."""
_trainer_step: int | None = None
"""A trainer's own number for the step that is running. It is kept without a journal too."""


def is_on() -> bool:
    """Whether records would go anywhere."""
    return bool(_settings.latest.journal or listeners) and not succession.is_hidden


# The run


def join(job: str, rank: int, size: int) -> None:
    """Begin a new run. ``job`` is a name that all its ranks share, and that no other job has."""
    earlier = _history
    legacy = succession.legacy
    if legacy is not None and succession.replacement is not None and earlier.legacy is None:
        # This is a newcomer. Its set-up may have opened a step, so its history goes on.
        run().take_over(job, rank, size, legacy)
        _open_file(_history)
        return
    if earlier.pid == os.getpid() and earlier.ending is None:
        # The process has run blocks by itself, or on another back end, and now goes on in this job.
        _write_exit(earlier, endings.FINISHED, continued_as=job)
    elif earlier.pid == os.getpid() and earlier.ending == endings.LEFT:
        _write_exit(earlier, endings.FINISHED)  # Its program has gone on to make another group.
    _begin_run(RunHistory(job, rank, size))
    _history.legacy = legacy
    if legacy is not None:
        _history.bequeath(legacy)
    _open_file(_history)


def rename(old: str, new: str) -> None:
    """Go on under the name that the ranks have agreed on, if ``old`` is still the present run."""
    history = _history
    if history.job != old or history.ending is not None:
        return
    if history.file is None:
        history.job = new
        return
    last_record = records.exit(history, endings.FINISHED) | {"continued_as": new}
    _append(history, last_record, is_final=True)
    history.job = new
    _append(history, records.start(history), is_final=True)


def run() -> RunHistory:
    """The present run. A process that has joined no job, or is a forked child, begins its own."""
    if not _history.job or _history.pid != os.getpid():
        place = launchers.launched_as() or launchers.ALONE
        # A child of a process that has a run, such as a loader's worker, is no job of its own.
        is_job = not _history.job
        _begin_run(RunHistory(os.urandom(6).hex(), place.rank, place.size, is_job))
    return _history


def _begin_run(history: RunHistory) -> None:
    global _history
    if _history.file is not None and _history.pid == os.getpid():
        _history.file.close()
    _history = history
    _close_at_exit(history.pid)


def begin_step(number: int | None = None, trainer_step: int | None = None) -> bool:
    """Note the start of a step.

    ``number`` is given where a trainer has a count of its own. ``trainer_step`` is the number under
    which the trainer is going to log the step.

    Returns whether ``end_step`` must follow. That is not needed inside another step. Steps are
    counted without a journal too, for ``collsafe status``.
    """
    global _trainer_step
    if trainer_step is not None:
        _trainer_step = trainer_step
    history = run()
    if history.is_in_step:
        return False
    if history.file is None:
        _open_file(history)
    history.exit_request = None  # If there was one, the program has caught it.
    history.is_in_step = True
    history.trainer_step = trainer_step
    history.step_number = history.finished_steps if number is None else number
    history.lost_since = time.monotonic()
    history.waiting_accounted_for = history.seconds_waiting
    history.shapes = {}
    if history.legacy is not None:
        history.bequeath(history.legacy)
    if history.lost_since - history.totalled_at > timing.TOTALS_INTERVAL:
        _write_totals()  # A single process has no monitor that would.
    return True


def present_step() -> int | None:
    """The number of the present step or of the last one, as a trainer logs it if there is one."""
    history = _history
    if history.pid != os.getpid():
        return None
    return history.step_number if history.trainer_step is None else history.trainer_step


def end_step(counts: bool = True) -> None:
    """Note the end of a step. Pass ``counts=False`` if the step is going to be tried again."""
    global _trainer_step
    _trainer_step = None
    if counts and _history.is_in_step:
        _history.finished_steps += 1
    _history.is_in_step = False
    _history.lost_since = None
    if _history.legacy is not None:
        _history.bequeath(_history.legacy)


def name_trainer_step() -> str:
    """The end of a log line, such as `` (the trainer's step 12)``. Empty without a trainer."""
    return "" if _trainer_step is None else f" (the trainer's step {_trainer_step})"


def sample(is_waiting: bool) -> None:
    """Note whether this rank is waiting for others.

    A monitor calls this at each look, so measuring the time spent waiting costs a step nothing.
    """
    history = run()
    now = time.monotonic()
    # The wait for a newcomer is part of what its own record says.
    history.sample(now, is_waiting and succession.replacement is None)
    if now - history.totalled_at > timing.TOTALS_INTERVAL:
        _write_totals()


# Incidents


def failure(verdict: Verdict, outcome: str | None = None, kept: Sequence[str] = ()) -> None:
    """Record a failure. Every rank that hears of it calls this, and one of them writes.

    ``outcome`` is the record's kind, such as ``skip``, if the failure was not simply raised.
    ``kept`` are the paths of the batches that were kept for it.
    """
    history = run()
    ends_job = bool(verdict.problem)
    if ends_job and history.fatal is not None:
        return
    seconds_lost = history.take_lost_seconds()
    ending = endings.of_verdict(verdict)
    if ends_job:
        history.fatal = ending
    elif ending.how is not How.ERROR:
        history.exit_request = ending
    if _is_writer(verdict):
        kind = outcome or records.kind_of(verdict)
        fields = records.describe(verdict, history.rank)
        if ending.how is not How.ERROR:
            fields |= {"how": ending.how.value, "status": ending.status}
        if kept:
            fields["kept"] = list(kept)
        record(kind, **fields, seconds_lost=seconds_lost, ended=ends_job)


def _is_writer(verdict: Verdict) -> bool:
    """Whether this rank is the one to record the failure.

    The writer is the lowest of the ranks that are known to be alive. If none are known, as when the
    ranks have lost touch, each of them records it.
    """
    rank = run().rank
    if verdict.survivors:
        return rank == min(verdict.survivors)
    # A rank that has raised was alive to say so. A rank that a diagnosis blames may not be.
    if verdict.causes and not report.is_diagnosis(verdict.causes[0]):
        return rank == min(verdict.causes[0].ranks)
    return True


def wait(text: str, late: Mapping[int, str], seconds: float) -> None:
    """Record a long wait for the ranks in ``late``, each with its host.

    The first line of ``text`` is the message, and any others are a stack.
    """
    if not is_on() or succession.replacement is not None:
        return
    message, _, stack = text.partition("\n")
    record(
        "wait",
        late,
        cause="a long wait",
        message=message,
        traceback=stack,
        seconds_lost=run().take_lost_seconds(waited=seconds),
    )


def wait_for_stuck(text: str, stuck: Mapping[int, str]) -> None:
    """Record the rest of a wait that has ended at the timeout, for ranks that are now replaced."""
    history = run()
    wait(text, stuck, history.seconds_waiting - history.waiting_accounted_for)


def replacement(loss: Verdict, seconds_lost: float, **fields: Any) -> None:
    """Record that this process has taken the place of the one that ``loss`` is about."""
    if not is_on():
        return
    history = run()
    place = history.predecessors_place or history.place
    fields |= records.describe(loss, history.rank) | place._asdict()
    record("replacement", seconds_lost=round(seconds_lost, 3), **fields)


def record(kind: str, hosts: Mapping[int, str] | None = None, **fields: Any) -> None:
    """Write the record of an incident, and tell the listeners.

    ``hosts`` are the ranks that it is about, each with its host. ``fields`` replace the defaults.
    """
    if succession.is_hidden:
        return
    history = run()
    entry = records.incident(history, kind, hosts or {}) | fields
    _append(history, entry, is_final=bool(entry["ended"]) or kind == "rescue")
    alerts.tell_listeners(entry)


def rescue(saved: str, path: str, text: str, seconds_lost: float = 0.0) -> None:
    """Record how this rank's save went. ``saved`` is the value of a ``SaveStatus``."""
    if not is_on():
        return
    record(
        "rescue",
        {run().rank: socket.gethostname()},
        cause="rescue",
        message=text,
        seconds_lost=round(seconds_lost, 3),
        saved=saved,
        path=path and os.path.abspath(path),
    )


# The file


def _write_totals() -> None:
    """Record how long this rank has waited. That also shows how long a killed job has lived."""
    history = run()
    history.totalled_at = time.monotonic()
    if history.file is not None:
        _append(history, records.totals(history), is_final=True)


def _append(history: RunHistory, entry: dict[str, Any], *, is_final: bool) -> None:
    file = _open_file(history)
    if file is not None:
        with contextlib.suppress(ValueError):  # A peer's figures may hold a NaN, which JSON cannot.
            file.append(entry, is_final=is_final)


def _open_file(history: RunHistory) -> JournalFile | None:
    """The run's file, if a journal is kept. A new one begins with the ``start`` record."""
    folder = _settings.latest.journal
    if not folder or succession.is_hidden:
        return None
    if history.file is None or history.file.folder != folder:
        if history.file is not None:
            history.file.close()
        history.file = JournalFile(folder, socket.gethostname(), history.rank)
        if history.is_job:
            _watch_for_end(history)
            history.file.append(records.start(history), is_final=True)
    return history.file


# The end


def _watch_for_end(history: RunHistory) -> None:
    """Prepare for the ways to end that an exit hook does not see by itself."""
    history.main_frame = program.MainFrame()
    watch_exit_calls()
    if os.name == "posix":
        sigterm.defer(terminated, is_last=True)


def watch_exit_calls() -> None:
    """Have ``note_exit`` called for each ``sys.exit``, if a journal is kept."""
    if _settings.latest.journal:
        exit_calls.listen(note_exit)


def note_exit(status: object) -> None:
    """Note that the program has asked to exit, with this argument of ``SystemExit``."""
    with contextlib.suppress(Exception):  # The argument is the user's, and may be anything.
        _history.exit_request = endings.of_exit_call(status, sys.exc_info()[1], _history.rank)


def stopping(signal_name: str, message: str, *, is_writer: bool) -> None:
    """Note that the job stops for ``stop_on``. Every rank calls this, and one ``is_writer``."""
    if not is_on():
        return
    run().stop = Ending(How.STOPPED, signal_name, message)
    if is_writer:  # Record it now, since the launcher may not wait for the save.
        record("end", cause=signal_name, message=message, ended=True, how=How.STOPPED.value)


def close(error: BaseException | None, forced_by: str = "") -> None:
    """Write the run's last records, as its process group or its process ends.

    ``error`` is the error that it ends on, if any. ``forced_by`` is the reason, if collsafe itself
    is ending the process.
    """
    history = _history
    if not history.job or history.pid != os.getpid():
        return  # This process has begun no run.
    sigterm.forget(terminated)
    if not is_on():
        return

    if error is not None:
        ending = endings.of_error(error, history.rank)
    elif forced_by:
        ending = Ending(How.ERROR, message=forced_by)
    else:
        ending = history.ending_without_error()

    with history.closing:
        if not history.is_news(ending):
            return  # This is called as the process group ends, and again as the process does.
        if history.fatal is None:
            _record_last_error(ending, history.rank)
        _write_exit(history, history.explain(ending, was_terminated=sigterm.has_come()))


def _record_last_error(ending: Ending, rank: int) -> None:
    verdict = ending.verdict
    if verdict is None:
        return
    if not ending.is_shared:
        # The error was raised outside any block, so only this rank knows of it.
        record("error", **records.describe(verdict, rank), ended=True)
    elif _is_writer(verdict):
        # The failure has its record already. This one says that nothing has caught it.
        record("end", **records.describe(verdict, rank), ended=True)


def terminated() -> None:
    """Write the last records, since SIGTERM is about to end the process."""
    history = run()
    with history.closing:
        if history.ending is not None:
            return
        ending = history.explain(endings.TERMINATED, was_terminated=True)
        if history.rank == 0 and ending == endings.TERMINATED:
            record(
                "end", cause=ending.cause, message=ending.message, ended=True, how=ending.how.value
            )
        _write_exit(history, ending)


def _write_exit(history: RunHistory, ending: Ending, **fields: Any) -> None:
    history.ending = ending
    if history.file is not None and history.is_job:
        _append(history, records.totals(history), is_final=True)
        _append(history, records.exit(history, ending) | fields, is_final=True)
        if ending.how is not How.LEFT:
            history.file.wait_for_last_lines()


@functools.cache
def _close_at_exit(pid: int) -> None:
    """Have ``close`` called at exit. The cache makes this happen only once in a process."""

    def close_on_uncaught_error() -> None:
        if hasattr(sys, "ps1"):
            _history.main_frame = None
            close(None)  # At a prompt, the last error is not what has ended the program.
        else:
            close(getattr(sys, "last_value", None))
        # The program's variables are to be freed when they always are.
        _history.main_frame = None

    def close_child() -> None:
        close(sys.exc_info()[1])

    atexit.register(close_on_uncaught_error)
    if multiprocessing.parent_process() is not None:
        # A child of ``multiprocessing`` may exit without running the hooks of ``atexit``.
        multiprocessing.util.Finalize(None, close_child, exitpriority=0)
        program.before_child_prints_its_error(close_child)
