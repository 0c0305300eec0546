"""A simulated asynchronous device, "sim", with an NCCL-like backend, "simccl".

    # In place of init_process_group. Or install(), and then groups of your own.
    device = simdevice.init()

As on a GPU, the host only queues work and runs ahead. It blocks when it reads a value, synchronises
or fills a queue, and then always in C++. A collective holds up its stream until every peer's stream
has reached the matching one, so a mismatch is a hang. The model follows CUDA's documentation and
ProcessGroupNCCL. It knows nothing of the library under test.

It is harsh in the ways that CUDA is:

- Every launch needs the driver's lock. That is held while a copy of pageable memory waits, while a
  launch waits for room in the queue, and while a kernel's first launch waits for the whole device.
- A wait frees the GIL only where torch's binding does. An event takes a place in the queue.
- Streams share 8 connections to the device, and each of those starts its tasks in order.
- A closed socket fails the work, which then counts as completed while its kernel still waits. The
  watchdog ends the process later, as TORCH_NCCL_ASYNC_ERROR_HANDLING says.
- A process has two devices, each with its generator. A group makes a communicator at its first use
  on each, which blocks the host until the peers make one too.

Not modelled:

- A query of an event, its destruction, or an allocation, that waits for the driver's lock.
- Small sends that finish before their receive starts, and an abort that hangs.
- Reuse of memory, so a missing ``record_stream`` does no harm. The allocator's cache is only
  bookkeeping.
- Parallel branches in a graph: a replay runs the captured launches in one line.
- Timing events, sparse tensors, Inductor and the flight recorder.
- ``is_cuda`` and ``torch.cuda``.

Importing this package neither imports torch nor compiles anything.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._build import build, unavailable

if TYPE_CHECKING:
    import torch

__all__ = [
    "build",
    "busy",
    "history",
    "init",
    "install",
    "launch_with_gil",
    "limit_connections",
    "limit_memory",
    "preload_kernels",
    "set_watchdog_delay",
    "silence_links",
    "synchronisations",
    "unavailable",
]


@functools.cache
def _driver():
    from . import _backend, _device  # They import torch, whose libraries the driver needs loaded.

    spec = importlib.util.spec_from_file_location("simdriver", build())
    driver = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(driver)
    _device.register(driver)
    _backend.register(driver)
    driver.set_connections(int(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", 8)))
    return driver


def install() -> torch.device:
    """Register the device and the backend for the rest of the process, and return the device.

    It must come before the process's first backward pass, when autograd counts the devices. The
    device does not survive a fork.
    """
    import torch

    _driver()
    return torch.device("sim", 0)


def init(backend: str = "simccl", **options) -> torch.device:
    """``install()``, and then ``init_process_group``."""
    import torch.distributed as dist

    device = install()
    dist.init_process_group(backend, **options)
    return device


def busy(seconds: float) -> None:
    """Queue a kernel of that duration on the current stream."""
    _driver().busy(seconds)


def launch_with_gil() -> None:
    """Queue a kernel as Inductor's static launcher does, which keeps the GIL while it waits."""
    _driver().launch_with_gil()


def preload_kernels(is_on: bool = True) -> None:
    """As ``CUDA_MODULE_LOADING=EAGER``: a kernel's first launch no longer waits for the device."""
    _driver().set_lazy_loading(not is_on)


def silence_links() -> None:
    """As within one host, where NCCL does not notice that a peer's process has ended."""
    _driver().set_loud_links(False)


def set_watchdog_delay(seconds: float) -> None:
    """How long after a link's error the watchdog acts on it. At first that is 60 s, as in torch."""
    _driver().set_watchdog_delay(float(seconds))


def limit_connections(count: int) -> None:
    """As ``CUDA_DEVICE_MAX_CONNECTIONS``, which is read too: how many queues the streams share."""
    _driver().set_connections(count)


def limit_memory(nbytes: int | None) -> None:
    """Set the device's capacity, past which an allocation raises ``torch.OutOfMemoryError``.

    None restores 2 GiB.
    """
    _driver().limit_memory(nbytes)


def synchronisations() -> int:
    """How often the process has synchronised with the device, whether or not it had to wait.

    Queries do not count.
    """
    return _driver().synchronisations()


class _History(Sequence):
    _REDUCTIONS = (
        "SUM",
        "AVG",
        "PRODUCT",
        "MIN",
        "MAX",
        "BAND",
        "BOR",
        "BXOR",
        "PREMUL_SUM",
    )  # By torch's numbers.

    def __iter__(self):
        for group, operator, reductions in _driver().read_history():
            yield group, operator, tuple(self._REDUCTIONS[number] for number in reductions)

    def __getitem__(self, index):
        return list(iter(self))[index]

    def __len__(self) -> int:
        return len(_driver().read_history())

    def clear(self) -> None:
        _driver().clear_history()


history = _History()
"""Of each operation that has finished on this rank: its group's name, its c10d operator, and each
rank's reduction.

The reduction is "SUM" for a collective that has none. A send or a receive has an empty tuple.
"""
