"""Learn that the program is ending, and whether it ends on an error."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable

from mpi4py import MPI

from collsafe._runtime import exit_calls, patches

__protected__ = True

ExitListener = Callable[[BaseException | None], None]
"""Gets the error that the program ends on, or None."""


class _CalledWhenFreed:
    """Calls a function when the last reference to this object goes."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


class ExitWatch:
    """Calls two listeners as the interpreter exits.

    Exit hooks that the program registered earlier run after this one's, and may still use MPI. So
    there are two moments: ``on_error`` runs before those hooks, if the program ends on an error,
    and ``after_all_hooks`` runs after them in any case.
    """

    def __init__(self, on_error: ExitListener, after_all_hooks: ExitListener) -> None:
        self.mpi4py_aborts = False
        """Whether mpi4py is going to abort the job, as after an error in ``python -m mpi4py``."""
        self._failing_exit: SystemExit | None = None
        """Stands for the main thread's last call of ``sys.exit``, if its status was a failure."""

        def exit_hook(_kept_until_all_hooks_have_run: _CalledWhenFreed) -> None:
            error = self._error()
            if error is not None:
                on_error(error)

        # atexit lets go of its hooks' arguments only once all hooks have run.
        atexit.register(exit_hook, _CalledWhenFreed(lambda: after_all_hooks(self._error())))

        exit_calls.listen(self._note_exit)
        if hasattr(MPI, "_set_abort_status"):
            patches.replace(patches.Patch.EXIT, MPI, "_set_abort_status", self._wrap_set_status)

    def _error(self) -> BaseException | None:
        """The uncaught exception or the failing ``sys.exit`` that the program ends on."""
        return getattr(sys, "last_value", self._failing_exit)

    def _note_exit(self, status: object) -> None:
        self._failing_exit = SystemExit(status) if status else None

    def _wrap_set_status(self, original: Callable[[int], None]) -> Callable[[int], None]:
        def set_status(status: int) -> None:
            self.mpi4py_aborts = bool(status)
            original(status)

        return set_status
