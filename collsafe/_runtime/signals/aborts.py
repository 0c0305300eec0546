"""Hold up Gloo's abort of this process, for long enough that the ranks can find its cause.

When a peer sends more than this rank expects, Gloo throws in a thread of its own, and so aborts the
process. The rank would then be lost without a word on which call it had made. So SIGABRT gets a
handler that only sleeps. It stops the one thread that has failed, and the monitor goes on answering
its peers. When the sleep is over the abort takes its course, so the delay has a bound whatever
else happens.

Any other SIGABRT is let through as soon as a monitor sees it. That holds even after the sleep,
since a signal that did not come from ``abort`` would otherwise be swallowed.
"""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path

from collsafe._protocol import exceptions, report, timing
from collsafe._runtime import ending
from collsafe._runtime.job import Job
from collsafe._runtime.signals import handlers

__protected__ = True

_GLOO_THREADS = ("gloo_", "pt_gloo")
"""How the names of the threads begin in which Gloo reads from its connections."""
_MARK = signal.SIGURG
"""The handler blocks this along with SIGABRT, which shows the thread that it is in."""

_is_armed = False
is_held = False
"""Whether Gloo has aborted this process, which has some seconds left."""


def arm() -> None:
    """Install the handler, unless the program has one of its own, such as faulthandler's."""
    global _is_armed
    if not handlers.is_claimed(signal.SIGABRT):
        _is_armed = handlers.sleep_once_on(signal.SIGABRT, also_blocking=_MARK)


def disarm() -> None:
    """Take the handler away. An abort that it has held up unseen takes its course now."""
    global _is_armed
    if not _is_armed:
        return
    _is_armed = False
    if not is_held and handlers.has_slept_on(signal.SIGABRT, _MARK):
        os.kill(os.getpid(), signal.SIGABRT)
    handlers.stop_sleeping_on(signal.SIGABRT)


def attend(job: Job) -> None:
    """Act on an abort that the handler is holding up, if there is one. A monitor calls it often."""
    global is_held
    if not _is_armed or is_held or not handlers.has_slept_on(signal.SIGABRT, _MARK):
        return
    if not _aborting_thread().startswith(_GLOO_THREADS):
        disarm()
        return
    is_held = True
    job.system.start("abort", lambda: _report_and_exit(job))


def _aborting_thread() -> str:
    """The name of the thread that sleeps in the handler. Empty if none does."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError, KeyError):  # The thread may have ended.
            lines = (task / "status").read_text(errors="replace").splitlines()
            fields = dict(line.partition(":")[::2] for line in lines)
            if _is_mask_of_handler(int(fields["SigBlk"], 16)):
                return fields["Name"].strip()
    return ""


def _is_mask_of_handler(mask: int) -> bool:
    def is_blocked(number: signal.Signals) -> bool:
        return bool(mask >> (number - 1) & 1)

    # Some libraries start their threads with all signals blocked.
    return is_blocked(signal.SIGABRT) and is_blocked(_MARK) and not is_blocked(signal.SIGWINCH)


def _report_and_exit(job: Job) -> None:
    """Print the job's error. The thread of the blocks cannot, since Gloo will never release it."""
    if not job.has_ended.wait(timing.ABORT_HOLD):
        return
    verdict = job.state.verdict
    assert verdict is not None
    error_name = type(exceptions.build(verdict, exits=False)).__name__
    ending.end_process(f"collsafe: {error_name}: {report.render(verdict)}")
