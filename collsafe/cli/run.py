"""``collsafe run``: run a script that knows nothing of collsafe, and watch its whole job.

The script runs in this process. collsafe starts to watch when the script imports torch or mpi4py.
When the script ends, well or badly, the peers are told, so that none waits for this rank.
"""

from __future__ import annotations

import argparse
import os
import sys
from types import TracebackType

from collsafe import _settings, _trace
from collsafe._imports import after_import
from collsafe._program.watch import Watch
from collsafe._runtime.cpython import frames
from collsafe.cli import _options, _script

SUMMARY = (
    "Run an unmodified script so that errors reach every rank, deadlocks are diagnosed, "
    "and the job ends."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Under a launcher: torchrun --nproc-per-node 8 -m collsafe run train.py, "
        "or mpiexec -n 8 collsafe run train.py"
    )
    _options.add_timeout(
        parser,
        help="how long ranks may wait without progress (default: COLLSAFE_TIMEOUT, else 1800)",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="compare each collective with the other ranks' before it is issued "
        "(default: COLLSAFE_STRICT)",
    )
    _script.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    """Returns 0, or 1 if the script raised. The script's own ``SystemExit`` passes through."""
    command = _script.command_of(arguments)
    if arguments.timeout:
        os.environ["COLLSAFE_TIMEOUT"] = str(arguments.timeout)
    if arguments.strict:
        os.environ["COLLSAFE_STRICT"] = "1"
    try:
        settings = _settings.read()
        _trace.first_use()
    except ValueError as error:
        arguments.parser.error(str(error))

    watch = Watch(settings.timeout, settings.strict)
    if not settings.disable:
        after_import("torch", watch.start_on_torch)
        after_import("mpi4py.MPI", watch.start_on_mpi)

    # Unless Python ran with -P, it has put the folder of collsafe's entry point, or the current
    # directory, first on the path. Remove that, since the script's own folder takes its place.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    frames.disown(sys._getframe())

    try:
        _run_to_the_end(command, watch)
    except Exception as error:
        error.__traceback__ = _skip_collsafes_frames(error.__traceback__)
        watch.report_uncaught(error)
        return 1
    except SystemExit as stop:
        if stop.code:
            watch.tell_mpi_peers(stop)
        raise
    return 0


def _run_to_the_end(command: list[str], watch: Watch) -> None:
    """Run the script. If it ends well, which includes ``sys.exit(0)``, compare with the peers."""
    try:
        _script.run_as_main(command)
    except SystemExit as stop:
        if not stop.code:
            watch.finish()
        raise
    watch.finish()


def _skip_collsafes_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback from the script's first frame on, as ``python script.py`` would print it."""
    while traceback is not None and frames.module_of(traceback.tb_frame).startswith("collsafe."):
        traceback = traceback.tb_next
    return traceback
