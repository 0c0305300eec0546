"""What ``guard`` does about NaN, Inf and runs that do not learn."""

import math

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe import NonFiniteError

from . import test_guard_deepspeed as on_deepspeed
from . import test_guard_lightning as on_lightning
from .stacks import flatten
from .support import batch, fails, fsdp
from .sweep import train_unguarded
from .test_guard_trainer import QUIET, Items, losses, make_trainer, state, transformers

pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]
BOTH = pytest.mark.parametrize("bad", [math.nan, math.inf])


def faults(*places):
    specs = [f"{fault}@{place}" for place in places for fault in ("nan", "inf")]
    return pytest.mark.parametrize(
        (), [pytest.param(id=spec, marks=pytest.mark.inject(spec)) for spec in specs]
    )


def reports(caplog):
    """Those of all ranks."""
    gathered = [None, None]
    dist.all_gather_object(gathered, [text for text in caplog.messages if "reported once" in text])
    return gathered[0] + gathered[1]


def logged(trainer, key="frac_nonfinite_loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def are_finite(model):
    return all(parameter.isfinite().all() for parameter in model.parameters())


class Spoiled(Items):
    def __init__(self, numbers, spoiled, bad):
        super().__init__(numbers)
        self.spoiled, self.bad = spoiled, bad

    def __getitem__(self, index):
        item = super().__getitem__(index)
        return {**item, "labels": item["labels"] + self.bad} if index in self.spoiled else item


@BOTH
def test_trainer_stops_before_the_update_and_names_the_inputs(bad, shared_tmp_path):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Spoiled(range(16), [7], bad)))
    with fails(NonFiniteError, ranks=[1]) as caught:
        trainer.train()
    assert "the loss (float32) has 1" in str(caught.error)
    assert "the inputs are non-finite: inputs['labels']" in str(caught.error)
    assert trainer.state.global_step == 1 and are_finite(trainer.model)


@faults("backward:step=2", "optimizer:step=1")
def test_trainer_names_the_rank_of_a_bad_gradient(shared_tmp_path):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(16))))
    with fails(NonFiniteError, ranks=[1]) as caught:
        trainer.train()
    assert "gradient of body." in str(caught.error) and are_finite(trainer.model)


@pytest.mark.parametrize(
    "module",
    [
        pytest.param("body.1.3", marks=pytest.mark.inject("nan@module:body.1.3:step=2")),
        # The last layer, since a tanh after it would make Inf finite again.
        pytest.param("body.1.5", marks=pytest.mark.inject("inf@module:body.1.5:step=2")),
    ],
)
def test_locate(module, shared_tmp_path):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(16))), locate=True)
    with fails(NonFiniteError, ranks=[1]) as caught:
        trainer.train()
    assert f"The first non-finite output is that of {module} [Linear]" in str(caught.error)


@BOTH
def test_trainer_skips(bad, shared_tmp_path):
    trainer = make_trainer(shared_tmp_path, Spoiled(range(16), [7], bad), logging_steps=1)
    collsafe.guard(trainer, skip=NonFiniteError).train()
    reference = make_trainer(shared_tmp_path, Items([*range(4), *range(8, 16)]), logging_steps=1)
    reference.train()
    assert (state(trainer), losses(trainer)) == (state(reference), losses(reference))
    assert logged(trainer) == [0, 0.25, 0, 0]


@BOTH
@pytest.mark.parametrize(("spoiled", "share"), [([13, 15], 0.5), ([15], 0.25)])
def test_trainer_warns_and_logs_the_truth(spoiled, share, bad, shared_tmp_path, caplog):
    trainer = make_trainer(
        shared_tmp_path, Spoiled(range(16), spoiled, bad), logging_steps=1, max_grad_norm=0
    )
    collsafe.guard(trainer, nonfinite="warn").train()
    assert logged(trainer) == [0, 0, 0, share]
    assert [math.isfinite(loss) for loss in losses(trainer)] == [True, True, True, False]
    (report,) = reports(caplog)
    assert report.startswith("collsafe: on rank 1, the loss")


