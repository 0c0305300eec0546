"""However a failed step has changed a tensor, it is put back or the skip is refused."""

import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import collsafe

from ..contract.wires import backends, launch_on
from .support import device, fsdp
from .sweep import Injected
from .test_verdicts import refused

one_rank = pytest.mark.ranks(1)

SMALL_WIDTH = 8
LARGE_WIDTH = 200
"""A square of this width is too large to be copied before a step has been seen to change it."""


def assign(tensor, value):
    tensor.data = value


def trade(tensor, other):
    tensor.data, other.data = other.data, tensor.data


def reshape_write_and_reshape_back(tensor, other):
    tensor.data = tensor.data.view(-1)
    tensor.data.mul_(0.5)
    tensor.data = tensor.data.view_as(other)


def add_through_data(tensor):
    tensor.data.add_(1)


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


WRITES = {
    "reshape, write and reshape back": reshape_write_and_reshape_back,
    "transpose": lambda tensor, other: assign(tensor, tensor.data.t()),
    "flatten": lambda tensor, other: assign(tensor, tensor.data.view(-1)),
    "narrow": lambda tensor, other: assign(tensor, tensor.data[:2]),
    "expand": lambda tensor, other: assign(tensor, tensor.data[:1].expand_as(other)),
    "reinterpret": lambda tensor, other: assign(tensor, tensor.data.view(torch.bfloat16)),
    "tie": lambda tensor, other: assign(tensor, other.data),
    "set": lambda tensor, other: tensor.set_(other),
    "trade": trade,
    "data of data": lambda tensor, other: tensor.data.data.add_(1),
    "data of a detached tensor": lambda tensor, other: tensor.detach().data.add_(1),
    "cast": lambda tensor, other: assign(tensor, tensor.data.half()),
    "another thread": lambda tensor, other: in_another_thread(add_through_data, tensor),
    "compiled": lambda tensor, other: compiled(add_through_data)(tensor),
    "numpy": lambda tensor, other: tensor.detach().numpy().fill(0),
    "one value by numpy": lambda tensor, other: numpy.asarray(tensor.data[3])[5:6].fill(7),
    "dlpack": lambda tensor, other: torch.from_dlpack(tensor.detach()).zero_(),
}
READS = {
    "another thread": lambda tensor: in_another_thread(lambda: tensor.data.sum()),
    "compiled": lambda tensor: compiled(lambda: tensor.data.sum())(),
    "numpy": lambda tensor: tensor.detach().numpy().sum(),
    "compiled numpy": lambda tensor: compiled(lambda: tensor.detach().numpy().sum())(),
    "dlpack": lambda tensor: numpy.from_dlpack(tensor.detach()).sum(),
}
KINDS = {
    "weight": lambda layer, optimizer: layer.weight,
    "buffer": lambda layer, optimizer: layer.buffer,
    "attribute": lambda layer, optimizer: layer.attribute,
    "moment": lambda layer, optimizer: optimizer.state[layer.weight]["exp_avg"],
}


def trained_once(width):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    for layer in model:
        layer.register_buffer("buffer", torch.randn(width, width))
        layer.attribute = torch.randn(width, width)
    optimizer = torch.optim.Adam(model.parameters())
    with collsafe.agreed(model, skip=Injected):
        model(torch.randn(2, width)).sum().backward()
        optimizer.step()
    return model, optimizer


def outcome_of(write, kind, width):
    model, optimizer = trained_once(width)
    tensors = [kind(layer, optimizer) for layer in model]
    before = [tensor.tolist() for tensor in tensors]
    try:
        with collsafe.agreed(model, skip=Injected), torch.no_grad():
            write(*tensors)
            raise Injected
    except collsafe.RankError as error:
        assert "rank 0 raised Injected" in str(error) and "restore=" in str(error)
        return "refused"
    return "put back" if [tensor.tolist() for tensor in tensors] == before else "wrong"


