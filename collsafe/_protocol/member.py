"""One rank's side of the protocol: what it has heard, and what it must do next.

A *meeting* is the team's next block exit. A healthy one is decided by the tally. Any other is decided by the event
log, which all ranks read in the same order, through rounds in which each rank files a report and the last to file
posts the conclusion.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from .messages import Alarm, Audit, Body, Draft, Event, Fatal, Final, Passed, Plan, Release, Verdict
from .tally import Standing
from .verdict import completed


class Round(enum.Enum):
    AUDIT = "audit"
    FREEZE = "freeze"
    READY = "ready"
    ACCOUNT = "account"
    CONSENT = "consent"


@dataclass(frozen=True)
class Object:
    """The duty to add an objection to the tally."""


@dataclass
class Meeting:
    """All that is known of one meeting."""

    number: int
    level: int = 0
    """The depth of the outermost block that an alarm has named, or 0."""
    diagnosis: Alarm | None = None
    audited: bool = False
    passed: Passed | None = None
    plan: Plan | None = None
    released: bool = False
    draft: Verdict | None = None
    final: Verdict | None = None

    objected: bool = False
    shut: bool = False
    wanted: Alarm | None = None
    doom: Verdict | None = None
    proposal: Body | None = None
    """An audit request or a round's conclusion that this rank has to post."""
    filed: set[Round] = field(default_factory=set)
    offered: dict[Round, object] = field(default_factory=dict)

    @property
    def frozen(self) -> bool:
        return bool(self.filed) and Round.FREEZE in self.filed  # Asked at every operation, and an enum is slow to hash.

    @property
    def decided(self) -> bool:
        return self.passed is not None or self.final is not None


class Member:
    def __init__(self) -> None:
        self.meeting = Meeting(0)
        self.depth = 0
        """How many of the team's blocks this rank is in."""
        self.at_exit = False
        self.fatal: Verdict | None = None
        self._early: list[Event] = []

    def want_alarm(self, alarm: Alarm) -> None:
        if self.meeting.wanted is None or alarm.level < self.meeting.wanted.level:
            self.meeting.wanted = alarm

    def hear(self, event: Event) -> None:
        now, body = self.meeting, event.body
        if event.meeting > now.number or (now.decided and isinstance(body, Fatal)):
            # A fast rank is already a block ahead. This one must first leave its own the way that the others did.
            self._early.append(event)
        elif isinstance(body, Fatal):
            self.fatal = self.fatal or body.verdict
        elif event.meeting == now.number and not now.decided and self.fatal is None:
            self._apply(body)

    def _apply(self, body: Body) -> None:
        now = self.meeting
        if type(body) is type(now.proposal):
            now.proposal = None
        if isinstance(body, Alarm):
            if not now.level:
                now.proposal = None  # An audit that is under way no longer matters.
            now.shut = True
            now.level = min(now.level or body.level, body.level)
            now.diagnosis = now.diagnosis or (body if body.causes else None)
        elif isinstance(body, Audit):
            now.shut = now.audited = True
        elif isinstance(body, Passed) and not now.level:
            now.passed = body
        elif isinstance(body, Plan):
            now.plan = body
            now.released = not (body.exposed or body.problem)
        elif isinstance(body, Release):
            now.released = True
        elif isinstance(body, Draft):
            now.draft = body.verdict
        elif isinstance(body, Final) and now.draft is not None:
            now.final = completed(now.draft, body)

    def objection_counted(self, standing: Standing) -> None:
        self.meeting.objected = True
        self.meeting.shut |= standing is Standing.SHUT

    def propose(self, body: Body) -> None:
        """Take on posting a conclusion, unless an alarm has overtaken the audit that it belongs to."""
        if not (self.meeting.level and isinstance(body, Audit | Passed | Alarm)):
            self.meeting.proposal = body

    def duty(self) -> Object | Round | Event | None:
        """What to do next: object, file a round's report, post an event, or nothing."""
        now = self.meeting
        if now.decided or self.fatal is not None:
            return None
        news = self._news()
        if news is not None:
            if now.shut:
                return Event(now.number, news)
            return None if now.objected else Object()
        if now.proposal is not None:
            return Event(now.number, now.proposal)
        return next((round_ for round_ in self._due() if round_ not in now.filed), None)

    def _news(self) -> Fatal | Alarm | None:
        now = self.meeting
        if now.doom is not None:
            return Fatal(now.doom)
        if now.frozen:
            return None
        if now.wanted is not None and (not now.level or now.wanted.level < now.level):
            return now.wanted
        if self.at_exit and 0 < self.depth < now.level:
            # It will never reach the inner block that failed, so the one around it fails too.
            return Alarm(self.depth)
        return None

    def _due(self) -> list[Round]:
        now = self.meeting
        if not now.level:
            return [Round.AUDIT] if now.audited else []
        # Until it is in the failed block, a rank must be left to issue what peers have issued before it.
        due = [Round.FREEZE] if self.depth >= now.level else []
        if now.plan is not None and not now.released:
            due.append(Round.READY)
        return [*due, *now.offered]

    def advance(self) -> None:
        """Leave the decided meeting for the next."""
        self.meeting = Meeting(self.meeting.number + 1)
        early, self._early = self._early, []
        for event in early:
            self.hear(event)
