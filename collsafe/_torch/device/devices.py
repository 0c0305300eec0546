"""What collsafe asks of an accelerator, in terms that hold for every kind.

A variable called ``accelerator`` is a ``torch.device`` with no index: it names only the kind. Each
kind has a module, such as ``torch.xpu``, and not every such module has every function.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from collsafe._protocol import timing
from collsafe._torch import internals

__protected__ = True
__may_wait_for_device__ = True

_MEMORY_FIGURES = {
    "allocated": "memory_allocated",
    "max_allocated": "max_memory_allocated",
    "reserved": "memory_reserved",
}
"""collsafe's name for each figure, and the function of the device's module that returns it."""


# Which device there is, and whether it may be touched


def module_of(device: torch.device) -> Any:
    """Return ``torch.cuda``, ``torch.xpu`` or the like."""
    return torch.get_device_module(device.type)


def is_queued(device_type: str, backend_name: str) -> bool:
    """Whether an operation runs on a stream, so that a wait for it does not block the host."""
    return device_type != "cpu" and backend_name != "gloo"


def accelerator_of(group: dist.ProcessGroup) -> torch.device | None:
    """Return the machine's accelerator if the group queues its operations there, or else None."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    backend = internals.backend_of(group, accelerator.type)
    if backend is None or not is_queued(accelerator.type, internals.backend_name(backend)):
        return None
    return accelerator


def current_device(accelerator: torch.device) -> torch.device | None:
    """Return this thread's device of that kind.

    Returns None until the program has used such a device, since asking for it would set one up.
    """
    module = module_of(accelerator)
    is_initialized = getattr(module, "is_initialized", None)
    if is_initialized is None or not is_initialized():
        return None
    return torch.device(accelerator.type, module.current_device())


def device_in_use(
    accelerator: torch.device, weights: Iterable[torch.Tensor]
) -> torch.device | None:
    """Return the device of that kind on which the program computes, or None if it uses none yet.

    A program that names the device of each tensor need never set the current one, which is then 0.
    """
    current = current_device(accelerator)
    if current is None or current.index != 0:
        return current
    counts = Counter(weight.device for weight in weights if weight.device.type == current.type)
    if counts:
        return max(counts, key=counts.__getitem__)
    module = module_of(accelerator)
    with contextlib.suppress(AttributeError, RuntimeError):  # Asking for these sets up no device.
        fullest = max(range(module.device_count()), key=module.memory_allocated)
        return torch.device(accelerator.type, fullest)
    return current


def made_current(device: torch.device | None) -> AbstractContextManager[object]:
    """Return a context that makes the device this thread's current one. None changes nothing."""
    if device is None:
        return contextlib.nullcontext()
    context: AbstractContextManager[object] = module_of(device).device(device)
    return context


def is_lost_by_fork() -> bool:
    """Whether this process has inherited an accelerator by a fork, and so must not touch it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return False
    is_in_bad_fork = getattr(module_of(accelerator), "_is_in_bad_fork", None)
    return is_in_bad_fork is not None and bool(is_in_bad_fork())


def is_out_of_reach(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on a device that was lost by a fork. Then no step can change it."""
    if tensor.is_cpu or tensor.is_meta:
        return False
    return is_lost_by_fork()


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's stream is being captured into a graph.

    What is issued meanwhile does not run now, and so meets no peer.
    """
    is_stream_capturing = getattr(module_of(device), "is_current_stream_capturing", None)
    return is_stream_capturing is not None and bool(is_stream_capturing())


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether a copy or a read of the tensor would only become part of a device graph."""
    return not (tensor.is_cpu or tensor.is_meta) and is_capturing(tensor.device)


def default_generators() -> Sequence[torch.Generator]:
    """Return the devices' default random generators, if they may be read now.

    There are none until the program uses a device.
    """
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return ()
    module = module_of(accelerator)
    generators: Sequence[torch.Generator] = getattr(module, "default_generators", ())
    if not generators or is_lost_by_fork() or is_capturing(accelerator):
        return ()
    return generators


# Streams


def current_stream(device: torch.device) -> torch.Stream:
    """Return this thread's stream, as an instance of the class of the device's own module.

    That class releases the GIL while it records an event, which may wait behind a collective. The
    generic ``torch.Stream`` keeps the GIL, and would stop the monitor.
    """
    stream: torch.Stream = module_of(device).current_stream(device)
    return stream


def has_finished(marker: torch.Event | dist.Work) -> bool:
    """Whether the device has reached an event, or finished a work. This never waits."""
    try:
        if isinstance(marker, dist.Work):
            return bool(marker.is_completed())
        return bool(marker.query())
    except RuntimeError:
        return True  # A device that has failed runs nothing more, so nothing is unfinished there.


def comes_to_its_end(stream: torch.Stream, patience: float) -> bool:
    """Whether the stream runs all that is queued on it within ``patience`` seconds."""
    end = stream.record_event()
    deadline = time.monotonic() + patience
    while not end.query():  # This polls, because a wait for the event would have no bound.
        if time.monotonic() > deadline:
            return False
        time.sleep(timing.SOON)
    return True


def new_stream(device: torch.device) -> torch.Stream:
    """Return the next stream of torch's small pool. That stream may itself be held up.

    The program may be using the same stream. Streams also share a few hardware queues, and with
    ``CUDA_DEVICE_MAX_CONNECTIONS=1`` whatever holds up one stream holds up all.
    """
    stream: torch.Stream = module_of(device).Stream(device)
    return stream


def drain(device: torch.device, only: Iterable[torch.Stream] | None = None) -> None:
    """Wait until the device has run all that is queued on it.

    With ``only``, wait just for those streams and the current one. The wait has no bound of its
    own: the monitor ends the job if it lasts too long.
    """
    if only is None:
        torch.accelerator.synchronize(device.index)
        return
    for stream in (*only, current_stream(device)):
        stream.synchronize()


@contextlib.contextmanager
def ready_for_stand_ins(device: torch.device | None) -> Iterator[None]:
    """Make the device current, or raise if stand-ins cannot be issued on it.

    Enter this only once the peers have been told of the failure, since it touches the device.
    """
    if device is None:
        yield
        return
    if is_capturing(device):
        raise RuntimeError(
            "the block ends during a graph capture, when nothing can run. Put it around the capture"
        )
    with made_current(device):
        current_stream(device).query()  # It does not wait, and raises if the context is poisoned.
        yield


# Memory


def empty_cache(device: torch.device) -> None:
    """Give back the memory that torch has cached, so that a backend can allocate.

    A backend allocates outside that cache. Beware that this waits for all of the device's streams.
    """
    module_of(device).empty_cache()


def memory_figures() -> dict[str, int]:
    """Return the current device's memory figures in bytes, as far as it tells them."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return {}
    device = current_device(accelerator)
    if device is None:
        return {}

    module = module_of(device)
    figures = {}
    for figure, function_name in _MEMORY_FIGURES.items():
        with contextlib.suppress(AttributeError, RuntimeError):
            figures[figure] = int(getattr(module, function_name)())
    with contextlib.suppress(AttributeError, RuntimeError):
        figures["total"] = int(module.get_device_properties(device).total_memory)
    return figures
