"""``collsafe report``."""

import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed as dist

import collsafe
from collsafe.cli import _units, main
from collsafe.testing import launch

from .multiproc.support import ddp, run

START = 1.8e9
SAMPLE = Path(__file__).parent / "journal_v1"
"""Every later release must read it. It is never changed."""
HOSTILE = (
    "</pre><script>document.title='x'</script><img src=//example.invalid> \x1b[2J\u202e\ud800"
    + "w" * 300
)


def line(**fields):
    record = {
        "collsafe": 1,
        "kind": "skip",
        "time": START,
        "job": "a",
        "world_size": 4,
        "steps": 100,
        "elapsed": 50,
    }
    return (
        json.dumps(
            record
            | {"ranks": [1], "hosts": ["h"], "cause": "KeyError", "seconds_lost": 0.5}
            | fields
        )
        + "\n"
    )


def report(capsys, *arguments, status=0):
    assert main(["report", *map(str, arguments)]) == status
    out, err = capsys.readouterr()
    return json.loads(out) if "--json" in arguments else out + err


def test_the_sample_of_format_1_is_read_whole(capsys):
    found = report(capsys, SAMPLE, "--json")
    assert (found["unusable_lines"], found["newer_records"], found["steps_lost"]) == (0, 0, 2)
    assert found["kinds"] == {"retry": 7, "skip": 2, "wait": 1, "lost": 1, "rescue": 1}
    (job,) = found["jobs"]
    assert (job["ended_by"]["cause"], job["ended_by"]["ranks"], job["ended_by"]["step"]) == (
        "RankLostError",
        [3],
        180,
    )
    assert found["failing"] == [{"rank": 2, "failures": 7, "of": 10}]
    assert next(each for each in found["causes"] if each["cause"] == "OutOfMemoryError")["shapes"]
    text = report(capsys, SAMPLE)
    assert (
        "in step 180, by rank 3: RankLostError: lost rank 3" in text
        and "Lost: 2 of 181 steps (1.1%)" in text
    )


def test_it_needs_no_torch():
    code = (
        "import sys, collsafe.cli; sys.modules['torch'] = None; "
        "sys.exit(collsafe.cli.main(sys.argv[1:]))"
    )
    result = run("-c", code, "report", SAMPLE, "--html", "/dev/null")
    assert (result.returncode, result.stderr) == (0, "")


def test_lines_that_cannot_be_used_are_counted(tmp_path, capsys):
    bad = [
        line()[:40] + "\n",
        "[1]\n",
        "{}\n",
        "[" * 10**5 + "\n",
        line(message="x" * (3 << 20)),
        "plain text\n",
    ]
    bad += [
        line(**{key: value})
        for key, value in [("ranks", "1"), ("time", 1e99), ("elapsed", float("nan")), ("job", 1)]
    ]
    text = (
        "\ufeff"
        + line(more="a later field")
        + "\n \n"
        + "".join(bad)
        + line().replace("\n", "\r\n")
        + line()[:-1]
    )
    (tmp_path / "a.jsonl").write_bytes(text.encode() + b"\n\xff\x00\xfe\n" + line()[:-9].encode())
    found = report(capsys, tmp_path, "--json")
    assert (found["incidents"], found["unusable_lines"]) == (3, len(bad) + 2)
    assert f"{len(bad) + 2} lines could not be used." in report(capsys, tmp_path)


def test_an_empty_folder_a_missing_one_and_a_newer_format(tmp_path, capsys):
    text = report(capsys, tmp_path, "--html", tmp_path / "page.html", status=1)
    assert "nothing is known of any job" in text and "healthy run" not in text
    assert "nothing is known of any job" in (tmp_path / "page.html").read_text()
    assert report(capsys, tmp_path / "none", status=1).endswith("none: No such file or directory\n")
    (tmp_path / "a.jsonl").write_text(line(collsafe=2))
    assert (
        report(capsys, tmp_path, status=1)
        == "1 record in a newer format could not be read. Upgrade collsafe.\n"
    )


def test_only_ranks_and_hosts_beyond_chance_are_named(tmp_path, capsys):
    def failing(ranks):
        lines = (line(ranks=[each], hosts=[f"h{each // 8}"], world_size=64) for each in ranks)
        (tmp_path / "a.jsonl").write_text("".join(lines))
        return [
            (each.get("rank"), each.get("host"))
            for each in report(capsys, tmp_path, "--json")["failing"]
        ]

    even = random.Random(0).choices(range(64), k=500)
    assert failing(even) == failing([5]) == []
    assert failing(even + [9] * 100) == [(9, None), (None, "h1")]


