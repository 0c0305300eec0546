"""Under ``guard``, a failure in forward costs only its own micro-batch."""

import itertools

import pytest
import torch
import torch.distributed as dist

import collsafe

from . import test_guard_lightning as lit
from . import test_guard_trainer as hf
from . import test_trainer_stacks as stacks
from .stacks import (
    flatten,
    lightning_strategy,
    prepare_accelerate_for,
    state_of_engine,
    zero_config,
)
from .support import batch

pytestmark = [pytest.mark.ranks(2, timeout=300), pytest.mark.filterwarnings("ignore")]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class BadBatch(Exception):
    pass


def fail_in_calls(module, numbers):
    """Rank 1 fails in these calls of the module, which count from 0. Returns those yet to come."""
    calls = itertools.count()
    pending = set(numbers) if dist.get_rank() == 1 else set()

    def hook(*_):
        number = next(calls)
        if number in pending:
            pending.remove(number)
            raise BadBatch

    module.register_forward_hook(hook)
    return pending


def costs(caplog):
    return [message.split(",")[0] for message in caplog.messages if "has cost" in message]


# Trainer


def rows_of(number):
    """One for each rank."""
    rows = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(number))
    masked = torch.arange(8) <= number % 5
    return [{"input_ids": row, "labels": row.masked_fill(masked, -100)} for row in rows]


def make_trainer(stack, directory, numbers):
    """One window of up to three micro-batches. The model has dropout."""
    options = {"gradient_accumulation_steps": 3, "logging_steps": 1, "num_train_epochs": 1}
    options |= {"learning_rate": 0.01}
    if stack == "ddp":
        options |= {"per_device_train_batch_size": 1, "use_cpu": True, "ddp_backend": "gloo"}
        arguments = hf.transformers.TrainingArguments(directory, **hf.QUIET | options)
    elif "zero" in stack:
        prepare_accelerate_for("deepspeed")
        options["deepspeed"] = zero_config(int(stack[-1]), 3, train_micro_batch_size_per_gpu="auto")
        options |= {"per_device_train_batch_size": 1, "optim": "adamw_torch"}
        arguments = hf.transformers.TrainingArguments(directory, **hf.QUIET | options)
    else:
        arguments = stacks.arguments_for(stack, directory, "GPT2Block", **options)
    torch.manual_seed(0)
    config = hf.transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    rows = [row for number in numbers for row in rows_of(number)]
    trainer = hf.InOrder(hf.transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)
    assert trainer.accelerator.num_processes == 2
    return trainer


@pytest.mark.parametrize("stack", ["ddp", *map(slow, ["fsdp1", "fsdp2", "zero2", "zero3"])])
def test_trainer_divides_by_the_tokens_that_are_left(stack, shared_tmp_path, caplog):
    # A replay calls the model too. So in the last case, calls 1 and 3 are the last two batches.
    for calls, left in [([0], [1, 2]), ([1], [0, 2]), ([2], [0, 1]), ([1, 3], [0])]:
        reference = make_trainer(stack, shared_tmp_path, left)
        reference.train()
        trainer = collsafe.guard(make_trainer(stack, shared_tmp_path, range(3)), skip=BadBatch)
        pending = fail_in_calls(trainer.model.transformer.ln_f, calls)
        trainer.train()

        assert not pending
        assert stacks.whole_state(trainer) == stacks.whole_state(reference), calls
        assert hf.losses(trainer) == pytest.approx(hf.losses(reference))
        assert trainer.state.log_history[0]["skips"] == len(calls)
    assert not costs(caplog)


def test_trainer_averages_over_the_batches_that_are_left(shared_tmp_path):
    reference = hf.make_trainer(shared_tmp_path, hf.Items(range(6)), logging_steps=1)
    reference.train()
    trainer = hf.make_trainer(shared_tmp_path, hf.Items(range(8)), logging_steps=1)
    pending = fail_in_calls(trainer.model, [3])
    collsafe.guard(trainer, skip=BadBatch, retry=MemoryError).train()
    assert not pending
    assert hf.state(trainer) == hf.state(reference)
    assert hf.losses(trainer) == pytest.approx(hf.losses(reference))


