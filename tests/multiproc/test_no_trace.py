"""A skip leaves no trace in attributes, aliases, outputs and windows, or else all ranks raise."""

import collections
import contextlib
import copy
import functools
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe
from collsafe import agreed
from collsafe._step.inventory import activity
from collsafe._step.inventory.register import alive
from collsafe._step.restore import early_writes
from collsafe._step.tracking import accumulation

from ..contract.wires import QUEUED, backends, launch_on
from .stacks import adamw, flatten
from .support import announce_issues, batch, check_groups, ddp, device, fsdp, issued, make_model
from .test_verdicts import assert_exact, everyones, fail_on, refused, two_ranks, usual


def skipping(target=None, **options):
    return agreed(target, skip=MemoryError, **options)


# Attributes


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.temperature, self.is_odd, self.last = 1.0, False, torch.zeros(())
        self.calls, self.large = torch.zeros(()), torch.zeros(100_000)
        self.recent, self.table = collections.deque(maxlen=2), {"sums": [torch.zeros(())]}
        self.noise, self.log = torch.Generator().manual_seed(1), list(range(5000))

    def forward(self, x):
        shift = self.last + self.calls + self.large[0] + sum(self.recent) + self.table["sums"][0]
        shift = shift + torch.rand((), generator=self.noise) + self.is_odd + len(self.log) - 5000
        self.temperature, self.is_odd, self.last = self.temperature * 0.8, not self.is_odd, x.mean()
        self.calls.add_(1), self.large.data.add_(1), self.table["sums"][0].add_(x.sum())
        self.recent.append(x.max()), self.log.append(0)
        return (super().forward(x) / self.temperature + 0.01 * shift).tanh()


@two_ranks
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_attributes_of_every_kind_are_put_back(wrap):
    assert_exact(lambda: usual(wrap(nn.Sequential(Stateful(), nn.Linear(8, 1)))))


@two_ranks
def test_each_of_several_retries_starts_from_the_same_state():
    model = ddp(nn.Sequential(Stateful(), nn.Linear(8, 1)))
    optimizer, average, outputs = adamw(model), torch.zeros(()), []
    for number in range(2):
        for attempt in collsafe.attempts(model, retry=MemoryError, restore=average):
            with attempt:
                model.module[1].weight.data.mul_(0.9)
                loss = model(batch(number)).sum() + average.add_(1)
                outputs += [loss.item()] * number
                loss.backward()
                fail_on(1 if number and attempt.number < 3 else None)
                optimizer.step()
                optimizer.zero_grad()
    assert len(outputs) >= 3 and len(set(outputs)) == 1 and average == 2


@two_ranks
def test_so_are_requires_grad_and_the_mode():
    def setup():
        target, step, state = usual(model := ddp())

        def toggling(number, fault):
            model.eval().module[0].requires_grad_(False)
            fault()
            model.train().module[0].requires_grad_(True)
            step(number, lambda: None)

        def checked(number, fault):
            assert model.training and model.module[1].training
            assert model.module[0].weight.requires_grad
            toggling(number, fault)

        return target, checked, state

    assert_exact(setup)


def test_what_a_flag_stands_for_goes_with_it():
    class BuiltLate(nn.Module):
        head = None

        def forward(self, x):
            if not hasattr(self, "width"):
                self.width, self.body = 2, nn.Tanh()
                self.register_forward_hook(lambda module, args, output: output + 1)
            return self.body(x)

    model, lazy = BuiltLate(), nn.LazyLinear(2)
    with skipping(model) as step:
        model(torch.zeros(1)), lazy(torch.zeros(3))
        fail_on()
    assert step.skipped and not (hasattr(model, "width") or hasattr(model, "body"))
    model(torch.zeros(1))
    assert model(torch.zeros(1)).item() == 1
    assert lazy.in_features == 3 and lazy(torch.zeros(3)).shape == (2,)


def test_a_loss_module_that_is_made_anew_with_the_same_buffer_is_no_obstacle():
    model, weights = nn.Linear(4, 4), torch.ones(4)
    for _ in range(3):
        criterion = nn.CrossEntropyLoss(weight=weights)
        for fails in (False, True):
            with skipping(model) as step:
                criterion(model(torch.ones(4, 4)), torch.arange(4))
                fails and fail_on()
            assert step.skipped == fails and criterion.weight is weights


