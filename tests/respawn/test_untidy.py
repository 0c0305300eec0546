"""A script with common habits ends on the undisturbed bits, or is told why it may not."""

import json

import pytest

from tests.respawn import jobs

SCRIPT = jobs.TRAINEE.with_name("untidy.py")
IN_STEPS = "1:1:forward 0:3:updated 1:5:updated 0:8:forward"


def run(folder, habits, kills="", ranks=2, flags=()):
    folder.mkdir()
    flags = (*flags, "--respawn", 20) if kills else flags
    with jobs.Job(folder, *flags, SCRIPT, folder, habits, kills, ranks=ranks) as job:
        ended = job.wait()
    assert jobs.fired(folder) == set(kills.split()), ended.output
    return ended


EXACT = {
    "values from before the update": {
        "habits": "numbers plateau async average large evaluate checks views zero_first catch",
        "kills": "0:3:updated 1:7:evaluation 1:9:caught",
    },
    "options of DDP and of the optimizer": {
        "habits": "tqdm autocast clip views channels_last tied fused checkpointing fp16 continue "
        "break agree_raise zero_first",
        "kills": IN_STEPS,
    },
    "collectives around the step": {
        "habits": "no_sync unused foreach evaluate inference together objects subgroup rescue",
        "kills": "1:1:forward 0:3:gathered 1:7:subgroup 2:9:forward 0:11:evaluation",
        "ranks": 3,
        "flags": ["--strict"],
    },
    "a distributed checkpoint": {
        "habits": "norm_by_hand dcp evaluate",
        "kills": "1:1:updated 1:3:saved 0:7:saved",
    },
    "a compiled model": {"habits": "compile", "kills": "1:3:updated 0:6:forward"},
}


@pytest.mark.parametrize(
    "case",
    [*list(EXACT)[:1], *(pytest.param(case, marks=pytest.mark.slow) for case in list(EXACT)[1:])],
)
def test_the_run_is_exact(tmp_path, case):
    plain = run(tmp_path / "plain", **{**EXACT[case], "kills": ""})
    assert not any(plain.statuses), plain.output
    disturbed = run(tmp_path / "disturbed", **EXACT[case])
    assert not any(disturbed.statuses), disturbed.output

    expected = jobs.outcome(tmp_path / "plain")
    assert expected["result 0", "size"] == len(plain.statuses)
    assert jobs.outcome(tmp_path / "disturbed") == expected, disturbed.output
    assert "may differ" not in disturbed.output


def test_what_cannot_be_had_is_named(tmp_path):
    ended = run(tmp_path / "job", "late_gradients late_output queue", "1:3:updated")
    assert ended.statuses == [0, 0], ended.output
    assert "it has got the large buffers from a rank on which the values are" in ended.output
    assert "the step has read wide after its update" in ended.output
    assert "the step has read gradients after its update" in ended.output


def test_a_newcomer_that_drifts_ends_the_job_with_its_reason(tmp_path):
    ended = run(tmp_path / "job", "own_counter", "1:5:forward")
    assert all(ended.statuses), ended.output
    survivors_lines = [line for line in ended.output.splitlines() if line.startswith("[rank0]")]
    assert "its weights have come apart" in "\n".join(survivors_lines), ended.output
    assert not jobs.outcome(tmp_path / "job")


@pytest.mark.slow
def test_replacements_leave_no_thread_or_socket_behind(tmp_path):
    kills = " ".join(f"1:{index}:{('forward', 'updated')[index % 2]}" for index in range(11))
    ended = run(tmp_path / "job", "census", kills)
    assert ended.statuses == [0, 0], ended.output
    counts = [json.loads((tmp_path / "job" / f"census {index}").read_text()) for index in range(12)]
    for series in zip(*counts, strict=True):
        # What a generation has held is freed a moment after its end.
        assert min(series[8:]) <= max(series[1:4]), series