@pytest.fixture
def large(tmp_path):
    generator = random.Random(0)
    with (tmp_path / "a.jsonl").open("w") as file:
        for number in range(3000):
            kind, rank = generator.choice(["skip", "retry", "wait"]), generator.randrange(1024)
            file.write(
                line(
                    kind=kind,
                    time=1.8e9 + number,
                    ranks=[rank],
                    world_size=1024,
                    message=f"no key {number}",
                )
            )
        texts = dict.fromkeys(("job", "cause", "message", "traceback", "kind"), HOSTILE)
        file.write(
            line(**texts, hosts=[HOSTILE], shapes={HOSTILE: HOSTILE}, ended=True, seconds_lost=1e6)
        )
    return tmp_path


def test_text_stays_text_in_the_terminal(large, capsys):
    text = report(capsys, large)
    assert "\\x1b[2J\\u202e\\ud800" in text and all(
        each.isprintable() for each in text.splitlines()
    )
    assert len(text.splitlines()) < 40


# The files


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))


def test_copies_links_and_compressed_files_count_once(tmp_path, capsys):
    lines = [line(time=START + number) for number in range(4)]
    logs = tmp_path / "logs"
    write(logs / "a-backup" / "a.jsonl", *lines[:2])
    write(tmp_path / "elsewhere" / "a.jsonl", *lines[:3])
    (logs / "link").symlink_to(tmp_path / "elsewhere")
    (logs / "circle").symlink_to(logs)
    assert report(capsys, logs, "--json")["incidents"] == 3
    (logs / "z.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    found = report(capsys, logs, "--json")
    assert (found["incidents"], found["unread"]) == (4, [])


def test_what_was_not_read_is_named(tmp_path, capsys):
    write(tmp_path / "a.jsonl", line())
    write(tmp_path / "data.jsonl", '{"text": "a"}\n' * 500)
    write(tmp_path / "b.jsonl.gz", "no gzip")
    write(tmp_path / "old.tar", "")
    (tmp_path / "gone").symlink_to(tmp_path / "nowhere")
    found = report(capsys, tmp_path, "--json")
    names = {Path(unread["path"]).name for unread in found["unread"]}
    assert (names, found["unusable_lines"]) == ({"data.jsonl", "b.jsonl.gz", "old.tar", "gone"}, 0)
    assert report(capsys, tmp_path).splitlines()[1].startswith("Not read: ")


@pytest.mark.parametrize("name", ["a.jsonl", "renamed.log", "link.html"])
def test_the_page_never_replaces_a_journal(name, tmp_path, capsys):
    write(tmp_path / "a.jsonl", line())
    write(tmp_path / "renamed.log", line())
    (tmp_path / "link.html").symlink_to(tmp_path / "a.jsonl")
    assert "a journal's file" in report(capsys, tmp_path, "--html", tmp_path / name, status=1)
    assert (tmp_path / name).read_text() == line()


def test_a_closed_pipe_is_no_error(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "collsafe", "report", SAMPLE, "--html", tmp_path / "a.html"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, timeout=100)
    os.close(write_end)
    assert (result.returncode, result.stderr, (tmp_path / "a.html").exists()) == (0, b"", True)


def test_memory_hardly_grows_with_the_incidents(tmp_path, capsys):
    def peak(count):
        write(tmp_path / "a.jsonl", *(line(time=START + number) for number in range(count)))
        tracemalloc.start()
        try:
            report(capsys, tmp_path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3100) - peak(100) < 3000 * 30


def test_a_kind_from_a_later_release_is_shown(tmp_path, capsys):
    later = line(kind="quake", cause="", message="the rack shook", path=[1], kept_in="/kept/7")
    write(tmp_path / "a.jsonl", later, line(kind="exit", how="ascended", cause=""))
    found = report(capsys, tmp_path, "--json", "--html", tmp_path / "page.html")
    assert (found["kinds"], found["unusable_lines"], found["failing"]) == ({"quake": 1}, 0, [])
    assert found["jobs"][0]["outcome"] == "exited"
    assert "the rack shook" in report(capsys, tmp_path)
    assert "/kept/7" in (tmp_path / "page.html").read_text()


# Ends


def life(job, hosts, how="finished", silent=(), **fields):
    """The first and last lines of a job that has one rank on each host."""
    for rank, host in enumerate(hosts):
        own = {"job": job, "world_size": len(hosts), "rank": rank, "host": host, "cause": ""}
        own |= {"ranks": [], "hosts": [], "seconds_lost": 0}
        yield line(kind="start", time=START - 50, elapsed=0, **own)
        if rank not in silent:
            yield line(kind="exit", how=how, **own | {"time": START + 1} | fields)


def only_job(tmp_path, capsys, *lines):
    write(tmp_path / "a.jsonl", *lines)
    (job,) = report(capsys, tmp_path, "--json")["jobs"]
    return job


def test_a_rank_that_the_jobs_signal_has_ended_first_is_not_lost(tmp_path, capsys):
    lost = line(kind="lost", cause="RankLostError", ended=True, time=START + 1.1)
    job = only_job(tmp_path, capsys, *life("a", "gh", "signal", cause="SIGTERM"), lost)
    assert (job["outcome"], job["ended_by"]["ranks"]) == ("terminated", [])

    late_signal = life("a", "gh", "signal", cause="SIGTERM", time=START + 30)
    assert only_job(tmp_path, capsys, *late_signal, lost)["outcome"] == "failed"


def test_a_failure_counts_though_a_clock_is_far_ahead(tmp_path, capsys):
    error = line(kind="error", ended=True, rank=0)
    ahead = {"rank": 1, "world_size": 2, "ranks": [], "hosts": []}
    lines = [
        *life("a", "g", "error", cause="KeyError"),
        line(kind="start", time=START + 100, **ahead),
        line(kind="exit", time=START + 150, how="finished", **ahead),
    ]
    assert only_job(tmp_path, capsys, *lines, error)["outcome"] == "failed"


def test_ranks_without_records_are_told_of(tmp_path, capsys):
    write(tmp_path / "a.jsonl", *life("a", "gg", world_size=8))
    assert "6 of its 8 ranks left no records here" in report(capsys, tmp_path)


def test_a_rank_with_no_last_record_is_named(tmp_path, capsys):
    job = only_job(tmp_path, capsys, *life("a", "fgh", "signal", silent=[2], cause="SIGTERM"))
    assert (job["outcome"], job["silent_ranks"], job["silent_hosts"]) == ("terminated", [2], ["h"])


@pytest.mark.parametrize(("age", "outcome"), [(60, "unknown"), (2 * 3600, "killed")])
def test_a_job_on_other_hosts_is_killed_only_after_a_long_silence(
    age, outcome, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(time, "time", lambda: START + age)
    assert only_job(tmp_path, capsys, *life("a", "gh", silent=[0, 1]))["outcome"] == outcome


@pytest.mark.parametrize(
    ("message", "saved", "path"),
    [
        ("Rank 0 saved the state after 2 updates in /a b/rescued-1.", "saved", "/a b/rescued-1"),
        ("All ranks saved out/checkpoint-7.", "saved", "out/checkpoint-7"),
        ("The rescue's save failed on rank 0 with OSError: Rank 0 saved x.", "failed", ""),
        ("Nothing was saved, since no rank is intact.", "nothing saved", ""),
    ],
)
def test_sigterm_under_rescue_as_0_2_0_has_recorded_it(message, saved, path, tmp_path, capsys):
    exit_request = line(kind="error", cause="SystemExit", message="143", ranks=[0])
    job = only_job(tmp_path, capsys, exit_request, line(kind="rescue", message=message))
    assert (job["outcome"], job["ended_by"]["ranks"]) == ("terminated", [])
    assert (job["rescue"]["saved"], job["rescue"]["path"]) == (saved, path)
    assert ("could not be saved" in report(capsys, tmp_path)) == (saved != "saved")


def test_why_the_job_could_not_go_on_is_told_with_a_zone_and_the_trainers_step(tmp_path, capsys):
    fields = {"problem": "rank 1 failed during the update", "step": 6, "trainer_step": 7}
    memory = {"allocated": 71 << 30}
    write(tmp_path / "a.jsonl", line(kind="error", ended=True, memory=memory, **fields))
    text = report(capsys, tmp_path)
    assert "during the update" in text and "allocated 71 GiB" in text
    assert re.search(r"\d\d:\d\d:\d\d \S+, in the trainer's step 7, by rank 1", text)


# Costs and suspects


def totals(*seconds_waiting):
    for rank, waiting in enumerate(seconds_waiting):
        yield line(kind="totals", rank=rank, waiting=waiting, ranks=[], seconds_lost=0)


def wait(rank, seconds, at, writer=0):
    fields = {"cause": "a long wait", "message": f"waited for rank {rank}", "rank": writer}
    return line(kind="wait", ranks=[rank], seconds_lost=seconds, time=START + at, **fields)


@pytest.mark.parametrize(
    ("lines", "by_rank"),
    [
        ([wait(1, 1, at=0), wait(2, 11, at=20)], {1: 1, 2: 11}),
        ([wait(2, 10, at=0), wait(2, 20, at=10, writer=3)], {2: 20}),
        ([wait(2, 1, at=0), *totals(12, 12, 1, 12)], {2: 11}),
        ([*totals(30, 30, 0, 0)], {2: 30, 3: 30}),
        ([*totals(40, 0, 0, 0)], {}),
    ],
    ids=["two ranks", "two writers", "short waits", "a slow host", "one idle rank"],
)
def test_waits_cost_what_the_lines_below_say(lines, by_rank, tmp_path, capsys):
    write(tmp_path / "a.jsonl", *lines)
    found = report(capsys, tmp_path, "--json")
    costs = Counter()
    for cause in found["causes"]:
        costs.update(dict.fromkeys(cause["ranks"], cause["seconds_lost"]))
    assert costs == by_rank
    assert found["seconds_lost"] == sum(cause["seconds_lost"] for cause in found["causes"])
    assert all(by_rank[slow["rank"]] == slow["seconds"] for slow in found["waited_for"])


def test_no_rank_is_accused_for_being_in_every_job(tmp_path, capsys):
    small = [line(job="s", world_size=2, ranks=[number % 2]) for number in range(40)]
    large = [line(job="l", world_size=64, ranks=[number + 8]) for number in range(4)]
    write(tmp_path / "a.jsonl", *small, *large)
    assert report(capsys, tmp_path, "--json")["failing"] == []


def night(folder, kind="lost", cause="RankLostError"):
    """Twenty jobs on four of sixteen hosts each. Six end on node7, and one on another host."""
    for number in range(20):
        job = f"job{number}"
        hosts = [f"node{8 + (number + rank) % 15}" for rank in range(4)]
        if number > 6:
            write(folder / f"{job}.jsonl", *life(job, hosts))
            continue
        if number:
            hosts[1] = "node7"
        end = line(kind=kind, job=job, cause=cause, hosts=hosts[1:2], ended=True)
        save = line(kind="rescue", job=job, hosts=[], saved="saved", path=f"/data/{job}/rescued-1")
        write(folder / f"{job}.jsonl", *life(job, hosts, "error", silent=[1]), end, save)
    return folder


def test_the_first_lines_tell_of_each_job_and_of_the_host(tmp_path, capsys):
    first_lines = report(capsys, night(tmp_path)).splitlines()[:30]
    assert first_lines[:2] == [
        "20 jobs: 7 failed, 13 finished.",
        "Take out node7: it ended 6 of the 6 jobs that it ran.",
    ]
    rows = [row for row in first_lines if row.startswith("job")]
    assert len(rows) == 20 and all("failed: " in row and "/rescued-1" in row for row in rows[:7])


def test_no_host_is_blamed_for_the_programs_error(tmp_path, capsys):
    assert "Take out" not in report(capsys, night(tmp_path, "error", "KeyError"))


@pytest.mark.parametrize(
    ("hosts", "ranks", "message", "is_taken_out"),
    [
        ("efgh", [2] * 5, "the process is gone", False),  # It may be that rank's data.
        ("efgh", [2] * 5, "CUDA error: an illegal memory access was encountered", False),
        ("efgh", [2] * 5, "CUDA error: uncorrectable ECC error encountered", True),
        ("gggg", [0, 1, 2, 3, 1], "the process is gone", False),  # It has run nowhere else.
        ("efgg", [2, 3, 2, 3, 2], "the process is gone", True),
    ],
)
def test_restarts_in_one_place_do_not_tell_the_host_from_the_program(
    hosts, ranks, message, is_taken_out, tmp_path, capsys
):
    for number, rank in enumerate(ranks):
        job = f"a.{number}"
        end = line(kind="lost", job=job, ranks=[rank], hosts=["g"], message=message, ended=True)
        write(tmp_path / f"{job}.jsonl", *life(job, hosts, "error", silent=[rank]), end)
    for host in "uvwxyz":
        other = line(kind="start", job=host, host=host, hosts=[], program="other.py")
        write(tmp_path / f"{host}.jsonl", other)
    assert ("Take out g:" in report(capsys, tmp_path)) == is_taken_out


def test_warnings_are_listed_and_are_no_failures(tmp_path, capsys):
    finding = line(kind="finding", cause="same data", message="all ranks have the same batch")
    write(tmp_path / "a.jsonl", *life("a", "gh"), finding)
    text = report(capsys, tmp_path)
    assert "Warning: all ranks have the same batch." in text and "No incidents" in text


def test_each_place_of_failure_keeps_its_traceback(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLLSAFE_JOURNAL", str(tmp_path))

    def attention():
        raise KeyError

    def vision_tower():
        raise KeyError

    def train():
        for layer in [attention] * 12 + [vision_tower]:
            with collsafe.agreed(skip=KeyError, max_skips=20):
                layer()

    launch(train, 2).values()
    (cause,) = report(capsys, tmp_path, "--json")["causes"]
    first, second = cause["places"]
    assert (first["count"], second["count"]) == (12, 1)
    assert "in attention" in first["traceback"] and "in vision_tower" in second["traceback"]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0, "0 s"), (0.04, "40 ms"), (90, "90 s"), (3599, "1 h"), (43_200, "12 h"), (3e5, "3 d 11 h")],
)
def test_durations_are_as_people_read_them(seconds, words):
    assert _units.duration(seconds) == words