def test_a_step_of_several_blocks_undoes_those_and_not_what_came_between():
    from collsafe._recovery.block import StepBlock
    from collsafe._recovery.options import Scope, checked_options
    from collsafe._step.tracked_step import SharedStart

    model = nn.Sequential(Stateful(), nn.BatchNorm1d(8))
    model.best, model.scores = 0, []
    with agreed(model):
        model(torch.ones(2, 8))
    before = (
        model[0].temperature,
        len(model[0].log),
        flatten([model[0].calls, model.state_dict()]),
    )
    options = checked_options(Scope.STEP, skip=MemoryError)._replace(shared_start=SharedStart())
    for number in range(3):
        model.best, model.latest = number, number
        model.scores.append(number)
        with StepBlock(model, options) as step:
            model(torch.randn(2, 8))
            number == 2 and fail_on()
    after = (model[0].temperature, len(model[0].log), flatten([model[0].calls, model.state_dict()]))
    assert step.skipped and after == before
    assert (model.best, model.latest, model.scores) == (2, 2, [0, 1, 2])


# Modules that the step does not run


def test_a_model_that_another_thread_runs_is_left_alone():
    mine, teacher, theirs = make_model(), make_model(), Stateful()
    with ThreadPoolExecutor(1) as pool, skipping(mine) as step:
        pool.submit(lambda: (theirs(torch.ones(2, 8)), teacher(torch.randn(4, 8)))).result()
        teacher(torch.randn(4, 8))
        fail_on()
    assert step.skipped and (theirs.calls, theirs.temperature) == (1, 0.8)
    assert teacher[1].num_batches_tracked == 0


@pytest.mark.ranks(1)
def test_many_unused_modules_are_not_saved_until_one_is_called():
    model, by_hand = nn.Linear(8, 8), nn.BatchNorm1d(8)
    idle = [nn.Sequential(nn.BatchNorm1d(8), Stateful()) for _ in range(100)]
    for _ in range(5):
        with agreed(model):
            by_hand.forward(batch(0))
    assert {id(module) for module in alive(activity.awake())}.isdisjoint(map(id, idle))
    assert pickle.loads(pickle.dumps(idle[1][0]))(batch(0)).any()
    assert copy.deepcopy(idle[1][0])(batch(0)).any() and idle[1][0].num_batches_tracked == 0

    with skipping(model, restore=idle[2]) as step:
        idle[0][0](model(batch(0))).sum().backward()
        by_hand.forward(batch(0))
        idle[2][1].temperature = 5
        fail_on(0)
    assert step.skipped and idle[0][0].num_batches_tracked == 0 and idle[0][0].weight.grad is None
    assert (by_hand.num_batches_tracked, idle[2][1].temperature) == (5, 1)


@pytest.mark.ranks(1, timeout=200)
@pytest.mark.filterwarnings("ignore")
def test_compiled_code_may_use_data_and_a_call_of_its_own():
    class OwnCall(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + self.bias.data

    model = nn.Sequential(OwnCall(8, 8))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with skipping(model):
        assert compiled(batch(0)).equal(model(batch(0)))


# Writes before the update


def before_each_step(write, model=None):
    model = ddp(model)
    optimizer = adamw(model)
    target, step, state = usual(model, optimizer, state=lambda: list(optimizer.state.values()))
    return target, lambda *given: (write(model.module, optimizer), step(*given)), state


def clamp(model, optimizer):
    model[0].weight.data.mul_(0.9).clamp_(-0.3, 0.3)


def clamp_a_row(model, optimizer):
    model[0].weight[0].data.mul_(0.9)


def assign(model, optimizer):
    model[0].weight.data = model[0].weight * 0.9


@torch.no_grad()
def decay(model, optimizer):
    model[0].weight.mul_(0.9)


def damp(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)


def damp_through_data(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].data.mul_(0.5)


def replace_state(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"] * 0.5


@two_ranks
def test_a_write_before_the_update_is_put_back():
    for write in (clamp, clamp_a_row, assign, replace_state):
        assert_exact(functools.partial(before_each_step, write), bad=0)
    for write in (clamp, assign, decay, damp, damp_through_data, replace_state):
        assert_exact(functools.partial(before_each_step, write), bad=2)


def wide():
    return nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 1))


@two_ranks
def test_a_large_weight_is_put_back_once_a_step_has_written_to_it():
    assert_exact(lambda: before_each_step(clamp, wide()), bad=1)


