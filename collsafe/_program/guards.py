"""Apply ``--skip``, ``--retry`` and their like: guard each trainer and engine that has no guard.

The user may be unable to change the program, and these options are for the whole command. So one
that cannot serve never ends the run. It is left out, and the user is told why and what to write.

``--respawn`` needs a guard too, for a ``transformers.Trainer``. It can help no other trainer.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from collsafe import _settings
from collsafe._backends import choice
from collsafe._kept.notes import Notes
from collsafe._program import options, unwatched
from collsafe._recovery import nesting
from collsafe._run_options import RESPAWN, RunOption
from collsafe._runtime import launchers
from collsafe._runtime.cpython import frames
from collsafe._step import targets
from collsafe.integrations import _entrances, guard
from collsafe.integrations._entrances import Kind, Use
from collsafe.integrations._shared import names

_Values = dict[RunOption, Any]

_NO_RESPAWN = {
    Kind.LIGHTNING: "a new process cannot enter the loop of Lightning's Trainer",
    Kind.ENGINE: "the state of a DeepSpeed engine cannot be copied to a new process",
}

_given_options: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
"""The options of each guard made here. A guard that has any others is the program's own."""
_is_engine_guarded = False


def install() -> None:
    """Have the trainers and engines guarded whose frameworks have been imported by now."""
    if not _settings.read().disable:
        _entrances.listen(_on_use)


def _on_use(use: Use) -> None:
    global _is_engine_guarded
    has_guard = _entrances.guard_of(use.obj) is not None
    is_respawned = use.trains and _prepare_respawn(use)
    if use.kind is Kind.ENGINE and not has_guard and nesting.is_inside_a_block():
        return  # The program has put the engine's step into a block of its own.
    if has_guard:
        unwatched.drop_doubt()
        if not use.trains:
            return
    values = _values()
    if not values:
        if is_respawned and not has_guard:
            _guard_for_respawn(use)
        return
    # Each run is judged anew, since it may have another model, or a guard of the program's by now.
    warnings = list(_guard(use, values))
    if use.kind is Kind.ENGINE:
        _is_engine_guarded = True
    # Lightning's own children have no group yet, and no ``RANK`` either.
    is_later_rank = use.kind is Kind.LIGHTNING and use.obj.local_rank > 0
    if use.trains and not is_later_rank:
        for text in warnings:
            _warn(text)


def _prepare_respawn(use: Use) -> bool:
    """Returns whether this is a worker of ``--respawn``, and the object one that it may help."""
    if not RESPAWN.text():
        return False
    # Imported here, since they import torch.
    from collsafe._respawn import member as members_home
    from collsafe._respawn import notices

    member = members_home.member
    if member is None:
        return False
    if use.kind is Kind.TRAINER:
        if member.is_alone:
            # It gets all from its peers. The newest checkpoint may be the one that was cut short.
            use.forget_checkpoint()
        return True
    if member.is_setting_up:
        member.close("")
        if targets.own_rank() == 0:
            notices.cannot_help(_NO_RESPAWN[use.kind])
    return False


def _guard_for_respawn(use: Use) -> None:
    """With no other option, the guard checks no values, and so adds nothing to Trainer's log."""
    if _is_alone_among_ranks(use):
        return
    try:
        _require_usable_job(use)
        guard(use.obj, nonfinite="ignore")
    except RuntimeError as error:
        _warn(f"{RESPAWN.flag} has no effect on this {type(use.obj).__name__}: {error}")
    else:
        _given_options[use.obj] = _entrances.guard_of(use.obj).options


def _values() -> _Values:
    def warn(option: RunOption, error: ValueError) -> None:
        _warn(f"{option.flag} has no effect: {error}")

    return options.for_guard(on_bad_value=warn)


def _guard(use: Use, values: _Values) -> Iterable[str]:
    """Guard the object with the options that can serve. Yields a warning for all others."""
    subject = f"this {type(use.obj).__name__}"
    own_guard = _entrances.guard_of(use.obj)
    if own_guard is not None and own_guard.options is not _given_options.get(use.obj):
        yield from _overruled(own_guard, _without_keep(values))
        return
    if _is_alone_among_ranks(use):
        yield f"{_have_no_effect(values)} on {subject}, which runs on one rank of several."
        return

    accepted: _Values = {}
    try:
        _require_usable_job(use)
        guard(use.obj)
    except RuntimeError as error:  # ``guard`` raises it for a framework of an unknown version.
        yield f"{_have_no_effect(values)} on {subject}: {error}"
        return
    for option, value in values.items():
        try:
            _try_options(use, accepted | {option: value})
        except (TypeError, ValueError) as error:
            yield f"{option.flag} has no effect on {subject}: {error}{_advice(use, option, value)}"
        else:
            accepted[option] = value
    _try_options(use, accepted)
    _given_options[use.obj] = _entrances.guard_of(use.obj).options
    unwatched.drop_doubt()
    yield from _unknown_names(accepted)


