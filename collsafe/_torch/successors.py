"""New process groups that serve in place of the program's own, once a rank has been replaced.

The program, DDP's reducer and device meshes all hold on to their groups, and torch cannot give a
group new connections. So each keeps its identity, and its operations are sent to a *successor*.
"""

from __future__ import annotations

import hashlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from collsafe._protocol import timing
from collsafe._torch import internals

__protected__ = True

_SEPARATOR = "~"
"""A successor's name ends with this and the number of its generation."""
_NAMES_IN_A_GENERATION = 100_000

by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None]
by_group = weakref.WeakKeyDictionary()
"""The groups that are out of service, each with its successor if it has one yet."""


def in_service(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """The group whose connections carry this one's operations, if any does."""
    return by_group.get(group, group)


def programs_groups() -> list[dist.ProcessGroup]:
    """The groups that the program has made, in an order that all ranks share."""
    return [group for group in internals.registered_groups() if _SEPARATOR not in group.group_name]


def take_out_of_service() -> None:
    """Give up all connections. They must have been aborted, or never made."""
    spent = [group for group in by_group.values() if group is not None]
    by_group.update(dict.fromkeys(programs_groups()))
    for group in spent:
        dist.destroy_process_group(group)
    # A group's destructor waits for its threads, which the abort may not have released yet.
    threading.Thread(target=spent.clear, name="collsafe-close", daemon=True).start()


def connect(
    prefix: str,
    generation: int,
    device: torch.device | None,
    timeout: float,
    check: Callable[[], None],
) -> None:
    """Give each group a successor. All ranks call it. ``check`` ends the wait by raising.

    ``device`` is the accelerator on which this rank's operations are queued, if there is one.
    """
    world = dist.group.WORLD
    assert world is not None
    # A clone, since torch's client is locked for as long as anybody waits on it.
    jobs_store: Any = internals.default_store()
    store = dist.PrefixStore(f"{prefix}/groups", jobs_store.clone())
    made: dict[dist.ProcessGroup, dist.ProcessGroup] = {}
    errors: list[Exception] = []
    is_wanted = True

    def make_all() -> None:
        try:
            for group, name in zip(groups, _names(groups, generation), strict=True):
                if is_wanted:
                    made[group] = _make(group, store, name, timeout)
                    _connect_device(made[group], device)
        except Exception as error:
            errors.append(error)

    groups = programs_groups()
    # A newcomer has been started without ``device_id``, and from here on all ranks must act alike.
    # With one, torch connects each new group at once, and splits it off the aborted communicator.
    world.bound_device_id = None
    # torch names a new group by this count, in which those that it has split off are missing.
    distributed_c10d._world.group_count = generation * _NAMES_IN_A_GENERATION
    # Nothing can end a backend's wait for a peer that dies meanwhile, so it is left to a thread.
    thread = threading.Thread(target=make_all, name="collsafe-connect", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            check()
            thread.join(timing.POLL)
    finally:
        is_wanted = False
        by_group.update(made.copy())
    if errors:
        raise errors[0]


def _names(groups: Sequence[dist.ProcessGroup], generation: int) -> list[str]:
    """The successors' names. A newcomer's groups may have other names than the survivors'.

    A device mesh splits its groups off if the default group has a device, and else makes new ones.
    """
    counts: Counter[str] = Counter()
    names = []
    for group in groups:
        ranks = repr(dist.get_process_group_ranks(group)).encode()
        digest = hashlib.blake2b(ranks, digest_size=6).hexdigest()
        counts[digest] += 1
        stem = group.group_name if group is dist.group.WORLD else f"{digest}.{counts[digest]}"
        names.append(f"{stem}{_SEPARATOR}{generation}")
    return names


def _make(
    group: dist.ProcessGroup, store: dist.Store, name: Any, timeout: float
) -> dist.ProcessGroup:
    ranks = dist.get_process_group_ranks(group)
    successor, _ = distributed_c10d._new_process_group_helper(
        group.size(),
        group.rank(),
        ranks,
        dist.Backend(dist.get_backend(group)),
        store,
        name,
        timeout=timedelta(seconds=max(timeout, _timeout_of(group))),
        pg_tag=name,  # Without a tag of its own, a search by ranks could find it.
        group_desc=group.group_desc,
    )
    assert isinstance(successor, dist.ProcessGroup)
    distributed_c10d._world.pg_group_ranks[successor] = {
        rank: index for index, rank in enumerate(ranks)
    }
    return successor


def _connect_device(group: dist.ProcessGroup, device: torch.device | None) -> None:
    """NCCL would connect in the first operation, where no abort could release the program.

    Sends and receives then use these connections too, and make none of their own.
    """
    backend = None if device is None else internals.backend_of(group, device.type)
    if backend is not None:
        backend.eager_connect_single_device(device)  # On Gloo it does nothing.


def _timeout_of(group: dist.ProcessGroup) -> float:
    timeouts = map(internals.timeout_of, internals.backends(group).values())
    return max(filter(math.isfinite, timeouts), default=timing.TIMEOUT)


def restore_timeouts() -> None:
    """Give the successors the timeouts of their groups, once nobody waits for a newcomer."""
    for group, successor in list(by_group.items()):
        if successor is None:
            continue
        for backend in internals.backends(successor).values():
            if hasattr(backend, "_set_default_timeout"):
                backend._set_default_timeout(timedelta(seconds=_timeout_of(group)))
