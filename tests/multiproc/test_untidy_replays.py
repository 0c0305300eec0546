"""A replay gives the gradients that the window's batches gave at first, or the window is lost."""

import pytest
import torch
import torch.distributed as dist

import collsafe

from . import test_guard_lightning as lit
from .stacks import flatten
from .support import batch

pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]


class BadBatch(Exception):
    pass


class Numbered(lit.Unbuffered):
    """Its batches are a number and rows. Rank 1 fails on the number ``bad``."""

    def __init__(self, bad=None):
        super().__init__()
        self.bad = bad

    def training_step(self, inputs, index):
        number, rows = inputs
        loss = self.loss_of(number, rows)
        if (number, dist.get_rank()) == (self.bad, 1):
            raise BadBatch
        return loss

    def loss_of(self, number, rows):
        return self.body(rows).square().mean()


def numbered(numbers):
    return [(number, batch(number)) for number in numbers]


def fit(model, data, trainer_options=(), **options):
    trainer = lit.make_trainer(accumulate_grad_batches=3, **dict(trainer_options))
    if model.bad is not None:
        collsafe.guard(trainer, **{"skip": BadBatch} | options)
    torch.manual_seed(0)
    trainer.fit(model, torch.utils.data.DataLoader(data, None))
    assert trainer.world_size == 2
    return flatten(list(model.parameters())), trainer.global_step


@pytest.mark.parametrize("draws_in_step", [0, 1])
def test_a_loader_that_draws_its_rows_gives_none_of_them_twice(draws_in_step):
    class Drawn(torch.utils.data.Dataset):
        def __init__(self):
            self.given = []

        def __len__(self):
            return 6

        def __getitem__(self, number):
            self.given.append(torch.randn_like(batch(0)))
            return number, self.given[-1]

    class Noisy(Numbered):
        def loss_of(self, number, rows):
            # The draw changes the loss, but not its gradient.
            return super().loss_of(number, rows) + torch.rand(draws_in_step).sum()

    data = Drawn()
    found = fit(Noisy(bad=2), data)
    assert len({rows.sum().item() for rows in data.given}) == 6

    class Gap(Numbered):
        def loss_of(self, number, rows):
            return super().loss_of(number, rows) * (number != 2)

    assert found == fit(Gap(), list(enumerate(data.given)))


class WeighedByAHook(Numbered):
    def on_train_batch_start(self, inputs, index):
        self.weight = inputs[0] + 1

    def loss_of(self, number, rows):
        return self.weight * super().loss_of(number, rows)


class UsesUpATable(Numbered):
    def setup(self, stage):
        table = dict.fromkeys(range(6), 2.0)
        self.take = lambda number: table.pop(number)

    def loss_of(self, number, rows):
        return self.take(number) * super().loss_of(number, rows)


@pytest.mark.parametrize("kind", [WeighedByAHook, UsesUpATable])
def test_a_step_that_cannot_be_repeated_costs_the_window_and_no_more(kind):
    found = fit(kind(bad=2), numbered(range(6)), max_skips=1)
    assert found == fit(kind(), numbered([3, 4, 5]))


def test_the_modules_tensors_stay_the_same_objects():
    model = Numbered(bad=4)
    model.loose = loose = torch.ones(1, requires_grad=True)
    model.temperature = temperature = torch.ones(1)
    fit(model, numbered(range(6)))
    assert model.loose is loose
    assert model.temperature is temperature


def test_a_peers_overflow_in_the_failed_batch_costs_no_update():
    def fit_with_scaler(model, data):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        plugin = lit.lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return fit(model, data, {"plugins": plugin}), scaler.get_scale()

    data = numbered(range(6))
    data[4][1].fill_(torch.nan)
    found = fit_with_scaler(Numbered(bad=4), data)
    assert found == fit_with_scaler(Numbered(), numbered([0, 1, 2, 3, 5]))
