"""Take a rank from a job that has paused into the next generation, or a newcomer into its first.

All ranks take the same steps, each in an ordinary block of the new job:

1. They tell each other where they stand, and all draw the same conclusion from that.
2. They connect the successors of their groups.
3. Each newcomer gets the model from a survivor that has the same part of it, its *donor*.

The survivors then repeat their stretch. If a further rank is lost meanwhile, the new job pauses in
turn, and all begin again.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch

from collsafe._backends.c10d import current, program
from collsafe._backends.c10d.job import TorchJob
from collsafe._protocol import report
from collsafe._protocol.causes import message_of, verdict_of
from collsafe._protocol.membership import blamed_by, with_true_ends
from collsafe._protocol.messages import Problem, Verdict
from collsafe._protocol.sums import Key
from collsafe._protocol.text import name_ranks
from collsafe._recovery.exchange import add_up
from collsafe._respawn import notices
from collsafe._respawn.link import Link
from collsafe._respawn.member import Member, Mode
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.team import Team
from collsafe._torch import successors

__protected__ = True

_MAX_DONORS_NAMED = 32


class Trainee(Protocol):
    """What a meeting needs of the loop."""

    holders: tuple[int, ...]
    """The ranks that have the same part of the model and of the optimizer as this one."""
    has_model: bool
    """False in a newcomer, until ``receive`` has returned."""

    @property
    def device(self) -> torch.device | None:
        """Where the default group wants its tensors, if not on the host."""

    def standing(self) -> str:
        """Where this survivor is in its step, in the loop's own terms."""

    def obstacle(self) -> str:
        """Why this survivor could not go on exactly, or ""."""

    def send(self, link: Link) -> None:
        """Give a newcomer what all holders have alike."""

    def receive(self, link: Link, mark: object) -> None:
        """The other side of ``send``. ``mark`` is what the predecessor has left in the locker."""

    def go_on(self, standings: set[str], verdict: Verdict) -> None:
        """All ranks have the model. ``standings`` are the survivors', and ``verdict`` the loss."""


class _Standing(NamedTuple):
    """What a rank says as the meeting begins. Ranks that say the same share one entry."""

    serial: int | None
    """That of its latest mark. None for a rank without the model."""
    loops_own: str = ""
    donors: tuple[int, ...] = ()
    """For a rank without the model: the ranks from which it could take that."""


class _Plan(NamedTuple):
    serial: int
    standings: set[str]
    donors: dict[int, int]
    """By each rank that lacks the model."""


class _Refusal(Exception):
    """All ranks have found that they cannot go on. The message is a clause."""


def take_part(member: Member, trainee: Trainee) -> bool:
    """Returns once this rank is where it was, in a sound job. False if the job has failed."""
    assert member.members is not None
    with member.in_mode(Mode.PLAIN), torch.no_grad():
        has_met = _meet_until_done(member, trainee)
    if not has_met:
        member.close("")
    return has_met


def _meet_until_done(member: Member, trainee: Trainee) -> bool:
    members = member.members
    assert members is not None
    while True:
        obstacle = _obstacle(member, trainee) if trainee.has_model else ""
        if obstacle:
            members.refuse(obstacle)
        earlier_generation = members.membership.generation
        generation = members.move_on() if members.await_word() else None
        if generation is None:
            if member.job is not None and member.is_paused:
                member.fail()
            return False

        loss = _loss_of(member)
        departures = members.membership.departures[:generation]
        notices.meeting_begins(departures, earlier_generation, member.patience)
        job = _start(member, generation)
        try:
            _meet(member, trainee, job, loss)
            return True
        except (Exception, Unwind) as error:
            if not member.is_loss(error):
                _end(member, job, loss, error)
                return False


def _obstacle(member: Member, trainee: Trainee) -> str:
    if [group.group_name for group in successors.programs_groups()] != member.group_names:
        return "the program has made or destroyed a process group inside its loop"
    return member.stretch.obstacle or trainee.obstacle()


