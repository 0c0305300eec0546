"""Spikes on several ranks: in a loop of one's own, and under each ``guard``."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe
from collsafe import SpikeError
from collsafe.integrations._shared import spikes as guard_spikes

from .. import simdevice
from ..contract.wires import launch_on
from . import test_guard_lightning as lit
from . import test_guard_trainer as hf
from .stacks import flatten, make_engine
from .support import batch, ddp, fails, fsdp, make_model

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")
two_ranks = pytest.mark.ranks(2, timeout=200)


def steady_loss(output):
    """It is near to 1, and its gradient is of much the same size for each batch."""
    return 1 + (output - output.detach()).mean()


def spoiled(loss, how):
    if how == "gradient":
        return loss.detach() + 1000 * (loss - loss.detach())
    if how == "overflow":
        return loss.detach() + 1e30 * (loss - loss.detach())
    return loss + how


@two_ranks
def test_ranks_that_spike_in_turn_accept_the_rise_together(rank):
    model = ddp()
    skipped = []
    for number in range(30):
        is_high = number >= 12 and number % 2 == rank
        with collsafe.agreed(model, skip=SpikeError, max_skips=6) as step:
            loss = steady_loss(model(batch(number)))
            collsafe.check_spike(loss=loss + 50 * is_high)
            loss.backward()
        if step.skipped:
            assert type(step.error) is SpikeError
            assert step.error.ranks == [number % 2]
            skipped.append(number)
        model.zero_grad()
    assert skipped == [12, 13, 14, 15, 16]


@two_ranks
def test_the_norm_of_sharded_gradients_is_whole():
    model = fsdp()
    model(batch(0)).sum().backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    collsafe.check_spike(norm=norm)
    assert f"[{norm.full_tensor().item()}]" in collsafe.check_spike.state_dict()["histories"]


def test_the_norm_under_a_scaler_is_the_true_one():
    model = nn.Linear(3, 1, bias=False)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.tensor([3.0, 4.0, 0.0]))).backward()
    assert guard_spikes._whole_gradients(model, scaler, torch.device("cpu")).norm == 5


# Trainer


def make_trainer(directory, spoil, steps, level=0.0, **options):
    """``spoil`` gives the harm by the number of the item. Step n has the items 4n to 4n + 3."""

    class Model(hf.Regression):
        def forward(self, x, number):
            return {"loss": spoiled(steady_loss(self.body(x)) + level, spoil.get(int(number), 0))}

    items = [{"x": torch.ones(8), "number": number} for number in range(int(4 * steps))]
    trainer = hf.make_trainer(directory, items, learning_rate=1e-4, **options)
    trainer.model = trainer.model_wrapped = Model()
    trainer._signature_columns = ["x", "number"]
    return trainer


def skips_of(trainer, resume=None, **options):
    collsafe.guard(trainer, **options).train(resume)
    return trainer._collsafe._log.skipped_steps


@two_ranks
@pytest.mark.parametrize("nonfinite", ["raise", pytest.param("ignore", marks=pytest.mark.slow)])
def test_trainer_skips_spikes_and_accepts_a_rise(nonfinite, shared_tmp_path):
    lone = {45: 9, 50: "gradient"}
    in_turn = {4 * step + step % 4: 50 for step in range(33, 42)}
    trainer = make_trainer(shared_tmp_path, lone | in_turn, 42)
    skips = skips_of(trainer, skip=SpikeError, max_skips=6, nonfinite=nonfinite)
    assert skips == [11, 12, 33, 34, 35, 36, 37]


@two_ranks
@pytest.mark.slow
def test_trainer_watches_only_if_asked_and_then_changes_no_bit(shared_tmp_path):
    assert skips_of(make_trainer(shared_tmp_path, {45: 50}, 13), skip=Exception) == []
    plain = make_trainer(shared_tmp_path, {}, 13)
    plain.train()
    guarded = make_trainer(shared_tmp_path, {}, 13)
    assert skips_of(guarded, skip=SpikeError) == []
    assert flatten(list(guarded.model.parameters())) == flatten(list(plain.model.parameters()))
    assert skips_of(make_trainer(shared_tmp_path, {45: "overflow"}, 13), skip=SpikeError) == [11]


@two_ranks
@pytest.mark.slow
def test_a_short_last_window_is_no_spike(shared_tmp_path):
    trainer = make_trainer(shared_tmp_path, {}, 44.5, gradient_accumulation_steps=8)
    assert skips_of(trainer, skip=SpikeError) == []
    assert trainer.state.global_step == 12


@two_ranks
@pytest.mark.slow
def test_a_retry_is_no_further_step_of_a_rise(shared_tmp_path):
    trainer = make_trainer(shared_tmp_path, dict.fromkeys(range(44, 80), 50), 20)
    assert skips_of(trainer, skip=SpikeError, retry=SpikeError) == [11, 12, 13, 14, 15]
    with fails(SpikeError, ranks=[1]):
        skips_of(make_trainer(shared_tmp_path, {45: 50}, 13), retry=SpikeError)


@two_ranks
@pytest.mark.slow
def test_a_long_sample_is_no_spike_to_a_loss_that_is_a_share_of_the_tokens(shared_tmp_path):
    class Model(hf.Regression):
        def forward(self, x, labels, num_items_in_batch=None, **kwargs):
            per_token = steady_loss(self.body(x)) * labels[0, 0]
            return {"loss": per_token * (labels != -100).sum() / num_items_in_batch}

    def item(tokens, loss=1):
        return {
            "x": torch.ones(8),
            "labels": torch.tensor([loss] * tokens + [-100] * (999 - tokens)),
        }

    items = [item(20 + number % 3) for number in range(16 * 13)]
    items[16 * 11] = item(900)
    items[16 * 12] = item(20, loss=10)
    trainer = hf.make_trainer(shared_tmp_path, items, gradient_accumulation_steps=8)
    trainer.model = trainer.model_wrapped = Model()
    trainer.model_accepts_loss_kwargs = True
    assert skips_of(trainer, skip=SpikeError) == [12]


@two_ranks
@pytest.mark.slow
def test_each_rank_of_a_trainer_resumes_its_own_history(rank, shared_tmp_path):
    def make(steps):
        saves = {"save_strategy": "steps", "save_steps": 10}
        return make_trainer(shared_tmp_path, {44: 20}, steps, level=100.0 * rank, **saves)

    assert skips_of(make(10), skip=SpikeError) == []
    assert skips_of(make(12), str(shared_tmp_path / "checkpoint-10"), skip=SpikeError) == [11]


# Lightning


def make_module(spoil, skipped, on_batch=None):
    """``spoil`` gives the harm on rank 1, by the number of the batch."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = make_model(buffers=False)

        def training_step(self, number, index):
            loss = steady_loss(self.body(batch(0))) + 100 * dist.get_rank()
            if on_batch is not None:
                on_batch()
            return spoiled(loss, spoil.get(int(number), 0) if dist.get_rank() else 0)

        def on_train_batch_end(self, outputs, number, index):
            if not outputs:
                skipped.append(int(number))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    return Module()


