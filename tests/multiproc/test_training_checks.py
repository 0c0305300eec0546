"""The checks at updates 1, 2, 4 and so on: what they find, and that they harm no sound run."""

import contextlib
import gc
import json
import logging
import os
import signal
import threading
import time
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import collsafe
from collsafe import _checks
from collsafe._checks import readings
from collsafe._runtime import progress
from collsafe._store import tree
from collsafe.testing import launch

from .. import simdevice
from ..contract.wires import launch_on
from .stacks import STACKS
from .support import (
    batch,
    ddp,
    fails,
    fsdp,
    launch_for_stack,
    make_model,
    run_bare,
    store,
    torchrun,
    write_script,
)

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))


@contextlib.contextmanager
def warnings_of_all_ranks():
    """Gives a list that afterwards holds what any rank has logged, and any check that broke."""
    own, everyones = [], []
    handler = logging.Handler()
    handler.emit = lambda record: own.append(record.getMessage())
    logger = logging.getLogger("collsafe")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield everyones
    for thread in threading.enumerate():
        if thread.name == "collsafe-check":
            thread.join()
    by_rank = [own]
    if dist.is_initialized():
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
    everyones += [message for messages in by_rank for message in messages]
    logger.removeHandler(handler)


def sgd(*modules, lr=0.01, **options):
    weights = [weight for module in modules for weight in module.parameters()]
    return torch.optim.SGD(weights, lr, **options)


def train(model, optimizer, batches, forward=None, **options):
    for rows in batches:
        with collsafe.agreed(model, **options):
            (forward or model)(rows).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def own_batches(count):
    return map(batch, range(count))


def assert_one(said, *phrases):
    assert len(said) == 1, said
    assert all(phrase in said[0] for phrase in phrases), said


# Replicas


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fan_in", [2, 16])
def test_a_bypassed_ddp_is_warned_of_once_and_recorded(fan_in, rank, tmp_path):
    tree.FAN_IN = fan_in
    folders = [str(tmp_path)]
    dist.broadcast_object_list(folders)
    os.environ["COLLSAFE_JOURNAL"] = folders[0]
    model = ddp()
    with warnings_of_all_ranks() as said:
        train(model, sgd(model), own_batches(8), forward=model.module)
    assert dist.get_world_size() == 3
    assert_one(said, "`0.weight`", "SGD at test_training_checks.py:", "`model.module`")

    files = Path(folders[0]).glob("*.jsonl")
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    [record] = [record for record in records if record["kind"] == "finding"]
    assert record["cause"] == "replicas that differ"
    assert record["ranks"] == [0, 1]
    assert record["update"] in (2, 4, 8)
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["same optimizer", "own optimizer", "fsdp", "ignored"])
def test_a_parameter_outside_the_wrapper(kind, rank):
    model = fsdp() if kind == "fsdp" else ddp()
    head = nn.Linear(1, 1)
    optimizers = [sgd(model, head, foreach=False)]
    if kind == "own optimizer":
        optimizers = [sgd(model), sgd(head)]
    with warnings_of_all_ranks() as said:
        for rows in own_batches(4):
            with collsafe.agreed(model, ignore=[head] if kind == "ignored" else ()):
                head(model(rows)).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    assert progress.read().updates == 4
    if kind == "ignored":
        assert said == []
    else:
        assert_one(said, "`Linear.weight`", "It lies outside")


def with_buffers_in_other_orders(rank, **options):
    inner = make_model(buffers=False)
    for name in sorted(["near", "far"], reverse=bool(rank)):
        inner.register_buffer(name, torch.ones(2))
    return ddp(inner, **options)


@pytest.mark.ranks(2)
def test_buffers_in_another_order(rank):
    model = with_buffers_in_other_orders(rank)
    with warnings_of_all_ranks() as said:
        train(model, sgd(model), own_batches(2))
    sentence = "where rank 0 has the buffer `far`, rank 1 has the buffer `near`"
    assert_one(said, sentence)

    collsafe.check_replicas(with_buffers_in_other_orders(rank, broadcast_buffers=False))
    with fails(collsafe.DivergenceError, ranks=[0, 1], recoverable=False) as caught:
        collsafe.check_replicas(model)
    assert sentence in str(caught.error)


# Data


def train_on_sampler(epochs=1, sets_epoch=True, **options):
    model = ddp()
    optimizer = sgd(model)
    sampler = DistributedSampler(ROWS, **options)
    _checks.start()
    with warnings_of_all_ranks() as said:
        for epoch in range(epochs):
            if sets_epoch:
                sampler.set_epoch(epoch)
            train(model, optimizer, DataLoader(ROWS, 3, sampler=sampler))
    return said


@pytest.mark.ranks(2)
def test_the_same_data_on_all_ranks(rank):
    assert_one(train_on_sampler(num_replicas=1, rank=0), "the same batch", "num_replicas=1")


@pytest.mark.ranks(2)
def test_a_sampler_that_repeats_its_epoch(rank):
    assert_one(train_on_sampler(epochs=3, sets_epoch=False), "set_epoch")


