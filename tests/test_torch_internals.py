"""These fail when torch changes something private that collsafe relies on."""

import contextlib
import inspect
import socket

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from collsafe._store import tcpstore
from collsafe._store.client import Dropped, StoreLost
from collsafe._store.sockets import SocketWaker
from collsafe._torch import internals, job_store
from collsafe._torch.tap import calls


def names_used_by(function):
    """The globals and attributes that a function mentions, beneath any decorators."""
    return inspect.unwrap(function).__code__.co_names


def test_the_tap_knows_every_operator():
    between_ranks = set()
    local = set()
    for operator in internals.c10d_operators():
        if "process_group" in operator.argument_names:
            between_ranks.add(operator.name)
        else:
            local.add(operator.name)

    missing_in_older_versions = {"gather_into_tensor_"}
    assert between_ranks | missing_in_older_versions == calls.KNOWN_OPERATORS
    assert local <= {"check_for_nan"}


def test_the_splits_of_an_all_to_all_are_found_by_their_names():
    operators = {operator.name: operator for operator in internals.c10d_operators()}
    argument_names = operators["alltoall_base_"].argument_names
    assert {"input_split_sizes", "output_split_sizes"} <= set(argument_names)


def test_redispatch_only_passes_its_call_on():
    for operator in internals.c10d_operators():
        names = names_used_by(type(operator.overload).redispatch)
        assert names[-2:] == ("_handle", "redispatch_boxed")
        # torch 2.16 first tries a dispatcher in Python, for an operator that has been given one.
        assert names[:-2] in [(), ("_pyobj_dispatcher", "redispatch")]
        assert getattr(operator.overload, "_pyobj_dispatcher", None) is None


def test_names_that_are_looked_for_on_the_stack():
    assert internals.RUN_BACKWARD in torch.autograd.graph._engine_run_backward.__code__.co_names
    assert hasattr(DistributedDataParallel, internals.DDP_BUFFER_SYNC)
    assert "_rebuild_buckets" in names_used_by(DistributedDataParallel._pre_forward)
    broadcast = DistributedDataParallel._distributed_broadcast_coalesced
    assert "_broadcast_coalesced" in broadcast.__code__.co_names


def test_groups_are_made_through_the_function_that_is_wrapped():
    assert "_new_group_with_tag" in names_used_by(dist.new_group)

    parameters = inspect.signature(dist.distributed_c10d._new_group_with_tag).parameters
    read_by_the_tap = {
        "ranks",
        "timeout",
        "backend",
        "backend_options",
        "use_local_synchronization",
    }
    assert read_by_the_tap <= parameters.keys()

    in_closure = [inspect.unwrap(cell.cell_contents) for cell in dist.split_group.__closure__]
    assert dist.split_group.__wrapped__ in in_closure


def test_dynamo_can_be_kept_out_without_importing_it():
    def function():
        pass

    assert internals.never_compiled(function) is function


@pytest.mark.ranks(2)
def test_what_is_read_from_a_gloo_backend():
    (backend,) = internals.backends(dist.group.WORLD).values()
    assert internals.backend_name(backend) == "gloo"
    assert internals.timeout_of(backend) == 1800
    assert len(backend.options._devices) == internals.gloo_context_count(backend) == 1


@pytest.fixture(params=["libuv", "legacy", "file"])
def connection(request, tmp_path):
    """Each kind of store, with the client that collsafe uses for it, and that client's waker."""
    if request.param == "legacy" and torch.__version__ >= "2.16":
        pytest.skip("this torch has only the libuv server")
    waker = SocketWaker()
    if request.param == "file":
        server = dist.FileStore(str(tmp_path / "store"), 1)
        client = job_store.PollingConnection(server, waker, patience=None)
    else:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=request.param == "libuv")
        assert tcpstore.speaks_protocol(("127.0.0.1", server.port))
        client = tcpstore.TcpConnection(("127.0.0.1", server.port), waker, lambda: None)
    yield server, client, waker
    client.close()
    waker.close()


def test_the_store_clients_agree_with_torchs(connection):
    server, client, waker = connection
    large = bytes(range(256)) * 20_000
    client.set("large", large)
    assert client.swap("key", b"", b"first") == b"first"
    assert client.swap("key", b"", b"second") == b"first"
    assert server.get("key") == b"first"
    assert server.get("large") == large
    assert client.get(["large", "key"]) == [large, b"first"]

    assert client.add("count", 2**62) == 2**62
    assert server.add("count", 1) == 2**62 + 1

    # A wait that was woken must leave the connection fit for the next requests.
    waker.wake()
    assert not client.wait("late", 100)
    server.set("late", "1")
    assert server.check(["late"])
    assert client.delete(["key", "absent"]) == [True, False]
    assert client.wait("late", 100)


def test_backward_goes_through_the_function_that_is_wrapped():
    assert "_engine_run_backward" in names_used_by(torch.autograd.backward)

    next_number = torch.autograd._get_sequence_nr()
    product = torch.ones(1, requires_grad=True) * 2
    assert product.grad_fn._sequence_nr() == next_number


def test_a_signal_handlers_timeout_is_not_taken_for_a_lost_store():
    def interrupted():
        raise TimeoutError("from a handler")

    with contextlib.closing(SocketWaker()) as waker, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = tcpstore.TcpConnection(deaf.getsockname(), waker, lambda: None)
        with pytest.raises(Dropped):
            client.add("key", 1)
        client._connect = interrupted
        with pytest.raises(TimeoutError, match="from a handler"):
            client.add("key", 1)


@pytest.mark.timeout(30)
def test_connecting_to_a_silent_store_ends_when_patience_does():
    """As on a cut link: a server whose queue is full drops the first packet of a connection."""

    def patience():
        raise StoreLost("out of patience")

    with (
        contextlib.closing(SocketWaker()) as waker,
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
    ):
        client = tcpstore.TcpConnection(full.getsockname(), waker, patience)
        with socket.create_connection(full.getsockname()), contextlib.closing(client):
            for _ in range(2):
                with pytest.raises(StoreLost, match="out of patience"):
                    client.set("key", b"")
