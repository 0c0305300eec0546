"""The scripts in examples/, with injected OOMs. test_docs.py and test_drill.py run the others."""

import functools
import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

from collsafe.testing import launch

from .support import free_port, run, torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"
FAULT = "oom@backward:step=3"
SKIP_LINE = "collsafe: skipped a step: rank "


def assert_finished(result, skipped):
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert f"finished on 2 ranks, {skipped} skipped" in result.stdout
    assert output.count(SKIP_LINE) == skipped


def needs(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"this environment has no {name}")


def run_script(name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize(
    ("script", "fault", "last_line", "skipped"),
    [
        ("with_fsdp.py", FAULT, "finished on 2 ranks, 1 skipped", 1),
        ("retry.py", FAULT, "finished on 2 ranks, 1 retried", 0),
        ("uneven.py", (), "finished on 2 ranks, with a loss of ", 0),
    ],
    ids=["fsdp", "retry", "uneven"],
)
def test_a_script_in_plain_torch(script, fault, last_line, skipped):
    """These need nothing from a launcher, and ``launch`` starts ranks much sooner than torchrun."""
    outcomes = launch(functools.partial(run_script, script), backend=None, inject=fault)
    assert outcomes.values() == [None, None]
    assert last_line in outcomes[0].output
    assert sum(outcome.output.count(SKIP_LINE) for outcome in outcomes) == skipped


@pytest.mark.parametrize(
    "framework", ["accelerate", pytest.param("lightning", marks=needs("lightning"))]
)
def test_under_torchrun(framework, tmp_path):
    result = torchrun(EXAMPLES / f"with_{framework}.py", cwd=tmp_path, COLLSAFE_INJECT=FAULT)
    assert_finished(result, skipped=1)


def test_a_bad_night_is_rescued_and_reported(tmp_path):
    result = torchrun(EXAMPLES / "night.py", cwd=tmp_path, COLLSAFE_JOURNAL="journal")
    assert (tmp_path / "checkpoints/rescued-1/state.pt").exists(), result.stderr
    report = run("-m", "collsafe", "report", tmp_path / "journal").stdout
    assert "in step 180, by rank 1: RankLostError" in report
    assert "Rank 0 saved the state after 178 updates" in report


@needs("deepspeed")
@pytest.mark.slow
def test_under_the_deepspeed_launcher(tmp_path):
    launcher = [
        "-m",
        "deepspeed.launcher.runner",
        "--num_accelerators=2",
        f"--master_port={free_port()}",
    ]
    result = run(*launcher, EXAMPLES / "with_deepspeed.py", cwd=tmp_path, COLLSAFE_INJECT=FAULT)
    assert_finished(result, skipped=1)


@pytest.mark.slow
@needs("transformers")
def test_distilgpt2_survives_ooms_and_learns(tmp_path):
    faults = "oom@backward:rank=1,step=2; oom@module:transformer.h.3:rank=0,step=5"
    result = torchrun(
        EXAMPLES / "with_trainer.py", cwd=tmp_path, timeout=280, COLLSAFE_INJECT=faults
    )
    assert_finished(result, skipped=2)
    first_loss, last_loss = map(float, re.search(r"loss (\S+) to (\S+)", result.stdout).groups())
    assert last_loss < first_loss / 2