def _require_usable_job(use: Use) -> None:
    """Raise ``RuntimeError`` now if the guard's first block would, as for a job with no store."""
    if choice.torch_world() is not None:
        from collsafe._backends import c10d

        c10d.team_for(None)
    # Lightning has yet to make its group.
    strategy = use.obj.strategy if use.kind is Kind.LIGHTNING else None
    if getattr(strategy, "process_group_backend", None) == "mpi":
        raise RuntimeError('collsafe needs a store, and torch has none with the backend "mpi".')


def _try_options(use: Use, values: _Values) -> None:
    arguments = {
        option.name: options.as_argument(option, value) for option, value in values.items()
    }
    guard(use.obj, **arguments)
    if use.kind is Kind.LIGHTNING:
        # Imported here, since it imports torch.
        from collsafe.integrations._lightning import refusals

        refusals.raise_early(use.obj, use.model, _entrances.guard_of(use.obj).options)


def _is_alone_among_ranks(use: Use) -> bool:
    """Whether the trainer has no peers although the process has, as for a test on rank 0.

    Its blocks would wait for ranks that never come.
    """
    if use.kind is Kind.ENGINE:
        return False
    holder = use.obj if use.kind is Kind.LIGHTNING else use.obj.accelerator
    size = holder.world_size if use.kind is Kind.LIGHTNING else holder.num_processes
    if size > 1:
        return False
    dist = choice.torch_world()
    if dist is not None:
        return bool(dist.get_world_size() > 1)
    declared = launchers.declared_size()
    return choice.mpi_world() is not None or (declared is not None and declared.size > 1)


# What the user is told


def warn_of_own_loop() -> bool:
    """After an update: warn if no trainer or engine has made it. Returns whether that was so."""
    if _entrances.is_trainer_running() or _is_engine_guarded:
        return False
    values = {} if _settings.read().disable else _values()
    if Notes.is_in_use:
        values = _without_keep(values)
    if values:
        site = frames.site(sys._getframe())
        lines = [f"    {line}" for line in _lines_for_own_loop(values)]
        _warn(
            f"{_have_no_effect(values)} on the loop that updates at {site or 'this point'}, since "
            "no Trainer, Lightning trainer or DeepSpeed engine is guarded for it. "
            "In a loop of your own, write:\n" + "\n".join(lines)
        )
    return True


def _without_keep(values: _Values) -> _Values:
    """The variable of ``--keep`` is also the default of the program's own blocks and guards."""
    return {option: value for option, value in values.items() if option.name != "keep"}


def _overruled(own_guard: Any, values: _Values) -> Iterable[str]:
    missing = {
        option: value
        for option, value in values.items()
        if not getattr(own_guard.options, option.name)
    }
    if missing:
        keywords = ", ".join(options.in_python(option, value) for option, value in missing.items())
        yield (
            f"{_have_no_effect(missing)}, since the program's own guard comes first. "
            f"Add this to its options: {keywords}"
        )


def _unknown_names(values: _Values) -> Iterable[str]:
    for option, value in values.items():
        if option.kind != "ERRORS":
            continue
        for word in value:
            nearest = names.correction_of(word)
            if nearest is not None:
                yield (
                    f"{option.flag} {word} has no effect so far, since the program has no "
                    f"exception class of that name. The nearest name is {nearest}."
                )


def _advice(use: Use, option: RunOption, value: Any) -> str:
    if use.kind is not Kind.ENGINE:
        return ""
    return f"\n    {_line_for_own_loop(option, value)}"


def _lines_for_own_loop(values: _Values) -> list[str]:
    """``steps`` takes all options but that of a rescue, whose block stands around the loop."""
    lines = []
    keywords = []
    for option, value in values.items():
        if option.name == "rescue":
            lines.append(option.own_loop)
        else:
            keywords.append(options.in_python(option, value))
    if keywords:
        loop = f"for step in collsafe.steps(loader, model, optimizer, {', '.join(keywords)}):"
        lines += [loop, "with step as batch:"]
    return ["    " * depth + line for depth, line in enumerate(lines)]


def _line_for_own_loop(option: RunOption, value: Any) -> str:
    return option.own_loop.format(options.in_python(option, value))


def _have_no_effect(values: _Values) -> str:
    *flags, last_flag = [option.flag for option in values]
    if not flags:
        return f"{last_flag} has no effect"
    return f"{', '.join(flags)} and {last_flag} have no effect"


@functools.cache
def _warn(text: str) -> None:
    """Warn on the first rank, and only once."""
    if targets.own_rank() == 0:
        _settings.log.warning("collsafe: %s", text)
