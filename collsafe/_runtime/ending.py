"""See to it that a process which cannot go on does end, and that its launcher learns the reason.

Raising an error is not always enough. The thread may be in a call that never returns, or the
program may hang on its way out, in ``destroy_process_group`` or in a destructor. So whenever the
process must soon reach some point, such as its exit, a *reaper* thread waits for it to get there,
and ends the process if the time runs out.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import math
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import NoReturn

from collsafe import _settings
from collsafe._protocol import report, timing
from collsafe._protocol.causes import verdict_of
from collsafe._protocol.messages import Verdict
from collsafe._protocol.text import duration
from collsafe._runtime import journal, launchers, patches
from collsafe._runtime.cpython import frames

__protected__ = True

EXIT_STATUS = 70
"""The status of a process that collsafe had to end (EX_SOFTWARE)."""
_STDERR = 2

before_exit: list[Callable[[], None]] = []
"""Last steps of ``end_process``, such as letting peers finish with a store that this one hosts."""
is_saving = False
"""Whether a rescue is saving. Meanwhile only the save's own deadline ends the process."""

_rank: int | None = None
"""This process's rank, once uncaught errors are watched for."""
_is_exiting_on_error = False
_teardown_done: threading.Event | None = None
"""What a reaper waits for, while ``destroy_process_group`` is holding up an error."""


# Ending the process


def end_process(text: str) -> NoReturn:
    """Print ``text``, take the last steps and exit.

    Each step has a time limit, since a stuck thread may hold a lock that it needs, such as that of
    a stream.
    """

    def flush_streams() -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    def write_text() -> None:
        os.write(_STDERR, f"{text}\n".encode(errors="backslashreplace"))

    def close_journal() -> None:
        journal.close(getattr(sys, "last_value", None), forced_by=text.removeprefix("collsafe: "))

    _try_within(timing.FLUSH_WAIT, flush_streams)
    _try_within(timing.FLUSH_WAIT, write_text)
    _try_within(timing.FLUSH_WAIT, _wait_until_text_is_read)
    # This comes first, since MPI's last step does not return.
    _try_within(timing.LAST_STEP_WAIT, close_journal)
    for step in before_exit.copy():
        _try_within(timing.LAST_STEP_WAIT, step)
    os._exit(EXIT_STATUS)


def _wait_until_text_is_read() -> None:
    """Wait until the launcher has emptied the pipe. On an abort, MPICH's drops what is left."""
    import fcntl  # Only POSIX systems have these two, and a single process also runs elsewhere.
    import termios

    if not stat.S_ISFIFO(os.fstat(_STDERR).st_mode):
        return
    nothing_unread = bytes(4)
    while fcntl.ioctl(_STDERR, termios.FIONREAD, nothing_unread) != nothing_unread:
        time.sleep(timing.MPI_NAP)  # A pipe has no event for having become empty.


