"""A healthy collective does little, and what the tap remembers of it never passes for another's.

The cost is held by counts, since those do not change with the load.
"""

import functools
import gc
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe
from benchmarks import collective_calls
from collsafe._torch.device import devices
from collsafe._torch.tap import calls, routes, streams, tap

from ..contract.accelerators import on_device
from ..contract.wires import device, on_ranks

MOST_CALLS = {
    "cpu": {"inside a block": 29, "outside blocks": 24},
    "sim": {"inside a block": 34, "outside blocks": 29},
}
"""Two above what ``python -m benchmarks collective_calls`` gives. Raise them only on purpose.

The counts differ between versions: torch 2.16 has one more argument to look at, for example.
"""


def recorded():
    """The operations of the open block, in the order in which they were issued."""
    (record,) = tap.observer.process.teams
    ops = [op for page in record.ledger.pages() for op in page.ops]
    return sorted(ops, key=lambda op: op.order)


@on_ranks("gloo", "sim", ranks=2)
def test_a_healthy_collective_makes_no_more_calls_than_it_did(wire):
    for place, names in collective_calls.count_calls(device()).items():
        assert "kernel" in names
        assert len(names) <= MOST_CALLS[device()][place], (place, names)


@pytest.mark.ranks(2)
def test_calls_that_differ_in_one_argument_are_recorded_apart(rank, monkeypatch):
    assert dist.get_world_size() == 2
    other_group = dist.new_group()
    float_pair = functools.partial(torch.ones, 2)

    def exchange(sizes):
        dist.all_to_all_single(torch.ones(2 * sizes[rank]), torch.ones(3), [sizes[rank]] * 2, sizes)

    def send(tag):
        if rank == 0:
            dist.send(float_pair(), 1, tag=tag)
        else:
            dist.recv(float_pair(), 0, tag=tag)

    operations = [
        lambda: dist.all_reduce(float_pair()),
        lambda: dist.all_reduce(float_pair(), dist.ReduceOp.MAX),
        lambda: dist.all_reduce(float_pair(), group=other_group),
        lambda: dist.all_reduce(float_pair(dtype=torch.float64)),
        lambda: dist.all_reduce(torch.ones(1, 2)),
        lambda: dist.all_reduce(nn.Parameter(float_pair(), requires_grad=False)),
        lambda: dist.broadcast(float_pair(), 0),
        lambda: dist.broadcast(float_pair(), 1),
        lambda: exchange([1, 2]),
        lambda: exchange([2, 1]),
        lambda: send(1),
        lambda: send(2),
    ]

    def record_all():
        with collsafe.agree_raise():
            for operation in operations:
                operation()
            (record,) = tap.observer.process.teams
            return record.ledger.counts(), [(op.call, op.writes_state) for op in recorded()]

    record_all()
    with monkeypatch.context() as patch:
        patch.delattr(calls.Layout, "read")  # By now every route is known.
        by_known_routes = record_all()

    outline = calls.Layout.outline
    monkeypatch.setattr(calls.Layout, "outline", lambda *args: (outline(*args)[0], None))
    assert by_known_routes == record_all()
    assert len(by_known_routes[1]) == len(operations)


@pytest.mark.ranks(2)
def test_sparse_tensors_of_one_shape_are_recorded_apart():
    assert dist.get_world_size() == 2
    with collsafe.agree_raise():
        for sparse_dim in (1, 2):
            dist.all_reduce(torch.eye(2).to_sparse(sparse_dim))
        assert [op.call.options for op in recorded()] == [(1.0,), (2.0,)]


@pytest.mark.ranks(2)
def test_like_calls_keep_their_own_lines():
    assert dist.get_world_size() == 2
    tensor = torch.ones(1)
    with collsafe.agree_raise():
        for _ in range(2):
            first_line = sys._getframe().f_lineno + 1
            dist.all_reduce(tensor)
            dist.all_reduce(tensor)
        sites = [op.site for op in recorded()]
    assert sites == [f"test_collective_cost.py:{first_line + offset}" for offset in (0, 1, 0, 1)]


@pytest.mark.ranks(2)
def test_a_route_keeps_no_process_group_alive():
    assert dist.get_world_size() == 2
    group = dist.new_group()
    with collsafe.agree_raise():
        dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group(group)
    reference = weakref.ref(group)
    del group
    gc.collect()
    assert reference() is None


@pytest.mark.ranks(2)
def test_shapes_that_never_repeat_leave_a_bounded_number_of_tensors_described(monkeypatch):
    assert dist.get_world_size() == 2
    monkeypatch.setattr(tap, "_MAX_SIZE_OF_ROUTES", 30)
    for length in range(1, 26):
        with collsafe.agree_raise():
            dist.all_gather([torch.ones(length), torch.ones(length)], torch.ones(length))
    gc.collect()
    kept = [found for found in gc.get_objects() if type(found) is routes.Route]
    gathers = [route for route in kept if route.call.kind == "allgather_"]
    assert {route.size for route in gathers} == {4}
    assert len(gathers) <= 8


@on_device()
def test_the_stream_that_is_remembered_is_the_current_one(wire):
    first = torch.device(device(), torch.accelerator.current_device_index())
    module = devices.module_of(first)
    default = module.current_stream(first)
    side = module.Stream(first)
    for stream in (default, side, default, side):
        with module.stream(stream):
            found = streams.current(first)
            assert type(found) is module.Stream
            assert found == stream
            assert streams.current(first) is found


@on_device()
def test_each_backward_pass_has_its_own_line(wire):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device()))
    batch = torch.ones(1, 2, device=device())
    with collsafe.agree_raise():
        first_line = sys._getframe().f_lineno + 1
        model(batch).sum().backward()
        model(batch).sum().backward()
        sites = [op.site for op in recorded() if op.in_backward]
    assert sites == [f"test_collective_cost.py:{first_line + offset}" for offset in (0, 1)]
