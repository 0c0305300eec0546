"""``python -m tools.try_gpu`` works with nothing but torch and pytest, and survives a hang."""

import importlib.metadata
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.try_gpu import plan

from .. import simdevice
from .support import finish, run, start, until, write_script

ROOT = Path(__file__).parents[2]
HIDING = """
    import sys
    from importlib.machinery import PathFinder

    class Hiding(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            if name in {hidden!r}:
                path = [entry for entry in sys.path if "site-packages" not in entry]
            return super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


def with_requirements(*names):
    found = set(map(canonicalize_name, names))
    for name in names:
        for text in importlib.metadata.requires(name) or ():
            requirement = Requirement(text)
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                found |= with_requirements(requirement.name)
    return found


@pytest.fixture
def bare_path(tmp_path):
    """A ``PYTHONPATH`` under which only torch, pytest and what those require can be imported."""
    kept = with_requirements("torch", "pytest") - {"jinja2"}
    hidden = {
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if not kept.intersection(map(canonicalize_name, owners))
    }
    assert {"cloudpickle", "hypothesis", "numpy", "tqdm"} <= hidden
    write_script(tmp_path, HIDING.format(hidden=hidden), "sitecustomize.py")
    return tmp_path


def try_gpu(tmp_path, *options, **variables):
    """Returns the finished command, and what it has written."""
    simdevice.build()
    output = tmp_path / "results.txt"
    command = "-m", "tools.try_gpu", "--device=sim", "--check-seconds=240", f"--output={output}"
    result = run(*command, *options, cwd=ROOT, timeout=1800, **variables)
    return result, output.read_text()


def statuses_and_topics(text):
    return re.findall(r"(?m)^(\w+(?: out| reached)?) +(?:[\d.]+ s)? +([a-z][\w ]*?) +t\S+$", text)


@pytest.mark.simulated
def test_a_sample_with_only_torch_and_pytest(tmp_path, bare_path):
    only = "selftest|own.*ddp|killed.*item|bits.*ddp-False|trainer|cost.*ddp|inside_a_collective"
    result, text = try_gpu(tmp_path, "--only", only, PYTHONPATH=bare_path)
    assert result.returncode == 0, text + result.stderr
    assert statuses_and_topics(text) == [
        ("passed", "selftest"),
        ("passed", "skipped OOM"),
        ("passed", "killed rank"),
        ("passed", "retried OOM"),
        ("left out", "skipped OOM"),
        ("left out", "retried OOM"),
        ("passed", "cost"),
        ("passed", "contract"),
    ]
    assert "not a GPU" in text and "transformers  missing" in text
    assert re.search(r"real_oom +pass", text) and "times as long" in text


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.timeout(2000)
@pytest.mark.parametrize("is_bare", [True, False])
def test_the_whole(tmp_path, bare_path, is_bare):
    variables = {"PYTHONPATH": bare_path} if is_bare else {}
    # With all packages, only the checks that were left out are new.
    only = "" if is_bare else "::test_under_"
    result, text = try_gpu(tmp_path, "--minutes=25", "--only", only, **variables)
    assert result.returncode == 0, text + result.stderr
    assert "not reached" not in text
    assert text.count("it needs transformers") == (2 if is_bare else 0)
    if is_bare:
        assert all(re.search(pattern, text) for _, pattern in plan.ORDER)


# The command alone, with a mock of pytest. That leaves a process in a session of its own.

MOCK_OF_PYTEST = """
    import json, os, subprocess, sys, time
    from tools.try_gpu import events
    from tools.try_gpu.events import Changed, Planned, Status

    order = events.Order(**json.loads(os.environ[events.ORDER_VARIABLE]))
    names = ["test_hangs", "test_dies", "test_passes"]
    events.send(order.pipe, Planned({}, dict.fromkeys(names, "mock")))
    for name in names:
        if name not in order.done:
            stray = subprocess.Popen(["sleep", "300"], start_new_session=True)
            with open(os.environ["PIDS"], "a") as pids:
                print(os.getpid(), stray.pid, file=pids)
            events.send(order.pipe, Changed(name, Status.RUNNING))
            if name == "test_hangs":
                time.sleep(300)
            if name == "test_dies":
                os._exit(1)
            events.send(order.pipe, Changed(name, Status.PASSED))
"""


@pytest.mark.sampled(keep=2)
@pytest.mark.parametrize("ending", ["goes on", "runs out of time", "is terminated"])
def test_after_a_hang_no_process_is_left(tmp_path, ending):
    write_script(tmp_path, MOCK_OF_PYTEST, "pytest.py")
    output, pids = tmp_path / "results.txt", tmp_path / "pids"
    options = {"goes on": ["--check-seconds=2"], "runs out of time": ["--minutes=0.06"]}
    command = "-m", "tools.try_gpu", f"--output={output}", *options.get(ending, [])
    with start(*command, cwd=ROOT, PYTHONPATH=tmp_path, PIDS=pids) as process:
        until(lambda: output.exists() and "1 running" in output.read_text())
        if ending == "is terminated":
            process.send_signal(signal.SIGTERM)
        assert finish(process).returncode == 1

    expected = {
        "goes on": ["HUNG", "FAILED", "passed"],
        "runs out of time": ["not reached"] * 3,
        "is terminated": ["running", "not reached", "not reached"],
    }
    assert [status for status, _ in statuses_and_topics(output.read_text())] == expected[ending]
    assert not [pid for pid in pids.read_text().split() if os.path.exists(f"/proc/{pid}")]


def test_without_a_gpu_it_says_so(tmp_path):
    output = f"--output={tmp_path / 'results.txt'}"
    result = run("-m", "tools.try_gpu", output, cwd=ROOT, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    reason = "It needs torch 2.11" if torch.__version__ < "2.11" else "torch .* finds no GPU"
    assert re.search(f"No check has run. {reason}", result.stdout)
