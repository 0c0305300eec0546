"""The numbers of a guarded trainer are those of an undisturbed run, after a retry or a stop."""

import signal

import pytest
import torch
from torch.nn import functional

import collsafe

from . import test_guard_lightning as lit
from . import test_guard_trainer as hf
from .support import batch, fails
from .test_guard_retry import OOM, limit
from .test_stopping import SEND_SIGNAL, Epochs, Logger

pytestmark = [pytest.mark.ranks(2, timeout=300), pytest.mark.filterwarnings("ignore")]


def contrastive(outputs):
    return functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


LOSSES = {
    "mean": lambda outputs: outputs.square().mean(),
    "sum": lambda outputs: outputs.square().sum(),
    "contrastive": contrastive,
}


def evaluate(directory, loss, rows=None, **options):
    class Model(hf.Regression):
        def forward(self, x, labels):
            return {"loss": loss(self.body(x) - labels)}

    trainer = hf.make_trainer(
        directory, hf.Items([0]), hf.Items(range(14)), per_device_eval_batch_size=7
    )
    trainer.model = trainer.model_wrapped = Model()
    if rows is None:
        return trainer.evaluate()["eval_loss"]
    refused = limit(trainer.model.body, rows)
    found = collsafe.guard(trainer, retry=OOM, **options).evaluate()["eval_loss"]
    assert bool(refused) == bool(trainer.args.process_index)
    return found


@pytest.mark.parametrize("kind", ["mean", "sum"])
def test_trainer_finds_how_the_loss_of_an_evaluation_adds_up(kind, shared_tmp_path):
    expected = evaluate(shared_tmp_path, LOSSES[kind])
    assert evaluate(shared_tmp_path, LOSSES[kind], rows=4) == pytest.approx(expected, rel=1e-5)


def test_random_draws_are_no_reason_to_refuse(shared_tmp_path):
    def noisy(outputs):
        return (100 + 10 * torch.randn_like(outputs)).sum()

    assert evaluate(shared_tmp_path, noisy, rows=4) == pytest.approx(700, rel=0.2)


@pytest.mark.parametrize(
    ("kind", "rows", "reason"),
    [("contrastive", 4, "differs from cut to cut"), ("sum", 1, "pieces of one row")],
)
def test_a_loss_that_cannot_be_known_is_refused(kind, rows, reason, shared_tmp_path):
    with fails(OOM, ranks=[1]) as caught:
        evaluate(shared_tmp_path, LOSSES[kind], rows)
    assert reason in str(caught.error) and "exact=False" in str(caught.error)
    assert evaluate(shared_tmp_path, LOSSES[kind], rows, exact=False) > 0


class Summing(lit.Unbuffered):
    def training_step(self, inputs, index):
        outputs = self.body(inputs)
        loss = outputs.square().sum()
        self.log_dict({"loss": loss, "term": outputs.abs().sum(), "mean": outputs.mean()})
        return loss

    def validation_step(self, inputs, index):
        outputs = self.body(inputs)
        self.log("val_sum", outputs.square().sum(), sync_dist=True)
        self.log("val_mean", outputs.square().mean(), reduce_fx="sum")
        self.log("val_max", outputs.max(), reduce_fx="max")
        return {"loss": outputs.square().sum()}

    def on_validation_batch_end(self, outputs, *_):
        self.log("returned", outputs["loss"])


def test_lightning_logs_sums_as_sums_and_means_as_means(rank):
    def run(is_guarded):
        trainer = lit.make_trainer()
        model = Summing()
        refused = []
        if is_guarded:
            refused = limit(model.body[-1], 3)
            collsafe.guard(trainer, retry=OOM)
        loader = torch.utils.data.DataLoader([batch(0)], None)
        trainer.fit(model, loader, loader)
        assert bool(refused) == bool(is_guarded and rank)
        return {name: value.item() for name, value in trainer.callback_metrics.items()}

    assert run(True) == pytest.approx(run(False), rel=1e-3)


