"""``guard`` on TRL's trainers."""

import contextlib
import random
import traceback

import pytest
import torch
import torch.distributed as dist

import collsafe

from ..tracing import at_collectives
from .stacks import flatten, prepare_accelerate_for, zero_config
from .support import fails
from .sweep import SAMPLE
from .test_guard_trainer import QUIET, losses, state
from .test_trainer_stacks import train, whole_state

transformers, trl = pytest.importorskip("transformers"), pytest.importorskip("trl")
pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]


def tiny_language_model():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {word: index for index, word in enumerate(["<eos>", "<unk>", *"abcdefgh"])}
    inner = Tokenizer(models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=10, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", pad_token="<eos>"
    )
    return transformers.GPT2LMHeadModel(config), tokenizer


def make_trl_trainer(kind, directory, steps=4):
    import datasets
    import trl

    model, tokenizer = tiny_language_model()
    row = {
        "SFT": {"text": "a b c d e"},
        "DPO": {"prompt": "a b", "chosen": " c d", "rejected": " e f"},
        "KTO": {"prompt": "a b", "completion": " c d", "label": True},
    }[kind]
    options = QUIET | {"per_device_train_batch_size": 2, "max_steps": steps, "logging_steps": 1}
    options["lr_scheduler_type"] = "constant"
    arguments = getattr(trl, f"{kind}Config")(
        str(directory), use_cpu=True, ddp_backend="gloo", **options
    )
    extra = {"ref_model": tiny_language_model()[0]} if kind != "SFT" else {}
    data = datasets.Dataset.from_list([row] * 16)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer, **extra
    )
    assert trainer.args.world_size == trainer.accelerator.num_processes == 2
    return trainer


@pytest.mark.inject("oom@backward:rank=1,step=1")
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO"])
def test_trl_skips_a_failure_in_backward(kind, shared_tmp_path):
    trainer = collsafe.guard(make_trl_trainer(kind, shared_tmp_path), skip=torch.OutOfMemoryError)
    trainer.train()
    reference = make_trl_trainer(kind, shared_tmp_path, steps=3)  # All batches are the same.
    reference.train()
    assert (trainer.state.global_step, losses(trainer)) == (4, losses(reference))
    assert state(trainer) == state(reference)


@pytest.mark.parametrize(("kind", "skip"), [("SFT", ValueError), ("DPO", ())])
def test_trl_with_a_failure_between_the_metric_gathers(kind, skip, rank, shared_tmp_path):
    trainer, gathers = make_trl_trainer(kind, shared_tmp_path), []

    def before(collective):
        names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if (
            "compute_loss" in names
            and "allgather" in collective.kind
            and trainer.state.global_step == 1
        ):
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


def make_online_trainer(kind, directory, reward, steps, stage=None, **options):
    """All prompts are the same, and the sampled completions are not."""
    import datasets

    model, tokenizer = tiny_language_model()
    options |= QUIET | {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": steps,
    }
    options |= {
        "num_generations": 2,
        "max_completion_length": 4,
        "lr_scheduler_type": "constant",
        "beta": 0.0,
    }
    if stage:
        prepare_accelerate_for("deepspeed")
        options["deepspeed"] = zero_config(stage, 2, train_micro_batch_size_per_gpu=2)
    else:
        options |= {"use_cpu": True, "ddp_backend": "gloo"}
    arguments = getattr(trl, f"{kind}Config")(
        str(directory), learning_rate=0.01, optim="adamw_torch", **options
    )
    data = datasets.Dataset.from_list([{"prompt": "a b"}] * 32)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, reward, arguments, train_dataset=data, processing_class=tokenizer
    )
    assert trainer.accelerator.num_processes == 2
    return trainer


@pytest.mark.sampled(keep=3)
@pytest.mark.parametrize(
    ("kind", "place", "options"),
    [
        ("GRPO", "backward", {}),
        ("GRPO", "reward", {}),
        ("RLOO", "generation", {}),
        ("RLOO", "backward", {}),
        ("GRPO", "generation", {"stage": 3}),
        ("GRPO", "reward", {"steps_per_generation": 4}),
    ],
)
def test_an_online_trainer_skips_a_window(kind, place, options, rank, shared_tmp_path):
    # Where two windows share their completions, the second must make its own.
    failing = 2 if "steps_per_generation" in options else 1

    def reach(here):
        if (
            rank
            and here == place
            and trainer.state.global_step == failing
            and (here != "backward" or trainer._step % 2)
        ):
            fired.append(here)
            raise torch.OutOfMemoryError(here)

    def reward(completion_ids, **_):
        reach("reward")
        rewarded.append(trainer.state.global_step)
        return [float(sum(each)) for each in completion_ids]

    def after_layer(module, inputs, output):
        output.register_hook(lambda _: reach("backward")) if output.requires_grad else reach(
            "generation"
        )

    fired, rewarded, trainer = (
        [],
        [],
        make_online_trainer(kind, shared_tmp_path, reward, 4, **options),
    )
    trainer.model.transformer.ln_f.register_forward_hook(after_layer)
    collsafe.guard(trainer, skip=torch.OutOfMemoryError).train()
    assert (fired, trainer.state.global_step, trainer._step) == ([place] * rank, 4, 8)
    assert trainer.model.is_gradient_checkpointing
    if failing == 2:
        assert [step for step in rewarded if step != failing] == [0, 3]
        return
    found, place = whole_state(trainer), None
    trainer = make_online_trainer(kind, shared_tmp_path, reward, 3, **options)
    before = flatten(list(trainer.model.parameters()))
    trainer.train()
    assert found == whole_state(trainer) and found[: len(before)] != before


def reward_that_logs(completion_ids, log_extra, log_metric, **_):
    rewards = [float(sum(each)) for each in completion_ids]
    log_extra("length", list(map(len, completion_ids)))
    log_metric("best", max(rewards))
    return rewards


def make_any_trainer(kind, directory, steps):
    """All batches are the same, so a skip equals a run that is one step shorter."""
    if kind in ("GRPO", "RLOO"):
        trainer = make_online_trainer(
            kind, directory, reward_that_logs, steps, log_completions=True
        )
        trainer.args.logging_steps = 1
        return trainer
    return make_trl_trainer(kind, directory, steps)


def logged_metrics(trainer):
    """Those of each step that has any, without the ones that a skip is meant to change."""
    others = {"epoch", "step", "step_time", "skips", "frac_nonfinite_loss", "learning_rate"}
    entries = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    metrics = [{name: entry[name] for name in entry.keys() - others} for entry in entries]
    return list(filter(None, metrics))


@pytest.mark.ranks(2, timeout=3000)
@pytest.mark.parametrize("kind", ["DPO", "GRPO"] + ["SFT", "KTO", "RLOO"] * bool(SAMPLE))
def test_a_failure_at_any_collective_leaves_no_trace_in_weights_or_metrics(kind, shared_tmp_path):
    reference = make_any_trainer(kind, shared_tmp_path, steps=2)
    reference.train()
    assert [entry["num_tokens"] > 0 for entry in logged_metrics(reference)] == [True, True]

    counts = train(make_any_trainer(kind, shared_tmp_path, steps=2))
    cases = [(culprit, (n, at)) for culprit in (0, 1) for n in counts for at in range(counts[n])]
    for case in random.Random(kind).sample(cases, min(len(cases), SAMPLE or 3)):
        trainer = make_any_trainer(kind, shared_tmp_path, steps=3)
        train(trainer, *case)
        assert (trainer.state.global_step, state(trainer)) == (3, state(reference)), case
        assert logged_metrics(trainer) == logged_metrics(reference), case
