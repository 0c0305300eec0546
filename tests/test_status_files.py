"""``collsafe status`` on notes that the tests write: many ranks, other hosts, and bad folders."""

import contextlib
import dataclasses
import errno
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from collsafe import cli
from collsafe._protocol import timing
from collsafe._protocol.ledger import Digest, Page
from collsafe._protocol.messages import Answer, State
from collsafe._protocol.ops import Channel
from collsafe._runtime.status import asks, folders, mounts, notes
from collsafe._runtime.status.folders import Folder
from collsafe._runtime.status.notes import Glance, Note, Process, Stack
from collsafe._runtime.status.observer import Observer
from collsafe._runtime.status.poster import Poster
from collsafe._runtime.status.source import Source
from collsafe.cli.status import jobs, screen, text
from collsafe.cli.status.inquiry import Presence, Reading
from collsafe.cli.status.jobs import JobState

from .contract.wires import until

ASK = "P0123456789ab"
CHANNEL = Channel("0", "gloo")


def note(rank=0, size=1, waits=0.0, **fields):
    """A note of a rank on another host, which has waited in a collective for ``waits`` seconds."""
    answer = Answer(0, rank, "", State.RUNNING)
    if waits:
        page = Page(CHANNEL, (), False, count=1, digest=Digest(), ops=())
        answer = dataclasses.replace(
            answer,
            state=State.BLOCKED,
            still=waits,
            operation="all_reduce",
            blocked_on=((CHANNEL, 0),),
            pages=(page,),
        )
    defaults = {
        "process": Process(f"node{rank // 8}", 100 + rank, "another-1", "1"),
        "site": "train.py:20",
        "path": ("step",),
        "glances": (Glance(answer),),
        "step": 7,
        "uptime": 1000.0,
        "warn_after": 60.0,
        "timeout": 1800.0,
    }
    return Note("job", rank, size, **(defaults | fields))


def write(folder, all_notes, name="job", age=0.0):
    board = folder / folders.journal_site(str(folder)).own_name
    board.mkdir(0o700, exist_ok=True)
    job = board / folders.job_folder_name(name)
    job.mkdir(exist_ok=True)
    files = {folders.note_name(written.rank): notes.encode(written) for written in all_notes}
    for file_name, data in (files | {folders.ALIVE: b""}).items():
        (job / file_name).write_bytes(data)
        os.utime(job / file_name, (time.time() - age,) * 2)
    return job


@pytest.fixture
def status(tmp_path, capsys, monkeypatch):
    """Runs the command. Its ask is always the same, so that a note can answer it beforehand."""
    monkeypatch.setattr(asks, "new", lambda with_stacks: ASK)
    monkeypatch.setattr(timing, "STATUS_WAIT", 0.05)

    def status(*options, folder=tmp_path):
        exit_status = cli.main(["status", str(folder), *options])
        return exit_status, "".join(capsys.readouterr())

    return status


def test_1024_ranks_fit_on_a_screen_and_cost_under_a_second(status, tmp_path):
    common = {"size": 1024, "idle": 90.0, "pace": 0.5, "asks": (ASK,)}
    all_notes = [
        note(rank, waits=90.0, site=f"model.py:{rank % 40}", **common) for rank in range(1024)
    ]
    all_notes[517] = note(517, site="data.py:88", **common)
    all_notes[900] = dataclasses.replace(all_notes[900], asks=())
    write(tmp_path, all_notes)

    began_at = time.process_time()
    exit_status, output = status()
    assert time.process_time() - began_at < 1
    lines = output.splitlines()
    assert exit_status == 3 and len(lines) <= 24 and max(map(len, lines)) <= 120
    assert lines[0] == "Stuck at step 7: no progress for 90 s. Until then it ran at 0.5 s a step."
    assert "have waited 90 s for ranks 517, 900:" in output
    assert "rank 517 on node64 (pid 617): running at data.py:88" in output
    assert "rank 900 on node112 (pid 1000): does not answer" in output