# The page


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("it needs chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=quiet) as browser,
    ):
        yield browser


@pytest.fixture
def show(browser, tmp_path, capsys):
    """Gives a function that opens a journal's page, in a window of some size."""
    with browser.new_context(offline=True) as context:
        page = context.new_page()

        def show(folder, width=1366, height=768):
            path = tmp_path / "page.html"
            report(capsys, folder, "--html", path)
            requests = []
            page.on("request", lambda request: requests.append(request.url))
            page.set_viewport_size({"width": width, "height": height})
            page.goto(path.as_uri())
            assert requests == [path.as_uri()]
            return page

        yield show


def is_on_screen(locator):
    return locator.evaluate(
        "element => { const box = element.getBoundingClientRect();"
        " return box.height > 0 && box.top >= 0 && box.bottom <= innerHeight; }"
    )


def test_text_stays_text_in_the_page_on_a_phone(large, show):
    page = show(large, width=360, height=700)
    assert (page.title(), page.locator("script, img").count()) == ("collsafe report", 0)
    assert page.locator(".lane").count() == 16 + 4
    assert page.locator(".lane a").first.bounding_box()["width"] >= 8
    traceback = page.locator(".cause pre").first
    assert not traceback.is_visible()
    page.locator(".cause summary").first.click()
    assert traceback.is_visible() and traceback.inner_text().startswith("</pre><script>")
    page.locator(".lane a.t-error").click()
    assert page.locator(":target pre").inner_text().startswith("</pre><script>")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme, (least, most) in {"light": (200, 255), "dark": (0, 50)}.items():
        page.emulate_media(color_scheme=scheme)
        red = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
        assert least <= page.evaluate(red, "backgroundColor") <= most
        assert abs(page.evaluate(red, "color") - page.evaluate(red, "backgroundColor")) > 180


