"""Watch a program's job, from the import of torch or mpi4py to the program's end."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable

from collsafe import _checks, _run_options, _trace
from collsafe._program import options, unwatched
from collsafe._runtime import launchers, status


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
        self.on_becoming_worker: Callable[[], None] = lambda: None

    @property
    def is_rank(self) -> bool:
        """Whether this very process has joined a job. A rank's forked child has not."""
        return self._joined_pid == os.getpid()

    def _note_joining(self) -> None:
        self._joined_pid = os.getpid()
        unwatched.drop_doubt()
        if not self._is_alone():
            status.join_alone()  # A group of one rank has no job that would answer for it.
        _trace.first_use()
        _checks.start()

    def supervise(self) -> None:
        """With ``--respawn``, become a rank's supervisor. The program goes on in its workers."""
        budget = options.value_of(_run_options.RESPAWN)
        place = launchers.launched_as()
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not budget or place is None or place.size == 1 or not is_main_thread:
            return
        from collsafe._respawn import supervisor

        # Its first optimizer imports this, which would take each newcomer a second or more.
        importlib.import_module("torch._dynamo")
        life = supervisor.take_over(place.rank, budget, bool(options.value_of(_run_options.SPARE)))
        self.on_becoming_worker()

        from collsafe._respawn import installing

        member = installing.install(life, self._timeout, self._is_strict)
        self._is_alone = lambda: member.is_alone

    def start_on_torch(self) -> None:
        from collsafe._backends import c10d

        self._is_on_torch = True
        c10d.watch(self._timeout, self._is_strict, self._is_alone)

        from collsafe._step.inventory import purposes
        from collsafe._torch import internals

        purposes.install()
        internals.after_initialisation(self._note_joining)
        if self.is_rank:
            _checks.start()  # The process has joined on MPI, before it imported torch.

    def start_on_mpi(self) -> None:
        from collsafe._backends import choice
        from collsafe._backends.mpi import team

        is_watched = team.watch(self._timeout)
        if is_watched:
            self._is_on_mpi = True
            self._note_joining()
        elif choice.mpi_world() is not None:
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
