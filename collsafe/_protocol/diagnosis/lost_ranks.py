"""Findings about ranks that are no longer there.

A rank that is *lost* has died without a word: a neighbour sees that its process is gone, or its
connection was closed. A rank that has *left* exited in an orderly way, and gave a farewell. Neither
ends the job until another rank needs it.
"""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from collsafe._protocol import hints
from collsafe._protocol.blame import blame_handlers, diagnosed
from collsafe._protocol.camps import camps_by
from collsafe._protocol.diagnosis.mismatches import find_crossings
from collsafe._protocol.diagnosis.roll import Roll, fatal
from collsafe._protocol.diagnosis.wait_graph import WaitGraph
from collsafe._protocol.ledger import Page
from collsafe._protocol.lineup import line_up
from collsafe._protocol.messages import Answer, Cause, Fatal, State
from collsafe._protocol.op_table import side_by_side
from collsafe._protocol.ops import shared_specs
from collsafe._protocol.text import first_line, name_ranks
from collsafe.errors import DivergenceError, RankLostError

_SIZE_MISMATCH_HINT = (
    "if its output ends in gloo::EnforceNotMet, the ranks gave one collective tensors of "
    f"different sizes. To see both calls, {hints.BE_STRICT}"
)


class _Evidence(NamedTuple):
    """What is shown with a loss: a table of the last operations, and a hint. Either may be ""."""

    table: str = ""
    hint: str = ""


# Ranks that are lost


def lost(
    ranks: Iterable[int], hosts: Mapping[int, str], evidence: str, detail: str = "", hint: str = ""
) -> Cause:
    """The cause saying that ``ranks`` are lost. ``evidence`` is a clause on how that is known."""
    ordered = sorted(ranks)
    who = name_ranks(ordered)
    if len(ordered) == 1 and hosts.get(ordered[0]):
        who += f" on {hosts[ordered[0]]}"
    return diagnosed(RankLostError, ordered, hosts, f"lost {who}: {evidence}", detail, hint)


def needed_losses(roll: Roll) -> Fatal | None:
    """Return what ``losses`` does, but only once some rank needs a rank that is lost."""
    missing = _gone(roll) | _cut_off(roll)
    if not missing:
        return None
    waits = WaitGraph(roll.team, roll.answers, took=0)
    for answer in roll.staying.values():
        # A rank inside a block needs the whole team at the exit.
        if answer.path or answer.broken or waits.needs(answer) & missing:
            return losses(roll)
        if any(answer.has_partner(rank) for rank in missing):
            return losses(roll)
    return None


def losses(roll: Roll) -> Fatal | None:
    """The end of the job if any rank is lost, with a cause for each way in which ranks went."""
    gone = _gone(roll)
    cut_off = _cut_off(roll)
    missing = gone | cut_off
    if not missing:
        return None
    statuses = {
        rank: status for answer in roll.answers.values() for rank, status in answer.statuses
    }
    table, hint = _last_calls(roll, missing, {statuses.get(rank) for rank in missing})

    # Operations that do not match may be what killed the rank, so they come first.
    causes = [crossing.cause for crossing in find_crossings(roll)][:1]
    for ranks in camps_by({rank: statuses.get(rank) for rank in gone}):
        evidence = f"the process is gone ({describe_status(statuses.get(ranks[0]))})"
        causes.append(lost(ranks, roll.hosts, evidence, table, hint))
        table = ""  # It is shown once.
    if cut_off:
        evidence = "the connection was closed, and no answer comes"
        causes.append(lost(cut_off, roll.hosts, evidence, table, hint))
    return fatal(roll, causes, "a rank is gone")


def _gone(roll: Roll) -> set[int]:
    """The silent ranks whose process is known to be gone."""
    reported = {rank for answer in roll.answers.values() for rank in answer.gone}
    return reported - roll.answers.keys()


def _cut_off(roll: Roll) -> set[int]:
    """The silent ranks whose connection was closed, but whose process is not known to be gone."""
    return set(roll.disconnected) - _gone(roll) - roll.answers.keys()


