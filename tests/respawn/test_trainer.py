"""An unchanged Trainer script whose ranks are killed ends on the bits of an undisturbed run."""

import json
import shutil
from pathlib import Path

import pytest

from tests.respawn import jobs

pytest.importorskip("transformers")

SCRIPT = Path(__file__).with_name("trainer_script.py")
PRELOAD = ("transformers.trainer",)

# Each is RANK:STEP:PLACE. An epoch has 4 steps. Steps 2, 5, 8 and 11 evaluate and save.
EVERY_PLACE = [
    "1:0:backward1",
    "0:1:log",
    "2:2:evaluation",
    "0:2:save",
    "1:3:epoch_end",
    "2:4:step_begin",
    "0:4:update",
    "1:5:updated",
    "1:5:save",
    "2:5:loader",
    "0:6:forward1",
    "2:7:epoch_begin",
    "1:8:substep_end",
    "0:8:saved",
    "2:9:step_end",
    "0:11:epoch_end",
]
SOME_PLACES = ["1:0:updated", "0:1:backward1", "1:4:forward0", "0:5:evaluation", "1:9:step_end"]


def train(folder, *flags, ranks=2, **plan):
    folder.mkdir(exist_ok=True)
    argument = json.dumps({"folder": str(folder), **plan})
    preload = ("trl.trainer.sft_trainer",) if plan.get("lora") else PRELOAD
    with jobs.Job(folder, *flags, SCRIPT, argument, ranks=ranks, preload=preload) as job:
        return job.wait(150)


def check(tmp_path, kills, ranks=2, flags=(), respawn=("--respawn", 50), **plan):
    """Returns the output. A skip or a retry changes the run, so the undisturbed one has those."""
    errors = [kill for kill in kills if kill.endswith((":bad", ":oom"))]
    plain = train(tmp_path / "plain", *flags, ranks=ranks, kills=errors, **plan)
    assert plain.statuses == [0] * ranks, plain.output
    disturbed = train(tmp_path / "disturbed", *flags, *respawn, ranks=ranks, kills=kills, **plan)
    assert disturbed.statuses == [0] * ranks, disturbed.output
    assert jobs.fired(tmp_path / "disturbed") == set(kills)

    expected = jobs.outcome(tmp_path / "plain")
    found = jobs.outcome(tmp_path / "disturbed")
    assert expected["result 0", "size"] == str(ranks)
    differing = [key for key in expected | found if found.get(key) != expected.get(key)]
    assert differing == [], disturbed.output
    assert "has been replaced" in disturbed.output
    assert "may differ" not in disturbed.output
    assert "cannot help" not in disturbed.output
    return disturbed.output


def test_a_step_and_a_checkpoint_are_cut_short(tmp_path):
    check(tmp_path, ["1:1:backward1", "0:5:save"], arguments={"num_train_epochs": 2})


@pytest.mark.slow
def test_the_only_checkpoint_stays_whole(tmp_path):
    kills = ["0:5:saved", "0:5:second save", "1:7:forward0", "0:8:rotation"]
    # The newest checkpoint is the best, so that no other is kept.
    check(tmp_path, kills, arguments={"save_total_limit": 1, "metric_for_best_model": "step"})


@pytest.mark.slow
def test_lora_with_trl_stops_early_and_loads_the_best_model(tmp_path):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    kills = ["1:1:forward1", "0:5:evaluation", "0:8:rotation", "0:8:saved"]
    respawn = ("--respawn", 9, "--journal", tmp_path / "journal")
    arguments = {"load_best_model_at_end": True}
    check(tmp_path, kills, respawn=respawn, lora=True, patience=2, arguments=arguments)

    assert jobs.outcome(tmp_path / "disturbed")["result 0", "steps"] == "9"
    texts = [file.read_text() for file in tmp_path.glob("journal/*.jsonl")]
    kinds = [json.loads(line).get("kind") for text in texts for line in text.splitlines()]
    assert kinds.count("replacement") == 3  # The last two deaths fall into one.


