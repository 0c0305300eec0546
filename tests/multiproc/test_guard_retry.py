"""``guard(trainer, retry=...)``."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe

from . import test_guard_lightning as lit
from .stacks import flatten, lightning_strategy, state_of_engine
from .support import fails
from .sweep import SAMPLE
from .test_attempts import assert_close
from .test_guard_trainer import QUIET, InOrder, losses
from .test_trainer_stacks import arguments_for

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.ranks(2, timeout=300), pytest.mark.filterwarnings("ignore")]
OOM = torch.OutOfMemoryError


def limit(module, rows, when=lambda: True):
    """Rank 1 has room for so many rows. Returns the sizes that were too large.

    In training, a forward pass that keeps no activations always fits.
    """

    def hook(_, __, output):
        is_light = module.training and not torch.is_grad_enabled()
        if dist.get_rank() and len(output) > rows and not is_light and when():
            refused.append(len(output))
            raise OOM("CUDA out of memory")

    refused = []
    module.register_forward_hook(hook)
    return refused


def language_model():
    torch.manual_seed(0)
    drops = {f"{each}_pdrop": 0 for each in ("attn", "embd", "resid")}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, **drops)
    )


def examples(count):
    """With from 0 to 7 supervised tokens."""
    rows = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) <= n * 3 % 8, -100)}
        for n, row in enumerate(rows)
    ]


class OwnLoss(InOrder):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(
            **inputs
        )  # A mean, although Trainer takes it for a share of the window's sum.
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def make_trainer(stack, directory, kind=InOrder, steps=3):
    options = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 3,
        "num_train_epochs": 1,
    }
    options |= {"learning_rate": 0.001, "logging_steps": 1, "adam_epsilon": 1e-4}
    if stack == "ddp":
        options = (
            QUIET
            | options
            | {"gradient_accumulation_steps": 2, "use_cpu": True, "ddp_backend": "gloo"}
        )
        arguments = transformers.TrainingArguments(directory, **options)
    else:
        arguments = arguments_for(stack, directory, "GPT2Block", **options)
    trainer = kind(
        language_model(), arguments, train_dataset=examples(12 * steps), eval_dataset=examples(11)
    )
    assert trainer.accelerator.num_processes == 2
    return trainer


@pytest.mark.sampled(keep=3)
@pytest.mark.parametrize(
    ("stack", "kind"),
    [("ddp", InOrder), ("ddp", OwnLoss), ("fsdp2", InOrder), ("zero3", InOrder)]
    + [("fsdp1", InOrder), ("zero2", InOrder)] * bool(SAMPLE),
)
def test_trainer_ends_with_the_weights_of_an_undisturbed_run(stack, kind, shared_tmp_path, rank):
    (reference := make_trainer(stack, shared_tmp_path, kind)).train()
    expected, calls = weights(reference), itertools.count()
    trainer = make_trainer(stack, shared_tmp_path, kind)
    # In the second window's first micro-batch, and in the third's last.
    refused = limit(
        trainer.model.lm_head,
        1,
        lambda: next(calls) == 0 if trainer.state.global_step == 1 else False,
    )
    late = limit(
        trainer.model.lm_head,
        1,
        lambda: trainer.state.global_step == 2 and trainer.accelerator.sync_gradients,
    )
    collsafe.guard(trainer, retry=OOM).train()
    assert (refused, late[:1]) == (([3], [3]) if rank else ([], []))
    assert (
        losses(trainer) == pytest.approx(losses(reference), rel=1e-5) and len(losses(trainer)) == 3
    )
    assert_close(weights(trainer), expected)


def weights(trainer):
    own = (getattr(each, "ds_tensor", each) for each in trainer.model.parameters())
    return [
        *flatten(list(own)),
        [each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each],
    ]


def stock_model(kind):
    """A tiny model of transformers, and a function that makes an example with a generator."""
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2}

    def tokens(count, generator):
        return torch.randint(3, 30, (count,), generator=generator)

    def text(generator):
        labels = tokens(8, generator)
        masked = labels.masked_fill(torch.arange(8) > tokens(1, generator) % 7 + 1, -100)
        return {"input_ids": labels, "labels": masked}

    def speech(generator):
        return {
            "input_values": torch.randn(64, generator=generator),
            "labels": tokens(3, generator),
        }

    def captioned(generator):
        pixels = torch.randn(3, 8, 8, generator=generator)
        return {"input_ids": tokens(4, generator), "pixel_values": pixels, "return_loss": True}

    torch.manual_seed(0)
    if kind == "causal":
        return language_model(), text
    if kind == "seq2seq":
        config = transformers.T5Config(
            vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config), text
    if kind == "experts":
        config = transformers.MixtralConfig(
            vocab_size=32, num_key_value_heads=2, output_router_logits=True, **small
        )
        return transformers.MixtralForCausalLM(config), text
    if kind == "ctc":
        drops = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout")
        config = transformers.Wav2Vec2Config(
            conv_dim=(8,),
            conv_stride=(4,),
            conv_kernel=(4,),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            **dict.fromkeys((*drops, "layerdrop", "mask_time_prob"), 0.0),
            **small,
        )
        return transformers.Wav2Vec2ForCTC(config), speech
    vision = small | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=small | {"vocab_size": 32}, vision_config=vision)
    return transformers.CLIPModel(config), captioned


def stock_update(kind, rows, room, directory, stack="ddp"):
    """The change of the weights in one step of SGD."""
    model, make_example = stock_model(kind)
    generator = torch.Generator().manual_seed(0)
    data = [make_example(generator) for _ in range(4 * rows)]
    options = {"per_device_train_batch_size": rows, "max_steps": 1, "remove_unused_columns": False}
    if stack == "ddp":
        options |= {"gradient_accumulation_steps": 1}
        options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
        arguments = transformers.TrainingArguments(
            directory, use_cpu=True, ddp_backend="gloo", **QUIET | options
        )
    else:
        options |= {"learning_rate": 0.001, "adam_epsilon": 1e-4}
        arguments = arguments_for(stack, directory, "GPT2Block", **options)

    def collate(examples):
        batch = torch.utils.data.default_collate(examples)
        return batch | {"return_loss": True} if kind == "clip" else batch

    def run_out(module, args, inputs):
        size = len(inputs.get("input_ids", inputs.get("input_values")))
        if dist.get_rank() and size > room and torch.is_grad_enabled():
            refused.append(size)
            raise OOM("CUDA out of memory")

    refused = []
    model.register_forward_pre_hook(run_out, with_kwargs=True)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer = InOrder(model, arguments, train_dataset=data, data_collator=collate)
    collsafe.guard(trainer, retry=OOM).train()
    assert trainer.accelerator.num_processes == 2
    assert set(refused) == ({rows} if dist.get_rank() and room < rows else set())
    if stack != "ddp":
        return weights(trainer)
    return before - nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.sampled(keep=3)
@pytest.mark.parametrize("kind", ["causal", "seq2seq", "ctc", "experts", "clip"])
def test_a_stock_model_gets_the_whole_update_or_all_raise(kind, shared_tmp_path):
    for rows in (4, 2):
        if kind in ("experts", "clip"):
            with fails(OOM, ranks=[1]) as caught:
                stock_update(kind, rows, rows // 2, shared_tmp_path)
            assert "its batch cannot be cut" in str(caught.error)
        else:
            expected = stock_update(kind, rows, rows, shared_tmp_path)
            found = stock_update(kind, rows, rows // 2, shared_tmp_path)
            assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["zero3"] + ["zero2", "fsdp1", "fsdp2"] * bool(SAMPLE))
def test_two_rows_of_a_sharded_model_are_cut(stack, shared_tmp_path):
    expected = stock_update("causal", 2, 2, shared_tmp_path, stack)
    assert_close(stock_update("causal", 2, 1, shared_tmp_path, stack), expected)


def test_trainer_evaluates_the_whole_set(shared_tmp_path, rank):
    expected = make_trainer("ddp", shared_tmp_path).predict(examples(11))
    trainer = collsafe.guard(make_trainer("ddp", shared_tmp_path), retry=OOM)
    refused = limit(trainer.model.lm_head, 1)
    found = trainer.predict(examples(11))
    assert refused == [3, 2, 3, 2] * rank
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    assert_close([found.predictions, found.label_ids], [expected.predictions, expected.label_ids])


def test_it_says_once_which_batch_size_fits_and_then_skip_applies(shared_tmp_path, caplog, rank):
    trainer = collsafe.guard(make_trainer("ddp", shared_tmp_path, steps=6), retry=OOM, skip=OOM)
    limit(trainer.model.lm_head, 2)
    limit(trainer.model.lm_head, 0, lambda: trainer.state.global_step == 5)
    trainer.train()
    assert (trainer.state.global_step, trainer.lr_scheduler.last_epoch) == (6, 5)
    advice = (
        "A batch size of 2 would fit. Set per_device_train_batch_size=2, "
        "and multiply gradient_accumulation_steps"
    )
    counts = [caplog.text.count(text) for text in (advice, "skipped a step", "attempt 4 of 4")]
    # The last window has two micro-batches, and each fails in forward.
    assert counts == ([0, 0, 0] if rank else [1, 2, 2])


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(kind, shared_tmp_path, rank):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from .test_guard_trl import tiny_language_model

    def run(guarded):
        texts = [" ".join("abcdefgh"[n % 5 : n % 5 + 1 + n % 3]) for n in range(32)]
        pairs = zip(texts, texts[::-1], strict=True)
        rows = [
            {"prompt": "a b", "chosen": f" {one}", "rejected": f" {other} h"}
            for one, other in pairs
        ]
        data = datasets.Dataset.from_list(
            [{"text": f"h {each}"} for each in texts] if kind == "SFT" else rows
        )
        options = QUIET | {
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "logging_steps": 1,
        }
        options |= {"num_train_epochs": 1, "per_device_eval_batch_size": 4, "adam_epsilon": 1e-4}
        arguments = getattr(trl, f"{kind}Config")(
            str(shared_tmp_path), use_cpu=True, ddp_backend="gloo", **options
        )
        (model, tokenizer), extra = tiny_language_model(), {"ref_model": tiny_language_model()[0]}
        given = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer} | (
            extra if kind == "DPO" else {}
        )
        trainer = getattr(trl, f"{kind}Trainer")(model, args=arguments, **given)
        if guarded:
            collsafe.guard(trainer, retry=OOM)
            is_due = lambda: trainer.accelerator.sync_gradients  # noqa: E731
            refused = limit(model.transformer.ln_f, 2 if kind == "SFT" else 4, is_due)
        trainer.train()
        trainer.evaluate()
        assert not guarded or len(refused) == 8 * rank
        wanted = ("loss", "grad_norm", "num_tokens", "rewards/margins", "logps/chosen")
        wanted += ("mean_token_accuracy", "entropy") * (kind == "SFT")
        logs = [
            v
            for each in trainer.state.log_history
            for k, v in each.items()
            if k.removeprefix("eval_") in wanted
        ]
        return [*flatten(list(model.parameters())), list(map(float, logs))]

    assert_close(run(True), run(False))


def test_what_cannot_be_retried_is_refused_at_once(shared_tmp_path):
    from .stacks import make_engine
    from .test_guard_trl import make_trl_trainer

    with pytest.raises(TypeError, match="cannot retry the steps of a KTOTrainer"):
        collsafe.guard(make_trl_trainer("KTO", shared_tmp_path), retry=OOM)
    with pytest.raises(TypeError, match=r"collsafe\.attempts"):
        collsafe.guard(make_engine(0), retry=OOM)
    trainer = make_trainer("ddp", shared_tmp_path)
    trainer.training_step = lambda model, inputs, _: (
        loss := model(**inputs).loss,
        loss.backward(),
    )[0].detach()
    limit(trainer.model.lm_head, 2)
    with fails(OOM, ranks=[1]) as caught:
        collsafe.guard(trainer, retry=OOM).train()
    assert "self.accelerator.backward" in str(caught.error)
    with fails(TypeError, ranks=[0, 1]):
        lit.fit(collsafe.guard(lit.make_trainer(), retry=OOM), range(2), lit.Manual)


class Measured(lit.Unbuffered):
    def __init__(self):
        from torchmetrics import MeanMetric

        super().__init__()
        self.mean, self.seen, self.logged, self._rows = MeanMetric(), [], [], 0

    def training_step(self, inputs, index):
        self.seen += inputs[:, 0].tolist()
        self.log(
            "epoch_loss", loss := super().training_step(inputs, index), on_step=False, on_epoch=True
        )
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.logged += [self.trainer.callback_metrics["loss"].item(), outputs["loss"].item()]

    def validation_step(self, inputs, index):
        self.seen += inputs[:, 0].tolist()
        self.mean.update(inputs[:, 1])
        self.log("rows", float(len(inputs)), reduce_fx="sum")
        self.log("output", self.body(inputs).mean())
        self.log("mean", self.mean)
        self._rows += len(inputs)
        return {"positive": (inputs > 0).sum()}

    def on_validation_batch_end(self, outputs, *_):
        self.logged += [float(outputs["positive"]), float(self._rows)]

    def predict_step(self, inputs, index):
        return {"y": self.body(inputs)}


def loader(numbers):
    return torch.utils.data.DataLoader(
        [lit.batch(number)[: 6 - number % 2 * 3] for number in numbers], None
    )


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize("stack", ["ddp", "fsdp", "zero2"] + ["zero3"] * bool(SAMPLE))
def test_lightning_trains_on_every_example_and_logs_each_step_once(stack, rank):
    def run(guarded):
        strategy = stack if stack == "ddp" else lightning_strategy(lit.lightning.pytorch, stack)
        trainer, model = lit.make_trainer(strategy, accumulate_grad_batches=2), Measured()
        if guarded:
            collsafe.guard(trainer, retry=OOM)

            def is_due():
                return trainer.training and trainer.fit_loop.epoch_loop.batch_idx in (1, 2)

            refused = limit(model.body[-1], 1 if stack == "ddp" else 2, is_due)
            limit(model.body[-1], 2, lambda: trainer.validating)
        trainer.fit(model, loader(range(6)), loader(range(2)))
        assert trainer.global_step == 3 and (not guarded or bool(refused) == bool(rank))
        state = (
            state_of_engine(trainer.strategy.model)
            if "zero" in stack
            else flatten(list(model.parameters()))
        )
        metrics = [value.item() for _, value in sorted(trainer.callback_metrics.items())]
        return [*state, model.seen, model.logged, metrics]

    assert_close(run(True), run(False))


def test_lightning_predicts_with_different_numbers_of_batches(rank):
    def run(guarded):
        trainer, model = lit.make_trainer(), Measured()
        refused = limit(model.body[-1], 2) if guarded else []
        found = (collsafe.guard(trainer, retry=OOM) if guarded else trainer).predict(
            model, loader(range(2 + rank))
        )
        assert bool(refused) == bool(guarded and rank)
        return [each["y"] for each in found]

    assert_close(run(True), run(False))
