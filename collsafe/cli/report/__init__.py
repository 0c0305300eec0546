"""``collsafe report``: sum up a journal, whose format is in docs/journal-format.md.

An *incident* is a record of something that happened to a job, such as a skipped step or a long
wait. Records are added up as they are read, so a long journal takes little more memory than a short
one. Every string in a journal may be hostile, so each is escaped and cut short where it is shown.

- ``reading`` turns the files into ``record``s, and ``kinds`` and ``saves`` say what those mean.
- ``tally`` adds them up by job, and ``causes`` by cause. ``kept`` lists the kept batches, and
  ``replacements`` has a job's replaced ranks.
- ``outcomes`` and ``liveness`` find how each job ended, ``delays`` what its slow ranks have cost,
  and ``suspects`` which ranks and hosts stand out. ``jobs`` and ``summary`` hold the results.
- The summary is printed as JSON, or put into ``words``: by ``text`` for the terminal, and by
  ``page`` and ``timeline`` for a browser.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from collsafe._protocol.text import printable
from collsafe.cli.report import page, text
from collsafe.cli.report.reading import Journal, is_part_of_a_journal
from collsafe.cli.report.summary import Sums, summarise

SUMMARY = (
    "Sum up a journal: how each job ended, what it cost, what was saved and where, "
    "and which host to take out."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="what COLLSAFE_JOURNAL named, or one file of it"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write one page that needs no network"
    )


def execute(arguments: argparse.Namespace) -> int:
    """Returns 1 if a path cannot be used, or if no record could be read. Otherwise 0."""
    folder = str(arguments.folder)
    page_path = arguments.html and arguments.html.expanduser()
    try:
        if page_path and is_part_of_a_journal(page_path):
            return _refuse(page_path, "that is a journal's file. Give the page a name in .html")
        journal = Journal(arguments.folder.expanduser())
        sums = Sums(journal)
        summary = summarise(journal, sums)
        _print(summary.as_json() if arguments.json else text.render(summary, folder))
        if page_path:
            page_path.write_text(page.render(summary, sums, journal, folder), encoding="utf-8")
    except OSError as error:
        return _refuse(error.filename or page_path or folder, error.strerror)
    return 0 if summary.jobs else 1


def _refuse(path: object, reason: object) -> int:
    print(printable(f"collsafe report: {path}: {reason}"), file=sys.stderr)
    return 1


def _print(output: str) -> None:
    """Print the output, with escapes for the characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader has had enough. Python flushes once more at exit, and would report that.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