@one_rank
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_put_back_or_refused(name):
    for kind_name, kind in KINDS.items():
        is_always_copied = kind_name in ("buffer", "attribute")
        allowed = ["put back"] if is_always_copied else ["put back", "refused"]
        assert outcome_of(WRITES[name], kind, SMALL_WIDTH) in allowed, kind_name
        assert outcome_of(WRITES[name], kind, LARGE_WIDTH) == "refused", kind_name


@one_rank
@pytest.mark.parametrize("name", READS)
def test_a_read_is_no_write(name):
    for kind_name, kind in KINDS.items():
        outcome = outcome_of(lambda tensor, other: READS[name](tensor), kind, LARGE_WIDTH)
        assert outcome == "put back", kind_name


@one_rank
@pytest.mark.filterwarnings("ignore:Guards may run slower on Python 3.13.0")
def test_the_compiler_gets_torchs_own_function_for_data():
    """It caches no graph that calls any other."""
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    model = nn.Linear(4, 4)
    with collsafe.agreed(model, skip=Injected):
        torch.compile(lambda: model.weight.data.sum(), backend=backend, fullgraph=True)()
    assert [inspect.isbuiltin(target) for target in targets] == [True]


@one_rank
def test_a_write_through_numpy_to_a_vast_buffer_is_refused():
    model = nn.Linear(4, 4)
    model.register_buffer("table", torch.ones(5_000_000))
    with refused("the step wrote to the buffer"), collsafe.agreed(model, skip=Injected):
        model.table.numpy()[-100:] = 2
        raise Injected


@one_rank
def test_an_alias_with_the_id_of_a_freed_weight_is_followed():
    model = nn.Linear(LARGE_WIDTH, LARGE_WIDTH)
    bystander = nn.Sequential(*(nn.Linear(1, 1) for _ in range(100)))
    freed_ids = set(map(id, bystander.parameters()))
    with refused("the step changed the parameter"), collsafe.agreed(model, skip=Injected):
        del bystander
        gc.collect()
        aliases = [model.weight.detach() for _ in range(10_000)]
        next(alias for alias in aliases if id(alias) in freed_ids).data.add_(1)
        raise Injected


@pytest.mark.parametrize("backend", backends("gloo", "sim", "nccl"))
def test_a_write_by_a_hook_in_backward_is_put_back(backend):
    """On a device, autograd calls the hook in a thread of its own."""

    def skip_a_step():
        model = nn.Linear(4, 4).to(device())
        model.weight.register_post_accumulate_grad_hook(add_through_data)
        before = model.weight.tolist()
        with collsafe.agreed(model, skip=Injected) as step:
            model(torch.ones(4, device=device())).sum().backward()
            assert model.weight.tolist() != before
            raise Injected
        assert step.skipped and model.weight.tolist() == before

    assert len(launch_on(backend, skip_a_step, 2).values()) == 2


@one_rank
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_cast_of_buffers_is_undone_if_no_weight_stays_cast(has_weights):
    model = nn.BatchNorm1d(4, affine=has_weights)
    model.running_mean.normal_()
    before = [tensor.tolist() for tensor in model.state_dict().values()]
    with collsafe.agreed(model, skip=Injected, restore=[model] if has_weights else []):
        model.half()
        raise Injected
    assert [tensor.tolist() for tensor in model.state_dict().values()] == before


