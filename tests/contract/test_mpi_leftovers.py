"""No MPI operation of a skipped step reaches a later one, whichever way it was begun."""

from array import array

import pytest

from collsafe import RankError, agree_raise, agreed

from .wires import BACKENDS, fails, on_ranks

pytestmark = pytest.mark.skipif(
    "mpi" not in BACKENDS, reason="COLLSAFE_TEST_BACKENDS leaves out mpi"
)
on_mpi = on_ranks("mpi", ranks=2)

SMALL, LARGE = 1, 1 << 19
"""Numbers in a message. A send of the first finishes by itself, and one of the second waits."""


def numbers(value, count):
    return array("i", [value]) * count


def skips_cleanly(comm, exchange, points=("before", "between", "after")):
    """``exchange(value, fail_at)`` returns the peer's value. Each rank fails at each point."""
    for step, (culprit, point) in enumerate((rank, point) for rank in (0, 1) for point in points):

        def fail_at(here, culprit=culprit, point=point):
            if (comm.rank, here) == (culprit, point):
                raise MemoryError

        with agreed(comm, skip=MemoryError, max_skips=100, timeout=20) as outcome:
            fail_at("before")
            exchange(-1, fail_at)
            fail_at("after")
        assert outcome.skipped and outcome.error.ranks == [culprit]
        with agree_raise(comm, timeout=20):
            assert exchange(step, lambda _: None) == step
    with agree_raise(comm, timeout=20):  # So that the peer does not begin its next exchange yet.
        assert not comm.Iprobe()


def lacks_mpi_4():
    from mpi4py import MPI

    return MPI.Get_version() < (4, 0)


@on_mpi
def test_persistent_sends_and_receives(wire):
    from mpi4py import MPI

    comm, peer = wire.target, 1 - wire.rank

    def one_by_one(requests):
        for request in requests:
            request.Start()

    for count in (SMALL, LARGE):
        for start in (one_by_one, lambda requests: MPI.Prequest.Startall(requests)):
            own, other = numbers(0, count), numbers(0, count)
            requests = [comm.Send_init(own, peer, 5), comm.Recv_init(other, peer, 5)]
            assert all(isinstance(request, MPI.Prequest) for request in requests)

            def exchange(value, fail_at, own=own, other=other, requests=requests, start=start):
                own[-1] = value
                start(requests)
                fail_at("between")
                for request in requests:
                    request.Wait()
                return other[-1]

            skips_cleanly(comm, exchange)
            for request in requests:
                request.Free()


@on_mpi
def test_a_persistent_receive_from_before_the_block_is_a_refusal_only_while_it_is_open(wire):
    comm = wire.target
    request = comm.Recv_init(numbers(0, 1), 0) if wire.rank else comm.Send_init(numbers(0, 1), 1)
    request.Start()
    request.Wait()
    for is_open in (False, True):
        if is_open and wire.rank:
            request.Start()
        with fails(RankError, ranks=[0], recoverable=not is_open), agree_raise(comm):
            if wire.rank == 0:
                request.Start()
                raise MemoryError


@on_mpi
def test_exchanges_with_one_request_or_one_buffer(wire):
    from mpi4py import MPI

    comm, peer = wire.target, 1 - wire.rank
    for count in (SMALL, LARGE):

        def two_buffers(value, fail_at, count=count):
            other = numbers(0, count)
            request = comm.Isendrecv(numbers(value, count), peer, 3, other, peer, 3)
            fail_at("between")
            request.Wait()
            return other[-1]

        def one_buffer(value, fail_at, count=count):
            both = numbers(value + 100 * wire.rank, count)
            request = comm.Isendrecv_replace(both, dest=peer)
            fail_at("between")
            request.Wait()
            return both[-1] - 100 * peer

        def blocking(value, fail_at, count=count):
            both = numbers(value + 100 * wire.rank, count)
            comm.Sendrecv_replace(both, peer, sendtag=4, status=(status := MPI.Status()))
            assert (status.source, status.tag, status.Get_count(MPI.INT)) == (peer, 4, count)
            fail_at("between")
            return both[-1] - 100 * peer

        for exchange in (two_buffers, one_buffer, blocking):
            skips_cleanly(comm, exchange)

    every_other = MPI.INT.Create_vector(2, 1, 2).Commit()
    both = numbers(wire.rank, 3)
    with agree_raise(comm):
        comm.Sendrecv_replace([both, 1, every_other], peer)
        comm.Sendrecv_replace(both, MPI.PROC_NULL, source=MPI.PROC_NULL)
    assert list(both) == [peer, wire.rank, peer]


@on_mpi
def test_a_message_that_a_probe_has_matched(wire):
    comm, peer = wire.target, 1 - wire.rank

    def on_buffers(value, fail_at):
        sending = comm.Isend(numbers(value, LARGE), peer)
        message = comm.Mprobe()
        fail_at("between")
        receiving = message.Irecv(other := numbers(0, LARGE))
        fail_at("receiving")
        receiving.Wait()
        sending.Wait()
        return other[-1]

    def on_objects(value, fail_at):
        sending = comm.isend(numbers(value, LARGE), peer)
        while not (message := comm.improbe(source=peer)):
            pass
        fail_at("between")
        other = message.recv()
        sending.wait()
        return other[-1]

    skips_cleanly(comm, on_buffers, ("between", "receiving"))
    skips_cleanly(comm, on_objects)


@on_mpi
def test_a_persistent_collective_is_skipped_only_if_all_have_started_it(wire):
    if lacks_mpi_4():
        return
    comm = wire.target
    own, total = numbers(0, 1), numbers(0, 1)
    request = comm.Allreduce_init(own, total)

    def exchange(value, fail_at):
        own[0] = value
        request.Start()
        fail_at("between")
        request.Wait()
        return total[0] // 2

    skips_cleanly(comm, exchange, ("between", "after"))
    with fails(RankError, ranks=[1], recoverable=False), agree_raise(comm):
        if wire.rank == 1:
            raise MemoryError
        request.Start()


@on_mpi
def test_a_partitioned_transfer_is_a_refusal(wire):
    if lacks_mpi_4():
        return
    comm = wire.target
    init = comm.Precv_init if wire.rank else comm.Psend_init
    request = init(numbers(0, 4), 2, 1 - wire.rank, 0)
    with fails(RankError, ranks=[1], recoverable=False) as caught, agree_raise(comm):
        request.Start()
        if wire.rank == 1:
            raise MemoryError
    assert "partitioned" in str(caught.error)
