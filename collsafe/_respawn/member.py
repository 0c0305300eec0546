"""This process's part in a job whose ranks can be replaced: where it is, and what it has kept."""

from __future__ import annotations

import contextlib
import enum
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from collsafe._backends.c10d import current
from collsafe._backends.c10d.job import TorchJob
from collsafe._protocol import exceptions, timing
from collsafe._protocol.membership import Departure, Membership
from collsafe._protocol.messages import Verdict
from collsafe._respawn.stretch import OpenBlock, Stretch
from collsafe._respawn.supervisor import Life, Summons
from collsafe._respawn.tape import Tape
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.link_errors import link_error
from collsafe._settings import log
from collsafe._store.departures import Contact
from collsafe._store.members import Members
from collsafe._store.sockets import SocketSystem
from collsafe._torch import successors

__protected__ = True

_MAX_PENDING_WORKS = 64
_BEFORE_FIRST_MARK = "it was lost before the first step"


class Mode(enum.Enum):
    """What becomes of the program's operations and blocks, and of a loss that is found in one."""

    SET_UP = enum.auto()
    """Before the loop. Their results go on the tape, and a loss ends the job."""
    ALONE = enum.auto()
    """No peer takes part. The results come from a tape, or are made up for a rehearsal."""
    STEP = enum.auto()
    """In a step, before its update. A loss gives the step up."""
    HELD = enum.auto()
    """They go into the stretch. On a loss the rank waits in them for the newcomer."""
    ASIDE = enum.auto()
    """They are collsafe's own, and a newcomer would not repeat them. A loss gives them up."""
    PLAIN = enum.auto()
    """They are only passed on."""


class GivenUp(Unwind):
    """Carries a rank out of a step, or out of what collsafe does aside, since a rank is lost."""

    def __init__(self) -> None:
        super().__init__("a rank is lost. Let this exception reach the end of the step.")


class SetUp(NamedTuple):
    """What the first worker leaves for the newcomers."""

    tape: Tape
    seconds: float
    """How long it has taken from its fork to its loop."""


class _Offer(NamedTuple):
    """A mark that the next vote of all ranks confirms."""

    stretch: Stretch | None
    """What has happened since. None if a newcomer is to take over only after that vote."""
    on_confirmation: Callable[[], None]


