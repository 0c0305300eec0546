"""A connection to the store that is reset is mended, and no request takes effect twice."""

import collections
import contextlib
import functools
import os
import socket
import struct
import threading

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe._store import ballot_box, host_relay, tcpstore
from collsafe._store.access import StoreAccess
from collsafe._store.client import StoreLost
from collsafe._store.sockets import SocketSystem

from .support import check_groups, fails, until

NAMES = [
    "validate",
    "set",
    "compare_set",
    "get",
    "add",
    "check",
    "wait",
    "count",
    "delete",
    "append",
    "multi_get",
    "multi_set",
    "cancel_wait",
    "ping",
]
KINDS = ["set", "compare_set", "add", "check", "wait", "delete", "append", "multi_get"]
# By that name a failed step does not wait to see whether the new thread will issue a collective.
thread = functools.partial(threading.Thread, name="collsafe-proxy", daemon=True)


@pytest.fixture(autouse=True)
def votes_on_the_store(monkeypatch):
    monkeypatch.setattr(ballot_box, "make_descriptors", lambda size: [])


class Proxy:
    """Between one rank and the store, on loopback.

    It resets a connection at the next request of a chosen kind.
    """

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port, self._direct = self._listener.getsockname()[1], dist.TCPStore("127.0.0.1", port)
        self.due, self.resets, self.ballots, self.repeated = [], [], collections.Counter(), []
        thread(target=self._accept).start()

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            for each in ends:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            thread(target=self._serve, args=ends).start()

    def _serve(self, client, server):
        def pass_replies():
            with contextlib.suppress(OSError):
                while data := server.recv(1 << 16):
                    is_cut.is_set() or client.sendall(data)

        is_cut, replies = threading.Event(), thread(target=pass_replies)
        replies.start()
        with (
            client,
            server,
            client.makefile("rb") as stream,
            contextlib.suppress(OSError, EOFError),
        ):
            while not is_cut.is_set():
                kind, data, blobs = read_request(stream)
                is_ours = (
                    bool(blobs)
                    and blobs[0].startswith(b"/collsafe/")
                    and b"/probe/" not in blobs[0]
                )
                when = self._take(kind) if is_ours else None
                when and is_cut.set()
                if when != "before":
                    is_ours and self._note(kind, *blobs)
                    server.sendall(data)
            server.shutdown(socket.SHUT_WR)
            replies.join(10)  # The server hangs up once it has applied all.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _take(self, kind):
        for when in ("before", "after"):
            with contextlib.suppress(ValueError):
                self.due.remove((kind, when))
                self.resets.append((kind, when))
                return when

    def _note(self, kind, key, *values):
        if kind == "add" and key.endswith(b"/votes"):
            self.ballots[key] += 1
        if kind == "append" and values[0] in self._direct.compare_set(
            key[1:].decode(), "unset", ""
        ):
            self.repeated.append(key)


def read_request(stream):
    def read(size):
        parts.append(stream.read(size))
        if len(parts[-1]) < size:
            raise EOFError
        return parts[-1]

    def number():
        return struct.unpack("=Q", read(8))[0]

    parts = []
    kind = NAMES[read(1)[0]]
    fixed = {"set": 2, "compare_set": 3, "get": 1, "add": 1, "delete": 1, "append": 2}
    blobs = [
        read(number())
        for _ in range(number() if kind in ("check", "wait", "multi_get") else fixed.get(kind, 0))
    ]
    read({"validate": 4, "ping": 4, "add": 8}.get(kind, 0))
    return kind, b"".join(parts), blobs


def behind_a_proxy():
    rank, size, proxy = (
        *map(int, (os.environ["RANK"], os.environ["WORLD_SIZE"])),
        Proxy(int(os.environ["MASTER_PORT"])),
    )
    dist.init_process_group(
        "gloo", store=dist.TCPStore("127.0.0.1", proxy.port), rank=rank, world_size=size
    )
    return proxy