@two_ranks
@pytest.mark.parametrize(
    ("write", "words"), [(clamp, r"the parameter \S*0.weight"), (damp, "AdamW's exp_avg for")]
)
def test_without_a_copy_it_is_named(write, words, monkeypatch):
    monkeypatch.setattr(early_writes, "MAX_COPIED_BYTES", 0)
    model, step, _ = before_each_step(write)
    with refused(f"the step changed {words}"):
        for number in range(3):
            with skipping(model):
                step(number, fail_on if number == 2 else lambda: None)


@two_ranks
def test_a_write_through_data_to_a_shard_is_put_back():
    model = fsdp()
    before = flatten(list(model.parameters()))
    with skipping(model) as step:
        model[0].weight.data.mul_(0.5)
        model(batch(0)).sum().backward()
        fail_on()
    assert step.skipped and flatten(list(model.parameters())) == before


@pytest.mark.ranks(1)
def test_an_rnn_may_flatten_its_weights_in_the_very_first_step(monkeypatch):
    def as_cudnn_does(self):
        for weight in self.parameters():
            with torch.no_grad():
                weight.set_(weight.clone())

    model = nn.GRU(200, 200)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", as_cudnn_does)
    with skipping(model) as step:
        model.flatten_parameters()
        fail_on(0)
    assert step.skipped
    with refused("the step changed the parameter GRU.weight_ih"), skipping(model):
        model.weight_ih_l0.detach().add_(1)
        model.flatten_parameters()
        fail_on(0)


@two_ranks
def test_a_fused_optimizer_under_a_scaler():
    def setup():
        model, scaler = ddp(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)

        def step(number, fault):
            scaler.scale(model(batch(number)).square().mean()).backward()
            fault()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return model, step, model.state_dict

    assert_exact(setup)


@two_ranks
def test_a_frozen_weight_that_reads_as_nan_does_not_keep_a_rank_from_being_intact():
    model = make_model()
    model.packed = nn.Parameter(torch.full((4,), torch.nan), requires_grad=False)
    with skipping(model := ddp(model)) as step:
        fail_on()
    assert step.error.intact


# What a stand-in wrote


def keep_outputs():
    rank = dist.get_rank()
    assert dist.get_world_size() == 3
    collectives = {
        "broadcast": lambda kept: dist.broadcast(kept, 2),
        "into a view": lambda kept: dist.broadcast(kept[1:], 2),
        "all_reduce": lambda kept: dist.all_reduce(kept[:600]),
        "all_gather": lambda kept: dist.all_gather(list(kept.chunk(3)), kept.chunk(3)[0].clone()),
    }
    for size in (6, 60_000):
        for name, collective in collectives.items():
            if size > 6 and name == "all_gather":
                continue
            kept = torch.full((size,), rank + 1.0).to(device())
            announce_issues(f"{name} {size}")
            with skipping() as step:
                if rank == 2:
                    issued([0, 1], name=f"{name} {size}")
                    raise MemoryError
                collective(kept)
            assert step.skipped and kept.cpu().eq(rank + 1).all(), (name, size, kept)
    check_groups()


@pytest.mark.parametrize("backend", backends("gloo", *QUEUED))
def test_a_tensor_that_a_stand_in_wrote_to_is_put_back(backend):
    launch_on(backend, keep_outputs, 3).values()


# restore=


class Counter:
    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@two_ranks
def test_restore_takes_things_of_every_kind(caplog):
    model, probe = ddp(), nn.Linear(8, 1)
    optimizer, counter = adamw(probe), Counter()
    tensor, array = torch.zeros(100_000), np.zeros(3)
    generators = [torch.Generator(), random.Random(0), np.random.default_rng(0)]
    things = [probe, optimizer, counter, tensor, array, *generators]

    def state():
        randomness = [generators[1].getstate(), generators[2].bit_generator.state]
        tensors = [probe.state_dict(), list(optimizer.state.values()), generators[0].get_state()]
        return flatten([tensors, tensor]), list(counter.seen), array.tolist(), randomness

    for number in range(4):
        before = state()
        with skipping(model, restore=iter(things)) as step:
            probe(batch(number)).sum().backward()
            optimizer.step()
            counter.seen.append(number), tensor.add_(1), np.add(array, 1, out=array)
            torch.rand(1, generator=generators[0]), generators[1].random(), generators[2].random()
            fail_on(None if number % 2 else 1)
        assert step.skipped == (state() == before) == (number % 2 == 0)
    assert "kept its update" not in caplog.text


