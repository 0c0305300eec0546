"""``attempts`` on real ranks."""

import contextlib
import ctypes
import logging
import random
import resource
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import collsafe
from collsafe import DivergenceError

from ..contract.wires import backends, launch_on
from .stacks import STACKS, Plain, flatten
from .support import batch, check_groups, ddp, fails, fsdp, launch_for_stack, make_model
from .sweep import SAMPLE, Injected, boundaries

pytestmark = pytest.mark.filterwarnings("ignore")
M_MMAP_THRESHOLD = -3
EVERY_RUN = [
    "ddp_no_sync",
    "fsdp",
    "fsdp1_orig_no_sync",
    "accelerate_zero2",
    "zero3_accumulate",
    "1f1b",
    "zero0_pipeline",
]


def ranks_for(name):
    return 4 if "2d" in name else 2


def with_dropout(stack):
    """Where a stack has one model."""
    model = next((each for each in stack.model.modules() if isinstance(each, nn.Tanh)), None)
    if model is not None:
        model.register_forward_hook(lambda _, __, output: nn.functional.dropout(output, 0.2))
    torch.manual_seed(dist.get_rank())
    return stack


def run_windows(name, failing=None):
    """Three windows.

    ``failing`` is a rank, a window and a boundary, at which the first two tries fail.
    """
    stack, counts = with_dropout(STACKS[name]()), {}
    for window in range(3):
        for attempt in collsafe.attempts(stack.target, retry=(Injected, *stack.also_skips)):

            def visit(boundary, window=window, number=attempt.number):
                counts[window] = boundary + 1
                if (dist.get_rank(), window, boundary) == failing and number < 3:
                    raise Injected

            stack.count = 0
            stack.begin_window(window)
            with attempt, boundaries(visit):
                for number in range(window * stack.window, (window + 1) * stack.window):
                    stack.whole_step(number)
        assert (attempt.number > 1) == bool(failing and failing[1] == window), failing
    state = [stack.state(), flatten(list(stack.model.buffers())), torch.rand(1).item()]
    stack.close()
    return state, counts


def retry_whole(name):
    logging.disable(logging.WARNING)
    expected, counts = run_windows(name)
    dist.all_gather_object(by_rank := [None] * dist.get_world_size(), counts)
    cases = [
        (rank, window, at)
        for rank in (0, 1)
        for window in (0, 1, 2)
        for at in range(by_rank[rank][window])
    ]
    for case in random.Random(name).sample(cases, min(len(cases), SAMPLE or 2)):
        assert run_windows(name, case)[0] == expected, case


@pytest.mark.sampled(keep=5)
@pytest.mark.parametrize("name", STACKS if SAMPLE else EVERY_RUN)
def test_a_retry_is_bit_identical_with_dropout_and_batch_norm(name):
    if name == "fsdp1_offload_orig_bf16":
        pytest.skip("torch runs this only with a device")
    if "zero" in name:
        pytest.importorskip("deepspeed")
    launch_for_stack(name, lambda: retry_whole(name), ranks_for(name), timeout=3000).values()


@pytest.mark.parametrize("backend", backends("sim", "nccl"))
def test_and_on_a_device(backend):
    launch_on(
        backend, lambda: [retry_whole(name) for name in ("ddp", "fsdp")], 2, timeout=300
    ).values()


def run_in_pieces(name, failures, steps_inside):
    """Rank 1 has fewer rows than pieces. ``failures`` are by window."""
    stack = {"ddp_no_sync": lambda: Plain(ddp(make_model(buffers=False)), 2)}.get(
        name, STACKS[name]
    )()
    for each in (each for each in stack.model.modules() if isinstance(each, nn.BatchNorm1d)):
        each.eval()
    for window in range(3):
        micro_batches = [
            batch(window * stack.window + each)[: 6 - 3 * dist.get_rank()]
            for each in range(stack.window)
        ]
        for attempt in collsafe.attempts(stack.target, retry=Injected):
            stack.count = 0
            with attempt:
                for rows in micro_batches:
                    with contextlib.nullcontext() if steps_inside else stack.micro_batch():
                        for piece, share in attempt.split(rows):
                            with stack.micro_batch() if steps_inside else contextlib.nullcontext():
                                loss = stack.model(piece).square().mean()
                                if (
                                    dist.get_rank()
                                    and rows is micro_batches[-1]
                                    and attempt.number <= failures[window]
                                ):
                                    raise Injected
                                stack.backward(loss * share)
                                if steps_inside:
                                    stack.update()
                        if not steps_inside:
                            stack.update()
        assert attempt.number == failures[window] + 1
    return stack.state()


