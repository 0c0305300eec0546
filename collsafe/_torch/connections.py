"""The connections under the process groups: break them, and test them.

Gloo has no call for either, so both are done by a receive that no rank ever answers. Gloo's errors
are all ``RuntimeError``, and only their text tells them apart.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collsafe._protocol import timing
from collsafe._torch import internals, successors

__protected__ = True
__may_wait_for_device__ = True

_UNUSED_TAG = 0x7FF0_0000
"""Nothing is ever sent with this tag, or with those just above it."""
_SHORTEST_WAIT = timedelta(milliseconds=1)

_TIMED_OUT = "Timed out"
_CLOSED_BY_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe")


def abort_groups(spared: Collection[str]) -> None:
    """Abort the process groups, which releases every thread that is blocked on one.

    The Gloo backends of the groups named in ``spared`` live on. This waits for a bounded time.
    """
    # Each backend gets a thread, since aborting one communicator can wait for a kernel of another.
    threads = []
    for group in internals.registered_groups():
        if group in successors.by_group:
            continue  # It has no connections any more.
        for backend_name, backend in internals.backends(group).items():
            if backend_name == "gloo" and group.group_name in spared:
                continue
            thread = threading.Thread(
                target=_abort,
                args=(backend_name, backend, group.rank(), group.size()),
                name="collsafe-abort",
                daemon=True,
            )
            threads.append(thread)
            thread.start()

    deadline = time.monotonic() + timing.ABORT_WAIT
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _abort(backend_name: str, backend: Any, group_rank: int, group_size: int) -> None:
    if backend_name == "gloo":
        peers = [rank for rank in range(group_size) if rank != group_rank]
        for context in range(internals.gloo_context_count(backend)):
            _close_gloo_context(backend, context, peers)
    else:
        with contextlib.suppress(RuntimeError, AttributeError):
            backend.abort()


def _close_gloo_context(backend: Any, context: int, peers: Iterable[int]) -> None:
    """Close all connections of one of a Gloo backend's contexts.

    Gloo's ``abort()`` does nothing, but a receive that times out has this effect.
    """
    tag = _UNUSED_TAG + context  # The tag chooses the context.
    for peer in peers:
        try:
            backend.recv([torch.zeros(1)], peer, tag).wait(_SHORTEST_WAIT)
        except RuntimeError as error:
            if _TIMED_OUT in str(error):
                return
            # Any other error means that only this one connection was dead, so try the next peer.


def closed_by(ranks: Iterable[int]) -> frozenset[int]:
    """Return those of ``ranks`` whose Gloo connection to this rank was closed from their side."""
    world = dist.group.WORLD
    if world is not None:
        world = successors.in_service(world)
    if world is None:
        return frozenset()
    backend = internals.backends(world).get("gloo")
    if backend is None:
        return frozenset()
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        # At this level torch compares the ranks' operation counts, and the receive would count.
        return frozenset()

    closed = set()
    for rank in ranks:
        try:
            # On a closed connection this raises at once. On an open one, the receive stays pending.
            backend.recv([torch.zeros(1)], rank, _UNUSED_TAG)
        except RuntimeError as error:
            if _CLOSED_BY_PEER.search(str(error)):
                closed.add(rank)
    return frozenset(closed)
