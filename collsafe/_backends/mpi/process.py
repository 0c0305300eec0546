"""The one MPI job of this process and its monitor: started on first use, and closed at exit."""

from __future__ import annotations

import os
import sys
import time
from array import array

from mpi4py import MPI

from collsafe._backends.mpi.exits import ExitWatch
from collsafe._backends.mpi.job import MpiJob
from collsafe._backends.mpi.monitor import MpiMonitor
from collsafe._backends.mpi.status import MpiSource
from collsafe._protocol import timing
from collsafe._protocol.causes import verdict_of
from collsafe._protocol.messages import Problem, Verdict
from collsafe._runtime import status
from collsafe._runtime.system import require_support
from collsafe._settings import log

__protected__ = True

_monitor: MpiMonitor | None = None
_abandoned_buffers: list[object] = []
"""MPI may still write to the buffer of a collective that was given up."""


def current_monitor() -> MpiMonitor:
    """This process's monitor, whose ``job`` is the job. The first call starts both."""
    global _monitor
    if _monitor is None:
        require_support("guard several ranks")
        _require_usable_mpi()
        _monitor = _start()
    return _monitor


def is_forked() -> bool:
    """Whether this process is a fork of the rank that started the job, and so no rank itself."""
    return _monitor is not None and _monitor.job.pid != os.getpid()


def depart(error: BaseException | None) -> None:
    """Tell the peers that this rank's program has ended. It does nothing if there is no job."""
    if _monitor is not None:
        _monitor.job.depart(error)


def last_error(error: BaseException) -> None:
    """For ``collsafe run``: end the job on all ranks, since the script did not catch ``error``."""
    job = current_monitor().job
    if MPI.Is_finalized():
        return
    if verdict_of(error) is not None:
        return  # The error came from collsafe, so the peers have it too.
    job.owner.told.set()
    job.end(Verdict(job.causes_of(error), problem=Problem(f"rank {job.rank} did not catch it")))


def can_all_ranks_be_watched(timeout: float) -> bool:
    """Whether MPI lets a monitor run on every rank. If not, rank 0 logs why. All must call this."""
    level = array("i", [MPI.Query_thread()])
    request = MPI.COMM_WORLD.Iallreduce(MPI.IN_PLACE, [level, MPI.INT], MPI.MIN)
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            _abandoned_buffers.append(level)
            break
        time.sleep(timing.MPI_NAP)

    is_enough = level[0] >= MPI.THREAD_MULTIPLE
    if not is_enough and MPI.COMM_WORLD.rank == 0:
        log.warning(
            "collsafe: the job runs on, but its MPI calls are not watched. That would take "
            "MPI_THREAD_MULTIPLE, and MPI was started at a lower level."
        )
    return is_enough


def _require_usable_mpi() -> None:
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise RuntimeError(
            "MPI is not running. Use collsafe after MPI.Init_thread() and before MPI.Finalize()."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(
            "collsafe needs MPI_THREAD_MULTIPLE, since a thread of its own listens while yours is "
            "blocked. That is mpi4py's default: remove the setting of mpi4py.rc.thread_level or "
            "rc.threads, or call MPI.Init_thread() in place of MPI.Init()."
        )


def _start() -> MpiMonitor:
    """Make the job, see to it that it is closed before MPI is, and start its monitor."""
    job = MpiJob()
    monitor = MpiMonitor(job)
    status.join(MpiSource(job, monitor.sightings))

    def close(error: BaseException | None) -> None:
        if job.pid != os.getpid():
            return
        was_running = monitor.stop()
        if was_running and not exit_watch.mpi4py_aborts:
            _wait_for_peers_to_end(monitor, error)

    def on_finalize(comm: MPI.Comm, keyval: int, value: object) -> None:
        close(sys.exc_info()[1])

    # MPI_Finalize begins by deleting the attributes of COMM_SELF, so this attribute notices a
    # program that calls MPI_Finalize itself. Otherwise mpi4py calls it once Python is gone, and the
    # exit watch has to close the job before that.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=on_finalize), True)
    exit_watch = ExitWatch(on_error=job.depart, after_all_hooks=close)
    monitor.start()
    return monitor


def _wait_for_peers_to_end(monitor: MpiMonitor, error: BaseException | None) -> None:
    """Do the stopped monitor's work in this thread, until all peers have ended too.

    This takes the place of the wait in ``MPI_Finalize``, which would answer no peer and have no
    bound. If the job cannot end in good order, the process is aborted and this does not return.
    """
    job = monitor.job
    job.depart(error)
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    while job.controls or job.state.ended:
        monitor.turn()
    if job.is_out_of_step:
        job.abort_process()