@two_ranks
def test_it_mends_what_would_be_refused_and_names_what_it_cannot_put_back():
    model = ddp(wide())
    before = flatten(list(model.parameters()))
    with skipping(model, restore=model) as step:
        decay(model.module, None)
        fail_on()
    assert step.skipped and flatten(list(model.parameters())) == before
    broken = Counter()
    broken.load_state_dict = lambda state: 1 / dist.get_rank()
    with refused("the Counter in restore= could not be put back"), skipping(restore=broken):
        fail_on()


@pytest.mark.parametrize(
    ("given", "words"),
    [("ema", "not its name"), ([3], "not int"), ({"a": 1}, "not dict"), (nn.Linear, "not type")],
)
def test_restore_says_what_it_takes(given, words):
    with pytest.raises(TypeError, match=f"restore takes modules.*{words}"):
        agreed(restore=given)
    with pytest.raises(ValueError, match="both restore= and ignore="):
        agreed(restore=random, ignore=random)


# Jumps


@two_ranks
@pytest.mark.parametrize("kind", ["skip", "retry"])
def test_a_failure_while_a_rank_jumps_is_raised_on_all(kind, rank):
    model, passed = ddp(), []

    def blocks():
        return [skipping(model)] if kind == "skip" else collsafe.attempts(model, retry=MemoryError)

    with pytest.raises(MemoryError, match=r"test_no_trace.py:\d+ by return, break") as caught:
        for number in range(2):
            for block in blocks():
                with block:
                    fail_on(1 if number else None)
                    if rank == 0:
                        continue
                passed.append(number)
    assert caught.value.recoverable and passed == [0] * rank
    check_groups()


@two_ranks
def test_a_rank_whose_peer_is_in_no_step_does_not_wait_for_it_to_reset_ddp(rank):
    model = ddp()
    block = collsafe.agree_raise(name="other") if rank else agreed(model)
    with pytest.raises(collsafe.DivergenceError, match="some were in no step"), block:
        pass


# The comparison after later updates


def momentum_by_hand(model, momentum, number, fault):
    weight = model.module.weight
    model.zero_grad()
    model(batch(number)).square().mean().backward()
    fault()
    momentum.mul_(0.9).add_(weight.grad)
    dist.barrier()
    with torch.no_grad():
        weight -= 0.1 * momentum


@two_ranks
def test_a_trace_that_parts_the_replicas_is_found_and_the_skip_is_named():
    model, momentum = ddp(nn.Linear(8, 1, bias=False)), torch.zeros(1, 8)
    words = "Linear.weight has come to differ .* skipped when rank 1 raised MemoryError"
    with pytest.raises(collsafe.DivergenceError, match=words) as caught:
        for number in range(5):
            announce_issues(str(number))
            with skipping(model):
                momentum_by_hand(model, momentum, number, fail_on if number == 2 else lambda: None)
    assert number == 3 and not caught.value.recoverable and "restore=" in str(caught.value)
    with pytest.raises(collsafe.RankError), agreed():
        pytest.fail("a later block must raise on entry")


@two_ranks
def test_also_if_the_update_comes_many_blocks_later_and_outside_any(rank):
    model = ddp(nn.Linear(8, 1))
    optimizer, count = torch.optim.SGD(model.parameters(), 0.1), 1
    with pytest.raises(collsafe.DivergenceError, match="has come to differ"):
        for number in range(20):
            syncs = contextlib.nullcontext() if number % 8 == 7 else model.no_sync()
            with skipping(model), syncs:
                fail_on(1 if number == 1 else None)
                count += 1
                model(batch(number)).sum().backward()
            if number % 8 == 7:
                optimizer.param_groups[0]["lr"] = 1 / count
                optimizer.step()
    assert number == 8


@two_ranks
def test_replicas_that_part_on_purpose_after_a_skip_are_no_error():
    model = ddp(nn.Linear(8, 1))
    optimizer = adamw(model)
    for number in range(4):
        with skipping(model) as step, model.no_sync():
            fail_on(None if number else 1)
            model(batch(number)).sum().backward()
        assert step.skipped == (number == 0)
        optimizer.step()
    first, second = everyones(model.module.weight.tolist())
    assert first != second


# Accumulation


