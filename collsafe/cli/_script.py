"""Take a user's script or module from the command line, and run it as ``python`` would."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from collsafe._program import unwatched


def add_arguments(
    parser: argparse.ArgumentParser, help: str = "the training script, and its own arguments"
) -> None:
    """Make the script and its own arguments the rest of the command line."""
    # The script and its arguments share one list. Otherwise argparse would drop a "--" that follows
    # the script's name.
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help=help,
    )


def words_of(arguments: argparse.Namespace) -> list[str]:
    """Return the rest of the command line, or exit with a usage message if there is none."""
    parser = arguments.parser
    words: list[str] = arguments.command
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        parser.error(f"name the script: {parser.prog} train.py")
    return words


def command_of(arguments: argparse.Namespace) -> list[str]:
    """Return the script's ``sys.argv``, or exit with a usage message if there is no such script."""
    script, *script_arguments = words_of(arguments)
    if not os.path.isfile(script):
        arguments.parser.error(
            f"there is no file {script!r}. Give the path of a Python script, without 'python'."
        )
    return [script, *arguments.for_script, *script_arguments]


def run_as_main(command: Sequence[str]) -> None:
    """Run the script ``command[0]`` in this process as ``__main__``, with ``command`` as its argv.

    ``runpy`` would not do: it removes ``__main__`` again while threads and exit hooks still need
    it.
    """
    path = os.path.abspath(command[0])
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)

    sys.argv[:] = command
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    sys.modules["__main__"] = module

    # The script must not inherit this file's ``from __future__ import annotations``.
    code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def run_module_as_main(command: Sequence[str], refuse: Callable[[str], NoReturn]) -> None:
    """Like ``run_as_main``, for the module ``command[0]``. ``refuse`` hears if there is none."""
    sys.argv[:] = ["-m", *command[1:]]  # This is what a package sees while it is imported.
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd())
    spec = _find_module(command[0])
    if spec is not None and spec.submodule_search_locations is not None:
        spec = _find_module(f"{command[0]}.__main__")
    loader: Any = spec and spec.loader
    code = loader.get_code(spec.name) if spec and hasattr(loader, "get_code") else None
    if spec is None or code is None:
        unwatched.drop_doubt()
        refuse(f"there is no module {command[0]!r} that can be run.")

    module = importlib.util.module_from_spec(spec)
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.argv[0] = spec.origin or command[0]
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _find_module(name: str) -> importlib.machinery.ModuleSpec | None:
    """It imports the packages above the module, and lets their own errors pass."""
    if not all(name.split(".")):
        return None
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise
