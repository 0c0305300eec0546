"""The ``collsafe`` command.

Each subcommand is a module of this folder, which defines three names:

- ``SUMMARY``, its line in ``--help``.
- ``add_arguments(parser)``.
- ``execute(arguments)``, which returns the exit status. Besides the subcommand's own options,
  ``arguments`` holds ``parser``, to report a wrong use with, and ``for_script``, the words that a
  launcher has put before the subcommand and that belong to the user's script.

Importing these modules does not import torch. ``status``, ``report`` and a job on mpi4py work
without it.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from collsafe.cli import demo, drill, report, run, selftest, status
from collsafe.cli._version import version

_COMMANDS = {
    "demo": demo,
    "run": run,
    "status": status,
    "report": report,
    "drill": drill,
    "selftest": selftest,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that ``argv`` names, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)

    # deepspeed and torch.distributed.launch put this ahead of all arguments, for the script.
    for_script = []
    if words and re.fullmatch(r"--local[-_]rank=\d+", words[0]):
        for_script.append(words.pop(0))

    arguments = _make_parser().parse_args(words, argparse.Namespace(for_script=for_script))
    status: int = arguments.execute(arguments)
    return status


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="collsafe",
        description="One rank fails, every rank gets the real error, and nobody hangs.",
    )
    parser.add_argument("--version", action="version", version=version())
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute, parser=subparser)
    return parser
