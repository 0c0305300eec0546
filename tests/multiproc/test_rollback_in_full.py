"""A rollback harms no sound step, restores what was removed, and keeps a flag with its effect."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import collsafe
from collsafe._recovery.block import StepBlock
from collsafe._recovery.options import Scope, checked_options
from collsafe._step.restore.marks import Marks, mark_of
from collsafe._step.tracked_step import SharedStart

from .stacks import adamw
from .support import batch, ddp, fsdp
from .test_no_trace import skipping
from .test_verdicts import assert_exact, everyones, fail_on, refused, two_ranks, usual

one_rank = pytest.mark.ranks(1)


# Sound steps


class ReadsData(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.weight.data.sum()


class KeepsInput(nn.Linear):
    def forward(self, x):
        self.last = x.detach()
        self.seen = x.detach()
        return super().forward(x)


def gradient_of(model, x):
    return torch.func.grad(lambda x: model(x).sum())(x)


def jacobian_of(model, x):
    return torch.func.jacfwd(model)(x)


def mapped(model, x):
    return torch.vmap(model)(x)


@one_rank
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [ReadsData, KeepsInput])
def test_transforms_give_what_they_give_outside_a_block(layer):
    for transform in (gradient_of, jacobian_of, mapped):
        model, x = layer(4, 4), torch.randn(3, 4)
        model.register_buffer("seen", torch.zeros(1))
        expected = transform(model, x)
        for fails in (False, True, False):
            with skipping(model) as step:
                found = transform(model, x)
                dist.all_reduce(torch.ones(1))
                fails and fail_on(0)
            assert step.skipped == fails and found.equal(expected)


@one_rank
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_trace_has_only_the_programs_operators():
    def operators():
        return [node.kind() for node in torch.jit.trace(model, torch.ones(4)).graph.nodes()]

    model = ReadsData(4, 4)
    expected = operators()
    with skipping(model):
        assert operators() == expected


@one_rank
def test_a_tensor_that_torch_cannot_copy_is_no_obstacle():
    model = nn.Linear(4, 4)
    model.packed = torch.empty(3, dtype=torch.uint4)
    model.frozen = nn.Parameter(torch.empty(3, dtype=torch.uint4), requires_grad=False)
    with skipping(model) as step:
        assert model.frozen.data.shape == (3,)
        fail_on(0)
    assert step.skipped


# What a step adds, removes or replaces


def halve_output(module, args, output):
    return output * 0.5


def halve_gradient(weight):
    weight.grad.mul_(0.5)


def halve_gradients(optimizer, args, kwargs):
    for weight in optimizer.param_groups[0]["params"]:
        halve_gradient(weight)


def add_one_to_output(module, args, output):
    return output + 1


def remove_hooks(model, optimizer):
    for handle in model.handles:
        handle.remove()


def replace_layer(model, optimizer):
    model[1] = nn.LeakyReLU(model[1].negative_slope / 2)


def count_in_array(model, optimizer):
    model.counts += 1


SURGERIES = {
    "pruning": lambda model, _: prune.l1_unstructured(model[0], "weight", 0.5),
    "end of pruning": lambda model, _: prune.remove(model[2], "bias"),
    "replaced layer": replace_layer,
    "deleted layer": lambda model, _: model.__delitem__(1),
    "deleted buffer": lambda model, _: delattr(model, "scratch"),
    "array": count_in_array,
    "removed hooks": remove_hooks,
    "tensor hook": lambda model, _: model[0].weight.register_hook(lambda gradient: gradient * 0.5),
    "later hook": lambda model, _: model[0].bias.register_post_accumulate_grad_hook(halve_gradient),
    "optimizer hook": lambda _, optimizer: optimizer.register_step_pre_hook(halve_gradients),
    "group": lambda model, optimizer: optimizer.add_param_group({"params": [model[2].weight]}),
}


def with_surgery(surgery, is_behind_flag):
    """The surgery comes in the step that fails. With a flag, it comes again in the next one."""
    model = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.5), nn.Linear(8, 1))
    model.is_done, model.counts = False, np.ones((2, 2))
    model.register_buffer("scratch", torch.zeros(2), persistent=False)
    prune.l1_unstructured(model[2], "bias", 0)
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    model.handles = [
        model[0].register_forward_hook(halve_output),
        model[0].weight.register_hook(lambda gradient: gradient * 0.7),
        optimizer.register_step_pre_hook(halve_gradients),
    ]
    model[0].register_forward_hook(add_one_to_output)
    wrapper = ddp(model)

    def loss_of(number):
        model.zero_grad()
        if (number >= 2 and not model.is_done) if is_behind_flag else number == 2:
            surgery(model, optimizer)
            model.is_done = True
        return wrapper(batch(number)).square().mean() * model.counts.mean()

    def state():
        names = [*model.state_dict(), *dict(model.named_buffers())]
        return torch.tensor(list(" ".join(names).encode()))

    return usual(wrapper, optimizer, loss_of, state=state)


@pytest.mark.sampled(keep=6)
@two_ranks
@pytest.mark.parametrize("name", SURGERIES)
def test_surgery_is_undone(name):
    assert_exact(lambda: with_surgery(SURGERIES[name], is_behind_flag=False))
    if name != "deleted buffer":  # DDP goes on with its own list of the buffers.
        assert_exact(lambda: with_surgery(SURGERIES[name], is_behind_flag=True))


@one_rank
def test_a_step_of_several_blocks_undoes_its_own_surgery_only():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
    options = checked_options(Scope.STEP, skip=MemoryError)._replace(shared_start=SharedStart())
    with StepBlock(model, options):
        model[1] = nn.ReLU()
        model.register_forward_hook(halve_output)
    model.register_forward_hook(add_one_to_output)
    with StepBlock(model, options) as step:
        fail_on(0)
    assert step.skipped and type(model[1]) is nn.Tanh
    assert list(model._forward_hooks.values()) == [add_one_to_output]


@one_rank
def test_a_model_and_an_optimizer_that_the_block_lets_go_of_are_freed():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1)))
    optimizer = torch.optim.SGD(model.parameters())
    weight = weakref.ref(model[0][0].weight)
    with skipping():
        del model, optimizer
        assert weight() is None


@two_ranks
def test_a_sharded_model_that_another_has_replaced_is_freed():
    gc.set_threshold(0)  # So that Python does not free it by chance.
    trained = []
    for number in range(4):
        model = fsdp()
        with skipping(model):
            model(batch(number)).sum().backward()
            assert [reference() for reference in trained] == [None] * number
        trained.append(weakref.ref(model))


@one_rank
@pytest.mark.parametrize(("is_enabled", "expected"), [(True, [1, 2, 4, 8, 16, 32]), (False, [])])
def test_a_new_model_in_every_step_costs_few_collections(is_enabled, expected, monkeypatch):
    collected_at = []
    monkeypatch.setattr(gc, "isenabled", lambda: is_enabled)
    monkeypatch.setattr(gc, "collect", lambda: collected_at.append(len(models) - 1))
    models = []
    for _ in range(40):
        models.append(nn.Linear(1, 1))
        with skipping(models[-1]):
            pass
    assert collected_at == expected


# Weights that move to memory which was known before


@one_rank
def test_weights_that_trade_their_memory_are_put_back():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    first, second = model[0].weight, model[1].weight
    expected = first.tolist(), second.tolist()
    with skipping(model) as step:
        first.data, second.data = second.data, first.data
        fail_on(0)
    assert step.skipped
    assert (first.tolist(), second.tolist()) == expected


@pytest.mark.parametrize("beside", [[], [torch.ones(2).to_sparse()]], ids=["alone", "sparse"])
def test_new_memory_at_the_old_address_counts_as_a_write(beside):
    """An allocator does so in ``model.half().float()``. Here the address is chosen by hand."""
    address = bytearray(16)
    weight = torch.frombuffer(address, dtype=torch.float32)
    mark = mark_of(weight)
    marks = Marks([weight, *beside])
    assert not marks.has_changed(weight)
    assert marks.covers(Marks([weight, *beside]))

    weight.data = torch.frombuffer(address, dtype=torch.float32)
    assert (weight.data_ptr(), weight._version) == mark[:2]
    assert mark_of(weight) != mark
    assert marks.has_changed(weight)
    assert not marks.covers(Marks([weight, *beside]))


# A flag and the write that it describes


class Mergeable(nn.Module):
    def __init__(self, width, flag):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.base.weight.zero_()
        self.norm = nn.BatchNorm1d(1)
        if flag == "buffer":
            self.register_buffer("merges", torch.tensor([0]))
        else:
            self.merges = [0] if flag == "list" else np.zeros(1)

    def merge(self):
        self.norm(torch.ones(2, 1))
        if not self.merges[0]:
            self.base.weight.data += 1
            self.merges[0] += 1


@one_rank
@pytest.mark.parametrize("flag", ["list", "array", "buffer"])
def test_an_unshared_weight_and_its_flag_go_back_together_or_stay_together(flag, caplog):
    for width, stays in ((4, False), (200, True)):
        teacher = Mergeable(width, flag)
        with skipping(nn.Linear(1, 1)) as step:
            teacher.merge()
            fail_on(0)
        assert step.skipped and teacher.norm.num_batches_tracked == 0
        assert teacher.merges[0] == teacher.base.weight.max() == stays
        assert ("kept its update" in caplog.text) == stays
        teacher.merge()
        assert teacher.base.weight.eq(1).all()


@one_rank
def test_without_a_flag_the_write_stays():
    teacher = Mergeable(4, "list")
    with skipping(nn.Linear(1, 1)) as step:
        teacher.eval().base.weight.data += 1
        fail_on(0)
    assert step.skipped and teacher.training and teacher.base.weight.eq(1).all()


@one_rank
def test_a_flag_above_shared_weights_cannot_stay():
    both = nn.ModuleDict({"student": nn.Linear(1, 1), "teacher": nn.Linear(200, 200)})
    with refused("teacher.weight, of which there is no copy"), skipping(both.student):
        both.teacher.weight.data += 1
        both.is_merged = True
        fail_on(0)


# The comparison after later updates


@two_ranks
@pytest.mark.parametrize("is_mended", [True, False])
def test_noise_after_the_update_parts_the_replicas_only_if_it_stays(is_mended, rank):
    model = ddp(nn.Linear(8, 1))
    optimizer, bias = adamw(model), model.module.bias

    def train():
        for number in range(5):
            with skipping(model) as step:
                loss = model(batch(number)).sum()
                fail_on(None if number else 1)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                bias.data.add_(rank)
            assert step.skipped == (number == 0)
            if is_mended:
                dist.broadcast(bias.data, 0)

    if is_mended:
        train()
        assert everyones(bias.item()) == [bias.item()] * 2
    else:
        with pytest.raises(collsafe.DivergenceError, match=r"Linear\.bias has come to differ"):
            train()
