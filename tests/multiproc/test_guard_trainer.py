"""``guard`` on ``transformers.Trainer`` and on TRL's."""

import contextlib
import copy
import pickle
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe

from ..tracing import at_collectives
from .support import check_groups, fails, make_model
from .sweep import flatten

transformers = pytest.importorskip("transformers")
Trainer = transformers.Trainer
pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = make_model(buffers=False)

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


QUIET = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 2, "bf16": False}


def make_trainer(directory, items, eval_items=None, **options):
    """Each step takes 4 items: 2 micro-batches on 2 ranks."""
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    order = {
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant_with_warmup",
    }
    options = QUIET | sizes | order | {"learning_rate": 0.01, "warmup_steps": 10} | options
    arguments = transformers.TrainingArguments(directory, use_cpu=True, ddp_backend="gloo", **options)
    trainer = Trainer(Regression(), arguments, train_dataset=items, eval_dataset=eval_items)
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
    plain, guarded = (make_trainer(shared_tmp_path, Items(range(16))) for _ in range(2))
    outputs = plain.train(), collsafe.guard(collsafe.guard(guarded)).train()
    assert (state(guarded), losses(guarded)) == (state(plain), losses(plain))
    assert outputs[0].training_loss == outputs[1].training_loss


@pytest.mark.parametrize((), faults("forward:step=2", "forward:rank=0,step=3", "backward:step=2", "backward:step=3"))
def test_a_skipped_step_leaves_no_trace_but_in_global_step(shared_tmp_path):
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(16))), skip=torch.OutOfMemoryError)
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
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(8)), broken, eval_strategy="steps"))
    with fails(OSError, ranks=[1]):
        trainer.predict(broken) if call == "predict" else getattr(trainer, call)()
    check_groups()


def test_an_error_while_rank_0_saves(shared_tmp_path):
    def full_disk(*args, **kwargs):
        if trainer.args.should_save:
            raise OSError(28, "No space left on device")

    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(16)), save_strategy="steps", save_steps=2))
    trainer._save = full_disk
    with fails(OSError, ranks=[0]) as caught:
        trainer.train()
    assert (trainer.state.global_step, caught.error.errno) == (2, 28)


def test_an_unsupported_version(shared_tmp_path, monkeypatch):
    trainer = make_trainer(shared_tmp_path, Items(range(4)))
    monkeypatch.delattr(Trainer, "get_batch_samples")
    with pytest.raises(RuntimeError, match=r"cannot guard transformers .* has no get_batch_samples"):
        collsafe.guard(trainer)


def tiny_language_model():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {word: index for index, word in enumerate(["<eos>", "<unk>", *"abcdefgh"])}
    inner = Tokenizer(models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=10, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0  # A skip does not put the random state back.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", pad_token="<eos>")
    return transformers.GPT2LMHeadModel(config), tokenizer


def make_trl_trainer(kind, directory, steps=4):
    import datasets
    import trl

    model, tokenizer = tiny_language_model()
    row = {"text": "a b c d e"} if kind == "SFT" else {"prompt": "a b", "chosen": " c d", "rejected": " e f"}
    options = QUIET | {"per_device_train_batch_size": 2, "max_steps": steps, "logging_steps": 1}
    options["lr_scheduler_type"] = "constant"
    arguments = getattr(trl, f"{kind}Config")(str(directory), use_cpu=True, ddp_backend="gloo", **options)
    extra = {"ref_model": tiny_language_model()[0]} if kind == "DPO" else {}
    data = datasets.Dataset.from_list([row] * 16)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer, **extra
    )
    assert trainer.args.world_size == trainer.accelerator.num_processes == 2
    return trainer


@pytest.mark.inject("oom@backward:rank=1,step=1")
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_skips_a_failure_in_backward(kind, shared_tmp_path):
    trainer = collsafe.guard(make_trl_trainer(kind, shared_tmp_path), skip=torch.OutOfMemoryError)
    trainer.train()
    reference = make_trl_trainer(kind, shared_tmp_path, steps=3)  # All batches are the same.
    reference.train()
    assert (trainer.state.global_step, losses(trainer)) == (4, losses(reference))
    assert state(trainer) == state(reference)


@pytest.mark.parametrize("skip", [(), ValueError], ids=["raise", "skip"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_with_a_failure_between_the_metric_gathers(kind, skip, rank, shared_tmp_path):
    trainer, gathers = make_trl_trainer(kind, shared_tmp_path), []

    def before(collective):
        names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if "compute_loss" in names and "allgather" in collective.kind and trainer.state.global_step == 1:
            gathers.append(collective)
            if rank and len(gathers) == 2:
                raise ValueError("between gathers")

    with contextlib.nullcontext() if skip else fails(ranks=[1]), at_collectives(before):
        collsafe.guard(trainer, skip=skip).train()
    assert len(gathers) == 2 or not rank
    assert (trainer.state.global_step, len(losses(trainer))) == ((4, 3) if skip else (1, 1))
    results = [None, None]
    dist.all_gather_object(results, flatten(list(trainer.model.parameters())))
    assert results[0] == results[1]


@pytest.mark.parametrize("copy_of", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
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
    assert flatten(list(trainer.model.parameters())) == before != flatten(list(twin.model.parameters()))


def test_switched_off_guard_changes_nothing_and_takes_back_what_it_has(shared_tmp_path, monkeypatch):
    trainer = make_trainer(shared_tmp_path, Items(range(8)))
    names = set(vars(trainer))
    assert set(vars(collsafe.guard(trainer))) > names
    monkeypatch.setenv("COLLSAFE_DISABLE", "1")
    with collsafe.agree_raise():
        assert set(vars(collsafe.guard(trainer))) == names
