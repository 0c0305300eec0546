"""What a GPU adds to a failure: the right device for stand-ins, graph capture, batches, and a poisoned context."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from ..._protocol.exceptions import message_of, verdict_of
from . import internals

_STICKY = re.compile(
    r"device-side assert|illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    r"|launch timed out|uncorrectable (ECC|NVLink)|hardware stack error|invalid program counter"
)
"""After one of these, every further CUDA call of the process fails."""

_last_used: torch.device | None = None
_begun: dict[dist.ProcessGroup, tuple[object, torch.device]] = {}
"""By group: the last batch that was seen to be open on its backend, and the device."""


def is_capturing() -> bool:
    """An operation that is captured into a graph does not run now, and so meets no peer."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def note_use(group: dist.ProcessGroup, tensors: Iterable[torch.Tensor]) -> bool:
    """Of an operation that runs on a device's stream. Returns whether it is part of a batch."""
    global _last_used
    _last_used = next((tensor.device for tensor in tensors), _last_used)
    batch = internals.open_batches().get(group)
    if batch is not None and _last_used is not None:
        _begun[group] = batch, _last_used
    return batch is not None


def poison(error: BaseException) -> str:
    """Why the device is of no more use, judged without touching it."""
    text = message_of(error)[:2000] if isinstance(error, RuntimeError) and verdict_of(error) is None else ""
    found = re.search("CUDA|HIP", text) and _STICKY.search(text)
    return f"the CUDA context is poisoned ({found[0]}), so the process has to be restarted" if found else ""


@contextlib.contextmanager
def ready_for_stand_ins() -> Iterator[None]:
    """Only once the alarm is out, since this touches CUDA. It raises if stand-ins cannot be issued."""
    if not torch.cuda.is_initialized():
        yield
        return
    if is_capturing():
        raise RuntimeError("the block ends during CUDA graph capture, when nothing can run. Put it around the capture")
    # A program that names the device of each tensor need never have set the current one.
    device = _last_used or getattr(dist.group.WORLD, "bound_device_id", None)
    with torch.cuda.device(device if device is not None and device.type == "cuda" else -1):
        torch.cuda.current_stream().query()  # It does not wait, and raises if the context is poisoned.
        yield


def close_batches() -> None:
    """torch leaves a batch open when an exception passes. Later collectives would go into it, and never run."""
    batches = internals.open_batches()
    for group in list(batches):
        batch = batches.pop(group)
        seen, device = _begun.pop(group, (None, None))
        if seen is batch and device is not None:
            internals.end_batch(group, device)  # The ledger has its operations as issued, so they must run.
        elif internals.backends(group).keys() != {"gloo"}:
            raise RuntimeError(
                "the failure came inside _coalescing_manager, which may have left the backend in a batch"
            )
    _begun.clear()
