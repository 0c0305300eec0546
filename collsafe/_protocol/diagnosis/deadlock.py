"""Find ranks that wait for each other, and decide whether failing a block can release them."""

from __future__ import annotations

import dataclasses

from collsafe._protocol import hints
from collsafe._protocol.blame import blame_handlers, diagnosed
from collsafe._protocol.diagnosis import stalls, unused
from collsafe._protocol.diagnosis.lost_ranks import desertion
from collsafe._protocol.diagnosis.roll import Roll, fatal, whereabouts
from collsafe._protocol.diagnosis.wait_graph import WaitGraph
from collsafe._protocol.messages import Alarm, Answer, Cause, Fatal, State
from collsafe._protocol.op_table import side_by_side
from collsafe._protocol.ops import NEW_GROUP, Channel
from collsafe._protocol.text import name_ranks
from collsafe.errors import DivergenceError

_MAX_TABLES = 3


def deadlocked(roll: Roll, timeout: float) -> Alarm | Fatal | None:
    """What follows if some ranks can never move, or None if the answers do not prove that.

    If all ranks are inside a block, the result is an ``Alarm``: the block fails, and stand-ins
    release the ranks. Otherwise the job ends. A thread that might yet release them has until the
    ``timeout`` to do so.
    """
    # During a recovery, a thread's operation would be refused.
    finding = _judge(roll, counts_on_threads=not roll.is_recovering)
    if finding is not None or roll.idle < timeout:
        return finding
    cause = _suspected_cause(roll)
    if cause is None:
        return None
    # No block is failed, since the thread's call could still come and meet a stand-in.
    message = f"{cause.message}. {stalls.threads_in_vain(roll, timeout)}"
    cause = dataclasses.replace(cause, message=message)
    return fatal(roll, [cause], "the ranks wait for each other")


def suspicion(roll: Roll) -> stalls.Suspicion | None:
    """What to log if only other threads of the program can end the ranks' waits."""
    cause = _suspected_cause(roll)
    return None if cause is None else stalls.suspicion(roll, cause)


def _suspected_cause(roll: Roll) -> Cause | None:
    """The deadlock that there is unless another thread of the program makes a call."""
    if not any(answer.threads for answer in roll.answers.values()):
        return None
    finding = _judge(roll, counts_on_threads=False)
    if isinstance(finding, Fatal):
        return finding.verdict.causes[0]
    return None if finding is None else finding.causes[0]


def _judge(roll: Roll, counts_on_threads: bool) -> Alarm | Fatal | None:
    waits = WaitGraph(roll.team, roll.answers, roll.took)
    stuck = waits.stuck(counts_on_threads)
    waiting = {rank for rank in stuck if roll.answers[rank].state is not State.LEFT}
    if not waiting:
        return None
    waiting_answers = roll.answers_of(waiting)

    needed = {rank for answer in waiting_answers for rank in waits.needs(answer)}
    farewells = roll.answers_of(sorted(needed & (stuck - waiting)))
    if farewells:
        # A rank that died of a broken connection is a victim, so it is blamed only if no other
        # needed rank has left.
        culprits = [farewell for farewell in farewells if farewell.broken is None]
        return desertion(roll, culprits or farewells, waiting_answers)

    if all(answer.frozen for answer in waiting_answers):
        return None  # Catch-up is about to release them.
    if any(answer.broken for answer in waiting_answers):
        return None  # A rank whose connection broke has given up its wait. ``stalls`` judges that.

    cause = _explain(roll, waits, waiting)
    depth = _common_depth(roll)
    is_recovering = any(answer.frozen for answer in roll.answers.values())
    if depth > 0 and not is_recovering:
        return Alarm(depth, (cause,))
    return fatal(roll, [cause], "the ranks wait for each other")


def _common_depth(roll: Roll) -> int:
    """The depth of the innermost block that the whole team is known to be in, or 0."""
    depths = []
    for rank in roll.team:
        answer = roll.answers.get(rank)
        if answer is None or answer.exit_number != roll.own.exit_number:
            return 0
        depths.append(len(answer.path))
    return min(depths)


def _explain(roll: Roll, waits: WaitGraph, waiting: set[int]) -> Cause:
    """The cause of a deadlock, told from one rank's side. The ranks that it needs are blamed.

    The rank chosen is the lowest that is blocked in an operation, or else the lowest that waits.
    """
    answers = roll.answers_of(sorted(waiting))
    blocked = [answer for answer in answers if answer.state is State.BLOCKED]
    example = blocked[0] if blocked else answers[0]
    place = whereabouts(example)

    absent = sorted(waits.needs(example) & waiting)
    not_blamed = (waiting - set(absent)) | {example.rank}
    alike = [rank for rank in not_blamed if whereabouts(roll.answers[rank]) == place]
    verb = "is" if len(alike) == 1 else "are"
    omission = "never issued" if blocked else "never reached"
    message = f"{name_ranks(alike)} {verb} {place}, which {name_ranks(absent)} {omission}"

    hint = hints.for_places(roll.answers_of(alike), roll.answers_of(absent))
    if any(channel.backend == NEW_GROUP for answer in blocked for channel, _ in answer.blocked_on):
        hint = hints.MAKE_EVERY_GROUP
    cause = diagnosed(DivergenceError, absent, roll.hosts, message, _tables(waits, blocked), hint)
    return blame_handlers(unused.blame(cause, roll), roll.handling(waiting), roll.hosts)


def _tables(waits: WaitGraph, blocked: list[Answer]) -> str:
    """A table of operations for each of the first few channels on which ranks are blocked."""
    positions: dict[Channel, int] = {}
    for answer in blocked:
        if answer.blocked_on:
            channel, position = answer.blocked_on[0]
            positions[channel] = position
    shown = list(positions)[:_MAX_TABLES]
    return "\n\n".join(
        side_by_side(waits.lineups[channel], positions[channel]) for channel in shown
    )
