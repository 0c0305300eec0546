"""Padding is kept out of the model: the weights are those of one process that saw all batches."""

import contextlib
import copy
import gc
import math
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import collsafe

from ..contract.wires import on_ranks
from ..tracing import Trace
from .stacks import STACKS, Accelerated, Branching, Plain, Zero, adamw
from .support import ddp, device, fails, fsdp, make_model, needs_fsdp2_to_average

pytestmark = pytest.mark.filterwarnings("ignore")
on_three_ranks = pytest.mark.ranks(3, timeout=120)

LENGTHS = (1, 4, 2)
WITH_AN_EMPTY_RANK = (0, 4, 1)


def item(rank, number):
    generator = torch.Generator().manual_seed(10 * rank + number)
    return torch.randn(2 + rank + number, 8, generator=generator).to(device())


def stream(lengths=LENGTHS):
    rank = dist.get_rank()
    return (item(rank, number) for number in range(lengths[rank]))


def real_items(number, lengths=LENGTHS):
    return [item(rank, number) for rank, length in enumerate(lengths) if number < length]


def loss_of(model, rows):
    return model(rows).square().mean()


def sgd(model):
    """Unlike Adam's, its update shows a wrong scale."""
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def alone(lengths=LENGTHS, window=1, make_optimizer=sgd, model=None, max_norm=math.inf, skips=()):
    """The model of one process, each of whose steps has the mean loss of that step's batches."""
    model = model or make_model(buffers=False)
    optimizer = make_optimizer(model)
    for number in range(max(lengths)):
        if number in skips:
            continue
        losses = [loss_of(model, rows) for rows in real_items(number, lengths)]
        (torch.stack(losses).mean() / window).backward()
        if (number + 1) % window == 0:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
    return model


def assert_alike(model, expected):
    rows = item(0, 9)
    with torch.no_grad():
        torch.testing.assert_close(model(rows).cpu(), expected(rows).cpu())


def train(model, batches, compute_loss=loss_of):
    optimizer = sgd(model)
    for rows in batches:
        compute_loss(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def poisoned(rows, number, lengths=LENGTHS):
    """NaN in place of padding. The loop does not ask ``together`` which that is."""
    return rows if number < lengths[dist.get_rank()] else rows * math.nan


def blocks(kind, target):
    if kind == "attempts":
        return collsafe.attempts(target, retry=MemoryError)
    return [collsafe.agreed(target) if kind == "agreed" else contextlib.nullcontext()]


def with_sgd(model, window):
    stack = Plain(model, window)
    stack.optimizer = sgd(model)
    stack.backward = lambda loss: (loss / window).backward()
    return stack


def make_stack(name, window):
    if name == "ddp":
        return with_sgd(ddp(make_model(buffers=False)), window)
    if name == "fsdp":
        return with_sgd(fsdp(), window)
    if name == "fsdp1":
        return with_sgd(STACKS["fsdp1"]().model, window)
    if name == "accelerate":
        return Accelerated(window, fsdp_version=2)
    options = {"gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    return Zero(int(name[-1]), window, **options)


def check_stack(name):
    for kind, window, lengths in [
        ("none", 1, WITH_AN_EMPTY_RANK),
        ("none", 2, LENGTHS),
        ("agreed", 2, WITH_AN_EMPTY_RANK),
        ("attempts", 1, LENGTHS),
    ]:
        stack = make_stack(name, window)
        for number, rows in enumerate(collsafe.together(stream(lengths))):
            for block in blocks(kind, stack.target):
                with block, stack.micro_batch():
                    stack.backward(loss_of(stack.model, poisoned(rows, number, lengths)))
                    stack.update()
        assert number == 3
        assert_alike(stack.model, alone(lengths, window))


@pytest.mark.sampled(keep=2)
@on_three_ranks
@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        pytest.param("fsdp", marks=needs_fsdp2_to_average),
        "zero3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp1", "accelerate")),
        *(pytest.param(f"zero{stage}", marks=pytest.mark.slow) for stage in range(3)),
    ],
)
def test_a_plain_loop_gives_the_weights_of_one_process(name, monkeypatch):
    monkeypatch.setattr(f"{Plain.__module__}.adamw", sgd)
    check_stack(name)