def _try_within(seconds: float, step: Callable[[], object]) -> None:
    """Run ``step`` in a thread, wait for it for at most that long, and ignore its errors."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            step()

    # No thread can start once the interpreter is shutting down.
    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=attempt, name="collsafe-exit", daemon=True)
        thread.start()
        thread.join(seconds)


def end_unless(
    done: threading.Event,
    ident: int,
    seconds: float,
    reason: str,
    text: str = "",
    *,
    even_while_saving: bool = False,
) -> None:
    """Start a reaper, which ends the process unless ``done`` is set within ``seconds``.

    While a debugger has the thread, or a rescue is saving, the reaper waits for another
    ``seconds``.

    Args:
        ident: The thread that should set ``done``. Its stack is printed.
        reason: A clause that says what did not happen in time.
        text: Printed first. It is the error that the end of the process would otherwise hide.
    """

    def reap() -> None:
        while not done.wait(min(seconds, threading.TIMEOUT_MAX)):
            frame = frames.of_thread(ident)
            if frames.in_debugger(frame):
                continue
            if is_saving and not even_while_saving:
                continue
            notice = (
                f"collsafe: {reason} after {duration(seconds)}. "
                f"Ending the process with status {EXIT_STATUS}."
            )
            parts = [text, notice, frames.stack(frame).rstrip()]
            end_process("\n".join(part for part in parts if part))

    # No thread can start once the interpreter is shutting down.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=reap, name="collsafe-reaper", daemon=True).start()


@contextlib.contextmanager
def saving(seconds: float, text: str) -> Iterator[None]:
    """Give a rescue's save ``seconds`` to finish, and hold off all other reapers meanwhile.

    ``text`` is the error that a save which hangs would hide.
    """
    global is_saving
    done = threading.Event()
    is_saving = True
    end_unless(
        done,
        threading.get_ident(),
        seconds,
        reason="the rescue's save had not returned",
        text=text,
        even_while_saving=True,
    )
    try:
        yield
    finally:
        is_saving = False
        done.set()


# An error that nothing has caught


def watch_for_uncaught(rank: int) -> None:
    """From now on an uncaught ``RankError`` ends the process, whatever would keep it alive."""
    global _rank
    _rank = rank

    def wrap(earlier_hook: Callable[..., None]) -> Callable[..., None]:
        def hook(
            error_class: type[BaseException], error: BaseException, tb: TracebackType | None
        ) -> None:
            returns_to_prompt = hasattr(sys, "ps1") or sys.flags.inspect
            if not returns_to_prompt:
                exiting_on(error)
            earlier_hook(error_class, error, tb)

        return hook

    patches.replace(patches.Patch.EXCEPTHOOK, sys, "excepthook", wrap)


def exiting_on(error: BaseException | None) -> None:
    """The program is exiting on ``error``. If that is collsafe's, see that the exit is prompt."""
    global _is_exiting_on_error
    verdict = verdict_of(error)
    if verdict is None or _rank is None or _is_exiting_on_error:
        return
    _is_exiting_on_error = True
    text = str(error) if isinstance(error, Exception) else ""
    tell_torchrun(verdict, _rank, text)

    grace = _settings.latest.grace
    if grace == math.inf:
        return
    never_set = threading.Event()
    main_thread = threading.main_thread().ident or 0
    end_unless(
        never_set, main_thread, grace, reason="the process had not exited on its uncaught error"
    )
    # Python stops its threads, and so the reaper, before destructors run. But the destructor of a
    # process group can block. So also start faulthandler's timer, which runs in C. Its delay leaves
    # the reaper time to take its last steps first.
    seconds = grace + timing.LAST_STEP_WAIT + 2 * timing.FLUSH_WAIT
    with contextlib.suppress(Exception):
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)


def watch_teardown(ident: int, frame: FrameType | None) -> None:
    """Limit how long ``destroy_process_group`` may hold up an error. A monitor calls it regularly.

    While a ``finally`` clause is blocked in that function, the error does not count as uncaught
    yet, so ``exiting_on`` has not run. ``frame`` is the innermost frame of thread ``ident``.
    """
    global _teardown_done
    verdict = verdict_of(frames.handled_by(ident))
    is_in_teardown = any(
        caller.f_code.co_name == "destroy_process_group" for caller in frames.walk(frame)
    )
    if not is_in_teardown:
        teardown_over()
    elif verdict is not None and _teardown_done is None:
        _teardown_done = threading.Event()
        text = f"collsafe: {report.render(verdict)}"
        end_unless(
            _teardown_done,
            ident,
            _settings.latest.grace,
            reason="destroy_process_group had not returned",
            text=text,
        )


def teardown_over() -> None:
    """Call off the reaper that ``watch_teardown`` has started, if there is one."""
    global _teardown_done
    if _teardown_done is not None:
        _teardown_done.set()
        _teardown_done = None


# The launcher


def tell_torchrun(verdict: Verdict, rank: int, text: str = "") -> None:
    """Write the error file that torchrun prints. ``text`` replaces the verdict's own report."""
    path = launchers.torchrun_error_file()
    if path is None:
        return

    # torchrun presents the file with the earliest timestamp as the root cause. So a rank that has
    # caused the failure dates its file earlier, and its peers date theirs later.
    is_culprit = bool(verdict.causes) and rank in verdict.causes[0].ranks
    shift_seconds = -timing.LAST_STEP_WAIT if is_culprit else 1
    timestamp = int(time.time()) + int(shift_seconds)

    details = {"py_callstack": text or report.render(verdict), "timestamp": str(timestamp)}
    with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
        json.dump({"message": {"message": report.headline(verdict), "extraInfo": details}}, file)
