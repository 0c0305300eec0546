"""Every kind of operation has a stand-in that releases the peers and leaves the group level."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import collsafe

from .support import announce_issues, check_groups, fails, issued, others


def ones(*shape):
    return torch.ones(shape)


def each(group, *shape):
    return [ones(*shape) for _ in range(group.size())]


def root(group):
    return dist.get_global_rank(group, 0)


def uneven(group):
    me, size = group.rank(), group.size()
    sends, receives = (
        [me + 2 * peer for peer in range(size)],
        [peer + 2 * me for peer in range(size)],
    )
    dist.all_to_all_single(
        ones(sum(receives), 2), ones(sum(sends), 2), receives, sends, group=group
    )


def coalesced(issue):
    def run(group):
        with dist._coalescing_manager(group):
            issue(group)
            issue(group)

    return run


def late_wait(group):
    works = [dist.all_reduce(ones(size), group=group, async_op=True) for size in (3, 50_000, 7)]
    for work in reversed(works):
        work.wait()


def ring(group):
    me, size = group.rank(), group.size()
    right, left = (dist.get_global_rank(group, (me + step) % size) for step in (1, -1))
    operations = [
        dist.P2POp(dist.isend, ones(9), right, group),
        dist.P2POp(dist.irecv, ones(9), left, group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    dist.barrier(group)


def at_root(group, value):
    return value if group.rank() == 0 else None


OPERATIONS = {
    "all_reduce": lambda g: dist.all_reduce(ones(5), group=g),
    "all_reduce_max": lambda g: dist.all_reduce(ones(5).long(), dist.ReduceOp.MAX, group=g),
    "all_reduce_complex": lambda g: dist.all_reduce(ones(5).cfloat(), group=g),
    "all_reduce_sparse": lambda g: dist.all_reduce(ones(4, 3).to_sparse(1), group=g),
    "all_reduce_coalesced": coalesced(lambda g: dist.all_reduce(ones(3), group=g)),
    "broadcast": lambda g: dist.broadcast(ones(2, 3).bfloat16(), root(g), group=g),
    "reduce": lambda g: dist.reduce(ones(5), root(g), group=g),
    "all_gather": lambda g: dist.all_gather(each(g, 2), ones(2), group=g),
    "all_gather_into_tensor": lambda g: dist.all_gather_into_tensor(
        ones(2 * g.size()), ones(2), group=g
    ),
    "all_gather_coalesced": lambda g: dist.all_gather_coalesced(
        [[ones(2), ones(3)] for _ in range(g.size())], [ones(2), ones(3)], group=g
    ),
    "all_gather_into_tensor_coalesced": coalesced(
        lambda g: dist.all_gather_into_tensor(ones(2 * g.size()), ones(2), group=g)
    ),
    "gather": lambda g: dist.gather(ones(2), at_root(g, each(g, 2)), root(g), group=g),
    "scatter": lambda g: dist.scatter(ones(2), at_root(g, each(g, 2)), root(g), group=g),
    "reduce_scatter": lambda g: dist.reduce_scatter(ones(2), each(g, 2), group=g),
    "reduce_scatter_tensor": lambda g: dist.reduce_scatter_tensor(
        ones(2), ones(2 * g.size()), group=g
    ),
    "reduce_scatter_coalesced": coalesced(
        lambda g: dist.reduce_scatter_tensor(ones(2), ones(2 * g.size()), group=g)
    ),
    "all_to_all": lambda g: dist.all_to_all(each(g, 2), each(g, 2), group=g),
    "all_to_all_single": lambda g: dist.all_to_all_single(
        ones(2 * g.size()), ones(2 * g.size()), group=g
    ),
    "all_to_all_uneven": uneven,
    "barrier": dist.barrier,
    "monitored_barrier": dist.monitored_barrier,
    "all_gather_object": lambda g: dist.all_gather_object(
        [None] * g.size(), {"a": g.rank()}, group=g
    ),
    "broadcast_object_list": lambda g: dist.broadcast_object_list(["text"], root(g), group=g),
    "gather_object": lambda g: dist.gather_object(
        "text", at_root(g, [None] * g.size()), root(g), group=g
    ),
    "scatter_object_list": lambda g: dist.scatter_object_list(
        [None], at_root(g, [1] * g.size()), root(g), group=g
    ),
    "functional": lambda g: functional.all_reduce(ones(4), "sum", g).sum().item(),
    "late_wait": late_wait,
    "ring": ring,
}
# With these a rank can finish without hearing from every other, so it may rightly run on with a
# true result.
ROOTED = {"broadcast", "reduce", "gather", "scatter", "broadcast_object_list"}


@pytest.mark.sampled(keep=10)
@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation(name, rank):
    if name == "all_to_all" and torch.__version__ < "2.9":
        pytest.skip("Gloo has no all_to_all of lists in this torch")
    warnings.simplefilter("ignore")  # Some spellings are deprecated in some versions.
    operation, subgroup = OPERATIONS[name], dist.new_group([1, 2, 3])
    operation(dist.group.WORLD)
    for where in ("world", "subgroup", "new"):
        for culprits in ([1], [3], [1, 2]) if where != "world" else ([0], [3], [0, 2]):
            tag, ran_on = f"{where}{culprits}", False
            members = range(4) if where == "world" else [1, 2, 3]
            with fails(ranks=culprits), collsafe.agree_raise():
                group = {"world": dist.group.WORLD, "subgroup": subgroup}.get(
                    where
                ) or dist.new_group([1, 2, 3])
                announce_issues(tag)
                if rank in culprits:
                    issued([peer for peer in members if peer not in culprits], 1, tag)
                    raise ValueError
                if rank in members:
                    operation(group)
                    ran_on = True
            assert not ran_on or name in ROOTED
            check_groups(subgroup, group)
            if rank in members:
                operation(group)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_a_pipeline_of_sends_and_receives(culprit, rank):
    def pipeline(value, failing):
        for micro_batch in range(3):
            if rank > 0:
                dist.recv(value, rank - 1, tag=micro_batch % 2)
            if rank == failing and micro_batch == 1:
                raise ValueError
            if rank < 2:
                dist.send(value + 1, rank + 1, tag=micro_batch % 2)
        return value.tolist()

    with fails(ranks=[culprit]), collsafe.agree_raise():
        pipeline(torch.zeros(2), culprit)
    with collsafe.agree_raise():
        assert pipeline(torch.full((2,), 10.0), None) == [10 + rank] * 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("culprit", [0, 2])
def test_receives_from_any_source(culprit, rank):
    def collect(failing, value):
        if rank == failing:
            issued([0 if failing else 1], 2 if failing else 1)
            raise ValueError
        if rank:
            return dist.send(torch.tensor([value * rank]), 0)
        received = [torch.zeros(1), torch.zeros(1)]
        return sorted(dist.recv(tensor) for tensor in received), sum(received).item()

    with collsafe.agree_raise():
        collect(None, 1.0)
    with fails(ranks=[culprit]), collsafe.agree_raise():
        announce_issues()
        collect(culprit, 2.0)
    with collsafe.agree_raise():
        assert collect(None, 5.0) == ([1, 2], 15) or rank


@pytest.mark.ranks(2)
def test_the_failing_rank_drops_its_own_open_messages(rank):
    def step():
        works = [
            dist.irecv(torch.zeros(1_000_000), 1 - rank),
            dist.isend(torch.ones(1_000_000), 1 - rank, tag=1),
        ]
        raise ValueError(len(works))

    with fails(ranks=[1]), collsafe.agree_raise():
        if rank:
            step()
    value = torch.tensor([7.0 * rank])
    (dist.send if rank else dist.recv)(value, 1 - rank, tag=1)
    assert value.item() == 7
    check_groups()


@pytest.mark.ranks(2)
def test_a_receive_from_before_the_block_stays_open(rank):
    with collsafe.agree_raise():
        pass
    inbox = torch.zeros(1)
    work = dist.irecv(inbox, 1, tag=9) if rank == 0 else None
    with fails(ranks=[1]), collsafe.agree_raise():
        if rank:
            raise ValueError
        dist.barrier()
    dist.send(torch.tensor([42.0]), 0, tag=9) if rank else work.wait()
    assert inbox.item() == 42 or rank


@pytest.mark.ranks(3)
def test_peers_blocked_on_different_groups(rank):
    left, right = dist.new_group([0, 1]), dist.new_group([1, 2])
    with fails(ranks=[2]), collsafe.agree_raise():
        announce_issues()
        if rank == 2:
            issued([0, 1])
            raise ValueError
        if rank == 1:
            dist.all_reduce(ones(2), group=right)
        dist.all_reduce(ones(3), group=left)
    check_groups(left, right)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("members", [[0, 1, 2], [0, 2]])
def test_a_failure_while_peers_make_a_group(members, rank):
    with fails(ranks=[1]), collsafe.agree_raise():
        announce_issues()
        if rank == 1:
            issued([0, 2])
            raise ValueError
        dist.all_reduce(ones(2), group=dist.new_group(members))
    check_groups(dist.new_group([1, 2]))


@pytest.mark.ranks(2)
def test_an_operation_that_torch_refuses_is_not_counted(rank):
    with fails(Exception, ranks=[1]), collsafe.agree_raise():
        if rank:
            dist.all_gather([ones(2)] * 5, ones(2))
        dist.all_reduce(ones(3))
    check_groups()


@pytest.mark.ranks(2)
def test_an_operation_with_no_stand_in(rank, monkeypatch):
    from collsafe._torch.tap import calls

    monkeypatch.setattr(calls, "KNOWN_OPERATORS", calls.KNOWN_OPERATORS - {"reduce_"})
    with fails(collsafe.RankError, ranks=[1], recoverable=False) as caught, collsafe.agree_raise():
        announce_issues()
        if rank:
            issued(others(rank))
            raise ValueError("the cause")
        dist.reduce(ones(2), 0)
    assert not isinstance(caught.error, ValueError)
    assert "ValueError: the cause" in str(caught.error)
    assert "no way to finish the reduce() that rank 0 issued at test_catch_up.py" in str(
        caught.error
    )
    with fails(collsafe.RankError, ranks=[1], recoverable=False), collsafe.agree_raise():
        pytest.fail("a later block must raise on entry")


@pytest.mark.ranks(2)
def test_no_memory_for_a_stand_in(rank, monkeypatch):
    from collsafe._torch.catch_up import zero_collectives

    def no_memory(*args):
        raise torch.OutOfMemoryError("still out of memory")

    monkeypatch.setattr(zero_collectives, "zeros", no_memory)
    with fails(collsafe.RankError, ranks=[1], recoverable=False) as caught, collsafe.agree_raise():
        announce_issues()
        if rank:
            issued([0])
            raise ValueError("the cause")
        dist.all_reduce(ones(2))
    assert "ValueError: the cause" in str(caught.error)
    assert "still out of memory" in str(caught.error)


@pytest.mark.ranks(2)
def test_a_comm_hook_that_issues_from_callbacks(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    from .support import batch, make_model

    def fail(gradient):
        raise ValueError

    model = torch.nn.parallel.DistributedDataParallel(make_model(buffers=False))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(5):
        with (
            fails(ranks=[1]) if step == 4 else contextlib.nullcontext(),
            collsafe.agree_raise(model),
        ):
            if step == 4:
                announce_issues()
            if step == 4 and rank == 1:
                issued([0])
                model.module[0].weight.register_hook(fail)
            model(batch(step)).sum().backward()
    check_groups()
