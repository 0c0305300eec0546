"""The ``collsafe`` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from . import demo, drill, report, run, selftest
from ._version import version


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="collsafe", description="One rank fails, every rank gets the real error, and nobody hangs."
    )
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("demo", demo), ("run", run), ("report", report), ("drill", drill), ("selftest", selftest)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, parser=command)
    arguments = parser.parse_args(argv)
    status: int = arguments.execute(arguments)
    return status
