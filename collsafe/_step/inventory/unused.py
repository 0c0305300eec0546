"""Find the parameters whose gradient a wrapper is still waiting for, after backward has ended."""

from __future__ import annotations

import contextlib
import threading

from collsafe._frameworks import registry
from collsafe._protocol import timing
from collsafe._protocol.text import clip
from collsafe._runtime.cpython import frames, statements
from collsafe._torch import internals

__protected__ = True

_MAX_NAMES = 16
_MAX_NAME_LENGTH = 200


def find(ident: int) -> tuple[str, ...]:
    """The names of those parameters, for a monitor whose thread ``ident`` is waiting for peers."""
    if _is_in_backward(ident):
        return ()  # The gradients may yet come.
    names: list[str] = []

    def search() -> None:
        # A framework's private names may change, and that must not spoil the diagnosis.
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            for adapter in registry.all_adapters():
                names.extend(adapter.unused_parameters())

    # Ask in a thread. Should a backward pass begin meanwhile, it locks the wrapper until it ends.
    searcher = threading.Thread(target=search, name="collsafe-unused", daemon=True)
    searcher.start()
    searcher.join(timing.UNUSED_WAIT)
    if _is_in_backward(ident):
        return ()
    return tuple(clip(name, _MAX_NAME_LENGTH) for name in names[:_MAX_NAMES])


def _is_in_backward(ident: int) -> bool:
    stack = frames.walk(frames.of_thread(ident))
    return any(internals.RUN_BACKWARD in statements.names_on_line(frame) for frame in stack)
