"""A bad value is run once more, which tells a passing fault from bad data, and finds its rank."""

import math
import socket

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import collsafe
from collsafe import NonFiniteError, SpikeError
from collsafe._torch.device import offload
from collsafe.testing import launch

from .. import simdevice
from ..contract.wires import backends, device, launch_on, run_on
from .stacks import flatten
from .support import batch, ddp, fsdp, make_model
from .test_journal import records

pytestmark = pytest.mark.filterwarnings("ignore")
OOM = torch.OutOfMemoryError
HOST = socket.gethostname()


def hybrid():
    return fsdp(mesh=init_device_mesh(device(), (2, 2), mesh_dim_names=("copies", "shards")))


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(make_model(buffers=False), device_id=torch.device("cpu"))


def train(wrap=ddp, steps=range(3), spoil=None, scaler=None, **options):
    """Returns the state, and the number of each attempt. ``spoil`` may change the loss."""
    model = wrap()
    optimizer = torch.optim.AdamW(model.parameters())
    numbers = []
    for step in steps:
        for attempt in collsafe.attempts(model, **{"retry": (OOM, NonFiniteError)} | options):
            with attempt:
                numbers.append(attempt.number)
                for piece, share in attempt.split(batch(step)):
                    noise = torch.rand(len(piece), 1).to(piece.device)
                    loss = (model(piece) - noise).square().mean() * share
                    if spoil is not None:
                        loss = spoil(loss, step, attempt.number)
                    (loss if scaler is None else scaler.scale(loss)).backward()
                collsafe.check_finite(norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                optimizer.step()
                optimizer.zero_grad()
                if scaler is not None:
                    scaler.update(2.0)
    return flatten(list(model.parameters()), list(model.buffers()), torch.get_rng_state()), numbers


def transients(folder):
    found = [record for record in records(folder) if record["kind"] == "transient"]
    assert all(record["hosts"] == [HOST] * len(record["ranks"]) for record in found)
    return [record["ranks"] for record in found]


def nan_once(*ranks, is_checked=False):
    def spoil(loss, step, number):
        if (step, number) == (1, 1) and dist.get_rank() in ranks:
            loss = loss * math.nan
        if is_checked:
            collsafe.check_finite(loss)
        return loss

    return spoil


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLSAFE_JOURNAL", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("backend", backends("gloo", "sim", "nccl"))
@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize(("culprit", "step"), [(1, 0), (0, 1), (2, 2)])
@pytest.mark.sampled(keep=2)
def test_a_flipped_bit_is_undone_and_its_rank_is_named(backend, wrap, culprit, step, journal):
    def body():
        offload.activations_on_host = None  # A rerun must not use it.
        return train(wrap), train(wrap), dist.get_world_size()

    inject = f"bit_flip@backward:rank={culprit},step={step}"
    for disturbed, sound, size in launch_on(backend, body, 3, inject=inject).values():
        assert (disturbed[0], size) == (sound[0], 3)
        assert disturbed[1] == [*[1] * (step + 1), 2, *[1] * (2 - step)]
    assert transients(journal) == [[culprit]]


@pytest.mark.slow
@pytest.mark.parametrize(("wrap", "size"), [(hybrid, 4), (fsdp1, 2)])
def test_a_rank_that_only_gets_the_bad_gradient_is_not_named(wrap, size, journal):
    def body():
        assert train(wrap)[0] == train(wrap)[0]

    launch(body, size, inject="bit_flip@backward:rank=last,step=1").values()
    assert transients(journal) == [[size - 1]]


def test_a_rank_is_named_only_if_it_is_known(journal):
    def unrepeatable(loss, step, number):
        # Each rank's second run differs from its first, as with a generator of the program's own.
        return nan_once(1)(loss * number, step, number)

    def overflow_on_the_way():
        model = ddp()
        for attempt in collsafe.attempts(model, retry=NonFiniteError):
            with attempt:
                model(batch(0)).mean().backward()
                if (attempt.number, dist.get_rank()) == (1, 0):
                    collsafe.check_finite(math.inf)

    def body():
        train(spoil=nan_once(1, is_checked=True))
        train(fsdp, spoil=nan_once(0, is_checked=True))
        train(spoil=nan_once(0, 1))
        train(spoil=unrepeatable)
        train(spoil=nan_once(1), scaler=torch.amp.GradScaler("cpu", init_scale=2.0))
        overflow_on_the_way()

    launch(body, 2).values()
    assert transients(journal) == [[1], [0], [], [], [], []]


def test_bad_data_is_run_only_twice_and_then_skipped_or_called_reproducible(journal):
    def spoil(loss, step, number):
        return loss * math.nan if (step, dist.get_rank()) == (1, 1) else loss

    def body():
        state, numbers = train(spoil=spoil, skip=NonFiniteError)
        assert (state, numbers) == (train(steps=[0, 2])[0], [1, 1, 2, 1])
        with pytest.raises(NonFiniteError, match="its fault can be reproduced"):
            train(spoil=spoil)
        with pytest.raises(NonFiniteError) as caught:
            train(spoil=spoil, tries=1)
        assert "reproduced" not in str(caught.value)

    launch(body, 2).values()
    kinds = [record["kind"] for record in records(journal)]
    assert kinds == ["retry", "skip", "retry", "nonfinite", "nonfinite"]


def test_a_spike_names_its_rank_unless_noise_may_have_taken_it_over_the_limit(journal):
    def body():
        # After values of 1, the limit is 3.
        for first_value in [*[1.0] * 12, 3.1, 30.0]:
            for attempt in collsafe.attempts(retry=SpikeError):
                with attempt:
                    is_struck = (dist.get_rank(), attempt.number) == (1, 1)
                    collsafe.check_spike(first_value if is_struck else 1.0)

    launch(body, 2).values()
    assert transients(journal) == [[], [1]]


def test_a_lack_of_memory_before_or_after_a_bad_value_is_still_mended():
    def run(*errors):
        errors = list(errors)
        piece_counts = []
        for attempt in collsafe.attempts(retry=(MemoryError, SpikeError), exact=False):
            with attempt:
                piece_counts.append(len(list(attempt.split(list(range(8))))))
                if errors:
                    raise errors.pop(0)
        return piece_counts

    def body():
        return run(MemoryError, SpikeError), run(SpikeError, MemoryError)

    assert launch(body, 1).values() == [([1, 2, 2], [1, 1, 2])]


@pytest.mark.parametrize("backend", backends("mpi"))
def test_on_mpi_a_value_that_came_from_a_peer_blames_nobody(backend, journal):
    def body(wire):
        for is_mixed in (False, True):
            for attempt in collsafe.attempts(wire.target, retry=NonFiniteError):
                with attempt:
                    value = math.nan if (wire.rank, attempt.number) == (1, 1) else 1.0
                    if is_mixed:
                        value = wire.sum(value)
                    if wire.rank == 0 or not is_mixed:
                        collsafe.check_finite(value)

    run_on(backend, body, 2).values()
    assert transients(journal) == [[1], []]


@pytest.mark.simulated
def test_a_healthy_step_does_not_wait_for_the_device():
    def body():
        model = ddp()
        for number in range(4):
            before = simdevice.synchronisations()
            for attempt in collsafe.attempts(model, retry=NonFiniteError):
                with attempt:
                    model(batch(number)).mean().backward()
                    model.zero_grad()
        return simdevice.synchronisations() - before

    assert launch_on("sim", body, 2).values() == [0, 0]


# Under ``guard``, with windows of several batches


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("nan@backward:rank=1,step=3", "nan@forward:rank=0,step=6")
@pytest.mark.slow
def test_a_trainer_ends_on_the_undisturbed_bits(shared_tmp_path, rank):
    from .test_guard_trainer import Items, losses, make_trainer, state

    told = []
    trainer = make_trainer(shared_tmp_path, Items(range(16)))
    collsafe.guard(trainer, retry=(OOM, NonFiniteError), on_incident=told.append).train()
    sound = make_trainer(shared_tmp_path, Items(range(16)))
    sound.train()
    assert state(trainer) == state(sound)
    assert losses(trainer) == pytest.approx(losses(sound))
    named = [record["ranks"] for record in told if record["kind"] == "transient"]
    assert named == ([[1], [0]] if rank == 0 else [])


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("bit_flip@backward:rank=1,step=25")
def test_a_trainer_tells_a_flipped_bit_from_a_bad_sample(shared_tmp_path, rank):
    from .test_guard_trainer import Items, make_trainer, state

    class WithOutlier(Items):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item | {"labels": item["labels"] + (1000 if index == 58 else 10)}

    def train_with(**options):
        trainer = make_trainer(shared_tmp_path, WithOutlier(range(64)))
        collsafe.guard(trainer, skip=bad_values, **options).train()
        return state(trainer)

    told = []
    bad_values = (NonFiniteError, SpikeError)
    assert train_with(retry=bad_values, on_incident=told.append) == train_with()
    outcomes = [(record["kind"], record["ranks"]) for record in told if record["kind"] != "retry"]
    assert outcomes == ([("transient", [1]), ("skip", [0])] if rank == 0 else [])


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("bit_flip@backward:rank=0,step=12")
@pytest.mark.slow
def test_lightning_undoes_a_flipped_bit(rank):
    from .test_guard_lightning import fit, make_trainer

    told = []
    trainer = make_trainer()
    collsafe.guard(trainer, retry=(NonFiniteError, SpikeError), on_incident=told.append)
    assert fit(trainer, range(14)) == fit(make_trainer(), range(14))
    named = [record["ranks"] for record in told if record["kind"] == "transient"]
    assert named == ([[0]] if rank == 0 else [])


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("nan@backward:rank=1,step=2", "nan@forward:rank=0,step=7")
def test_lightning_ends_on_those_bits_though_its_loader_draws_between_batches(rank):
    from .test_guard_lightning import Regression, make_trainer

    class Noisy(Regression):
        def training_step(self, inputs, index):
            return super().training_step(torch.dropout(inputs, 0.2, True), index)

    def fit(trainer):
        model = Noisy()
        batches = [batch(number) for number in range(6)]
        loader = torch.utils.data.DataLoader(batches, None, collate_fn=lambda x: x + torch.rand(1))
        trainer.fit(model, loader)
        return flatten(list(model.state_dict().values()), torch.get_rng_state())

    told = []
    trainer = make_trainer(accumulate_grad_batches=3)
    collsafe.guard(trainer, retry=NonFiniteError, on_incident=told.append)
    assert fit(trainer) == fit(make_trainer(accumulate_grad_batches=3))
    named = [record["ranks"] for record in told if record["kind"] == "transient"]
    assert named == ([[1], [0]] if rank == 0 else [])
