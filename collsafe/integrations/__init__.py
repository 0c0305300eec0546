"""``guard``: one line for a framework's own training loop.

A guard replaces methods of the one object that it is given, so that each training step runs inside
a block. ``_transformers``, ``_lightning`` and ``_deepspeed`` each know one framework's loop, and
``_shared`` has what they have in common.

Nothing in this folder is protected from interrupts, since the user's whole loop runs beneath it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast

from collsafe import _settings
from collsafe._backends.choice import is_communicator
from collsafe._batches.pieces import Cut
from collsafe._recovery.options import Folder
from collsafe._recovery.policy import Kinds
from collsafe.integrations._shared.options import DEFAULT_NAME, Options
from collsafe.integrations._shared.wrapping import guard_copies

_T = TypeVar("_T")


def guard(
    obj: _T,
    *,
    name: str | None = None,
    timeout: float | timedelta | None = None,
    strict: bool = False,
    skip: Kinds = (),
    max_skips: int = 10,
    nonfinite: Literal["raise", "warn", "ignore"] = "raise",
    locate: bool = False,
    ignore: Iterable[object] | object = (),
    restore: Iterable[object] | object = (),
    check_replicas: int = 0,
    retry: Kinds = (),
    cut: Cut | None = None,
    exact: bool = True,
    rescue: bool = False,
    stop_on: int | Iterable[int] = (),
    on_stop: Literal["exit", "return"] = "exit",
    on_incident: Callable[[dict[str, Any]], object] | None = None,
    keep: Folder | None = None,
) -> _T:
    """Put a framework's training steps inside ``agreed`` blocks, and return ``obj``.

    Call it on every rank. Guarding an object again only replaces the options.

    For an mpi4py communicator, which takes no options, it returns another object for the same
    communicator. Inside a block, ranks that wait in the calls of that one raise when a peer fails.

    Args:
        obj: A ``DeepSpeedEngine``, a ``transformers.Trainer`` (TRL's among them), or a Lightning
            ``Trainer``.
        name, timeout, strict, skip, max_skips, ignore, restore: As for ``agreed``.
        nonfinite: What a NaN or Inf in the loss or the gradients does. ``"raise"`` raises
            ``NonFiniteError`` on every rank before an update would apply one, or after ten steps in
            a row with such a loss, and only counts the others. ``"warn"`` logs the first. With
            ``"ignore"`` no value is looked at.
        locate: Also name the first module whose output is non-finite, at the cost of a hook on
            every module.
        check_replicas: Run ``check_replicas`` after every so many steps, and before each
            checkpoint. 0 is never.
        retry: Exception classes. A trainer's step that fails on one is run again with its
            activations on the host, and then in 2, 4 and 8 pieces if a check shows that those add
            up. A batch of an evaluation goes straight to pieces. After that, ``skip`` applies.
        cut: ``cut(batch, n)`` gives at most ``n`` pieces, in place of the cutting by rows.
        exact: False leaves out the check, as for ``attempts``.
        rescue: When the job must end, write a checkpoint of the trainer's last update, as
            ``collsafe.rescue`` does.
        stop_on: Signals. When any rank gets one, all ranks of a trainer write a checkpoint after
            one step, and stop.
        on_stop: How they stop. ``"exit"`` raises ``SystemExit(128 + signal)``, so that the job does
            not look finished. With ``"return"``, ``train`` or ``fit`` returns.
        on_incident: Called on one rank with the journal's record of each incident, whether or not
            there is a journal.
        keep: A folder. A rank that fails saves its batch there, with its random state, for
            ``replay``. The default is ``COLLSAFE_KEEP``, else none.

    Raises:
        TypeError, ValueError: An object that it cannot guard, or a bad option.
        RankError: Later, from the object's methods, for a failure that is neither retried nor
            skipped.
    """
    options = Options(
        name=name or DEFAULT_NAME,
        timeout=timeout,
        strict=strict,
        skip=skip,
        max_skips=max_skips,
        nonfinite=nonfinite,
        locate=locate,
        ignore=ignore,
        restore=restore,
        check_replicas=check_replicas,
        retry=retry,
        cut=cut,
        exact=exact,
        rescue=rescue,
        stop_on=stop_on,
        on_stop=on_stop,
        on_incident=on_incident,
        keep=keep,
    )
    if not is_communicator(obj):
        return _guard_framework(obj, options)

    if name is not None or options != Options():
        raise TypeError(
            "guard takes no options for a communicator. Give them to the block: agreed(comm, ...)"
        )
    if _settings.read().disable:
        return obj
    from collsafe._backends.mpi import guarded

    return cast(_T, guarded.guard(cast(Any, obj)))


def _guard_framework(obj: _T, options: Options) -> _T:
    install_guard = _installer_for(obj)
    if not _settings.read().disable:
        install_guard(obj, options)
        guard_copies(obj, functools.partial(_guard_framework, options=options))
    return obj


def _installer_for(obj: object) -> Callable[[Any, Options], None]:
    """The function that guards this kind of object. Only its own framework is imported."""
    if _is_instance(obj, "deepspeed", "DeepSpeedEngine"):
        from collsafe.integrations._deepspeed import guard_engine

        return guard_engine
    if _is_instance(obj, "transformers.trainer", "Trainer"):
        from collsafe.integrations._transformers.trainer import guard_trainer

        return guard_trainer
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if _is_instance(obj, package, "Trainer"):
            from collsafe.integrations._lightning.trainer import guard_lightning

            return guard_lightning
    raise TypeError(
        "guard takes a DeepSpeedEngine, a transformers.Trainer, a Lightning Trainer or an mpi4py "
        f"communicator, not {type(obj).__name__}. "
        "For a loop of your own, write: for step in collsafe.steps(loader, model, optimizer): ..."
    )


def _is_instance(obj: object, module_name: str, class_name: str) -> bool:
    """It imports nothing: if the program has not loaded the module, it has no such object."""
    return isinstance(obj, getattr(sys.modules.get(module_name), class_name, ()))