class Member:
    """There is one in each worker. Only the thread of the loop changes it."""

    def __init__(self, life: Life, timeout: float, is_strict: bool) -> None:
        self.life = life
        self.timeout = timeout
        self.is_strict = is_strict
        self.pid = os.getpid()
        self.thread_ident = threading.get_ident()
        self._began_at = time.monotonic()

        self.mode = Mode.ALONE if life.is_newcomer else Mode.SET_UP
        self.tape: Tape | None = Tape()
        """The tape that is being played while the rank is alone, or else recorded."""
        self.set_up = SetUp(self.tape, 0.0)
        if life.is_newcomer:
            self.set_up = life.locker.set_up.get()
            self.tape = self.set_up.tape
        self.set_up_obstacle = ""
        """Why a newcomer could not repeat the set-up."""
        self.members: Members | None = None
        """None until the first mark is offered, or in a newcomer until it is summoned."""
        self.contact: Contact | None = None
        self.group_names: list[str] = []
        """The program's groups as the loop begins. A newcomer has only those."""
        self.catch_up_seconds = 0.0
        """How long a newcomer may need to read its data up to the latest mark."""
        self.summons: Summons | None = None
        self.birth = 0
        """The generation with which this process has come."""

        self.open_blocks: list[OpenBlock] = []
        self.step_block: OpenBlock | None = None
        self.has_step_passed = False
        self.pending_works: deque[dist.Work] = deque(maxlen=_MAX_PENDING_WORKS)
        """The step's small collectives that the program may not have waited for yet."""
        self.serial = 0
        """How many marks have been confirmed."""
        self.stretch = Stretch(())
        self._offer: _Offer | None = None
        self.is_unsettled = False
        """Whether a rank has been replaced since the latest mark."""
        self._is_over = False
        """Whether ``close`` or ``fail`` has been called."""
        self.final_verdict: Verdict | None = None
        """Why the job has failed, if it has paused in vain."""
        self.replace: Callable[[], bool] = lambda: False
        """Takes a paused rank into the next generation, if it can. The loop sets it."""
        self.on_obstacle: Callable[[str], None] = lambda obstacle: None

    @property
    def job(self) -> TorchJob | None:
        return current.current_job()

    @property
    def is_alone(self) -> bool:
        return self.mode is Mode.ALONE

    @property
    def is_setting_up(self) -> bool:
        return self.mode in (Mode.SET_UP, Mode.ALONE) and self.contact is None

    @property
    def is_paused(self) -> bool:
        job = self.job
        return job is not None and job.state.is_paused

    @property
    def patience(self) -> float:
        """How long the ranks wait for a newcomer at the least. It has to set up, and to compile."""
        return timing.NEWCOMER_WAIT + 2 * self.set_up.seconds + self.catch_up_seconds

    @contextlib.contextmanager
    def in_mode(self, mode: Mode, tape: Tape | None = None) -> Iterator[None]:
        earlier = (self.mode, self.tape)
        self.mode, self.tape = mode, tape
        try:
            yield
        finally:
            if self._is_over:
                earlier = (Mode.PLAIN, None)
            self.mode, self.tape = earlier

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return self.in_mode(Mode.ASIDE) if self.mode is Mode.HELD else contextlib.nullcontext()

    def begin_step(self, is_rehearsal: bool) -> None:
        self.has_step_passed = False
        self.pending_works.clear()
        self.tape = None
        if is_rehearsal:
            self.mode = Mode.ALONE
        elif self.mode is Mode.HELD:
            self.mode = Mode.STEP

    def await_pending_works(self) -> None:
        """Before an update's mark: it must hold their results, and nobody would repeat them."""
        while self.pending_works:
            self.pending_works.popleft().wait()

    def end_step(self) -> None:
        self.step_block = None
        self.pending_works.clear()
        if self.mode is not Mode.PLAIN:
            self.mode = Mode.HELD

    # The time in which ranks can be replaced

    def end_set_up(self) -> None:
        """The first worker has come to its loop."""
        self.set_up = SetUp(self.set_up.tape, time.monotonic() - self._began_at)
        self.life.locker.set_up.put(self.set_up)
        self.set_up = SetUp(Tape(), self.set_up.seconds)  # The locker has the only copy.
        self.mode, self.tape = Mode.HELD, None

    def follow_departures(self, generation: int) -> Members:
        contact = self.contact
        assert contact is not None
        membership = Membership(dist.get_world_size(), self.life.budget)
        membership.generation = generation
        own = Departure(dist.get_rank(), socket.gethostname())
        self.members = Members(own, membership, SocketSystem(), contact.connect, contact.prefix)
        self.members.start()
        return self.members

    def own_departure(self) -> Departure:
        """For a newcomer: that of its predecessor."""
        assert self.members is not None
        return self.members.membership.departures[self.birth - 1]

    def close(self, reason: str) -> bool:
        """No rank is replaced from here on. Returns whether this rank is the first to say so."""
        is_first = self.members is not None and self.members.refuse(reason)
        self._is_over = True
        self.mode, self.tape = Mode.PLAIN, None
        self.set_up = SetUp(Tape(), self.set_up.seconds)
        self._offer = None
        self.stretch = Stretch(())
        self.replace = lambda: False
        self.settle()
        if self.is_paused:
            self.fail()
        return is_first

    @property
    def is_closed(self) -> bool:
        return self.members is not None and self.members.is_closed

    # Marks

    def offer(self, mark: object, on_confirmation: Callable[[], None], skips_vote: bool) -> None:
        """Leave a mark in the locker. With ``skips_vote``, a newcomer takes over after the vote."""
        self.life.locker.mark(self.serial + 1).put(mark)
        self._offer = _Offer(None if skips_vote else Stretch(self.open_blocks), on_confirmation)
        if self.members is None:
            self._become_replaceable()

    def withdraw_offer(self) -> None:
        self._offer = None

    def note_vote(self) -> None:
        """A block of all ranks has passed."""
        offer = self._offer
        if offer is None:
            return
        self._offer = None
        self.serial += 1
        self.stretch = offer.stretch or Stretch(self.open_blocks)
        self.is_unsettled = False
        if offer.stretch is None:
            self.mode = Mode.HELD
        offer.on_confirmation()

    def _become_replaceable(self) -> None:
        """Before the first vote, since a peer may leave that and die before this rank has."""
        assert self.job is not None
        self.stretch.spoil(_BEFORE_FIRST_MARK)
        self.follow_departures(generation=0).attach(self.job)
        self.life.locker.contact.put(self.contact)

    def stretches(self) -> list[Stretch]:
        """The stretch of the latest mark, and that of one that is yet to be confirmed."""
        if self._offer is None or self._offer.stretch is None:
            return [self.stretch]
        return [self.stretch, self._offer.stretch]

    def spoil(self, obstacle: str) -> None:
        """No rank can be replaced until the next mark."""
        for stretch in self.stretches():
            stretch.spoil(obstacle)

    def settle(self) -> None:
        """All ranks have finished a real step, and so none is slow for being new."""
        if not self._is_over:
            self.life.locker.settled.put(self.birth)
        job = self.job
        if job is not None and job.least_timeout:
            job.least_timeout = 0.0
            successors.restore_timeouts()

    # A loss

    def is_loss(self, error: BaseException) -> bool:
        """Whether an operation has raised this only because the job has paused."""
        job = self.job
        if job is None or self.members is None or not isinstance(error, Exception | Unwind):
            return False
        broken = link_error(error)
        if broken is not None and not broken.timed_out and not self.is_closed:
            # The connection closes a moment before the supervisor can report the death.
            job.has_ended.wait(timing.WORD_WAIT)
        return job.state.is_paused

    def awaits_newcomer(self) -> bool:
        """After a pause: whether a newcomer is on its way. If not, the job has failed."""
        assert self.members is not None
        if self.members.await_word():
            return True
        self.fail()
        return False

    def fail(self, reason: str = "") -> None:
        """The job has paused, and no rank is going to be replaced. ``reason`` is this rank's."""
        job = self.job
        assert self.members is not None and job is not None and job.state.verdict is not None
        if reason:
            self.members.refuse(reason)
        self.final_verdict = self.members.refused(job.state.verdict)
        job.is_released.wait(timing.LAST_STEP_WAIT)
        job.fail_after_pause(self.final_verdict)
        self._is_over = True
        self.mode = Mode.PLAIN

    def stop(self) -> BaseException:
        """What an operation raises once the job has failed."""
        assert self.final_verdict is not None
        if self.open_blocks:
            return Unwind("a rank is lost. Let this exception reach the end of the block.")
        return exceptions.build(self.final_verdict, exits=False)

    def give_up_as_newcomer(self, reason: str) -> NoReturn:
        """End this process at once. Its program must not go on, or save, with what it has."""
        log.error("collsafe: a new process cannot take the place of a lost rank, since %s.", reason)
        refusal = f"its new process has given up, as {reason}"
        # A second newcomer would fare no better. Its supervisor tells the peers, if this does not.
        self.life.locker.farewell.put(refusal)
        try:
            job = self.job
            if self.members is not None and self.members.refuse(refusal, status=1) and job:
                # The refusal ends the job with its reason, unless the peers see this death first.
                job.has_ended.wait(timing.ANNOUNCE_WAIT)
        finally:
            os._exit(1)


member: Member | None = None
"""None unless this process is a worker."""