def _loss_of(member: Member) -> Verdict:
    """The verdict on the ranks that are being replaced. The first survivor logs it."""
    members = member.members
    assert members is not None
    job = member.job
    if job is None or job.state.verdict is None:
        return Verdict((member.own_departure().cause(),))
    missed = members.membership.departures[job.generation :]
    verdict = with_true_ends(job.state.verdict, missed)
    survivors = set(range(job.size)) - {departure.rank for departure in missed}
    if job.rank == min(survivors, default=job.rank):
        notices.waiting_for_newcomer(verdict)
    return Verdict(verdict.causes)


def _start(member: Member, generation: int) -> TorchJob:
    assert member.members is not None
    for opened in member.open_blocks:
        opened.team = None
    job = current.start_generation(generation)
    job.least_timeout = member.patience
    member.members.attach(job)
    program.start_watching(member.timeout, member.is_strict)
    return job


def _meet(member: Member, trainee: Trainee, job: TorchJob, loss: Verdict) -> None:
    team = job.team(job.world(), None)
    own = _standing_of(member, trainee, job.rank)
    heard = add_up(team, "the meeting with a new process", lambda: {json.dumps(own): 1.0})
    plan = _plan({summed.first: _Standing(*json.loads(str(key))) for key, summed in heard.items()})

    def connect() -> dict[Key, float]:
        def check() -> None:
            if job.state.ended:
                raise job.stop(job.thread())

        assert member.members is not None
        os.environ.pop("TORCH_GLOO_LAZY_INIT", None)
        prefix = member.members.prefix
        successors.connect(prefix, job.generation, trainee.device, member.patience, check)
        return {}

    add_up(team, "the new connections", connect)
    add_up(team, "the copy of the model", lambda: _copy(member, trainee, team, plan))
    assert member.members is not None
    member.members.note_met()
    member.is_unsettled = True
    trainee.go_on(plan.standings, loss)
    member.stretch.repeat()


def _standing_of(member: Member, trainee: Trainee, rank: int) -> _Standing:
    if trainee.has_model:
        return _Standing(member.serial, trainee.standing())
    # The nearest come first, so that several newcomers seldom share a donor.
    place = trainee.holders.index(rank)
    others = (*trainee.holders[place + 1 :], *trainee.holders[:place])
    return _Standing(None, str(rank), donors=others[:_MAX_DONORS_NAMED])


def _plan(standings: Mapping[int, _Standing]) -> _Plan:
    """``standings`` are by the first rank that has each. A newcomer's is its alone."""
    needy = {rank: found for rank, found in standings.items() if found.serial is None}
    survivors = [found for found in standings.values() if found.serial is not None]
    donors = {}
    for rank, standing in sorted(needy.items()):
        candidates = [donor for donor in standing.donors if donor not in needy]
        if not candidates:
            raise _Refusal(f"no copy of the model of {name_ranks(needy)} has survived")
        donors[rank] = candidates[0]
    serials = {standing.serial for standing in survivors}
    serial = serials.pop()
    if serials or serial is None:
        raise _Refusal("the other ranks were not at one point of the loop")
    return _Plan(serial, {standing.loops_own for standing in survivors}, donors)


def _copy(member: Member, trainee: Trainee, team: Team, plan: _Plan) -> dict[Key, float]:
    for rank, donor in plan.donors.items():
        if team.rank == donor:
            trainee.send(Link(rank, trainee.device))
        elif team.rank == rank:
            member.serial = plan.serial
            trainee.receive(Link(donor, trainee.device), member.life.locker.mark(plan.serial).get())
    return {}


def _end(member: Member, job: TorchJob, loss: Verdict, error: BaseException) -> None:
    """The meeting has failed on something else than a further loss."""
    members = member.members
    assert members is not None
    # A verdict has the real cause, such as that the newcomer has issued other collectives.
    verdict = job.state.verdict or verdict_of(error)
    if verdict is None:
        members.refuse(message_of(error) if isinstance(error, _Refusal) else repr(error))
        survivors = tuple(sorted(set(range(job.size)) - blamed_by(loss)))
        verdict = members.refused(Verdict(loss.causes, survivors=survivors))
    else:
        members.refuse(f"the ranks could not meet again: {report.headline(verdict)}")
    if verdict.problem is None:
        verdict = dataclasses.replace(verdict, problem=Problem("a lost rank could not be replaced"))
    member.final_verdict = verdict
    job.thread().told.set()
    job.end(verdict)
