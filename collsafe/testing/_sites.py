"""Hook the sites that faults are armed at. A library's are hooked once the program has imported it."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Any, Protocol

from .. import _hooks
from .._imports import after_import
from . import _names


class Visit(Protocol):
    def __call__(self, name: str, value: Any = None, step: int | None = None) -> Any: ...


def install(visit: Visit, kinds: Collection[str] | None) -> None:
    """``kinds`` are the parts of site names before the colon. None is all of them."""

    def wanted(*names: str) -> bool:
        return kinds is None or any(name in kinds for name in names)

    def listen(edge: str, name: str) -> None:
        if name:
            visit(f"{edge}:{_names.fold(name)}")
        visit(edge)

    if wanted("enter", "exit"):
        _hooks.listeners.append(listen)
    after_import("torch", lambda: importlib.import_module("._torch_sites", __package__).install(visit, wanted))
    if wanted("before_collective", "after_collective"):
        after_import("mpi4py.MPI", lambda: importlib.import_module("._mpi_sites", __package__).install(visit))
