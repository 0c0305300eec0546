"""``keep=`` on several ranks: whose batches are kept, and who is told of it."""

import json
import math
import os
import signal
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe
from collsafe import cli
from collsafe._kept.tensors import TensorReader, Unreadable
from collsafe.testing import launch

from .. import simdevice
from ..contract.wires import launch_on
from . import test_docs
from . import test_guard_deepspeed as engines
from . import test_guard_lightning as lit
from . import test_guard_trainer as hf
from .support import batch, check_groups, ddp, fails, run, torchrun, write_script
from .test_run_guards import as_under_run

pytestmark = pytest.mark.filterwarnings("ignore")
on_two_ranks = pytest.mark.ranks(2, timeout=200)


def entries(folder):
    """The rank, the batch and the first random draw of each entry, once all ranks are done."""
    dist.barrier()
    found = []
    for path in Path(folder).iterdir():
        replay = collsafe.replay(path)
        assert replay.world_size == 2 and replay.caveats == []
        with replay as kept:
            found.append(types.SimpleNamespace(rank=replay.rank, batch=kept, draw=next_draw()))
    dist.barrier()
    return sorted(found, key=lambda entry: entry.rank)


def next_draw():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def ranks_of(folder):
    return [entry.rank for entry in entries(folder)]


@on_two_ranks
def test_only_the_failing_rank_needs_keep_and_rank_0_tells_the_path(shared_tmp_path, caplog):
    model = ddp()
    keep = shared_tmp_path if dist.get_rank() == 1 else None
    with collsafe.agreed(model, skip=KeyError, keep=keep) as step:
        step.note(batch(0))
        if dist.get_rank() == 1:
            raise KeyError
        model(batch(0)).sum().backward()
    assert step.skipped and ranks_of(shared_tmp_path) == [1]
    (path,) = shared_tmp_path.iterdir()
    if dist.get_rank() == 0:
        (line,) = caplog.messages
        assert "skipped a step" in line and str(path) in line
    check_groups()


@on_two_ranks
@pytest.mark.parametrize(("checked", "ranks"), [("loss", [1]), ("gradients", [0, 0, 1, 1])])
def test_a_nan_in_reduced_gradients_keeps_every_batch(checked, ranks, shared_tmp_path):
    model = ddp()
    with collsafe.agreed(model, skip=collsafe.NonFiniteError, keep=shared_tmp_path) as step:
        for number in range(2):
            rows = batch(number) * (math.nan if dist.get_rank() == 1 else 1)
            step.note(rows)
            loss = model(rows).sum()
            loss.backward()
            if checked == "loss":
                collsafe.check_finite(loss)
        if dist.get_rank() == 0 and checked == "gradients":
            collsafe.check_finite([weight.grad for weight in model.parameters()])
    assert step.skipped and ranks_of(shared_tmp_path) == ranks


@on_two_ranks
def test_a_batch_that_fails_in_every_try_is_kept_once_and_whole(shared_tmp_path):
    model = ddp(hf.make_model(buffers=False))
    options = {"retry": MemoryError, "skip": MemoryError, "tries": 2, "keep": shared_tmp_path}
    for attempt in collsafe.attempts(model, **options):
        with attempt:
            for piece, share in attempt.split(batch(0)):
                if dist.get_rank() == 1:
                    raise MemoryError
                (model(piece).mean() * share).backward()
    (entry,) = entries(shared_tmp_path)
    assert attempt.skipped and attempt.number == 2 and entry.rank == 1
    assert torch.equal(entry.batch, batch(0)) == (dist.get_rank() == 1)


@on_two_ranks
def test_a_disk_that_hangs_on_one_rank_stalls_nobody(shared_tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: threading.Event().wait())
    check_groups()
    with collsafe.agreed(skip=KeyError, keep=shared_tmp_path, timeout=3) as step:
        step.note(batch(0))
        if dist.get_rank() == 1:
            raise KeyError
    assert step.skipped and entries(shared_tmp_path) == []


@pytest.mark.slow
def test_a_kill_in_mid_write_leaves_nothing(tmp_path):
    def body():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        with collsafe.agreed(skip=KeyError, keep=tmp_path / "kept") as step:
            step.note(torch.ones(1000))
            raise KeyError

    launch(body, ranks=1)
    assert list(tmp_path.rglob("*")) == [tmp_path / "kept"]


# The guards


def spoil_call(module, number, factor=math.nan):
    """Spoil that call's output on rank 1. Returns the input and next random draw of each call."""
    calls = []

    def before(module, args):
        calls.append((args[0].clone(), next_draw()))
        torch.rand(3)

    def after(module, args, output):
        return output * (factor if (dist.get_rank(), len(calls) - 1) == (1, number) else 1)

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
    return calls


def assert_only_that_call_is_kept(folder, call, rows_of=lambda kept: kept):
    (entry,) = entries(folder)
    assert entry.rank == 1
    if dist.get_rank() == 1:
        assert torch.equal(rows_of(entry.batch), call[0]) and entry.draw == call[1]


