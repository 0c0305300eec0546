"""A Trainer script that knows nothing of collsafe, and whose ranks kill themselves where told to.

Its one argument is a JSON object with the fields of ``Plan``. Each rank ends by writing a digest of
all its state, and of the checkpoints, to the plan's folder.
"""

import collections
import copy
import dataclasses
import hashlib
import json
import os
import random
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, IterableDataset
from transformers.trainer_utils import get_last_checkpoint


@dataclasses.dataclass
class Plan:
    folder: str
    kills: tuple = ()
    """Each is RANK:STEP:PLACE, which fires once, or RANK:STEP:PLACE:HOW, which fires every time.

    The HOW "stuck" fires once too.
    """
    arguments: dict = dataclasses.field(default_factory=dict)
    scaler: bool = False
    stream: bool = False
    stop_at: int = -1
    trains_twice: bool = False
    lora: bool = False
    """Whether TRL's SFTTrainer trains a language model's adapters."""
    patience: int = 100
    drifts: bool = False
    """Whether the learning rate depends on a global variable."""


sys.modules["deepspeed"] = None  # Accelerate would import it, which takes each process seconds.
PLAN = Plan(**json.loads(sys.argv[1]))
FOLDER = Path(PLAN.folder)
OUTPUT = FOLDER / "checkpoints"
RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
now = {"step": -1, "micro-batch": 0, "updates": 0}


def at(place, rows=0):
    for kill in PLAN.kills:
        rank, step, where, *how = kill.split(":")
        if (int(rank), int(step), where) != (RANK, now["step"], place):
            continue
        is_first = not (FOLDER / f"fired {kill}").exists()
        (FOLDER / f"fired {kill}").touch()
        if how == ["bad"]:
            raise KeyError("a bad batch")
        if how == ["oom"] and rows > 2:
            raise torch.OutOfMemoryError("out of memory")
        if how == ["signal"]:
            os.kill(os.getpid(), signal.SIGUSR1)
        if is_first and how == ["stuck"]:
            threading.Event().wait()
        if is_first and not how:
            os.kill(os.getpid(), signal.SIGKILL)


def remove_slowly(folder, remove=shutil.rmtree, **options):
    if Path(folder).name.startswith("checkpoint-"):
        (Path(folder) / "optimizer.pt").unlink(missing_ok=True)
        at("rotation")
    remove(folder, **options)


class Noisy(Dataset):
    """Each row gets noise from all three default generators."""

    def __init__(self, count):
        self.inputs = torch.randn(count, 16)
        self.labels = torch.randn(count, 1)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        if torch.utils.data.get_worker_info() is None:
            at("loader")
        noise = torch.randn(16) * random.random() * float(numpy.random.rand())
        return {"input_ids": self.inputs[row] + 0.1 * noise, "labels": self.labels[row]}


class Stream(IterableDataset):
    def __init__(self, count):
        self.rows = Noisy(count)

    def __iter__(self):
        return (self.rows[row] for row in range(len(self.rows)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # The pieces of a retry could not stand for a batch under BatchNorm.
        is_cut = any(kill.endswith(":oom") for kill in PLAN.kills)
        norm = nn.LayerNorm(48) if is_cut else nn.BatchNorm1d(48)
        self.layers = nn.Sequential(
            nn.Linear(16, 48), norm, nn.Dropout(), nn.Linear(48, 48), nn.Linear(48, 1)
        )
        norm.register_full_backward_hook(lambda *_: at(f"backward{now['micro-batch']}"))

    def forward(self, input_ids, labels, **counts):
        at(f"forward{now['micro-batch']}" if self.training else "evaluation", len(labels))
        logits = self.layers(input_ids)
        return {"loss": (logits - labels).square().mean(), "logits": logits}


class Meter:
    def __init__(self):
        self.count = 0


class Diary(transformers.TrainerCallback):
    """It has state of many kinds, and no method that gives it."""

    def __init__(self, events):
        self.events = events
        self.meter = Meter()
        self.generator = random.Random(RANK)

    def note(self, place, state):
        self.events.append([place, state.global_step, self.generator.random(), random.random()])
        self.meter.count += 1
        at(place)

    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model)
        self.file = open(os.devnull, "w")  # noqa: SIM115

    def on_step_end(self, args, state, control, model, **_):
        with torch.no_grad():
            for mean, weight in zip(self.average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.25)
        args.max_grad_norm *= 0.9
        self.note("step_end", state)
        if state.global_step == PLAN.stop_at:
            control.should_training_stop = True

    def on_step_begin(self, args, state, control, **_):
        now.update({"step": state.global_step, "micro-batch": 0})
        self.note("step_begin", state)

    def on_substep_end(self, args, state, control, **_):
        self.note("substep_end", state)
        now["micro-batch"] += 1

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        now["updates"] += 1
        if PLAN.drifts:
            optimizer.param_groups[0]["lr"] = 0.01 / now["updates"]
        self.note("update", state)

    def on_optimizer_step(self, args, state, control, **_):
        now["step"] = state.global_step
        self.note("updated", state)

    def on_epoch_begin(self, args, state, control, **_):
        self.note("epoch_begin", state)

    def on_epoch_end(self, args, state, control, **_):
        self.note("epoch_end", state)

    def on_log(self, args, state, control, **_):
        self.note("log", state)

    def on_save(self, args, state, control, **_):
        self.note("saved", state)


class Overrides:
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.rows_by_mode = collections.defaultdict(int)

    def compute_loss(self, model, inputs, *args, **kwargs):
        if not any(kill.endswith((":oom", ":bad")) for kill in PLAN.kills):
            self.rows_by_mode[model.training] += len(inputs["labels"])
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, folder):
        at("save")
        checkpoint = OUTPUT / f"checkpoint-{self.state.global_step}"
        if RANK == 0 and (checkpoint / "trainer_state.json").exists():
            (Path(folder) / "optimizer.pt").write_bytes(b"")  # As torch.save begins.
            assert (checkpoint / "optimizer.pt").stat().st_size, "a whole checkpoint is broken"
            at("second save")
        super()._save_optimizer_and_scheduler(folder)


