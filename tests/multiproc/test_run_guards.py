"""The options of ``collsafe run`` that guard, and the two callbacks, inside ranks."""

import copy
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe._program import startup

from . import test_trainer_stacks
from .support import batch, fails, make_model, store
from .sweep import train_unguarded
from .test_guard_deepspeed import ZeroWithLoss, at_each_site
from .test_guard_trainer import Items, make_trainer, state

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = [pytest.mark.ranks(2, timeout=200), pytest.mark.filterwarnings("ignore")]

SKIPPED = "collsafe: skipped a step: rank 1 raised"


def as_under_run(**options):
    """Do what the ``sitecustomize`` of ``collsafe run`` does."""
    os.environ.update({f"COLLSAFE_{name.upper()}": text for name, text in options.items()})
    startup.start()


def assert_logged(caplog, *beginnings):
    """Rank 0 has logged just these, and its peer nothing."""
    logged = [record.getMessage() for record in caplog.records if record.name == "collsafe"]
    expected = beginnings if dist.get_rank() == 0 else ()
    assert len(logged) == len(expected) and all(map(str.startswith, logged, expected)), logged


def trained_without_second_window(directory):
    reference = make_trainer(directory, Items([*range(4), *range(8, 12)]))
    reference.train()
    return state(reference)


# Trainer


@pytest.mark.inject("oom@backward:rank=1,step=2")
@pytest.mark.parametrize("way", ["option", "callback", "both"])
def test_a_trainer_skips(way, shared_tmp_path, caplog):
    if way != "callback":
        as_under_run(skip="OOM" if way == "option" else "KeyError")
    trainer = make_trainer(shared_tmp_path, Items(range(12)))
    if way != "option":
        callback = collsafe.TrainerCallback(skip="oom, nonfinite", timeout="5m", stop_on=["usr1"])
        trainer.add_callback(pickle.loads(pickle.dumps(callback)))
    trainer.train()
    assert state(trainer) == trained_without_second_window(shared_tmp_path)
    assert_logged(caplog, SKIPPED, "collsafe: that has cost 2 batches")


def test_a_trainer_retries_an_error_that_the_program_defines_late(rank, shared_tmp_path, caplog):
    as_under_run(retry="definedlate")  # No other test module may have a class of that name.
    trainer = make_trainer(shared_tmp_path, Items(range(8)))
    plain_step = trainer.training_step
    faults = []

    def training_step(*arguments):
        if rank == 1 and not faults:
            faults.append(type("DefinedLate", (Exception,), {})())
            raise faults[0]
        return plain_step(*arguments)

    trainer.training_step = training_step  # Replaced after the constructor, as programs do.
    trainer.train()
    assert (trainer.state.global_step, len(faults)) == (2, rank)
    assert trainer.state.log_history[0]["retries"] == 1
    assert rank or "--retry definedlate has no effect so far" in caplog.text


@pytest.mark.inject("oom@backward:rank=1,step=2")
def test_an_explicit_guard_wins_and_the_user_is_told(rank, shared_tmp_path, caplog):
    as_under_run(skip="oom", rescue="yes")
    trainer = collsafe.guard(make_trainer(shared_tmp_path, Items(range(12))), skip=KeyError)
    with fails(torch.OutOfMemoryError, ranks=[1]):
        trainer.train()
    assert ("--rescue has no effect, since the program's own guard" in caplog.text) == (rank == 0)
    assert not list(shared_tmp_path.glob("checkpoint-*"))


@pytest.mark.inject("value_error@backward:rank=1,step=4")
def test_a_trainer_is_rescued(shared_tmp_path):
    as_under_run(rescue="1")
    with fails(ranks=[1]):
        make_trainer(shared_tmp_path, Items(range(16))).train()
    assert (shared_tmp_path / "checkpoint-2/trainer_state.json").exists()


def test_a_trainer_stops_on_one_ranks_signal(rank, shared_tmp_path):
    as_under_run(stop_on="usr1")
    trainer = make_trainer(shared_tmp_path, Items(range(16)))
    if rank == 1:
        trainer.model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        trainer.train()
    assert (shared_tmp_path / "checkpoint-1/trainer_state.json").exists()


@pytest.mark.inject("oom@backward:rank=1,step=2")
def test_a_signal_that_torchrun_would_die_of_is_left_out(
    rank, shared_tmp_path, caplog, monkeypatch
):
    as_under_run(stop_on="usr1", skip="oom")
    trainer = make_trainer(shared_tmp_path, Items(range(12)))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    trainer.train()
    assert trainer.state.log_history[0]["skips"] == 1
    assert caplog.text.count("--stop-on has no effect: stop_on cannot wait") == (rank == 0)


@pytest.mark.slow
@pytest.mark.inject("oom@backward:rank=1,step=1")
def test_a_trainers_own_engine_is_left_to_the_trainer(shared_tmp_path, caplog):
    as_under_run(retry="oom")
    trainer = test_trainer_stacks.make_trainer("zero2", shared_tmp_path, range(2))
    trainer.train()
    assert trainer.state.global_step == 2
    assert_logged(caplog, "collsafe: retrying a step")


def test_a_callback_refuses_a_bad_option_at_once():
    with pytest.raises(TypeError, match="no option 'skipp'"):
        collsafe.TrainerCallback(skipp="oom")
    with pytest.raises(ValueError, match="stop_on takes signals such as"):
        collsafe.LightningCallback(stop_on="soon")
    with pytest.raises(ValueError, match="nonfinite must be"):
        collsafe.LightningCallback(nonfinite="skip")


