"""A control communicator: collsafe's private duplicate of one of the user's communicators.

What travels on the duplicate can never be matched with the user's own calls. It carries:

- Votes. They form one sequence that is the same on all ranks, and a rank has at most one pending.
- A few other collectives, for the times when the ranks are known to be in step.
- Letters, which any thread may send or read at any time.

No method waits for a peer by itself. A caller passes in a ``Finish`` that does the waiting, so that
the monitor can see the wait and put a bound on it.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from collsafe._backends.mpi import tallies
from collsafe._protocol import ballots, wire
from collsafe._protocol.ballots import Ballot
from collsafe._protocol.messages import Fatal
from collsafe._protocol.messages.letters import Bye, Call, Letter, Nudge, Presence, Stop

__protected__ = True

_LETTER_TAG = 0
RECOVERY_TAG = 1
"""The tag of messages that a thread reads itself while it recovers from a failure."""

Finish = Callable[[MPI.Request], None]
"""Waits for a request to complete, within a bound."""

LetterBody = Stop | Nudge | Call | Presence | Fatal | Bye


class Received(NamedTuple):
    """A message that was taken from a control communicator."""

    sender_index: int
    data: bytes


class ControlComm:
    """One rank's end of a control communicator.

    An *index* is a process's number in this communicator. A *rank* is its number in
    ``COMM_WORLD``, which is the one that errors show.
    """

    private: MPI.Intracomm
    """The duplicate. It exists once ``join`` has been called."""

    def __init__(self, public: MPI.Intracomm) -> None:
        self.public = MPI.Intracomm(public)
        """The user's communicator, without any guard."""

        world_ranks = _world_ranks(public)
        self.members = world_ranks or tuple(range(public.size))
        """The rank of each index."""
        self.index: int = public.rank
        self.rank = self.members[self.index]
        self.ranks = tuple(sorted(self.members))

        self.span: frozenset[object]
        """The members as a set, to tell whether one communicator lies within another."""
        if world_ranks:
            self.span = frozenset(world_ranks)
        else:
            # These numbers mean nothing in another communicator, so they must equal none there.
            self.span = frozenset((id(self), member) for member in self.members)

        self.id = ballots.subject(str(self.members))
        """The same on all members. Once they have joined, no other communicator has it."""
        self.is_joined = False
        self.is_leaving = False
        """Whether the user has freed the communicator, or the program has ended."""

        self.votes_cast = 0
        self.pending_vote: MPI.Request | None = None
        self.refusal: Ballot | None = None
        """The result of the last vote, if it did not pass and the ranks have not yet recovered."""
        self.latest_stop = Stop(number=0, height=0)
        """The latest stop, which is the news of a failed block, that this rank has passed on."""
        self._result = array("q", Ballot(0, 0))
        self._result_spec = [self._result, MPI.INT64_T]
        self._buffers_in_use: object = None
        """Keeps the buffers of the current non-blocking collective alive, as mpi4py does not."""

        self.unvoted_collectives = 0
        """How many non-blocking collectives the user has begun, plus the blocking ones that raised.

        No vote proves that the peers took part in those collectives. Unless all ranks have the same
        count, the user's communicator is out of step.
        """
        self.begun_receives: list[tuple[int, int, MPI.Request]] = []
        """The source, tag and request of the user's non-blocking receives, in blocks or not."""

        self._outbox: list[MPI.Request] = []
        self._outbox_lock = threading.Lock()
        """Needed because the monitor and the thread of the blocks both post letters."""
        self._has_stopped_posting = False

    def join(self, finish: Finish) -> None:
        """Make the duplicate, and agree on an id for it. This waits for all members."""
        # Joining counts as the first vote, so that a roll call can tell who has not come to it.
        self.votes_cast = 1
        self.private, request = self.public.Idup()
        finish(request)
        tallies.ignore(self.private)
        self.private.Set_errhandler(MPI.ERRORS_RETURN)
        self.id = self.maximum(secrets.randbits(62), finish)
        self.is_joined = True

    # Votes. These run for every block and every guarded collective, so they make few calls.

    def cast(self, subject: int, height: int = 0, needed: int = 1, extra: int = 0) -> MPI.Request:
        """Begin the next vote, and return its request. The arguments are fields of ``Ballot``."""
        # A vote passes if the largest subject and the largest negated subject add up to 0. A
        # refusal is not negated, since it must not pass even when every rank casts one.
        negated = 0 if subject == ballots.REFUSAL else -subject
        ballot = _buffer_spec(subject, negated, height, needed, extra)
        self._buffers_in_use = ballot
        self.votes_cast += 1
        request = self.private.Iallreduce(ballot, self._result_spec, MPI.MAX)
        self.pending_vote = request
        return request

    def settle_vote(self) -> bool:
        """Close the pending vote, whose request has completed. Returns whether it passed."""
        self.pending_vote = None
        # This is ``Ballot.passed``, without the cost of building a ballot.
        if self._result[0] == -self._result[1]:
            return True
        self.refusal = self.result
        return False

    @property
    def result(self) -> Ballot:
        """The result of the last vote: each field's maximum over all ranks."""
        return Ballot(*self._result)

    # Collectives for ranks that are known to be in step

    def maximum(self, number: int, finish: Finish) -> int:
        """The largest of the numbers that the ranks give."""
        return self.reduce([number], MPI.MAX, finish)[0]

    def reduce(self, numbers: list[int], op: MPI.Op, finish: Finish) -> array[int]:
        """All-reduce a list of 64-bit integers."""
        values = array("q", numbers)
        self._buffers_in_use = values
        finish(self.private.Iallreduce(MPI.IN_PLACE, [values, MPI.INT64_T], op))
        return values

    def hold_round(
        self, report: bytes, conclude: Callable[[list[bytes]], bytes], finish: Finish
    ) -> bytes:
        """Gather a report from each rank, and return the result of ``conclude`` on all ranks.

        ``conclude`` runs only at index 0, and gets the reports in the order of the ranks.
        """
        if self.index == 0:
            conclusion = conclude(self._gather_reports(report, finish))
            self._broadcast(conclusion, finish)
            return conclusion
        self._hand_in_report(report, finish)
        return self._receive_broadcast(finish)

    def _gather_reports(self, own_report: bytes, finish: Finish) -> list[bytes]:
        """At index 0: receive every rank's report, and return them in the order of the ranks."""
        own_size = array("q", [len(own_report)])
        sizes = array("q", [0] * len(self.members))
        self._buffers_in_use = own_size, sizes
        finish(self.private.Igather([own_size, MPI.INT64_T], [sizes, MPI.INT64_T]))

        joined = bytearray(sum(sizes))
        self._buffers_in_use = own_report, joined
        finish(self.private.Igatherv([own_report, MPI.BYTE], [joined, list(sizes), MPI.BYTE]))

        report_by_rank = dict(zip(self.members, _split(joined, sizes), strict=True))
        return [report_by_rank[rank] for rank in self.ranks]

    def _hand_in_report(self, report: bytes, finish: Finish) -> None:
        """At every other index: send this rank's report to ``_gather_reports``."""
        size = array("q", [len(report)])
        self._buffers_in_use = size, report
        finish(self.private.Igather([size, MPI.INT64_T], None))
        finish(self.private.Igatherv([report, MPI.BYTE], None))

    def _broadcast(self, conclusion: bytes, finish: Finish) -> None:
        """At index 0: send the conclusion's size, and then the conclusion."""
        size = array("q", [len(conclusion)])
        data = bytearray(conclusion)
        self._buffers_in_use = size, data
        finish(self.private.Ibcast([size, MPI.INT64_T]))
        finish(self.private.Ibcast([data, MPI.BYTE]))

    def _receive_broadcast(self, finish: Finish) -> bytes:
        """At every other index: receive the conclusion that ``_broadcast`` sends."""
        size = array("q", [0])
        self._buffers_in_use = size
        finish(self.private.Ibcast([size, MPI.INT64_T]))

        data = bytearray(size[0])
        self._buffers_in_use = data
        finish(self.private.Ibcast([data, MPI.BYTE]))
        return bytes(data)

    # Letters

    def post(self, index: int, body: LetterBody) -> None:
        """Send a letter to one member, without waiting."""
        self._post([index], body)

    def post_to_all(self, body: LetterBody) -> None:
        """Send a letter to every member, this one included."""
        self._post(range(len(self.members)), body)

    def spread(self, body: LetterBody) -> None:
        """Send a letter to the members that are 1, 2, 4, ... places further on.

        If each rank passes the letter on once, it reaches all N in log N hops. No rank is flooded,
        even when all begin at the same time.
        """
        size = len(self.members)
        hops = (size - 1).bit_length()
        self._post([(self.index + 2**hop) % size for hop in range(hops)], body)

    def spread_stop(self, stop: Stop) -> None:
        """Pass on a stop, unless this rank has already passed on the same or a later one."""
        latest = self.latest_stop
        if (stop.number, stop.height) > (latest.number, latest.height):
            self.latest_stop = stop
            self.spread(stop)

    def _post(self, indices: Iterable[int], body: LetterBody) -> None:
        data = wire.encode(Letter(body))
        with self._outbox_lock:
            if self._has_stopped_posting:
                return
            # A synchronous send completes only once it has been received. So an empty outbox proves
            # that no letter is under way. After ``free``, MPI may reuse this communicator's context
            # for a new one, which would receive such a letter.
            self._outbox += [
                self.private.Issend([data, MPI.BYTE], index, _LETTER_TAG) for index in indices
            ]

    def take(self, tag: int) -> Received | None:
        """Receive one message with that tag, or return None if none has arrived."""
        status = MPI.Status()
        message = self.private.Improbe(MPI.ANY_SOURCE, tag, status)
        if message is None:
            return None
        data = bytearray(status.Get_count(MPI.BYTE))
        message.Recv([data, MPI.BYTE])
        return Received(status.source, bytes(data))

    def letters(self) -> Iterator[tuple[int, LetterBody]]:
        """Receive the letters that have arrived. Yields each with the index of its sender."""
        while True:
            received = self.take(_LETTER_TAG)
            if received is None:
                return
            yield received.sender_index, wire.decode(received.data, Letter).body

    def tidy_outbox(self) -> bool:
        """Forget the letters that have been received. Returns whether that was all of them."""
        with self._outbox_lock:
            self._outbox = [request for request in self._outbox if not request.Test()]
            return not self._outbox

    # The end

    def retire(self) -> Iterator[None]:
        """Take leave of the other members. This generator yields wherever it would have to wait.

        It ends once all members have left and no letter is under way, and then ``free`` is safe.
        """
        yield from self._vote_until_all_have_left()

        self._has_stopped_posting = True
        while not self.tidy_outbox():
            yield

        # A peer's letters may still be on their way here, until that peer reaches this barrier.
        barrier = self.private.Ibarrier()
        while not barrier.Test():
            yield

    def _vote_until_all_have_left(self) -> Iterator[None]:
        """Answer every vote with a farewell, until all members do."""
        while True:
            request = self.pending_vote or self.cast(ballots.FAREWELL, needed=0)
            while not request.Test():
                yield
            has_passed = self.settle_vote()
            if has_passed and self.result.subject == ballots.FAREWELL:
                return
            # If a peer needed this rank in the vote, that peer will never vote here again, and the
            # loop below never ends. That keeps the communicator alive for the roll call that gets
            # the job aborted.
            while self.result.deserted:
                yield

    def free(self) -> None:
        """Give the duplicate back to MPI."""
        with contextlib.suppress(MPI.Exception):
            self.private.Free()


def _world_ranks(comm: MPI.Intracomm) -> tuple[int, ...] | None:
    """Each member's rank in ``COMM_WORLD``. None if some were spawned, and so have no such rank."""
    group = comm.Get_group()
    world_group = MPI.COMM_WORLD.Get_group()
    try:
        ranks = tuple(MPI.Group.Translate_ranks(group, range(comm.size), world_group))
    finally:
        group.Free()
        world_group.Free()
    return None if MPI.UNDEFINED in ranks else ranks


@functools.lru_cache(maxsize=1024)
def _buffer_spec(*ballot: int) -> list[Any]:
    """A ballot as mpi4py takes it. Cached, since a loop casts the same few again and again."""
    return [array("q", ballot), MPI.INT64_T]


def _split(joined: bytearray, sizes: Sequence[int]) -> list[bytes]:
    """Cut bytes into consecutive parts of these sizes."""
    view = memoryview(joined)
    parts = []
    start = 0
    for size in sizes:
        parts.append(bytes(view[start : start + size]))
        start += size
    return parts
