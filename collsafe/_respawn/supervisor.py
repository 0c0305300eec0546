"""The process that the launcher sees. It forks the workers, and reports the death of each.

It forks as soon as torch is imported. That is the last moment at which the program cannot have set
up a device or started a pool of threads, neither of which survives a fork.
"""

from __future__ import annotations

import contextlib
import os
import random
import signal
import sys
import time
from dataclasses import dataclass

from collsafe._protocol import timing
from collsafe._protocol.diagnosis.lost_ranks import describe_status
from collsafe._protocol.text import printable
from collsafe._respawn import forking, preload, workers
from collsafe._respawn.aide import Aide
from collsafe._respawn.locker import Locker, Stage
from collsafe._respawn.reporter import Reporter
from collsafe._respawn.workers import Input, Pipes, Summons, Worker
from collsafe._runtime import ending, orphans, succession
from collsafe._runtime.signals import relay
from collsafe._settings import log

__all__ = ["Life", "Summons", "take_over", "without_supervisor"]
__protected__ = True


@dataclass
class Life:
    """What a worker has from its supervisor."""

    locker: Locker
    budget: int
    aide: Aide | None = None
    """None if there is no supervisor."""
    obstacle: str = ""
    """A clause that says why there is none."""
    _pipes: Pipes | None = None
    _input: Input | None = None

    @property
    def is_newcomer(self) -> bool:
        return self._pipes is not None

    def await_summons(self) -> Summons:
        """A spare waits here for as long as the job is sound. It dies with its supervisor."""
        assert self._pipes is not None
        # Slurm signals every process of a job, and the program's handler might save this one's
        # untrained model.
        with relay.deaf():
            self.locker.stage.put(Stage.READY)
            return self._pipes.await_summons()

    def become_rank(self) -> None:
        """The newcomer has the model. The rank's input and signals are its own from now on."""
        assert self._input is not None
        self._input.take_back()
        self.locker.stage.put(Stage.JOINED)
        os.kill(os.getppid(), signal.SIGCHLD)  # This has the supervisor look around.


class _IsWorker(BaseException):
    """Takes a child that was just forked out of the supervisor's loop, and into the program."""

    def __init__(self, life: Life) -> None:
        self.life = life


def without_supervisor(budget: int, obstacle: str) -> Life:
    """For a rank that cannot be replaced. It must still meet its peers, to tell them so."""
    return Life(Locker(), budget, obstacle=obstacle)


def take_over(budget: int, keeps_spare: bool) -> Life:
    """Make this process the supervisor. The call returns only in workers, once in each.

    If a fork would harm the program, it returns in this process, and says why.
    """
    earlier_children = workers.own_children()
    obstacle = forking.obstacle_in_python(earlier_children)
    if obstacle:
        return without_supervisor(budget, obstacle)

    orphans.launcher()  # The result is kept. A worker could not tell it, with this process between.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()  # Each worker would write the buffer again.
    try:
        with contextlib.ExitStack() as undo:
            locker = Locker()
            signals = relay.Relay()
            undo.callback(signals.remove)
            aide = Aide(signals, locker, budget)
            undo.callback(aide.dismiss)
            obstacle = forking.obstacle_in_native_threads()
            if obstacle:
                return without_supervisor(budget, obstacle)
            undo.pop_all()
    except OSError as error:
        return without_supervisor(budget, f"no process can be forked ({error})")

    succession.begin()
    supervisor = _Supervisor(locker, signals, aide, budget, keeps_spare, earlier_children)
    try:
        status = supervisor.run()
    except _IsWorker as worker:
        return worker.life
    except Exception:
        # The program must not go on here. The workers die with this process.
        log.exception("collsafe: the supervisor of a rank has failed, and the rank ends.")
        status = ending.EXIT_STATUS
    relay.end_as(status)


