"""The state machine that decides how a block ends. Events go in, duties come out, with no I/O.

The model
=========

All ranks of a team must leave a block in the same way, although any of them may fail at any moment,
even while the others are already voting. Each rank runs one ``StateMachine`` for each of its teams.
The machine follows one block exit at a time, and keeps all that it knows of it in a ``BlockExit``.

Two threads drive the machine. The *thread of the blocks* is the user's. It tells the machine when
it enters a block, votes, fails and leaves. That thread may be stuck in a collective, so the rest
falls to a second thread, the *monitor*. The monitor passes on each event of the team's log
(``hear``), asks what to do next (``duty``), does that, and tells the machine how it went.

The state has two parts, each with a table: the phase of the exit, and the health of the job.

Phases
------

An exit begins as ``OPEN``, and is decided in one of three ways. ``PHASES`` has every transition.

1. The vote passes, and opens the exit's *gate*. This is the healthy path, and needs no monitor::

       OPEN -> PASSED

2. Nobody raised, but the ledgers differ or a ballot may have been lost. An audit compares them::

       OPEN -> AUDITING -> AUDITED -> PASSED

3. An *alarm* says that the block has failed. It may also overtake an audit. The ranks freeze their
   ledgers, get a plan, issue stand-ins, report what they raised, and acknowledge the verdict::

       OPEN -> ALARMED -> FROZEN -> PLANNED -> READY -> RELEASED
            -> REPORTED -> DRAFTED -> ACKED -> FAILED

   MPI and a single process need no stand-ins, and go from ``OPEN`` straight to ``RELEASED``.

The last two ways go through the log, in *rounds*: each rank files a report, and the last to file
posts the conclusion. So the transitions alternate between a ``Round``, which stands for this rank's
own report, and an event that it hears. When the thread leaves a decided exit, the next one begins.

Why all ranks decide alike
--------------------------

- The gate and the log exclude each other. Before a rank posts news about an exit, it *objects* to
  the vote, after which the gate can never open. If the last vote was faster, the block has passed,
  and the rank posts nothing.
- A rank acts only on what it has heard. ``raise_alarm`` and ``end_job`` only note what this rank
  has to say. Its phase moves only when it reads that event in the log, in the same order as every
  other rank.
- The job may end outside the log, as when another team ends it. The thread then stays at its exit
  until the gate or the log has decided that, while the monitor objects and posts a ``Fatal``.
- Each event names its exit. A fast rank may fail in the next block while a slow one is still
  leaving this one, so the slow one keeps such an event until it has left.
- Blocks nest, and an alarm names the depth of the block that failed: its *level*, from 1 for the
  outermost. Where alarms differ, the block that is furthest out fails.

Health
------

``Health`` says whether the job can go on. All teams of a process share it through one ``JobState``,
and it only gets worse::

    SOUND -> UNRECOVERABLE -> ABORTED -> ENDED

A ``Fatal`` event stands outside the phases. It can come in any of them, and ends the job.

Membership
----------

Under ``collsafe run --respawn``, a job that ends on a lost rank may only *pause*, and be followed
by a new one in the same process. ``membership.py`` has the table for that.

Rules for changing this file
----------------------------

- Only this file writes the state, so that every race can be reasoned about here.
- Call every method with the job's lock. A single field may be read without it, so the order in
  which fields are written matters.
- The diagram in docs/architecture.md and the model in docs/protocol.pml repeat ``PHASES``.
  tests/test_model.py compares the three.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.messages import (
    Alarm,
    Audit,
    Body,
    Draft,
    Event,
    Fatal,
    Final,
    Passed,
    Plan,
    Problem,
    Release,
    Verdict,
)
from collsafe._protocol.tally import Standing
from collsafe._protocol.verdict import completed

__protected__ = True


# Phases


class Round(enum.Enum):
    """A step in which every rank files a report. ``rounds.py`` says what each one collects."""

    AUDIT = "audit"
    FREEZE = "freeze"
    READY = "ready"
    REPORT = "report"
    ACK = "ack"


# These three classes have no instances. They name the transitions that no message causes.


class GateOpened:
    """All ranks voted for the same thing, and none objected."""


class VoteRefused:
    """A vote failed, on a back end that holds one before each operation.

    The refusal has released every rank, so no stand-ins are needed.
    """


class Left:
    """The thread has left the block whose exit was decided."""


class Phase(enum.IntEnum):
    """How far one rank has come in deciding an exit.

    From ``ALARMED`` on, the phases come in this order, so comparing them tells how far a recovery
    has come.
    """

    OPEN = enum.auto()
    AUDITING = enum.auto()
    AUDITED = enum.auto()
    PASSED = enum.auto()
    ALARMED = enum.auto()
    FROZEN = enum.auto()
    PLANNED = enum.auto()
    READY = enum.auto()
    RELEASED = enum.auto()
    REPORTED = enum.auto()
    DRAFTED = enum.auto()
    ACKED = enum.auto()
    FAILED = enum.auto()


# For each phase: what may happen in it, and the phase that follows.
PHASES: dict[Phase, dict[type | Round, Phase]] = {
    Phase.OPEN: {
        GateOpened: Phase.PASSED,
        Audit: Phase.AUDITING,
        Alarm: Phase.ALARMED,
        VoteRefused: Phase.RELEASED,
    },
    Phase.AUDITING: {Round.AUDIT: Phase.AUDITED, Alarm: Phase.ALARMED},
    Phase.AUDITED: {Passed: Phase.PASSED, Alarm: Phase.ALARMED},
    Phase.PASSED: {Left: Phase.OPEN},
    # A later alarm names a block further out. None can follow the plan, since the plan needs all
    # ranks to be frozen, and a frozen rank posts no alarm.
    Phase.ALARMED: {Round.FREEZE: Phase.FROZEN, Alarm: Phase.ALARMED},
    Phase.FROZEN: {Plan: Phase.PLANNED, Alarm: Phase.FROZEN},
    # If a plan exposes no rank to filler, it also counts as the Release, and the round READY is
    # left out.
    Phase.PLANNED: {Round.READY: Phase.READY, Release: Phase.RELEASED},
    Phase.READY: {Release: Phase.RELEASED},
    Phase.RELEASED: {Round.REPORT: Phase.REPORTED},
    Phase.REPORTED: {Draft: Phase.DRAFTED},
    Phase.DRAFTED: {Round.ACK: Phase.ACKED},
    Phase.ACKED: {Final: Phase.FAILED},
    Phase.FAILED: {Left: Phase.OPEN},
}


class Transition(NamedTuple):
    """One step through ``PHASES``, as the listeners of the trace are told of it."""

    ranks: tuple[int, ...]
    exit_number: int
    before: Phase
    event: type | Round
    after: Phase


# Health


class Health(enum.IntEnum):
    """Whether the job can go on, from best to worst."""

    SOUND = enum.auto()
    UNRECOVERABLE = enum.auto()
    """The ranks have agreed that no further block may run."""
    ABORTED = enum.auto()
    """The process groups are given up too. The ranks still meet through the store."""
    ENDED = enum.auto()
    """The ranks no longer meet."""


# For each state of health: those that may follow it.
HEALTHS: dict[Health, tuple[Health, ...]] = {
    Health.SOUND: (Health.UNRECOVERABLE, Health.ABORTED, Health.ENDED),
    Health.UNRECOVERABLE: (Health.ABORTED, Health.ENDED),
    Health.ABORTED: (Health.ENDED,),
    Health.ENDED: (),
}


class JobState:
    """The health of the job, which all state machines of a process share."""

    def __init__(self) -> None:
        self.health = Health.SOUND
        self.verdict: Verdict | None = None
        """Why no further block may run. The first reason stays, since later ones follow from it."""
        # Copies of ``health``. Every operation reads them, and an enum is slow to look up.
        self.aborted = False
        self.ended = False
        self.is_paused = False
        """Whether the job has ended, and another is expected to follow. See ``membership.py``."""

    def pause(self, verdict: Verdict) -> None:
        """End the job, in the hope that its lost ranks are replaced."""
        self.is_paused = True
        self.worsen(Health.ENDED, verdict)

    def fail(self, verdict: Verdict) -> None:
        """The job has paused in vain. ``verdict`` says why, and takes the place of the first."""
        self.verdict = verdict
        self.is_paused = False

    def worsen(self, health: Health, verdict: Verdict | None = None) -> bool:
        """Move on to ``health``, unless the job is that bad already. Returns whether it moved."""
        if self.verdict is None:
            self.verdict = verdict
        if health not in HEALTHS[self.health]:
            return False
        self.health = health
        self.aborted = health >= Health.ABORTED
        self.ended = health is Health.ENDED
        return True


# Duties: what the machine asks of the monitor


class Object:
    """Shut the gate, unless the last vote was faster. Then call ``objected``."""


class Abort:
    """Give up the process groups, since no stand-ins can release their ranks."""


class Post(NamedTuple):
    """Try to put ``event`` in the log. Then call ``hear`` with whichever event got that place."""

    event: Event


class File(NamedTuple):
    """Hand in this rank's report for a round, and call ``filed``."""

    round: Round
    report: object
    """The report that the thread has offered, or None where the monitor has to make it."""
    waited: float = 0.0
    """Seconds since the report fell due."""

    @property
    def is_overdue(self) -> bool:
        """Whether the thread has had its time to come to a safe point by itself."""
        limit = timing.LEEWAY if self.round is Round.READY else timing.ISSUE_WAIT
        return self.waited > limit