@BOTH
def test_evaluation_has_its_prefix_and_leaks_nothing(bad, shared_tmp_path):
    spoiled = Spoiled(range(4), [3], bad)

    class Predicts(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            assert trainer.predict(spoiled).metrics["test_frac_nonfinite_loss"] == 0.25

    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(8))))
    metrics = trainer.evaluate(spoiled, metric_key_prefix="held_out")
    assert metrics["held_out_frac_nonfinite_loss"] == 0.25 and not math.isfinite(
        metrics["held_out_loss"]
    )
    assert logged(trainer, "held_out_frac_nonfinite_loss") == [0.25]
    trainer.add_callback(Predicts())
    trainer.train()
    assert logged(trainer) == [0]


def test_ignore_looks_at_nothing(shared_tmp_path):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Spoiled(range(16), [1], math.nan)))
    collsafe.guard(trainer, nonfinite="ignore").train()
    assert not logged(trainer) and not are_finite(trainer.model)
    with pytest.raises(ValueError, match='"raise", "warn" or "ignore"'):
        collsafe.guard(trainer, nonfinite=False)


def test_a_loss_of_zero_is_reported_once(rank, shared_tmp_path, caplog):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(60))))
    trainer.model.register_forward_hook(
        lambda module, args, output: {"loss": output["loss"] * (1 - rank)}
    )
    trainer.train()
    (report,) = reports(caplog)
    assert "on rank 1, the loss has been exactly 0 for 10 steps" in report


