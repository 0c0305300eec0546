"""``guard`` on a real ``DeepSpeedEngine``."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe

from .stacks import Zero, make_engine
from .support import batch, check_groups, fails, make_model
from .sweep import train_unguarded

deepspeed = pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = make_model(buffers=False)

    def forward(self, x):
        return self.body(x).square().mean()


class ZeroWithLoss(Zero):
    def __init__(self, stage):
        super().__init__(stage, 2, model=WithLoss())

    def forward(self, number):
        return self.model(batch(number))


def at_each_site(step):
    sites = ["module:body.3", "backward"]
    return [
        pytest.param(id=site, marks=pytest.mark.inject(f"oom@{site}:rank=1,step={step}"))
        for site in sites
    ]


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize((), at_each_site(3))
@pytest.mark.sampled
def test_a_guarded_engine_loses_its_window_only_in_backward(stage, request):
    stack = ZeroWithLoss(stage)
    assert collsafe.guard(collsafe.guard(stack.model), skip=torch.OutOfMemoryError) is stack.model
    kept = [0, 1, 2, 4] if "module:" in request.node.name else [0, 1, 4, 5]
    for number in range(kept[-1] + 1):
        stack.whole_step(number)
    assert stack.state() == train_unguarded(lambda: ZeroWithLoss(stage), kept)


@pytest.mark.inject("oom@backward:rank=1,step=2")
def test_a_peer_that_finished_its_backward_pass_skips_too():
    stack = ZeroWithLoss(0)  # It has no collective in a window's first micro-batch.
    collsafe.guard(stack.model, skip=torch.OutOfMemoryError)
    for number in [0, 1, 2, 4, 5]:
        stack.whole_step(number)
    assert stack.state() == train_unguarded(lambda: ZeroWithLoss(0), [0, 1, 4, 5])


@pytest.mark.parametrize((), at_each_site(1))
def test_without_skip_all_ranks_raise():
    stack = ZeroWithLoss(3)
    collsafe.guard(stack.model)
    stack.whole_step(0)
    with fails(torch.OutOfMemoryError, ranks=[1]):
        stack.whole_step(1)
    check_groups()


@pytest.mark.inject("oom@optimizer:rank=1")
def test_a_failure_in_step():
    stack = Zero(1)
    collsafe.guard(stack.model, skip=torch.OutOfMemoryError)
    with fails(collsafe.RankError, ranks=[1], recoverable=False):
        stack.whole_step(0)


def test_one_rank_may_evaluate_alone(rank):
    engine = collsafe.guard(make_engine(2))
    if rank == 0:
        with torch.no_grad():
            assert engine(batch(0)).shape == (6, 1)
    check_groups()


@pytest.mark.parametrize("guarded", [False, True])
def test_a_train_step_of_ones_own_that_reduces_its_metrics(guarded, rank):
    stack = Zero(2)
    engine = collsafe.guard(stack.model) if guarded else stack.model

    @collsafe.agreed(engine)
    def train_step(number):
        loss = stack.forward(number)
        engine.backward(loss)
        if (rank, number) == (1, 1):
            raise KeyError("metric")
        dist.all_reduce(loss.detach().clone())
        engine.step()

    train_step(0)
    with fails(KeyError, ranks=[1]):
        train_step(1)
    train_step(2)
    assert stack.state() == train_unguarded(lambda: Zero(2), [0, 2])


def make_pipeline():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
    model = deepspeed.PipelineModule(
        layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform"
    )
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": 3}
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config
    )[0]


@pytest.mark.parametrize(
    ("method", "culprit"), [("train_batch", 0), ("train_batch", 1), ("eval_batch", 1)]
)
def test_a_pipeline(method, culprit, rank):
    engine = make_pipeline()
    run, data = getattr(collsafe.guard(engine), method), ((batch(n), batch(n)) for n in range(100))
    assert run(data).isfinite()
    calls = iter(range(100))

    def fail(*args):
        if rank == culprit and next(calls) == 1:
            raise ValueError("in a stage")

    engine.module.forward_funcs[0].register_forward_hook(fail)
    if method == "train_batch":
        assert collsafe.guard(engine, skip=ValueError).train_batch(data).isnan()
        assert (
            run(data).isfinite()
            and engine.global_steps == 2
            and torch.equal(next(data)[0], batch(9))
        )
    else:
        with fails(collsafe.RankError, ranks=[culprit], recoverable=False) as caught:
            run(data)
        assert "ValueError: in a stage" in str(caught.error) and "data to evaluate" in str(
            caught.error
        )
    check_groups()
