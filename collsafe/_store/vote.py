"""The vote at a block's exit, and the numbers that a block may add up with it.

The vote runs in the thread of the blocks. Each rank adds its ballot to a counter in the store,
either itself or through its host's relay (see ``host_relay.py``). The rank whose ballot completes a
vote that passes sets the gate, for which all the others wait. If the gate does not open, the event
log decides the exit. A team on one host votes without the store (see ``box_vote.py``).

A block's numbers go into a tree before the ballot is cast. So their total is in the store by the
time that the gate opens.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from collsafe._protocol import sums, timing, wire
from collsafe._protocol.machine import BlockExit
from collsafe._protocol.sums import Sums
from collsafe._protocol.tally import Standing
from collsafe._runtime.block import Block
from collsafe._runtime.team import Agreement
from collsafe._store import tree
from collsafe._store.access import StoreAccess
from collsafe._store.client import Store, StoreLost
from collsafe._store.host_relay import MAX_ENCLOSURE_BYTES, Message
from collsafe._store.keys import Keys
from collsafe._store.monitor import StoreMonitor
from collsafe._store.waiter import Waiter

__protected__ = True


class Voter:
    """Casts one rank's ballots for one team.

    It hands a lost store or a malformed record to the monitor, which ends the job.
    """

    def __init__(
        self, team: Agreement, monitor: StoreMonitor, access: StoreAccess, waiter: Waiter
    ) -> None:
        self._team = team
        self._monitor = monitor
        self._access = access
        self._waiter = waiter
        self._place = team.ranks.index(team.rank)
        self._store: Store | None = None

    @property
    def store(self) -> Store:
        """A connection of the thread's own, so that a healthy vote needs no other thread."""
        if self._store is None:
            self._store = self._access.connect(self._team.thread.waker, self._patience)
        return self._store

    def _patience(self) -> None:
        # The monitor ends the job if the store stays silent for too long. Until then, even a
        # late reply is needed: the peers may have passed, and have the total of the numbers.
        job = self._team.job
        if job.state.ended and not job.is_settling:
            raise StoreLost("no reply")

    def close(self) -> None:
        """Close the connection. The next request makes a new one."""
        store = self._store
        self._store = None
        if store is not None:
            store.close()

    def await_keys(self) -> Keys:
        """Wait until the team has formed, and return its keys."""
        while self._monitor.keys is None:
            self._waiter.until(lambda: self._monitor.keys)
        return self._monitor.keys

    # The vote. Every block takes this path, so ``await_keys`` is called only if it has to wait.

    def cast(self, share: int, block: Block) -> bool:
        """Vote, and return whether the gate has opened. If not, the event log decides.

        ``share`` is this rank's term of a checksum that cancels if all ledgers match.
        """
        team = self._team
        monitor = self._monitor
        keys = monitor.keys or self.await_keys()
        relay = monitor.relay
        block_exit = team.machine.exit
        ballot = monitor.tally.ballot(share)

        if relay.leads:
            # Only an alarm ends this wait, and an audit must not: the followers are still coming,
            # and their numbers must go in.
            hear_followers = functools.partial(relay.hear, block_exit.number, team.thread.waker)
            if not self._waiter.until(lambda: block_exit.level, hear_followers):
                return False

        standing = Standing.OPEN
        team.thread.parked_at = team.machine  # The store may be slow to reply.
        try:
            numbers = b""
            if block.sums is not None and not block.is_rare:
                numbers = wire.encode(block.sums)
            if relay.follows:
                self._send_to_relay(block_exit.number, ballot, numbers)
            else:
                if numbers:
                    by_place = {message.place: message.enclosure for message in relay.heard}
                    by_place[self._place] = numbers
                    self._contribute(by_place)
                for message in relay.heard:
                    ballot += message.ballot
                gate = keys.gate(block_exit.number)
                count = self.store.add(keys.votes(block_exit.number), ballot, then_awaits=gate)
                standing = Standing.UNKNOWN if count is None else monitor.tally.standing(count)
                if standing is Standing.PASSED:
                    # All ranks have come to this exit, so none needs the previous exit's keys.
                    self.store.set(gate, b"1", deleting=keys.of_exit(block_exit.number - 1))
        except (StoreLost, wire.MalformedRecord) as error:
            monitor.report_trouble(error)
        finally:
            team.thread.parked_at = None

        if standing is not Standing.PASSED and not self._await_gate(block_exit, standing):
            return False
        # If there is a total, the followers get this news together with it, from ``finish_sums``.
        if relay.leads and (block.sums is None or block.is_rare):
            relay.send(Message(block_exit.number))
        return True

    def _send_to_relay(self, exit_number: int, ballot: int, numbers: bytes) -> None:
        """Give this rank's ballot to the relay, with its numbers if they fit into the message."""
        if len(numbers) > MAX_ENCLOSURE_BYTES:
            self._contribute({self._place: numbers})
            numbers = b""
        self._monitor.relay.send(Message(exit_number, ballot, self._place, numbers))

    def _await_gate(self, block_exit: BlockExit, standing: Standing) -> bool:
        """Return whether the gate opens, after a ballot that did not complete a passing vote."""
        team = self._team
        job = team.job
        relay = self._monitor.relay
        with job.lock:
            team.machine.voted(standing)
        if standing is Standing.UNKNOWN:
            self._monitor.waker.wake()  # The monitor has to call for an audit.

        if relay.follows:
            # The relay may have been stopped, so after a while a follower asks the store itself.
            deadline = job.system.now() + timing.RELAY_WAIT

            def is_futile() -> bool:
                is_shut = block_exit.gate is Standing.SHUT
                return is_shut or job.state.ended or job.system.now() > deadline

            hear_relay = functools.partial(relay.hear, block_exit.number, team.thread.waker)
            if self._waiter.until(is_futile, hear_relay):
                return True
        return self._waiter.until(lambda: block_exit.gate is Standing.SHUT, self.hear_gate)

    def hear_gate(self, seconds: float) -> bool:
        """Return whether the current exit's gate is open, after at most ``seconds``."""
        try:
            store = self.store
            keys = self._monitor.keys or self.await_keys()
            return store.wait(keys.gate(self._team.machine.exit.number), seconds)
        except StoreLost as error:
            self._monitor.report_trouble(error)
            self._team.thread.waker.wait(seconds)  # Otherwise the caller's loop would spin.
            return False

    def tidy_after_failure(self) -> None:
        """Read the ballots that have come to the relay in vain."""
        self._monitor.relay.drain()

    # The numbers

    def _contribute(self, numbers: Mapping[int, bytes]) -> None:
        """Put the numbers of some ranks into the tree. The last rank to do so writes the total.

        ``numbers`` is keyed by each rank's index in the team. An empty value stands for a follower
        whose numbers did not fit into its message, and which has put them into the tree itself.
        """
        total_key = self.await_keys().total(self._team.machine.exit.number)
        sums_tree = tree.Tree(total_key, self._team.ranks)
        places = sorted(place for place, data in numbers.items() if data)
        # Leaves with one parent are added up here, and go into the tree as one record.
        for _, siblings in itertools.groupby(places, lambda place: place // tree.FAN_IN):
            leaves = {tree.Node(tree.LEAF_LEVEL, place): numbers[place] for place in siblings}
            first = min(leaves)
            data = leaves[first] if len(leaves) == 1 else _add_up(leaves)
            records = sums_tree.climb(
                self.store, first.place, data, _add_up, speaks_for=len(leaves)
            )
            if records is not None:
                self.store.set(total_key, _add_up(records))
                # Wait for a reply. A ballot through the relay could otherwise overtake the write.
                self.store.has(total_key)

    def finish_sums(self, block: Block, passed: bool) -> None:
        """Replace the block's numbers with the total, or after a failure take them off the store.

        Call this before the exit counts as left, since the store's host keeps the store alive only
        until then.
        """
        team = self._team
        relay = self._monitor.relay
        exit_number = team.machine.exit.number
        total_key = self.await_keys().total(exit_number)
        team.thread.parked_at = team.machine
        try:
            if not passed:
                self.store.delete(tree.Tree(total_key, team.ranks).keys_on_path(self._place))
                return
            total = b""
            if relay.follows:
                for message in relay.heard:
                    if message.exit_number == exit_number:
                        total = message.enclosure
            if not total:
                (total,) = self.store.get([total_key])
            if relay.leads:
                # A total that does not fit is left out, and the followers read it themselves.
                enclosure = total if len(total) <= MAX_ENCLOSURE_BYTES else b""
                relay.send(Message(exit_number, enclosure=enclosure))
            block.sums = wire.decode(total, Sums)
        except (StoreLost, wire.MalformedRecord) as error:
            self._monitor.report_trouble(error)
            if passed:
                self._waiter.until_job_ends()  # The block cannot be left without its total.
        finally:
            team.thread.parked_at = None


def _add_up(records: tree.Records) -> bytes:
    return wire.encode(sums.merge(wire.decode(data, Sums) for data in records.values()))
