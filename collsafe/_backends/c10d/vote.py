"""The vote at a block's exit, and the numbers that a block may add up with it. It runs in the thread of the blocks."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..._protocol import sums, wire
from ..._protocol.messages import Audit
from ..._protocol.sums import Sums
from ..._protocol.tally import Standing
from ..base import Block
from . import tree
from .hub import MAX_ENCLOSURE, Message
from .store import StoreLost

if TYPE_CHECKING:
    from .team import StoreTeam

_HUB_WAIT = 1.0
"""After this long a follower asks the store itself, in case its hub was stopped before it could pass the news on."""


def cast(team: StoreTeam, ballot: int, block: Block) -> bool:
    """Whether the gate opened. If not, the event log decides."""
    meeting = team.member.meeting
    if team.keys is None:
        team.wait_until(lambda: team.keys is not None)
    keys, hub, number = team.keys, team.hub, meeting.number
    assert keys is not None

    def hear(seconds: float) -> bool:
        return hub.hear(number, team.strand.waker, seconds)

    standing = Standing.OPEN
    try:
        numbers = b"" if block.sums is None else wire.encode(block.sums)
        if hub.follows:
            if len(numbers) > MAX_ENCLOSURE:
                _contribute(team, {team.index: numbers})
                numbers = b""
            hub.send(Message(number, ballot, team.index, numbers))
            overdue = time.monotonic() + _HUB_WAIT
            if team.wait_until(lambda: meeting.shut or team.session.fatal or time.monotonic() > overdue, listen=hear):
                return True
        else:
            if hub.leads and not team.wait_until(lambda: meeting.shut, listen=hear):
                return False
            if numbers:
                _contribute(team, {each.place: each.enclosure for each in hub.heard} | {team.index: numbers})
            team.park(True)
            ballot += sum([each.ballot for each in hub.heard])
            standing = team.tally.after_ballot(team.store.add(keys.votes(number), ballot))
            if standing is Standing.PASSED:
                team.store.set(keys.gate(number), b"1", deleting=keys.of_meeting(number - 1))
    except (StoreLost, wire.MalformedRecord) as error:
        team.monitor.report_trouble(error)
    finally:
        team.park(False)
    if standing is Standing.UNEVEN:
        with team.session.lock:
            team.member.propose(Audit())
        return False
    opened = standing is Standing.PASSED or team.wait_until(lambda: meeting.shut, keys.gate(number))
    if opened and hub.leads and block.sums is None:
        hub.send(Message(number))
    return opened


def _contribute(team: StoreTeam, numbers: Mapping[int, bytes]) -> None:
    """``numbers`` are by place. They go in before the vote, so that the total is there once the last one is cast."""
    assert team.keys is not None
    team.park(True)
    total = team.keys.total(team.member.meeting.number)
    given = sorted(place for place, data in numbers.items() if data)
    for _, siblings in itertools.groupby(given, lambda place: place // tree.FAN_IN):
        own = [(tree.Node(0, place), numbers[place]) for place in siblings]
        data = own[0][1] if len(own) == 1 else _add_up(own)
        records = tree.Tree(total, team.ranks).climb(team.store, own[0][0].place, data, _add_up, len(own))
        if records is not None:
            team.store.set(total, _add_up(records))
            team.store.has(total)  # A vote through the hub could otherwise overtake it.


def _add_up(records: tree.Records) -> bytes:
    return wire.encode(sums.merge(wire.decode(data, Sums) for _, data in records))


def finish_sums(team: StoreTeam, block: Block, passed: bool) -> None:
    """Before the meeting counts as left, since the store's host waits for that and no longer."""
    assert team.keys is not None
    hub, number = team.hub, team.member.meeting.number
    total = team.keys.total(number)
    team.park(True)
    try:
        if passed:
            told = [each.enclosure for each in hub.heard if hub.follows and each.meeting == number and each.enclosure]
            (data,) = told or team.store.get([total])
            if hub.leads:
                hub.send(Message(number, enclosure=data if len(data) <= MAX_ENCLOSURE else b""))
            block.sums = wire.decode(data, Sums)
        else:
            team.store.delete(tree.Tree(total, team.ranks).keys_on_path(team.index))
    except (StoreLost, wire.MalformedRecord) as error:
        team.monitor.report_trouble(error)
        if passed:
            team.wait_until(lambda: False)
    finally:
        team.park(False)
