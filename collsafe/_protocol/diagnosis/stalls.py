"""Findings about waits that have only lasted too long, and the warning that comes before them.

A *stall* is no proof that the wait could never end. A timeout has run out, and the late ranks are
blamed, each with its stack.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from collsafe._protocol import timing
from collsafe._protocol.blame import blame_handlers, diagnosed, find_handlers
from collsafe._protocol.camps import camps_by
from collsafe._protocol.diagnosis.roll import Roll, fatal, whereabouts
from collsafe._protocol.folding import fold_places, list_places
from collsafe._protocol.messages import Answer, Cause, Fatal, State
from collsafe._protocol.text import duration, first_line, name_ranks
from collsafe.errors import StallError


class Suspicion(NamedTuple):
    """A deadlock that is not proved, since a thread might yet make the missing call."""

    topic: str
    """The same whenever the ranks wait at the same lines, so that a sound loop is logged once."""
    text: str


def suspicion(roll: Roll, deadlock: Cause) -> Suspicion:
    sites = sorted({answer.site for answer in roll.answers.values()})
    text = (
        f"this may be a deadlock: {first_line(deadlock.message)}. But {_name_thread(roll)} "
        "might still make the missing call, so the job goes on until the timeout."
    )
    if deadlock.hint:
        text += f" If it is a deadlock: {deadlock.hint}."
    return Suspicion(first_line(f"a deadlock at {' '.join(sites)}"), text)


def threads_in_vain(roll: Roll, timeout: float) -> str:
    """The sentence that says why a deadlock was reported only at the timeout."""
    return f"Nor did {_name_thread(roll)} make it within the timeout of {duration(timeout)}"


def _name_thread(roll: Roll) -> str:
    rank = min(rank for rank, answer in roll.answers.items() if answer.threads)
    return f"rank {rank}'s thread {roll.answers[rank].threads[0]}"


def stalled(roll: Roll, timeout: float) -> Fatal | None:
    """The end of the job if a timeout has run out, or the caller's connection stays broken."""
    broken = {answer.rank: answer.broken for answer in roll.answers.values() if answer.broken}
    timed_out = [rank for rank, breakage in broken.items() if breakage.timed_out]
    caller = roll.own
    if timed_out:
        reason = f"the process group's own timeout ran out on {name_ranks(timed_out)}"
    elif caller.broken is not None and caller.still >= timing.BROKEN_FOR:
        problem = f"rank {roll.caller} cannot communicate: {first_line(caller.broken.text)}"
        return fatal(roll, [], problem)
    elif roll.idle >= timeout:
        reason = f"the timeout of {duration(timeout)} ran out"
    else:
        return None

    # Where no rank stands out as late, spare at least those that have given up waiting.
    unbroken = [rank for rank in roll.team if rank not in broken]
    blamed = roll.late or unbroken or roll.team
    reason = f"made no progress for {duration(roll.idle)}, and {reason}{_describe_sharing(roll)}"
    return stall(roll, blamed, reason)


def _describe_sharing(roll: Roll) -> str:
    """A sentence on ranks that wait on a group which another of their threads uses too, or ""."""
    sharing = [
        answer.rank
        for answer in roll.answers.values()
        if any(channel.group in answer.shared for channel, _ in answer.blocked_on)
    ]
    if not sharing:
        return ""
    return f". On {name_ranks(sharing)}, another thread uses the same process group"


def expiring(roll: Roll, limit: float) -> Fatal:
    """The end of the job, just before the process group's own timeout of ``limit`` seconds.

    The back end would end the caller's process without a word on who is late.
    """
    reason = (
        "kept a collective from finishing, "
        f"and the process group's own timeout of {duration(limit)} is running out"
    )
    return stall(roll, roll.late or roll.team, reason)


