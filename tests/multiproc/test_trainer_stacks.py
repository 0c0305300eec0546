"""``guard`` on ``transformers.Trainer`` over DDP, FSDP and ZeRO."""

import gc
import itertools
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import collsafe
from collsafe.integrations._shared.replay import Replay

from .stacks import (
    SHARDED,
    destroy_engines,
    flatten,
    prepare_accelerate_for,
    state_of_engine,
    zero_config,
)
from .support import fails
from .sweep import SAMPLE, Injected, boundaries
from .test_guard_trainer import QUIET, InOrder, losses

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.ranks(2, timeout=3000), pytest.mark.filterwarnings("ignore")]
T5 = "google/flan-t5-small"
IS_OLD = transformers.__version__.startswith("4.")


def arguments_for(stack, directory, layer, **options):
    options = QUIET | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2} | options
    if stack == "ddp":
        options |= {"use_cpu": True, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    elif "zero" in stack:
        prepare_accelerate_for("deepspeed")
        options["deepspeed"] = zero_config(int(stack[-1]), 2, train_micro_batch_size_per_gpu="auto")
    else:
        prepare_accelerate_for("fsdp")
        os.environ["FSDP_VERSION"] = stack[-1]  # As accelerate launch tells transformers 4.
        config = {
            "transformer_layer_cls_to_wrap": [layer],
            "fsdp_version" if IS_OLD else "version": int(stack[-1]),
        }
        options |= {
            "fsdp": "full_shard auto_wrap",
            "fsdp_config": config | {"sync_module_states": False},
        }
        options["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
    return transformers.TrainingArguments(
        directory, optim="adamw_torch", gradient_checkpointing=True, **options
    )


def make_trainer(stack, directory, windows, lora=False, **options):
    """A window has 4 rows: 2 micro-batches on 2 ranks. The model has dropout."""
    schedule = {
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": 10,
    }
    arguments = arguments_for(
        stack, directory, "GPT2Block", num_train_epochs=1, **schedule, **options
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2)
    )
    if lora:
        peft = pytest.importorskip("peft")
        model.enable_input_require_grads()
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, bias="lora_only", lora_dropout=0.1, task_type="CAUSAL_LM")
        )
    rows = [
        row
        for n in windows
        for row in torch.randint(32, (4, 8), generator=torch.Generator().manual_seed(n))
    ]
    trainer = InOrder(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]
    )
    assert trainer.accelerator.num_processes == 2
    assert (
        trainer.is_deepspeed_enabled
        if "zero" in stack
        else trainer.accelerator.is_fsdp2 == (stack == "fsdp2")
    )
    return trainer


def whole_state(trainer):
    model, schedule = trainer.model_wrapped, trainer.lr_scheduler.state_dict()
    assert "step" not in schedule and "__reduce_ex__" not in schedule
    if trainer.is_deepspeed_enabled:
        return [*state_of_engine(model), schedule["last_epoch"]]
    assert isinstance(model, SHARDED) == trainer.is_fsdp_enabled
    moments = [
        {key: each[key] for key in sorted(each)}
        for each in trainer.optimizer.state.values()
        if each
    ]
    return [*flatten(list(model.parameters())), *sorted(flatten(moments)), schedule["last_epoch"]]


def train(trainer, culprit=None, place=None, **options):
    """``place`` is a micro-batch and a boundary in it.

    Returns how many boundaries each micro-batch had.
    """
    plain, numbers, counts = trainer.training_step, itertools.count(), {}

    def training_step(*args, **kwargs):
        def visit(boundary):
            counts[number] = boundary + 1
            if (dist.get_rank(), (number, boundary)) == (culprit, place):
                raise Injected

        number = next(numbers)
        with boundaries(visit):
            return plain(*args, **kwargs)

    trainer.training_step = training_step
    collsafe.guard(trainer, skip=Injected).train(**options)
    return counts


STACKS = [("fsdp1", False), ("fsdp2", True), ("zero2", True), ("zero3", False), ("ddp", False)]


