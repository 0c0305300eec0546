"""Watch a program's job, from the import of torch or mpi4py to the program's end."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from collsafe import _checks, _run_options, _settings, _trace
from collsafe._backends import choice
from collsafe._program import options, unwatched
from collsafe._runtime import launchers, status
from collsafe.testing import _injector


def warn_of_lone_process() -> None:
    """After an update in a process that is in no job."""
    if options.value_of(_run_options.RESPAWN) and not _settings.read().disable:
        from collsafe._respawn import forking, notices

        notices.cannot_help(forking.ONE_RANK)


class Watch:
    """The back ends that watch the script's job. There may be none, one or both.

    The methods import a back end only once the script has imported that back end's library. The
    script must import the library first, since it may set variables that the library reads.
    """

    def __init__(self, timeout: float, is_strict: bool) -> None:
        self._timeout = timeout
        self._is_strict = is_strict
        self._is_on_torch = False
        self._is_on_mpi = False
        self._joined_pid: int | None = None
        self._is_alone: Callable[[], bool] = lambda: False
        """Whether this process is a newcomer that has yet to meet its peers."""
        self._before_job: Callable[[], None] = lambda: None
        self._give_up_respawn: Callable[[], object] = lambda: None
        self.on_becoming_worker: Callable[[], None] = lambda: None

    @property
    def is_rank(self) -> bool:
        """Whether this very process has joined a job. A rank's forked child has not."""
        return self._joined_pid == os.getpid()

    def _note_joining(self) -> None:
        self._joined_pid = os.getpid()
        unwatched.drop_doubt()
        if _run_options.RESPAWN.text():
            unwatched.note_rank()
        if not self._is_alone():
            status.join_alone()  # A group of one rank has no job that would answer for it.
        _trace.first_use()
        _checks.start()

    def supervise(self, may_fork: bool, is_spawned: bool) -> None:
        """With ``--respawn``, become a rank's supervisor. The program goes on in its workers.

        The arguments are those of ``startup.wake``.
        """
        budget = options.value_of(_run_options.RESPAWN)
        if not budget or choice.mpi_world() is not None:
            return
        if not sys.modules["torch"].distributed.is_available():
            return
        from collsafe._respawn import forking, supervisor

        if may_fork and (is_spawned or launchers.presumed_place().size > 1):
            life = supervisor.take_over(budget, bool(options.value_of(_run_options.SPARE)))
            self.on_becoming_worker()
        else:
            life = supervisor.without_supervisor(budget, forking.NOT_KNOWN_IN_TIME)

        from collsafe._respawn import hosting, installing

        member = installing.install(life, self._timeout, self._is_strict, unwatched.is_below_rank())
        self._is_alone = lambda: member.is_alone
        self._give_up_respawn = lambda: member.close("")
        if life.aide is not None:
            host = hosting.Host(member, life.aide)
            host.install()
            self._before_job = host.bind_to_world
            _injector.move_to_worker(life.locker.faults, self._is_alone)

    def start_on_torch(self) -> None:
        from collsafe._backends import c10d

        self._is_on_torch = True
        c10d.watch(self._timeout, self._is_strict, self._is_alone, self._before_job)

        from collsafe._step.inventory import purposes
        from collsafe._torch import internals

        purposes.install()
        internals.after_initialisation(self._note_joining)
        if self.is_rank:
            _checks.start()  # The process has joined on MPI, before it imported torch.

    def start_on_mpi(self) -> None:
        from collsafe._backends.mpi import team

        world = choice.mpi_world()
        if world is not None and options.value_of(_run_options.RESPAWN):
            from collsafe._respawn import forking, notices

            self._give_up_respawn()
            if world.rank == 0:
                notices.cannot_help(forking.USES_MPI)

        is_watched = team.watch(self._timeout)
        if is_watched:
            self._is_on_mpi = True
            self._note_joining()
        elif world is not None:
            unwatched.drop_doubt()  # The back end has logged the real reason.

    def finish(self) -> None:
        """After a successful script, raise if its last collectives do not match the peers'."""
        if self._is_on_torch:
            from collsafe._backends import c10d

            c10d.finish()

    def tell_torch_peers(self, error: Exception) -> BaseException:
        """Tell the peers on torch of an error that nothing has caught. Returns the one to print.

        If the error only says that a peer is out of reach, that is the real cause.
        """
        if not self._is_on_torch:
            return error
        from collsafe._backends import c10d

        return c10d.last_error(error)

    def tell_mpi_peers(self, error: BaseException) -> None:
        """Tell the peers on MPI, if there are any, that this rank ends on ``error``."""
        if self._is_on_mpi:
            from collsafe._backends.mpi import process

            process.last_error(error)
