"""What the answers to a roll call prove on MPI, where ranks keep no ledgers.

In place of a ledger, each rank's ``Presence`` says what it awaits, and how many votes it has cast
on each control communicator (see ``ballots.py``). A rank in a vote waits for those that have cast
fewer. A rank that awaits a message waits for any that could send it. ``plain_mpi`` has the rules
for calls on plain communicators.

Answers come at different instants. So a wait counts only if it is *settled*: if it had begun well
before the call went out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from collsafe._protocol import hints, timing
from collsafe._protocol.blame import blame_handlers, went_different_ways
from collsafe._protocol.diagnosis import stalls
from collsafe._protocol.diagnosis.lost_ranks import desertion
from collsafe._protocol.diagnosis.plain_mpi import PLAIN_WAITS, PlainWaits
from collsafe._protocol.diagnosis.roll import Roll, fatal, whereabouts
from collsafe._protocol.folding import fold_places
from collsafe._protocol.messages import Cause, Fatal, State
from collsafe._protocol.messages.letters import Awaits, Nudge, Presence
from collsafe._protocol.text import name_ranks

_Needs = dict[int, frozenset[int]]
"""For each rank, the ranks that it waits for."""


def diagnose(roll: Roll, present: Mapping[int, Presence], nudge: Nudge) -> Fatal | None:
    """Why the job must end, or None if the wait may go on.

    ``present`` are the replies that ``roll`` was made from. ``nudge`` is what asked for the call.
    """
    # A thread that might yet make the missing call has until the timeout to do so.
    is_overdue = bool(roll.staying) and roll.idle >= nudge.timeout
    deadlock = _find_deadlock(roll, present, counts_on_threads=not is_overdue)
    if deadlock is not None:
        return deadlock

    staying = {
        rank: presence
        for rank, presence in present.items()
        if presence.answer.state is not State.LEFT
    }
    if not staying:
        return None
    all_answered = len(present) == len(roll.team)
    all_wait = all_answered and all(_is_settled(roll, presence) for presence in staying.values())

    if all_wait and _has_any_raised(roll):
        unreachable = _beyond_release(staying, present)
        if unreachable:
            problem = (
                f"nothing can release {name_ranks(unreachable)} "
                "from an MPI call that collsafe does not guard"
            )
            return fatal(roll, [], problem)

    if nudge.has_left:
        # A rank that has finished its program sets no time limit for peers that may be at work.
        may_compute = any(presence.awaits is Awaits.LIBRARY for presence in staying.values())
        if may_compute or not all_wait:
            return None
    return stalls.stalled(roll, nudge.timeout)


def suspicion(roll: Roll, present: Mapping[int, Presence]) -> stalls.Suspicion | None:
    """What to log if only other threads of the program can end the ranks' waits."""
    if not any(answer.threads for answer in roll.answers.values()):
        return None
    deadlock = _find_deadlock(roll, present, counts_on_threads=False)
    if deadlock is None or not deadlock.verdict.causes:
        return None
    return stalls.suspicion(roll, deadlock.verdict.causes[0])


def _is_settled(roll: Roll, presence: Presence) -> bool:
    """Whether the rank waits, and its wait began well before the roll call went out."""
    if presence.awaits is Awaits.NOTHING:
        return False
    margin = timing.MPI_VOTE_SETTLED if presence.awaits is Awaits.VOTE else timing.MPI_SETTLED
    return presence.answer.still >= roll.took + margin


def _has_any_raised(roll: Roll) -> bool:
    return any(answer.causes for answer in roll.answers.values())


def _beyond_release(staying: Mapping[int, Presence], present: Mapping[int, Presence]) -> list[int]:
    """The ranks of ``staying`` whose wait a refused vote does not end."""
    beyond_reach = {Awaits.UNGUARDED, Awaits.LIBRARY, Awaits.TRANSFER, *PLAIN_WAITS}
    # A collective that has passed its vote ends by itself, unless it has raised on some rank.
    if any(presence.broke_off for presence in present.values()):
        beyond_reach.add(Awaits.COLLECTIVE)
    return [rank for rank, presence in staying.items() if presence.awaits in beyond_reach]


# Finding a deadlock


def _find_deadlock(
    roll: Roll, present: Mapping[int, Presence], counts_on_threads: bool
) -> Fatal | None:
    threaded = {rank for rank, answer in roll.answers.items() if answer.threads}
    stuck = _find_stuck(roll, present, threaded if counts_on_threads else set())
    waiting = {rank for rank in stuck if roll.answers[rank].state is not State.LEFT}
    return _explain_deadlock(roll, present, waiting, stuck) if waiting else None


def _find_stuck(roll: Roll, present: Mapping[int, Presence], threaded: set[int]) -> _Needs:
    """The largest set of ranks that have left or wait for others of the set, with their needs.

    The ranks in ``threaded`` may make any plain call, even while they are stuck.
    """
    stuck = _settled_waits(roll, present)
    while True:
        free = [rank for rank in stuck if not _is_held(rank, stuck, present, threaded)]
        if not free:
            return stuck
        for rank in free:
            del stuck[rank]


