"""Spikes and reruns under FSDP, ZeRO and TRL, in an evaluation and inside ``together``."""

import math
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import collsafe
from collsafe import NonFiniteError, SpikeError
from collsafe.integrations._shared import spikes as guard_spikes

from .stacks import flatten, lightning_strategy
from .support import batch, ddp, fsdp, make_model, needs_fsdp2_to_average

pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]
BAD_VALUES = (NonFiniteError, SpikeError)
CPU = torch.device("cpu")


def outcomes(records):
    return [(record["kind"], record["ranks"]) for record in records if record["kind"] != "retry"]


def spoil_losses(trainer, factors):
    """On rank 1, multiply the gradient of a call of ``compute_loss``, by the call's number."""
    plain = trainer.compute_loss
    calls = []

    def compute_loss(*args, **kwargs):
        loss = plain(*args, **kwargs)
        factor = factors.get(len(calls), 1) if dist.get_rank() else 1
        calls.append(None)
        loss.register_hook(lambda gradient: gradient * factor)
        return loss

    trainer.compute_loss = compute_loss


@needs_fsdp2_to_average
def test_the_norm_of_a_sharded_model_is_that_of_the_plain_one():
    assert dist.get_world_size() == 2

    def norm_of(model):
        model(batch(0)).mean().backward()
        norm = guard_spikes._whole_gradients(model, None, CPU).norm.item()
        if getattr(model, "sharding_strategy", None) is ShardingStrategy.FULL_SHARD:
            assert guard_spikes._whole_gradients(model.module, None, CPU).norm.item() == norm
        return norm

    def fsdp1(strategy):
        model = make_model(buffers=False)
        return FullyShardedDataParallel(model, sharding_strategy=strategy, device_id=CPU)

    copies = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    expected = norm_of(fsdp1(ShardingStrategy.NO_SHARD))
    plain = torch.nn.parallel.DistributedDataParallel(make_model(buffers=False))
    assert norm_of(plain) == pytest.approx(expected)
    assert norm_of(fsdp1(ShardingStrategy.FULL_SHARD)) == pytest.approx(expected)
    assert norm_of(fsdp()) == pytest.approx(expected)
    assert norm_of(fsdp(mesh=copies)) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "factor"),
    [("fsdp1", 1e4), ("fsdp2", 1e4), ("zero2", math.nan), ("zero2", 1e4), ("zero3", 1e4)],
)
def test_a_sharded_trainer_undoes_a_passing_fault(stack, factor, rank, shared_tmp_path):
    assert dist.get_world_size() == 2
    from .test_trainer_stacks import losses, make_trainer, whole_state

    told = []
    trainer = make_trainer(stack, shared_tmp_path, range(12))
    spoil_losses(trainer, {23: factor})
    collsafe.guard(trainer, retry=BAD_VALUES, on_incident=told.append).train()
    sound = make_trainer(stack, shared_tmp_path, range(12))
    sound.train()
    assert outcomes(told) == ([] if rank else [("transient", [1])])
    assert whole_state(trainer) == whole_state(sound)
    assert losses(trainer) == pytest.approx(losses(sound))


@pytest.mark.slow
def test_a_sharded_batch_is_cut_though_one_rank_has_no_labels(shared_tmp_path):
    assert dist.get_world_size() == 2
    from .test_trainer_stacks import make_trainer

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    trainer = make_trainer("fsdp2", shared_tmp_path, range(2), **sizes)
    for row in trainer.train_dataset[2:4]:
        row["labels"] = torch.full((8,), -100)
    plain = trainer.compute_loss

    def compute_loss(model, inputs, *args, **kwargs):
        if len(inputs["input_ids"]) > 1:
            raise torch.OutOfMemoryError
        return plain(model, inputs, *args, **kwargs)

    trainer.compute_loss = compute_loss
    collsafe.guard(trainer, retry=torch.OutOfMemoryError, skip=SpikeError, exact=False).train()
    assert (trainer.state.global_step, trainer._collsafe._log.skipped_steps) == (2, [])
    assert trainer._collsafe._log.retries == 4


@pytest.mark.slow
def test_grpo_is_judged_by_its_gradient_and_not_by_its_loss(shared_tmp_path):
    assert dist.get_world_size() == 2
    from .test_guard_trl import make_online_trainer

    def reward(completions, **_):
        return [float(index) for index in range(len(completions))]

    trainer = make_online_trainer("GRPO", shared_tmp_path, reward, 14)
    plain = trainer.compute_loss

    def compute_loss(*args, **kwargs):
        # The advantages cancel but for rounding, until the completions differ in length.
        loss = plain(*args, **kwargs)
        return loss - loss.detach() + (0.05 if trainer.state.global_step == 12 else 1e-8)

    trainer.compute_loss = compute_loss
    spoil_losses(trainer, {27: 1e6})
    collsafe.guard(trainer, skip=SpikeError).train()
    assert trainer._collsafe._log.skipped_steps == [13]


@pytest.mark.slow
def test_an_evaluation_reruns_a_batch(rank, shared_tmp_path):
    assert dist.get_world_size() == 2
    from .test_guard_trainer import Items, make_trainer

    def evaluate(faults):
        def check(*_):
            collsafe.check_finite(faults.pop() if faults else 0.0)

        trainer = make_trainer(shared_tmp_path, Items(range(4)), Items(range(8)))
        trainer.model.register_forward_hook(check)
        collsafe.guard(trainer, retry=BAD_VALUES, on_incident=told.append)
        return trainer.evaluate()["eval_loss"]

    told = []
    assert evaluate([math.nan, 0.0] * rank) == evaluate([])
    assert outcomes(told) == ([] if rank else [("transient", [1])])


def test_a_rerun_inside_together_has_the_same_draws(rank):
    assert dist.get_world_size() == 2

    def train(faults):
        model = ddp(make_model(buffers=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        random.seed(rank)
        numpy.random.seed(rank)
        for number in collsafe.together(range(2 + 2 * rank), model, pad=True):
            for attempt in collsafe.attempts(model, retry=BAD_VALUES):
                with attempt:
                    factor = faults.pop() if faults else 1.0
                    factor *= random.random() + numpy.random.rand()
                    (model(batch(number)).mean() * factor).backward()
                    collsafe.check_finite([weight.grad for weight in model.parameters()])
                    optimizer.step()
                    optimizer.zero_grad()
        return flatten(list(model.parameters()))

    faults = [math.nan, 1.0, 1.0, 1.0, math.nan] * rank
    assert train(faults) == train([])
    assert not faults


@pytest.mark.slow
def test_lightning_over_fsdp_skips_a_window_and_accepts_a_rise_within_max_skips():
    assert dist.get_world_size() == 2
    from .test_guard_lightning import lightning, make_trainer
    from .test_spikes import make_module

    skipped = []
    spoil = {23: "gradient"} | dict.fromkeys(range(26, 40), 1000)
    trainer = make_trainer(lightning_strategy(lightning.pytorch, "fsdp"), accumulate_grad_batches=2)
    collsafe.guard(trainer, retry=SpikeError, skip=SpikeError, max_skips=2)
    trainer.fit(make_module(spoil, skipped), range(36))
    assert skipped == [23, 26, 27, 28, 29]
