"""The decision on a failed step: raise it, skip it, retry it, or rescue the work.

Every rank must decide alike, or one would go on to the next batch while another raises. The ranks
do not negotiate that. ``decide`` is a pure function, and all of them give it the same arguments:
the same options, the same verdict, and a history of the same earlier decisions.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from collsafe._protocol.causes import lineage
from collsafe._protocol.facts import JUMPED, UPDATED, values_of
from collsafe._protocol.messages import Verdict
from collsafe.errors import NonFiniteError, RankError, SpikeError

__protected__ = True

DEFAULT_MAX_SKIPS = 10
DEFAULT_TRIES = 4

Kinds = type[BaseException] | Iterable[type[BaseException]]
"""Exception classes as a user gives them: one, or several."""


def wildcard(package: str, class_name: str) -> str:
    """A name that stands for each class of this name, in any letter case and in any module.

    Unless ``package`` is empty, the module must be one of that package's.
    """
    return f"{package}*:{class_name}".lower()


def _with_wildcards(class_names: Collection[str]) -> Iterator[str]:
    for name in class_names:
        module, _, qualified_name = name.partition(":")
        last_part = qualified_name.rpartition(".")[2]
        yield name
        yield wildcard("", last_part)
        yield wildcard(module.partition(".")[0], last_part)


@dataclass(frozen=True)
class ErrorClasses:
    """The exception classes of ``skip=`` or ``retry=``."""

    classes: tuple[type[BaseException], ...] = ()
    names: frozenset[str] = frozenset()
    """The classes as ``module:qualname``, since a peer's exception arrives only as names."""
    excepted_names: frozenset[str] = frozenset()
    """The names of subclasses that are excluded."""

    @classmethod
    def checked(cls, given: Kinds, option: str) -> ErrorClasses:
        """Raises ``TypeError``, naming ``option``, for anything but subclasses of ``Exception``."""
        if isinstance(given, Iterable) and not isinstance(given, str):
            classes = tuple(given)
        else:
            classes = (given,)
        for error_class in classes:
            if not (isinstance(error_class, type) and issubclass(error_class, Exception)):
                raise TypeError(
                    f"{option} takes subclasses of Exception, not {error_class!r}. "
                    f"For example: {option}=(torch.OutOfMemoryError,)"
                )
        return cls(classes, frozenset(lineage(error_class)[0] for error_class in classes))

    def __bool__(self) -> bool:
        return bool(self.classes)

    def covers(self, class_names: Collection[str]) -> bool:
        """Whether an exception whose class and bases have these names is one of the classes."""
        if not self.excepted_names.isdisjoint(class_names):
            return False
        # A block raises every failure as a RankError, so that class stands for all.
        return RankError in self.classes or not self.names.isdisjoint(_with_wildcards(class_names))

    def covers_all(self, verdict: Verdict) -> bool:
        """Whether each rank that failed raised one of the classes, or raised its error from one."""
        return all(self.covers(cause.lineage + cause.wrapped) for cause in verdict.causes)


BAD_VALUES = ErrorClasses.checked((NonFiniteError, SpikeError), "retry")
"""Less memory does not mend these. Their retry is a *rerun*: once more, in the very same way."""


@dataclass(frozen=True)
class Policy:
    """Which recoveries the user has asked for. By default every failure is raised."""

    skip: ErrorClasses = ErrorClasses()
    max_skips: float = DEFAULT_MAX_SKIPS
    """How many steps in a row may be skipped."""
    retry: ErrorClasses = ErrorClasses()
    tries: int = DEFAULT_TRIES
    """How often one step may be tried, the first time included."""
    rescues: bool = False
    """Whether the work is saved before an error ends the job."""
    uncounted: ErrorClasses = ErrorClasses()
    """The classes in ``retry`` that collsafe itself raises to end a run. They use up no try."""
    is_rerun: bool = False
    """Whether the block runs a step once more that has had a bad value."""

    def __post_init__(self) -> None:
        limit = self.max_skips
        is_number = isinstance(limit, int | float) and not isinstance(limit, bool)
        if not (is_number and limit >= 0):  # Written so that NaN is refused too.
            raise ValueError(
                f"max_skips must be a number from 0, not {limit!r}. For no limit, use math.inf."
            )

    def expects(self, class_names: Collection[str]) -> bool:
        """Whether an exception with these classes and bases may be skipped or retried."""
        return self.skip.covers(class_names) or self.retry.covers(class_names)

    @property
    def reruns(self) -> bool:
        """Whether some kind of bad value leads to a rerun."""
        return self.tries > 1 and _includes_bad_values(self.retry)


