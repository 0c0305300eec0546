"""Replace the methods of one object, in such a way that it can still be copied and pickled.

A wrapper is an attribute of the object itself, so other objects of its class are not affected. But
the wrapper is bound to the original, and a copy that kept it would train the original. So a copy
is made without any wrapper, and is then guarded afresh.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from collsafe._runtime import patches

Wrapping = tuple[object, str, Callable[..., Any]]
"""The arguments of ``wrap``."""

_COPY_HOOK = "__reduce_ex__"
_ABSENT = object()
"""Stands for the earlier value of an attribute that was not in the object's own ``__dict__``."""


def require(obj: object, names: Iterable[str], package: str, version: str, tested: str) -> None:
    """Raises unless the object has these attributes, which a new version may have renamed."""
    for name in names:
        if not hasattr(obj, name):
            raise RuntimeError(
                f"collsafe cannot guard {package} {version}: its {type(obj).__name__} has no "
                f"{name}. Use {package} {tested}, or write the loop with collsafe.agreed."
            )


def attach(obj: object, name: str, value: object) -> None:
    """Set an attribute that copies of the object do not get, and that can be taken back."""
    _changes_of(obj).originals.setdefault(name, vars(obj).get(name, _ABSENT))
    vars(obj)[name] = value


def wrap(obj: object, name: str, around: Callable[..., Any]) -> None:
    """Have ``around(plain, *args, **kwargs)`` stand for one object's method.

    ``plain`` is the method as it was, so a subclass's override ends up inside the wrapper.
    """
    plain = getattr(obj, name)

    @functools.wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(plain, *args, **kwargs)

    attach(obj, name, wrapper)


@contextlib.contextmanager
def wrapped(wrappings: Iterable[Wrapping]) -> Iterator[None]:
    """Like ``wrap`` for several methods, but only until the ``with`` statement ends.

    A method that has a wrapper already has that one again afterwards.
    """
    with contextlib.ExitStack() as stack:
        for obj, name, around in wrappings:
            inner = vars(obj)[name] if name in _changes_of(obj).originals else _ABSENT
            wrap(obj, name, around)
            stack.callback(_unwrap, obj, name, inner)
        yield


def do_nothing(plain: object, *args: object, **kwargs: object) -> None:
    """An ``around`` that switches a method off."""


def guard_copies(obj: object, guard_copy: Callable[[Any], object]) -> None:
    """Have ``guard_copy`` called with each copy of the object. The function is pickled too."""
    _changes_of(obj).guard_copy = guard_copy


def _unwrap(obj: object, name: str, inner: object) -> None:
    changes = _changes_of(obj)
    if inner is not _ABSENT and name in changes.originals:
        vars(obj)[name] = inner
        return
    changes.put_back(name)
    if changes.originals.keys() == {_COPY_HOOK} and changes.guard_copy is None:
        # Even the hook must go, since a scheduler's ``state_dict`` is all of its attributes.
        changes.undo_all()


class _Changes:
    """What has been attached to one object.

    It is stored as the object's ``__reduce_ex__``, which ``copy`` and ``pickle`` look up on the
    object itself. So they call it to learn what a copy is made of.
    """

    def __init__(self, obj: object) -> None:
        self._obj = obj
        self.originals: dict[str, object] = {_COPY_HOOK: _ABSENT}
        """What each changed attribute was before."""
        self.guard_copy: Callable[[Any], object] | None = None

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        obj_class: Any = type(self._obj)
        constructor, arguments, state, *rest = obj_class.__reduce_ex__(self._obj, protocol)
        unchanged = state | self.originals
        state = {name: value for name, value in unchanged.items() if value is not _ABSENT}
        if self.guard_copy is None:
            return constructor, arguments, state, *rest
        return _blank_copy, (constructor, arguments), (state, self.guard_copy), *rest

    def put_back(self, name: str) -> None:
        original = self.originals.pop(name, _ABSENT)
        if original is _ABSENT:
            vars(self._obj).pop(name, None)
        else:
            vars(self._obj)[name] = original

    def undo_all(self) -> None:
        for name in list(self.originals):
            self.put_back(name)


def _blank_copy(constructor: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A copy that has no state yet, and that guards itself once it is given its state.

    The state must come in a second step, since it may refer back to the object.
    """
    obj = constructor(*arguments)

    def set_state(given: tuple[dict[str, Any], Callable[[Any], object]]) -> None:
        state, guard_copy = given
        del vars(obj)["__setstate__"]
        own_set_state = getattr(obj, "__setstate__", vars(obj).update)
        own_set_state(state)
        guard_copy(obj)

    vars(obj)["__setstate__"] = set_state
    return obj


def _changes_of(obj: object) -> _Changes:
    if _COPY_HOOK not in vars(obj):
        vars(obj)[_COPY_HOOK] = _Changes(obj)
        _register_patch(vars(obj)[_COPY_HOOK])
    changes: _Changes = vars(obj)[_COPY_HOOK]
    return changes


def _register_patch(changes: _Changes) -> None:
    """List the changes as a patch. The reference is weak, so the list keeps no trainer alive."""
    key = id(changes)

    def forget(_: object) -> None:
        patches.on_removal(patches.Patch.GUARD, key, None)

    reference = weakref.ref(changes, forget)

    def undo() -> None:
        living = reference()
        if living is not None:
            living.undo_all()

    patches.on_removal(patches.Patch.GUARD, key, undo)
