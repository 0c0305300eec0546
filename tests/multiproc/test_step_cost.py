"""The cost of a healthy step is held by counts, since those do not change with the load."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import collsafe
from benchmarks import step_calls
from collsafe._recovery import rechecks
from collsafe._step.inventory import replicas
from collsafe._step.restore.marks import Marks
from collsafe._step.restore.tensors import unobserved_copy
from collsafe.testing import launch

from .support import launch_for_stack

MOST_CALLS = {"DDP": 480, "FSDP2": 1455, "FSDP1": 1635, "ZeRO 3": 1650}
"""A twentieth above what the benchmark ``step_calls`` counts outside ``_store``.

The calls in there depend on how long a rank waits in a vote. Raise these numbers only on purpose.
"""


def check_calls(stack):
    assert dist.get_world_size() == 2
    calls = step_calls.count_calls(stack)
    assert calls["_step"]
    assert calls.total() - calls["_store"] <= MOST_CALLS[stack], calls


@pytest.mark.parametrize("stack", ["DDP", "FSDP2", "FSDP1"])
def test_a_healthy_step_makes_no_more_calls_than_it_did(stack):
    # A rank that is forked from pytest would inherit whatever earlier tests have left there.
    launch(functools.partial(check_calls, stack), timeout=120).values()


@pytest.mark.slow
def test_a_healthy_step_of_zero3_makes_no_more_calls_than_it_did():
    pytest.importorskip("deepspeed")
    launch_for_stack("zero3", functools.partial(check_calls, "ZeRO 3")).values()


def calls_on_entry(weight_count):
    gc.collect()  # An earlier model would be saved too.
    model = nn.Linear(4, 4)
    for index in range(weight_count):
        model.register_parameter(f"extra{index}", nn.Parameter(torch.ones(4)))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    counter = step_calls.CallCounter()
    for _ in range(step_calls.STEP_COUNT):
        with counter, collsafe.agreed(model):
            pass
    return counter.steps[-1]["_step"]


@pytest.mark.ranks(2)
def test_the_calls_on_entry_do_not_grow_with_the_sharded_weights():
    assert dist.get_world_size() == 2
    assert calls_on_entry(40) == calls_on_entry(0)


@pytest.mark.ranks(2)
def test_marks_show_writes_to_a_dtensor_and_to_its_shard():
    mesh = init_device_mesh("cpu", (2,))
    sharded = [distribute_tensor(torch.ones(4), mesh, [Shard(0)]) for _ in range(4)]
    tensors = [*sharded, torch.ones(4)]
    marks = Marks(tensors)
    sharded[0].add_(1)
    sharded[1]._local_tensor.add_(1)
    sharded[2]._local_tensor = sharded[2]._local_tensor.clone()  # FSDP does so, and it is no write.
    assert list(map(marks.has_changed, tensors)) == [True, True, False, False, False]


@pytest.mark.ranks(2)
def test_equal_replicas_are_compared_again_with_one_read_and_one_round():
    assert dist.get_world_size() == 2
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def take_step(fails):
        with collsafe.agreed(model, skip=torch.OutOfMemoryError) as step:
            if fails and dist.get_rank() == 1:
                raise torch.OutOfMemoryError("out of memory")
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return step.skipped

    def noting(function):
        def noted(*args):
            calls.append(function.__name__)
            return function(*args)

        return noted

    assert take_step(fails=True)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replicas, "fingerprints", noting(replicas.fingerprints))
        patch.setattr(rechecks, "add_up", noting(rechecks.add_up))
        for _ in range(5):
            assert not take_step(fails=False)
    assert calls == ["fingerprints", "add_up"] * 3


class FunctionSpy(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the mode saw {function}")


class DispatchSpy(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the mode saw {function}")


@pytest.mark.parametrize("mode", [FunctionSpy, DispatchSpy, torch.enable_grad])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_copy_is_hidden_from_modes_and_from_autograd(mode, requires_grad):
    tensor = torch.ones(2, requires_grad=requires_grad)
    with mode():
        copy = unobserved_copy(tensor)
    assert copy.tolist() == [1, 1]
    assert copy.data_ptr() != tensor.data_ptr()
    assert not copy.requires_grad
