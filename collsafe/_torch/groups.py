"""What collsafe remembers of a process group, without keeping it alive.

Here ``process_group`` is always torch's object, and ``group`` is collsafe's description of it.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from collsafe._protocol.ops import Channel
from collsafe._protocol.text import clip
from collsafe._torch import internals

__protected__ = True
__may_wait_for_device__ = True

_MAX_LABEL_LENGTH = 100


@dataclass(eq=False)
class Group:
    """The description of a process group. It holds no reference to torch's object."""

    name: str
    """torch's name for the group, by which the ranks refer to it among themselves."""
    ranks: tuple[int, ...]
    """Global ranks, by group rank. Empty if ``torch.distributed`` does not know the group."""
    group_rank: int = 0
    """This process's index in ``ranks``."""
    label: str = ""
    """What torch or the user calls the group, for messages."""
    channels: dict[str, Channel] = field(default_factory=dict)
    """The channels of its collectives, by device type."""
    has_registered_memory: bool = False
    """Whether one of its backends was given memory to work in directly. That forbids stand-ins."""


by_id: dict[int, Group] = {}
"""The descriptions of the process groups that are alive, by the ``id`` of each.

The tap looks here for each operation, and a weak dictionary would be slower.
"""


def describe(process_group: dist.ProcessGroup) -> Group:
    """Return the description of a process group, which is made at the first call."""
    key = id(process_group)
    group = by_id.get(key)
    if group is not None:
        return group

    try:
        ranks = tuple(dist.get_process_group_ranks(process_group))
    except (KeyError, ValueError, RuntimeError):
        # This description is not cached, since torch may be in the midst of registering the group.
        return Group("unregistered", ranks=())

    # "undefined" is torch's description of a group that was given none.
    label = clip(process_group.group_desc, _MAX_LABEL_LENGTH).replace("undefined", "")
    group = Group(process_group.group_name, ranks, process_group.rank(), label)
    by_id[key] = group
    finalizer = weakref.finalize(process_group, by_id.pop, key, None)
    finalizer.atexit = False
    return group


def channel_for(group: Group, process_group: dist.ProcessGroup, device_type: str) -> Channel:
    """Return the channel of the group's collectives on a type of device, and remember it."""
    if device_type in group.channels:
        return group.channels[device_type]
    backend = internals.backend_of(process_group, device_type)
    channel = Channel(group.name, internals.backend_name(backend))
    return group.channels.setdefault(device_type, channel)


def note_registered_memory(backend: object) -> None:
    """Mark the groups that use this backend as having registered memory."""
    for process_group in internals.registered_groups():
        candidates = internals.backends(process_group).values()
        if any(candidate is backend for candidate in candidates):
            describe(process_group).has_registered_memory = True


def note_symmetric_memory(name: str) -> None:
    """Mark the named group as having registered memory. Symmetric memory is one kind of that."""
    process_group = live_groups().get(name)
    if process_group is not None:
        describe(process_group).has_registered_memory = True


def live_groups() -> dict[str, dist.ProcessGroup]:
    """Return the process groups that have not been destroyed, by name."""
    return {
        process_group.group_name: process_group for process_group in internals.registered_groups()
    }


def live_group(name: str) -> Any:
    """Return the process group that a peer has named, or raise if it is gone on this rank.

    The type is ``Any`` because torch's stubs lack several of a process group's methods.
    """
    process_group = live_groups().get(name)
    if process_group is None:
        raise RuntimeError("a peer is using a process group that this rank has destroyed")
    return process_group


def timeout_of(name: str, device_type: str) -> float:
    """Return a group's own timeout in seconds, or infinity if that is not known."""
    process_group = live_groups().get(name)
    if process_group is None:
        return math.inf
    return internals.timeout_of(internals.backend_of(process_group, device_type))


def error_of(name: str, device_type: str) -> str | None:
    """Return the kind of error that the watchdog of a group's backend has found, if any."""
    process_group = live_groups().get(name)
    if process_group is None:
        return None
    return internals.error_of(internals.backend_of(process_group, device_type))


def longest_timeout() -> float:
    """Return the longest timeout that any process group shows, in seconds, or else 0."""
    timeouts = [
        internals.timeout_of(backend)
        for process_group in internals.registered_groups()
        for backend in internals.backends(process_group).values()
    ]
    return max(filter(math.isfinite, timeouts), default=0.0)
