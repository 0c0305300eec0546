"""The vote at a block's exit, and the numbers that a block may add up with it. It runs in the thread of the blocks."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..._protocol import wire
from ..._protocol.messages import Audit
from ..._protocol.sums import Sums
from ..._protocol.tally import Standing
from ..base import Block
from . import tree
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
        if block.sums is not None:
            team.park(True)
            _contribute(team, number, block.sums)
        if hub.follows:
            hub.send(number, ballot)
            overdue = time.monotonic() + _HUB_WAIT
            if team.wait_until(lambda: meeting.shut or team.session.fatal or time.monotonic() > overdue, listen=hear):
                return True
        else:
            if hub.leads and not team.wait_until(lambda: meeting.shut, listen=hear):
                return False
            team.park(True)
            standing = team.tally.after_ballot(team.store.add(keys.votes(number), ballot + hub.total))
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
    if opened and hub.leads:
        hub.send(number)
    return opened


def _contribute(team: StoreTeam, number: int, own: Sums) -> None:
    """Before the vote, so that the total is in place by the time that the last one is cast."""
    assert team.keys is not None
    total = team.keys.total(number)
    records = tree.Tree(total, team.ranks).climb(team.store, team.index, wire.encode(own), tree.add_up)
    if records is not None:
        team.store.set(total, wire.encode(tree.add_up(records)))
        team.store.has(total)  # A vote through the hub could otherwise overtake it.


def finish_sums(team: StoreTeam, block: Block, passed: bool) -> None:
    """Before the meeting counts as left, since the store's host waits for that and no longer."""
    assert team.keys is not None
    total = team.keys.total(team.member.meeting.number)
    team.park(True)
    try:
        if passed:
            block.sums = wire.decode(team.store.get([total])[0], Sums)
        else:
            team.store.delete(tree.Tree(total, team.ranks).keys_on_path(team.index))
    except (StoreLost, wire.MalformedRecord) as error:
        team.monitor.report_trouble(error)
        if passed:
            team.wait_until(lambda: False)
    finally:
        team.park(False)