@pytest.mark.slow
def test_a_stuck_rank_is_replaced_and_its_newcomer_stops_on_a_signal(tmp_path):
    flags = ("--respawn", 9, "--timeout", 10, "--stop-on", "SIGUSR1")
    kills = ["0:1:forward1:stuck", "0:3:step_end", "0:4:forward0:signal"]
    ended = train(tmp_path / "ended", *flags, kills=kills, arguments={"save_steps": 300})
    assert ended.output.count("has been replaced") == 2, ended.output
    assert "stop after step 5" in ended.output, ended.output

    assert train(tmp_path / "plain", stop_at=5, arguments={"save_steps": 5}).statuses == [0, 0]
    for name in ("model.safetensors", "scheduler.pt"):
        file = Path("checkpoints", "checkpoint-5", name)
        assert (tmp_path / "ended" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()


@pytest.mark.slow
def test_a_newcomer_that_drifts_ends_the_job(tmp_path):
    ended = train(tmp_path, "--respawn", 9, kills=["1:3:step_end"], drifts=True)
    assert 0 not in ended.statuses, ended.output
    assert "its weights have come apart" in ended.output


CASES = {
    "every place": {"kills": EVERY_PLACE, "ranks": 3},
    "a spare, and two at once": {
        "kills": ["0:1:forward1", "1:1:forward1", "1:5:step_end", "2:5:step_end", "0:9:update"],
        "ranks": 3,
        "respawn": ("--respawn", 50, "--spare"),
    },
    "a scaler": {"kills": [*SOME_PLACES, "0:2:step_end"], "scaler": True},
    "by epochs, with the best model at the end": {
        "kills": ["0:1:forward0", "1:3:evaluation", "0:7:save", "1:11:saved"],
        "arguments": {
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
            "logging_strategy": "epoch",
            "eval_on_start": True,
            "load_best_model_at_end": True,
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "ddp_find_unused_parameters": True,
        },
    },
    "lasting workers": {
        "kills": ["1:1:forward0", "0:6:step_end"],
        "arguments": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    },
    "a stream": {
        "kills": [*SOME_PLACES, "0:3:epoch_end", "1:7:update"],
        "stream": True,
        "arguments": {"max_steps": 12, "accelerator_config": {"dispatch_batches": False}},
    },
    "skips and retries": {
        "kills": [
            *("0:1:forward1:bad", "1:1:step_end", "1:2:evaluation"),
            *("1:4:backward0:bad", "0:4:updated", "0:5:forward0"),
            *("1:7:forward0:oom", "0:7:update", "0:8:evaluation"),
        ],
        "ranks": 3,
        "flags": ("--skip", "KeyError", "--retry", "oom", "--rescue"),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_run_ends_on_the_same_bits(tmp_path, name):
    check(tmp_path, **CASES[name])


@pytest.mark.slow
def test_a_run_that_has_resumed_in_the_midst_of_an_epoch(tmp_path):
    assert train(tmp_path / "first", stop_at=6).statuses == [0, 0]
    for name in ("plain", "disturbed"):
        checkpoint = "checkpoints/checkpoint-6"
        shutil.copytree(tmp_path / "first" / checkpoint, tmp_path / name / checkpoint)
    check(tmp_path, ["1:6:forward1", "0:6:step_end", "1:7:backward0", "0:8:save"])


@pytest.mark.slow
@pytest.mark.parametrize("last", ["1:4:forward0", "1:4:forward0:bad"])
def test_a_newcomer_rescues_the_run(tmp_path, last):
    options = {"kills": ["0:3:step_end", last], "arguments": {"save_steps": 300}}
    ended = train(tmp_path / "ended", "--respawn", 1, "--rescue", **options)
    assert 0 not in ended.statuses
    assert "Rank 0 saved" in ended.output, ended.output

    assert train(tmp_path / "plain", stop_at=4, arguments={"save_steps": 4}).statuses == [0, 0]
    for name in ("model.safetensors", "scheduler.pt"):
        file = Path("checkpoints", "checkpoint-4", name)
        assert (tmp_path / "ended" / file).read_bytes() == (tmp_path / "plain" / file).read_bytes()


LIMITS = {
    "gets each batch from another rank": {"stream": True, "arguments": {"max_steps": 2}},
    "auto_find_batch_size": {"arguments": {"max_steps": 2, "auto_find_batch_size": True}},
    "first training run": {
        "trains_twice": True,
        "arguments": {"max_steps": 2, "save_strategy": "no"},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", LIMITS)
def test_the_log_says_once_why_it_cannot_help(tmp_path, reason):
    ended = train(tmp_path, "--respawn", 1, **LIMITS[reason])
    assert ended.statuses == [0, 0], ended.output
    (line,) = [line for line in ended.output.splitlines() if "cannot help" in line]
    assert reason in line


LIGHTNING = """
import lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=2, barebones=True)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(8, 2)))
"""
ENGINE = """
import deepspeed, torch

torch.distributed.init_process_group("gloo")
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config={"train_batch_size": 2})
engine.backward(engine(torch.ones(1, 2)).sum())
engine.step()
"""
OTHERS = {"Lightning": (LIGHTNING, "lightning"), "DeepSpeed": (ENGINE, "deepspeed")}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_trainers_are_named_as_the_reason(tmp_path, name):
    pytest.importorskip(name.lower())
    text, module = OTHERS[name]
    script = tmp_path / "train.py"
    script.write_text(text)
    with jobs.Job(tmp_path, "--respawn", 1, script, ranks=2, preload=(module,)) as job:
        ended = job.wait(150)
    assert ended.statuses == [0, 0], ended.output
    (line,) = [line for line in ended.output.splitlines() if "cannot help" in line]
    assert name in line