def undrained(roll: Roll, grace: float, diagnoses: Iterable[Cause]) -> Fatal | None:
    """The end of the job if all stand-ins were issued, but a device does not finish its work."""
    if roll.idle < grace:
        return None
    held = []
    for rank in roll.team:
        answer = roll.answers.get(rank)
        if answer is None or not answer.released or answer.state is State.RUNNING:
            return None  # This rank may still have stand-ins to issue.
        if answer.on_device:
            held.append(answer.rank)
    if not held:
        return None
    problem = (
        f"the device of {name_ranks(held)} made no progress for {duration(roll.idle)} after the "
        "failure. It may be in a collective that collsafe cannot see, as in a replayed graph. "
        "If it was only busy, raise COLLSAFE_GRACE"
    )
    return fatal(roll, diagnoses, problem)


def stall(roll: Roll, late: Sequence[int], reason: str) -> Fatal:
    """The end of the job that blames ``late``, with one cause for each of their distinct stacks.

    ``reason`` follows the names of the ranks in the message, as in "made no progress for 30 min".
    """
    message = f"{name_ranks(late)} {reason}{_describe_activity(roll, late)}"
    stacks = {rank: _describe_stack(roll.answers.get(rank)) for rank in late}
    causes = []
    for camp in camps_by(stacks):
        cause = diagnosed(StallError, camp, roll.hosts, message, detail=stacks[camp[0]])
        causes.append(blame_handlers(cause, roll.handling(camp), roll.hosts))
    # Only the causes of ranks that are handling an exception have a hint. Those go first.
    causes.sort(key=lambda cause: not cause.hint)
    return fatal(roll, causes, "a rank is stuck")


def unmet(rank: int, host: str, operation: str, waited: float) -> Cause:
    """The cause of a stall whose late ranks cannot be asked. It names the waiting rank instead."""
    message = (
        f"rank {rank} waited {duration(waited)} in {operation}, "
        "which all ranks of that must come to"
    )
    return diagnosed(StallError, [rank], {rank: host}, message)


def notice(roll: Roll) -> str:
    """The line that is logged during a long wait: who waits for whom, and where that rank is."""
    late = roll.late
    places = {}
    for rank in late:
        answer = roll.answers.get(rank)
        places[rank] = "not answering" if answer is None else whereabouts(answer)
    where = list_places(fold_places(places))

    waiting = roll.answers.keys() - set(late)
    waited = duration(roll.idle)
    if waiting and late:
        verb = "has" if len(waiting) == 1 else "have"
        text = f"{name_ranks(waiting)} {verb} waited {waited} for {name_ranks(late)}"
    else:
        text = f"no rank has made progress for {waited}"
    if where:  # No rank is late if all of them wait at the end of a block.
        text += f" ({where})"

    handlers = find_handlers(roll.handling(late))
    if handlers is not None:
        text = f"{handlers.sentence}. Meanwhile {text}"
    if any(answer.worker for answer in roll.answers.values()):
        return text  # The places say it all.
    return text + _describe_activity(roll, late)


def _describe_activity(roll: Roll, late: Sequence[int]) -> str:
    """A sentence on whether the late ranks are at work, or "" unless all of them say the same.

    The sentence tells the user whether to give them more time, or to look for what holds them.
    """
    if not all(rank in roll.answers for rank in late):
        return ""
    answers = roll.answers_of(late)
    if answers and all(answer.worker for answer in answers):
        return f". Rank {answers[0].rank} is waiting for {answers[0].worker}"
    activities = {answer.is_working for answer in answers}
    if len(activities) != 1 or None in activities:
        return ""

    example = answers[0]
    at_site = ""
    if example.site and all(answer.site == example.site for answer in answers):
        at_site = f" at {example.site}"
    they_are = "It is" if len(late) == 1 else "They are"
    if example.is_working:
        return f". {they_are} still at work{at_site}, and may only be slow"
    return f". {they_are} standing still{at_site}"


def _describe_stack(answer: Answer | None) -> str:
    if answer is None:
        return (
            "No answer: the process is stopped or unreachable, or one of its threads holds the GIL."
        )
    return f"Stack (most recent call last):\n{answer.stack.rstrip()}"