@on_two_ranks
@pytest.mark.parametrize("is_skipped", [True, False])
def test_trainer_keeps_the_micro_batch_with_the_nan(is_skipped, shared_tmp_path):
    """That is the second of three, and so not the one in whose block the NaN is found."""
    kept = shared_tmp_path / "kept"
    trainer = hf.make_trainer(shared_tmp_path, hf.Items(range(12)), gradient_accumulation_steps=3)
    calls = spoil_call(trainer.model.body, 4)
    if is_skipped:
        trainer.add_callback(collsafe.TrainerCallback(skip="nonfinite", keep=str(kept)))
        trainer.train()
    else:
        with fails(collsafe.NonFiniteError, ranks=[1]):
            collsafe.guard(trainer, keep=kept).train()
    assert_only_that_call_is_kept(kept, calls[4], lambda inputs: inputs["x"])
    assert collsafe.replay(next(kept.iterdir())).step == 2


@on_two_ranks
@pytest.mark.inject("oom@forward:rank=1,step=1")
def test_the_options_of_run_keep_a_trainers_batch(shared_tmp_path, caplog):
    as_under_run(skip="oom", keep=str(shared_tmp_path / "kept"))
    hf.make_trainer(shared_tmp_path, hf.Items(range(4))).train()
    (entry,) = entries(shared_tmp_path / "kept")
    assert torch.equal(entry.batch["x"][0], hf.Items(range(4))[3]["x"])
    assert "no effect" not in caplog.text


@on_two_ranks
def test_trainer_keeps_a_nan_that_repeats_only_once(shared_tmp_path):
    class Spoiled(hf.Items):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item | {"x": item["x"] * (math.nan if index == 1 else 1)}

    kept = shared_tmp_path / "kept"
    trainer = hf.make_trainer(shared_tmp_path, Spoiled(range(4)), logging_steps=1)
    nonfinite = collsafe.NonFiniteError
    collsafe.guard(trainer, retry=nonfinite, skip=nonfinite, keep=kept).train()
    (entry,) = entries(kept)
    assert entry.rank == 1 and entry.batch["x"].isnan().all()
    assert trainer.state.log_history[0]["retries"] == 1


@on_two_ranks
def test_trainer_keeps_nothing_for_an_error_in_the_loader(shared_tmp_path):
    trainer = hf.make_trainer(shared_tmp_path, hf.Items(range(16), broken=9))
    with fails(OSError, ranks=[1]):
        collsafe.guard(trainer, keep=shared_tmp_path / "kept").train()
    assert not (shared_tmp_path / "kept").exists()


@on_two_ranks
def test_lightning_keeps_the_micro_batch_with_the_nan(shared_tmp_path):
    module = lit.Unbuffered()
    calls = spoil_call(module.body, 4)
    trainer = lit.make_trainer(accumulate_grad_batches=3)
    collsafe.guard(trainer, skip=collsafe.NonFiniteError, keep=shared_tmp_path)
    lit.fit(trainer, range(6), lambda: module)
    assert_only_that_call_is_kept(shared_tmp_path, calls[4])


@on_two_ranks
def test_lightning_keeps_the_micro_batch_with_the_spike(shared_tmp_path):
    module = lit.Unbuffered()
    calls = spoil_call(module.body, 24, factor=1000.0)
    trainer = lit.make_trainer(accumulate_grad_batches=2)
    collsafe.guard(trainer, skip=collsafe.SpikeError, keep=shared_tmp_path)
    lit.fit(trainer, [0] * 26, lambda: module)
    own = [entry for entry in entries(shared_tmp_path) if entry.rank == 1]
    assert len(own) == 1 and (dist.get_rank() == 0 or own[0].draw == calls[24][1])


@on_two_ranks
def test_an_engine_keeps_the_micro_batch_with_the_nan(shared_tmp_path):
    stack = engines.ZeroWithLoss(2)
    calls = spoil_call(stack.model.module.body, 2)
    collsafe.guard(stack.model, skip=collsafe.NonFiniteError, keep=shared_tmp_path)
    for number in range(4):
        stack.whole_step(number)
    assert_only_that_call_is_kept(shared_tmp_path, calls[2])


# A device


@pytest.mark.simulated
def test_a_device_is_read_only_after_a_failure_and_never_for_long(tmp_path):
    def fail_on(rows, name, before_failure=lambda: None):
        with collsafe.agreed(skip=KeyError, keep=tmp_path / name) as step:
            step.note(rows)
            before_failure()
            raise KeyError
        (path,) = (tmp_path / name).iterdir()
        return collsafe.replay(path)

    def body():
        table = torch.arange(64.0).view(8, 8).to("sim")
        waits = simdevice.synchronisations()
        with collsafe.agreed(keep=tmp_path) as step:
            step.note(table)
        assert simdevice.synchronisations() == waits

        draws = []
        replay = fail_on(table[:, 1], "a", lambda: draws.append(torch.rand(2, device="sim")))
        torch.rand(2, device="sim")
        with replay as column:
            assert column.device.type == "sim" and column.tolist() == list(range(1, 64, 8))
            assert torch.rand(2, device="sim").tolist() == draws[0].tolist()

        simdevice.busy(2)
        with pytest.raises(Unreadable, match="held up"):
            TensorReader().read(table, room=1000)
        return replay.caveats

    assert launch_on("sim", body, 1).values() == [[]]


