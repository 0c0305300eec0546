"""Follow this process from tick to tick, and describe it in a note.

Everything is sampled from another thread, so a step does nothing for the status.
"""

from __future__ import annotations

import itertools
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from collsafe import _settings
from collsafe._protocol import report, timing
from collsafe._protocol.causes import causes_of, verdict_of
from collsafe._protocol.messages import Problem, State, Verdict
from collsafe._protocol.text import first_line
from collsafe._runtime import journal, processes, progress, succession
from collsafe._runtime.cpython import frames
from collsafe._runtime.job import Job
from collsafe._runtime.journal import program
from collsafe._runtime.link_errors import link_error
from collsafe._runtime.status.notes import Note, Process
from collsafe._runtime.status.source import Source
from collsafe._runtime.thread_state import ThreadState
from collsafe.errors import RankLostError

__protected__ = True

_STEP_SAMPLES = 50
_EFFORT_SAMPLES = 4
_PAUSE_FACTOR = 5
"""A step that takes this many times the usual time is a pause, such as for a checkpoint."""


class _StepSample(NamedTuple):
    """A step, and when it was first seen."""

    step: int
    seen_at: float


class Observer:
    """Describes one rank of one job. One thread calls ``tick``, and any may call ``note``."""

    def __init__(self, source: Source, single_job: Callable[[], Job | None]) -> None:
        """``single_job`` gives the job of the blocks that span only this process."""
        self.source = source
        self._single_job = single_job
        pid = os.getpid()
        start_time = processes.start_time(pid) or ""
        self._process = Process(socket.gethostname(), pid, processes.machine(), start_time)

        self._progress: object = None
        self._progressed_at = time.monotonic()
        self._ticked_at = self._progressed_at
        self._pause_began_after = self._progressed_at
        """The tick before the one that last saw progress."""
        self._steps: deque[_StepSample] = deque(maxlen=_STEP_SAMPLES)
        self._efforts: deque[object] = deque(maxlen=_EFFORT_SAMPLES)
        """The last readings of how much the rank has worked since it last made progress."""
        self._effort_read_at = 0.0

        self._has_exited = False
        self._last_error: Verdict | None = None
        self._has_lost_link = False

    def tick(self) -> None:
        """Note whether the rank has made progress, and otherwise whether it is at work."""
        now = time.monotonic()
        step = _step()
        if step is not None and (not self._steps or self._steps[-1].step != step):
            self._steps.append(_StepSample(step, now))

        threads = self._threads()
        progress_so_far = (step, progress.read().updates, [thread.moves for thread in threads])
        if progress_so_far != self._progress:
            self._progress = progress_so_far
            self._progressed_at = now
            self._pause_began_after = self._ticked_at
            self._efforts.clear()
        elif now - max(self._progressed_at, self._effort_read_at) >= timing.FIRST_CALL:
            self._effort_read_at = now
            thread = _leading(threads) or threading.main_thread()
            self._efforts.append(_effort(thread.native_id or 0, now - self._pause_began_after))
        self._ticked_at = now

    def exit(self, error: BaseException | None, is_forced: bool) -> None:
        """Note that the process is exiting, on ``error`` if any, or that collsafe is ending it."""
        if error is not None:
            own_causes = causes_of(error, self.source.rank, self._process.host)
            self._last_error = verdict_of(error) or Verdict(own_causes)
            self._has_lost_link = link_error(error) is not None
        elif is_forced:
            problem = Problem(f"collsafe had to end the process of rank {self.source.rank}")
            self._last_error = Verdict(problem=problem)
        self._has_exited = True

    def note(self) -> Note:
        source = self.source
        now = time.monotonic()
        thread = _leading(self._threads())
        path = tuple(block.name for block in thread.blocks[:]) if thread else ()
        glances = () if self._has_exited else source.glances()
        # A frame keeps its tensors alive, so it is taken only after all that may wait for a lock.
        frame = frames.of_thread((thread or threading.main_thread()).ident or 0)
        verdict = source.verdict or self._last_error
        replacement = source.replacement

        # A monitor also sees progress that moves no count, such as that of a device.
        idle = min([now - self._progressed_at, *(glance.answer.idle for glance in glances)])
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        is_at_prompt = is_interactive and source.size == 1 and not path
        # A wait for MPI or for a device keeps a core busy too.
        is_running = all(glance.answer.state is State.RUNNING for glance in glances)
        return Note(
            job=source.name,
            rank=source.rank,
            size=source.size,
            process=self._process,
            program=first_line(program.name()),
            uptime=now - source.began_at,
            step=_step(),
            pace=_pace(tuple(self._steps)),
            idle=idle,
            site=frames.site(frame),
            path=path,
            glances=glances,
            is_working=is_running and self._is_working(),
            is_paused=is_at_prompt or frames.in_debugger(frame),
            being_replaced=tuple(sorted(replacement.ranks)) if replacement else (),
            patience=replacement.patience if replacement else 0.0,
            replaced=succession.replaced,
            warn_after=_settings.latest.warn_after,
            timeout=float(_settings.latest.timeout),
            has_exited=self._has_exited,
            error=report.headline(verdict) if verdict else "",
            is_deserted=_is_about_a_loss(verdict) or (self._has_lost_link and not source.verdict),
        )

    def _threads(self) -> list[ThreadState]:
        """The threads that have run blocks, or that are watched."""
        jobs = {self.source.job, self._single_job()}
        return [thread for job in jobs if job for thread in list(job.threads.values())]

    def _is_working(self) -> bool:
        """Whether the effort has risen in most seconds. A loop that only polls works far less."""
        changes = [before != after for before, after in itertools.pairwise(tuple(self._efforts))]
        return 2 * sum(changes) > len(changes)