@functools.lru_cache(maxsize=64)  # It is asked in every step.
def _includes_bad_values(retry: ErrorClasses) -> bool:
    is_subclass = any(issubclass(given, BAD_VALUES.classes) for given in retry.classes)
    return is_subclass or any(retry.covers(lineage(bad)) for bad in BAD_VALUES.classes)


def is_bad_value(verdict: Verdict) -> bool:
    """Whether the block has failed on nothing but NaN, Inf or spikes."""
    return bool(verdict.causes) and BAD_VALUES.covers_all(verdict)


@dataclass(frozen=True)
class History:
    """What came before the failure. It is the same on every rank."""

    try_number: int = 1
    skips_in_a_row: int = 0
    lost_earlier_gradients: bool = False
    """Whether the failure has also cost gradients from before the block, on any rank."""


class Refusal(enum.Enum):
    """Why a failure is raised, although the user has asked to recover from its class."""

    TOO_MANY_SKIPS = enum.auto()
    EARLIER_GRADIENTS_LOST = enum.auto()
    JUMP = enum.auto()


@dataclass(frozen=True)
class Raise:
    """The block raises the error."""

    refusal: Refusal | None = None


@dataclass(frozen=True)
class Skip:
    """The block ends quietly, and the loop goes on to the next batch."""


@dataclass(frozen=True)
class Retry:
    """The block ends quietly, and the same step is run again."""


@dataclass(frozen=True)
class Rescue:
    """The work is saved if it can be, and then the block raises the error."""


Decision = Raise | Skip | Retry | Rescue


def decide(policy: Policy, verdict: Verdict, history: History) -> Decision:
    """What becomes of a block that has failed on an error."""
    if policy.rescues:
        return Rescue()

    # A step is skipped or retried only if it has left no trace.
    is_put_back = verdict.problem is None and UPDATED not in verdict.facts
    if not is_put_back:
        return Raise()

    if is_bad_value(verdict):
        has_try_left = policy.tries > 1 and not policy.is_rerun
    else:
        has_try_left = history.try_number < policy.tries or policy.uncounted.covers_all(verdict)
    # Python cannot cancel a jump (``return``, ``break`` or ``continue``). The rank that jumps would
    # go one way, and the others on below the block.
    is_covered = any(kinds and kinds.covers_all(verdict) for kinds in (policy.retry, policy.skip))
    if is_covered and values_of(verdict.facts, JUMPED):
        return Raise(Refusal.JUMP)

    if policy.retry and policy.retry.covers_all(verdict) and has_try_left:
        if history.lost_earlier_gradients:
            # The retry would run only its own batch, and update on a part of the window.
            return Raise(Refusal.EARLIER_GRADIENTS_LOST)
        return Retry()

    if policy.skip and policy.skip.covers_all(verdict):
        if history.skips_in_a_row + 1 > policy.max_skips:
            return Raise(Refusal.TOO_MANY_SKIPS)
        return Skip()

    return Raise()


def decide_on_exit(policy: Policy, verdict: Verdict, request: BaseException) -> Raise | Rescue:
    """What becomes of a block that Ctrl-C or ``sys.exit`` has ended. It is never skipped."""
    if not (policy.rescues and isinstance(request, SystemExit)):
        return Raise()
    # Lightning's handler of SIGTERM ends the loop with an exit that has no status.
    is_sigterm = any(cause.type_name == "SIGTERMException" for cause in verdict.causes)
    if request.code or is_sigterm:
        return Rescue()
    return Raise()