class End(NamedTuple):
    """End the job on this rank."""

    verdict: Verdict


Duty = Object | Abort | Post | File | End


# The machine


@dataclass(slots=True)
class BlockExit:
    """All that this rank knows of one exit."""

    number: int
    """How many exits the team had decided before this one."""
    phase: Phase = Phase.OPEN
    gate: Standing = Standing.OPEN
    """``SHUT`` once the gate can never open. ``PASSED`` if this rank's objection came too late."""
    has_voted: bool = False
    level: int = 0
    """The depth of the outermost block that an alarm has named, or 0."""
    is_exposed: bool = False
    """Filler is on its way to this rank, so its thread must not run on."""

    # What this rank has heard
    diagnosis: Alarm | None = None
    """The first alarm that came with causes."""
    passed: Passed | None = None
    plan: Plan | None = None
    verdict: Verdict | None = None
    """The draft, and from ``FAILED`` on the complete verdict."""

    # What this rank has yet to say
    wanted: Alarm | Audit | None = None
    """The alarm or audit that this rank wants in the log."""
    pending_fatal: Verdict | None = None
    """Why this rank wants to end the job."""
    proposal: Body | None = None
    """The conclusion of a round in which this rank was the last to file."""
    report: File | None = None
    """A report that the thread has offered, and that the monitor has not filed yet."""
    due_since: float | None = None
    """When the monitor was first asked to make the report for the current round."""
    had_open_ops: bool = False
    """Whether this rank had unfinished operations when it froze."""

    @property
    def is_frozen(self) -> bool:
        """Whether the block has failed, and this rank may issue no more operations of its own."""
        return self.level > 0 and self.phase >= Phase.FROZEN

    @property
    def is_released(self) -> bool:
        """Whether the recovery has come as far as the stand-ins."""
        return self.phase >= Phase.RELEASED

    @property
    def is_decided(self) -> bool:
        """Whether the log has given the outcome, so that all that remains is to leave."""
        return Left in PHASES[self.phase]