@pytest.mark.parametrize("name", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
@on_ranks("sim", "nccl", timeout=120)
def test_on_a_device_where_backward_has_a_thread_of_its_own(wire, name):
    check_stack(name)


@on_three_ranks
def test_accelerates_own_loader_and_window(rank):
    import accelerate

    uneven = accelerate.DataLoaderConfiguration(even_batches=False)
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=3, dataloader_config=uneven
    )
    assert accelerator.num_processes == 3
    data = torch.cat([item(0, number) for number in range(4)])[:10]
    model = make_model(buffers=False)
    expected = copy.deepcopy(model)
    loader = torch.utils.data.DataLoader(data, 1)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    own_optimizer = sgd(expected)
    for _ in range(2):
        for rows in collsafe.together(loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, rows))
                optimizer.step()
                optimizer.zero_grad()
        assert not accelerator.gradient_state.in_dataloader
        for number, rows in enumerate(data.split(3)):
            (loss_of(expected, rows) / 3).backward()
            if number >= 2:
                own_optimizer.step()
                own_optimizer.zero_grad()
    assert_alike(model, expected)


@on_three_ranks
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_a_scaler_and_clipping_see_the_real_gradient(wrap, rank):
    model = wrap(make_model(buffers=False))
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for number, rows in enumerate(collsafe.together(stream())):
        scaler.scale(loss_of(model, poisoned(rows, number))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 1024
    assert_alike(model, alone(max_norm=0.2))


@on_three_ranks
@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_loop_that_multiplies_by_the_weight_stays_right(is_disabled, rank):
    os.environ["COLLSAFE_DISABLE"] = str(int(is_disabled))
    for pad in (None, True):
        model = ddp(make_model(buffers=False))
        optimizer = sgd(model)
        batches = collsafe.together(stream(), pad=pad)
        seen = []
        for rows in batches:
            with collsafe.agreed(model):
                (loss_of(model, rows) * batches.weight).backward()
                optimizer.step()
                optimizer.zero_grad()
            seen.append((batches.padding, batches.weight))
        assert seen == [(False, 1)] * LENGTHS[rank] + [(True, 0)] * (4 - LENGTHS[rank])
        assert (batches.padding, batches.weight) == (False, 1)
        assert_alike(model, alone())


def checkpointed(model, rows):
    hidden = model[0](rows)
    return checkpoint(model[1:], hidden, use_reentrant=True).square().mean()


def chained(model, rows):
    """The second pass starts from the gradient that the first has left, as with GradCache."""
    hidden = model[0](rows)
    cut = hidden.detach().requires_grad_()
    model[1:](cut).square().mean().backward()
    return (hidden * cut.grad).sum()


class Injected(torch.autograd.Function):
    """Adds a loss whose gradient ignores that of the output, as some routers of experts do."""

    @staticmethod
    def forward(context, output, loss):
        return output.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones(())


def injected(model, rows):
    return Injected.apply(0 * model(rows).sum(), loss_of(model, rows))


def average_by_hand(model):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()


@on_three_ranks
def test_gradients_that_are_averaged_by_hand_however_they_come_about(rank):
    for compute_loss in (loss_of, checkpointed, chained, injected, "autograd.grad"):
        model = make_model(buffers=False)
        optimizer = sgd(model)
        for rows in collsafe.together(stream()):
            if compute_loss == "autograd.grad":
                weights = list(model.parameters())
                gradients = torch.autograd.grad(loss_of(model, rows), weights)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient.contiguous()
            else:
                compute_loss(model, rows).backward()
            average_by_hand(model)
            optimizer.step()
            optimizer.zero_grad()
        assert_alike(model, alone())


@on_three_ranks
def test_an_average_by_hand_that_is_first_seen_too_late(rank):
    def run(pad):
        model = make_model(buffers=False)
        optimizer = sgd(model)
        for rows in collsafe.together(stream(WITH_AN_EMPTY_RANK), pad=pad):
            loss_of(model, rows).backward()
            average_by_hand(model)
            optimizer.step()
            optimizer.zero_grad()
        return model

    with fails(RuntimeError, ranks=[1, 2]) as caught:
        run(pad=None)
    assert "Pass pad=True" in str(caught.error)
    assert_alike(run(pad=True), alone(WITH_AN_EMPTY_RANK))


@on_three_ranks
def test_a_model_that_no_rank_shares_is_trained_as_without_together(rank):
    def logged(model, rows):
        loss = loss_of(model, rows)
        collsafe.reduce_metrics({"loss": loss})
        return loss

    expected = train(make_model(), stream())
    for compute_loss in (loss_of, logged):
        model = train(make_model(), collsafe.together(stream()), compute_loss)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@on_three_ranks
def test_a_weight_that_only_the_padding_uses_gets_no_update(rank):
    def marked(rows, uses_branch):
        rows[0, 0] = float(uses_branch)
        return rows

    torch.manual_seed(0)
    model = ddp(Branching(), find_unused_parameters=True)
    optimizer = adamw(model)
    for rows in collsafe.together(marked(rows, rank == 0) for rows in stream()):
        loss_of(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[model.module.extra.weight]["step"] == LENGTHS[0]


# Failures


@on_three_ranks
def test_padding_with_a_nan_loss_costs_no_peer_its_batch(rank):
    model = ddp(make_model(buffers=False))
    optimizer = sgd(model)
    means = []
    for number, rows in enumerate(collsafe.together(stream())):
        with collsafe.agreed(model):
            loss = loss_of(model, poisoned(rows, number))
            collsafe.check_finite(loss=loss)
            loss.backward()
            collsafe.check_finite(loss.item(), [weight.grad for weight in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        means.append(collsafe.reduce_metrics({"rank": rank})["rank"])
    assert means == [1, 1.5, 1, 1]
    assert_alike(model, alone())


@on_three_ranks
def test_a_last_item_that_was_skipped_is_not_the_padding(rank):
    model = ddp(make_model(buffers=False))
    optimizer = sgd(model)
    items = [{"rows": rows, "is_bad": rank == 0} for rows in stream()]
    skipped = []
    for batch in collsafe.together(items):
        with collsafe.agreed(model, skip=ValueError) as step:
            loss = loss_of(model, batch.pop("rows"))
            if batch["is_bad"]:
                raise ValueError
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        skipped.append(step.skipped)
    assert skipped == [True, False, False, False]
    assert_alike(model, alone(skips=[0]))


@on_three_ranks
def test_a_retry_in_pieces_on_padding(rank):
    model = ddp(make_model(buffers=False))
    optimizer = sgd(model)
    for number, rows in enumerate(collsafe.together(stream())):
        for attempt in collsafe.attempts(model, retry=MemoryError):
            with attempt:
                for piece, share in attempt.split(poisoned(rows, number)):
                    if (rank, number, attempt.number) == (1, 2, 1):
                        raise MemoryError
                    (loss_of(model, piece) * share).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert (attempt.number > 1) == (number == 2)
    assert_alike(model, alone())


# What cannot be corrected


def gathered_features(model, rows):
    features = model(rows[:2])
    everyones = [torch.empty_like(features) for _ in range(3)]
    dist.all_gather(everyones, features.detach())
    return (features * torch.stack(everyones)).mean()


def counted_tokens(model, rows):
    dist.all_reduce(count := torch.tensor(len(rows)))
    return model(rows).square().sum() / count


def logged_first(model, rows):
    loss = loss_of(model, rows)
    dist.all_reduce(loss.detach().clone())
    dist.all_reduce(torch.tensor(1))
    dist.all_gather_object([None] * 3, "a longer object")
    return loss


@on_three_ranks
def test_padding_that_would_enter_a_peers_loss_is_refused(rank):
    for compute_loss in (gathered_features, counted_tokens):
        with fails(RuntimeError, ranks=[0]) as caught:
            train(ddp(make_model(buffers=False)), collsafe.together(stream()), compute_loss)
        assert "cannot keep those out of their losses" in str(caught.error)
    model = train(ddp(make_model(buffers=False)), collsafe.together(stream()), logged_first)
    assert_alike(model, alone())


@on_three_ranks
def test_an_expert_on_an_idle_rank_learns_from_its_peers_tokens(rank):
    from torch.distributed.nn.functional import all_gather, all_reduce

    expert = nn.Parameter(torch.ones(()))
    batches = collsafe.together([torch.full((1, 1), 1.0 + rank)] * (rank > 0), pad=True)
    for tokens in batches:
        outputs = all_reduce(torch.cat(all_gather(tokens)) * expert)
        (outputs[rank].sum() * batches.weight).backward()
    # The average over all three ranks is left to the program.
    assert expert.grad / 3 == pytest.approx((2 + 3) / 2)


def prefetched(batches):
    ahead = []
    for batch in batches:
        ahead.append(batch)
        if len(ahead) > 1:
            yield ahead.pop(0)
    yield from ahead


def in_pairs(batches):
    iterator = iter(batches)
    return map(torch.cat, zip(iterator, iterator, strict=False))


@on_three_ranks
def test_a_loop_that_takes_items_ahead_is_refused_and_one_that_resumes_is_not(rank):
    lengths = (4, 6, 6)
    for wrap in (prefetched, in_pairs):
        with fails(RuntimeError, ranks=[0]) as caught:
            train(ddp(make_model(buffers=False)), wrap(collsafe.together(stream(lengths))))
        assert "together(prefetch(loader))" in str(caught.error)

    numbered = enumerate(collsafe.together(stream(lengths)))
    model = train(ddp(make_model(buffers=False)), (rows for number, rows in numbered if number > 1))
    assert_alike(model, alone(lengths, skips=[0, 1]))

    numbered = enumerate(collsafe.together(stream(lengths)))
    kept = (rows for number, rows in numbered if not collsafe.any_rank(number in (0, 4)))
    assert_alike(train(ddp(make_model(buffers=False)), kept), alone(lengths, skips=[0, 4]))


@on_three_ranks
def test_a_loop_that_was_left_open_on_padding_does_not_mute_the_next(rank):
    model = ddp(make_model(buffers=False))
    left_open = iter(collsafe.together(stream()))
    train(model, (next(left_open) for _ in range(2)))
    with fails(RuntimeError, ranks=[0, 1, 2]) as caught:
        train(model, collsafe.together(stream((2, 2, 2))))
    assert "close the earlier loop's iterator" in str(caught.error)


# Evaluation


@on_three_ranks
def test_an_evaluation_is_that_of_the_whole_set(rank):
    def evaluate(model, asks):
        batches = collsafe.together(stream())
        total, count = 0.0, 0
        with torch.no_grad():
            for rows in batches:
                error = model(rows).square().sum()
                if not (asks and batches.padding):
                    total += error
                    count += len(rows)
        return collsafe.reduce_metrics({"loss": total / count}, weight=count)["loss"]

    whole = torch.cat([rows for number in range(4) for rows in real_items(number)])
    expected = pytest.approx(loss_of(make_model().eval(), whole).item())
    # DDP broadcasts its buffers in the first pass only, and so needs no rank later.
    assert evaluate(ddp().eval(), asks=False) == expected
    assert evaluate(fsdp(make_model()).eval(), asks=True) == expected
    with fails(RuntimeError, ranks=[0]):
        evaluate(fsdp(make_model()).eval(), asks=False)


@on_three_ranks
def test_the_weights_of_metrics(rank):
    own = {"x": [math.nan, 1, 4][rank], "y": None if rank else 1}
    assert collsafe.reduce_metrics(own, weight=torch.tensor(rank)) == {"x": 3}
    with fails(ValueError, ranks=[0]):
        collsafe.reduce_metrics({}, weight=rank - 1)


@on_three_ranks
def test_only_the_turns_in_which_a_rank_waits_cost_a_further_exchange(rank):
    def count_exchanges(length, pad):
        before = trace.exits
        batches = collsafe.together(range(length), pad=pad)
        assert len([batches.weight for _ in batches]) >= length
        return trace.exits - before

    trace = Trace()
    assert count_exchanges(4, pad=None) == count_exchanges(LENGTHS[rank], pad=True) == 5
    assert count_exchanges(LENGTHS[rank], pad=None) == 5 + 3


# Buffers


def normed(norm_class=nn.BatchNorm1d):
    torch.manual_seed(0)
    return nn.Sequential(norm_class(8), nn.Linear(8, 4), norm_class(4), nn.Linear(4, 1))


def statistics_of(batches):
    norm = nn.BatchNorm1d(8)
    for rows in batches:
        norm(rows)
    return dict(norm.named_buffers())


@on_three_ranks
def test_batch_norm_sees_only_real_batches(rank):
    def poisoned_stream(lengths):
        for number, rows in enumerate(collsafe.together(stream(lengths))):
            yield poisoned(rows, number, lengths)

    model = train(fsdp(normed()), poisoned_stream(LENGTHS))
    torch.testing.assert_close(dict(model[0].named_buffers()), statistics_of(stream()))

    # DDP keeps the statistics of its first rank. Those of the first with data take their place.
    for lengths in (LENGTHS, WITH_AN_EMPTY_RANK):
        model = train(ddp(normed()), poisoned_stream(lengths))
        expected = statistics_of(real_items(number, lengths)[0] for number in range(4))
        torch.testing.assert_close(dict(model.module[0].named_buffers()), expected)


@on_three_ranks
@pytest.mark.parametrize("wrap", [ddp, pytest.param(fsdp, marks=needs_fsdp2_to_average)])
def test_a_model_that_is_hidden_from_the_garbage_collector(wrap, rank):
    models = [wrap(make_model(buffers=False)), fsdp(normed())]
    gc.freeze()
    for model in models:
        train(model, collsafe.together(stream()))
    assert_alike(models[0], alone())
    torch.testing.assert_close(dict(models[1][0].named_buffers()), statistics_of(stream()))


@on_three_ranks
def test_an_average_of_the_weights_goes_on_during_padding(rank):
    model = ddp(normed())
    optimizer = sgd(model)
    average = torch.optim.swa_utils.AveragedModel(model.module)
    for rows in collsafe.together(stream()):
        loss_of(model, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model.module)
    assert average.n_averaged == 4


def sync_batch_norm_on_the_host(monkeypatch):
    """torch has SyncBatchNorm's kernels only for GPUs. All else of it runs as it is."""

    def stats(rows, eps):
        return rows.mean(0), (rows.var(0, correction=0) + eps).rsqrt()

    def gather_stats(_, means, invstds, running_mean, running_var, momentum, eps, counts):
        total = counts.sum()
        shares = counts[:, None] / total
        mean = (shares * means).sum(0)
        variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def elemt(rows, weight, bias, mean, invstd, eps):
        return (rows - mean) * invstd * weight + bias

    def backward_reduce(gradient, rows, mean, invstd, *_):
        centred = (gradient * (rows - mean)).sum(0)
        return gradient.sum(0), centred, centred * invstd, gradient.sum(0)

    def backward_elemt(gradient, rows, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
        correction = (sum_dy + (rows - mean) * invstd**2 * sum_dy_xmu) / counts.sum()
        return (gradient - correction) * invstd * weight

    usual_name = torch._C._get_privateuse1_backend_name()

    def name_of_extra_device():
        is_for_batch_norm = sys._getframe(1).f_globals["__name__"].endswith("batchnorm")
        return "cpu" if is_for_batch_norm else usual_name

    for kernel in (stats, elemt, backward_reduce, backward_elemt):
        monkeypatch.setattr(torch, f"batch_norm_{kernel.__name__}", kernel)
    monkeypatch.setattr(torch, "batch_norm_gather_stats_with_counts", gather_stats)
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", name_of_extra_device)
    wrapper_class = nn.parallel.DistributedDataParallel
    monkeypatch.setattr(wrapper_class, "_passing_sync_batchnorm_handle", lambda *_: None)


@on_three_ranks
@pytest.mark.parametrize("wrap", [ddp, pytest.param(fsdp, marks=needs_fsdp2_to_average)])
def test_sync_batch_norm_has_the_statistics_of_the_real_batches(wrap, rank, monkeypatch):
    expected = normed()
    optimizer = sgd(expected)
    for number in range(4):
        batches = real_items(number)
        outputs = expected(torch.cat(batches)).split([len(rows) for rows in batches])
        torch.stack([output.square().mean() for output in outputs]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    inner = normed(nn.SyncBatchNorm)
    sync_batch_norm_on_the_host(monkeypatch)
    numbered = enumerate(collsafe.together(stream()))
    model = train(wrap(inner), (poisoned(rows, number) for number, rows in numbered))
    torch.testing.assert_close(dict(inner.named_buffers()), dict(expected.named_buffers()))
    assert_alike(model.eval(), expected.eval())