def _leading(threads: Sequence[ThreadState]) -> ThreadState | None:
    """The thread that speaks for the rank. None stands for the main thread."""
    alive = {thread.ident for thread in threading.enumerate()}
    candidates = [thread for thread in threads if thread.ident in alive]
    return max(candidates, key=lambda thread: (bool(thread.blocks), thread.moves), default=None)


def _effort(thread: int, seconds_paused: float) -> object:
    """A value that changes as the thread works, or those to whom it has handed its work.

    Those are the threads and processes that have begun during the pause, as for a save. Older ones,
    such as a logger's, go on whether or not the rank hangs.
    """
    users_threads = [
        other.native_id
        for other in threading.enumerate()
        if other.native_id and not other.name.startswith("collsafe-")
    ]
    return processes.effort(thread), processes.effort_of_new_helpers(users_threads, seconds_paused)


def _step() -> int | None:
    """The number of the present step. Without blocks or a trainer, the updates are counted."""
    step = journal.present_step()
    if step is not None:
        return step
    return progress.read().updates or None


def _pace(samples: Sequence[_StepSample]) -> float | None:
    """Seconds for each step, leaving out pauses. None until that can be told."""
    stretches = [
        (after.seen_at - before.seen_at, after.step - before.step)
        for before, after in itertools.pairwise(samples)
        if after.step > before.step
    ]
    if not stretches:
        # All steps so far have fitted into one tick.
        times = progress.read().times
        gaps = [after - before for before, after in itertools.pairwise(times)]
        return _median(gaps) if gaps else None

    # A sample is late by up to a tick, so a mean over many is far better than their median.
    longest = _PAUSE_FACTOR * _median([seconds for seconds, _ in stretches])
    usual = [(seconds, steps) for seconds, steps in stretches if seconds <= longest]
    return sum(seconds for seconds, _ in usual) / sum(steps for _, steps in usual)


def _median(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]


def _is_about_a_loss(verdict: Verdict | None) -> bool:
    if verdict is None or not verdict.causes:
        return False
    return all(cause.type_name == RankLostError.__name__ for cause in verdict.causes)