@pytest.mark.parametrize("obstacle", ["a write to the batch", "a failed replay"])
def test_trainer_says_what_a_lost_window_has_cost(obstacle, shared_tmp_path, caplog, rank):
    def run(items, calls):
        trainer = hf.make_trainer(shared_tmp_path, hf.Items(items))
        plain = trainer.training_step

        def training_step(model, inputs, items):
            if obstacle == "a write to the batch":
                inputs["x"] *= 2
            return plain(model, inputs, items)

        trainer.training_step = training_step
        pending = fail_in_calls(trainer.model, calls)
        collsafe.guard(trainer, skip=BadBatch).train()
        assert not pending
        return hf.state(trainer)

    calls = [3] if obstacle == "a write to the batch" else [3, 4]
    assert run(range(8), calls) == run(range(4), [])
    if rank == 0 and len(calls) == 1:
        assert costs(caplog) == ["collsafe: that has cost 2 batches"]
    assert caplog.text.count("skipped a step") == (len(calls) if rank == 0 else 0)


# Lightning


class Untidy(lit.Regression):
    """It has buffers, dropout, a torchmetric and a list, and takes its batch apart."""

    def __init__(self):
        from torchmetrics import MeanMetric

        super().__init__()
        self.mean = MeanMetric()
        self.seen = []

    def training_step(self, inputs, index):
        self.seen.append(inputs["number"])
        rows = inputs.pop("rows")
        self.mean.update(rows.mean())
        self.log("mean", self.mean, on_epoch=True)
        self.log("number", float(inputs["number"]), on_epoch=True, batch_size=1)
        return self.body(torch.nn.functional.dropout(rows, 0.2)).square().mean()


class Sharded(Untidy):
    def __init__(self):
        super().__init__()
        self.body = lit.make_model(buffers=False)


def fit(stack, numbers, calls=(), window=3):
    strategy = stack if stack == "ddp" else lightning_strategy(lit.lightning.pytorch, stack)
    trainer = lit.make_trainer(strategy, accumulate_grad_batches=window)
    model = Untidy() if stack == "ddp" else Sharded()
    pending = fail_in_calls(model.body, calls)
    if calls:
        collsafe.guard(trainer, skip=BadBatch)
    data = [{"rows": batch(number), "number": number} for number in numbers]
    torch.manual_seed(0)
    trainer.fit(model, torch.utils.data.DataLoader(data, None))
    assert trainer.world_size == 2 and not pending

    if "zero" in stack:
        # The last item is the count of micro-batches, which includes those that were left out.
        state = state_of_engine(trainer.strategy.model)[:-1]
    else:
        state = flatten(list(model.parameters()), list(model.buffers()))
    metrics = [trainer.callback_metrics[name].item() for name in ("mean_epoch", "number_epoch")]
    return state, trainer.global_step, model.seen, metrics


def test_lightning_goes_on_as_with_a_short_window(caplog):
    for calls, left in [([3], [4, 5]), ([4], [3, 5]), ([5], [3, 4]), ([4, 6], [3])]:
        assert fit("ddp", range(6), calls) == fit("ddp", [0, 1, 2, *left]), calls
    assert not costs(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["fsdp", "zero2", "zero3"])
def test_so_does_it_over_fsdp_or_deepspeed(stack, monkeypatch):
    def halved(self, inputs, index):
        # DeepSpeed divides by the size of the window once more.
        return plain(self, inputs, index) / (4 if "zero" in stack else 2)

    plain = Untidy.training_step
    # Each window of four loses two batches, and so equals one of two with half the loss.
    found = fit(stack, range(8), calls=[0, 2, 6, 9], window=4)
    monkeypatch.setattr(Untidy, "training_step", halved)
    assert found == fit(stack, [1, 3, 4, 6], window=2)


@pytest.mark.inject("oom@backward:rank=1,step=1")
def test_lightning_counts_the_later_batches_of_a_lost_window_too(caplog, rank):
    trainer = lit.make_trainer(accumulate_grad_batches=3)
    found = lit.fit(collsafe.guard(trainer, skip=torch.OutOfMemoryError), range(6))
    assert found == lit.fit(lit.make_trainer(accumulate_grad_batches=3), [3, 4, 5])
    assert costs(caplog) == ["collsafe: that has cost 3 batches"] * (rank == 0)
