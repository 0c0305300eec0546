"""milliseconds for a training step on 2 ranks, with and without collsafe."""

import contextlib
import functools
import os
import statistics
import tempfile
import warnings

import torch
from torch import nn
from torch.distributed import fsdp

import collsafe

from . import turns
from .figures import interval, ratios

STEPS = {"DDP": 42, "FSDP2": 42, "FSDP1": 42, "ZeRO 3": 42, "Trainer": 9}
PAIRS = dict.fromkeys(STEPS, 15) | {"Trainer": 9}
"""Two processes that run the same code can differ by a percent for as long as they live, so a pair
is one sample.
"""


def train(
    stack: str, guarded: bool, turn: turns.Turn, steps: int = 0, width: int = 512, rows: int = 768
) -> None:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(8)))
    if stack == "DDP":
        # A bucket holds two layers.
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2 * (width / 512) ** 2)
    elif stack == "FSDP2":
        for module in (*model, model):
            fsdp.fully_shard(module)
    elif stack == "FSDP1":
        policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu")
        )
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(rows, width)
    if stack == "ZeRO 3":
        import deepspeed

        warnings.simplefilter(
            "ignore", FutureWarning
        )  # Of the names of its collectives, in every step.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {"train_micro_batch_size_per_gpu": rows, "zero_optimization": {"stage": 3}}
        model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    block = functools.partial(collsafe.agreed, model) if guarded else contextlib.nullcontext
    for _ in range(steps or STEPS[stack]):
        with turn, block():
            loss = model(batch).square().mean()
            if stack == "ZeRO 3":
                model.backward(loss)
                model.step()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()


def train_distilgpt2(guarded: bool, turn: turns.Turn) -> None:
    import transformers

    class Timing(transformers.TrainerCallback):
        """From the start of one step to that of the next."""

        def on_step_begin(
            self, args: object, state: transformers.TrainerState, *_: object, **__: object
        ) -> None:
            if state.global_step:
                turn.__exit__()
            if state.global_step < STEPS["Trainer"]:
                turn.__enter__()

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (200, 128))]
    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
        options |= {"max_steps": STEPS["Trainer"] + 1, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Timing])
        (collsafe.guard(trainer) if guarded else trainer).train()


def main() -> None:
    for stack in os.environ.get("STACKS", ",".join(STEPS)).split(","):
        job = train_distilgpt2 if stack == "Trainer" else functools.partial(train, stack)
        pair_count = int(os.environ.get("PAIRS", PAIRS[stack]))
        pairs = [turns.measure(job, STEPS[stack]) for _ in range(pair_count)]
        plain, guarded = (
            statistics.median(each for pair in pairs for each in pair[side]) for side in (0, 1)
        )
        found = sorted(statistics.median(ratios(own, rival)) for rival, own in pairs)
        print(
            f"  {stack}: collsafe {guarded:,.0f}, unguarded {plain:,.0f}, ratio {interval(found)}"
        )
        print("    each pair of jobs:", ", ".join(f"{each:.3f}" for each in found), flush=True)