@pytest.mark.parametrize("extra_batches", [0, 1])
def test_lightning_refuses_a_contrastive_evaluation(extra_batches, rank):
    class Model(lit.Unbuffered):
        def validation_step(self, inputs, index):
            self.log("val_loss", contrastive(self.body(inputs)))

    model = Model()
    limit(model.body[-1], 3)
    loader = torch.utils.data.DataLoader([batch(0)] * (1 + extra_batches * rank), None)
    with fails(RuntimeError, ranks=[1]) as caught:
        collsafe.guard(lit.make_trainer(), retry=OOM).validate(model, loader, verbose=False)
    assert "'val_loss'" in str(caught.error) and "exact=False" in str(caught.error)


def fit(folder, entries, signal_at=None, resumes=False):
    """Two epochs of four batches, with a validation after every third. One loss is NaN."""
    from torchmetrics import CatMetric, MeanMetric

    class Model(lit.Unbuffered):
        def __init__(self):
            super().__init__()
            self.logged = MeanMetric()
            self.by_hand = CatMetric()

        def on_train_epoch_start(self):
            self.by_hand.reset()

        def training_step(self, inputs, index):
            if (4 * self.current_epoch + index, self.global_rank) == (signal_at, 1):
                SEND_SIGNAL()
            loss = self.body(inputs).square().mean()
            self.logged.update(loss)
            self.by_hand.update(loss)
            self.log("logged", self.logged, on_step=False, on_epoch=True)
            self.log("own", loss, on_epoch=True)
            self.log("all", loss, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="sum")
            return loss + (torch.nan if index == 0 else 0)

        def validation_step(self, inputs, index):
            self.log("checked", self.body(inputs).mean())

        def on_train_epoch_end(self):
            self.log("by_hand", self.by_hand.compute().sum())
            self.log("monitored", self.trainer.callback_metrics["checked"])

    callback = lit.lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=0)
    trainer = lit.make_trainer(callbacks=[callback], val_check_interval=3, log_every_n_steps=3)
    trainer.fit_loop.max_epochs = 2
    trainer.logger = Logger(entries)
    collsafe.guard(trainer, stop_on=signal.SIGUSR1)
    validation = torch.utils.data.DataLoader([batch(9)], batch_size=None)
    trainer.fit(Model(), Epochs(), validation, ckpt_path="last" if resumes else None)


def test_lightning_resumes_with_the_sums_of_its_epoch(shared_tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_gather_object", None)  # It would unpickle.
    expected = []
    fit(shared_tmp_path / "whole", expected)
    assert any("own_epoch" in metrics for _, metrics in expected)

    for signal_at in (0, 2, 3):  # Before a log, at a validation, and at the end of the epoch.
        folder = shared_tmp_path / str(signal_at)
        entries = []
        with pytest.raises(SystemExit):
            fit(folder, entries, signal_at)
        (checkpoint,) = folder.iterdir()
        torch.load(checkpoint, weights_only=True)
        fit(folder, entries, resumes=True)
        assert entries == expected, signal_at


def test_a_stop_waits_for_the_update_of_a_module_that_accumulates_by_hand(shared_tmp_path):
    class Model(lit.Manual):
        def training_step(self, inputs, index):
            if (index, self.global_rank) == (2, 1):
                SEND_SIGNAL()
            self.manual_backward(self.body(inputs).square().mean())
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    callback = lit.lightning.pytorch.callbacks.ModelCheckpoint(shared_tmp_path, save_top_k=0)
    trainer = collsafe.guard(lit.make_trainer(callbacks=[callback]), stop_on=signal.SIGUSR1)
    with pytest.raises(SystemExit):
        lit.fit(trainer, range(6), Model)
    assert [path.name for path in shared_tmp_path.iterdir()] == ["last-step=2.ckpt"]