def assert_close(found, expected, tolerance=1e-4):
    """Adam's step does not show a gradient's scale, and its moments do."""
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.sampled(keep=3)
@pytest.mark.ranks(2, timeout=600)
@pytest.mark.parametrize(
    "name",
    ["ddp_no_sync", "fsdp", "fsdp1_no_sync", "accelerate_accumulate", "accelerate_zero2", "zero3"]
    + ["fsdp_no_sync", "accelerate_fsdp1", "accelerate_fsdp2", "accelerate_zero3", "fsdp1_offload"]
    * bool(SAMPLE)
    + ["zero0", "zero1", "zero2", "zero1_accumulate", "zero2_offload", "zero3_offload"]
    * bool(SAMPLE),
)
def test_pieces_give_the_whole_gradient_and_are_no_micro_batches(name):
    expected = run_in_pieces(name, [0, 0, 0], False)
    for steps_inside in [False, True] if "zero" in name or "accelerate" in name else [False]:
        assert_close(run_in_pieces(name, [1, 2, 0], steps_inside), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_by_tokens_a_piece_of_size_0_adds_nothing(wrap, rank):
    def gradients(mask, number):
        model = wrap(make_model(buffers=False))
        for attempt in collsafe.attempts(model, retry=Injected):
            with attempt:
                for (x, counted), share in attempt.split(
                    (batch(0), mask), size=lambda piece: piece[1].sum()
                ):
                    loss = (model(x)[:, 0] * counted).sum() / counted.sum()
                    collsafe.check_finite(loss)
                    (loss * share).backward()
                if attempt.number < number:
                    raise Injected
        return flatten([each.grad for each in model.parameters()])

    mask = torch.tensor([0, 0, 0, 1, 0, 1] if rank else [1, 1, 0, 0, 0, 1.0])
    assert_close(gradients(mask, 3), gradients(mask, 1))
    (model := make_model(buffers=False))(
        torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    ).mean().backward()
    scale = torch.ones(1)
    if wrap is fsdp:  # On Gloo, torch 2.8 gives the sum here.
        dist.reduce_scatter_tensor(scale, torch.ones(2), dist.ReduceOp.AVG)
    for number in (1, 2):  # Rank 1 has nothing at all.
        assert_close(
            gradients(torch.full((6,), 1.0 - rank), number),
            flatten([_own(e.grad * scale / 2, wrap) for e in model.parameters()]),
        )


def _own(whole, wrap):
    chunks = [*whole.chunk(2), whole[:0]]
    return whole if wrap is ddp else chunks[dist.get_rank()]


@pytest.mark.ranks(2, timeout=120)
def test_under_a_real_cap_on_memory_the_halves_fit(rank):
    """A whole forward pass needs 10 activations of 64 MB, and a half 5. Its variables keep 8 when
    it fails.
    """
    torch.manual_seed(0)
    model, rows, held = ddp(nn.Linear(1, 4096)), torch.ones(4096, 1), types.SimpleNamespace()
    for attempt in collsafe.attempts(model, retry=RuntimeError):
        with attempt:
            model(rows[:2]).sum().backward()
    model.zero_grad()
    # Or malloc would keep the freed blocks of a check's smaller pieces, and the cap count them.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[5]) * resource.getpagesize()
    before, errors = resource.getrlimit(resource.RLIMIT_DATA), []
    resource.setrlimit(resource.RLIMIT_DATA, (used + (560 << 20), before[1]) if rank else before)
    try:
        for attempt in collsafe.attempts(model, retry=RuntimeError, tries=2):
            with attempt:
                for piece, share in attempt.split(rows):
                    vars(held)[attempt.number] = hidden = model(piece)
                    for _ in range(9):
                        vars(held)[attempt.number] = hidden = hidden.view(-1, 64, 64).sigmoid()
                    (hidden.mean() * share).backward()
            errors.append(attempt.error)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert (attempt.number, errors[0].ranks) == (2, [1]) and "allocate memory" in str(errors[0])


@pytest.mark.ranks(2)
def test_what_the_variables_of_a_failed_try_hold_is_freed():
    model, storages = (
        ddp(nn.Sequential(nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 4096), nn.Tanh())),
        [],
    )
    for layer in model.module[1::2]:
        layer.register_forward_hook(
            lambda _, __, out: storages.append(StorageWeakRef(out.untyped_storage()))
        )
    for attempt in collsafe.attempts(model, retry=Injected):
        assert [each.expired() for each in storages] == [True, True] * (attempt.number - 1)
        with attempt:
            outputs = {"logits": model(batch(0)).view(2, 3, -1)}
            loss = outputs["logits"].sum()
            if attempt.number == 1:
                raise Injected
            loss.backward()
    assert attempt.number == 2


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize(
    "name", ["ddp_no_sync", "fsdp_no_sync", "fsdp1_no_sync", "zero2_accumulate", "zero3_accumulate"]
)
def test_a_failure_that_costs_earlier_gradients_is_raised(name, rank):
    stack = STACKS[name]()
    stack.whole_step(0)
    with fails(Injected, ranks=[1]) as caught:
        for attempt in collsafe.attempts(stack.target, retry=Injected, skip=Injected):
            with attempt, stack.micro_batch():
                stack.backward(stack.forward(1))
                if rank:
                    raise Injected
    assert "not retried, since the failure has also cost the gradients from before" in str(
        caught.error
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_the_step_clears_first_are_no_earlier_ones(to_none, rank):
    stack = Plain(ddp())
    for number in range(2):
        for attempt in collsafe.attempts(stack.model, retry=Injected):
            with attempt:
                loss = stack.forward(number)
                stack.optimizer.zero_grad(to_none)
                loss.backward()
                if rank == attempt.number:
                    raise Injected
                stack.optimizer.step()
        assert attempt.number == 2


@pytest.mark.ranks(2)
def test_a_break_on_one_rank_and_an_update_between_pieces(rank, caplog):
    stack = Plain(ddp())
    with fails(RuntimeError, ranks=[0, 1]) as caught:
        for attempt in collsafe.attempts(stack.model, retry=Injected):
            with attempt:
                for piece, share in attempt.split(batch(0)):
                    if attempt.number == 1:
                        raise Injected
                    stack.backward(stack.model(piece).mean() * share)
                    stack.update()
    assert "before the last piece" in str(caught.error) and not stack.optimizer.state
    with pytest.raises(DivergenceError, match="attempt 2"):
        for _ in range(2):
            for attempt in collsafe.attempts(stack.model, retry=Injected):
                with attempt:
                    if rank == attempt.number:
                        raise Injected
                if rank == 0:
                    break
    assert ("was left when a retry was due" in caplog.text) == (rank == 0)


@pytest.mark.ranks(2, timeout=120)
def test_a_pipelines_iterator_is_not_read_on(rank):
    stack = STACKS["zero0_pipeline"]()
    stack.load(0), stack.load(1)
    with fails(RuntimeError, ranks=[0, 1]) as caught:
        for attempt in collsafe.attempts(stack.target, retry=Injected):
            with attempt, boundaries(lambda at: rank and at == 2 and raises(Injected)):
                stack.whole_step(0)
    assert "would find the pipeline's iterator used up" in str(caught.error)
    check_groups()


def raises(kind):
    raise kind
