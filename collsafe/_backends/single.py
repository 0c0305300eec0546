"""A team of one process. It raises the same errors as a team of many.

A failed block reaches its verdict by the same protocol as on several ranks, but each round (see
``collsafe._protocol``) is concluded at once, from this rank's report alone.

A failed step that cannot be undone is called *damage* here. On several ranks it would end the job.
A single process has no process group to protect, so only the later blocks that the damage affects
are refused, and other models can still train.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from collsafe._protocol import exceptions, rounds, timing
from collsafe._protocol.causes import asks_to_exit
from collsafe._protocol.diagnosis.looks import Wait
from collsafe._protocol.machine import Round
from collsafe._protocol.messages import Event, FailureReport, Problem, RecoveryAck, Verdict
from collsafe._runtime import status
from collsafe._runtime.block import Block, Failed, TrainingState
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.job import Job
from collsafe._runtime.lookout import Lookout
from collsafe._runtime.monitor import Monitor, Stopped
from collsafe._runtime.system import System, require_support
from collsafe._runtime.team import Agreement

__protected__ = True


class _Damage(NamedTuple):
    """The record of a failed step that could not be undone."""

    verdict: Verdict
    concerns: Callable[[TrainingState], bool]
    """Tests whether a later block with this state would use what the failed step left behind."""


class SingleTeam:
    """The ``Team`` of a process that has no peers. Any number of threads may be in its blocks."""

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.ranks: tuple[int, ...] = (rank,)
        self.damage: list[_Damage] = []
        self._agreements: dict[Block, _BlockAgreement] = {}
        """The agreement of each open block."""

    def connect(self, timeout: float) -> None:
        pass

    def is_spoiled(self) -> bool:
        return bool(self.damage)

    def enter(self, block: Block) -> None:
        """Open the block, or raise an earlier failure again if its damage affects the block."""
        if self.damage:
            verdict = self._damage_to(block)
            if verdict is not None:
                raise exceptions.build(verdict, exits=False)
        agreement = _BlockAgreement(self)
        self._agreements[block] = agreement
        agreement.enter(block)

    def leave(self, block: Block, error: BaseException | None) -> Failed | None:
        """Close the block, and return how it has failed, if it has."""
        agreement = self._agreements.pop(block)
        damage = self._damage_to(block) if self.damage else None
        if agreement.job.pid != os.getpid():
            return None  # In a forked child, any exception propagates unchanged.
        if damage is None and not isinstance(error, Unwind):
            return agreement.leave(block, error)

        # The outcome was decided elsewhere, so the block is only closed.
        agreement.leave(block, None)
        if damage is None:
            raise Unwind  # An enclosing block of several ranks has failed. Go on to its exit.
        was_exit_request = asks_to_exit(exceptions.build(damage))
        if was_exit_request and not (error and asks_to_exit(error)):
            # The damage came from a request to exit, such as Ctrl-C. That request has been
            # delivered already, and must not be raised a second time.
            raise exceptions.build(damage, exits=False) from error
        return Failed(damage, error)

    def _damage_to(self, block: Block) -> Verdict | None:
        """Return the verdict of the first damage that concerns the block, if any does."""
        for damage in self.damage:
            if damage.concerns(block.state):
                return damage.verdict
        return None

    def explain_stall(self, reason: str) -> Verdict | None:
        return None

    def end(self, verdict: Verdict, ident: int) -> bool:
        return False


class _BlockAgreement(Agreement):
    """Reaches the verdict for one block.

    Each block has its own agreement, with its own state machine. So threads need not take turns,
    and a Ctrl-C at any point leaves nothing half done for the next block.
    """

    def __init__(self, team: SingleTeam) -> None:
        self._team = team
        self._monitor = _monitor_of(os.getpid())
        super().__init__(self._monitor.job, "", team.rank, team.ranks)
        if self._monitor.thread is None:
            status.join_alone(self.job)

    def _entering(self, block: Block) -> None:
        if self.thread.causes:
            self.thread.forget_failure()  # A second Ctrl-C cut the last exit short.
        if self._monitor.thread is None:
            # No thread can start once the interpreter is shutting down.
            with contextlib.suppress(RuntimeError):
                self._monitor.start()

    def _passes(self, block: Block) -> bool:
        if not self.thread.causes:
            return True
        with self.job.lock:
            self.machine.vote_refused()
        return False

    def _catch_up(self, block: Block) -> FailureReport:
        self.thread.free_frames()
        return self._report(block)

    def _hold_round(self, block: Block, round_: Round, own: FailureReport | RecoveryAck) -> None:
        with self.job.lock:
            block_exit = self.machine.exit
            conclusion = rounds.conclude(round_, block_exit, self.ranks, block.name, [own])
            self.machine.hear(Event(exit_number=0, body=conclusion))

    def _spoil(self, block: Block, verdict: Verdict) -> None:
        self._team.damage.append(_Damage(verdict, block.state.harm()))

    def _give_up(self, trouble: BaseException) -> None:
        """Handle an interrupted exit. Record damage if the block had a failed step to undo."""
        causes = self.thread.causes + self.job.causes_of(trouble)
        self.thread.forget_failure()
        block = self.thread.blocks[-1]
        if block.state.discards:
            problem = Problem("putting the failed step back was cut short")
            self._spoil(block, Verdict(causes, block.name, problem=problem))


class _BusyMonitor(Monitor):
    """Logs where a thread is, once it has been busy or stuck in a block for too long.

    It runs only while a block is open, so that an idle notebook has no thread.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._lookouts: dict[int, Lookout] = {}
        """The lookout of each thread that is in a block, by the thread's ident."""

    def _step(self) -> None:
        self.waker.wait(timing.TICK)
        # Hold the lock, so that a block which is being entered now is either seen here, or finds
        # that there is no monitor thread and starts a new one.
        with self.job.lock:
            open_blocks = {
                thread: thread.blocks.copy()
                for thread in self.job.threads.values()
                if thread.blocks
            }
            if not open_blocks:
                self.thread = None
                raise Stopped

        self._lookouts = {
            thread.ident: self._lookouts.get(thread.ident) or Lookout(self.job)
            for thread in open_blocks
        }
        for thread, blocks in open_blocks.items():
            lookout = self._lookouts[thread.ident]
            machine = blocks[-1].machine
            rank = machine.rank if machine else 0
            lookout.mention_if_busy(thread, lookout.look(thread, blocks, Wait()), rank)

    def _give_up(self, problem: str) -> None:
        """Do nothing: no peer can be left waiting."""


@functools.lru_cache(maxsize=1)
def _monitor_of(pid: int) -> _BusyMonitor:
    """Return the monitor of this process, whose job all single teams share.

    A forked child needs its own monitor. The child has none of the parent's threads, and one of
    those threads may have held the job's lock.
    """
    require_support("guard a block", needs_posix=False)
    return _BusyMonitor(Job(0, 1, System()))
