"""For ``collsafe run``: watch a whole program, from the moment that it has a process group.

The team of all ranks does the watching. That team is started as the group is made, so it is the
job's first team. A job is watched if it has an ``ambient_timeout``, which bounds the waits outside
blocks.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from collsafe._backends.c10d import meetings, status
from collsafe._backends.c10d.current import current_job, team_of_job
from collsafe._backends.c10d.job import TorchTeam, error_in_flight
from collsafe._protocol import exceptions
from collsafe._protocol.causes import verdict_of
from collsafe._protocol.messages import Problem, Verdict
from collsafe._runtime import ending, orphans
from collsafe._runtime.link_errors import link_error
from collsafe._runtime.signals import sigterm
from collsafe._runtime.team import JobEnded
from collsafe._settings import log
from collsafe._store import start_watch, whole_program
from collsafe._torch import internals
from collsafe._torch.device import settings

__protected__ = True


def watch(
    timeout: float,
    is_strict: bool,
    is_alone: Callable[[], bool] = lambda: False,
    before_job: Callable[[], None] = lambda: None,
) -> None:
    """Patch torch, so that each default process group is watched from its start to its end.

    ``is_alone`` tells whether this process is a newcomer whose peers have their group already.
    ``before_job`` is called as soon as a default group exists.
    """

    def wrap_init(init: Callable[..., Any]) -> Callable[..., Any]:
        parameter_names = list(inspect.signature(init).parameters)

        @functools.wraps(init)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            if torch.accelerator.current_accelerator() is not None:
                settings.keep_watchdog_from_ending_process()
                settings.free_the_gil_in_compiled_launches()
            arguments = dict(zip(parameter_names, args, strict=False), **kwargs)
            if is_alone():
                arguments.pop("device_id", None)  # With that, NCCL would connect at once.
                result = init(**arguments)
                before_job()
                return result
            with status.joining():
                with meetings.watched(arguments, timeout):
                    result = init(*args, **kwargs)
                before_job()
                start_watching(timeout, is_strict)
            return result

        return init_process_group

    def wrap_destroy(destroy: Callable[..., Any]) -> Callable[..., Any]:
        # ``ending.watch_teardown`` looks for a function of this name on the stack.
        @functools.wraps(destroy)
        def destroy_process_group(group: Any = None) -> Any:
            if group in (None, dist.group.WORLD) and error_in_flight() is None:
                finish()
            return destroy(group)

        return destroy_process_group

    internals.wrap_initialisation(wrap_init, wrap_destroy)
    orphans.launcher()  # The result is kept, for the time when the launcher may be gone.
    if not is_alone():
        start_watch.expect_meeting(timeout)


def start_watching(timeout: float, is_strict: bool) -> None:
    """Have the team of all ranks watch the present job. All ranks call it at one point."""
    try:
        team = team_of_job(None)
    except RuntimeError as refusal:
        if current_job() is not None:
            raise
        # No job can be made, as with a group that has no store. The program does not need one.
        if dist.get_rank() == 0:
            log.warning("collsafe: the job runs on, but is not watched: %s", refusal)
        return
    if not isinstance(team, TorchTeam):
        return  # This process is on its own.
    team.record.counting = True
    team.job.ambient_timeout = timeout
    team.job.is_strict = is_strict
    whole_program.start_watching(team)
    sigterm.defer(team.job.before_termination)


def finish() -> None:
    """Before a watched program leaves, raise if its last collectives do not match its peers'."""
    job = current_job()
    if job is None or job.ambient_timeout is None or job.state.verdict is not None:
        return
    teams = job.live_teams()
    if not teams:
        return
    team = teams[0]
    whole_program.compare_before_leaving(team)
    if job.state.verdict is not None:
        raise job.stop(team.thread)


def last_error(error: Exception) -> BaseException:
    """Tell the peers of a watched program's uncaught exception, and return the one to print.

    If ``error`` only says that a peer is out of reach, the real cause is returned in its place.
    """
    job = current_job()
    if job is None or job.ambient_timeout is None or not job.teams:
        return error
    if verdict_of(error) is not None:
        return error  # collsafe raised this error, so the peers have it too.

    team = job.live_teams()[0]
    team.thread.told.set()  # The thread is exiting already, and need not be made to raise.
    team.thread.broken = link_error(error)
    if team.thread.broken:
        # The monitor asks all ranks where they are (a roll call), finds the cause, and ends the
        # job.
        team.wake()
        with contextlib.suppress(JobEnded):
            team.waiter.until_job_ends()
        assert job.state.verdict is not None
        return exceptions.build(job.state.verdict, exits=False)

    verdict = Verdict(job.causes_of(error), problem=Problem(f"rank {job.rank} did not catch it"))
    team.end(verdict, threading.get_ident())
    if job.state.verdict is not None:
        ending.exiting_on(exceptions.build(job.state.verdict, exits=False))
    return error
