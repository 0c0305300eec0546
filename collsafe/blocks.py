"""The blocks: one rank raises, all raise."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

from . import _hooks, _settings, _targets
from ._backends import frames
from ._backends.base import Block, Team
from ._protocol import exceptions
from ._protocol.text import clip
from .errors import RankError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Yield = TypeVar("_Yield")


class Step:
    """What ``agreed`` yields.

    Attributes:
        skipped: Whether the step failed and the failure was skipped.
        error: The failure, the same on every rank, or None.
    """

    def __init__(self) -> None:
        self.skipped = False
        self.error: RankError | None = None

    def __repr__(self) -> str:
        return f"Step(skipped={self.skipped}, error={self.error!r})"


class _Agreement(Generic[_Yield]):
    def __init__(self, target: object, name: str | None, timeout: float | timedelta | None, strict: bool) -> None:
        if inspect.isroutine(target):
            raise _targets.refusal(target)
        if not isinstance(name, str | None):
            raise TypeError(
                f'name must be a string that is the same on all ranks, not {name!r}. For example: name="step"'
            )
        self._target = target
        self._name = clip(name or "", 200)
        self._timeout = None if timeout is None else _settings.seconds(timeout)
        self._strict = strict
        self._open: list[tuple[Team, Block]] = []

    def _yields(self) -> _Yield:
        raise NotImplementedError

    def __enter__(self) -> _Yield:
        _hooks.arm_from_environment()
        team, state = _targets.resolve(self._target)
        timeout = self._timeout or _settings.default_timeout()
        strict = self._strict or _settings.strict_by_default()
        block = Block(self._name, timeout, strict, state, frames.site(sys._getframe(1)))
        team.enter(block)
        self._open.append((team, block))
        try:
            for listener in _hooks.listeners:
                listener("enter", self._name)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self._yields()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, tb: TracebackType | None
    ) -> bool | None:
        team, block = self._open.pop()
        if isinstance(error, GeneratorExit):
            error = None  # A generator that is closed leaves its block as ``break`` would.
        elif error is None:
            try:
                for listener in _hooks.listeners:
                    listener("exit", self._name)
            except BaseException as injected:
                error = injected
        failed = team.leave(block, error)
        if failed is None:
            return None
        try:
            raise exceptions.build(failed.verdict) from failed.original
        finally:
            del failed, error  # This frame is in the traceback, so they would form a cycle with the exception.

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise TypeError(
                f"{function.__name__} returns before its body has run, so a decorator would guard nothing. "
                "Put a with statement inside it."
            )

        @functools.wraps(function)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            fresh = copy.copy(self)
            fresh._open = []
            with fresh:
                return function(*args, **kwargs)

        return guarded


class agree_raise(_Agreement[None]):
    """A context manager and decorator: if any rank raises inside it, every rank raises that error.

    Every rank of ``target`` must enter the block. All leave it the same way, also those that were already waiting
    in one of its collectives, and the process groups work afterwards. The exception is both a ``RankError`` and an
    instance of the class that was raised. After a failure, the outputs of the block's collectives are undefined.

    Args:
        target: The ranks that take part: None for all, or a ProcessGroup, DeviceMesh, module, list of modules and
            optimizers, Accelerator or PartialState.
        name: Shown in errors. Ranks that leave blocks of different names have diverged.
        timeout: How long to wait while no rank makes progress. The default is ``COLLSAFE_TIMEOUT``, else 30 minutes.
        strict: Compare each collective with that of the other ranks before it is issued.
    """

    def __init__(
        self,
        target: object = None,
        *,
        name: str | None = None,
        timeout: float | timedelta | None = None,
        strict: bool = False,
    ) -> None:
        super().__init__(target, name, timeout, strict)

    def _yields(self) -> None:
        return None


class agreed(_Agreement[Step]):
    """``agree_raise`` for a training step. It yields a ``Step``."""

    def __init__(
        self,
        target: object = None,
        *,
        name: str | None = None,
        timeout: float | timedelta | None = None,
        strict: bool = False,
    ) -> None:
        super().__init__(target, name, timeout, strict)

    def _yields(self) -> Step:
        return Step()