def test_the_first_screen_has_every_job_and_the_host(tmp_path, show):
    page = show(night(tmp_path))
    assert is_on_screen(page.get_by_text("Take out node7"))
    rows = page.locator("tbody tr")
    assert rows.count() == 20 and is_on_screen(rows.last)
    assert re.search(r"failed RankLostError, rank 1 on .*/rescued-1", rows.first.inner_text(), re.S)


def test_keys_alone_open_a_mark_of_a_real_run(tmp_path, show, monkeypatch):
    def save(info):
        raise OSError("no space left")

    def train():
        model = ddp()
        with pytest.raises(ValueError), collsafe.rescue(save, model, to=tmp_path / "saved"):
            for step in range(5):
                with collsafe.agreed(model, skip=KeyError):
                    if dist.get_rank() == 1 and step in (2, 4):
                        raise KeyError("labels") if step == 2 else ValueError("the end")

    monkeypatch.setenv("COLLSAFE_JOURNAL", str(tmp_path))
    launch(train, 2).values()
    page = show(tmp_path)
    assert page.locator("h1").inner_text() == "1 job: 1 failed"
    assert (page.locator("a.t-not_saved").count(), page.locator("a.t-saved").count()) == (1, 0)

    for _ in range(10):
        page.keyboard.press("Tab")
        if "skip" in (page.locator(":focus").get_attribute("aria-label") or ""):
            break
    mark = page.locator(":focus").get_attribute("id")
    page.keyboard.press("Enter")
    opened = page.locator(".opened:target")
    assert "Skipped: step 2, rank 1 on " in opened.inner_text()
    assert 'raise KeyError("labels")' in opened.text_content()
    assert is_on_screen(opened.locator("h4").first)

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert (opened.count(), page.locator(":focus").get_attribute("id")) == (0, mark)
