"""Find out what the thread of the blocks is doing, for the monitor and for roll calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from collsafe import _settings
from collsafe._backends.mpi import tallies
from collsafe._backends.mpi.control_comm import ControlComm
from collsafe._backends.mpi.job import MpiJob, MpiWait, OpenBlock
from collsafe._backends.mpi.unguarded_calls import UnguardedCallDetector
from collsafe._protocol import timing
from collsafe._protocol.diagnosis.looks import Look, Wait
from collsafe._protocol.messages import State
from collsafe._protocol.messages.letters import Awaits, Presence
from collsafe._runtime.lookout import Lookout

__protected__ = True

_SHARE_OF_TIMEOUT_BEFORE_READING_LOCALS = 0.9


class MpiLookout:
    """Follows the thread of the blocks, which the monitor looks at once in each of its turns."""

    def __init__(self, job: MpiJob) -> None:
        self._job = job
        self._lookout = Lookout(job)
        self.sightings = self._lookout.sightings
        self._unguarded = UnguardedCallDetector()

    def now(self) -> float:
        """The time, on the clock that looks use."""
        return self._lookout.clock.now()

    def look(self) -> tuple[Look, MpiWait | None]:
        """Returns what the thread is doing, and its wait if collsafe's own code has begun one."""
        thread = self._job.owner
        now = self.now()
        self._unguarded.look(thread.ident, now, read_locals=self._may_read_locals(now))

        wait = thread.wait
        guarded_wait = wait if isinstance(wait, MpiWait) else None
        seen_wait = self._describe_wait(guarded_wait)
        return self._lookout.look(thread, thread.blocks[:], seen_wait), guarded_wait

    def _may_read_locals(self, now: float) -> bool:
        """A thread's local variables are read only after a failure, or close to the timeout."""
        job = self._job
        if job.state.ended or any(_has_open_failure(control) for control in job.controls):
            return True
        seconds_still = now - self._unguarded.still_since
        return seconds_still >= _SHARE_OF_TIMEOUT_BEFORE_READING_LOCALS * _settings.latest.timeout

    def _describe_wait(self, guarded_wait: MpiWait | None) -> Wait:
        """The thread's state, in the terms that all back ends share."""
        job = self._job
        unguarded = self._unguarded
        if job.farewell is not None:
            return Wait(State.LEFT, timeout=job.ambient_timeout or _settings.latest.timeout)
        if guarded_wait is not None:
            return Wait(
                State.BLOCKED if guarded_wait.operation else State.EXIT,
                identity=guarded_wait,
                progress=unguarded.progressed_at,
                operation=guarded_wait.operation,
            )
        if unguarded.call is not None:
            return Wait(
                State.BLOCKED,
                identity=unguarded.still_since,
                progress=unguarded.progressed_at,
                began=unguarded.still_since,
                operation=unguarded.call.name,
            )
        return Wait(progress=unguarded.progressed_at)

    def presence(self, control: ControlComm, call_number: int) -> Presence:
        """This rank's reply to a roll call on ``control``."""
        job = self._job
        thread = job.owner
        open_blocks = job.open_blocks[:]
        look, wait = self.look()
        answer = self._lookout.answer(
            thread,
            [open_block.block for open_block in open_blocks],
            look,
            call_number,
            rank=control.rank,
            needs=_ranks_awaited(wait, control),
            causes=job.farewell or thread.causes,
        )
        answer = self._lookout.with_worker(answer)

        has_left = look.wait.state is State.LEFT
        unguarded = self._unguarded.call
        waits_on = 0 if wait is None else wait.control.id
        if has_left:
            awaits = Awaits.NOTHING
        elif wait is not None:
            awaits = wait.awaits
        elif unguarded is not None:
            awaits = unguarded.awaits
            waits_on = unguarded.tally_id
            answer = dataclasses.replace(answer, needs=unguarded.needs)
        else:
            awaits = Awaits.NOTHING

        has_open_sends = _has_open_sends(open_blocks)
        votes_cast = {joined.id: joined.votes_cast for joined in job.controls}
        if wait is not None:
            # The wait's communicator is not in ``job.controls`` while the ranks are joining it.
            votes_cast[wait.control.id] = wait.control.votes_cast

        return Presence(
            answer,
            awaits,
            control=waits_on,
            cast=tuple(votes_cast.items()),
            may_send=not has_left and has_open_sends,
            broke_off=job.broke_off,
            counts=tallies.counts(),
        )

    def mention_if_busy(self, look: Look) -> None:
        """Log a warning if the thread has been busy for longer than the timeout."""
        self._lookout.mention_if_busy(self._job.owner, look, self._job.rank)

    def is_beyond_reach(self, now: float) -> bool:
        """Whether the thread is stuck inside MPI, where the error that ends the job cannot land."""
        thread = self._job.owner
        wait = thread.wait
        is_in_collective = isinstance(wait, MpiWait) and wait.awaits is Awaits.COLLECTIVE
        if self._unguarded.call is None and not is_in_collective:
            return False
        if thread.told.is_set():
            return False
        return now - self._unguarded.still_since >= timing.MPI_SETTLED


def _has_open_failure(control: ControlComm) -> bool:
    """Whether a stop has told of a failed vote from which this rank has not yet recovered."""
    # A vote that has failed does not count as behind this rank until the ranks have recovered.
    votes_behind = control.votes_cast
    if control.refusal is not None:
        votes_behind -= 1
    return control.latest_stop.number > votes_behind


def _ranks_awaited(wait: MpiWait | None, called_on: ControlComm) -> tuple[int, ...]:
    """The ranks that a wait is for. Empty with no wait, or if it is for all of ``called_on``."""
    if wait is None:
        return ()
    if wait.needs:
        return wait.needs
    if wait.control.span == called_on.span:
        return ()
    return wait.control.ranks


def _has_open_sends(open_blocks: Sequence[OpenBlock]) -> bool:
    for open_block in open_blocks:
        log = open_block.p2p
        # A copy of the list, since the thread of the blocks may change it meanwhile.
        # A request is true until it has completed.
        if log is not None and any(request for _, _, request in list(log.sends)):
            return True
    return False
