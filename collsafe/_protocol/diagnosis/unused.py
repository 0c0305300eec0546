"""Explain a divergence by a parameter that got no gradient on some ranks.

DDP sums a bucket of gradients once it has them all. A rank whose loss leaves a parameter out never
begins that sum, and goes on to its next collective, while its peers wait in their backward pass.

To find such parameters takes a search of the heap, so a rank does that only for a *deep* roll call.
"""

from __future__ import annotations

import dataclasses

from collsafe._protocol import hints
from collsafe._protocol.diagnosis.roll import Roll, awaited_ops
from collsafe._protocol.messages import Answer, Cause, State
from collsafe._protocol.text import MAX_MESSAGE, clip, name_ranks

_MAX_PARAMETERS_NAMED = 4
_HINT = (
    "have every parameter take part in the loss on every rank, if need be with a weight of 0, "
    "or pass find_unused_parameters=True to DistributedDataParallel"
)


def is_possible(roll: Roll) -> bool:
    """Whether a deep call is worth its time: some ranks wait in backward, and others elsewhere."""
    answers = list(roll.staying.values())
    if len(answers) < len(roll.team) or roll.is_recovering:
        return False
    if any(answer.broken is not None for answer in answers):
        return False
    waiting = [answer for answer in answers if answer.state is not State.RUNNING]
    return len({_waits_in_backward(answer) for answer in waiting}) == 2


def blame(cause: Cause, roll: Roll) -> Cause:
    """Put unused parameters in front of the diagnosis ``cause``, if ranks wait for them."""
    lacking = [answer for _, answer in sorted(roll.answers.items()) if answer.unused]
    waiting = [answer for answer in roll.answers.values() if _waits_in_backward(answer)]
    if not lacking or not waiting:
        return cause

    names = lacking[0].unused
    ranks = tuple(answer.rank for answer in lacking if answer.unused == names)
    parameters = ", ".join(f"`{name}`" for name in names[:_MAX_PARAMETERS_NAMED])
    if len(names) > _MAX_PARAMETERS_NAMED:
        parameters += " and more"
    at_site = f" at {waiting[0].site}" if waiting[0].site else ""
    message = (
        f"{parameters} got no gradient on {name_ranks(ranks)}, so DDP did not finish there the "
        f"backward pass{at_site}. Then {cause.message}"
    )
    return dataclasses.replace(
        cause,
        ranks=ranks,
        hosts=tuple(roll.hosts.get(rank, "") for rank in ranks),
        message=clip(message, MAX_MESSAGE),
        hint=_hint(lacking[0], waiting[0]),
    )


def _hint(lacking: Answer, waiting: Answer) -> str:
    """A backward pass that raises halfway leaves the same traces as a parameter that is unused."""
    around_backward = waiting.source.inside if waiting.source else ()
    tries = [statement for statement in around_backward if statement.kind == hints.TRY]
    if not tries:
        return _HINT
    return (
        f"if rank {lacking.rank} caught an exception in the `try` at {tries[-1].site}, "
        f"{hints.AGREE}. If not, {_HINT}"
    )


def _waits_in_backward(answer: Answer) -> bool:
    # A sharded model's collectives have a key, and those of DDP have none.
    return any(op.in_backward and not op.purpose.key for op in awaited_ops(answer))
