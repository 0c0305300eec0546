"""``check_spike`` in one process: its rule, its histories and its arguments."""

import io
import math
import random

import numpy as np
import pytest
import torch

import collsafe
from collsafe import SpikeError, check_spike

NOTHING = {"histories": "[]"}


@pytest.fixture(autouse=True)
def no_history():
    check_spike.load_state_dict(NOTHING)
    yield
    check_spike.load_state_dict(NOTHING)


def noisy(count, level=2.0, noise=0.1):
    draws = random.Random(0)
    return [draws.gauss(level, noise) for _ in range(count)]


def spikes_among(values):
    found = []
    for index, value in enumerate(values):
        try:
            check_spike(loss=value)
        except SpikeError:
            found.append(index)
    return found


def skips_among(values, target=None, **options):
    found = []
    for index, value in enumerate(values):
        with collsafe.agreed(target, skip=SpikeError, **options) as step:
            check_spike(loss=value)
        if step.skipped:
            found.append(index)
    return found


@pytest.mark.parametrize(
    ("history", "sound", "spike"),
    [
        (noisy(50), 3.0, 20.0),
        (noisy(50, 2e-9, 1e-10), 3e-9, 2e-8),
        (noisy(50, -5.0), -4.0, 50.0),
        (noisy(50, 0.0), 0.5, 5.0),
        ([0.693] * 50, 0.8, 6.93),
        ([0.0, 0.0, 0.0, 1.0] * 20, 2.0, 10.0),
        ([2.0, 1e6, *noisy(10)], 3.0, 20.0),
    ],
    ids=["plain", "tiny", "negative", "around 0", "constant", "mostly 0", "wild start"],
)
def test_the_rule_suits_any_sign_and_scale(history, sound, spike):
    assert spikes_among([*history, spike, sound, -abs(spike)]) == [len(history)]


def test_a_hard_batch_is_no_spike_to_a_loss_that_has_converged():
    converged = [min(math.exp(value), 0.6) for value in noisy(300, -7.0, 2.0)]
    assert spikes_among([*noisy(20, 0.7, 0.02), *converged, 0.6, 7.0]) == [321]


def test_the_first_gradient_after_many_zeros_is_no_spike():
    assert spikes_among([0.0] * 50 + [1.0]) == []


def test_the_error_says_what_is_high():
    spikes_among([2.0] * 10)
    with pytest.raises(SpikeError) as caught:
        check_spike(other=1e9, loss=torch.tensor([25.0], requires_grad=True))
    assert caught.value.ranks == [0]
    assert str(caught.value) == (
        "on rank 0, loss is 25, far above its recent median of 2. Up to 6 would have passed"
    )


@pytest.mark.parametrize("run", [spikes_among, skips_among])
def test_a_rise_is_the_new_normal_after_five_steps(run, caplog):
    values = [*noisy(30), *noisy(30, 40.0), 400.0]
    assert run(values) == [30, 31, 32, 33, 34, 60]
    assert caplog.text.count("the new normal") == 1


@pytest.mark.parametrize("run", [spikes_among, skips_among])
def test_lone_spikes_never_become_normal(run):
    values = [*noisy(19), 40.0] * 12
    assert run(values) == list(range(19, 240, 20))


def test_a_lone_spike_leaves_no_mark():
    skips_among([*noisy(20), 40.0])
    with collsafe.agreed(skip=KeyError):
        check_spike(loss=3.0)
        raise KeyError
    assert f'"values": {noisy(20)}' in check_spike.state_dict()["histories"]


@pytest.mark.parametrize(("period", "cost"), [(2, 5), (7, 12)])
def test_new_data_in_some_of_the_batches_is_not_starved(period, cost):
    mixed = [40.0, *noisy(period - 1)] * 60
    assert len(skips_among([*noisy(30), *mixed])) == cost


def test_growth_without_end_does_not_starve_the_run():
    assert len(skips_among([*noisy(20), *(4.0**power for power in range(2, 62))])) <= 20


def test_a_rise_stays_within_a_low_max_skips():
    assert skips_among([*noisy(20), *noisy(20, 40.0)], max_skips=2) == [20, 21]


def test_a_retry_is_no_further_step_of_a_rise():
    runs = []
    for value in [*noisy(20), *noisy(8, 40.0)]:
        runs.append(0)
        for attempt in collsafe.attempts(retry=SpikeError, skip=SpikeError):
            with attempt:
                runs[-1] += 1
                check_spike(loss=value)
    assert [count > 1 for count in runs[20:]] == [True] * 5 + [False] * 3


@pytest.mark.parametrize("inner", [collsafe.agree_raise, collsafe.agreed])
def test_nested_blocks_count_a_spike_once(inner):
    skipped = 0
    for value in [*noisy(20), *noisy(8, 40.0)]:
        with collsafe.agreed(skip=SpikeError) as step, inner():
            check_spike(loss=value)
        skipped += step.skipped
    assert skipped == 5


def test_a_spike_that_is_caught_inside_a_long_block_counts():
    with collsafe.agreed():
        assert spikes_among([*noisy(20), *noisy(8, 40.0)]) == [20, 21, 22, 23, 24]


def test_a_spike_in_each_long_window_does_not_starve_the_run():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    skipped = 0
    for window in range(30):
        for index in range(12):
            with collsafe.agreed(model, skip=SpikeError) as step:
                model(torch.ones(1)).backward()
                check_spike(loss=40.0 if window and index == 11 else 2.0)
                if index == 11:
                    optimizer.step()
                    optimizer.zero_grad()
            skipped += step.skipped
    assert skipped == 5 and not step.skipped


def test_each_target_has_its_histories_and_they_survive_a_resume():
    def run(models, low, high):
        return skips_among(low, models[0]), skips_among(high, models[1])

    earlier = [torch.nn.Linear(1, 1) for _ in range(2)]
    assert run(earlier, noisy(20), noisy(20, 200.0)) == ([], [])
    file = io.BytesIO()
    torch.save(check_spike.state_dict(), file)
    file.seek(0)

    check_spike.load_state_dict(torch.load(file, weights_only=True))
    resumed = [torch.nn.Linear(1, 1) for _ in range(2)]
    assert run(resumed, [200.0, 2.0], [200.0, 2000.0]) == ([0], [1])


def test_the_kinds_of_value():
    for value in noisy(10):
        check_spike({"a": [np.float32(value)], "b": None}, count=3, half=torch.tensor(value).half())
    check_spike({"a": [math.inf]}, half=torch.tensor(math.nan))
    with pytest.raises(SpikeError, match=r"the value\['a'\]\[0\] is 50"):
        check_spike({"a": [np.array([50])]})


@pytest.mark.parametrize(
    ("value", "text"),
    [(torch.ones(2, 3), r"shape \(2, 3\). Give its mean"), ("1.5", "is a str"), (1j, "complex")],
)
def test_bad_values(value, text):
    with pytest.raises(TypeError, match=text):
        check_spike(loss=value)


@pytest.mark.parametrize("state", [None, {}, {"histories": "[1]"}, {"histories": '[{"format":2}]'}])
def test_a_bad_state(state):
    with pytest.raises(ValueError, match=r"takes what check_spike\.state_dict"):
        check_spike.load_state_dict(state)