@pytest.mark.parametrize(
    ("state", "late", "peer"),
    [
        ("running", {"idle": 9.0}, {"waits": 9.0}),
        ("stuck", {"idle": 11.0}, {"waits": 11.0}),
        ("running", {"idle": 200.0, "pace": 60.0}, {"waits": 200.0}),
        ("running", {"idle": 600.0, "is_working": True}, {"waits": 600.0}),
        ("stuck", {"idle": 910.0, "is_working": True}, {"waits": 910.0}),
        ("running", {"idle": 900.0, "is_working": True}, {}),
        ("stuck", {"idle": 1900.0, "is_working": True}, {}),
        ("stuck", {"idle": 11.0}, {}),
        ("running", {"idle": 900.0, "is_paused": True}, {"is_paused": True}),
    ],
)
def test_when_a_job_counts_as_stuck(state, late, peer):
    all_notes = [note(0, 2, idle=late["idle"], **peer), note(1, 2, **late)]
    job = jobs.judge({n.rank: Reading(n, Presence.ANSWERS, 0.0) for n in all_notes})
    assert job.state.word == state


@pytest.mark.parametrize(
    ("age", "shares_locks", "state"),
    [(5, False, "running"), (40, False, "stuck"), (70, False, "killed"), (5, True, "killed")],
)
@pytest.mark.parametrize("clock_error", [-3600, 3600])
def test_a_silent_job_on_another_host_is_judged_by_the_folders_clock_or_by_its_locks(
    age, shares_locks, state, clock_error, status, tmp_path, monkeypatch
):
    write(tmp_path, [note(holds_lock=True, is_lock_shared=shares_locks)], age=age)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + clock_error)
    monkeypatch.setattr(mounts, "shares_locks", lambda descriptor: True)
    assert json.loads(status("--json")[1])["state"] == state


@pytest.mark.parametrize(
    ("file_system", "shares"),
    [
        ("nfs4 server:/home rw,vers=4.2,local_lock=none", True),
        ("nfs server:/home rw,vers=3,nolock,local_lock=all", False),
        ("lustre 10.0.0.1@o2ib:/fs rw,flock", True),
        ("lustre 10.0.0.1@o2ib:/fs rw,localflock", False),
        ("fuse.s3fs s3fs rw", False),
    ],
)
def test_which_mounts_share_their_locks(file_system, shares):
    table = f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n36 20 0:53 / /a rw shared:1 - {file_system}\n"
    assert mounts.is_sharing_mount(table, "0:53") is shares


def test_in_a_folder_that_cannot_be_written_it_goes_by_the_last_notes(
    status, tmp_path, monkeypatch
):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    write(tmp_path, [note(pace=2.0)], age=4)
    monkeypatch.setattr(Folder, "write", refuse)
    exit_status, output = status()
    assert exit_status == 0 and output.startswith("Running at step 7, at 2.0 s a step")


def test_text_from_ranks_stays_text():
    bad = "\x1b]0;title\x07[bold red]x\nRunning\u202e"
    stacks = (Stack(bad, f"  File {bad}"),)
    fields = {"site": bad, "program": bad, "error": bad, "process": Process(bad, 1)}
    job = jobs.judge({0: Reading(note(stacks=stacks, **fields), Presence.ANSWERS, 0.0)})
    lines = text.render(jobs.overview([job]), with_stacks=True)
    assert all(line.text.isprintable() for line in lines)
    assert not any(line.text.startswith("Running") for line in lines[1:])
    assert r"\x1b]0;title\x07[bold red]x" in screen.styled(lines).plain


def test_half_written_notes_and_those_of_other_versions_are_not_believed(status, tmp_path):
    job = write(tmp_path, [note(asks=(ASK,))])
    whole = (job / "rank-0").read_bytes()
    assert notes.decode(whole + b"the end of a longer note") == note(asks=(ASK,))
    (job / "rank-0").write_bytes(whole.replace(b'"step":7', b'"step":8'))
    assert status()[0] == 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(notes.wire, "FORMAT_VERSION", 99)
        write(tmp_path, [note()])
    exit_status, output = status()
    assert exit_status == 1 and "another version of collsafe" in output