def steps(rank, size):
    """Between them they make every kind of request."""
    assert collsafe.reduce_metrics({"rank": rank}) == {"rank": (size - 1) / 2}
    with fails(ranks=[1]), collsafe.agree_raise(timeout=30, strict=True):
        if rank == 1:
            raise ValueError
        dist.all_reduce(torch.ones(1))
    with collsafe.agree_raise(timeout=30):
        check_groups()


@pytest.mark.sampled(keep=2)
@pytest.mark.parametrize(
    ("size", "client"),
    [
        pytest.param(*each, marks=pytest.mark.ranks(each[0], backend=None))
        for each in [(2, "own"), (3, "own"), (2, "torch's")]
    ],
)
def test_a_reset_just_before_and_just_after_each_kind_of_request(
    size, client, rank, caplog, monkeypatch
):
    if client != "own":
        monkeypatch.setattr(tcpstore, "_APPEND", tcpstore._SET)  # So that the probe fails.
    kinds = KINDS if client == "own" else ["set", "compare_set", "add", "check", "append", "get"]
    proxy, cases = (
        behind_a_proxy(),
        [(kind, when) for kind in kinds for when in ("before", "after")],
    )
    for case in cases:
        for _ in range(2):
            proxy.due[:] = [case]
            steps(rank, size)
    proxy.due.clear()
    dist.all_gather_object(resets := [None] * size, proxy.resets)
    assert dist.get_world_size() == size and {each for own in resets for each in own} == set(cases)
    assert not proxy.repeated and set(proxy.ballots.values()) <= {1}
    assert [each.message for each in caplog.records if "raised" not in each.message] == [
        f"collsafe: rank {rank}: a connection to the job's store was reset. "
        "It has been made anew, and the run goes on. This is reported once."
    ]


@pytest.mark.ranks(2, backend=None)
@pytest.mark.parametrize("when", ["before", "after"])
def test_resets_while_the_ranks_first_meet(when, rank):
    proxy = behind_a_proxy()
    proxy.due += [(kind, when) for kind in ("set", "append", "append", "wait", "multi_get")]
    steps(rank, 2)
    assert ("append", when) in proxy.resets and not proxy.repeated


@pytest.mark.ranks(2, backend=None)
def test_a_waiting_rank_opens_the_gate_that_the_last_voter_failed_to(rank, monkeypatch):
    # As if each rank had a host of its own. A relay would vote for both.
    monkeypatch.setattr(host_relay.HostRelay, "_listen_or_connect", lambda relay, name: None)
    proxy = behind_a_proxy()

    def tell_of_ballot(earlier_count):
        """Once the store has this rank's ballot, the other rank is sure to be the last voter."""
        until(lambda: sum(proxy.ballots.values()) > earlier_count)
        key = list(proxy.ballots)[-1][1:].decode()
        until(lambda: direct.check([key]))
        direct.set("voted", "")

    direct = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    with collsafe.agree_raise():
        dist.barrier()
    with collsafe.agree_raise():
        if rank:
            direct.wait(["voted"])
            proxy.due.append(("set", "before"))
        else:
            thread(target=tell_of_ballot, args=(sum(proxy.ballots.values()),)).start()
    with collsafe.agree_raise(timeout=0.5):
        dist.barrier()
    assert proxy.resets == [("set", "before")] * rank


def test_another_store_on_the_same_port_is_not_taken_for_the_lost_one():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    address = ("127.0.0.1", server.port)
    access = StoreAccess(
        1, SocketSystem(), lambda *given: tcpstore.TcpConnection(address, *given), 0
    )
    with access.brief_connection(30) as store:
        assert store.add("count", 1) == 1
        del server
        server = dist.TCPStore(*address, is_master=True, wait_for_workers=False)
        with pytest.raises(StoreLost, match="another store has taken its place"):
            store.has("count")
        with pytest.raises(StoreLost):
            store.add("count", 1)
        del server
