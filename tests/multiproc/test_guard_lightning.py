"""``guard`` on Lightning's ``Trainer``."""

import contextlib
import copy
import pickle
import random

import pytest
import torch

import collsafe
from collsafe.integrations._shared.replay import Replay

from .stacks import adamw, flatten, lightning_strategy, state_of_engine
from .support import batch, fails, make_model
from .sweep import SAMPLE, Injected, boundaries

lightning = pytest.importorskip("lightning")
pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = make_model()

    def training_step(self, inputs, index):
        loss = self.body(inputs).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, inputs, index):
        if self.global_rank == 1 and index == 1:
            raise KeyError("in validation")
        self.log("checked", self.body(inputs).mean(), sync_dist=True, on_step=True)

    def configure_optimizers(self):
        optimizer = adamw(self)
        return [optimizer], [
            {
                "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
                "interval": "step",
            }
        ]


class Unbuffered(Regression):
    def __init__(self):
        super().__init__()
        self.body = make_model(buffers=False)


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(inputs, index))
        self.optimizers().step()


def make_trainer(strategy="ddp", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = "callbacks" in options
    where = {
        "accelerator": "cpu",
        "devices": 2,
        "strategy": strategy,
        "use_distributed_sampler": False,
    }
    return lightning.Trainer(max_epochs=1, num_sanity_val_steps=0, **where, **quiet, **options)


def fit(trainer, numbers, kind=Regression, **options):
    model = kind()
    trainer.fit(
        model, torch.utils.data.DataLoader([batch(number) for number in numbers], None), **options
    )
    assert trainer.world_size == 2
    return flatten(
        list(model.parameters()),
        list(getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0]).state.values()),
    ), trainer.global_step


def faults(*places):
    return [pytest.param(id=place, marks=pytest.mark.inject(f"oom@{place}")) for place in places]


@pytest.fixture
def no_replay(monkeypatch):
    """Makes a failure in forward cost the window too, as where that cannot be replayed."""
    monkeypatch.setattr(Replay, "can_follow", lambda *_: False)


def test_a_healthy_run_is_unchanged():
    trainer = collsafe.guard(collsafe.guard(make_trainer()))
    assert pickle.loads(pickle.dumps(trainer))._collsafe.options == trainer._collsafe.options, (
        "ddp_spawn needs this"
    )
    assert fit(trainer, range(4)) == fit(make_trainer(), range(4))


@pytest.mark.parametrize(
    ("kind", "window", "kept"),
    [(Regression, 1, [0, 1, 3, 4, 5]), (Regression, 2, [0, 1, 4, 5]), (Manual, 1, [0, 1, 3, 4, 5])],
)
@pytest.mark.parametrize((), faults("forward:step=2", "backward:rank=0,step=2"))
@pytest.mark.sampled
def test_a_skipped_batch_leaves_no_trace(kind, window, kept, no_replay):
    trainer = collsafe.guard(
        make_trainer(accumulate_grad_batches=window), skip=torch.OutOfMemoryError
    )
    assert fit(trainer, range(6), kind) == fit(
        make_trainer(accumulate_grad_batches=window), kept, kind
    )


@pytest.mark.parametrize("kind", ["fsdp", "zero2", "zero3"] + ["ddp"] * bool(SAMPLE))
def test_nor_does_one_that_fails_at_a_collective(kind, rank, no_replay):
    def run(numbers, case=None):
        def visit(boundary):
            seen.add(boundary)
            if (rank, boundary) == case:
                raise Injected

        def run_batch(*args, **kwargs):
            with boundaries(visit) if loop.batch_idx == 3 else contextlib.nullcontext():
                return plain(*args, **kwargs)

        strategy = "ddp" if kind == "ddp" else lightning_strategy(lightning.pytorch, kind)
        trainer = make_trainer(strategy, accumulate_grad_batches=2)
        loop, plain = (
            trainer.fit_loop.epoch_loop,
            trainer.fit_loop.epoch_loop.automatic_optimization.run,
        )
        loop.automatic_optimization.run = run_batch
        found = fit(
            collsafe.guard(trainer, skip=Injected) if case else trainer, numbers, Unbuffered
        )
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        return (state_of_engine(trainer.strategy.model) if "zero" in kind else found), rate

    seen = set()
    expected = run([0, 1, 4, 5])
    cases = [(culprit, boundary) for culprit in (0, 1) for boundary in sorted(seen)]
    for case in random.Random(kind).sample(cases, min(len(cases), SAMPLE or 1)):
        assert run(range(6), case) == expected, case


@pytest.mark.parametrize((), faults("data:step=2", "forward:step=2", "backward:step=2"))
def test_a_checkpoint_on_exception_completes(shared_tmp_path):
    callback = lightning.pytorch.callbacks.OnExceptionCheckpoint(shared_tmp_path)
    with fails(torch.OutOfMemoryError, ranks=[1]):
        fit(
            collsafe.guard(make_trainer(callbacks=[callback], default_root_dir=shared_tmp_path)),
            range(6),
        )
    saved = torch.load(shared_tmp_path / "on_exception.ckpt", weights_only=False)
    assert saved["global_step"] == 2


def test_an_error_in_validation():
    loader = torch.utils.data.DataLoader([batch(0)] * 3, None)
    with fails(KeyError, ranks=[1]):
        fit(collsafe.guard(make_trainer()), range(2), val_dataloaders=loader)


@pytest.mark.parametrize("copy_of", [copy.copy, copy.deepcopy])
def test_a_copy_is_guarded_by_itself(copy_of):
    trainer = collsafe.guard(make_trainer())
    twin = copy_of(trainer)
    assert twin._run_stage.__self__._trainer is twin
    assert trainer._run_stage.__self__._trainer is trainer
    if copy_of is copy.deepcopy:
        with fails(KeyError, ranks=[1]):
            fit(twin, range(2), val_dataloaders=torch.utils.data.DataLoader([batch(0)] * 3, None))
        assert (twin.global_step, trainer.global_step) == (2, 0)
