"""See that the job's store outlives every worker.

torchrun's agent hosts the store. Under any other launcher torch starts it in rank 0's process, and
so rank 0's worker has its aide do that. The store comes and goes when it would have otherwise.
"""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from collsafe._respawn.aide import Aide, Hosting
from collsafe._respawn.member import Member
from collsafe._runtime import launchers
from collsafe._store import access
from collsafe._torch import internals

__protected__ = True

_lasting_ports: set[int] = set()
"""Those of the stores that, for all that this rank can tell, are in no worker."""


def outlives_workers(store: dist.TCPStore) -> bool:
    """Only rank 0 knows whether its aide has been able to start the store."""
    return store.port in _lasting_ports


class Host:
    """Stands in for the function by which torch makes a store for ``env://`` and ``tcp://``."""

    def __init__(self, member: Member, aide: Aide) -> None:
        self._member = member
        self._aide = aide
        self._count = 0
        """How many stores this rank has hosted. A newcomer comes to the same numbers."""
        self._is_latest_unbound = False

    def install(self) -> None:
        internals.wrap_store_creation(self._wrap)

    def _wrap(self, create: Callable[..., dist.TCPStore]) -> Callable[..., dist.TCPStore]:
        signature = inspect.signature(create)

        def create_store(*args: Any, **kwargs: Any) -> dist.TCPStore:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            hostname, port, rank, world_size, timeout, use_libuv = call.args
            if os.getpid() != self._member.pid:
                return create(*args, **kwargs)

            is_lasting = rank != 0 or launchers.is_store_in_torchrun_agent()
            if is_lasting:
                store = create(*args, **kwargs)
            elif self._host(Hosting(hostname, port, world_size, timeout, use_libuv)):
                is_lasting = True
                # With no world size it is not counted. The aide has been, in its place.
                store = dist.TCPStore(hostname, port, timeout=timeout)
            else:
                store = create(*args, **kwargs)
            access.is_apart_from_host = is_lasting
            if is_lasting:
                _lasting_ports.add(store.port)
            else:
                _lasting_ports.discard(store.port)
            return store

        return create_store

    def _host(self, hosting: Hosting) -> bool:
        """Returns whether the aide has the store."""
        if not hosting.port or hosting.world_size == 1:
            return False
        self._count += 1
        error = None if self._member.is_alone else self._aide.host(self._count, hosting)
        if isinstance(error, dist.DistStoreError):
            raise error  # Some rank has not come in time.
        if error is not None:
            # The program may have a server on that port, which torch would share. If not, torch
            # now raises the same error by itself.
            return False
        self._is_latest_unbound = True
        return True

    def bind_to_world(self) -> None:
        """Have the store end with the default group, or the next would find this one's keys.

        Call it before the group has a job, whose finalizer needs the store. The latest runs first.
        """
        if self._is_latest_unbound:
            self._is_latest_unbound = False
            weakref.finalize(dist.group.WORLD, self._release, self._count).atexit = False

    def _release(self, number: int) -> None:
        member = self._member
        if os.getpid() == member.pid and not member.is_alone and not access.is_kept_for_guests():
            self._aide.release(number)
