"""This process's part in an MPI job: its lines, its waits, and how it ends."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from mpi4py import MPI

from ... import _settings
from ..._protocol import ballots, exceptions, report
from ..._protocol.messages import Cause, Fatal, Verdict
from ...errors import RankError
from .. import ending, frames
from ..base import Unwind
from ..interrupt import interrupt
from .exits import ExitWatch
from .line import Line
from .monitor import Monitor
from .strand import Strand, Wait

_SPINS = range(40)
_BUSY_FOR = 0.05
_NAP = 0.0005
_LAST_NAP = 0.002

_current: Session | None = None


def current() -> Session:
    global _current
    if _current is None:
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise RuntimeError("MPI is not running. Use collsafe after MPI.Init_thread() and before MPI.Finalize().")
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RuntimeError(
                "collsafe needs MPI_THREAD_MULTIPLE, since a thread of its own listens while yours is blocked. That is "
                "mpi4py's default: remove the setting of mpi4py.rc.thread_level or rc.threads, or call "
                "MPI.Init_thread() in place of MPI.Init()."
            )
        _current = Session()
    return _current


def is_forked() -> bool:
    return _current is not None and _current.pid != os.getpid()


def depart(error: BaseException | None) -> None:
    """Tell the peers what an exit would, without waiting for them."""
    if _current is not None:
        _current.depart(error)


class Session:
    def __init__(self) -> None:
        self.pid, self.host = os.getpid(), socket.gethostname()
        self.rank: int = MPI.COMM_WORLD.rank
        self.lines: list[Line] = []
        """Replaced under ``changing`` and never altered, so that any thread can loop over it."""
        self.changing = threading.Lock()
        self.strand = Strand()
        self.fatal: Verdict | None = None
        """Why the ranks can no longer all meet."""
        self.damage: Verdict | None = None
        """Why they must not go on, although they can still meet."""
        self.is_out_of_step = False
        """Operations of the user's are left that ``MPI_Finalize`` might wait for."""
        self.farewell: tuple[Cause, ...] | None = None
        """Set once the program has ended: the error that it ended on, if any."""
        self.ambient_timeout: float | None = None
        """For waits outside blocks, under ``collsafe run``."""
        self.told = threading.Event()
        self._ending = threading.Lock()
        self.monitor = Monitor(self)
        # MPI_Finalize begins by deleting the attributes of COMM_SELF. At exit mpi4py calls it when Python is gone.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._close(sys.exc_info()[1])), True)
        self._exit = ExitWatch(self.depart, self._close)
        ending.before_exit.append(lambda: MPI.COMM_WORLD.Abort(ending.EXIT_STATUS))

    def own_strand(self) -> Strand:
        strand = self.strand
        if strand.ident != threading.get_ident():
            if strand.stack or strand.wait is not None:
                raise RuntimeError(
                    f"The thread {strand.thread.name!r} is in a block, and on MPI only one thread at a time can be. "
                    "Keep blocks to one thread. Others may use their communicators outside blocks."
                )
            strand = self.strand = Strand()
        return strand

    def join(self, line: Line, timeout: float) -> None:
        """A line's first use waits for all its ranks."""
        wait = Wait(ballots.VOTE, line, "collsafe's first use of a communicator", timeout=timeout)
        self.own_strand()
        line.join(lambda request: self.wait(request.Test, wait))
        with self.changing:
            self.lines = [*self.lines, line]

    def wait(self, done: Callable[[], object], wait: Wait, check: Callable[[], None] | None = None) -> None:
        """Until ``done``. The monitor puts the bound on it. Only a ``check`` can give it up, by raising."""
        for _ in _SPINS:
            if done():
                return
        strand = self.strand
        strand.wait, drowsy = wait, time.monotonic() + _BUSY_FOR
        try:
            while True:
                try:
                    while not done() and self.fatal is None:
                        if check is not None:
                            check()
                        # A large message moves only while MPI is called, so a transfer is never slept on.
                        if wait.awaits == ballots.TRANSFER or time.monotonic() < drowsy:
                            os.sched_yield()
                        else:
                            time.sleep(_NAP)
                    break
                except (Unwind, MPI.Exception):
                    raise
                except BaseException as error:
                    if check is not None or self.fatal is not None:
                        raise
                    if strand.deferred is not None:
                        self.give_up(error, "it was interrupted twice while it waited for the others")
                        raise
                    strand.deferred = error
        finally:
            strand.wait = None
        if self.fatal is not None:
            raise self.news()

    def news(self) -> BaseException:
        """What the strand raises once the job cannot go on."""
        assert self.fatal is not None
        self.told.set()
        if self.strand.stack:
            self.strand.unwound = True
            return Unwind()
        return exceptions.build(self.fatal, exits=False)

    def give_up(self, error: BaseException | None, problem: str) -> None:
        own = () if error is None or isinstance(error, Unwind) else exceptions.causes_of(error, self.rank, self.host)
        self.told.set()
        self.end(Verdict(self.strand.causes or own, problem=f"on rank {self.rank}, {problem}"))

    def end(self, verdict: Verdict, ident: int | None = None) -> None:
        """The job cannot go on. Every rank raises if it can, and the last to finish has the job aborted."""
        with self._ending:
            if self.fatal is not None:
                return
            self.fatal = verdict
        for line in self.lines:
            line.spread(Fatal(verdict))
        _settings.log.error("collsafe: rank %d: %s", self.rank, report.headline(verdict))
        if self.farewell is not None:
            return
        ident = ident or self.strand.ident

        def needed() -> bool:
            if isinstance(frames.handled_by(ident), RankError | Unwind):
                self.told.set()
            return not self.told.is_set() and (ident != self.strand.ident or self.strand.wait is None)

        ending.end_unless(self.told, ident, _settings.grace(), "the rank could not be made to raise this", self.report)
        interrupt(ident, needed, self.news)

    @property
    def report(self) -> str:
        verdict = self.fatal or self.damage
        return "" if verdict is None else f"collsafe: {report.render(verdict)}"

    def abort(self) -> NoReturn:
        ending.end_process(f"{self.report}\ncollsafe: aborting the job with status {ending.EXIT_STATUS}.")

    def depart(self, error: BaseException | None) -> None:
        if self.farewell is not None or self.pid != os.getpid():
            return
        if self.strand.stack:
            self.give_up(error, "the program ended inside a block")
        self.told.set()
        is_failure = error is not None and not (isinstance(error, SystemExit) and not error.code)
        self.farewell = exceptions.causes_of(error, self.rank, self.host) if error and is_failure else ()
        for line in self.lines:
            if self.farewell:  # It fails no block, but has the others look more closely at what they are blocked in.
                self.monitor.spread(line, ballots.Stop(line.count + 1, 0))
            line.is_leaving = True
        self.monitor.wake()

    def _close(self, error: BaseException | None) -> None:
        """Takes the place of the wait in ``MPI_Finalize``, which would answer no peer and have no bound."""
        if self.pid != os.getpid() or not self.monitor.stop():
            return
        if self._exit.mpi4py_aborts:
            return
        self.depart(error)
        for stream in (sys.stdout, sys.stderr):
            if stream is not None and not stream.closed:
                stream.flush()
        while self.lines or self.fatal is not None:
            self.monitor.step()
            time.sleep(_LAST_NAP)
        if self.is_out_of_step:
            self.abort()