# The command, the journal and the report


@on_two_ranks
def test_the_journal_and_the_report_have_the_path(shared_tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COLLSAFE_JOURNAL", str(shared_tmp_path / "logs"))
    with collsafe.agreed(skip=KeyError, keep=shared_tmp_path / "kept") as step:
        step.note("text")
        if dist.get_rank() == 1:
            raise KeyError
    assert ranks_of(shared_tmp_path / "kept") == [1]
    (path,) = (shared_tmp_path / "kept").iterdir()
    cli.main(["report", str(shared_tmp_path / "logs")])
    assert f"  {path}  (KeyError, " in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_keeps_for_a_loop_that_notes_and_the_report_has_the_path(tmp_path):
    script = """
        import os, torch, torch.distributed as dist, collsafe
        dist.init_process_group("gloo")
        os.chdir("/")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(3):
            with collsafe.agreed(model, skip=KeyError) as step:
                step.note(number)
                if (number, dist.get_rank()) == (1, 1):
                    raise KeyError
                model(torch.ones(1)).backward()
                optimizer.step()
        dist.destroy_process_group()
    """
    command = ["-m", "collsafe", "run", "--keep", "kept", "--journal", "logs"]
    result = torchrun(*command, write_script(tmp_path, script), cwd=tmp_path)
    assert result.returncode == 0 and "no effect" not in result.stderr, result.stderr
    (path,) = map(str, (tmp_path / "kept").iterdir())
    assert path in result.stderr and collsafe.replay(path).step == 1

    lines = [line for file in tmp_path.glob("logs/*.jsonl") for line in file.open()]
    (skip,) = [record for record in map(json.loads, lines) if record["kind"] == "skip"]
    assert skip["kept"] == [path]
    report = run("-m", "collsafe", "report", "logs", "--html", "page.html", cwd=tmp_path)
    assert path in report.stdout and path in (tmp_path / "page.html").read_text()


def test_a_rank_that_ends_the_job_tells_the_path_itself(tmp_path):
    def body():
        os.environ["COLLSAFE_JOURNAL"] = str(tmp_path / "logs")
        with pytest.raises(collsafe.DivergenceError), collsafe.agreed(keep=tmp_path / "k") as step:
            step.note("text")
            if dist.get_rank() == 1:
                dist.all_reduce(torch.ones(1))

    outcomes = launch(body)
    outcomes.values()
    journal = "".join(file.read_text() for file in tmp_path.glob("logs/*.jsonl"))
    paths = list((tmp_path / "k").iterdir())
    assert paths
    for path in paths:
        assert str(path) in journal and str(path) in outcomes[collsafe.replay(path).rank].output


# The manual's recipe


class Normalise(nn.Module):
    def forward(self, values):
        return values / values.norm(dim=-1, keepdim=True)


class LanguageModel(nn.Module):
    """The last word's embedding is zero, as that of an added token may be."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(WORDS), 4, padding_idx=len(WORDS) - 1)
        self.norm = Normalise()

    def forward(self, input_ids, **_):
        return hf.transformers.modeling_outputs.CausalLMOutput(
            loss=self.norm(self.embed(input_ids)).mean()
        )


WORDS = ["a", "sound", "text", "glitch"]


def make_tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def run_example(heading, **variables):
    exec(test_docs.recipe(heading).code, {"collsafe": collsafe, "torch": torch, **variables})


@on_two_ranks
def test_the_recipe_leads_to_the_text_and_to_the_nan(shared_tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shared_tmp_path)
    tokenizer = make_tokenizer()
    texts = ["a sound text", "a glitch text" if dist.get_rank() == 1 else "a text", "a text"]
    loader = [tokenizer([text], return_tensors="pt") for text in texts]
    model = ddp(LanguageModel())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run_example("Turn it on", loader=loader, model=model, optimizer=optimizer)
    (entry,) = entries("kept")
    assert type(entry.batch) is hf.transformers.BatchEncoding

    dist.destroy_process_group()
    (path,) = Path("kept").iterdir()
    run_example("From last night's skip to the text", path=path, tokenizer=tokenizer)
    output = capsys.readouterr().out
    assert "Step 1, rank 1: " in output and "\na glitch text\n" in output
    with pytest.raises(collsafe.NonFiniteError, match=r"norm \(float32\) has 4 NaN"):
        run_example("To the same NaN in a debugger", path=path, model=LanguageModel())
