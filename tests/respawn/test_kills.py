"""A run in which ranks are killed at chosen places ends on the bits of an undisturbed one."""

import pytest

from tests.multiproc.support import write_script
from tests.respawn import jobs

# Each is RANK:INDEX:PLACE. An epoch has 7 batches, and an evaluation follows every fourth.
EVERY_PLACE = [
    "2:0:backward",
    "1:1:forward",
    "0:3:update",
    "1:5:updated",
    "0:6:tail",
    "2:7:evaluation0",
    "0:11:save",
    "1:12:before",
    "2:13:after",
    "1:20:after",
]
IN_WINDOWS = ["1:1:backward", "0:2:update", "2:4:after", "0:7:evaluation1", "1:8:forward"]
IN_WINDOWS += ["2:11:updated", "0:12:before", "1:14:backward", "2:18:tail"]


def check(tmp_path, kills, ranks=3, flags=(), **plan):
    """Returns the output. A skip changes the run, so the undisturbed one has those too."""
    skips = [kill for kill in kills if kill.endswith(":bad")]
    plain = jobs.train(tmp_path / "plain", ranks=ranks, kills=skips, **plan)
    assert plain.statuses == [0] * ranks, plain.output
    options = {"ranks": ranks, "kills": kills, **plan}
    disturbed = jobs.train(tmp_path / "disturbed", "--respawn", 50, *flags, **options)
    assert disturbed.statuses == [0] * ranks, disturbed.output
    assert jobs.fired(tmp_path / "disturbed") == set(kills)

    expected = jobs.outcome(tmp_path / "plain")
    assert expected["result 0", "size"] == ranks
    assert jobs.outcome(tmp_path / "disturbed") == expected, disturbed.output
    assert "may differ" not in disturbed.output
    assert "cannot help" not in disturbed.output
    return disturbed.output


def test_ddp_at_every_place(tmp_path):
    output = check(tmp_path, EVERY_PLACE)
    assert output.count("has been replaced") == len(EVERY_PLACE)
    assert jobs.outcome(tmp_path / "disturbed")["result 1", "indices"] == list(range(21))


CASES = {
    "accumulation": {"kills": IN_WINDOWS, "accumulate": 3},
    "accelerate": {"kills": IN_WINDOWS, "accumulate": 3, "stack": "accelerate"},
    "fsdp2": {"kills": EVERY_PLACE, "stack": "fsdp2", "ranks": 4},
    "fsdp2 with accumulation": {"kills": IN_WINDOWS, "stack": "fsdp2", "ranks": 4, "accumulate": 3},
    "two ranks and a spare": {
        "kills": [kill for kill in EVERY_PLACE if kill[0] != "2"],
        "ranks": 2,
        "flags": ["--spare"],
    },
    "two at once": {"kills": ["0:2:forward", "1:2:forward", "1:5:update", "2:5:update"]},
    "a scaler": {"kills": ["1:0:after", "0:1:backward", "2:8:tail", "1:13:after"], "scaler": True},
    "uneven data": {"kills": [*EVERY_PLACE, "2:19:forward", "0:13:backward"], "uneven": True},
    "uneven windows": {"kills": IN_WINDOWS, "uneven": True, "accumulate": 3},
    "workers": {"kills": ["1:2:forward", "0:9:tail", "2:14:backward"], "workers": 1},
    "lasting workers": {"kills": ["1:9:forward", "0:16:tail"], "workers": 1, "persistent": True},
    "a loader with a state": {
        "kills": ["1:2:forward", "0:7:tail", "2:13:backward", "1:14:before"],
        "resumable": True,
    },
    "a large average": {"kills": ["1:2:forward", "0:3:update", "2:7:save"], "average": True},
    "two optimizers": {"kills": ["1:2:between", "0:4:update", "2:6:tail"], "two_optimizers": True},
    "retries and skips": {
        "kills": [
            *("1:2:backward:oom", "0:2:update", "2:4:backward:bad", "1:5:forward"),
            *("0:7:backward:oom", "2:7:after", "1:10:backward:bad", "0:10:after"),
        ],
        "accumulate": 3,
    },
}


@pytest.mark.sampled(keep=2)
@pytest.mark.parametrize("case", CASES)
def test_a_kind_of_loop(tmp_path, case):
    check(tmp_path, **CASES[case])


@pytest.mark.simulated
def test_the_simulated_device(tmp_path):
    check(
        tmp_path, ["1:1:backward", "0:3:update", "1:7:evaluation0"], ranks=2, device="sim", epochs=2
    )


@pytest.mark.simulated
def test_a_death_before_the_first_operation_on_a_devices_new_connections(tmp_path):
    kills = ["1:1:backward", "2:1:copy:late", "1:4:backward", "2:4:met:late"]
    check(tmp_path, kills, device="sim", epochs=1)


CROSSED = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    groups = [dist.new_group(), dist.new_group()]
    if dist.get_rank():
        groups.reverse()
    tensors = [torch.ones(1), torch.ones(1)]
    pairs = zip(tensors, groups)
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in pairs]
    for work in works:
        work.wait()
    sys.stdout.write(f"sums {[int(tensor) for tensor in tensors]}")
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_asynchronous_collectives_in_crossed_order_do_not_hang(tmp_path):
    script = write_script(tmp_path, CROSSED)
    with jobs.Job(tmp_path, "--respawn", 1, script, ranks=2) as job:
        ended = job.wait(60)
    assert ended.statuses == [0, 0], ended.output
    assert ended.output.count("sums [2, 2]") == 2