class StateMachine:
    """One rank's side of one team. Each of ``trace`` is called with every ``Transition``."""

    def __init__(
        self,
        job: JobState,
        name: str,
        rank: int,
        ranks: tuple[int, ...],
        trace: Sequence[Callable[[object], None]] = (),
    ) -> None:
        self.job = job
        self.name = name
        self.rank = rank
        self.ranks = ranks
        self.exit = BlockExit(0)
        """The exit that the team decides next."""
        self.depth = 0
        """How many of the team's blocks the thread is in."""
        self.at_exit = False
        """Whether the thread has come to the end of the innermost of those blocks."""
        self.is_abandoned = False
        """Whether a block was left undecided, since another team's block around it failed."""
        self.fatal: Verdict | None = None
        """The verdict of the first ``Fatal`` in the log."""
        self._early: list[Event] = []
        """Events that must wait until this rank has left the current exit."""
        self._trace = trace

    @property
    def is_filling(self) -> bool:
        """Whether what the thread issues is part of the recovery, and so allowed while frozen."""
        current = self.exit
        return (
            self.at_exit
            and current.phase in (Phase.RELEASED, Phase.DRAFTED)
            and current.level >= self.depth
        )

    @property
    def is_quiet(self) -> bool:
        """Whether no rank is known to depend on this one's monitor."""
        return self.exit.phase is Phase.OPEN and not (self.exit.wanted or self.exit.pending_fatal)

    def _move(self, event: type | Round) -> None:
        """Take one step through ``PHASES``. Nothing else changes the phase."""
        current = self.exit
        before = current.phase
        current.phase = PHASES[before][event]
        current.due_since = None
        for listener in self._trace:
            listener(Transition(self.ranks, current.number, before, event, current.phase))

    # What the thread of the blocks tells the machine

    def enter(self) -> None:
        """The thread has entered a block."""
        self.depth += 1

    def arrive(self) -> None:
        """The thread has come to the end of its innermost block, with or without an exception."""
        self.at_exit = True

    def voted(self, standing: Standing) -> None:
        """The thread has cast its ballot, after which the vote had this ``standing``."""
        current = self.exit
        current.has_voted = True
        if standing is Standing.UNEVEN:
            current.gate = Standing.SHUT
        # A ballot that may have been lost is never sent again. An audit decides without it.
        if standing in (Standing.UNEVEN, Standing.UNKNOWN) and current.wanted is None:
            current.wanted = Audit()

    def raise_alarm(self, alarm: Alarm) -> None:
        """Have ``alarm`` posted, unless this rank wants one for the same or an outer block."""
        wanted = self.exit.wanted
        if not isinstance(wanted, Alarm) or alarm.level < wanted.level:
            self.exit.wanted = alarm

    def vote_refused(self) -> None:
        """The innermost block has failed, on a back end that needs no stand-ins."""
        self.exit.level = self.depth
        self._move(VoteRefused)

    def abandon(self) -> None:
        """The thread leaves a block undecided, because another team's block around it failed."""
        self.is_abandoned = True

    def offer(self, round_: Round, report: object) -> None:
        """The thread has made its report for ``round_``, and leaves it for the monitor to file."""
        self._move(round_)
        self.exit.report = File(round_, report)

    def leave(self, is_decided: bool) -> None:
        """The thread leaves its innermost block. If that decided the exit, the next one begins.

        Both happen in one step, so that an alarm for the next block cannot find this rank in the
        last one.
        """
        self.depth -= 1
        self.at_exit = False
        if not is_decided:
            return
        # If the log has not decided, the gate has. This spells out ``BlockExit.is_decided``, to
        # save a call on the healthy path.
        if Left not in PHASES[self.exit.phase]:
            self._move(GateOpened)
        self._move(Left)
        self.exit = BlockExit(self.exit.number + 1)
        if self._early:
            early_events = self._early
            self._early = []
            for event in early_events:
                self.hear(event)

    # What the monitor tells the machine

    def end_job(self, verdict: Verdict) -> None:
        """Have the job ended with ``verdict``, unless this rank already has a reason.

        The verdict goes through the log, so that all ranks raise the same error, and none of them
        fails a block that the others have passed.
        """
        if self.exit.pending_fatal is None:
            self.exit.pending_fatal = verdict

    def objected(self, standing: Standing) -> None:
        """The objection has shut the gate (``SHUT``), or has come too late (``PASSED``)."""
        self.exit.gate = standing
        if standing is Standing.PASSED:
            self.exit.pending_fatal = None  # The wait that this verdict was about is over.

    def filed(self, round_: Round, has_open_ops: bool = False) -> None:
        """The monitor is handing in this rank's report for ``round_``."""
        current = self.exit
        if current.report is not None:
            current.report = None  # The phase moved when the thread offered it.
        else:
            self._move(round_)
            current.had_open_ops |= has_open_ops

    def propose(self, body: Body) -> None:
        """Have a round's conclusion posted, unless it ends an audit that an alarm has overtaken."""
        ends_audit = isinstance(body, Passed | Alarm)
        if ends_audit and self.exit.level:
            return
        self.exit.proposal = body

    def hear(self, event: Event) -> None:
        """Take in the log's next event. Events about past exits are ignored, except ``Fatal``."""
        current = self.exit
        body = event.body
        is_fatal_after_decision = current.is_decided and isinstance(body, Fatal)
        if event.exit_number > current.number or is_fatal_after_decision:
            # A fast rank is already a block ahead. This rank must first leave its own block in the
            # way that the others did.
            self._early.append(event)
        elif isinstance(body, Fatal):
            if self.fatal is None:
                self.fatal = body.verdict
        elif event.exit_number == current.number and not current.is_decided and self.fatal is None:
            self._apply(body)

    def _apply(self, body: Body) -> None:
        """Keep what an event about the current exit says, and move the phase."""
        current = self.exit
        if type(body) not in PHASES[current.phase]:
            detail = f"a {type(body).__name__} came in phase {current.phase.name}, which is a bug"
            self.end_job(Verdict(problem=Problem(detail)))
            return

        is_proposal_posted = type(body) is type(current.proposal)  # By this rank, or by a peer.
        overtakes_audit = isinstance(body, Alarm) and not current.level
        if is_proposal_posted or overtakes_audit:
            current.proposal = None
        current.gate = Standing.SHUT  # The event's author shut it before posting.

        if isinstance(body, Alarm):
            if not current.level or body.level < current.level:
                current.level = body.level
            if current.diagnosis is None and body.causes:
                current.diagnosis = body
        elif isinstance(body, Passed):
            current.passed = body
        elif isinstance(body, Plan):
            # A plan with a problem aborts the groups, so open operations end without their data.
            loses_open_ops = body.problem is not None and current.had_open_ops
            current.plan = body
            current.is_exposed = self.rank in body.exposed or loses_open_ops
        elif isinstance(body, Draft):
            current.verdict = body.verdict
        elif isinstance(body, Final) and current.verdict is not None:
            current.verdict = completed(current.verdict, body)

        self._move(type(body))  # Move last, since the phase is read without the lock.
        if isinstance(body, Plan) and not body.exposed and body.problem is None:
            self._move(Release)

    # What the machine asks of the monitor

    def duty(self, time: float) -> Duty | None:
        """What the monitor has to do next, if anything. ``time`` is its clock, in seconds.

        The monitor asks again after each duty, since an event may have overtaken the next one.
        """
        current = self.exit
        job = self.job
        if self.fatal is not None:
            return None if job.ended else End(self.fatal)
        cannot_catch_up = current.plan is not None and current.plan.problem is not None
        if cannot_catch_up and current.is_released and not job.aborted:
            return Abort()
        if current.is_decided:
            return None
        if job.ended and job.verdict is not None:
            return self._pass_on(Fatal(job.verdict))
        news = self._news()
        if news is not None:
            return self._announce(news)
        if current.proposal is not None:
            return Post(Event(current.number, current.proposal))

        due_round = self._due()
        if due_round is None:
            return current.report
        if current.due_since is None:
            current.due_since = time
        return File(due_round, report=None, waited=time - current.due_since)

    def _pass_on(self, fatal: Fatal) -> Duty | None:
        """The next step in telling the team that the job has ended outside its log.

        This rank's ballot may be cast, so here too the gate is shut first.
        """
        current = self.exit
        if current.gate is Standing.OPEN:
            return Object()
        if current.gate is Standing.PASSED and self.at_exit:
            return None  # The news is for the next exit, to which the thread is about to move.
        return Post(Event(current.number, fatal))

    def _news(self) -> Fatal | Alarm | Audit | None:
        """What this rank has to tell the team, and the log does not say yet."""
        current = self.exit
        wanted = current.wanted
        if current.pending_fatal is not None:
            return Fatal(current.pending_fatal)
        if current.is_frozen:
            return None
        if isinstance(wanted, Alarm) and (not current.level or wanted.level < current.level):
            return wanted
        if self.at_exit and 0 < self.depth < current.level:
            # The thread will never reach the inner block that failed, so the outer one fails too.
            return Alarm(self.depth)
        if current.phase is Phase.OPEN:
            return wanted
        return None

    def _announce(self, news: Fatal | Alarm | Audit) -> Duty | None:
        """The next step in telling ``news``.

        The gate is shut first. Otherwise some ranks could pass it, while others heard that the
        block had failed.
        """
        current = self.exit
        if current.gate is Standing.OPEN:
            return Object()
        if current.gate is Standing.SHUT:
            return Post(Event(current.number, news))
        # The vote has passed, so the log must say nothing about this exit.
        if isinstance(news, Fatal):
            return End(news.verdict)
        return None

    def _due(self) -> Round | None:
        """The round for which the monitor has to make a report. The thread makes the others."""
        current = self.exit
        if current.phase is Phase.AUDITING and current.has_voted:
            return Round.AUDIT
        # Until it is in the failed block, a rank must be left to issue what its peers have issued
        # before that block.
        if current.phase is Phase.ALARMED and self.depth >= current.level:
            return Round.FREEZE
        if current.phase is Phase.PLANNED:
            return Round.READY
        return None
