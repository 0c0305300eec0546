"""Keep the workers of a ``DataLoader`` from spoiling a rank's orderly end.

Launchers signal a rank's whole process group, and so its workers too. When a worker dies, torch's
handler of SIGCHLD raises in the rank, on whichever line the rank has reached.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from collsafe._runtime import patches
from collsafe._runtime.signals import handlers

__protected__ = True

TORCH_MODULE = "torch.utils.data._utils.signal_handling"
_WORKER_MODULE = "torch.utils.data._utils.worker"

_shielded: list[signal.Signals] = []
"""The signals of all shields that are up. A signal is here once for each shield that has it."""
_start_steps: list[Callable[[], None]] = []
"""What each worker does as it starts."""


def at_start_of_workers(step: Callable[[], None]) -> Callable[[], None]:
    """Have each new worker call ``step``, which must pickle. Returns what undoes that."""
    _patch_workers()
    _start_steps.append(step)
    return lambda: _start_steps.remove(step)


def _patch_workers() -> None:
    patch = patches.Patch.WORKERS
    patches.replace(patch, sys.modules[TORCH_MODULE], "_set_worker_signal_handlers", _with_shield)
    patches.replace(patch, sys.modules[_WORKER_MODULE], "_worker_loop", _WorkerLoop)


def is_worker_loop(frame: FrameType) -> bool:
    """Whether the frame is the outermost of a worker's own work."""
    return frame.f_code.co_name == "_worker_loop"


class WorkerShield:
    """While a shield is up, the workers that start are made to ignore some signals.

    The workers still obey a SIGTERM from their parent, which is how a loader ends them.
    """

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._numbers = list(numbers)
        if not hasattr(signal, "sigwaitinfo"):
            self._numbers = []
        if self._numbers and TORCH_MODULE in sys.modules:
            _patch_workers()
        _shielded.extend(self._numbers)

    def remove(self) -> None:
        """Stop shielding new workers. A second call does nothing."""
        while self._numbers:
            _shielded.remove(self._numbers.pop())


class _WorkerLoop:
    """The function that each worker runs. Pickling it takes the shields and start steps along.

    A forked worker inherits those. A worker that is spawned, or that comes from a fork server
    as on Python 3.14, has only what it unpickles.
    """

    def __init__(self, loop: Callable[..., None]) -> None:
        self._loop = loop

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._loop(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # torch's own loop cannot be pickled, since pickle goes by its name, and that name now
        # refers to this object. So the worker gets None, and looks the loop up itself.
        is_torchs = getattr(self._loop, "__module__", None) == _WORKER_MODULE
        loop = None if is_torchs else self._loop
        return _arrive_in_worker, (list(_shielded), list(_start_steps), loop)


def _arrive_in_worker(
    numbers: list[signal.Signals], steps: list[Callable[[], None]], loop: Callable[..., None] | None
) -> Any:
    """In a worker that is not a fork of its rank: put up the shield, and return the loop to run."""
    worker_module: Any = importlib.import_module(_WORKER_MODULE)
    for step in steps:
        at_start_of_workers(step)
    if numbers:
        WorkerShield(numbers)
        # torch's watchdog ends a worker whose parent has died. That parent may be the fork server,
        # which the signal kills. So watch the rank instead.
        worker_module.ManagerWatchdog = multiprocessing.parent_process
    return loop or worker_module._worker_loop


def _with_shield(set_torch_handlers: Callable[[], None]) -> Callable[[], None]:
    """Wrap the function that each worker calls as it starts."""

    def set_handlers() -> None:
        set_torch_handlers()
        if _shielded:
            _put_up_shield()
        # These come last, so that a thread which one of them starts has the signals blocked too.
        for step in _start_steps:
            step()

    return set_handlers


def _put_up_shield() -> None:
    # A handler in Python is not told who sent a signal, but a thread in ``sigwaitinfo`` is.
    handlers.block(_shielded)
    threading.Thread(
        target=_exit_when_parent_asks,
        args=[set(_shielded)],
        name="collsafe-signals",
        daemon=True,
    ).start()


def _exit_when_parent_asks(numbers: set[signal.Signals]) -> None:
    """In a worker: swallow the signals, until one is a SIGTERM from the parent."""
    # This is the process that asked for the worker, even if a fork server made it.
    parent = multiprocessing.parent_process()
    parent_pid = os.getppid() if parent is None else parent.pid
    while True:
        received = signal.sigwaitinfo(numbers)
        if received.si_pid == parent_pid and received.si_signo == signal.SIGTERM:
            os._exit(0)  # As torch's own handler does.


def is_death_of_worker(error: BaseException) -> bool:
    """Whether this is one of the errors by which torch says that a loader's worker has died."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


def death_handler() -> handlers.Callback | None:
    """torch's handler of SIGCHLD, which raises if a worker has died. None if it is not in place."""
    handler = handlers.current(signal.SIGCHLD)
    if callable(handler) and getattr(handler, "__module__", None) == TORCH_MODULE:
        return handler
    return None


@contextlib.contextmanager
def loaders_unheard() -> Iterator[None]:
    """Inside this context, a worker's death raises no error. It is for workers with no shield."""
    if death_handler() is not None and handlers.in_main_thread():
        with handlers.default_action(signal.SIGCHLD):
            yield
    else:
        yield