def test_no_job_and_no_folder_are_errors_and_asking_leaves_nothing_there(status, tmp_path):
    exit_status, output = status()
    assert exit_status == 1 and "none of your jobs" in output and not os.listdir(tmp_path)
    exit_status, output = status("--json", folder=tmp_path / "missing")
    answer = json.loads(output)
    assert (exit_status, answer["state"]) == (1, "unknown") and "No such file" in answer["problem"]


def test_a_file_system_that_hangs_does_not_hang_the_command(status, tmp_path, monkeypatch):
    write(tmp_path, [note()])
    released = threading.Event()
    monkeypatch.setattr(timing, "STATUS_PATIENCE", 0.1)
    monkeypatch.setattr(folders.Site, "boards", lambda site: released.wait(30) and [])
    exit_status, output = status()
    released.set()
    assert exit_status == 1 and "does not respond" in output


def test_a_closed_pipe_ends_a_watch_without_an_error(tmp_path):
    write(tmp_path, [note(has_exited=True)])
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "collsafe", "status", tmp_path, "--watch"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, timeout=60)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (JobState.ENDED.value, b"")


@pytest.mark.parametrize("taken_by", ["a folder for all", "a link", "a file", "another user"])
def test_a_board_that_is_not_private_is_neither_written_nor_read(taken_by, tmp_path, monkeypatch):
    site = folders.journal_site(str(tmp_path))
    usual = tmp_path / site.own_name
    if taken_by == "a link":
        (tmp_path / "target").mkdir(0o700)
        usual.symlink_to(tmp_path / "target")
    elif taken_by == "a file":
        usual.touch()
    else:
        usual.mkdir(0o700)
    if taken_by == "a folder for all":
        usual.chmod(0o777)
    if taken_by == "another user":
        if os.geteuid() != 0:
            pytest.skip("only root can give a folder away")
        os.chown(usual, 12345, 12345)

    assert site.boards() == []
    for _ in range(2):
        with contextlib.closing(site.make_board()) as board:
            board.write(folders.ASK, b"")
    (spare,) = tmp_path.glob(f"{site.own_name}-*")
    assert spare.stat().st_mode & 0o777 == 0o700 and os.listdir(spare) == [folders.ASK]
    (board,) = site.boards()
    board.close()


@contextlib.contextmanager
def posting(folder):
    observer = Observer(Source(f"new-{folder.name}", rank=0, size=1), lambda: None)
    poster = Poster(folders.journal_site(str(folder)), lambda: observer, lambda: "")
    poster.start()
    try:
        yield
    finally:
        poster.stop(keeps_note=False)
        poster.join()


def test_a_new_job_clears_away_all_but_the_latest_of_those_that_are_over(tmp_path):
    past = [write(tmp_path, [note()], f"past{n}", age=100 + n) for n in range(25)]
    recent = write(tmp_path, [note()], "recent", age=5)
    with posting(tmp_path):
        until(lambda: not any(folder.exists() for folder in past[20:]))
    assert sorted(recent.parent.glob("job-*")) == sorted([recent, *past[:20]])


def test_a_rank_writes_again_once_a_full_disk_has_room(tmp_path, monkeypatch, caplog):
    failures = []
    write_file = Folder.write

    def fail_twice(folder, name, data):
        if threading.current_thread() in others or len(failures) == 2:
            return write_file(folder, name, data)
        failures.append(name)
        raise OSError(errno.ENOSPC, "No space left on device")

    others = threading.enumerate()
    monkeypatch.setattr(timing, "STATUS_INTERVAL", 0.01)
    monkeypatch.setattr(Folder, "write", fail_twice)
    with posting(tmp_path):
        until(lambda: list(tmp_path.glob(".status*/*/rank-0")))
    assert failures == ["rank-0"] * 2 and not caplog.records


def test_of_a_hosts_ranks_only_one_at_a_time_reads_the_shared_folder(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(timing, "TICK", 3600)
    with open(tmp_path / "relay", "w+b") as relay:
        for _ in range(8):
            assert asks.relayed(relay.fileno(), lambda: reads.append(1) or (ASK,)) == (ASK,)
    assert len(reads) == 1