@pytest.mark.sampled(keep=3)
@pytest.mark.parametrize(
    ("stack", "lora"), STACKS + [(stack, not lora) for stack, lora in STACKS] * bool(SAMPLE)
)
def test_a_skipped_window_leaves_no_trace_and_a_resume_starts_after_it(
    stack, lora, shared_tmp_path, monkeypatch
):
    monkeypatch.setattr(Replay, "can_follow", lambda *_: False)  # So any skip costs the window.
    reference = make_trainer(
        stack, shared_tmp_path, [0, 2, 3], lora, save_strategy="steps", save_steps=1
    )
    reference.train()
    expected, counts = (
        whole_state(reference),
        train(make_trainer(stack, shared_tmp_path, [0, 1], lora)),
    )
    cases = [(culprit, (n, at)) for culprit in (0, 1) for n in (2, 3) for at in range(counts[n])]
    count = min(len(cases), SAMPLE or 1)
    for case in random.Random(stack).sample(cases, count):
        trainer = make_trainer(
            stack, shared_tmp_path / "own", range(4), lora, save_strategy="steps", save_steps=2
        )
        train(trainer, *case)
        assert (trainer.state.global_step, whole_state(trainer)) == (4, expected), case
        destroy_engines(trainer.model_wrapped)
        del trainer
        # ZeRO 3 keeps each model alive even so, and every collection would walk through them all.
        gc.collect()
        gc.freeze()
    resumed = make_trainer(stack, shared_tmp_path, range(4), lora)
    train(resumed, resume_from_checkpoint=str(shared_tmp_path / "own" / "checkpoint-2"))
    (reference := make_trainer(stack, shared_tmp_path, [0, 2, 3], lora)).train(
        str(shared_tmp_path / "checkpoint-1")
    )
    assert whole_state(resumed) == whole_state(reference) and whole_state(resumed)[-1] == 3


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("stack", ["fsdp1", "zero3"])
def test_after_a_refusal_a_checkpoint_is_saved_and_loads(
    stack, shared_tmp_path, monkeypatch, caplog, rank
):
    from collsafe._frameworks import deepspeed, fsdp1

    for each in (fsdp1.Fsdp1, deepspeed.DeepSpeed):
        monkeypatch.setattr(each, "limit", lambda *_: "it is refused")
    trainer = make_trainer(stack, shared_tmp_path, range(3))
    with fails(collsafe.RankError, ranks=[1], recoverable=False) as caught:
        train(trainer, 1, (3, 12))
    assert "it is refused. The weights are whole, and all ranks can still save" in str(caught.error)
    assert ("a failure will end this run: it is refused" in caplog.text) == (rank == 0)
    trainer._save_checkpoint(trainer.model_wrapped, None)
    dist.barrier()
    (reference := make_trainer(stack, shared_tmp_path, [0])).train()
    resumed, loaded = make_trainer(stack, shared_tmp_path, range(3)), []
    on_start = {"on_train_begin": lambda *_, **__: loaded.extend(whole_state(resumed))}
    resumed.add_callback(type("Look", (transformers.TrainerCallback,), on_start))
    resumed.train(str(shared_tmp_path / "checkpoint-1"))
    count = len(list(reference.model.parameters()))
    assert loaded[:count] == whole_state(reference)[:count] and resumed.state.global_step == 3


def fine_tune_t5(directory, precision, **options):
    """From a user's report.

    The small model stays within float16, so one layer is scaled as the large ones are.
    """
    arguments = arguments_for(
        "fsdp1", directory, "T5Block", logging_steps=1, learning_rate=3e-4, **options
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.T5ForConditionalGeneration.from_pretrained(T5, dropout_rate=0.0)
    model.encoder.block[-1].layer[-1].DenseReluDense.wi_1.weight.data *= 10_000
    row = {
        "input_ids": tokenizer("Name a colour.").input_ids,
        "labels": tokenizer("octarine").input_ids,
    }
    trainer = transformers.Trainer(model, arguments, train_dataset=[row] * 32)
    accelerator = trainer.accelerator
    assert accelerator.num_processes == 2 and trainer.is_fsdp_enabled and not accelerator.is_fsdp2
    # As fp16=True or bf16=True would have it on a GPU.
    accelerator.state._mixed_precision, accelerator.native_amp = precision, True
    accelerator.state.fsdp_plugin.set_mixed_precision(precision, override=True)
    accelerator.scaler = ShardedGradScaler("cpu") if precision == "fp16" else None
    return trainer


@pytest.mark.slow
def test_flan_t5_in_float16_logs_a_loss_of_0_and_guard_says_why(shared_tmp_path):
    (trainer := fine_tune_t5(shared_tmp_path, "fp16", max_steps=2, warmup_steps=1)).train()
    assert [(each["loss"], each["learning_rate"]) for each in trainer.state.log_history[:2]] == [
        (0.0, 0.0)
    ] * 2
    # The scaler leaves out each update, so it takes ten such steps in a row to end the run.
    with fails(collsafe.NonFiniteError, ranks=[0, 1]) as caught:
        collsafe.guard(fine_tune_t5(shared_tmp_path, "fp16", max_steps=12)).train()
    assert "float16 overflow" in str(caught.error) and "try bfloat16" in str(caught.error)


@pytest.mark.slow
@pytest.mark.inject("oom@backward:rank=1,step=2")
def test_flan_t5_in_bfloat16_learns_and_an_oom_costs_one_step(shared_tmp_path):
    trainer = collsafe.guard(
        fine_tune_t5(shared_tmp_path, "bf16", max_steps=3), skip=torch.OutOfMemoryError
    )
    trainer.train()
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch, len(losses(trainer))) == (
        3,
        2,
        2,
    )
    assert losses(trainer)[-1] < losses(trainer)[0]
    trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()
    dist.barrier()
    loaded, row = (
        transformers.T5ForConditionalGeneration.from_pretrained(shared_tmp_path),
        trainer.train_dataset[0],
    )
    assert (
        loaded(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss < losses(trainer)[0]
    )
