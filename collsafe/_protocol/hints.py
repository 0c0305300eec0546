"""The line that ends an error's report with what to do.

There is a hint only where the evidence shows one of a few common mistakes. Otherwise each function
returns "", which in ``Cause.hint`` also means that there is no hint.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from collsafe._protocol.messages import Answer, Source, State, Statement
from collsafe._protocol.ops import Op, signature
from collsafe._protocol.text import name_ranks

# The values of ``Statement.kind``.
FOR_ONE_RANK = "for one rank"
"""An ``if`` that seems to test the rank."""
LOOP = "loop"
TRY = "try"
"""A ``try`` that may swallow an exception."""

# The values in ``Statement.ways``: how a rank may come to the end of a loop before the others.
DATA = "data"
STOP = "stop"
SKIP = "skip"
BRANCH = "branch"

AGREE = "put the step in `with collsafe.agreed(model):`, so that every rank gets the exception"
BE_STRICT = (
    "run it again with COLLSAFE_STRICT=1 or `collsafe run --strict`, "
    "which compares each call beforehand"
)
MAKE_EVERY_GROUP = (
    "make every call of new_group on every rank, with the same ranks and in the same order, "
    "even on ranks that are no members"
)
GROUP_FOR_EACH_THREAD = (
    "give each thread a process group of its own, "
    'as in dcp.async_save(..., process_group=group) after group = dist.new_group(backend="gloo")'
)


class _WayOut(NamedTuple):
    """What a rank did to leave a loop early, and what the user can do about that."""

    deed: str
    cure: str


_WAYS_OUT = {
    DATA: _WayOut(
        deed="ran out of data",
        cure="loop over collsafe.together(loader), which ends at one step on all ranks",
    ),
    STOP: _WayOut(
        deed="stopped early on its own",
        cure="decide on all ranks, as in `if collsafe.any_rank(stop): break`",
    ),
    SKIP: _WayOut(
        deed="caught an exception or left out a step",
        cure="skip on all ranks with collsafe.agreed(model, skip=...)",
    ),
    BRANCH: _WayOut(
        deed="did not take the branch with this call",
        cure="decide on all ranks, as in `if collsafe.any_rank(condition):`",
    ),
}


# From what the ranks issued


def for_calls(earlier: Sequence[Op], ops: Mapping[int, Op]) -> str:
    """The hint for ranks that issued different collectives in a model's forward or backward pass.

    ``ops`` are those collectives, by rank. ``earlier`` are the operations that all of those ranks
    had issued before.
    """
    if not all(op.purpose.modules or op.in_backward for op in ops.values()):
        return ""
    restarted = [rank for rank, op in ops.items() if _begins_new_forward(earlier, op)]
    if 0 < len(restarted) < len(ops):
        return (
            f"{name_ranks(restarted)} began a new forward pass in the midst of a step. "
            f"If that was after catching an exception, {AGREE}"
        )
    purposes = {op.purpose.key for op in ops.values() if op.purpose.key}
    if len(purposes) > 1:
        return (
            "the ranks took different branches of a sharded model. Run each sharded module on "
            "every rank, on an empty or dummy input if need be, or shard the module around the "
            "branch as one unit"
        )
    return ""


def _begins_new_forward(earlier: Sequence[Op], op: Op) -> bool:
    """Whether ``op`` begins a forward pass at a point where none has begun before.

    Two things must hold: ``op`` opened a forward pass when it first appeared in ``earlier``, and it
    has never before come after the operation that it follows now.
    """
    repeats = [index for index, old_op in enumerate(earlier) if _is_same_call(old_op, op)]
    if not repeats or not _is_in_forward(op):
        return False
    first = repeats[0]
    if first > 0 and _is_in_forward(earlier[first - 1]):
        return False
    predecessors = [earlier[index - 1] for index in repeats if index > 0]
    return not any(_is_same_call(predecessor, earlier[-1]) for predecessor in predecessors)


def _is_same_call(op: Op, other: Op) -> bool:
    return (
        signature(op.call) == signature(other.call)
        and op.purpose == other.purpose
        and op.in_backward == other.in_backward
    )


def _is_in_forward(op: Op) -> bool:
    return bool(op.purpose.modules) and not op.in_backward


# From where the ranks are in the user's code


class _Sides(NamedTuple):
    """Two groups of ranks, taken to be those that make a call and those that have missed it."""

    callers: Collection[Answer]
    others: Collection[Answer]


def for_places(waiting: Collection[Answer], absent: Collection[Answer]) -> str:
    """The hint for ranks that wait for ``absent`` ones, which are blocked elsewhere or have left.

    When both wait, either may be the side that went wrong, so each rule is tried both ways round.
    """
    if not waiting or not absent:
        return ""
    candidates = [
        sides
        for sides in (_Sides(waiting, absent), _Sides(absent, waiting))
        if all(answer.source for answer in sides.callers)
    ]
    # Ranks that have missed a call are more likely at a later line than at an earlier one, so try
    # that case first.
    candidates.sort(key=_others_are_further_up)
    for rule in (_call_for_one_rank, _loop_left_early, _exception_swallowed):
        for sides in candidates:
            hint = rule(sides)
            if hint:
                return hint
    return ""


def _call_for_one_rank(sides: _Sides) -> str:
    """The hint for a collective under a test such as ``if rank == 0``."""
    conditions = _only_around_callers(sides, FOR_ONE_RANK)
    if not conditions:
        return ""
    if _others_have_made_call(sides) and _is_in_calling_function(conditions[-1], sides):
        return ""  # The others have passed this test before, so it does not keep them out.
    channels = [channel for answer in sides.callers for channel, _ in answer.blocked_on]
    if any(channel.point_to_point for channel in channels):
        return ""  # A send or a receive is meant for one rank.
    who = name_ranks(answer.rank for answer in sides.callers)
    return (
        f"the `if` at {conditions[-1].site} lets only {who} make this call. "
        "It holds a collective, so make it on every rank"
    )


def _others_have_made_call(sides: _Sides) -> bool:
    sites = {answer.site for answer in sides.callers}
    pages_of_others = [page for answer in sides.others for page in answer.pages]
    return any(op.site in sites for page in pages_of_others for op in page.ops)


def _is_in_calling_function(statement: Statement, sides: _Sides) -> bool:
    """Whether the statement and the call are in one function, so that no other way leads there."""
    function, line = _first_source(sides.callers).lines[-1]
    filename, _, first_line = function.rpartition(":")
    if f"{filename}:{line}" != next(iter(sides.callers)).site:
        return False  # The call is inside a model.
    statements_file, _, statements_line = statement.site.rpartition(":")
    return statements_file == filename and int(first_line) <= int(statements_line) <= line


def _loop_left_early(sides: _Sides) -> str:
    """The hint for a loop that the others have left, while the callers are still in it."""
    loops = _only_around_callers(sides, LOOP)
    if not loops:
        return ""
    # Ranks at an earlier line have not reached the loop yet, unless an outer loop has brought them
    # round again.
    if _others_are_further_up(sides) and not _share_a_loop(sides):
        return ""
    possible = {way for loop in loops for way in loop.ways}
    ways_out = [way_out for way, way_out in _WAYS_OUT.items() if way in possible]
    if not ways_out:
        return ""

    who = name_ranks(answer.rank for answer in sides.others)
    site = loops[0].site
    if len(ways_out) == 1:
        return f"{who} {ways_out[0].deed} in the loop at {site}, so {ways_out[0].cure}"
    advice = ". ".join(f"If it {way_out.deed}, {way_out.cure}" for way_out in ways_out)
    return f"{who} left the loop at {site} before the others. {advice}"


def _exception_swallowed(sides: _Sides) -> str:
    """The hint for a ``try`` that the others have got past, while the callers wait inside it."""
    tries = _only_around_callers(sides, TRY)
    if not tries or _others_are_further_up(sides):
        return ""
    who = name_ranks(answer.rank for answer in sides.others)
    return (
        f"{who} got past the `try` at {tries[-1].site} without this call. "
        f"If it caught an exception there, {AGREE}"
    )


def _only_around_callers(sides: _Sides, statement_kind: str) -> list[Statement]:
    """The statements of one kind around all callers and none of the others, outermost first."""
    if not all(_has_known_place(answer) for answer in sides.others):
        return []
    return [
        statement
        for statement in _first_source(sides.callers).inside
        if statement.kind == statement_kind
        and all(_is_inside(answer, statement) for answer in sides.callers)
        and not any(_is_inside(answer, statement) for answer in sides.others)
    ]


def _has_known_place(answer: Answer) -> bool:
    """Whether the rank says where it is, or has come to the end of its program with no error."""
    has_finished = answer.state is State.LEFT and not answer.causes
    return answer.source is not None or has_finished


def _is_inside(answer: Answer, statement: Statement) -> bool:
    return answer.source is not None and statement in answer.source.inside


def _share_a_loop(sides: _Sides) -> bool:
    """Whether some loop is around both sides."""
    around_callers = _first_source(sides.callers).inside
    around_others = _first_source(sides.others).inside
    return any(
        statement.kind == LOOP and statement in around_others for statement in around_callers
    )


def _others_are_further_up(sides: _Sides) -> bool:
    """Whether the others are at an earlier line than the callers, where their stacks part."""
    callers_stack = _first_source(sides.callers).lines
    others_stack = _first_source(sides.others).lines
    for callers_frame, others_frame in zip(callers_stack, others_stack, strict=False):
        if callers_frame != others_frame:
            callers_function, callers_line = callers_frame
            others_function, others_line = others_frame
            return callers_function == others_function and others_line < callers_line
    return False


def _first_source(answers: Collection[Answer]) -> Source:
    """The place of the first of these ranks in the user's code, which stands for all of them."""
    return next(iter(answers)).source or Source()
