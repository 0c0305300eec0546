"""This process's part in an MPI job: its communicators, its open blocks, its waits and its end."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

from mpi4py import MPI

from collsafe import _trace
from collsafe._backends.mpi.control_comm import ControlComm
from collsafe._backends.mpi.p2p_log import P2PLog
from collsafe._protocol import report, timing
from collsafe._protocol.messages import Cause, Fatal, Verdict
from collsafe._protocol.messages.letters import Awaits, Stop
from collsafe._runtime import ending, journal, orphans
from collsafe._runtime.block import Block
from collsafe._runtime.cpython import frames
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.job import Job
from collsafe._runtime.system import System
from collsafe._runtime.thread_state import ThreadState
from collsafe.errors import RankError

__protected__ = True

_QUICK_POLLS = range(40)
"""The polls with which a wait begins, before it does any bookkeeping. Made once, for speed."""


@dataclass(slots=True)
class OpenBlock:
    """A block that this rank has entered and not yet left."""

    control: ControlComm
    block: Block
    height: int
    p2p: P2PLog | None = None
    """The sends and receives that were begun in the block. None until there is one."""


@dataclass(eq=False, slots=True)
class MpiWait:
    """What the thread of the blocks waits for, for the monitor to read.

    It compares by identity, which is how the monitor tells one wait from the next.
    """

    awaits: Awaits
    control: ControlComm
    operation: str = ""
    """The call, as reports name it. Empty at the end of a block."""
    needs: tuple[int, ...] = ()
    """The ranks that the thread waits for. Empty means all ranks of ``control``."""
    timeout: float | None = None
    """Overrides the timeout of the innermost block, since there may be no open block."""


class MpiJob(Job):
    """The state that all of this process's teams share with its monitor."""

    def __init__(self) -> None:
        super().__init__(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, System())
        namespace = os.environ.get("PMIX_NAMESPACE")
        self.name = _short_name(namespace or f"{self.host} {orphans.parent()}")
        """The job's name in the journal."""
        self._is_name_shared = bool(namespace)
        """Whether all ranks have that name. They cannot exchange one yet, as this must not wait."""
        journal.join(self.name, self.rank, self.size)

        self.controls: tuple[ControlComm, ...] = ()
        """The joined control communicators.

        The tuple is replaced under the lock and never altered, so any thread can loop over it.
        """
        self.owner = ThreadState(self.system.waker())
        """The thread of the blocks.

        Votes must come in one order on all ranks, so only one thread at a time can be in blocks.
        """
        self.threads[threading.get_ident()] = self.owner
        self.open_blocks: list[OpenBlock] = []
        """The open blocks of all teams, outermost first."""
        self.failed_height = 0
        """The height of the highest block that is known to have failed.

        It is 0 if there is none. Heights are positive, so a truth test asks whether any has failed.
        """
        self.broke_off = False
        """Whether a collective has raised on this rank after its vote had passed."""
        self.is_out_of_step = False
        """Whether unmatched operations of the user's are left, which ``MPI_Finalize`` may await."""
        self.farewell: tuple[Cause, ...] | None = None
        """None until the program ends. Then the causes of the error that it ended on, if any."""
        self.monitor_waker = self.system.waker()

        ending.before_exit.append(lambda: MPI.COMM_WORLD.Abort(ending.EXIT_STATUS))

    def claim_for_this_thread(self) -> ThreadState:
        """Make the calling thread the thread of the blocks, and return its state."""
        if self.owner.ident != threading.get_ident():
            if self.open_blocks or self.owner.wait is not None:
                raise RuntimeError(
                    f"The thread {self.owner.name!r} is in a block, and on MPI only one thread at "
                    "a time can be. Keep blocks to one thread. "
                    "Others may use their communicators outside blocks."
                )
            self.owner = self.thread()
        return self.owner

    def block_covering(self, control: ControlComm) -> OpenBlock | None:
        """The innermost open block that spans all ranks of ``control``."""
        for open_block in reversed(self.open_blocks):
            # The test for identity is only for speed.
            if open_block.control is control or control.span <= open_block.control.span:
                return open_block
        return None

    def join(self, control: ControlComm, timeout: float) -> None:
        """Set up a control communicator on its first use. This waits for all its ranks."""
        wait = MpiWait(
            Awaits.VOTE, control, "collsafe's first use of a communicator", timeout=timeout
        )
        self.claim_for_this_thread()
        control.join(lambda request: self.wait(request.Test, wait))
        with self.lock:
            self.controls += (control,)
        if not self._is_name_shared and len(control.ranks) == self.size:
            own_name, self.name = self.name, _short_name(str(control.id))
            self._is_name_shared = True
            journal.rename(own_name, self.name)

    def wait(
        self, is_done: Callable[[], object], wait: MpiWait, check: Callable[[], None] | None = None
    ) -> None:
        """Poll until ``is_done`` returns something true. Raise if the job ends meanwhile.

        There is no timeout here. The monitor sees ``wait``, and ends the job if it lasts too long.

        A wait that can be given up has a ``check``, which is called between polls and may raise. A
        wait without ``check``, such as the wait for a vote, must run to its end, because MPI cannot
        withdraw a collective. So an exception from a signal handler is then held back until it can
        do no harm.

        Every vote comes through here, so for speed it is not split into smaller functions.
        """
        for _ in _QUICK_POLLS:
            if is_done():
                return

        thread = self.owner
        state = self.state
        naps_begin_at = time.monotonic() + timing.MPI_SPIN
        thread.wait = wait
        try:
            while True:
                try:
                    _trace.emit(_trace.Waiting(wait.control.ranks))
                    while not is_done() and not state.ended:
                        if check is not None:
                            check()
                        # A large message moves only while MPI is called, so a transfer never naps.
                        if wait.awaits is Awaits.TRANSFER or time.monotonic() < naps_begin_at:
                            os.sched_yield()
                        else:
                            time.sleep(timing.MPI_NAP)
                    break
                except (Unwind, MPI.Exception):
                    raise
                except BaseException as interruption:
                    if check is not None or state.ended:
                        raise
                    if thread.late_interrupt is not None:
                        problem = "it was interrupted twice while it waited for the others"
                        self.give_up(thread, interruption, problem)
                        raise
                    thread.late_interrupt = interruption
        finally:
            thread.wait = None
        if state.ended:
            raise self.stop(thread)

    def depart(self, error: BaseException | None) -> None:
        """Tell the peers that the program has ended, on ``error`` if any. It does not wait."""
        if self.farewell is not None or self.pid != os.getpid():
            return
        if self.open_blocks:
            self.give_up(self.owner, error, "the program ended inside a block")
        self.owner.told.set()

        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self.farewell = () if is_clean_exit else self.causes_of(error)
        for control in self.controls:
            if self.farewell:
                # No block has height 0, so this stop fails no block. It only makes the peers'
                # monitors look more closely at what their ranks are blocked in.
                control.spread_stop(Stop(number=control.votes_cast + 1, height=0))
            control.is_leaving = True
        self.wake()

    def abort_process(self) -> NoReturn:
        """Print why the job ends, and have MPI abort all its ranks."""
        text = f"collsafe: aborting the job with status {ending.EXIT_STATUS}."
        verdict = self.state.verdict
        if verdict:
            text = f"collsafe: {report.render(verdict)}\n{text}"
        ending.end_process(text)

    # What ``Job`` leaves to a back end

    def wake(self) -> None:
        self.monitor_waker.wake()

    def _users(self) -> Collection[ThreadState]:
        return (self.owner,)

    def _depends_on_peers(self, thread: ThreadState) -> bool:
        # The abort ends every rank, so each must be made to run its handlers first.
        return True

    def _has_yet_to_hear(self, thread: ThreadState) -> bool:
        if isinstance(frames.handled_by(thread.ident), RankError):
            # The thread is already handling collsafe's error, and may be saving a checkpoint.
            thread.told.set()
        return super()._has_yet_to_hear(thread)

    def _announce(self, verdict: Verdict) -> None:
        for control in self.controls:
            control.spread(Fatal(verdict))


def _short_name(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=6).hexdigest()
