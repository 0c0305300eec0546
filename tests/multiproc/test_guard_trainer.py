"""``guard`` on ``transformers.Trainer`` and on TRL's."""

import copy
import pickle

import pytest
import torch
from torch import nn

import collsafe
from collsafe.integrations._shared.replay import Replay

from .stacks import flatten
from .support import check_groups, fails, make_model

transformers = pytest.importorskip("transformers")
Trainer = transformers.Trainer
pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Dropout(0.2), make_model(buffers=False))

    def forward(self, x, labels):
        return {"loss": (self.body(x) - labels).square().mean()}


class Items(torch.utils.data.Dataset):
    def __init__(self, numbers, broken=None):
        self.numbers, self.broken = list(numbers), broken

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("unreadable")
        x = torch.randn(8, generator=torch.Generator().manual_seed(self.numbers[index]))
        return {"x": x, "labels": x[:1]}


class InOrder(Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


QUIET = {
    "report_to": [],
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_steps": 2,
    "bf16": False,
}


def make_trainer(directory, items, eval_items=None, **options):
    """Each step takes 4 items: 2 micro-batches on 2 ranks."""
    sizes = {
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": 2,
    }
    order = {"num_train_epochs": 1, "lr_scheduler_type": "constant_with_warmup"}
    options = QUIET | sizes | order | {"learning_rate": 0.01, "warmup_steps": 10} | options
    arguments = transformers.TrainingArguments(
        directory, use_cpu=True, ddp_backend="gloo", **options
    )
    trainer = InOrder(Regression(), arguments, train_dataset=items, eval_dataset=eval_items)
    assert trainer.args.world_size == trainer.accelerator.num_processes == 2
    return trainer


def state(trainer):
    return flatten(list(trainer.model.parameters()), list(trainer.optimizer.state.values()))


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def faults(*places):
    return [pytest.param(id=place, marks=pytest.mark.inject(f"oom@{place}")) for place in places]


def test_the_harness_gives_a_plain_trainer_the_whole_world(tmp_path):
    assert transformers.TrainingArguments(tmp_path, bf16=False).world_size == 2


def test_a_healthy_run_is_unchanged(shared_tmp_path):
    outputs = [(plain := make_trainer(shared_tmp_path, Items(range(16)))).train()]
    outputs.append(
        collsafe.guard(
            collsafe.guard(guarded := make_trainer(shared_tmp_path, Items(range(16))))
        ).train()
    )
    assert (state(guarded), losses(guarded)) == (state(plain), losses(plain))
    assert outputs[0].training_loss == outputs[1].training_loss


@pytest.mark.parametrize(
    (), faults("forward:step=2", "forward:rank=0,step=3", "backward:step=2", "backward:step=3")
)
def test_a_skipped_step_leaves_no_trace_but_in_global_step(shared_tmp_path, monkeypatch):
    monkeypatch.setattr(Replay, "can_follow", lambda *_: False)  # So any skip costs the window.
    trainer = collsafe.guard(
        make_trainer(shared_tmp_path, Items(range(16))), skip=torch.OutOfMemoryError
    )
    output = trainer.train()
    reference = make_trainer(shared_tmp_path, Items([*range(4), *range(8, 16)]), logging_steps=1)
    expected = reference.train()
    assert (trainer.state.global_step, reference.state.global_step) == (4, 3)
    assert state(trainer) == state(reference)
    first, second, third = losses(reference)
    assert losses(trainer) == pytest.approx([first, (second + third) / 2], rel=1e-3)
    assert output.training_loss == pytest.approx(expected.training_loss)


@pytest.mark.parametrize((), faults("forward:step=1", "backward:step=1", "optimizer:step=1"))
def test_without_skip_all_ranks_raise(shared_tmp_path):
    with fails(torch.OutOfMemoryError, ranks=[1]):
        collsafe.guard(make_trainer(shared_tmp_path, Items(range(16)))).train()
    check_groups()


def test_a_loader_error(shared_tmp_path):
    with fails(OSError, ranks=[1]):
        collsafe.guard(make_trainer(shared_tmp_path, Items(range(16), broken=9))).train()


@pytest.mark.parametrize("call", ["train", "evaluate", "predict"])
def test_an_error_in_evaluation(call, shared_tmp_path):
    broken = Items(range(8), broken=5)
    trainer = collsafe.guard(
        make_trainer(shared_tmp_path, Items(range(8)), broken, eval_strategy="steps")
    )
    with fails(OSError, ranks=[1]):
        trainer.predict(broken) if call == "predict" else getattr(trainer, call)()
    check_groups()


def test_an_error_while_rank_0_saves(shared_tmp_path):
    def full_disk(*args, **kwargs):
        if trainer.args.should_save:
            raise OSError(28, "No space left on device")

    trainer = collsafe.guard(
        make_trainer(shared_tmp_path, Items(range(16)), save_strategy="steps", save_steps=2)
    )
    trainer._save = full_disk
    with fails(OSError, ranks=[0]) as caught:
        trainer.train()
    assert (trainer.state.global_step, caught.error.errno) == (2, 28)


def test_an_unsupported_version(shared_tmp_path, monkeypatch):
    trainer = make_trainer(shared_tmp_path, Items(range(4)))
    monkeypatch.delattr(Trainer, "get_batch_samples")
    with pytest.raises(
        RuntimeError, match=r"cannot guard transformers .* has no get_batch_samples"
    ):
        collsafe.guard(trainer)


@pytest.mark.parametrize(
    "copy_of", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_trains_its_own_model_and_is_guarded(copy_of, rank, shared_tmp_path):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(8))), skip=MemoryError)
    before, twin = flatten(list(trainer.model.parameters())), copy_of(trainer)
    if copy_of is copy.copy:
        twin.model = twin.model_wrapped = Regression()
    failures = [MemoryError] * rank

    def fail_once(*_):
        if failures:
            raise failures.pop()

    twin.model.register_forward_pre_hook(fail_once)
    twin.args.warmup_steps = 0
    twin.train()
    assert (twin.state.global_step, trainer.state.global_step, failures) == (2, 0, [])
    assert (
        flatten(list(trainer.model.parameters()))
        == before
        != flatten(list(twin.model.parameters()))
    )


def test_switched_off_guard_changes_nothing_and_takes_back_what_it_has(
    shared_tmp_path, monkeypatch
):
    trainer = make_trainer(shared_tmp_path, Items(range(8)))
    names = set(vars(trainer))
    assert set(vars(collsafe.guard(trainer))) > names
    monkeypatch.setenv("COLLSAFE_DISABLE", "1")
    with collsafe.agree_raise():
        assert set(vars(collsafe.guard(trainer))) == names