@one_rank
def test_a_write_through_the_state_dict_is_put_back_once_it_has_been_seen():
    model = nn.Linear(LARGE_WIDTH, LARGE_WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(3):
        before = model.weight.tolist()
        with collsafe.agreed(model, skip=Injected) as step:
            for value in model.state_dict().values():
                value.data.mul_(0.9)
            if number == 2:
                raise Injected
            model(torch.ones(LARGE_WIDTH)).sum().backward()
            optimizer.step()
    assert step.skipped and model.weight.tolist() == before


@one_rank
def test_a_write_beside_a_weight_in_the_same_memory_is_none_to_the_weight():
    memory = torch.ones(2, LARGE_WIDTH, LARGE_WIDTH)
    model = nn.Linear(LARGE_WIDTH, LARGE_WIDTH)
    model.weight.data = memory[0]
    with collsafe.agreed(model, skip=Injected) as step:
        memory[1].data.add_(1)
        raise Injected
    assert step.skipped


@one_rank
def test_a_buffer_that_was_transposed_between_steps_is_put_back_so():
    model, _ = trained_once(SMALL_WIDTH)
    buffer = model[0].buffer
    buffer.data = buffer.data.t()
    before = buffer.tolist()
    with collsafe.agreed(model, skip=Injected) as step:
        buffer.add_(1)
        raise Injected
    assert step.skipped and buffer.tolist() == before


@one_rank
def test_a_buffer_that_every_step_resizes_is_put_back():
    """The observers of quantisation do so, and the allocator soon repeats an address."""
    model = nn.Linear(4, 4)
    model.register_buffer("scale", torch.ones(1))
    for number in range(200):
        model.scale.fill_(number)
        with collsafe.agreed(model, skip=Injected, max_skips=1000):
            model.scale.resize_(4).fill_(-1)
            raise Injected
        assert model.scale.tolist() == [number]


@one_rank
def test_a_tensor_stays_in_memory_that_the_step_has_reallocated():
    flat = torch.zeros(8)
    model = nn.Linear(4, 4)
    model.register_buffer("buffer", flat[:4])
    named = flat[4:]
    with collsafe.agreed(model, skip=Injected, restore=named):
        flat.untyped_storage().resize_(1 << 20)
        flat.add_(1)
        raise Injected
    assert flat.tolist() == [0] * 8


@one_rank
def test_a_buffer_that_trades_memory_with_a_stranger_shares_none_afterwards():
    model, _ = trained_once(SMALL_WIDTH)
    buffer = model[0].buffer
    before = buffer.tolist()
    scratch = torch.zeros_like(buffer)
    with collsafe.agreed(model, skip=Injected):
        trade(buffer, scratch)
        raise Injected
    scratch.add_(1)
    assert buffer.tolist() == before


@one_rank
@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors_that_a_step_only_reads_are_left_as_they_are():
    model = nn.Linear(4, 4, dtype=torch.complex64)
    quantised = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    model.quantised = nn.Parameter(quantised, requires_grad=False)
    model.unmade = nn.Parameter(torch.ones(4, device="meta"))
    model.register_buffer("blur", torch.ones(4, 1, 3, 3).to(memory_format=torch.channels_last))
    blur_before = (model.blur.data_ptr(), model.blur.stride())
    with collsafe.agreed(model, skip=Injected) as step:
        assert model.weight.data.mH.data.is_conj()
        assert model.unmade.data.is_meta
        raise Injected
    assert step.skipped
    assert (model.blur.data_ptr(), model.blur.stride()) == blur_before


@pytest.mark.ranks(2)
@pytest.mark.parametrize("alias_of", [DTensor.detach, DTensor.to_local])
def test_a_write_through_an_alias_of_a_sharded_weight_is_refused(alias_of):
    model = fsdp()
    with refused("the step changed the parameter"), collsafe.agreed(model, skip=Injected):
        alias_of(next(model.parameters()).detach()).data.mul_(0.5)
        raise Injected


@one_rank
@pytest.mark.parametrize("name", ["transpose", "trade", "data of a detached tensor"])
def test_a_rescue_saves_no_weight_that_the_failed_step_has_changed(name):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saved = []

    def save(info):
        saved.append(model[0].weight.tolist())

    with pytest.raises(Injected), collsafe.rescue(save, model):
        for number in range(3):
            loss = model(torch.ones(8)).sum()
            loss.backward()
            if number == 2:
                sound = model[0].weight.tolist()
                WRITES[name](model[0].weight, model[1].weight)
                raise Injected
            optimizer.step()
    assert saved in ([], [sound])