class OwnTrainer(Overrides, transformers.Trainer):
    pass


def plain_trainer(options, callbacks):
    arguments = transformers.TrainingArguments(**options)
    transformers.set_seed(7)
    return OwnTrainer(
        model=Net(),
        args=arguments,
        # An epoch has 7 batches, and so 4 steps.
        train_dataset=(Stream if PLAN.stream else Noisy)(28 * SIZE),
        eval_dataset=Noisy(8 * SIZE),
        compute_metrics=lambda found: {
            "mean": float(found.predictions.mean()),
            "step": now["step"],
        },
        callbacks=callbacks,
    )


def lora_trainer(options, callbacks):
    import datasets
    import peft
    import tokenizers
    import trl

    class OwnSFTTrainer(Overrides, trl.SFTTrainer):
        def compute_loss(self, model, *args, **kwargs):
            result = super().compute_loss(model, *args, **kwargs)
            at(f"forward{now['micro-batch']}" if model.training else "evaluation")
            return result

    def texts(count):
        rows = [" ".join(random.choices("abcdefgh", k=random.randint(3, 9))) for _ in range(count)]
        return datasets.Dataset.from_dict({"text": rows})

    arguments = trl.SFTConfig(**options, bf16=False, neftune_noise_alpha=5.0)
    transformers.set_seed(7)
    words = {word: index for index, word in enumerate(["<eos>", "<unk>", *"abcdefgh"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.GPT2Config(
        vocab_size=10, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return OwnSFTTrainer(
        model=transformers.GPT2LMHeadModel(config),
        args=arguments,
        train_dataset=texts(28 * SIZE),
        eval_dataset=texts(8 * SIZE),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, eos_token="<eos>", pad_token="<eos>"
        ),
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        callbacks=callbacks,
    )


def digest(values):
    hasher = hashlib.sha256()
    for leaf in tree_leaves(values):
        hasher.update(repr(leaf.tolist() if hasattr(leaf, "tolist") else leaf).encode())
    return hasher.hexdigest()[:16]


def timeless(value):
    if isinstance(value, list):
        return list(map(timeless, value))
    if not isinstance(value, dict):
        return value.replace(str(FOLDER), "") if isinstance(value, str) else value
    return {
        key: timeless(item)
        for key, item in value.items()
        if not key.endswith(("runtime", "per_second"))
    }


def content_of(file):
    if file.suffix == ".json":
        return timeless(json.loads(file.read_text()))
    if file.suffix == ".safetensors":
        return digest(load_file(file))
    return digest(torch.load(file, weights_only=False)) if file.suffix in (".pt", ".pth") else None


def main():
    defaults = {
        "output_dir": OUTPUT,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "ddp_find_unused_parameters": False,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "save_total_limit": 2,
        "metric_for_best_model": "loss",
        "include_num_input_tokens_seen": "all",
        "disable_tqdm": True,
        "report_to": [],
    }
    shutil.rmtree = remove_slowly
    events = []
    diary = Diary(events)
    patience = transformers.EarlyStoppingCallback(PLAN.patience, early_stopping_threshold=10.0)
    make_trainer = lora_trainer if PLAN.lora else plain_trainer
    trainer = make_trainer(defaults | PLAN.arguments, [diary, patience])
    if PLAN.scaler:
        # Accelerate makes none for the CPU. This one overflows in the first steps.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=2)
        trainer.accelerator.scaler = scaler
        trainer.accelerator.unscale_gradients = lambda *_: scaler.unscale_(
            trainer.optimizer.optimizer
        )
    transformers.set_seed(RANK)
    last = get_last_checkpoint(OUTPUT) if OUTPUT.is_dir() else None
    output = trainer.train(resume_from_checkpoint=last)
    now["step"] = -1
    if PLAN.trains_twice:
        trainer.train()

    metrics = trainer.evaluate()
    trainer.save_model(OUTPUT / "final")
    trainer.accelerator.wait_for_everyone()
    result = {
        "size": torch.distributed.get_world_size(),
        "steps": output.global_step,
        "loss": output.training_loss,
        "metrics": timeless(metrics),
        "model": digest(trainer.model.state_dict()),
        "optimizer": digest(trainer.optimizer.state_dict()),
        "scheduler": digest(trainer.lr_scheduler.state_dict()),
        "scaler": PLAN.scaler and trainer.accelerator.scaler.state_dict(),
        "random": digest([torch.get_rng_state(), random.getstate(), numpy.random.get_state()]),
        "state": timeless(dataclasses.asdict(trainer.state)),
        "events": events,
        "meter": diary.meter.count,
        "average": digest(diary.average.state_dict()),
        "patience": patience.early_stopping_patience_counter,
        "rows": sorted(trainer.rows_by_mode.items()),
    }
    if RANK == 0:
        result["folders"] = sorted(path.name for path in OUTPUT.iterdir())
        result |= {str(file.relative_to(OUTPUT)): content_of(file) for file in OUTPUT.glob("*/*")}
    (FOLDER / f"result {RANK}").write_text(json.dumps({k: repr(v) for k, v in result.items()}))


if __name__ == "__main__":
    main()