class _Supervisor:
    """One turn of its loop follows each signal, each end of a child, and ``EVICTION_POLL``."""

    def __init__(
        self,
        locker: Locker,
        signals: relay.Relay,
        aide: Aide,
        budget: int,
        keeps_spare: bool,
        earlier_children: set[int],
    ) -> None:
        self._locker = locker
        self._relay = signals
        self._aide = aide
        self._budget = budget
        self._keeps_spare = keeps_spare
        self._earlier_children = earlier_children
        self._reporter = Reporter(locker, budget)
        self._input = Input()
        self._random_state = random.getstate()
        self._timers = relay.Timers()

        self._worker: Worker | None = None
        self._birth = 0
        """The generation with which the present worker came."""
        self._is_worker_evicted = False
        self._spare: Worker | None = None
        self._spare_made_for = -1
        """The birth of the latest worker that has had a spare."""
        self._spares_lost = 0
        self._owed_signals: list[int] = []
        """Those that have come for the rank, and have not reached its worker."""
        self._ending_signals: list[int] = []
        """Those that have asked the rank to end."""

    def run(self) -> int:
        """Returns how the last worker has ended."""
        relay.adopt_orphans()
        worker = self._worker = self._fork(is_newcomer=False)
        self._note_signals(worker, 0, has_missed_them=True)
        status = 0
        while True:
            status = self._attend(worker, predecessors_status=status)
            died_at = time.monotonic()
            succession.note_death(died_at)
            generation = self._report(worker, status)
            self._remove_worker(worker, status)
            if generation is None:
                break
            self._birth = generation
            worker = self._worker = self._summon(Summons(generation, died_at))
        self._remove_spare()
        self._aide.dismiss()
        return status

    def _attend(self, worker: Worker, predecessors_status: int) -> int:
        """Look after the worker until it ends, and return its status."""
        self._is_worker_evicted = False
        while (status := worker.status()) is None:
            self._pass_on_signals(worker)
            if self._reporter.is_evicted(self._birth):
                self._is_worker_evicted = True
                worker.send(signal.SIGKILL)
            if self._spare is not None or worker.is_setting_up:
                self._reporter.read_on()
            if self._is_in_vain(worker):
                worker.send(signal.SIGKILL)
                return -self._ending_signals[0] if self._ending_signals else predecessors_status
            preload.catch_up(self._locker)
            self._keep_spare()
            workers.collect_orphans([child.pid for child in self._children()])
            if worker.status() is None:
                self._note_signals(worker, timing.EVICTION_POLL)
        self._note_signals(worker, 0)  # One of them may be what has ended it.
        return status

    def _is_in_vain(self, worker: Worker) -> bool:
        """Whether it is a newcomer that nobody waits for. Its set-up may be long, or hang."""
        if not worker.is_setting_up:
            return False
        launcher = orphans.launcher()
        is_over = self._reporter.is_over or self._reporter.is_store_lost
        is_orphaned = launcher is not None and launcher.is_gone
        return is_over or is_orphaned or len(self._ending_signals) > 1

    def _report(self, worker: Worker, status: int) -> int | None:
        """Tell the peers of the worker's end. Returns the new generation, if it is replaced."""
        refusal = worker.locker.farewell.get() or ""
        if worker.was_spare and worker.is_setting_up:
            refusal = ""  # It may have failed on what its predecessor held, such as memory.
        if self._ending_signals:
            refusal = "the job was told to end"
        elif self._is_in_vain(worker):
            refusal = "the job has ended"
        elif status == 0:
            refusal = f"the program has ended on rank {self._locker.rank.get()}"
        # A worker that ends on purpose has told its peers why, and they need not hear it twice.
        told_status = None if refusal else status
        last_words = worker.locker.last_words.get() or ""
        generation = self._reporter.report(
            told_status, self._is_worker_evicted, refusal, last_words
        )
        if not refusal and self._reporter.refusal:
            # The peers may have found the loss by themselves, and never read the reason.
            log.error(
                "collsafe: rank %d is not replaced, since %s.",
                self._locker.rank.get(),
                printable(self._reporter.refusal),
            )
        return generation

    # Signals

    def _note_signals(self, worker: Worker, seconds: float, has_missed_them: bool = False) -> None:
        """``has_missed_them`` says that the worker has only just come into the process group."""
        numbers = self._relay.wait(seconds)
        # The aide holds each signal only once, however often it has come.
        sent_to_group = set(filter(self._aide.has_seen, set(numbers)))
        for number in numbers:
            if number in self._relay.ending:
                self._ending_signals.append(number)
            if has_missed_them or not (number in sent_to_group and worker.shares_group()):
                self._owed_signals.append(number)

    def _pass_on_signals(self, worker: Worker) -> None:
        """A newcomer gets them only once it has the model, which a handler may want to save."""
        if not worker.is_rank:
            return
        if worker.is_apart:
            worker.let_in()
            self._note_signals(worker, 0, has_missed_them=True)
        while self._owed_signals:
            worker.send(self._owed_signals.pop(0))

    # Workers

    def _children(self) -> list[Worker]:
        return [child for child in (self._worker, self._spare) if child is not None]

    def _fork(self, is_newcomer: bool) -> Worker:
        locker = self._locker.for_new_worker()
        pipes = Pipes() if is_newcomer else None
        self._reporter.disconnect()  # A child's copy of the socket would never be closed.
        own_pid = os.getpid()
        parent_pid = os.getppid()
        pid = self._relay.fork()
        if pid == 0:
            relay.die_with(own_pid)
            orphans.launched_by = parent_pid
            raise _IsWorker(self._begin_life(locker, pipes))
        if pipes is not None:
            with contextlib.suppress(OSError):  # The child has been faster, and has moved on.
                os.setpgid(pid, pid)
            pipes.tie(pid)
        return Worker(pid, locker, pipes, is_apart=is_newcomer)

    def _begin_life(self, locker: Locker, pipes: Pipes | None) -> Life:
        """Call it in the child."""
        random.setstate(self._random_state)  # Python seeds it anew in a child.
        self._timers.resume()
        self._aide.leave_to_supervisor()
        for sibling in self._children():
            if sibling.pipes is not None:
                sibling.pipes.close()
        if pipes is None:
            preload.follow(locker)
        else:
            os.setpgid(0, 0)
            pipes.close_supervisors_ends()
            self._input.set_aside()
        return Life(locker, self._budget, self._aide, "", pipes, self._input)

    def _remove_worker(self, worker: Worker, status: int) -> None:
        # What a program that has ended well has left running, it has meant to leave.
        worker.remove(with_its_group=status != 0)
        self._worker = None
        if status != 0:
            spares = [child.pid for child in self._children()]
            workers.kill_orphans({self._aide.pid, *spares, *self._earlier_children})

    def _summon(self, summons: Summons) -> Worker:
        self._drop_dead_spare()
        newcomer = self._spare or self._fork(is_newcomer=True)
        self._spare = None
        assert newcomer.pipes is not None
        newcomer.pipes.summon(summons)
        return newcomer

    # The spare

    def _keep_spare(self) -> None:
        self._drop_dead_spare()
        has_budget_left = self._reporter.replacements < self._budget
        if self._ending_signals or self._reporter.is_over or not has_budget_left:
            self._remove_spare()  # The program may have a use for its memory.
            return
        is_due = self._keeps_spare and self._spare_made_for < self._birth
        # Its set-up would compete with that of a newcomer, for which all ranks wait.
        if is_due and self._locker.settled.get() == self._birth:
            self._spare_made_for = self._birth
            try:
                self._spare = self._fork(is_newcomer=True)
            except OSError as error:
                self._warn_of_no_spare(f"none can be forked ({error})")
            else:
                self._spare.was_spare = True

    def _drop_dead_spare(self) -> None:
        spare = self._spare
        status = None if spare is None else spare.status()
        if spare is None or status is None:
            return
        self._spares_lost += 1
        # One that has failed in its set-up would fail again.
        if not spare.is_setting_up and self._spares_lost <= self._budget:
            self._spare_made_for = -1
        elif not self._ending_signals:
            self._warn_of_no_spare(spare.locker.farewell.get() or describe_status(status))
        self._remove_spare()

    def _remove_spare(self) -> None:
        if self._spare is not None:
            self._spare.remove()
            self._spare = None

    def _warn_of_no_spare(self, reason: str) -> None:
        log.warning(
            "collsafe: rank %d has no spare any more, since %s. If the rank dies, a new process "
            "is started then.",
            self._locker.rank.get(),
            reason,
        )