def describe_status(status: int | None) -> str:
    """How a process ended, given its exit code, its negated signal, or None if that is unknown."""
    if status is None:
        return "it crashed, was killed, or ran out of host memory"
    if status == -signal.SIGKILL:
        return "it was killed by SIGKILL, as when the host runs out of memory"
    if status > 0:
        return f"it exited with status {status}"
    try:
        return f"it died of {signal.Signals(-status).name}"
    except ValueError:
        return f"it died of signal {-status}"


def _last_calls(roll: Roll, missing: set[int], statuses: set[int | None]) -> _Evidence:
    """The evidence around the caller's latest operation with one of the ``missing`` ranks."""
    last_words = [roll.earlier[rank] for rank in missing & roll.earlier.keys()]
    abreast = roll.abreast
    abreast += [answer for answer in last_words if answer.exit_number == roll.own.exit_number]
    lineups = line_up(roll.team, abreast)
    pages = [
        page
        for page in roll.own.pages
        if page.ops and missing.intersection(lineups[page.channel].members)
    ]
    if not pages:
        return _Evidence()
    latest = max(pages, key=lambda page: page.ops[-1].order)
    table = side_by_side(lineups[latest.channel], latest.count - 1, silent=missing)
    if _may_have_died_of_sizes(roll.own, latest, statuses):
        return _Evidence(table, _SIZE_MISMATCH_HINT)
    return _Evidence(table)


def _may_have_died_of_sizes(caller: Answer, page: Page, statuses: set[int | None]) -> bool:
    """Whether tensors of different sizes in the page's last operation could explain the loss.

    Gloo aborts a process that is sent more than it expects. Where the program has a handler of its
    own for that, the abort is not held up, and the rank cannot report the mismatch.
    """
    if page.channel.backend != "gloo":
        return False
    if caller.is_strict or not shared_specs(page.ops[-1].call):
        return False  # The sizes were compared beforehand, or need not be equal.
    return -signal.SIGABRT in statuses


# Ranks that have left


def departed(farewell: Answer, waiting: Collection[Answer]) -> Cause:
    """The cause when the ranks in ``waiting`` still need a rank that has left."""
    rank = farewell.rank
    hosts = {rank: farewell.host}
    if farewell.causes:
        error = farewell.causes[0]
        evidence = f"it exited on an uncaught {error.type_name}: {first_line(error.message)}"
        return lost([rank], hosts, evidence, detail=error.traceback)

    who = name_ranks(answer.rank for answer in waiting)
    message = (
        f"rank {rank} finished the program or destroyed its process group, leaving {who} waiting"
    )
    hint = hints.for_places(waiting, [farewell])
    return blame_handlers(
        diagnosed(DivergenceError, [rank], hosts, message, hint=hint),
        handling={answer.rank: answer.handling for answer in waiting},
        hosts={answer.rank: answer.host for answer in waiting},
    )


def desertion(roll: Roll, farewells: Iterable[Answer], waiting: Collection[Answer]) -> Fatal:
    """The end of the job, since the ranks in ``waiting`` need the ranks that gave ``farewells``."""
    causes = [departed(farewell, waiting) for farewell in farewells]
    return fatal(roll.without_farewells(), causes, "a rank has exited")


def deserted_device(roll: Roll) -> Fatal | None:
    """The end of the job if a device waits for a rank that has left.

    That wait can never end, whatever the device's host is doing meanwhile.
    """
    farewells = [answer for answer in roll.answers.values() if answer.state is State.LEFT]
    if not farewells:
        return None
    waits = WaitGraph(roll.team, roll.answers, roll.took)
    held = [
        answer for answer in roll.staying.values() if answer.on_device and waits.has_lasted(answer)
    ]
    for farewell in farewells:
        waiting = []
        if farewell.causes:
            # A rank that exits on an error does not wait for its own device, so even what it has
            # issued may never run.
            waiting = [answer for answer in held if answer.has_partner(farewell.rank)]
        if not waiting:
            waiting = [answer for answer in held if farewell.rank in waits.needs(answer)]
        if waiting:
            return desertion(roll, [farewell], waiting)
    return None