@two_ranks
@pytest.mark.parametrize("wrap", ["ddp", "no_sync", "views", "fsdp"])
def test_a_failure_in_forward_keeps_the_window(wrap, caplog):
    def train(numbers):
        model = make_model(buffers=False)
        model = (
            fsdp(model) if wrap == "fsdp" else ddp(model, gradient_as_bucket_view=wrap == "views")
        )
        for number in numbers:
            is_local = wrap == "no_sync" and number < 4
            with skipping(model) as step, model.no_sync() if is_local else contextlib.nullcontext():
                loss = model(batch(number)).square().mean()
                if number in (1, 3) and dist.get_rank() == 1:
                    time.sleep(0.1)  # Time in which a peer that did not wait would begin backward.
                    raise MemoryError
                loss.backward()
            assert (step.skipped, step.gradients_dropped) == (number in (1, 3), False)
        return flatten([weight.grad for weight in model.parameters()])

    assert train(range(5)) == train([0, 2, 4])
    assert "has cost" not in caplog.text


def replace_gradient_under_its_id(weight):
    """Give the weight an equal gradient that has the id of the last one, as DDP's rebuild may."""
    gradient, weight.grad = weight.grad, None
    replacement = gradient.clone()
    for _ in range(gradient._version + 1):
        replacement.mul_(1)  # So that the versions differ.
    torch.utils.swap_tensors(gradient, replacement)
    weight.grad = gradient


@two_ranks
def test_a_gradient_that_has_the_id_of_the_one_it_replaces_keeps_the_window(rank):
    assert dist.get_world_size() == 2
    model = ddp()
    with skipping(model):
        model(batch(0)).sum().backward()
    replace_gradient_under_its_id(next(model.parameters()))
    before = flatten([weight.grad for weight in model.parameters()])
    with skipping(model) as step:
        loss = model(batch(1)).sum()
        if rank == 1:
            time.sleep(0.1)  # Time in which a peer that did not wait would begin backward.
            raise MemoryError
        loss.backward()
    assert step.skipped and not step.gradients_dropped
    assert "rank 1 raised MemoryError" in str(step.error)
    assert flatten([weight.grad for weight in model.parameters()]) == before


@two_ranks
def test_the_log_says_what_a_lost_window_has_cost(rank, caplog):
    model = ddp()
    optimizer = adamw(model)
    for number in range(7):
        with skipping(model):
            model(batch(number)).sum().backward()
            fail_on(1 if number in (4, 5) else None)
            if number == 1:
                optimizer.step()
                optimizer.zero_grad()
    costs = [message for message in caplog.messages if "has cost" in message]
    assert len(costs) == (rank == 0) and all("3 batches: its own, and the 2" in c for c in costs)


@two_ranks
def test_ranks_that_cannot_wait_for_each_other_before_backward_go_on(rank, monkeypatch):
    monkeypatch.setattr(accumulation, "_LEAST_PATIENCE_SECONDS", 0.2)
    model, total = nn.Linear(8, 1), torch.zeros(1)
    for number in range(20):
        with skipping(model):
            loss = model(batch(number)).sum()
            if rank == 0:
                loss.backward()
            dist.all_reduce(total.fill_(1))
            if rank == 1:
                loss.backward()
    assert total == 2


@two_ranks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulation_steps", [None, 2])
def test_sync_gradients_is_false_after_a_skip_and_training_goes_on(accumulation_steps):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation_steps or 1)
    model = nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, adamw(model))
    counted = 0
    for number in range(7):
        window = accelerator.accumulate(model) if accumulation_steps else contextlib.nullcontext()
        with skipping(accelerator), window:
            fail_on(1 if number == 3 else None)
            accelerator.backward(model(batch(number)).mean())
            optimizer.step()
            optimizer.zero_grad()
        counted += accelerator.sync_gradients
    assert counted == optimizer.state[model.module.weight]["step"] == 6 / (accumulation_steps or 1)


# Under guard


@two_ranks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recovery", ["skip", "retry"])
def test_guard_puts_a_whole_window_back(recovery, rank):
    lightning = pytest.importorskip("lightning")

    def fit(numbers, **options):
        total, failures = torch.zeros(()), [MemoryError] * (rank == 1 and bool(options))

        class Annealed(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.body, self.temperature = make_model(buffers=False), 1.0

            def training_step(self, number, _):
                self.temperature *= 0.8
                total.add_(number)
                if number == 3 and failures:
                    raise failures.pop()
                return self.body(batch(number) / self.temperature).mean() * (1 + total.item())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=2,
            max_epochs=1,
            accumulate_grad_batches=2,
            barebones=True,
        )
        if options:
            collsafe.guard(trainer, restore=total, **options)
        trainer.fit(model := Annealed(), numbers)
        assert not failures
        return list(model.parameters()), model.temperature, total.item()

    expected = fit(range(3 if recovery == "skip" else 4))
    found = fit(range(4), **{recovery: MemoryError})
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-7 if recovery == "retry" else 0)
