"""Act on a library only once the program has imported it.

collsafe must not be the one to import torch or mpi4py, since the program may first want to set
variables that they read.

Every Python process under ``collsafe run`` loads this module as it starts. So it imports nothing
that the interpreter has not loaded already.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

__protected__ = True


def after_import(name: str, then: Callable[[], object]) -> None:
    """Call ``then`` as soon as the module ``name`` has been imported, or now if it has been."""
    if name in sys.modules:
        then()
        return
    _hook.callbacks.setdefault(name, []).append(then)
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)


class _ImportHook:
    """Waits in ``sys.meta_path`` for some modules, and leaves once they have been imported.

    It finds nothing by itself. It asks the other finders, and wraps the loader that they give.
    """

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[], object]]] = {}
        """What is to be called after each module's import, in order."""
        self._names_being_found: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._names_being_found:
            return None
        import importlib.util

        self._names_being_found.add(name)  # The search below comes to this finder again.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._names_being_found.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._wrap(spec.loader)
        return spec

    def _wrap(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            # Go by the module's own name, since one loader may serve a whole archive.
            callbacks = self.callbacks.pop(module.__name__, [])
            if not self.callbacks and self in sys.meta_path:
                sys.meta_path.remove(self)
            for callback in callbacks:
                callback()

        loader.exec_module = exec_module


_hook = _ImportHook()
