"""The gradient's norm under DeepSpeed, and a resume on a rank that has no history of its own."""

import json

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import SpikeError
from collsafe.integrations import _entrances
from collsafe.integrations._shared import spikes as guard_spikes

from .stacks import lightning_strategy, make_engine, start_deepspeed, state_of_engine
from .support import batch, make_model
from .test_spikes import make_module, spoiled, steady_loss

pytest.importorskip("deepspeed")
pytestmark = [
    pytest.mark.ranks(2, timeout=100),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.slow,
]
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6}}
BF16 = {"bf16": {"enabled": True}}
WIDE_SUMS = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {"zero": {"offload_optimizer": {"device": "cpu"}}}


def train(engine, harms):
    """Each harm is that of one step on rank 1. Returns how many steps have updated."""
    before = engine.global_steps
    for harm in harms:
        loss = steady_loss(engine(batch(0)))
        engine.backward(spoiled(loss, harm if dist.get_rank() else 0))
        engine.step()
    return engine.global_steps - before


def test_the_norm_is_that_under_ddp(monkeypatch):
    assert dist.get_world_size() == 2
    accelerator = start_deepspeed().get_accelerator()
    monkeypatch.setattr(accelerator, "is_fp16_supported", lambda: True)
    plain = torch.nn.parallel.DistributedDataParallel(make_model(buffers=False))
    for number in range(2):
        (plain(batch(number)).square().mean() / 2).backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()

    cases = [(stage, options) for stage in range(4) for options in ({}, FP16, BF16)]
    for stage, options in [*cases, (1, WIDE_SUMS), (2, OFFLOAD), (3, OFFLOAD)]:
        engine = make_engine(stage, window=2, gradient_clipping=1e-3, **options)
        collsafe.guard(engine, skip=SpikeError)
        dtype = next(engine.parameters()).dtype
        for number in range(2):
            engine.backward(engine(batch(number).to(dtype)).float().square().mean())
            engine.step()
        (norm,) = engine._collsafe._health.spikes._memory.histories[guard_spikes._NORM].values
        tolerance = 1e-5 if dtype is torch.float32 else 0.03
        used = expected
        if (stage, options) == (0, FP16):
            # Some releases divide by a scale there that they have not applied to the loss.
            used = float(engine.get_global_grad_norm()) / engine.optimizer.loss_scale
        assert norm == pytest.approx(used, rel=tolerance), (stage, options)


def test_a_spike_in_the_gradient_alone_is_skipped_exactly():
    assert dist.get_world_size() == 2
    for stage in range(4):
        engine = collsafe.guard(make_engine(stage), skip=SpikeError)
        assert train(engine, [0] * 11 + ["gradient", 0]) == 12
        sound = make_engine(stage)
        train(sound, [0] * 12)
        assert state_of_engine(engine) == state_of_engine(sound)


def test_a_rank_that_fails_before_the_norm_leaves_no_peer_waiting(rank):
    assert dist.get_world_size() == 2
    engine = make_engine(2)
    plain = engine.step
    faults = [False, rank == 1, False]

    def step():
        if faults.pop():
            raise KeyError
        plain()

    engine.step = step
    collsafe.guard(engine, skip=(SpikeError, KeyError))
    assert train(engine, [0] * 3) == 2


def test_lightning_skips_a_spike_in_an_engines_gradient():
    assert dist.get_world_size() == 2
    from .test_guard_lightning import lightning, make_trainer

    skipped = []
    strategy = lightning_strategy(lightning.pytorch, "zero2")
    strategy.config["zero_allow_untested_optimizer"] = True
    trainer = make_trainer(strategy)
    collsafe.guard(trainer, skip=SpikeError).fit(make_module({12: "gradient"}, skipped), range(14))
    assert skipped == [12]


def test_a_rank_takes_a_peers_history_if_it_fits(monkeypatch, shared_tmp_path):
    assert dist.get_world_size() == 2
    monkeypatch.setattr(guard_spikes, "_MAX_RANKS_SAVED", 1)
    engine = collsafe.guard(make_engine(0), skip=SpikeError)
    train(engine, [0] * 11)
    engine.save_checkpoint(shared_tmp_path)
    # What a rank writes alone, as in a rescue, has nothing from the checkpoint before.
    train(engine, [0])
    (text,) = engine._collsafe._health.spikes.state().values()
    assert list(dict(json.loads(text))) == [dist.get_rank()]

    for harms, updates in [([0, 9, 0], 2), (["gradient", 0], 1), ([9, 9, 9], 3)]:
        resumed = collsafe.guard(make_engine(0), skip=SpikeError)
        resumed.load_checkpoint(shared_tmp_path)
        assert train(resumed, harms) == updates


def test_an_engine_that_is_guarded_at_its_first_step_resumes(monkeypatch, shared_tmp_path):
    assert dist.get_world_size() == 2
    engine = collsafe.guard(make_engine(2), skip=SpikeError)
    train(engine, [0] * 11)
    engine.save_checkpoint(shared_tmp_path)

    monkeypatch.setattr(_entrances, "_listeners", [])
    _entrances.listen(lambda use: collsafe.guard(use.obj, skip=SpikeError))
    resumed = make_engine(2)
    _, client_state = resumed.load_checkpoint(shared_tmp_path)
    assert guard_spikes.CHECKPOINT_KEY not in client_state
    assert train(resumed, [9, 0]) == 1


def test_a_pipeline_skips_a_spike_in_the_gradient():
    assert dist.get_world_size() == 2
    deepspeed = start_deepspeed()
    harms = [0, "gradient", *[0] * 11]

    def loss_of(output, labels):
        return spoiled(steady_loss(output), harms.pop())

    layers = [torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=loss_of)
    engine = collsafe.guard(make_engine(0, model=model), skip=SpikeError)
    for _ in range(13):
        engine.train_batch(iter([(batch(0), batch(0))]))
    assert engine.global_steps == 12
