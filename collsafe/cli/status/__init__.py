"""``collsafe status``: what each rank of a running job is doing now.

``inquiry`` asks the ranks for their notes, as ``_runtime/status`` describes. ``jobs`` and ``waits``
work out what those mean. ``text`` words that, ``data`` gives it as JSON, and ``screen`` keeps it on
a terminal.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.text import printable
from collsafe.cli.status import data, inquiry, jobs, text
from collsafe.cli.status.jobs import JobState, Overview
from collsafe.cli.status.text import Line, Tone

SUMMARY = (
    "Say whether a job is making progress, which rank the others wait for, and where each rank is."
)

_NO_JOB = 1


class _Look(NamedTuple):
    """The outcome of asking once."""

    overview: Overview
    problem: str = ""
    """Why no job was found, if none was."""

    @property
    def exit_status(self) -> int:
        state = self.overview.state
        return _NO_JOB if state is None else state.value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if the job is running, 3 if it is stuck, 4 if it has ended, "
        "5 if it was killed, and 1 if no job is found."
    )
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        metavar="DIR",
        help="the journal's folder (default: ask your jobs on this host)",
    )
    parser.add_argument(
        "--stacks", action="store_true", help="add all threads, and the workers of loaders"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument(
        "--watch", action="store_true", help="ask again and again, until the job is over"
    )


def execute(arguments: argparse.Namespace) -> int:
    """Returns the value of the job's ``JobState``, or 1 if no job is found."""
    if sys.platform == "win32":
        arguments.parser.error("this command does not work on Windows. Use Linux, or WSL 2.")
    folder = None if arguments.folder is None else os.path.expanduser(arguments.folder)
    output = _Output(arguments)
    try:
        if arguments.watch:
            return _watch(folder, output).exit_status
        look = _look(folder, with_stacks=arguments.stacks)
        output.print(look)
        return look.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def states(folder: str | os.PathLike[str]) -> dict[str, JobState]:
    """The state of the latest jobs with a journal in ``folder``, by their names in the journal.

    A job that this user cannot ask, or that was over long ago, is left out.
    """
    try:
        found = inquiry.inquire(os.fspath(folder), with_stacks=False).jobs
    except inquiry.NoAnswer:
        return {}
    judged = [jobs.judge(job.readings) for job in found]
    return {reading.note.job: job.state for job in judged for reading in job.readings.values()}


def _look(folder: str | None, *, with_stacks: bool) -> _Look:
    try:
        findings = inquiry.inquire(folder, with_stacks=with_stacks)
    except inquiry.NoAnswer as error:
        return _Look(jobs.overview([]), str(error))
    overview = jobs.overview(jobs.judge(job.readings) for job in findings.jobs)

    if overview.present:
        return _Look(overview)
    if findings.has_foreign_notes:
        return _Look(overview, "the job runs another version of collsafe. Ask with that one.")
    if folder is None:
        return _Look(
            overview,
            "none of your jobs on this host has come to collsafe. "
            "For a job on other hosts, name its journal's folder.",
        )
    return _Look(
        overview,
        f"none of your jobs has kept its journal in {folder}. Only a job's own user can ask. "
        "On a host of the job, collsafe status needs no folder.",
    )


def _watch(folder: str | None, output: _Output) -> _Look:
    """Ask until a job that was alive is over, or nobody reads any more. Returns the last look."""
    was_alive = False
    with output.watching() as show:
        while True:
            began_at = time.monotonic()
            look = _look(folder, with_stacks=output.with_stacks)
            state = look.overview.state
            is_alive = state is not None and state.is_alive
            if was_alive and state is not None and not is_alive:
                break
            was_alive = was_alive or is_alive
            show(look)
            if output.is_closed:
                return look
            time.sleep(max(0.0, began_at + timing.WATCH_INTERVAL - time.monotonic()))
    output.print(look)  # The screen is gone by now.
    return look


class _Output:
    """Shows looks in the form that the options ask for."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.with_stacks: bool = arguments.stacks
        self.is_closed = False
        """Whether the reader of the pipe has gone."""
        self._is_json: bool = arguments.json
        self._has_printed = False

    def print(self, look: _Look) -> None:
        if self._is_json:
            self._write(
                data.render(look.overview, with_stacks=self.with_stacks, problem=look.problem)
            )
        elif look.problem:
            print(self._lines(look)[0].text, file=sys.stderr)
        else:
            gap = "\n" if self._has_printed else ""
            self._write(gap + "\n".join(line.text for line in self._lines(look)))
        self._has_printed = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[Callable[[_Look], None]]:
        """Gives a function that shows one look after another."""
        is_terminal = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        if self._is_json or not is_terminal:
            yield self.print
            return
        from collsafe.cli.status import screen  # Its library takes a while to import.

        def show(look: _Look) -> None:
            heading = f"collsafe status at {time.strftime('%H:%M:%S')}. Ctrl-C ends it."
            lines = [Line(heading, Tone.FAINT), Line(), *self._lines(look)]
            show_lines([line._replace(text=_encodable(line.text)) for line in lines])

        with screen.live() as show_lines:
            yield show

    def _lines(self, look: _Look) -> list[Line]:
        if look.problem:
            return [Line(printable(f"collsafe status: {look.problem}"))]
        return text.render(look.overview, with_stacks=self.with_stacks)

    def _write(self, output: str) -> None:
        try:
            print(_encodable(output), flush=True)
        except BrokenPipeError:
            self.is_closed = True
            # Python flushes once more at exit, and would report that.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _encodable(output: str) -> str:
    """The text, with escapes for the characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return output.encode(encoding, "backslashreplace").decode(encoding)
