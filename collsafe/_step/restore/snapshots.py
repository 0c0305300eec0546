"""What the adapters have saved of the wrappers that a step runs.

This module does not import torch.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

from collsafe._frameworks.interface import Framework
from collsafe._protocol.messages import Fact
from collsafe._settings import log
from collsafe._step.restore.part import Part

__protected__ = True

_checked_for_limits: weakref.WeakSet[Any] = weakref.WeakSet()


class FrameworkSnapshots(Part):
    """One adapter for each wrapper, which has saved the wrapper as the step found it.

    As a part, it puts back the wrappers that are not modules, since no other part knows of them.
    """

    def __init__(self, warns: bool) -> None:
        """With ``warns``, this rank warns early if no step of this setup can be skipped."""
        self._warns = warns
        self._by_wrapper_id: dict[int, Framework] = {}

    def of(self, wrapper: object) -> Framework:
        """The wrapper's adapter, which saves the wrapper now if this step has not yet done so."""
        adapter = self._by_wrapper_id.get(id(wrapper))
        if adapter is None:
            adapter = _adapter_maker()(wrapper)
            adapter.save()
            self._by_wrapper_id[id(wrapper)] = adapter
            if self._warns:
                self.warn_once(wrapper, functools.partial(_limit_of, adapter))
        return adapter

    def adapters(self) -> Collection[Framework]:
        return self._by_wrapper_id.values()

    def forget(self) -> None:
        """Call this after an update, since nothing goes back to before one."""
        self._by_wrapper_id.clear()

    def warn_once(self, subject: object, limit: Callable[[], str]) -> None:
        """Log why no step can be put back, if there is a reason. Each subject is asked once."""
        if not self._warns or subject in _checked_for_limits:
            return
        _checked_for_limits.add(subject)
        reason = limit()
        if reason:
            log.warning(
                "collsafe: skip= or retry= was given, but a failure will end this run: %s.", reason
            )

    def discard(self, facts: Collection[Fact]) -> None:
        for adapter in self.adapters():
            is_module = hasattr(adapter.wrapper, "named_modules")
            if not is_module:
                adapter.discard(facts)

    def rewind(self) -> None:
        for adapter in self.adapters():
            adapter.rewind()


def _limit_of(adapter: Framework) -> str:
    reason = adapter.limit(False)
    if reason:
        return reason
    reason = adapter.limit(True)
    if reason:
        return f"once backward has begun, {reason}"
    return ""


@functools.cache
def _adapter_maker() -> Callable[[object], Framework]:
    from collsafe._frameworks import registry

    return registry.adapter_of
