"""Run an unmodified script so that errors reach every rank, deadlocks are diagnosed, and the job ends."""

from __future__ import annotations

import argparse
import os
import sys

from .. import _settings, _trace
from .._imports import after_import, load
from . import _script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Under a launcher: torchrun --nproc-per-node 8 -m collsafe run train.py, or mpiexec -n 8 collsafe run train.py"
    )
    parser.add_argument(
        "--timeout",
        type=_script.duration,
        metavar="DURATION",
        help="how long ranks may wait without progress (default: COLLSAFE_TIMEOUT, else 1800)",
    )
    _script.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    command = _script.command_of(arguments)
    if arguments.timeout:
        os.environ["COLLSAFE_TIMEOUT"] = str(arguments.timeout)
    try:
        settings = _settings.read()
        _trace.first_use()
    except ValueError as error:
        arguments.parser.error(str(error))
    watching, on_mpi = [], []

    def watch() -> None:
        watching.append(load("_backends.c10d"))
        watching[0].watch(settings.timeout)

    def watch_mpi() -> None:
        if load("_backends.mpi.team").watch(settings.timeout):
            on_mpi.append(load("_backends.mpi.process"))

    if not settings.disable:
        after_import("torch", watch)
        after_import("mpi4py.MPI", watch_mpi)
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # It was for finding collsafe. The script gets its own.
    try:
        _script.run_as_main(command)
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        error.__traceback__ = frames
        sys.last_value = shown = watching[0].last_error(error) if watching else error
        sys.excepthook(type(shown), shown, shown.__traceback__)
        for program in on_mpi:
            program.last_error(shown)
        return 1
    except SystemExit as stop:
        for program in on_mpi if stop.code else ():
            program.last_error(stop)
        raise
    return 0