@pytest.mark.ranks(2)
def test_samplers_with_different_seeds(rank):
    assert_one(train_on_sampler(seed=rank), "their parts overlap")


@pytest.mark.ranks(3)
def test_samplers_that_take_the_same_part(rank):
    assert_one(train_on_sampler(num_replicas=2, rank=rank % 2), "ranks 0 and 2", "rank=0")


# Learning


class Labelled(nn.Linear):
    def forward(self, rows, labels):
        return nn.functional.cross_entropy(super().forward(rows), labels, reduction="sum")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "phrase"),
    [
        ("labels", "all were -100"),
        ("nan", "NaN"),
        ("gradients", "gradients have been zero"),
        ("rate", "weights have been the same"),
    ],
)
def test_a_run_that_learns_nothing(kind, phrase, rank):
    model = ddp(Labelled(8, 2))
    optimizer = sgd(model, lr=0.0 if kind == "rate" else 0.01, weight_decay=0.1)
    labels = torch.full((6,), -100 if kind == "labels" else 1)
    factor = {"nan": torch.nan, "gradients": 0.0}.get(kind, 1.0)

    def forward(rows):
        return model(rows, labels=labels) * factor

    with warnings_of_all_ranks() as said:
        train(model, optimizer, own_batches(16), forward)
    assert_one(said, "seems to learn nothing", phrase)


# What is sound, or meant


def local_sgd():
    model = ddp()
    with model.no_sync():
        train(model, sgd(model), own_batches(8))


def one_batch_for_ever():
    model = ddp()
    train(model, sgd(model), [ROWS] * 16)


def uneven_under_join():
    model = ddp()
    optimizer = sgd(model)
    for _ in range(3):
        with Join([model]):
            for rows in own_batches(3 + 2 * dist.get_rank()):
                model(rows).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()


def sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Its import warns.

    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train(model, optimizer, own_batches(16))


def one_ranks_own_model():
    model, probe = ddp(), nn.Linear(8, 1)
    if dist.get_rank() == 0:
        optimizer = sgd(probe)
        for rows in own_batches(5):
            probe(rows).square().mean().backward()
            optimizer.step()
    train(model, sgd(model), own_batches(8))


def an_ensemble():
    torch.manual_seed(dist.get_rank())
    member = nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4))
    train(member, sgd(member), own_batches(4))


def validation_in_one_order():
    model = ddp()
    optimizer = sgd(model)
    sampler = DistributedSampler(ROWS)
    validation = DataLoader(ROWS, 3, sampler=DistributedSampler(ROWS, seed=dist.get_rank()))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for number, rows in enumerate(DataLoader(ROWS, 3, sampler=sampler)):
            train(model, optimizer, [rows])
            if number % 3 == 0:
                with torch.no_grad():
                    model(next(iter(validation)))


@pytest.mark.ranks(2)
def test_sound_runs_are_silent(rank):
    _checks.start()
    programs = [
        local_sgd,
        one_batch_for_ever,
        sharded_optimizer,
        an_ensemble,
        validation_in_one_order,
        uneven_under_join,
        one_ranks_own_model,
    ]
    for program in programs:
        with warnings_of_all_ranks() as said:
            program()
        assert said == [], program.__name__


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["ddp_closure", "ddp_scaler", "ddp_no_sync", "fsdp", "fsdp1", "fsdp1_orig", "gpipe"]
    + (["accelerate_zero2", "accelerate_zero3"] if find_spec("deepspeed") else []),
)
def test_each_stack_is_silent_and_has_its_updates_counted(name):
    def body():
        stack = STACKS[name]()
        _checks.start()
        with warnings_of_all_ranks() as said:
            for number in range(16 * stack.window):
                stack.whole_step(number)
        return said, progress.read().updates

    assert launch_for_stack(name, body, 2).values() == [([], 16)] * 2


# No harm


@pytest.mark.ranks(2)
def test_the_checks_change_nothing_and_keep_nothing(rank):
    def run():
        model = ddp(nn.Sequential(nn.Dropout(), make_model()))
        optimizer = sgd(model)
        before = model.process_group._get_sequence_number_for_group()
        with warnings_of_all_ranks() as said:
            for rows in own_batches(8):
                model(rows).square().mean().backward()
                optimizer.step()
        assert said == []
        collectives = model.process_group._get_sequence_number_for_group() - before
        weights = [weight.tolist() for weight in model.parameters()]
        outcome = weights, torch.get_rng_state().tolist(), collectives
        return outcome, [weakref.ref(thing) for thing in (model, optimizer, rows)]

    def key_count():
        with collsafe.agree_raise():
            dist.barrier()
        count = store().num_keys()
        dist.barrier()
        return count

    unchecked, _ = run()
    keys = [key_count(), key_count()][-1]
    _checks.start()
    checked, references = run()
    gc.collect()
    assert progress.read().updates == 8
    assert checked == unchecked
    assert [reference() for reference in references] == [None] * 3
    assert key_count() <= keys + 2


