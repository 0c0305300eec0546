"""Everything that tells one kind of block from another, as plain data."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from collsafe import _settings
from collsafe._kept.notes import Notes
from collsafe._protocol.text import clip
from collsafe._recovery.policy import DEFAULT_MAX_SKIPS, Decision, ErrorClasses, Kinds, Policy
from collsafe._runtime.block import Failed
from collsafe._step.inventory import ignored
from collsafe._step.restore import named
from collsafe._step.tracked_step import SharedStart, TrackedStep

__protected__ = True

Folder = str | os.PathLike[str]

_MAX_NAME_LENGTH = 200
_RAISE_EVERYTHING = Policy()


class Scope(enum.Enum):
    """What a block's body is, and so what a failure puts back."""

    CODE = enum.auto()
    """Any code. The ranks agree on its outcome, and nothing is put back."""
    STEP = enum.auto()
    """One training step. Its update waits for all ranks, and all that it touched is put back."""
    RUN = enum.auto()
    """Many steps. Each update waits for all ranks, and only the target is put back."""


class Report(NamedTuple):
    """How a block is to report its failure."""

    shown: Failed
    """The failure that the error describes. In a series of retries it may be the first one."""
    why_not_retried: str | None = None
    is_incident: bool = True
    """False if the run was only part of a check, which the journal is not told of."""


class StepOptions(NamedTuple):
    """The options of a ``StepBlock``.

    It is a tuple because a loop makes one for each step, and a frozen dataclass takes several
    times as long to make.
    """

    scope: Scope
    name: str
    timeout: float | None
    """In seconds. None leaves it to the settings."""
    strict: bool
    policy: Policy = _RAISE_EVERYTHING
    ignore: tuple[object, ...] = ()
    """What the user takes care of. It is not put back, and its changes do not prevent a skip."""
    restore: tuple[object, ...] = ()
    """What the user wants put back as well."""
    keep: str = ""
    """The folder for the batches of a step that fails. If it is empty, the settings decide."""

    counts_in_journal: bool = True
    """False where the caller numbers the steps itself, as a trainer's guard does."""
    drops_window: bool = False
    """Whether any failure costs the gradients, even one that comes before backward."""
    checks_earlier_gradients: bool = False
    """Whether a retry is refused if the failure has cost gradients from before the block."""
    shared_start: SharedStart | None = None
    """For a step that is made of several blocks: a failure goes back to before the first."""
    notes: Notes | None = None
    """The step's batches, if they outlive the block. Otherwise the block has notes of its own."""

    after_entry: Callable[[TrackedStep], None] | None = None
    """Runs just before the body."""
    before_update: Callable[[], None] | None = None
    """Runs before the vote on an update. What it raises fails the step."""
    before_exit: Callable[[bool], None] | None = None
    """Runs when the body is over, and is told whether that has raised. It may fail the step."""
    has_news: Callable[[], bool] | None = None
    """Asked at the exit. The answers are sent with the vote, and give ``StepBlock.is_quiet``."""
    after_pass: Callable[[], None] | None = None
    """Runs on every rank once the block has passed on all."""
    report_failure: Callable[[Failed, Decision], Report] | None = None
    """Runs on every rank once the policy has decided on an error."""


def checked_options(
    scope: Scope,
    *,
    name: str | None = None,
    timeout: float | timedelta | None = None,
    strict: bool = False,
    skip: Kinds = (),
    max_skips: int = DEFAULT_MAX_SKIPS,
    ignore: object = (),
    restore: object = (),
    keep: Folder | None = None,
) -> StepOptions:
    """The options that a user gives to ``agreed``. A bad one raises an error that names it."""
    if not (name is None or isinstance(name, str)):
        raise TypeError(
            f"name must be a string that is the same on all ranks, not {name!r}. "
            'For example: name="step"'
        )
    name = clip(name, _MAX_NAME_LENGTH) if name else ""
    seconds = None if timeout is None else _settings.seconds(timeout)

    # This runs in every step, so the defaults are not checked again each time.
    policy = _RAISE_EVERYTHING
    if skip != () or max_skips != DEFAULT_MAX_SKIPS:
        policy = Policy(ErrorClasses.checked(skip, "skip"), max_skips)
    left_alone: tuple[object, ...] = ()
    if type(ignore) is not tuple or ignore:
        left_alone = ignored.checked(ignore)
    put_back: tuple[object, ...] = ()
    if type(restore) is not tuple or restore:
        put_back = named.checked(restore, left_alone)
    folder = "" if keep is None else _checked_folder(keep)

    return StepOptions(scope, name, seconds, strict, policy, left_alone, put_back, folder)


def _checked_folder(keep: object) -> str:
    folder = os.fspath(keep) if isinstance(keep, os.PathLike) else keep
    if not (isinstance(folder, str) and folder):
        raise TypeError(f'keep is a folder or None, not {keep!r}. For example: keep="kept"')
    return folder
