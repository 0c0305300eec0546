"""Stand-ins on a device: the peers' operation, in an order that every stream can run."""

import functools
import random

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch.distributed import ReduceOp

from collsafe import RankError, agree_raise, agreed

from .. import simdevice
from ..multiproc.support import check_groups
from .accelerators import Fault, on_device, ones
from .wires import device, fails, on_ranks, still_works


def survives(body, culprits, *groups):
    """``body`` must not wait for the device. It gives the same in health after each failure."""
    with agree_raise():
        expected = body().tolist()
    for culprit in culprits:
        fault = Fault(culprit)
        with fails(ranks=[culprit]), agree_raise():
            fault.strike()
            body()
            fault.ahead()
        assert body().tolist() == expected
    check_groups(*groups)


MESHES = {
    "grid": [[0, 1], [2, 3], [0, 2], [1, 3]],
    "ring": [[0, 1], [1, 2], [2, 3], [0, 3]],
    "overlapping": [[0, 1, 2], [1, 2, 3], [0, 3], [0, 1, 2, 3]],
}


@pytest.mark.sampled(keep=1)
@on_device(4, timeout=200)
@pytest.mark.parametrize("mesh", MESHES)
def test_any_order_of_collectives_on_a_mesh(wire, mesh):
    groups, chance = [dist.new_group(ranks) for ranks in MESHES[mesh]], random.Random(mesh)

    def chain(order):
        total = ones(3) * wire.rank
        for index in order:
            if wire.rank in MESHES[mesh][index]:
                dist.all_reduce(total, group=groups[index])
        return total

    # In the first, the failed rank's second column waits for its third row, through collectives
    # that it is not in.
    for order in (
        [0, 1, 0, 1, 0, 1, 2, 3, 0, 1, 2, 3],
        *(chance.choices(range(4), k=10) for _ in range(3)),
    ):
        survives(functools.partial(chain, order), range(4), *groups)


@on_device(3)
def test_every_kind_of_collective(wire):
    def everything():
        own, root = ones(3) * wire.rank, wire.rank == 2
        dist.broadcast(own, 2)
        dist.reduce(own, 2)
        dist.all_gather(parts := [ones(3) for _ in range(3)], own)
        dist.gather(own, parts if root else None, 2)
        dist.scatter(own, parts if root else None, 2)
        dist.reduce_scatter(own, parts)
        dist.all_to_all([ones(3) for _ in range(3)], parts)
        dist.all_to_all_single(swapped := ones(3), own)
        dist.all_reduce(swapped, async_op=True).wait()
        return swapped

    survives(everything, range(3))


@on_device(3)
def test_a_ring_of_batched_sends_and_receives(wire):
    def pass_on():
        own, theirs = ones(4) * wire.rank, ones(4)
        batch = [
            dist.P2POp(dist.isend, own, (wire.rank + 1) % 3),
            dist.P2POp(dist.irecv, theirs, (wire.rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        dist.all_reduce(theirs)
        return theirs

    survives(pass_on, range(3))


@on_device(3)
def test_a_pipeline(wire):
    def flow():
        value = ones(2)
        for source, destination in ((0, 1), (1, 2), (2, 1), (1, 0)) * 2:
            if wire.rank == source:
                dist.send(value + 1, destination)
            elif wire.rank == destination:
                dist.recv(value, source)
        return value

    survives(flow, range(3))


@on_device()
def test_a_stand_in_reduces_as_its_peers_do(wire):
    def reductions():
        for op in (ReduceOp.AVG, ReduceOp.MAX, dist._make_nccl_premul_sum(0.5)):
            dist.all_reduce(total := ones(4), op)
            dist.reduce_scatter(ones(4), [total, total.clone()], op)
        return total

    survives(reductions, [1])
    if device() == "sim":
        used = {each for _, _, each in simdevice.history}
        assert used == {(name, name) for name in ("SUM", "AVG", "MAX", "PREMUL_SUM")}


@on_ranks("sim", ranks=2)
def test_a_group_with_registered_memory_gets_no_stand_in(wire):
    from collsafe._torch import internals
    from collsafe._torch.tap import tap

    still_works(wire)
    register = tap._wrap_memory_registration(lambda backend, pool: None)
    register(internals.backend_of(dist.group.WORLD, "sim"), None)
    fault = Fault(1)
    with fails(RankError, ranks=[1], recoverable=False) as caught, agree_raise():
        fault.strike()
        dist.all_reduce(ones())
        fault.ahead()
    assert "registered memory" in str(caught.error)


@on_device(4, timeout=120)
def test_groups_that_are_split_off(wire):
    if device() == "sim":
        dist.group.WORLD.bound_device_id = torch.device("sim", 0)
    halves = functools.partial(dist.split_group, split_ranks=[[0, 1], [2, 3]])
    still_works(wire)
    fault = Fault(1)
    with fails(ranks=[1]), agree_raise():
        fault.strike()
        fault.ahead()
        halves()
    half = halves()

    def body():
        dist.all_reduce(total := ones() * wire.rank, group=half)
        return total

    survives(body, [0, 3], half)


@on_device()
def test_a_group_with_a_backend_for_each_device(wire):
    group = dist.new_group(backend=f"cpu:gloo,{device()}:{dist.get_backend()}")
    for failing in (False, True, False):
        with agreed(skip=ValueError) as step:
            if failing and wire.rank == 1:
                raise ValueError
            for tensor in (tensors := [ones(), torch.ones(1)]):
                dist.all_reduce(tensor, group=group)
            assert [tensor.item() for tensor in tensors] == [2, 2]
        assert step.skipped == failing


@on_device()
def test_a_real_oom_in_backward_is_skipped_exactly(wire):
    from collsafe.cli.selftest import checks
    from collsafe.cli.selftest.torch_job import TorchJob

    checks.real_oom(
        TorchJob(torch.device(device(), torch.accelerator.current_device_index()), size=2)
    )
