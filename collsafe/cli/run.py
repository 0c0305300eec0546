"""``collsafe run``: put a program that knows nothing of collsafe under it, with all that it starts.

The options become variables, and ``PYTHONPATH`` gets a folder that brings collsafe into each Python
process. A script or a module then runs in this process, and any other command replaces it.
``_program`` has what happens from there on.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from collsafe import _program, _run_options, _settings, _trace
from collsafe._program import options, startup, unwatched
from collsafe._run_options import RunOption
from collsafe._runtime import launchers
from collsafe._runtime.cpython import frames
from collsafe.cli import _command, _script
from collsafe.integrations._shared.names import SHORT_NAMES
from collsafe.testing import _injector, _specs

SUMMARY = (
    "Run an unmodified script or command so that errors reach every rank, deadlocks are "
    "diagnosed, and a trainer's failed steps are retried or skipped."
)

_FOLDER_FOR_PATH = os.path.join(os.path.dirname(_program.__file__), "on_path")
_SWITCH_VALUES = ("yes", "no", "true", "false", "on", "off")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]"
    parser.epilog = (
        f"ERRORS are {', '.join(SHORT_NAMES)} or the names of classes, with commas between. "
        "Around a launcher: collsafe run --skip oom torchrun --nproc-per-node 8 train.py. "
        "Inside one: srun collsafe run train.py"
    )
    for option in _run_options.OPTIONS:
        help = f"{option.help} (default: {option.variable})"
        if option.kind == "SWITCH":
            parser.add_argument(option.flag, action="append_const", const="1", help=help)
        else:
            check = functools.partial(_checked_text, option)
            parser.add_argument(
                option.flag, action="append", type=check, metavar=option.kind, help=help
            )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    _script.add_arguments(parser, help="the script, module or command, and its own arguments")


def _checked_text(option: RunOption, text: str) -> str:
    """The text for the option's variable."""
    if not text.strip():  # An unset shell variable expands to this.
        return ""
    try:
        value = options.parse(option, text.strip(), "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if option.kind == "DURATION":
        return str(value)
    return text


def execute(arguments: argparse.Namespace) -> int:
    """Returns 0, or 1 if the script raised. The script's own ``SystemExit`` passes through."""
    parser = arguments.parser
    _take_up_rest_of_lists(arguments)
    _refuse_value_of_switch(arguments)
    name, *rest = _script.words_of(arguments)
    _export_options(arguments)
    try:
        _pin_folders()
        _specs.from_environment()
        _check_respawn()
    except ValueError as error:
        parser.error(str(error))
    options.for_guard(on_bad_value=lambda option, error: parser.error(str(error)))

    if arguments.is_module:
        words = [name, *arguments.for_script, *rest]
        return _run_here(functools.partial(_script.run_module_as_main, words, parser.error))
    if _is_script(name):
        words = _script.command_of(arguments)
        if _are_faults_for_this_process():
            _trace.first_use()
        return _run_here(functools.partial(_script.run_as_main, words))
    # The launcher's words go last, since a command's first ones may name what it is to run.
    _run_command([name, *rest, *arguments.for_script], parser)


def _take_up_rest_of_lists(arguments: argparse.Namespace) -> None:
    """The shell splits ``--skip oom, nonfinite``, and the second item passes for the command."""
    while not arguments.is_module and len(arguments.command) > 1:
        word = arguments.command[0]
        open_lists = [
            option
            for option in _run_options.OPTIONS
            if option.is_list and "".join(getattr(arguments, option.name) or ()).endswith(",")
        ]
        if not open_lists or word == "--" or _is_script(word) or _command.find(word):
            return
        arguments.parser.parse_args([open_lists[0].flag, *arguments.command], arguments)


def _refuse_value_of_switch(arguments: argparse.Namespace) -> None:
    """``--rescue yes train.py`` would run the command ``yes``, which never ends."""
    word, *rest = _script.words_of(arguments)
    if not rest or not (word.lower() in _SWITCH_VALUES or word.isdecimal()):
        return
    for option in _run_options.OPTIONS:
        if option.kind == "SWITCH" and getattr(arguments, option.name):
            arguments.parser.error(f"{option.flag} takes no value, so leave out {word!r}.")


def _export_options(arguments: argparse.Namespace) -> None:
    """Set the variable of each option that was given. Lists add up, and else the last counts."""
    for option in _run_options.OPTIONS:
        texts = [text for text in getattr(arguments, option.name) or () if text]
        if texts:
            os.environ[option.variable] = ",".join(texts) if option.is_list else texts[-1]


def _pin_folders() -> None:
    """Make the options' paths absolute, since a launcher or a rank may change its folder."""
    settings = _settings.read()
    for option in _run_options.OPTIONS:
        folder = getattr(settings, option.name) if option.kind == "DIR" else ""
        if folder:
            os.environ[option.variable] = os.path.abspath(os.path.expanduser(folder))


def _check_respawn() -> None:
    budget = options.value_of(_run_options.RESPAWN)
    if options.value_of(_run_options.SPARE) and budget is None:
        raise ValueError(
            "--spare keeps a process ready for --respawn, so give that too: --respawn 5"
        )
    if budget and sys.platform != "linux":
        raise ValueError("--respawn works only on Linux.")


def _is_script(name: str) -> bool:
    if name.endswith(".py"):
        return True
    return os.path.isfile(name) and not os.access(name, os.X_OK)


def _are_faults_for_this_process() -> bool:
    """False if ``COLLSAFE_INJECT`` names ranks that the script has yet to start."""
    try:
        for spec in _specs.from_environment():
            spec.ranks(launchers.presumed_place().size)
    except ValueError:
        return False
    return True


def _cover_children() -> None:
    entries = os.environ.get("PYTHONPATH", "")
    if entries.split(os.pathsep)[0] != _FOLDER_FOR_PATH:
        # An empty entry would stand for the current folder.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER_FOR_PATH, entries]))


def _run_here(main: Callable[[], None]) -> int:
    endings = startup.wake(may_fork=True)
    if not _settings.latest.disable:
        _cover_children()
        unwatched.raise_doubt()
        startup.start()

    # Unless Python ran with -P, it has put the folder of collsafe's entry point, or the current
    # directory, first on the path. Remove that, since the program's own folder takes its place.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    frames.disown(sys._getframe())
    return endings.run_main(main)


def _run_command(words: list[str], parser: argparse.ArgumentParser) -> NoReturn:
    path = _command.find(words[0])
    if path is None:
        parser.error(
            f"there is no file or command {words[0]!r}. If it is an item of an option's list, "
            "put a comma before it: --skip oom,nonfinite"
        )
    _injector.pass_on_faults()
    if not _settings.latest.disable:
        _cover_children()
        doubt = unwatched.raise_doubt()
        if doubt is not None:
            _command.leave_observer(doubt)
    try:
        _command.become(path, words)
    except OSError as error:
        unwatched.drop_doubt()
        parser.error(f"cannot run {path!r}: {error.strerror}.")