@two_ranks
def test_lightning_sees_the_norm_before_clipping_and_resumes(shared_tmp_path):
    def skips(spoil, numbers, epochs, **options):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            shared_tmp_path, "last", enable_version_counter=False
        )
        trainer = lit.make_trainer(gradient_clip_val=0.01, callbacks=[saver])
        trainer.fit_loop.max_epochs = epochs
        skipped = []
        collsafe.guard(trainer, skip=SpikeError).fit(
            make_module(spoil, skipped), numbers, **options
        )
        return skipped

    assert skips({11: 1000, 12: "gradient"}, range(14), 1) == [11, 12]
    assert skips({21: 1000}, range(20, 34), 2, ckpt_path=shared_tmp_path / "last.ckpt") == [21]


@two_ranks
@pytest.mark.slow
def test_a_scale_that_grows_is_no_spike():
    scaler = torch.amp.GradScaler("cpu", 2.0**-10, growth_factor=32, growth_interval=11)
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer = collsafe.guard(lit.make_trainer(plugins=[precision]), skip=SpikeError)
    skipped = []
    trainer.fit(make_module({13: "gradient"}, skipped), range(16))
    assert (skipped, scaler.get_scale()) == ([13], 2.0**-5)


@two_ranks
@pytest.mark.slow
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
@pytest.mark.parametrize("ending", [KeyError, SystemExit], ids=["rescue", "stop"])
def test_a_rescue_and_a_stop_keep_the_history(framework, ending, rank, shared_tmp_path):
    options = {"skip": SpikeError, "rescue": True, "stop_on": signal.SIGUSR1}
    calls = []

    def end_in_call(number):
        calls.append(None)
        if rank == 1 and len(calls) == number:
            if ending is KeyError:
                raise KeyError("batch")
            os.kill(os.getpid(), signal.SIGUSR1)

    if framework == "transformers":
        trainer = make_trainer(shared_tmp_path, {}, 15)
        trainer.model.register_forward_pre_hook(lambda *_: end_in_call(23))
        with pytest.raises(ending):
            skips_of(trainer, **options)
        assert skips_of(make_trainer(shared_tmp_path, {53: "gradient"}, 15), True, **options) == [
            13
        ]
        return

    def fit(module, **arguments):
        trainer = lit.make_trainer(default_root_dir=shared_tmp_path)
        collsafe.guard(trainer, **options).fit(module, range(15), **arguments)

    with pytest.raises(ending):
        fit(make_module({}, [], lambda: end_in_call(12)))
    (saved,) = shared_tmp_path.rglob("*.ckpt")
    skipped = []
    fit(make_module({1: "gradient", 13: "gradient"}, skipped), ckpt_path=saved)
    assert len(skipped) == 1


