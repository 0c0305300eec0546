"""``guard(trainer, rescue=True)`` and ``stop_on=``."""

import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import collsafe

from .. import warm
from . import test_guard_lightning as lit
from . import test_trainer_stacks as stacks
from .stacks import lightning_strategy
from .support import fails, launch_preloaded, torchrun, write_script
from .sweep import Injected
from .test_guard_retry import language_model
from .test_guard_trainer import Items, make_trainer, state, transformers
from .test_rescue import die

pytestmark = pytest.mark.filterwarnings("ignore")
launch = functools.partial(launch_preloaded, (__name__, warm.WITH_DEEPSPEED))

SCRIPT = """
    import json, os, signal, sys, torch, torch.distributed as dist, transformers, collsafe
    from tests.multiproc.test_guard_retry import examples
    folder, life = sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"]
    # The store outlives a restart, and Gloo would read the addresses of the ranks before it.
    jobs_store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(life, jobs_store)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    steps = []

    class Kill(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            steps.append(state.global_step)
            if (life, args.process_index, state.global_step) == ("0", 0, 3):
                os.kill(os.getpid(), signal.SIGKILL)

    def train(directory, resume=None, **options):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            directory, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True,
            num_train_epochs=1, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            save_steps=2, save_total_limit=1,
        )
        rows = [each | {"labels": each["input_ids"]} for each in examples(48)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, **options)
        collsafe.guard(trainer, rescue=True).train(resume)
        return [each.tolist() for each in model.parameters()]

    found = sorted(os.listdir(folder))
    weights = train(folder, life != "0", callbacks=[Kill])
    is_same = weights == train(folder + "-undisturbed")
    if dist.get_rank() == 0:
        print(json.dumps({"found": found, "steps": steps, "is_same": is_same}))
"""


def test_a_restart_after_a_kill_loses_no_step(tmp_path):
    (folder := tmp_path / "out").mkdir()
    root = os.pathsep.join(
        filter(
            None,
            [
                os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
                os.environ.get("PYTHONPATH"),
            ],
        )
    )
    result = torchrun(
        "--max-restarts=1",
        write_script(tmp_path, SCRIPT),
        folder,
        timeout=200,
        PYTHONPATH=root,
        python=warm.python("transformers.trainer", "lightning"),
    )
    assert result.returncode == 0, result.stderr
    told = json.loads(
        next(line for line in result.stdout.splitlines() if line.startswith('{"found"'))
    )
    assert told == {"found": ["checkpoint-2", "checkpoint-3"], "steps": [3, 4, 5], "is_same": True}
    assert "Rank 1 saved " in result.stderr


def calling(event, action, step, rank=1):
    def call(self, args, state, control, **_):
        if (dist.get_rank(), state.global_step) == (rank, step):
            action()

    return type("Call", (transformers.TrainerCallback,), {event: call})


def fail():
    raise Injected


def resumed_as_undisturbed(directory, checkpoint):
    (reference := make_trainer(directory / "reference", Items(range(20)))).train()
    torch.manual_seed(0)
    (resumed := make_trainer(directory / "resumed", Items(range(20)))).train(
        str(directory / checkpoint)
    )
    return state(resumed) == state(reference)


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize(("event", "saved"), [("on_substep_end", 2), ("on_optimizer_step", 3)])
def test_an_error_leaves_a_checkpoint_of_the_last_update(event, saved, shared_tmp_path, rank):
    (unfinished := shared_tmp_path / f"checkpoint-{saved}").mkdir(exist_ok=True)
    (unfinished / "optimizer.pt").touch()
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(20))), rescue=True)
    trainer.add_callback(calling(event, fail, 2, rank=0))
    with fails(Injected, ranks=[0]):
        trainer.train()
    assert [each.name for each in shared_tmp_path.iterdir()] == [unfinished.name]
    dist.barrier()
    assert resumed_as_undisturbed(shared_tmp_path, unfinished.name)


@pytest.mark.ranks(2, timeout=120)
def test_a_good_checkpoint_is_never_displaced(shared_tmp_path):
    trainer = make_trainer(shared_tmp_path, Items(range(20)), save_strategy="steps", save_steps=2)
    trainer.add_callback(calling("on_save", (shared_tmp_path / "checkpoint-2" / "mark").touch, 2))
    trainer.add_callback(calling("on_substep_end", fail, 2))
    with fails(Injected, ranks=[1]) as caught:
        collsafe.guard(trainer, rescue=True).train()
    assert (shared_tmp_path / "checkpoint-2" / "mark").exists() and "written already" in str(
        caught.error
    )
    (later := make_trainer(shared_tmp_path, Items(range(20)))).add_callback(
        calling("on_substep_end", fail, 2)
    )
    with fails(Injected, ranks=[1]) as caught:
        collsafe.guard(later, rescue=True).train()
    assert (
        shared_tmp_path / "checkpoint-2" / "mark"
    ).exists() and "checkpoint-2-v1. An earlier run" in str(caught.error)