# Lightning


class Module(lightning.LightningModule):
    def __init__(self, is_manual: bool = False):
        super().__init__()
        self.body = make_model(buffers=False)
        self.automatic_optimization = not is_manual

    def training_step(self, number):
        loss = self.body(batch(number)).square().mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
ON_BOTH_RANKS = QUIET | {"devices": 2, "strategy": "ddp"}


def fit(numbers, trainer=None, is_manual=False):
    module = Module(is_manual)
    (trainer or lightning.Trainer(**ON_BOTH_RANKS)).fit(module, iter(numbers))
    return [parameter.tolist() for parameter in module.parameters()]


@pytest.mark.inject("oom@backward:rank=1,step=1")
def test_lightning_skips_and_leaves_out_the_option_that_cannot_serve(caplog):
    as_under_run(retry="oom", skip="oom")
    weights = fit([0, 1, 2], is_manual=True)
    assert_logged(caplog, "collsafe: --retry has no effect on this Trainer: guard cannot", SKIPPED)
    assert weights == fit([0, 2])


def test_each_fit_of_one_trainer_is_judged_by_its_own_module(caplog):
    def fit_twice():
        trainer = lightning.Trainer(**ON_BOTH_RANKS)
        first = fit([0], trainer)
        trainer.fit_loop.max_epochs += 1
        return first, fit([0], trainer, is_manual=True)

    unguarded = fit_twice()
    as_under_run(retry="oom")
    assert fit_twice() == unguarded
    assert_logged(caplog, "collsafe: --retry has no effect on this Trainer: guard cannot")


@pytest.mark.parametrize("is_foreseen", [False, True])
def test_a_trainer_in_a_job_with_no_usable_store_is_left_alone(is_foreseen, rank, caplog):
    as_under_run(skip="oom")
    backend = "mpi" if is_foreseen else "gloo"  # Lightning keeps the group that it finds.
    if not is_foreseen:
        inner = store()

        def passed_on(name):
            return lambda self, *arguments: getattr(inner, name)(*arguments)

        methods = {name: passed_on(name) for name in ("set", "get", "add", "wait", "check")}
        own = type("Shelf", (dist.Store,), methods)()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.PrefixStore("own", own), rank=rank, world_size=2)
        caplog.clear()
    strategy = lightning.strategies.DDPStrategy(process_group_backend=backend)
    trainer = lightning.Trainer(**ON_BOTH_RANKS | {"strategy": strategy})
    fit([0, 1], trainer)
    assert trainer.global_step == 2
    assert_logged(caplog, "collsafe: --skip has no effect on this Trainer: collsafe needs")


@pytest.mark.inject("oom@backward:rank=1,step=1")
def test_lightnings_callback_from_a_configuration(caplog, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("sys.argv", ["train.py"])
    callback = {"class_path": "collsafe.LightningCallback", "init_args": {"skip": ["oom"]}}
    arguments = {"trainer": ON_BOTH_RANKS | {"callbacks": [callback]}, "seed_everything": False}
    cli = LightningCLI(Module, args=arguments, run=False, save_config_callback=None)
    cli.trainer.callbacks = copy.deepcopy(cli.trainer.callbacks)
    assert fit([0, 1, 2], cli.trainer) == fit([0, 2])
    assert_logged(caplog, SKIPPED)


def test_a_trainer_on_one_rank_of_two_is_left_alone(rank, caplog):
    as_under_run(skip="oom")
    if rank == 0:
        fit([0, 1], lightning.Trainer(**QUIET, devices=1))
    dist.barrier()
    assert_logged(caplog, "collsafe: --skip has no effect on this Trainer, which runs on one rank")


# DeepSpeed


@pytest.mark.inject("oom@module:body.3:rank=1,step=0")
def test_an_engine_skips_its_very_first_step_and_says_that_it_cannot_retry(rank, caplog):
    as_under_run(retry="oom", skip="oom")
    stack = ZeroWithLoss(2)
    for number in range(4):
        stack.whole_step(number)
    assert_logged(caplog, "collsafe: --retry has no effect on this DeepSpeedEngine", SKIPPED)
    assert rank or "for attempt in collsafe.attempts(model, retry=torch.OutOfM" in caplog.text
    # The first batch was all of its window, since the engine has counted none.
    assert stack.state() == train_unguarded(lambda: ZeroWithLoss(2), [1, 2, 3])


@pytest.mark.sampled(keep=1)
@pytest.mark.parametrize((), at_each_site(0))
def test_a_backward_method_that_was_looked_up_before_the_first_pass_is_guarded(caplog):
    as_under_run(skip="oom")
    stack = ZeroWithLoss(2)
    for number in range(3):
        stack.model.backward(stack.forward(number))
        stack.model.step()
    assert_logged(caplog, SKIPPED)
    assert stack.state()[:-2] == train_unguarded(lambda: ZeroWithLoss(2), [1, 2])[:-2]


@pytest.mark.inject("oom@backward:rank=1,step=0")
def test_an_engine_in_a_block_of_the_programs_is_left_to_that(caplog):
    as_under_run(skip="oom")
    stack = ZeroWithLoss(1)
    with fails(torch.OutOfMemoryError, ranks=[1]), collsafe.agreed(stack.model):
        stack.whole_step(0)
    assert "skipped" not in caplog.text
