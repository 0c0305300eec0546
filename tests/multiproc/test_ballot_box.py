"""Ranks on one host vote through shared memory, and still decide each block exactly once."""

import os
import resource
import signal
import threading

import pytest
import torch.distributed as dist

import collsafe
from collsafe import RankError, RankLostError, agree_raise
from collsafe._protocol.tally import Standing
from collsafe._recovery.exchange import team_of
from collsafe._store import ballot_box, host_relay, tcpstore
from collsafe._store.ballot_box import BallotBox
from collsafe._store.client import StoreLost
from collsafe._trace import Waiting
from collsafe.testing import launch

from ..tracing import listen
from .support import await_peer, check_groups, fails, signal_peers, until


@pytest.fixture
def box():
    """One for two ranks."""
    made = BallotBox(2, ballot_box.make_descriptors(2))
    yield made
    made.close()


def test_whichever_comes_first_of_the_last_ballot_and_an_objection_decides(box):
    assert box.cast(0, 7) is Standing.OPEN
    assert box.cast(0, -7) is Standing.PASSED
    assert box.object(0) is Standing.PASSED

    assert box.cast(1, 7) is Standing.OPEN
    assert box.object(1) is Standing.SHUT
    assert box.cast(1, -7) is Standing.SHUT

    assert box.cast(2, 7) is Standing.OPEN
    assert box.cast(2, 7) is Standing.UNEVEN


def test_an_objection_to_an_exit_that_is_long_over_harms_no_later_one(box):
    box.object(0)
    box.cast(ballot_box.LISTS, 0)
    assert box.cast(ballot_box.LISTS, 0) is Standing.PASSED


def box_files():
    """The descriptors of this process that lead to a ballot box's memory."""
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return [path for path in paths if "memfd:collsafe" in os.path.realpath(path)]


@pytest.mark.ranks(3)
def test_healthy_blocks_ask_the_store_nothing_and_leave_nothing(rank, monkeypatch):
    collsafe.any_rank(False)
    senders = []
    send = tcpstore.TcpConnection._send

    def noting_send(connection, request):
        senders.append(threading.current_thread())
        send(connection, request)

    monkeypatch.setattr(tcpstore.TcpConnection, "_send", noting_send)
    for number in range(100):
        with agree_raise():
            pass
        assert collsafe.reduce_metrics({"x": rank + number}) == {"x": 1 + number}
    many = {f"key {number}": 1 / (number + 3) for number in range(2000)}
    assert collsafe.reduce_metrics(many if rank == 1 else {}) == many
    assert dist.get_world_size() == 3
    assert threading.current_thread() not in senders

    assert box_files()
    assert not any(os.get_inheritable(int(os.path.basename(path))) for path in box_files())
    dist.destroy_process_group()
    until(lambda: not box_files())


@pytest.mark.ranks(2)
def test_another_thread_may_take_over_the_blocks(rank):
    def wait_for_the_other(name, late_rank):
        if rank == late_rank:
            await_peer(name)
        else:
            stop = listen(Waiting, lambda _: signal_peers(name))
        means.append(collsafe.reduce_metrics({"rank": rank})["rank"])
        if rank != late_rank:
            stop()

    collsafe.any_rank(False)
    means = []
    for number in range(4):
        thread = threading.Thread(target=wait_for_the_other, args=(f"turn {number}", number % 2))
        thread.start()
        thread.join()
    assert means == [0.5] * 4


@pytest.mark.ranks(2)
def test_failures_in_a_row_do_not_fill_the_box(rank):
    for _ in range(40):
        with fails(ranks=[1]), agree_raise():
            if rank == 1:
                raise ValueError
    with agree_raise(timeout=5):
        check_groups()


@pytest.mark.ranks(3)
def test_under_a_limit_on_file_sizes_the_ranks_vote_on_the_store(rank):
    if rank == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    assert collsafe.reduce_metrics({"rank": rank}) == {"rank": 1}
    assert not box_files()


@pytest.mark.ranks(2)
def test_a_limit_on_file_sizes_that_comes_later_harms_no_vote(rank):
    collsafe.any_rank(False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    means = [collsafe.reduce_metrics({"rank": rank})["rank"] for _ in range(100)]
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert means == [0.5] * 100
    assert box_files()


@pytest.mark.ranks(3)
def test_a_box_that_reaches_only_some_ranks_is_used_by_none(rank, monkeypatch):
    sent = []
    sendmsg = host_relay.socket.socket.sendmsg

    def send_once(*arguments):
        if sent:
            raise OSError("too many references")
        sent.append(sendmsg(*arguments))

    monkeypatch.setattr(host_relay.socket.socket, "sendmsg", send_once)
    for _ in range(2):
        assert collsafe.reduce_metrics({"rank": rank}) == {"rank": 1}
    assert len(sent) == (rank == 0)
    assert not box_files()


@pytest.mark.parametrize(
    ("killed_at", "passes"), [("_append", False), ("_read", True), ("empty_after", True)]
)
def test_the_survivors_of_a_last_voter_that_is_killed_agree(killed_at, passes):
    def train():
        collsafe.any_rank(False)
        team = team_of(None)
        box = team.monitor.box
        if dist.get_rank() == 2:
            until(lambda: len(box._read(team.machine.exit.number)) == 2 * ballot_box._ENTRY.size)
            setattr(box, killed_at, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        try:
            with agree_raise():
                pass
        except RankLostError as error:
            return error.ranks
        return "passed"

    outcomes = launch(train, 3, timeout=20)
    assert outcomes[2].signal == signal.SIGKILL
    assert outcomes[0].value == outcomes[1].value == ("passed" if passes else [2])


@pytest.mark.ranks(2)
def test_a_rank_that_ends_after_its_ballot_lets_no_later_voter_pass(rank):
    collsafe.any_rank(False)
    team = team_of(None)
    if rank == 0:
        append = team.monitor.box._append

        def lose_the_store_after(*arguments):
            append(*arguments)
            team.monitor.report_trouble(StoreLost("it was cut off"))

        team.monitor.box._append = lose_the_store_after
    else:
        await_peer("ended")
    with pytest.raises(RankError) as caught, agree_raise(timeout=0.5):
        pass
    signal_peers("ended")
    assert not caught.value.recoverable
    if rank == 1:
        signal_peers("done")
    await_peer("done")


@pytest.mark.ranks(2)
def test_without_the_store_no_block_passes(rank):
    collsafe.any_rank(False)
    monitor = team_of(None).monitor
    dist.barrier()
    monitor.report_trouble(StoreLost("it was cut off"))
    until(lambda: not monitor.is_serving)
    with pytest.raises(RankError, match="it was cut off"), agree_raise():
        pass


@pytest.mark.ranks(3, timeout=20)
def test_a_loop_over_a_subgroup_goes_on_after_the_world_has_skipped_a_step(rank):
    """That failure retires the subgroup's team, and closes its box."""
    pair = dist.new_group([0, 1])
    items = range(3) if rank == 2 else collsafe.together(range(3), pair, pad=False)
    skipped = []
    for item in items:
        with collsafe.agreed(skip=ValueError) as step:
            if item == 1 and rank == 2:
                raise ValueError
        skipped.append(step.skipped)
    assert skipped == [False, True, False]
