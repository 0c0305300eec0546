"""``steps`` with no lost rank: a run with retries ends as one with no fault, or all ranks raise."""

import contextlib
import functools
import gc
import inspect
import io
import json
import math
import multiprocessing
import os
import signal
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import collsafe
from collsafe._runtime import journal
from collsafe.testing import launch

from .. import simdevice
from ..contract.wires import launch_on
from . import stacks
from .support import ddp, fsdp, launch_for_stack, make_model

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
on_two_ranks = pytest.mark.ranks(2)
OOM = torch.OutOfMemoryError
WINDOW = 3
# With 7 batches in an epoch, the windows at 6 and at 12 lie across the end of one.
EVERY_PLACE = ["0:backward", "1:late", "3:forward", "5:backward", "7:late", "8:forward"]
EVERY_PLACE += ["10:backward", "11:late", "13:forward", "14:backward", "20:late"]


@pytest.fixture(autouse=True)
def small_heap():
    """Each retry collects garbage, which takes long with all that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class Faults:
    """Each is INDEX:PLACE, and fires once. The ranks take turns to fail."""

    def __init__(self, faults=(), error=OOM):
        self.left = [fault for fault in faults if self._is_own(fault)]
        self._error = error

    @staticmethod
    def _is_own(fault):
        return not dist.is_initialized() or int(fault.split(":")[0]) % 2 == dist.get_rank()

    def at(self, index, place):
        if f"{index}:{place}" in self.left:
            self.left.remove(f"{index}:{place}")
            raise self._error("planted")

    def loss(self, index, model, x):
        output = model(x)
        self.at(index, "forward")
        output.register_hook(lambda _: self.at(index, "backward"))
        return output.float().square().mean()


class Tally:
    def __init__(self):
        self.indices = []

    def state_dict(self):
        return {"indices": self.indices}

    def load_state_dict(self, state):
        self.indices = state["indices"]


class PlainStep(contextlib.nullcontext):
    error = None

    def __init__(self, index, item):
        super().__init__(item)
        self.index = index

    def split(self, item):
        return [(item, 1.0)]


def plain_steps(data, *_, epochs=1, is_even=True, **options):
    """What ``steps`` stands for, with no block."""
    passes = (data if is_even else collsafe.together(data) for _ in range(epochs))
    items = (item for one_pass in passes for item in one_pass)
    return (PlainStep(index, item) for index, item in enumerate(items))


def batch(number):
    rank = dist.get_rank() if dist.is_initialized() else 0
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(1000 * number + rank))


def batches(count=7):
    return [batch(number) for number in range(count)]


def noisy_model():
    return nn.Sequential(*make_model(), nn.Dropout(0.2))


def state_of(model, optimizer, *others):
    tensors = [*model.parameters(), *model.buffers()]
    values = stacks.flatten(tensors, optimizer.state_dict()["state"], torch.get_rng_state())
    return [values, *(other.state_dict() for other in others)]


def train(loop, faults=(), kind="no_sync", window=WINDOW, data=None, error=OOM, **options):
    """An untidy loop that accumulates by hand. Returns all of its state."""
    faults = Faults(faults, error)
    if kind == "fsdp2":
        model = fsdp()
    elif kind == "pieces":
        model = ddp(make_model(buffers=False))
    else:
        model = ddp(noisy_model()) if dist.is_initialized() else noisy_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=kind == "scaler")
    tally = Tally()
    options = {"epochs": 3, "retry": OOM} | options
    data = batches() if data is None else data
    for step in loop(data, model, optimizer, scaler, tally, **options):
        index = step.index
        updates = index % window == window - 1
        if kind == "fsdp2":
            model.set_requires_gradient_sync(updates)
        is_local = kind == "no_sync" and not updates
        with model.no_sync() if is_local else contextlib.nullcontext(), step as x:
            if kind == "clears_first" and index % window == 0:
                optimizer.zero_grad(set_to_none=False)
            tally.indices.append(index)
            for piece, share in step.split(x) if kind == "pieces" else [(x, 1)]:
                scaler.scale(faults.loss(index, model, piece) * share).backward()
            faults.at(index, "late")
            if updates and kind != "updates_outside":
                scaler.step(optimizer)
                scaler.update()
                if kind != "clears_first":
                    optimizer.zero_grad()
        # Neither asks whether the block has failed.
        if updates and kind == "updates_outside":
            optimizer.step()
            optimizer.zero_grad()
        if updates:
            scheduler.step()
    assert not faults.left
    return state_of(model, optimizer, scheduler, scaler, tally)


def assert_close(state, expected):
    torch.testing.assert_close(state[0], expected[0], rtol=1e-4, atol=1e-5)
    assert state[1:] == expected[1:]


def assert_raises_on_all(words, function, *arguments, **options):
    with pytest.raises(RuntimeError, match=words):
        function(*arguments, **options)
    gc.collect()
    assert collsafe.reduce_metrics({"rank": dist.get_rank()}) == {"rank": 0.5}


# Retries


@on_two_ranks
@pytest.mark.parametrize("window", [1, WINDOW])
@pytest.mark.parametrize(
    "kind", ["no_sync", "syncs", "scaler", "clears_first", "updates_outside", "fsdp2"]
)
@pytest.mark.sampled(keep=1)
def test_retries_at_every_place_end_on_the_bits_of_a_plain_run(kind, window):
    expected = train(plain_steps, kind=kind, window=window)
    assert expected[-1] == {"indices": list(range(21))}
    assert train(collsafe.steps, EVERY_PLACE, kind, window) == expected


@pytest.mark.slow
def test_retries_in_one_process():
    assert train(collsafe.steps, EVERY_PLACE, "syncs") == train(plain_steps, kind="syncs")


@pytest.mark.simulated
@pytest.mark.slow
def test_a_healthy_step_never_waits_for_the_device_and_a_retry_there_is_exact():
    def body():
        data = [x.to("sim") for x in rows(10_000)]
        waits = []

        def count_waits(x):
            waits.append(simdevice.synchronisations())
            return x

        expected = train_on(data, count_waits)
        return waits[-1] - waits[2], train_on(data, torch.clone, ["4:backward"]) == expected

    assert launch_on("sim", body, 2).values() == [(0, True)] * 2


@on_two_ranks
@pytest.mark.parametrize("lengths", [(7, 7), (7, 4)])
@pytest.mark.slow
def test_pieces_are_checked_at_every_place_of_a_window(rank, lengths):
    faults = ["0:backward", "1:forward", "2:late", "4:backward", "4:forward", "6:late"]
    options = {"kind": "pieces", "data": batches(lengths[rank]), "epochs": 1}
    expected = train(plain_steps, is_even=False, **options)
    assert_close(train(collsafe.steps, faults, **options), expected)


@on_two_ranks
@pytest.mark.slow
def test_a_passing_nan_is_run_again_with_its_window():
    error = collsafe.NonFiniteError
    state = train(collsafe.steps, ["1:late", "5:late", "6:forward"], error=error, retry=error)
    assert state == train(plain_steps)


@on_two_ranks
@pytest.mark.parametrize("lengths", [pytest.param((7, 3), marks=pytest.mark.slow), (0, 7)])
def test_retries_while_a_rank_pads(rank, lengths):
    data = batches(lengths[rank])
    expected = train(functools.partial(plain_steps, is_even=False), data=data)
    assert train(collsafe.steps, [*EVERY_PLACE, "0:forward"], data=data) == expected


@on_two_ranks
@pytest.mark.parametrize("closes_windows", [True, False])
@pytest.mark.slow
def test_retries_under_accelerate(closes_windows):
    import accelerate

    def train(loop, faults=()):
        faults = Faults(faults)
        plugin = accelerate.utils.GradientAccumulationPlugin(
            num_steps=WINDOW, sync_with_dataloader=closes_windows
        )
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
        model = noisy_model()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(torch.randn(56, 8), batch_size=4, shuffle=True)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        assert (accelerator.num_processes, len(loader)) == (2, 7)
        for step in loop(loader, accelerator, epochs=3, retry=OOM):
            with step as x, accelerator.accumulate(model):
                accelerator.backward(faults.loss(step.index, model, x))
                faults.at(step.index, "late")
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        assert not faults.left
        return state_of(model, optimizer, scheduler)

    assert train(collsafe.steps, EVERY_PLACE) == train(plain_steps)


def train_on_stack(name):
    def train(faults, window):
        faults = Faults(faults)
        stack = stacks.fsdp1(window=window) if name == "fsdp1" else stacks.Zero(2, window)
        for step in collsafe.steps(range(6), stack.target, retry=OOM):
            stack.count = step.index
            with step as number, stack.micro_batch():
                loss = stack.forward(number)
                faults.at(number, "forward")
                stack.backward(loss)
                faults.at(number, "late")
                stack.update()
        assert not faults.left
        return stack.state()

    assert train(["0:late", "3:late", "4:forward"], 1) == train([], 1)
    assert train(["0:late", "2:forward", "4:late"], 2) == train([], 2)
    assert_raises_on_all("cannot be given again, since a model under", train, ["3:late"], 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp1", "zero2"])
def test_a_stack_that_cannot_go_back_is_exact_or_refuses(name):
    assert launch_for_stack(name, functools.partial(train_on_stack, name)).values() == [None, None]


# Batches


class Graph:
    def __init__(self, x):
        self.x = x


def take_from_graph(item):
    item.x = item.x + 1
    return item.x


def refilled(rows):
    buffer = torch.empty_like(rows[0])
    for row in rows:
        buffer.numpy()[...] = row.numpy()
        yield buffer


EDITS = {
    "pop": (lambda rows: [{"x": x} for x in rows], lambda item: item.pop("x")),
    "in place": (list, lambda x: x.mul_(2)),
    "through data": (list, lambda x: x.data.add_(1)),
    "array": (lambda rows: [x.numpy() for x in rows], lambda x: torch.from_numpy(x).add_(1)),
    "attribute": (lambda rows: list(map(Graph, rows)), take_from_graph),
    "column": (
        lambda rows: [{"x": x, "ids": [[1, 2]]} for x in rows],
        lambda item: item["x"] * item["ids"][0].pop(),
    ),
    "refilled": (refilled, torch.clone),
}


def train_on(data, edit, faults=()):
    faults = Faults(faults)
    model = ddp() if dist.is_initialized() else make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in collsafe.steps(data, model, optimizer, retry=OOM):
        with step as item:
            faults.loss(step.index, model, edit(item)[:6]).backward()
            if step.index % WINDOW == WINDOW - 1:
                optimizer.step()
                optimizer.zero_grad()
    assert not faults.left
    return state_of(model, optimizer)


def rows(count):
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(count, 8, generator=generator) for _ in range(6)]


@pytest.mark.parametrize("count", [6, 10_000])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.sampled(keep=2)
def test_a_batch_is_given_again_as_it_was_fetched(edit, count):
    make, edit = EDITS[edit]
    faults = ["0:forward", "2:backward", "5:backward", "5:forward"]
    assert train_on(make(rows(count)), edit, faults) == train_on(make(rows(count)), edit)


@on_two_ranks
@pytest.mark.slow
def test_a_rare_write_to_a_large_batch_on_one_rank_is_refused_on_all(rank):
    def train(count, faults):
        data = rows(count)
        return train_on(data, lambda x: x.data.add_(1) if rank and x is data[4] else x, faults)

    for fault in ("4:forward", "5:backward"):
        assert_raises_on_all("has been written to", train, 10_000, [fault])
    train(10_000, ["5:forward"])


def test_no_batch_or_graph_is_held_longer_than_needed():
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    references = []
    alive_counts = []

    def fetch(_):
        alive_counts.append(sum(reference() is not None for reference in references))
        x = torch.randn(6, 8)
        references.append(weakref.ref(x))
        return x

    kept_steps = []
    faults = Faults(["4:forward"])
    loop = collsafe.steps(map(fetch, range(8)), model, optimizer, retry=OOM)
    for step in tqdm(loop, total=8, file=io.StringIO()):
        kept_steps.append(step)
        with step as x:
            output = model(x)
            faults.at(step.index, "forward")
            output.sum().backward()
            if step.index % WINDOW == WINDOW - 1:
                optimizer.step()
                optimizer.zero_grad()
        assert (output.grad_fn is None) == (step.error is not None)
        del x, output
    assert alive_counts == [0, 1, 2, 0, 1, 2, 0, 1]
    assert not any(reference() is not None for reference in references)


# Loops that a retry would spoil


def train_untidily(faults, habit):
    faults = Faults(faults)
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    if habit == "has gradients":
        model(batch(0)).sum().backward()
    next_index = 0
    for count, step in enumerate(collsafe.steps(batches(12), model, optimizer, retry=OOM)):
        if habit == "moves its start" and step.index < next_index:
            continue
        with step as x:
            faults.loss(step.index, model, x).backward()
            next_index = step.index + 1
            if (count if habit == "enumerates" else step.index) % WINDOW == WINDOW - 1:
                optimizer.step()
                optimizer.zero_grad()
        if habit == "decays":
            model.module[0].weight.detach().mul_(0.9)
    return state_of(model, optimizer)


@on_two_ranks
@pytest.mark.parametrize(
    ("habit", "fault", "words"),
    [
        ("enumerates", "1:backward", "Count with step.index"),
        ("enumerates", "7:forward", "Count with step.index"),
        ("moves its start", "4:backward", "passed over batch 3"),
        ("has gradients", "1:backward", "gradients that were there already"),
        ("decays", "4:backward", "changed weights"),
    ],
)
@pytest.mark.sampled(keep=2)
def test_a_retry_that_would_not_be_exact_raises(habit, fault, words):
    assert_raises_on_all(words, train_untidily, [fault], habit)


# Skips, and steps that the program leaves out


@on_two_ranks
@pytest.mark.parametrize("is_caught", [False, True])
@pytest.mark.sampled(keep=1)
def test_a_skipped_batch_stays_out_when_its_window_is_given_again(is_caught):
    def train(faults):
        faults = Faults(faults)
        bad = Faults(["1:forward", "7:backward"], KeyError)
        model = ddp(noisy_model())
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        skip = () if is_caught else KeyError
        for step in collsafe.steps(batches(10), model, optimizer, retry=OOM, skip=skip):
            with contextlib.suppress(KeyError), step as x:
                bad.loss(step.index, model, x).backward()
                faults.at(step.index, "late")
                if step.index % 5 == 4:
                    optimizer.step()
                    optimizer.zero_grad()
        assert not faults.left and not bad.left
        return state_of(model, optimizer)

    assert train(["3:late", "9:late"]) == train([])


@on_two_ranks
def test_a_run_resumes_beyond_an_uneven_epoch_and_retries_in_its_first_window(rank, tmp_path):
    def train(start=0, stop=None, faults=()):
        faults = Faults(faults)
        model = ddp(make_model(buffers=False))
        optimizer = torch.optim.AdamW(model.parameters())
        if start:
            weights, optimizers_state = torch.load(tmp_path / "state.pt")
            model.load_state_dict(weights)
            optimizer.load_state_dict(optimizers_state)
        data = batches(2 + 2 * rank)
        for step in collsafe.steps(data, model, optimizer, epochs=3, retry=OOM):
            if step.index < start:
                continue
            with step as x:
                faults.loss(step.index, model, x).backward()
                if step.index % WINDOW == WINDOW - 1:
                    optimizer.step()
                    optimizer.zero_grad()
            if step.index + 1 == stop and not step.error:
                torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "state.pt")
                break
        assert not faults.left
        return state_of(model, optimizer)

    expected = train()
    train(stop=6, faults=["5:backward"])
    assert train(start=6, faults=["7:backward"]) == expected


@on_two_ranks
@pytest.mark.parametrize("inner", [collsafe.together, collsafe.steps])
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.slow
def test_an_evaluation_in_the_midst_of_a_window(rank, inner, is_inside):
    def evaluate(model):
        model.eval()
        loop = inner(batches(1 + rank), model)
        total = 0.0
        with torch.no_grad():
            for item in loop:
                is_step = inner is collsafe.steps
                with item if is_step else contextlib.nullcontext(item) as x:
                    total += model.module(x).sum().item() * (item if is_step else loop).weight
        model.train()
        return collsafe.reduce_metrics({"total": total})

    def train(faults):
        faults = Faults(faults)
        model = ddp(make_model(buffers=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        scores = {}
        steps_before = journal.run().finished_steps
        for step in collsafe.steps(batches(6 - 2 * rank), model, optimizer, retry=OOM):
            with step as x:
                faults.loss(step.index, model, x).backward()
                if step.index % WINDOW == WINDOW - 1:
                    optimizer.step()
                    optimizer.zero_grad()
                if is_inside:
                    scores[step.index] = evaluate(model)
            if not (is_inside or step.error):
                scores[step.index] = evaluate(model)
        assert not faults.left and journal.run().finished_steps == steps_before + 6
        return scores, state_of(model, optimizer)

    assert train(["1:backward", "5:backward"]) == train([])


# Loaders


def orders(loop):
    found = []
    for step in loop:
        with step as (numbers,):
            found.append(numbers.tolist())
    return found


def test_each_epoch_is_set_unless_the_program_has_its_own_loop_over_them():
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    loader = DataLoader(TensorDataset(torch.arange(8)), batch_size=8, sampler=sampler)
    expected = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected.append(list(sampler))
        assert orders(collsafe.steps(loader)) == expected[-1:]
    assert orders(collsafe.steps(loader, epochs=3)) == expected


@pytest.mark.slow
def test_a_generator_that_the_loader_shares_is_not_taken_back_beyond_its_shuffle():
    def train(faults):
        faults = Faults(faults)
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(torch.randn(16, 8), 4, shuffle=True, generator=generator)
        for step in collsafe.steps(loader, model, optimizer, generator, epochs=3, retry=OOM):
            with step as x:
                noise = torch.rand(8, generator=generator)
                faults.loss(step.index, model, x + noise).backward()
                if step.index % WINDOW == WINDOW - 1:
                    optimizer.step()
                    optimizer.zero_grad()
        return state_of(model, optimizer)

    assert train(["4:backward"]) == train([])


@on_two_ranks
@pytest.mark.slow
def test_workers_feed_a_retried_loop_and_end_at_a_break():
    data = DataLoader(batches(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    faults = ["1:backward", "5:late"]
    assert train(collsafe.steps, faults, data=data, epochs=1) == train(
        plain_steps, data=data, epochs=1
    )
    for step in collsafe.steps(data):
        with step:
            assert multiprocessing.active_children()
        break
    assert not multiprocessing.active_children()


@on_two_ranks
def test_a_signal_ends_all_epochs_once_the_retry_is_done(rank):
    faults = Faults(["3:forward"])
    loop = collsafe.steps(range(4), epochs=5, retry=OOM, stop_on=signal.SIGUSR1)
    done = []
    for step in loop:
        with step:
            if rank and step.index == 3 and step.number == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            faults.at(step.index, "forward")
        if not step.error:
            done.append((step.epoch, step.index))
    assert (loop.signal, done) == (signal.SIGUSR1, [(0, index) for index in range(4)])


@on_two_ranks
@pytest.mark.slow
def test_the_journal_and_the_kept_batch_have_the_steps_index(rank, shared_tmp_path, monkeypatch):
    monkeypatch.setenv("COLLSAFE_JOURNAL", str(shared_tmp_path / "logs"))
    steps_before = journal.run().finished_steps
    train(collsafe.steps, ["2:backward", "8:late"], epochs=2, keep=shared_tmp_path / "kept")
    dist.barrier()
    lines = [
        json.loads(line)
        for path in (shared_tmp_path / "logs").rglob("*.jsonl")
        for line in path.read_text().splitlines()
    ]
    retries = [line for line in lines if line["kind"] == "retry"]
    assert [line["step"] - steps_before for line in retries] == [2, 8]
    with collsafe.replay(retries[1]["kept"][0]) as kept:
        assert rank or kept.equal(batch(1))


# Without torch, and switched off


def sum_on_mpi():
    from mpi4py import MPI

    comm = collsafe.guard(MPI.COMM_WORLD)

    class Data:
        def __iter__(self):
            return ({"value": 1 + number} for number in range(2 + comm.rank))

    tally = Tally()
    total = 0.0
    for step in collsafe.steps(Data(), comm, tally, epochs=2, retry=MemoryError):
        with step as item:
            value = item.pop("value") * step.weight
            if comm.rank and step.index == 2 and step.number == 1:
                raise MemoryError
            total += comm.allreduce(value) / comm.size
        tally.indices.append(step.index)
    return total, tally.indices, "torch" in sys.modules


@pytest.mark.slow
def test_mpi_without_torch():
    source = "\n".join(["import sys, collsafe", *map(inspect.getsource, (Tally, sum_on_mpi))])
    source += "\nassert sum_on_mpi() == (12.0, list(range(6)), False)"
    outcomes = launch(functools.partial(exec, source, {}), backend="mpi")
    assert outcomes.values() == [None, None]


@on_two_ranks
@pytest.mark.slow
def test_it_is_a_plain_loop_when_collsafe_is_switched_off(monkeypatch):
    expected = train(plain_steps, kind="pieces")
    monkeypatch.setenv("COLLSAFE_DISABLE", "1")
    assert train(collsafe.steps, kind="pieces") == expected
    with pytest.raises(OOM):
        for step in collsafe.steps([1], retry=OOM):
            with step:
                raise OOM


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((3,), {}, "takes an iterable first"),
        (([1],), {"epochs": math.inf}, "epochs must be"),
        ((iter([1]),), {"epochs": 2}, "is an iterator"),
        (([1], None, {}), {}, "not dict"),
        (([1],), {"retries": 2}, "no option 'retries'"),
        (([1],), {"retry": "oom"}, "subclasses of Exception"),
        (([1],), {"pad": 0}, "pad is None"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        collsafe.steps(*arguments, **options)


def test_a_step_is_entered_once_and_in_its_own_turn():
    for step in collsafe.steps([1]):
        with step:
            pass
        with pytest.raises(RuntimeError, match="only once"), step:
            pass
    first, _ = collsafe.steps([1, 2])
    with pytest.raises(RuntimeError, match="turn is over"), first:
        pass