@pytest.mark.simulated
@pytest.mark.slow
def test_spikes_cost_no_further_read_of_a_device():
    def fit(spoil, **options):
        counts = []
        skipped = []
        module = make_module(spoil, skipped, lambda: counts.append(simdevice.synchronisations()))
        module.body = ddp(module.body)
        module.to = lambda *args, **kwargs: module
        trainer = lightning.Trainer(
            max_epochs=1,
            strategy=lightning.pytorch.strategies.SingleDeviceStrategy("cpu"),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=False,
        )
        collsafe.guard(trainer, **options).fit(module, range(15))
        return counts[11] - counts[10], skipped

    def body():
        reads, _ = fit({}, skip=KeyError)
        assert fit({12: 1000, 13: "gradient"}, skip=SpikeError) == (reads, [12, 13])

        values = [torch.tensor(1.0).to("sim"), torch.tensor(2).to("sim")]
        before = simdevice.synchronisations()
        collsafe.check_spike(*values)
        assert simdevice.synchronisations() == before + 1

    launch_on("sim", body, 2, timeout=120).values()


# DeepSpeed


@two_ranks
@pytest.mark.slow
def test_an_engine_skips_a_spike_and_resumes(rank, shared_tmp_path):
    pytest.importorskip("deepspeed")

    def train(engine, extras):
        before = engine.global_steps
        for extra in extras:
            engine.backward(steady_loss(engine(batch(0))) + extra * rank)
            engine.step()
        return engine.global_steps - before

    engine = collsafe.guard(make_engine(2), skip=SpikeError)
    assert train(engine, [0] * 10 + [9, 0]) == 11
    engine.save_checkpoint(shared_tmp_path, "tag", {"epoch": 3})

    resumed = collsafe.guard(make_engine(2), skip=SpikeError)
    _, client_state = resumed.load_checkpoint(shared_tmp_path)
    assert client_state["epoch"] == 3 and guard_spikes.CHECKPOINT_KEY not in client_state
    assert train(resumed, [9, 0]) == 1
