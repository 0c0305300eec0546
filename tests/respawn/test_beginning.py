"""What a program has done before its loop, and deaths around the loop's first vote."""

import subprocess
import sys

import pytest

from tests.multiproc.support import environment
from tests.respawn import jobs

SCRIPT = jobs.TRAINEE.with_name("beginner.py")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--respawn needs Linux")


def run(folder, kills="", habit=""):
    with jobs.Job(folder, "--respawn", 5, SCRIPT, folder, habit, kills, ranks=2) as job:
        ended = job.wait()
    assert jobs.fired(folder) == set(kills.split()), ended.output
    return ended


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run(folder)
    outcome = jobs.outcome(folder)
    assert outcome["result 0", "size"] == 2
    assert outcome["result 0", "chosen"] == [0, "run", 0, 0]
    return outcome


def test_the_source_of_a_broadcast_gets_what_its_predecessor_has_sent(tmp_path, expected):
    ended = run(tmp_path, "0:2:tail 1:4:top")
    assert jobs.outcome(tmp_path) == expected, ended.output


@pytest.mark.slow
def test_a_rank_may_die_before_its_peer_has_left_the_first_vote(tmp_path, expected):
    ended = run(tmp_path, "1:0:top", habit="slow")
    assert jobs.outcome(tmp_path) == expected, ended.output


@pytest.mark.slow
def test_a_death_in_the_first_fetch_ends_the_job(tmp_path):
    ended = run(tmp_path, "1:0:fetch")
    assert all(ended.statuses), ended.output
    assert "lost rank 1" in ended.output
    assert "AssertionError" not in ended.output


SUPERVISED = """
import os, signal
from collsafe._respawn import supervisor

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signal.alarm(1000)
assert supervisor.take_over(1, False).aide is not None
assert 900 < signal.alarm(0) <= 1000

os.kill(os.getppid(), signal.SIGUSR1)
assert signal.sigtimedwait([signal.SIGUSR1], 30)
"""


def test_a_timer_and_a_blocked_signal_from_before_the_fork_are_the_workers():
    ended = subprocess.run(
        [sys.executable, "-c", SUPERVISED],
        env=environment(PYTHONPATH=jobs.ROOT),
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )
    assert ended.returncode == 0, ended.stderr