def _settled_waits(roll: Roll, present: Mapping[int, Presence]) -> _Needs:
    """Each rank that could be stuck, with the ranks that it waits for.

    A rank that can never move, whatever the others do, gets an empty set.
    """
    votes_cast = {rank: dict(presence.cast) for rank, presence in present.items()}

    def votes_of(rank: int, control: int) -> int:
        return votes_cast.get(rank, {}).get(control, 0)

    # Thousands of ranks may wait in the same vote, so who is absent from it is found once.
    absent_from_vote: dict[tuple[int, int], frozenset[int]] = {}
    # Counts tell nothing while a rank is silent. And after a failure, ``diagnose`` knows better.
    are_counts_of_use = len(present) == len(roll.team) and not _has_any_raised(roll)
    plain_waits = PlainWaits(present)
    needs: _Needs = {}
    for rank, presence in present.items():
        members = presence.answer.needs or roll.team
        if presence.answer.state is State.LEFT or presence.awaits is Awaits.DESERTERS:
            needs[rank] = frozenset()
        elif presence.awaits is Awaits.MESSAGE and _is_settled(roll, presence):
            needs[rank] = frozenset(members) - {rank}
        elif presence.awaits in PLAIN_WAITS:
            if are_counts_of_use and _is_settled(roll, presence) and plain_waits.needs(rank):
                needs[rank] = plain_waits.needs(rank)
        elif presence.awaits is Awaits.VOTE and _is_settled(roll, presence):
            control = presence.control
            vote_number = votes_of(rank, control)
            if (control, vote_number) not in absent_from_vote:
                absent = [member for member in members if votes_of(member, control) < vote_number]
                absent_from_vote[control, vote_number] = frozenset(absent)
            needs[rank] = absent_from_vote[control, vote_number]
    return needs


def _is_held(rank: int, stuck: _Needs, present: Mapping[int, Presence], threaded: set[int]) -> bool:
    """Whether ``rank`` cannot move as long as the ranks in ``stuck`` do not."""
    awaits = present[rank].awaits
    if awaits is Awaits.VOTE:
        # A vote needs every rank, so one stuck rank is enough to hold it up.
        return not stuck.keys().isdisjoint(stuck[rank])
    if awaits in (Awaits.PLAIN_COLLECTIVE, Awaits.PLAIN_SEND):
        # Counts may differ in a sound job, since they miss a call from C and include one that has
        # raised. So they prove nothing while any rank that takes part can still come to the call.
        if not all(member in stuck for member in present[rank].answer.needs):
            return False
        return any(peer in stuck and peer not in threaded for peer in stuck[rank])
    if awaits in (Awaits.MESSAGE, Awaits.PLAIN_RECEIVE):
        # Any one sender can end the wait, even another thread of the rank itself.
        senders = {*stuck[rank], rank} if awaits is Awaits.MESSAGE else stuck[rank]
        if not threaded.isdisjoint(senders):
            return False
        return all(sender in stuck and not present[sender].may_send for sender in senders)
    return True


# Explaining it


def _explain_deadlock(
    roll: Roll, present: Mapping[int, Presence], waiting: set[int], stuck: _Needs
) -> Fatal:
    """The end of the job, for the ranks in ``waiting``: those of ``stuck`` that have not left."""
    is_deserted = any(present[rank].awaits is Awaits.DESERTERS for rank in waiting)
    left = stuck.keys() - waiting
    if not is_deserted:
        distinct_needs = {stuck[rank] for rank in waiting}
        left &= {rank for needs in distinct_needs for rank in needs}
    if left:
        # The caller may be one that has left, so the verdict is told by a rank that waits.
        told_by_waiter = dataclasses.replace(roll, caller=min(waiting))
        return desertion(told_by_waiter, roll.answers_of(sorted(left)), roll.answers_of(waiting))

    diagnoses = []
    if not _has_any_raised(roll):
        diagnoses.append(_divergence(roll, waiting))
    if is_deserted:
        return fatal(roll, diagnoses, "a rank has freed the communicator")
    return fatal(roll, diagnoses, "the ranks wait for each other")


def _divergence(roll: Roll, waiting: set[int]) -> Cause:
    """The cause that says where each of the ranks in ``waiting`` is."""
    places = {rank: whereabouts(roll.answers[rank]) for rank in waiting}
    cause = went_different_ways(places, roll.hosts)
    camps = [roll.answers_of(ranks) for _, ranks in fold_places(places)]
    if len(camps) == 2:
        cause = dataclasses.replace(cause, hint=hints.for_places(camps[0], camps[1]))
    return blame_handlers(cause, roll.handling(waiting), roll.hosts)
