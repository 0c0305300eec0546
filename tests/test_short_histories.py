"""The rule for spikes in the first steps of a run."""

import random

from collsafe._recovery.spikes.history import History


def test_a_loss_with_a_long_tail_gives_hardly_a_false_alarm_at_first():
    draws = random.Random(0)
    alarms = 0
    for _ in range(1000):
        # The squared error of a regression with one sample in a batch.
        *earlier, latest = (draws.gauss(0, 1) ** 2 for _ in range(11))
        alarms += latest > History(tuple(earlier)).normal().ceiling
    assert alarms <= 1


def test_ten_times_a_falling_loss_is_a_spike_from_the_start():
    assert History(tuple(5 - step / 10 for step in range(10))).normal().ceiling < 40
