"""A step that does not fit on the device is finished with its activations on the host."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import collsafe
from collsafe._runtime import host_memory
from collsafe._torch.device.offload import activations_on_host

from .. import simdevice
from ..contract.accelerators import on_device
from ..contract.wires import BACKENDS, device
from .support import check_groups, ddp, fails, fsdp

pytestmark = pytest.mark.filterwarnings("ignore")
OOM = torch.OutOfMemoryError
# CUDA's allocator takes memory in pieces of up to 20 MiB, which must be small beside the room.
ROWS = 2048 * (64 if "nccl" in BACKENDS else 1)
WIDTH, DEPTH = 32, 24
ACTIVATION_BYTES = ROWS * WIDTH * 4


def limit_memory(room):
    """Leave the device so many bytes beyond what it holds now. None lifts the limit."""
    if device() == "sim":
        simdevice.limit_memory(
            None if room is None else torch.accelerator.memory_allocated() + room
        )
    elif room is None:
        torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        torch.cuda.empty_cache()
        total = torch.cuda.memory_reserved() + room  # The limit is on what the allocator holds.
        capacity = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(total / capacity)


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"it needs {' and '.join(missing)}")


def put_accelerate_on_sim(state):
    """Accelerate does not know that device, and treats it as it does the CPU."""
    import accelerate

    state.device = torch.device("sim", 0)
    accelerate.state.AcceleratorState._check_initialized = lambda *_, **__: None


def training_arguments(folder, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        dataloader_pin_memory=False,
        **options,
        **({"use_cpu": True, "ddp_backend": "gloo"} if device() == "sim" else {}),
    )
    if device() == "sim":
        vars(arguments)["_setup_devices"] = torch.device("sim", 0)
        put_accelerate_on_sim(arguments.distributed_state)
    return arguments


class Layer(nn.Module):
    """It saves views with gaps, a mask, and statistics over the whole batch."""

    def __init__(self, is_checkpointed):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 2 * WIDTH)
        self.is_checkpointed = is_checkpointed

    def compute(self, x):
        value, gate = self.linear(x - x.mean(0)).chunk(2, dim=1)
        return x + nn.functional.dropout(value * gate, 0.1).tanh()

    def forward(self, x):
        if self.is_checkpointed:
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)


class Deep(nn.Sequential):
    def __init__(self, is_checkpointed=False):
        torch.manual_seed(0)
        super().__init__(*(Layer(is_checkpointed) for _ in range(DEPTH)))


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device(), (dist.get_world_size(),))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fsdp(model, mesh)


def rows_for(step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return torch.randn(ROWS, WIDTH, generator=generator)


def train(wrap, is_checkpointed, room):
    """Three steps, of which the second has only that much room on rank 1."""
    model = wrap(Deep(is_checkpointed).to(device()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    numbers = []
    for step in range(3):
        rows = rows_for(step).to(device())
        limit_memory(room if (step, dist.get_rank()) == (1, 1) else None)
        for attempt in collsafe.attempts(model, retry=OOM, tries=2):
            with attempt:
                model(rows).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        numbers.append(attempt.number)
    weights = [getattr(weight, "_local_tensor", weight).cpu() for weight in model.parameters()]
    return numbers, [*weights, torch.rand(1, device=device()).cpu()]


@pytest.mark.sampled(keep=2)
@on_device(timeout=240)
@pytest.mark.parametrize(("wrap", "is_checkpointed"), [(ddp, False), (sharded, False), (ddp, True)])
def test_it_ends_on_the_bits_of_a_run_with_enough_memory(wire, wrap, is_checkpointed):
    numbers, expected = train(wrap, is_checkpointed, None)
    assert numbers == [1, 1, 1]
    numbers, found = train(wrap, is_checkpointed, 20 * ACTIVATION_BYTES)
    assert numbers == [1, 2, 1]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_device(timeout=240)
def test_what_does_not_fit_even_so_is_raised_and_so_is_a_full_host(wire):
    with fails(OOM, ranks=[1]):
        train(ddp, False, 3 * ACTIVATION_BYTES)
    limit_memory(None)
    host_memory.free_bytes = lambda: 0
    with fails(OOM, ranks=[1]):
        train(ddp, False, 20 * ACTIVATION_BYTES)
    limit_memory(None)
    check_groups()


@on_device(timeout=240)
def test_two_rows_are_cut_if_a_passing_peak_does_not_fit(wire):
    """A forward pass of both rows fits, and their backward pass does not."""

    def gradients(room):
        torch.manual_seed(0)
        model = ddp(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 512)).to(device()))
        batch = {"x": rows_for(0)[:64].view(2, 256, 4), "labels": torch.randint(512, (2, 256))}
        batch["labels"][0, 100:] = -100
        batch = {name: field.to(device()) for name, field in batch.items()}
        limit_memory(room if dist.get_rank() else None)
        for attempt in collsafe.attempts(model, retry=OOM):
            sizes = []
            with attempt:
                for piece, share in attempt.split(batch):
                    sizes.append(len(piece["x"]))
                    loss = nn.functional.cross_entropy(
                        model(piece["x"]).flatten(0, 1), piece["labels"].flatten()
                    )
                    (loss * share).backward()
        return sizes, [weight.grad.cpu() for weight in model.parameters()]

    logits_bytes = 2 * 256 * 512 * 4
    _, expected = gradients(None)
    sizes, found = gradients(int(2.5 * logits_bytes))
    assert sizes == [1, 1]
    torch.testing.assert_close(found, expected)


@on_device(timeout=240)
def test_a_check_needs_no_more_memory_than_the_pieces_that_it_checks(wire):
    def peaks(exact):
        torch.manual_seed(0)
        model = ddp(nn.Linear(WIDTH, WIDTH).to(device()))
        rows = rows_for(0).to(device())
        found = []
        for attempt in collsafe.attempts(model, retry=OOM, exact=exact):
            torch.accelerator.reset_peak_memory_stats()
            with attempt:
                for piece, share in attempt.split(rows):
                    hidden = model(piece)
                    for _ in range(9):
                        hidden = hidden.sigmoid()
                    if attempt.number == 1:
                        raise OOM
                    (hidden.mean() * share).backward()
            found.append(torch.accelerator.max_memory_allocated())
        return found[1:]

    (unchecked,) = peaks(exact=False)
    checked = peaks(exact=True)
    assert len(checked) == 4 and max(checked) < unchecked + ACTIVATION_BYTES / 4


@on_device(ranks=1)
def test_a_slice_of_a_large_tensor_comes_back_alone_and_aligned(wire):
    data = torch.randn(4096, 64).to(device())
    weight = nn.Parameter(torch.ones(63, device=device()))
    rows = data[1001:1011, 1:]
    with activations_on_host():
        product = rows * weight
    saved = product.grad_fn._saved_self
    assert saved.equal(rows) and saved.stride() == rows.stride()
    assert saved.data_ptr() % 512 == rows.data_ptr() % 512
    assert saved.untyped_storage().nbytes() < data.nbytes / 100


@pytest.mark.slow
@on_device(timeout=240)
@needs("transformers", "accelerate")
def test_under_trainer(wire, tmp_path):
    import transformers

    class WithLoss(Deep):
        def forward(self, x):
            return {"loss": super().forward(x[0]).square().mean()}

    def run(room):
        arguments = training_arguments(tmp_path, gradient_accumulation_steps=2, max_steps=2)
        data = [{"x": torch.randn(ROWS, WIDTH, generator=seeded)} for _ in range(8)]
        trainer = transformers.Trainer(WithLoss(), arguments, train_dataset=data)
        assert trainer.accelerator.num_processes == 2
        assert next(trainer.model.parameters()).device.type == device()
        limit_memory(room if dist.get_rank() else None)
        collsafe.guard(trainer, retry=OOM).train()
        limit_memory(None)
        weights = [weight.cpu() for weight in trainer.model.parameters()]
        return trainer.state.log_history[1]["retries"], weights

    seeded = torch.Generator()
    seeded.manual_seed(0)
    retries, expected = run(None)
    assert retries == 0
    seeded.manual_seed(0)
    retries, found = run(20 * ACTIVATION_BYTES)
    assert retries == 2
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
