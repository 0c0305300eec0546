"""The options of ``guard``, and the blocks that they make."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from collsafe import _settings
from collsafe._batches.pieces import Cut
from collsafe._kept.notes import Notes, Origin
from collsafe._recovery.block import StepBlock
from collsafe._recovery.exchange import team_of
from collsafe._recovery.options import Folder, Scope, StepOptions, checked_options
from collsafe._recovery.policy import DEFAULT_MAX_SKIPS, ErrorClasses, Kinds, Policy
from collsafe._recovery.rescuer import GuardsSave, Rescuer
from collsafe._recovery.saving import RescueInfo
from collsafe._recovery.staging import Plan
from collsafe._runtime import journal, signals
from collsafe._step.inventory import ignored
from collsafe._step.tracked_step import SharedStart
from collsafe.blocks import agree_raise
from collsafe.replicas import check_replicas

DEFAULT_NAME = "step"


@dataclass
class Options:
    """The arguments of one call of ``guard``, which documents them. A bad one raises at once.

    It is pickled with the trainer, when Lightning starts the ranks by ``spawn``.
    """

    name: str = DEFAULT_NAME
    timeout: float | timedelta | None = None
    strict: bool = False
    skip: Kinds = ()
    max_skips: int = DEFAULT_MAX_SKIPS
    nonfinite: str = "raise"
    locate: bool = False
    ignore: Any = ()
    restore: Any = ()
    check_replicas: int = 0
    retry: Kinds = ()
    cut: Cut | None = None
    exact: bool = True
    rescue: bool = False
    stop_on: Any = ()
    on_stop: str = "exit"
    on_incident: journal.Listener | None = None
    keep: Folder | None = None

    def __post_init__(self) -> None:
        # What may be given as one value or as several becomes a tuple.
        skip = ErrorClasses.checked(self.skip, "skip")
        retry = ErrorClasses.checked(self.retry, "retry")
        self.skip = skip.classes
        self.retry = retry.classes
        self.stop_on = signals.checked(self.stop_on)
        self.ignore = ignored.checked(self.ignore)
        self._refuse_bad_values()

        self.policy = Policy(skip, self.max_skips, retry)
        as_for_agreed = checked_options(
            Scope.STEP,
            name=self.name,
            timeout=self.timeout,
            strict=self.strict,
            ignore=self.ignore,
            restore=self.restore,
            keep=self.keep,
        )
        self.restore = as_for_agreed.restore
        self._common = as_for_agreed._replace(counts_in_journal=False, notes=Notes(Origin.GUARD))

    def _refuse_bad_values(self) -> None:
        if self.nonfinite not in ("raise", "warn", "ignore"):
            raise ValueError(
                f'nonfinite must be "raise", "warn" or "ignore", not {self.nonfinite!r}.'
            )
        if self.on_stop not in ("exit", "return"):
            raise ValueError(f'on_stop must be "exit" or "return", not {self.on_stop!r}.')
        if self.locate and self.nonfinite == "ignore":
            raise ValueError(
                'locate=True has nothing to do with nonfinite="ignore". Use "raise" or "warn".'
            )
        if not isinstance(self.check_replicas, int) or self.check_replicas < 0:
            raise ValueError(
                f"check_replicas is a number of steps, such as 100, not {self.check_replicas!r}."
            )
        if self.cut is not None and not (callable(self.cut) and self.retry):
            raise TypeError(
                "cut is a function for retry=. "
                "It takes a batch and a number, and gives that many pieces."
            )
        if not (self.on_incident is None or callable(self.on_incident)):
            raise TypeError(
                f"on_incident must be a function that takes a record, not {self.on_incident!r}."
            )
        if not isinstance(self.exact, bool):
            raise TypeError(f"exact is True or False, not {self.exact!r}.")
        if not isinstance(self.rescue, bool):
            raise TypeError(
                f"rescue is True or False, not {self.rescue!r}. "
                "For a save of your own, use collsafe.rescue."
            )

    # The blocks

    def for_step(
        self,
        name: str | None = None,
        *,
        before_update: Callable[[], None] | None = None,
        shared_start: SharedStart | None = None,
        has_news: Callable[[], bool] | None = None,
        may_retry: bool = True,
        notes: Notes | None = None,
    ) -> StepOptions:
        """The options of a block around a training step, or around a part of one."""
        policy = self.policy
        if not may_retry:
            policy = dataclasses.replace(policy, retry=ErrorClasses())
        return self._common._replace(
            name=name or self._common.name,
            policy=policy,
            # Any failure undoes the whole window, so that the ranks need not wait for each other
            # before backward. ``replay.py`` then runs the earlier micro-batches again.
            drops_window=True,
            before_update=before_update,
            shared_start=shared_start,
            has_news=has_news,
            notes=notes or self._common.notes,
        )

    def for_evaluation(self) -> StepOptions:
        """The options of a block around one batch of an evaluation.

        It may be retried, but is never skipped: the metrics would be those of another data set.
        """
        policy = Policy(retry=self.policy.retry)
        return self._common._replace(name="evaluation's batch", policy=policy)

    def run_block(
        self,
        target: object,
        name: str,
        before_update: Callable[[], None] | None = None,
        rescuer: Rescuer | None = None,
        notes: Notes | None = None,
    ) -> StepBlock:
        """A block around many steps."""
        options = self._common._replace(
            scope=Scope.RUN,
            name=name,
            policy=Policy(rescues=rescuer is not None),
            notes=notes,
            before_update=before_update,
        )
        return StepBlock(target, options, rescuer=rescuer)

    def code_block(self, target: object, name: str) -> agree_raise:
        """A block around code that trains nothing, such as the writing of a checkpoint."""
        return agree_raise(target, name=name, timeout=self.timeout, strict=self.strict)

    # The other options

    @property
    def seconds(self) -> float | None:
        """``timeout`` as a number. None leaves it to the settings."""
        return self._common.timeout

    def note(self, notes: Notes, batch: object) -> None:
        """Call it just before a micro-batch first runs."""
        if self.keep is not None or _settings.latest.keep:
            notes.add(batch, Origin.GUARD)

    def rescuer(self, plan: Callable[[RescueInfo], Plan]) -> Rescuer | None:
        if not self.rescue:
            return None
        return Rescuer(GuardsSave(plan))

    @contextlib.contextmanager
    def listening(self, owner: object) -> Iterator[None]:
        """Inside, ``on_incident`` hears of incidents. It may be nested for the same owner."""
        if self.on_incident is None or owner in journal.listeners:
            yield
            return
        journal.listeners[owner] = self.on_incident
        try:
            yield
        finally:
            del journal.listeners[owner]

    def counts_to_log(self, skips: int, retries: int) -> dict[str, int]:
        """The counts for a trainer's log: only of the recoveries that the user has asked for."""
        counts = {}
        if self.skip:
            counts["skips"] = skips
        if self.retry:
            counts["retries"] = retries
        return counts

    def compare_replicas(self, target: object, step: int | None = None) -> None:
        """Run ``check_replicas`` if it is due: after every so many steps, and before a checkpoint.

        ``step`` is the number of the step that has just ended. It is None before a checkpoint.
        """
        if not self.check_replicas:
            return
        if step is not None and step % self.check_replicas != 0:
            return
        # After a refusal no block can be entered, and a checkpoint may still be wanted.
        if not team_of(target).is_spoiled():
            check_replicas(target, ignore=self.ignore)
