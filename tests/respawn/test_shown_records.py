"""How ``collsafe report`` and ``collsafe status`` judge replacements, on records made by hand."""

import pytest

from collsafe.cli.status import jobs, text
from collsafe.cli.status.inquiry import Presence, Reading
from collsafe.cli.status.jobs import JobState
from tests.test_report import HOSTILE, START, line, report
from tests.test_status_files import note

CAVEAT = "its loader gives other batches"


def life(rank, began=0, ended=100, **fields):
    """The records of a process. One that is killed has no end."""
    common = {"rank": rank, "host": f"node{rank}", "ranks": [], "hosts": [], **fields}
    lines = line(kind="start", time=START + began, elapsed=began, **common)
    if ended is not None:
        lines += line(kind="exit", how="finished", time=START + ended, elapsed=ended, **common)
    return lines


def replacement(rank, at, seconds=2, **fields):
    return line(
        **{"kind": "replacement", "time": START + at, "elapsed": at, "seconds_lost": seconds}
        | {"rank": rank, "ranks": [rank], "hosts": [f"node{rank}"], "cause": "RankLostError"}
        | {"donor": 0, "deaths": 1, "caveats": []}
        | fields
    )


def test_ranks_that_are_replaced_at_once_cost_one_pause(tmp_path, capsys):
    (tmp_path / "z.jsonl").write_text(life(0) + life(3) + life(1, ended=None) + life(2, ended=None))
    (tmp_path / "a.jsonl").write_text(life(1, began=9) + replacement(1, at=10))
    (tmp_path / "b.jsonl").write_text(
        life(2, began=9) + replacement(2, at=10, seconds=3, caveats=[CAVEAT])
    )
    found = report(capsys, tmp_path, "--json")
    (job,) = found["jobs"]
    assert (job["outcome"], job["replacements"], job["steps_lost"]) == ("finished", 2, 0)
    assert job["seconds_replacing"] == found["seconds_lost"] == 3
    assert [cause["seconds_lost"] for cause in found["causes"]] == [3]
    assert job["caveats"] == [{"reason": CAVEAT, "ranks": [2]}]
    assert found["often_replaced"] == found["fatal_hosts"] == []

    told = report(capsys, tmp_path, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for sentence in (
        "After a replacement, job a may differ from an undisturbed run.",
        "Replaced: rank 1 on node1 once and rank 2 on node2 once. That took 3.0 s.",
        f"of rank 2 the run may differ from an undisturbed one, since {CAVEAT}.",
    ):
        assert sentence in told and sentence in page
    assert "replaced by a new process" in page and "<dd>rank 0</dd>" in page


@pytest.mark.parametrize("skips", [0, 400])
def test_a_rank_that_is_replaced_again_and_again_is_named(skips, tmp_path, capsys):
    lines = [life(rank) for rank in range(4)]
    lines += [replacement(2, at=10), replacement(2, at=20, deaths=3)]
    lines += [line(ranks=[number % 4], hosts=[f"node{number % 4}"]) for number in range(skips)]
    (tmp_path / "a.jsonl").write_text("".join(lines))
    assert report(capsys, tmp_path, "--json")["often_replaced"] == [
        {"rank": 2, "failures": 4, "of": 4},
        {"host": "node2", "failures": 4, "of": 4},
    ]
    told = report(capsys, tmp_path)
    assert "Rank 2 had 4 of the 4 replacements." in told and " failures." not in told


def test_a_finished_job_with_a_caveat_is_told_in_full_among_many(tmp_path, capsys):
    lines = [life(0, job=name, world_size=1) for name in "abcde"]
    (tmp_path / "a.jsonl").write_text("".join(lines) + replacement(0, 10, caveats=[CAVEAT]))
    told = report(capsys, tmp_path)
    assert "finished: 1 replacement, not exact" in told and CAVEAT in told


@pytest.mark.parametrize("bad", [HOSTILE, [HOSTILE, 1, None], {"a": 1}, -5, None])
def test_odd_fields_do_no_harm(bad, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(replacement(1, 10, caveats=bad, deaths=bad, donor=bad))
    assert report(capsys, tmp_path, "--json")["jobs"][0]["replacements"] == 1
    assert "\x1b" not in report(capsys, tmp_path, "--html", tmp_path / "page.html")
    assert "<script>" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("survivor", "presence", "state", "headline"),
    [
        ({"idle": 100}, Presence.ANSWERS, JobState.RUNNING, "Running at step 7: rank 1 is being"),
        ({"idle": 200}, Presence.ANSWERS, JobState.STUCK, "Stuck at step 7: rank 1 is being"),
        ({"error": "lost"}, Presence.ANSWERS, JobState.RUNNING, "Ending on an error"),
        ({}, Presence.STOPPED, JobState.STUCK, "Stuck, and no rank answers."),
        ({}, Presence.DEAD, JobState.KILLED, "Killed."),
    ],
)
def test_a_replacement_excuses_a_job_only_while_it_can_succeed(survivor, presence, state, headline):
    waiting = note(0, 2, waits=100, being_replaced=(1,), patience=130.0, **survivor)
    readings = {0: Reading(waiting, presence, 0.0), 1: Reading(note(1, 2), Presence.DEAD, 100)}
    job = jobs.judge(readings)
    assert job.state is state
    assert text.render(jobs.overview([job]), with_stacks=False)[0].text.startswith(headline)