def pretrained_trainer(directory, model, rows, **options):
    options |= QUIET | {
        "per_device_train_batch_size": 1,
        "logging_steps": 1,
        "train_sampling_strategy": "sequential",
    }
    arguments = transformers.TrainingArguments(
        directory, use_cpu=True, ddp_backend="gloo", **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    assert trainer.args.world_size == 2
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_t5_in_float16(guarded, shared_tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        "google-t5/t5-small", dtype=torch.float16
    )
    rows = [{"input_ids": [13959, 1566, 12, 2968, 10, 8774, 1], "labels": [1630, 32, 1]}] * 6
    trainer = pretrained_trainer(shared_tmp_path, model, rows, max_steps=3, optim="adamw_torch")
    if not guarded:
        trainer.train()
        assert (
            losses(trainer)[0] > 0 and losses(trainer)[1:] == [0.0, 0.0] and not are_finite(model)
        )
        return
    with pytest.raises(
        NonFiniteError, match=r"weights were already non-finite.*float16.*Adam's eps"
    ):
        collsafe.guard(trainer).train()
    assert trainer.state.global_step == 1


@pytest.mark.parametrize("averaged", [False, True], ids=["NaN", "zero"])
def test_labels_that_were_truncated_away(averaged, shared_tmp_path, caplog):
    def row(prompt):
        return {
            "input_ids": ([2] * prompt + [3, 4, 5, 6])[:6],
            "labels": ([-100] * prompt + [3, 4, 5, 6])[:6],
        }

    from .test_guard_trl import tiny_language_model

    model = tiny_language_model()[0]
    trainer = pretrained_trainer(
        shared_tmp_path,
        model,
        [row(2), row(7)] * 3,
        max_steps=3,
        average_tokens_across_devices=averaged,
    )
    collsafe.guard(trainer).train()
    assert are_finite(model) and logged(trainer) == [0 if averaged else 0.5] * 3
    assert len(reports(caplog)) == (1 if averaged else 2)
    for text in reports(caplog):
        assert "rank 1" in text and "no supervised token: all labels are -100" in text


def test_float16_overflow(rank):
    class Half(on_lightning.Regression):
        def training_step(self, inputs, index):
            return (self.body(inputs.half()).abs() + 300 * rank).pow(3).mean()

    with fails(NonFiniteError, ranks=[1]) as caught:
        on_lightning.fit(
            collsafe.guard(on_lightning.make_trainer()), range(2), lambda: Half().half()
        )
    assert "Likely cause: float16 overflow" in str(caught.error)


@faults("backward:step=1")
def test_the_rank_of_a_bad_gradient_under_fsdp():
    from collsafe.integrations._shared.health import Health
    from collsafe.integrations._shared.options import Options

    model, health = fsdp(), Health(Options())
    with fails(NonFiniteError, ranks=[1]):
        for number in range(2):
            with collsafe.agreed(model):
                loss = model(batch(number)).sum()
                with health.backward(model, scaled=False):
                    loss.backward()
                health.before_update()


class Recorder(on_lightning.lightning.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.shares = []

    def log_metrics(self, metrics, step=None):
        self.shares += [value for key, value in metrics.items() if key == "frac_nonfinite_loss"]


@faults("module:body.5:step=2", "backward:step=2", "optimizer:step=2")
@pytest.mark.parametrize("kind", [on_lightning.Regression, on_lightning.Manual])
@pytest.mark.sampled
def test_lightning_skips(kind, request):
    trainer = on_lightning.make_trainer(log_every_n_steps=2)
    trainer.logger = logger = Recorder()
    if "optimizer" in request.node.name and kind is on_lightning.Regression:
        # The site comes before the closure, so it spoils only the last step's gradients, which are
        # then zeroed.
        assert on_lightning.fit(collsafe.guard(trainer), range(4), kind)[1] == 4
        return
    result = on_lightning.fit(collsafe.guard(trainer, skip=NonFiniteError), range(4), kind)
    assert result == on_lightning.fit(on_lightning.make_trainer(), [0, 1, 3], kind)
    assert logger.shares == [0, 0.25 if "module" in request.node.name else 0]


def test_overflows_are_left_to_a_scaler_until_it_drops_too_many(rank, caplog):
    class Overflowing(on_lightning.Regression):
        def training_step(self, inputs, index):
            loss = self.body(inputs).square().mean()
            loss.register_hook(lambda gradient: gradient * (math.inf if rank else 1))
            return loss

    amp = on_lightning.lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu")
    )
    trainer = collsafe.guard(on_lightning.make_trainer(plugins=[amp]))
    on_lightning.fit(trainer, range(30), Overflowing)
    (report,) = reports(caplog)
    assert "dropped 25 updates in a row" in report and are_finite(trainer.lightning_module)


@faults("module:body.5:step=3", "backward:step=3")
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.sampled
def test_deepspeed_skips(stage, request):
    stack, shares = on_deepspeed.ZeroWithLoss(stage), []
    engine = collsafe.guard(stack.model, skip=NonFiniteError)
    for number in range(6):
        stack.whole_step(number)
        shares += [engine.frac_nonfinite_loss] if number % 2 else []
    assert shares == [0, 0.25 if "module" in request.node.name else 0, 0]
    assert stack.state() == train_unguarded(lambda: on_deepspeed.ZeroWithLoss(stage), [0, 1, 4, 5])


def test_updates_that_zero_drops_are_reported(rank, caplog):
    stack = on_deepspeed.ZeroWithLoss(2)
    engine, before = (
        collsafe.guard(stack.model, nonfinite="warn"),
        flatten(list(stack.model.parameters())),
    )
    for number in range(52):
        engine.backward(engine(batch(number) * (math.nan if rank else 1)))
        engine.step()
    first, second = sorted(reports(caplog), reverse=True)
    assert "on rank 1, the loss" in first and "dropped 25 updates in a row" in second
    assert (engine.frac_nonfinite_loss, flatten(list(engine.parameters()))) == (0.5, before)


@BOTH
def test_a_pipeline(bad):
    engine = collsafe.guard(on_deepspeed.make_pipeline())
    data = ((batch(number), batch(number) + (bad if number == 4 else 0)) for number in range(100))
    engine.train_batch(data)
    assert engine.frac_nonfinite_loss == 0
    with fails(NonFiniteError, ranks=[1]) as caught:
        engine.train_batch(data)
    assert "raised NonFiniteError" in str(caught.error) and are_finite(engine)