@pytest.mark.sampled(keep=1)
@pytest.mark.ranks(2, timeout=200)
@pytest.mark.parametrize("stack", ["fsdp2", "zero3"])
def test_a_sharded_model_is_saved_by_all_ranks(stack, shared_tmp_path):
    reference = stacks.make_trainer(
        stack, shared_tmp_path / "own", range(3), save_strategy="steps", save_steps=1
    )
    reference.train()
    trainer = collsafe.guard(stacks.make_trainer(stack, shared_tmp_path, range(3)), rescue=True)
    trainer.add_callback(calling("on_substep_end", fail, 1))
    with fails(Injected, ranks=[1]) as caught:
        trainer.train()
    assert "All ranks saved " in str(caught.error)
    states = []
    for folder in (shared_tmp_path, shared_tmp_path / "own"):
        (resumed := stacks.make_trainer(stack, shared_tmp_path, range(3))).train(
            str(folder / "checkpoint-1")
        )
        states.append(stacks.whole_state(resumed))
    assert states[0] == states[1]


@pytest.mark.slow
def test_under_zero_2_the_weights_are_saved_and_marked(tmp_path):
    def body():
        (reference := stacks.make_trainer("zero2", tmp_path, range(2))).train()
        trainer = collsafe.guard(stacks.make_trainer("zero2", tmp_path, range(3)), rescue=True)
        trainer.add_callback(calling("on_substep_end", die, 2, rank=0))
        with pytest.raises(collsafe.RankLostError, match="no full checkpoint") as caught:
            trainer.train()
        loaded = type(language_model()).from_pretrained(tmp_path / "rescued-weights-2")
        return caught.value.intact, stacks.flatten(loaded.state_dict()) == stacks.flatten(
            reference.model.state_dict()
        )

    assert launch(body, timeout=120)[1].value == (False, True)
    assert [each.parent.name for each in tmp_path.glob("*/NOT_A_CHECKPOINT.txt")] == [
        e.name for e in tmp_path.iterdir()
    ]


@pytest.mark.ranks(2, timeout=120)
def test_trainer_stops_on_a_signal_with_a_checkpoint(shared_tmp_path):
    def signal_the_group():
        for each in [*multiprocessing.active_children(), multiprocessing.current_process()]:
            subprocess.run(
                [sys.executable, "-c", f"import os; os.kill({each.pid}, 15)"], check=True
            )

    options = {"dataloader_num_workers": 1, "eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = make_trainer(shared_tmp_path, Items(range(20)), Items(range(2), broken=0), **options)
    trainer.add_callback(calling("on_substep_end", signal_the_group, 1))
    collsafe.guard(trainer, stop_on=signal.SIGTERM, on_stop="return")
    assert trainer.train().global_step == 2 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert resumed_as_undisturbed(shared_tmp_path, "checkpoint-2")


class Resumable(torch.utils.data.DataLoader):
    """Lightning's own resume starts a plain loader from its first batch."""

    def __init__(self):
        super().__init__(range(8))
        self.position = 0

    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield lit.batch(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def fit(directory, hook=None, action=None, path=None, strategy="ddp", every=None, **options):
    def call(self, *_):
        if (self.global_rank, self.trainer.fit_loop.epoch_loop.batch_idx) == (0, 5):
            action()

    callback = lit.lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "own", save_top_k=int(bool(every)), every_n_train_steps=every
    )
    strategy = (
        strategy if strategy == "ddp" else lightning_strategy(lit.lightning.pytorch, strategy)
    )
    trainer = collsafe.guard(
        lit.make_trainer(strategy, callbacks=[callback], accumulate_grad_batches=2), **options
    )
    model = type(
        "Model",
        (lit.Regression if strategy == "ddp" else lit.Unbuffered,),
        {hook: call} if hook else {},
    )()
    trainer.fit(model, Resumable(), ckpt_path=path)
    return (
        trainer.global_step,
        stacks.flatten(list(model.parameters())),
        trainer.optimizers[0].param_groups[0]["lr"],
    )


@pytest.mark.parametrize(
    ("hook", "action", "step"),
    [
        ("on_after_backward", die, 2),
        ("on_train_batch_end", fail, 3),
        ("on_train_batch_start", functools.partial(signal.raise_signal, signal.SIGUSR1), 3),
    ],
    ids=["kill", "after the update", "stop_on"],
)
def test_lightning_resumes_from_last(hook, action, step, tmp_path):
    outcomes = launch(
        functools.partial(
            fit, tmp_path, hook, action, rescue=True, stop_on=signal.SIGUSR1, on_stop="return"
        ),
        timeout=120,
    )
    assert outcomes[1].status == ("returned" if hook.endswith("start") else "raised"), outcomes
    assert [each.name for each in tmp_path.iterdir()] == [f"last-step={step}.ckpt"], outcomes[
        1
    ].error
    assert all(
        launch(lambda: fit(tmp_path, path="last") == fit(tmp_path / "other"), timeout=120).values()
    )


def test_lightning_over_fsdp_saves_with_all_ranks(tmp_path):
    run = functools.partial(fit, tmp_path, strategy="fsdp")
    launch(
        functools.partial(run, "on_after_backward", fail, every=2, rescue=True), timeout=120
    ).assert_all_raised(Injected)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["last-step=2.ckpt", "own.ckpt"]
    assert all(
        launch(lambda: run(path="last") == run(path=tmp_path / "own.ckpt"), timeout=120).values()
    )