@pytest.mark.ranks(2)
def test_a_fault_in_a_check_stays_there_and_a_signal_handlers_error_does_not(rank):
    def on_signal(number, frame):
        raise TimeoutError

    model = ddp()
    readings.checksum = lambda part: 1 / 0
    with warnings_of_all_ranks() as said:
        train(model, sgd(model), own_batches(4))
    assert said and all("was given up" in message for message in said)

    signal.signal(signal.SIGUSR1, on_signal)
    readings.checksum = lambda part: signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        sgd(model).step()


class Squashed(nn.Linear):
    """Dynamo does not begin a graph in one of torch's own modules."""

    def forward(self, rows):
        return super().forward(rows).tanh()


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=200)
@pytest.mark.parametrize("compiled", ["inside", "outside", "step"])
def test_the_checks_add_no_graph_to_a_compiled_program(compiled, rank):
    def graph_count():
        torch.compiler.reset()
        graphs = []

        def compile_(function):
            return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)

        torch.manual_seed(0)
        inner = Squashed(8, 1)
        model = DistributedDataParallel(compile_(inner) if compiled == "inside" else inner)
        optimizer = sgd(model)
        forward = compile_(model) if compiled == "outside" else model

        def step(rows):
            forward(rows).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        if compiled == "step":
            step = compile_(step)
        for _ in range(9):
            step(ROWS * torch.rand(1))
        return len(graphs)

    with collsafe.agree_raise():
        pass
    unchecked = graph_count()
    _checks.start()
    with warnings_of_all_ranks() as said:
        assert graph_count() == unchecked > 0
    if compiled == "step":
        assert said == []
    else:
        assert_one(said, "the same batch")


@pytest.mark.simulated
def test_on_a_device_the_checks_never_wait_and_stay_out_of_a_capture():
    def body():
        model = ddp(make_model(buffers=False))
        optimizer = sgd(model)
        batches = list(own_batches(4))
        with warnings_of_all_ranks() as said:
            train(model, optimizer, batches[:1], model.module)
            before = simdevice.synchronisations()
            train(model, optimizer, batches[1:3], model.module)
            waits = simdevice.synchronisations() - before

            model.module(batches[3]).sum().backward()
            graph = torch.get_device_module().SimGraph()
            with torch.Stream():
                graph.capture_begin()
                optimizer.step()
                graph.capture_end()
            torch.accelerator.synchronize()
            optimizer.step()
        assert_one(said, "`model.module`")
        return waits

    assert launch_on("sim", body, 2).values() == [0, 0]


def test_one_process_is_told_that_it_learns_nothing():
    def body():
        model = make_model()
        with warnings_of_all_ranks() as said:
            train(model, sgd(model, lr=0.0), [ROWS] * 32)
        assert_one(said, "at updates 4, 8 and 16")

    assert launch(body, 1, backend=None).values() == [None]


# Under ``collsafe run``


def test_plain_run_reports_the_last_update_before_the_group_is_destroyed(tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(2):
            model.module(torch.randn(8, 4)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    results = run_bare("-m", "collsafe", "run", write_script(tmp_path, script))
    assert [result.returncode for result in results] == [0, 0]
    output = "".join(result.stderr for result in results)
    assert output.count("before update 2 of SGD at train.py:9") == 1, output


@pytest.mark.slow
@pytest.mark.ranks(3, timeout=120)
@pytest.mark.parametrize("is_steady", [True, False])
def test_a_rank_that_is_steadily_late_and_not_one_that_saves_checkpoints(is_steady, rank):
    model = ddp()
    optimizer = sgd(model)
    with warnings_of_all_ranks() as said:
        for number, rows in enumerate(own_batches(32)):
            delay = 0.4 if is_steady else 4 * (number in (12, 24))
            time.sleep(0.02 + delay * (rank == 2))
            train(model, optimizer, [rows])
    if is_steady:
        assert_one(said, "rank 2", "steadily late")
    else:
        assert said == []


ACCELERATES_SCRIPTS = ["script", "sync", "ops"]
"""``ddp_comm_hook`` needs a GPU. So does the ``Join`` in ``distributed_data_loop``."""
EXAMPLES = Path(__file__).parents[2] / "examples"
FAILING_EXAMPLES = {"hangs.py", "night.py"}
PACKAGES_BY_EXAMPLE = {
    "with_deepspeed.py": "deepspeed",
    "with_lightning.py": "lightning",
    "with_trainer.py": "transformers",
}


def assert_silent_under_run(script, folder):
    options = {"cwd": folder, "timeout": 400, "ACCELERATE_USE_CPU": "true"}
    result = torchrun("-m", "collsafe", "run", script, **options)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "collsafe:" not in output


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCELERATES_SCRIPTS)
def test_accelerates_own_scripts_are_silent_under_run(name, tmp_path):
    scripts = Path(find_spec("accelerate").origin).parent / "test_utils/scripts"
    assert_silent_under_run(scripts / f"test_{name}.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - FAILING_EXAMPLES)
)
def test_the_examples_are_silent_under_run(name, tmp_path):
    if not find_spec(PACKAGES_BY_EXAMPLE.get(name, "torch")):
        pytest.skip(f"this environment has no {PACKAGES_BY_EXAMPLE[name]}")
    assert_silent_under_run(EXAMPLES / name, tmp_path)
