"""A rank's wait for its loader: which worker it is for, and whether that worker has died."""

from __future__ import annotations

import functools
import multiprocessing.connection
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.lost_ranks import describe_status
from collsafe._runtime import patches
from collsafe._runtime.cpython import frames
from collsafe._runtime.worker_stacks import Worker

# The wait for a batch runs beneath this module's code, and an interrupt must be able to end it.
__protected__ = False

_LOADER_MODULE = "torch.utils.data.dataloader"
_ITERATOR_CLASS = "_MultiProcessingDataLoaderIter"
_WAITING_METHOD = "_try_get_data"


class BatchWait(NamedTuple):
    """A wait for one batch. It is equal to itself for as long as that batch does not come."""

    worker: Worker
    batch: int


def find(innermost: FrameType | None) -> BatchWait | None:
    """The batch that a thread with this stack is waiting for, if it is."""
    for frame in frames.walk(innermost):
        if frame.f_code.co_name != _WAITING_METHOD:
            continue
        iterator: Any = frames.variables(frame).get("self")
        try:
            batch = iterator._rcvd_idx
            number = iterator._task_info[batch][0]
            return BatchWait(Worker(number, iterator._workers[number].pid), batch)
        except (AttributeError, LookupError, TypeError):
            return None  # The batch has just come, or this is another library's loader.
    return None


def install() -> None:
    """Have a loader say that its worker has died, whenever that is why a batch does not come.

    A tensor is handed over by a connection to the worker. If the worker dies just then, torch
    raises that connection's error, since the worker's process takes a moment longer to end.
    """
    iterator_class = getattr(sys.modules.get(_LOADER_MODULE), _ITERATOR_CLASS, None)
    if hasattr(iterator_class, _WAITING_METHOD):
        patches.replace(patches.Patch.WORKERS, iterator_class, _WAITING_METHOD, _naming_deaths)


def _naming_deaths(try_get_data: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(try_get_data)
    def get_or_name_death(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return try_get_data(iterator, *args, **kwargs)
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            dead = _await_death(iterator._workers)
            if dead is None:
                raise
            # This is the class and the beginning of torch's own error for a dead worker.
            message = f"DataLoader worker (pid {dead.pid}) died: {describe_status(dead.exitcode)}"
            raise RuntimeError(message) from error

    return get_or_name_death


def _await_death(workers: list[Any]) -> Any:
    """A worker that has failed, or does so in a moment. None if none does."""
    running = {worker.sentinel: worker for worker in workers if worker.exitcode is None}
    if not any(worker.exitcode for worker in workers):
        for sentinel in multiprocessing.connection.wait(running, timing.WORKER_DEATH_WAIT):
            running[sentinel].join(timing.WORKER_DEATH_WAIT)
    return next((worker for worker in workers if worker.exitcode), None)
