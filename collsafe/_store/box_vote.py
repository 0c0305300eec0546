"""The vote at a block's exit, for a team that has a ballot box (see ``ballot_box.py``).

It does what ``vote.py`` does on the store, and makes no request of the store.
"""

from __future__ import annotations

from collsafe._protocol import sums, wire
from collsafe._protocol.sums import Sums
from collsafe._protocol.tally import Standing
from collsafe._runtime.block import Block
from collsafe._runtime.team import Agreement
from collsafe._store.ballot_box import BallotBox
from collsafe._store.monitor import StoreMonitor
from collsafe._store.waiter import Waiter

__protected__ = True


class BoxVoter:
    """Casts one rank's ballots into its team's box, in the thread of the blocks."""

    def __init__(
        self, team: Agreement, monitor: StoreMonitor, box: BallotBox, waiter: Waiter
    ) -> None:
        self._team = team
        self._monitor = monitor
        self._box = box
        self._waiter = waiter
        self._place = team.ranks.index(team.rank)

    def cast(self, share: int, block: Block) -> bool:
        """Vote, and return whether the vote has passed. If not, the event log decides."""
        team = self._team
        block_exit = team.machine.exit
        if not self._monitor.is_serving:
            # No failure could be agreed on any more. The monitor ends the job at this wait.
            return False
        if block.sums is not None and not block.is_rare:
            try:
                self._box.put_numbers(block_exit.number, self._place, wire.encode(block.sums))
            except wire.MalformedRecord as error:
                self._monitor.report_trouble(error)
                return False

        standing = self._box.cast(block_exit.number, share)
        if standing is Standing.PASSED:
            return True
        if standing is Standing.OPEN and self._box.watch(block_exit.number):
            return True
        with team.job.lock:
            team.machine.voted(standing)
        return self._waiter.until(lambda: block_exit.gate is Standing.SHUT, self.hear_gate)

    def hear_gate(self, seconds: float) -> bool:
        """Return whether the current exit's vote has passed, after at most ``seconds``."""
        team = self._team
        exit_number = team.machine.exit.number
        if self._waiter.is_in_vain:
            # This rank is about to raise, so its ballot must not let a later voter pass.
            return self._box.object(exit_number) is Standing.PASSED
        self._box.sleep(team.thread.waker, seconds)
        return self._box.standing(exit_number) is Standing.PASSED

    def finish_sums(self, block: Block, passed: bool) -> None:
        """If the block has passed, replace its numbers with the total."""
        if passed:
            records = self._box.numbers(self._team.machine.exit.number)
            block.sums = sums.merge(wire.decode(record, Sums) for record in records)

    def tidy_after_failure(self) -> None:
        """Drop old ballots, as the last voter of a vote does. Call it before the exit is left."""
        self._box.empty_after(self._team.machine.exit.number)
