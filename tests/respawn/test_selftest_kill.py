"""The check of ``collsafe selftest`` in which a rank is killed and replaced."""

import json
import sys
from pathlib import Path

import pytest

from collsafe.cli import killed_rank
from collsafe.cli.killed_rank import launching
from collsafe.cli.killed_rank.results import Result
from collsafe.cli.selftest import checks
from collsafe.cli.selftest.torch_job import TorchJob
from collsafe.cli.selftest.verdicts import CheckFailed, NotApplicable
from collsafe.testing import launch
from tests.multiproc.support import torchrun, write_script

SOUND = Result(size=2, pid=11, digest="a", undisturbed_digest="a", longest_pause=0.1)


@pytest.mark.parametrize(
    ("result", "killed_pid", "problem"),
    [
        (SOUND, 10, None),
        (None, 10, "rank 1 has left no result"),
        (SOUND, None, "no rank was killed"),
        (SOUND, 11, "no rank was killed"),
        (SOUND._replace(size=1), 10, "the job had 1 ranks, and not 2"),
        (SOUND._replace(digest="b"), 10, "the weights or the optimizer differ"),
    ],
)
def test_only_a_real_kill_and_equal_bits_pass(result, killed_pid, problem):
    found = launching._problem_of(launching.Plan("", 0, 2, "gloo"), 1, result, killed_pid)
    assert found is None if problem is None else found.startswith(problem)


def test_it_says_where_it_cannot_work(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert killed_rank.obstacle() == "--respawn works only on Linux"


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    script = """
        import sys
        sys.modules["deepspeed"] = None
        from collsafe.cli import main
        raise SystemExit(main(["selftest", "--device=cpu", "--json", "--timeout=240"]))
    """
    ended = torchrun(write_script(tmp_path, script), timeout=400)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    (row,) = [row for row in json.loads(ended.stdout)["checks"] if row["name"] == "killed_rank"]
    assert row["status"] == "passed" and row["detail"].startswith("rank 1 was replaced")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("breakage", "error", "words"),
    [
        (
            # A newcomer that draws once more has other dropout masks than the dead rank.
            "step = training._Training.step\n"
            "def step_with_a_draw(self, batch):\n"
            "    if member.member.life.is_newcomer and member.member.mode.name == 'STEP':\n"
            "        training.torch.rand(1)\n"
            "    return step(self, batch)\n"
            "training._Training.step = step_with_a_draw",
            CheckFailed,
            "differ from those of an undisturbed run",
        ),
        (
            "if training.os.environ['RANK'] == '1':\n    device = 'nosuch'",
            NotApplicable,
            "a second process cannot use the device nosuch",
        ),
    ],
    ids=["other_bits", "no_device_on_one_rank"],
)
def test_it_can_fail(breakage, error, words, tmp_path):
    call = "    training.main(device, backend)\n"
    source = launching._SCRIPT.read_text()
    assert source.endswith(call)
    source = f"{source.removesuffix(call)}from collsafe._respawn import member\n{breakage}\n"
    script = Path(tmp_path, "script.py")
    script.write_text(source + call.lstrip())

    def body():
        launching._SCRIPT = script
        with pytest.raises(error, match=words):
            checks.killed_rank(TorchJob("cpu", size=2, timeout=240))

    launch(body, timeout=300).values()
