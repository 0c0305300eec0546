"""This process's part in a job, and how that ends.

Most failures end only a block: the ranks meet at its exit, and agree on what happened. When they
cannot all meet, as when one is lost, the job *ends*. Every thread that depends on peers is then
made to raise, and the process groups are given up.

A back end subclasses ``Job``, and adds how to tell the peers and how to give up the groups.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable, Collection
from typing import Protocol

from collsafe import _settings
from collsafe._protocol import causes, exceptions, report, timing
from collsafe._protocol.machine import Health, JobState, StateMachine
from collsafe._protocol.messages import Cause, Problem, Verdict
from collsafe._runtime import ending, journal
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.link_errors import link_error
from collsafe._runtime.system import System
from collsafe._runtime.thread_state import ThreadState
from collsafe._settings import log

__protected__ = True


class Watched(Protocol):
    """A team that has a monitor of its own."""

    machine: StateMachine
    thread: ThreadState

    def wake(self) -> None:
        """Have the monitor look around now."""


class Job:
    """What all teams and threads of one process share."""

    def __init__(self, rank: int, size: int, system: System) -> None:
        self.rank = rank
        self.size = size
        self.system = system
        self.host = socket.gethostname()
        self.pid = os.getpid()
        self.lock = system.lock()
        """Guards the state machines, the ledgers and the threads' open blocks.

        These must change together: an operation is either in the ledger that a freeze publishes, or
        is refused. Nothing that can wait may run under this lock.
        """
        self.state = JobState()
        self.teams: tuple[Watched, ...] = ()
        """The tuple is replaced under the lock and never altered, so any thread can iterate it."""
        self.threads: dict[int, ThreadState] = {}
        """The threads that have run blocks, by their ident."""
        self.ambient_timeout: float | None = None
        """The timeout outside blocks. None unless the whole program is watched."""
        self.is_strict = False
        """Whether strict mode holds outside blocks too."""
        self._has_failed_after_pause = threading.Event()
        self.has_ended = threading.Event()
        self.is_released = threading.Event()
        """Set once the job has ended, and its groups have been given up."""
        self.closed = False
        """Whether this process has left the job."""
        self.pauses_on: Callable[[Verdict], bool] = lambda verdict: False
        """Asked once, with the lock, as the job ends: whether lost ranks may yet be replaced."""
        self.least_timeout = 0.0
        """No timeout is shorter than this. It is raised while ranks wait for a newcomer."""
        self._settled_by = 0.0
        """Once the job has ended: until when a thread may wait for the outcome of its exit."""

    @property
    def is_settling(self) -> bool:
        """Whether the job has ended so recently that an exit may still learn how it was decided."""
        return self.state.ended and self.system.now() < self._settled_by

    def thread(self) -> ThreadState:
        """The state of the calling thread. It is made at that thread's first call."""
        ident = threading.get_ident()
        if ident not in self.threads:
            with self.lock:
                self._forget_dead_threads()
                self.threads[ident] = ThreadState(self.system.waker())
        return self.threads[ident]

    def _forget_dead_threads(self) -> None:
        """With the lock: drop the state of ended threads, unless a team still refers to it."""
        alive = {thread.ident for thread in threading.enumerate()}
        referred_to = {thread.ident for thread in self._users()}
        for ident in self.threads.keys() - (alive | referred_to):
            self.threads.pop(ident).waker.close()

    def lengthened(self, timeout: float) -> float:
        """Return the user's own timeout unchanged, or raise the default to the longest group's."""
        if isinstance(timeout, _settings.DefaultTimeout):
            timeout = max(timeout, self._longest_group_timeout())
        return max(timeout, self.least_timeout)

    def _longest_group_timeout(self) -> float:
        """The longest timeout of any process group, or 0 if the back end's groups have none."""
        return 0.0

    def causes_of(self, error: BaseException | None) -> tuple[Cause, ...]:
        """An error of this rank's, in the form in which peers are told of it."""
        if error is None:
            return ()
        return causes.causes_of(error, self.rank, self.host)

    def stop(self, thread: ThreadState, place: str = "") -> BaseException:
        """The exception that a thread raises in place of going on with a collective.

        Inside a block the exception is ``Unwind``, and the block's exit raises the real error.
        Outside blocks it is the error that has ended the job. ``place`` tells peers where the
        thread was stopped.
        """
        if thread.blocks or self.state.verdict is None:
            return thread.unwind(place)
        if thread.ident == threading.get_ident():
            thread.told.set()
        error = exceptions.build(self.state.verdict, exits=False)
        # An abort makes the collective raise a connection error, which would otherwise be printed
        # ahead of this error.
        error.__suppress_context__ = link_error(sys.exc_info()[1]) is not None
        return error

    def end(self, verdict: Verdict, before_release: Callable[[], None] = lambda: None) -> None:
        """End the job, as the last resort when the ranks cannot all meet. Any thread may call it.

        Only the first call has an effect. ``before_release`` runs just before the groups are given
        up.
        """
        # The state changes first. A collective that an abort releases may return as if it had
        # succeeded, and its thread must then find that the job has ended.
        with self.lock:
            was_aborted = self.state.aborted
            if self.closed or self.state.ended:
                return
            verdict = self.state.verdict or verdict
            is_pause = self.pauses_on(verdict)
            patience = timing.PAUSED_OUTCOME_WAIT if is_pause else timing.OUTCOME_WAIT
            self._settled_by = self.system.now() + patience
            if is_pause:
                self.state.pause(verdict)
            else:
                self.state.worsen(Health.ENDED, verdict)

        # A pause interrupts no thread. Each finds it when it next needs its peers.
        if not is_pause:
            self._announce(verdict)
            ending.tell_torchrun(verdict, self.rank)
            for thread in self._users():
                self._make_raise(thread, verdict)
            self._record_end(verdict)

        self.has_ended.set()
        self.wake()
        if not is_pause:
            before_release()
        if not was_aborted:
            self._release()
        self.is_released.set()

    def fail_after_pause(self, verdict: Verdict) -> None:
        """No newcomer is coming. Call it from the thread of the blocks, which then has to raise."""
        with self.lock:
            self.state.fail(verdict)
        self._has_failed_after_pause.set()
        ending.tell_torchrun(verdict, self.rank)
        self._record_end(verdict)

    def bound_pause(self, verdict: Verdict) -> None:
        """No newcomer is coming. End the process if a block stays stuck for its timeout.

        Nothing else would, since a pause interrupts no thread, and the peers are leaving.
        """
        for thread in self._users():
            for block in thread.blocks[-1:]:  # A slice, since the thread may be leaving it.
                patience = max(_settings.latest.grace, block.timeout)
                self._end_unless(self._has_failed_after_pause, thread, patience, verdict)

    def _record_end(self, verdict: Verdict) -> None:
        log.error("collsafe: rank %d cannot go on: %s", self.rank, report.headline(verdict))
        if journal.is_on():
            journal.failure(verdict)

    def give_up(self, thread: ThreadState, error: BaseException | None, problem: str) -> None:
        """End the job from the thread of the blocks, which then raises by itself.

        ``problem`` is a clause that says why, and ``error`` is what brought that about.
        """
        thread.told.set()
        new_causes = () if isinstance(error, Unwind) else self.causes_of(error)
        all_causes = thread.causes + new_causes
        self.end(Verdict(all_causes, problem=Problem(problem).on_rank(self.rank)))

    def abort(self) -> None:
        """Give up the groups, while the ranks still meet."""
        with self.lock:
            is_news = self.state.worsen(Health.ABORTED)
        self.wake()
        if is_news:
            self._release()

    def _make_raise(self, thread: ThreadState, verdict: Verdict) -> None:
        """See that the thread raises the job's error, or failing that, that the process ends.

        A thread that is busy with work of its own, a checkpoint perhaps, may finish that work. If
        the thread is in a block, it gets the block's timeout to do so.
        """
        with self.lock:
            patience = _settings.latest.grace
            if self._must_raise_now(thread, verdict):
                # A thread in a known wait looks at the job's state by itself when that wait ends.
                if thread.wait is None and not thread.told.is_set():
                    thread.interrupt(
                        needed=lambda: self._has_yet_to_hear(thread),
                        make=lambda: self.stop(thread),
                    )
            elif thread.blocks:
                patience = max(patience, thread.blocks[-1].timeout)
            else:
                return
        self._end_unless(thread.told, thread, patience, verdict)

    def _end_unless(
        self, done: threading.Event, thread: ThreadState, seconds: float, verdict: Verdict
    ) -> None:
        error_name = type(exceptions.build(verdict, exits=False)).__name__
        ending.end_unless(
            done,
            thread.ident,
            seconds,
            reason=f"rank {self.rank} could not be made to raise this",
            text=f"collsafe: {error_name}: {report.render(verdict)}",
        )

    def _must_raise_now(self, thread: ThreadState, verdict: Verdict) -> bool:
        """With the lock: whether the thread must not be left to finish what it is doing."""
        is_blamed = any(
            report.is_diagnosis(cause) and self.rank in cause.ranks for cause in verdict.causes
        )
        return is_blamed or thread.is_leaving or thread.must_hear or self._depends_on_peers(thread)

    # What a back end may change

    def wake(self) -> None:
        """Have every monitor, and every thread that waits in collsafe's code, look around now."""
        for team in self.teams:
            team.wake()
            team.thread.waker.wake()

    def _users(self) -> Collection[ThreadState]:
        """The user's threads that must learn of the job's end."""
        return {team.thread for team in self.teams}

    def _depends_on_peers(self, thread: ThreadState) -> bool:
        """With the lock: whether the thread, if left alone, could hang or run on wrong values."""
        return False

    def _has_yet_to_hear(self, thread: ThreadState) -> bool:
        """Whether an interrupt is still needed. It is asked just before the interrupt lands."""
        return not (thread.told.is_set() or thread.is_unwinding)

    def _announce(self, verdict: Verdict) -> None:
        """Tell the peers that the job has ended, unless the monitors do."""

    def _release(self) -> None:
        """Release every thread that is blocked on a peer, if that can be done."""
