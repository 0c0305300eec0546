"""Ranks are killed from outside at seeded, random moments. Each run ends on the undisturbed bits.

``COLLSAFE_TEST_KILLS`` is the number of kills in all, and ``COLLSAFE_TEST_SOAK_SEED`` their seed.
"""

import contextlib
import os
import random
import signal
import time

import pytest

from tests.respawn import jobs

KILLS = int(os.environ.get("COLLSAFE_TEST_KILLS", 0))
SEED = os.environ.get("COLLSAFE_TEST_SOAK_SEED", "0")
BATCHES_PER_EPOCH = 7
BATCHES_PER_KILL = 3
SPARE_EPOCHS = 3
"""No rank is killed in the last ones, since a death after the loop ends the job."""
POLL_SECONDS = 0.002
HANG_SECONDS = 120

LOOPS = {
    "ddp": {"ranks": 3},
    "ddp on 4 with accumulation": {"ranks": 4, "accumulate": 3},
    "a scaler and uneven data": {"ranks": 3, "scaler": True, "uneven": True},
    "accelerate": {"ranks": 3, "stack": "accelerate", "accumulate": 2},
    "fsdp2 on 4": {"ranks": 4, "stack": "fsdp2"},
}


def progress(folder, rank):
    """The id of the rank's latest process that has begun a step, and that step's index."""
    with contextlib.suppress(OSError, ValueError):  # It may be in the midst of writing.
        pid, index = map(int, (folder / f"pid {rank}").read_text().split())
        return pid, index
    return None, -1


def kill_at_random(job, folder, ranks, count, last_index, draws, may_overlap):
    """Returns how many ranks were killed."""
    killed = set()
    due_index = 1
    seconds_per_step = 0.02
    deadline = time.monotonic() + HANG_SECONDS
    while len(killed) < count and job.is_running:
        pids, indices = zip(*(progress(folder, rank) for rank in range(ranks)), strict=True)
        if max(indices) >= last_index:
            break
        if min(indices) < due_index or not killed.isdisjoint(pids) or None in pids:
            assert time.monotonic() < deadline, f"The job hangs.\n{job.output[-8000:]}"
            time.sleep(POLL_SECONDS)
            continue
        victims = draws.sample(range(ranks), 2 if may_overlap and draws.random() < 0.15 else 1)
        for number, rank in enumerate(victims):
            # The second dies at once, or during the replacement of the first.
            longest = draws.choice([0, 1.0]) if number else 2 * seconds_per_step
            time.sleep(draws.uniform(0, longest))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[rank], signal.SIGKILL)
                killed.add(pids[rank])
        due_index = max(indices) + 2
        deadline = time.monotonic() + HANG_SECONDS
    return len(killed)


def check(tmp_path, name, count, ranks, flags=(), **plan):
    epochs = count * BATCHES_PER_KILL // BATCHES_PER_EPOCH + 1 + SPARE_EPOCHS
    plan |= {"ranks": ranks, "epochs": epochs}
    plain = jobs.train(tmp_path / "plain", **plan)
    assert plain.statuses == [0] * ranks, plain.output

    folder = tmp_path / "disturbed"
    draws = random.Random(f"{SEED} {name}")
    last_index = (epochs - 1) * BATCHES_PER_EPOCH
    # Under FSDP2, two ranks may hold the only copies of a shard.
    may_overlap = ranks > 2 and plan.get("stack") != "fsdp2"
    with jobs.start_trainee(folder, "--respawn", 2 * count, *flags, **plan) as job:
        killed = kill_at_random(job, folder, ranks, count, last_index, draws, may_overlap)
        ended = job.wait()

    print(f"{killed} kills")
    assert ended.statuses == [0] * ranks, ended.output[-8000:]
    assert killed > count // 2
    assert ended.output.count("has been replaced") > count // 2
    expected = jobs.outcome(tmp_path / "plain")
    assert expected["result 0", "size"] == ranks
    assert jobs.outcome(folder) == expected
    assert "may differ" not in ended.output


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("loop", LOOPS)
def test_on_gloo(tmp_path, loop, half):
    check(tmp_path, f"{loop} {half}", KILLS // (2 * len(LOOPS)) or 6, **LOOPS[loop])


@pytest.mark.slow
@pytest.mark.simulated
def test_on_the_simulated_device(tmp_path):
    check(tmp_path, "sim", KILLS // 20 or 6, ranks=3, device="sim", accumulate=2)
