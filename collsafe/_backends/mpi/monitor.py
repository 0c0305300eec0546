"""The monitor: the thread that speaks for this rank while the user's thread is blocked or busy.

Each process has one monitor. In each turn it reads the letters, looks at the thread of the blocks,
and does what is due:

- When that thread has waited for a while, the monitor *nudges* a rank to hold a roll call. All
  ranks that wait nudge the same one, so that there is one roll call and not one for each.
- The monitor answers roll calls, and holds one when it is nudged. A roll call that proves a
  deadlock or a stall ends the job.
- It frees the control communicators that all their ranks have left.
- Once the job has ended, it aborts all ranks as soon as none has anything left to do.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from collsafe import _settings, _trace
from collsafe._backends.mpi.control_comm import ControlComm, LetterBody
from collsafe._backends.mpi.job import MpiJob, MpiWait
from collsafe._backends.mpi.lookout import MpiLookout
from collsafe._protocol import timing
from collsafe._protocol.diagnosis import roll_calls, stalls
from collsafe._protocol.diagnosis.looks import Look
from collsafe._protocol.diagnosis.nudges import Nudges
from collsafe._protocol.diagnosis.roll import Roll
from collsafe._protocol.messages import Fatal, Problem, State, Verdict
from collsafe._protocol.messages.letters import Bye, Call, Nudge, Presence, Stop
from collsafe._runtime.lookout import warn
from collsafe._runtime.monitor import Monitor, Stopped

__protected__ = True


@dataclass
class _RollCall:
    """A roll call that this rank has sent out, with the replies so far."""

    number: int
    control: ControlComm
    began_at: float
    nudge: Nudge | None
    """The request that led to the roll call. None if a watchdog asked for it."""
    replies: dict[int, Presence] = field(default_factory=dict)
    """By rank."""


class MpiMonitor(Monitor):
    """The monitor of all of this process's teams."""

    job: MpiJob

    def __init__(self, job: MpiJob) -> None:
        super().__init__(job)
        self.waker = job.monitor_waker
        self._lookout = MpiLookout(job)
        self.sightings = self._lookout.sightings
        self._is_stopped = False

        self._reading = threading.Lock()
        """Keeps letters in order, and keeps a communicator from being freed while it is read."""
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        """Work that only the monitor may do, left by whichever thread read the letter for it."""

        self._nudges = Nudges()
        self._open_calls: list[_RollCall] = []
        """Replaced and never altered, since any thread that reads letters loops over it."""
        self._calls_made = 0

        self._retirements: dict[ControlComm, Iterator[None]] = {}
        self._ranks_ready_for_abort: set[int] = set()
        self._ready_for_abort_at: float | None = None

    def stop(self) -> bool:
        """End the thread. From then on the caller has to call ``turn``.

        Returns False if the monitor had been stopped before.
        """
        was_running = not self._is_stopped
        self._is_stopped = True
        self.waker.wake()
        if self.thread is not None:
            self.thread.join(timing.THREAD_JOIN_WAIT)
        return was_running

    def _step(self) -> None:
        if self._is_stopped and threading.current_thread() is self.thread:
            raise Stopped
        is_urgent = bool(self._open_calls) or self._is_stopped
        self.waker.wait(timing.MPI_POLL if is_urgent else timing.MPI_TICK)
        try:
            self.read_letters()
            look, wait = self._lookout.look()
            while not self._tasks.empty():
                task = self._tasks.get()
                task()
            self._conclude_roll_calls(look.now)
            if not self.job.state.ended:
                self._retire_controls()
                self._lookout.mention_if_busy(look)
                self._follow_wait(look, wait)
        finally:
            # Do this even if the code above keeps failing, or the process would never end.
            if self.job.state.ended:
                self._abort_when_all_are_ready()

    def _is_needed(self) -> bool:
        # Once the monitor is stopped, the process needs these turns in order to exit.
        return self._is_stopped

    def _widest_control(self, candidates: Iterable[ControlComm]) -> ControlComm | None:
        """The joined communicator with the most ranks, among these and those of the open blocks."""
        controls = [open_block.control for open_block in self.job.open_blocks[:]]
        controls.extend(candidates)
        joined = [control for control in controls if control.is_joined]
        return max(joined, key=lambda control: len(control.ranks), default=None)

    # Letters

    def read_letters(self) -> None:
        """Act on the letters that have arrived, unless another thread is doing so.

        Any thread may call this, so that a waiting thread need not depend on the monitor's pace.
        """
        if not self._reading.acquire(blocking=False):
            return
        try:
            for control in self.job.controls:
                for sender_index, body in control.letters():
                    self._act_on_letter(control, sender_index, body)
                control.tidy_outbox()
        finally:
            self._reading.release()

    def _act_on_letter(self, control: ControlComm, sender_index: int, body: LetterBody) -> None:
        _trace.emit(_trace.Heard(body))
        if isinstance(body, Stop):
            control.spread_stop(body)
        elif isinstance(body, Fatal):
            self.job.end(body.verdict)
        elif isinstance(body, Bye):
            self._ranks_ready_for_abort.add(control.members[sender_index])
        elif isinstance(body, Call):
            self._leave_to_monitor(lambda: self._answer_roll_call(control, sender_index, body))
        elif isinstance(body, Nudge):
            self._leave_to_monitor(lambda: self._begin_roll_call(control, body))
        else:
            self._note_reply(control, sender_index, body)

    def _leave_to_monitor(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        self.waker.wake()

    # Roll calls

    def explain_stall(self, control: ControlComm, reason: str) -> Verdict | None:
        """For a watchdog's thread: hold a roll call, and return its verdict on who is late.

        Returns None if the roll call gives no verdict in time.
        """

        def judge(roll: Roll) -> Fatal | None:
            return roll_calls.missed_beat(roll, reason)

        def ask() -> None:
            self._leave_to_monitor(lambda: self._begin_roll_call(control, nudge=None))

        return self.inquire(judge, 2 * timing.MPI_ANSWER_WAIT, ask)

    def _follow_wait(self, look: Look, wait: MpiWait | None) -> None:
        """If the thread of the blocks has waited for long enough, ask for a roll call."""
        timeout = look.timeout
        if wait is not None and wait.timeout:
            timeout = wait.timeout
        if look.wait.state is State.RUNNING or timeout is None:
            return

        if not look.in_block:
            control = self._widest_control(self.job.controls)
        elif wait is not None:
            control = self._widest_control([wait.control])
        else:
            control = self._widest_control([])

        if wait is not None and not wait.control.is_joined:
            can_ask = control is not None
            if self._nudges.has_waited_in_vain(look, timeout, can_ask):
                self._give_up_joining(wait, look)
        if control is not None:
            self._nudge_if_due(control, look, timeout)

    def _give_up_joining(self, wait: MpiWait, look: Look) -> None:
        """End the job, since some rank has not come to a communicator's first use."""
        job = self.job
        cause = stalls.unmet(job.rank, job.host, wait.operation, look.still)
        job.end(Verdict((cause,), problem=Problem("not every rank came")))

    def _nudge_if_due(self, control: ControlComm, look: Look, timeout: float) -> None:
        index = self._nudges.whom(look.now, look.still, timeout, len(control.ranks), control.index)
        if index is not None:
            control.post(index, Nudge(timeout, has_left=look.wait.state is State.LEFT))

    def _begin_roll_call(self, control: ControlComm, nudge: Nudge | None) -> None:
        """Call the roll. A nudge is dropped if a call on that communicator is under way."""
        if nudge is not None and any(call.control is control for call in self._open_calls):
            return
        self._calls_made += 1
        call = _RollCall(self._calls_made, control, time.monotonic(), nudge)
        self._open_calls = [*self._open_calls, call]
        control.post_to_all(Call(call.number))

    def _answer_roll_call(self, control: ControlComm, caller_index: int, call: Call) -> None:
        self._nudges.heard_call(self._lookout.now())
        control.post(caller_index, self._lookout.presence(control, call.number))

    def _note_reply(self, control: ControlComm, sender_index: int, reply: Presence) -> None:
        for call in self._open_calls:
            if call.control is control and call.number == reply.answer.call:
                call.replies[control.members[sender_index]] = reply

    def _conclude_roll_calls(self, now: float) -> None:
        """Judge each roll call that all ranks have answered, or whose time is up."""
        for call in self._open_calls:
            seconds_taken = time.monotonic() - call.began_at
            replies = dict(call.replies)  # A copy, since another thread may be reading letters.
            is_complete = len(replies) >= len(call.control.ranks)
            if is_complete or seconds_taken >= timing.MPI_ANSWER_WAIT:
                self._open_calls = [other for other in self._open_calls if other is not call]
                self._judge(call, replies, seconds_taken, now)

    def _judge(
        self, call: _RollCall, replies: dict[int, Presence], seconds_taken: float, now: float
    ) -> None:
        """End the job or log a warning, as the replies call for, or hand them to the watchdog."""
        control = call.control
        if control.rank not in replies:
            return  # A diagnosis starts from the caller's own answer.
        answers = {rank: replies[rank].answer for rank in sorted(replies)}
        hosts = {rank: answer.host for rank, answer in answers.items()}
        roll = Roll(control.ranks, control.rank, answers, hosts, seconds_taken)

        if call.nudge is None:
            self._answer_inquiries(roll)
            return
        finding = self._nudges.conclude(now, roll, replies, call.nudge, _settings.latest.warn_after)
        if isinstance(finding, Verdict):
            self.job.end(finding)
        else:
            warn(finding, roll.late_hosts, roll.idle)

    # The end

    def _retire_controls(self) -> None:
        """Advance the retirement of each communicator that this rank has left, and then free it."""
        job = self.job
        for control in job.controls:
            if control.is_leaving and self._advance_retirement(control):
                with self._reading, job.lock:
                    job.controls = tuple(other for other in job.controls if other is not control)
                del self._retirements[control]
                control.free()

    def _advance_retirement(self, control: ControlComm) -> bool:
        """Take the retirement as far as it goes without waiting. Returns whether it is over."""
        if control not in self._retirements:
            self._retirements[control] = control.retire()
        try:
            next(self._retirements[control])
        except StopIteration:
            return True
        return False

    def _abort_when_all_are_ready(self) -> None:
        """Abort the job that has ended, unless a rank may still be running its error handlers.

        The first abort ends all ranks. So each rank sends ``Bye`` to index 0 once its program has
        ended or can never get the error, and index 0 aborts when all ranks have sent it. A rank
        that has sent ``Bye`` aborts by itself once the grace period is over.
        """
        job = self.job
        control = self._widest_control(job.controls)
        now = self._lookout.now()
        if self._ready_for_abort_at is None:
            if job.farewell is None and not self._lookout.is_beyond_reach(now):
                return
            self._ready_for_abort_at = now
            if control is not None:
                control.post(0, Bye())

        is_grace_over = now - self._ready_for_abort_at >= _settings.latest.grace
        if is_grace_over or control is None or self._ranks_ready_for_abort >= set(control.ranks):
            job.abort_process()
