"""Turn an exception into a ``Cause``: plain text and names, which can cross the store.

The exception is the user's, and may be of any class. Its ``__str__``, ``__getattribute__`` and
properties may raise or lie. So this module reads it through the methods of the built-in base
classes, and nothing here raises.
"""

from __future__ import annotations

import builtins
import contextlib
import traceback
from typing import Any

from collsafe._protocol.messages import Cause, Member, Scalar, Verdict
from collsafe._protocol.text import MAX_MESSAGE, MAX_TRACEBACK, clip
from collsafe.errors import NonFiniteError, RankError, SpikeError

__protected__ = True

VERDICT = "_collsafe_verdict"
"""The attribute in which an error keeps the verdict that it was built from."""
KNOCK_ON = "_collsafe_may_be_knock_on"
"""The attribute that marks an error which another rank's failure may have caused."""
EXCEPTION_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
"""``BaseExceptionGroup``, or before Python 3.11 an empty tuple, which matches nothing."""
BUILTIN_ATTRIBUTES = ("errno", "strerror", "filename", "name", "code")
"""Built-in exceptions keep these in slots, and not in their ``__dict__``."""

_MAX_CHAIN_LENGTH = 16
_MAX_ATTRIBUTES = 16
_MAX_ATTRIBUTE_LENGTH = 500
_MAX_ATTRIBUTE_NAME_LENGTH = 100
_MAX_INTEGER = 1e30
_MAX_TYPE_NAME_LENGTH = 200
_MAX_MEMBERS = 32
_MAX_MEMBER_CLASSES = 128


def lineage(kind: type) -> tuple[str, ...]:
    """An exception class and its bases, nearest first, as ``module:qualname``."""
    bases = [base for base in kind.__mro__ if issubclass(base, BaseException)]
    return tuple(f"{base.__module__}:{base.__qualname__}" for base in bases)


def namespace_of(error: BaseException) -> dict[str, object]:
    """The error's ``__dict__``, read without calling its class's ``__getattribute__``."""
    namespace: dict[str, object] = object.__getattribute__(error, "__dict__")
    return namespace


def verdict_of(error: BaseException | None) -> Verdict | None:
    """The verdict that ``error`` was built from, if a block raised it."""
    if error is None:
        return None
    verdict = namespace_of(error).get(VERDICT)
    return verdict if isinstance(verdict, Verdict) else None


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<the {type(error).__name__} could not be printed>"


def raised_from(error: BaseException) -> list[BaseException]:
    """The errors that ``error`` was raised from, nearest first.

    They matter because a framework often wraps an out-of-memory error in an error of its own.
    """
    read_cause = vars(BaseException)["__cause__"].__get__
    chain: list[BaseException] = []
    cause = read_cause(error)
    while cause is not None and len(chain) < _MAX_CHAIN_LENGTH:  # The chain may be a circle.
        chain.append(cause)
        cause = read_cause(cause)
    return chain


def asks_to_exit(error: BaseException) -> bool:
    """Whether the error is Ctrl-C or ``sys.exit``, or is a group that holds one.

    Such an error never counts as a knock-on error, and is never hidden.
    """
    return any(isinstance(leaf, KeyboardInterrupt | SystemExit) for leaf in _leaves(error))


def causes_of(error: BaseException, rank: int, host: str) -> tuple[Cause, ...]:
    """One cause for this rank. An error from an inner block keeps the causes that it came with."""
    verdict = verdict_of(error)
    if verdict is not None and verdict.causes:
        return verdict.causes

    message = clip(message_of(error), MAX_MESSAGE)
    traceback_text = _format_traceback(error, message)
    is_of_a_check = type(error) is NonFiniteError or type(error) is SpikeError
    if is_of_a_check and isinstance(error, RankError) and error.ranks == [rank]:
        # This error's message names the rank, for use outside a block. A report names the ranks
        # itself and shows equal failures once, so the cause takes the message without the rank.
        without_rank = clip(error.failures[0].message, MAX_MESSAGE)
        traceback_text = traceback_text.replace(message, without_rank)
        message = without_rank

    wrapped = [name for inner in raised_from(error) for name in lineage(type(inner))]
    cause = Cause(
        ranks=(rank,),
        hosts=(host,),
        type_name=clip(type(error).__name__, _MAX_TYPE_NAME_LENGTH),
        message=message,
        traceback=clip(traceback_text, MAX_TRACEBACK),
        lineage=lineage(type(error)),
        attributes=_attributes(error),
        wrapped=tuple(dict.fromkeys(wrapped)),
        members=_members(error),
        may_be_knock_on=KNOCK_ON in namespace_of(error),
    )
    return (cause,)


def may_carry(name: object) -> bool:
    """Whether an attribute of this name may be copied to the error of another rank."""
    if not isinstance(name, str) or len(name) >= _MAX_ATTRIBUTE_NAME_LENGTH:
        return False
    return not name.startswith("_") and not hasattr(RankError, name)


def _format_traceback(error: BaseException, message: str) -> str:
    try:
        # Each piece is clipped on its own, so that a huge message cannot push out the frames.
        limit = MAX_MESSAGE + _MAX_TYPE_NAME_LENGTH
        return "".join(clip(piece, limit) for piece in traceback.format_exception(error))
    except Exception:
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__}: {message}"


def _leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group and its subgroups, in order, or ``[error]`` if it is no group."""
    leaves = []
    waiting = [error]
    while waiting:
        current = waiting.pop()
        if isinstance(current, EXCEPTION_GROUP):
            waiting += reversed(EXCEPTION_GROUP.exceptions.__get__(current))
        else:
            leaves.append(current)
    return leaves


def _members(error: BaseException) -> tuple[Member, ...]:
    """The leaves of an exception group. Any other exception has no members."""
    if not isinstance(error, EXCEPTION_GROUP):
        return ()
    leaves = _leaves(error)
    if len(leaves) > _MAX_MEMBERS:
        # Only the classes decide what ``except*`` matches, so one leaf of each class is enough.
        first_of_class: dict[type, BaseException] = {}
        for leaf in leaves:
            first_of_class.setdefault(type(leaf), leaf)
        leaves = list(first_of_class.values())[:_MAX_MEMBER_CLASSES]
    return tuple(
        Member(
            lineage(type(leaf)), clip(message_of(leaf), _MAX_ATTRIBUTE_LENGTH), _attributes(leaf)
        )
        for leaf in leaves
    )


def _attributes(error: BaseException) -> tuple[tuple[str, Scalar], ...]:
    """The error's plain attributes, such as ``errno``, so that handlers act alike on all ranks."""
    values = dict(namespace_of(error))
    for name in BUILTIN_ATTRIBUTES:
        with contextlib.suppress(Exception):
            values.setdefault(name, getattr(error, name))
    if isinstance(error, SystemExit) and error.code is not None:
        # Python uses a numeric code, which may be an enum, as the exit status. It prints any other
        # code.
        values["code"] = int(error.code) if isinstance(error.code, int) else message_of(error)

    kept: list[tuple[str, Scalar]] = []
    for name, value in values.items():
        if not may_carry(name):
            continue
        # Test the exact type, since a subclass would not come out of JSON as it went in.
        if type(value) is str:
            kept.append((name, clip(value, _MAX_ATTRIBUTE_LENGTH)))
        elif type(value) is int:
            if abs(value) < _MAX_INTEGER:
                kept.append((name, value))
        elif value is None or type(value) is bool or type(value) is float:
            kept.append((name, value))
    return tuple(kept[:_MAX_ATTRIBUTES])
