"""The process's current job: started at the first block, and closed with its group or the process.

A program may destroy the default process group and make another. Each gets a job of its own.
"""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from collsafe import _settings
from collsafe._backends.c10d.job import TorchJob, error_in_flight
from collsafe._runtime import ending, journal, patches, worker_stacks, worker_waits
from collsafe._runtime.signals import aborts, sigterm
from collsafe._runtime.team import Team
from collsafe._store.access import outlast_guests
from collsafe._torch import internals, successors
from collsafe._torch.tap import tap
from collsafe._torch.tap.traffic import Traffic

__protected__ = True

_current: TorchJob | None = None
_creating = threading.Lock()
"""Held while the job is replaced, since two threads may enter their first blocks at once."""
_parents_world: weakref.ref[dist.ProcessGroup] | None = None
"""In a forked child, the inherited process group. The child is not one of its ranks."""
_hooked_pid: int | None = None
"""The process that last ran ``_hook_process``. A forked child inherits its parent's id here."""


FindTeam = Callable[[dist.ProcessGroup | None, Sequence[int] | None], Team | None]

find_lasting_team: FindTeam | None = None
"""Takes the place of ``team_of_job`` where blocks have to outlast a job, as with ``--respawn``."""


def current_job() -> TorchJob | None:
    return _current


def team_for(group: dist.ProcessGroup | None, ranks: Sequence[int] | None = None) -> Team | None:
    """Return the team of ``group``, or else of ``ranks``, or else of all ranks.

    Returns None where this process is on its own. The default process group must exist.
    """
    return (find_lasting_team or team_of_job)(group, ranks)


def team_of_job(group: dist.ProcessGroup | None, ranks: Sequence[int] | None = None) -> Team | None:
    """Like ``team_for``, but always one of the present job's own teams. It starts that job."""
    global _current
    world = dist.group.WORLD
    assert world is not None
    job = _current
    if job is None or job.world() is not world:
        if is_on_its_own(world):
            return None
        with _creating:
            if _current is not None and _current.world() is not world:
                _current.close()  # That sets ``_current`` to None.
            job = _current or _start_job(world)
            _current = job
    if group is None and ranks is None:
        group = world
    return job.team(group, ranks)


def is_on_its_own(world: dist.ProcessGroup) -> bool:
    """Whether this process has no peers to agree with, although it sees a process group."""
    is_inherited = _parents_world is not None and _parents_world() is world
    is_loader_worker = torch.utils.data.get_worker_info() is not None
    if is_inherited or is_loader_worker:
        return True
    return world.size() == 1 or dist.get_backend(world) == "fake"


def start_generation(generation: int) -> TorchJob:
    """Start the job that follows a replacement. A survivor's job must have paused."""
    global _current
    world = dist.group.WORLD
    assert world is not None
    with _creating:
        paused = _current
        if paused is not None:
            paused.give_way()
        successors.take_out_of_service()
        _current = _start_job(world, generation, paused)
        return _current


def _start_job(
    world: dist.ProcessGroup, generation: int = 0, paused: TorchJob | None = None
) -> TorchJob:
    """Make the job for a process group, and point the process's hooks and the tap at it."""
    job = TorchJob(world, _forget_job, generation, None if paused is None else paused.access)
    _hook_process()
    ending.watch_for_uncaught(job.rank)
    if paused is None:
        journal.join(job.access.job_name, job.rank, job.size)
    if _settings.latest.journal:
        sigterm.defer(job.before_termination)
    worker_stacks.install()
    worker_waits.install()
    if "gloo" in internals.backends(world):
        aborts.arm()
    tap.install()
    tap.observer = Traffic(job.process)
    patches.on_removal(patches.Patch.TAP, "its job", close_current)
    finalizer = weakref.finalize(world, job.close, may_be_recreated=True)
    finalizer.atexit = False  # At exit, ``_at_exit`` closes the job instead.
    return job


def _forget_job(job: TorchJob) -> None:
    global _current
    if _current is job:
        _current = None
        tap.observer = None
        aborts.disarm()


def close_current() -> None:
    """Tell the peers that this rank has left, if it is in a job."""
    if _current is not None:
        _current.close()


def _hook_process() -> None:
    """See that the job is closed however the process exits, and is dropped in a forked child."""
    global _hooked_pid
    # Register the hook anew for each job. It then runs only once, and before all older hooks.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if _hooked_pid is None:  # A forked child inherits these two hooks.
        os.register_at_fork(after_in_child=_after_fork)
        ending.before_exit.append(close_current)
    if _hooked_pid != os.getpid() and multiprocessing.parent_process() is not None:
        # A child of ``multiprocessing`` may exit without running the hooks of ``atexit``.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
    _hooked_pid = os.getpid()


def _at_exit() -> None:
    if _current is not None:
        ending.exiting_on(error_in_flight())
        _current.close()
    outlast_guests()


def _after_fork() -> None:
    """In a forked child, drop the parent's job without telling the parent's peers."""
    global _current, _parents_world, _creating
    tap.observer = None
    aborts.disarm()
    _creating = threading.Lock()  # A thread that the child lacks may have held the old lock.
    if _current is None:
        return
    _parents_world = _current.world
    _current.closed = True
    for team in _current.live_teams():
        team.close()  # A copy of a socket would hide the parent's death from the store.
    _current = None
