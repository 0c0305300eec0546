"""Follow the thread of the blocks from a monitor's thread: is it moving, and if not, where is it?

A monitor takes a *look* several times a second. From those looks it can answer a *roll call*, in
which one rank asks all where they are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.looks import Look, Reminder, Stopwatch, Wait, is_busy_for_long
from collsafe._protocol.messages import Answer, State
from collsafe._protocol.text import duration, name_block, printable
from collsafe._runtime import (
    journal,
    processes,
    progress,
    worker_stacks,
    worker_waits,
)
from collsafe._runtime.block import Block
from collsafe._runtime.cpython import frames, source
from collsafe._runtime.job import Job
from collsafe._runtime.sightings import Sightings
from collsafe._runtime.system import AwakeClock
from collsafe._runtime.thread_state import ThreadState
from collsafe._settings import log

__protected__ = True


class Lookout:
    """Follows one thread from look to look."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.clock = AwakeClock(job.system)
        self.sightings = Sightings()
        self._stopwatch = Stopwatch()
        self._reminder = Reminder()
        self._effort: object = None
        """The last reading of how much the thread has computed, read and written."""
        self._last_worked_at = -math.inf
        """When that reading last changed."""
        self._batch_wait: worker_waits.BatchWait | None = None
        self._stuck_worker: worker_stacks.Worker | None = None
        """The worker of a loader whose batch the thread has long been waiting for."""
        self._batch_wait_began = 0.0

    def look(self, thread: ThreadState, blocks: Sequence[Block], wait: Wait) -> Look:
        """Measure how long the thread has been in the ``wait`` that the back end has seen.

        ``blocks`` are the thread's open blocks that concern this monitor.
        """
        now = self.clock.now()
        is_debugged = frames.in_debugger(frames.of_thread(thread.ident))
        is_broken = thread.broken is not None
        idle, still = self._stopwatch.read(now, thread.moves, wait, is_debugged, is_broken)
        thread.handled()  # The result is unused. The call keeps track of the exception's age.

        if idle > timing.TICK:
            effort = processes.effort(thread.native_id)
            if effort != self._effort:
                self._effort = effort
                self._last_worked_at = now
        self._follow_loader(thread, now, is_idle=idle > timing.TICK)
        is_waiting = wait.state in (State.EXIT, State.BLOCKED) or wait.holds_device
        progress.note_look(is_waiting)
        if journal.is_on():
            journal.sample(is_waiting)

        if blocks:
            timeout: float | None = blocks[-1].timeout
        else:
            timeout = wait.timeout or self._job.ambient_timeout
        if timeout is not None and idle > timing.TICK:  # A healthy step is spared this lookup.
            timeout = self._job.lengthened(timeout)
        look = Look(now, wait, idle, still, timeout, bool(thread.blocks), thread.broken)
        self.sightings.add(look, thread.moves)
        return look

    def _follow_loader(self, thread: ThreadState, now: float, is_idle: bool) -> None:
        batch_wait = worker_waits.find(frames.of_thread(thread.ident)) if is_idle else None
        if batch_wait != self._batch_wait:
            self._batch_wait = batch_wait
            self._batch_wait_began = now
        self._stuck_worker = None
        if batch_wait is not None and now - self._batch_wait_began >= timing.FIRST_CALL:
            self._stuck_worker = batch_wait.worker

    def with_worker(self, answer: Answer) -> Answer:
        """Add the worker that the thread waits for, if any. It may wait, so hold no lock."""
        worker = self._stuck_worker
        if worker is None:
            return answer
        in_words, stack = _ask_worker(worker)
        return dataclasses.replace(answer, worker=in_words, stack=answer.stack + stack)

    def answer(
        self, thread: ThreadState, blocks: Sequence[Block], look: Look, call: int, **more: Any
    ) -> Answer:
        """This rank's answer to roll call number ``call``.

        ``more`` are the fields of ``Answer`` that the back end adds, or knows better.
        """
        frame = frames.of_thread(thread.ident)
        wait = look.wait
        broken = thread.broken
        broken_at = broken.site if broken is not None else ""
        is_at_exit = wait.state is State.EXIT
        has_waited = wait.state is not State.RUNNING and look.still >= timing.PROOF_MARGIN
        fields: dict[str, Any] = {
            "call": call,
            "rank": self._job.rank,
            "host": self._job.host,
            "state": wait.state,
            "idle": look.idle,
            "still": look.still,
            "causes": thread.causes,
            "broken": broken,
            "operation": wait.operation,
            "on_device": wait.on_device,
            "blocked_on": wait.blocked_on,
            "partners": wait.partners,
            "path": tuple(block.name for block in blocks),
            "site": broken_at or frames.site(frame),
            "stack": "" if is_at_exit else frames.stack(frame),
            "source": source.around(frame) if has_waited else None,
            "is_working": self._is_working(look),
            "handling": frames.handling(thread.handled()),
            "is_strict": self._job.is_strict or any(block.strict for block in thread.blocks),
        }
        if wait.state not in (State.RUNNING, State.LEFT):
            fields["threads"] = self._job.system.threads_that_might_call(thread.ident)
        fields.update(more)
        return Answer(**fields)

    def _is_working(self, look: Look) -> bool | None:
        """Whether a thread that has long made no progress is seen to compute, read or write.

        None if it is waiting, if it is too early to tell, or if the system does not show that.
        """
        if look.wait.state is not State.RUNNING or self._effort is None:
            return None
        if look.idle < 2 * timing.FIRST_CALL:
            return None
        return look.now - self._last_worked_at < look.idle / 2

    def mention_if_busy(self, thread: ThreadState, look: Look, rank: int) -> None:
        """Log the thread's stack, if it has been busy for longer than the timeout."""
        if not is_busy_for_long(look, self._reminder):
            return
        innermost = thread.blocks[-1:]  # Slice, since the thread may empty the list meanwhile.
        where = f" in {name_block(innermost[0].name)}" if innermost else ""
        stack = frames.stack(frames.of_thread(thread.ident))
        worker = self._stuck_worker
        if worker is not None:
            _, workers_stack = _ask_worker(worker)
            stack += workers_stack
        warn(
            f"rank {rank} has been busy or stuck{where} for {duration(look.idle)}. "
            f"The timeout of {duration(look.timeout or 0)} limits only how long peers wait, "
            "so that is no error by itself. To limit busy time, use collsafe.Watchdog.\n"
            f"Stack (most recent call last):\n{stack.rstrip()}",
            late={rank: self._job.host},
        )


def _ask_worker(worker: worker_stacks.Worker) -> tuple[str, str]:
    """A loader's worker in words, and what is to follow its rank's stack."""
    (reply,) = worker_stacks.ask([worker])
    name = f"worker {worker.number} of its loader (pid {worker.pid})"
    if not reply.stack:
        silence = "It is stopped, holds the GIL, or was started before collsafe."
        return name, f"No answer from {name}. {silence}\n"
    at_site = f", which is at {reply.site}" if reply.site else ""
    return name + at_site, f"Stack of {name}:\n{reply.stack}"


def warn(text: str | None, late: Mapping[int, str] | None = None, seconds: float = 0.0) -> None:
    """Tell the log and the journal of a long wait. Without a ``text`` it does nothing.

    ``late`` are the ranks that are waited for, each with its host.
    """
    if text:
        log.warning("collsafe: %s", printable(text))
        journal.wait(text, late or {}, seconds)
