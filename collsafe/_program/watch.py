"""Watch a program's job, from the import of torch or mpi4py to the program's end."""

from __future__ import annotations

import sys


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

    def start_on_torch(self) -> None:
        from collsafe._backends import c10d

        self._is_on_torch = True
        c10d.watch(self._timeout, self._is_strict)

        from collsafe._step.inventory import purposes

        purposes.install()

    def start_on_mpi(self) -> None:
        from collsafe._backends.mpi import team

        has_peers = team.watch(self._timeout)
        if has_peers:
            self._is_on_mpi = True

    def finish(self) -> None:
        """After a successful script, raise if its last collectives do not match the peers'."""
        if self._is_on_torch:
            from collsafe._backends import c10d

            c10d.finish()

    def report_uncaught(self, error: Exception) -> None:
        """Tell the peers of the error, and print it.

        If the error only says that a peer is out of reach, print the real cause instead.
        """
        shown: BaseException = error
        if self._is_on_torch:
            from collsafe._backends import c10d

            shown = c10d.last_error(error)
        sys.last_value = shown  # The interpreter would set this too, and exit hooks read it.
        sys.excepthook(type(shown), shown, shown.__traceback__)
        self.tell_mpi_peers(shown)

    def tell_mpi_peers(self, error: BaseException) -> None:
        """Tell the peers on MPI, if there are any, that this rank ends on ``error``."""
        if self._is_on_mpi:
            from collsafe._backends.mpi import process

            process.last_error(error)
