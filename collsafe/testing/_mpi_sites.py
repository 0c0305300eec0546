"""Turn the collectives on ``MPI.COMM_WORLD``, on what is made from it and on guarded communicators into sites."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .. import _hooks
from .._backends.mpi.guarded import COLLECTIVES, MAKERS
from ._sites import Visit


def install(visit: Visit) -> None:
    """MPI knows no optimizer, so the collectives are numbered through the whole run, all in step 0."""
    numbers = itertools.count()
    inside: list[object] = []

    def around(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if inside:  # A guarded communicator calls the one that it was made from.
            return call(*args, **kwargs)
        number = next(numbers)
        args = (*visit(f"before_collective:{number}", args[:1], 0), *args[1:])
        inside.append(call)
        try:
            result = call(*args, **kwargs)
        finally:
            inside.pop()
        return visit(f"after_collective:{number}", result, 0)

    @functools.cache
    def spied_class(base: type[Any]) -> type[Any]:
        def collective(plain: Callable[..., Any]) -> Callable[..., Any]:
            return lambda self, *args, **kwargs: around(functools.partial(plain, self), args, kwargs)

        def maker(plain: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: spied(plain(*args, **kwargs))

        methods = {
            name: functools.wraps(getattr(base, name))(wrap(getattr(base, name)))
            for names, wrap in ((COLLECTIVES, collective), (MAKERS, maker))
            for name in names
            if hasattr(base, name)
        }
        return type(base.__name__, (base,), methods)

    def spied(comm: Any) -> Any:
        base: Any = type(comm)
        return spied_class(base)(comm) if comm and base.__module__ == MPI.__name__ else comm

    _hooks.around_mpi = around
    vars(MPI)["COMM_WORLD"] = spied(MPI.COMM_WORLD)
