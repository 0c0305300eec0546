"""The monitor's side of the vote: shutting the gate, and opening it when the last voter did not.

The vote's counter alone decides an exit (``_protocol/tally.py``). The gate only tells the waiting
ranks that it has passed. A team on one host has a ballot box in place of both.
"""

from __future__ import annotations

from collsafe._protocol import wire
from collsafe._protocol.machine import BlockExit
from collsafe._protocol.tally import Standing, Tally
from collsafe._runtime.team import Agreement
from collsafe._store.ballot_box import BallotBox
from collsafe._store.client import Store
from collsafe._store.keys import Keys

__protected__ = True

_MAX_COUNTER_DIGITS = 20


class Gatekeeper:
    """Reads and marks the counters of a team's votes, in the monitor's thread."""

    def __init__(
        self, team: Agreement, tally: Tally, store: Store, keys: Keys, box: BallotBox | None
    ) -> None:
        self._team = team
        self._tally = tally
        self._store = store
        self._keys = keys
        self._box = box

    def shut(self, block_exit: BlockExit) -> None:
        """Object to the vote, unless its last ballot was faster. Tell the machine the result."""
        if self._box is None:
            standing = self._object_on_store(block_exit.number)
        else:
            standing = self._box.object(block_exit.number)
        machine = self._team.machine
        with self._team.job.lock:
            if block_exit is machine.exit:  # Otherwise the thread has left the block meanwhile.
                machine.objected(standing)

    def _object_on_store(self, exit_number: int) -> Standing:
        key = self._keys.votes(exit_number)
        # The objection is a compare-and-set, so that it lands only while votes are missing. The
        # first guess is that nobody has voted, and each miss returns the counter to try next.
        counter = b""
        standing = self._standing(exit_number, counter)
        while standing is Standing.OPEN:
            with_objection = str(int(counter or 0) + self._tally.objection).encode()
            held = self._store.swap(key, counter, with_objection)
            if held == counter:
                break  # The counter has been deleted, so this exit is long over.
            counter = held
            standing = self._standing(exit_number, counter)
        return Standing.PASSED if standing is Standing.PASSED else Standing.SHUT

    def open_if_passed(self, block_exit: BlockExit) -> bool:
        """If this rank waits at the gate of a vote that has passed, open it, and return True."""
        if block_exit.has_voted and block_exit.gate is Standing.OPEN:
            if self._box is not None:  # The thread reads the box for itself, at every tick.
                return self._box.standing(block_exit.number) is Standing.PASSED
            counter = self._store.read(self._keys.votes(block_exit.number))
            return self._standing(block_exit.number, counter) is Standing.PASSED
        return False

    def _standing(self, exit_number: int, counter: bytes) -> Standing:
        """Return what a counter's value means, and open the gate if the vote has passed."""
        digits = counter or b"0"
        if not digits.isdigit() or len(digits) > _MAX_COUNTER_DIGITS:
            raise wire.MalformedRecord(f"expected a number, found {counter[:60]!r}")
        standing = self._tally.standing(int(digits))
        if standing is Standing.PASSED:
            # Opening the gate is the last voter's job. But that rank may have been interrupted, or
            # its request lost in a reset.
            self._store.set(self._keys.gate(exit_number), b"1")
        return standing
