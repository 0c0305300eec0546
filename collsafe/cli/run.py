"""Run an unmodified script so that errors reach every rank, deadlocks are diagnosed, and the job ends."""

from __future__ import annotations

import argparse
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import _hooks, _settings
from . import _script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under a launcher: torchrun --nproc-per-node 8 -m collsafe run train.py"
    parser.add_argument(
        "--timeout",
        type=_script.seconds,
        metavar="SECONDS",
        help="how long ranks may wait without progress (default: COLLSAFE_TIMEOUT, else 1800)",
    )
    _script.add_arguments(parser)


class _AfterImport(importlib.abc.MetaPathFinder):
    """The script must be the one to import torch, since it may set variables that torch reads at import."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._finding = name, then, False

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            loader.exec_module = exec_module
        return spec


def execute(arguments: argparse.Namespace) -> int:
    command = _script.command_of(arguments)
    if arguments.timeout:
        os.environ["COLLSAFE_TIMEOUT"] = str(arguments.timeout)
    try:
        timeout = _settings.default_timeout()
        _hooks.arm_from_environment()
    except ValueError as error:
        arguments.parser.error(str(error))
    watching = []

    def watch() -> None:
        from .._backends.c10d import program

        program.watch(timeout)
        watching.append(program)

    if "torch" in sys.modules:
        watch()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", watch))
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
        return 1
    return 0
