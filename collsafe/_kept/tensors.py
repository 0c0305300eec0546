"""Store a tensor's values as bytes, and make a tensor of them again."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from collsafe._protocol import timing
from collsafe._torch import survey
from collsafe._torch.device import devices, memory

__protected__ = True


class Unreadable(Exception):
    """Its text says why a tensor cannot be stored, as a clause that follows "since"."""


class TensorReader:
    """Copies the tensors of one entry to the host. It asks a device that has failed only once."""

    def __init__(self) -> None:
        self._troubles: dict[torch.device, str] = {}

    def read(self, tensor: torch.Tensor, room: int) -> tuple[dict[str, Any], bytearray]:
        """The tensor's description, and its values in row-major order.

        Raises:
            Unreadable: It is of an odd kind, is larger than ``room``, or its device has failed.
        """
        if not survey.is_plain(tensor):
            raise Unreadable("it is no plain, dense tensor with values of its own")
        if tensor.numel() * tensor.element_size() > room:
            raise Unreadable("the entry has no room for it")
        description = {
            "type": "tensor",
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "device": tensor.device.type,
            "requires_grad": tensor.requires_grad,
        }
        content = bytearray(tensor.numel() * tensor.element_size())
        if content:
            values = tensor.detach().as_subclass(torch.Tensor)
            if not values.untyped_storage().nbytes():
                raise Unreadable("its memory has been freed")
            if not values.is_cpu:
                values = self._from_device(values, room)
            torch.frombuffer(content, dtype=values.dtype).view(values.shape).copy_(values)
        return description, content

    def _from_device(self, tensor: torch.Tensor, room: int) -> torch.Tensor:
        device = tensor.device
        if device not in self._troubles:
            self._troubles[device] = _trouble_of(device)
        if self._troubles[device]:
            raise Unreadable(self._troubles[device])

        with devices.made_current(device):
            tensor = tensor.resolve_conj().resolve_neg()
            if len(memory.bytes_of(tensor)) > room:
                return tensor.cpu()
            # ``cpu`` first closes a view's gaps on the device, which may have no memory for that.
            with_gaps = memory.copy(tensor).view(tensor.dtype)
        return with_gaps.as_strided(tensor.shape, tensor.stride())


def _trouble_of(device: torch.device) -> str:
    """Why the device cannot be read now, or an empty string."""
    if not hasattr(devices.module_of(device), "current_stream"):
        return ""
    try:
        with devices.made_current(device):
            is_idle = devices.comes_to_its_end(devices.current_stream(device), timing.READ_WAIT)
    except RuntimeError:
        return "its device has failed"
    return "" if is_idle else "its device is held up"


def tensor_from(description: dict[str, Any], content: bytes) -> torch.Tensor:
    """The tensor, on its kind of device if this process has that, and else on the host."""
    dtype = vars(torch).get(description["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no dtype {description['dtype']!r}")
    if content:
        flat = torch.frombuffer(bytearray(content), dtype=dtype)
    else:
        flat = torch.empty(0, dtype=dtype, device="cpu")
    # A copy is aligned as torch's own tensors are, and some kernels round by that.
    tensor = flat.view(description["shape"]).clone()
    if is_available(description["device"]):
        tensor = tensor.to(description["device"])
    return tensor.requires_grad_(description["requires_grad"])


def is_available(device_type: str) -> bool:
    """Whether this process has an accelerator of that kind."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device_type:
        return False
    return bool(devices.module_of(accelerator).is_available())


def device_in_use(tensors: list[torch.Tensor]) -> torch.device | None:
    """The accelerator on which a batch of these tensors is trained, if there is one."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None:
        with contextlib.suppress(RuntimeError):
            return devices.device_in_use(accelerator, tensors)
    return None
